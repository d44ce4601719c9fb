"""Writes a convolution's source to the workspace, then runs the solution that is selected for the plain problem."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Config
from solvent.framework.cat import cat_channels_last
from solvent.framework.kernel_solver import Launches
from solvent.framework.parts import Delegating, Selections
from solvent.framework.vendor_solver import as_specified
from solvent.ops.conv.problem import BIAS_GRADIENT, PADDING_MODE, PROLOGUE, SOURCES, STATISTICS, ConvProblem
from solvent.ops.conv.solvers.source import add_writing, write_in_pieces
from solvent.ops.conv.solvers.vendor import vendor_allowance
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.runtime.device import Device

_Problem = ConvProblem | StatisticsProblem
_WRITTEN = "written source"
_WRITTEN_OUT = frozenset({PROLOGUE, PADDING_MODE, SOURCES})


class _Passes(Selections):
    def __init__(self, problem: _Problem, device: Device) -> None:
        plain, conv = problem.unfused, problem if isinstance(problem, ConvProblem) else problem.conv
        super().__init__([plain], device)
        self._problem, self._spec = problem, plain.inputs[0]
        self._others = [problem.input_positions[name] for name in (*plain.named_inputs, *plain.scalars)][1:]
        launches = Launches(problem, device)
        self._region = launches.scratch(_WRITTEN, self._spec.dtype, self._spec.numel)
        self._composed = functools.partial(write_in_pieces, conv, device) if device.why_no_kernels() else None
        if not self._composed:
            add_writing(launches, conv, _WRITTEN, self._spec)
        self.writing = launches.plan()
        self._no_outputs: Any = (None,) * len(problem.outputs)

    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: Tensor) -> Tensors:
        source = self._region.of(workspace).as_strided(self._spec.shape, self._spec.strides)
        if self._composed:
            self._composed(self._problem.by_name(inputs), source)
        else:
            self.writing.run(inputs, self._no_outputs, workspace)
        return self.choices()[0].run([source, *(inputs[at] for at in self._others)])  # type: ignore[list-item]


class _Concatenation(Selections):
    """The concatenated tensor is the model's own, which no workspace limit should refuse, so it is allocated."""

    def __init__(self, problem: _Problem, device: Device) -> None:
        super().__init__([problem.unfused], device)
        self._conv = problem if isinstance(problem, ConvProblem) else problem.conv

    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
        conv, count = self._conv, len(self._conv.sources)
        with below_autograd():
            x = (torch.cat if conv.x.is_channels_first else cat_channels_last)(list(inputs[:count]), conv.cat_dim)
            return self.choices()[0].run([as_specified(x, conv.x), *inputs[count:]])


class Unfused(Delegating[_Problem]):
    features = _WRITTEN_OUT | {BIAS_GRADIENT}

    def refusal(self, problem: _Problem, device: Device) -> str | None:
        return None if problem.features & _WRITTEN_OUT else "has no source to write out"

    def preference(self, problem: _Problem, device: Device) -> float:
        return 0.5

    def parts(self, problem: _Problem) -> Sequence[Problem]:
        return [problem.unfused] if problem.features & _WRITTEN_OUT else []

    def error_allowance(self, problem: _Problem) -> float:
        """The vendor's, which the plain problem may get."""
        return vendor_allowance(problem.dtype)

    def plan(self, problem: _Problem, device: Device, config: Config) -> Plan:
        if SOURCES in problem.features:
            return Plan(_Concatenation(problem, device))
        passes = _Passes(problem, device)
        return Plan(passes, passes.writing.workspace_bytes, passes.writing.launches)


SOLVERS = tuple(Unfused(f"conv.unfused.{direction}", direction) for direction in (*ConvProblem.directions, STATISTICS))
