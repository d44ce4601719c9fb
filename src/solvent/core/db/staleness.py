"""Tells how many records were measured with code or a compiler other than today's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from solvent.core import registry
from solvent.core.db import database, shipped
from solvent.core.db.records import Entry, Record
from solvent.core.db.revision import revision
from solvent.core.measure.find import Outcome
from solvent.core.solver import Solution
from solvent.errors import UsageError
from solvent.runtime.device import Device

_SAMPLE_SIZE = 200
"""Each record costs a plan, so only about this many are examined."""


class Staleness(NamedTuple):
    """Counts of records. A record is judged by its fastest entry, which is the one that runs."""

    records: int
    examined: int
    stale: int
    """Examined records whose revision is not today's."""
    other_compiler: int
    """Examined records that were measured with another Triton or PyTorch."""


def best_entries(record: Record, device: Device, count: int) -> dict[Solution, Entry]:
    """The record's fastest solutions that still exist, in order, each with its newest verified entry."""
    try:
        problem = registry.parse_problem(record.problem)
    except UsageError:
        return {}
    solvers = {solver.id: solver for solver in registry.solvers_for(problem)}
    newest = {(entry.solver, entry.config): entry for entry in record.entries}
    timed = [entry for entry in newest.values() if entry.outcome is Outcome.VERIFIED and entry.seconds]
    found: dict[Solution, Entry] = {}
    for entry in sorted(timed, key=lambda entry: entry.seconds or 0):
        if len(found) < count and (solver := solvers.get(entry.solver)) and not solver.why_not(problem, device):
            for config in solver.configs_named(problem, device, [entry.config]).values():
                found[Solution(problem, solver, config)] = entry
    return found


def of_shipped(device: Device) -> Staleness:
    """The staleness of the shipped records that serve the device, as planned for the chip that they come from."""
    source = shipped.source(device)
    lines = [line for primitive in registry.primitive_names() for line in shipped.problems(source, primitive)]
    return _count(len(lines), (shipped.record(source, line) for line in lines[:: _step(len(lines))]), source)


def of_user(device: Device) -> Staleness:
    names = database.user_record_names(device.identity)
    return _count(len(names), database.user_records(names[:: _step(len(names))]), device)


def _step(total: int) -> int:
    return total // _SAMPLE_SIZE + 1


def _count(total: int, sample: Iterable[Record | None], device: Device) -> Staleness:
    examined = stale = other_compiler = 0
    for record in sample:
        if record and record.best:
            best = best_entries(record, device, 1).items()
            examined += 1
            stale += not any(entry.revision == revision(solution, device) for solution, entry in best)
            other_compiler += any(entry.compiler != device.compiler for _, entry in best)
    return Staleness(total, examined, stale, other_compiler)
