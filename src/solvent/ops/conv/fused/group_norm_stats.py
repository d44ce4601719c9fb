"""A convolution that also gives the statistics of the group or instance norm after it, where that is faster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from solvent.framework.arguments import has_no_work
from solvent.framework.dispatch import Run
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.batch_norm_stats import pays, plain
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.selection import runner_if
from solvent.ops.conv.statistics_problem import StatisticsProblem

GroupNorm = tuple[int, float]
"""A group norm's number of groups, and its eps."""


def measuring(
    layer: ConvLayer, operands: Sequence[Any], norm: GroupNorm, fields: Mapping[str, Any]
) -> tuple[Run, bool] | None:
    """Like `layer.bind`, with the norm's mean and invstd after the result. None where that does not pay."""
    (groups, eps), operands = norm, [each for each in operands if each is not None]
    if any(map(has_no_work, operands)):
        return None
    conv = layer.problem(layer.direction, operands, **fields)
    assert isinstance(conv, ConvProblem)
    problem = StatisticsProblem(conv, norm_groups=groups)
    if not (found := runner_if(pays, plain, problem, operands[0].device, layer.settings)):
        return None
    run, cacheable = layer.with_pytorchs_strides(conv, *found)
    return lambda inputs: run((*inputs, eps)), cacheable
