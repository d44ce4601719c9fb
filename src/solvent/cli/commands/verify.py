"""`solvent verify`: checks every layer in some files, in several types and layouts."""

from __future__ import annotations

import argparse
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from solvent.cli import layers
from solvent.cli.common import (
    Parser,
    chosen_device,
    complain,
    complain_of,
    failure_object,
    positive,
    print_json,
    print_table,
    result_object,
)
from solvent.cli.progress import with_progress
from solvent.cli.sources import read_problems
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT, resolved
from solvent.core.problem import Problem
from solvent.core.tuning.runner import check_seconds
from solvent.core.tuning.sweep import FIND, IMMEDIATE, MODES, ProblemReport, sweep
from solvent.errors import UsageError
from solvent.runtime.compiler import usable_cores
from solvent.runtime.device import Device

_MAX_JOBS = 8


def _parser() -> Parser:
    parser = Parser("verify", "Checks Solvent's own solvers on every distinct layer, in all its directions.")
    parser.usage = "%(prog)s (FILE... | - | PROBLEM... | <base> <flags>) [options]"
    parser.add_argument("--batch", type=positive, default=2, help="in place of each line's own (default 2)")
    parser.add_argument("--dtype", nargs="+", choices=layers.TYPES, help="each of these, in place of each line's own")
    parser.add_argument("--layout", nargs="+", choices=layers.LAYOUTS, help="likewise")
    parser.add_argument("--direction", nargs="+", help="only these directions, such as fwd bwd wrw")
    parser.add_argument("--mode", choices=MODES, help="only Find's candidates, or only what a default call runs")
    parser.add_argument("--jobs", type=positive, help=f"processes that check (on a GPU up to {_MAX_JOBS}, else 1)")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which the rest is left")
    parser.add_argument("--timeout", type=float, help="seconds after which one candidate counts as hung")
    return parser


def run(words: Sequence[str]) -> int:
    start = time.monotonic()
    arguments, sources = _parser().parse_known_args(words)
    check_seconds(arguments.budget, arguments.timeout)
    device = chosen_device(arguments.device)
    given, complaints = read_problems(sources)
    problems = _problems(given, arguments, device, complaints)
    complain_of(complaints)
    if not problems:
        raise UsageError("there is no problem to verify; name a file, or - for standard input")

    modes = [arguments.mode] if arguments.mode else MODES
    # On the CPU, one process already uses every core.
    jobs = arguments.jobs or (max(1, min(_MAX_JOBS, usable_cores() // 2)) if device.is_gpu else 1)
    budget = arguments.budget - (time.monotonic() - start)
    checks, faults, done, failed = Counter[tuple[str, str]](), Counter[tuple[str, str]](), 0, 0
    with closing(sweep(problems, device, resolved(CURRENT.get()), modes, jobs, budget, arguments.timeout)) as reports:
        for report in with_progress(reports, "Verifying", len(problems)):
            results = list(_results(report))
            done, failed = done + 1, failed + (not all(result["verified"] for result in results))
            for result in results:
                key = result["mode"], result["solver"] or ""
                checks[key] += 1
                if arguments.json:
                    print_json(result)
                if not result["verified"]:
                    faults[key] += 1
                    complain(_failure(result))

    if checks and not arguments.json:
        rows = ((*key, str(checks[key]), str(faults[key])) for key in sorted(checks))
        print_table(f"Checked on {device.identity}, vendor off", ("mode", "solver", ">checks", ">failed"), rows)
    left = len(problems) - done
    summary = f"{done - failed} of {len(problems)} problems verified" + f", {failed} FAILED" * bool(failed)
    summary += f", {left} left when the budget ran out" * bool(left)
    summary += f" ({checks.total()} checks in {time.monotonic() - start:.0f} s)"
    print(summary, file=sys.stderr if arguments.json else sys.stdout)
    return 2 if complaints else int(bool(failed or left))


def _problems(
    given: Sequence[Problem], arguments: argparse.Namespace, device: Device, complaints: list[str]
) -> list[Problem]:
    """The problems, a type and layout at a time, so that a run cut short finishes some. Adds to `complaints`."""
    varied: dict[Problem, None] = {}
    for dtype, layout, problem in itertools.product(arguments.dtype or [None], arguments.layout or [None], given):
        try:
            varied[layers.varied(problem, arguments.batch, dtype, layout)] = None
        except UsageError as error:
            complaints.append(f"'{problem}' at batch {arguments.batch}: {error}")
    turned = dict.fromkeys(problem for layer in varied for problem in layers.all_directions(layer))
    directions, problems = layers.chosen_directions(turned, arguments.direction), []
    for problem in (problem for problem in turned if problem.direction in directions):
        try:
            check_size(problem, device)
            problems.append(problem)
        except UsageError as error:
            complaints.append(str(error))
    return problems


def _results(report: ProblemReport) -> Iterator[dict[str, Any]]:
    def failed(mode: str, reason: str) -> dict[str, Any]:
        return failure_object(report.problem, reason) | {"mode": mode}

    for trial in report.trials:
        yield result_object(trial, "find") | {"mode": FIND}
    if report.call:
        for reason in report.call.passed_over:
            yield failed(IMMEDIATE, f"the call passed over {reason}")
        yield result_object(report.call.trial, report.call.source) | {"mode": IMMEDIATE}
    if report.failure:
        yield failed(*report.failure)


def _failure(result: dict[str, Any]) -> str:
    culprit = f"{result['solver']}:{result['config']}: " if result["solver"] else ""
    return f"'{result['problem']}' FAILED in {result['mode']} mode: {culprit}{result['reason']}"
