"""Moves 16 rows of a tile between an image of either layout and shared memory, where each channel has its own plane.

The images of a batch form one tall image, and neighbours share their padding. A program slides down a segment of it.
A 1D image is folded: each tile of columns becomes a row.

A plane consists of blocks of 8 columns. A block keeps its even rows one after another, and likewise its odd rows. So
every second row of 16 makes an 8 x 8 matrix of 128 adjacent bytes, which `ldmatrix` reads without bank conflicts from
any first row. To slide down by 16 rows, all planes move 128 bytes ahead: the rows that are still needed stay in place,
and the new ones overwrite those that the next block no longer needs.

In channels last a warp's 16-byte accesses take 8 columns, and `stmatrix` and `ldmatrix` transpose them.
"""

# Kernels grow tuples from (), and Triton takes an annotation on a local to mean a constant.
# mypy: disable-error-code="assignment, misc"

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import warp
from solvent.runtime.indexing import FastDivmod, divide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Image(NamedTuple):
    height: int
    width: int
    padding: int  # rows of the tall image above each image
    image_stride: int
    channel_stride: int
    row_stride: int
    column_stride: Integer  # compiled in, so that a thread's accesses share one address register


class Planes(NamedTuple):
    """Where a tile lies in shared memory, in bytes, and how the threads share its accesses. All is compiled in."""

    start: Integer
    channel_stride: Integer
    skew: Integer  # added for every 8 channels, which spreads a transposition over all banks
    parity_stride: Integer
    block_stride: Integer
    blocks: Integer
    halo: Integer  # rows that stay from the step before
    fold: Integer  # in 1D, the columns from one row's start to the next one's
    left: Integer  # columns before the output's first
    channels_last: Integer
    size: Integer  # bytes of one access
    lanes: Integer  # threads side by side along the image's innermost dimension
    column_step: Integer  # between a thread's accesses
    column_accesses: Integer
    channel_step: Integer
    channel_accesses: Integer
    prefetches: Integer  # whether `prefetch_rows` does anything
    is_late: Integer  # whether the next rows are loaded after a step's products, which frees registers during them


class Grid(NamedTuple):
    """How the work is divided. Programs go through the channels first, then the columns, then the rest."""

    channel_tiles: FastDivmod
    column_tiles: FastDivmod
    period: FastDivmod  # rows of the tall image for each image
    images: int
    channels: int
    rows: int  # of a segment
    steps: int
    idle_steps: int  # the first ones, which only load the halo


class Tile(NamedTuple):
    """A program's first channel and output column, and the rows of the tall image that it needs."""

    channel: tl.tensor
    column: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor


