"""Test data and tolerance for a convolution with its batch statistics.

The statistics are those of the rounded outputs. So the data has few digits, which makes every sum exact and leaves no
doubt about its rounding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.core.primitive import Expected
from solvent.ops.conv import reference
from solvent.ops.conv.problem import StatisticsProblem


def fill(problem: StatisticsProblem, inputs: Sequence[Tensor], amplitude: float, generator: torch.Generator) -> None:
    """x has a mean that drifts, so that channels differ and a missing or repeated tile shows."""
    x, w, *others = inputs
    x.random_(0, 8, generator=generator)
    for i, part in enumerate(x.chunk(13)):
        part += i * 5 % 13 // 2
    w.random_(-15, 16, generator=generator)
    x /= 8
    w *= 2.0 ** math.floor(math.log2(amplitude**2)) / 16
    if problem.conv.bias:  # far from 0, where a variance taken from plain squares fails
        others.pop(0).random_(-64, 65, generator=generator)
    for running in others:
        running.random_(1, 9, generator=generator)


def expect(problem: StatisticsProblem, inputs: Sequence[Tensor], index: reference.Index) -> list[Expected]:
    """y is compared at `index`, bit for bit. The rest have batch norm's bounds."""
    (mean, var), samples = reference.moments(problem.conv, inputs), problem.samples
    unit = torch.finfo(problem.outputs[1].dtype).eps / 2
    summing, invstd = unit * (32 + math.sqrt(samples)), (var + problem.scalars["eps"]).rsqrt()
    mean_error = summing * var.sqrt() + 16 * unit * mean.abs()
    bounded = {"mean": (mean, mean_error), "invstd": (invstd, summing * invstd)}
    if problem.running:
        old, momentum = [inputs[at].double() for at in problem.updated], problem.scalars["momentum"]
        running_var = old[1].lerp(var * samples / max(1, samples - 1), momentum)
        bounded["running_mean"] = old[0].lerp(mean, momentum), mean_error + 4 * unit * old[0].abs()
        bounded["running_var"] = running_var, summing * running_var
    specs = *problem.outputs[1:], *(problem.inputs[at] for at in problem.updated)
    return [
        Expected(index, reference.rounded(problem.conv, inputs, index), 1.0, 0.0, 0.0, "y"),
        *(
            Expected(index[1:2], value, 1.0, torch.finfo(spec.dtype).eps / 2, error, name)
            for (name, (value, error)), spec in zip(bounded.items(), specs, strict=True)
        ),
    ]
