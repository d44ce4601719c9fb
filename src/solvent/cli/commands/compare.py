"""`solvent compare`: what has become slower or wrong between two saved runs."""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from solvent.cli import saved_runs
from solvent.cli.common import Parser, complain, counted, duration, print_json, print_problem_table
from solvent.cli.saved_runs import SavedResult
from solvent.errors import UsageError

_THRESHOLD = 10.0
_KINDS = ("broken", "slower", "missing", "still broken", "fixed", "faster", "new", "untimed", "same")
"""The kinds of change, in the order of the listing."""
_UNLISTED = ("untimed", "same")


@dataclass(frozen=True)
class _Change:
    problem: str
    before: SavedResult | None
    after: SavedResult | None
    kind: str

    @property
    def times(self) -> tuple[float | None, float | None]:
        return self.before.time_us if self.before else None, self.after.time_us if self.after else None

    @property
    def ratio(self) -> float | None:
        before, after = self.times
        return after / before if before and after else None

    @property
    def noise_us(self) -> float:
        return sum(result.noise_us for result in (self.before, self.after) if result)

    @property
    def totals(self) -> tuple[float, float]:
        """Each run's time by the later count, so that a longer log is not a slower one. Zeros if one has no time."""
        before, after = self.times
        return (before * self.after.count, after * self.after.count) if before and after and self.after else (0, 0)


def _percent(text: str) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a percentage, such as 5, not {text!r}")
    return number


def run(words: Sequence[str]) -> int:
    parser = Parser(
        "compare", "Lists what has become slower or wrong between two runs, beyond their noise.", runs=False
    )
    add = parser.add_argument
    add("before", help="results of replay, bench or the driver: JSON lines or CSV, or - for standard input")
    add("after", help="likewise")
    add(
        "--threshold", type=_percent, default=_THRESHOLD, metavar="PERCENT", help="allowed on top of noise (default 10)"
    )
    add("--strict", action="store_true", help="a problem that is missing from the later run is a regression too")
    add("--json", action="store_true", help="print one JSON object for each problem, and nothing else")
    arguments = parser.parse_intermixed_args(words)
    if arguments.before == arguments.after == "-":
        raise UsageError("only one of the runs can come from standard input")
    before, after = saved_runs.read(arguments.before), saved_runs.read(arguments.after)
    if not before.keys() & after.keys():
        raise UsageError(f"{arguments.before} and {arguments.after} have no problem in common")
    _warn_of_devices(before, after)

    changes = [
        _Change(problem, a, b, _kind(a, b, arguments.threshold))
        for problem in before | after
        for a, b in [(before.get(problem), after.get(problem))]
    ]
    changes.sort(key=lambda change: (_KINDS.index(change.kind), -abs(change.totals[1] - change.totals[0])))
    regressions = ("broken", "slower", *["missing"] * arguments.strict)
    if arguments.json:
        for change in changes:
            print_json(_record(change, change.kind in regressions))
    elif rows := [_cells(change, change.kind in regressions) for change in changes if change.kind not in _UNLISTED]:
        columns = ("change", ">before", ">after", ">time", ">noise", "solver", "problem")
        print_problem_table(f"Changes beyond noise and {arguments.threshold:g}%", columns, rows)
    count = sum(change.kind in regressions for change in changes)
    print(*_summary(changes, count), sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    return int(count > 0)


def _warn_of_devices(*runs: dict[str, SavedResult]) -> None:
    before, after = (" and ".join(sorted({result.device for result in run.values()} - {""})) for run in runs)
    if before and after and before != after:
        complain(f"the runs are from different devices, {before} and then {after}, which may explain a change")


def _kind(before: SavedResult | None, after: SavedResult | None, threshold: float) -> str:
    if after is None:
        return "missing"
    if after.fault:
        return "still broken" if before and before.fault else "broken"
    if before is None:
        return "new"
    if before.fault:
        return "fixed"
    if not before.time_us or not after.time_us:
        return "untimed"
    allowed = before.noise_us + after.noise_us + threshold / 100 * min(before.time_us, after.time_us)
    if abs(after.time_us - before.time_us) <= allowed:
        return "same"
    return "slower" if after.time_us > before.time_us else "faster"


def _record(change: _Change, is_regression: bool) -> dict[str, Any]:
    before, after = change.before, change.after
    return {
        "problem": change.problem,
        "change": change.kind,
        "regression": is_regression,
        "before_us": change.times[0],
        "after_us": change.times[1],
        "ratio": change.ratio and round(change.ratio, 3),
        "noise_us": round(change.noise_us, 3),
        "before_solver": (before and before.solver) or None,
        "after_solver": (after and after.solver) or None,
        "reason": after and after.fault,
    }


def _cells(change: _Change, is_regression: bool) -> list[str]:
    sides = change.before, change.after
    return [
        change.kind.upper() if is_regression else change.kind,
        *("" if not side else "failed" if side.fault else duration(side.time_us) for side in sides),
        f"{change.ratio - 1:+.0%}" if change.ratio else "",
        duration(change.noise_us) if change.ratio else "",
        " -> ".join(dict.fromkeys(side.solver for side in sides if side and side.solver)),
        change.problem,
    ]


def _summary(changes: Sequence[_Change], regressions: int) -> Iterator[str]:
    for change in changes:
        if change.kind == "broken" and change.after:
            yield f"'{change.problem}' is broken: {change.after.fault}"
    if timed := [change.totals for change in changes if change.ratio]:
        before, after = map(sum, zip(*timed, strict=True))
        totals = f"{duration(before)} before, {duration(after)} after ({after / before - 1:+.1%})"
        yield f"Total of the {counted(len(timed), 'problem')} timed in both: {totals}."
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(change.kind for change in changes).items())
    yield f"{counted(regressions, 'regression') if regressions else 'No regressions'} ({kinds})."
