"""`solvent bench records`: the time to choose for a new problem when very many records are stored."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import track

from solvent.cli.common import print_json, print_table
from solvent.core.db import database
from solvent.core.db.records import Entry, Record
from solvent.core.dispatch import selection
from solvent.core.heuristics import neighbours
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import CURRENT, Options
from solvent.core.problem import Problem
from solvent.core.registry import parse_problem
from solvent.runtime.device import Device

_RECORDS, _LOOKUPS = 100_000, 100
_LINE = "conv fwd fp16 x={}x128x28x28:cl w=96x128x3x3:cl padding=1"
_SIZE = "conv fwd fp16 x=8x128x{}x{}:cl w=96x128x3x3:cl padding=1"


@contextmanager
def _empty_cache() -> Iterator[None]:
    before = os.environ.get("SOLVENT_CACHE_DIR", "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SOLVENT_CACHE_DIR"] = folder
        try:
            yield
        finally:
            os.environ["SOLVENT_CACHE_DIR"] = before


def _fill(problems: list[Problem], device: Device) -> None:
    """Stores the records. Each of `problems` gets a made-up time for all that tuning would try."""
    console = Console(stderr=True)
    fillers = range(_RECORDS - len(problems))
    for number in track(fillers, "Storing", console=console, transient=True, disable=not console.is_terminal):
        database.add(Record(device.identity, _LINE.format(1000 + number)))
    for problem in problems:
        solutions = candidates(problem, device, CURRENT.get(), whole_space=True)
        trials = (Trial(solution, Outcome.VERIFIED, 0, 1e-4 + 1e-6 * i) for i, solution in enumerate(solutions))
        record = Record(device.identity, str(problem), tuple(Entry.of(trial, device) for trial in trials))
        database.add(record)
        neighbours.introduce(record)


def _rank(problem: Problem, device: Device, settings: Options) -> None:
    Ranker(problem, device, settings).ranking()


def _milliseconds(action: Callable[[Problem, Device, Options], object], problem: Problem, device: Device) -> float:
    settings = CURRENT.get()._replace(find_mode="fast", find_enforce="none")
    start = time.perf_counter()
    action(problem, device, settings)
    return round((time.perf_counter() - start) * 1e3, 2)


def run(device: Device, as_json: bool) -> None:
    problems = [parse_problem(_LINE.format(batch)) for batch in range(1, 2 * _LOOKUPS + 1)]
    # A new size is also planned and built. The first one is ranked, and its kernels are compiled and checked.
    sizes = [parse_problem(_SIZE.format(20 + i // 10, 30 + i % 10)) for i in range(_LOOKUPS)]
    rows = []
    with _empty_cache():
        _fill(problems[::2], device)
        selection.forget()
        for source, action, chosen in (
            ("user-db", _rank, problems[::2]),
            ("heuristic", _rank, problems[1::2]),
            ("new size", selection.select, sizes),
        ):
            times = [_milliseconds(action, problem, device) for problem in chosen]
            rows.append({"source": source, "median_ms": round(statistics.median(times), 2), "first_ms": times[0]})
    if as_json:
        for row in rows:
            print_json({"records": _RECORDS, **row})
    else:
        title = f"records: choosing for a new problem, with {_RECORDS:,} stored"
        print_table(title, ("source", ">median ms", ">first ms"), ([*map(str, row.values())] for row in rows))
