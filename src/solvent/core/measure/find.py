"""Find: builds, checks and times solutions of one problem."""

from __future__ import annotations

import functools
import logging
import math
import statistics
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch
from torch.utils._python_dispatch import _disable_current_modes

from solvent.core.invoker import Invoker
from solvent.core.measure.timing import REPEATS, Stopwatch
from solvent.core.measure.verification import Checker, Verdict, random_inputs
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.runtime import compiler
from solvent.runtime.device import Device, is_out_of_memory
from solvent.runtime.locks import open_after_fork

log = logging.getLogger("solvent")

# A rough time includes launching and waiting, so only a wide gap proves a candidate hopeless.
HOPELESS_FACTOR = 4
_HOPELESS_MARGIN_SECONDS = 500e-6
_RACE_ROUNDS = 5

EXAMINING = open_after_fork(threading.RLock())
"""Two threads that measured at once would spoil each other's times, and share a capture stream."""


class Outcome(Enum):
    """From best to worst."""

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
        """A fault may show only now and then, so it bars the kernel for every problem, and no pass erases it."""
        return self in (Outcome.WRONG, Outcome.CRASHED)

    @property
    def is_inconclusive(self) -> bool:
        """Half checked, or stopped by something that may not recur."""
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
        return self.outcome not in (Outcome.VERIFIED, Outcome.UNCHECKED, Outcome.DROPPED)

    def report(self) -> None:
        outcome = f"{self.outcome.value}: {self.reason}" if self.reason else self.outcome.value
        level = logging.WARNING if self.is_bad else logging.DEBUG
        log.log(level, "%s: %s", self.solution, outcome)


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
    precompile(solutions, device)
    trials: list[Trial] = []
    with isolated(device):
        examiner = CandidateRunner(solutions[0].problem, device, verify)
        for solution in solutions:
            best = min((trial.seconds for trial in trials if trial.seconds), default=math.inf)
            trials.append(examiner.trial(solution, math.inf if thorough else best, repeats))
            trials[-1].report()
        del examiner
    return ranked(trials)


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
            EXAMINING,
            torch.no_grad(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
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
        """With no repeats it only checks. `built` runs in place of the solution's own invoker."""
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
            findings = verdict.error, verdict.tolerance, verdict.fault, verdict.parts
            return Trial(solution, outcome, workspace, seconds, *findings)
        except Exception as error:  # a compiler error or a full device costs one candidate
            outcome = Outcome.OUT_OF_MEMORY if is_out_of_memory(error) else Outcome.FAILED
            return Trial(solution, outcome, workspace, reason=summary(error))

    def race(self, solutions: Sequence[Solution]) -> list[float]:
        """Seconds of each, timed in turns, so that a drift in clock speed touches all alike."""
        invokers = [solution.build(self._device) for solution in solutions]
        rounds = [[self._stopwatch.seconds(invoker) for invoker in invokers] for _ in range(_RACE_ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def summary(error: BaseException) -> str:
    first_line, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first_line[:300]}"
