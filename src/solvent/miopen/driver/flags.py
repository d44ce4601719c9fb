"""MIOpenDriver's flag syntax: each flag takes one value, as the next word, and the last one wins."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError


class Flag(NamedTuple):
    short: str
    """The letter, or empty for a flag that has only the long form."""
    long: str
    default: str
    help: str
    supported: bool = True
    """Whether other values than the default are accepted."""
    older: str = ""
    """The long name of the flag that had this letter in older drivers. A plain number is meant for that one."""

    @property
    def spellings(self) -> list[str]:
        return [f"-{self.short}", f"--{self.long}"] if self.short else [f"--{self.long}"]


SHARED = (
    Flag("i", "iter", "10", "timed repetitions"),
    Flag("V", "verify", "1", "1 prints the verdict; Find checks its candidates regardless"),
    Flag("t", "time", "0", "1 prints the solver, the kernel time and the stats row"),
    Flag("w", "wall", "0", "1 or 2 adds the wall-clock time; needs -t 1"),
    Flag("S", "solution", "-1", "-1 runs Find; 0 takes the best known; else ID, ID:CONFIG, a prefix or a number"),
    Flag("s", "search", "0", "1 tunes the problem first"),
    Flag("&", "tuning_policy", "0", "1 to 5 as MIOPEN_FIND_ENFORCE; 0 leaves it to the variables"),
)
NO_EFFECT = "accepted, with no effect"
ALWAYS_ON = (
    Flag("~", "gpubuffer_check", "0", "accepted: checked buffers always have guard bands"),
    Flag("J", "use_hip_graph", "0", "accepted: timing on a GPU always replays a graph"),
)


def per_axis(shorts: str, long: str, default: str, what: str) -> list[Flag]:
    axes = zip(shorts, "dhw", ("depth", "height", "width"), strict=True)
    return [Flag(short, f"{long}_{letter}", default, f"{what}, {axis}") for short, letter, axis in axes]


def with_shared(*own: Flag) -> tuple[Flag, ...]:
    """A command's own flags and the shared ones. A shared flag whose letter is taken keeps only its long form."""
    taken = {flag.short for flag in own}
    return *own, *(flag._replace(short="") if flag.short in taken else flag for flag in SHARED)


class Values:
    """The flags of one command line, by long name. The library wrote it if it is `logged`, else a person did."""

    def __init__(self, table: Sequence[Flag], words: Sequence[str], logged: bool = False) -> None:
        self.logged = logged
        self.given: set[str] = set()
        self.notes: list[str] = []
        """Warnings about how the line was read, where it could mean something else."""
        self._flags = {flag.long: flag for flag in table}
        self._values = {flag.long: flag.default for flag in table}
        spellings = {f"--{flag.long}": flag for flag in table} | {
            f"-{flag.short}": flag for flag in table if flag.short
        }
        for at in range(0, len(words), 2):
            word = words[at]
            if word not in spellings:
                nearest = difflib.get_close_matches("--" + word.lstrip("-").partition("=")[0], spellings, 1)
                hint = f"did you mean '{nearest[0]} VALUE'?" if nearest else "each flag is followed by one value"
                raise UsageError(f"unknown flag {word!r}; {hint}")
            if at + 1 == len(words):
                raise UsageError(f"{word} needs a value")
            flag, value = spellings[word], words[at + 1]
            long = flag.older if flag.older and word == f"-{flag.short}" and value.isdigit() else flag.long
            self._values[long] = value
            self.given.add(long)
        for flag in table:
            if not flag.supported and self._values[flag.long] != flag.default:
                raise UsageError(f"{self.name(flag.long)} ({flag.help}) is not supported")

    def name(self, long: str) -> str:
        return "/".join(self._flags[long].spellings)

    def text(self, long: str) -> str:
        return self._values[long]

    def integer(self, long: str, least: int | None = None, most: int = 2**63 - 1) -> int:
        """A flag's integer. Junk is an error here, where MIOpen reads it as 0 and runs some other problem."""
        text = self._values[long]
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", text):
            raise UsageError(f"{self.name(long)} must be an integer, not {text!r}")
        value = int(text)
        if value > most or (least is not None and value < least):
            bound = f"at most {most}" if value > most else f"at least {least}"
            raise UsageError(f"{self.name(long)} must be {bound}, not {value}")
        return value

    def number(self, long: str) -> float:
        try:
            return float(self._values[long])
        except ValueError:
            raise UsageError(f"{self.name(long)} must be a number, not {self._values[long]!r}") from None

    def bounded(self, long: str, least: float = -1e30, most: float = 1e30) -> float:
        """A number that fp32 can hold."""
        if not least <= (value := self.number(long)) <= most:
            raise UsageError(f"{self.name(long)} must be from {least:g} to {most:g}, not {value:g}")
        return value

    def switch(self, long: str) -> bool:
        return self.integer(long, 0, 1) == 1

    def numbers(self, long: str) -> Shape:
        """A flag's list of integers. Some commands join one by commas and others by x, so all take both."""
        if not re.fullmatch(r"[0-9]{1,19}([,x][0-9]{1,19})*", text := self._values[long]):
            raise UsageError(f"{self.name(long)} must be whole numbers joined by 'x' or commas, not {text!r}")
        return tuple(map(int, re.split("[,x]", text)))

    def choice(self, long: str, choices: Sequence[str]) -> str:
        text = self._values[long]
        for choice in choices:
            if text.lower() == choice.lower():
                return choice
        raise UsageError(f"{self.name(long)} must be one of {', '.join(choices)}, not {text!r}")


def describe(table: Sequence[Flag]) -> str:
    return "\n".join(
        f"  {' '.join(flag.spellings):<25} {flag.help}"
        + (f" (default {flag.default})" if flag.default and flag.supported else "")
        + ("" if flag.supported else ": not supported")
        for flag in table
    )
