"""The reductions, with the signatures of PyTorch's, and one that takes any by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import DimensionError, UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_floats, dimensions, has_no_work, integer
from solvent.framework.autocast import in_type
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call, dispatch, goes_to_pytorch
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import with_strides
from solvent.ops.reduce.problem import EXTREMES, OPERATIONS, ReduceProblem
from solvent.ops.reduce.solvers.vendor import as_in_pytorch

Dims = int | Sequence[int] | None
_NORMS = {1: "norm1", 2: "norm2", math.inf: "absmax"}


def reduce(input: Tensor, op: str, dim: Dims = None, keepdim: bool = False, return_indices: bool = False) -> Any:
    """MIOpen's reduction over any dimensions, by default all.

    Args:
        op: "sum", "prod", "min", "max", "absmax", "mean", "norm1" or "norm2".
        return_indices: For "min", "max" and "absmax", also return the first extreme's index, which counts through
            the reduced dimensions in order.
    """
    return call(resolve_reduction, (input,), (op, dim, keepdim, return_indices))


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.sum`."""
    return _typed(in_type(dtype, "sum", input), "sum", dim, keepdim)


def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.prod`, and over several dimensions too."""
    return _typed(in_type(dtype, "prod", input), "prod", dim, keepdim)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.mean`."""
    return _typed(in_type(dtype, "mean", input), "mean", dim, keepdim)


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """As `torch.amin`."""
    return _typed((input,), "min", dim, keepdim)


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """As `torch.amax`."""
    return _typed((input,), "max", dim, keepdim)


def min(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """As `torch.min` of one tensor: with `dim`, the values and their indices."""
    return (
        amin(input) if dim is None else torch.return_types.min(reduce(input, "min", integer(dim, "dim"), keepdim, True))
    )


def max(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """As `torch.max` of one tensor: with `dim`, the values and their indices."""
    return (
        amax(input) if dim is None else torch.return_types.max(reduce(input, "max", integer(dim, "dim"), keepdim, True))
    )


def argmin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """As `torch.argmin`."""
    return reduce(input, "min", dim, keepdim, True)[1]  # type: ignore[no-any-return]


def argmax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """As `torch.argmax`."""
    return reduce(input, "max", dim, keepdim, True)[1]  # type: ignore[no-any-return]


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.linalg.vector_norm`, for the orders 1, 2 and infinity."""
    if ord not in _NORMS:
        raise UsageError(f"ord must be 1, 2 or inf, not {ord!r}")
    return _typed(in_type(dtype, "linalg_vector_norm", x), _NORMS[ord], dim, keepdim)


def _typed(tensors: Sequence[Tensor], op: str, dim: Dims, keepdim: bool) -> Tensor:
    return call(resolve_reduction, tensors, (op, dim, keepdim, False))  # type: ignore[no-any-return]


class _Sum(Operation):
    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[float]) -> Mapping[str, Tensor]:
        return {"dx": given["dy"].expand(self.problem.x.shape)}


def resolve_reduction(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Any], bool]:
    (x,), (op, dim, keepdim, indices, *last_nan) = tensors, arguments
    check_floats({"input": x})
    if op not in OPERATIONS:
        raise UsageError(f"op must be one of {', '.join(OPERATIONS)}, not {op!r}")
    if indices and op not in EXTREMES:
        raise UsageError(f"only {', '.join(EXTREMES)} have indices, not {op}")
    dims = dimensions(dim, x.dim())
    if not x.dim():
        return lambda x: dispatch(resolve_reduction, (x[None],), (op, 0, False, indices), settings), True
    run: Callable[[Tensor], Any]
    if has_no_work(x):
        run, cacheable = _without_work(x, op, dims, indices), True
    else:
        problem = ReduceProblem(FORWARD, TensorSpec.of(x), op, dims, bool(indices), last_nan=any(last_nan))
        if goes_to_pytorch(problem, x.device, settings):
            strides = [stride for dim, stride in enumerate(problem.y.strides) if keepdim or dim not in dims]
            return with_strides(as_in_pytorch(problem, bool(keepdim)), tuple(strides)), True
        kind = _Sum if op == "sum" else Operation
        run, cacheable = kind(problem, {"x": x}, settings, results=tuple(problem.named_outputs)).resolved()
    if keepdim:
        return run, cacheable
    return lambda x: tuple([t.squeeze(dims) for t in run(x)]) if indices else run(x).squeeze(dims), cacheable


def _without_work(x: Tensor, op: str, dims: tuple[int, ...], indices: bool) -> Callable[[Tensor], Any]:
    for dim in (dim for dim in dims if op in EXTREMES and not x.shape[dim]):
        raise DimensionError(f"{op}: Expected reduction dim {dim} to have non-zero size.")

    def run(x: Tensor) -> Any:
        y = x.mean(dims, keepdim=True) if op == "mean" else x.sum(dims, keepdim=True, dtype=x.dtype) + (op == "prod")
        return (y, torch.zeros_like(y, dtype=torch.int64)) if indices else y

    return run


custom_ops.define("reduce", Operation.replay, ReduceProblem)
