"""Brings a problem's operands into a form that the copy engine can read, copying only those that lack it."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import Packed, packed, transposed
from solvent.runtime.device import Device
from solvent.runtime.tensor_map import ALIGNMENT


@dataclass(frozen=True, eq=False)
class Staged:
    problem: ConvProblem
    """As the kernel sees it."""
    operands: tuple[Packed, Packed]
    workspace_bytes: int
    weight_channels: int = 0
    """Where a weight gradient's taps are folded into its channels, how many each tap has."""
    output: Packed | None = None
    """A channels-last copy that the kernel writes in place of the output."""
    planar: bool = False
    """Whether the kernel reads channels first."""

    @functools.cached_property
    def least_bytes(self) -> int:
        """The problem's, kept because every instance's estimate asks."""
        return self.problem.bytes

    @property
    def copies(self) -> list[Packed]:
        return [copy for copy in (*self.operands, self.output) if copy and copy.launch]


def is_readable(spec: TensorSpec, dim: int = 1) -> bool:
    """Whether the copy engine can read the tensor in rows along `dim`."""
    others = [stride for d, stride in enumerate(spec.strides) if d != dim and spec.shape[d] > 1]
    aligned = all(stride and stride * spec.dtype.itemsize % ALIGNMENT == 0 for stride in others)
    return aligned and spec.alignment == ALIGNMENT and (spec.strides[dim] == 1 or spec.shape[dim] == 1)


def copied(spec: TensorSpec, device: Device, workspace: Workspace) -> Packed:
    """Channels last. The added channels are left out of the copy's shape, so the engine never reads them."""
    copy = packed(spec, spec.shape[1] + -spec.shape[1] % (ALIGNMENT // spec.dtype.itemsize), device, workspace)
    return replace(copy, spec=replace(copy.spec, shape=spec.shape))


def as_one_row(spec: TensorSpec) -> TensorSpec | None:
    """All pixels as one row of one image, if they are evenly spaced."""
    axes = [(spec.shape[d], spec.strides[d]) for d in (*range(len(spec.shape) - 1, 1, -1), 0) if spec.shape[d] > 1]
    if any(size * stride != outer for (size, stride), (_, outer) in itertools.pairwise(axes)):
        return None
    shape, strides = (1, spec.shape[1], operands.pixel_count(spec)), (0, spec.strides[1], axes[0][1] if axes else 0)
    return replace(spec, shape=shape, strides=strides)


def gradient_operand(spec: TensorSpec, device: Device, workspace: Workspace) -> Packed:
    """im2col takes the gradient's pixels as one run."""
    return Packed(spec) if is_readable(spec) and as_one_row(spec) else copied(spec, device, workspace)


def _weights(problem: ConvProblem, device: Device, workspace: Workspace) -> Packed:
    """Products of 32-bit types need the summed channels innermost. Others can also take their transpose."""
    w, summed = problem.w, int(problem.direction == FORWARD)
    if is_readable(w, summed) or (problem.dtype.itemsize == 2 and is_readable(w, 1 - summed)):
        return Packed(w)
    if summed or problem.dtype.itemsize == 2:
        return copied(w, device, workspace)
    copy = copied(transposed(w), device, workspace)
    return replace(copy, spec=transposed(copy.spec))


def with_operands(problem: ConvProblem, first: Packed, second: Packed, **changes: object) -> ConvProblem:
    names = {FORWARD: "xw", BACKWARD_DATA: "yw", BACKWARD_WEIGHTS: "xy"}[problem.direction]
    if not changes and (first.spec, second.spec) == problem.inputs[:2]:
        return problem
    return replace(problem, **dict(zip(names, (first.spec, second.spec), strict=True)), **changes)  # type: ignore[arg-type]


def _group_refusal(problem: ConvProblem) -> str | None:
    whole = ALIGNMENT // problem.dtype.itemsize
    is_aligned = math.gcd(whole, problem.w.shape[0] // problem.groups, problem.w.shape[1]) == whole
    return None if problem.groups == 1 or is_aligned else f"needs a multiple of {whole} channels in each group"


def _staged(problem: ConvProblem, first: Packed, second: Packed, device: Device, workspace: Workspace) -> Staged:
    """A phase of channels first would write single elements, which takes longer than a copy of them all."""
    inner, x, output = with_operands(problem, first, second), problem.x, None
    if problem.direction == BACKWARD_DATA and problem.stride[-1] > 1 and not (x.is_channels_last or problem.residual):
        output = packed(x, x.shape[1], device, workspace, back=True)
        inner = replace(inner, x=output.spec)
    return Staged(inner, (first, second), workspace.size, output=output)


def stage(problem: ConvProblem, device: Device) -> Staged | str:
    """In channels last; or why the problem cannot be staged."""
    if reason := _group_refusal(problem):
        return reason
    problem, workspace = operands.without_stride(problem), Workspace()
    source = problem.inputs[0]
    first = Packed(source) if is_readable(source) else copied(source, device, workspace)
    if problem.direction == BACKWARD_WEIGHTS:
        second = gradient_operand(problem.y, device, workspace)
    else:
        second = _weights(problem, device, workspace)
    return _staged(problem, first, second, device, workspace)


def stage_planar(problem: ConvProblem, device: Device) -> Staged | str:
    """In channels first, where only the weights may need a copy; or why the problem cannot be staged so."""
    images = problem.inputs[: 1 + (problem.direction == BACKWARD_WEIGHTS)]
    if problem.dtype.itemsize != 2:
        return "transposes only 16-bit types"
    if not all(spec.shape[-1] > 1 and is_readable(spec, len(spec.shape) - 1) for spec in images):
        return f"needs channels first, in rows that are aligned to {ALIGNMENT} bytes"
    if reason := _group_refusal(problem):
        return reason
    workspace, first = Workspace(), Packed(images[0])
    second = Packed(images[1]) if images[1:] else _weights(problem, device, workspace)
    return replace(_staged(problem, first, second, device, workspace), planar=True)


def as_matrix(staged: Staged) -> TensorSpec | None:
    """The source of a 1x1 layer as one row of pixels, which needs no im2col."""
    problem = staged.problem
    return as_one_row(problem.inputs[0]) if operands.is_pointwise(problem) and not staged.planar else None
