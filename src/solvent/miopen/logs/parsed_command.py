"""Parses one command, find-db key or result into its problems."""

from __future__ import annotations

import enum
import functools
import itertools
import re
from typing import NamedTuple

from solvent.core.problem import Problem
from solvent.errors import UsageError
from solvent.miopen import find_db
from solvent.miopen.driver import bases, flags
from solvent.miopen.driver.arguments import split_own_flags, table_and_flags
from solvent.miopen.logs import shell

CACHED = 2**14
_MAX_WORDS_CACHED = 100
_SAME_PROBLEM = {"-i", "--iter", "-V", "--verify", "-t", "--time", "-w", "--wall", "-S", "--solution", "--device"}
# MIOpen always logs these flags, and after the sizes.
_LATE_FLAGS = {
    "conv": "forw",
    "bnorm": "back",
    "pool": "forw",
    "activ": "mode",
    "softmax": "mode",
    "lrn": "batchsize",
    "layernorm": "mode",
    "groupnorm": "forw",
    "reduce": "DimsToReduce",
    "tensorop": "tensor_op",
    **dict.fromkeys(("rnn", "rnn_seq"), "forw"),
    "ctc": "batchsize",
    "CBAInfer": "in_w",
    **dict.fromkeys(("adam", "adamw", "ampadam", "ampadamw"), "maximize"),
    **dict.fromkeys(("transformersadamw", "transformersampadamw"), "correct_bias"),
}
CUT_SHORT = "the logged command is cut short, or broken up by other output"


class Place(enum.Enum):
    """Where a command stands in its line, which tells what kind of file it is in."""

    BARE = enum.auto()
    """At the start, with no program's name, as only in lists."""
    ALONE = enum.auto()
    EMBEDDED = enum.auto()
    """After a prefix or another command, as in logs and scripts."""


class ParsedCommand(NamedTuple):
    problems: tuple[Problem, ...] = ()
    calls: int = 1
    """The number of calls: 0 where a problem is named but not run, as by a Find or a record."""
    fault: str | None = None
    notes: tuple[str, ...] = ()
    entry: find_db.FindDbEntry | None = None
    place: Place = Place.ALONE


def of_words(words: tuple[str, ...], logged: bool = False) -> ParsedCommand:
    """Parses a base and its flags, or a problem's line. MIOpen wrote the words if they are `logged`."""
    return (_of_words if len(words) <= _MAX_WORDS_CACHED else _of_words.__wrapped__)(words, logged)


@functools.lru_cache(CACHED)
def _of_words(words: tuple[str, ...], logged: bool) -> ParsedCommand:
    try:
        for before, word in itertools.pairwise(("", *words)):
            if shell.has_variable(word) and not _leaves_the_problem_alone(before, words[0]):
                raise UsageError(f"{word} needs a shell to expand it; write the value out, or give the script's log")
        table, rest = table_and_flags(words[0], split_own_flags(words[1:])[1])
        values = flags.Values(table.flags, rest, logged)
        problems = tuple(job.problem for job in table.jobs(values))
    except UsageError as error:
        return ParsedCommand(fault=str(error))
    late = _LATE_FLAGS.get(re.sub(r"b?fp\d*", "", words[0]))
    if logged and late and late not in values.given:
        return ParsedCommand(fault=f"{CUT_SHORT}: it lacks {values.name(late)}")
    return ParsedCommand(problems, notes=tuple(values.notes))


def _leaves_the_problem_alone(flag: str, name: str) -> bool:
    table = bases.BASES[name].flags if name in bases.BASES else ()
    return flag in _SAME_PROBLEM or any(each.help == flags.NO_EFFECT and flag in each.spellings for each in table)


def of_text(text: str, opened: str = "") -> ParsedCommand:
    """Parses a command as a person writes it, from its base on."""
    try:
        return of_words(tuple(shell.words(text, opened)) or ("",))
    except UsageError as error:
        return ParsedCommand(fault=str(error))


def of_find_db(line: str) -> ParsedCommand:
    key, _, value = line.strip().partition("=")
    try:
        problem = find_db.problem(key.strip())
    except UsageError as error:
        return ParsedCommand(fault=str(error), place=Place.BARE)
    entry, is_whole = find_db.best_entry(value)
    notes = () if is_whole else ("an entry is left out, as it is not solver:milliseconds,workspace,algorithm",)
    return ParsedCommand((problem,), 0, notes=notes, entry=entry, place=Place.BARE)
