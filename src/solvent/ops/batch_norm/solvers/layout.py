"""Maps a batch norm problem to programs and tiles: the host's side of the kernels' tile iterator."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from solvent.core.solver import Config, stored_as
from solvent.core.tensor_spec import TensorSpec
from solvent.kernels.axis_groups import AxisGroups
from solvent.kernels.coordinates import (
    VECTOR_BYTES,
    axis_sizes,
    divisors,
    kernel_acc_dtype,
    merged_axes,
    promised,
)
from solvent.kernels.tile_iterator import TileIterator
from solvent.ops.batch_norm.problem import BatchNormProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide, power_of_two_above
from solvent.runtime.launch import Fixed, map_leaves
from solvent.runtime.overlap import supports_pdl

MAX_TERMS = 5
"""The numbers of one channel that a launch hands to the next."""
_ONE_LAUNCH_BYTES = 24_000
"""A warp moves about this many bytes in the time that another launch would cost."""


@dataclass(frozen=True)
class BatchNormTiling(Config):
    channels: int
    """The channels in a tile. More than 1 only where they are adjacent in memory."""
    unroll: int
    """Tiles that a program loads at once."""
    warps: int
    ctas_per_sm: int = field(metadata=stored_as("spread"))
    """Programs for each SM. With 0, each program takes one step."""
    stages: int
    """The first pass's prefetch depth: steps whose loads are in flight at once."""
    launches: int
    """The launches where programs share channels. With 3, a launch of its own adds up their partial sums."""


def _large_tensors(problem: BatchNormProblem) -> list[TensorSpec]:
    return [spec for spec in (problem.x, problem.dy, problem.y, problem.residual, problem.result) if spec]


def has_inner_channels(problem: BatchNormProblem) -> bool:
    """Whether some tensor has its channels nearest in memory."""
    if problem.channels == 1 or problem.samples == problem.x.shape[0]:
        return problem.channels > 1
    return any(spec.strides[1] == 1 for spec in _large_tensors(problem))


class BatchNormLayout:
    """A launch's programs, warps and tile iterator, for one problem and tiling."""

    def __init__(self, problem: BatchNormProblem, device: Device, tiling: BatchNormTiling) -> None:
        specs, shape = _large_tensors(problem), problem.x.shape
        strides, spatial = [spec.strides for spec in specs], range(2, len(shape))
        features = ((*spatial, 1) if problem.channels_last else (1, *spatial)) if problem.per_activation else (1,)
        if has_inner_channels(problem):
            sample_axes = merged_axes(shape, strides, problem.sample_dims) or [[0]]
        else:  # the batch stays an axis, so that a batch of one needs no kernel of its own
            sample_axes = [[0], *merged_axes(shape, strides, problem.sample_dims[1:])]
        channel_axes = merged_axes(shape, strides, features) or [[1]]
        axis_groups = AxisGroups(shape, channel_axes, sample_axes, VECTOR_BYTES // problem.x.dtype.itemsize)
        # Tensors read at different widths meet in shared memory, which a single wave must do without.
        if (
            tiling.warps == 1
            and len({(axis_groups.vector_widths(spec.strides)[1], spec.alignment) for spec in specs}) > 1
        ):
            axis_groups = replace(axis_groups, widest=1)
        self._axis_groups = axis_groups
        channels = min(tiling.channels, power_of_two_above(problem.channels))
        channel_vector, sample_vector = axis_groups.vector_widths(*strides)
        each = max(2, channel_vector if channels > 1 else sample_vector)
        samples = max(1, 32 * tiling.warps * each // channels)
        self._limits = channels, samples

        channel_tiles, step = ceil_div(problem.channels, channels), samples * tiling.unroll
        self._channels, self._max_splits = (
            problem.channels,
            max(1, tiling.ctas_per_sm * device.num_sms // channel_tiles),
        )
        self.splits = steps = ceil_div(problem.samples, step)
        if tiling.ctas_per_sm:
            moved = (2 * len(specs) - 1) * problem.samples * channels * problem.x.dtype.itemsize
            is_small = moved <= _ONE_LAUNCH_BYTES * tiling.warps * (tiling.launches - 1)
            self.splits = 1 if is_small else ceil_div(steps, ceil_div(steps, self._max_splits))
        self.programs, self.warps = channel_tiles * self.splits, tiling.warps
        reaches = (reach for spec in specs for reach in (spec.span, spec.numel, *spec.strides))
        last_prefetch = problem.samples + tiling.stages * self.splits * step
        self.wide = is_wide(*reaches, MAX_TERMS * max(self.splits, problem.ranks) * problem.channels, last_prefetch)
        self.iterator = TileIterator(
            promised(problem.channels, channel_vector),
            promised(problem.samples, sample_vector),
            divisors(axis_sizes(shape, channel_axes)),
            divisors(axis_sizes(shape, sample_axes)),
            divisor(channel_tiles),
            self.splits,
            KEPT=Fixed(channels),
            REDUCED=Fixed(samples),
            PARTIALS=Fixed(samples if channels > 1 else 32 * tiling.warps),
            UNROLL=Fixed(tiling.unroll),
            STAGES=Fixed(tiling.stages),
            USE_PDL=Fixed(supports_pdl(device)),
            ACC_DTYPE=Fixed(kernel_acc_dtype(problem.x.dtype)),
            INDEX_64=Fixed(self.wide),
        )

    def for_partials_of_others(self, splits: int, max_splits: int) -> BatchNormLayout:
        """`for_partials`, for the partial sums that another kernel has gathered."""
        other = copy.copy(self)
        other._max_splits, other.iterator = max_splits, self.iterator._replace(splits=splits)
        return other.for_partials()

    def for_partials(self) -> BatchNormLayout:
        """The layout of a launch that only adds up partial sums. The GPU waits for it, so a thread takes just two."""
        narrow = copy.copy(self)
        narrow.warps = 1 if self.warps == 1 else 8 if self._max_splits <= 256 else 16
        rows = min(max(32, power_of_two_above(self._max_splits)), 32 * narrow.warps)
        channels = 1 if self.warps == 1 else 64 * narrow.warps // rows
        narrow.programs = ceil_div(self._channels, channels)
        narrow.iterator = self.iterator._replace(
            kept_tiles=divisor(narrow.programs), KEPT=Fixed(channels), PARTIALS=Fixed(rows)
        )
        return narrow

    def for_ranks(self, ranks: int) -> BatchNormLayout:
        """The layout of the launch that merges ranks. No tiling changes it, so that every rank gets the same bits."""
        narrow = copy.copy(self)
        narrow.warps, narrow.programs = 1, self._channels
        narrow.iterator = self.iterator._replace(
            kept_tiles=divisor(narrow.programs), splits=ranks, KEPT=Fixed(1), PARTIALS=Fixed(32)
        )
        return narrow

    def views(self, specs: tuple[TensorSpec | None, ...]) -> Any:
        """The kernel's view of each tensor, in a tuple with the same names."""
        return map_leaves(
            lambda spec: self._axis_groups.view(spec.strides, self._limits) if spec else Fixed(None), specs
        )
