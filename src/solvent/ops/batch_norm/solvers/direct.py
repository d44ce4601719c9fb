"""Batch norm on the kernels: with a block of warps a program, or with one wave, which needs no shared memory."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Workspace
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RUNNING, SAVED, BatchNormProblem
from solvent.ops.batch_norm.solvers.kernels import differentiate, normalize
from solvent.ops.batch_norm.solvers.walk import Layout, Tiling, lies_across
from solvent.ops.common.activation_kernels import kind
from solvent.runtime.device import Device
from solvent.runtime.launch import Launch

_LINE_BYTES = 128


class _Launches:
    """Collects the launches of one call, and picks each one's arguments by name."""

    def __init__(self, problem: BatchNormProblem, device: Device, tiling: Tiling) -> None:
        self._problem, self._device, self._warps = problem, device, tiling.warps
        self.layout, self._scratch = Layout(problem, device, tiling), Workspace()
        self._order = [*problem.named_inputs, *problem.scalars, *problem.named_outputs]
        self._pointers = {name: spec.pointer for name, spec in (problem.named_inputs | problem.named_outputs).items()}
        self._steps: list[tuple[Launch, Any]] = []

    def reserve(self, name: str, per_channel: int) -> None:
        problem = self._problem
        self._pointers[name] = self._scratch.reserve(problem.statistics_type, per_channel * problem.channels).pointer

    def add(
        self, kernel: Any, names: Sequence[str], scalars: Sequence[str], arguments: Mapping[str, Any], phases: str
    ) -> None:
        """A name that the problem lacks stands for None.

        `phases` says what needs the sums of whole channels: `all` programs, only the `vectors`, or `none`.
        """
        layout, pointers = self.layout, [self._pointers.get(name) for name in names]
        pick = operator.itemgetter(*(self._order.index(n) if n in self._order else -1 for n in (*names, *scalars)))
        everyone = layout.channel_tiles * layout.splits
        if phases == "none" or layout.splits == 1:
            launches = [(everyone, 1, 1)]
        else:
            launches = [(everyone, 1, 0), (everyone if phases == "all" else layout.channel_tiles, 0, 1)]
        for programs, gathers, applies in launches:
            given = {"walk": layout.walk, "gathers": gathers, "applies": applies, **arguments}
            options: dict[str, Any] = {"scalars": len(scalars), "wide": layout.wide, "warps": self._warps}
            self._steps.append((Launch(kernel, self._device, programs, pointers, given, **options), pick))

    def plan(self) -> Plan:
        steps = self._steps

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor | None) -> None:
            # One launch has no partial sums, but its kernel still takes their address.
            everything = (*inputs, *outputs, outputs[0] if workspace is None else workspace)
            for launch, pick in steps:
                launch(*pick(everything))

        return Plan(run, self._scratch.size, [launch for launch, _ in steps])


def _forward(problem: BatchNormProblem, launches: _Launches) -> None:
    statistics = SAVED if problem.direction == INFERENCE and problem.saved else RUNNING
    saved = ("", "") if problem.is_frozen else SAVED
    arguments = {
        "views": tuple(map(launches.layout.view, (problem.x, problem.residual, problem.result))),
        "activation": kind(problem.activation),
        "IS_FROZEN": problem.is_frozen,
        "IS_VARIANCE": statistics == RUNNING,
    }
    names = ("x", "residual", "scale", "bias", *statistics, "y", *saved, "parts")
    scalars = ("eps", "momentum" if problem.updated else "eps")
    launches.add(normalize, names, scalars, arguments, "none" if problem.is_frozen else "all")


def _backward(problem: BatchNormProblem, launches: _Launches) -> None:
    view = launches.layout.view
    if not problem.saved and not problem.running:
        for name in SAVED:
            launches.reserve(name, 1)
        arguments = {"views": (view(problem.x),), "activation": kind(None), "IS_FROZEN": False, "IS_VARIANCE": True}
        launches.add(normalize, ("x", *[""] * 6, *SAVED, "parts"), ("eps", "eps"), arguments, "vectors")
    other = "y" if problem.y else "residual" if problem.residual else ""
    arguments = {
        "views": tuple(map(view, (problem.dy, problem.x, problem.y or problem.residual, problem.result))),
        "activation": kind(problem.activation),
        "IS_FROZEN": problem.is_frozen,
        "OTHER": other,
        "MEAN_ROUNDING": problem.mean_rounding,
    }
    statistics = RUNNING if problem.running else SAVED
    names = ("dy", "x", other, "scale", "bias", *statistics, "dx", "dscale", "dbias", "dresidual", "parts")
    phases = "vectors" if problem.is_frozen or problem.skip == "dx" else "all"
    launches.add(
        differentiate,
        names,
        ("eps",),
        arguments,
        "none" if problem.is_frozen and problem.skip == "parameters" else phases,
    )


def _streams(problem: BatchNormProblem) -> int:
    """How many large tensors a pass reads."""
    return sum(map(bool, (problem.x, problem.dy, problem.y, problem.residual)))


class Direct(Solver[BatchNormProblem]):
    def refusal(self, problem: BatchNormProblem, device: Device) -> str | None:
        return device.why_no_kernels()

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.6

    def configs(self, problem: BatchNormProblem, device: Device) -> list[Tiling]:
        channels = _LINE_BYTES // problem.x.dtype.itemsize if lies_across(problem) else 1
        if self.direction == INFERENCE:
            return [Tiling(channels, 4, 4, 0), Tiling(channels, 2, 8, 0)]
        unroll = 8 if _streams(problem) == 1 else 4
        usual = Tiling(channels, unroll, 8, 2)
        if channels > 1:
            return [usual, replace(usual, channels=channels // 2), Tiling(channels, unroll, 16, 1)]
        few = Tiling(1, unroll, 16, 1)  # so few channels at a time that L2 may hold them for the second pass
        return [*((few, usual) if self.direction == BACKWARD else (usual, few)), Tiling(1, 4, 4, 8)]

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[Tiling]:
        usual = self.configs(problem, device)[0]
        widths = [usual.channels // 2, usual.channels, 2 * usual.channels] if usual.channels > 1 else [1]
        for channels, unroll, warps in itertools.product(widths, (usual.unroll // 2, usual.unroll), (4, 8, 16)):
            if channels == widths[0] or channels < 2 * problem.channels:
                spreads = (0,) if self.direction == INFERENCE else (16 // warps, 32 // warps)
                yield from (Tiling(channels, unroll, warps, spread) for spread in spreads)

    def plan(self, problem: BatchNormProblem, device: Device, config: Tiling) -> Plan:
        launches = _Launches(problem, device, config)
        if problem.direction != INFERENCE:
            launches.reserve("parts", 3 * launches.layout.splits if launches.layout.splits > 1 else 0)
        (_backward if problem.direction == BACKWARD else _forward)(problem, launches)
        return launches.plan()


class Wave(Direct):
    """Its sums cross lanes only, however wide the wave is."""

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.4

    def configs(self, problem: BatchNormProblem, device: Device) -> list[Tiling]:
        return [Tiling(1, 4, 1, 16)]

    def search_space(self, problem: BatchNormProblem, device: Device) -> Iterable[Tiling]:
        return ()


SOLVERS = (
    Direct("batch_norm.direct.fwd", FORWARD),
    Direct("batch_norm.direct.infer", INFERENCE),
    Direct("batch_norm.direct.bwd", BACKWARD),
    Wave("batch_norm.wave.fwd", FORWARD),
    Wave("batch_norm.wave.bwd", BACKWARD),
)
