"""`solvent bench`: Solvent's own solvers beside PyTorch and the roofline, on layers of real models."""

from __future__ import annotations

import argparse
import json
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from rich.console import Console
from rich.progress import track

from solvent.cli import layers
from solvent.cli.bench import calls, records
from solvent.cli.bench.baseline import beside_pytorch, compiled_seconds, let_pytorch_tune, roofline_seconds
from solvent.cli.bench.report import BenchCase, Row, report, setup, setup_text
from solvent.cli.common import Parser, chosen_device, positive
from solvent.cli.layers import LAYOUTS
from solvent.cli.sources import read_problems
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.measure.find import find
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT, options
from solvent.core.registry import parse_problem
from solvent.core.tuning.processes import compile_ahead
from solvent.errors import UsageError
from solvent.runtime.device import Device

_HOST_GROUPS = {"calls": calls.run, "records": records.run}


def suite() -> dict[str, Any]:
    return tomllib.loads(resources.files("solvent.cli.bench").joinpath("suite.toml").read_text(encoding="utf-8"))


def cases(name: str, layouts: Sequence[str], dtype: str | None = None) -> Iterator[BenchCase]:
    groups = suite()
    group = groups[name]
    listed = groups[group["cases"]]["cases"] if isinstance(group["cases"], str) else group["cases"]
    own, kind = list(group.get("layouts", LAYOUTS)), dtype or group["dtype"]
    for layout in (layout for layout in layouts if layout in own):
        for case in (case for case in listed if "{}" in case["problem"] or layout == own[0]):
            for direction in case.get("directions", group["directions"]):
                extra = group.get("fields", {}).get(direction, "").replace("{x}", case["problem"].partition("=")[2])
                fields = f"{case['problem']} {extra}".replace("{}", LAYOUTS[layout])
                fields = fields.replace("{type}", kind.replace("tf32", "fp32"))
                problem = parse_problem(f"{group['primitive']} {direction} {kind} {fields}")
                yield BenchCase(name, layout, case["name"], case.get("count", 1), problem)


def _file_cases(path: str, layouts: Sequence[str], dtype: str | None, batch: int | None) -> Iterator[BenchCase]:
    problems, complaints = read_problems([path], only_files=True)
    if complaints or not problems:
        raise UsageError("\n".join(complaints) or f"{path} holds no problem")
    for layout in layouts:
        varied = (layers.varied(p, batch, dtype, layout) for p in problems if layers.has_layout(p, layout))
        for problem in dict.fromkeys(varied):
            yield BenchCase(path, layout, layers.name(problem), 1, problem)


def _work(names: Sequence[str], arguments: argparse.Namespace) -> dict[str, list[BenchCase]]:
    """The cases of each group and file that the flags leave."""
    layouts = [arguments.layout] if arguments.layout else list(LAYOUTS)
    dtype, batch = arguments.dtype, arguments.batch
    work = {
        name: [replace(case, problem=layers.varied(case.problem, batch)) for case in cases(name, layouts, dtype)]
        for name in names
    }
    for path in dict.fromkeys(arguments.file):
        if path in work:
            raise UsageError(f"--file {path} has the name of a group that also runs; write ./{path}")
        work[path] = list(_file_cases(path, layouts, dtype, batch))
    problems = [case.problem for group in work.values() for case in group]
    directions = layers.chosen_directions(problems, arguments.direction)
    work = {
        name: [case for case in group if arguments.case in case.name and case.problem.direction in directions]
        for name, group in work.items()
    }
    if work and not any(work.values()):
        raise UsageError(f"--case {arguments.case!r} matches no case of {', '.join(work)} in {' or '.join(layouts)}")
    return work


