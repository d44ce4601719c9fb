"""Batch norm's backward kernels. `direct.py` says how the two passes are divided among launches.

The first pass sums dz and dz * (x - mean) over each channel, where dz is the gradient of the activation's input. The
second writes dx = (dz - level - (x - mean) * tilt) * gain, where level and tilt follow from those sums.

Channels are the tile iterator's kept axes, and samples its reduced ones. A program owns a tile's channels and shares
their samples with `splits - 1` others. All warps do the same work. The only shared memory is the compiler's, for
reductions across warps, transpositions and prefetching.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.activations.kernels import activation_gradient
from solvent.kernels.channel_io import (
    given_statistics,
    load_partials,
    load_vector,
    load_vectors,
    store_partials,
    store_vector,
    store_vectors,
)
from solvent.kernels.scaling import gradient_factors, half_distance, large
from solvent.kernels.tile_iterator import (
    TileIterator,
    WorkTile,
    backwards,
    load_tiles,
    program_work,
    step_count,
    step_stride,
    store_tile,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


class BackwardTensors(NamedTuple):
    """One item for each tensor that has x's shape: its spec on the host, and its view in a kernel."""

    dy: Any
    x: Any
    other: Any
    """The output or the residual, from which the activation's slope follows."""
    results: Any
    """Both dx and dresidual."""


@jit
def _before_activation(
    dy: tl.tensor,
    centred: tl.tensor,
    other: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    activation: tl.tuple,
    OTHER: tl.constexpr,
) -> tl.tensor:
    """The gradient of the activation's input. OTHER says what `other` holds: `y`, the `residual`, or nothing."""
    if OTHER == "y":
        z = other.to(centred.dtype)
    else:
        z = centred * gain + shift
        if OTHER == "residual":
            z += other.to(centred.dtype)
    return activation_gradient(z, dy.to(centred.dtype), activation)


@jit
def input_gradient(
    dy: tl.tensor, x: tl.tensor, other: tl.tensor, terms: tl.tuple, activation: tl.tuple, OTHER: tl.constexpr
) -> tl.tensor:
    """The second pass's formula. With an OTHER of `dz`, `dy` has the activation's slope applied already."""
    centre, gain, shift, level, tilt = terms
    half = half_distance(x, centre)
    if OTHER == "dz":
        dz = dy.to(x.dtype)
    else:
        dz = _before_activation(dy, half, other, 2 * gain, shift, activation, OTHER)
    return (half_distance(dz, level) - half * tilt) * (2 * gain)


