"""Checks a batch norm call's tensors, and forms its problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import address_of, below_autograd
from solvent.core.options import Options
from solvent.core.tensor_spec import FULL_ALIGNMENT, TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors
from solvent.framework.dispatch import Resolve, dispatch
from solvent.ops.batch_norm.problem import RUNNING, BatchNormProblem
from solvent.runtime.dtypes import FLOAT_TYPES, acc_dtype
from solvent.runtime.precision import wants_determinism
from solvent.runtime.torch_internals import suggest_memory_format

TENSORS, SCALARS = ("x", "residual", "scale", "bias", *RUNNING), ("eps", "momentum")
"""The arguments of a resolved forward call, by the names that its problem has for them."""
_LIKE_INPUT = ("input", "grad_out")


def number(value: Any, name: str) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if name == "eps" and not value >= 0:
        raise UsageError(f"batch_norm eps must be non-negative, but got {value}")
    return float(value)


def check(tensors: Mapping[str, Any]) -> None:
    """Checks a call's tensors, by the caller's names. All but `input` and `grad_out` may be None."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None or name in ("input", "grad_out")}
    check_tensors(given)
    input = given["input"]
    if input.dtype not in FLOAT_TYPES:
        raise UsageError(f"input has type {input.dtype}; batch norm computes in real floating-point types")
    if input.dim() < 2:
        raise UsageError(f"input must have at least 2 dimensions, but has shape {list(input.shape)}")
    for name, tensor in given.items():
        types = {input.dtype} if name in _LIKE_INPUT else {input.dtype, acc_dtype(input.dtype)}
        if tensor.dtype not in types:
            allowed = " or ".join(sorted(map(str, types)))
            raise UsageError(f"{name} has type {tensor.dtype}, but with an input of {input.dtype} it must be {allowed}")
        if name in _LIKE_INPUT and tensor.shape != input.shape:
            raise UsageError(f"{name} must have the input's shape {list(input.shape)}, not {list(tensor.shape)}")
        if name not in _LIKE_INPUT and tensor.numel() != input.shape[1]:
            raise UsageError(f"{name} should contain {input.shape[1]} elements not {tensor.numel()}")


def check_running(mean: Tensor | None, var: Tensor | None, are_needed: bool) -> None:
    if (mean is None) != (var is None):
        raise UsageError("running_mean and running_var must either both be None or neither be None")
    if mean is None or var is None:
        if are_needed:
            raise UsageError("running_mean must be defined in evaluation mode")
    elif mean.dtype != var.dtype:
        raise UsageError(f"running_mean type ({mean.dtype}) and running_var type ({var.dtype}) should be the same")


def is_plain(parameter: Tensor | None) -> bool:
    """Whether solvers can read a parameter in place: it is absent, or a contiguous and aligned vector."""
    if parameter is None:
        return True
    return parameter.dim() == 1 and parameter.is_contiguous() and address_of(parameter) % FULL_ALIGNMENT == 0


def plain(parameter: Any) -> Any:
    return parameter if is_plain(parameter) else parameter.flatten().clone(memory_format=torch.contiguous_format)


def problem_of(direction: str, input: Tensor, **fields: Any) -> BatchNormProblem:
    """Forms a call's problem. Tensors among the fields become specs, or types if they are parameters."""
    for name, value in fields.items():
        if isinstance(value, Tensor):
            fields[name] = value.dtype if value.dim() == 1 else TensorSpec.of(value)
    x = TensorSpec.of(input)
    is_last = (input.dim() > 3 and x.is_channels_last) or suggest_memory_format(input) != torch.contiguous_format
    return BatchNormProblem(
        direction, x, is_last and not input.is_contiguous(), deterministic=wants_determinism(), **fields
    )


def stage_statistics(mean: Tensor, samples: int) -> dict[str, Tensor]:
    """The saved mean and count in the form that a `stage` takes, for a batch that no other rank shares."""
    return {"saved_mean": (wide := mean.double()), "saved_count": torch.ones_like(wide) * samples}


def on_plain_copies(
    resolve: Resolve, arguments: tuple[Any, ...], settings: Options, updates: bool
) -> Callable[..., Any]:
    """What runs a call on plain copies of its four vectors, and writes the running statistics back."""

    def run(x: Tensor, residual: Any, scale: Any, bias: Any, mean: Any, var: Any, *scalars: Any) -> Any:
        copies = plain(mean), plain(var)
        result = dispatch(resolve, (x, residual, plain(scale), plain(bias), *copies), arguments, settings, *scalars)
        for running, copy in zip((mean, var), copies, strict=True):
            if updates and running is not copy:
                with below_autograd():
                    running.copy_(copy.view(running.shape))
        return result

    return run
