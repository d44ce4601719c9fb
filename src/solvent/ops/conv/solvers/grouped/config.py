"""The configs of the direct grouped kernels, and what a lane holds during one step in each."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from solvent.core.solver import Config, stored_as
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.grouped import stencil
from solvent.ops.conv.solvers.grouped.copies import images, is_nchw
from solvent.runtime.indexing import power_of_two_above


@dataclass(frozen=True)
class GroupedConfig(Config):
    unrolled_axes: int = field(metadata=stored_as("axes"))
    """How many of the last axes are unrolled: with 1 a lane holds a row of outputs, and with 2 it also slides down."""
    tile_width: int = field(metadata=stored_as("units"))
    """Columns of y in a lane's output tile."""
    vector_width: int = field(metadata=stored_as("run"))
    """Columns of x that one access takes, in NCHW."""
    resident: int
    """Whether all weights are loaded before the main loop, instead of some at a time in each step."""
    prefetch_depth: int = field(metadata=stored_as("ahead"))
    """Steps by which the loads lead: 1 in registers, and more through shared memory."""
    warps_per_sm: int = field(metadata=stored_as("fill"))
    """The stacked images are cut into segments until there are this many warps for each SM."""


@dataclass(frozen=True)
class SimtConfig(GroupedConfig):
    """A config for CUDA cores, where a lane is a thread."""

    vector: int
    """Channels of a lane, in channels last."""


@dataclass(frozen=True)
class MmaConfig(GroupedConfig):
    """A config for tensor cores, where a lane is a row of the MMA."""

    lanes: int
    warps: int
    stack: int
    """Blocks of channels in a program. If there are several, each has one warp."""


class GroupedLayer(NamedTuple):
    """All that decides a problem's configs. Of the batch and the image size, only `vector_width` shows here."""

    backward: bool
    is_wgrad: bool
    itemsize: int
    groups: int
    sources: int  # channels of a group in the tensor under the filter: x, or for backward data y
    outputs: int
    axes: tuple[stencil.Geometry, ...]
    is_nchw: bool
    vector: int  # the most channels that one access can take
    vector_width: int  # the most columns of x
    residual: bool
    activation: bool

    @classmethod
    def of(cls, problem: ConvProblem) -> GroupedLayer:
        """Describes a problem whose images are in one layout."""
        backward, nchw = problem.direction == BACKWARD_DATA, is_nchw(problem)
        filters, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        vector = 1 if nchw else min(operands.vector_along(s, 1, s.shape[1]) for s in images(problem).values())
        vector_width = (
            math.gcd(columns_per_load(problem.x), columns_per_load(problem.y) * problem.stride[-1]) if nchw else 1
        )
        return cls(
            backward,
            problem.direction == BACKWARD_WEIGHTS,
            problem.dtype.itemsize,
            problem.groups,
            *((filters, channels) if backward else (channels, filters)),
            tuple(problem.axes),
            nchw,
            vector,
            vector_width,
            problem.residual is not None,
            problem.activation is not None,
        )

    def block(self) -> tuple[int, tuple[int, int]]:
        """The groups that share the smallest MMA tile, and that tile's source and output channels."""
        groups = max(1, 16 // power_of_two_above(max(self.sources, self.outputs)))
        source_tile, out_tile = (max(16, power_of_two_above(groups * n)) for n in (self.sources, self.outputs))
        return groups, (source_tile, out_tile)

    def y_vector_width(self, vector_width: int) -> int:
        return vector_width // math.gcd(vector_width, self.axes[-1][1])

    def unrolled_taps(self, axes: int) -> int:
        return math.prod(axis[0] for axis in self.axes[len(self.axes) - axes :])


def columns_per_load(spec: TensorSpec) -> int:
    """Columns that one access can take anywhere in the tensor."""
    return operands.vector_along(spec, len(spec.shape) - 1, spec.shape[-1])


def gathers(pieces: int, is_nchw: bool) -> bool:
    """Whether so many single columns are loaded as a few spans instead. Each load costs time to compile."""
    return pieces > (16 if is_nchw else 8)


class LaneStep:
    """What one lane loads, multiplies and keeps in a step. The counts are in tiles of lanes by channels."""

    def __init__(
        self, layer: GroupedLayer, axes: int, units: int, vector_width: int, resident: int, vector: int, stack: int
    ) -> None:
        width, height = (layer.axes[-i] if axes >= i else stencil.POINT for i in (1, 2))
        self.source_vector_width, self.out_vector_width = (
            (layer.y_vector_width(vector_width), vector_width)
            if layer.backward
            else (vector_width, layer.y_vector_width(vector_width))
        )
        self.output_tile = stencil.output_tile(
            width, layer.backward, units, self.source_vector_width, vector_width == 1
        )
        self.sliding_window = stencil.sliding_window(height, layer.backward)
        self.stack = stack
        self.groups, self.tiles = layer.block() if stack else (1, (vector, vector))
        self.taps = layer.unrolled_taps(axes)
        self.outer_taps = layer.unrolled_taps(len(layer.axes)) // self.taps * (1 if stack else layer.sources)

        self.passes = self.outer_taps if resident and not layer.is_wgrad else 1
        """The outer taps that are unrolled."""
        self.multiplies = self.passes * self.taps * units
        self.row = sum(length for _, length in self.output_tile.pieces)
        self.loaded = self.passes * len(self.sliding_window.rows) * self.row
        self.loads = self.passes * len(self.sliding_window.rows) * len(self.output_tile.pieces)
        self.results = self.sliding_window.stencil.outputs * self.output_tile.stencil.outputs
        """The outputs that a step stores, or for wgrad the gradients that it loads."""
        self.kept = (self.sliding_window.lag + 1) * self.results
        self.weights = self.passes * self.taps


_step = functools.lru_cache(4096)(LaneStep)


def step_of(layer: GroupedLayer, config: GroupedConfig) -> LaneStep:
    vector, stack = getattr(config, "vector", 1), getattr(config, "stack", 0)
    return _step(layer, config.unrolled_axes, config.tile_width, config.vector_width, config.resident, vector, stack)


def warps_of(config: GroupedConfig) -> int:
    return config.warps if isinstance(config, MmaConfig) else 4


def modes(layer: GroupedLayer) -> list[tuple[int, int]]:
    """The pairs of `unrolled_axes` and `resident`, from the most reuse to the least."""
    found = []
    for axes in range(min(2, len(layer.axes)), -1, -1):
        found += [(axes, 1)] if layer.is_wgrad else [(axes, 1), (axes, 0)]
    return found
