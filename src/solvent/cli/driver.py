"""`solvent <base> <flags>`, which mirrors MIOpenDriver, and `solvent solvers`."""

from __future__ import annotations

import argparse
import difflib
import logging
import math
import statistics
import time
from collections.abc import Sequence

from solvent.cli.common import (
    Parser,
    by_solver,
    check_size,
    chosen_device,
    print_json,
    print_ranking,
    print_table,
    result_object,
)
from solvent.core import registry
from solvent.core.find import Outcome, Trial, find
from solvent.core.options import CURRENT, find_mode
from solvent.core.problem import Problem
from solvent.core.selection import candidates, why_excluded
from solvent.core.solver import Solution
from solvent.core.timing import time_once
from solvent.core.verification import random_inputs
from solvent.errors import UsageError
from solvent.miopen import flags
from solvent.miopen.bases import base
from solvent.miopen.command import Job, algorithm_number, solution_number
from solvent.runtime.device import Device

log = logging.getLogger("solvent")


def _parse(command: str, name: str, words: Sequence[str]) -> tuple[argparse.Namespace, flags.Values, list[Job]]:
    """Takes Solvent's own flags out from among MIOpen's pairs, whose values may begin with a dash."""
    table = base(name)
    parser = Parser(command, "Runs a layer, given MIOpenDriver's flags.", add_help=False)
    parser.add_argument("--all", action="store_true", help="run and verify every applicable solver")
    own: list[str] = []
    theirs: list[str] = []
    rest = list(words)
    while rest:
        if rest[0] in ("-h", "--help", "-?"):
            print(f"{parser.format_help()}\nMIOpenDriver's flags:\n{flags.describe(table.flags)}")
            raise SystemExit(0)
        alone = rest[0] in ("--json", "--all") or rest[0].startswith("--device=")
        (own if alone or rest[0] == "--device" else theirs).extend(rest[: 2 - alone])
        del rest[: 2 - alone]
    values = flags.Values(table.flags, theirs)
    return parser.parse_args(own), values, table.jobs(values)


