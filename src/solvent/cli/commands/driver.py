"""`solvent <base> <flags>`, which mirrors MIOpenDriver, `solvent solvers` and `solvent solutions`."""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence

from solvent.cli.common import (
    Parser,
    by_solver,
    chosen_device,
    print_json,
    print_ranking,
    print_table,
    ranked_object,
    result_object,
)
from solvent.core import registry
from solvent.core.dispatch import selection
from solvent.core.heuristics.candidates import candidates, why_excluded
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.heuristics.workspace_limit import without_default
from solvent.core.measure.find import Outcome, Trial, find
from solvent.core.measure.timing import time_once
from solvent.core.measure.verification import check_size, random_inputs
from solvent.core.options import CURRENT, Options, applied, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Solution, first_of_each_solver
from solvent.core.tensor_spec import size_text
from solvent.errors import SolventError, UsageError
from solvent.miopen.driver import flags
from solvent.miopen.driver.arguments import split_own_flags, table_and_flags
from solvent.miopen.driver.command import Job, algorithm_number, solution_number
from solvent.miopen.variables import FIND_ENFORCE
from solvent.runtime.device import Device
from solvent.runtime.environment import nearest

log = logging.getLogger("solvent")


def _parse(command: str, name: str, words: Sequence[str]) -> tuple[argparse.Namespace, flags.Values, list[Job]]:
    own, theirs = split_own_flags(words)
    table, rest = table_and_flags(name, theirs)
    parser = Parser(command, "Runs a layer, given MIOpenDriver's flags or a problem's line.", add_help=False)
    parser.add_argument("--all", action="store_true", help="run and verify every applicable solver")
    if {"-h", "--help", "-?"} & set(own):
        print(f"{parser.format_help()}\nMIOpenDriver's flags:\n{flags.describe(table.flags)}")
        raise SystemExit(0)
    values = flags.Values(table.flags, rest)
    arguments, jobs = parser.parse_args(own), table.jobs(values)
    for note in values.notes:
        log.warning("%s", note)
    return arguments, values, jobs


def _listing(command: str, purpose: str, words: Sequence[str]) -> tuple[list[Problem], Device, bool]:
    """The problems and device of a command that runs nothing, and whether it prints JSON."""
    if not words or words[0] in ("-h", "--help"):
        print(f"usage: solvent {command} <base> <flags> [--device DEVICE] [--json]\n\n{purpose}")
        raise SystemExit(0 if words else 2)
    own, theirs = split_own_flags(words)
    name, *rest = [*" ".join(theirs[:1]).split(), *theirs[1:]] or [""]  # a problem's line may come in quotes
    arguments, _, jobs = _parse(f"{command} {name}", name, [*own, *rest])
    return [job.problem for job in jobs], chosen_device(arguments.device), arguments.json


def list_solutions(words: Sequence[str]) -> int:
    problems, device, as_json = _listing("solutions", "Lists solutions, the best first, without running any.", words)
    for problem in problems:
        results = [
            ranked_object(ranked, device) for ranked in Ranker(problem, device, CURRENT.get()).without_rejected()
        ]
        if as_json:
            for result in results:
                print_json(result)
        else:
            rows = (
                (
                    r["solver"],
                    r["config"],
                    f"{r['time_us']:,.1f} us" if r["time_us"] else "",
                    size_text(r["workspace_bytes"]),
                    r["source"],
                )
                for r in results
            )
            print_table(str(problem), ("solver", "config", ">time", ">workspace", "source"), rows)
    return 0


def list_solvers(words: Sequence[str]) -> int:
    problems, device, as_json = _listing("solvers", "Says which solvers apply, or why not.", words)
    for problem in problems:
        reasons = {s.id: why_excluded(s, problem, device, CURRENT.get()) for s in registry.solvers_for(problem)}
        if as_json:
            for solver, reason in reasons.items():
                print_json({"problem": str(problem), "solver": solver, "applicable": not reason, "reason": reason})
        else:
            rows = [(solver, "no" if reason else "yes", reason or "") for solver, reason in reasons.items()]
            print_table(str(problem), ("solver", "applies", "why not"), rows)
    return 0


def run(name: str, words: Sequence[str]) -> int:
    arguments, values, jobs = _parse(name, name, words)
    request = _requested(values.text("solution"), jobs[0].problem.primitive)
    with applied(_settings(values, exact=request is not None)):  # a fusion plan's parts are selected under them too
        return _run_jobs(jobs, request, arguments, values, " ".join(["MIOpenDriver", name, *words]))


