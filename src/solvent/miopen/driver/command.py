"""A driver command line, translated."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from solvent.core.problem import Problem
from solvent.miopen.driver.flags import Flag, Values

SUFFIXES = {
    "": torch.float32,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bfp16": torch.bfloat16,
    "fp64": torch.float64,
}
_ALGORITHMS = {"gemm": 0, "direct": 1, "vendor": 1, "fft": 2, "winograd": 3, "igemm": 5}


@dataclass(frozen=True)
class Job:
    """One problem of a command, and MIOpen's words for it."""

    problem: Problem
    timing_name: str
    """The name in `GPU Kernel Time <name> Elapsed`."""
    verdict_name: str
    """The name in `<name> Verifies OK`."""
    timing: Callable[[float], list[str]]
    """The lines that report a kernel time, given in seconds."""
    passed: str | None = None
    """The line for a pass, where it is not the usual one. It may have the field `{error}`."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The flags' values for the problem's scalars."""
    is_auxiliary: bool = False
    """Whether the job only accompanies the main ones, as a bias gradient does, so that `-S` does not apply to it."""
    wall_timing: str | None = None
    """The line for the wall-clock time, where it follows the kernel time. It has the field `{elapsed}`."""

    @property
    def as_asked(self) -> Problem:
        """The problem, with the flags' scalars in place of those that checks use. Only a checker may take it."""
        problem: Any = self.problem
        scalars = {name: self.scalars.get(name, usual) for name, usual in problem.scalars.items()}
        if scalars == problem.scalars:
            return self.problem
        kind = type(type(problem).__name__, (type(problem),), {"scalars": scalars})
        asked: Problem = kind(**{each.name: getattr(problem, each.name) for each in fields(problem)})
        return asked

    @classmethod
    def plain(cls, problem: Problem, timing_name: str, verdict_name: str) -> Job:
        return cls(problem, timing_name, verdict_name, lambda seconds: [time_line(timing_name, seconds)])


def time_line(name: str, seconds: float) -> str:
    return f"GPU Kernel Time {name} Elapsed: {seconds * 1e3:f} ms (average)"


@dataclass(frozen=True)
class Base:
    """What a base argument such as `convfp16` means."""

    flags: Sequence[Flag]
    jobs: Callable[[Values], list[Job]]


def in_each_type(name: str, flags: Sequence[Flag], jobs: Callable[[torch.dtype, Values], list[Job]]) -> dict[str, Base]:
    return {f"{name}{suffix}": Base(flags, functools.partial(jobs, dtype)) for suffix, dtype in SUFFIXES.items()}


def solution_number(solver_id: str) -> int:
    """The number that scripts expect beside a solver's name. It is stable, and above all of MIOpen's."""
    return 1000 + zlib.crc32(solver_id.encode()) % 1_000_000


def algorithm_number(family: str) -> int:
    return _ALGORITHMS.get(family, 1)
