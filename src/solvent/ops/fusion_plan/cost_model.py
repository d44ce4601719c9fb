"""Says which fusion plans are similar, so that one's records can guide the choice for another."""

from __future__ import annotations

import math
from collections.abc import Sequence

from solvent.core.cost_model import CostModel
from solvent.ops.fusion_plan.problem import FusionProblem


class FusionCosts(CostModel[FusionProblem]):
    def kind(self, problem: FusionProblem) -> str:
        return " ".join([super().kind(problem), *(operator.word for operator in problem.operators)])

    def position(self, problem: FusionProblem) -> Sequence[float]:
        return *super().position(problem), math.log2(problem.flops / problem.bytes)


MODEL = FusionCosts()
