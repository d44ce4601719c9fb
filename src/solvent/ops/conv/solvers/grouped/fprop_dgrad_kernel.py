"""The direct fprop and dgrad kernel for depthwise and grouped convolution.

Mapping. A lane owns a tile of output columns, and slides down one segment of the stacked images (see `lanes`). It loads
each source row once, and adds it to the accumulators of all output rows that the row reaches. On CUDA cores that is one
FMA for each tap. On tensor cores it is one MMA for each tap, with M = lanes, N = a block's output channels and K = its
source channels. Groups narrower than 16 channels share a block-diagonal weight tile.

Warps. All do the same work. With a stack of blocks, each warp takes one block.

Shared memory. Triton allocates it, for MMA operands and for loads that are prefetched two or more steps ahead.
"""

from __future__ import annotations

from solvent.ops.conv.solvers.epilogue import (
    Epilogue,
    apply_epilogue,
    fold_norm,
    load_norm,
)
from solvent.ops.conv.solvers.grouped.filters import Filters, at_outer_tap, first_tap, lane_values, load_filter
from solvent.ops.conv.solvers.grouped.lanes import (
    Channels,
    LaneIterator,
    RowAccess,
    assign,
    at_step,
    locate,
    outer_offset,
    outer_tap,
    tap_offset,
    tile_channels,
)
from solvent.ops.conv.solvers.grouped.rows import (
    accumulate,
    carried,
    columns,
    each_factors,
    load_row,
    load_sources,
    part,
    repeated,
    store_row,
)
from solvent.runtime.indexing import program_index, within
from solvent.runtime.language import jit, tl


