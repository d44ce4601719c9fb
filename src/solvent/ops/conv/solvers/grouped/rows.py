"""Loads, multiplies and stores rows. A row is a tuple with a tile for each column, so a shift costs nothing.

Several columns are accessed as one tensor with a third dimension, which stays within a thread.
"""

from __future__ import annotations

from solvent.ops.conv.solvers.grouped.lanes import Channels, LaneIterator, RowAccess
from solvent.ops.conv.solvers.tiles import mma
from solvent.runtime.indexing import within
from solvent.runtime.language import jit, tl
from solvent.runtime.tile_access import ALONG_ROWS


@jit
def oriented(tile: tl.tensor) -> tl.tensor:
    """Transposes a tile, if need be, so that its lanes lie on the dimension along which Triton lays a warp; or back."""
    if not ALONG_ROWS:
        tile = tl.trans(tile) if len(tile.shape) == 2 else tl.permute(tile, (2, 1, 0))
    return tile


@jit
def unzipped(tile: tl.tensor) -> tl.tuple:
    """Splits a tensor into a tile for each index of its third dimension."""
    if tile.shape[2] == 1:
        tiles: tl.tuple = (tl.reshape(tile, (tile.shape[0], tile.shape[1])),)
    elif tile.shape[2] == 2:
        first, second = tl.split(tile)
        tiles = (first, second)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2)))
        evens, odds = unzipped(even), unzipped(odd)
        tiles = ()
        for i in tl.static_range(len(evens)):
            tiles += (evens[i], odds[i])
    return tiles


