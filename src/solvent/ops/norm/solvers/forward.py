"""The norms' forward kernels, on the tile iterator of `kernels.tile_iterator`. `direct` says which of them run.

| Kernel            | A program takes                                                           |
| `normalize_rows`  | One step of a tile of rows: whole rows, or else a part, given their terms |
| `measure_rows`    | One split of a tile of rows, in a loop                                    |
| `combine_moments` | The partial moments of a few groups                                       |
| `add_residual`    | One element-wise tile                                                     |

All warps do the same work, and the only shared memory is the compiler's, chiefly for a row's moments across warps.
"""

from __future__ import annotations

from solvent.activations.kernels import activate
from solvent.kernels.channel_io import load_vectors, store_partials, store_vector
from solvent.kernels.moments import about_zero, combine, measure, measure_tiles, remeasure, squares_of
from solvent.kernels.scaling import half_distance, has_overflowed, is_finite
from solvent.kernels.tile_iterator import (
    TensorAccess,
    TileIterator,
    WorkTile,
    load_tile,
    load_tiles,
    program_work,
    store_tile,
)
from solvent.ops.norm.solvers.parameters import (
    NormArguments,
    by_channel,
    by_column,
    clamped,
    group_work,
    invstd_of,
    members_from,
    row_constants,
    store_terms,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def add_residual(x: tl.tensor, residual: tl.tensor, total: tl.tensor, iterator: TileIterator, views: tl.tuple) -> None:
    work = program_work(iterator, False)
    value = load_tile(x, views.x, work.first, work, iterator) + load_tile(
        residual, views.residual, work.first, work, iterator
    )
    store_tile(total, views.total, work.first, value, work, iterator, False)


@jit
def measure_rows(x: tl.tensor, partials: tl.tensor, iterator: TileIterator, views: tl.tuple) -> None:
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    store_partials(partials, measure(x, views.x, work, iterator), work, iterator)


@jit
def combine_moments(
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    terms: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
) -> None:
    """Gives each row the centre, gain and shift that `normalize_rows` takes."""
    group, work = group_work(iterator, norm)
    moments, count = combine(partials, work, iterator, norm.members), iterator.reduced * norm.members.value
    high, low, squares = about_zero(moments, count) if norm.RMS else moments
    scale = invstd_of(squares, count, eps, norm)
    if mean is not None:
        tl.store(mean + group, high + low, work.exists)
    if invstd is not None:
        tl.store(invstd + group, scale, work.exists)
    if terms is not None:
        for start in range(0, norm.members.value, iterator.PARTIALS):
            channel, exists = members_from(start, work, iterator, norm)
            gain = scale * by_channel(weight, 1.0, channel, exists, iterator, norm)
            shift = by_channel(bias, 0.0, channel, exists, iterator, norm) - low * gain
            store_terms(terms, (high, gain, shift), channel, exists, iterator)


@jit
def _redo(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    eps: tl.tensor,
    squares: tl.tensor,
    x_view: TensorAccess,
    views: tl.tuple,
    work: WorkTile,
    iterator: TileIterator,
    norm: NormArguments,
    activation: tl.tuple,
) -> None:
    """Writes the rows again whose `squares` overflowed, unless their data is not finite.

    This comes last and reads x again, tile by tile, so that the usual path needs no more registers.
    """
    moments = remeasure((squares, squares, squares), x, x_view, work, iterator)
    work = WorkTile(
        work.split, work.kept, work.exists & ~is_finite(squares) & is_finite(squares_of(moments)), work.first
    )
    centre, low, squares = about_zero(moments, iterator.reduced) if norm.RMS else moments
    scale = invstd_of(squares, iterator.reduced, eps, norm)
    store_vector(mean, centre + low, work)
    store_vector(invstd, scale, work)
    for start in range(0, iterator.reduced, iterator.REDUCED):
        z = half_distance(load_tile(x, x_view, start, work, iterator), centre) * (2 * scale) - low * scale
        if norm.BY_COLUMN:
            z = z * by_column(weight, 1.0, start, iterator, norm)[0] + by_column(bias, 0.0, start, iterator, norm)[0]
        else:
            z *= by_channel(weight, 1.0, work.kept, work.exists, iterator, norm)
            z += by_channel(bias, 0.0, work.kept, work.exists, iterator, norm)
        if shortcut is not None:
            z += load_tile(shortcut, views.shortcut, start, work, iterator)
        store_tile(y, views.y, start, activate(z, activation), work, iterator, False)


@jit
def normalize_rows(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    terms: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    eps: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    norm: NormArguments,
    activation: tl.tuple,
    GIVEN: tl.constexpr,
) -> None:
    """Normalises one step of tiles, by `terms`, or by a `mean` and an `invstd` that are GIVEN.

    With neither, that step holds whole rows, whose statistics it takes itself.
    """
    IS_SECOND: tl.constexpr = GIVEN or terms is not None
    work = program_work(iterator, IS_SECOND)
    xs = load_tiles(x, views.x, work.first, work, iterator, IS_SECOND)
    residuals = load_tiles(residual, views.residual, work.first, work, iterator, False)
    shortcuts = load_tiles(shortcut, views.shortcut, work.first, work, iterator, False)
    weights, biases = (
        by_column(weight, 1.0, work.first, iterator, norm),
        by_column(bias, 0.0, work.first, iterator, norm),
    )
    values: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        value = xs[u]
        if residual is not None:
            value = (value.to(iterator.ACC_DTYPE) + residuals[u].to(iterator.ACC_DTYPE)).to(value.dtype)
            store_tile(total, views.total, work.first + u * iterator.REDUCED, value, work, iterator, False)
        values += (value.to(iterator.ACC_DTYPE),)
    if GIVEN:
        centre, _scale, gain, shift = row_constants(weight, bias, mean, invstd, work, iterator, norm)
    elif IS_SECOND:
        centre, gain, shift = load_vectors(terms, 3, work, iterator)
    else:
        gain = by_channel(weight, 1.0, work.kept, work.exists, iterator, norm)
        shift = by_channel(bias, 0.0, work.kept, work.exists, iterator, norm)
        if norm.RMS:
            powers = values[0] * values[0]
            for u in tl.static_range(1, iterator.UNROLL):
                powers += values[u] * values[u]
            centre, low, squares = tl.zeros_like(gain), tl.zeros_like(gain), tl.sum(powers, 0)
        else:
            centre, low, squares = measure_tiles(values, iterator)
        variance = squares / tl.cast(iterator.reduced, iterator.ACC_DTYPE)
        if norm.CLAMPED:
            scale = clamped(1 / tl.sqrt(variance), eps)
        else:
            scale = 1 / tl.sqrt(variance + tl.full((), eps, iterator.ACC_DTYPE))
        gain *= scale
        shift -= low * gain
    for u in tl.static_range(iterator.UNROLL):
        z = (half_distance(values[u], centre) * (2 * gain) if IS_SECOND else (values[u] - centre) * gain) + shift
        if norm.BY_COLUMN:
            z = z * weights[u] + biases[u]
        if shortcut is not None:
            z += shortcuts[u].to(iterator.ACC_DTYPE)
        store_tile(y, views.y, work.first + u * iterator.REDUCED, activate(z, activation), work, iterator, False)
    if not IS_SECOND:
        store_vector(mean, centre + low, work)
        store_vector(invstd, scale, work)
        if has_overflowed(x, squares):
            tl.debug_barrier()  # other threads may have written what this one now reads or overwrites
            source = x if residual is None else total
            _redo(
                source,
                weight,
                bias,
                shortcut,
                y,
                mean,
                invstd,
                eps,
                squares,
                views.x if residual is None else views.total,
                views,
                work,
                iterator,
                norm,
                activation,
            )
