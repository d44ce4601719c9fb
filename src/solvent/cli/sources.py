"""Reads the problems that a command's words name."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.miopen.logs import lines, workload


def read_problems(sources: Sequence[str], only_files: bool = False) -> tuple[list[Problem], list[str]]:
    """The distinct problems, and a complaint for each bad line of a file.

    The words are one command, or else each is a file or a quoted line.
    """

    def is_file(word: str) -> bool:
        return only_files or word == "-" or os.path.exists(word) or (len(sources) == 1 and " " not in word)

    if sources and not is_file(sources[0]) and " " not in sources[0]:
        return lines.problems_in(shlex.join(sources)), []
    complaints: list[str] = []
    reader = workload.Reader(lines.complaining(complaints))
    for source in sources:
        if source.startswith("--") and not os.path.exists(source):
            raise UsageError(f"unknown flag {source}")
        if is_file(source) or " " not in source:
            reader.add_file(source)
        else:
            reader.add_problems(lines.problems_in(source), source)
    return [item.problem for item in reader.finish()], complaints
