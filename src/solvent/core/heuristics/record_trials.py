"""Saves the results of trials, and invalidates the call cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from solvent.core.calls import CALLS
from solvent.core.db import database, kernel_checks
from solvent.core.db.records import Entry, Record
from solvent.core.heuristics import neighbours
from solvent.core.measure.find import Outcome, Trial, find, summary
from solvent.core.solver import Solution
from solvent.runtime.device import Device

log = logging.getLogger("solvent")


def save(trials: Sequence[Trial], device: Device, as_search: bool) -> Record | None:
    """Stores trials of one problem. Unless a search has compared them, its record gets only the faults."""
    for trial in trials:
        kernel_checks.save_result(trial, device)
    kept = [t for t in trials if t.outcome.rejects or (as_search and t.outcome is not Outcome.UNCHECKED)]
    if not kept:
        return None
    record = Record(device.identity, str(kept[0].solution.problem), tuple(Entry.of(t, device) for t in kept))
    database.add(record)
    return record


def remember(trials: Sequence[Trial], device: Device, as_search: bool = False) -> None:
    """Saves trials of one problem, and lets them bear on this process's later choices."""
    if record := save(trials, device, as_search):
        neighbours.introduce(record)
        if not all(entry.outcome.is_inconclusive for entry in record.entries):
            CALLS.clear()  # a call cached earlier may hold a solution now known to be slower, or wrong


def find_and_remember(solutions: Sequence[Solution], device: Device, failure_level: int = logging.WARNING) -> bool:
    """Find inside a user's call, which must go on even if Find cannot run. Tells whether it ran."""
    try:
        remember(find(solutions, device), device, as_search=True)
    except (RuntimeError, MemoryError) as error:  # typically no memory for Find's own tensors
        message = "Find could not run on '%s', so the heuristic chooses: %s"
        log.log(failure_level, message, solutions[0].problem, summary(error))
        return False
    return True
