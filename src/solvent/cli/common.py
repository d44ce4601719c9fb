"""What the commands share: their own flags, the device, and the way results are printed."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from solvent.cli import unseen_gpus
from solvent.core.heuristics.ranking import Ranked
from solvent.core.measure.find import Outcome, Trial
from solvent.core.problem import Problem
from solvent.core.solver import first_of_each_solver
from solvent.core.tensor_spec import size_text
from solvent.core.text_files import printable, printable_message
from solvent.errors import UsageError
from solvent.runtime.device import Device, named

MAX_COMPLAINTS = 300


class Parser(argparse.ArgumentParser):
    """Has `--device` and `--json` if the command `runs` anything, and leaves the reporting of mistakes to `main`."""

    def __init__(self, command: str, description: str, add_help: bool = True, runs: bool = True) -> None:
        super().__init__(f"solvent {command}", description=description, add_help=add_help, allow_abbrev=False)
        if runs:
            self.add_argument("--device", help="cpu, cuda or cuda:N; by default the GPU, if there is one")
            self.add_argument("--json", action="store_true", help="print one JSON object a line, and nothing else")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def positive(text: str) -> int:
    """The type of a flag that counts something."""
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 16):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def chosen_device(name: str | None) -> Device:
    if name != "cpu" and (unseen := unseen_gpus.explanation()):
        complain(unseen)
    return named(name, "--device")


def result_object(trial: Trial, source: str) -> dict[str, Any]:
    checked = trial.outcome not in (Outcome.UNCHECKED, Outcome.DROPPED)
    outputs = {
        part.name: {"verified": not part.fault, "error": _finite(part.error)} for part in trial.parts if part.name
    }
    return {
        "problem": str(trial.solution.problem),
        "solver": trial.solution.solver.id,
        "config": str(trial.solution.config),
        "time_us": None if trial.seconds is None else round(trial.seconds * 1e6, 3),
        "workspace_bytes": trial.workspace_bytes,
        "verified": trial.outcome is Outcome.VERIFIED if checked else None,
        "error": _finite(trial.error),
        "source": source,
        "reason": trial.reason,
    } | ({"outputs": outputs} if outputs else {})


def failure_object(problem: Problem, reason: str) -> dict[str, Any]:
    """The JSON object of a failure that is not the result of one solution's run."""
    unknown = dict.fromkeys(("solver", "config", "time_us", "workspace_bytes", "error", "source"))
    return {"problem": str(problem), **unknown, "verified": False, "reason": reason}


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def ranked_object(ranked: Ranked, device: Device) -> dict[str, Any]:
    """A solution as the records know it, without a run."""
    solution = ranked.solution
    trial = Trial(solution, Outcome.UNCHECKED, solution.plan(device).workspace_bytes, ranked.expected_seconds)
    return result_object(trial, ranked.source)


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record), flush=True)


def by_solver(trials: Sequence[Trial]) -> list[Trial]:
    """From ranked trials, each solver's best, and every bad one."""
    best = first_of_each_solver(trial.solution for trial in trials)
    return [trial for trial in trials if trial.is_bad or trial.solution in best]


def complain(message: str) -> None:
    print(f"solvent: {printable_message(message)}", file=sys.stderr, flush=True)


def complain_of(messages: Sequence[str]) -> None:
    """Prints the first messages, and how many more there are."""
    for message in messages[:MAX_COMPLAINTS]:
        complain(message)
    if (more := len(messages) - MAX_COMPLAINTS) > 0:
        complain(f"{counted(more, 'more complaint')} not listed")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(microseconds: float | None) -> str:
    """A time as text, in the unit that suits it."""
    if microseconds is None:
        return ""
    unit, size = ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("us", 1)
    return f"{microseconds / size:,.{1 if size == 1 else 2}f} {unit}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column.lstrip(">"), justify="right" if column[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table. A column whose name starts with '>' is aligned to the right."""
    table = _table(columns, rows)
    print(printable(title))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def print_problem_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints rows that end in a problem's line. In a narrow terminal that goes below its row, and is never folded."""
    console = Console(width=10_000, color_system=None)
    with console.capture() as captured:
        console.print(_table(columns[:-1], (row[:-1] for row in rows)))
    _, head, rule, *lines, _ = (line[:-1] for line in captured.get().splitlines())
    longest = max(len(row[-1]) for row in rows)
    print(title, end="\n\n")
    if sys.stdout.isatty() and len(head) + longest >= Console().width:
        print(head.rstrip(), rule, sep="\n")
        for line, row in zip(lines, rows, strict=True):
            print(line.rstrip(), f"    {row[-1]}", sep="\n")
    else:
        print(f"{head} {columns[-1]}", rule + rule[-1] * (longest + 1), sep="\n")
        for line, row in zip(lines, rows, strict=True):
            print(line, row[-1])
    print()


def print_ranking(trials: Sequence[Trial], baseline_seconds: float | None = None) -> None:
    problem = trials[0].solution.problem

    def row(trial: Trial) -> list[str]:
        seconds, solver = trial.seconds, trial.solution.solver
        rate = problem.flops / (seconds or math.inf) / 1e9
        verdict = "yes" if trial.outcome is Outcome.VERIFIED else trial.outcome.value
        speed = [f"{baseline_seconds / seconds:.2f}x" if seconds else ""] if baseline_seconds else []
        return [
            solver.id,
            f"{seconds * 1e6:,.1f} us" if seconds else "",
            "" if not seconds else f"{rate / 1e3:.1f} TFLOP/s" if rate >= 1e3 else f"{rate:.1f} GFLOP/s",
            "its own" if solver.family == "vendor" else size_text(trial.workspace_bytes),
            f"{verdict}: {trial.reason}" if trial.reason else verdict,
            *speed,
            str(trial.solution.config),
        ]

    columns = [
        "solver",
        ">time",
        ">rate",
        ">workspace",
        "verified",
        *[">vs PyTorch"] * bool(baseline_seconds),
        "config",
    ]
    print_table(str(problem), columns, map(row, by_solver(trials)))
