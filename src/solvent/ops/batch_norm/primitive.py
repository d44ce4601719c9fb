"""Batch norm's test data, samples and tolerance."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solvent.activations.reference import activate, slope, steepness
from solvent.activations.spec import Activation
from solvent.core.primitive import Expected, Primitive
from solvent.core.sampling import fill_uniform, sample_positions, shrink
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.named_primitive import result_specs
from solvent.framework.primitive import vary
from solvent.ops.batch_norm import reference
from solvent.ops.batch_norm.problem import (
    APPLY,
    BACKWARD,
    FORWARD,
    GATHER,
    MOMENTS,
    TABLES,
    TERMS,
    BatchNormProblem,
)

_Bounded = dict[str, tuple[Tensor, Tensor]]
"""By name, a result and the error that it may have before its last rounding."""


class BatchNormPrimitive(Primitive[BatchNormProblem]):
    name = "batch_norm"
    linear = False
    self_test = (
        "batch_norm fwd fp16 x=8x32x14x14:cl scale=fp32 bias=fp32 running=fp32 saved",
        "batch_norm bwd fp32 x=8x16x14x14 scale=fp32 saved",
        "batch_norm infer bf16 x=2x16x14x14 scale=fp32 bias=fp32 running=fp32 activation=relu",
    )

    def parse(self, words: list[str]) -> BatchNormProblem:
        return BatchNormProblem.parse(words)

    def fill(
        self, problem: BatchNormProblem, inputs: Sequence[Tensor], exact: bool, generator: torch.Generator
    ) -> None:
        fill_named(problem, dict(zip(problem.named_inputs, inputs, strict=True)), generator)

    def expect(self, problem: BatchNormProblem, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Expected]:
        given = dict(zip(problem.named_inputs, inputs, strict=False))
        if problem.mask:
            return [*expected(problem, given, {"y": problem.result}, generator), _mask(problem, given, generator)]
        return expected(problem, given, result_specs(problem), generator)


def fill_named(problem: BatchNormProblem, inputs: Mapping[str, Tensor], generator: torch.Generator) -> None:
    # x lies far from 0, where a variance taken from plain squares fails. dy has a mean, so that its terms show.
    centre = 8 if problem.x.dtype.itemsize == 2 else 64
    gradient = min(1.0, 2048 / problem.samples) if problem.scale == torch.float16 else 1.0
    ranges = {"x": (centre - 1.5, centre + 1.5), "dy": (-gradient / 2, gradient), "scale": (-2, 2)}
    ranges |= dict.fromkeys(("saved_mean", "running_mean"), (centre - 0.5, centre + 0.5))
    ranges |= dict.fromkeys(("saved_invstd", "running_var"), (0.5, 2))
    ranges["saved_count"] = problem.samples, 3 * problem.samples
    for name, flat in inputs.items():
        fill_uniform(flat, *ranges.get(name, (-1, 1)), generator)
        if name == "y":
            flat.clamp_(min=0)
        elif name == "x":
            _vary(problem, flat, generator)
        elif name == "terms":
            flat.view(len(TERMS), -1)[0] += centre
        elif name == "moments":
            _make_moments(flat.view(problem.ranks, len(MOMENTS), -1), centre)


def expected(
    problem: BatchNormProblem, inputs: Mapping[str, Tensor], specs: Mapping[str, TensorSpec], generator: torch.Generator
) -> list[Expected]:
    """The reference for each result. Statistics need all of a channel, so a sample is a few whole channels."""
    shape, budget = problem.x.shape, 2**24 if inputs["x"].is_cuda else 2**21
    counts = shrink(problem.broadcast_shape, budget // problem.samples)
    kept = [
        sample_positions(size, count, generator) for size, count in zip(problem.broadcast_shape, counts, strict=True)
    ]
    whole = [
        torch.arange(shape[d], device=generator.device) if d in problem.sample_dims else kept[d]
        for d in range(len(shape))
    ]
    given = {}
    for name, tensor in inputs.items():
        tensor = tensor.view(problem.broadcast_shape) if tensor.dim() == 1 else tensor
        for dim in (dim for dim, size in enumerate(problem.broadcast_shape) if counts[dim] < size):
            tensor = tensor.index_select(dim, kept[dim])
        given[name] = (tensor.view(-1, *counts) if name in TABLES else tensor).double()
    backward = _from_terms if problem.stage == APPLY else _backward
    results = (backward if problem.direction == BACKWARD else _forward)(problem, given)
    if "dy" in given:  # for a problem that computes it first
        results["dy"] = given["dy"], given["dy"] * 0

    def bounded(name: str, spec: TensorSpec) -> Expected:
        (value, error), limits = results[name], torch.finfo(spec.dtype)
        index = whole if spec.shape == shape else kept
        if name in TABLES:
            rows = torch.arange(len(value), device=generator.device)
            index, value, error = [rows, kept[1]], value.flatten(1), error.flatten(1)
        elif len(spec.shape) == 1:
            index, value, error = kept[1:2], value.flatten(), error.flatten()
        return Expected(index, value, 1.0, limits.eps / 2, error + limits.smallest_normal * limits.eps, name)

    return [bounded(name, spec) for name, spec in specs.items()]


def _mask(problem: BatchNormProblem, inputs: Mapping[str, Tensor], generator: torch.Generator) -> Expected:
    """The mask of some images. A bit may have either value where the activation's input is next to 0."""
    batch, each = problem.x.shape[0], problem.x.numel // problem.x.shape[0]
    images = sample_positions(batch, max(2, 2**21 // each), generator)
    given = {n: (t.view(problem.broadcast_shape) if t.dim() == 1 else t[images]).double() for n, t in inputs.items()}
    found = reference.normalize(problem, given)
    doubt = _errors(problem, given, found)[1] + torch.finfo(problem.dtype).smallest_normal
    least, most = (reference.mask_bytes((found.z + sign * doubt).movedim(1, -1).flatten()) for sign in (-1, 1))
    index = (images[:, None] * (each // 8) + torch.arange(each // 8, device=images.device)).flatten()
    return Expected([index], least.double(), 1.0, 0.0, (most - least).double(), "mask")


def _vary(problem: BatchNormProblem, flat: Tensor, generator: torch.Generator) -> None:
    """Gives each channel its own mean, and plants an outlier in its last sample, so that mixing them up shows."""
    vary(flat, 1)
    if problem.x.is_packed:
        x, shifts = flat.as_strided(problem.x.shape, problem.x.strides), flat.new_empty(problem.channels)
        fill_uniform(shifts, -0.5, 0.5, generator)
        x += shifts.view(problem.broadcast_shape)
        if problem.direction == FORWARD and not (problem.activation or problem.residual):
            last = tuple(-1 if dim in problem.sample_dims else slice(None) for dim in range(x.dim()))
            x[last] += min(1000, math.sqrt(problem.samples) / 4)


def _make_moments(uniform: Tensor, centre: float) -> None:
    """Turns uniform data into the ranks' moments. Their batches are uneven, and the first of several is empty."""
    count, mean, squares = uniform.unbind(1)
    count.mul_(100).add_(102).round_()
    mean.add_(centre)
    squares.add_(1.5).mul_(count)
    if len(uniform) > 1:
        uniform[0] = 0


def _table(*rows: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    values, errors = (torch.stack(torch.broadcast_tensors(*column)) for column in zip(*rows, strict=True))
    return values, errors


def _rounding(problem: BatchNormProblem) -> float:
    return torch.finfo(problem.statistics_type).eps / 2


def _summing(problem: BatchNormProblem) -> float:
    """The error of a sum over a channel, as a share of the sum of its terms' sizes."""
    return _rounding(problem) * (32 + math.sqrt(problem.samples))


def _errors(
    problem: BatchNormProblem, given: Mapping[str, Tensor], batch: reference.Normalized
) -> tuple[Tensor, Tensor]:
    """The errors of the standardised x, and of the activation's input."""
    unit = _rounding(problem)
    is_measured = not problem.is_frozen and "saved_mean" not in given
    standard = (batch.standard.abs() + 1) * (_summing(problem) if is_measured else 8 * unit)
    if is_measured and problem.x.dtype == torch.float64:  # the reference's own mean is no more exact
        standard += 16 * unit * batch.mean.abs() * batch.invstd
    elif problem.direction == BACKWARD and not problem.is_frozen:  # a saved mean stands for any that rounds to it
        standard += 4 * unit * batch.mean.abs() * batch.invstd
    return standard, (standard * given.get("scale", 1.0)).abs() + 8 * unit * (
        batch.z.abs() + 2 + 2 * problem.residual_norm
    )


def _forward(problem: BatchNormProblem, given: Mapping[str, Tensor]) -> _Bounded:
    batch, summing, unit = reference.normalize(problem, given), _summing(problem), _rounding(problem)
    mean_error = summing * batch.var.abs().sqrt() + 16 * unit * batch.mean.abs()
    results = {
        "y": (activate(problem.activation, batch.z), steepness(problem.activation) * _errors(problem, given, batch)[1]),
        "saved_mean": (batch.mean, mean_error),
        "saved_invstd": (batch.invstd, summing * batch.invstd),
    }
    if problem.residual_last:
        y, error = results["y"]
        results["y"] = y + given["residual"], error + 2 * unit * (y.abs() + 1)
    if problem.stage:  # a mean in fp64 keeps its digits at any offset
        none, squares = torch.zeros_like(batch.mean), batch.var * batch.samples
        wide_mean = batch.mean, summing * batch.var.sqrt() + (16 + problem.ranks) * 2**-53 * batch.mean.abs()
        results |= {"saved_mean": wide_mean, "saved_count": (batch.samples, none)}
        results["moments"] = _table((batch.samples, none), wide_mean, (squares, summing * squares))
    if problem.updated:
        mean, var = reference.running(problem, given, batch)
        results |= {"running_mean": (mean, mean_error), "running_var": (var, summing * var)}
    return results


def _before_activation(
    activation: Activation | None, rounding: float, given: Mapping[str, Tensor], z: Tensor, z_error: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient at the activation's input, and its error."""
    dy = given["dy"]
    dz = dy * slope(activation, given.get("y", z))
    dz_error = 16 * rounding * steepness(activation) * dy.abs()
    if activation and "y" not in given:  # beside a kink, either slope is right
        slopes = [slope(activation, z + sign * z_error) for sign in (-1, 1)]
        dz_error += dy.abs() * (slopes[0] - slopes[1]).abs()
    return dz, dz_error


def _backward(problem: BatchNormProblem, given: Mapping[str, Tensor]) -> _Bounded:
    batch, summing = reference.normalize(problem, given), _summing(problem)
    standard_error, z_error = _errors(problem, given, batch)
    dz, dz_error = _before_activation(problem.activation, _rounding(problem), given, batch.z, z_error)
    gain = batch.invstd * given.get("scale", 1.0)
    dx, dscale, dbias = reference.gradients(problem, gain, batch.standard, dz)

    term_error, size = dz_error + summing * dz.abs(), batch.standard.abs()
    dbias_error = term_error.sum(problem.sample_dims, keepdim=True)
    dscale_error = (term_error * size + dz.abs() * standard_error).sum(problem.sample_dims, keepdim=True)
    if not problem.is_frozen:
        term_error += (dbias_error + dscale_error * size + dscale.abs() * standard_error) / problem.samples
    dx_error = gain.abs() * term_error + dx.abs() * standard_error
    results = {
        "dx": (dx, dx_error),
        "dscale": (dscale, dscale_error),
        "dbias": (dbias, dbias_error),
        "dresidual": (dz, dz_error),
    }
    if problem.stage == GATHER:
        none, low = torch.zeros_like(gain), batch.mean - batch.mean.to(problem.statistics_type)
        tilt, tilt_error = (value * batch.invstd / batch.samples for value in (dscale, dscale_error))
        level = dbias / batch.samples - low * tilt, dbias_error / batch.samples + low.abs() * tilt_error
        line = (gain, 8 * _rounding(problem) * gain.abs()), (given.get("bias", none), none)
        results["terms"] = _table((batch.mean, none), *line, level, (tilt, tilt_error))
    return results


def _from_terms(problem: BatchNormProblem, given: Mapping[str, Tensor]) -> _Bounded:
    found = {"dx": from_terms(problem.activation, _rounding(problem), given)}
    if problem.residual_norm:
        own = {"dy": given["dy"], "x": given["residual"], "terms": given["residual_terms"]}
        found["dresidual"] = from_terms(None, _rounding(problem), own)
    return found


def from_terms(activation: Activation | None, rounding: float, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The reference for dx from `terms`, and its error."""
    (centre, gain, shift, level, tilt), unit = given["terms"], 8 * rounding
    centred = given["x"] - centre
    z = centred * gain + shift + given.get("residual", 0.0)
    dz, dz_error = _before_activation(activation, rounding, given, z, unit * ((centred * gain).abs() + z.abs() + 2))
    error = dz_error + unit * (dz.abs() + level.abs() + (centred * tilt).abs())
    return (dz - level - centred * tilt) * gain, error * gain.abs()


PRIMITIVE = BatchNormPrimitive()
