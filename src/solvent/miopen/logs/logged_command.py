"""Reads a command that MIOpen has logged. No shell is involved, but other output may run into it."""

from __future__ import annotations

import re

from solvent.miopen.logs import parsed_command
from solvent.miopen.logs.parsed_command import ParsedCommand, Place
from solvent.miopen.logs.shell import MAX_COMMAND_LENGTH

PREFIX = re.compile(r"Command \[(?=LogCmd|Pooling_logging|\w{0,60}\]\s{0,9}\S{0,200}MIOpenDriver)")
"""Other programs log a `Command [...]` too."""
# People add flags to a logged line, so more forms are taken than MIOpen writes.
_COMMAND = re.compile(
    r"""(?P<function>\w*+)\]\s*+(?:\S*?MIOpenDriver(?:\.exe)?\s++)?(?P<base>\w++|\?\?\?)
        (?P<pairs>(?:\s++(?:
            --json | --all | --device=[\w:]++ | (?:-S|--solution|--device)\s++["']?[\w.,+:=<>-]++["']?
          | (?:--?[A-Za-z_]\w*+|-[12](?=\s++[\d.])|["'\\]?-[!@\#$%^&~]["']?)\s++["']?[\w.,+-]++["']?
        ))*+)
        (?P<unpaired>\s++--?[A-Za-z_]|\s++-$)?""",
    re.VERBOSE,
)
_GLUED = re.compile(r"-?\d++(?:[.,x]\d++|e[-+]?\d++)*+|N[CDHW]{3,4}")
"""The last value, without the text that another writer has added."""
_UNNAMED = "MIOpen logs pooling as ??? in any type but fp32 and fp16; it is taken as bf16"


def commands(text: str) -> tuple[list[ParsedCommand], str]:
    """Parses the logged command that follows `PREFIX`. Also returns the text after it."""
    found = _COMMAND.match(text[:MAX_COMMAND_LENGTH].partition("MIOpen(")[0])
    if not found or not found["pairs"] or found["unpaired"]:
        return [ParsedCommand(fault=parsed_command.CUT_SHORT, place=Place.EMBEDDED)], ""
    words = [word.strip("\"'\\") for word in found["pairs"].split()]
    if glued := _GLUED.match(words[-1]):
        words[-1] = glued[0]
    base, notes = ("poolbfp16", (_UNNAMED,)) if found["base"] == "???" else (found["base"], ())
    read = parsed_command.of_words((base, *words), logged=True)
    # A Find is logged beside the calls that it prepares.
    read = read._replace(calls=int("Find" not in found["function"]), notes=notes + read.notes, place=Place.EMBEDDED)
    if base.startswith("pool") and len(read.problems) == 2:  # a backward call is logged as both directions
        parts = [
            read._replace(problems=read.problems[:1], calls=0, notes=()),
            read._replace(problems=read.problems[1:]),
        ]
        return parts, text[found.end() :]
    return [read], text[found.end() :]
