"""Makes trials last."""

from __future__ import annotations

from collections.abc import Sequence

from solvent.core.calls import CALLS
from solvent.core.db import database, kernel_checks
from solvent.core.db.records import Entry, Record
from solvent.core.heuristics import neighbours
from solvent.core.measure.find import Outcome, Trial
from solvent.runtime.device import Device


def remember(trials: Sequence[Trial], device: Device, as_search: bool = False) -> None:
    """Trials of one problem. Unless they come from a search, which compared them, only faults are recorded."""
    for trial in trials:
        kernel_checks.save_result(trial, device)
    kept = [t for t in trials if t.outcome.rejects or (as_search and t.outcome is not Outcome.UNCHECKED)]
    if kept:
        record = Record(device.identity, str(kept[0].solution.problem), tuple(Entry.of(t, device) for t in kept))
        database.add(record)
        neighbours.introduce(record)
    if not all(trial.outcome.is_inconclusive for trial in kept):
        CALLS.clear()  # a call cached earlier may hold a solution now known to be slower, or wrong
