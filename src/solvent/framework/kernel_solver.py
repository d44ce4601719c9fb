"""The base of the solvers that launch kernels on a `OpProblem`'s tensors."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Workspace
from solvent.framework.problem import F, OpProblem
from solvent.runtime.device import Device
from solvent.runtime.launch import Launch


class Programs(Protocol):
    programs: int
    warps: int
    wide: bool
    overlaps: bool

    def arguments(self, tensors: Sequence[str]) -> dict[str, Any]:
        """Those of the kernel's arguments that say what each program does."""


class Launches:
    """Collects launches that name their tensors and scalars."""

    def __init__(self, problem: OpProblem, device: Device) -> None:
        self.device, self._workspace = device, Workspace()
        self._pointers = {name: spec.pointer for name, spec in problem.logical_specs.items()}
        # After these come the workspace, and a zero for absent scalars.
        self._places = {
            name: i for i, name in enumerate([*problem.named_inputs, *problem.scalars, *problem.named_outputs])
        }
        self._steps: list[tuple[Launch, Any]] = []

    def scratch(self, name: str, dtype: torch.dtype, count: int) -> None:
        self._pointers[name] = self._workspace.reserve(dtype, count).pointer

    def add(
        self, kernel: Any, grid: Programs, tensors: Sequence[str], scalars: Sequence[str] = (), /, **more: Any
    ) -> None:
        """A tensor that is neither the problem's nor scratch is None in the kernel."""
        launch = Launch(
            kernel,
            self.device,
            grid.programs,
            [self._pointers.get(name) for name in tensors],
            grid.arguments(tensors) | more,
            scalars=len(scalars),
            wide=grid.wide,
            warps=grid.warps,
            overlaps=grid.overlaps,
        )
        places = [self._places.get(name, -2) for name in tensors] + [self._places.get(name, -1) for name in scalars]
        self._steps.append((launch, operator.itemgetter(*places)))

    def plan(self) -> Plan:
        steps = self._steps

        def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
            everything = (*inputs, *outputs, workspace, 0.0)
            for launch, pick in steps:
                launch(*pick(everything))

        return Plan(run, self._workspace.size, [launch for launch, _ in steps])


class Direct(Solver[F]):
    @abstractmethod
    def launch(self, problem: F, config: Any, launches: Launches) -> None:
        """Adds the launches, in order."""

    def refusal(self, problem: F, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: F, device: Device) -> float:
        return 0.6

    def plan(self, problem: F, device: Device, config: Any) -> Plan:
        launches = Launches(problem, device)
        self.launch(problem, config, launches)
        return launches.plan()
