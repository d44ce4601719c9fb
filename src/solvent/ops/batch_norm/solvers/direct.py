"""Batch norm on the kernels: with a block of warps a program, or with one wave, which needs no shared memory.

Training makes two passes: one gathers sums over each channel, and one applies them. A program that has whole
channels does both. Where programs share channels, the first launch stores their partial sums. Then either the
same kernel is launched again, and each program adds them up for itself; or a small launch adds them up once,
and a third applies them. Where ranks share the batch, each stage runs its pass and a small launch of `ranks`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from solvent.activations.kernels import kind
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.batch_norm.problem import (
    APPLY,
    BACKWARD,
    FORWARD,
    GATHER,
    INFERENCE,
    RELU,
    RUNNING,
    SAVED,
    BatchNormProblem,
)
from solvent.ops.batch_norm.solvers import tilings
from solvent.ops.batch_norm.solvers.backward import differentiate, propagate
from solvent.ops.batch_norm.solvers.forward import normalize, transform
from solvent.ops.batch_norm.solvers.layout import MAX_TERMS, BatchNormTiling, Layout
from solvent.ops.batch_norm.solvers.ranks import export_moments, export_terms, merge_moments
from solvent.runtime.device import Device
from solvent.runtime.launch import Launch
from solvent.runtime.overlap import supports_pdl

_LARGE = ("x", "dy", "y", "residual", "other", "dx", "dresidual")


@dataclass(frozen=True)
class _Call:
    """A kernel and its arguments. A parameter gets the tensor of its own name, or None if the problem has none."""

    kernel: Any
    viewed: Sequence[TensorSpec | None]
    constants: Mapping[str, Any]
    aliases: Mapping[str, str] = field(default_factory=dict)

    def without(self, *names: str) -> _Call:
        return replace(self, aliases={**self.aliases, **dict.fromkeys(names, "")})


class _Launches:
    """Collects the launches of one call, and picks each one's arguments by name."""

    def __init__(self, problem: BatchNormProblem, device: Device, tiling: BatchNormTiling) -> None:
        self._problem, self._device, self._tiling = problem, device, tiling
        self.layout, self._scratch = Layout(problem, device, tiling), Workspace()
        self._order = [*problem.named_inputs, *problem.scalars, *problem.named_outputs]
        self._pointers = {name: spec.pointer for name, spec in (problem.named_inputs | problem.named_outputs).items()}
        self._steps: list[tuple[Launch, Any]] = []

    def reserve(self, name: str, per_channel: int) -> None:
        problem = self._problem
        self._pointers[name] = self._scratch.reserve(problem.statistics_type, per_channel * problem.channels).pointer

    def add(self, call: _Call, layout: Layout, **phases: int) -> None:
        varying = list(itertools.takewhile("iterator".__ne__, call.kernel.arg_names))
        names = [call.aliases.get(name, name) for name in varying]
        scalars = len({"eps", "momentum"} & set(varying))
        pointers = [self._pointers.get(name) for name in names[: len(names) - scalars]]
        given = {"iterator": layout.iterator, "views": tuple(map(layout.view, call.viewed)), **call.constants, **phases}
        options: dict[str, Any] = {"wide": layout.wide, "warps": layout.warps, "overlaps": supports_pdl(self._device)}
        launch = Launch(call.kernel, self._device, layout.programs, pointers, given, scalars=scalars, **options)
        places = (self._order.index(name) if name in self._order else -1 for name in names)
        self._steps.append((launch, operator.itemgetter(*places)))

    def add_passes(self, first: _Call, second: _Call | None) -> None:
        """`first` can make both passes. `second` makes only that one, and is None if there is none."""
        both = first.without("terms")
        if self.layout.splits == 1:
            self.add(both, self.layout, gathers=1, applies=1)
            return
        self.add(both, self.layout, gathers=1, applies=0)
        if second and self._tiling.launches == 2:
            self.add(both, self.layout, gathers=0, applies=1)
            return
        if second:
            self.reserve("terms", MAX_TERMS)
        self.add(replace(first, viewed=()).without(*_LARGE), self.layout.for_parts(), gathers=0, applies=1)
        if second:
            self.add(second, Layout(self._problem, self._device, tilings.streaming(self._problem)))

    def add_gathering(self, first: _Call, export: Any) -> None:
        """The first pass alone, and then the kernel that turns its partial sums into a rank's."""
        self.add(first.without("terms", "dscale", "dbias"), self.layout, gathers=1, applies=0)
        self.add(_Call(export, (), {}), self.layout.for_parts())

    def plan(self) -> Plan:
        steps = self._steps

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor | None) -> None:
            # One launch has no partial sums, but its kernel still takes their address.
            everything = (*inputs, *outputs, outputs[0] if workspace is None else workspace)
            for launch, pick in steps:
                launch(*pick(everything))

        return Plan(run, self._scratch.size, [launch for launch, _ in steps])


