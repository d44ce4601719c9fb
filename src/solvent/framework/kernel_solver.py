"""The launch list, from which a plan is built by naming tensors, and the base of the solvers that use one."""

from __future__ import annotations

import collections
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Region, Workspace
from solvent.framework.named_problem import NamedProblem
from solvent.runtime.device import Device
from solvent.runtime.launch import SCALAR, Launch, PerCall, Pointer, map_leaves, picker
from solvent.runtime.tensor_map import TensorMap
from solvent.runtime.torch_internals import current_raw_stream, is_stream_capturing

P = TypeVar("P", bound=NamedProblem)
_WORKSPACE = "<workspace>"


class Programs(Protocol):
    """A tiling: how a kernel's work is divided among its programs."""

    programs: int
    warps: int
    wide: bool
    overlaps: bool

    def arguments(self, tensors: Sequence[str]) -> dict[str, Any]:
        """The kernel's arguments that say what each program does."""


@dataclass(slots=True, unsafe_hash=True)
class View:
    """A named tensor that a kernel gets as `parameter`: a TMA descriptor, or a pointer with an offset or alignment.

    The offset counts bytes from the start of that tensor, whether it is the problem's or scratch.
    """

    name: str
    parameter: TensorMap | Pointer


class RepeatedInputs(list[Any]):
    """An invoker's inputs from a caller who keeps the workspace between calls, so that setup launches run once."""

    __slots__ = ("fixed", "workspaces")
    fixed: int
    """How many leading inputs have had the same address in every call that was given this `workspaces`."""
    workspaces: dict[Any, torch.Tensor]
    """The caller starts it empty, and plans fill it."""


class Launches:
    """Collects a plan's launches, in order. They name the tensors, scalars and scratch that they take.

    A list can start as a copy of `after`, whose launches and scratch were planned earlier.
    """

    def __init__(self, problem: NamedProblem, device: Device, after: Launches | None = None) -> None:
        self._problem, self.device, self.workspace = problem, device, Workspace()
        self._specs = problem.named_inputs | problem.named_outputs
        self._regions: dict[str, Region] = dict(after._regions) if after else {}
        self._steps: list[tuple[Callable[..., None], list[str | None]]] = list(after._steps) if after else []
        self._setup: set[int] = set(after._setup) if after else set()
        self.substitutes: dict[str, str] = dict(after.substitutes) if after else {}
        """Later launches that name a key get its value instead, such as a copy in another layout."""
        self.workspace.size = after.workspace.size if after else 0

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
        *,
        is_setup: bool = False,
        **options: Any,
    ) -> None:
        """Adds a launch. `arguments` and `options` are those of `Launch`.

        `tensors` gives the kernel's first parameters: each is the name of a tensor or of one of the problem's scalars,
        a `View`, or a (named) tuple of these. Any other name, or None, is None in the kernel. `scalars` names the
        parameters after them, and one that the problem lacks is 0.

        A launch `is_setup` if it depends only on addresses, and writes only scratch that nothing else changes.
        """
        if is_setup:
            self._setup.add(len(self._steps))
        names: list[str | None] = []
        pointers = map_leaves(lambda leaf: self._parameter(leaf, names), tuple(tensors))
        launch = Launch(kernel, self.device, programs, pointers, arguments, scalars=len(scalars), **options)
        self._steps.append((launch, [*names, *scalars]))

    def add(
        self, kernel: Any, grid: Programs, tensors: Sequence[Any], scalars: Sequence[str] = (), /, **more: Any
    ) -> None:
        """Adds a launch whose programs, options and arguments come from a tiling. `more` are further arguments."""
        arguments = grid.arguments(_by_parameter(kernel.fn, len(tensors))(*tensors)) | more
        self.launch(
            kernel, grid.programs, tensors, arguments, scalars, wide=grid.wide, warps=grid.warps, overlaps=grid.overlaps
        )

    def call(self, function: Callable[[torch.Tensor], None]) -> None:
        """Adds a step that is not one of Solvent's kernels, such as a BLAS call. It is given the workspace."""
        self._steps.append((lambda given: function(*given), [_WORKSPACE]))

    def plan(self) -> Plan:
        inputs, outputs = [*self._problem.named_inputs, *self._problem.scalars], self._problem.named_outputs
        positions: dict[str | None, int] = {name: i for i, name in enumerate([*inputs, *outputs, _WORKSPACE])}
        if not self.workspace.size:  # there is no workspace, but empty scratch still needs an address
            positions[_WORKSPACE] = len(inputs) if outputs else 0
        launches = [step for step, _ in self._steps if isinstance(step, Launch)]
        steps = [
            _Step(step.run if isinstance(step, Launch) else step, [positions.get(name, -1) for name in names])
            for step, names in self._steps
        ]
        run = _runner(steps)
        if self._setup:
            setup = [step for i, step in enumerate(steps) if i in self._setup]
            rest = [step for i, step in enumerate(steps) if i not in self._setup]
            run = _setting_up_once(run, setup, rest, len(inputs), self.device)
        return Plan(run, self.workspace.size, launches)

    def _parameter(self, leaf: Any, names: list[str | None]) -> PerCall:
        """The kernel parameter for one leaf. The name of the value that calls give for it is added to `names`."""
        if leaf is None:
            names.append(None)
            return None
        name, given = (leaf.name, leaf.parameter) if type(leaf) is View else (leaf, None)
        name = self.substitutes.get(name, name)
        if region := self._regions.get(name):
            names.append(_WORKSPACE)
            return replace(given, offset=region.offset + given.offset) if given else region.pointer
        names.append(name)
        if spec := self._specs.get(name):
            return given or spec.pointer
        return SCALAR if name in self._problem.scalars else None


