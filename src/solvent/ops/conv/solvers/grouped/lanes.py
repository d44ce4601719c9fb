"""Maps the outputs of a grouped convolution to lanes, and tells where a lane is at each step.

A tile holds lanes by channels. On CUDA cores a lane is a thread, with one or a few channels of its own. On tensor cores
it is a row of the MMA, and a program's lanes share a block of groups, or a stack of such blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class RowAccess(NamedTuple):
    """A tensor's strides, and how its rows are accessed."""

    image: Integer
    channel: Integer
    outer: tuple[Integer, ...]
    row: Integer
    column: Integer
    vector_width: Integer  # columns that lie aligned in one access
    nchw: Integer  # whether columns are nearer in memory than channels


class Axis(NamedTuple):
    """The last axis, or the one down which a lane slides. `Stencil` explains the constants."""

    units: FastDivmod  # of an image: output tiles with their residues, or steps
    source_size: int
    out_size: int
    spacing: Integer
    origin: Integer
    outputs: Integer
    advance: Integer


class Outer(NamedTuple):
    """An axis that is not unrolled. A lane stays at one output position, and visits each tap."""

    out_size: FastDivmod
    source_size: int
    taps: Integer
    stride: Integer
    padding: Integer
    dilation: Integer


class LaneIterator(NamedTuple):
    """Where lanes go. The images are stacked into one tall image, which is cut into segments of `steps` steps.

    A work item is one output tile's columns of one segment.
    """

    width: Axis
    height: Axis
    outer: tuple[Outer, ...]  # innermost first
    images: int
    steps: int
    lead: int  # steps before a segment, whose rows reach into it
    first_unit: Integer
    lag: Integer
    backward: Integer
    channel_taps: Integer  # whether the channels of a group are visited like the taps of one more outer axis


class Channels(NamedTuple):
    """How channels are divided into blocks. A block is the channels of one tile."""

    blocks: FastDivmod
    together: FastDivmod  # on CUDA cores, neighbouring items that take one block before the next block's turn
    group_count: Integer
    groups: Integer  # of a block
    sources: Integer  # channels of a group
    outputs: Integer
    source_tile: Integer  # channels of a tile
    out_tile: Integer
    stack: Integer  # blocks of a program on tensor cores, and 0 on CUDA cores
    ragged: Integer  # whether the last program has too few groups
    opaque: Integer  # whether `carried` hides values from LLVM's vectoriser


@jit
def assign(program: tl.tensor, lane: tl.tensor, channels: Channels, INDEX_64: tl.constexpr) -> tl.tensor:
    """Each lane's item and block, shaped to broadcast to a tile."""
    if channels.stack == 0:
        rest, neighbour = divide(program * lane.shape[0] + lane[:, None], channels.together, INDEX_64)
        rest, block = divide(rest, channels.blocks, INDEX_64)
        item = rest * channels.together.value + neighbour
    else:
        rest, block = divide(program, channels.blocks, INDEX_64)
        item = rest * lane.shape[0] + lane[:, None]
        if channels.stack > 1:
            item, block = item[None, :, :], block * channels.stack + tl.arange(0, channels.stack)[:, None, None]
    return item, block


@jit
def across(COUNT: tl.constexpr, channels: Channels, AXIS: tl.constexpr) -> tl.tensor:
    """The indices 0 to COUNT, down a tile's rows (AXIS 0) or along its columns."""
    index = tl.expand_dims(tl.arange(0, COUNT), 1 - AXIS)
    if channels.stack > 1:
        index = index[None, :, :]
    return index


@jit
def block_channels(block: tl.tensor, index: tl.tensor, channels: Channels, EACH: tl.constexpr) -> tl.tensor:
    """The channels at `index` of a block whose groups have EACH, and whether they exist."""
    channel = block * (channels.groups * EACH) + index
    exists = tl.full(index.shape, True, tl.int1)
    if index.numel > channels.groups * EACH:
        exists = index < channels.groups * EACH
    if channels.ragged:
        exists = exists & (channel < channels.group_count * EACH)
    return channel, exists


