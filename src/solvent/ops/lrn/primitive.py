"""Local response normalisation's reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References
from solvent.framework.problem import FORWARD
from solvent.ops.lrn.problem import LrnProblem


def _over_windows(problem: LrnProblem, values: Tensor, sign: int) -> Tensor:
    """Sums each element's window; with a sign of -1, the elements in whose windows it lies."""
    for dim in problem.dims:
        place = torch.arange(values.shape[dim], device=values.device)
        total, shape = torch.zeros_like(values), [-1 if d == dim else 1 for d in range(values.dim())]
        for shift in range(-(problem.size // 2), (problem.size + 1) // 2):
            other = place + sign * shift
            total += values.index_select(dim, other % len(place)) * (other % len(place) == other).view(shape)
        values = total
    return values


class Lrn(OpPrimitive[LrnProblem]):
    name = "lrn"
    problem_type = LrnProblem
    self_test = ("lrn fwd fp32 x=2x8x14x14 size=5",)

    def reference(self, problem: LrnProblem, given: Given) -> References:
        x, beta, alpha, roundings = given["x"], given["beta"], given["alpha"] / problem.taps, 16 + problem.taps
        base = given["k"] + alpha * _over_windows(problem, x * x, 1)
        if problem.direction == FORWARD:
            return {"y": Reference(x * base**-beta, roundings * x.abs() * base**-beta)}
        direct, terms = given["dy"] * base**-beta, 2 * alpha * beta * given["dy"] * x * base ** (-beta - 1)
        size = direct.abs() + x.abs() * _over_windows(problem, terms.abs(), -1)
        return {"dx": Reference(direct - x * _over_windows(problem, terms, -1), 2 * roundings * size)}

    def in_pytorch(self, problem: LrnProblem, given: Given) -> Sequence[Tensor]:
        x, size, rank = given["x"], problem.size, len(problem.dims)
        if not problem.within:
            return (F.local_response_norm(x, size, given["alpha"], given["beta"], given["k"]),)
        mean = getattr(F, f"avg_pool{rank}d")(F.pad(x * x, (size // 2, (size - 1) // 2) * rank), size, 1)
        return (x / (given["k"] + given["alpha"] * mean) ** given["beta"],)


PRIMITIVE = Lrn()
