"""The one path from a problem to a Hopper instance: list, look up, check and build."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.core.tensor_spec import DTYPE_NAMES
from solvent.core.workspace import Workspace
from solvent.errors import NotApplicableError
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.hopper import data, times, weights
from solvent.ops.conv.solvers.hopper.instance import Fit, Instance
from solvent.ops.conv.solvers.hopper.staging import Staged, stage, stage_planar
from solvent.ops.conv.solvers.hopper.thin import stage_thin
from solvent.runtime import hopper
from solvent.runtime.device import Device
from solvent.runtime.indexing import is_wide

_FOUND, _TUNED, _TUNED_MARGIN = 4, 10, 1.3
"""How many instances Find times, and tuning; and how far behind the best estimate those may be."""


class HopperSolver(Solver[ConvProblem]):
    """Runs any instance of a family, on operands as `stage` prepares them."""

    def __init__(
        self,
        id: str,
        direction: str,
        instances: Sequence[Instance],
        stage: Callable[[ConvProblem, Device], Staged | str],
    ) -> None:
        super().__init__(id, direction)
        self.instances = {str(instance): instance for instance in instances}
        self._staged = functools.lru_cache(64)(stage)
        self._listed = functools.lru_cache(64)(self._list)

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := hopper.why_unavailable(device):
            return reason
        takes_tf32 = self.direction != BACKWARD_WEIGHTS
        if problem.dtype.itemsize != 2 and not (problem.tf32 and takes_tf32):
            kind = "tf32" if problem.tf32 else DTYPE_NAMES[problem.dtype]
            return f"has no {kind} instance"
        if is_wide(operands.reach(problem)):
            return "has no instance with 64-bit indices"
        if isinstance(staged := self._staged(problem, device), str):
            return staged
        if is_wide(staged.workspace_bytes // problem.dtype.itemsize):
            return "has no instance with 64-bit indices"
        if not any(isinstance(instance.fit(staged, device), Fit) for instance in self.instances.values()):
            return f"no instance fits: {self._fit(problem, device, next(iter(self.instances.values())))}"
        return None

    def configs(self, problem: ConvProblem, device: Device) -> list[Instance]:
        return self._promising(problem, device)[:_FOUND]

    def search_space(self, problem: ConvProblem, device: Device) -> list[Instance]:
        return self._promising(problem, device)[_FOUND:]

    def all_configs(self, problem: ConvProblem, device: Device) -> dict[str, Config]:
        """Every valid instance, so that a stored id outlives a change to the estimates."""
        return {name: self.instances[name] for name in self._listed(problem, device)}

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.4

    def seconds(self, problem: ConvProblem, device: Device, instance: Instance) -> float:
        """A rough time, copies included."""
        staged = self._staged(problem, device)
        assert isinstance(staged, Staged)
        copies = [copy.spec.span * problem.dtype.itemsize for copy in staged.operands if copy.launch]
        return self._listed(problem, device)[str(instance)] + sum(map(times.copying, copies))

    def plan(self, problem: ConvProblem, device: Device, config: Instance) -> Plan:
        staged, fit = self._staged(problem, device), self._fit(problem, device, config)
        if isinstance(staged, str) or isinstance(fit, str):
            raise NotApplicableError(f"{self.id} cannot run {config} on '{problem}': {fit}")
        workspace = Workspace()
        workspace.size = staged.workspace_bytes
        plan = fit.plan(workspace, problem.outputs[0])
        copies = [(i, copy.launch) for i, copy in enumerate(staged.operands) if copy.launch][::-1]
        if not copies:
            return plan
        product = plan.run

        def run(inputs: Tensors, outputs: Tensors, scratch: Any) -> None:
            inputs = list(inputs)
            for i, launch in copies:
                launch(inputs[i], scratch)
                inputs[i] = scratch
            product(inputs, outputs, scratch)

        return Plan(run, plan.workspace_bytes, [*(launch for _, launch in copies), *plan.launches])

    def _fit(self, problem: ConvProblem, device: Device, instance: Instance) -> Fit | str:
        staged = self._staged(problem, device)
        return staged if isinstance(staged, str) else instance.fit(staged, device)

    def _list(self, problem: ConvProblem, device: Device) -> dict[str, float]:
        """The rough seconds of each valid instance by its id, the least first."""
        staged = self._staged(problem, device)
        if isinstance(staged, str):
            return {}
        fits = ((name, instance.fit(staged, device)) for name, instance in self.instances.items())
        seconds = [(name, fit.seconds) for name, fit in fits if isinstance(fit, Fit)]
        return dict(sorted(seconds, key=lambda pair: pair[1]))

    def _promising(self, problem: ConvProblem, device: Device) -> list[Instance]:
        best = list(self._listed(problem, device).items())[:_TUNED]
        return [self.instances[name] for name, seconds in best if seconds <= best[0][1] * _TUNED_MARGIN]


SOLVERS = tuple(
    HopperSolver(f"conv.hopper.{prefix}{direction}", direction, family.INSTANCES, staging)
    for prefix, staging in (("", stage), ("planar_", stage_planar), ("thin_", stage_thin))
    for direction, family in ((FORWARD, data), (BACKWARD_DATA, data), (BACKWARD_WEIGHTS, weights))
)
