"""Tuning: Find over each solver's whole search space, in a worker, recorded candidate by candidate."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from solvent.core.candidates import candidates
from solvent.core.find import EXAMINING, Outcome, Trial
from solvent.core.memory import remember
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.ranking import Knowledge
from solvent.core.registry import with_parts
from solvent.core.runner import Runner
from solvent.core.solver import Solution
from solvent.core.workers import Compilers, WorkerError
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

BUDGET_SECONDS = 600.0
_FINALISTS, _FINALIST_MARGIN = 4, 1.1


@dataclass
class Result:
    """How far one problem got."""

    problem: Problem
    remaining: list[Solution]
    trials: list[Trial] = field(default_factory=list)
    failure: str | None = None
    """Why the problem could not be run at all."""


def tune(
    problems: Sequence[Problem],
    device: Device,
    settings: Options,
    *,
    budget: float = BUDGET_SECONDS,
    timeout: float | None = None,
    afresh: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Result]:
    """Tries what the records lack, or everything if `afresh`. No candidate starts after `budget` seconds."""
    deadline = time.monotonic() + budget
    results = [Result(problem, _untried(problem, device, settings, afresh)) for problem in with_parts(problems)]
    total = sum(len(result.remaining) for result in results)
    on_progress(0, total)
    if not total:
        return results

    def advance() -> None:
        on_progress(total - sum(len(result.remaining) for result in results if not result.failure), total)

    with EXAMINING, closing(Compilers(device)) as compilers, closing(_Tuner(device, settings, timeout)) as tuner:
        # Each problem gets an equal share of the time left. What some do not use goes round again.
        while unfinished := [result for result in results if result.remaining and not result.failure]:
            for done, result in enumerate(unfinished):
                if time.monotonic() > deadline and any(result.trials for result in results):
                    return results
                if not done or unfinished[done - 1].remaining:  # or this one would wait behind what that one left
                    compilers.expect(solution for later in unfinished[done:] for solution in later.remaining)
                tuner.work_on(result, compilers, (deadline - time.monotonic()) / (len(unfinished) - done), advance)
    return results


def _untried(problem: Problem, device: Device, settings: Options, afresh: bool) -> list[Solution]:
    known = Knowledge(problem, device, settings)
    ranking = known.unbarred()
    has_winner = any(ranked.seconds for ranked in ranking)

    def is_settled(solution: Solution) -> bool:
        if not known.is_current(solution):
            return False
        outcome = known.entries[solution].outcome
        if afresh:
            return outcome.is_fault
        return outcome is Outcome.VERIFIED or outcome.condemns or (outcome is Outcome.DROPPED and has_winner)

    untried = [s for s in candidates(problem, device, settings, whole_space=True) if not is_settled(s)]
    # The user's record outranks all else, so one that is cut short must hold what runs today.
    today = [r.solution for r in ranking[:1] if r.solution in untried or (untried and r.source == "system-db")]
    return list(dict.fromkeys([*today, *untried]))


class _Tuner:
    """Runs candidates in one worker, so that none spoils another's time."""

    def __init__(self, device: Device, settings: Options, timeout: float | None) -> None:
        self._device, self._settings, self._runner = device, settings, Runner(device, settings, timeout)

    def work_on(self, result: Result, compilers: Compilers, seconds: float, advance: Callable[[], None]) -> None:
        """Tries at least one candidate, and more while the time lasts. Then races the best."""
        end, problem = time.monotonic() + seconds, result.problem
        best = next((seconds for _, seconds in self._timed(problem)), math.inf)
        try:
            while True:
                trial = self._runner.trial(result.remaining[0], compilers, best)
                trial.report()
                remember([trial], self._device, as_search=True)
                result.trials.append(trial)
                del result.remaining[0]
                best = min(best, trial.seconds or math.inf)
                advance()
                if not result.remaining or time.monotonic() > end:
                    break
        except WorkerError as error:
            result.failure = str(error)
            self.close()
            advance()
        else:
            self._race(problem)

    def close(self) -> None:
        self._runner.close()

    def _timed(self, problem: Problem) -> list[tuple[Solution, float]]:
        ranking = Knowledge(problem, self._device, self._settings).unbarred()
        return sorted(((r.solution, r.seconds) for r in ranking if r.is_proven and r.seconds), key=lambda pair: pair[1])

    def _race(self, problem: Problem) -> None:
        timed = self._timed(problem)[:_FINALISTS]
        finalists = [solution for solution, seconds in timed if seconds <= timed[0][1] * _FINALIST_MARGIN]
        if len(finalists) < 2:
            return
        try:
            times = self._runner.race(finalists)
        except WorkerError as error:
            log.warning("the finalists for '%s' keep their first times, as the race failed: %s", problem, error)
            self.close()
            return
        entries = Knowledge(problem, self._device, self._settings).entries
        trials = [
            Trial(solution, Outcome.VERIFIED, entries[solution].workspace_bytes, seconds, entries[solution].error)
            for solution, seconds in zip(finalists, times, strict=True)
        ]
        remember(trials, self._device, as_search=True)