@jit
def _fetch(
    sources: tl.tuple,
    tap: tl.tensor,
    step: tl.tensor,
    iterator: LaneIterator,
    view: RowAccess,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tuple:
    """The source rows of a step, at one tap of the outer axes."""
    source, channel, live, start, column, positions = sources
    image, exists, row, _ = at_step(start, step, iterator, INDEX_64)
    offset, inside = outer_tap(tap, positions, iterator, view, INDEX_64)
    pointers = source + (offset + column * view.column + image * view.image)
    mask = live & (exists & inside & (step < iterator.lead + iterator.steps))
    return load_sources(pointers, channel * view.channel, mask, row, column, iterator, view, ROWS, PIECES, INDEX_64)


@jit
def _row_at(tensor: tl.tensor, place: tl.tuple, view: RowAccess) -> tl.tensor:
    image, channel, positions, row, column = place
    pixel = outer_offset(positions, view) + column * view.column + image * view.image + row * view.row
    return tensor + pixel + channel * view.channel


@jit
def _of_lanes(vector: tl.tensor, stride: tl.tensor, block: tl.tensor, channels: Channels) -> tl.tensor:
    """Loads a per-channel vector for each lane's output channels, on CUDA cores."""
    return lane_values(vector + block * channels.out_tile * stride, stride, 0, channels.out_tile, 1)[0]


@jit
def _epilogue_row(
    acc: tl.tuple,
    gains: tl.tensor,
    shifts: tl.tensor,
    added: tl.tuple,
    epilogue: Epilogue,
    activation: tl.tuple,
    TYPE: tl.constexpr,
) -> tl.tuple:
    row: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        if len(added) > 0:
            row += (apply_epilogue(acc[i], gains, shifts, added[i], epilogue, activation).to(TYPE),)
        else:
            row += (apply_epilogue(acc[i], gains, shifts, None, epilogue, activation).to(TYPE),)
    return row


@jit
def _own_groups_term(
    term: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    place: tl.tuple,
    mask: tl.tensor,
    iterator: LaneIterator,
    unrolled: tl.tuple,
    channels: Channels,
    filters: Filters,
    view: RowAccess,
    INDEX_64: tl.constexpr,
) -> tl.tensor:
    """One product for each output of a column, at one tap and one source channel of that output's own group."""
    image, channel, positions, row, column = place
    group, tap, member = channel // channels.outputs, term // channels.sources, term % channels.sources
    source += image * view.image + group * channels.sources * view.channel
    weight += group * filters.group + channel % channels.outputs * filters.output + 0 * column
    offset, inside, rest = tap_offset(
        tap, (column, row), unrolled, (view.column, view.row), iterator.backward, INDEX_64
    )
    outer, is_within = outer_tap(rest, positions, iterator, view, INDEX_64)
    left = tl.load(source + (offset + outer + member * view.channel), mask & inside & is_within, 0.0)
    shift = tap % filters.columns * filters.column + tap // filters.columns % filters.rows * filters.row
    right = tl.load(at_outer_tap(weight, rest, iterator, filters) + (shift + member * filters.source), mask, 0.0)
    return left.to(tl.float32) * right.to(tl.float32)


@jit
def _recompute(
    one: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    epilogue: Epilogue,
    iterator: LaneIterator,
    unrolled: tl.tuple,
    channels: Channels,
    filters: Filters,
    source_view: RowAccess,
    residual_view: RowAccess,
    out_view: RowAccess,
    activation: tl.tuple,
    OUTER_TAPS: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Computes and stores all of the program's outputs again, without the zeros of a block-diagonal tile."""
    EACH: tl.constexpr = iterator.height.outputs * iterator.width.outputs
    item, block = assign(program_index(INDEX_64) * one, tl.arange(0, LANES) * one, channels, INDEX_64)
    start, _source_column, first_column, positions = locate(item, iterator, INDEX_64)
    _source_channel, _source_live, channel, live = tile_channels(block, channels)
    tl.debug_barrier()  # other threads have stored them
    terms = OUTER_TAPS * filters.rows * filters.columns * channels.sources
    output, term, acc = program_index(INDEX_64) * 0, one * 0, tl.zeros((item + channel).shape, tl.float32)
    # One loop over outputs and terms. Given nested ones, ptxas favours them and slows the kernel's main loop.
    while output < iterator.steps * EACH:
        image, exists, _, row = at_step(start, iterator.lead + output // EACH, iterator, INDEX_64)
        row += output % EACH // iterator.width.outputs * iterator.height.spacing
        column = first_column + output % iterator.width.outputs * iterator.width.spacing
        mask = (
            live
            & exists
            & within(row, iterator.height.out_size, INDEX_64)
            & within(column, iterator.width.out_size, INDEX_64)
        )
        place = (image, channel, positions, row, column)
        acc = tl.where(term == 0, 0.0, acc) + _own_groups_term(
            term, source, weight, place, mask, iterator, unrolled, channels, filters, source_view, INDEX_64
        )
        is_last = term == terms - 1
        output, term, mask = output + is_last.to(tl.int32), tl.where(is_last, 0, term + 1), mask & is_last
        added = None
        if epilogue.residual is not None:
            added = tl.load(_row_at(epilogue.residual, place, residual_view), mask, 0.0)
        result = apply_epilogue(acc, gains, shifts, added, epilogue, activation)
        tl.store(_row_at(out, place, out_view), result.to(out.dtype.element_ty), mask)


@jit
def _some_channels(tile: tl.tensor) -> tl.tensor:
    """The even channels of the tile's first half, which a thread has in two of its MMA accumulator's registers."""
    ROWS: tl.constexpr = tile.numel // tile.shape[-1]
    tile, _ = tl.split(tl.reshape(tile, (ROWS, 2, tile.shape[-1] // 4, 2)))
    tile, _ = tl.split(tl.permute(tile, (0, 2, 1)))
    return tile


@jit
def grouped_fprop_dgrad(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    iterator: LaneIterator,
    channels: Channels,
    filters: Filters,
    unrolled: tl.tuple,
    source_view: RowAccess,
    residual_view: RowAccess,
    out_view: RowAccess,
    bias_stride: tl.tensor,
    activation: tl.tuple,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    RESIDUAL_PIECES: tl.constexpr,
    ROW_TABLE: tl.constexpr,
    COLUMN_TABLE: tl.constexpr,
    CHECKED: tl.constexpr,
    OUTER_TAPS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PREFETCH: tl.constexpr,
    STAGES: tl.constexpr,
    TF32: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """RESIDENT weights are loaded once, and others at each step. With PREFETCH, a step loads the rows of the next.

    The zeros of a block-diagonal tile turn an infinity of one group into NaN in the others. A program that has such
    tiles is given the `unrolled` axes, and computes its outputs again without those zeros if one is not finite.
    It looks only at the CHECKED columns, which between them read every source, and only at some channels, since each
    channel of a tile is multiplied by all of its sources.
    """
    USE_MMA: tl.constexpr = channels.stack > 0
    item, block = assign(program_index(INDEX_64), tl.arange(0, LANES), channels, INDEX_64)
    start, source_column, column, positions = locate(item, iterator, INDEX_64)
    source_channel, source_live, channel, live = tile_channels(block, channels)
    sources = (source, source_channel, source_live, start, source_column, positions)
    offsets, weight_live = first_tap(block, channels, filters)

    gains, shifts = None, None
    if epilogue.bias is not None:
        if USE_MMA:
            shifts = tl.load(epilogue.bias + channel * bias_stride, live, 0.0).to(tl.float32)
        else:
            shifts = _of_lanes(epilogue.bias, bias_stride, block, channels)
    if epilogue.var is not None:
        if USE_MMA:
            gains, shifts = load_norm(shifts, epilogue, channel, live)
        else:
            scale, shift = None, None
            if epilogue.scale is not None:
                scale = _of_lanes(epilogue.scale, 1, block, channels)
            if epilogue.shift is not None:
                shift = _of_lanes(epilogue.shift, 1, block, channels)
            mean, var = _of_lanes(epilogue.mean, 1, block, channels), _of_lanes(epilogue.var, 1, block, channels)
            gains, shifts = fold_norm(shifts, scale, shift, mean, var, epilogue.eps)
    kept: tl.tuple = ()
    prefetched: tl.tuple = ()
    if RESIDENT:
        for i in tl.static_range(OUTER_TAPS):
            if PREFETCH:
                prefetched += (_fetch(sources, i, 0, iterator, source_view, ROWS, PIECES, INDEX_64),)
            kept += (load_filter(weight + offsets, weight_live, i, iterator, channels, filters),)

    zero = tl.zeros((item + channel).shape, tl.float32)
    acc = repeated(zero, len(ROW_TABLE), len(COLUMN_TABLE))
    is_tainted = False
    if len(CHECKED) > 0:  # flags live in predicate registers, of which the main loop has some to spare
        is_tainted = _some_channels(zero) != 0
    for step in tl.range(iterator.lead + iterator.steps, num_stages=STAGES if RESIDENT else 1):
        if RESIDENT:
            fetched: tl.tuple = ()
            for i in tl.static_range(OUTER_TAPS):
                fetched += (_fetch(sources, i, step + PREFETCH, iterator, source_view, ROWS, PIECES, INDEX_64),)
            if PREFETCH:
                fetched, prefetched = prefetched, fetched
            for i in tl.static_range(OUTER_TAPS):
                rows = each_factors(fetched[i], PIECES, channels)
                acc = accumulate(acc, rows, kept[i], ROW_TABLE, COLUMN_TABLE, USE_MMA, TF32)
        else:
            for tap in tl.range(OUTER_TAPS, num_stages=STAGES):
                rows = each_factors(
                    _fetch(sources, tap, step, iterator, source_view, ROWS, PIECES, INDEX_64), PIECES, channels
                )
                weights = load_filter(weight + offsets, weight_live, tap, iterator, channels, filters)
                acc = carried(
                    accumulate(acc, rows, weights, ROW_TABLE, COLUMN_TABLE, USE_MMA, TF32), len(acc), channels
                )

        image, exists, _, first_row = at_step(start, step, iterator, INDEX_64)
        for i in tl.static_range(iterator.height.outputs):
            row = first_row + i * iterator.height.spacing
            mask = live & (exists & (step >= iterator.lead) & within(row, iterator.height.out_size, INDEX_64))
            place = (image, channel, positions, row, column)
            added: tl.tuple = ()
            if epilogue.residual is not None:
                at, size = _row_at(epilogue.residual, place, residual_view), iterator.width.out_size
                loaded = load_row(
                    at, mask, column, size, residual_view, iterator.width.spacing, RESIDUAL_PIECES, INDEX_64
                )
                added = columns(loaded, RESIDUAL_PIECES)
            results = _epilogue_row(acc[i], gains, shifts, added, epilogue, activation, out.dtype.element_ty)
            for j in tl.static_range(len(CHECKED)):
                is_tainted |= ~(tl.abs(_some_channels(acc[i][CHECKED[j]])) < float("inf"))
            store_row(_row_at(out, place, out_view), mask, column, results, iterator, out_view, INDEX_64)
        acc = carried(
            part(acc, iterator.height.outputs, len(ROW_TABLE)), iterator.lag * iterator.height.outputs, channels
        )
        acc += repeated(zero, iterator.height.outputs, len(COLUMN_TABLE))

    if len(unrolled) > 0:
        found = tl.max(is_tainted.to(tl.int32))  # type: ignore[attr-defined]
        if found > 0:
            # `found` is 1. With it the compiler works out each place again, where it would keep them in registers.
            _recompute(
                found, source, weight, out, gains, shifts, epilogue, iterator, unrolled, channels, filters,
                source_view, residual_view, out_view, activation, OUTER_TAPS, INDEX_64, LANES,
            )  # fmt: skip
