"""What the solvers share: a stack's layers, and the GEMMs over all rows before and after a layer's recurrence."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.framework.kernel_solver import Launches
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import FORWARD, RnnProblem, padded
from solvent.runtime import indexing
from solvent.runtime.blas import Gemm, Matrix
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.launch import Launch, picker

Work = Callable[[Given, Any], None]
"""Takes one layer's tensors by name, such as `w_hh[0]`, and the workspace."""


class Steps(NamedTuple):
    """The plan of one layer."""

    works: Sequence[Work]
    workspace_bytes: int = 0
    launches: Sequence[Launch] = ()

    @classmethod
    def of(cls, problem: RnnProblem, launches: Launches) -> Steps:
        plan, count = launches.plan(), len(problem.inputs)

        def work(given: Given, workspace: Any) -> None:
            tensors = list(given.values())
            plan.run(tensors[:count], tensors[count:], workspace)

        return cls([work], plan.workspace_bytes, plan.launches)

    def between(self, before: Sequence[Work], after: Sequence[Work]) -> Steps:
        return self._replace(works=[*before, *self.works, *after])


def in_pytorch(work: Work) -> Work:
    """Marks a work that gives inputs to PyTorch's operators. The others are spared these contexts' time."""

    def unrecorded(given: Given, workspace: Any) -> None:
        with torch.no_grad(), below_autograd():
            work(given, workspace)

    return unrecorded


def is_wide(problem: RnnProblem) -> bool:
    """Whether indices need 64 bits. No tensor of a solver's own has rows that are longer than the padded ones."""
    return indexing.is_wide(problem.sides * problem.rows * padded(max(problem.state_size, problem.saved_size)))


def rows_of(problem: RnnProblem, name: str, side: int = 0, columns: int = 0) -> Matrix:
    """One of the problem's tensors as a matrix: one side's rows if it has several, or their first `columns`."""
    spec = problem.named_inputs.get(name) or problem.named_outputs[name]
    pitch = spec.shape[-1]
    rows = spec.numel // pitch // (1 if name in ("x", "dx") or "[" in name else problem.sides)
    return Matrix(rows, columns or pitch, pitch, side * rows * pitch)


def product(problem: RnnProblem, device: Device, names: Sequence[str], *matrices: Matrix, adds: bool = False) -> Work:
    """The GEMM of the first two named tensors, into the third."""
    gemm, (a, b, out) = Gemm(device, problem.dtype, problem.tf32, matrices[0], matrices[1], matrices[2], adds), names
    return lambda given, workspace: gemm(given[a], given[b], given[out])


class ByLayer(Solver[RnnProblem]):
    """A solver that plans a stack's layers one by one. They share the workspace."""

    @abstractmethod
    def plan_layer(self, problem: RnnProblem, device: Device, config: Any) -> Steps: ...

    def plan(self, problem: RnnProblem, device: Device, config: Any) -> Plan:
        plans = {layer: self.plan_layer(layer, device, config) for layer in dict.fromkeys(problem.each_layer)}
        places, layers = {name: i for i, name in enumerate(problem.named_inputs | problem.named_outputs)}, []
        for number in problem.layer_order:
            names = [*(layer := problem.each_layer[number]).named_inputs, *layer.named_outputs]
            pick = picker([places[problem.name_in_stack(name, number)] for name in names])
            layers.append((plans[layer].works, names, pick))

        def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
            for works, names, pick in layers:
                given = dict(zip(names, pick((*inputs, *outputs)), strict=True))
                for work in works:
                    work(given, workspace)

        launches = [launch for each in plans.values() for launch in each.launches]
        return Plan(run, max(each.workspace_bytes for each in plans.values()), launches)


class Recurrence(ByLayer):
    """A solver of `fwd` or `bwd`, which plans only the loop over time.

    Before that of `fwd`, the gates' blocks of `saved` hold the products with `w_ih`, without a bias.
    """

    @abstractmethod
    def loop(self, problem: RnnProblem, device: Device, config: Any) -> Steps: ...

    def plan_layer(self, problem: RnnProblem, device: Device, config: Any) -> Steps:
        loop = self.loop(problem, device, config)
        if problem.direction == FORWARD:
            return loop.between(_input_products(problem, device), [])
        return loop.between(_padding(problem), [] if problem.constant_input else _input_gradient(problem, device))


def _padding(problem: RnnProblem) -> list[Work]:
    def zeroing(name: str, size: int) -> Work:
        def work(given: Given, workspace: Any) -> None:
            given[name][..., size:].zero_()

        return work

    sizes = {"dprojected": problem.projection, "dgates": problem.gate_size, "drecurrent": problem.gate_size}
    return [zeroing(name, n) for name, n in sizes.items() if name in problem.named_outputs and padded(n) > n]


def _input_products(problem: RnnProblem, device: Device) -> list[Work]:
    def of_side(side: int) -> Work:
        w_ih, gates = f"w_ih[{side}]", rows_of(problem, "saved", side, problem.gate_size)
        operands = rows_of(problem, "x"), rows_of(problem, w_ih).transposed()
        return product(problem, device, ("x", w_ih, "saved"), *operands, gates)

    @in_pytorch
    def repeat(given: Given, workspace: Any) -> None:
        gates = given["saved"][..., : problem.gate_size].unflatten(2, (-1, problem.hidden))
        gates.copy_(given["x"].view(problem.rows, 1, -1))

    return [repeat] if problem.skips_input else list(map(of_side, range(problem.sides)))


def _input_gradient(problem: RnnProblem, device: Device) -> list[Work]:
    def of_side(side: int) -> Work:
        w_ih, dgates = f"w_ih[{side}]", rows_of(problem, "dgates", side, problem.gate_size)
        matrices = dgates, rows_of(problem, w_ih), rows_of(problem, "dx")
        return product(problem, device, ("dgates", w_ih, "dx"), *matrices, adds=bool(side))

    @in_pytorch
    def add_up(given: Given, workspace: Any) -> None:
        dgates = given["dgates"][..., : problem.gate_size].unflatten(2, (-1, problem.hidden))
        given["dx"].view(problem.rows, -1).copy_(dgates.sum((0, 2), dtype=acc_dtype(problem.dtype)))

    return [add_up] if problem.skips_input else list(map(of_side, range(problem.sides)))
