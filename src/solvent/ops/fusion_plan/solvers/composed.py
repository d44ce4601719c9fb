"""Runs a fusion plan's parts one after another, each by the solution that is selected for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import select
from solvent.core.invoker import Invoker, Plan, Tensors
from solvent.core.options import CURRENT, Options, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solver
from solvent.ops.fusion_plan.problem import FORWARD, INPUT, RESULT, FusionProblem
from solvent.ops.fusion_plan.solvers.parts import ONE, partition
from solvent.runtime.device import Device


class Parts:
    """Runs the parts of a problem. Their solutions are selected under the options that held at construction."""

    def __init__(self, problem: FusionProblem, device: Device, fuses: bool) -> None:
        self.parts = partition(problem, fuses)
        self._device, self._settings = device, CURRENT.get()
        self._choices: list[Choice] = []
        self._inputs = [RESULT if key == INPUT else key for key in (*problem.keyed_inputs, *problem.keyed_scalars)]
        self._outputs = list(problem.keyed_outputs)
        # On its own, a bias is added as a tensor that broadcasts.
        self._views = {
            key: spec.shape
            for part in self.parts
            for key, spec in zip(part.inputs, part.problem.inputs, strict=False)
            if key[1] == "bias" and len(spec.shape) > 1
        }
        self._cacheable = False

    def choices(self) -> Sequence[Choice]:
        """The selected solution of each part."""
        if not self._cacheable:  # they are not made yet, or a graph capture put off a check
            settings = _for_parts(self._settings)
            self._choices = [select(part.problem, self._device, settings) for part in self.parts]
            self._cacheable = all(choice.cacheable for choice in self._choices)
        return self._choices

    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
        values: dict[Any, Any] = dict(zip(self._inputs, inputs, strict=True))
        values[ONE] = 1.0
        for key, shape in self._views.items():
            values[key] = values[key].view(shape)
        for part, choice in zip(self.parts, self.choices(), strict=True):
            values.update(zip(part.outputs, choice.run([values[key] for key in part.inputs]), strict=True))
        return [values[key] for key in self._outputs]


def _for_parts(settings: Options) -> Options:
    """The parts' options. A call is logged and checked once, as a whole, and tuning a plan has tuned its parts."""
    settings = resolved(settings)._replace(log_calls=False, check_numerics="off")
    is_tuned = settings.find_enforce in ("search", "search_update")
    return settings._replace(find_mode="fast", find_enforce="none") if is_tuned else settings


class Composed(Solver[FusionProblem]):
    allocates_outputs = True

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

    def error_allowance(self, problem: FusionProblem) -> float:
        """The allowance is not 0, as a vendor's part need not repeat bit for bit. The reference covers the rest."""
        return torch.finfo(torch.float64).eps

    def plan(self, problem: FusionProblem, device: Device, config: Config) -> Plan:
        return Plan(Parts(problem, device, self._fuses))

    def build(
        self, problem: FusionProblem, device: Device, config: Config | None = None, plan: Plan | None = None
    ) -> Invoker:
        invoker = super().build(problem, device, config, plan)
        assert isinstance(invoker.run, Parts)
        invoker.run.choices()
        return invoker


SOLVERS = (Composed("chain.fused.fwd", fuses=True), Composed("chain.unfused.fwd", fuses=False))