def run(words: Sequence[str]) -> int:
    groups = suite()
    parser = Parser("bench", "Times Solvent's own solvers, with the vendor off, beside PyTorch and the roofline.")
    known = f"{', '.join(groups)}, all, calls (host time and compilations), or records (lookups)"
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{known}; by default resnet50")
    parser.add_argument("--file", action="append", default=[], help="a group of your own: problem or driver lines")
    parser.add_argument("--layout", choices=LAYOUTS, help="only this layout")
    parser.add_argument("--dtype", choices=("fp16", "bf16", "tf32", "fp32"), help="instead of the group's own")
    parser.add_argument("--batch", type=positive, help="instead of each case's own")
    parser.add_argument("--direction", nargs="+", help="only these directions, such as fwd bwd wrw")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--heuristic", action="store_true", help="time the choice made without Find")
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile, where it has its own kernels")
    parser.add_argument("--list", action="store_true", help="only print the problems, as `solvent tune -` reads them")
    arguments = parser.parse_intermixed_args(words)
    asked = arguments.groups or ([] if arguments.file else ["resnet50"])
    names = list(dict.fromkeys(n for g in asked for n in (groups if g == "all" else [g])))
    for name in sorted(set(names) - {*groups, *_HOST_GROUPS}):
        raise UsageError(f"unknown group {name!r}; choose from {known}")
    device = chosen_device(arguments.device)
    if "calls" in names and not device.is_gpu:
        raise UsageError("the group 'calls' needs a GPU: on the CPU, a call's time is its arithmetic")
    work = _work([name for name in names if name not in _HOST_GROUPS], arguments)
    for case in (case for group in work.values() for case in group):
        if arguments.list:
            print(json.dumps({"problem": str(case.problem)}) if arguments.json else case.problem)
        else:
            check_size(case.problem, device)
    if arguments.list:
        return 0

    facts = setup(device) | {"batch": arguments.batch}
    if not arguments.json:
        print(f"{setup_text(facts)}, vendor off\n", flush=True)
    let_pytorch_tune()
    status = 0
    with options(vendor=False):
        for name, group in work.items():
            rows = list(_measure(group, device, arguments.heuristic, arguments.compiled))
            status |= any(row.has_fault for row in rows)
            if rows:
                report(rows, groups[name] if name in names else {}, facts, arguments.direction, arguments.json)
        for name in (name for name in names if name in _HOST_GROUPS):
            _HOST_GROUPS[name](device, arguments.json)
    return status


def _measure(group: Sequence[BenchCase], device: Device, heuristic: bool, compiled: bool) -> Iterator[Row]:
    def own(case: BenchCase) -> list[Ranked]:
        ranker = Ranker(case.problem, device, CURRENT.get())
        # A more specific switch may have turned a vendor solver on again.
        ranking = [r for r in ranker.without_rejected() if r.solution.solver.family != "vendor"]
        if not ranking:
            raise UsageError(f"only the vendor is left for '{case.problem}'")
        contenders = ranker.contenders(ranking)
        return ranking[:1] if heuristic else [ranked for ranked in ranking if ranked.solution in contenders]

    choices = {case: own(case) for case in group}
    console = Console(stderr=True)
    with console.status("Compiling"):
        compile_ahead([ranked.solution for ranking in choices.values() for ranked in ranking], device)
    # Without refreshes, no other thread runs while the host is timed.
    for case in track(
        group, "Timing", auto_refresh=False, console=console, transient=True, disable=not console.is_terminal
    ):
        trials = find([ranked.solution for ranked in choices[case]], device)
        best, baseline = trials[0], None
        if not best.is_bad:  # timed again: the least of several times is biased low
            seconds, baseline = beside_pytorch(best.solution, device)
            best = replace(best, seconds=seconds)
        source = choices[case][0].source if heuristic else "find"
        compiled_time = compiled_seconds(case.problem, device) if compiled else None
        roofline, has_fault = roofline_seconds(case.problem, device), any(trial.is_bad for trial in trials)
        yield Row(case, best, source, baseline, roofline, has_fault, compiled_time)
