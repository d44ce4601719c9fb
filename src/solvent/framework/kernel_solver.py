"""The launch list, from which a plan is built by naming tensors, and the base of the solvers that use one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Solver
from solvent.core.workspace import Region, Workspace
from solvent.runtime.device import Device
from solvent.runtime.launch import SCALAR, Launch, Pointer, leaves, map_leaves, picker
from solvent.runtime.tensor_map import TensorMap

P = TypeVar("P", bound=Problem)
_WORKSPACE, _ZERO = -2, -1
"""A call's values are its inputs, scalars and outputs, then the workspace, then a zero for absent scalars."""


class Programs(Protocol):
    """A tiling: how a kernel's work is divided among its programs."""

    programs: int
    warps: int
    wide: bool
    overlaps: bool

    def arguments(self, tensors: Sequence[str]) -> dict[str, Any]:
        """The kernel's arguments that say what each program does."""


@dataclass(slots=True)
class View:
    """A named tensor that a kernel gets as `parameter`: a TMA descriptor, or a pointer with an offset or alignment.

    The offset counts bytes from the start of that tensor, whether it is the problem's or scratch.
    """

    name: str
    parameter: TensorMap | Pointer


class Launches:
    """Collects a plan's launches, in order. They name the tensors, scalars and scratch that they take."""

    def __init__(self, problem: Any, device: Device) -> None:
        self.device, self.workspace = device, Workspace()
        inputs, outputs = problem.named_inputs, problem.named_outputs
        self._specs, self._scalars = inputs | outputs, problem.scalars
        self._positions = {name: i for i, name in enumerate([*inputs, *problem.scalars, *outputs])}
        self._regions: dict[str, Region] = {}
        self._steps: list[tuple[Launch, Callable[[Sequence[Any]], Sequence[Any]]]] = []

    def scratch(self, name: str, dtype: torch.dtype, count: int) -> Region:
        """Reserves `count` elements of the workspace under `name`."""
        self._regions[name] = region = self.workspace.reserve(dtype, count)
        return region

    def launch(
        self,
        kernel: Any,
        programs: int,
        tensors: Sequence[Any],
        arguments: Mapping[str, Any],
        scalars: Sequence[str] = (),
        **options: Any,
    ) -> Launch:
        """Adds a launch. `arguments` and `options` are those of `Launch`.

        `tensors` gives the kernel's first parameters: each is the name of a tensor or of one of the problem's scalars,
        a `View`, or a (named) tuple of these. Any other name, or None, is None in the kernel. `scalars` names the
        parameters after them, and one that the problem lacks is 0.
        """
        pointers = map_leaves(self._parameter, tuple(tensors))
        launch = Launch(kernel, self.device, programs, pointers, arguments, scalars=len(scalars), **options)
        names = [leaf.name if isinstance(leaf, View) else leaf for leaf in leaves(tensors)]
        positions = [_WORKSPACE if name in self._regions else self._positions.get(name, _ZERO) for name in names]
        self._steps.append((launch, picker(positions + [self._positions.get(name, _ZERO) for name in scalars])))
        return launch

    def add(
        self, kernel: Any, grid: Programs, tensors: Sequence[Any], scalars: Sequence[str] = (), /, **more: Any
    ) -> None:
        """Adds a launch whose programs, options and arguments come from a tiling. `more` are further arguments."""
        arguments = grid.arguments(tensors) | more
        self.launch(
            kernel, grid.programs, tensors, arguments, scalars, wide=grid.wide, warps=grid.warps, overlaps=grid.overlaps
        )

    def plan(self) -> Plan:
        steps = self._steps

        def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
            values = (*inputs, *outputs, workspace, 0.0)
            for launch, pick in steps:
                launch(*pick(values))

        return Plan(run, self.workspace.size, [launch for launch, _ in steps])

    def _parameter(self, leaf: Any) -> Any:
        if isinstance(leaf, View):
            region = self._regions.get(leaf.name)
            return replace(leaf.parameter, offset=region.offset + leaf.parameter.offset) if region else leaf.parameter
        if tensor := self._regions.get(leaf) or self._specs.get(leaf):
            return tensor.pointer
        return SCALAR if leaf in self._scalars else None


class Direct(Solver[P]):
    """A solver whose plan is a list of kernel launches."""

    @abstractmethod
    def launch(self, problem: P, config: Any, launches: Launches) -> None:
        """Adds the launches, in order."""

    def refusal(self, problem: P, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: P, device: Device) -> float:
        return 0.6

    def plan(self, problem: P, device: Device, config: Any) -> Plan:
        launches = Launches(problem, device)
        self.launch(problem, config, launches)
        return launches.plan()
