"""Which chains say anything about each other."""

from __future__ import annotations

import math
from collections.abc import Sequence

from solvent.core.cost_model import CostModel
from solvent.ops.fusion_plan.problem import ChainProblem


class ChainCosts(CostModel[ChainProblem]):
    def kind(self, problem: ChainProblem) -> str:
        return " ".join([super().kind(problem), *(operator.word for operator in problem.operators)])

    def position(self, problem: ChainProblem) -> Sequence[float]:
        return *super().position(problem), math.log2(problem.flops / problem.bytes)


MODEL = ChainCosts()
