"""Test data and tolerance for a convolution with a norm's statistics.

The statistics are those of the rounded outputs. So the data has few digits, which makes every sum exact and leaves no
doubt about its rounding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.primitive import Expected
from solvent.framework.named_primitive import result_specs
from solvent.ops.conv import reference
from solvent.ops.conv.statistics_problem import RUNNING, StatisticsProblem


def fill(problem: StatisticsProblem, inputs: Sequence[Tensor], amplitude: float, generator: torch.Generator) -> None:
    """Fills the inputs. x has a mean that drifts, so that channels differ and a missing or repeated tile shows."""
    given = dict(zip(problem.named_inputs, inputs, strict=True))
    x, w = inputs[:2]
    x.random_(0, 8, generator=generator)
    for i, part in enumerate(x.chunk(13)):
        part += i * 5 % 13 // 2
    w.random_(-15, 16, generator=generator)
    x /= 8
    w *= 2.0 ** math.floor(math.log2(amplitude**2)) / 16
    if problem.conv.bias:  # far from 0, where a variance taken from plain squares fails
        given["bias"].random_(-64, 65, generator=generator)
    if problem.conv.residual:
        given["residual"].random_(-8, 9, generator=generator)
    for name in RUNNING if problem.running else ():
        given[name].random_(1, 9, generator=generator)


def _moments(problem: StatisticsProblem, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel, or of each sample and group."""
    shape = (*problem.statistics_shape, -1)
    means, variances = (
        each.view(shape) if problem.norm_groups else each.T for each in reference.moments(problem.conv, inputs)
    )
    return means.mean(-1), variances.mean(-1) + means.var(-1, correction=0)


def expect(problem: StatisticsProblem, inputs: Sequence[Tensor], index: reference.Index) -> list[Expected]:
    """The reference for each result. y is compared at `index`, bit for bit, and the rest have batch norm's bounds."""
    (mean, var), samples = _moments(problem, inputs), problem.samples
    given, specs = problem.by_name(inputs), result_specs(problem)
    unit = torch.finfo(specs["saved_mean"].dtype).eps / 2
    summing, invstd = unit * (32 + math.sqrt(samples)), (var + given["eps"]).rsqrt()
    mean_error = summing * var.sqrt() + 16 * unit * mean.abs()
    bounded = {"saved_mean": (mean, mean_error), "saved_invstd": (invstd, summing * invstd)}
    if problem.running:
        (old_mean, old_var), momentum = (given[name].double() for name in RUNNING), given["momentum"]
        running_var = old_var.lerp(var * samples / max(1, samples - 1), momentum)
        bounded["running_mean"] = old_mean.lerp(mean, momentum), mean_error + 4 * unit * old_mean.abs()
        bounded["running_var"] = running_var, summing * running_var
    every = [torch.arange(size, device=mean.device) for size in mean.shape]
    return [
        Expected(index, reference.rounded(problem.conv, inputs, index), 1.0, 0.0, 0.0, "y"),
        *(
            Expected(every, value, 1.0, torch.finfo(specs[name].dtype).eps / 2, error, name.removeprefix("saved_"))
            for name, (value, error) in bounded.items()
        ),
    ]
