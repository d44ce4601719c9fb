"""What all solvers of a layer share: the GEMMs over all rows at once, before and after the recurrence."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.framework.kernel_solver import Launches
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import FORWARD, WEIGHTS, RnnProblem, padded
from solvent.runtime import indexing
from solvent.runtime.blas import Gemm
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.launch import Launch, picker

Work = Callable[[Given, Any], None]
"""Takes a problem's tensors by name, such as `w_hh[0]`, and the workspace."""


class Steps(NamedTuple):
    """A plan whose `run` takes one layer's tensors by name."""

    run: Work
    workspace_bytes: int = 0
    launches: Sequence[Launch] = ()


def listed(problem: RnnProblem, launches: Launches) -> Steps:
    plan, count = launches.plan(), len(problem.inputs)

    def run(given: Given, workspace: Any) -> None:
        tensors = list(given.values())
        plan.run(tensors[:count], tensors[count:], workspace)

    return Steps(run, plan.workspace_bytes, plan.launches)


def is_wide(problem: RnnProblem) -> bool:
    return indexing.is_wide(*(spec.numel for spec in problem.inputs + problem.outputs))


class ByLayer(Solver[RnnProblem]):
    """A solver that plans a stack's layers one by one. They share the workspace."""

    @abstractmethod
    def plan_layer(self, problem: RnnProblem, device: Device, config: Any) -> Steps: ...

    def plan(self, problem: RnnProblem, device: Device, config: Any) -> Plan:
        plans = {layer: self.plan_layer(layer, device, config) for layer in dict.fromkeys(problem.each_layer)}
        places, layers = {name: i for i, name in enumerate(problem.named_inputs | problem.named_outputs)}, []
        for number in problem.layer_order:
            names = [*(layer := problem.each_layer[number]).named_inputs, *layer.named_outputs]
            layers.append((plans[layer].run, names, picker([places[problem.name_in_stack(n, number)] for n in names])))

        def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
            with torch.no_grad(), below_autograd():
                for work, names, pick in layers:
                    work(dict(zip(names, pick((*inputs, *outputs)), strict=True)), workspace)

        launches = [launch for each in plans.values() for launch in each.launches]
        return Plan(run, max(each.workspace_bytes for each in plans.values()), launches)


class Recurrence(ByLayer):
    """A solver of `fwd` or `bwd`, which plans only the loop over time.

    Before that of `fwd`, the gates' blocks of `saved` hold the products with `w_ih`, without a bias.
    """

    @abstractmethod
    def loop(self, problem: RnnProblem, device: Device, config: Any) -> Steps: ...

    def plan_layer(self, problem: RnnProblem, device: Device, config: Any) -> Steps:
        loop, multiply = self.loop(problem, device, config), Gemm(device, problem.dtype, problem.tf32)
        state, gates, is_forward = problem.state_size, problem.gate_size, problem.direction == FORWARD
        used = {"previous": state, "dprojected": state, "dgates": gates, "drecurrent": gates}
        used = {name: size for name, size in used.items() if name in problem.named_outputs and padded(size) > size}

        def work(given: Given, workspace: Any) -> None:
            for name, size in used.items():
                given[name][..., size:].zero_()
            if is_forward:
                _project_input(problem, given, multiply)
            loop.run(given, workspace)
            if not (is_forward or problem.constant_input):
                _input_gradient(problem, given, multiply)

        return loop._replace(run=work)


def _project_input(problem: RnnProblem, given: Given, multiply: Gemm) -> None:
    x = given["x"].view(problem.rows, -1)
    for side, gates in enumerate(given["saved"][..., : problem.gate_size]):
        if problem.skips_input:
            gates.unflatten(1, (-1, problem.hidden)).copy_(x[:, None])
        else:
            multiply(x, given[f"w_ih[{side}]"].T, gates)


def _input_gradient(problem: RnnProblem, given: Given, multiply: Gemm) -> None:
    dx, dgates = given["dx"].view(problem.rows, -1), given["dgates"][..., : problem.gate_size]
    if problem.skips_input:
        dx.copy_(dgates.unflatten(2, (-1, problem.hidden)).sum((0, 2), dtype=acc_dtype(dx.dtype)))
        return
    for side, each in enumerate(dgates):
        multiply(each, given[f"w_ih[{side}]"], dx, bool(side))


class WeightGradients(ByLayer):
    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.5

    def plan_layer(self, problem: RnnProblem, device: Device, config: Config) -> Steps:
        multiply, size = Gemm(device, problem.dtype, problem.tf32), problem.gate_size

        def work(given: Given, workspace: None) -> None:
            for side in range(problem.sides):
                dgates = drecurrent = given["dgates"][side, :, :size]
                if problem.cell == "gru":
                    drecurrent = given["drecurrent"][side, :, :size]
                previous = given["previous"][side, :, : problem.state_size]
                multiply(drecurrent.T, previous, given[f"dw_hh[{side}]"])
                if not problem.skips_input:
                    multiply(dgates.T, given["x"].view(problem.rows, -1), given[f"dw_ih[{side}]"])
                if problem.projection:
                    dprojected = given["dprojected"][side, :, : problem.projection]
                    multiply(dprojected.T, given["saved"][side, :, -problem.hidden :], given[f"dw_hr[{side}]"])
                if problem.bias:
                    db_ih, db_hh = torch.sum(dgates, 0, out=given[f"db_ih[{side}]"]), given[f"db_hh[{side}]"]
                    if drecurrent is dgates:
                        db_hh.copy_(db_ih)
                    else:
                        torch.sum(drecurrent, 0, out=db_hh)

        return Steps(work)


SOLVERS = (WeightGradients("rnn.gemm.wrw", WEIGHTS),)
