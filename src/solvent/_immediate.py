"""Immediate mode: lists, compiles, runs and saves solutions, without a search."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from solvent.core import registry, text_files
from solvent.core.calls import eager, is_traced
from solvent.core.db import records
from solvent.core.dispatch.choice import Choice
from solvent.core.dlpack import all_imported, is_array
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.heuristics.workspace_limit import without_default
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, resolved
from solvent.core.problem import Problem
from solvent.core.text_files import brief
from solvent.errors import NotApplicableError, UsageError
from solvent.miopen.logs.lines import problems_in
from solvent.runtime.device import Device, named


class Solution:
    """One problem with the solver and config that run it.

    `Solution(problem, solver, config)` asks for exactly that one, and raises if it does not exist.
    `problem` is a problem's line, or a driver line of one direction. Without `config`, it takes the
    solver's default.

    Attributes:
        time_us: The recorded time or the heuristic's estimate; None if nothing like it was measured.
        source: Where its rank and time come from: "user-db", "system-db" or "heuristic".
    """

    problem: str
    solver: str
    config: str
    workspace_bytes: int
    time_us: float | None
    source: str

    def __init__(
        self, problem: str, solver: str, config: str | None = None, *, device: torch.device | str | None = None
    ) -> None:
        where = named(device)
        solution = registry.solution(_one_problem(problem), where, solver, config)
        ranker = Ranker(solution.problem, where, without_default(CURRENT.get()))
        if solution in ranker.rejected:
            raise NotApplicableError(ranker.failure(solution))
        self._adopt(ranker.exactly(solution), where)

    def _adopt(self, ranked: Ranked, device: Device) -> Solution:
        solution = ranked.solution
        self.problem, self.solver, self.config = str(solution.problem), solution.solver.id, str(solution.config)
        self.workspace_bytes = solution.plan(device).workspace_bytes
        self.time_us, self.source = ranked.expected_seconds and round(ranked.expected_seconds * 1e6, 3), ranked.source
        self._ranked, self._device, self._settings = ranked, device, resolved(CURRENT.get())
        self._choice: Choice | None = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds ids, as a saved file does, with the device and the settings."""
        return {name: vars(self)[name] for name in ("problem", "solver", "config", "_device", "_settings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Solution.__init__(
            self, state["problem"], state["solver"], state["config"], device=state["_device"].torch_device
        )
        self._settings = state["_settings"]

    def __repr__(self) -> str:
        return f"Solution({self.problem!r}, {self.solver!r}, {self.config!r})"

    def compile(self) -> Solution:
        """Compiles and loads its kernels, and checks any that are new, so that the first call does not wait."""
        self._ready()
        return self

    def __call__(self, *inputs: torch.Tensor | float) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Runs on tensors that match the problem, outside autograd. Several outputs come as a tuple."""
        if is_dynamo_compiling():
            return eager(self, *inputs)  # type: ignore[no-any-return]
        if is_traced():
            raise UsageError("a Solution cannot be traced or run on fake tensors; the functions can")
        choice = self._ready()
        if any(map(is_array, inputs)):
            inputs = (*all_imported(inputs, {i: f"input {i}" for i in choice.invoker.problem.updated}),)
        choice.invoker.check_inputs(inputs)
        with torch.no_grad():
            outputs = choice.run(cast(Tensors, inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one line of JSON, which `load` reads in any process."""
        data = {"format": records.FORMAT, "problem": self.problem, "solver": self.solver, "config": self.config}
        text_files.write(Path(path), json.dumps(data) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Solution:
        text = text_files.read(Path(path))
        try:
            data = records.parse_versioned(text)
            problem, solver, config = (records.field(data, name, str) for name in ("problem", "solver", "config"))
            solver, config = brief(solver), brief(config)  # an id that this changes is unknown, and will be quoted
        except UsageError as error:
            raise UsageError(f"{path} cannot be read as a solution: {brief(str(error))}") from None
        return cls(problem, solver, config, device=device)

    def _ready(self) -> Choice:
        if self._choice is None or not self._choice.cacheable:
            self._choice = Choice([self._ranked], self._device, self._settings)
        return self._choice


def solutions(problem: str, *, device: torch.device | str | None = None) -> list[Solution]:
    """The solutions that the current options allow, the best first. Nothing is compiled or run."""
    return listed(_one_problem(problem), named(device))


def listed(problem: Problem, device: Device) -> list[Solution]:
    ranking = Ranker(problem, device, CURRENT.get()).without_rejected()
    return [Solution.__new__(Solution)._adopt(ranked, device) for ranked in ranking]


def _one_problem(line: str) -> Problem:
    if not isinstance(line, str):
        raise TypeError(f"problem must be a line of text, not {type(line).__name__}")
    problems = problems_in(line)
    if len(problems) != 1:
        raise UsageError(f"problem must name one direction of one layer, but {brief(line)!r} names {len(problems)}")
    return problems[0]
