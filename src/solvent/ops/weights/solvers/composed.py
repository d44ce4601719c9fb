"""Prepares weights one by one, in PyTorch's operators. It runs on any device."""

from __future__ import annotations

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.weights.formula import results
from solvent.ops.weights.problem import WeightsProblem
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import no_autocast


class ComposedWeights(Solver[WeightsProblem]):
    def preference(self, problem: WeightsProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: WeightsProblem, device: Device, config: Config) -> Plan:
        count = len(problem.w)

        def run(inputs: Tensors, outputs: Tensors, workspace: None) -> None:
            given = problem.by_name(inputs)
            with below_autograd(), no_autocast():
                for i in range(count):
                    found = results(problem.factor, **{name: tensors[i] for name, tensors in given.items()})
                    for output, result in zip(outputs[i::count], found, strict=True):
                        output.copy_(result)

        return Plan(run)


SOLVERS = (ComposedWeights("weights.composed.fwd", FORWARD), ComposedWeights("weights.composed.bwd", BACKWARD))
