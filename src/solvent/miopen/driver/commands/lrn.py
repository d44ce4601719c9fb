"""The driver's `lrn` commands."""

from __future__ import annotations

import torch

from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, with_shared
from solvent.miopen.driver.passes import WITH_ERROR, Wording, direction_flag, directions
from solvent.ops.lrn.problem import LrnProblem

_FLAGS = with_shared(
    direction_flag(0),
    *tensors.size_flags(100, 3, 0, 32, 32),
    Flag("m", "mode", "within", "within or cross; in logs 0 or 1"),
    Flag("N", "lrnN", "5", "the window's size"),
    Flag("A", "alpha", "0.001", "y = x / (K + alpha * the window's mean of x^2) ^ beta"),
    Flag("B", "beta", "0.75", "see -A"),
    Flag("K", "lrnK", "1", "see -A"),
    tensors.LAYOUT,
    Flag("b", "back", "1", NO_EFFECT),
    Flag("P", "printconv", "1", NO_EFFECT),
)


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    within = values.choice("mode", ("within", "cross", "0", "1")) in ("within", "0")
    problem = LrnProblem(FORWARD, tensors.from_sizes(values, dtype), values.integer("lrnN", 1), within)
    # The base of the power must be positive.
    alpha, beta, k = values.bounded("alpha", 0), values.bounded("beta"), values.bounded("lrnK", 1e-30)
    return directions(values, problem, Wording("{} LRN", WITH_ERROR), alpha=alpha, beta=beta, k=k)


BASES = in_each_type("lrn", _FLAGS, _jobs)