def list_solvers(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(
            "usage: solvent solvers <base> <flags> [--device DEVICE] [--json]\n\nSays which solvers apply, or why not."
        )
        return 0 if words else 2
    arguments, _, jobs = _parse(f"solvers {words[0]}", words[0], words[1:])
    device = chosen_device(arguments.device)
    for problem in (job.problem for job in jobs):
        reasons = {s.id: why_excluded(s, problem, device, CURRENT.get()) for s in registry.solvers_for(problem)}
        if arguments.json:
            for solver, reason in reasons.items():
                print_json({"problem": str(problem), "solver": solver, "applicable": not reason, "reason": reason})
        else:
            rows = [(solver, "no" if reason else "yes", reason or "") for solver, reason in reasons.items()]
            print_table(str(problem), ("solver", "applies", "why not"), rows)
    return 0


def run(name: str, words: Sequence[str]) -> int:
    arguments, values, jobs = _parse(name, name, words)
    device = chosen_device(arguments.device)
    repeats, verify = values.integer("iter", 1, 100_000), values.integer("verify") == 1
    timed, wall = values.integer("time") == 1, values.integer("wall") > 0
    prefix = _requested(values.text("solution"), jobs[0].problem.primitive)
    immediate = prefix is not None or find_mode(CURRENT.get(), "normal") == "fast"
    for job in jobs:
        check_size(job.problem, device)
    # A solver named for a layer is not meant for its bias gradient.
    choices = [_choices(job.problem, device, prefix if job.problem.direction != "bias" else "") for job in jobs]

    if not arguments.json:
        print("MIOpenDriver", name, *words)
        print(f"Device: {device.name}")
    status = 0
    for job, solutions in zip(jobs, choices, strict=True):
        if immediate and not arguments.json:
            _print_solutions(job, solutions, device)
        alone = immediate and not arguments.all
        start = time.perf_counter()
        tried = solutions[:1] if alone else solutions
        trials = find(tried, device, thorough=arguments.all, verify=verify or not alone, repeats=repeats)
        searching = time.perf_counter() - start
        shown = by_solver(trials) if arguments.all else trials[:1]
        status |= any(trial.is_bad for trial in shown)
        if arguments.json:
            for trial in shown:
                print_json(result_object(trial, "heuristic" if alone else "find"))
            continue
        if timed and wall and trials[0].seconds:
            elapsed = f"{_wall_seconds(trials[0].solution, device, repeats) * 1e3:f} ms"
            print(f"Wall-clock Time {job.timing_name} Elapsed: {elapsed}, Auxiliary API calls: {searching * 1e3:f} ms")
        if timed:
            _print_time(job, trials[0])
        if arguments.all:
            print_ranking(trials)
        for trial in [trials[0], *(trial for trial in shown[1:] if trial.is_bad)]:
            if verify or trial.is_bad:
                print(_verdict(job, trial, device))
    return status


def _requested(text: str, primitive: str) -> str | None:
    """The id or prefix that `-S` asks for: empty for any solver, and None for a Find."""
    ids = [solver.id for solver in registry.solvers(primitive)]
    if text.isascii() and text.removeprefix("-").isdigit():
        if text.startswith("-"):
            return None
        numbered = [name for name in ids if str(solution_number(name)) == text]
        if text.strip("0") and not numbered:
            log.warning("-S %s is not one of Solvent's solvers, so the heuristic chooses", text)
        return numbered[0] if numbered else ""
    if not any(f"{name}.".startswith(f"{text}.") for name in ids):
        nearest = difflib.get_close_matches(text, ids, 1, 0)[0]
        raise UsageError(f"-S {text!r} is not a solver (the nearest is {nearest}); 'solvent solvers' lists them")
    return text


def _choices(problem: Problem, device: Device, prefix: str | None) -> list[Solution]:
    if not prefix:
        return candidates(problem, device, CURRENT.get())
    named = [s for s in registry.solvers(problem.primitive) if f"{s.id}.".startswith(f"{prefix}.")]
    reasons = {solver: why_excluded(solver, problem, device, CURRENT.get()) for solver in named}
    if all(reasons.values()):
        relevant = [solver for solver in named if solver.direction == problem.direction] or named
        raise UsageError(f"-S {prefix} cannot run '{problem}': " + "; ".join(f"{s}: {reasons[s]}" for s in relevant))
    return [solution for solution in candidates(problem, device, CURRENT.get()) if solution.solver in named]


def _print_solutions(job: Job, solutions: Sequence[Solution], device: Device) -> None:
    """Nothing has been timed yet; -1 is MIOpen's way of saying so."""
    defaults = {solution.solver: solution for solution in reversed(solutions)}
    print(f"{job.timing_name.rstrip('.')} solutions available: {len(defaults)}")
    for solver, solution in reversed(defaults.items()):
        numbers = f"id: {solution_number(solver.id)} algo: {algorithm_number(solver.family)}"
        print(f"- {numbers}, time: -1 ms, ws: {solution.plan(device).workspace_bytes}, name: {solver.id}")


def _wall_seconds(solution: Solution, device: Device, repeats: int) -> float:
    invoker, inputs = solution.build(device), random_inputs(solution.problem, device)
    return statistics.median(time_once(lambda: invoker.unchecked(inputs), device)[1] for _ in range(repeats))


def _print_time(job: Job, trial: Trial) -> None:
    if trial.seconds:
        solver = trial.solution.solver
        solution = f"{solution_number(solver.id)}/{solver.id}"
        print(f"MIOpen {job.timing_name} Algorithm: {algorithm_number(solver.family)}, Solution: {solution}")
        print(f"GPU Kernel Time {job.timing_name} Elapsed: {trial.seconds * 1e3:f} ms (average)")
        for line in job.stats(trial.seconds):
            print(line)


def _verdict(job: Job, trial: Trial, device: Device) -> str:
    error, tolerance = math.inf if trial.error is None else trial.error, trial.tolerance or 0
    if trial.outcome is Outcome.VERIFIED:
        where = "GPU" if device.is_gpu else "CPU"
        return f"{job.verdict_name} Verifies OK on {where} reference ({error:g} < {tolerance:g})"
    culprit = f"{trial.solution.solver} with {trial.solution.config}"
    return f"{job.verdict_name} FAILED: {error:g} > {tolerance:g} ({culprit}: {trial.reason})"
