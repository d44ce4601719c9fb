"""Decides about the lines that hold no command: mistakes in a list, but normal in a log or a script."""

from __future__ import annotations

import re

from solvent.miopen import find_db
from solvent.miopen.logs import parsed_command, scan
from solvent.miopen.logs.parsed_command import ParsedCommand, Place
from solvent.miopen.logs.warnings import MAX_WARNINGS, Warnings

_FEW = 5
_LOG = re.compile(r"MIOpen[( ](?:HIP|OpenCL|Error)|^(?:solvent: |PRNG seed|GPU Kernel |stats: )| Verifies ")
_SCRIPT = re.compile(
    r"\s*+(?:[$\w:]++\s?=|\w++\s?\(\)|@?(?i:export|unset|set|source|cd|pushd|mkdir|rm|module|echo|sleep|if|function)\s"
    r"|(?P<loop>(?i:for|foreach|while|until))[\s(]|(?P<body>do)$)"
)
_FLAGS = re.compile(r"\s*+--?[A-Za-z_]\w*+\s++[\w.,-]++(?:\s++--?[A-Za-z_]|$)")
_NO_BASE = re.compile(r"\s*+\S*?MIOpenDriver(?:\.exe)?\s++--?\w++\s++\d")
_PERF_DB = re.compile(find_db.PERF_DB_START)
PERF_DB = "this is MIOpen's perf-db, of its own kernels' parameters; give the find-db, a .fdb.txt or .ufdb.txt file"


def as_command(line: str) -> ParsedCommand:
    """Reads a line as it would be read in a list."""
    if _PERF_DB.match(line):
        return ParsedCommand(fault=PERF_DB)
    if re.match(r"\s*+\d++-\d++-\d++-", line):
        return parsed_command.of_find_db(line)
    if line.lstrip().startswith("{"):
        return ParsedCommand(fault='the line is no record or result: it needs "problem" and a problem\'s line')
    # What follows a program's name is the part to blame.
    return parsed_command.of_text(re.sub(r"^\s*+(?:\S*?MIOpenDriver(?:\.exe)?|solvent)\s++", "", line[:5000], count=1))


class OtherText:
    """Judges the lines without a command. A file's kind may show only at its end, so the first few are kept."""

    def __init__(self, warnings: Warnings) -> None:
        self.count = self._commands = self._embedded = 0
        self._warnings = warnings
        self._kept: list[tuple[int, str]] = []
        self._has_bare = self._has_signs = self._has_shebang = self._follows_command = False
        self._loop = 0

    def saw(self, number: int, line: str, commands: scan.ParsedCommands) -> None:
        """Notes a line that holds commands, or only a comment."""
        self._follows_command = bool(commands) and "Command [" not in line
        self._has_shebang |= number == 1 and line.startswith("#!")
        for each in commands:
            self._commands += 1
            if each.place is Place.EMBEDDED:
                self._has_signs = True
                self._embedded += 1
            elif each.place is Place.BARE:
                self._has_bare = True
        if self._follows_command and not self._loop and (shell := _SCRIPT.match(line)) and shell["loop"]:
            self._loop = number

    def add(self, number: int, line: str) -> scan.ParsedCommands:
        """Notes a line without a recognised command, and returns any command or fault that its context reveals."""
        follows_command, self._follows_command = self._follows_command, False
        if follows_command and _FLAGS.match(line):
            return (
                ParsedCommand(fault="flags without a command; to continue the line before, end it with a backslash"),
            )
        if "MIOpenDriver" in line and _NO_BASE.match(line):
            return (ParsedCommand(fault="MIOpenDriver needs a base, such as conv, before its flags"),)
        if not self._commands and _PERF_DB.match(line):
            return (ParsedCommand(fault=PERF_DB),)
        if not (self._has_signs or self._has_shebang):
            if len(words := line.partition("#")[0].split(maxsplit=1)) == 1 and scan.is_name(words[0][:40]):
                return (parsed_command.of_text(line),)  # a base with all its defaults
            self._has_signs = bool(_LOG.search(line))
        if self.count < MAX_WARNINGS or not self._has_signs:
            if shell := _SCRIPT.match(line):
                self._has_signs = True
                is_loop = shell["body"] or (shell["loop"] and re.search(r"\bdo$| in |[{(]$", line))
                self._loop = self._loop or (number if is_loop else 0)
            if self.count < MAX_WARNINGS:
                self._kept.append((number, line[:5000]))
        self.count += 1
        return ()

    def close(self, has_logged_calls: bool) -> list[tuple[int, ParsedCommand]]:
        """The kept lines parsed as commands, by number, if the file has turned out to be a list."""
        if self._loop and self._commands and not has_logged_calls:
            self._warnings.add(self._loop, "loops are not followed, so each command counts once", is_fault=False)
        if not self._is_list():
            return []
        self._warnings.add_unlisted(self.count - len(self._kept), is_fault=True)
        return [(number, as_command(line)) for number, line in self._kept]

    def _is_list(self) -> bool:
        if self._has_shebang:
            return False
        if self._has_signs:  # people paste lines from logs into their lists
            return self._has_bare and self.count <= self._commands - self._embedded
        return self._commands > 0 or self.count <= _FEW
