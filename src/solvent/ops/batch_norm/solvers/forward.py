"""Batch norm's forward kernels. `direct.py` says how the two passes are divided among launches.

The first pass measures each channel's mean and variance, and the second writes y.

Channels are the tile iterator's kept axes, and samples its reduced ones. A program owns a tile's channels and shares
their samples with `splits - 1` others. All warps do the same work. The only shared memory is the compiler's, for
reductions across warps, transpositions and prefetching.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.activations.kernels import activate
from solvent.kernels.channel_io import (
    given_statistics,
    load_vector,
    load_vectors,
    store_partials,
    store_vector,
    store_vectors,
)
from solvent.kernels.moments import combine, measure, update_running
from solvent.kernels.scaling import half_distance, inverse_deviation
from solvent.kernels.tile_iterator import (
    TensorAccess,
    TileIterator,
    WorkTile,
    backwards,
    load_tiles,
    program_work,
    reduced_indices,
    step_count,
    store_tile,
)
from solvent.runtime.indexing import divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


class ForwardTensors(NamedTuple):
    """One item for each tensor that has x's shape: its spec on the host, and its view in a kernel."""

    x: Any
    residual: Any
    y: Any


@jit
def terms_of(moments: tl.tuple, samples: tl.tensor, scale_and_bias: tl.tuple, eps: tl.tensor) -> tl.tuple:
    """Invstd, and the terms of y = (x - centre) * gain + shift. `moments` are as `measure` gives them."""
    centre, low, squares = moments
    gain, shift = scale_and_bias
    invstd = inverse_deviation(squares, samples, eps, True)
    return invstd, (centre, gain * invstd, shift - low * invstd * gain)


@jit
def _given_terms(
    scale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    deviation: tl.tensor,
    eps: tl.tensor,
    IS_VARIANCE: tl.constexpr,
    work: WorkTile,
    iterator: TileIterator,
) -> tl.tuple:
    centre, invstd = given_statistics(mean, deviation, eps, IS_VARIANCE, work, iterator)
    return centre, load_vector(scale, 1.0, work, iterator) * invstd, load_vector(bias, 0.0, work, iterator)


@jit
def _normalized(x: tl.tensor, terms: tl.tuple, iterator: TileIterator) -> tl.tensor:
    centre, gain, shift = terms
    return half_distance(x.to(iterator.ACC_DTYPE), centre) * (2 * gain) + shift


@jit
def _write_mask(mask: tl.tensor, start: tl.tensor, y: tl.tensor, work: WorkTile, iterator: TileIterator) -> None:
    """Packs a tile's bits. NaN has its bit set, as it lets a gradient through in PyTorch."""
    BYTES: tl.constexpr = iterator.KEPT // 8
    bits = tl.where(y <= 0, 0, (1 << (work.kept & 7))[None, :])
    byte = (
        divide(program_index(iterator.INDEX_64), iterator.kept_tiles, iterator.INDEX_64)[1] * BYTES
        + tl.arange(0, BYTES)[None, :]
    )
    index, exists = reduced_indices(start, iterator)
    packed = tl.sum(tl.reshape(bits, (iterator.REDUCED, BYTES, 8)), 2).to(tl.uint8)
    tl.store(mask + (index * (iterator.kept // 8) + byte), packed, exists & (byte < iterator.kept // 8))


@jit
def _write(
    y: tl.tensor,
    mask: tl.tensor,
    view: TensorAccess,
    start: tl.tensor,
    xs: tl.tuple,
    residuals: tl.tuple,
    terms: tl.tuple,
    activation: tl.tuple,
    RESIDUAL: tl.constexpr,
    EVICTS: tl.constexpr,
    work: WorkTile,
    iterator: TileIterator,
) -> None:
    """RESIDUAL says whether a residual is added `first` or `last`, around the activation, or not at all."""
    for u in tl.static_range(iterator.UNROLL):
        z = _normalized(xs[u], terms, iterator)
        if RESIDUAL == "first":
            z += residuals[u].to(iterator.ACC_DTYPE)
        z = activate(z, activation)
        if RESIDUAL == "last":
            z += residuals[u].to(iterator.ACC_DTYPE)
        rounded = z.to(y.dtype.element_ty)
        store_tile(y, view, start + u * iterator.REDUCED, rounded, work, iterator, EVICTS)
        if mask is not None:
            _write_mask(mask, start + u * iterator.REDUCED, rounded, work, iterator)


@jit
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    y: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    partials: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    iterator: TileIterator,
    views: ForwardTensors,
    gathers: tl.tensor,
    applies: tl.tensor,
    activation: tl.tuple,
    RESIDUAL: tl.constexpr,
) -> None:
    """Makes the first pass if it `gathers`, and the second if it `applies`.

    `terms` gets the centre, gain and shift that `transform` takes.
    """
    work = program_work(iterator, False)
    if (applies == 0) | (terms is not None):
        gdc_launch_dependents(iterator.USE_PDL)
    gain, shift = load_vector(scale, 1.0, work, iterator), load_vector(bias, 0.0, work, iterator)
    # Loaded where they are used, each would keep the GPU waiting for memory.
    old = load_vector(running_mean, 0.0, work, iterator), load_vector(running_var, 0.0, work, iterator)
    if x is not None and gathers != 0:
        centre, low, squares = measure(x, views.x, work, iterator)
    else:
        centre, low, squares = combine(partials, work, iterator, None)
    if applies == 0:
        store_partials(partials, (centre, low, squares), work, iterator)
    else:
        invstd, found = terms_of((centre, low, squares), iterator.reduced, (gain, shift), eps)
        if work.split == 0:
            store_vectors(terms, found, work, iterator)
            store_vector(saved_mean, centre + low, work)
            store_vector(saved_invstd, invstd, work)
            update_running(running_mean, running_var, old, (centre, low, squares), iterator.reduced, momentum, work)
        if y is not None:
            for step in range(step_count(work, iterator)):
                start = backwards(step, work, iterator)
                xs = load_tiles(x, views.x, start, work, iterator, True)
                residuals = load_tiles(residual, views.residual, start, work, iterator, True)
                _write(y, None, views.y, start, xs, residuals, found, activation, RESIDUAL, True, work, iterator)


@jit
def transform(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    var_or_invstd: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    residual_scale: tl.tensor,
    residual_bias: tl.tensor,
    residual_saved_mean: tl.tensor,
    residual_saved_invstd: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: ForwardTensors,
    activation: tl.tuple,
    RESIDUAL: tl.constexpr,
    IS_VARIANCE: tl.constexpr,
) -> None:
    """The second pass alone, one step a program. It takes `terms` from `normalize`, or else given statistics."""
    IS_SECOND: tl.constexpr = terms is not None
    work = program_work(iterator, IS_SECOND)
    xs = load_tiles(x, views.x, work.first, work, iterator, IS_SECOND)
    residuals = load_tiles(residual, views.residual, work.first, work, iterator, IS_SECOND)
    if terms is None:
        found = _given_terms(scale, bias, mean, var_or_invstd, eps, IS_VARIANCE, work, iterator)
    else:
        found = load_vectors(terms, 3, work, iterator)
    if residual_saved_mean is not None:
        own = _given_terms(
            residual_scale, residual_bias, residual_saved_mean, residual_saved_invstd, eps, False, work, iterator
        )
        normalized: tl.tuple = ()
        for u in tl.static_range(iterator.UNROLL):
            normalized += (_normalized(residuals[u], own, iterator),)
        residuals = normalized
    _write(y, mask, views.y, work.first, xs, residuals, found, activation, RESIDUAL, IS_SECOND, work, iterator)
