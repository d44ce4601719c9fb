"""Measures the best stale entries of records again, within a time budget."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from solvent.core.db.records import Entry, Record
from solvent.core.db.staleness import best_entries
from solvent.core.measure.find import Outcome, find, precompile, summary
from solvent.core.solver import Solution
from solvent.runtime.device import Device, is_out_of_memory

log = logging.getLogger("solvent")

_COMPILED_TOGETHER = 16
"""The number of problems whose kernels are compiled at once, which keeps the cores busy."""


def refresh(records: Sequence[Record], device: Device, best: int, budget: float) -> Iterator[Record]:
    """Yields each record whose stale entries, among its `best` fastest, have been measured again.

    No problem starts after `budget` seconds. The records must be those of this device.
    """
    deadline = time.monotonic() + budget
    work = _most_useful_first(records, device, best)
    for done, (record, solutions) in enumerate(work):
        if time.monotonic() > deadline:
            return
        if done % _COMPILED_TOGETHER == 0:
            precompile((each for _, ahead in work[done : done + _COMPILED_TOGETHER] for each in ahead), device)
        try:
            trials = find(solutions, device, thorough=True)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            log.warning("'%s' is not measured: %s", record.problem, summary(error))
            continue
        fresh = [Entry.of(t, device) for t in trials if t.outcome is Outcome.VERIFIED or t.outcome.is_fault]
        replaced = {(entry.solver, entry.config) for entry in fresh}
        kept = [each for each in record.entries if each.outcome.rejects or (each.solver, each.config) not in replaced]
        if fresh:
            yield replace(record, entries=tuple(kept)).merged(fresh)


def _most_useful_first(records: Sequence[Record], device: Device, best: int) -> list[tuple[Record, list[Solution]]]:
    """The records with their stale solutions: stale winners first, ours before the vendor's, the commonest first."""
    wins = Counter((winner.solver, winner.config) for record in records if (winner := record.best))
    work = []
    for record in records:
        entries = best_entries(record, device, best)
        if stale := [solution for solution, entry in entries.items() if not entry.is_current(solution, device)]:
            solution, winner = next(iter(entries.items()))
            priority = solution != stale[0], solution.solver.family == "vendor", -wins[winner.solver, winner.config]
            work.append((priority, record, stale))
    return [(record, stale) for _, record, stale in sorted(work, key=lambda item: item[0])]
