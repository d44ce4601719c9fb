"""How the sm_90 kernel for fprop and dgrad reads and writes a layer, whatever the instance."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import (
    Phase,
    sample_bias,
)
from solvent.ops.conv.solvers.sm90.loads import Reads
from solvent.ops.conv.solvers.sm90.staging import Staged, as_matrix
from solvent.runtime.indexing import ceil_div

_MAX_PHASES = 16
"""The most phases along one axis. Each costs the kernel three parameters."""


@dataclass(frozen=True)
class LayerGeometry:
    """What all instances need to know. Axes come innermost first."""

    batch: int
    groups: int
    depth: int
    rows: int
    itemsize: int
    reads: Sequence[Reads]
    phases: Sequence[list[Phase]]
    """The phases of each axis. Their `weight` counts taps of the axis."""
    tap_steps: Sequence[int]
    mean_taps: list[float]
    pixels_fastest: bool
    store_width: tuple[int, int]
    """Elements in one store, after im2col and after a patch."""

    @functools.cached_property
    def taps(self) -> int:
        """The most that a pixel reads."""
        return math.prod(axis.taps for axis in self.reads)

    @functools.cached_property
    def positions(self) -> int:
        """The pixels of an image, in each phase."""
        return math.prod(axis.positions for axis in self.reads)


def _axis(problem: ConvProblem, dim: int) -> tuple[Reads, list[Phase], int]:
    """How the axis is read, its phases, and the step through the filter as the source position rises."""
    taps, stride, padding, dilation = problem.axes[dim - 2]
    size, out_size = problem.inputs[0].shape[dim], problem.outputs[0].shape[dim]
    if problem.direction != BACKWARD_DATA:
        return Reads.forward(size, out_size, taps, stride, padding, dilation), [Phase(taps, 0, 0)], 1
    common = math.gcd(stride, dilation)
    phases = [Phase(0, 0, 0)] * stride
    for last in range(taps - 1, max(-1, taps - 1 - stride // common), -1):
        shift, residue = divmod(last * dilation - padding, stride)
        phases[residue] = Phase(last // (stride // common) + 1, -shift, last)
    first, dilation = min(phase.shift for phase in phases if phase.taps), dilation // common
    phases = [phase._replace(shift=phase.shift - first) if phase.taps else phase for phase in phases]
    farthest = max(phase.shift + (phase.taps - 1) * dilation for phase in phases)
    most = max(phase.taps for phase in phases)
    return Reads(size, first, 1, ceil_div(out_size, stride), most, dilation, farthest), phases, -stride // common


def _without_idle_taps(reads: Reads, phases: list[Phase], step: int) -> tuple[Reads, list[Phase], int]:
    """Leaves out the taps that only ever read the padding's zeros, as for a causal layer's first frame."""
    first = max(0, ceil_div(-reads.first - (reads.positions - 1) * reads.step, reads.dilation))
    taps = min(reads.taps, (reads.size - 1 - reads.first) // reads.dilation + 1) - first
    if len(phases) > 1 or taps <= 0:
        return reads, phases, step
    start, farthest = reads.first + first * reads.dilation, (taps - 1) * reads.dilation
    reads = reads._replace(first=start, taps=taps, farthest_shift=farthest)
    return reads, [Phase(taps, 0, phases[0].weight + first * step)], step


@functools.lru_cache(64)
def geometry_of(staged: Staged) -> LayerGeometry | str:
    problem = staged.problem
    source, out = problem.inputs[0], problem.outputs[0]
    if problem.direction == BACKWARD_DATA and max(problem.stride) > _MAX_PHASES:
        return f"needs strides of at most {_MAX_PHASES}"
    if problem.residual and problem.residual != out and not sample_bias(problem):
        return "needs the residual laid out like the output, or one value for each sample and channel"
    axes = [_axis(problem, dim) for dim in range(problem.rank + 1, 1, -1)]
    if not problem.changes_source:
        axes = [_without_idle_taps(*axis) for axis in axes]
    reads, phases, steps = zip(*axes, strict=True)
    if matrix := as_matrix(staged):
        source, reads, phases, steps = matrix, (Reads.in_order(matrix.shape[2]),), ([Phase(1, 0, 0)],), (0,)
    means = [sum(phase.taps for phase in axis) / len(axis) for axis in phases]
    sizes = source.shape[0], problem.groups, source.shape[1] // problem.groups, out.shape[1] // problem.groups
    pixels_fastest, size = out.strides[1] != 1 or out.shape[1] == 1, problem.dtype.itemsize
    widths = (operands.vector_along(out, 1, sizes[-1]),) * 2
    if pixels_fastest:
        row = math.gcd(16 // size, out.shape[-1]) if out.strides[-1] == len(phases[0]) == 1 else 1
        widths = operands.pixels_per_load(out) if max(map(len, phases)) == 1 else 1, row if row * size >= 8 else 1
    return LayerGeometry(*sizes, size, reads, phases, steps, means, pixels_fastest, widths)
