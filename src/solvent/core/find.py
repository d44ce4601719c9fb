"""Find: builds, checks and times solutions of one problem."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch
from torch.utils._python_dispatch import _disable_current_modes

from solvent.core.solver import Solution
from solvent.core.timing import REPEATS, Stopwatch
from solvent.core.verification import Checker, random_inputs
from solvent.runtime import compiler
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

# A rough time includes launching and waiting, so only a wide gap proves a candidate hopeless.
_HOPELESS_FACTOR = 4
_HOPELESS_MARGIN_SECONDS = 500e-6


class Outcome(Enum):
    """From best to worst."""

    VERIFIED = "verified"
    UNCHECKED = "timed without a check"
    DROPPED = "dropped as too slow"
    OUT_OF_MEMORY = "out of memory"
    FAILED = "failed"
    WRONG = "wrong"


@dataclass(frozen=True)
class Trial:
    """What became of one solution."""

    solution: Solution
    outcome: Outcome
    workspace_bytes: int = 0
    seconds: float | None = None
    error: float | None = None
    tolerance: float | None = None
    reason: str | None = None

    @property
    def is_bad(self) -> bool:
        return self.outcome in (Outcome.OUT_OF_MEMORY, Outcome.FAILED, Outcome.WRONG)


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Verified trials, fastest first, then the rest."""
    return sorted(trials, key=lambda trial: (list(Outcome).index(trial.outcome), trial.seconds or math.inf))


def find(
    solutions: Sequence[Solution],
    device: Device,
    *,
    thorough: bool = False,
    verify: bool = True,
    repeats: int = REPEATS,
) -> list[Trial]:
    """One trial for each solution, ranked. The likely winners should come first.

    A solution far behind the best so far is dropped half checked, unless `thorough`.
    """
    problem = solutions[0].problem
    precompile(solutions, device)
    trials: list[Trial] = []
    with _isolated(device):
        checker = Checker(problem, device) if verify else None
        inputs = checker.random_inputs if checker else random_inputs(problem, device)
        stopwatch = Stopwatch(inputs, problem.bytes, device)
        for solution in solutions:
            best = min((trial.seconds for trial in trials if trial.seconds), default=math.inf)
            limit = math.inf if thorough else best * _HOPELESS_FACTOR + _HOPELESS_MARGIN_SECONDS
            trial = _try(solution, device, checker, stopwatch, limit, repeats)
            trials.append(trial)
            level = logging.WARNING if trial.is_bad else logging.DEBUG
            outcome = f"{trial.outcome.value}: {trial.reason}" if trial.reason else trial.outcome.value
            log.log(level, "%s (%s) on '%s': %s", solution.solver, solution.config, problem, outcome)
        del checker, inputs, stopwatch
    return ranked(trials)


def precompile(solutions: Iterable[Solution], device: Device) -> None:
    """Compiles the kernels of all solutions at once."""
    variants: list[compiler.Variant] = []
    for solution in solutions if device.is_gpu else ():
        try:
            variants += [launch.variant for launch in solution.plan(device).launches]
        except Exception:  # reported when the solution is built
            continue
    compiler.compile_together(variants)


@contextmanager
def _isolated(device: Device) -> Iterator[None]:
    """Shields Find from the caller's modes, and the caller from Find's operators and memory.

    Selective checkpointing, for one, would save Find's results and replay them as the caller's.
    """
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), _disable_current_modes():
            yield
    finally:
        if device.is_gpu:
            torch.cuda.empty_cache()


def _try(
    solution: Solution, device: Device, checker: Checker | None, stopwatch: Stopwatch, limit: float, repeats: int
) -> Trial:
    workspace = 0
    try:
        invoker = solution.build(device)
        workspace = invoker.workspace_bytes
        if checker is None:
            return Trial(solution, Outcome.UNCHECKED, workspace, stopwatch.seconds(invoker, repeats))
        verdict = checker.check(invoker, solution.solver, limit)
        if verdict is None:
            return Trial(solution, Outcome.DROPPED, workspace)
        if verdict.fault:
            return Trial(solution, Outcome.WRONG, workspace, None, verdict.error, verdict.tolerance, verdict.fault)
        seconds = stopwatch.seconds(invoker, repeats)
        return Trial(solution, Outcome.VERIFIED, workspace, seconds, verdict.error, verdict.tolerance)
    except Exception as error:  # a compiler error or a full device costs one candidate
        lines = str(error).strip().splitlines() or [""]
        # PyTorch's CPU allocator raises a plain RuntimeError.
        no_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in lines[0]
        outcome = Outcome.OUT_OF_MEMORY if no_memory else Outcome.FAILED
        return Trial(solution, outcome, workspace, reason=f"{type(error).__name__}: {lines[0][:300]}")
