"""The same layer in another batch size, type, layout or direction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import torch

from solvent.core.problem import Problem
from solvent.core.registry import parse_problem
from solvent.core.tensor_spec import DTYPES, Shape, TensorSpec, acc_dtype, dense_strides
from solvent.errors import UsageError
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.fold.problem import FoldProblem
from solvent.ops.tensor_op.problem import TensorOpProblem

LAYOUTS = {"channels_last": ":cl", "channels_first": ""}
TYPES = (*DTYPES, "tf32")
_WITHOUT_BATCH = ("w", "bias")


def has_layout(problem: Problem, layout: str) -> bool:
    return layout == "channels_first" or not isinstance(problem, FoldProblem)


def varied(problem: Any, batch: int | None = None, dtype: str | None = None, layout: str | None = None) -> Problem:
    """What is None stays as it is, and so does a layout that the primitive lacks."""
    last = layout == "channels_last" if layout and has_layout(problem, layout) else None
    changed: Problem = _varied(problem, batch, dtype, problem.inputs[0].dtype, last)
    return changed


def _varied(problem: Any, batch: int | None, dtype: str | None, old: torch.dtype, last: bool | None) -> Any:
    """It also serves the operators of a chain."""
    new = DTYPES.get(dtype, torch.float32) if dtype else old
    changes: dict[str, Any] = {}
    is_broadcasting = isinstance(problem, TensorOpProblem)
    for name, value in ((field.name, getattr(problem, field.name)) for field in fields(problem)):
        if isinstance(value, TensorSpec):
            has_batch = name not in _WITHOUT_BATCH and not (
                is_broadcasting and value.shape[0] < problem.logical_shape[0]
            )
            shape = (batch, *value.shape[1:]) if batch and has_batch else value.shape
            changes[name] = _tensor(value, shape, new, last)
        elif isinstance(value, torch.dtype) and name != "to":  # parameters have the data's type, or that of its sums
            changes[name] = acc_dtype(new) if value == acc_dtype(old) else new
        elif name == "tf32" and dtype:
            changes[name] = dtype == "tf32"
        elif name == "channels_last" and last is not None:
            changes[name] = last
        elif name == "operators":
            changes[name] = tuple(_varied(operator, batch, dtype, old, last) for operator in value)
    return replace(problem, **changes)


def _tensor(spec: TensorSpec, shape: Shape, dtype: torch.dtype, channels_last: bool | None) -> TensorSpec:
    if channels_last is not None:
        return TensorSpec.dense(shape, dtype, channels_last)
    dims, alignment = range(len(shape)), max(spec.alignment, dtype.itemsize)
    for order in (dims, (0, *dims[2:], *dims[1:2]), (*dims[1:], 0)):
        if spec == replace(spec, strides=dense_strides(spec.shape, order)):
            return TensorSpec(shape, dense_strides(shape, order), dtype, alignment)
    return TensorSpec(shape, spec.strides, dtype, alignment)


def all_directions(problem: Problem) -> list[Problem]:
    """A convolution's three. Other problems stay alone, as their directions take different tensors."""
    if not isinstance(problem, ConvProblem):
        return [problem]
    outputs = {FORWARD: "y", BACKWARD_DATA: "x", BACKWARD_WEIGHTS: "w"}
    return [problem if d == problem.direction else _turned(problem, d, output) for d, output in outputs.items()]


def _turned(problem: ConvProblem, direction: str, output: str) -> ConvProblem:
    """A fused layer's other directions are plain."""
    changes: dict[str, Any] = {"bias": None, "residual": None, "activation": None, "scaled": False, "norm": None}
    try:
        return replace(problem, direction=direction, **changes)
    except UsageError:  # an input may be any view, but an output must be packed
        spec = getattr(problem, output)
        changes[output] = TensorSpec.dense(spec.shape, spec.dtype, spec.is_channels_last)
        return replace(problem, direction=direction, **changes)


def chosen_directions(problems: Iterable[Problem], asked: Sequence[str] | None) -> Sequence[str]:
    """Those of `--direction`, or all."""
    present = list(dict.fromkeys(problem.direction for problem in problems))
    for direction in asked or ():
        if present and direction not in present:
            raise UsageError(f"--direction {direction!r} matches no problem; these have {', '.join(present)}")
    return asked or present


def name(problem: Problem) -> str:
    """The same for both layouts and for every direction of a convolution."""
    plain = varied(problem, layout="channels_first")
    words = str(plain).split()
    shorter = [word for word in words if not word.startswith("y=")]
    with suppress(UsageError):
        words = shorter if parse_problem(" ".join(shorter)) == plain else words
    return " ".join(words[2:])
