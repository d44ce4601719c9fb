"""The solver that runs a small layer's forward loop in thread block clusters.

There is none for `bwd`, whose rows hold all gates: sending those to every program takes longer than L2 does.
"""

from __future__ import annotations

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Launches
from solvent.ops.rnn.problem import FORWARD, RnnProblem
from solvent.ops.rnn.solvers import cells
from solvent.ops.rnn.solvers.cluster_kernel import rnn_cluster
from solvent.ops.rnn.solvers.instructions import STRIP_ROWS
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, is_wide
from solvent.ops.rnn.solvers.persistent_kernel import Tile
from solvent.ops.rnn.solvers.splits import WARPS, LayerShape, best_splits, why_not_resident
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.launch import Fixed

_UNITS, _MAX_CLUSTER, _ALWAYS_QUICKER = 32, 8, 4


class Cluster(Recurrence):
    def refusal(self, problem: RnnProblem, device: Device) -> str | None:
        if reason := why_not_resident(problem, device):
            return reason
        if not _UNITS < problem.hidden <= _UNITS * _MAX_CLUSTER:
            return f"needs a hidden size from {_UNITS + 1} to {_UNITS * _MAX_CLUSTER}"
        if problem.hidden * problem.dtype.itemsize % 16:
            return "needs a hidden state of whole vectors of 16 bytes"
        return None if best_splits(LayerShape.of(problem, device))[0].units == _UNITS else "needs more SMs"

    def preference(self, problem: RnnProblem, device: Device) -> float:
        """Larger clusters win only at a small batch, which must not decide the kernel."""
        return 0.95 if problem.hidden <= _UNITS * _ALWAYS_QUICKER else 0.45

    def loop(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        launches, layer = Launches(problem, device), LayerShape.of(problem, device)
        tile, size = layer.tile(split := best_splits(layer)[0]), layer.programs(split)
        launches.launch(
            rnn_cluster,
            problem.sides * ceil_div(problem.batch, STRIP_ROWS) * size,
            [cells.Tensors.names(problem), *(cells.of_both_sides(problem, name) for name in ("w_hh", "b_ih", "b_hh"))],
            {"sizes": cells.Sizes.of(problem), "cell": cells.Cell.of(problem), "tile": Tile(*map(Fixed, tile))},
            wide=is_wide(problem),
            warps=WARPS,
            cluster=size,
        )
        return Steps.of(problem, launches)


SOLVERS = (Cluster("rnn.persistent.cluster", FORWARD),)