@jit
def plane_address(base: tl.tensor, planes: Planes, channel: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The address of a row in the channel's first block."""
    address = base + planes.start + channel * planes.channel_stride + (channel >> 3) * planes.skew
    return address + (row & 1) * planes.parity_stride + (row >> 1) * 16


@jit
def matrices_address(base: tl.tensor, planes: Planes, channel: tl.tensor, thread: tl.tensor) -> tl.tensor:
    """The lane's address for two matrices: the even and the odd ones of a block's first 16 rows."""
    return plane_address(base, planes, channel, (thread & 7) * 2 + (thread >> 3 & 1))


@jit
def clear(base: tl.tensor, planes: Planes, thread: tl.tensor, CHANNELS: tl.constexpr, WARPS: tl.constexpr) -> None:
    """Fills the planes with zeros, since the first step's halo is never loaded and might be NaN."""
    size = CHANNELS * planes.channel_stride + CHANNELS // 8 * planes.skew
    for first in range(0, size, 512 * WARPS):
        offset = first + 16 * thread
        warp.store_shared(base + planes.start + offset, (0, 0, 0, 0), offset < size, 16)
    warp.barrier()


@jit
def _place(thread: tl.tensor, planes: Planes) -> tl.tuple:
    """The row, column and channel of the tile at which the thread's first access starts."""
    if planes.channels_last:
        piece = (thread >> 5) * 4 + (thread & 3)
        row = piece // planes.lanes
        column, channel = (row >> 4) * 8 + (thread >> 2 & 7), piece % planes.lanes * 8
    else:
        row = thread // planes.lanes
        column, channel = thread % planes.lanes * (planes.size // 2), row >> 4
    return row & 15, column, channel


@jit
def _shared_place(base: tl.tensor, planes: Planes, thread: tl.tensor) -> tl.tuple:
    """The address and the column of the thread's first access to shared memory."""
    if planes.channels_last:  # the lane points at one of the 8 channels that some lane of the first four has loaded
        row, column, channel = _place(thread // 32 * 32 + (thread >> 1 & 3), planes)
        channel += (thread >> 3 & 3) * 2 + (thread & 1)
    else:
        row, column, channel = _place(thread, planes)
    address = plane_address(base, planes, channel, row + planes.halo)
    return address + (column >> 3) * planes.block_stride + (column & 7) * 2, column


@jit
def _row_start(image: Image, planes: Planes, grid: Grid, tile: Tile, row: tl.tensor) -> tl.tuple:
    """For a row of the tall image: its offset, the planes' first column in it, and whether it is to be accessed."""
    row = warp.opaque(row)
    is_live = (row >= tile.first_row) & (row < tile.end_row)
    sample, row = divide(row, grid.period, False)
    row -= image.padding
    is_live &= (sample < grid.images) & within(row, image.height, False)
    return sample * image.image_stride + row * image.row_stride, tile.column + row * planes.fold - planes.left, is_live


@jit
def _accesses(
    pointer: tl.tensor, image: Image, planes: Planes, grid: Grid, tile: Tile, top: tl.tensor, thread: tl.tensor
) -> tl.tuple:
    """The pointer and mask of each of the thread's accesses to the 16 rows from `top`."""
    row, column, channel = _place(thread, planes)
    offset, left, is_live = _row_start(image, planes, grid, tile, top + row)
    channel += tile.channel
    image_column = left + column
    across = channel * image.channel_stride + image_column * image.column_stride
    pointer += offset + across
    accesses = ()
    for i in tl.static_range(planes.channel_accesses):
        for j in tl.static_range(planes.column_accesses):
            mask = is_live & (channel + i * planes.channel_step < grid.channels)
            mask &= within(image_column + j * planes.column_step, image.width, False)
            mask &= column + j * planes.column_step < 8 * planes.blocks
            accesses += ((pointer + j * planes.column_step * image.column_stride, mask),)
        pointer += planes.channel_step * image.channel_stride
    return accesses


@jit
def load_rows(
    pointer: tl.tensor, image: Image, planes: Planes, grid: Grid, tile: Tile, top: tl.tensor, thread: tl.tensor
) -> tl.tuple:
    """Starts to load the 16 rows from `top` into registers. All that lies outside the image or the tile is zero."""
    accesses, loaded = _accesses(pointer, image, planes, grid, tile, top, thread), ()
    for n in tl.static_range(len(accesses)):
        loaded += (warp.load_global(accesses[n][0], accesses[n][1], planes.size),)
    return loaded


@jit
def prefetch_rows(
    pointer: tl.tensor, image: Image, planes: Planes, grid: Grid, tile: Tile, top: tl.tensor, thread: tl.tensor
) -> None:
    """In channels last, starts to bring a share of the 16 rows from `top` into L2.

    A program's own channels are short runs, which DRAM serves badly. So the programs that differ only in their channels
    each fetch one long run of every row, for all of them.
    """
    if planes.prefetches:
        row, column, channel = _place(thread, planes)
        offset, left, is_live = _row_start(image, planes, grid, tile, top + row)
        is_live &= (column + channel == 0) & (grid.channels == image.column_stride)
        first = tl.maximum(left, 0)
        count = tl.minimum(left + 8 * planes.blocks, image.width) - first
        offset += first * image.column_stride
        channels = tl.minimum(planes.channel_step, grid.channels - tile.channel)
        warp.prefetch(pointer + (offset + count * tile.channel), tl.where(is_live, 2 * count * channels, 0))


@jit
def write_planes(base: tl.tensor, planes: Planes, loaded: tl.tuple, thread: tl.tensor) -> None:
    """Writes what `load_rows` gave below the planes' halo."""
    address, column = _shared_place(base, planes, thread)
    for i in tl.static_range(planes.channel_accesses):
        for j in tl.static_range(planes.column_accesses):
            at = address + i * planes.channel_step * planes.channel_stride
            at += j * planes.column_step // 8 * planes.block_stride
            mask = column + j * planes.column_step < 8 * planes.blocks
            if planes.channels_last:
                warp.stmatrix(at, loaded[i * planes.column_accesses + j], mask)
            else:
                warp.store_shared(at, loaded[i * planes.column_accesses + j], mask, planes.size)


@jit
def store_rows(
    pointer: tl.tensor,
    image: Image,
    base: tl.tensor,
    planes: Planes,
    grid: Grid,
    tile: Tile,
    top: tl.tensor,
    thread: tl.tensor,
) -> None:
    """Stores the planes to the 16 rows from `top`."""
    accesses = _accesses(pointer, image, planes, grid, tile, top, thread)
    address, column = _shared_place(base, planes, thread)
    for i in tl.static_range(planes.channel_accesses):
        for j in tl.static_range(planes.column_accesses):
            at = address + i * planes.channel_step * planes.channel_stride
            at += j * planes.column_step // 8 * planes.block_stride
            at = tl.where(column + j * planes.column_step < 8 * planes.blocks, at, base)  # a dummy read
            if planes.channels_last:
                values = warp.ldmatrix(at, 4, True)
            else:
                values = warp.load_shared(at, planes.size, tl.int32)
            access = accesses[i * planes.column_accesses + j]
            warp.store_global(access[0], values, access[1], planes.size)
