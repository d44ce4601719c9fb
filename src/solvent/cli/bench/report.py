"""The benchmark's rows, their summaries, and the printing of both."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import solvent
from solvent.cli.common import print_json, print_table, result_object
from solvent.core.measure.find import Trial
from solvent.core.problem import Problem
from solvent.runtime import language
from solvent.runtime.device import Device

_ROW_COLUMNS = {
    "layout": "layout",
    "case": "case",
    "direction": "direction",
    "count": ">count",
    "time_us": ">Solvent us",
    "peer_us": ">PyTorch us",
    "compiled_us": ">compiled us",
    "floor_us": ">roofline us",
    "speedup": ">speed",
    "verified": "verified",
    "solver": "solver",
}
_TOTAL_COLUMNS = {
    "layout": "layout",
    "directions": "directions",
    "peer": "against",
    "speedup": ">speed",
    "total_us": ">Solvent us",
    "peer_total_us": ">PyTorch us",
    "worst_speedup": ">worst",
    "worst_case": "worst case",
}


@dataclass(frozen=True)
class BenchCase:
    group: str
    layout: str
    name: str
    count: int
    problem: Problem


@dataclass(frozen=True)
class Row:
    case: BenchCase
    trial: Trial
    source: str
    baseline_seconds: float | None
    roofline_seconds: float
    has_fault: bool
    """Whether any candidate was wrong or failed, the chosen one or not."""
    compiled_seconds: float | None = None

    @property
    def speedup(self) -> float | None:
        return self.baseline_seconds / self.trial.seconds if self.baseline_seconds and self.trial.seconds else None


def setup(device: Device) -> dict[str, Any]:
    """The hardware and versions that a result holds for."""
    return {
        "device": device.name if device.is_gpu else device.identity,
        "solvent": solvent.__version__,
        "torch": str(torch.__version__),
        "triton": language.VERSION if device.is_gpu else None,
        "cudnn": _cudnn_version() if device.is_nvidia else None,
    }


def _cudnn_version() -> str | None:
    number = torch.backends.cudnn.version()
    return f"{number // 10000}.{number // 100 % 100}" if number else None


def setup_text(facts: dict[str, Any]) -> str:
    """The hardware and versions as text. `facts` is from `setup`, or a saved row that may lack some."""
    names = {"device": "", "solvent": "Solvent ", "torch": "torch ", "cudnn": "cuDNN ", "triton": "Triton "}
    return ", ".join(f"{name}{facts[key]}" for key, name in names.items() if facts.get(key))


def _speedup(pairs: Sequence[tuple[int, float, float]], weighted: bool) -> float:
    """The mean speed-up of cases, each given as (count, Solvent's seconds, PyTorch's seconds)."""
    if weighted:
        return sum(count * baseline for count, _, baseline in pairs) / sum(count * own for count, own, _ in pairs)
    return statistics.geometric_mean(baseline / own for _, own, baseline in pairs)


def summaries(
    rows: Sequence[Row], group: dict[str, Any], only: Sequence[str] | None = None
) -> Iterator[dict[str, Any]]:
    """Totals against each baseline, by direction if the group says so. `only` names the rows' directions."""
    directions = group["directions"] if group.get("apart") else ["all"]
    for baseline, direction in itertools.product(("eager", "compiled"), directions):
        chosen = [row for row in rows if direction in ("all", row.case.problem.direction)]
        if baseline == "compiled":
            chosen = [replace(row, baseline_seconds=row.compiled_seconds) for row in chosen]
        for summary in _by_layout(chosen, group.get("weighted", False)):
            yield summary | {
                "peer": baseline,
                "directions": " ".join(only) if only and direction == "all" else direction,
            }


def _by_layout(rows: Sequence[Row], weighted: bool) -> Iterator[dict[str, Any]]:
    """A summary for each layout, and one that takes each side's better layout."""
    times: dict[str, dict[str, tuple[int, float, float]]] = {}
    for row in rows:
        if row.trial.seconds and row.baseline_seconds:
            label = f"{row.case.name} {row.case.problem.direction}"
            times.setdefault(row.case.layout, {})[label] = row.case.count, row.trial.seconds, row.baseline_seconds
    if len(times) == 2:
        a, b = times.values()
        times["best"] = {k: (a[k][0], min(a[k][1], b[k][1]), min(a[k][2], b[k][2])) for k in a if k in b}
    for layout, pairs in ((layout, pairs) for layout, pairs in times.items() if pairs):
        worst, label = min((baseline / own, label) for label, (_, own, baseline) in pairs.items())
        yield {
            "group": rows[0].case.group,
            "layout": layout,
            "speedup": round(_speedup(list(pairs.values()), weighted), 3),
            "total_us": round(sum(count * own for count, own, _ in pairs.values()) * 1e6, 1),
            "peer_total_us": round(sum(count * baseline for count, _, baseline in pairs.values()) * 1e6, 1),
            "worst_speedup": round(worst, 3),
            "worst_case": label,
        }


def report(
    rows: Sequence[Row], group: dict[str, Any], facts: dict[str, Any], only: Sequence[str] | None, as_json: bool
) -> None:
    records = [
        {
            "group": row.case.group,
            "layout": row.case.layout,
            "case": row.case.name,
            "direction": row.case.problem.direction,
            "count": row.case.count,
            **result_object(row.trial, row.source),
            "peer_us": row.baseline_seconds and round(row.baseline_seconds * 1e6, 3),
            "compiled_us": row.compiled_seconds and round(row.compiled_seconds * 1e6, 3),
            "floor_us": round(row.roofline_seconds * 1e6, 3),
            "speedup": row.speedup and round(row.speedup, 3),
        }
        for row in rows
    ]
    totals = list(summaries(rows, group, only))
    if as_json:
        for record in records + totals:
            print_json(record | facts)
        return

    name = rows[0].case.group + (f" at batch {facts['batch']}" if facts["batch"] else "")
    columns = [key for key in _ROW_COLUMNS if key != "compiled_us" or any(row.compiled_seconds for row in rows)]
    print_table(name, [_ROW_COLUMNS[key] for key in columns], (_cells(record, columns) for record in records))
    mean = "ratio of total times, weighted by count" if group.get("weighted") else "geometric mean"
    print_table(f"{name}: {mean}", list(_TOTAL_COLUMNS.values()), (_cells(total, _TOTAL_COLUMNS) for total in totals))


def _cells(record: dict[str, Any], keys: Iterable[str]) -> list[str]:
    formats = {"us": "{:,.1f}", "speedup": "{:.2f}x"}
    values = [(record[key], formats.get(key.rpartition("_")[2], "{}")) for key in keys]
    return ["" if v is None else "yes" if v is True else "NO" if v is False else f.format(v) for v, f in values]
