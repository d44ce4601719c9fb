"""Tuning: Find over each solver's whole search space, in a worker, recorded candidate by candidate."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import MEASURING, Outcome, Trial, run_trials
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.registry import with_parts
from solvent.core.solver import Solution
from solvent.core.tuning.processes import Compilers, WorkerError
from solvent.core.tuning.runner import WorkerRunner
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
    results = [Result(problem, untried(problem, device, settings, afresh)) for problem in with_parts(problems)]
    total = sum(len(result.remaining) for result in results)
    on_progress(0, total)
    if not total:
        return results

    def advance() -> None:
        on_progress(total - sum(len(result.remaining) for result in results if not result.failure), total)

    def keep(trials: Sequence[Trial], is_race: bool) -> None:
        if not is_race:
            trials[0].report()
        remember(trials, device, as_search=True)

    with MEASURING, closing(Tuner(device, settings, timeout, keep)) as tuner:
        # Each problem gets an equal share of the time left. What some do not use goes round again.
        while unfinished := [result for result in results if result.remaining and not result.failure]:
            for done, result in enumerate(unfinished):
                if time.monotonic() > deadline and any(result.trials for result in results):
                    return results
                if not done or unfinished[done - 1].remaining:  # or this one would wait behind what that one left
                    tuner.expect(unfinished[done:])
                tuner.work_on(result, (deadline - time.monotonic()) / (len(unfinished) - done), advance)
    return results


def is_afresh(settings: Options) -> bool:
    return settings.find_enforce in ("update", "search_update")


def untried(problem: Problem, device: Device, settings: Options, afresh: bool) -> list[Solution]:
    known = Ranker(problem, device, settings)
    ranking = known.without_rejected()
    has_winner = any(ranked.seconds for ranked in ranking)

    def is_settled(solution: Solution) -> bool:
        if not known.is_current(solution):
            return False
        outcome = known.entries[solution].outcome
        if afresh:
            return outcome.is_fault
        return outcome is Outcome.VERIFIED or outcome.rejects or (outcome is Outcome.DROPPED and has_winner)

    fresh = [s for s in candidates(problem, device, settings, whole_space=True) if not is_settled(s)]
    # The user's record outranks all else, so one that is cut short must hold what runs today.
    today = [r.solution for r in ranking[:1] if r.solution in fresh or (fresh and r.source == "system-db")]
    return list(dict.fromkeys([*today, *fresh]))


class Tuner:
    """Runs candidates in one worker, so that none spoils another's time.

    `keep` must record the trials that it is given. It is told whether they are the second times of finalists.
    """

    def __init__(
        self, device: Device, settings: Options, timeout: float | None, keep: Callable[[Sequence[Trial], bool], None]
    ) -> None:
        self._device, self._settings, self._keep = device, settings, keep
        self._compilers = Compilers(device)
        self._runner = WorkerRunner(device, settings, self._compilers, timeout)

    def expect(self, results: Iterable[Result], urgent: bool = True) -> None:
        """Queues the remaining candidates for compiling: at the front if `urgent`, or else at the back."""
        self._compilers.expect((solution for result in results for solution in result.remaining), urgent)

    def work_on(self, result: Result, seconds: float, advance: Callable[[], None] = lambda: None) -> None:
        """Tries at least one candidate of an expected problem, and more while the time lasts. Then races the best."""
        end, problem = time.monotonic() + seconds, result.problem
        best = next((seconds for _, seconds in self._timed(problem)), math.inf)

        def on_trial(trial: Trial) -> None:
            self._keep([trial], False)
            result.trials.append(trial)
            del result.remaining[0]
            advance()

        try:
            run_trials(self._runner, list(result.remaining), on_trial, best_seconds=best, deadline=end)
        except WorkerError as error:
            result.failure = str(error)
            self._runner.close()
            advance()
        else:
            self._race(problem)

    def interrupt(self) -> None:
        """Ends the work under way, for good. Any thread may call this."""
        self._runner.interrupt()
        self._compilers.close()

    def close(self) -> None:
        self._runner.close()
        self._compilers.close()

    def _timed(self, problem: Problem) -> list[tuple[Solution, float]]:
        ranking = Ranker(problem, self._device, self._settings).without_rejected()
        return sorted(
            ((r.solution, r.seconds) for r in ranking if r.is_verified and r.seconds), key=lambda pair: pair[1]
        )

    def _race(self, problem: Problem) -> None:
        timed = self._timed(problem)[:_FINALISTS]
        finalists = [solution for solution, seconds in timed if seconds <= timed[0][1] * _FINALIST_MARGIN]
        if len(finalists) < 2:
            return
        try:
            times = self._runner.race(finalists)
        except WorkerError as error:
            log.warning("the finalists for '%s' keep their first times, as the race failed: %s", problem, error)
            self._runner.close()
            return
        entries = Ranker(problem, self._device, self._settings).entries
        trials = [
            Trial(solution, Outcome.VERIFIED, entries[solution].workspace_bytes, seconds, entries[solution].error)
            for solution, seconds in zip(finalists, times, strict=True)
        ]
        self._keep(trials, True)
