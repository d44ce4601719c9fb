"""Reads problems from lines of text: driver commands, Solvent's problem lines, and logs of either."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from solvent.core import registry
from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.miopen import flags
from solvent.miopen.bases import base
from solvent.miopen.command import Base, Job

_PROGRAM = re.compile(r"(?:^|[\s/\\:])(?:MIOpenDriver(?:\.exe)?|solvent)\s+(?=[\w?])")
_LOGGED = re.compile(r"Command \[\w+\]")
_JSON = re.compile(r'\s*\{.*?"problem":\s*"([^"]+)"')  # a record, or a result of --json
_OWN_FLAGS = {"--json": 0, "--all": 0, "--device": 1}


def split_own_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes Solvent's own flags out from among MIOpen's pairs, whose values may begin with a dash."""
    own: list[str] = []
    theirs: list[str] = []
    rest = list(words)
    while rest:
        is_own = rest[0].partition("=")[0] in _OWN_FLAGS or rest[0] in ("-h", "--help", "-?")
        count = 1 + _OWN_FLAGS.get(rest[0], 0) if is_own else 2 if rest[0].startswith("-") else 1
        (own if is_own else theirs).extend(rest[:count])
        del rest[:count]
    return own, theirs


def command(name: str, words: Sequence[str]) -> tuple[Base, Sequence[str]]:
    """What the first words mean, and the flags that follow. A problem's line may stand for a base."""
    length = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    if name not in registry.primitive_names() or not length:
        return base(name), words
    problem = registry.parse_problem(" ".join([name, *words[:length]]))
    title = f"{problem.primitive} {problem.direction}"
    return Base(flags.SHARED, lambda values: [Job.plain(problem, title, title)]), words[length:]


def problems_in(line: str) -> list[Problem]:
    """Whatever precedes the program's name, such as a log's prefix, is skipped."""
    if found := _JSON.match(line):
        line = found[1]
    starts = [match.end() for match in _PROGRAM.finditer(line)]
    try:
        # The depth stride's flag is -#, so a comment must start a word.
        words = shlex.split(re.sub(r"(^|\s)#.*", "", line[max(starts, default=0) :]))
    except ValueError as error:
        raise UsageError(str(error).lower()) from None
    if not words or line.lstrip().startswith("#"):
        return []
    table, rest = command(words[0], split_own_flags(words[1:])[1])
    values = flags.Values(table.flags, rest, logged=bool(_LOGGED.search(line)))
    return [job.problem for job in table.jobs(values)]


def read(lines: Iterable[str], source: str) -> tuple[list[Problem], list[str]]:
    """The distinct problems, and a complaint for each line that could not be read."""
    problems: dict[Problem, None] = {}
    complaints = []
    for number, line in enumerate(lines, 1):
        try:
            problems |= dict.fromkeys(problems_in(line))
        except UsageError as error:
            complaints.append(f"{source}, line {number}: {error}")
    return list(problems), complaints
