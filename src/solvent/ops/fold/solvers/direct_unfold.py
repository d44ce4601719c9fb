"""Unfold in one launch.

A program takes a block of windows and a group of taps, and writes a row of the columns for each tap. All warps do the
same work. The only shared memory is the compiler's, to transpose a tile that is loaded across channels or taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from solvent.core.solver import Config, stored_as
from solvent.framework.kernel_solver import Direct, Launches
from solvent.kernels.coordinates import VECTOR_BYTES, coordinates, divisors, offset_of, promised, stride_argument
from solvent.kernels.unrolling import Chunks, Unrolling, first_step
from solvent.ops.fold.problem import UNFOLD, FoldProblem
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
from solvent.runtime.tile_access import store_tile


class Axis(NamedTuple):
    size: Integer
    padding: Integer
    pitch: Integer
    """The image's stride."""
    taps: Integer
    stride: Integer
    dilation: Integer
    is_padded: Integer
    chunks: Chunks
    width: Integer
    """Taps in one step."""
    later_taps: Integer


@jit
def _taps(chunk: tl.tensor, axis: Axis, step: tl.constexpr, lane: tl.tensor) -> tl.tensor:
    tap = (first_step(chunk, axis.chunks) + step) * axis.width
    if axis.width > 1:
        tap += lane
    return tap


