"""The portable implicit GEMM kernel for wgrad.

GEMM mapping. M = a group's gradient channels, N = filter taps times its input channels, K = pixels. With split-K, a
program computes one M x N tile over one range of K, and writes its own fp32 partial sum. For a bias gradient, one
more MMA multiplies the gradient by 16 columns of ones.

Warps. All load, multiply and store; Triton divides the tile among them. Strict fp32 may be multiplied on tensor
cores (see `bf16x6`).

Shared memory. Triton allocates it: `stages` buffers of a K x M and a K x N tile, where the loads are vectorized.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.igemm import bf16x6
from solvent.ops.conv.solvers.operands import Pixels, add_vectorized, pixel_offsets
from solvent.ops.conv.solvers.tiles import mma
from solvent.runtime.indexing import FastDivmod, divide, program_index, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.tile_access import load_tile, store_tile


class Axis(NamedTuple):
    length: FastDivmod  # the gradient's size
    size: int  # of x
    stride: Integer  # of x
    padding: int
    taps: Integer
    step: Integer
    dilation: Integer
    checked: Integer  # whether a tap can fall outside x


@jit
def _sums(
    gemm: tl.tuple,
    axes: tl.tuple,
    batch_stride: tl.tensor,
    gradient_view: Pixels,
    pixel_count: tl.tensor,
    image_pixels: FastDivmod,
    X_PIXEL_VECTOR: tl.constexpr,
    X_PIXELS_FASTEST: tl.constexpr,
    GRADIENT_PIXEL_VECTOR: tl.constexpr,
    GRADIENT_PIXELS_FASTEST: tl.constexpr,
    ACROSS_BATCH: tl.constexpr,
    MATH: tl.constexpr,
    BIAS: tl.constexpr,
    INDEX_64: tl.constexpr,
    K: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tuple:
    """The loop over K, which takes each step in pieces of TERMS. Returns the weight's and the bias's sums."""
    x, x_columns, column_mask, shifts, gradient, gradient_channels, row_mask, batch, first, last = gemm
    M: tl.constexpr = row_mask.shape[0]
    N: tl.constexpr = column_mask.shape[0]
    acc = tl.zeros((M, N), tl.float32)
    sums = tl.zeros((M, 16), tl.float32)
    for piece in range(first * (K // TERMS), last * (K // TERMS)):
        step, term = piece // (K // TERMS), piece % (K // TERMS) * TERMS + tl.arange(0, TERMS)
        if ACROSS_BATCH:
            # One position in K images: the divisions and bounds are then the same for all of them.
            block, rest = divide(step, image_pixels, INDEX_64)
            image = block * K + term
            live = image < batch
            gradient_rows = image * image_pixels.value * gradient_view.batch_stride
            gradient_rows += rest * gradient_view.batch_stride
            x_rows = image * batch_stride
        else:
            rest = step * K + term
            live = rest < pixel_count
            gradient_rows = pixel_offsets(rest, gradient_view, GRADIENT_PIXEL_VECTOR, INDEX_64)
            x_rows = rest * 0
        mask = live[:, None] & column_mask[None, :]
        for a in tl.static_range(len(axes)):
            rest, position = divide(rest, axes[a].length, INDEX_64)
            position *= axes[a].step
            x_rows += position * axes[a].stride
            if axes[a].checked:
                if ACROSS_BATCH:
                    mask &= within(position + shifts[a], axes[a].size, INDEX_64)[None, :]
                else:
                    mask &= within(position[:, None] + shifts[a][None, :], axes[a].size, INDEX_64)
        if not ACROSS_BATCH:
            x_rows = add_vectorized(x_rows, rest * batch_stride, X_PIXEL_VECTOR)
        gradient_mask = live[:, None] & row_mask[None, :]
        left = load_tile(gradient, gradient_rows, gradient_channels, gradient_mask, GRADIENT_PIXELS_FASTEST)
        right = load_tile(x, x_rows, x_columns, mask, X_PIXELS_FASTEST)
        acc = bf16x6.multiply_add(tl.trans(left), right, acc, MATH)
        if BIAS:
            sums = mma(tl.trans(left), tl.full((K, 16), 1, tl.float32).to(left.dtype), sums, False)
    return acc, sums


@jit
def igemm_wgrad(
    x: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    axes: tl.tuple,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    gradient_view: Pixels,
    pixel_count: tl.tensor,
    image_pixels: FastDivmod,
    batch: tl.tensor,
    row_count: tl.tensor,
    channels: tl.tensor,
    column_count: tl.tensor,
    steps: tl.tensor,
    steps_per_split: tl.tensor,
    column_tiles: FastDivmod,
    row_tiles: FastDivmod,
    groups: FastDivmod,
    X_PIXEL_VECTOR: tl.constexpr,
    X_PIXELS_FASTEST: tl.constexpr,
    GRADIENT_PIXEL_VECTOR: tl.constexpr,
    GRADIENT_PIXELS_FASTEST: tl.constexpr,
    ACROSS_BATCH: tl.constexpr,
    MATH: tl.constexpr,
    INDEX_64: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Neighbouring programs read the same pixels, so that all but the first find them in L2.
    program, column_tile = divide(program_index(INDEX_64), column_tiles, INDEX_64)
    program, row_tile = divide(program, row_tiles, INDEX_64)
    split, group = divide(program, groups, INDEX_64)
    row = row_tile * M + tl.arange(0, M)
    column = column_tile * N + tl.arange(0, N)
    row_mask, column_mask = row < row_count, column < column_count

    gradient_channels = (group * row_count + row) * gradient_view.channel_stride
    tap = column // channels
    x_columns = (group * channels + column % channels) * channel_stride
    shifts: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        if axes[a].taps == 1 and not axes[a].checked:
            shift = column * 0
        else:
            shift = tap % axes[a].taps * axes[a].dilation - axes[a].padding
            tap //= axes[a].taps
            x_columns += shift * axes[a].stride
        shifts += (shift,)

    first = split * steps_per_split
    last = tl.minimum(first + steps_per_split, steps)
    gemm = x, x_columns, column_mask, shifts, gradient, gradient_channels, row_mask, batch, first, last
    acc, sums = _sums(
        gemm, axes, batch_stride, gradient_view, pixel_count, image_pixels, X_PIXEL_VECTOR, X_PIXELS_FASTEST,
        GRADIENT_PIXEL_VECTOR, GRADIENT_PIXELS_FASTEST, ACROSS_BATCH, MATH, bias is not None, INDEX_64, K, K,
    )  # fmt: skip
    if MATH == "bf16x6":
        acc = bf16x6.unscaled(acc)
        if bf16x6.needs_repair(acc):
            again, _ = _sums(
                gemm, axes, batch_stride, gradient_view, pixel_count, image_pixels, X_PIXEL_VECTOR, X_PIXELS_FASTEST,
                GRADIENT_PIXEL_VECTOR, GRADIENT_PIXELS_FASTEST, ACROSS_BATCH, "repair", False, INDEX_64, K,
                bf16x6.REPAIR_TERMS,
            )  # fmt: skip
            acc = bf16x6.repaired(acc, again)

    partial_rows = (split * groups.value + group) * row_count + row
    if bias is not None:
        lane = tl.arange(0, 16)[None, :]
        tl.store(bias + (partial_rows[:, None] + lane), sums, row_mask[:, None] & (lane + column_tile == 0))
    out_rows = partial_rows * column_count
    out_mask = row_mask[:, None] & column_mask[None, :]
    store_tile(out, out_rows, column, acc.to(out.dtype.element_ty), out_mask, False)
