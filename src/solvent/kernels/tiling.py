"""Chooses the tile shape and the grid for `tile_iterator`: element-wise, with whole rows in registers, or looping."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from solvent.core.solver import Config, stored_as
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.kernels.axis_groups import AxisGroups
from solvent.kernels.coordinates import VECTOR_BYTES, axis_sizes, divisors, kernel_acc_dtype, merged_axes, promised
from solvent.kernels.tile_iterator import TileIterator
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, divisor, is_wide, power_of_two_above
from solvent.runtime.launch import Fixed, map_leaves
from solvent.runtime.overlap import supports_pdl

_LINE_BYTES, _SECTOR_BYTES = 128, 32
_MAX_THREADS = 512
_MAX_TERMS = 5
"""The most numbers that one launch leaves to the next for each row."""
_MIN_TRANSPOSED_SIDE = 16
"""A tile is transposed only if both its sides are this long."""
_MAX_UNSPLIT_STEPS = 4
"""A loop of so few steps takes less time than another launch."""


@dataclass(frozen=True)
class Tile(Config):
    warps: int
    loads: int
    """The loads of one tensor that a thread has in flight."""


@dataclass(frozen=True)
class Loop(Tile):
    ctas_per_sm: int = field(metadata=stored_as("spread"))
    """The programs launched for each SM."""
    stages: int
    """The pipeline depth: how many steps of the loop are in flight."""


ELEMENT_TILES = (Tile(4, 2), Tile(4, 1), Tile(8, 2), Tile(4, 4))
"""The configs of element-wise kernels, the default first."""


T = TypeVar("T", bound=Tile)


def default_first(configs: Sequence[T], default: int) -> Sequence[T]:
    return configs[default], *configs[:default], *configs[default + 1 :]


class TileShape(NamedTuple):
    kept: int
    reduced: int
    unroll: int
    warps: int


class Space:
    """Tensors that broadcast to `shape`, whose dimensions are kept or reduced. Both are listed outermost first."""

    def __init__(
        self, shape: Shape, specs: Mapping[str, TensorSpec], kept: Sequence[int], reduced: Sequence[int]
    ) -> None:
        """The first of `specs` gives the data type."""
        # A last dimension of size 1 stands in for a group that has none.
        self.strides = {
            name: (*(stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True)), 0)
            for name, spec in specs.items()
        }
        self._specs = specs
        self.dtype, shape = next(iter(specs.values())).dtype, (*shape, 1)
        self._itemsize = min(spec.dtype.itemsize for spec in specs.values() if spec.dtype.is_floating_point)
        axes = [merged_axes(shape, list(self.strides.values()), group) or [[-1]] for group in (kept, reduced)]
        kept_axes, reduced_axes = axes
        self.axis_groups = AxisGroups(shape, kept_axes, reduced_axes, VECTOR_BYTES // self._itemsize)
        self.kept, self.reduced = (math.prod(axis_sizes(shape, group)) for group in axes)
        self.reach = max(self.kept * self.reduced, *(spec.span for spec in specs.values()))
        self.acc_dtype = max((acc_dtype(s.dtype) for s in specs.values() if s.dtype.is_floating_point), key=str)
        largest = max(spec.numel for spec in specs.values())
        self._large = [self.strides[name] for name, spec in specs.items() if spec.numel == largest]

    @classmethod
    def of_elements(cls, shape: Shape, specs: Mapping[str, TensorSpec], order: Sequence[int]) -> Space:
        """The space of an element-wise kernel, in the result's `order`. Tiles are flat unless two axes save work."""
        flat = cls(shape, specs, order, ())
        axes = flat.axis_groups.kept_axes
        sizes, inner = axis_sizes(flat.axis_groups.shape, axes), axes[-1][-1]
        for count, axis in enumerate(axes[:-1], 1):
            is_transposed = any(strides[axis[-1]] == 1 < strides[inner] for strides in flat._large)
            if is_transposed and min(sizes[count - 1], sizes[-1]) >= _MIN_TRANSPOSED_SIDE:
                # With the outer axes in the reduced group, programs finish one image before the next.
                return cls(
                    shape, specs, *([d for each in group for d in each] for group in (axes[count:], axes[:count]))
                )
        return flat if all(strides[inner] for strides in flat.strides.values()) else flat.in_vectors()

    def in_vectors(self) -> Space:
        """This flat space with its vectors as rows, so that a broadcast value is loaded once for each vector."""
        vector, axes = self.vector_widths[0], self.axis_groups.kept_axes
        if vector == 1:
            return self
        *outer, inner = axis_sizes(self.axis_groups.shape, axes)
        shape, specs = (*outer, inner // vector, vector), {}
        for name, spec in self._specs.items():
            *steps, last = (self.strides[name][axis[-1]] for axis in axes)
            strides = (*steps, last * vector, last)
            sizes = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
            specs[name] = replace(spec, shape=sizes, strides=strides)
        return Space(shape, specs, range(len(axes)), [len(axes)])

    def without_vectors(self) -> None:
        """Turns vector loads off. A kernel whose loads are mostly unaligned is faster with none."""
        self.axis_groups = replace(self.axis_groups, widest=1)

    @property
    def vector_widths(self) -> tuple[int, int]:
        return self.axis_groups.vector_widths(*self.strides.values())

    @property
    def is_kept_inner(self) -> bool:
        """Whether a large tensor is contiguous along a kept axis, as channels last is for batch norm."""
        return self.reduced == 1 or any(self.axis_groups.is_adjacent(strides)[0] for strides in self._large)

    def elements(self, device: Device, config: Tile) -> TileGrid:
        """The grid of an element-wise kernel: one tile for each program."""
        count = 32 * config.warps * config.loads * max(2, self.axis_groups.widest)
        reduced = min(power_of_two_above(self.reduced), 64)
        if self.reduced > 1 and self.is_kept_inner:  # a transposition, which needs whole cache lines along both axes
            count *= 2
            reduced = min(reduced, 1 << (count.bit_length() - 1) // 2)
        return TileGrid(self, device, TileShape(count // reduced, reduced, 1, config.warps))

    def whole(self, config: Tile, limit: int, exact: bool = False) -> TileShape | None:
        """A tile shape whose one step holds whole rows in registers, or None if that exceeds `limit` elements.

        The step is a power of two, so that new image sizes need few new kernels. `exact` is for fixed sizes.
        """
        kept_vector, reduced_vector = self.axis_groups.vector_widths(*self._large)
        vector = kept_vector if self.is_kept_inner else reduced_vector
        loads = config.loads if vector > 2 else max(config.loads, 8)
        reduced = max(reduced_vector, power_of_two_above(ceil_div(self.reduced, loads)))
        if self.is_kept_inner and any(self.axis_groups.is_adjacent(strides)[1] for strides in self._large):
            reduced = max(reduced, min(32, power_of_two_above(self.reduced)))
        unroll = ceil_div(self.reduced, reduced)
        unroll = unroll + unroll % 2 * (unroll > 4) if exact else power_of_two_above(unroll)
        min_width = 1
        if self.is_kept_inner and self.kept > 1:
            min_width = (_LINE_BYTES // 2 if reduced <= 64 else _SECTOR_BYTES) // self._itemsize
        kept = max(min_width, 32 * config.warps * vector // reduced)
        if kept * reduced * unroll > limit:
            kept = min_width
        threads = min(_MAX_THREADS, max(32, kept * reduced // vector))
        return TileShape(kept, reduced, unroll, threads // 32) if kept * reduced * unroll <= limit else None

    def long(self, config: Tile, lines: int = 1) -> TileShape:
        """The tile shape for rows that take several steps. Across adjacent rows it spans up to `lines` cache lines."""
        kept_vector, reduced_vector = self.axis_groups.vector_widths(*self._large)
        kept, vector = 1, reduced_vector
        if self.is_kept_inner:
            line = _LINE_BYTES // self._itemsize
            widths = (line * n for n in range(lines, 1, -1) if n & (n - 1) == 0 and -self.kept % (line * n) < line)
            kept, vector = min(next(widths, line), power_of_two_above(self.kept)), kept_vector
        reduced = max(1, 32 * config.warps * max(2, vector) // kept)
        return TileShape(kept, reduced, config.loads * (1 if vector > 2 else 2), config.warps)

    def streaming(self, config: Tile) -> TileShape:
        """The tile shape of a pass that reduces nothing and takes one step a program, in memory order."""
        is_mixed = any(self.axis_groups.is_adjacent(strides)[1] for strides in self._large)
        tiling = self.long(config, 1 if is_mixed else 4)
        return tiling if self.is_kept_inner else self._shortened(tiling)

    def _shortened(self, tiling: TileShape) -> TileShape:
        """The tile with more and shorter rows, if most of a step would be masked. Few lengths keep the kernels few."""
        sizes = [lanes for lanes in (tiling.reduced, 128, 32, 8) if lanes <= tiling.reduced]
        min_width = 1 if self.is_kept_inner and self.reduced <= 8 else sizes[-1]
        lanes = next((lanes for lanes in sizes if lanes * tiling.unroll < 2 * self.reduced), min_width)
        return tiling._replace(kept=tiling.kept * tiling.reduced // lanes, reduced=lanes)

    def looping(self, device: Device, config: Loop) -> TileGrid:
        """A grid of looping programs that fills the GPU. Rows are split only if they are too few for that."""
        full = self.long(config)
        tiling, is_short = self._shortened(full), self.reduced <= full.reduced * full.unroll
        steps = ceil_div(self.reduced, tiling.reduced * tiling.unroll)
        max_splits = max(1, config.ctas_per_sm * device.num_sms // ceil_div(self.kept, tiling.kept))
        splits = 1 if steps <= _MAX_UNSPLIT_STEPS else ceil_div(steps, ceil_div(steps, max_splits))
        return TileGrid(self, device, tiling, splits, 1 if is_short else self.stages(device, tiling, config))

    def stages(self, device: Device, tiling: TileShape, config: Loop) -> int:
        """The most pipeline stages that leave half of the shared memory free. Only NVIDIA's chips prefetch."""
        step = tiling.kept * tiling.reduced * tiling.unroll * self.dtype.itemsize * len(self._large)
        return min(config.stages, 1 + device.shared_bytes // 2 // step) if device.is_nvidia else 1


class TileGrid:
    """A tile iterator and its programs: by default one program for each step of each tile of rows."""

    def __init__(
        self,
        space: Space,
        device: Device,
        tiling: TileShape,
        splits: int | None = None,
        stages: int = 1,
        kept_tiles: int | None = None,
    ) -> None:
        axis_groups, step = space.axis_groups, tiling.reduced * tiling.unroll
        kept_vector, reduced_vector = space.vector_widths
        self.space, self.tiling, self.warps = space, tiling, tiling.warps
        self.splits = splits or ceil_div(space.reduced, step)
        self.kept_tiles = kept_tiles or ceil_div(space.kept, tiling.kept)
        self.programs, self.overlaps = self.kept_tiles * self.splits, supports_pdl(device)
        last_prefetch = stages * max(self.splits * step, self.kept_tiles * tiling.kept)
        self.wide = is_wide(space.reach + last_prefetch, _MAX_TERMS * self.splits * space.kept)
        self.iterator = TileIterator(
            promised(space.kept, kept_vector),
            promised(space.reduced, reduced_vector),
            divisors(axis_sizes(axis_groups.shape, axis_groups.kept_axes)),
            divisors(axis_sizes(axis_groups.shape, axis_groups.reduced_axes)),
            divisor(self.kept_tiles),
            self.splits,
            KEPT=Fixed(tiling.kept),
            REDUCED=Fixed(tiling.reduced),
            PARTIALS=Fixed(tiling.reduced if tiling.kept > 1 else 32 * tiling.warps),
            UNROLL=Fixed(tiling.unroll),
            STAGES=Fixed(stages),
            USE_PDL=Fixed(self.overlaps),
            ACC_DTYPE=Fixed(kernel_acc_dtype(space.acc_dtype)),
            INDEX_64=Fixed(self.wide),
        )

    def widen(self) -> None:
        self.wide, self.iterator = True, self.iterator._replace(INDEX_64=Fixed(True))

    def for_partials(self, device: Device, kept: int, partials: int) -> TileGrid:
        """The grid of a launch that combines `partials` of this grid's partial sums for each of `kept` rows."""
        rows = 32 if partials <= 64 else 512
        narrow = TileGrid(self.space, device, self.tiling, self.splits, 1, ceil_div(kept, 4 if rows == 32 else 1))
        narrow.iterator = narrow.iterator._replace(KEPT=Fixed(4 if rows == 32 else 1), PARTIALS=Fixed(rows))
        narrow.programs, narrow.warps = narrow.kept_tiles, 4 if rows == 32 else 8
        return narrow

    def arguments(self, tensors: Any) -> dict[str, Any]:
        """The iterator, and `views`: each tensor's view under its parameter's name, or None if the space lacks it."""
        known, tile = self.space.strides, (self.tiling.kept, self.tiling.reduced)
        view = self.space.axis_groups.view
        views = map_leaves(lambda name: view(known[name], tile) if name in known else Fixed(None), tensors)
        return {"iterator": self.iterator, "views": views}
