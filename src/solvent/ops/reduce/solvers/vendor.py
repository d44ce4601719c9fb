"""PyTorch's own reductions. It has no operators for their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from solvent.core.invoker import Tensors
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD, LONG_SUM
from solvent.framework.vendor_solver import OpVendor, rounds_twice
from solvent.ops.reduce.problem import EXTREMES, ReduceProblem
from solvent.ops.reduce.solvers.composed import reduced
from solvent.runtime.device import Device

_ORDERS = {"norm1": 1, "norm2": 2, "absmax": math.inf}
_MIN_NORM = 2.0**-45
"""Squares that vanish in fp32 make no difference to a norm above this."""


def _in_range(norm: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The norm, redone in fp64 if its squares left fp32's range. A GPU cannot look without waiting."""
    if x.is_cpu and not torch.compiler.is_compiling():
        y = norm(x)
        least, largest = map(float, y.detach().aminmax())
        if least >= _MIN_NORM and largest < math.inf:
            return y
    return norm(x, dtype=torch.float64).to(x.dtype)


def as_in_pytorch(problem: ReduceProblem, keepdim: bool) -> Callable[[torch.Tensor], Any]:
    """PyTorch's function for the reduction, which returns the values, or the values and the indices."""
    op, dims = problem.op, problem.dims
    if op in _ORDERS and not problem.indices:
        norm = functools.partial(torch.linalg.vector_norm, ord=_ORDERS[op], dim=dims, keepdim=keepdim)
        return functools.partial(_in_range, norm) if problem.squares_may_leave_range else norm
    if op != "prod" and not problem.indices:
        return functools.partial(getattr(torch, "a" * (op in EXTREMES) + op), dim=dims, keepdim=keepdim)
    if op != "absmax" and len(dims) == 1:
        return functools.partial(getattr(torch, op), dim=dims[0], keepdim=keepdim)

    def merging_dimensions(x: torch.Tensor) -> Any:
        found = tuple([result if keepdim else result.squeeze(dims) for result in reduced(problem, x).values()])
        return found if problem.indices else found[0]

    return merging_dimensions


class VendorReduce(OpVendor[ReduceProblem]):
    def refusal(self, problem: ReduceProblem, device: Device) -> str | None:
        if problem.op == "prod" and problem.x.dtype.itemsize == 2 and not device.is_gpu:
            return "keeps its products in 16 bits on the CPU"
        if problem.op in ("norm1", "norm2") and problem.length > LONG_SUM and not device.is_gpu:
            return "adds a long row's terms one by one on the CPU"
        if problem.last_nan:
            return "names the first NaN"
        return "does not blend" if problem.blended else None

    def error_allowance(self, problem: ReduceProblem) -> float:
        """On the CPU, sums over several dimensions are rounded in between, and norms add their terms one by one."""
        if problem.op in ("norm1", "norm2"):
            drift = 1 / 64 if problem.x.is_packed else 1 / 4  # a view may repeat a term, which then rounds alike
            return max(rounds_twice(problem), min(0.01, problem.length * torch.finfo(torch.float32).eps * drift))
        return rounds_twice(problem) * (problem.op in ("sum", "mean"))

    def compute(self, problem: ReduceProblem, given: Given) -> Tensors:
        found = as_in_pytorch(problem, keepdim=True)(given["x"])
        return [*found] if problem.indices else [found]


SOLVERS = (VendorReduce("reduce.vendor.fwd", FORWARD),)
