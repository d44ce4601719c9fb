"""`solvent.tune`, with its progress bar."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from solvent._immediate import Solution, listed
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT, resolved
from solvent.core.problem import Problem
from solvent.core.tuning import tune as tuning
from solvent.core.tuning.result import TuningResult
from solvent.core.tuning.runner import check_seconds
from solvent.errors import SolventError, UsageError
from solvent.miopen.logs import lines
from solvent.pytorch.report import dry_run_of, owner_of
from solvent.runtime.device import Device, named


def tune(
    problems: str | Iterable[str] | Callable[..., Any],
    example_inputs: Any = None,
    *,
    device: torch.device | str | None = None,
    budget: float = tuning.BUDGET_SECONDS,
    progress: bool = True,
    workers: int | None = None,
    scheduler: str | None = None,
) -> list[Solution]:
    """Searches every allowed solver's configs, records the results, and returns each problem's best solution.

    What is already recorded is not measured again, so an interrupted call resumes.

    Args:
        problems: Problem lines or driver lines; or a model or its method, for the problems that it has once
            accelerated, under the current autocast and, unless gradients are off, with those of its backward pass.
        example_inputs: For a model: a tensor, a tuple of arguments, or a dictionary of keyword arguments.
        device: By default the model's, or else the GPU, if there is one.
        budget: Seconds for all problems together. No candidate starts after that.
        progress: Whether to show a bar, if stderr is a terminal.
        workers: Tunes on this many of this machine's GPUs at once. It needs the `cluster` extra.
        scheduler: Tunes on the workers of the dask scheduler at this address. All results are recorded here, but
            solutions are returned only if some worker has the same model of device as this process.
    """
    is_model = owner_of(problems) is not None
    if is_model:
        parsed, where = _of_model(problems, example_inputs, device)
    elif example_inputs is None:
        parsed, where = _of_lines(problems), named(device)
    else:
        raise TypeError(f"example_inputs go with a torch.nn.Module, not with a {type(problems).__name__}")
    if workers is None and scheduler is None:
        for problem in parsed:
            check_size(problem, where)
        results = run(parsed, where, budget, progress=progress)
        failures = [f"{result.problem}: {result.failure}" for result in results if result.failure]
    else:
        wanted = where.torch_device.type if device is None and is_model else device
        tuned, failures = run_on_cluster(parsed, wanted, workers, scheduler, budget, progress=progress)
        failures += [f"{s.problem} on {s.device}: {s.failure}" for s in tuned if s.failure]
        parsed = parsed if any(each.device == where.identity for each in tuned) else []
    if failures:
        raise SolventError("\n  ".join(["some problems could not be tuned; the others are recorded:", *failures]))
    return [solution for problem in parsed for solution in listed(problem, where)[:1]]


def _of_lines(problems: Any) -> Sequence[Problem]:
    given = problems.splitlines() if isinstance(problems, str) else list(problems)
    if not all(isinstance(line, str) for line in given):
        raise TypeError("problems must be a line of text, or several")
    parsed, complaints = lines.read(given, "problems")
    if complaints:
        raise UsageError("\n".join(complaints))
    return parsed


def _of_model(model: Any, example_inputs: Any, device: Any) -> tuple[Sequence[Problem], Device]:
    if example_inputs is None:
        raise TypeError("a model needs example_inputs, as its problems depend on their shapes")
    met = list(dry_run_of(model, example_inputs).chosen)
    where = met[0][1] if met and device is None else named(device)
    return list(dict.fromkeys(problem for problem, _ in met)), where


def run(
    problems: Sequence[Problem], device: Device, budget: float, timeout: float | None = None, progress: bool = True
) -> list[tuning.Result]:
    check_seconds(budget, timeout)
    settings = resolved(CURRENT.get())
    with _bar(progress) as on_progress:
        afresh = tuning.is_afresh(settings)
        return tuning.tune(
            problems, device, settings, budget=budget, timeout=timeout, afresh=afresh, on_progress=on_progress
        )


def run_on_cluster(
    problems: Sequence[Problem],
    device: torch.device | str | None,
    workers: int | None,
    scheduler: str | None,
    budget: float,
    timeout: float | None = None,
    wait: float | None = None,
    progress: bool = True,
) -> tuple[list[TuningResult], list[str]]:
    """Where each problem stands on each model of device, and a complaint for each that a model cannot run."""
    check_seconds(budget, timeout)
    if workers is not None and scheduler is not None:
        raise UsageError("give a number of workers or a scheduler, not both")
    if wait is not None and not wait > 0:
        raise UsageError(f"wait must be a positive number of seconds, not {wait!r}")
    if not importlib.util.find_spec("distributed"):
        raise UsageError("tuning on a cluster needs dask: pip install distributed, or Solvent's `cluster` extra")
    from solvent.cluster import connection, coordinator, job

    asked, name = job.ClusterJob.here(resolved(CURRENT.get()), timeout), None if device is None else str(device)
    joining = connection.started(workers, name) if workers is not None else connection.joined(scheduler, name, wait)
    with joining as cluster, _bar(progress) as on_progress:
        return coordinator.tune(problems, cluster, asked, budget, wait, on_progress)


@contextmanager
def _bar(is_wanted: bool) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console  # here, to keep `import solvent` quick
    from rich.progress import MofNCompleteColumn, Progress

    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not (is_wanted and console.is_terminal)) as bar:
        task = bar.add_task("Tuning", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
