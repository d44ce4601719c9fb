"""How the sm_90 wgrad kernels divide their work: items, the blocks of a tile, and where steps load and tiles store."""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90_registers
from solvent.ops.conv.solvers.sm90 import prologue
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer


class Axis(NamedTuple):
    length: FastDivmod  # in steps, or for im2col in pixels
    extent: int  # of each of them in the gradient
    first: int  # where the first of them starts in x
    step: int  # from one to the next there
    dilation: int
    taps: int
    tap_tiles: FastDivmod
    tile_taps: int  # from one tile to the next
    line_taps: int  # from one line to the next
    block_taps: int  # from one block to the next


class Work(NamedTuple):
    """How the work is divided. Programs take items in turn; an item is a tile and a split of K."""

    items: int
    column_tiles: FastDivmod
    row_tiles: FastDivmod
    groups: FastDivmod
    chunks: FastDivmod  # blocks that one tap's channels take
    blocks: int
    steps: int
    steps_per_split: int
    rows: Integer  # of a group
    channels: Integer  # of a group
    row_stride: Integer  # of the output
    split_stride: Integer
    line_bytes: int  # from one line to the next in a load of x
    block_bytes: int
    bias_steps: int  # each line's share of a split
    rewriting: prologue.Rewriting | Fixed


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    dtype: Integer
    rows: Integer
    lines: Integer
    blocks: Integer  # in a line
    channels: Integer  # in a block
    pixels: Integer  # in a step
    piece: Integer
    warpgroups: Integer
    is_patch: Integer
    is_swapped: Integer  # whether x and the gradient have changed places, which transposes and flips the output
    is_im2col: Integer  # whether x's TMA descriptor is in im2col mode
    nchw_boxes: Integer  # square TMA boxes in a load of NCHW, and otherwise 0
    rewriters: Integer  # the warps, if any, that change each load of x before the consumers get it
    vector: Integer
    use_pdl: Integer
    ones_bytes: Integer  # 0 without a bias gradient


class Item(NamedTuple):
    column_tile: tl.tensor
    row: tl.tensor
    group: tl.tensor
    split: tl.tensor
    first_step: tl.tensor
    last_step: tl.tensor


@jit
def item_of(number: tl.tensor, work: Work, shape: Shape) -> Item:
    number, column_tile = divide(number, work.column_tiles, False)
    number, row_tile = divide(number, work.row_tiles, False)
    split, group = divide(number, work.groups, False)
    first = split * work.steps_per_split
    last = tl.minimum(first + work.steps_per_split, work.steps)
    return Item(column_tile, row_tile * shape.rows, group, split, first, last)


@jit
def _block(item: Item, line: tl.tensor, block: tl.tensor, work: Work, axes: tl.tuple, shape: Shape) -> tl.tuple:
    """A block's first channel, its tap along each axis, and whether it exists."""
    index = item.column_tile
    if not shape.is_patch:
        index = (index * shape.lines + line) * shape.blocks + block
    exists = index < work.blocks
    index, chunk = divide(tl.minimum(index, work.blocks - 1), work.chunks, False)
    taps: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        index, tap = divide(index, axes[a].tap_tiles, False)
        if shape.is_patch:
            tap = tap * axes[a].tile_taps + line * axes[a].line_taps + block * axes[a].block_taps
            exists &= tap < axes[a].taps
        taps += (tap,)
    return chunk * shape.channels, taps, exists


@jit
def loads(item: Item, work: Work, axes: tl.tuple, shape: Shape) -> tl.tuple:
    """The first channel of each load of x in a step, and its shift along each axis."""
    channels: tl.tuple = ()
    shifts: tl.tuple = ()
    for load in tl.static_range(1 if shape.is_patch else shape.lines * shape.blocks):
        channel, taps, _ = _block(item, 0, tl.cast(load, tl.int32), work, axes, shape)
        shift: tl.tuple = ()
        for a in tl.static_range(len(axes)):
            shift += (taps[a] * axes[a].dilation,)
        channels += (item.group * work.channels + channel,)
        shifts += (shift,)
    return channels, shifts


@jit
def x_place(step: tl.tensor, shift: tl.tuple, axes: tl.tuple, shape: Shape) -> tl.tuple:
    """Where a step starts in x: along each axis, and then in the batch. Only a patch starts at its `shift`."""
    image = step * (1 if shape.is_patch else shape.pixels)
    place: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        image, position = divide(image, axes[a].length, False)
        place += (axes[a].first + position * axes[a].step + (shift[a] if shape.is_patch else 0),)
    place += (image,)
    return place


@jit
def patch_place(step: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """Where a step's patch starts in the gradient."""
    place: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        step, position = divide(step, axes[a].length, False)
        place += (position * axes[a].extent,)
    place += (step,)
    return place


@jit
def store(
    piece: tl.tensor,
    rows: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    item: Item,
    out: tl.tensor,
    work: Work,
    axes: tl.tuple,
    shape: Shape,
) -> None:
    """Stores a piece that has these `rows` of the tile, and starts at this `column` of a line."""
    channel, taps, exists = _block(item, line, column // shape.channels, work, axes, shape)
    tap = 0
    for a in tl.static_range(len(axes) - 1, -1, -1):
        tap = tap * axes[a].taps + (axes[a].taps - 1 - taps[a] if shape.is_swapped else taps[a])
    _, channels = sm90_registers.indices(piece)
    rows += item.row
    channels += tl.multiple_of(channel + column % shape.channels, piece.shape[1])
    out += item.split * work.split_stride
    if shape.is_swapped:
        out += tap * work.rows
        offsets = rows[:, None] + ((item.group * work.channels + channels) * work.row_stride)[None, :]
    else:
        out += tap * work.channels
        offsets = ((item.group * work.rows + rows) * work.row_stride)[:, None] + channels[None, :]
    tl.store(out + offsets, piece, ((rows < work.rows) & exists)[:, None] & (channels < work.channels)[None, :])
