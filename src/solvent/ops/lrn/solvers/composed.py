"""Local response normalisation as sums of shifted slices. PyTorch has no operator for it, so there is no vendor."""

from __future__ import annotations

from torch import Tensor

from solvent.ops.common.composition import Composition, Results
from solvent.ops.common.field_problem import BACKWARD, FORWARD, Given
from solvent.ops.lrn.problem import LrnProblem


def _window_sums(problem: LrnProblem, values: Tensor, before: int) -> Tensor:
    for dim in problem.dims:
        total, length = values.clone(), values.shape[dim]
        for shift in filter(None, range(max(-before, 1 - length), min(problem.size - before, length))):
            count = length - abs(shift)
            total.narrow(dim, max(0, -shift), count).add_(values.narrow(dim, max(0, shift), count))
        values = total
    return values


class Composed(Composition[LrnProblem]):
    def formula(self, problem: LrnProblem, given: Given) -> Results:
        x, beta, alpha = given["x"], given["beta"], given["alpha"] / problem.taps
        base = _window_sums(problem, x * x, problem.size // 2).mul_(alpha).add_(given["k"])
        factor = (base.log() * -beta).exp()
        if problem.direction == FORWARD:
            return {"y": x * factor}
        direct = given["dy"] * factor
        sums = _window_sums(problem, direct * x / base, (problem.size - 1) // 2)
        return {"dx": direct.addcmul(x, sums, value=-2 * alpha * beta)}


SOLVERS = (Composed("lrn.composed.fwd", FORWARD), Composed("lrn.composed.bwd", BACKWARD))
