"""What the heuristic needs to know about a primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from solvent.core.problem import Problem
from solvent.core.solver import Solver
from solvent.runtime.device import Device

P = TypeVar("P", bound=Problem)
Timer = Callable[[Any], float]
"""Rough seconds, given a config."""

LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 2.8e12
FITTED_SMS = 132
"""The SM count of the H100, to which the cost models are fitted."""
_CPU_CALL_SECONDS, _CPU_FLOPS, _CPU_BYTES_PER_SECOND = 2e-5, 1e11, 2e10


class CostModel(Generic[P]):
    """The default cost model. A primitive can have its own, named `MODEL`, in its module `cost_model.py`.

    Only the trend of its times matters, because measured problems correct them.
    """

    def kind(self, problem: P) -> str:
        """The class of problems whose measured times may correct this one's estimate."""
        first = problem.inputs[0]
        return f"{problem.direction} {first.dtype.itemsize} {first.is_channels_first}"

    def position(self, problem: P) -> Sequence[float]:
        """Coordinates within the kind. A distance of 1 is about as much as twice the channels."""
        return math.log2(problem.bytes), math.log2(_channels(problem))

    def layer(self, problem: P) -> Hashable:
        """What stays the same when a model gets another batch or image size."""
        return self.kind(problem), _channels(problem)

    def timer(self, problem: P, solver: Solver[Any], device: Device) -> Timer:
        seconds = roofline(problem, device, 4e13)
        return lambda config: seconds


def _channels(problem: Problem) -> int:
    return math.prod(problem.inputs[0].shape[1:2])


def roofline(problem: Problem, device: Device, flops_per_second: float) -> float:
    """The roofline time. `flops_per_second` is an H100's, and is scaled by the device's SM count."""
    if not device.arch:
        return _CPU_CALL_SECONDS + math.hypot(problem.flops / _CPU_FLOPS, problem.bytes / _CPU_BYTES_PER_SECOND)
    rate = flops_per_second * device.num_sms / FITTED_SMS
    return LAUNCH_SECONDS + math.hypot(problem.flops / rate, problem.bytes / BYTES_PER_SECOND)
