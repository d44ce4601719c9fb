"""Reads a workload: the distinct problems that logs, scripts, lists and find-db files name, and how often."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from solvent.core import text_files
from solvent.core.problem import Problem
from solvent.miopen import find_db
from solvent.miopen.logs import scan
from solvent.miopen.logs.continuation import Lines
from solvent.miopen.logs.other_text import PERF_DB, OtherText
from solvent.miopen.logs.parsed_command import ParsedCommand
from solvent.miopen.logs.warnings import InputWarning, Warnings

__all__ = ["MAX_PROBLEMS", "InputWarning", "Reader", "RecordedTime", "WorkloadItem", "read"]

MAX_PROBLEMS = 200_000
_NO_PROBLEM = "it holds no problem: no driver command, problem line, result or find-db key"
_LOGGING_HINT = "; MIOpen logs its commands to stderr with MIOPEN_ENABLE_LOGGING_CMD=1"


@dataclass(frozen=True)
class RecordedTime:
    """A find-db's best entry: another device's time."""

    seconds: float
    solver: str
    device: str | None
    """The device, if the file's name tells it."""


@dataclass
class WorkloadItem:
    problem: Problem
    count: int
    """The number of calls, or 1 if it is only named, as by a Find or a record."""
    source: str
    line: int
    """The line on which the problem was first seen."""
    recorded: RecordedTime | None = None


def read(
    sources: Sequence[str], on_warning: Callable[[InputWarning], None], on_progress: Callable[[int], None] | None = None
) -> list[WorkloadItem]:
    """The distinct problems, in order of first appearance. A source is a path, or `-` for standard input.

    `on_progress` gets the number of lines read so far. A file that does not open raises a `UsageError`.
    """
    reader = Reader(on_warning, on_progress)
    for source in sources:
        reader.add_file(source)
    return reader.finish()


class Reader:
    """Merges the problems of several sources."""

    def __init__(
        self, on_warning: Callable[[InputWarning], None], on_progress: Callable[[int], None] | None = None
    ) -> None:
        self._on_warning, self._on_progress = on_warning, on_progress
        self._items: dict[Problem, WorkloadItem] = {}
        self._empty: list[str] = []
        self._lines = 0

    def add_file(self, path: str) -> None:
        source = "standard input" if path == "-" else path
        if not self.add_text(text_files.pieces(path), source):
            self._empty.append(source)

    def add_problems(self, problems: Iterable[Problem], source: str) -> None:
        self._take(ParsedCommand(tuple(problems)), source, 1, Warnings(source, self._on_warning))

    def add_text(self, pieces: Iterable[str], source: str) -> bool:
        """Takes lines with their endings. Returns whether there was more than comments and blank lines."""
        warnings, lines = Warnings(source, self._on_warning), Lines(pieces, self._report)
        other, has_problem, has_logged_calls = OtherText(warnings), False, False
        try:
            for number, line in lines:
                if line is None:
                    warnings.add(number, f"the line has more than {text_files.MAX_LINE_LENGTH:,} characters", True)
                    continue
                commands = scan.scan_counted(line)
                if commands is None and not (commands := other.add(number, line)):
                    continue
                other.saw(number, line, commands)
                if commands and commands[0].fault == PERF_DB:
                    warnings.say(0, PERF_DB, is_fault=True)
                    break
                has_logged_calls = has_logged_calls or "Command [" in line
                for each in commands:
                    has_problem |= self._take(each, source, number, warnings)
        except text_files.ContentError as error:
            kept = f"; it was read up to line {lines.count:,}" if lines.count else ""
            warnings.say(0, error.cause + kept, is_fault=True)
        for number, each in other.close(has_logged_calls):
            has_problem |= self._take(each, source, number, warnings)
        if other.count and not has_problem and not warnings.has_fault:
            warnings.say(0, _NO_PROBLEM + _LOGGING_HINT, is_fault=True)
        warnings.close()
        self._report(lines.count)
        self._lines += lines.count
        return has_problem or warnings.has_fault

    def finish(self) -> list[WorkloadItem]:
        for source in self._empty:  # one rank's log may well be empty
            self._on_warning(InputWarning(source, 0, _NO_PROBLEM, is_fault=not self._items, lines=0))
        return [item if item.count else replace(item, count=1) for item in self._items.values()]

    def _report(self, lines: int) -> None:
        if self._on_progress:
            self._on_progress(self._lines + lines)

    def _take(self, parsed: ParsedCommand, source: str, number: int, warnings: Warnings) -> bool:
        if parsed.fault:
            warnings.add(number, parsed.fault, is_fault=True)
            return False
        for note in parsed.notes:
            warnings.add(number, note, is_fault=False)
        for problem in parsed.problems:
            if (item := self._items.get(problem)) is None:
                if len(self._items) >= MAX_PROBLEMS:
                    warnings.add(number, f"only the first {MAX_PROBLEMS:,} distinct problems are kept", is_fault=True)
                    continue
                item = self._items[problem] = WorkloadItem(problem, 0, source, number)
            item.count += parsed.calls
            if parsed.entry and not item.recorded:
                item.recorded = RecordedTime(*parsed.entry, find_db.device(source))
        return True
