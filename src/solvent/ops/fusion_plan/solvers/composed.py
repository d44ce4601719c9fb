"""Runs a fusion plan's parts one after another, each by the solution that is selected for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Config
from solvent.framework.parts import Delegating, Selections
from solvent.ops.fusion_plan.problem import FORWARD, INPUT, RESULT, FusionProblem
from solvent.ops.fusion_plan.solvers.parts import ONE, partition
from solvent.runtime.device import Device


class Parts(Selections):
    """Runs the parts of a problem."""

    def __init__(self, problem: FusionProblem, device: Device, fuses: bool) -> None:
        self.parts = partition(problem, fuses)
        super().__init__([part.problem for part in self.parts], device)
        self._inputs = [RESULT if key == INPUT else key for key in (*problem.keyed_inputs, *problem.keyed_scalars)]
        self._outputs = list(problem.keyed_outputs)
        # On its own, a bias is added as a tensor that broadcasts.
        self._views = {
            key: spec.shape
            for part in self.parts
            for key, spec in zip(part.inputs, part.problem.inputs, strict=False)
            if key[1] == "bias" and len(spec.shape) > 1
        }

    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
        values: dict[Any, Any] = dict(zip(self._inputs, inputs, strict=True))
        values[ONE] = 1.0
        for key, shape in self._views.items():
            values[key] = values[key].view(shape)
        for part, choice in zip(self.parts, self.choices(), strict=True):
            values.update(zip(part.outputs, choice.run([values[key] for key in part.inputs]), strict=True))
        return [values[key] for key in self._outputs]


class Composed(Delegating[FusionProblem]):
    def __init__(self, id: str, fuses: bool) -> None:
        super().__init__(id, FORWARD)
        self._fuses = fuses

    def refusal(self, problem: FusionProblem, device: Device) -> str | None:
        if self._fuses and all(len(part.nodes) == 1 for part in partition(problem, fuses=True)):
            return "no kernel fuses any of these operators"
        return None

    def preference(self, problem: FusionProblem, device: Device) -> float:
        return 0.8 if self._fuses else 0.2

    def parts(self, problem: FusionProblem) -> Sequence[Problem]:
        return [part.problem for part in partition(problem, self._fuses)]

    def plan(self, problem: FusionProblem, device: Device, config: Config) -> Plan:
        return Plan(Parts(problem, device, self._fuses))


SOLVERS = (Composed("chain.fused.fwd", fuses=True), Composed("chain.unfused.fwd", fuses=False))
