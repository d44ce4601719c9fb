"""Checks many problems, in several workers at once, and times nothing."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from solvent.core import registry
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import Trial, run_trials
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.core.tuning.processes import Compilers, WorkerError
from solvent.core.tuning.runner import CallResult, WorkerRunner
from solvent.errors import NotApplicableError
from solvent.runtime.device import Device

FIND, IMMEDIATE = MODES = ("find", "immediate")


@dataclass
class ProblemReport:
    """What became of one problem."""

    problem: Problem
    trials: list[Trial] = field(default_factory=list)
    """The trials of Find's candidates."""
    call: CallResult | None = None
    failure: tuple[str, str] | None = None
    """The mode in which checking broke off, and why."""


def sweep(
    problems: Sequence[Problem],
    device: Device,
    settings: Options,
    modes: Collection[str],
    jobs: int,
    budget: float,
    timeout: float | None = None,
) -> Generator[ProblemReport, None, None]:
    """A report for each problem that is finished within `budget` seconds. Faults are remembered, as anywhere."""
    deadline = time.monotonic() + budget
    # Each vendor by its own id, which outranks every other switch.
    vendors = {solver.id: False for solver in registry.all_solvers() if solver.family == "vendor"}
    switches = tuple(sorted((dict(settings.switches) | vendors).items()))
    settings = settings._replace(find_mode="fast", find_enforce="none", switches=switches)
    pool = _WorkerPool(device, settings, modes, min(jobs, len(problems)), timeout)
    finished: queue.SimpleQueue[Future[ProblemReport]] = queue.SimpleQueue()
    pending = 0
    try:
        for problem in problems:  # planning takes a while, so compiling and checking start meanwhile
            if time.monotonic() > deadline:
                break
            pool.submit(problem).add_done_callback(finished.put)
            pending += 1
            while not finished.empty():
                pending -= 1
                yield finished.get().result()
        with suppress(queue.Empty):
            for _ in range(pending):
                yield finished.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)).result()
    finally:
        pool.close()


class _WorkerPool:
    """The compilers, and a thread for each worker that checks."""

    def __init__(
        self, device: Device, settings: Options, modes: Collection[str], jobs: int, timeout: float | None
    ) -> None:
        self._device, self._settings, self._modes = device, settings, modes
        self._compilers, self._threads = Compilers(device), ThreadPoolExecutor(jobs)
        self._runners = [WorkerRunner(device, settings, self._compilers, timeout) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[WorkerRunner] = queue.SimpleQueue()
        for runner in self._runners:
            self._idle.put(runner)

    def submit(self, problem: Problem) -> Future[ProblemReport]:
        try:
            ranker = Ranker(problem, self._device, self._settings)
        except NotApplicableError as error:
            return self._threads.submit(ProblemReport, problem, failure=(min(self._modes), str(error)))
        first = [ranked.solution for ranked in ranker.ranking()[:1]]
        # Solutions recorded as wrong are checked again, or a second run would pass.
        tried = [*first, *filter(ranker.limit.allows, ranker.defaults)] if FIND in self._modes else []
        self._compilers.expect([*first, *tried], urgent=False)
        return self._threads.submit(self._report, problem, first, list(dict.fromkeys(tried)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self._runners:
            runner.interrupt()
        self._compilers.close()
        self._threads.shutdown()
        for runner in self._runners:
            runner.close()

    def _report(self, problem: Problem, first: Sequence[Solution], tried: Sequence[Solution]) -> ProblemReport:
        report, runner, mode = ProblemReport(problem), self._idle.get(), FIND

        def on_trial(trial: Trial) -> None:
            remember([trial], self._device)  # the call then need not check its kernel a second time
            report.trials.append(trial)

        try:
            run_trials(runner, tried, on_trial, repeats=0)
            mode = IMMEDIATE
            for solution in first:
                self._compilers.wait_for(solution)
            if IMMEDIATE in self._modes:
                report.call = runner.call(problem)
                if report.call.trial.is_bad:  # a pass here had no guard bands, so it is not saved as a kernel check
                    remember([report.call.trial], self._device)
        except WorkerError as error:
            report.failure = mode, str(error)
            runner.close()
        finally:
            self._idle.put(runner)
        return report