@jit
def _row(chunk: tl.tensor, axes: tl.tuple, step: tl.tuple, lane: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Each lane's tap among all of the window's, and `mask` less the taps that do not exist."""
    row = tl.zeros_like(lane)
    for a in tl.static_range(len(axes)):
        tap = _taps(chunk, axes[a], step[a], lane)
        row += tap * axes[a].later_taps
        if axes[a].taps % (axes[a].chunks.group * axes[a].width) != 0:
            mask &= tap < axes[a].taps
    return row, mask


@jit
def unfold_windows(
    image: tl.tensor,
    columns: tl.tensor,
    axes: tl.tuple,
    steps: tl.tuple,
    total: tl.tensor,
    windows: tl.tensor,
    per_plane: FastDivmod,
    counts: tl.tuple,
    channels: tl.tensor,
    channel_tiles: FastDivmod,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    TAPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    """A tile is windows by lanes. Lanes are channels, or taps of the last axis, or there is only one."""
    program = program_index(INDEX_64)
    chunk, index = program % CHUNKS, program // CHUNKS * BLOCK + tl.arange(0, BLOCK)
    plane, window = divide(index, per_plane, INDEX_64)
    batch, channel = divide(plane, channel_tiles, INDEX_64)
    channel *= CHANNELS
    place = coordinates(window, counts, INDEX_64)
    lane = tl.arange(0, LANES).to(program.dtype)
    origin = (batch * batch_stride + channel * channel_stride)[:, None]
    exists = tl.broadcast_to((index < total)[:, None], (BLOCK, LANES))
    if CHANNELS > 1:
        origin += lane * channel_stride
        exists &= tl.max_constancy(channel, VECTOR_WIDTH)[:, None] + lane < channels

    tiles: tl.tuple = ()  # all loads come first: the compiler cannot move one above a store
    for s in tl.static_range(len(steps)):
        source, inside = origin, _row(chunk, axes, steps[s], lane, exists)[1]
        for a in tl.static_range(len(axes)):
            start = place[a][:, None] * axes[a].stride
            if axes[a].is_padded:
                start -= axes[a].padding
            reach = _taps(chunk, axes[a], steps[s][a], lane) * axes[a].dilation
            if axes[a].is_padded:
                inside &= within(start + reach, axes[a].size, INDEX_64)
            source += start * axes[a].pitch + reach * axes[a].pitch
        tiles += (tl.load(image + source, inside, 0.0),)

    target = offset_of((batch * channels + channel, window), (TAPS * windows, 1), VECTOR_WIDTH)
    for s in tl.static_range(len(steps)):
        row, mask = _row(chunk, axes, steps[s], lane, exists)
        if CHANNELS > 1:
            row += lane * TAPS
        if LANES > 1:
            store_tile(columns, target, row * windows, tiles[s], mask, True)
        else:
            tl.store(columns + target[:, None] + row * windows, tiles[s], mask)


@dataclass(frozen=True)
class UnfoldTile(Config):
    lanes: str
    """What lies across the tile, so that loads are contiguous: `none`, `taps` or `channels`."""
    vector_width: int = field(metadata=stored_as("run"))
    """Windows in one store."""
    elements: int = field(metadata=stored_as("each"))
    """A thread's elements in a tile."""
    unroll: int = 9
    warps: int = 4


def _load_width(problem: FoldProblem, config: UnfoldTile, lanes: int) -> int:
    """The loads' vector width: the widest or 1, as a hint that widens no load would only cost more kernels."""
    x, windows = problem.x, problem.windows
    if config.lanes == "channels":
        numbers = (x.shape[1], x.strides[0], *x.strides[2:])
    else:
        numbers = (*x.strides[:-1], windows.kernel[-1], windows.stride[-1], int(windows.padding[-1] > 0))
    widest = min(lanes, VECTOR_BYTES // x.dtype.itemsize)
    return 1 if any(number % widest for number in numbers) else widest


class DirectUnfold(Direct[FoldProblem]):
    def configs(self, problem: FoldProblem, device: Device) -> list[UnfoldTile]:
        x, windows, widest = problem.x, problem.windows, VECTOR_BYTES // problem.x.dtype.itemsize
        vector_widths = (4, 2, 8, 1) if windows.stride[-1] == 1 else (2, 4, 1)
        plain = [UnfoldTile("none", width, max(width, 4)) for width in vector_widths if widest // 4 <= width <= widest]
        if x.strides[1] == 1 and x.shape[1] >= 8 and x.strides[-1] > 1:
            return [UnfoldTile("channels", widest // 2, 8, 3), UnfoldTile("channels", widest, 8, 9), plain[0]]
        if x.strides[-1] * windows.dilation[-1] == 1 and min(windows.stride[-1], windows.kernel[-1]) >= 4:
            across = [UnfoldTile("taps", widest // 2, 8, 4), UnfoldTile("taps", widest, 8, 8)]
            return across + plain if windows.stride[-1] >= 8 else plain + across
        return plain

    def search_space(self, problem: FoldProblem, device: Device) -> Iterable[UnfoldTile]:
        for config in self.configs(problem, device):
            for each in (2, 4, 8, 16):
                if config.vector_width <= each <= (8 if config.lanes == "none" else 16):
                    yield from (
                        replace(config, elements=each, unroll=unroll) for unroll in (4, 9) if each * unroll < 99
                    )
            yield replace(config, warps=8)

    def launch(self, problem: FoldProblem, config: UnfoldTile, launches: Launches) -> None:
        x, windows, count = problem.x, problem.windows, problem.columns.shape[2]
        rank, elements = len(windows.sizes), 32 * config.warps * config.elements
        channels = min(32, power_of_two_above(x.shape[1])) if config.lanes == "channels" else 1
        widths = [1] * (rank - 1) + [min(16, power_of_two_above(windows.kernel[-1])) if config.lanes == "taps" else 1]
        lanes = channels * widths[-1]
        vector = _load_width(problem, config, lanes)
        unrolling = Unrolling.of(list(map(ceil_div, windows.kernel, widths)), config.unroll)
        store_width = 1 if count % config.vector_width else config.vector_width
        channel_tiles = ceil_div(x.shape[1], channels)
        total = x.shape[0] * channel_tiles * count
        reaches = (size + 2 * padding for size, padding in zip(windows.sizes, windows.padding, strict=True))
        wide = is_wide(x.span, problem.columns.numel, *x.strides, *reaches, *windows.stride, *windows.dilation)
        axes = tuple(
            Axis(
                size=windows.sizes[a],
                padding=windows.padding[a],
                pitch=stride_argument(x.strides[2 + a], vector, a == rank - 1),
                taps=Fixed(windows.kernel[a]),
                stride=Fixed(windows.stride[a]),
                dilation=Fixed(windows.dilation[a]),
                is_padded=Fixed(windows.padding[a] > 0),
                chunks=unrolling.along(a),
                width=Fixed(widths[a]),
                later_taps=Fixed(math.prod(windows.kernel[a + 1 :])),
            )
            for a in range(rank)
        )
        launches.launch(
            unfold_windows,
            ceil_div(total, elements // lanes) * unrolling.chunks,
            ("x", "columns"),
            {
                "axes": axes,
                "steps": unrolling.steps(),
                "total": promised(total, store_width),
                "windows": promised(count, store_width),
                "per_plane": divisor(count),
                "counts": divisors(windows.counts),
                "channels": promised(x.shape[1], min(channels, vector)),
                "channel_tiles": divisor(channel_tiles),
                "batch_stride": promised(x.strides[0], vector),
                "channel_stride": stride_argument(x.strides[1], vector, channels > 1),
                "TAPS": windows.taps,
                "CHUNKS": unrolling.chunks,
                "CHANNELS": channels,
                "LANES": lanes,
                "VECTOR_WIDTH": store_width,
                "BLOCK": elements // lanes,
                "INDEX_64": wide,
            },
            wide=wide,
            warps=config.warps,
        )


SOLVERS = (DirectUnfold("fold.direct.unfold", UNFOLD),)
