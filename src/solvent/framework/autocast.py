"""Autocast: gives a function's tensors the types that PyTorch's operator of the same name would compute in."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from solvent.activations.spec import Activation
from solvent.core.dlpack import imported, is_array
from solvent.framework.dispatch import in_graph
from solvent.runtime.torch_internals import (
    has_autocast_rule,
    is_any_autocast_enabled,
    is_autocast_available,
    no_autocast,
)


def autocast(tensor: Any) -> Any:
    """The tensor as autocast hands it to an operator that runs in lower precision."""
    if not isinstance(tensor, torch.Tensor):
        return autocast(imported(tensor)) if tensor is not None and is_array(tensor) else tensor
    dtype = autocast_type(tensor)
    return tensor if dtype is tensor.dtype else tensor.to(dtype)


def autocast_type(tensor: torch.Tensor) -> torch.dtype:
    """The type of `autocast(tensor)`."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        kind = "cuda" if tensor.is_cuda else tensor.device.type
        if is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return tensor.dtype


def in_fp32(operator: str, *tensors: Any) -> tuple[Any, ...]:
    """The tensors, widened if autocast would run that operator in fp32. That depends on the device and the release."""
    if not is_any_autocast_enabled():
        return tensors
    if is_dynamo_compiling():
        return in_graph((in_fp32,), operator, *tensors)  # type: ignore[no-any-return]
    first = tensors[0] if isinstance(tensors[0], torch.Tensor) else imported(tensors[0])
    if isinstance(first, torch.Tensor) and _widens(operator, first.device):
        return tuple(map(_widened, tensors))
    return tensors


def in_type(dtype: torch.dtype | None, operator: str, tensor: Any) -> tuple[Any, ...]:
    """Like `in_fp32`, for a function whose `dtype` argument overrides autocast."""
    if dtype is None or not isinstance(tensor := imported(tensor), torch.Tensor):
        return in_fp32(operator, tensor)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    return (tensor.to(dtype),)


def _widened(tensor: Any) -> Any:
    if isinstance(tensor, torch.Tensor):
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    return _widened(imported(tensor)) if tensor is not None and is_array(tensor) else tensor


def _widens(operator: str, device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return False
    return has_autocast_rule(operator, device.type)


def activated(activation: Activation | None, z: torch.Tensor) -> torch.Tensor:
    """The activation by PyTorch's operators, in z's type as a kernel would give it. Autocast would widen some."""
    if activation is None:
        return z
    with no_autocast():
        return activation.value(z)
