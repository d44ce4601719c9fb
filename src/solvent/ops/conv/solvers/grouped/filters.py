"""Loads weights as rows of tiles: a lane's own on CUDA cores, and block-diagonal matrices on tensor cores."""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.grouped.lanes import Channels, LaneIterator, across, block_channels
from solvent.ops.conv.solvers.grouped.rows import oriented, part, repeated, unzipped
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Filters(NamedTuple):
    """The weights' strides, and the taps of the sliding axis and the last axis."""

    group: Integer
    output: Integer
    source: Integer
    outer: tuple[Integer, ...]
    row: Integer
    column: Integer
    rows: Integer
    columns: Integer
    spans: Integer  # the pieces of a row
    side_by_side: Integer  # whether one load can take a lane's channels


@jit
def _span(pointers: tl.tensor, stride: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    shifts = tl.arange(0, LENGTH)[None, None, :] * stride
    return unzipped(oriented(tl.load(oriented(pointers[:, :, None] + shifts))).to(tl.float32))


@jit
def lane_values(
    pointers: tl.tensor, channel_stride: tl.tensor, stride: tl.tensor, CHANNELS: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tuple:
    """Loads LENGTH tiles, a channel at a time: one strided load would spread a lane over several threads."""
    if CHANNELS == 1:
        tiles = _span(pointers, stride, LENGTH)
    else:
        evens = lane_values(pointers, 2 * channel_stride, stride, CHANNELS // 2, LENGTH)
        odds = lane_values(pointers + channel_stride, 2 * channel_stride, stride, CHANNELS // 2, LENGTH)
        tiles = ()
        for i in tl.static_range(LENGTH):
            tiles += (tl.interleave(evens[i], odds[i]),)
    return tiles


@jit
def first_tap(block: tl.tensor, channels: Channels, filters: Filters) -> tl.tensor:
    """The offsets of a tile's weights at the first tap, and which of them exist."""
    if channels.stack == 0:
        out = block * channels.out_tile
        if filters.side_by_side:
            out = out + across(channels.out_tile, channels, 1)
        offsets, exists = out // channels.outputs * filters.group + out % channels.outputs * filters.output, True
    else:
        source, out = across(channels.source_tile, channels, 0), across(channels.out_tile, channels, 1)
        exists = block_channels(block, source, channels, channels.sources)[1]
        exists = exists & block_channels(block, out, channels, channels.outputs)[1]
        offsets = block * channels.groups * filters.group
        if channels.groups > 1:
            exists &= source // channels.sources == out // channels.outputs
            offsets += out // channels.outputs * filters.group
            source, out = source % channels.sources, out % channels.outputs
        offsets = offsets + source * filters.source + out * filters.output
    return offsets, exists


@jit
def _lane_row(weights: tl.tensor, channels: Channels, filters: Filters, SPANS: tl.constexpr) -> tl.tuple:
    row: tl.tuple = ()
    for i in tl.static_range(len(SPANS)):
        first = weights + SPANS[i][0] * filters.column
        if filters.side_by_side:
            row += _span(first, filters.column, SPANS[i][1])
        else:
            row += lane_values(first, filters.group, filters.column, channels.out_tile, SPANS[i][1])
    return row


@jit
def at_outer_tap(weights: tl.tensor, index: tl.tensor, iterator: LaneIterator, filters: Filters) -> tl.tensor:
    for a in tl.static_range(len(iterator.outer)):
        weights += index % iterator.outer[a].taps * filters.outer[a]
        index //= iterator.outer[a].taps
    if iterator.channel_taps:
        weights += index * filters.source
    return weights


@jit
def load_filter(
    weights: tl.tensor,
    exists: tl.tensor,
    index: tl.tensor,
    iterator: LaneIterator,
    channels: Channels,
    filters: Filters,
) -> tl.tuple:
    """The rows of weights at one tap of the outer axes."""
    weights = at_outer_tap(weights, index, iterator, filters)
    if channels.stack > 0:
        rows: tl.tuple = ()
        for r in tl.static_range(filters.rows):
            row: tl.tuple = ()
            for s in tl.static_range(filters.columns):
                row += (tl.load(weights + (r * filters.row + s * filters.column), exists, 0.0),)
            rows += (row,)
    else:
        # Triton's time for each load grows with the kernel. It sees one row here, and LLVM unrolls the loop.
        rows = repeated(tl.zeros((weights.shape[0], channels.out_tile), tl.float32), filters.rows, filters.columns)
        for r in tl.range(filters.rows, num_stages=1):
            rows = part(rows, 1, filters.rows)
            rows += (_lane_row(weights + r * filters.row, channels, filters, filters.spans),)
    return rows
