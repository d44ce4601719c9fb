"""Decides which worker tunes which problem next, and for how long, on one model of device.

A worker holds some problems beyond the one that it times, to compile their kernels ahead. It has one request at a time,
so a death is laid only to the problem of that request.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from solvent.core import registry
from solvent.core.measure.find import Outcome
from solvent.core.problem import Problem
from solvent.core.tuning.result import TuningResult

MAX_DEATHS = 3
_MAX_HELD = 64
_BATCH = 8
"""Problems prepared at once. Timing starts after the first batch, and the lead grows from there."""


@dataclass(eq=False)
class QueuedProblem:
    """One problem, and how far its tuning has got."""

    result: TuningResult
    parts: list[QueuedProblem] = field(default_factory=list)
    tried: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    turns: int = 0
    deaths: int = 0
    is_suspect: bool = False
    """A worker died while it had this item, so it is prepared alone."""
    is_finished: bool = False
    refusal: str | None = None

    @property
    def line(self) -> str:
        return self.result.problem

    @property
    def is_ready(self) -> bool:
        """Whether its parts have had a turn, as its time depends on their solutions."""
        return all(part.turns or part.is_finished for part in self.parts)


@dataclass(frozen=True)
class Request:
    """Asks a worker to tune one problem for `seconds` or, if that is None, to prepare several."""

    items: Sequence[QueuedProblem]
    seconds: float | None = None
    ahead: Sequence[QueuedProblem] = ()


@dataclass
class _Assignment:
    """The problems that one worker holds, and the request that it is serving."""

    held: list[QueuedProblem] = field(default_factory=list)
    request: Request | None = None
    has_just_prepared: bool = False


class WorkQueue:
    """The problems of one model of device, and the workers that tune them."""

    def __init__(self, device: str, problems: Sequence[Problem], budget: float) -> None:
        items = {
            problem: QueuedProblem(TuningResult(str(problem), device)) for problem in registry.with_parts(problems)
        }
        for problem, item in items.items():
            item.parts = [items[part] for part in registry.with_parts([problem]) if part != problem]
        self.device, self.items = device, list(items.values())
        self._waiting, self._budget, self._deadline = deque(self.items), budget, math.inf
        self._assignments: dict[str, _Assignment] = {}

    def join(self, worker: str) -> None:
        """Adds a worker. The budget runs from the first one's arrival, as a batch system may keep it for hours."""
        self._deadline = min(self._deadline, time.monotonic() + self._budget)
        self._assignments[worker] = _Assignment()

    def leave(self, worker: str, has_died: bool) -> None:
        assignment = self._assignments.pop(worker)
        in_progress = assignment.request.items if assignment.request and has_died else ()
        for item in in_progress:
            item.is_suspect = True
            item.deaths += len(in_progress) == 1
            item.tried = {key: outcome for key, outcome in item.tried.items() if outcome is not Outcome.INTERRUPTED}
            if item.deaths == MAX_DEATHS:
                failure = f"it is set aside, as {MAX_DEATHS} workers died on it"
                item.result, item.is_finished = replace(item.result, failure=failure), True
        self._waiting.extendleft(item for item in reversed(assignment.held) if not item.is_finished)

    def request_of(self, worker: str) -> Request | None:
        return self._assignments[worker].request

    def next_request(self, worker: str) -> Request | None:
        """The worker's next request. None if it has one, or there is nothing for it now."""
        assignment = self._assignments[worker]
        if assignment.request or self._is_out_of_time():
            return None
        unfinished = [item for item in self.items if not item.is_finished]
        room = min(_MAX_HELD, math.ceil(len(unfinished) / len(self._assignments))) - len(assignment.held)
        item = next((item for item in assignment.held if item.is_ready), None)
        if item is None:
            batch = self._take(self._waiting or self._stolen(), max(1, room))
        elif assignment.has_just_prepared or item.is_suspect or room < min(_BATCH, len(self._waiting)):
            batch = []
        else:
            batch = self._take(self._waiting, room)
        if batch:
            assignment.held += batch
            assignment.request = Request(batch)
        elif item:
            assignment.request = Request(
                [item], self._share(item, unfinished), [i for i in assignment.held if i is not item]
            )
        return assignment.request

    def finish(self, worker: str, answers: Sequence[TuningResult | str]) -> None:
        """Takes the answers to a worker's request: each problem's result, or why the device cannot run it."""
        assignment = self._assignments[worker]
        assert assignment.request
        request, assignment.request = assignment.request, None
        assignment.has_just_prepared = request.seconds is None
        for item, answer in zip(request.items, answers, strict=True):
            if isinstance(answer, str):
                item.refusal = answer
            elif item.turns and assignment.has_just_prepared and answer.left:  # the last turn's winner still stands
                item.result = replace(item.result, left=answer.left)
            else:
                item.result = answer
            item.is_finished = bool(item.refusal or item.result.failure or not item.result.left)
            item.is_suspect = assignment.has_just_prepared and bool(item.deaths)
            item.turns += not assignment.has_just_prepared
            if item.is_finished or not assignment.has_just_prepared:
                assignment.held.remove(item)
                self._waiting.extend([] if item.is_finished else [item])

    @property
    def is_over(self) -> bool:
        if any(assignment.request for assignment in self._assignments.values()):
            return False
        return self._is_out_of_time() or all(item.is_finished for item in self.items)

    def results(self) -> list[TuningResult]:
        def completed(item: QueuedProblem) -> TuningResult:
            is_bad = any(outcome.is_bad for outcome in item.tried.values())
            return replace(item.result, tried=len(item.tried), has_bad_trials=is_bad)

        return [completed(item) for item in self.items if not item.refusal]

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline and any(item.tried for item in self.items)

    def _share(self, item: QueuedProblem, unfinished: Sequence[QueuedProblem]) -> float:
        """Seconds for this turn. Problems share the workers' time equally, and unused time goes round again."""
        begun = {
            assignment.request.items[0]
            for assignment in self._assignments.values()
            if assignment.request and assignment.request.seconds is not None
        }
        due = sum(other.turns <= item.turns and other not in begun for other in unfinished)
        return (self._deadline - time.monotonic()) * min(1, len(self._assignments) / due)

    def _take(self, source: deque[QueuedProblem], most: int) -> list[QueuedProblem]:
        batch: list[QueuedProblem] = []
        while source and len(batch) < min(most, _BATCH):
            if batch and (batch[0].is_suspect or source[0].is_suspect):
                break
            batch.append(source.popleft())
        return batch

    def _stolen(self) -> deque[QueuedProblem]:
        """Puts back the later half of what the fullest of the busy workers has yet to begin."""
        spare = [
            (assignment, [item for item in assignment.held if item.is_ready and item not in assignment.request.items])
            for assignment in self._assignments.values()
            if assignment.request
        ]
        assignment, items = max(spare, key=lambda pair: len(pair[1]), default=(_Assignment(), []))
        for item in items[len(items) // 2 :]:
            assignment.held.remove(item)
            self._waiting.append(item)
        return self._waiting
