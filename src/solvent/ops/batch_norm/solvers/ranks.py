"""The small kernels on either side of a collective, where ranks share a batch. They read no large tensor.

A program takes a few channels, and its threads take those channels' partial sums or ranks. All warps do the same work,
and the only shared memory is the compiler's, for reductions across warps.
"""

from __future__ import annotations

from solvent.kernels.channel_io import load_partials, load_vector, store_vector, store_vectors
from solvent.kernels.moments import combine, squares_of, update_running
from solvent.kernels.scaling import any_overflow, gradient_factors, plain_squares, recovered, scaled_squares, small
from solvent.kernels.tile_iterator import TileIterator, WorkTile, program_work
from solvent.ops.batch_norm.solvers.backward import add_partials, slope_of
from solvent.ops.batch_norm.solvers.forward import terms_of
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def export_moments(partials: tl.tensor, moments: tl.tensor, iterator: TileIterator) -> None:
    """Turns the partial sums of `normalize`'s first pass into this rank's count, mean and squared deviations."""
    work = program_work(iterator, False)
    centre, low, squares = combine(partials, work, iterator, None)
    mean = centre.to(tl.float64) + low.to(tl.float64)
    store_vectors(moments, (tl.zeros_like(mean) + iterator.reduced, mean, squares), work, iterator)


@jit
def _around(
    centre: tl.tensor, moments: tl.tensor, work: WorkTile, iterator: TileIterator, SCALED: tl.constexpr
) -> tl.tuple:
    """The count of all ranks' samples, their mean distance from `centre`, and the sum of the squared distances."""
    counts = tl.zeros((iterator.PARTIALS, iterator.KEPT), tl.float64)
    sums, squares = counts, counts
    for start in range(0, iterator.splits, iterator.PARTIALS):
        count, mean, more = load_partials(moments, 3, start + tl.arange(0, iterator.PARTIALS), work, iterator)
        if SCALED:
            factor = small(tl.zeros((), iterator.ACC_DTYPE)).to(tl.float64)
            mean, more = mean * factor, scaled_squares(more, factor)
        gap = mean - centre
        counts += count
        sums += count * gap
        squares += plain_squares(more) + count * gap * gap
    samples = tl.sum(counts, 0)
    return samples, tl.sum(sums, 0) / tl.maximum(samples, 1), tl.sum(squares, 0)


@jit
def _merged(moments: tl.tensor, work: WorkTile, iterator: TileIterator, SCALED: tl.constexpr) -> tl.tuple:
    """The count and the moments of all ranks' samples."""
    centre = _around(tl.zeros((iterator.KEPT,), tl.float64), moments, work, iterator, SCALED)[1].to(iterator.ACC_DTYPE)
    samples, low, squares = _around(centre.to(tl.float64), moments, work, iterator, SCALED)
    squares -= samples * low * low
    return samples, (centre, low.to(iterator.ACC_DTYPE), tl.where(squares < 0, 0, squares).to(iterator.ACC_DTYPE))


@jit
def merge_moments(
    moments: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    saved_count: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    iterator: TileIterator,
) -> None:
    """Merges all ranks' moments into the `terms` that `transform` takes. The iterator's splits are the ranks."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    scale_and_bias = load_vector(scale, 1.0, work, iterator), load_vector(bias, 0.0, work, iterator)
    old = load_vector(running_mean, 0.0, work, iterator), load_vector(running_var, 0.0, work, iterator)
    samples, merged = _merged(moments, work, iterator, False)
    if any_overflow(squares_of(merged)):
        merged = recovered(merged, _merged(moments, work, iterator, True)[1])
    invstd, found = terms_of(merged, tl.maximum(samples, 1), scale_and_bias, eps)
    store_vectors(terms, found, work, iterator)
    centre, low, _ = merged
    store_vector(saved_mean, centre.to(tl.float64) + low.to(tl.float64), work)
    store_vector(saved_invstd, invstd, work)
    store_vector(saved_count, samples, work)
    unless_empty = WorkTile(work.split, work.kept, work.exists & (samples > 0), work.first)
    update_running(running_mean, running_var, old, merged, samples, momentum, unless_empty)


@jit
def export_terms(
    scale: tl.tensor,
    bias: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    saved_count: tl.tensor,
    partials: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    terms: tl.tensor,
    iterator: TileIterator,
) -> None:
    """Turns the partial sums of `differentiate` into `terms`. Level and tilt are linear, so ranks can add theirs."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    mean = tl.load(saved_mean + work.kept, work.exists, 0.0)
    invstd, samples = load_vector(saved_invstd, 1.0, work, iterator), iterator.reduced
    if saved_count is not None:
        samples = load_vector(saved_count, 1.0, work, iterator)
    gain, shift = load_vector(scale, 1.0, work, iterator) * invstd, load_vector(bias, 0.0, work, iterator)
    plain, weighted, _ = add_partials(partials, False, work, iterator)
    centre = mean.to(iterator.ACC_DTYPE)
    factor, inverse = gradient_factors(invstd)
    along, level, tilt = slope_of(
        plain, weighted, (mean - centre).to(iterator.ACC_DTYPE) * factor, invstd * inverse, factor, samples
    )
    store_vectors(terms, (centre, gain, shift, level, tilt), work, iterator)
    store_vector(dscale, along, work)
    store_vector(dbias, plain, work)
