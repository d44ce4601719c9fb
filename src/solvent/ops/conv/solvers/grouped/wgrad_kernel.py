"""The direct wgrad kernel for depthwise and grouped convolution.

Mapping. A program takes one tap of the outer axes. A lane slides down its segments (see `lanes`) with an accumulator
for each unrolled tap, and keeps the gradient's rows that the current row of x meets. On tensor cores each tap is an MMA
with M = a block's filters, N = its channels and K = lanes. The sum over pixels is split-K: programs write fp32 partial
sums, which `common.split_k` adds up. On CUDA cores, one more accumulator may sum the gradient for a bias.

Warps. All do the same work. With a stack of blocks, each warp takes one block.

Shared memory. Triton allocates it, for MMA operands, prefetched loads and the final sum across lanes.
"""

from __future__ import annotations

from solvent.ops.conv.solvers.grouped.lanes import (
    Channels,
    LaneIterator,
    RowAccess,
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
    accumulate,
    carried,
    each_factors,
    factors,
    load_row,
    load_sources,
    part,
    repeated,
    zipped,
)
from solvent.ops.conv.solvers.tiles import mma
from solvent.runtime.indexing import program_index, within
from solvent.runtime.language import jit, tl


@jit
def _fetch(
    xs: tl.tuple,
    gradients: tl.tuple,
    start: tl.tuple,
    step: tl.tensor,
    iterator: LaneIterator,
    x_view: RowAccess,
    view: RowAccess,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    GRADIENT_PIECES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """The rows of x of a step, and the last row of the gradient that they meet, if it is the segment's."""
    x, channel, live, column = xs
    image, exists, row, _ = at_step(start, step, iterator, INDEX_64)
    at, mask = x + image * x_view.image, live & (exists & (step < iterator.lead + iterator.steps))
    rows = load_sources(at, channel * x_view.channel, mask, row, column, iterator, x_view, ROWS, PIECES, INDEX_64)

    gradient, channel, live, column = gradients
    image, exists, _, row = at_step(start, step + iterator.lag, iterator, INDEX_64)
    mask = live & (
        exists
        & (step + iterator.lag < iterator.lead + iterator.steps)
        & within(row, iterator.height.out_size, INDEX_64)
    )
    at = gradient + (image * view.image + row * view.row) + channel * view.channel
    if len(at.shape) == 3:  # a stack that is transposed after its load is not pipelined
        at, mask, column = tl.trans(at), tl.trans(mask), tl.trans(column)
    return rows, load_row(
        at, mask, column, iterator.width.out_size, view, iterator.width.spacing, GRADIENT_PIECES, INDEX_64
    )


@jit
def _as_left_factors(
    row: tl.tuple, block: tl.tensor, channels: Channels, KEPT: tl.constexpr, TF32: tl.constexpr
) -> tl.tuple:
    """Transposes the gradient's tiles to channels by lanes, as the MMA's left operands.

    Triton would pass a KEPT tile through shared memory at each use, unless it is the result of an MMA. So it is
    multiplied by the identity, which pays where one warp has the whole tile.
    """
    tiles: tl.tuple = ()
    for i in tl.static_range(len(row)):
        tile = row[i] if channels.stack > 1 else tl.trans(row[i])
        if KEPT:
            lane, other = across(tile.shape[-1], channels, 0), across(tile.shape[-1], channels, 1)
            identity = (lane == other + block * 0).to(tl.float32).to(tile.dtype)
            tile = mma(tile, identity, tl.zeros(tile.shape, tl.float32), TF32).to(tile.dtype)
        tiles += (tile,)
    return tiles


@jit
def _copied(rows: tl.tuple, always: tl.tensor) -> tl.tuple:
    """Copies the rows, because Triton does not pipeline a loop that hands a value on unchanged."""
    copies: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        row: tl.tuple = ()
        for j in tl.static_range(len(rows[i])):
            row += (tl.where(always, rows[i][j], tl.zeros_like(rows[i][j])),)
        copies += (row,)
    return copies


@jit
def _by_split(values: tl.tensor, TOGETHER: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """Reshapes lanes by channels by taps so that the lanes of each split lie along a new first dimension."""
    SPLITS: tl.constexpr = values.shape[0] // TOGETHER
    if APART:
        values = tl.reshape(values, (TOGETHER, SPLITS, values.shape[1], values.shape[2]))
    else:
        values = tl.permute(tl.reshape(values, (SPLITS, TOGETHER, values.shape[1], values.shape[2])), (1, 0, 2, 3))
    return values


@jit
def grouped_wgrad(
    x: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    iterator: LaneIterator,
    channels: Channels,
    x_view: RowAccess,
    gradient_view: RowAccess,
    splits: tl.tensor,
    items_per_lane: tl.tensor,
    partial_size: tl.tensor,
    filters: tl.tensor,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    GRADIENT_PIECES: tl.constexpr,
    ROW_TABLE: tl.constexpr,
    COLUMN_TABLE: tl.constexpr,
    OUTER_TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    TOGETHER: tl.constexpr,
    APART: tl.constexpr,
    PREFETCH: tl.constexpr,
    STAGES: tl.constexpr,
    TF32: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """TOGETHER lanes make one split: neighbours, or if APART one of each warp."""
    USE_MMA: tl.constexpr = channels.stack > 0
    TAPS: tl.constexpr = len(ROW_TABLE) * len(COLUMN_TABLE)
    program, tap = program_index(INDEX_64) // OUTER_TAPS, program_index(INDEX_64) % OUTER_TAPS
    lane = tl.arange(0, LANES)
    if APART:
        lane = lane % (LANES // TOGETHER) * TOGETHER + lane // (LANES // TOGETHER)
    item, block = assign(program, lane, channels, INDEX_64)
    x_channel, x_live, channel, live = tile_channels(block, channels)

    zero = tl.zeros((item + channel).shape, tl.float32)
    no_gradient = zero
    if USE_MMA:
        no_gradient = tl.trans(zero.to(x.dtype.element_ty))
        row, column = across(channels.out_tile, channels, 0), across(channels.source_tile, channels, 1)
        zero = tl.zeros((block + row + column).shape, tl.float32)
    acc = repeated(zero, len(ROW_TABLE), len(COLUMN_TABLE))
    sums = zero
    for repeat in tl.range(items_per_lane, num_stages=1):
        start, x_column, y_column, positions = locate(item + repeat * splits * TOGETHER, iterator, INDEX_64)
        offset, inside = outer_tap(tap, positions, iterator, x_view, INDEX_64)
        xs = (x + (offset + x_column * x_view.column), x_channel, x_live & inside, x_column)
        first = outer_offset(positions, gradient_view) + y_column * gradient_view.column
        gradients = (gradient + first, channel, live, y_column)
        window = repeated(no_gradient, iterator.lag, iterator.width.outputs)
        prefetched: tl.tuple = ()
        if PREFETCH:
            prefetched = _fetch(
                xs, gradients, start, 0, iterator, x_view, gradient_view, ROWS, PIECES, GRADIENT_PIECES, INDEX_64
            )
        for step in tl.range(iterator.lead + iterator.steps, num_stages=STAGES):
            fetched = _fetch(
                xs,
                gradients,
                start,
                step + PREFETCH,
                iterator,
                x_view,
                gradient_view,
                ROWS,
                PIECES,
                GRADIENT_PIECES,
                INDEX_64,
            )
            if PREFETCH:
                fetched, prefetched = prefetched, fetched
            x_rows, gradient_row = fetched
            newest = factors(gradient_row, GRADIENT_PIECES, channels)
            if bias is not None:
                for i in tl.static_range(len(newest)):
                    sums += newest[i]
            if USE_MMA:
                newest = _as_left_factors(newest, block, channels, iterator.lag > 0 and channels.out_tile == 16, TF32)
            window += (newest,)
            rows = each_factors(x_rows, PIECES, channels)
            acc = carried(accumulate(acc, window, rows, ROW_TABLE, COLUMN_TABLE, USE_MMA, TF32), len(acc), channels)
            window = carried(part(window, 1, iterator.lag + 1), iterator.lag, channels)
            if STAGES > 1 and iterator.lag > 1:
                older = _copied(part(window, 0, iterator.lag - 1), step + items_per_lane > 0)
                window = older + part(window, iterator.lag - 1, iterator.lag)

    flat: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        flat += acc[i]
    if USE_MMA:  # a partial sum is filters by taps by channels
        filter_, exists = block_channels(block, row, channels, channels.outputs)
        exists = exists & (row // channels.outputs == column // channels.sources)
        partials += program // channels.blocks.value * partial_size + tap * (TAPS * channels.sources)
        partials += filter_ * (OUTER_TAPS * TAPS * channels.sources) + column % channels.sources
        for i in tl.static_range(TAPS):
            tl.store(partials + i * channels.sources, flat[i], exists)
    else:  # filters by channels by taps, padded to chunks that fill whole sectors
        CHUNKS: tl.constexpr = (TAPS + CHUNK - 1) // CHUNK
        split = item // TOGETHER
        if bias is not None:
            place = tl.where((split < splits) & (tap == 0), split * filters + channel, -1)
            place = tl.max(_by_split(place[:, :, None], TOGETHER, APART), 0)
            tl.store(bias + place, tl.sum(_by_split(sums[:, :, None], TOGETHER, APART), 0), place >= 0)
        chunk = tl.where(split < splits, split * (partial_size // CHUNK) + (channel * OUTER_TAPS + tap) * CHUNKS, -1)
        chunk = tl.max(_by_split(chunk[:, :, None], TOGETHER, APART), 0)
        partials += chunk * CHUNK + tl.arange(0, CHUNK)[None, None, :]
        flat += repeated(zero, 1, CHUNKS * CHUNK - TAPS)[0]
        for i in tl.range(CHUNKS, num_stages=1):  # unrolled, it would take seconds to compile
            values = _by_split(zipped(part(flat, 0, CHUNK), 0, 1, CHUNK), TOGETHER, APART)
            tl.store(partials + i * CHUNK, tl.sum(values, 0), chunk >= 0)
            if CHUNKS > 1:
                flat = carried((part(flat, CHUNK, CHUNKS * CHUNK),), 1, channels)[0] + repeated(zero, 1, CHUNK)[0]
