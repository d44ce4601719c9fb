"""`solvent bench`: Solvent's own solvers beside PyTorch and the floor, on layers of real models."""

from __future__ import annotations

import json
import statistics
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from solvent.cli import bench_calls, bench_records
from solvent.cli.common import Parser, chosen_device, print_json, print_table, result_object
from solvent.cli.peer import beside_pytorch, floor_seconds, let_pytorch_tune
from solvent.core.find import Trial, find, precompile
from solvent.core.options import CURRENT, options
from solvent.core.problem import Problem
from solvent.core.ranking import Knowledge, Ranked
from solvent.core.registry import parse_problem
from solvent.core.verification import check_size
from solvent.errors import UsageError
from solvent.runtime import language
from solvent.runtime.device import Device

LAYOUTS = {"channels_last": ":cl", "channels_first": ""}
_HOST_GROUPS = {"calls": bench_calls.run, "records": bench_records.run}


@dataclass(frozen=True)
class Case:
    group: str
    layout: str
    name: str
    count: int
    problem: Problem


@dataclass(frozen=True)
class Row:
    case: Case
    trial: Trial
    source: str
    peer_seconds: float | None
    floor_seconds: float
    has_fault: bool
    """Whether any candidate was wrong or failed, the chosen one or not."""

    @property
    def speedup(self) -> float | None:
        return self.peer_seconds / self.trial.seconds if self.peer_seconds and self.trial.seconds else None


def suite() -> dict[str, Any]:
    return tomllib.loads(resources.files("solvent.cli").joinpath("suite.toml").read_text(encoding="utf-8"))


def cases(name: str, layouts: Sequence[str], dtype: str | None = None) -> Iterator[Case]:
    group = suite()[name]
    for layout in layouts:
        for case in group["cases"]:
            fields = case["problem"].replace("{}", LAYOUTS[layout])
            for direction in case.get("directions", group["directions"]):
                problem = parse_problem(f"{group['primitive']} {direction} {dtype or group['dtype']} {fields}")
                yield Case(name, layout, case["name"], case.get("count", 1), problem)


def run(words: Sequence[str]) -> int:
    groups = suite()
    parser = Parser("bench", "Times Solvent's own solvers, with the vendor off, beside PyTorch and the floor.")
    known = f"{', '.join(groups)}, all, calls (host time and compilations), or records (lookups)"
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{known}; by default resnet50")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this layout")
    parser.add_argument("--dtype", choices=("fp16", "bf16", "tf32", "fp32"), help="instead of the group's own")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--heuristic", action="store_true", help="time the choice made without Find")
    parser.add_argument("--list", action="store_true", help="only print the problems, as `solvent tune -` reads them")
    arguments = parser.parse_intermixed_args(words)
    names = list(dict.fromkeys(n for g in arguments.groups or ["resnet50"] for n in (groups if g == "all" else [g])))
    for name in sorted(set(names) - {*groups, *_HOST_GROUPS}):
        raise UsageError(f"unknown group {name!r}; choose from {known}")
    device = chosen_device(arguments.device)
    if "calls" in names and not device.is_gpu:
        raise UsageError("the group 'calls' needs a GPU: on the CPU, a call's time is its arithmetic")
    layouts = [arguments.layout] if arguments.layout else list(LAYOUTS)
    work = {
        name: [case for case in cases(name, layouts, arguments.dtype) if arguments.case in case.name]
        for name in names
        if name not in _HOST_GROUPS
    }
    if work and not any(work.values()):
        raise UsageError(f"--case {arguments.case!r} matches no case of {', '.join(work)}")
    for case in (case for group in work.values() for case in group):
        if arguments.list:
            print(json.dumps({"problem": str(case.problem)}) if arguments.json else case.problem)
        else:
            check_size(case.problem, device)
    if arguments.list:
        return 0

    if not arguments.json:
        print(f"{device.name}, torch {torch.__version__}, Triton {language.VERSION}, vendor off\n", flush=True)
    let_pytorch_tune()
    status = 0
    with options(vendor=False):
        for name, group in work.items():
            rows = list(_measure(group, device, arguments.heuristic))
            status |= any(row.has_fault for row in rows)
            if rows:
                _report(rows, groups[name].get("weighted", False), arguments.json)
        for name in (name for name in names if name in _HOST_GROUPS):
            _HOST_GROUPS[name](device, arguments.json)
    return status


