"""Batch norm in float64, straight from its definition. All tensors have x's rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from solvent.ops.batch_norm.problem import MOMENTS, BatchNormProblem


class Normalized(NamedTuple):
    samples: Tensor
    """The count for one channel in the whole batch, which other ranks may share."""
    mean: Tensor
    var: Tensor
    invstd: Tensor
    standard: Tensor
    """x, less its mean, over its deviation."""
    z: Tensor
    """The activation's input."""


def normalize(problem: BatchNormProblem, given: Mapping[str, Tensor]) -> Normalized:
    x, eps = given["x"], problem.scalars["eps"]
    samples = given.get("saved_count", x.new_tensor(problem.samples))
    if "moments" in given:
        counts, means, squares = given["moments"].unflatten(0, (-1, len(MOMENTS))).unbind(1)
        samples = counts.sum(0)
        mean = (counts * means).sum(0) / samples
        var = (squares + counts * (means - mean).square()).sum(0) / samples
    elif "saved_mean" in given:
        mean, var = given["saved_mean"], given["saved_invstd"] ** -2 - eps
    elif problem.is_frozen:
        mean, var = given["running_mean"], given["running_var"]
    else:
        mean = x.mean(problem.sample_dims, keepdim=True)
        mean += (x - mean).mean(problem.sample_dims, keepdim=True)  # or its error would grow with the samples
        var = (x - mean).square().mean(problem.sample_dims, keepdim=True)
    invstd = (var + eps).rsqrt()
    standard = (x - mean) * invstd
    z = (
        standard * given.get("scale", 1.0)
        + given.get("bias", 0.0)
        + (0.0 if problem.residual_last else residual(given))
    )
    return Normalized(samples, mean, var, invstd, standard, z)


def residual(given: Mapping[str, Tensor]) -> Tensor | float:
    if "residual_saved_mean" not in given:
        return given.get("residual", 0.0)
    standard = (given["residual"] - given["residual_saved_mean"]) * given["residual_saved_invstd"]
    return standard * given.get("residual_scale", 1.0) + given.get("residual_bias", 0.0)


def mask_bytes(flat: Tensor) -> Tensor:
    """The mask of a ReLU's output, which is given in memory order."""
    bits = torch.nn.functional.pad(~(flat <= 0), (0, -len(flat) % 8)).view(-1, 8)
    return sum((bits[:, i].byte() << i for i in range(1, 8)), bits[:, 0].byte())


def running(problem: BatchNormProblem, given: Mapping[str, Tensor], batch: Normalized) -> tuple[Tensor, Tensor]:
    momentum, unbiased = problem.scalars["momentum"], batch.var * batch.samples / (batch.samples - 1).clamp(min=1)
    return given["running_mean"].lerp(batch.mean, momentum), given["running_var"].lerp(unbiased, momentum)


def gradients(problem: BatchNormProblem, gain: Tensor, standard: Tensor, dz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dscale and dbias, from the gradient at the activation's input. `gain` is scale times invstd."""
    dscale, dbias = ((dz * factor).sum(problem.sample_dims, keepdim=True) for factor in (standard, 1))
    return gain * (dz if problem.is_frozen else dz - (dbias + standard * dscale) / problem.samples), dscale, dbias
