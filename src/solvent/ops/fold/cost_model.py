"""Which fold and unfold problems are alike."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from solvent.core.cost_model import CostModel
from solvent.ops.fold.problem import FoldProblem


class FoldCostModel(CostModel[FoldProblem]):
    def position(self, problem: FoldProblem) -> Sequence[float]:
        """The problem's size, its taps, and the last axis's stride, which decides which tile reads well."""
        windows = problem.windows
        return math.log2(problem.bytes) / 2, math.log2(windows.taps), 3 * math.log2(windows.stride[-1])

    def layer(self, problem: FoldProblem) -> Hashable:
        windows = problem.windows
        return self.kind(problem), windows.kernel, windows.stride, windows.dilation


MODEL = FoldCostModel()
