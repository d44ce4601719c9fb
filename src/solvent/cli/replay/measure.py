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
from solvent.miopen.logs.workload import Item
from solvent.runtime.device import Device

_PROGRAM = "solvent.cli.replay.worker"
_AHEAD, _AHEAD_AT_ONCE = 128, 16
"""Problems whose kernels are in the compilers' line. Planning them all first would delay the first result."""
_ROUNDS, _ROUNDS_SECONDS = 3, 0.5
"""Before PyTorch's turn, and again after it. A slow problem gets one round each time."""
_PEAKS_SECONDS = 120


@dataclass(frozen=True)
class Measurement:
    """What became of one problem."""

    item: Item
    trial: Trial | None = None
    """None if no solution got as far as running."""
    source: str = ""
    failure: str = ""
    """Why there is no trial."""
    noise_seconds: float | None = None
    """From the fastest round to the slowest."""
    peer_seconds: float | None = None
    floor_seconds: float | None = None


class Replayer:
    def __init__(self, device: Device, settings: Options, timeout: float | None, with_peer: bool) -> None:
        self._device, self._with_peer = device, with_peer
        self._settings = settings._replace(find_enforce="none")
        self._compilers = Compilers(device)
        self._runner = WorkerRunner(device, settings, self._compilers, timeout, _PROGRAM)
        self.peaks: dict[str, Peaks | None] = {}
        """By type. They are kept here, so that a new worker need not measure them again."""

    def measurements(self, items: Sequence[Item]) -> Iterator[Measurement]:
        foreseen = 0
        for done, item in enumerate(items):
            for later in items[foreseen : min(foreseen + _AHEAD_AT_ONCE, done + _AHEAD)]:
                self._foresee(later.problem)
                foreseen += 1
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

    def with_floor(self, measurement: Measurement) -> Measurement:
        """Call it after the last measurement, as each may raise the peaks."""
        problem, trial = measurement.item.problem, measurement.trial
        peaks = trial and trial.seconds and self.peaks.get(arithmetic(problem, self._device))
        return replace(measurement, floor_seconds=peaks.floor_seconds(problem)) if peaks else measurement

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

    def _foresee(self, problem: Problem) -> None:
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
            with suppress(NotApplicableError):  # another solver of the chain may do without it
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

    def _measure(self, item: Item) -> Measurement:
        trial, source = self._checked(item.problem)
        if trial.is_bad:
            return Measurement(item, trial, source)
        # Rounds that lie apart see more of the drift that separates two runs.
        rounds, peer = self._rounds(trial.solution), None
        if not rounds[-1].is_bad:
            peer = self._pytorch_seconds(item.problem) if self._with_peer else None
            rounds += self._rounds(trial.solution)
        if (last := rounds[-1]).is_bad:
            return Measurement(item, replace(last, reason=f"while it was timed, {last.reason}"), source)
        times = [each.seconds or 0 for each in rounds]
        self._raise_peaks(item.problem, min(statistics.median(times), peer or math.inf))
        return Measurement(
            item,
            replace(trial, seconds=statistics.median(times)),
            source,
            noise_seconds=max(times) - min(times),
            peer_seconds=peer,
        )

    def _rounds(self, solution: Solution) -> list[Trial]:
        """Each on new tensors, as their place in memory changes a time. A bad round is the last."""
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
        """The first measurement may have met a busy moment, or a slower library than this problem's."""
        if (peaks := self._peaks(problem)) and seconds:
            self.peaks[arithmetic(problem, self._device)] = peaks.raised_to(problem, seconds)

    def _peaks(self, problem: Problem) -> Peaks | None:
        kind = arithmetic(problem, self._device)
        if kind not in self.peaks:
            try:
                self.peaks[kind] = Peaks(*self._runner.ask("peaks", problem, min_timeout=_PEAKS_SECONDS))
            except WorkerError as error:
                complain(f"the device's peaks in {kind} could not be measured, so there is no floor: {error}")
                self._runner.close()
                self.peaks[kind] = None
        return self.peaks[kind]
