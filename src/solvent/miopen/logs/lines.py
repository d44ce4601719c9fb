"""Reads problems from text, for callers that need no counts."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterable, Iterator

from solvent.core.problem import Problem
from solvent.core.text_files import brief
from solvent.errors import UsageError
from solvent.miopen.logs import other_text, scan
from solvent.miopen.logs.continuation import Lines
from solvent.miopen.logs.warnings import InputWarning
from solvent.miopen.logs.workload import Reader


def problems_in(line: str) -> list[Problem]:
    """The problems of one line, which may be continued. Anything else but a comment is an error."""
    problems: list[Problem] = []
    for _, text in Lines(_ended([line.replace("\\\n", "").replace("\n", " ")]), lambda _: None):
        if text is None:
            raise UsageError("the line is too long")
        commands = scan.scan(text)
        for parsed in (other_text.as_command(text),) if commands is None else commands:
            if parsed.fault:
                raise UsageError(brief(parsed.fault))
            for note in parsed.notes:
                logging.getLogger("solvent").warning("%s", brief(note))
            problems += parsed.problems
    return problems


def read(lines: Iterable[str], source: str) -> tuple[list[Problem], list[str]]:
    """The distinct problems, and a complaint for each line that could not be read."""
    complaints: list[str] = []
    reader = Reader(complaining(complaints))
    reader.add_text(_ended(lines), source)
    return [item.problem for item in reader.finish()], complaints


def complaining(complaints: list[str]) -> Callable[[InputWarning], None]:
    """Adds faults to the list, and logs notes as warnings."""

    def on_warning(warning: InputWarning) -> None:
        if warning.is_fault:
            complaints.append(str(warning))
        else:
            logging.getLogger("solvent").warning("%s", warning)

    return on_warning


def _ended(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from io.StringIO(line if line.endswith("\n") else f"{line}\n", newline="")