@jit
def tile_channels(block: tl.tensor, channels: Channels) -> tl.tensor:
    """The channels of a source tile and whether they exist, then those of an output tile."""
    out_index = across(channels.out_tile, channels, 1)
    if channels.stack == 0:
        out, out_exists = block * channels.out_tile + out_index, tl.full((1, 1), True, tl.int1)
        source, source_exists = out // channels.outputs * channels.sources, out_exists
    else:
        source_index = across(channels.source_tile, channels, 1)
        source, source_exists = block_channels(block, source_index, channels, channels.sources)
        out, out_exists = block_channels(block, out_index, channels, channels.outputs)
    return source, source_exists, out, out_exists


@jit
def _residue(index: tl.tensor, SPACING: tl.constexpr) -> tl.tensor:
    if SPACING == 1:
        residue = 0
    else:
        index, residue = index // SPACING, index % SPACING
    return index, residue


@jit
def locate(item: tl.tensor, iterator: LaneIterator, INDEX_64: tl.constexpr) -> tl.tensor:
    """An item's start (its first step and row residue), first source and output column, and outer positions."""
    item, output_tile = divide(item, iterator.width.units, INDEX_64)
    output_tile, residue = _residue(output_tile, iterator.width.spacing)
    source_column = output_tile * (iterator.width.advance * iterator.width.spacing) + residue + iterator.width.origin
    out_column = output_tile * (iterator.width.outputs * iterator.width.spacing) + residue
    item, row_residue = _residue(item, iterator.height.spacing)
    positions: tl.tuple = ()
    for a in tl.static_range(len(iterator.outer)):
        item, position = divide(item, iterator.outer[a].out_size, INDEX_64)
        positions += (position,)
    return (item * iterator.steps - iterator.lead, row_residue), source_column, out_column, positions


@jit
def at_step(start: tl.tuple, step: tl.tensor, iterator: LaneIterator, INDEX_64: tl.constexpr) -> tl.tensor:
    """The image, whether it exists, and the first source and output row of the step's unit."""
    height = iterator.height
    first, residue = start
    image, unit = divide(first + step, height.units, INDEX_64)
    unit = (unit + iterator.first_unit) * height.spacing
    exists = (first + step >= 0) & (image < iterator.images)
    return image, exists, unit * height.advance + residue + height.origin, unit * height.outputs + residue


@jit
def outer_offset(positions: tl.tuple, view: RowAccess) -> tl.tensor:
    offset = 0
    for a in tl.static_range(len(positions)):
        offset += positions[a] * view.outer[a]
    return offset


@jit
def tap_offset(
    index: tl.tensor,
    positions: tl.tuple,
    axes: tl.tuple,
    strides: tl.tuple,
    BACKWARD: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tensor:
    """The source offset of one tap of some `Outer` axes, whether it is inside, and what is left of its index."""
    offset, inside = 0, True
    for a in tl.static_range(len(positions)):
        axis = axes[a]
        shift = index % axis.taps * axis.dilation - axis.padding
        index //= axis.taps
        if BACKWARD:
            position = (positions[a] - shift) // axis.stride
            inside &= position * axis.stride == positions[a] - shift
        else:
            position = positions[a] * axis.stride + shift
        inside &= within(position, axis.source_size, INDEX_64)
        offset += position * strides[a]
    return offset, inside, index


@jit
def outer_tap(
    index: tl.tensor, positions: tl.tuple, iterator: LaneIterator, view: RowAccess, INDEX_64: tl.constexpr
) -> tl.tensor:
    """The source offset of one tap of the outer axes, and whether it is inside."""
    offset, inside, index = tap_offset(index, positions, iterator.outer, view.outer, iterator.backward, INDEX_64)
    if iterator.channel_taps:
        offset += index * view.channel
    return offset, inside