def _measure(group: Sequence[Case], device: Device, heuristic: bool) -> Iterator[Row]:
    def own(case: Case) -> list[Ranked]:
        knowledge = Knowledge(case.problem, device, CURRENT.get())
        ranking = [r for r in knowledge.unbarred() if r.solution.solver.family != "vendor"]  # whatever a switch says
        if not ranking:
            raise UsageError(f"only the vendor is left for '{case.problem}'")
        return ranking[:1] if heuristic else [r for r in ranking if r.solution in knowledge.contenders(ranking)]

    choices = {case: own(case) for case in group}
    console = Console(stderr=True)
    with console.status("Compiling"):
        precompile((ranked.solution for ranking in choices.values() for ranked in ranking), device)
    # Without refreshes, no other thread runs while the host is timed.
    for case in track(
        group, "Timing", auto_refresh=False, console=console, transient=True, disable=not console.is_terminal
    ):
        trials = find([ranked.solution for ranked in choices[case]], device)
        best, peer = trials[0], None
        if not best.is_bad:  # timed again: the least of several times is biased low
            seconds, peer = beside_pytorch(best.solution, device)
            best = replace(best, seconds=seconds)
        source = choices[case][0].source if heuristic else "find"
        yield Row(case, best, source, peer, floor_seconds(case.problem, device), any(t.is_bad for t in trials))


def _speedup(pairs: Sequence[tuple[int, float, float]], weighted: bool) -> float:
    """From (count, Solvent's seconds, PyTorch's seconds)."""
    if weighted:
        return sum(count * peer for count, _, peer in pairs) / sum(count * own for count, own, _ in pairs)
    return statistics.geometric_mean(peer / own for _, own, peer in pairs)


def summaries(rows: Sequence[Row], weighted: bool) -> Iterator[dict[str, Any]]:
    """One for each layout, and one for each side's better layout."""
    times: dict[str, dict[str, tuple[int, float, float]]] = {}
    for row in rows:
        if row.trial.seconds and row.peer_seconds:
            label = f"{row.case.name} {row.case.problem.direction}"
            times.setdefault(row.case.layout, {})[label] = row.case.count, row.trial.seconds, row.peer_seconds
    if len(times) == 2:
        a, b = times.values()
        times["best"] = {k: (a[k][0], min(a[k][1], b[k][1]), min(a[k][2], b[k][2])) for k in a if k in b}
    for layout, pairs in times.items():
        worst, label = min((peer / own, label) for label, (_, own, peer) in pairs.items())
        yield {
            "group": rows[0].case.group,
            "layout": layout,
            "speedup": round(_speedup(list(pairs.values()), weighted), 3),
            "total_us": round(sum(count * own for count, own, _ in pairs.values()) * 1e6, 1),
            "peer_total_us": round(sum(count * peer for count, _, peer in pairs.values()) * 1e6, 1),
            "worst_speedup": round(worst, 3),
            "worst_case": label,
        }


def _report(rows: Sequence[Row], weighted: bool, as_json: bool) -> None:
    records = [
        {
            "group": row.case.group,
            "layout": row.case.layout,
            "case": row.case.name,
            "direction": row.case.problem.direction,
            "count": row.case.count,
            **result_object(row.trial, row.source),
            "peer_us": row.peer_seconds and round(row.peer_seconds * 1e6, 3),
            "floor_us": round(row.floor_seconds * 1e6, 3),
            "speedup": row.speedup and round(row.speedup, 3),
        }
        for row in rows
    ]
    totals = list(summaries(rows, weighted))
    if as_json:
        for record in records + totals:
            print_json(record)
        return

    def cells(record: dict[str, Any], keys: str) -> list[str]:
        formats = {"us": "{:,.1f}", "speedup": "{:.2f}x"}
        values = [(record[key], formats.get(key.rpartition("_")[2], "{}")) for key in keys.split()]
        return ["" if v is None else "yes" if v is True else "NO" if v is False else f.format(v) for v, f in values]

    name = rows[0].case.group
    print_table(
        name,
        (
            "layout",
            "case",
            "direction",
            ">count",
            ">Solvent us",
            ">PyTorch us",
            ">floor us",
            ">speed",
            "verified",
            "solver",
        ),
        (cells(r, "layout case direction count time_us peer_us floor_us speedup verified solver") for r in records),
    )
    print_table(
        f"{name}: " + ("ratio of total times, weighted by count" if weighted else "geometric mean"),
        ("layout", ">speed", ">Solvent us", ">PyTorch us", ">worst", "worst case"),
        (cells(total, "layout speedup total_us peer_total_us worst_speedup worst_case") for total in totals),
    )
