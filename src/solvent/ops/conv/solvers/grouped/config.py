"""The configs of the kernels, and what one step of a lane holds in each."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.grouped import stencil
from solvent.ops.conv.solvers.grouped.copies import images, is_planar
from solvent.runtime.indexing import power_of_two_above


@dataclass(frozen=True)
class Strips(Config):
    axes: int
    """How many of the last axes are unrolled: with 1 a lane holds a strip, and with 2 it also keeps rows."""
    units: int
    """Columns of y in a strip."""
    run: int
    """Columns of x that one access takes, in channels first."""
    resident: int
    """Whether all weights are loaded before the walk, instead of some at a time in each step."""
    ahead: int
    """Steps that the loads run ahead: 1 in registers, and more through shared memory."""
    fill: int
    """The tall image is cut until there are this many warps for each processor."""


@dataclass(frozen=True)
class VectorStrips(Strips):
    vector: int
    """Channels of a lane, in channels last."""


@dataclass(frozen=True)
class MatrixStrips(Strips):
    lanes: int
    warps: int
    stack: int
    """Blocks of a program. If there are several, each has one warp."""


class GroupedLayer(NamedTuple):
    """All that decides a problem's configs. Of the batch and the image size, only `run` shows here."""

    backward: bool
    for_weights: bool
    itemsize: int
    groups: int
    sources: int  # channels of a group in the tensor under the filter: x, or for backward data y
    outputs: int
    axes: tuple[stencil.Geometry, ...]
    is_planar: bool
    vector: int  # the most channels that one access can take
    run: int  # the most columns of x
    residual: bool
    activation: bool

    @classmethod
    def of(cls, problem: ConvProblem) -> GroupedLayer:
        """`problem` has its images in one layout."""
        backward, planar = problem.direction == BACKWARD_DATA, is_planar(problem)
        filters, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        vector = 1 if planar else min(operands.vector_along(s, 1, s.shape[1]) for s in images(problem).values())
        run = math.gcd(column_run(problem.x), column_run(problem.y) * problem.stride[-1]) if planar else 1
        return cls(
            backward,
            problem.direction == BACKWARD_WEIGHTS,
            problem.dtype.itemsize,
            problem.groups,
            *((filters, channels) if backward else (channels, filters)),
            tuple(problem.axes),
            planar,
            vector,
            run,
            problem.residual is not None,
            problem.activation is not None,
        )

    def block(self) -> tuple[int, tuple[int, int]]:
        """The groups that share the smallest tile of a matrix unit, and that tile's source and output channels."""
        groups = max(1, 16 // power_of_two_above(max(self.sources, self.outputs)))
        source_tile, out_tile = (max(16, power_of_two_above(groups * n)) for n in (self.sources, self.outputs))
        return groups, (source_tile, out_tile)

    def y_run(self, run: int) -> int:
        return run // math.gcd(run, self.axes[-1][1])

    def unrolled_taps(self, axes: int) -> int:
        return math.prod(axis[0] for axis in self.axes[len(self.axes) - axes :])


def column_run(spec: TensorSpec) -> int:
    """Columns that one access can take anywhere in the tensor."""
    return operands.vector_along(spec, len(spec.shape) - 1, spec.shape[-1])


def gathers(pieces: int, is_planar: bool) -> bool:
    """Whether a lane loads so many single columns as a few spans. Each load costs time to compile."""
    return pieces > (16 if is_planar else 8)


class LaneStep:
    """A step of one lane. The counts are in tiles."""

    def __init__(
        self, layer: GroupedLayer, axes: int, units: int, run: int, resident: int, vector: int, stack: int
    ) -> None:
        width, height = (layer.axes[-i] if axes >= i else stencil.POINT for i in (1, 2))
        self.source_run, self.out_run = (layer.y_run(run), run) if layer.backward else (run, layer.y_run(run))
        self.strip = stencil.strip(width, layer.backward, units, self.source_run, run == 1)
        self.roll = stencil.roll(height, layer.backward)
        self.stack = stack
        self.groups, self.tiles = layer.block() if stack else (1, (vector, vector))
        self.taps = layer.unrolled_taps(axes)
        self.outer_taps = layer.unrolled_taps(len(layer.axes)) // self.taps * (1 if stack else layer.sources)

        self.passes = self.outer_taps if resident and not layer.for_weights else 1
        """The outer taps that are unrolled."""
        self.products = self.passes * self.taps * units
        self.row = sum(length for _, length in self.strip.pieces)
        self.loaded = self.passes * len(self.roll.rows) * self.row
        self.loads = self.passes * len(self.roll.rows) * len(self.strip.pieces)
        self.results = self.roll.stencil.outputs * self.strip.stencil.outputs
        """Stored, or for backward weights loaded."""
        self.kept = (self.roll.lag + 1) * self.results
        self.weights = self.passes * self.taps


_step = functools.lru_cache(4096)(LaneStep)


def step_of(layer: GroupedLayer, config: Strips) -> LaneStep:
    vector, stack = getattr(config, "vector", 1), getattr(config, "stack", 0)
    return _step(layer, config.axes, config.units, config.run, config.resident, vector, stack)


def warps_of(config: Strips) -> int:
    return config.warps if isinstance(config, MatrixStrips) else 4


def modes(layer: GroupedLayer) -> list[tuple[int, int]]:
    """`axes` and `resident`, from the most reuse to the least."""
    found = []
    for axes in range(min(2, len(layer.axes)), -1, -1):
        found += [(axes, 1)] if layer.for_weights else [(axes, 1), (axes, 0)]
    return found
