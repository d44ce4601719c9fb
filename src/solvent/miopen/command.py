"""A driver command line, translated."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from solvent.core.problem import Problem
from solvent.miopen.flags import Flag, Values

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
    """As in `GPU Kernel Time <name> Elapsed`."""
    verdict_name: str
    """As in `<name> Verifies OK`."""
    timing: Callable[[float], list[str]]
    """The lines that report a kernel time, given in seconds."""
    passed: str | None = None
    """The line for a pass, where it is not the usual one."""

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


def solution_number(solver_id: str) -> int:
    """Scripts expect a number beside the name. It is stable, and above all of MIOpen's."""
    return 1000 + zlib.crc32(solver_id.encode()) % 1_000_000


def algorithm_number(family: str) -> int:
    return _ALGORITHMS.get(family, 1)
