"""Brings x to the sm_90 kernels for layers with a few input channels, from any layout.

A tile is a run of output pixels. A warpgroup copies the window of x that it reads to shared memory, in channels last
and with its padding. There the terms under one row of the filter lie side by side, and threads gather them as WGMMA's
register operand, 32 bits at a time. So x needs no alignment, and nothing is copied in global memory.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90_shared
from solvent.ops.conv.solvers.operands import add_vectorized
from solvent.ops.conv.solvers.tiles import nearest_tf32
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Axis(NamedTuple):
    positions: FastDivmod  # of the output
    size: int  # of x
    step: int
    padding: int
    x_stride: int
    weight_stride: int


class Work(NamedTuple):
    columns: Axis
    rows: Axis
    slices: Axis
    tiles: int
    tile_pixels: int
    line_tiles: FastDivmod
    line_pixels: Integer
    plane_lines: FastDivmod
    batch_stride: int  # of x
    channel_stride: int
    in_vectors: Integer  # whether x is copied 16 bytes at a time
    filters: Integer
    window_start: int  # in shared memory, as the next three
    window_bytes: int
    slice_bytes: int
    row_bytes: int


class Shape(NamedTuple):
    """The constants that are compiled into the kernels."""

    dtype: Integer
    itemsize: Integer
    channels: Integer
    padded: Integer  # the channels of a window
    filter_columns: Integer
    filter_rows: Integer
    filter_slices: Integer
    lead: Integer  # 1 if the terms under a row of the filter start in the middle of a word
    row_words: Integer  # under a row of the filter, with any that fill it up
    filters: Integer  # in a tile
    piece: Integer
    blocks: Integer  # of 64 terms, in wgrad
    warpgroups: Integer
    copied_rows: Integer  # of a window, at once
    copied_elements: Integer
    pixels_fastest: Integer  # in y
    vector: Integer
    use_pdl: Integer


class Tile(NamedTuple):
    image: tl.tensor
    slice: tl.tensor
    line: tl.tensor  # in its image
    start: tl.tensor  # in its line
    pixels: tl.tensor
    row: tl.tensor  # of the output, where the window starts
    column: tl.tensor
    skipped: tl.tensor  # the pixels of the window's first row before the tile


@jit
def tile_of(number: tl.tensor, work: Work) -> Tile:
    line, start = divide(number, work.line_tiles, False)
    plane, line = divide(line, work.plane_lines, False)
    image, slice_ = divide(plane, work.slices.positions, False)
    start *= work.tile_pixels
    row, column = divide(start, work.columns.positions, False)
    skipped = tl.where(work.line_pixels > work.columns.positions.value, column, 0)
    pixels = tl.minimum(work.tile_pixels, work.line_pixels - start)
    return Tile(
        image, slice_, slice_ * work.plane_lines.value + line, start, pixels, line + row, column - skipped, skipped
    )


@jit
def store_terms(addresses: tl.tensor, values: tl.tensor, mask: tl.tensor, shape: Shape) -> None:
    if shape.itemsize == 4:
        values = nearest_tf32(values)
    sm90_shared.store_pairs(addresses, values, mask, False)


@jit
def _rows_of_x(row: tl.tensor, tap: tl.tensor, tile: Tile, work: Work) -> tl.tuple:
    """The offsets in x of these rows of a window's slice, and which of them are not padding."""
    row += tile.row * work.rows.step - work.rows.padding
    slice_ = tile.slice * work.slices.step - work.slices.padding + tap
    offsets = row * work.rows.x_stride + (slice_ * work.slices.x_stride + tile.image * work.batch_stride)
    return offsets, within(row, work.rows.size, False) & within(slice_, work.slices.size, False)


