"""Checks of a call's arguments. Messages name the argument, and contain PyTorch's wording, which users' tests match."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from solvent.core.calls import check_has_memory
from solvent.core.tensor_spec import Shape
from solvent.errors import DimensionError, UsageError
from solvent.framework.windows import GEOMETRY_LIMIT
from solvent.runtime.dtypes import FLOAT_TYPES, type_names


def check_tensors(tensors: Mapping[str, Any], same_type: bool = False) -> None:
    """Checks that all values are ordinary tensors on the first one's device."""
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


def check_floats(tensors: Mapping[str, Any], same_type: bool = False) -> None:
    """As `check_tensors`, for real floating-point types. All but the first may be None."""
    given = {name: tensor for i, (name, tensor) in enumerate(tensors.items()) if tensor is not None or not i}
    check_tensors(given, same_type)
    for name, tensor in given.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise UsageError(f"{name} has type {tensor.dtype}, but must be one of {type_names()}")


def check_broadcasts(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(given not in (1, wanted) for given, wanted in pairs):
        raise UsageError(f"{name} must have a shape that broadcasts to {list(shape)}, not {list(tensor.shape)}")


def has_no_work(tensor: torch.Tensor) -> bool:
    """Whether the tensor is empty or meta, so that only the result's shape is needed."""
    return tensor.is_meta or not tensor.numel()


def real(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real):  # a tensor would silently get no gradient
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    return float(value)


def dimensions(value: Any, rank: int, name: str = "dim") -> Shape:
    """Reads one or several dimensions, and sorts them as counted from the front. None and [] stand for all."""
    rank = max(rank, 1)
    listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
    dims = [integer(dim, name) for dim in listed] or range(rank)
    for dim in (dim for dim in dims if not -rank <= dim < rank):
        raise DimensionError(
            f"Dimension out of range (expected {name} to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    dims = sorted(dim % rank for dim in dims)
    for dim in (dim for dim in dims if dims.count(dim) > 1):
        raise UsageError(f"dim {dim} appears multiple times in the list of dims")
    return tuple(dims)


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be made of integers, not {value!r}")


def size(value: Any, name: str) -> int:
    """An integer that may stay symbolic, as it may come from a tensor's shape."""
    return value if isinstance(value, torch.SymInt) else integer(value, name)  # type: ignore[return-value]


def per_axis(value: Any, name: str, rank: int, least: int, complaint: str, limit: int = GEOMETRY_LIMIT) -> Shape:
    """Reads one integer for all axes, or one for each. `limit` is a power of two."""
    if type(value) is int and least <= value < limit:
        return (value,) * rank
    values = tuple(size(v, name) for v in (value if isinstance(value, list | tuple) else [value]))
    if len(values) not in (1, rank):
        raise UsageError(f"expected {name} to be a single integer or a list of {rank} values, but got {name}={value}")
    if any(v < least for v in values):
        raise UsageError(f"{complaint}, but got {name}={value}")
    if any(v >= limit for v in values):
        raise UsageError(f"{name}={value} is beyond the limit of 2^{limit.bit_length() - 1} - 1")
    return values * (rank // len(values))