def _run_jobs(
    jobs: Sequence[Job], request: str | None, arguments: argparse.Namespace, values: flags.Values, echo: str
) -> int:
    device, settings = chosen_device(arguments.device), CURRENT.get()
    repeats, verify = values.integer("iter", 1, 100_000), values.integer("verify") == 1
    timed, wall = values.integer("time") == 1, values.integer("wall") > 0
    if request and ":" in request:
        settings = without_default(settings)
    for job in jobs:
        check_size(job.problem, device)
    # A solver named for a layer is not meant for an auxiliary job, such as its bias gradient.
    requests = ["" if request and len(jobs) > 1 and job.is_auxiliary else request for job in jobs]
    for job, requested in zip(jobs, requests, strict=True):  # mistakes come before any work
        if requested:
            _choices(Ranker(job.problem, device, settings), requested)
        else:
            candidates(job.problem, device, settings)

    if not arguments.json:
        print(echo)
        print(f"Device: {device.name}")
    status = 0
    for job, requested in zip(jobs, requests, strict=True):
        start = time.perf_counter()
        is_settled = selection.enforce(job.problem, device, settings) or requested is not None
        ranker = Ranker(job.problem, device, settings)
        ranking = _choices(ranker, requested)
        searches = not is_settled and bool(selection.wanted(ranker, ranking))
        if not searches and not arguments.json:
            _print_solutions(job, ranking, device)
        alone = not searches and not arguments.all
        tried = [ranking[0].solution] if alone else _contenders(ranker, ranking, arguments.all and not requested)
        trials = find(tried, device, thorough=arguments.all, verify=verify or not alone, repeats=repeats)
        remember(trials, device, as_search=not alone and not requested and settings.find_enforce != "clean")
        searching = time.perf_counter() - start
        shown = by_solver(trials) if arguments.all else trials[:1]
        trials = shown = _with_scalars(job, shown, device, repeats)
        status |= any(trial.is_bad for trial in shown)
        if arguments.json:
            for trial in shown:
                print_json(result_object(trial, ranking[0].source if alone else "find"))
            continue
        has_wall = timed and wall and trials[0].seconds
        elapsed = f"{_wall_seconds(trials[0].solution, device, repeats) * 1e3:f} ms" if has_wall else None
        if elapsed and not job.wall_timing:
            print(f"Wall-clock Time {job.timing_name} Elapsed: {elapsed}, Auxiliary API calls: {searching * 1e3:f} ms")
        if timed:
            _print_time(job, trials[0])
        if elapsed and job.wall_timing:
            print(job.wall_timing.format(elapsed=elapsed))
        if arguments.all:
            print_ranking(trials)
        for trial in [trials[0], *(trial for trial in shown[1:] if trial.is_bad)]:
            if verify or trial.is_bad:
                print(*_verdicts(job, trial, device), sep="\n")
    return status


def _with_scalars(job: Job, trials: list[Trial], device: Device, repeats: int) -> list[Trial]:
    """Runs the good solutions again with the flags' scalars.

    That is not recorded: a factor that overflows the type would reject a sound kernel for every problem.
    """
    if (asked := job.as_asked) is job.problem or trials[0].is_bad:
        return trials
    good, verify = [trial.solution for trial in trials if not trial.is_bad], trials[0].outcome is not Outcome.UNCHECKED
    again = {t.solution: t for t in find(good, device, thorough=True, verify=verify, repeats=repeats, problem=asked)}
    return [again.get(trial.solution, trial) for trial in trials]


def _settings(values: flags.Values, exact: bool) -> Options:
    """The run's settings, in which flags outrank variables. As in MIOpen, `-s 1` tunes what is not yet tuned."""
    settings = resolved(CURRENT.get(), "normal")
    policy = FIND_ENFORCE.get(str(values.integer("tuning_policy", 0, 5)), settings.find_enforce)
    if values.integer("search") == 1:
        policy = {"none": "search", "update": "search_update"}.get(str(policy), policy)
    return settings._replace(find_mode="fast", find_enforce="none") if exact else settings._replace(find_enforce=policy)


def _requested(text: str, primitive: str) -> str | None:
    """The prefix, id or `id:config` that `-S` asks for: empty for any solver, and None for a Find."""
    ids = [solver.id for solver in registry.solvers(primitive)]
    if text.isascii() and text.removeprefix("-").isdigit():
        if text.startswith("-"):
            return None
        numbered = [name for name in ids if str(solution_number(name)) == text]
        if text.strip("0") and not numbered:
            log.warning("-S %s is not one of Solvent's solvers, so the best known solution runs", text)
        return numbered[0] if numbered else ""
    if ":" not in text and not any(f"{name}.".startswith(f"{text}.") for name in ids):
        hint = f"the nearest is {nearest(text, ids)}"
        raise UsageError(f"-S {text!r} is not a solver ({hint}); 'solvent solvers' lists them")
    return text