@jit
def _copy_elements(
    x: tl.tensor, window: tl.tensor, rows: tl.tensor, length: tl.tensor, tile: Tile, work: Work, shape: Shape
) -> None:
    elements, some_rows = sm90_shared.stage_indices(shape.copied_elements, shape.copied_rows, 1, 1, 4)
    for first in range(0, length, shape.copied_elements):
        element = first + elements
        column = tile.column * work.columns.step - work.columns.padding + element // shape.padded
        channel = element % shape.padded
        is_inside = (element < length) & within(column, work.columns.size, False) & (channel < shape.channels)
        offsets = column * work.columns.x_stride + channel * work.channel_stride
        for tap in range(shape.filter_slices):
            for first_row in range(0, rows, shape.copied_rows):
                row = first_row + some_rows
                starts, exists = _rows_of_x(row, tap, tile, work)
                mask = is_inside[:, None] & (exists & (row < rows))[None, :]
                values = tl.load(x + (offsets[:, None] + starts[None, :]), mask, 0.0)
                targets = window + tap * work.slice_bytes + row * work.row_bytes
                mask = (element < length)[:, None] & (row < rows)[None, :]
                store_terms((element * shape.itemsize)[:, None] + targets[None, :], values, mask, shape)


@jit
def _copy_vectors(
    x: tl.tensor,
    window: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    tile: Tile,
    work: Work,
    shape: Shape,
) -> None:
    """Copies the elements from `start` to `end` of aligned rows in channels last. Idle threads repeat the last ones."""
    VECTOR: tl.constexpr = 16 // shape.itemsize
    some_rows, elements = sm90_shared.stage_indices(shape.copied_rows, 128 * VECTOR, VECTOR, 32, 4)
    for first in range(start, end, 128 * VECTOR):
        vector = tl.minimum(first + elements // VECTOR * VECTOR, end - 1) & -VECTOR
        element = add_vectorized(vector, elements % VECTOR, VECTOR)
        is_inside = tl.max_constancy((vector >= 0) & (vector < work.columns.size * shape.channels), VECTOR)
        for tap in range(shape.filter_slices):
            for first_row in range(0, rows, shape.copied_rows):
                row = tl.minimum(first_row + some_rows, rows - 1)
                starts, exists = _rows_of_x(row, tap, tile, work)
                offsets = (starts // VECTOR * VECTOR)[:, None] + element[None, :]
                values = tl.load(x + offsets, exists[:, None] & is_inside[None, :], 0.0)
                if shape.itemsize == 4:
                    values = nearest_tf32(values)
                targets = window + tap * work.slice_bytes + row * work.row_bytes
                sm90_shared.store_vectors(
                    targets[:, None] + ((element - start) * shape.itemsize)[None, :], values, VECTOR
                )


@jit
def copy_window(x: tl.tensor, window: tl.tensor, tile: Tile, work: Work, shape: Shape) -> tl.tensor:
    """Copies the tile's window, whose elements keep their places within 16 bytes. Returns its first word's offset."""
    rows = divide(tile.skipped + tile.pixels - 1, work.columns.positions, False)[0] * work.rows.step + shape.filter_rows
    width = tl.minimum(work.columns.positions.value, tile.skipped + tile.pixels)
    length = ((width - 1) * work.columns.step + shape.filter_columns) * shape.padded
    start = (tile.column * work.columns.step - work.columns.padding) * shape.padded
    before = start & (16 // shape.itemsize - 1)
    tl.debug_barrier()  # the last window has been read
    if work.in_vectors:
        _copy_vectors(x, window, rows, start - before, start + length, tile, work, shape)
    else:
        _copy_elements(x, window + before * shape.itemsize, rows, length, tile, work, shape)
    tl.debug_barrier()
    return before * shape.itemsize & -4


@jit
def pixel_places(pixel: tl.tensor, tile: Tile, work: Work, shape: Shape) -> tl.tensor:
    """Where these pixels of a tile have their first term in the window. Those beyond it repeat its last."""
    row, column = divide(tile.skipped + tl.minimum(pixel, tile.pixels - 1), work.columns.positions, False)
    return row * (work.rows.step * work.row_bytes) + column * (work.columns.step * shape.padded * shape.itemsize)


@jit
def row_place(row: tl.tensor, work: Work, shape: Shape) -> tl.tensor:
    """Where a row of the filter starts in the window, counted from the first."""
    return row // shape.filter_rows * work.slice_bytes + row % shape.filter_rows * work.row_bytes
