"""Turns a file's physical lines into logical ones: numbered, cleaned, and joined where they are continued."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

from solvent.core.text_files import MAX_LINE_LENGTH, ContentError
from solvent.miopen.driver.bases import BASES
from solvent.miopen.logs.scan import COMMENT, DRIVERS, has_comment
from solvent.miopen.logs.shell import MAX_COMMAND_LENGTH

_PROGRESS_LINES = 4096
_MAX_PIECES = 64
_COLOURS = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b]*+(?:\x07|\x1b\\)|[()][0-~])")
# What editors and web pages make of a command, and the marks that joined files keep in their middle.
_PLAIN = str.maketrans(
    {"\u2013": "-", "\u2212": "-", "\u2014": "--", "\xa0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"'}
    | {"\u201d": '"', "\ufeff": "", "\u200b": ""}
)
_TYPOGRAPHY = re.compile(f"[{''.join(map(chr, _PLAIN))}]")
_COMMENT = re.compile(rf"\s*+(?:{COMMENT})")
_WINDOWS_FOLDER = re.compile(r"\S*?\b[A-Za-z]:\\")
_FLAG = re.compile(r"--?[A-Za-z_]\w*+")
_BETA_FLAG = r"-[12](?!\S)"
"""Adam's flags for its betas, which look like the negative values of other bases."""
_BASE_FLAGS = {name: {word for flag in base.flags for word in flag.spellings} for name, base in BASES.items()}
_DRIVER_FLAGS = set[str]().union(*_BASE_FLAGS.values())
_FLAGS_ONLY = re.compile(
    rf"\s*+(?:[\w?][\w.,+?-]*+\s*+)?(?:(?:{_FLAG.pattern}|{_BETA_FLAG})\s*+(?:-?\w[\w.,+-]*+\s*+)?)*+"
)


class Lines:
    """Yields each line with its number, and None in place of one that is too long."""

    def __init__(self, pieces: Iterable[str], on_progress: Callable[[int], None]) -> None:
        self.count = 0
        """The lines read so far."""
        self._pieces, self._on_progress = pieces, on_progress

    def __iter__(self) -> Iterator[tuple[int, str | None]]:
        """A line is held back while the next one may belong to it."""
        held, first, is_continued = "", 0, False
        try:
            for number, line in self._cleaned():
                if held and line is not None and len(held) < MAX_COMMAND_LENGTH:
                    if is_continued and "MIOpen(" not in line:
                        number, line, held = first, held + line, ""
                    elif not is_continued and "MIOpen(" not in line and _is_wrapped(held, line):
                        number, line, held = first, f"{held} {line}", ""
                if held:
                    yield first, held
                    held = ""
                if line and line[-1] in "\\^`" and _continues(line):
                    held, first, is_continued = line[:-1], number, True
                elif line and "Command [" in line:
                    held, first, is_continued = line, number, False
                else:
                    yield number, line
        except ContentError:
            if held and not is_continued:
                yield first, held
            raise
        if held:
            yield first, held

    def _cleaned(self) -> Iterator[tuple[int, str | None]]:
        """As for `grep -n`, a progress bar's carriage return starts no new number, unless the file has no feeds."""
        feeds = returns = long_pieces = 0
        for line in self._pieces:
            self.count = number = (feeds or returns) + 1
            if (end := line[-1:]) == "\n":
                self.count = number = feeds = feeds + 1
                if not feeds % _PROGRESS_LINES:
                    self._on_progress(feeds)
            elif end == "\r":
                returns += 1
            if long_pieces or len(line) >= MAX_LINE_LENGTH:
                if not long_pieces:
                    yield number, None
                long_pieces = 0 if end in "\r\n" else long_pieces + 1
                if long_pieces == _MAX_PIECES:
                    raise ContentError("the input", "its line does not end")
                continue
            is_blank = line.isspace()
            if "\0" in line:  # UTF-16 without its mark, or a hole that two writers left
                line = line.replace("\0", "").lstrip("\ufffd")
            if "\x1b" in line:
                line = _COLOURS.sub("", line)
            if not line.isascii() and _TYPOGRAPHY.search(line):
                line = line.translate(_PLAIN)
            if (line := line.rstrip()) or is_blank:  # a blank line ends a continued command
                yield number, line


def _continues(line: str) -> bool:
    """Whether the next line continues this one. On Windows a caret or backtick does, unless it underlines or quotes."""
    if _COMMENT.match(line) or has_comment(line):
        return False
    if line[-1] == "\\":
        return not _WINDOWS_FOLDER.match(line, line.rfind(" ") + 1)
    return line[-2:-1].isspace() and bool(line[:-1].strip())


def _is_wrapped(command: str, line: str) -> bool:
    """Whether `line` is the rest of a command that PowerShell wrapped: only its flags and values, none repeated."""
    if not line or len(line) > MAX_COMMAND_LENGTH:
        return False
    last = command[command.rfind(" ") + 1 :]
    flags = next(filter(None, map(_BASE_FLAGS.get, command.split())), _DRIVER_FLAGS)
    needs_word = _FLAG.fullmatch(last) or last in flags or last.endswith(DRIVERS)
    if not (needs_word or line.split(maxsplit=1)[0] in flags) or not _FLAGS_ONLY.fullmatch(line):
        return False
    return set(command.split()).isdisjoint(word for word in line.split() if _FLAG.fullmatch(word))
