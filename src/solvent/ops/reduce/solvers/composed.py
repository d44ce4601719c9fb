"""Reductions by PyTorch's operators, always in the accumulator's type, and their gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results, blend
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.reduce.problem import EXTREMES, ReduceProblem


def _together(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """`x` with `dims` merged into a last dimension, and a size of 1 in their places."""
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return x.movedim(dims, tuple(range(-len(dims), 0))).reshape(*shape, -1)


def reduced(problem: ReduceProblem, x: Tensor) -> Results:
    op, dims = problem.op, problem.dims
    if problem.indices:
        rows = _together(x.abs() if op == "absmax" else x, dims)
        y, indices = rows.min(-1) if op == "min" else rows.max(-1)
        if problem.last_nan:
            last = problem.length - 1 - rows.isnan().flip(-1).byte().argmax(-1)
            indices = last.where(y.isnan(), indices)
            y = rows.gather(-1, indices[..., None])[..., 0]  # so that autograd follows the same index
        return {"y": y, "indices": indices}
    if op == "prod":
        return {"y": x.prod(dims[0], keepdim=True) if len(dims) == 1 else _together(x, dims).prod(-1)}
    if op in ("norm1", "norm2"):
        # PyTorch's norms add their terms one by one on the CPU, and lose digits on long rows.
        if op == "norm1":
            return {"y": x.abs().sum(dims, keepdim=True)}
        total = (x.double() if problem.squares_may_leave_range else x).square().sum(dims, keepdim=True)
        return {"y": total.masked_fill(total == 0, 1).sqrt().masked_fill(total == 0, 0).to(x.dtype)}
    function = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin}.get(op, torch.amax)
    return {"y": function(x.abs() if op == "absmax" else x, dims, keepdim=True)}  # type: ignore[operator]


def _gradient(problem: ReduceProblem, given: Given) -> Tensor:
    op, dims = problem.op, problem.dims
    dy: Tensor = given["dy"]
    x: Tensor = given.get("x", dy)
    if op == "mean":
        return dy / problem.length
    if op == "norm2":
        y: Tensor = given["y"]
        return x * (dy / y.masked_fill(y == 0, 1)).masked_fill(y == 0, 0)
    if op == "prod":
        return dy * _others(x, dims)
    if problem.indices:
        shape = [size if dim in dims else 1 for dim, size in enumerate(problem.x.shape)]
        dy = torch.where(torch.arange(problem.length, device=dy.device).view(shape) == given["indices"], dy, 0)
    elif op in EXTREMES:
        is_extreme = (x.abs() if op == "absmax" else x) == given["y"]
        dy = torch.where(is_extreme, dy / is_extreme.sum(dims, keepdim=True).clamp(min=1), 0)
        dy = dy.masked_fill(given["y"].isnan(), math.nan)
    return dy * x.sign() if op in ("absmax", "norm1") else dy


def _others(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """For each element, the product of the others. Without a division, zeros keep their derivatives of any order."""
    back = tuple(range(-len(dims), 0))
    rows = x.movedim(dims, back).flatten(-len(dims))
    before, after = (torch.nn.functional.pad(r, (1, -1), value=1).cumprod(-1) for r in (rows, rows.flip(-1)))
    return (before * after.flip(-1)).view(x.movedim(dims, back).shape).movedim(back, dims)


class Composed(Composition[ReduceProblem]):
    def formula(self, problem: ReduceProblem, given: Given) -> Results:
        if problem.direction == BACKWARD:
            return {"dx": _gradient(problem, given)}
        results = reduced(problem, given["x"])
        return {**results, "y": blend(results["y"], given)}


SOLVERS = (Composed("reduce.composed.fwd", FORWARD), Composed("reduce.composed.bwd", BACKWARD))
