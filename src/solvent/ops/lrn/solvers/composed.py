"""Local response normalisation as sums of shifted slices."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.standardizing import SMALL, is_known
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
        x, beta, alpha, small = given["x"], given["beta"], given["alpha"] / problem.taps, SMALL[given["x"].dtype]
        before, after = problem.size // 2, (problem.size - 1) // 2
        base = _window_sums(problem, x * x, before).mul_(alpha).add_(given["k"]) if alpha else x * 0 + given["k"]
        logarithm = base.log()
        is_moderate = not given["is_recorded"] and is_known(base.amax() < small**-0.5)
        if not is_moderate:  # windows that overflow take the logarithm from x scaled
            scaled = _window_sums(problem, (x * small).square(), before).mul_(alpha).where(base.isinf(), 1)
            logarithm = torch.where(base.isinf(), scaled.log() - 2 * math.log(small), logarithm)
        half = (logarithm * (-beta / 2)).exp()  # the whole power may be out of range where the result is not
        if problem.direction == FORWARD:
            return {"y": x * half * half}
        direct = given["dy"] * half * half
        if is_moderate:
            return {"dx": direct.addcmul(x, _window_sums(problem, direct * x / base, after), value=-2 * alpha * beta)}
        # The terms of large windows would underflow before x brings them back, so they are summed apart, scaled.
        quarter, is_large = (logarithm * (-(beta + 1) / 4)).exp(), base >= small**-0.5
        terms = given["dy"] * (x * quarter * quarter) * quarter
        usual = _window_sums(problem, terms * quarter.where(~is_large, 0), after)
        large = _window_sums(problem, terms * (quarter.where(is_large, 0) / small), after)
        return {"dx": direct - 2 * alpha * beta * (x * usual + x * small * large)}


SOLVERS = (Composed("lrn.composed.fwd", FORWARD), Composed("lrn.composed.bwd", BACKWARD))
