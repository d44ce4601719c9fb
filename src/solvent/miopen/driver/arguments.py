"""Sorts a command's words into its base, MIOpenDriver's flags and Solvent's own."""

from __future__ import annotations

from collections.abc import Sequence

from solvent.core import registry
from solvent.miopen.driver import flags
from solvent.miopen.driver.bases import base
from solvent.miopen.driver.command import Base, Job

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


def table_and_flags(name: str, words: Sequence[str]) -> tuple[Base, Sequence[str]]:
    """What the first words mean, and the flags that follow. A problem's line may stand for a base."""
    length = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    if name not in registry.primitive_names() or not length:
        return base(name), words
    problem = registry.parse_problem(" ".join([name, *words[:length]]))
    title = f"{problem.primitive} {problem.direction}"
    return Base(flags.SHARED, lambda values: [Job.plain(problem, title, title)]), words[length:]
