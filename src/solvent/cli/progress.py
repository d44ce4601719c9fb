"""Shows how far a long command has got, on stderr."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")

_NOTE_SECONDS = 10
_REFRESHES = 2
"""Redraws a second. Drawing takes a core from whatever is timed on the CPU."""


def with_progress(results: Iterable[T], title: str, total: int) -> Generator[T, None, None]:
    """Passes the results on, and shows a bar on a terminal, or else a line now and then."""
    console, noted = Console(stderr=True), time.monotonic()
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=_REFRESHES,
    ) as bar:
        task = bar.add_task(title, total=total)
        for done, result in enumerate(results, 1):
            yield result
            bar.advance(task)
            if not console.is_terminal and time.monotonic() > noted + _NOTE_SECONDS:
                print(f"solvent: {done} of {total} problems are done", file=sys.stderr, flush=True)
                noted = time.monotonic()


@contextmanager
def counting_lines() -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of lines read so far. Only a terminal shows it."""
    console = Console(stderr=True)
    with Progress(
        "Reading: {task.completed:,} lines",
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=_REFRESHES,
    ) as counter:
        task = counter.add_task("", total=None)
        yield lambda lines: counter.update(task, completed=lines)
