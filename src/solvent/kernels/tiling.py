"""Chooses the tile and the programs of a walk: over elements, over channels held whole, or over long channels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from solvent.core.solver import Config
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.kernels.axis_groups import AxisGroups
from solvent.kernels.coordinates import VECTOR_BYTES, axis_sizes, divisors, kernel_acc_dtype, merged_axes, promised
from solvent.kernels.tile_iterator import TileIterator
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, divisor, is_wide, power_of_two_above
from solvent.runtime.launch import Fixed
from solvent.runtime.overlap import supports_pdl

_LINE_BYTES, _SECTOR_BYTES = 128, 32
_MAX_THREADS = 512
_MAX_VECTORS = 5
"""Numbers that one launch leaves the next for each channel."""
_MIN_SIDE = 16
"""A tile is transposed only if both its sides are this long."""
_BRIEF_STEPS = 4
"""So few steps take less time than another launch."""


@dataclass(frozen=True)
class Tile(Config):
    warps: int
    loads: int
    """Of one tensor, that a thread has on their way at once."""


@dataclass(frozen=True)
class Loop(Tile):
    spread: int
    """Programs for each processor, in kernels that loop."""
    stages: int
    """Steps of a loop that are on their way from memory at once."""


ELEMENT_TILES = (Tile(4, 2), Tile(4, 1), Tile(8, 2), Tile(4, 4))
"""For element-wise kernels, the default first."""


T = TypeVar("T", bound=Tile)


def default_first(configs: Sequence[T], default: int) -> Sequence[T]:
    return configs[default], *configs[:default], *configs[default + 1 :]


class TileShape(NamedTuple):
    channels: int
    samples: int
    unroll: int
    warps: int


class Space:
    """Tensors that broadcast to `shape`, whose dimensions are channels or samples. Both are listed outermost first."""

    def __init__(
        self, shape: Shape, specs: Mapping[str, TensorSpec], channels: Sequence[int], samples: Sequence[int]
    ) -> None:
        """The first tensor matters most."""
        # A last dimension of size 1 stands in for a side that has none.
        self.strides = {
            name: (*(stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True)), 0)
            for name, spec in specs.items()
        }
        self._specs = specs
        self.dtype, shape = next(iter(specs.values())).dtype, (*shape, 1)
        self._itemsize = min(spec.dtype.itemsize for spec in specs.values() if spec.dtype.is_floating_point)
        axes = [merged_axes(shape, list(self.strides.values()), side) or [[-1]] for side in (channels, samples)]
        self.axis_groups = AxisGroups(shape, axes[0], axes[1], VECTOR_BYTES // self._itemsize)
        self.channels, self.samples = (math.prod(axis_sizes(shape, side)) for side in axes)
        self.reach = max(self.channels * self.samples, *(spec.span for spec in specs.values()))
        self.acc_dtype = max((acc_dtype(s.dtype) for s in specs.values() if s.dtype.is_floating_point), key=str)
        largest = max(spec.numel for spec in specs.values())
        self._large = [self.strides[name] for name, spec in specs.items() if spec.numel == largest]

    @classmethod
    def of_elements(cls, shape: Shape, specs: Mapping[str, TensorSpec], order: Sequence[int]) -> Space:
        """For element-wise kernels, which follow the result's `order`. The tiles are flat unless sides save work."""
        flat = cls(shape, specs, order, ())
        axes = flat.axis_groups.channel_axes
        sizes, inner = axis_sizes(flat.axis_groups.shape, axes), axes[-1][-1]
        for count, axis in enumerate(axes[:-1], 1):
            is_across = any(strides[axis[-1]] == 1 < strides[inner] for strides in flat._large)
            if is_across and min(sizes[count - 1], sizes[-1]) >= _MIN_SIDE:
                # A transposition. With the outer axes among the samples, programs finish one image before the next.
                return cls(shape, specs, *([d for each in side for d in each] for side in (axes[count:], axes[:count])))
        return flat if all(strides[inner] for strides in flat.strides.values()) else flat.in_runs()

    def in_runs(self) -> Space:
        """This space without samples, with its aligned runs as the samples. What a run shares is then found once."""
        run, axes = self.runs[0], self.axis_groups.channel_axes
        if run == 1:
            return self
        *outer, inner = axis_sizes(self.axis_groups.shape, axes)
        shape, specs = (*outer, inner // run, run), {}
        for name, spec in self._specs.items():
            *steps, last = (self.strides[name][axis[-1]] for axis in axes)
            strides = (*steps, last * run, last)
            sizes = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
            specs[name] = replace(spec, shape=sizes, strides=strides)
        return Space(shape, specs, range(len(axes)), [len(axes)])

    def without_runs(self) -> None:
        """For kernels most of whose loads are not aligned. They are faster if none is wide."""
        self.axis_groups = replace(self.axis_groups, widest=1)

    @property
    def runs(self) -> tuple[int, int]:
        return self.axis_groups.runs(*self.strides.values())

    @property
    def lies_across(self) -> bool:
        """Whether a large tensor has its channels nearest in memory."""
        return self.samples == 1 or any(self.axis_groups.is_adjacent(strides)[0] for strides in self._large)

    def elements(self, device: Device, config: Tile) -> Grid:
        """One tile for each program."""
        count = 32 * config.warps * config.loads * max(2, self.axis_groups.widest)
        samples = min(power_of_two_above(self.samples), 64)
        if self.samples > 1 and self.lies_across:  # a transposition, which wants whole lines on both sides
            count *= 2
            samples = min(samples, 1 << (count.bit_length() - 1) // 2)
        return Grid(self, device, TileShape(count // samples, samples, 1, config.warps))

    def whole(self, config: Tile, limit: int, snugly: bool = False) -> TileShape | None:
        """A tiling whose one step holds whole channels, if that takes at most `limit` elements.

        The step is a power of two, so that new image sizes need few new kernels. A model's own sizes fit `snugly`.
        """
        channel_run, sample_run = self.axis_groups.runs(*self._large)
        run = channel_run if self.lies_across else sample_run
        loads = config.loads if run > 2 else max(config.loads, 8)
        samples = max(sample_run, power_of_two_above(ceil_div(self.samples, loads)))
        if self.lies_across and any(self.axis_groups.is_adjacent(strides)[1] for strides in self._large):
            samples = max(samples, min(32, power_of_two_above(self.samples)))
        unroll = ceil_div(self.samples, samples)
        unroll = unroll + unroll % 2 * (unroll > 4) if snugly else power_of_two_above(unroll)
        least = 1
        if self.lies_across and self.channels > 1:
            least = (_LINE_BYTES // 2 if samples <= 64 else _SECTOR_BYTES) // self._itemsize
        channels = max(least, 32 * config.warps * run // samples)
        if channels * samples * unroll > limit:
            channels = least
        threads = min(_MAX_THREADS, max(32, channels * samples // run))
        return TileShape(channels, samples, unroll, threads // 32) if channels * samples * unroll <= limit else None

    def long(self, config: Tile, lines: int = 1) -> TileShape:
        """For channels that take several steps. `lines` of the cache lie side by side, if the channels do."""
        channel_run, sample_run = self.axis_groups.runs(*self._large)
        channels, run = 1, sample_run
        if self.lies_across:
            line = _LINE_BYTES // self._itemsize
            widths = (line * n for n in range(lines, 1, -1) if n & (n - 1) == 0 and -self.channels % (line * n) < line)
            channels, run = min(next(widths, line), power_of_two_above(self.channels)), channel_run
        samples = max(1, 32 * config.warps * max(2, run) // channels)
        return TileShape(channels, samples, config.loads * (1 if run > 2 else 2), config.warps)

    def streaming(self, config: Tile) -> TileShape:
        """For a pass that sums nothing, whose programs take one step each: long rows, in memory order."""
        is_mixed = any(self.axis_groups.is_adjacent(strides)[1] for strides in self._large)
        tiling = self.long(config, 1 if is_mixed else 4)
        return tiling if self.lies_across else self._shortened(tiling)

    def _shortened(self, tiling: TileShape) -> TileShape:
        """With more channels and fewer samples, if most of a step would be empty. Few sizes keep kernels few."""
        sizes = [lanes for lanes in (tiling.samples, 128, 32, 8) if lanes <= tiling.samples]
        least = 1 if self.lies_across and self.samples <= 8 else sizes[-1]
        lanes = next((lanes for lanes in sizes if lanes * tiling.unroll < 2 * self.samples), least)
        return tiling._replace(channels=tiling.channels * tiling.samples // lanes, samples=lanes)

    def looping(self, device: Device, config: Loop) -> Grid:
        """Enough programs to fill the GPU, which share channels only if that takes it."""
        full = self.long(config)
        tiling, is_short = self._shortened(full), self.samples <= full.samples * full.unroll
        steps = ceil_div(self.samples, tiling.samples * tiling.unroll)
        most = max(1, config.spread * device.num_sms // ceil_div(self.channels, tiling.channels))
        splits = 1 if steps <= _BRIEF_STEPS else ceil_div(steps, ceil_div(steps, most))
        return Grid(self, device, tiling, splits, 1 if is_short else self.stages(device, tiling, config))

    def stages(self, device: Device, tiling: TileShape, config: Loop) -> int:
        """As many as leave half of the shared memory free. Only NVIDIA's chips copy ahead."""
        step = tiling.channels * tiling.samples * tiling.unroll * self.dtype.itemsize * len(self._large)
        return min(config.stages, 1 + device.shared_bytes // 2 // step) if device.is_nvidia else 1


class Grid:
    """A walk and its programs: by default one for each step of each tile of channels."""

    def __init__(
        self,
        space: Space,
        device: Device,
        tiling: TileShape,
        splits: int | None = None,
        stages: int = 1,
        channel_tiles: int | None = None,
    ) -> None:
        axis_groups, step, (channel_run, sample_run) = space.axis_groups, tiling.samples * tiling.unroll, space.runs
        self.space, self.tiling, self.warps = space, tiling, tiling.warps
        self.splits = splits or ceil_div(space.samples, step)
        self.channel_tiles = channel_tiles or ceil_div(space.channels, tiling.channels)
        self.programs, self.overlaps = self.channel_tiles * self.splits, supports_pdl(device)
        last_prefetch = stages * max(self.splits * step, self.channel_tiles * tiling.channels)
        self.wide = is_wide(space.reach + last_prefetch, _MAX_VECTORS * self.splits * space.channels)
        self.iterator = TileIterator(
            promised(space.channels, channel_run),
            promised(space.samples, sample_run),
            divisors(axis_sizes(axis_groups.shape, axis_groups.channel_axes)),
            divisors(axis_sizes(axis_groups.shape, axis_groups.sample_axes)),
            divisor(self.channel_tiles),
            self.splits,
            CHANNELS=Fixed(tiling.channels),
            SAMPLES=Fixed(tiling.samples),
            PARTS=Fixed(tiling.samples if tiling.channels > 1 else 32 * tiling.warps),
            UNROLL=Fixed(tiling.unroll),
            STAGES=Fixed(stages),
            USE_PDL=Fixed(self.overlaps),
            ACC_DTYPE=Fixed(kernel_acc_dtype(space.acc_dtype)),
            INDEX_64=Fixed(self.wide),
        )

    def widen(self) -> None:
        self.wide, self.iterator = True, self.iterator._replace(INDEX_64=Fixed(True))

    def for_parts(self, device: Device, channels: int, parts: int) -> Grid:
        """For a launch that combines as many of this one's partial sums for each of as many channels."""
        rows = 32 if parts <= 64 else 512
        narrow = Grid(self.space, device, self.tiling, self.splits, 1, ceil_div(channels, 4 if rows == 32 else 1))
        narrow.iterator = narrow.iterator._replace(CHANNELS=Fixed(4 if rows == 32 else 1), PARTS=Fixed(rows))
        narrow.programs, narrow.warps = narrow.channel_tiles, 4 if rows == 32 else 8
        return narrow

    def arguments(self, tensors: Sequence[str]) -> dict[str, Any]:
        """`views` has one for each of the kernel's tensors that the space knows."""
        known, tile = self.space.strides, (self.tiling.channels, self.tiling.samples)
        views = tuple(
            self.space.axis_groups.view(known[name], tile) if name in known else Fixed(None) for name in tensors
        )
        return {"iterator": self.iterator, "views": views}
