"""Tap sums as a sliding sum along each axis, in PyTorch's operators."""

from __future__ import annotations

import torch.nn.functional as F

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.tap_sum.problem import TapSumProblem


class Composed(Composition[TapSumProblem]):
    def formula(self, problem: TapSumProblem, given: Given) -> Results:
        is_forward = problem.direction == FORWARD
        values = given["x" if is_forward else "dy"]
        if is_forward:
            values = F.pad(values, [factor - 1 for factor in reversed(problem.factors) for _ in range(2)])
        for dim, factor in enumerate(problem.factors, 2):
            values = values.unfold(dim, factor, 1).sum(-1).flip(dim)
        return {"y" if is_forward else "dx": values.transpose(0, 1) / problem.divisor}


SOLVERS = (Composed("tap_sum.composed.fwd", FORWARD), Composed("tap_sum.composed.bwd", BACKWARD))
