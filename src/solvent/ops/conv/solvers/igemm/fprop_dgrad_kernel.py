"""The portable implicit GEMM kernel for fprop and dgrad.

GEMM mapping. M = output pixels, N = a group's output channels, K = filter taps times a group's source channels
(`depth`). A program computes one M x N tile of one group. A dgrad with stride s splits each axis into s phases. The
pixels of one phase are reached by the same few taps, so each phase is an unstrided convolution with part of the filter,
and no MMA multiplies an inserted zero.

Warps. All load, multiply and store; Triton divides the tile among them. Strict fp32 may be multiplied on tensor
cores (see `bf16x6`).

Shared memory. Triton allocates it: `stages` buffers of an M x K and a K x N tile, where the loads are vectorized.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.epilogue import (
    Epilogue,
    apply_epilogue,
    load_norm,
)
from solvent.ops.conv.solvers.igemm import bf16x6
from solvent.ops.conv.solvers.operands import Pixels, add_vectorized, pixel_offsets, vectorized_pixels
from solvent.runtime.indexing import FastDivmod, divide, program_index, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.tile_access import load_tile, store_tile


class Axis(NamedTuple):
    """Row i and tap j read the source at origin + i * row_step + j * source_step."""

    length: FastDivmod  # rows in one phase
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
def _halves(tile: tl.tensor) -> tl.tensor:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@jit
def _pieces(tile: tl.tensor, WIDEST: tl.constexpr) -> tl.tuple:
    """Splits the tile's columns into pieces of WIDEST."""
    if tile.shape[1] > WIDEST:
        low, high = _halves(tile)
        pieces = _pieces(low, WIDEST) + _pieces(high, WIDEST)
    else:
        pieces = (tile,)
    return pieces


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
    N: tl.constexpr = result.shape[1]
    if N > WIDEST:
        low, high = _halves(result)
        _store(out, rows, row_mask, stride, columns_left, low, PIXELS_FASTEST, WIDEST)
        _store(out + N // 2 * stride, rows, row_mask, stride, columns_left - N // 2, high, PIXELS_FASTEST, WIDEST)
    else:
        column = tl.arange(0, N)
        mask = row_mask[:, None] & (column < columns_left)[None, :]
        store_tile(out, rows, column * stride, result, mask, PIXELS_FASTEST)


@jit
def _load(
    base: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    stride: tl.tensor,
    columns_left: tl.tensor,
    N: tl.constexpr,
    PIXELS_FASTEST: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, N)
    mask = row_mask[:, None] & (column < columns_left)[None, :]
    return load_tile(base, rows, column * stride, mask, PIXELS_FASTEST)


@jit
def _output_rows(
    view: Pixels,
    pixel: tl.tensor,
    row_mask: tl.tensor,
    axes: tl.tuple,
    residues: tl.tuple,
    PHASES: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tensor:
    """The offsets of the rows in a tensor of the output's shape, and which rows exist."""
    if PHASES > 1:
        rest, rows = pixel, pixel * 0
        for a in tl.static_range(len(axes)):
            rest, position = divide(rest, axes[a].length, INDEX_64)
            position = residues[a] + position * axes[a].phases
            row_mask &= position < axes[a].out_size
            rows += position * view.axes[a].stride
        rows += rest * view.batch_stride
    else:
        rows = pixel_offsets(pixel, view, 1, INDEX_64)
    return rows, row_mask


@jit
def _read(
    residual: tl.tensor,
    view: Pixels,
    pixel_vector: tl.tensor,
    pixel: tl.tensor,
    pixel_count: tl.tensor,
    first_channel: tl.tensor,
    left: tl.tensor,
    axes: tl.tuple,
    residues: tl.tuple,
    PHASES: tl.constexpr,
    PIXELS_FASTEST: tl.constexpr,
    INDEX_64: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Loads N columns of the residual. As in `_write`, the width of a load is chosen at run time."""
    FULL: tl.constexpr = 128 // residual.dtype.element_ty.primitive_bitwidth
    if pixel_vector == FULL:
        rows, stride, live = vectorized_pixels(view, pixel, pixel_count, FULL, INDEX_64)
        tile = _load(residual + first_channel * stride, rows, live, stride, left, N, True)
    elif pixel_vector == FULL // 2:
        rows, stride, live = vectorized_pixels(view, pixel, pixel_count, FULL // 2, INDEX_64)
        tile = _load(residual + first_channel * stride, rows, live, stride, left, N, True)
    else:
        rows, live = _output_rows(view, pixel, pixel < pixel_count, axes, residues, PHASES, INDEX_64)
        base = residual + first_channel * view.channel_stride
        tile = _load(base, rows, live, view.channel_stride, left, N, PIXELS_FASTEST)
    return tile


@jit
def _write(
    out: tl.tensor,
    view: Pixels,
    pixel_vector: tl.tensor,
    pixel: tl.tensor,
    pixel_count: tl.tensor,
    first_channel: tl.tensor,
    left: tl.tensor,
    axes: tl.tuple,
    residues: tl.tuple,
    PHASES: tl.constexpr,
    PIXELS_FASTEST: tl.constexpr,
    INDEX_64: tl.constexpr,
    result: tl.tensor,
) -> None:
    N: tl.constexpr = result.shape[1]
    FULL: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    if pixel_vector == FULL:
        rows, stride, live = vectorized_pixels(view, pixel, pixel_count, FULL, INDEX_64)
        _store(out + first_channel * stride, rows, live, stride, left, result, True, N)
    elif pixel_vector == FULL // 2:
        rows, stride, live = vectorized_pixels(view, pixel, pixel_count, FULL // 2, INDEX_64)
        _store(out + first_channel * stride, rows, live, stride, left, result, True, N)
    else:
        rows, live = _output_rows(view, pixel, pixel < pixel_count, axes, residues, PHASES, INDEX_64)
        WIDEST: tl.constexpr = 32 if PIXELS_FASTEST else N
        base = out + first_channel * view.channel_stride
        _store(base, rows, live, view.channel_stride, left, result, PIXELS_FASTEST, WIDEST)


@jit
def _sums(
    gemm: tl.tuple,
    axes: tl.tuple,
    channel_stride: tl.tensor,
    weights: Weights,
    depth: tl.tensor,
    FEW_CHANNELS: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SOURCE_PIXELS_FASTEST: tl.constexpr,
    WEIGHT_DEPTH_FASTEST: tl.constexpr,
    MATH: tl.constexpr,
    INDEX_64: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """The loop over K."""
    source, rows, row_mask, starts, weight, column, column_mask, taps, counts = gemm
    # With too few channels to fill a step, one step takes several taps.
    if FEW_CHANNELS:
        steps = tl.cdiv(taps * depth, K)
    else:
        steps = taps * tl.cdiv(depth, K)
    acc = tl.zeros((rows.shape[0], column.shape[0]), tl.float32)
    for step in range(steps):
        if FEW_CHANNELS:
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
            moved = index * axes[a].source_step
            source_offsets += moved * axes[a].stride
            weight_offsets += index * axes[a].tap_step * axes[a].weight_stride
            if axes[a].checked:
                mask &= within(starts[a][:, None] + moved, axes[a].size, INDEX_64)
        patch = load_tile(source, rows, source_offsets, mask, SOURCE_PIXELS_FASTEST)
        filter_mask = live[:, None] & column_mask[None, :]
        filters = load_tile(weight, weight_offsets, column * weights.column_stride, filter_mask, WEIGHT_DEPTH_FASTEST)
        acc = bf16x6.multiply_add(patch, filters, acc, MATH)
    return acc


@jit
def igemm_fprop_dgrad(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    axes: tl.tuple,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    weights: Weights,
    bias_stride: tl.tensor,
    residual_view: Pixels,
    residual_pixel_vector: tl.tensor,
    activation: tl.tuple,
    out_view: Pixels,
    out_pixel_vector: tl.tensor,
    pixel_count: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    column_tiles: FastDivmod,
    groups: FastDivmod,
    PHASES: tl.constexpr,
    FEW_CHANNELS: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    SOURCE_PIXEL_VECTOR: tl.constexpr,
    SOURCE_PIXELS_FASTEST: tl.constexpr,
    WEIGHT_DEPTH_FASTEST: tl.constexpr,
    RESIDUAL_PIXELS_FASTEST: tl.constexpr,
    OUT_PIXELS_FASTEST: tl.constexpr,
    MATH: tl.constexpr,
    INDEX_64: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    # Neighbouring programs read the same pixels, so that all but the first find them in L2.
    program, column_tile = divide(program_index(INDEX_64), column_tiles, INDEX_64)
    program, group = divide(program, groups, INDEX_64)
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
        rest, position = divide(rest, axes[a].length, INDEX_64)
        start = origin + position * axes[a].row_step
        rows += start * axes[a].stride
        weight += first * axes[a].weight_stride
        taps *= count
        starts += (start,)
        counts += (tl.maximum(count, 1),)
        residues += (residue,)
    rows = add_vectorized(rows, rest * batch_stride, SOURCE_PIXEL_VECTOR)

    gemm = source, rows, row_mask, starts, weight, column, column_mask, taps, counts
    acc = _sums(
        gemm, axes, channel_stride, weights, depth, FEW_CHANNELS, WHOLE_STEPS, SOURCE_PIXELS_FASTEST,
        WEIGHT_DEPTH_FASTEST, MATH, INDEX_64, K,
    )  # fmt: skip
    if MATH == "bf16x6":
        acc = bf16x6.unscaled(acc)
        if bf16x6.needs_repair(acc):
            again = _sums(
                gemm, axes, channel_stride, weights, depth, FEW_CHANNELS, WHOLE_STEPS, SOURCE_PIXELS_FASTEST,
                WEIGHT_DEPTH_FASTEST, "repair", INDEX_64, bf16x6.REPAIR_TERMS,
            )  # fmt: skip
            acc = bf16x6.repaired(acc, again)

    pieces = _pieces(acc, PIECE)
    for i in tl.static_range(N // PIECE):
        first_channel = group * column_count + column_tile * N + i * PIECE
        left = column_count - column_tile * N - i * PIECE
        gains, shifts, added = None, None, None
        if epilogue.bias is not None:
            offsets = (first_channel + tl.arange(0, PIECE)) * bias_stride
            exists = column_tile * N + i * PIECE + tl.arange(0, PIECE) < column_count
            shifts = tl.load(epilogue.bias + offsets, exists, 0.0).to(tl.float32)[None, :]
        if epilogue.var is not None:
            within_piece = tl.arange(0, PIECE)[None, :]
            gains, shifts = load_norm(shifts, epilogue, first_channel + within_piece, within_piece < left)
        if epilogue.residual is not None:
            added = _read(
                epilogue.residual, residual_view, residual_pixel_vector, pixel, pixel_count, first_channel, left, axes,
                residues, PHASES, RESIDUAL_PIXELS_FASTEST, INDEX_64, PIECE,
            )  # fmt: skip
        result = apply_epilogue(pieces[i], gains, shifts, added, epilogue, activation).to(out.dtype.element_ty)
        _write(
            out, out_view, out_pixel_vector, pixel, pixel_count, first_channel, left, axes, residues,
            PHASES, OUT_PIXELS_FASTEST, INDEX_64, result,
        )  # fmt: skip