@functools.cache
def _by_parameter(kernel: Callable[..., Any], count: int) -> Any:
    """A named tuple type whose fields are the kernel's first parameters."""
    return collections.namedtuple("ByParameter", list(inspect.signature(kernel).parameters)[:count])


class _Step(NamedTuple):
    run: Callable[[Sequence[Any]], None]
    positions: list[int]
    """Where the step's values lie among a call's inputs, outputs and workspace; -1 for one that the problem lacks."""


_Run = Callable[[Tensors, Tensors, Any], None]


def _runner(steps: Sequence[_Step], first: int = 0) -> _Run:
    """Runs the steps, on inputs that start at the position `first`."""
    bound = [(run, picker([i - first if i >= 0 else i for i in positions])) for run, positions in steps]

    def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
        values = (*inputs, *outputs, workspace, 0.0)
        for step, pick in bound:
            step(pick(values))

    return run


def _setting_up_once(run_all: _Run, setup: Sequence[_Step], rest: Sequence[_Step], count: int, device: Device) -> _Run:
    """`run_all`, which leaves out the setup for `RepeatedInputs` that have had it. A call has `count` inputs."""
    fixed = max((i + 1 for step in setup for i in step.positions if i < count), default=0)
    first = min(count, *(i for step in rest for i in step.positions if i >= 0))  # merely copying long lists is slow
    run_rest, is_gpu = _runner(rest, first), device.is_gpu

    def run(inputs: Tensors, outputs: Tensors, workspace: Any) -> None:
        # A CUDA graph sets up for itself, as it may outlive the caller's workspace.
        is_captured = is_gpu and is_stream_capturing()
        # The allocator orders a block's reuse only after the work of the stream that it was made for.
        key = run_all, is_gpu and current_raw_stream(device.torch_device.index)
        if is_captured or not isinstance(inputs, RepeatedInputs) or inputs.fixed < fixed:
            run_all(inputs, outputs, workspace)
        elif (kept := inputs.workspaces.get(key)) is not None:
            run_rest(inputs[first:], outputs, kept)
        else:
            run_all(inputs, outputs, workspace)
            inputs.workspaces[key] = workspace

    return run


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
