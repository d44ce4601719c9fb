"""The trial loop, which builds, checks and times solutions of one problem, and Find, which ranks them."""

from __future__ import annotations

import functools
import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import torch

from solvent.core.invoker import Invoker
from solvent.core.measure.timing import REPEATS, Stopwatch
from solvent.core.measure.verification import Checker, Verdict, random_inputs
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.runtime import compiler
from solvent.runtime.device import Device, is_out_of_memory
from solvent.runtime.locks import open_after_fork
from solvent.runtime.torch_internals import no_autocast, no_dispatch_modes, no_torch_function

log = logging.getLogger("solvent")

# A rough time includes launching and waiting, so only a wide gap proves a candidate hopeless.
HOPELESS_FACTOR = 4
_HOPELESS_MARGIN_SECONDS = 500e-6
_RACE_ROUNDS = 5

MEASURING = open_after_fork(threading.RLock())
"""Held while measuring. Two threads would spoil each other's times, and share a capture stream."""


class Outcome(Enum):
    """How a trial ended, from best to worst."""

    VERIFIED = "verified"
    UNCHECKED = "timed without a check"
    DROPPED = "dropped as too slow"
    OUT_OF_MEMORY = "out of memory"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    HUNG = "hung"
    WRONG = "wrong"
    CRASHED = "crashed"

    @property
    def rejects(self) -> bool:
        """Whether the solution must not be chosen."""
        return self is Outcome.HUNG or self.is_fault

    @property
    def is_fault(self) -> bool:
        """Whether the kernel is rejected for every problem. A fault may be rare, so no later pass erases it."""
        return self in (Outcome.WRONG, Outcome.CRASHED)

    @property
    def is_bad(self) -> bool:
        """Whether the outcome is a failure of any kind."""
        return self not in (Outcome.VERIFIED, Outcome.UNCHECKED, Outcome.DROPPED)

    def report(self, subject: object, reason: str | None) -> None:
        level = logging.WARNING if self.is_bad else logging.DEBUG
        log.log(level, "%s: %s", subject, f"{self.value}: {reason}" if reason else self.value)

    @property
    def is_inconclusive(self) -> bool:
        """Whether the check was cut short, by slowness or by something that may not recur."""
        return self in (Outcome.DROPPED, Outcome.OUT_OF_MEMORY, Outcome.INTERRUPTED)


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
    parts: tuple[Verdict, ...] = ()
    """The verdict on each result, if the check got that far."""

    @property
    def is_bad(self) -> bool:
        return self.outcome.is_bad

    def report(self) -> None:
        self.outcome.report(self.solution, self.reason)


class Runner(Protocol):
    """Where candidates run: `CandidateRunner` in this process, or `WorkerRunner` in one that may crash."""

    def trial(self, solution: Solution, best_seconds: float, repeats: int) -> Trial: ...


def run_trials(
    runner: Runner,
    solutions: Iterable[Solution],
    on_trial: Callable[[Trial], object] = Trial.report,
    *,
    best_seconds: float = math.inf,
    thorough: bool = False,
    repeats: int = REPEATS,
    deadline: float = math.inf,
) -> list[Trial]:
    """Tries solutions of one problem in order, and returns the verified trials, fastest first, then the rest.

    Args:
        solutions: The likely winners should come first, as one far behind the best so far is dropped half checked.
        on_trial: Called with each trial as soon as it ends.
        best_seconds: The time to beat, if one is already known.
        thorough: Whether slow solutions are checked and timed in full too.
        repeats: Timed runs of each. With 0 they are only checked.
        deadline: A value of `time.monotonic`, after which only the first trial may start.
    """
    trials = []
    for solution in solutions:
        trial = runner.trial(solution, math.inf if thorough else best_seconds, repeats)
        trials.append(trial)
        on_trial(trial)
        best_seconds = min(best_seconds, trial.seconds or math.inf)
        if time.monotonic() > deadline:
            break
    return sorted(trials, key=lambda trial: (list(Outcome).index(trial.outcome), trial.seconds or math.inf))


def find(
    solutions: Sequence[Solution],
    device: Device,
    *,
    thorough: bool = False,
    verify: bool = True,
    repeats: int = REPEATS,
    problem: Problem | None = None,
) -> list[Trial]:
    """`run_trials` in this process. `problem` gives the test data, if it differs from the solutions' in its scalars."""
    precompile(solutions, device)
    problem = problem or solutions[0].problem
    with isolated(device):
        return run_trials(CandidateRunner(problem, device, verify), solutions, thorough=thorough, repeats=repeats)


def precompile(solutions: Iterable[Solution], device: Device) -> None:
    """Compiles the kernels of all solutions at once."""
    if device.is_gpu:
        compiler.compile_together(
            specialization for solution in solutions for specialization in solution.specializations(device)
        )


@contextmanager
def isolated(device: Device) -> Iterator[None]:
    """Shields Find from the caller's modes, and the caller from Find's operators and memory.

    Selective checkpointing, for one, would save Find's results and replay them as the caller's.
    """
    try:
        with (
            MEASURING,
            torch.no_grad(),
            no_autocast(),
            no_torch_function(),
            no_dispatch_modes(),
        ):
            yield
    finally:
        if device.is_gpu:
            torch.cuda.empty_cache()


class CandidateRunner:
    """Checks and times solutions of one problem on the same data. Use it inside `isolated`."""

    def __init__(self, problem: Problem, device: Device, verify: bool = True) -> None:
        self._problem, self._device = problem, device
        self._checker = Checker(problem, device) if verify else None
        self._inputs = self._checker.random_inputs if self._checker else random_inputs(problem, device)

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._inputs, self._problem.bytes, self._device)

    def trial(
        self, solution: Solution, best_seconds: float = math.inf, repeats: int = REPEATS, built: Invoker | None = None
    ) -> Trial:
        """Checks the solution, and times it if there are `repeats`. `built` runs in place of its own invoker."""
        workspace = 0
        try:
            invoker = built or solution.build(self._device)
            workspace = invoker.workspace_bytes
            if self._checker is None:
                return Trial(solution, Outcome.UNCHECKED, workspace, self._stopwatch.seconds(invoker, repeats))
            limit = best_seconds * HOPELESS_FACTOR + _HOPELESS_MARGIN_SECONDS
            verdict = self._checker.check(invoker, solution.solver, limit)
            if verdict is None:
                return Trial(solution, Outcome.DROPPED, workspace)
            outcome = Outcome.WRONG if verdict.fault else Outcome.VERIFIED
            seconds = self._stopwatch.seconds(invoker, repeats) if repeats and not verdict.fault else None
            return Trial(
                solution, outcome, workspace, seconds, verdict.error, verdict.tolerance, verdict.fault, verdict.parts
            )
        except Exception as error:  # a compiler error or a full device costs one candidate
            outcome = Outcome.OUT_OF_MEMORY if is_out_of_memory(error) else Outcome.FAILED
            return Trial(solution, outcome, workspace, reason=summary(error))

    def race(self, solutions: Sequence[Solution]) -> list[float]:
        """Each solution's seconds, timed in turns, so that a drift in clock speed touches all alike."""
        invokers = [solution.build(self._device) for solution in solutions]
        rounds = [[self._stopwatch.seconds(invoker) for invoker in invokers] for _ in range(_RACE_ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def summary(error: BaseException) -> str:
    first_line, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first_line[:300]}"
