"""A replay's results as records, and as a table, JSON lines or CSV."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from solvent.cli.bench.baseline import Peaks
from solvent.cli.bench.report import setup_text
from solvent.cli.common import counted, duration, failure_object, print_problem_table, result_object
from solvent.cli.replay.measure import Measurement
from solvent.core.measure.find import Outcome
from solvent.core.text_files import printable

Record = dict[str, Any]

VENDOR_MARK = "*"
_FORMULA_SIGNS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Run:
    sources: Sequence[str]
    facts: dict[str, Any]
    """The device and the versions."""
    records: Sequence[Record]
    """The longest total first, then the failures."""
    peaks: dict[str, Peaks]
    gaps: Sequence[str]
    """A sentence for each part of the workload that was not run."""
    warnings: Sequence[str]

    @property
    def timed(self) -> list[Record]:
        return [record for record in self.records if record["verified"]]

    @property
    def total_us(self) -> float:
        return float(sum(record["total_us"] for record in self.timed))

    def having(self, key: str) -> list[Record]:
        return [record for record in self.timed if record[key]]


def total_us(records: Sequence[Record], key: str = "time_us") -> float:
    return float(sum(record["count"] * record[key] for record in records))


def ratio(records: Sequence[Record], key: str) -> float:
    """The total of `key` over Solvent's total, for the same problems."""
    return total_us(records, key) / total_us(records)


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e6, 3)


def ranked_records(measurements: Sequence[Measurement], facts: dict[str, Any]) -> list[Record]:
    return sorted((record_of(each) | facts for each in measurements), key=lambda record: -(record["total_us"] or 0))


def record_of(measurement: Measurement) -> Record:
    item, trial, baseline = measurement.item, measurement.trial, measurement.baseline_seconds
    result = result_object(trial, measurement.source) if trial else failure_object(item.problem, measurement.failure)
    seconds, recorded = trial.seconds if trial else None, item.recorded
    return {
        "problem": result["problem"],
        "count": item.count,
        "total_us": _microseconds(seconds and seconds * item.count),
        "time_us": result["time_us"],
        "noise_us": _microseconds(measurement.noise_seconds),
        "peer_us": _microseconds(baseline),
        "speedup": round(baseline / seconds, 3) if baseline and seconds else None,
        "floor_us": _microseconds(measurement.roofline_seconds),
        "verified": result["verified"],
        "outcome": (trial.outcome if trial else Outcome.FAILED).value,
        **result,
        "vendor": bool(trial and trial.solution.solver.family == "vendor"),
        "flops": item.problem.flops,
        "bytes": item.problem.bytes,
        "recorded_us": _microseconds(recorded.seconds) if recorded else None,
        "recorded_solver": printable(recorded.solver) if recorded else None,
        "recorded_device": printable(recorded.device) if recorded and recorded.device else None,
        "file": printable(item.source),
        "line": item.line,
    }


def json_lines(records: Sequence[Record]) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in records)


def csv_text(records: Sequence[Record]) -> str:
    text = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record if key != "outputs"))
    rows = ([_csv_cell(record.get(key)) for key in columns] for record in records)
    csv.writer(text, lineterminator="\n").writerows([columns, *rows])
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """A value for CSV. Text that starts like a formula is quoted, as a spreadsheet would run it."""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) else text
    return json.dumps(value) if isinstance(value, bool) else value


def notes(run: Run) -> list[str]:
    """What a reader must know, so as not to take a figure for something else."""
    found = []
    if vendors := run.having("vendor"):
        own = [record for record in run.having("peer_us") if not record["vendor"]]
        others = f" On the others, Solvent has {ratio(own, 'peer_us'):.2f}x PyTorch's speed." if own else ""
        found.append(
            f"{VENDOR_MARK} PyTorch's own kernel was chosen for {counted(len(vendors), 'problem')} "
            f"({total_us(vendors) / run.total_us:.0%} of the time), so that speed is not Solvent's own.{others} "
            "SOLVENT_VENDOR=0 leaves only Solvent's solvers."
        )
    if recorded := [record for record in run.records if record["recorded_us"] is not None]:
        devices = ", ".join(dict.fromkeys(record["recorded_device"] or "not named" for record in recorded))
        found.append(
            f"A find-db's time is MIOpen's, recorded on another device ({devices}). It is no part of any ratio."
        )
    return found


def summary(run: Run) -> list[str]:
    failed = len(run.records) - len(run.timed)
    failures = f", {failed:,} FAILED" if failed else ""
    lines = [f"{len(run.timed):,} of {counted(len(run.records), 'problem')} verified{failures}."]
    if run.timed:
        lines.append(f"Total: {duration(run.total_us)} in {counted(sum(r['count'] for r in run.timed), 'call')}.")
    for key, name, phrase in (
        ("peer_us", "PyTorch", "{:.2f}x its speed"),
        ("floor_us", "Roofline", "{:.0%} of its speed"),
    ):
        if records := run.having(key):
            some = f" for {len(records):,} of the problems" * (len(records) < len(run.timed))
            speed = phrase.format(ratio(records, key))
            lines.append(f"{name}: {duration(total_us(records, key))}{some}; Solvent has {speed}.")
    return lines + notes(run)


def speed_text(record: Record) -> str:
    return f"{VENDOR_MARK * record['vendor']}{record['speedup']:.2f}x" if record["speedup"] else ""


def print_run(run: Run) -> None:
    total = run.total_us

    def cells(record: Record) -> dict[str, str]:
        return {
            ">total": duration(record["total_us"]) if record["verified"] else "FAILED",
            ">share": f"{record['total_us'] / total:.0%}" if record["verified"] else "",
            ">count": f"{record['count']:,}",
            ">Solvent": duration(record["time_us"]),
            ">PyTorch": duration(record["peer_us"]),
            ">speed": speed_text(record),
            ">roofline": duration(record["floor_us"]),
            ">find-db": duration(record["recorded_us"]),
            "solver": (record["solver"] or "") + VENDOR_MARK * record["vendor"],
            "problem": record["problem"],
        }

    rows = list(map(cells, run.records))
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    print_problem_table(setup_text(run.facts), columns, [[row[name] for name in columns] for row in rows])
    print(*summary(run), sep="\n")
