"""`solvent tune`."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from solvent import _tune
from solvent.cli.common import Parser, chosen_device, print_json, print_table, ranked_object
from solvent.cli.sources import read_problems
from solvent.core import tuning
from solvent.core.options import CURRENT
from solvent.core.ranking import Knowledge
from solvent.core.registry import with_parts
from solvent.core.solver import Solution
from solvent.core.verification import check_size
from solvent.errors import NotApplicableError, UsageError
from solvent.runtime.device import Device


def run(words: Sequence[str]) -> int:
    parser = Parser("tune", "Searches every solver's configs and records the results. A rerun resumes.")
    parser.usage = "%(prog)s [options] (<base> <flags> | PROBLEM... | FILE... | -)"
    parser.add_argument("--budget", type=float, default=tuning.BUDGET_SECONDS, help="seconds in all (default 600)")
    parser.add_argument("--timeout", type=float, help="seconds after which one candidate counts as hung")
    arguments, sources = parser.parse_known_args(words)
    device = chosen_device(arguments.device)
    problems, complaints = read_problems(sources)
    untuned = {}  # asked now, before these problems become each other's neighbours
    for problem in with_parts(problems):
        try:
            check_size(problem, device)
            untuned[problem] = Knowledge(problem, device, CURRENT.get()).untuned()
        except (UsageError, NotApplicableError) as error:
            complaints.append(str(error))
    for complaint in complaints:
        print(f"solvent: {complaint}", file=sys.stderr)
    if not untuned:
        raise UsageError("there is no problem to tune")

    try:
        results = _tune.run(list(untuned), device, arguments.budget, arguments.timeout)
    except KeyboardInterrupt:
        print("solvent: interrupted; what was measured is recorded, and a rerun resumes", file=sys.stderr)
        raise
    rows = [_row(result, untuned[result.problem], device) for result in results]
    if arguments.json:
        for row in rows:
            print_json(row)
    else:
        print_table(
            f"Tuned on {device.identity}",
            ("problem", "solver", "config", ">time", ">over untuned", ">tried", ">left"),
            map(_cells, rows),
        )
        if shares := [row["time_us"] / row["untuned_us"] for row in rows if row.get("time_us") and row["untuned_us"]]:
            some = "they" if len(shares) == len(rows) else f"the {len(shares)} of {len(rows)} with both times"
            print(f"Untuned, {some} run at {statistics.geometric_mean(shares):.0%} of this speed (geometric mean).")
    if left := sum(len(result.remaining) for result in results if not result.failure):
        print(f"solvent: the budget ran out with {left} candidates left; a rerun resumes", file=sys.stderr)
    for result in (result for result in results if result.failure):
        print(f"solvent: tuning '{result.problem}' FAILED: {result.failure}", file=sys.stderr)
    lost = [row["problem"] for row in rows if "solver" not in row]
    for problem in lost:
        print(f"solvent: every solver has FAILED on '{problem}'; `solvent db list --json` says how", file=sys.stderr)
    failed = any(result.failure or any(trial.is_bad for trial in result.trials) for result in results)
    return 2 if complaints else int(failed or bool(lost))


def _row(result: tuning.Result, guess: Solution, device: Device) -> dict[str, Any]:
    knowledge = Knowledge(result.problem, device, CURRENT.get())
    ranking, untuned = knowledge.unbarred(), knowledge.entries.get(guess)
    best = ranked_object(replace(ranking[0], estimate=None), device) if ranking else {"problem": str(result.problem)}
    entry = knowledge.entries.get(ranking[0].solution) if ranking else None
    return best | {
        "verified": (ranking[0].is_proven or None) if ranking else False,
        "error": entry and entry.error,
        "untuned_us": untuned and untuned.seconds and round(untuned.seconds * 1e6, 3),
        "tried": len(result.trials),
        "left": len(result.remaining),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    time, untuned = row.get("time_us"), row["untuned_us"]
    speed = [f"{time:,.1f} us" if time else "", f"{untuned / time:.2f}x" if time and untuned else ""]
    return [row["problem"], row.get("solver", ""), row.get("config", ""), *speed, str(row["tried"]), str(row["left"])]
