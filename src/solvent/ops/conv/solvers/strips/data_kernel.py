"""The kernel for forward and backward data. A source row is loaded once, and adds to all the rows that it reaches."""

from __future__ import annotations

from solvent.ops.conv.solvers.epilogue import finished, load_norm, normalizing
from solvent.ops.conv.solvers.strips.filters import Filters, first_tap, lane_values, load_filter
from solvent.ops.conv.solvers.strips.lanes import (
    Channels,
    View,
    Walk,
    assign,
    at_step,
    locate,
    outer_offset,
    outer_tap,
    tile_channels,
)
from solvent.ops.conv.solvers.strips.rows import (
    add_products,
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
    walk: Walk,
    view: View,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The source rows of a step, at one tap of the outer axes."""
    source, channel, live, start, column, positions = sources
    image, exists, row, _ = at_step(start, step, walk, WIDE)
    offset, inside = outer_tap(tap, positions, walk, view, WIDE)
    pointers = source + (offset + column * view.column + image * view.image)
    mask = live & (exists & inside & (step < walk.lead + walk.steps))
    return load_sources(pointers, channel * view.channel, mask, row, column, walk, view, ROWS, PIECES, WIDE)


@jit
def _row_at(tensor: tl.tensor, place: tl.tuple, view: View) -> tl.tensor:
    image, channel, positions, row, column = place
    pixel = outer_offset(positions, view) + column * view.column + image * view.image + row * view.row
    return tensor + pixel + channel * view.channel


@jit
def _of_lanes(vector: tl.tensor, stride: tl.tensor, block: tl.tensor, channels: Channels) -> tl.tensor:
    """A vector's values for each lane's output channels, on the vector units."""
    return lane_values(vector + block * channels.out_tile * stride, stride, 0, channels.out_tile, 1)[0]


@jit
def _finished_row(
    sums: tl.tuple,
    gains: tl.tensor,
    shifts: tl.tensor,
    added: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    activation: tl.tuple,
    SCALED: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tuple:
    row: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        if len(added) > 0:
            row += (finished(sums[i], gains, shifts, added[i], alpha, beta, SCALED, activation).to(TYPE),)
        else:
            row += (finished(sums[i], gains, shifts, None, alpha, beta, SCALED, activation).to(TYPE),)
    return row


@jit
def strip_data(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    walk: Walk,
    channels: Channels,
    filters: Filters,
    source_view: View,
    residual_view: View,
    out_view: View,
    bias_stride: tl.tensor,
    activation: tl.tuple,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    RESIDUAL_PIECES: tl.constexpr,
    ROW_TABLE: tl.constexpr,
    COLUMN_TABLE: tl.constexpr,
    OUTER_TAPS: tl.constexpr,
    RESIDENT: tl.constexpr,
    AHEAD: tl.constexpr,
    STAGES: tl.constexpr,
    SCALED: tl.constexpr,
    TF32: tl.constexpr,
    WIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """RESIDENT weights are loaded once, and others at each step. With AHEAD, a step loads the rows of the next."""
    MATRIX: tl.constexpr = channels.stack > 0
    item, block = assign(program_index(WIDE), tl.arange(0, LANES), channels, WIDE)
    start, source_column, column, positions = locate(item, walk, WIDE)
    source_channel, source_live, channel, live = tile_channels(block, channels)
    sources = (source, source_channel, source_live, start, source_column, positions)
    offsets, weight_live = first_tap(block, channels, filters)
    weight += offsets

    gains, shifts = None, None
    if bias is not None:
        if MATRIX:
            shifts = tl.load(bias + channel * bias_stride, live, 0.0).to(tl.float32)
        else:
            shifts = _of_lanes(bias, bias_stride, block, channels)
    if var is not None:
        if MATRIX:
            gains, shifts = load_norm(shifts, scale, shift, mean, var, eps, channel, live)
        else:
            if scale is not None:
                scale = _of_lanes(scale, 1, block, channels)
            if shift is not None:
                shift = _of_lanes(shift, 1, block, channels)
            mean, var = _of_lanes(mean, 1, block, channels), _of_lanes(var, 1, block, channels)
            gains, shifts = normalizing(shifts, scale, shift, mean, var, eps)
    kept: tl.tuple = ()
    coming: tl.tuple = ()
    if RESIDENT:
        for i in tl.static_range(OUTER_TAPS):
            if AHEAD:
                coming += (_fetch(sources, i, 0, walk, source_view, ROWS, PIECES, WIDE),)
            kept += (load_filter(weight, weight_live, i, walk, channels, filters),)

    zero = tl.zeros((item + channel).shape, tl.float32)
    sums = repeated(zero, len(ROW_TABLE), len(COLUMN_TABLE))
    for step in tl.range(walk.lead + walk.steps, num_stages=STAGES if RESIDENT else 1):
        if RESIDENT:
            fetched: tl.tuple = ()
            for i in tl.static_range(OUTER_TAPS):
                fetched += (_fetch(sources, i, step + AHEAD, walk, source_view, ROWS, PIECES, WIDE),)
            if AHEAD:
                fetched, coming = coming, fetched
            for i in tl.static_range(OUTER_TAPS):
                rows = each_factors(fetched[i], PIECES, channels)
                sums = add_products(sums, rows, kept[i], ROW_TABLE, COLUMN_TABLE, MATRIX, TF32)
        else:
            for tap in tl.range(OUTER_TAPS, num_stages=STAGES):
                rows = each_factors(_fetch(sources, tap, step, walk, source_view, ROWS, PIECES, WIDE), PIECES, channels)
                weights = load_filter(weight, weight_live, tap, walk, channels, filters)
                sums = carried(
                    add_products(sums, rows, weights, ROW_TABLE, COLUMN_TABLE, MATRIX, TF32), len(sums), channels
                )

        image, exists, _, first_row = at_step(start, step, walk, WIDE)
        for i in tl.static_range(walk.height.outputs):
            row = first_row + i * walk.height.spacing
            mask = live & (exists & (step >= walk.lead) & within(row, walk.height.out_size, WIDE))
            place = (image, channel, positions, row, column)
            added: tl.tuple = ()
            if residual is not None:
                at, size = _row_at(residual, place, residual_view), walk.width.out_size
                loaded = load_row(at, mask, column, size, residual_view, walk.width.spacing, RESIDUAL_PIECES, WIDE)
                added = columns(loaded, RESIDUAL_PIECES)
            results = _finished_row(
                sums[i], gains, shifts, added, alpha, beta, activation, SCALED, out.dtype.element_ty
            )
            store_row(_row_at(out, place, out_view), mask, column, results, walk, out_view, WIDE)
        sums = carried(part(sums, walk.height.outputs, len(ROW_TABLE)), walk.lag * walk.height.outputs, channels)
        sums += repeated(zero, walk.height.outputs, len(COLUMN_TABLE))