@jit
def zipped(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Joins COUNT of the tiles along a third dimension."""
    if COUNT == 1:
        result = tiles[FIRST][:, :, None]
    else:
        even, odd = zipped(tiles, FIRST, 2 * STEP, COUNT // 2), zipped(tiles, FIRST + STEP, 2 * STEP, COUNT // 2)
        result = tl.interleave(even, odd)
    return result


@jit
def _piece(
    pointers: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    size: tl.tensor,
    view: RowAccess,
    SPACING: tl.constexpr,
    FIRST: tl.constexpr,
    LENGTH: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tensor:
    """The pointers and the mask of one access. `pointers` are at `column` of a row of `size`."""
    pointers, column = pointers + FIRST * SPACING * view.column, column + FIRST * SPACING
    if LENGTH == 1:
        mask = mask & within(column, size, INDEX_64)
    else:
        shift = tl.arange(0, LENGTH)[None, None, :] * SPACING
        pointers, column = pointers[:, :, None] + shift * view.column, column[:, :, None]
        if view.vector_width < LENGTH:  # a vector is inside or outside as a whole
            column = column + shift
        mask = mask[:, :, None] & within(column, size, INDEX_64)
    if LENGTH > 1 or view.nchw:
        pointers, mask = oriented(pointers), oriented(mask)
    return pointers, mask


@jit
def load_row(
    pointers: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    size: tl.tensor,
    view: RowAccess,
    SPACING: tl.constexpr,
    PIECES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """Loads the pieces of a row, which `columns` takes apart."""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        at, inside = _piece(pointers, mask, column, size, view, SPACING, PIECES[i][0], PIECES[i][1], INDEX_64)
        piece = tl.load(at, inside, 0.0)
        if PIECES[i][1] > 1 or view.nchw:
            piece = oriented(piece)
        pieces += (piece,)
    return pieces


@jit
def store_row(
    pointers: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    row: tl.tuple,
    iterator: LaneIterator,
    view: RowAccess,
    INDEX_64: tl.constexpr,
) -> None:
    for i in tl.static_range(0, len(row), view.vector_width):
        at, inside = _piece(
            pointers,
            mask,
            column,
            iterator.width.out_size,
            view,
            iterator.width.spacing,
            i,
            view.vector_width,
            INDEX_64,
        )
        if view.vector_width > 1:
            tl.store(at, oriented(zipped(part(row, i, i + view.vector_width), 0, 1, view.vector_width)), inside)
        elif view.nchw:
            tl.store(at, oriented(row[i]), inside)
        else:
            tl.store(at, row[i], inside)


@jit
def load_sources(
    pointers: tl.tensor,
    channel_offsets: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    iterator: LaneIterator,
    view: RowAccess,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """The source rows of one step. `pointers` are at `column` of an image's first row and channel."""
    rows: tl.tuple = ()
    for i in tl.static_range(len(ROWS)):
        index = row + ROWS[i] * iterator.height.spacing
        inside = mask & within(index, iterator.height.source_size, INDEX_64)
        at = pointers + index * view.row + channel_offsets  # in this order, no channel keeps an address of its own
        rows += (
            load_row(at, inside, column, iterator.width.source_size, view, iterator.width.spacing, PIECES, INDEX_64),
        )
    return rows


@jit
def columns(pieces: tl.tuple, PIECES: tl.constexpr) -> tl.tuple:
    """Takes loaded pieces apart into a row."""
    row: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        row += unzipped(pieces[i]) if PIECES[i][1] > 1 else (pieces[i],)
    return row


@jit
def factors(pieces: tl.tuple, PIECES: tl.constexpr, channels: Channels) -> tl.tuple:
    """Like `columns`, but converts the tiles to the type in which they are multiplied."""
    ready: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        ready += (pieces[i] if channels.stack > 0 else pieces[i].to(tl.float32),)
    return columns(ready, PIECES)


@jit
def each_factors(rows: tl.tuple, PIECES: tl.constexpr, channels: Channels) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        result += (factors(rows[i], PIECES, channels),)
    return result


@jit
def repeated(tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row: tl.tuple = ()
    rows: tl.tuple = ()
    for _ in tl.static_range(COLUMNS):
        row += (tile,)
    for _ in tl.static_range(ROWS):
        rows += (row,)
    return rows


@jit
def part(items: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(FIRST, END):
        result += (items[i],)
    return result


@jit
def carried(rows: tl.tuple, COUNT: tl.constexpr, channels: Channels) -> tl.tuple:
    """Hides loop-carried rows from LLVM, which for NVIDIA would join them in long vectors, and can abort while it does.

    COUNT is their number. Without it, Triton 3.6 takes two rows of four for the one row of eight that it has seen.
    """
    if channels.opaque:
        hidden: tl.tuple = ()
        for i in tl.static_range(COUNT):
            row: tl.tuple = ()
            for j in tl.static_range(len(rows[i])):
                row += (tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [rows[i][j]], tl.float32, True, 1),)
            hidden += (row,)
        rows = hidden
    return rows


@jit
def _add_row(
    acc: tl.tuple, left: tl.tuple, right: tl.tuple, TABLE: tl.constexpr, USE_MMA: tl.constexpr, TF32: tl.constexpr
) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(len(TABLE)):
        total = acc[i]
        for j in tl.static_range(len(TABLE[i])):
            if USE_MMA:
                total = mma(left[TABLE[i][j][0]], right[TABLE[i][j][1]], total, TF32)
            else:
                total = tl.fma(left[TABLE[i][j][0]], right[TABLE[i][j][1]], total)
        results += (total,)
    return results


@jit
def accumulate(
    acc: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    ROW_TABLE: tl.constexpr,
    COLUMN_TABLE: tl.constexpr,
    USE_MMA: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tuple:
    """Adds `left` times `right` to `acc`. All are tuples of rows; the tables say which rows and columns meet."""
    results: tl.tuple = ()
    for i in tl.static_range(len(ROW_TABLE)):
        row = acc[i]
        for j in tl.static_range(len(ROW_TABLE[i])):
            row = _add_row(row, left[ROW_TABLE[i][j][0]], right[ROW_TABLE[i][j][1]], COLUMN_TABLE, USE_MMA, TF32)
        results += (row,)
    return results
