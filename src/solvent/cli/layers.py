"""The same layer in another batch size, type, layout or direction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeGuard

import torch

from solvent.core.problem import Problem
from solvent.core.registry import parse_problem
from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides
from solvent.errors import UsageError
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.fold.problem import FoldProblem
from solvent.ops.tensor_op.problem import TensorOpProblem
from solvent.runtime.dtypes import BY_NAME, FLOAT_TYPES, acc_dtype, type_name

LAYOUTS = {"channels_last": ":cl", "channels_first": ""}
TYPES = (*map(type_name, FLOAT_TYPES), "tf32")
_WITHOUT_BATCH = ("w", "bias")


def has_layout(problem: Any, layout: str) -> bool:
    """Whether the problem can have this layout. Lists of tensors hold parameters, which keep theirs."""
    has_activations = any(_is_activations(getattr(problem, field.name)) for field in fields(problem))
    return layout == "channels_first" or (has_activations and not isinstance(problem, FoldProblem))


def _is_activations(value: object) -> TypeGuard[TensorSpec]:
    """Whether a field holds one tensor with dimensions. One without is a scalar on the device, such as a scale."""
    return isinstance(value, TensorSpec) and bool(value.shape)


def varied(problem: Any, batch: int | None = None, dtype: str | None = None, layout: str | None = None) -> Problem:
    """The problem with the batch size, type and layout that are given. A layout that it cannot have is ignored.

    Its first input's type changes wherever it occurs, and that type's accumulator with it. Other types stay.
    """
    channels_last = layout == "channels_last" if layout and has_layout(problem, layout) else None
    old = problem.inputs[0].dtype
    new = BY_NAME[dtype.replace("tf32", "fp32")] if dtype else old
    # In fp32 the data's type is also the accumulator's. Tensors then follow the data, and parameters stay in fp32.
    tensor_types = {acc_dtype(old): acc_dtype(new), old: new}
    parameter_types = {old: new, acc_dtype(old): acc_dtype(new)}

    def changed(owner: Any, name: str, value: Any) -> Any:
        if _is_activations(value):
            is_broadcast = isinstance(owner, TensorOpProblem) and value.shape[0] < owner.logical_shape[0]
            has_batch = name not in _WITHOUT_BATCH and not is_broadcast
            shape = (batch, *value.shape[1:]) if batch and has_batch else value.shape
            return _tensor(value, shape, tensor_types.get(value.dtype, value.dtype), channels_last)
        if name == "operators":  # of a fusion plan
            return tuple(map(with_changes, value))
        if isinstance(value, tuple) and all(isinstance(each, TensorSpec) for each in value):
            return tuple(_tensor(spec, spec.shape, tensor_types.get(spec.dtype, spec.dtype), None) for spec in value)
        if isinstance(value, torch.dtype) and name != "to":
            return parameter_types.get(value, value)
        if name == "tf32" and dtype:
            return dtype == "tf32"
        return channels_last if name == "channels_last" and channels_last is not None else value

    def with_changes(owner: Any) -> Any:
        values = {field.name: getattr(owner, field.name) for field in fields(owner) if field.init}
        return replace(owner, **{name: changed(owner, name, value) for name, value in values.items()})

    return with_changes(problem)  # type: ignore[no-any-return]


def _tensor(spec: TensorSpec, shape: Shape, dtype: torch.dtype, channels_last: bool | None) -> TensorSpec:
    if channels_last is not None:
        return TensorSpec.dense(shape, dtype, channels_last)
    dims, alignment = range(len(shape)), max(spec.alignment, dtype.itemsize)
    for order in (dims, (*dims[:1], *dims[2:], *dims[1:2]), (*dims[1:], *dims[:1])):
        if spec == replace(spec, strides=dense_strides(spec.shape, order)):
            return TensorSpec(shape, dense_strides(shape, order), dtype, alignment)
    return TensorSpec(shape, spec.strides, dtype, alignment)


def all_directions(problem: Problem) -> list[Problem]:
    """A convolution in its three directions. Any other problem alone, as its directions take different tensors."""
    if not isinstance(problem, ConvProblem):
        return [problem]
    outputs = {FORWARD: "y", BACKWARD_DATA: "x", BACKWARD_WEIGHTS: "w"}
    return [problem if d == problem.direction else _turned(problem, d, output) for d, output in outputs.items()]


def _turned(problem: ConvProblem, direction: str, output: str) -> ConvProblem:
    """The layer in another direction, without its epilogue."""
    changes: dict[str, Any] = {"bias": None, "residual": None, "activation": None, "scaled": False, "norm": None}
    try:
        return replace(problem, direction=direction, **changes)
    except UsageError:  # an input may be any view, but an output must be packed
        spec = getattr(problem, output)
        changes[output] = TensorSpec.dense(spec.shape, spec.dtype, spec.is_channels_last)
        return replace(problem, direction=direction, **changes)


def chosen_directions(problems: Iterable[Problem], asked: Sequence[str] | None) -> Sequence[str]:
    """The directions that `--direction` names, or else all that occur."""
    present = list(dict.fromkeys(problem.direction for problem in problems))
    for direction in asked or ():
        if present and direction not in present:
            raise UsageError(f"--direction {direction!r} matches no problem; these have {', '.join(present)}")
    return asked or present


def name(problem: Problem) -> str:
    """A layer's name, which is the same in both layouts and in every direction of a convolution."""
    plain = varied(problem, layout="channels_first")
    words = str(plain).split()
    shorter = [word for word in words if not word.startswith("y=")]
    with suppress(UsageError):
        words = shorter if parse_problem(" ".join(shorter)) == plain else words
    return " ".join(words[2:])
