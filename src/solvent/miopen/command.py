"""A driver command line, translated."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from solvent.core.problem import Problem
from solvent.miopen.flags import Flag, Values

_ALGORITHMS = {"gemm": 0, "direct": 1, "vendor": 1, "fft": 2, "winograd": 3, "igemm": 5}


@dataclass(frozen=True)
class Job:
    """One problem of a command, and MIOpen's words for it."""

    problem: Problem
    timing_name: str
    """As in `GPU Kernel Time <name> Elapsed`."""
    verdict_name: str
    """As in `<name> Verifies OK`."""
    stats: Callable[[float], list[str]]
    """The lines that follow the kernel time, given that time in seconds."""


@dataclass(frozen=True)
class Base:
    """What a base argument such as `convfp16` means."""

    flags: Sequence[Flag]
    jobs: Callable[[Values], list[Job]]


def solution_number(solver_id: str) -> int:
    """Scripts expect a number beside the name. It is stable, and above all of MIOpen's."""
    return 1000 + zlib.crc32(solver_id.encode()) % 1_000_000


def algorithm_number(family: str) -> int:
    return _ALGORITHMS.get(family, 1)
