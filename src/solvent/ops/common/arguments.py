"""Checks of a call's arguments. Messages name the argument, and contain PyTorch's wording, which users' tests match."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from solvent.core.calls import check_has_memory
from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError
from solvent.ops.common.windows import GEOMETRY_LIMIT


def check_tensors(tensors: Mapping[str, Any], same_type: bool = False) -> None:
    """All are ordinary tensors on the first one's device."""
    (first_name, first), *_ = tensors.items()
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(f"{name} must be a dense tensor")
        if same_type and tensor.dtype != first.dtype:
            raise UsageError(f"{first_name} type ({first.dtype}) and {name} type ({tensor.dtype}) should be the same")
        if tensor.device != first.device:
            raise UsageError(
                f"{first_name} device ({first.device}) and {name} device ({tensor.device}) should be the same"
            )
        check_has_memory(name, tensor)


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be made of integers, not {value!r}")


def per_axis(value: Any, name: str, rank: int, least: int, complaint: str, limit: int = GEOMETRY_LIMIT) -> Shape:
    """One integer for all axes, or one for each. `limit` is a power of two."""
    values = tuple(integer(v, name) for v in (value if isinstance(value, list | tuple) else [value]))
    if len(values) not in (1, rank):
        raise UsageError(f"expected {name} to be a single integer or a list of {rank} values, but got {name}={value}")
    if min(values) < least:
        raise UsageError(f"{complaint}, but got {name}={value}")
    if max(values) >= limit:
        raise UsageError(f"{name}={value} is beyond the limit of 2^{limit.bit_length() - 1} - 1")
    return values * (rank // len(values))
