"""`solvent tune`."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

from solvent import _tune
from solvent.cli.common import Parser, chosen_device, complain, complain_of, positive, print_json, print_table
from solvent.cli.sources import read_problems
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT
from solvent.core.problem import Problem
from solvent.core.registry import with_parts
from solvent.core.tuning import tune
from solvent.core.tuning.result import TuningResult
from solvent.errors import NotApplicableError, UsageError
from solvent.runtime.device import Device


def run(words: Sequence[str]) -> int:
    parser = Parser("tune", "Searches every solver's configs and records the results. A rerun resumes.")
    parser.usage = "%(prog)s [options] (<base> <flags> | PROBLEM... | FILE... | -)"
    parser.add_argument("--budget", type=float, default=tune.BUDGET_SECONDS, help="seconds in all (default 600)")
    parser.add_argument("--timeout", type=float, help="seconds after which one candidate counts as hung")
    parser.add_argument("--workers", type=positive, metavar="N", help="tune on N of this machine's GPUs at once")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="tune on the workers of this dask scheduler")
    parser.add_argument("--wait", type=float, help="seconds to wait while no worker is ready (default 300)")
    arguments, sources = parser.parse_known_args(words)
    uses_cluster = arguments.workers is not None or arguments.scheduler is not None
    if arguments.wait is not None and not uses_cluster:
        raise UsageError("--wait goes with --scheduler or --workers")
    device = None if uses_cluster else chosen_device(arguments.device)
    problems, complaints = read_problems(sources)
    complain_of(complaints)
    if not problems:
        raise UsageError("there is no problem to tune")
    try:
        results, refusals = _here(problems, device, arguments) if device else _on_cluster(problems, arguments)
    except KeyboardInterrupt:
        complain("interrupted; what was measured is recorded, and a rerun resumes")
        raise
    if not results:
        raise UsageError("there is no problem to tune")
    if arguments.json:
        for result in results:
            print_json(_object(result))
    else:
        for identity in dict.fromkeys(result.device for result in results):
            _print_table([result for result in results if result.device == identity])
    _report_trouble(results)
    failed = any(s.failure or s.has_bad_trials or s.verified is False for s in results)
    return 2 if complaints or refusals else int(failed)


def _here(
    problems: Sequence[Problem], device: Device, arguments: argparse.Namespace
) -> tuple[list[TuningResult], list[str]]:
    untuned, refusals = {}, []  # asked now, before these problems become each other's neighbours
    for problem in with_parts(problems):
        try:
            check_size(problem, device)
            untuned[problem] = Ranker(problem, device, CURRENT.get()).untuned()
        except (UsageError, NotApplicableError) as error:
            refusals.append(str(error))
    complain_of(refusals)
    results = _tune.run(list(untuned), device, arguments.budget, arguments.timeout)
    return [TuningResult.of(result, untuned[result.problem], device, CURRENT.get()) for result in results], refusals


def _on_cluster(problems: Sequence[Problem], arguments: argparse.Namespace) -> tuple[list[TuningResult], list[str]]:
    where = arguments.device, arguments.workers, arguments.scheduler
    results, refusals = _tune.run_on_cluster(problems, *where, arguments.budget, arguments.timeout, arguments.wait)
    complain_of(refusals)
    return results, refusals


def _object(result: TuningResult) -> dict[str, Any]:
    best = ("solver", "config", "time_us", "workspace_bytes", "source") if result.solver else ()
    names = ("problem", *best, "verified", "error", "device", "untuned_us", "tried", "left")
    return {name: getattr(result, name) for name in names} | {"reason": result.failure}


def _print_table(results: Sequence[TuningResult]) -> None:
    columns = ("problem", "solver", "config", ">time", ">over untuned", ">tried", ">left")
    print_table(f"Tuned on {results[0].device}", columns, map(_cells, results))
    if shares := [s.time_us / s.untuned_us for s in results if s.time_us and s.untuned_us]:
        some = "they" if len(shares) == len(results) else f"the {len(shares)} of {len(results)} with both times"
        print(f"Untuned, {some} run at {statistics.geometric_mean(shares):.0%} of this speed (geometric mean).")


def _cells(result: TuningResult) -> list[str]:
    time, untuned = result.time_us, result.untuned_us
    speed = [f"{time:,.1f} us" if time else "", f"{untuned / time:.2f}x" if time and untuned else ""]
    counts = [str(result.tried), "" if result.left is None else str(result.left)]
    return [result.problem, result.solver or "", result.config or "", *speed, *counts]


def _report_trouble(results: Sequence[TuningResult]) -> None:
    left = [result.left for result in results if not result.failure]
    counts = {"candidates left": sum(filter(None, left)), "problems not begun": left.count(None)}
    if rest := " and ".join(f"{count} {what}" for what, count in counts.items() if count):
        complain(f"the budget ran out with {rest}; a rerun resumes")
    has_several_devices = len({result.device for result in results}) > 1
    for result in results:
        name = f"'{result.problem}'" + f" on {result.device}" * has_several_devices
        if result.failure:
            complain(f"tuning {name} FAILED: {result.failure}")
        if result.verified is False:
            complain(f"every solver has FAILED on {name}; `solvent db list --json` says how")
