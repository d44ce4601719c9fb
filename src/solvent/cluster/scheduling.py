"""Decides which worker tunes which problem next, and for how long, on one model of device.

A worker holds some problems beyond the one that it times, to compile their kernels ahead. It has one order at a time,
so a death is laid only to the problem of that order.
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
class Item:
    standing: TuningResult
    parts: list[Item] = field(default_factory=list)
    tried: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    turns: int = 0
    deaths: int = 0
    is_suspect: bool = False
    """A worker died with it in hand, so it is prepared alone."""
    is_finished: bool = False
    refusal: str | None = None

    @property
    def line(self) -> str:
        return self.standing.problem

    @property
    def is_ready(self) -> bool:
        """Its time depends on the solutions of its parts."""
        return all(part.turns or part.is_finished for part in self.parts)


@dataclass(frozen=True)
class Order:
    """To tune one problem for some seconds, or without those to prepare several."""

    items: Sequence[Item]
    seconds: float | None = None
    ahead: Sequence[Item] = ()


@dataclass
class _Hand:
    held: list[Item] = field(default_factory=list)
    order: Order | None = None
    has_just_prepared: bool = False


class Backlog:
    def __init__(self, device: str, problems: Sequence[Problem], budget: float) -> None:
        items = {problem: Item(TuningResult(str(problem), device)) for problem in registry.with_parts(problems)}
        for problem, item in items.items():
            item.parts = [items[part] for part in registry.with_parts([problem]) if part != problem]
        self.device, self.items = device, list(items.values())
        self._waiting, self._budget, self._deadline = deque(self.items), budget, math.inf
        self._hands: dict[str, _Hand] = {}

    def join(self, worker: str) -> None:
        """The budget runs from the first worker's arrival, as a batch system may keep it for hours."""
        self._deadline = min(self._deadline, time.monotonic() + self._budget)
        self._hands[worker] = _Hand()

    def leave(self, worker: str, has_died: bool) -> None:
        hand = self._hands.pop(worker)
        in_hand = hand.order.items if hand.order and has_died else ()
        for item in in_hand:
            item.is_suspect = True
            item.deaths += len(in_hand) == 1
            item.tried = {key: outcome for key, outcome in item.tried.items() if outcome is not Outcome.INTERRUPTED}
            if item.deaths == MAX_DEATHS:
                failure = f"it is set aside, as {MAX_DEATHS} workers died on it"
                item.standing, item.is_finished = replace(item.standing, failure=failure), True
        self._waiting.extendleft(item for item in reversed(hand.held) if not item.is_finished)

    def order_of(self, worker: str) -> Order | None:
        return self._hands[worker].order

    def next_order(self, worker: str) -> Order | None:
        """None if the worker has one, or there is nothing for it now."""
        hand = self._hands[worker]
        if hand.order or self._is_out_of_time():
            return None
        unfinished = [item for item in self.items if not item.is_finished]
        room = min(_MAX_HELD, math.ceil(len(unfinished) / len(self._hands))) - len(hand.held)
        item = next((item for item in hand.held if item.is_ready), None)
        if item is None:
            batch = self._take(self._waiting or self._stolen(), max(1, room))
        elif hand.has_just_prepared or item.is_suspect or room < min(_BATCH, len(self._waiting)):
            batch = []
        else:
            batch = self._take(self._waiting, room)
        if batch:
            hand.held += batch
            hand.order = Order(batch)
        elif item:
            hand.order = Order([item], self._share(item, unfinished), [i for i in hand.held if i is not item])
        return hand.order

    def finish(self, worker: str, answers: Sequence[TuningResult | str]) -> None:
        """For each problem of the worker's order, where it stands or why the device cannot run it."""
        hand = self._hands[worker]
        assert hand.order
        order, hand.order = hand.order, None
        hand.has_just_prepared = order.seconds is None
        for item, answer in zip(order.items, answers, strict=True):
            if isinstance(answer, str):
                item.refusal = answer
            elif item.turns and hand.has_just_prepared and answer.left:  # the last turn's winner still stands
                item.standing = replace(item.standing, left=answer.left)
            else:
                item.standing = answer
            item.is_finished = bool(item.refusal or item.standing.failure or not item.standing.left)
            item.is_suspect = hand.has_just_prepared and bool(item.deaths)
            item.turns += not hand.has_just_prepared
            if item.is_finished or not hand.has_just_prepared:
                hand.held.remove(item)
                self._waiting.extend([] if item.is_finished else [item])

    @property
    def is_over(self) -> bool:
        if any(hand.order for hand in self._hands.values()):
            return False
        return self._is_out_of_time() or all(item.is_finished for item in self.items)

    def standings(self) -> list[TuningResult]:
        def completed(item: Item) -> TuningResult:
            is_bad = any(outcome.is_bad for outcome in item.tried.values())
            return replace(item.standing, tried=len(item.tried), has_bad_trials=is_bad)

        return [completed(item) for item in self.items if not item.refusal]

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline and any(item.tried for item in self.items)

    def _share(self, item: Item, unfinished: Sequence[Item]) -> float:
        """Each problem gets an equal share of the workers' time. What some do not use goes round again."""
        begun = {hand.order.items[0] for hand in self._hands.values() if hand.order and hand.order.seconds is not None}
        due = sum(other.turns <= item.turns and other not in begun for other in unfinished)
        return (self._deadline - time.monotonic()) * min(1, len(self._hands) / due)

    def _take(self, source: deque[Item], most: int) -> list[Item]:
        batch: list[Item] = []
        while source and len(batch) < min(most, _BATCH):
            if batch and (batch[0].is_suspect or source[0].is_suspect):
                break
            batch.append(source.popleft())
        return batch

    def _stolen(self) -> deque[Item]:
        """Puts back the later half of what the fullest of the busy workers has yet to begin."""
        spare = [
            (hand, [item for item in hand.held if item.is_ready and item not in hand.order.items])
            for hand in self._hands.values()
            if hand.order
        ]
        hand, items = max(spare, key=lambda pair: len(pair[1]), default=(_Hand(), []))
        for item in items[len(items) // 2 :]:
            hand.held.remove(item)
            self._waiting.append(item)
        return self._waiting