def _choices(ranker: Ranker, requested: str | None) -> list[Ranked]:
    """The solutions that `-S` allows, the best first. Naming one runs it again even if it has failed before."""
    problem, device, settings = ranker.problem, ranker.device, ranker.settings
    ranking = ranker.without_rejected()
    if not requested:
        if not ranking:
            raise SolventError("\n  ".join(["every solver has failed:", *map(ranker.failure, ranker.rejected)]))
        return ranking
    if ":" in requested:
        return [ranker.exactly(registry.solution(problem, device, *requested.split(":", 1)))]
    named = [s for s in registry.solvers(problem.primitive) if f"{s.id}.".startswith(f"{requested}.")]
    ranking += map(ranker.describe, filter(ranker.limit.allows, ranker.defaults))
    if chosen := [ranked for ranked in ranking if ranked.solution.solver in named]:
        return chosen
    relevant = [solver for solver in named if solver.direction == problem.direction] or named
    reasons = (f"{solver}: {why_excluded(solver, problem, device, settings)}" for solver in relevant)
    raise UsageError(f"-S {requested} cannot run '{problem}': " + "; ".join(reasons))


def _contenders(ranker: Ranker, ranking: Sequence[Ranked], with_wrong_ones: bool) -> list[Solution]:
    solutions = ranker.contenders(ranking)
    for solution, entry in ranker.rejected.items() if with_wrong_ones else ():
        if entry.outcome is not Outcome.WRONG:
            log.warning("%s", ranker.failure(solution))
        elif solution in ranker.defaults and ranker.limit.allows(solution):
            solutions.append(solution)
    return list(dict.fromkeys(solutions))


def _print_solutions(job: Job, ranking: Sequence[Ranked], device: Device) -> None:
    """Lists each solver's best solution as MIOpenDriver does, with a time of -1 where there is none."""
    best = first_of_each_solver(ranked.solution for ranked in ranking)
    print(f"{job.timing_name.rstrip('.')} solutions available: {len(best)}")
    for solution in best:
        solver, workspace = solution.solver, solution.plan(device).workspace_bytes
        ranked = next(ranked for ranked in ranking if ranked.solution == solution)
        numbers = f"id: {solution_number(solver.id)} algo: {algorithm_number(solver.family)}"
        milliseconds = f"{ranked.expected_seconds * 1e3:g}" if ranked.expected_seconds else "-1"
        print(f"- {numbers}, time: {milliseconds} ms, ws: {workspace}, name: {solver.id}")


def _wall_seconds(solution: Solution, device: Device, repeats: int) -> float:
    invoker, inputs = solution.build(device), random_inputs(solution.problem, device)
    return statistics.median(time_once(lambda: invoker.unchecked(inputs), device)[1] for _ in range(repeats))


def _print_time(job: Job, trial: Trial) -> None:
    if trial.seconds:
        solver = trial.solution.solver
        solution = f"{solution_number(solver.id)}/{solver.id}"
        print(f"MIOpen {job.timing_name} Algorithm: {algorithm_number(solver.family)}, Solution: {solution}")
        print(*job.timing(trial.seconds), sep="\n")


def _verdicts(job: Job, trial: Trial, device: Device) -> Iterator[str]:
    """A line for each named result, so that only the one that failed says so."""
    name, culprit = job.verdict_name, f"{trial.solution.solver} with {trial.solution.config}"
    parts = [part for part in trial.parts if part.name]
    for part in parts:
        if part.fault:
            finding = f"{part.error:g} > {part.tolerance:g} ({culprit}: {part.fault})"
            yield f"{name} verification FAILED on {part.name}: {finding}"
        else:
            yield f"{name} verification passed on {part.name} ({part.error:g})"
    error, tolerance = math.inf if trial.error is None else trial.error, trial.tolerance or 0
    if trial.outcome is Outcome.VERIFIED:
        where = "GPU" if device.is_gpu else "CPU"
        usual = f"{name} Verifies OK on {where} reference ({error:g} < {tolerance:g})"
        yield job.passed.format(error=f"{error:g}") if job.passed else usual
    elif not parts:
        yield f"{name} FAILED: {error:g} > {tolerance:g} ({culprit}: {trial.reason})"
