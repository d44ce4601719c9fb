"""Warnings about an input file: short, safe to print, and limited in number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from solvent.core.text_files import brief, shortened

MAX_WARNINGS = 200
_MAX_ALIKE = {True: 10, False: 1}


@dataclass(frozen=True)
class InputWarning:
    source: str
    line: int
    """The line number, or 0 if the warning is about the whole source."""
    text: str
    is_fault: bool
    """Whether a line is broken or unsupported. Otherwise it is a note, such as how an ambiguous line was taken."""
    lines: int = 1
    """The number of lines that it covers and no earlier warning did. A warning about the source itself has none."""

    def __str__(self) -> str:
        return f"{brief(self.source)}{f', line {self.line}' if self.line else ''}: {self.text}"


class Warnings:
    """Passes on the first few warnings of each kind from one source, and at the end says how many more there were."""

    def __init__(self, source: str, on_warning: Callable[[InputWarning], None]) -> None:
        self.has_fault = False
        self._source, self._on_warning = source, on_warning
        self._alike: dict[tuple[str, bool], list[int]] = {}
        """By a warning's text and kind, its first line and its count."""
        self._shown, self._unlisted = {True: 0, False: 0}, {True: 0, False: 0}
        self._last_line = {True: 0, False: 0}

    def add(self, line: int, text: str, is_fault: bool) -> None:
        self.has_fault |= is_fault
        key = shortened(text), is_fault
        is_new, self._last_line[is_fault] = line != self._last_line[is_fault], line  # a line may hold several commands
        if (seen := self._alike.get(key)) and seen[1] >= _MAX_ALIKE[is_fault]:
            seen[1] += is_new
        elif self._shown[is_fault] >= MAX_WARNINGS:
            self.add_unlisted(int(is_new), is_fault)
        elif is_new or not seen:
            self._alike.setdefault(key, [line, 0])[1] += 1
            self._shown[is_fault] += 1
            self.say(line, text, is_fault, int(is_new))

    def add_unlisted(self, count: int, is_fault: bool) -> None:
        self._unlisted[is_fault] += count

    def say(self, line: int, text: str, is_fault: bool, lines: int = 0) -> None:
        """Passes a warning on, regardless of the limits."""
        self.has_fault |= is_fault
        self._on_warning(InputWarning(self._source, line, brief(text), is_fault, lines))

    def close(self) -> None:
        for (_, is_fault), (line, count) in self._alike.items():
            if (more := count - _MAX_ALIKE[is_fault]) > 0:
                self.say(0, f"the {_kind(is_fault)} of line {line} recurs on {_more_lines(more)}", is_fault, more)
        for is_fault, count in self._unlisted.items():
            if count:
                self.say(0, f"the {_kind(is_fault)}s of {_more_lines(count)} are not listed", is_fault, count)


def _kind(is_fault: bool) -> str:
    return "fault" if is_fault else "note"


def _more_lines(count: int) -> str:
    return f"{count:,} more line{'s' * (count > 1)}"
