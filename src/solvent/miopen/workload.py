"""Reads a workload: the distinct problems that files name, and how often."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.miopen import lines
from solvent.runtime import text_files


@dataclass(frozen=True)
class Remark:
    source: str
    line: int
    """0 if the remark is about the whole source."""
    text: str
    is_fault: bool
    """A broken or unsupported line. Otherwise it is a note, such as how an ambiguous line was taken."""

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.text}" if self.line else f"{self.source}: {self.text}"


@dataclass(frozen=True)
class RecordedTime:
    """A find-db's best entry: another device's time."""

    seconds: float
    solver: str
    device: str | None
    """From the file's name, if that tells."""


@dataclass
class Item:
    problem: Problem
    count: int
    source: str
    line: int
    """Where it was first seen."""
    recorded: RecordedTime | None = None


def read(
    sources: Sequence[str], on_remark: Callable[[Remark], None], on_progress: Callable[[int], None] | None = None
) -> list[Item]:
    """The distinct problems, in order of first appearance. A source is a path, or `-` for standard input.

    `on_progress` gets the number of lines read so far.
    """
    items: dict[Problem, Item] = {}
    total = 0
    for source in sources:
        name = "standard input" if source == "-" else source
        for number, line in enumerate(text_files.lines(source), 1):
            total += 1
            if on_progress and not total % 1024:
                on_progress(total)
            try:
                for problem in lines.problems_in(line):
                    items.setdefault(problem, Item(problem, 0, name, number)).count += 1
            except UsageError as error:
                on_remark(Remark(name, number, str(error), is_fault=True))
    return list(items.values())
