"""The solvers that run a layer's loop over time in one persistent kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from solvent.framework.kernel_solver import Launches
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import BACKWARD, FORWARD, RnnProblem
from solvent.ops.rnn.solvers import cells, stepping
from solvent.ops.rnn.solvers.instructions import STRIP_ROWS
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, is_wide
from solvent.ops.rnn.solvers.persistent_kernel import Tile, rnn_persistent
from solvent.ops.rnn.solvers.splits import WARPS, LayerShape, Split, best_splits, why_not_resident
from solvent.runtime.blas import Matrix
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.launch import Fixed


class Persistent(Recurrence):
    def refusal(self, problem: RnnProblem, device: Device) -> str | None:
        return why_not_resident(problem, device)

    def configs(self, problem: RnnProblem, device: Device) -> list[Split]:
        return best_splits(LayerShape.of(problem, device))[:2]

    def search_space(self, problem: RnnProblem, device: Device) -> Iterable[Split]:
        splits = best_splits(LayerShape.of(problem, device))
        return [replace(split, pause=pause) for split in splits for pause in (100, 200, 350, 500)]

    def preference(self, problem: RnnProblem, device: Device) -> float:
        """A large batch of a large layer is quicker in GEMMs, whose tiles load less for each product."""
        layer = LayerShape.of(problem, device)
        config = best_splits(layer)[0]
        microseconds = layer.tiles_of_group(config, problem.batch) * layer.tile_microseconds(config)
        return 0.9 if microseconds < stepping.step_microseconds(problem) else 0.5

    def loop(self, problem: RnnProblem, device: Device, config: Split) -> Steps:
        launches, layer, names = Launches(problem, device), LayerShape.of(problem, device), cells.Tensors.names(problem)
        tile, groups = (
            layer.tile(config),
            ceil_div(problem.batch, STRIP_ROWS * layer.tiles_of_group(config, problem.batch)),
        )
        exchanged = Matrix(problem.sides * problem.rows, tile.DEPTH, tile.PITCH)
        if layer.is_forward:
            launches.scratch(names.exchanged, problem.dtype, exchanged.rows * exchanged.pitch)
        if count := cells.state_elements(problem):
            launches.scratch("state", torch.float32, count)
        launches.launch(
            rnn_persistent,
            problem.sides * groups * layer.programs(config),
            [names, *(cells.of_both_sides(problem, name) for name in ("w_hh", "b_ih", "b_hh"))],
            {
                "sizes": cells.Sizes.of(problem),
                "groups": groups,
                "pause": config.pause,
                "cell": cells.Cell.of(problem),
                "tile": Tile(*map(Fixed, tile)),
            },
            wide=is_wide(problem),
            warps=WARPS,
            cooperative=True,
        )
        integers = torch.int16 if layer.itemsize == 2 else torch.int32

        def mark_as_unwritten(given: Given, workspace: Any) -> None:
            """In `fwd` the exchanged rows are the start of the workspace, and their padding is not yet zero."""
            if tile.PITCH == tile.DEPTH:
                given.get(names.exchanged, workspace).view(torch.int32).fill_(-1)
                return
            memory = given.get(names.exchanged, workspace).view(integers)
            exchanged.of(memory).fill_(-1)
            if layer.is_forward:
                exchanged._replace(columns=tile.PITCH - tile.DEPTH, offset=tile.DEPTH).of(memory).zero_()

        return Steps.of(problem, launches).between([mark_as_unwritten], [])


SOLVERS = (Persistent("rnn.persistent.fwd", FORWARD), Persistent("rnn.persistent.bwd", BACKWARD))
