"""How the kernels walk their tensors: in tiles of samples by channels, a few tiles a step.

The programs that share channels take their steps in turn, so that together they read memory in order.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.batch_norm.problem import BatchNormProblem
from solvent.ops.common.coordinates import (
    VECTOR_BYTES,
    axis_sizes,
    coordinates,
    divisors,
    kernel_sum_type,
    merged_axes,
    offset_of,
    promised,
    stride_argument,
)
from solvent.runtime.device import Device
from solvent.runtime.indexing import Divisor, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer
from solvent.runtime.overlap import can_overlap, wait_for_earlier

MOST_TERMS = 5
"""The numbers of one channel that a launch hands to the next."""
_ONE_LAUNCH_BYTES = 24_000
"""A warp moves about this many in the time that another launch would cost."""


@dataclass(frozen=True)
class Tiling(Config):
    channels: int
    """In a tile. More than 1 only where they are adjacent in memory."""
    unroll: int
    """Tiles that a program loads at once."""
    warps: int
    spread: int
    """Programs for each processor; 0 gives each one step."""
    stages: int
    """Steps of the first pass that are on their way from memory at once."""
    launches: int
    """Where programs share channels. With 3, a launch of its own adds up their partial sums."""


class Walk(NamedTuple):
    channels: Integer
    samples: Integer
    channel_axes: tuple[Divisor, ...]
    sample_axes: tuple[Divisor, ...]
    channel_tiles: Divisor
    splits: Integer
    """The programs that share a channel."""
    CHANNELS: Integer
    SAMPLES: Integer
    PARTS: Integer
    """The rows of a tile of partial sums."""
    UNROLL: Integer
    STAGES: Integer
    OVERLAPS: Any
    SUM: Any
    WIDE: Any


class View(NamedTuple):
    """One tensor's strides along the walk's axes, and how many elements lie in an aligned run."""

    channel_strides: tuple[Integer, ...]
    sample_strides: tuple[Integer, ...]
    CHANNEL_RUN: Integer
    SAMPLE_RUN: Integer


class Share(NamedTuple):
    """What one program does."""

    split: tl.tensor
    channel: tl.tensor
    exists: tl.tensor
    first: tl.tensor


def _large_tensors(problem: BatchNormProblem) -> list[TensorSpec]:
    return [spec for spec in (problem.x, problem.dy, problem.y, problem.residual, problem.result) if spec]


def lies_across(problem: BatchNormProblem) -> bool:
    """Whether some tensor has its channels nearest in memory."""
    if problem.channels == 1 or problem.samples == problem.x.shape[0]:
        return problem.channels > 1
    return any(spec.strides[1] == 1 for spec in _large_tensors(problem))


class Layout:
    """The host's side of a walk."""

    def __init__(self, problem: BatchNormProblem, device: Device, tiling: Tiling) -> None:
        specs, self._shape = _large_tensors(problem), problem.x.shape
        self._widest = VECTOR_BYTES // problem.x.dtype.itemsize
        strides, spatial = [spec.strides for spec in specs], range(2, len(self._shape))
        features = ((*spatial, 1) if problem.channels_last else (1, *spatial)) if problem.per_activation else (1,)
        self._channel_axes = merged_axes(self._shape, strides, features) or [[1]]
        if lies_across(problem):
            self._sample_axes = merged_axes(self._shape, strides, problem.sample_dims) or [[0]]
        else:  # the batch stays an axis, so that a batch of one needs no kernel of its own
            self._sample_axes = [[0], *merged_axes(self._shape, strides, problem.sample_dims[1:])]
        sides = self._channel_axes, self._sample_axes
        # Tensors read at different widths meet in shared memory, which a single wave must do without.
        if tiling.warps == 1 and len({(self._run(spec, sides[1]), spec.alignment) for spec in specs}) > 1:
            self._widest = 1
        channels = min(tiling.channels, power_of_two_above(problem.channels))
        channel_run, sample_run = (max(self._run(spec, axes) for spec in specs) for axes in sides)
        each = max(2, channel_run if channels > 1 else sample_run)
        samples = max(1, 32 * tiling.warps * each // channels)
        self._limits = channels, samples

        channel_tiles, step = ceil_div(problem.channels, channels), samples * tiling.unroll
        self._channels, self._most_splits = problem.channels, max(1, tiling.spread * device.processors // channel_tiles)
        self.splits = steps = ceil_div(problem.samples, step)
        if tiling.spread:
            moved = (2 * len(specs) - 1) * problem.samples * channels * problem.x.dtype.itemsize
            is_small = moved <= _ONE_LAUNCH_BYTES * tiling.warps * (tiling.launches - 1)
            self.splits = 1 if is_small else ceil_div(steps, ceil_div(steps, self._most_splits))
        self.programs, self.warps = channel_tiles * self.splits, tiling.warps
        reaches = (reach for spec in specs for reach in (spec.span, spec.numel, *spec.strides))
        last_prefetch = problem.samples + tiling.stages * self.splits * step
        self.wide = is_wide(*reaches, MOST_TERMS * self.splits * problem.channels, last_prefetch)
        self.walk = Walk(
            promised(problem.channels, channel_run),
            promised(problem.samples, sample_run),
            divisors(axis_sizes(self._shape, self._channel_axes)),
            divisors(axis_sizes(self._shape, self._sample_axes)),
            divisor(channel_tiles),
            self.splits,
            CHANNELS=Fixed(channels),
            SAMPLES=Fixed(samples),
            PARTS=Fixed(samples if channels > 1 else 32 * tiling.warps),
            UNROLL=Fixed(tiling.unroll),
            STAGES=Fixed(tiling.stages),
            OVERLAPS=Fixed(can_overlap(device)),
            SUM=Fixed(kernel_sum_type(problem.x.dtype)),
            WIDE=Fixed(self.wide),
        )

    def for_parts(self) -> Layout:
        """For a launch that only adds up partial sums. The GPU waits for it, so a thread takes just two of them."""
        narrow = copy.copy(self)
        narrow.warps = 1 if self.warps == 1 else 8 if self._most_splits <= 256 else 16
        rows = min(max(32, power_of_two_above(self._most_splits)), 32 * narrow.warps)
        channels = 1 if self.warps == 1 else 64 * narrow.warps // rows
        narrow.programs = ceil_div(self._channels, channels)
        narrow.walk = self.walk._replace(
            channel_tiles=divisor(narrow.programs), CHANNELS=Fixed(channels), PARTS=Fixed(rows)
        )
        return narrow

    def view(self, spec: TensorSpec | None) -> View | Fixed:
        if spec is None:
            return Fixed(None)
        sides = self._channel_axes, self._sample_axes
        runs = [min(self._run(spec, axes), limit) for axes, limit in zip(sides, self._limits, strict=True)]
        channel_strides, sample_strides = (
            tuple(stride_argument(spec.strides[axis[-1]], factor, axis is axes[-1]) for axis in axes)
            for axes, factor in zip(sides, reversed(runs), strict=True)
        )
        return View(channel_strides, sample_strides, *map(Fixed, runs))

    def _run(self, spec: TensorSpec, axes: Sequence[Sequence[int]]) -> int:
        """Only three lengths are used, so that new image sizes need few new kernels."""
        *outer, inner = (spec.strides[axis[-1]] for axis in axes)
        numbers = (*outer, axis_sizes(self._shape, axes)[-1])
        runs = (run for run in (self._widest, self._widest // 2) if run and not any(number % run for number in numbers))
        return next(runs, 1) if inner == 1 else 1


@jit
def program_share(walk: Walk, IS_REVERSED: tl.constexpr) -> Share:
    """Every kernel starts with this. A second pass is reversed, to start with what the cache still holds."""
    split, channel_tile = divide(program_index(walk.WIDE), walk.channel_tiles, walk.WIDE)
    if IS_REVERSED:
        split = walk.splits - 1 - split
    channel = channel_tile * walk.CHANNELS + tl.arange(0, walk.CHANNELS)
    wait_for_earlier(walk.OVERLAPS)
    return Share(split, channel, channel < walk.channels, split * (walk.SAMPLES * walk.UNROLL))


@jit
def _locate(view: View, start: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    sample = start + tl.arange(0, walk.SAMPLES)
    rows = offset_of(coordinates(sample, walk.sample_axes, walk.WIDE), view.sample_strides, view.SAMPLE_RUN)
    columns = offset_of(
        coordinates(share.channel, walk.channel_axes, walk.WIDE), view.channel_strides, view.CHANNEL_RUN
    )
    return rows[:, None] + columns[None, :], (sample < walk.samples)[:, None] & share.exists[None, :]


@jit
def load_tiles(
    tensor: tl.tensor, view: View, start: tl.tensor, share: Share, walk: Walk, EVICTS: tl.constexpr
) -> tl.tuple:
    """UNROLL tiles. With EVICTS they leave the cache first, and so spare what a second pass has yet to read."""
    tiles: tl.tuple = ()
    for u in tl.static_range(walk.UNROLL):
        if tensor is None:
            tiles += (start,)
        else:
            offsets, mask = _locate(view, start + u * walk.SAMPLES, share, walk)
            tiles += (tl.load(tensor + offsets, mask, 0.0, eviction_policy="evict_first" if EVICTS else ""),)
    return tiles


@jit
def store_tile(
    tensor: tl.tensor, view: View, start: tl.tensor, tile: tl.tensor, share: Share, walk: Walk, EVICTS: tl.constexpr
) -> None:
    offsets, mask = _locate(view, start, share, walk)
    tl.store(tensor + offsets, tile.to(tensor.dtype.element_ty), mask, eviction_policy="evict_first" if EVICTS else "")


@jit
def pitch_of(walk: Walk) -> tl.tensor:
    """From one step of a program to its next."""
    return walk.splits * (walk.SAMPLES * walk.UNROLL)


@jit
def steps_of(share: Share, walk: Walk) -> tl.tensor:
    return tl.cdiv(walk.samples - share.first, pitch_of(walk))


@jit
def samples_of(split: tl.tensor, walk: Walk) -> tl.tensor:
    STEP: tl.constexpr = walk.SAMPLES * walk.UNROLL
    rounds = walk.samples // pitch_of(walk)
    return rounds * STEP + tl.minimum(tl.maximum(walk.samples - rounds * pitch_of(walk) - split * STEP, 0), STEP)


@jit
def backwards(step: tl.tensor, share: Share, walk: Walk) -> tl.tensor:
    return share.first + (steps_of(share, walk) - 1 - step) * pitch_of(walk)
