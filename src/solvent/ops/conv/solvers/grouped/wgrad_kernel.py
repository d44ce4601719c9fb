"""The kernel for backward weights. A lane keeps a sum for each tap, and the gradient's rows that a row of x meets.

A program takes one tap of the outer axes. It writes parts of the result, which `partial_sums` adds up.
"""

from __future__ import annotations

from solvent.ops.conv.solvers.grouped.lanes import (
    Channels,
    LaneIterator,
    View,
    across,
    assign,
    at_step,
    block_channels,
    locate,
    outer_offset,
    outer_tap,
    tile_channels,
)
from solvent.ops.conv.solvers.grouped.rows import (
    add_products,
    carried,
    each_factors,
    factors,
    load_row,
    load_sources,
    part,
    repeated,
    zipped,
)
from solvent.ops.conv.solvers.tiles import multiply_add
from solvent.runtime.indexing import program_index, within
from solvent.runtime.language import jit, tl


@jit
def _fetch(
    xs: tl.tuple,
    gradients: tl.tuple,
    start: tl.tuple,
    step: tl.tensor,
    walk: LaneIterator,
    x_view: View,
    view: View,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    GRADIENT_PIECES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """The rows of x of a step, and the last row of the gradient that they meet, if it is the segment's."""
    x, channel, live, column = xs
    image, exists, row, _ = at_step(start, step, walk, INDEX_64)
    at, mask = x + image * x_view.image, live & (exists & (step < walk.lead + walk.steps))
    rows = load_sources(at, channel * x_view.channel, mask, row, column, walk, x_view, ROWS, PIECES, INDEX_64)

    gradient, channel, live, column = gradients
    image, exists, _, row = at_step(start, step + walk.lag, walk, INDEX_64)
    mask = live & (exists & (step + walk.lag < walk.lead + walk.steps) & within(row, walk.height.out_size, INDEX_64))
    at = gradient + (image * view.image + row * view.row) + channel * view.channel
    if len(at.shape) == 3:  # a stack that is transposed after its load is not pipelined
        at, mask, column = tl.trans(at), tl.trans(mask), tl.trans(column)
    return rows, load_row(at, mask, column, walk.width.out_size, view, walk.width.spacing, GRADIENT_PIECES, INDEX_64)


@jit
def _as_left_factors(
    row: tl.tuple, block: tl.tensor, channels: Channels, KEPT: tl.constexpr, TF32: tl.constexpr
) -> tl.tuple:
    """Channels by lanes. Triton would pass a KEPT tile through shared memory at each use, unless it is a product.

    That pays where one warp has the whole tile.
    """
    tiles: tl.tuple = ()
    for i in tl.static_range(len(row)):
        tile = row[i] if channels.stack > 1 else tl.trans(row[i])
        if KEPT:
            lane, other = across(tile.shape[-1], channels, 0), across(tile.shape[-1], channels, 1)
            identity = (lane == other + block * 0).to(tl.float32).to(tile.dtype)
            tile = multiply_add(tile, identity, tl.zeros(tile.shape, tl.float32), TF32).to(tile.dtype)
        tiles += (tile,)
    return tiles


@jit
def _copied(rows: tl.tuple, always: tl.tensor) -> tl.tuple:
    """Triton does not pipeline a loop that hands a value on unchanged."""
    copies: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        row: tl.tuple = ()
        for j in tl.static_range(len(rows[i])):
            row += (tl.where(always, rows[i][j], tl.zeros_like(rows[i][j])),)
        copies += (row,)
    return copies


@jit
def _by_split(values: tl.tensor, TOGETHER: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """Lanes by channels by taps, with the lanes of each split on a new first dimension."""
    SPLITS: tl.constexpr = values.shape[0] // TOGETHER
    if APART:
        values = tl.reshape(values, (TOGETHER, SPLITS, values.shape[1], values.shape[2]))
    else:
        values = tl.permute(tl.reshape(values, (SPLITS, TOGETHER, values.shape[1], values.shape[2])), (1, 0, 2, 3))
    return values


@jit
def strip_weights(
    x: tl.tensor,
    gradient: tl.tensor,
    parts: tl.tensor,
    walk: LaneIterator,
    channels: Channels,
    x_view: View,
    gradient_view: View,
    splits: tl.tensor,
    turns: tl.tensor,
    part_size: tl.tensor,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    GRADIENT_PIECES: tl.constexpr,
    ROW_TABLE: tl.constexpr,
    COLUMN_TABLE: tl.constexpr,
    OUTER_TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    TOGETHER: tl.constexpr,
    APART: tl.constexpr,
    AHEAD: tl.constexpr,
    STAGES: tl.constexpr,
    TF32: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """TOGETHER lanes make one split: neighbours, or if APART one of each warp. A lane takes `turns` items."""
    MATRIX: tl.constexpr = channels.stack > 0
    TAPS: tl.constexpr = len(ROW_TABLE) * len(COLUMN_TABLE)
    program, tap = program_index(INDEX_64) // OUTER_TAPS, program_index(INDEX_64) % OUTER_TAPS
    lane = tl.arange(0, LANES)
    if APART:
        lane = lane % (LANES // TOGETHER) * TOGETHER + lane // (LANES // TOGETHER)
    item, block = assign(program, lane, channels, INDEX_64)
    x_channel, x_live, channel, live = tile_channels(block, channels)

    zero = tl.zeros((item + channel).shape, tl.float32)
    no_gradient = zero
    if MATRIX:
        no_gradient = tl.trans(zero.to(x.dtype.element_ty))
        row, column = across(channels.out_tile, channels, 0), across(channels.source_tile, channels, 1)
        zero = tl.zeros((block + row + column).shape, tl.float32)
    sums = repeated(zero, len(ROW_TABLE), len(COLUMN_TABLE))
    for turn in tl.range(turns, num_stages=1):
        start, x_column, y_column, positions = locate(item + turn * splits * TOGETHER, walk, INDEX_64)
        offset, inside = outer_tap(tap, positions, walk, x_view, INDEX_64)
        xs = (x + (offset + x_column * x_view.column), x_channel, x_live & inside, x_column)
        first = outer_offset(positions, gradient_view) + y_column * gradient_view.column
        gradients = (gradient + first, channel, live, y_column)
        window = repeated(no_gradient, walk.lag, walk.width.outputs)
        coming: tl.tuple = ()
        if AHEAD:
            coming = _fetch(
                xs, gradients, start, 0, walk, x_view, gradient_view, ROWS, PIECES, GRADIENT_PIECES, INDEX_64
            )
        for step in tl.range(walk.lead + walk.steps, num_stages=STAGES):
            fetched = _fetch(
                xs, gradients, start, step + AHEAD, walk, x_view, gradient_view, ROWS, PIECES, GRADIENT_PIECES, INDEX_64
            )
            if AHEAD:
                fetched, coming = coming, fetched
            newest = factors(fetched[1], GRADIENT_PIECES, channels)
            if MATRIX:
                newest = _as_left_factors(newest, block, channels, walk.lag > 0 and channels.out_tile == 16, TF32)
            window += (newest,)
            rows = each_factors(fetched[0], PIECES, channels)
            sums = carried(add_products(sums, window, rows, ROW_TABLE, COLUMN_TABLE, MATRIX, TF32), len(sums), channels)
            window = carried(part(window, 1, walk.lag + 1), walk.lag, channels)
            if STAGES > 1 and walk.lag > 1:
                older = _copied(part(window, 0, walk.lag - 1), step + turns > 0)
                window = older + part(window, walk.lag - 1, walk.lag)

    flat: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        flat += sums[i]
    if MATRIX:  # a part is filters by taps by channels
        filter_, exists = block_channels(block, row, channels, channels.outputs)
        exists = exists & (row // channels.outputs == column // channels.sources)
        parts += program // channels.blocks.value * part_size + tap * (TAPS * channels.sources)
        parts += filter_ * (OUTER_TAPS * TAPS * channels.sources) + column % channels.sources
        for i in tl.static_range(TAPS):
            tl.store(parts + i * channels.sources, flat[i], exists)
    else:  # filters by channels by taps, padded to chunks that fill whole sectors
        CHUNKS: tl.constexpr = (TAPS + CHUNK - 1) // CHUNK
        split = item // TOGETHER
        chunk = tl.where(split < splits, split * (part_size // CHUNK) + (channel * OUTER_TAPS + tap) * CHUNKS, -1)
        chunk = tl.max(_by_split(chunk[:, :, None], TOGETHER, APART), 0)
        parts += chunk * CHUNK + tl.arange(0, CHUNK)[None, None, :]
        flat += repeated(zero, 1, CHUNKS * CHUNK - TAPS)[0]
        for i in tl.range(CHUNKS, num_stages=1):  # unrolled, it would take seconds to compile
            values = _by_split(zipped(part(flat, 0, CHUNK), 0, 1, CHUNK), TOGETHER, APART)
            tl.store(parts + i * CHUNK, tl.sum(values, 0), chunk >= 0)
            if CHUNKS > 1:
                flat = carried((part(flat, CHUNK, CHUNKS * CHUNK),), 1, channels)[0] + repeated(zero, 1, CHUNK)[0]
