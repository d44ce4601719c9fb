"""The implicit GEMM kernel for forward and backward data.

Rows are output pixels, columns are output channels, and the sum runs over filter taps and source
channels ("depth"). Backward data with stride s splits each axis into s phases. The pixels of one
phase are reached by the same few taps, so each phase is an unstrided convolution with part of the
filter, and no product has an inserted zero in it.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.operands import Pixels, add_in_runs, in_runs, pixel_offsets
from solvent.ops.conv.solvers.tiles import multiply_add
from solvent.runtime.indexing import Divisor, divide, program_index, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.tile_access import load_tile, store_tile


class Axis(NamedTuple):
    """Row i and tap j read the source at origin + i * row_step + j * source_step."""

    length: Divisor  # rows in one phase
    size: int  # of the source
    stride: Integer  # of the source
    weight_stride: Integer
    origin: int
    lead: int  # what rounds the padding up to a multiple of `phases`
    out_size: int
    taps: Integer
    row_step: Integer
    source_step: Integer
    tap_step: Integer  # between the filter taps of one phase
    phases: Integer
    dilation: Integer
    checked: Integer  # whether a tap can fall outside the source


class Weights(NamedTuple):
    group_stride: Integer
    column_stride: Integer
    depth_stride: Integer


@jit
def _phase_of_axis(axis: Axis, phase: tl.tensor) -> tl.tensor:
    """The first tap, the number of taps, the source origin and the first output position."""
    if axis.phases == 1:
        first, count, origin, residue = 0, axis.taps, axis.origin, 0
    else:
        # If stride and dilation share a factor, the phases from tap_step on get no tap at all.
        first, idle = phase % axis.phases % axis.tap_step, phase % axis.phases // axis.tap_step
        count = tl.where(idle == 0, (axis.taps + axis.tap_step - 1 - first) // axis.tap_step, 0)
        landing = first * axis.dilation + axis.lead + idle
        origin, residue = axis.origin - landing // axis.phases, landing % axis.phases
    return first, count, origin, residue


@jit
def _store(
    out: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    columns_left: tl.tensor,
    result: tl.tensor,
    PIXELS_FASTEST: tl.constexpr,
    WIDEST: tl.constexpr,
) -> None:
    """Stores WIDEST columns at a time: one address for each element would not fit in registers."""
    M: tl.constexpr = result.shape[0]
    N: tl.constexpr = result.shape[1]
    if N > WIDEST:
        low, high = tl.split(tl.permute(tl.reshape(result, (M, 2, N // 2)), (0, 2, 1)))
        _store(out, rows, row_mask, stride, columns_left, low, PIXELS_FASTEST, WIDEST)
        _store(out + N // 2 * stride, rows, row_mask, stride, columns_left - N // 2, high, PIXELS_FASTEST, WIDEST)
    else:
        column = tl.arange(0, N)
        mask = row_mask[:, None] & (column < columns_left)[None, :]
        store_tile(out, rows, column * stride, result, mask, PIXELS_FASTEST)


@jit
def conv_data(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    axes: tl.tuple,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    weights: Weights,
    bias_stride: tl.tensor,
    out_view: Pixels,
    out_run: tl.tensor,
    pixel_count: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    column_tiles: Divisor,
    groups: Divisor,
    PHASES: tl.constexpr,
    THIN: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SOURCE_RUN: tl.constexpr,
    SOURCE_PIXELS_FASTEST: tl.constexpr,
    WEIGHT_DEPTH_FASTEST: tl.constexpr,
    OUT_PIXELS_FASTEST: tl.constexpr,
    TF32: tl.constexpr,
    WIDE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Neighbouring programs read the same pixels, so that all but the first find them in L2.
    program, column_tile = divide(program_index(WIDE), column_tiles, WIDE)
    program, group = divide(program, groups, WIDE)
    phase = program % PHASES
    pixel = program // PHASES * M + tl.arange(0, M)
    column = column_tile * N + tl.arange(0, N)
    row_mask, column_mask = pixel < pixel_count, column < column_count

    source += group * depth * channel_stride
    weight += group * weights.group_stride
    rest, rows, taps = pixel, pixel * 0, tl.full((), 1, tl.int32)
    starts: tl.tuple = ()
    counts: tl.tuple = ()
    residues: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        first, count, origin, residue = _phase_of_axis(axes[a], phase)
        phase //= axes[a].phases
        rest, position = divide(rest, axes[a].length, WIDE)
        start = origin + position * axes[a].row_step
        rows += start * axes[a].stride
        weight += first * axes[a].weight_stride
        taps *= count
        starts += (start,)
        counts += (tl.maximum(count, 1),)
        residues += (residue,)
    rows = add_in_runs(rows, rest * batch_stride, SOURCE_RUN)

    # A thin layer has too few channels to fill a step, so one step takes several taps.
    if THIN:
        steps = tl.cdiv(taps * depth, K)
    else:
        steps = taps * tl.cdiv(depth, K)
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        if THIN:
            term = step * K + tl.arange(0, K)
            tap, channel = term // depth, term % depth
            live = tap < taps
        else:
            tap = step % tl.maximum(taps, 1)
            channel = step // tl.maximum(taps, 1) * K + tl.arange(0, K)
            if WHOLE_STEPS:
                live = tl.full((K,), True, tl.int1)
            else:
                live = channel < depth
        source_offsets = channel * channel_stride
        weight_offsets = channel * weights.depth_stride
        mask = row_mask[:, None] & live[None, :]
        for a in tl.static_range(len(axes)):
            index = tap % counts[a]
            tap //= counts[a]
            shift = index * axes[a].source_step
            source_offsets += shift * axes[a].stride
            weight_offsets += index * axes[a].tap_step * axes[a].weight_stride
            if axes[a].checked:
                mask &= within(starts[a][:, None] + shift, axes[a].size, WIDE)
        patch = load_tile(source, rows, source_offsets, mask, SOURCE_PIXELS_FASTEST)
        filter_mask = live[:, None] & column_mask[None, :]
        filters = load_tile(weight, weight_offsets, column * weights.column_stride, filter_mask, WEIGHT_DEPTH_FASTEST)
        total = multiply_add(patch, filters, total, TF32)

    first_channel = group * column_count + column_tile * N
    if bias is not None:
        offsets = (first_channel + tl.arange(0, N)) * bias_stride
        total += tl.load(bias + offsets, column_mask, 0.0).to(tl.float32)[None, :]
    result = total.to(out.dtype.element_ty)
    left = column_count - column_tile * N
    FULL: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    if out_run == FULL:
        out_rows, stride, live_rows = in_runs(out_view, pixel, pixel_count, FULL, WIDE)
        _store(out + first_channel * stride, out_rows, live_rows, stride, left, result, True, N)
    elif out_run == FULL // 2:
        out_rows, stride, live_rows = in_runs(out_view, pixel, pixel_count, FULL // 2, WIDE)
        _store(out + first_channel * stride, out_rows, live_rows, stride, left, result, True, N)
    else:
        if PHASES > 1:
            rest, out_rows = pixel, pixel * 0
            for a in tl.static_range(len(axes)):
                rest, position = divide(rest, axes[a].length, WIDE)
                position = residues[a] + position * axes[a].phases
                row_mask &= position < axes[a].out_size
                out_rows += position * out_view.axes[a].stride
            out_rows += rest * out_view.batch_stride
        else:
            out_rows = pixel_offsets(pixel, out_view, 1, WIDE)
        out_stride = out_view.channel_stride
        WIDEST: tl.constexpr = 32 if OUT_PIXELS_FASTEST else N
        _store(
            out + first_channel * out_stride, out_rows, row_mask, out_stride, left, result, OUT_PIXELS_FASTEST, WIDEST
        )
