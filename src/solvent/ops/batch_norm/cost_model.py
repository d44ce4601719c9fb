"""Which batch norm problems are alike, and what a tiling costs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from solvent.core.cost_model import CostModel, Timer
from solvent.core.solver import Config, Solver
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, BatchNormProblem
from solvent.ops.batch_norm.solvers.layout import BatchNormTiling
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

_WARP_SECONDS = {FORWARD: 0.17e-6, BACKWARD: 0.11e-6, INFERENCE: 0.04e-6}
"""What a warp costs its SM, however few samples it has."""


class BatchNormCostModel(CostModel[BatchNormProblem]):
    def kind(self, problem: BatchNormProblem) -> str:
        fusion = bool(problem.activation), bool(problem.residual or problem.y)
        data = f"{problem.x.dtype.itemsize} {problem.has_adjacent_channels}"
        return f"{problem.direction} {data} {fusion} {problem.is_frozen} {problem.stage or ''}".rstrip()

    def position(self, problem: BatchNormProblem) -> Sequence[float]:
        """The problem's sizes, and its vector width, which follows from the length of the contiguous axis."""
        run = problem.channels if problem.has_adjacent_channels else problem.samples // problem.x.shape[0]
        return math.log2(problem.samples), math.log2(problem.channels), math.log2(math.gcd(run, 8))

    def layer(self, problem: BatchNormProblem) -> Hashable:
        return self.kind(problem), problem.channels, problem.activation

    def timer(self, problem: BatchNormProblem, solver: Solver[Any], device: Device) -> Timer:
        moving = super().timer(problem, solver, device)
        each = _WARP_SECONDS[INFERENCE if problem.only_streams else problem.direction]

        def seconds(config: Config) -> float:
            warps = (
                config.warps * ceil_div(problem.channels, config.channels) if isinstance(config, BatchNormTiling) else 0
            )
            return math.hypot(moving(config), warps * each / device.num_sms)

        return seconds


MODEL = BatchNormCostModel()
