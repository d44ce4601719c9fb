"""Gathers each channel's moments in the sm_90 fprop and dgrad kernel, and combines them into a norm's statistics.

A consumer warpgroup measures a tile's rounded outputs as distances from the mean of its first piece, and adds the
result to a partial result in global memory by Chan's update. A partial result is a pivot, the mean's distance from it,
the sum of squared deviations and a count. Tiles of pixels go round the partial results so that one warpgroup makes all
updates of each, in a fixed order. That needs no atomics, no zeroing and no registers between tiles.

Each phase of a transposed convolution has its own partial results, and for a group norm so has each sample.
"""

from __future__ import annotations

from solvent.kernels import sm90_registers
from solvent.kernels.channel_io import load_vector, store_vector
from solvent.kernels.moments import joined, over_lanes, remeasure, squares_of, update_running
from solvent.kernels.scaling import has_overflowed, inverse_deviation
from solvent.kernels.tile_iterator import TileIterator, program_work
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, MomentsLayout, Output, Shape
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents

PARTIAL_VALUES = 4


@jit
def extents(item: Item, axes: tl.tuple, output: Output, shape: Shape) -> tl.tuple:
    """How many pixels exist in a row of the tile, and how many rows. Only a patch has several."""
    down = 1
    if shape.patch_axes:
        rest, position = divide(item.pixel_tile, axes[0].length, False)
        across = tl.minimum(axes[0].out_size // len(axes[0].phases) - position * shape.width, shape.width)
        if shape.patch_axes > 1:
            HEIGHT: tl.constexpr = shape.pixels // shape.width
            above = divide(rest, axes[1].length, False)[1] * HEIGHT
            down = tl.minimum(axes[1].out_size // len(axes[1].phases) - above, HEIGHT)
    else:
        across = tl.minimum(output.pixels - item.pixel_tile * shape.pixels, shape.pixels)
    return across, down


@jit
def _halved(values: tl.tensor) -> tl.tuple:
    if values.shape[2] == 2:
        found = tl.split(values)
    else:
        even, odd = tl.split(tl.reshape(values, (64, 4, values.shape[2] // 2, 2)))
        found = _halved(even) + _halved(odd)
    return found


@jit
def _by_thread(piece: tl.tensor) -> tl.tuple:
    """Tiles with one value from each of the four threads that share a row. A thread has two of every eight columns."""
    pairs = tl.permute(tl.reshape(piece, (64, piece.shape[1] // 8, 4, 2)), (0, 2, 1, 3))
    return _halved(tl.reshape(pairs, (64, 4, piece.shape[1] // 4)))


@jit
def measured(piece: tl.tensor, earlier: tl.tuple, size: tl.tuple, shape: Shape, COLUMN: tl.constexpr) -> tl.tuple:
    """A block's centre, and each thread's sums of distances and of their squares, with one more piece."""
    across, down = size
    values, column = sm90_registers.widened(piece), sm90_registers.indices(piece)[1]
    if shape.patch_axes > 1:
        exists = (column % shape.width < across) & (column // shape.width < down - COLUMN // shape.width)
        count = across * tl.minimum(down, shape.piece // shape.width)
    else:
        exists, count = column < across - COLUMN, tl.minimum(across, shape.piece)
    if COLUMN == 0:  # rounded like the outputs, so that a constant channel's is exact
        centre = tl.sum(tl.where(exists[None, :], values, 0.0), 1) * (1 / count.to(tl.float32))
        centre = centre.to(piece.dtype).to(tl.float32)
    else:
        centre, earlier_sums, earlier_squares = earlier
    distances = _by_thread(tl.where(exists[None, :], values - centre[:, None], 0.0))
    sums, squares = distances[0], distances[0] * distances[0]
    if COLUMN > 0:
        sums, squares = sums + earlier_sums, squares + earlier_squares
    for i in tl.static_range(1, len(distances)):
        sums, squares = sums + distances[i], tl.fma(distances[i], distances[i], squares)
    return centre, sums, squares


@jit
def load_partial(
    partials: tl.tensor,
    piece: tl.tensor,
    row: tl.tensor,
    item: Item,
    moments_layout: MomentsLayout,
    axes: tl.tuple,
    output: Output,
) -> tl.tuple:
    """Where a block's partial result lies, which of its rows exist, and its values: all 0 on the first visit."""
    rows = row + sm90_registers.indices(piece)[0]
    sample, tile = divide(item.pixel_tile, moments_layout.sample_tiles, False)
    visit, partial = divide(moments_layout.sample_tiles.value - 1 - tile, moments_layout.partials, False)
    partial += sample * moments_layout.partials.value
    for a in tl.static_range(len(axes)):
        partial = partial * len(axes[a].phases) + item.residues[a]
    at, exists = (
        partials + (partial * 4 * moments_layout.channels + item.group * output.rows + rows),
        rows < output.rows,
    )
    values: tl.tuple = ()
    for kind in tl.static_range(4):
        values += (tl.load(at + kind * moments_layout.channels, exists & (visit > 0), 0.0),)
    return at, exists, values


@jit
def update_partial(partial: tl.tuple, tile: tl.tuple, size: tl.tuple, moments_layout: MomentsLayout) -> None:
    at, exists, values = partial
    pivot, mean, squares, count = values
    across, down = size
    centre, tile_sums, tile_squares = tile
    added = tl.cast(across * down, tl.float32)
    rest, more = sm90_registers.like(tl.sum(tile_sums, 1), centre), sm90_registers.like(tl.sum(tile_squares, 1), centre)
    pivot = tl.where(count == 0, centre, pivot)
    low, fraction = rest * (1 / added), added / (count + added)
    gap = centre - pivot + low - mean
    values = pivot, mean + gap * fraction, squares + (more - rest * low) + gap * gap * (count * fraction), count + added
    for kind in tl.static_range(4):
        tl.store(at + kind * moments_layout.channels, values[kind], exists)


@jit
def combine_partials(
    partials: tl.tensor,
    y: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    count: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    """A program combines all `count` partial results of its channels. It reads `y` only after an overflow."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    partial, channels = tl.arange(0, iterator.REDUCED), iterator.kept
    start = partials + partial * 4 * channels
    at, mask = start[:, None] + work.kept[None, :], (partial < count)[:, None] & work.exists[None, :]
    # Loaded where they are used, they would keep the GPU waiting again.
    old = load_vector(running_mean, 0.0, work, iterator), load_vector(running_var, 0.0, work, iterator)
    pivot, mean = tl.load(at, mask, 0.0), tl.load(at + channels, mask, 0.0)
    squares = tl.load(at + 2 * channels, mask, 0.0)
    counts = tl.load(start + 3 * channels + tl.program_id(0) * iterator.KEPT, partial < count, 0.0)
    moments = over_lanes(counts, tl.cast(iterator.reduced, tl.float32), pivot, mean, squares)
    if has_overflowed(y, squares_of(moments)):
        moments = remeasure(moments, y, views.y, work, iterator)
    high, low, deviations = moments
    store_vector(saved_mean, high + low, work)
    store_vector(saved_invstd, inverse_deviation(deviations, iterator.reduced, eps, True), work)
    if running_mean is not None:
        update_running(running_mean, running_var, old, moments, iterator.reduced, momentum, work)


@jit
def combine_groups(
    partials: tl.tensor,
    y: tl.tensor,
    saved_mean: tl.tensor,
    saved_invstd: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    groups: FastDivmod,
    members: FastDivmod,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    """`combine_partials` for a group norm. A row is one sample's group, whose `members` have `count` results each."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    sample, group = divide(work.kept, groups, False)
    channels = groups.value * members.value
    rows = sample * count * 4 * channels + group * members.value
    zeros = tl.zeros((iterator.REDUCED, iterator.KEPT), tl.float32)
    lanes = tl.zeros((iterator.REDUCED,), tl.float32), zeros, zeros, zeros
    for start in range(0, count * members.value, iterator.REDUCED):
        partial, member = divide(start + tl.arange(0, iterator.REDUCED), members, False)
        first = partials + (partial * 4 * channels + member)
        at, mask = first[:, None] + rows[None, :], (partial < count)[:, None] & work.exists[None, :]
        pivot, mean = tl.load(at, mask, 0.0), tl.load(at + channels, mask, 0.0)
        added = tl.load(first + 3 * channels, partial < count, 0.0)  # the same in every row
        lanes = joined(lanes, pivot, mean, tl.load(at + 2 * channels, mask, 0.0), added)
    counts, pivots, means, squares = lanes
    moments = over_lanes(counts, tl.cast(iterator.reduced, tl.float32), pivots, means, squares)
    if has_overflowed(y, squares_of(moments)):
        moments = remeasure(moments, y, views.y, work, iterator)
    high, low, deviations = moments
    store_vector(saved_mean, high + low, work)
    store_vector(saved_invstd, inverse_deviation(deviations, iterator.reduced, eps, False), work)
