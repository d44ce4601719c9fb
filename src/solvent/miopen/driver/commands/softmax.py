"""The driver's `softmax` commands."""

from __future__ import annotations

import torch

from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import Flag, Values, with_shared
from solvent.miopen.driver.passes import BLEND_FLAGS, WITH_ERROR, Wording, blend, direction_flag, directions
from solvent.ops.softmax.problem import SoftmaxProblem

_FLAGS = with_shared(
    direction_flag(0),
    *tensors.size_flags(100, 3, 0, 32, 32),
    Flag("a", "algorithm", "1", "0 or 1 softmax, always with the maximum subtracted; 2 its logarithm"),
    Flag("m", "mode", "1", "0 over each whole sample, 1 over the channels"),
    *BLEND_FLAGS,
    tensors.LAYOUT,
)


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    x, factors = tensors.from_sizes(values, dtype), blend(values)
    dims = (1,) if values.switch("mode") else tuple(range(1, len(x.shape)))
    problem = SoftmaxProblem(FORWARD, x, dims, values.integer("algorithm", 0, 2) == 2, bool(factors))
    return directions(values, problem, Wording("{} Softmax", WITH_ERROR), **factors)


BASES = in_each_type("softmax", _FLAGS, _jobs)
