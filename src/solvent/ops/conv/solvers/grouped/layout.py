"""Lays a problem's outputs over lanes and programs, and describes its tensors to the kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.split_k import fewest_splits
from solvent.ops.conv.solvers.grouped import stencil
from solvent.ops.conv.solvers.grouped.config import (
    GroupedConfig,
    GroupedLayer,
    MmaConfig,
    columns_per_load,
    gathers,
    step_of,
    warps_of,
)
from solvent.ops.conv.solvers.grouped.filters import Filters
from solvent.ops.conv.solvers.grouped.lanes import Axis, Channels, LaneIterator, Outer, RowAccess
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, power_of_two_above
from solvent.runtime.launch import Fixed, Integer, Multiple

_FEW_BLOCKS = 8  # below this, a warp's lanes would leave too many partial sums to add up
_MAX_PARTIALS_BYTES = 64 * 2**20
_SECTOR_FLOATS = 8


def _warp_size(device: Device) -> int:
    return 64 if device.arch.startswith("gfx9") else 32


class LaneLayout:
    """Divides a problem among lanes and programs.

    `steps` is the length of a segment, and `together` the number of lanes that take neighbouring items.
    """

    def __init__(self, problem: ConvProblem, layer: GroupedLayer, device: Device, config: GroupedConfig) -> None:
        self._problem, self._device, self.layer = problem, device, layer
        self.step = step = step_of(layer, config)
        self.source, self.out = (problem.y, problem.x) if self.layer.backward else (problem.x, problem.y)
        dims = [*range(problem.rank + 1, 1, -1)]
        self._column_dim, self._row_dim = (dims[i] if config.unrolled_axes > i else None for i in (0, 1))
        self._outer_dims = dims[config.unrolled_axes :]
        self.warps = warps_of(config)
        self.lanes = config.lanes if isinstance(config, MmaConfig) else self.warps * _warp_size(device)

        self._first_unit, self._period = step.sliding_window.period(*self._sizes(self._row_dim))
        width = step.output_tile.stencil
        self.tiles_across = ceil_div(self._sizes(self._column_dim)[1], width.spacing * width.outputs) * width.spacing
        outer_positions = math.prod(self.out.shape[dim] for dim in self._outer_dims)
        self.positions = self.tiles_across * step.sliding_window.stencil.spacing * outer_positions
        self.all_steps = self._period * problem.x.shape[0]
        self.blocks = (
            ceil_div(problem.groups, step.groups * step.stack) if step.stack else self.out.shape[1] // step.tiles[1]
        )
        programs = config.warps_per_sm * device.num_sms // self.warps
        if self.layer.is_wgrad:
            self._split(programs // step.outer_taps)
        else:
            self.together, self.items_per_lane = self.positions if self.layer.is_nchw else 1, 1
            self.programs = self._programs_for(self._cut(self._items_for(programs)))

    def _sizes(self, dim: int | None) -> tuple[int, int]:
        return (1, 1) if dim is None else (self.source.shape[dim], self.out.shape[dim])

    def _items_for(self, programs: int) -> int:
        return programs // self.blocks * self.lanes if self.step.stack else programs * self.lanes // self.blocks

    def _programs_for(self, items: int) -> int:
        if self.step.stack:
            return ceil_div(items, self.lanes) * self.blocks
        return ceil_div(items * self.blocks, self.lanes)

    def _cut(self, room: int) -> int:
        """Chooses the segments, and returns the items: at most `room`, unless one segment has more."""
        self.steps, self.lead = ceil_div(self.all_steps, max(1, room // self.positions)), self.step.sliding_window.lag
        # No row of one image reaches into the next. A gradient is loaded `lag` steps early, less the steps that
        # come before its row 0.
        whole, lead = self.steps + -self.steps % self._period, self.layer.is_wgrad * (self.lead + self._first_unit)
        if whole + lead <= self.steps + self.lead:
            self.steps, self.lead = whole, lead
        return ceil_div(self.all_steps, self.steps) * self.positions

    def _split(self, programs: int) -> None:
        step = self.step
        self.is_apart = not (step.stack or self.layer.is_nchw or self.blocks < _FEW_BLOCKS)
        self.together = self.lanes if step.stack else self.warps if self.is_apart else self.lanes // self.warps
        self.chunk = 1 if step.stack else min(_SECTOR_FLOATS, power_of_two_above(step.taps))
        self.partial_size = self._problem.w.numel // step.taps * (step.taps + -step.taps % self.chunk)
        most = _MAX_PARTIALS_BYTES // (4 * self.partial_size)
        self.usual_splits = max(1, min(most, self._items_for(programs) // self.together))
        room = max(self.usual_splits, fewest_splits(self._problem) if step.stack else 1) * self.together
        items = self._cut(room)
        self.items_per_lane = ceil_div(items, room)
        self.splits = ceil_div(items, self.items_per_lane * self.together)
        self.programs = self._programs_for(self.splits * self.together) * step.outer_taps

    def iterator(self) -> LaneIterator:
        problem, step = self._problem, self.step
        channel_taps = self.layer.sources > 1 and not step.stack
        return LaneIterator(
            Axis(divisor(self.tiles_across), *self._sizes(self._column_dim), *map(Fixed, step.output_tile.stencil[:4])),
            Axis(divisor(self._period), *self._sizes(self._row_dim), *map(Fixed, step.sliding_window.stencil[:4])),
            tuple(map(self._as_outer, self._outer_dims)),
            problem.x.shape[0],
            self.steps,
            self.lead,
            *map(Fixed, (self._first_unit, step.sliding_window.lag, self.layer.backward, channel_taps)),
        )

    def unrolled(self) -> tuple[Outer, Outer]:
        """The last axis and the sliding one, for a loop that visits their taps one by one."""
        return self._as_outer(self._column_dim), self._as_outer(self._row_dim)

    def _as_outer(self, dim: int | None) -> Outer:
        source_size, out_size = self._sizes(dim)
        geometry = stencil.POINT if dim is None else self._problem.axes[dim - 2]
        return Outer(divisor(out_size), source_size, *map(Fixed, geometry))

    def channels(self) -> Channels:
        step, groups = self.step, self._problem.groups
        ragged = bool(step.stack and groups % (step.groups * step.stack))
        opaque = not step.stack and self._device.is_nvidia
        count = Multiple(groups, math.gcd(groups, 8)) if ragged else Fixed(0)
        constants = step.groups, self.layer.sources, self.layer.outputs, *step.tiles, step.stack, ragged, opaque
        return Channels(divisor(self.blocks), divisor(self.together), count, *map(Fixed, constants))

    def source_access(self) -> tuple[RowAccess, stencil.Constants]:
        return self._access(self.source, self.step.source_vector_width, self.step.output_tile.pieces)

    def out_access(self, spec: TensorSpec, is_stored: bool = False) -> tuple[RowAccess, stencil.Constants]:
        """The view and the pieces of a tensor of the output's shape."""
        vector_width = self.step.out_vector_width
        vector_width = vector_width if columns_per_load(spec) % vector_width == 0 else 1
        pieces = tuple((first, vector_width) for first in range(0, self.step.output_tile.stencil.outputs, vector_width))
        return self._access(spec, vector_width, () if is_stored else pieces)

    def _access(
        self, spec: TensorSpec, vector_width: int, pieces: tuple[stencil.Piece, ...]
    ) -> tuple[RowAccess, stencil.Constants]:
        """A tensor's view and the pieces of its rows."""
        step, strides, is_nchw = self.step, spec.strides, operands.pixels_fastest(spec)
        # If Triton saw that the elements of a span are neighbours, it would spread them over threads.
        spans = vector_width == 1 and not step.stack and gathers(len(pieces), is_nchw)
        factor = vector_width
        if vector_width == 1 and not is_nchw:
            factor = operands.vector_along(spec, 1, spec.shape[1] if step.stack else step.tiles[1])

        def stride(dim: int | None, is_innermost: bool = False) -> Integer:
            if dim is None:
                return Fixed(0)
            return Fixed(1) if is_innermost and strides[dim] == 1 else Multiple(strides[dim], factor)

        view = RowAccess(
            stride(0),
            stride(1, vector_width == 1 and not is_nchw),
            tuple(map(stride, self._outer_dims)),
            stride(self._row_dim),
            stride(self._column_dim, (vector_width > 1 or is_nchw) and not spans),
            Fixed(vector_width),
            Fixed(is_nchw and step.stack == 1),
        )
        return view, stencil.Constants(stencil.spans(pieces) if spans else pieces)

    def filters(self, w: TensorSpec) -> Filters:
        step, groups = self.step, self._problem.groups
        filters, channels = w.shape[0] // groups, w.shape[1]
        used = tuple(stride * (size > 1) for size, stride in zip(w.shape, w.strides, strict=True))
        w = replace(w, shape=(2,) * len(used), strides=used)  # a spec would fill in the strides of dimensions of size 1
        if step.stack:
            factor = max(operands.vector_along(w, 0, filters), operands.vector_along(w, 1, channels))
        else:
            factor = operands.vector_along(w, 0, step.tiles[1])

        def across(value: int, size: int) -> Integer:
            return Fixed(0) if size == 1 else Fixed(1) if value == 1 else Multiple(value, factor)

        def along(dim: int | None) -> Integer:
            return Fixed(0) if dim is None else Multiple(w.strides[dim], factor)

        strides = across(w.strides[0], filters), across(w.strides[1], channels)
        taps = step.output_tile.stencil.taps
        spans = stencil.Constants(stencil.spans(tuple((tap, 1) for tap in range(taps))))
        return Filters(
            across(filters * w.strides[0], groups),
            *(strides[::-1] if self.layer.backward else strides),
            tuple(map(along, self._outer_dims)),
            along(self._row_dim),
            along(self._column_dim),
            *map(Fixed, (step.sliding_window.stencil.taps, taps, spans, factor == step.tiles[1])),
        )
