"""The jobs of a command whose `-F` picks a forward problem, its backward problem or both."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from solvent.core.problem import Problem
from solvent.framework.problem import FORWARD, OpProblem
from solvent.miopen.driver.command import Job
from solvent.miopen.driver.flags import Flag, Values

WITH_ERROR = "Verifies on CPU and GPU (err={error})"


class Wording(NamedTuple):
    """MIOpen's words for an operation. `{}` stands for Forward or Backward."""

    name: str
    verdict: str = ""
    """What follows the name in the line for a pass, unless that is as a convolution's."""
    timing_name: str = ""
    """The name in the timing line, if it is not `name`."""
    stats: str = ""
    """The name of the stats row, in which `{}` is fwd or bwd. It comes with a least and a mean time."""

    def job(self, problem: OpProblem, scalars: Mapping[str, float]) -> Job:
        word = "Forward" if problem.direction == FORWARD else "Backward"
        name, timing_name = self.name.format(word), (self.timing_name or self.name).format(word)
        timing = functools.partial(_timing, timing_name, self.stats.format(problem.direction), problem)
        return Job(problem, timing_name, name, timing, f"{name} {self.verdict}" if self.verdict else None, scalars)


def _timing(name: str, row: str, problem: Problem, seconds: float) -> list[str]:
    elapsed = f"Time {name} Elapsed: {seconds * 1e3:f} ms"
    if not row:
        return [f"GPU Kernel {elapsed}"]
    written = sum(spec.numel * spec.dtype.itemsize for spec in problem.outputs)
    return [
        f"GPU Kernel Min {elapsed}",
        f"GPU Kernel Avg {elapsed}",
        "stats: name, bytesRead, bytesWritten, GB/s, timeMs",
        f"stats: {row}, {problem.bytes - written}, {written}, {problem.bytes / seconds / 1e9:f}, {seconds * 1e3:f}",
    ]


def direction_flag(default: int) -> Flag:
    return Flag("F", "forw", str(default), "1 forward, 2 backward, 0 both")


def directions(values: Values, forward: OpProblem, *wordings: Wording, **scalars: float) -> list[Job]:
    """The jobs that `-F` picks. A second wording, if there is one, is the backward problem's."""
    which = values.integer("forw", 0, 2)
    jobs = [wordings[0].job(forward, scalars)] if which != 2 else []
    return jobs + ([wordings[-1].job(forward.backward(forward.named_inputs), scalars)] if which != 1 else [])


BLEND_FLAGS = (Flag("A", "alpha", "1", "y = alpha * result + beta * y"), Flag("B", "beta", "0", "see -A"))


def blend(values: Values) -> dict[str, float]:
    """The flags' alpha and beta, or nothing if they leave the result as it is."""
    alpha, beta = values.bounded("alpha"), values.bounded("beta")
    return {} if (alpha, beta) == (1, 0) else {"alpha": alpha, "beta": beta}
