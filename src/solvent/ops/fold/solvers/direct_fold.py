"""Fold in one launch. Each pixel gathers just the taps that land on it, so there are no atomics.

The image's rows are cut into vectors of consecutive pixels, and a program takes BLOCK of those in memory order. All
warps do the same work, and a thread sums its own pixels, so no sum needs shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from solvent.core.solver import Config, stored_as
from solvent.framework.kernel_solver import Direct, Launches
from solvent.kernels.coordinates import VECTOR_BYTES, coordinates, divisors, kernel_acc_dtype, promised
from solvent.kernels.unrolling import Chunks, Unrolling, first_step
from solvent.ops.fold.problem import FOLD, FoldProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import (
    FastDivmod,
    ceil_div,
    divide,
    divisor,
    is_wide,
    power_of_two_above,
    program_index,
    within,
)
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer

_MAX_LOADS = 48


class Axis(NamedTuple):
    """One spatial axis. The taps that land on a pixel lie `period` apart, and their windows `retreat` apart."""

    chunks: Chunks
    windows: Integer
    padding: Integer
    tap_pitch: Integer
    window_pitch: Integer
    taps: Integer
    stride: Integer
    dilation: Integer
    period: Integer
    retreat: Integer
    inverse: Integer
    """The inverse of `retreat`, modulo `period`."""
    skips: Integer
    """Whether to jump over the taps whose windows would lie past the last."""


@jit
def _first_landing(pixel: tl.tensor, axis: Axis, INDEX_64: tl.constexpr) -> tl.tuple:
    """The first tap that lands on the pixel, and its window. Where none can, the tap is past the last."""
    at = (pixel + axis.padding).to(tl.uint64 if INDEX_64 else tl.uint32)
    if axis.dilation == 1:
        tap, window = (at % axis.stride).to(pixel.dtype), (at // axis.stride).to(pixel.dtype)
    else:
        tap = (at // (axis.stride // axis.period) % axis.period * axis.inverse % axis.period).to(pixel.dtype)
        window = (pixel + axis.padding - tap * axis.dilation) // axis.stride
        tap = tl.where(at % (axis.stride // axis.period) == 0, tap, axis.taps)
    if axis.skips:
        skipped = tl.cdiv(tl.maximum(window - axis.windows + 1, 0), axis.retreat)
        tap, window = tap + skipped * axis.period, window - skipped * axis.retreat
    return tap, window


@jit
def _gather(
    columns: tl.tensor,
    origin: tl.tensor,
    pixel: tl.tuple,
    exists: tl.tensor,
    axes: tl.tuple,
    steps: tl.tuple,
    CHUNKS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> tl.tensor:
    landings: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        landings += (_first_landing(pixel[a], axes[a], INDEX_64),)
        origin += landings[a][0] * axes[a].tap_pitch + landings[a][1] * axes[a].window_pitch
    total = tl.zeros(origin.shape, ACC_DTYPE)
    for chunk in range(CHUNKS):
        for s in tl.static_range(len(steps)):
            source, lands = origin, exists
            for a in tl.static_range(len(axes)):
                step = tl.cast(first_step(chunk, axes[a].chunks) + steps[s][a], origin.dtype)
                source += step * (axes[a].period * axes[a].tap_pitch - axes[a].retreat * axes[a].window_pitch)
                lands &= landings[a][0] + step * axes[a].period < axes[a].taps
                lands &= within(landings[a][1] - step * axes[a].retreat, axes[a].windows, INDEX_64)
            total += tl.load(columns + source, lands, 0.0).to(ACC_DTYPE)
    return total


@jit
def _side_by_side(parts: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Interleaves every STEP-th vector, within each thread."""
    if len(parts) == STEP:
        joined = parts[FIRST]
    else:
        joined = tl.join(_side_by_side(parts, FIRST, 2 * STEP), _side_by_side(parts, FIRST + STEP, 2 * STEP))
    return joined


