"""How kernels address a tensor of batch, heads, positions and features, and the base of the portable solvers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct
from solvent.ops.attention.problem import AttentionProblem
from solvent.runtime import indexing
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple
from solvent.runtime.tensor_map import ALIGNMENT

_VECTOR = 8


class Strides(NamedTuple):
    batch: Integer
    head: Integer
    row: Integer
    feature: Integer


class Portable(Direct[AttentionProblem]):
    def refusal(self, problem: AttentionProblem, device: Device) -> str | None:
        return device.why_no_kernels() or ("takes no fp64" if problem.dtype == torch.float64 else None)


def why_not_vectors(problem: AttentionProblem) -> str | None:
    """TMA needs its operands so, and PyTorch's fused kernels too."""
    for name, spec in problem.named_inputs.items():
        if len(spec.shape) == 4:
            strides = [stride for size, stride in zip(spec.shape[:3], spec.strides, strict=False) if size > 1]
            is_ragged = any(each * spec.dtype.itemsize % ALIGNMENT for each in (spec.shape[3], *strides))
            if spec.strides[3] != 1 or spec.alignment < ALIGNMENT or is_ragged:
                return f"needs rows of {name} that are contiguous, and whole aligned vectors of {ALIGNMENT} bytes"
            if not all(strides):
                return f"takes no broadcast {name}"
    return None


def needs_64_bits(problem: AttentionProblem, workspace_bytes: int = 0) -> bool:
    return indexing.is_wide(workspace_bytes, *(spec.span for spec in problem.inputs + problem.outputs))


def size_of(features: int) -> Integer:
    """A head size as an argument. One that is a multiple of a vector permits wide accesses."""
    return features if features % _VECTOR else Multiple(features, _VECTOR)


def _strides_of(spec: TensorSpec) -> Strides:
    """A dimension of size 1 is broadcast."""
    batch, head, row, feature = (stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True))
    if feature == 1 and not any(stride % _VECTOR for stride in (batch, head, row)):
        return Strides(Multiple(batch, _VECTOR), Multiple(head, _VECTOR), Multiple(row, _VECTOR), Fixed(1))
    return Strides(batch, head, row, Fixed(1) if feature == 1 else feature)


def all_strides(problem: AttentionProblem, *names: str) -> dict[str, Any]:
    """The arguments `q_strides` and so on. That of an absent tensor is None."""
    specs = problem.named_inputs | problem.named_outputs
    return {f"{name}_strides": _strides_of(specs[name]) if name in specs else None for name in names}


@jit
def rows_of(
    tensor: tl.tensor, strides: Strides, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, features: tl.tensor
) -> tl.tensor:
    """The pointers to these features of these rows of one head."""
    start = tensor + (batch * strides.batch + head * strides.head)
    return start + (rows[:, None] * strides.row + features[None, :] * strides.feature)
