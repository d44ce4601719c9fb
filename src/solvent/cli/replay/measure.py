"""Checks and times a workload's problems, one at a time in one worker, while their kernels compile ahead."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from solvent.cli.bench.baseline import Peaks, arithmetic
from solvent.cli.common import complain
from solvent.core.dispatch import selection
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import Trial, run_trials
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.registry import with_parts
from solvent.core.solver import Solution
from solvent.core.tuning.processes import Compilers, WorkerError
from solvent.core.tuning.runner import WorkerRunner
from solvent.errors import NotApplicableError
from solvent.miopen.logs.workload import WorkloadItem
from solvent.runtime.device import Device

_PROGRAM = "solvent.cli.replay.worker"
_AHEAD, _AHEAD_AT_ONCE = 128, 16
"""Problems whose kernels are in the compilers' queue. Planning them all first would delay the first result."""
_ROUNDS, _ROUNDS_SECONDS = 3, 0.5
"""Timing rounds before PyTorch's turn, and as many after it. A slow problem gets one each time."""
_PEAKS_SECONDS = 120


@dataclass(frozen=True)
class Measurement:
    """What became of one problem."""

    item: WorkloadItem
    trial: Trial | None = None
    """None if no solution got as far as running."""
    source: str = ""
    failure: str = ""
    """Why there is no trial."""
    noise_seconds: float | None = None
    """The slowest round's time less the fastest's."""
    baseline_seconds: float | None = None
    roofline_seconds: float | None = None


class Replayer:
    """Measures problems beside PyTorch and the roofline."""

    def __init__(self, device: Device, settings: Options, timeout: float | None, with_baseline: bool) -> None:
        self._device, self._with_baseline = device, with_baseline
        self._settings = settings._replace(find_enforce="none")
        self._compilers = Compilers(device)
        self._runner = WorkerRunner(device, settings, self._compilers, timeout, _PROGRAM)
        self.peaks: dict[str, Peaks | None] = {}
        """The device's peak rates by type. They are kept here, so that a new worker need not measure them again."""

    def measurements(self, items: Sequence[WorkloadItem]) -> Iterator[Measurement]:
        queued = 0
        for done, item in enumerate(items):
            for later in items[queued : min(queued + _AHEAD_AT_ONCE, done + _AHEAD)]:
                self._compile_ahead(later.problem)
                queued += 1
            try:
                measurement = self._measure(item)
            except NotApplicableError as error:
                measurement = Measurement(item, failure=" ".join(str(error).split()))
            except WorkerError as error:
                self._runner.close()
                measurement = Measurement(item, failure=str(error))
            if measurement.trial and measurement.trial.is_bad and self._device.is_gpu:
                self._runner.close()  # a graph capture that broke off spoils the process
            yield measurement

    def with_roofline(self, measurement: Measurement) -> Measurement:
        """Adds the roofline time. Call it after the last measurement, as each may raise the peaks."""
        problem, trial = measurement.item.problem, measurement.trial
        peaks = trial and trial.seconds and self.peaks.get(arithmetic(problem, self._device))
        return replace(measurement, roofline_seconds=peaks.roofline_seconds(problem)) if peaks else measurement

    def close(self) -> None:
        self._runner.close()
        self._compilers.close()

    def _choices(self, problem: Problem) -> tuple[Ranked, Sequence[Solution]]:
        """What a call would run now, and what the Find mode would measure first."""
        ranker = Ranker(problem, self._device, self._settings)
        if not (ranking := ranker.without_rejected()):
            failures = "; ".join(map(ranker.failure, ranker.rejected))
            raise NotApplicableError(f"every solver has failed before: {failures or 'on other problems'}")
        return ranking[0], selection.wanted(ranker, ranking)

    def _compile_ahead(self, problem: Problem) -> None:
        for part in with_parts([problem]):
            with suppress(NotApplicableError):  # reported in its turn
                first, wanted = self._choices(part)
                self._compilers.expect([first.solution, *wanted], urgent=False)

    def _search(self, solutions: Sequence[Solution]) -> list[Trial]:
        """Find, in the worker. It is recorded only when whole, as a record outranks the heuristic."""
        self._compilers.expect(solutions)
        trials = run_trials(self._runner, solutions)
        remember(trials, self._device, as_search=True)
        return trials

    def _checked(self, problem: Problem) -> tuple[Trial, str]:
        """The trial of what a call would run, and the source of that choice."""
        for part in with_parts([problem])[:-1]:
            with suppress(NotApplicableError):  # another solver of the fusion plan may do without it
                self._search(self._choices(part)[1])
        first, wanted = self._choices(problem)
        if wanted:
            trials = self._search(wanted)
            if trials[0].is_bad and first.solution in wanted:
                return trials[0], "find"
            first = self._choices(problem)[0]
            if first.solution == trials[0].solution:
                return trials[0], "find"
        self._compilers.expect([first.solution])
        (trial,) = run_trials(self._runner, [first.solution], lambda each: remember([each], self._device), repeats=0)
        return trial, first.source

    def _measure(self, item: WorkloadItem) -> Measurement:
        trial, source = self._checked(item.problem)
        if trial.is_bad:
            return Measurement(item, trial, source)
        # Rounds that lie apart see more of the drift that separates two runs.
        rounds, baseline = self._rounds(trial.solution), None
        if not rounds[-1].is_bad:
            baseline = self._pytorch_seconds(item.problem) if self._with_baseline else None
            rounds += self._rounds(trial.solution)
        if (last := rounds[-1]).is_bad:
            return Measurement(item, replace(last, reason=f"while it was timed, {last.reason}"), source)
        times = [each.seconds or 0 for each in rounds]
        self._raise_peaks(item.problem, min(statistics.median(times), baseline or math.inf))
        return Measurement(
            item,
            replace(trial, seconds=statistics.median(times)),
            source,
            noise_seconds=max(times) - min(times),
            baseline_seconds=baseline,
        )

    def _rounds(self, solution: Solution) -> list[Trial]:
        """Times the solution in rounds until one is bad, each on new tensors, as their addresses change a time."""
        end, rounds = time.monotonic() + _ROUNDS_SECONDS, [self._runner.attempt("time", solution)]
        while len(rounds) < _ROUNDS and time.monotonic() < end and not rounds[-1].is_bad:
            rounds.append(self._runner.attempt("time", solution))
        return rounds

    def _pytorch_seconds(self, problem: Problem) -> float | None:
        try:
            seconds: float | None = self._runner.ask("pytorch", problem)
        except WorkerError as error:
            complain(f"PyTorch could not be timed on '{problem}': {error}")
            self._runner.close()
            return None
        return seconds

    def _raise_peaks(self, problem: Problem, seconds: float) -> None:
        """Raises the peaks to this problem's rates: their measurement may have met a busy moment or a slow library."""
        if (peaks := self._peaks(problem)) and seconds:
            self.peaks[arithmetic(problem, self._device)] = peaks.raised_to(problem, seconds)

    def _peaks(self, problem: Problem) -> Peaks | None:
        kind = arithmetic(problem, self._device)
        if kind not in self.peaks:
            try:
                self.peaks[kind] = Peaks(*self._runner.ask("peaks", problem, min_timeout=_PEAKS_SECONDS))
            except WorkerError as error:
                complain(f"the device's peaks in {kind} could not be measured, so there is no roofline: {error}")
                self._runner.close()
                self.peaks[kind] = None
        return self.peaks[kind]
