"""Finds the measured problems nearest to a new one, and how far the cost model was off on each."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core import registry
from solvent.core.db import database, shipped
from solvent.core.db.records import Record
from solvent.core.measure.find import HOPELESS_FACTOR, Outcome
from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.runtime.device import Device

_MAX_NEIGHBOURS, _MAX_DISTANCE = 6, 8.0


@dataclass(frozen=True)
class Neighbour:
    distance: float
    winner: str
    """The id of the fastest solver on it."""
    errors: Mapping[str, Mapping[str, float]]
    """By solver and config, the logarithm of the measured time over the model's."""


def nearest(problem: Problem, device: Device) -> list[Neighbour]:
    """Other problems in the shipped records and the user's latest, the nearest first."""
    (kind, here), identity = _locate(problem), device.identity
    recent = set(database.recent_problems(identity, kind))
    lines, itself = tuple(shipped.problems(device, problem.primitive)), str(problem)
    start = f"{problem.primitive} {problem.direction} "
    known = _of_kind(lines, start, kind) | _of_kind(tuple(recent), start, kind)
    places = sorted([(math.dist(here, there), line) for line, there in known.items() if line != itself])
    found: list[Neighbour] = []
    for distance, line in places:
        if distance > _MAX_DISTANCE or len(found) == _MAX_NEIGHBOURS:
            break
        record = shipped.record(device, line)
        if line in recent and (own := database.user_record(identity, line)):
            record = record.merged(own.entries) if record else own
        if record and (best := record.best):
            found.append(Neighbour(distance, best.solver, _errors(record, device)))
    return found


def introduce(record: Record) -> None:
    """Lets other problems of its kind find a record of the user's."""
    if place := _place(record.problem):
        database.add_recent(record.device, place.kind, record.problem)


class _Coordinates(NamedTuple):
    kind: str
    position: Sequence[float]


def _locate(problem: Problem) -> _Coordinates:
    model = registry.cost_model(problem.primitive)
    return _Coordinates(f"{problem.primitive} {model.kind(problem)}", model.position(problem))


@functools.lru_cache(256)
def _of_kind(lines: Sequence[str], start: str, kind: str) -> dict[str, Sequence[float]]:
    """The positions of the problems of one kind. Only lines that begin with `start` are worth parsing."""
    places = {line: _place(line) for line in lines if line.startswith(start)}
    return {line: place.position for line, place in places.items() if place and place.kind == kind}


@functools.lru_cache(8192)
def _place(line: str) -> _Coordinates | None:
    try:
        return _locate(registry.parse_problem(line))
    except UsageError:  # damaged, or written by a later release
        return None


@functools.lru_cache(1024)
def _errors(record: Record, device: Device) -> dict[str, dict[str, float]]:
    entries = {(entry.solver, entry.config): entry for entry in record.entries}
    models = shipped.modelled(record, device)
    timed = {key: seconds for key in models if (seconds := entries[key].seconds)}
    errors: dict[str, dict[str, float]] = {}
    if not timed:
        return errors
    winner = min(timed, key=timed.__getitem__)
    for key, seconds in models.items():
        if key in timed:
            ratio = timed[key] / seconds
        elif entries[key].outcome not in (Outcome.OUT_OF_MEMORY, Outcome.INTERRUPTED):  # too slow to time, or bad
            ratio = HOPELESS_FACTOR * timed[winner] / min(seconds, models[winner])
        else:
            continue
        solver, config = key
        errors.setdefault(solver, {})[config] = math.log(ratio)
    return errors


def forget() -> None:
    _errors.cache_clear()