@jit
def fold_windows(
    columns: tl.tensor,
    image: tl.tensor,
    axes: tl.tuple,
    steps: tl.tuple,
    total: tl.tensor,
    vectors_in_row: FastDivmod,
    rows: tl.tuple,
    width: tl.tensor,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    CHUNKS: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """A thread takes a vector of pixels. With a stride, its neighbours then read the same tap's row as it does."""
    index = program_index(INDEX_64) * BLOCK + tl.arange(0, BLOCK)
    row, vector = divide(index, vectors_in_row, INDEX_64)
    place = coordinates(row, rows, INDEX_64)
    origin = place[0] * batch_stride + place[1] * channel_stride
    sums: tl.tuple = ()
    for at in tl.static_range(VECTOR_WIDTH):
        pixel = place[2:] + (vector * VECTOR_WIDTH + at,)  # noqa: RUF005
        gathered = _gather(columns, origin, pixel, index < total, axes, steps, CHUNKS, ACC_DTYPE, INDEX_64)
        sums += (gathered.to(image.dtype.element_ty),)
    along = vector[:, None] * VECTOR_WIDTH + tl.arange(0, VECTOR_WIDTH)
    tile = tl.reshape(_side_by_side(sums, 0, 1), (BLOCK, VECTOR_WIDTH))
    tl.store(image + row[:, None] * width + along, tile, (index < total)[:, None] & (along < width))


@dataclass(frozen=True)
class FoldTile(Config):
    vector_width: int = field(metadata=stored_as("run"))
    """The consecutive pixels in a vector."""
    vectors: int = field(metadata=stored_as("each"))
    """A thread's vectors."""
    warps: int = 4


class DirectFold(Direct[FoldProblem]):
    def configs(self, problem: FoldProblem, device: Device) -> list[FoldTile]:
        widest, loads = VECTOR_BYTES // problem.x.dtype.itemsize, math.prod(problem.windows.overlaps)
        vector_widths = (
            (widest // 2, widest, widest // 4)
            if problem.windows.stride[-1] == 1
            else (widest, widest // 2, widest // 4)
        )
        return [
            FoldTile(width, min(4, power_of_two_above(ceil_div(24, width * loads)))) for width in vector_widths if width
        ]

    def search_space(self, problem: FoldProblem, device: Device) -> Iterable[FoldTile]:
        loads = min(9, math.prod(problem.windows.overlaps))
        for config in self.configs(problem, device):
            counts = (count for count in (1, 2, 4) if count * config.vector_width * loads <= 2 * _MAX_LOADS)
            yield from (FoldTile(config.vector_width, count, warps) for count in counts for warps in (4, 8))

    def launch(self, problem: FoldProblem, config: FoldTile, launches: Launches) -> None:
        x, columns, windows = problem.x, problem.columns, problem.windows
        # A window almost as large as the image has few places, and only those can land on a pixel.
        few = [power_of_two_above(count) for count in windows.counts]
        landings = [count if 4 * count <= most else most for count, most in zip(few, windows.overlaps, strict=True)]
        unrolling = Unrolling.of(landings, _MAX_LOADS // (config.vector_width * config.vectors))
        vectors_in_row, block = ceil_div(x.shape[-1], config.vector_width), 32 * config.warps * config.vectors
        total = math.prod(x.shape[:-1]) * vectors_in_row
        axes, reaches = (
            [],
            [total * config.vector_width, columns.span, *columns.strides, windows.taps * columns.strides[1]],
        )
        for a, (taps, stride, dilation) in enumerate(
            zip(windows.kernel, windows.stride, windows.dilation, strict=True)
        ):
            period = windows.periods[a]
            retreat = dilation * period // stride
            pitches = (
                math.prod(windows.kernel[a + 1 :]) * columns.strides[1],
                math.prod(windows.counts[a + 1 :]) * columns.strides[2],
            )
            constants = map(
                Fixed,
                (taps, stride, dilation, period, retreat, pow(retreat, -1, period), landings[a] < windows.overlaps[a]),
            )
            axes.append(Axis(unrolling.along(a), windows.counts[a], windows.padding[a], *pitches, *constants))
            reaches += [*pitches, windows.sizes[a] + 2 * windows.padding[a] + (2 * taps + stride) * dilation, period**2]
        wide = is_wide(*reaches)
        launches.launch(
            fold_windows,
            ceil_div(total, block),
            ("columns", "x"),
            {
                "axes": tuple(axes),
                "steps": unrolling.steps(),
                "total": total,
                "vectors_in_row": divisor(vectors_in_row),
                "rows": divisors(x.shape[:-1]),
                "width": promised(x.shape[-1], config.vector_width),
                "batch_stride": columns.strides[0],
                "channel_stride": windows.taps * columns.strides[1],
                "CHUNKS": unrolling.chunks,
                "VECTOR_WIDTH": config.vector_width,
                "BLOCK": block,
                "ACC_DTYPE": kernel_acc_dtype(x.dtype),
                "INDEX_64": wide,
            },
            wide=wide,
            warps=config.warps,
        )


SOLVERS = (DirectFold("fold.direct.fold", FOLD),)
