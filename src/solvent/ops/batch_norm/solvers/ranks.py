"""The small kernels on either side of a collective, where ranks share a batch. They read no large tensor."""

from __future__ import annotations

from solvent.kernels.channel_io import load_parts, load_vector, store_vector, store_vectors
from solvent.kernels.moments import combine, update_running
from solvent.kernels.scaling import any_overflow, gradient_factors, mended, plain_squares, scaled_squares, small
from solvent.kernels.tile_iterator import Share, Walk, program_share
from solvent.ops.batch_norm.solvers.backward import add_parts, slope_of
from solvent.ops.batch_norm.solvers.forward import terms_of
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import admit_next


@jit
def export_moments(parts: tl.tensor, moments: tl.tensor, walk: Walk) -> None:
    """Follows the first pass of `normalize`."""
    share = program_share(walk, False)
    centre, low, squares = combine(parts, share, walk, None)
    mean = centre.to(tl.float64) + low.to(tl.float64)
    store_vectors(moments, (tl.zeros_like(mean) + walk.samples, mean, squares), share, walk)


@jit
def _around(centre: tl.tensor, moments: tl.tensor, share: Share, walk: Walk, SCALED: tl.constexpr) -> tl.tuple:
    """The count of all ranks' samples, their mean distance from `centre`, and the sum of the squared distances."""
    counts = tl.zeros((walk.PARTS, walk.CHANNELS), tl.float64)
    sums, squares = counts, counts
    for start in range(0, walk.splits, walk.PARTS):
        count, mean, more = load_parts(moments, 3, start + tl.arange(0, walk.PARTS), share, walk)
        if SCALED:
            factor = small(tl.zeros((), walk.SUM)).to(tl.float64)
            mean, more = mean * factor, scaled_squares(more, factor)
        gap = mean - centre
        counts += count
        sums += count * gap
        squares += plain_squares(more) + count * gap * gap
    samples = tl.sum(counts, 0)
    return samples, tl.sum(sums, 0) / tl.maximum(samples, 1), tl.sum(squares, 0)


@jit
def _merged(moments: tl.tensor, share: Share, walk: Walk, SCALED: tl.constexpr) -> tl.tuple:
    """The count and the moments of all ranks' samples."""
    centre = _around(tl.zeros((walk.CHANNELS,), tl.float64), moments, share, walk, SCALED)[1].to(walk.SUM)
    samples, low, squares = _around(centre.to(tl.float64), moments, share, walk, SCALED)
    squares -= samples * low * low
    return samples, (centre, low.to(walk.SUM), tl.where(squares < 0, 0, squares).to(walk.SUM))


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
    walk: Walk,
) -> None:
    """Precedes `transform`. The walk's splits are the ranks."""
    share = program_share(walk, False)
    admit_next(walk.OVERLAPS)
    line = load_vector(scale, 1.0, share, walk), load_vector(bias, 0.0, share, walk)
    old = load_vector(running_mean, 0.0, share, walk), load_vector(running_var, 0.0, share, walk)
    samples, merged = _merged(moments, share, walk, False)
    if any_overflow(merged[2]):
        merged = mended(merged, _merged(moments, share, walk, True)[1])
    invstd, found = terms_of(merged, tl.maximum(samples, 1), line, eps)
    store_vectors(terms, found, share, walk)
    store_vector(saved_mean, merged[0].to(tl.float64) + merged[1].to(tl.float64), share)
    store_vector(saved_invstd, invstd, share)
    store_vector(saved_count, samples, share)
    unless_empty = Share(share.split, share.channel, share.exists & (samples > 0), share.first)
    update_running(running_mean, running_var, old, merged, samples, momentum, unless_empty)


@jit
def export_terms(
    scale: tl.tensor,
    bias: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    saved_count: tl.tensor,
    parts: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    terms: tl.tensor,
    walk: Walk,
) -> None:
    """Follows the first pass of `differentiate`. Level and tilt are linear in its sums, so ranks can add theirs."""
    share = program_share(walk, False)
    mean = tl.load(saved_mean + share.channel, share.exists, 0.0)
    invstd, samples = load_vector(saved_invstd, 1.0, share, walk), load_vector(saved_count, 1.0, share, walk)
    gain, shift = load_vector(scale, 1.0, share, walk) * invstd, load_vector(bias, 0.0, share, walk)
    plain, weighted, _ = add_parts(parts, False, share, walk)
    centre = mean.to(walk.SUM)
    factor, inverse = gradient_factors(invstd)
    along, level, tilt = slope_of(
        plain, weighted, (mean - centre).to(walk.SUM) * factor, invstd * inverse, factor, samples
    )
    store_vectors(terms, (centre, gain, shift, level, tilt), share, walk)
    store_vector(dscale, along, share)
    store_vector(dbias, plain, share)
