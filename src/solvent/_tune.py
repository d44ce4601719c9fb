"""`solvent.tune`, with its progress bar."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from solvent._immediate import Solution, listed
from solvent.core import tuning
from solvent.core.options import CURRENT, resolved
from solvent.core.problem import Problem
from solvent.core.runner import check_seconds
from solvent.core.verification import check_size
from solvent.errors import SolventError, UsageError
from solvent.miopen import lines
from solvent.pytorch.report import rehearse
from solvent.runtime.device import Device, named


def tune(
    problems: str | Iterable[str] | torch.nn.Module,
    example_inputs: Any = None,
    *,
    device: torch.device | str | None = None,
    budget: float = tuning.BUDGET_SECONDS,
    progress: bool = True,
) -> list[Solution]:
    """Searches every allowed solver's configs, records the results, and returns each problem's best solution.

    What is already recorded is not measured again, so an interrupted call resumes.

    Args:
        problems: Problem lines or driver lines; or a model, for the problems that it has once accelerated, under
            the current autocast and, unless gradients are off, with those of its backward pass.
        example_inputs: For a model: a tensor, a tuple of arguments, or a dictionary of keyword arguments.
        device: By default the model's, or else the GPU, if there is one.
        budget: Seconds for all problems together. No candidate starts after that.
        progress: Whether to show a bar, if stderr is a terminal.
    """
    if isinstance(problems, torch.nn.Module):
        parsed, where = _of_model(problems, example_inputs, device)
    elif example_inputs is None:
        parsed, where = _of_lines(problems), named(device)
    else:
        raise TypeError(f"example_inputs go with a torch.nn.Module, not with a {type(problems).__name__}")
    for problem in parsed:
        check_size(problem, where)
    results = run(parsed, where, budget, progress=progress)
    if failures := [f"\n  {result.problem}: {result.failure}" for result in results if result.failure]:
        raise SolventError(f"some problems could not be tuned; the others are recorded:{''.join(failures)}")
    return [solution for problem in parsed for solution in listed(problem, where)[:1]]


def _of_lines(problems: str | Iterable[str]) -> Sequence[Problem]:
    given = problems.splitlines() if isinstance(problems, str) else list(problems)
    if not all(isinstance(line, str) for line in given):
        raise TypeError("problems must be a line of text, or several")
    parsed, complaints = lines.read(given, "problems")
    if complaints:
        raise UsageError("\n".join(complaints))
    return parsed


def _of_model(model: torch.nn.Module, example_inputs: Any, device: Any) -> tuple[Sequence[Problem], Device]:
    if example_inputs is None:
        raise TypeError("a model needs example_inputs, as its problems depend on their shapes")
    met = list(rehearse(model, example_inputs).chosen)
    where = met[0][1] if met and device is None else named(device)
    return list(dict.fromkeys(problem for problem, _ in met)), where


def run(
    problems: Sequence[Problem], device: Device, budget: float, timeout: float | None = None, progress: bool = True
) -> list[tuning.Result]:
    from rich.console import Console  # here, to keep `import solvent` quick
    from rich.progress import MofNCompleteColumn, Progress

    check_seconds(budget, timeout)
    settings, console = resolved(CURRENT.get()), Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not (progress and console.is_terminal)) as bar:
        task = bar.add_task("Tuning", total=None)
        return tuning.tune(
            problems,
            device,
            settings,
            budget=budget,
            timeout=timeout,
            afresh=settings.find_enforce in ("update", "search_update"),
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
