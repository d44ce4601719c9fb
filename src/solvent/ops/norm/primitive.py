"""The norms' reference and test data."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.activations.reference import activate, slope, with_error
from solvent.framework.named_primitive import Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, summing, vary
from solvent.framework.problem import FORWARD
from solvent.ops.norm.problem import SUMS, NormProblem
from solvent.runtime.dtypes import acc_dtype


class NormPrimitive(OpPrimitive[NormProblem]):
    name = "norm"
    problem_type = NormProblem
    self_test = (
        "norm fwd bf16 x=16x96 last=1 weight=bf16 bias=bf16 saved",
        "norm bwd fp16 x=2x16x8x8:cl groups=4 weight=fp16 bias=fp16 activation=silu",
    )

    def adjust(self, problem: NormProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == "x":
            vary(flat, 2)
        elif name == "invstd":
            flat.mul_(0.5).add_(1)
        elif name == "dy" and problem.x.dtype == torch.float16:  # sums over a repeated value must stay in range
            flat *= min(1.0, 2**12 / problem.x.numel ** (0.5 if problem.gradient.is_packed else 1))

    def reference(self, problem: NormProblem, given: Given) -> References:
        return (_forward if problem.direction == FORWARD else _backward)(problem, given)

    def is_training(self, problem: NormProblem) -> bool:
        return problem.saved

    def in_pytorch(self, problem: NormProblem, given: Given) -> Sequence[Tensor]:
        x, eps = given["x"] + given["residual"] if problem.residual else given["x"], given["eps"]
        is_channels_first = problem.named_outputs["y"].is_channels_first  # torch.compile cannot trace `problem.y`
        weight, bias = (given[name].to(x.dtype) if name in given else None for name in ("weight", "bias"))
        if problem.per_sample:
            y = _rms(problem, x, None, None, eps) if problem.rms else F.group_norm(x, problem.groups or 1, eps=eps)
            shape = (*x.shape[:2], *(1,) * (x.dim() - 2))
            y = y if weight is None else y * weight.view(shape)
            y = y if bias is None else y + bias.view(shape)
        elif problem.rms:
            y = _rms(problem, x, weight, bias, eps)
        elif problem.groups is None:
            y = F.layer_norm(x, x.shape[len(problem.batch_dims) :], weight, bias, eps)
        elif problem.groups == x.shape[1] and problem.length > 1 and is_channels_first:
            y = F.instance_norm(x, weight=weight, bias=bias, eps=eps)
        else:
            y = F.group_norm(x, problem.groups, weight, bias, eps)
        y = y + given["shortcut"] if problem.shortcut else y
        y = problem.activation.value(y) if problem.activation else y
        if problem.groups and not is_channels_first and torch.compiler.is_compiling():  # as it would be inside a model
            y = y.movedim(1, -1).contiguous().movedim(-1, 1)
        return (y, x) if problem.residual else (y,)


def _rms(problem: NormProblem, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    sizes, specs = problem.logical_shape[len(problem.batch_dims) :], problem.logical_specs
    y: Tensor
    rows, is_apart = x.view(problem.logical_shape), problem.groups or problem.clamped
    if problem.clamped:
        root = problem.length**0.5
        y = F.normalize(rows.flatten(-len(sizes)), dim=-1, eps=eps * root).view(rows.shape) * root
    else:
        y = F.rms_norm(rows, sizes, None if is_apart else weight, eps)
    y = y * weight.view(specs["weight"].shape) if is_apart and weight is not None else y
    return (y if bias is None else y + bias.view(specs["bias"].shape)).reshape(x.shape)


def _forward(problem: NormProblem, given: Given) -> References:
    x, dims, sums, weight = given["x"], problem.dims, 8 + summing(problem.length), given.get("weight", 1.0)
    if problem.residual:
        x = (x + given["residual"]).to(acc_dtype(problem.x.dtype)).to(problem.x.dtype).double()
    mean = x.mean(dims, keepdim=True) * (not problem.rms)
    mean += (x - mean).mean(dims, keepdim=True) * (not problem.rms)  # or its error would grow with the length
    variance = (x - mean).square().mean(dims, keepdim=True)
    invstd = 1 / variance.sqrt().clamp_min(given["eps"]) if problem.clamped else (variance + given["eps"]).rsqrt()
    if problem.given:
        mean, invstd = given["mean"], given["invstd"]
    standard = (x - mean) * invstd
    affine = standard * weight + given.get("bias", 0.0)
    z = affine + given.get("shortcut", 0.0)
    # Only in fp64 is the reference's own mean no more exact than a solver's.
    error = sums * (standard.abs() + 1) + 8 * mean.abs() * invstd * (problem.x.dtype == torch.float64)
    error = (error * weight).abs() + 4 * (torch.maximum(z.abs(), affine.abs()) + 1)
    return {
        "y": Reference(*with_error(activate, problem.activation, z, error, unit_of(problem))),
        "sum": Reference(x),
        "mean": Reference(mean, sums * variance.sqrt() + 8 * mean.abs()),
        "invstd": Reference(invstd, sums * invstd),
    }


def _backward(problem: NormProblem, given: Given) -> References:
    dims, invstd, dy, weight = problem.dims, given["invstd"], given["dy"], given.get("weight", 1.0)
    standard = (given["x"] - given.get("mean", 0.0)) * invstd
    z = standard * weight + given.get("bias", 0.0)
    steepness, error = with_error(slope, problem.activation, z, 8 * (z.abs() + 2), unit_of(problem))
    dz, dz_error, size = dy * steepness, dy.abs() * error, standard.abs()
    products = dz, dz * standard
    errors: Sequence[Tensor | float] = dz_error, dz_error * size
    if problem.given:
        products, errors = (given["plain"], given["weighted"]), (0.0, 0.0)

    def total(kind: int, name: str) -> Reference:
        spec = problem.logical_specs[name]
        shape = [min(a, b) for a, b in zip(spec.shape, dz.shape, strict=True)]
        error = errors[kind] + products[kind].abs() * (8 + summing(problem.x.numel // spec.numel))
        return Reference(products[kind].sum_to_size(shape), error.sum_to_size(shape))

    if problem.statistics_only:
        return {name: total(kind, name) for kind, name in enumerate(SUMS)}
    g, roundings = dz * weight, 8 + summing(problem.length)
    g_error = dz_error * abs(weight) + g.abs() * roundings
    level, tilt = ((each * weight).sum(dims, keepdim=True) / problem.length for each in products)
    level_error, tilt_error = (
        ((error + each.abs() * roundings) * abs(weight)).sum(dims, keepdim=True) / problem.length
        for each, error in zip(products, errors, strict=True)
    )
    level *= not problem.rms
    if problem.clamped:  # invstd does not depend on x in a row that is at the bound
        tilt *= invstd * given["eps"] < 1 - 8 * torch.finfo(acc_dtype(problem.x.dtype)).eps
    dx = invstd * (g - level - standard * tilt)
    dx_error = invstd * (g_error + level_error + size * tilt_error)
    residual = given.get("residual", torch.zeros_like(dx))
    references = {
        name: total(kind, name) for kind, name in enumerate(("dbias", "dweight")) if name in problem.logical_specs
    }
    return {"dx": Reference(dx + residual, dx_error + residual.abs()), **references}


PRIMITIVE = NormPrimitive()
