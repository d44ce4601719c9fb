"""The solver that runs a primitive's formula in PyTorch's operators, a piece at a time. It runs on any device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.core.workspace import Workspace
from solvent.framework.memory_format import memory_order
from solvent.framework.named_problem import Given
from solvent.framework.pieces import Piece, crop, piece_bytes, piece_shape, pieces
from solvent.framework.problem import F
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import no_autocast

Results = Mapping[str, Tensor]


class Composition(Solver[F]):
    @abstractmethod
    def formula(self, problem: F, given: Given) -> Results:
        """The outputs, from inputs in their logical shapes and the accumulator's type. No input may be changed.

        Autograd must be able to follow it, as it also gives the higher derivatives. `given` says whether it
        `is_recorded`, and which `piece` of the tensors these are.
        """

    def preference(self, problem: F, device: Device) -> float:
        return 0.2

    def differentiably(self, problem: F, given: Given) -> Results:
        """Runs the formula on whole tensors, for autograd to record."""
        with no_autocast():
            results = self._piece(
                problem, _in_logical_shapes(problem, given), (slice(0, None),) * len(problem.logical_shape), True
            )
        return {
            name: result.expand(problem.logical_specs[name].shape).reshape(spec.shape).to(spec.dtype)
            for name, spec in (problem.named_inputs | problem.named_outputs).items()
            if (result := results.get(name)) is not None
        }

    def plan(self, problem: F, device: Device, config: Config) -> Plan:
        wide, shape, workspace = acc_dtype(problem.x.dtype), problem.logical_shape, Workspace()
        sizes, limit = problem.batch_sizes(piece_bytes(device) // wide.itemsize)
        order = [dim for dim in memory_order(shape, problem.logical_spec("x", problem.x)) if dim in problem.batch_dims]
        lengths = piece_shape(sizes, order, limit)
        sums = {
            n: workspace.reserve(wide, problem.logical_specs[n].numel)
            for n in problem.named_outputs
            if problem.is_summed(n)
        }
        names = [*problem.named_inputs, *problem.scalars, *problem.named_outputs]
        written = [*problem.named_outputs, *(names[i] for i in problem.updated)]

        def run(inputs: Tensors, outputs: Tensors, scratch: Tensor) -> None:
            with below_autograd():
                tensors = _in_logical_shapes(problem, dict(zip(names, (*inputs, *outputs), strict=True)))
                given = {name: item for name, item in tensors.items() if name not in problem.named_outputs}
                totals = {name: region.of(scratch).zero_().view(tensors[name].shape) for name, region in sums.items()}
                for piece in pieces(shape, lengths, order):
                    results = self._piece(problem, given, piece, False)
                    for name in written:
                        if name in totals:
                            crop(totals[name], piece).add_(results[name])
                        else:
                            crop(tensors[name], piece).copy_(results[name])
                for name, total in totals.items():
                    tensors[name].copy_(total)

        return Plan(run, workspace.size)

    def _piece(self, problem: F, given: Given, piece: Piece, is_recorded: bool) -> Results:
        def part(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            return crop(item, piece).to(acc_dtype(problem.x.dtype) if item.is_floating_point() else item.dtype)

        return self.formula(
            problem, {name: part(item) for name, item in given.items()} | {"piece": piece, "is_recorded": is_recorded}
        )


def blend(result: Tensor, given: Given) -> Tensor:
    return torch.add(result * given["alpha"], given["old"], alpha=given["beta"]) if "old" in given else result


def _in_logical_shapes(problem: F, given: Given) -> Given:
    specs = problem.logical_specs
    return {name: item.view(specs[name].shape) if name in specs else item for name, item in given.items()}