@jit
def add_partials(partials: tl.tensor, HAS_DRIFT: tl.constexpr, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """Adds up all programs' sums of dz, of dz * (x - mean), and with HAS_DRIFT of x - mean."""
    plain = tl.zeros((iterator.PARTIALS, iterator.KEPT), iterator.ACC_DTYPE)
    weighted, drift = plain, plain
    for start in range(0, iterator.splits, iterator.PARTIALS):
        tiles = load_partials(partials, 3 if HAS_DRIFT else 2, start + tl.arange(0, iterator.PARTIALS), work, iterator)
        plain += tiles[0]
        weighted += tiles[1]
        if HAS_DRIFT:
            drift += tiles[2]
    return tl.sum(plain, 0), tl.sum(weighted, 0), tl.sum(drift, 0)


@jit
def slope_of(
    plain: tl.tensor, weighted: tl.tensor, low: tl.tensor, invstd: tl.tensor, factor: tl.tensor, samples: tl.tensor
) -> tl.tuple:
    """Dscale, level and tilt. The sums, the mean's `low` part and `invstd` are those of x times `factor`."""
    along = (weighted - low * plain) * invstd
    tilt = along / samples * invstd
    return along, plain / samples - low * tilt, tilt * factor


@jit
def _load_again(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    dresidual: tl.tensor,
    views: BackwardTensors,
    start: tl.tensor,
    REREADS: tl.constexpr,
    work: WorkTile,
    iterator: TileIterator,
) -> tl.tuple:
    """Loads the second pass's tiles of dy, x and `other`. Unlike in the forward pass, `evict_first` is slower here."""
    xs = load_tiles(x, views.x, start, work, iterator, False)
    if REREADS:
        dys = load_tiles(dresidual, views.results, start, work, iterator, False)
        others = dys
    else:
        dys = load_tiles(dy, views.dy, start, work, iterator, False)
        others = load_tiles(other, views.other, start, work, iterator, False)
    return dys, xs, others


@jit
def _write(
    dx: tl.tensor,
    views: BackwardTensors,
    start: tl.tensor,
    tiles: tl.tuple,
    terms: tl.tuple,
    activation: tl.tuple,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
    work: WorkTile,
    iterator: TileIterator,
) -> None:
    dys, xs, others = tiles
    for u in tl.static_range(iterator.UNROLL):
        tile = input_gradient(
            dys[u], xs[u].to(iterator.ACC_DTYPE), others[u], terms, activation, "dz" if REREADS else OTHER
        )
        store_tile(dx, views.results, start + u * iterator.REDUCED, tile, work, iterator, True)


@jit
def differentiate(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    var_or_invstd: tl.tensor,
    dx: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    dresidual: tl.tensor,
    partials: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: BackwardTensors,
    gathers: tl.tensor,
    applies: tl.tensor,
    activation: tl.tuple,
    IS_FROZEN: tl.constexpr,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
    MEAN_ROUNDING: tl.constexpr,
) -> None:
    """Makes the first pass if it `gathers`, and the second if it `applies`.

    Frozen statistics let the first pass write dx. With REREADS, the second pass reads dresidual in place of `dy` and
    `other`. `terms` is for `propagate`.
    """
    work = program_work(iterator, False)
    if (applies == 0) | (terms is not None):
        gdc_launch_dependents(iterator.USE_PDL)
    centre, invstd = given_statistics(mean, var_or_invstd, eps, IS_FROZEN, work, iterator)
    factor, inverse = gradient_factors(invstd)
    centre, invstd = centre * factor, invstd * inverse  # the first pass scales x
    gain, shift = load_vector(scale, 1.0, work, iterator) * invstd, load_vector(bias, 0.0, work, iterator)
    if x is not None and gathers != 0:
        sums = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
        products, drifts = sums, sums
        for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
            dys = load_tiles(dy, views.dy, start, work, iterator, REREADS or IS_FROZEN)
            xs = load_tiles(x, views.x, start, work, iterator, IS_FROZEN)
            others = load_tiles(other, views.other, start, work, iterator, REREADS or IS_FROZEN)
            for u in tl.static_range(iterator.UNROLL):
                at = start + u * iterator.REDUCED
                centred = xs[u].to(iterator.ACC_DTYPE) * factor - centre
                dz = _before_activation(dys[u], centred, others[u], gain, shift, activation, OTHER)
                sums += dz
                products += dz * centred
                if MEAN_ROUNDING > 0:
                    drifts += tl.where((at + tl.arange(0, iterator.REDUCED) < iterator.reduced)[:, None], centred, 0)
                if dresidual is not None:
                    store_tile(dresidual, views.results, at, dz, work, iterator, not REREADS)
                if IS_FROZEN and dx is not None:
                    store_tile(dx, views.results, at, dz * (gain * factor), work, iterator, True)
        plain, weighted, drift = tl.sum(sums, 0), tl.sum(products, 0), tl.sum(drifts, 0)
    else:
        plain, weighted, drift = add_partials(partials, MEAN_ROUNDING > 0, work, iterator)
    if applies == 0:
        store_partials(partials, (plain, weighted, drift) if MEAN_ROUNDING > 0 else (plain, weighted), work, iterator)
    else:
        samples, low = tl.cast(iterator.reduced, iterator.ACC_DTYPE), tl.zeros_like(centre)
        if MEAN_ROUNDING > 0:
            limit = tl.abs(centre) * MEAN_ROUNDING
            low = tl.minimum(tl.maximum(drift / samples, -limit), limit)
        along, level, tilt = slope_of(plain, weighted, low, invstd, factor, samples)
        found = centre * tl.where(factor == 1, 1, large(factor)), gain * factor, shift, level, tilt
        if work.split == 0:
            store_vectors(terms, found, work, iterator)
            store_vector(dscale, along, work)
            store_vector(dbias, plain, work)
        if dx is not None and not IS_FROZEN:
            if REREADS:
                tl.debug_barrier()  # another thread may have written what this one reads
            for step in range(step_count(work, iterator)):
                again = backwards(step, work, iterator)
                tiles = _load_again(dy, x, other, dresidual, views, again, REREADS, work, iterator)
                _write(dx, views, again, tiles, found, activation, OTHER, REREADS, work, iterator)


@jit
def propagate(
    dy: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    terms: tl.tensor,
    residual_terms: tl.tensor,
    iterator: TileIterator,
    views: BackwardTensors,
    activation: tl.tuple,
    OTHER: tl.constexpr,
    REREADS: tl.constexpr,
) -> None:
    """The second pass of `differentiate` alone, one step a program."""
    work = program_work(iterator, True)
    tiles = _load_again(dy, x, other, dresidual, views, work.first, REREADS, work, iterator)
    found = load_vectors(terms, 5, work, iterator)
    _write(dx, views, work.first, tiles, found, activation, OTHER, REREADS, work, iterator)
    if residual_terms is not None:
        dys, _xs, others = tiles
        found = load_vectors(residual_terms, 5, work, iterator)
        _write(dresidual, views, work.first, (dys, others, others), found, activation, "", False, work, iterator)