def _forward(problem: BatchNormProblem, launches: _Launches) -> None:
    viewed, constants = (problem.x, problem.residual, problem.result), {"activation": kind(problem.activation)}
    if problem.is_frozen:
        statistics = dict(zip(("mean", "spread"), SAVED if problem.saved else RUNNING, strict=True))
        call = _Call(transform, viewed, constants | {"IS_VARIANCE": not problem.saved}, statistics)
        launches.add(call, launches.layout)
        return
    first = _Call(normalize, viewed, constants, {} if problem.updated else {"momentum": "eps"})
    second = _Call(transform, viewed, constants | {"IS_VARIANCE": False}).without("scale", "bias")
    if problem.stage == GATHER:
        launches.add_gathering(first, export_moments)
    elif problem.stage == APPLY:
        launches.reserve("terms", MAX_TERMS)
        launches.add(replace(first, kernel=merge_moments), launches.layout.for_ranks(problem.ranks))
        launches.add(second, launches.layout)
    else:
        launches.add_passes(first, second)


def _backward(problem: BatchNormProblem, launches: _Launches) -> None:
    if not (problem.saved or problem.running or problem.stage):
        for name in SAVED:
            launches.reserve(name, 1)
        measuring = _Call(normalize, [problem.x], {"activation": kind(None)}, {"momentum": "eps"})
        launches.add_passes(measuring.without("residual", "scale", "bias", "y"), None)
    other = "y" if problem.y else "residual" if problem.residual else ""
    aliases = dict(zip(("other", "mean", "spread"), (other, *(RUNNING if problem.running else SAVED)), strict=True))
    constants = {
        "activation": kind(problem.activation),
        "OTHER": other,
        # ReLU's gradient is exact in any type, so the second pass can read it back in place of two tensors.
        "REREADS": "dresidual" in problem.named_outputs and problem.activation == RELU,
        "IS_FROZEN": problem.is_frozen,
        "MEAN_ROUNDING": problem.mean_rounding,
    }
    viewed = problem.dy, problem.x, problem.y or problem.residual, problem.result
    first = _Call(differentiate, viewed, constants, aliases)
    if problem.stage == GATHER:
        launches.add_gathering(first, export_terms)
    elif problem.stage == APPLY:
        launches.add(replace(first, kernel=propagate), launches.layout)
    elif _needs_sums(problem):
        has_second = not problem.is_frozen and problem.skip != "dx"
        launches.add_passes(first, replace(first, kernel=propagate) if has_second else None)
    else:
        launches.add(first, launches.layout, gathers=1, applies=1)


def _needs_sums(problem: BatchNormProblem) -> bool:
    return not problem.only_streams and not (problem.is_frozen and problem.skip == "parameters")


class Direct(Solver[BatchNormProblem]):
    def refusal(self, problem: BatchNormProblem, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.6

    def configs(self, problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
        return tilings.likely(problem, device)

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[BatchNormTiling]:
        return tilings.further(problem, device)

    def plan(self, problem: BatchNormProblem, device: Device, config: BatchNormTiling) -> Plan:
        launches = _Launches(problem, device, config)
        splits = launches.layout.splits
        launches.reserve("parts", 3 * splits if (splits > 1 or problem.stage) and _needs_sums(problem) else 0)
        (_backward if problem.direction == BACKWARD else _forward)(problem, launches)
        return launches.plan()


class Wave(Direct):
    """Its sums cross lanes only, however wide the wave is."""

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.4

    def configs(self, problem: BatchNormProblem, device: Device) -> list[BatchNormTiling]:
        if problem.only_streams:
            return [BatchNormTiling(1, 4, warps=1, spread=0, stages=1, launches=1)]
        return [BatchNormTiling(1, 4, warps=1, spread=16, stages=1, launches=2)]

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[BatchNormTiling]:
        return ()


SOLVERS = (
    Direct("batch_norm.direct.fwd", FORWARD),
    Direct("batch_norm.direct.infer", INFERENCE),
    Direct("batch_norm.direct.bwd", BACKWARD),
    Wave("batch_norm.wave.fwd", FORWARD),
    Wave("batch_norm.wave.bwd", BACKWARD),
)
