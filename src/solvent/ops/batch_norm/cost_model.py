"""Which batch norm problems are alike."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from solvent.core.cost_model import CostModel
from solvent.ops.batch_norm.problem import BatchNormProblem


class BatchNormCostModel(CostModel[BatchNormProblem]):
    def kind(self, problem: BatchNormProblem) -> str:
        fusion = bool(problem.activation), bool(problem.residual or problem.y)
        data = f"{problem.x.dtype.itemsize} {problem.has_adjacent_channels}"
        return f"{problem.direction} {data} {fusion} {problem.is_frozen}"

    def position(self, problem: BatchNormProblem) -> Sequence[float]:
        """In channels first, the image's size decides how wide a load can be."""
        width = 8 if problem.channels_last else math.gcd(problem.samples // problem.x.shape[0], 8)
        return math.log2(problem.samples), math.log2(problem.channels), math.log2(width)

    def layer(self, problem: BatchNormProblem) -> Hashable:
        return self.kind(problem), problem.channels, problem.activation


MODEL = BatchNormCostModel()
