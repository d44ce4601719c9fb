"""Mean and variance of rows inside a kernel, accurate whatever the offset of the data.

Each lane (one reduced position of a tile) sums its elements' distances from a centre, which follows the lane's mean.
A row's moments are (high, low, squares). The mean is high + low, so that x - mean keeps its digits when both are large.
`squares` is the sum of squared deviations, and is negative where it is scaled, as `scaling` describes.
"""

from __future__ import annotations

from solvent.kernels.channel_io import load_partials, store_vector
from solvent.kernels.coordinates import coordinates, offset_of
from solvent.kernels.scaling import (
    any_overflow,
    has_overflowed,
    plain_squares,
    recovered,
    recovered_squares,
    scaled_squares,
    small,
    times_variance,
)
from solvent.kernels.tile_iterator import (
    TensorAccess,
    TileIterator,
    WorkTile,
    kept_offsets,
    load_tiles,
    reduced_count,
    reduced_indices,
    step_stride,
)
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl


@jit
def squares_of(moments: tl.tuple) -> tl.tensor:
    _high, _low, squares = moments
    return squares


@jit
def _average(weight: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The weighted sum over lanes. A plain product would be fused into the sum, and threads would round differently."""
    return tl.sum(tl.fma(weight, values, tl.zeros_like(values)), 0)


@jit
def over_lanes(count: tl.tensor, total: tl.tensor, pivot: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Each row's moments, from its lanes' counts, means and squared deviations. A lane's mean is `pivot + mean`."""
    weight = (count / total)[:, None]
    high = _average(weight, pivot + mean)
    high += _average(weight, pivot - high + mean)  # now a constant row's is exact
    gap = pivot - high + mean
    low = _average(weight, gap)
    squares = tl.sum(squares + count[:, None] * gap * gap, 0) - total * low * low
    return high, low, tl.where(squares < 0, 0, squares)


@jit
def joined(lanes: tl.tuple, high: tl.tensor, low: tl.tensor, more: tl.tensor, added: tl.tensor) -> tl.tuple:
    """Each lane's count, pivot, mean and squared deviations, after Chan's update with `added` more elements."""
    count, pivot, mean, squares = lanes
    pivot = tl.where(count[:, None] == 0, high, pivot)
    count += added
    value = high - pivot + low
    change = added[:, None] * (value - mean)
    mean += change * (1 / tl.maximum(count, 1))[:, None]
    return count, pivot, mean, squares + (more + change * (value - mean))


@jit
def _scaled_moments(first: tl.tensor, view: TensorAccess, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """The moments of the program's part of the row that starts at `first`, on data scaled against overflow."""
    LANES: tl.constexpr = 32 if iterator.REDUCED * iterator.KEPT <= 256 else 128
    STEP: tl.constexpr = iterator.REDUCED * iterator.UNROLL
    zeros, total = tl.zeros((LANES, 1), iterator.ACC_DTYPE), reduced_count(work.split, iterator)
    lanes = tl.zeros((LANES,), iterator.ACC_DTYPE), zeros, zeros, zeros
    for start in range(0, total, LANES):
        turn = start + tl.arange(0, LANES)
        position = coordinates(
            work.first + turn // STEP * step_stride(iterator) + turn % STEP, iterator.reduced_axes, iterator.INDEX_64
        )
        values = tl.load(first + offset_of(position, view.reduced_strides, 1, False), turn < total, 0.0)
        lanes = joined(
            lanes, values.to(iterator.ACC_DTYPE)[:, None] * small(zeros), 0, 0, (turn < total).to(iterator.ACC_DTYPE)
        )
    count, pivot, mean, squares = lanes
    return over_lanes(count, total.to(iterator.ACC_DTYPE), pivot, mean, squares)


@jit
def remeasure(moments: tl.tuple, x: tl.tensor, view: TensorAccess, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """The moments of the program's elements, with those that overflowed measured again.

    Rows are taken one at a time, as a whole tile would raise the register count of the kernel's usual path.
    """
    high, low, squares = moments
    rows = tl.arange(0, iterator.KEPT)
    for row in range(iterator.KEPT):
        is_next = (rows == row) & work.exists
        if any_overflow(tl.where(is_next, squares, 0)):
            first = x + tl.sum(tl.where(is_next, kept_offsets(view, work, iterator), 0))
            new_high, new_low, new_squares = _scaled_moments(first, view, work, iterator)
            scaled = tl.sum(new_high), tl.sum(new_low), tl.sum(new_squares)
            new_high, new_low, new_squares = recovered((high, low, squares), scaled)
            high = tl.where(is_next, new_high, high)
            low = tl.where(is_next, new_low, low)
            squares = tl.where(is_next, new_squares, squares)
    return high, low, squares


@jit
def about_zero(moments: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The moments that RMS norm takes: a mean of 0, and the sum of the elements' own squares."""
    high, low, squares = moments
    mean, factor, count = high + low, small(high), tl.cast(count, high.dtype)
    scaled = scaled_squares(squares, factor) + count * (mean * factor) * (mean * factor)
    return (
        tl.zeros_like(high),
        tl.zeros_like(high),
        recovered_squares(plain_squares(squares) + count * mean * mean, scaled),
    )


@jit
def measure(x: tl.tensor, view: TensorAccess, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """The moments of the program's part of its rows."""
    lane = tl.arange(0, iterator.REDUCED)
    centre = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
    sums, squares, seen = centre, centre, tl.zeros((), iterator.ACC_DTYPE)
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        tiles = load_tiles(x, view, start, work, iterator, False)
        moved = tl.where(seen == 0, tiles[0].to(iterator.ACC_DTYPE), centre + sums * (1 / seen))
        move = moved - centre
        rest = sums - seen * move
        centre, sums, squares = moved, rest, squares - move * (sums + rest)
        for u in tl.static_range(iterator.UNROLL):
            exists = start + u * iterator.REDUCED + lane < iterator.reduced
            distance = tl.where(exists[:, None], tiles[u].to(iterator.ACC_DTYPE) - centre, 0)
            sums += distance
            squares += distance * distance
        seen += iterator.UNROLL
    total = reduced_count(work.split, iterator)
    count = tl.cdiv(total - lane, iterator.REDUCED).to(iterator.ACC_DTYPE)
    mean = sums * (1 / tl.maximum(count, 1))[:, None]
    moments = over_lanes(count, total.to(iterator.ACC_DTYPE), centre, mean, squares - sums * mean)
    if has_overflowed(x, squares_of(moments)):
        moments = remeasure(moments, x, view, work, iterator)
    return moments


@jit
def measure_tiles(tiles: tl.tuple, iterator: TileIterator) -> tl.tuple:
    """The moments of whole rows held in registers. An overflow is not repaired, and masked elements must be 0."""
    inverse_count = 1 / tl.cast(iterator.reduced, iterator.ACC_DTYPE)
    total = tiles[0]
    for u in tl.static_range(1, iterator.UNROLL):
        total += tiles[u]
    high = tl.fma(tl.sum(total, 0), inverse_count, 0.0)  # a plain product would enter each distance unrounded
    sums, squares = tl.zeros_like(total), tl.zeros_like(total)
    for u in tl.static_range(iterator.UNROLL):
        distance = tl.where(reduced_indices(u * iterator.REDUCED, iterator)[1], tiles[u] - high, 0)
        sums += distance
        squares += distance * distance
    rest, around_high = tl.sum(sums, 0), tl.sum(squares, 0)
    low = rest * inverse_count
    deviations = around_high - rest * low
    # Only a constant row leaves so little. Far from 0, the rounding of `low` would pass for its spread.
    is_constant = deviations < around_high * 2.0**-21
    return tl.where(is_constant, high + low, high), tl.where(is_constant, 0, low), tl.where(is_constant, 0, deviations)


@jit
def _combined(
    partials: tl.tensor, work: WorkTile, iterator: TileIterator, members: tl.tuple, SCALED: tl.constexpr
) -> tl.tuple:
    zeros = tl.zeros((iterator.PARTIALS, iterator.KEPT), iterator.ACC_DTYPE)
    lanes = tl.zeros((iterator.PARTIALS,), iterator.ACC_DTYPE), zeros, zeros, zeros
    size = 1 if members is None else members.value
    for start in range(0, iterator.splits * size, iterator.PARTIALS):
        split, first = start + tl.arange(0, iterator.PARTIALS), partials
        if members is not None:
            split, member = divide(split, members, iterator.INDEX_64)
            first += member[:, None]
        high, low, more = load_partials(first, 3, split, work, iterator)
        if SCALED:
            high, low, more = high * small(high), low * small(low), scaled_squares(more, small(more))
        added = tl.where(split < iterator.splits, reduced_count(split, iterator), 0).to(iterator.ACC_DTYPE)
        lanes = joined(lanes, high, low, plain_squares(more), added)
    count, pivot, mean, squares = lanes
    return over_lanes(count, tl.cast(iterator.reduced * size, iterator.ACC_DTYPE), pivot, mean, squares)


@jit
def combine(partials: tl.tensor, work: WorkTile, iterator: TileIterator, members: tl.tuple) -> tl.tuple:
    """The moments of whole rows, from the partial moments that each split stored.

    If `members` is a divisor, they are of groups of that many rows, each of which starts at one of the program's rows.
    """
    moments = _combined(partials, work, iterator, members, False)
    if any_overflow(squares_of(moments)):
        moments = recovered(moments, _combined(partials, work, iterator, members, True))
    return moments


@jit
def update_running(
    running_mean: tl.tensor,
    running_var: tl.tensor,
    old: tl.tuple,
    moments: tl.tuple,
    count: tl.tensor,
    momentum: tl.tensor,
    work: WorkTile,
) -> None:
    old_mean, old_var = old
    high, low, squares = moments
    kept, taken = tl.full((), 1 - momentum, high.dtype), tl.full((), momentum, high.dtype)
    store_vector(running_mean, old_mean * kept + (high + low) * taken, work)
    store_vector(running_var, old_var * kept + times_variance(taken, squares, tl.maximum(count - 1, 1)), work)
