"""The reductions' reference and test data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.primitive import ValidRange
from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, blend, summing
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.reduce.problem import EXTREMES, ReduceProblem


class Reduce(OpPrimitive[ReduceProblem]):
    name = "reduce"
    problem_type = ReduceProblem
    self_test = ("reduce fwd fp32 x=4x8x14x14 op=sum dims=0x2x3",)

    def is_exact(self, problem: ReduceProblem) -> bool:
        """Whether small integers give exact results. Such data also has the ties that indices must break."""
        fits = problem.op in EXTREMES or (problem.op == "sum" and (problem.x.is_packed or problem.length < 2**22))
        return fits and problem.direction == FORWARD and not problem.blended

    def adjust(self, problem: ReduceProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        op, length, is_backward = problem.op, problem.length, problem.direction == BACKWARD
        # A view may repeat one value, so that its terms do not cancel.
        growth = math.sqrt(length) if problem.x.is_packed and op != "norm1" else length
        if name == "indices":
            flat %= length
        elif op in EXTREMES and is_backward and name != "dy":  # ties, and extremes that x holds
            flat.mul_(3).round_()
        elif name == "y":
            flat.abs_().add_(0.5)
        elif name == "x" and op == "prod":
            flat.copy_((flat.abs() - 0.5).div_(growth).exp_().copysign_(flat))
            if is_backward:
                flat[1 :: length + 2] = flat[2 :: 2 * length + 1] = 0
        elif name == "x" and op in ("sum", "norm1", "norm2") and not is_backward:
            flat *= 2 ** min(0, 12 - math.ceil(math.log2(growth)))

    def reference(self, problem: ReduceProblem, given: Given) -> References:
        return (_forward if problem.direction == FORWARD else _backward)(problem, given)

    def valid_range(self, problem: ReduceProblem, name: str) -> ValidRange | None:
        return ValidRange(0, problem.length - 1) if name == "indices" else None

    def is_training(self, problem: ReduceProblem) -> bool:
        return problem.indices

    def in_pytorch(self, problem: ReduceProblem, given: Given) -> Sequence[Tensor]:
        x, op, dims = given["x"], problem.op, problem.dims
        if problem.indices:
            rows = _rows(problem, x.abs() if op == "absmax" else x)
            y, *indices = (t.view(problem.y.shape) for t in (rows.min(-1) if op == "min" else rows.max(-1)))
        elif op == "prod":
            y, indices = _rows(problem, x).prod(-1).view(problem.y.shape), []
        elif op in _ORDERS:
            y, indices = torch.linalg.vector_norm(x, _ORDERS[op], dims, keepdim=True), []
        else:
            y, indices = getattr(x, "a" * (op in EXTREMES) + op)(dims, keepdim=True), []
        return given["alpha"] * y + given["beta"] * given["old"] if problem.blended else y, *indices


_ORDERS = {"norm1": 1, "norm2": 2, "absmax": math.inf}


def _rows(problem: ReduceProblem, x: Tensor) -> Tensor:
    return x.permute(*problem.batch_dims, *problem.dims).flatten(len(problem.batch_dims))


def _forward(problem: ReduceProblem, given: Given) -> References:
    op, rows = problem.op, _rows(problem, given["x"])
    shape = [1 if dim in problem.dims else size for dim, size in enumerate(given["x"].shape)]
    terms = rows.square() if op == "norm2" else rows.abs() if op in ("absmax", "norm1") else rows
    places = torch.zeros_like(terms[..., 0])
    if op in EXTREMES:
        value = terms.amin(-1) if op == "min" else terms.amax(-1)
        numbers = torch.arange(problem.length, device=rows.device)
        places, error = torch.where(terms == value[..., None], numbers, problem.length).amin(-1), 0 * value
    elif op == "prod":
        value = terms.prod(-1)
        error = value.abs() * problem.length
    else:
        divisor = problem.length if op == "mean" else 1
        value, error = terms.sum(-1) / divisor, terms.abs().sum(-1) / divisor * (2 + summing(problem.length))
        if op == "norm2":
            value, error = value.sqrt(), value.sqrt() * (4 + summing(problem.length))
    return {
        "y": blend(Reference(value.view(shape), error.view(shape)), given),
        "indices": Reference(places.view(shape)),
    }


def _backward(problem: ReduceProblem, given: Given) -> References:
    op, dims, dy = problem.op, problem.dims, given["dy"]
    x, factor, roundings = given.get("x", dy), torch.ones_like(dy), 4
    if op == "mean":
        factor = factor / problem.length
    elif op == "norm2":
        factor = x / given["y"]
    elif op == "prod":
        rows = _rows(problem, x)
        ones = torch.ones_like(rows[..., :1])
        before = torch.cat([ones, rows[..., :-1]], -1).cumprod(-1)
        after = torch.cat([ones, rows.flip(-1)[..., :-1]], -1).cumprod(-1).flip(-1)
        order = [*problem.batch_dims, *dims]
        factor = (before * after).view(x.permute(order).shape).movedim(list(range(x.dim())), order)
        roundings += problem.length
    elif problem.indices:
        shape = [size if dim in dims else 1 for dim, size in enumerate(problem.x.shape)]
        factor = (torch.arange(problem.length, device=dy.device).view(shape) == given["indices"]).double()
    elif op in EXTREMES:
        factor = ((x.abs() if op == "absmax" else x) == given["y"]).double()
        factor = factor / factor.sum(dims, keepdim=True).clamp(min=1)
    dx = dy * factor * (x.sign() if op in ("absmax", "norm1") else 1)
    return {"dx": Reference(dx, roundings * dx.abs())}


PRIMITIVE = Reduce()
