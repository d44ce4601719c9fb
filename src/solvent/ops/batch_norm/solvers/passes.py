"""Batch norm as a few passes of PyTorch's element-wise operators and sums: the CPU's path, which runs anywhere."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Config, Solver
from solvent.core.tensor_spec import Shape, layout_strides
from solvent.core.workspace import Workspace
from solvent.framework.pieces import Piece, crop, piece_bytes, piece_shape, pieces
from solvent.framework.standardizing import SMALL, inverse_deviation, is_known, peak_of, shrinking
from solvent.ops.batch_norm.problem import (
    APPLY,
    BACKWARD,
    FEATURES,
    FORWARD,
    GATHER,
    INFERENCE,
    MOMENTS,
    TABLES,
    BatchNormProblem,
)
from solvent.runtime.device import Device


class _Moments(NamedTuple):
    """The moments of x times `factor`, a power of two for each channel that keeps its squares in range."""

    samples: Tensor
    centre: Tensor
    low: Tensor
    """The mean's remainder: the mean is `centre + low`."""
    variance: Tensor
    factor: Tensor


class _NamedTensors:
    """One call's tensors by name, all with x's rank, and the steps that it is made of."""

    def __init__(
        self, problem: BatchNormProblem, lengths: Shape, given: dict[str, Any], buffers: Sequence[Tensor]
    ) -> None:
        self._problem, self._lengths, self._buffers = problem, lengths, buffers
        self._type, shape = problem.statistics_type, problem.broadcast_shape
        self._given = {
            name: item.view(shape) if isinstance(item, Tensor) and item.dim() == 1 and name != "mask" else item
            for name, item in given.items()
        }
        self._given |= {name: given[name].view(-1, *shape) for name in TABLES if name in given}
        self._wide = torch.float32 if given["x"].is_mps else torch.float64

    def forward(self) -> None:
        given, activation = self._given, self._problem.activation
        centre, low, invstd = self._statistics()
        if self._problem.skip:
            return
        gain = invstd * given.get("scale", 1)
        shift = given.get("bias", 0) - low * gain
        gain = 2 * gain
        for piece, centred in self._centred(centre, 0.5):  # half of x - centre cannot overflow
            if activation or "residual" in given:
                z = self._activation_input(centred, gain, shift, piece, centred)
                y = activation.value(z) if activation else z
                given["y"][piece] = y.add_(given["residual"][piece]) if self._problem.residual_last else y
            else:
                torch.add(centred.mul_(crop(gain, piece)), crop(shift, piece), out=given["y"][piece])
        if "mask" in given:
            self._write_mask()

    def _write_mask(self) -> None:
        mask, rows = self._given["mask"].fill_(255), self._given["y"].movedim(1, -1).view(-1, 8)
        step = math.prod(self._lengths)
        for some, values in zip(mask.split(step), rows.split(step), strict=True):
            for bit in range(8):
                some.sub_((values[:, bit] <= 0).byte(), alpha=1 << bit)

    def export_moments(self) -> None:
        samples, centre, low, variance, factor = self._measured()
        squares, small = variance * samples, SMALL[self._type] / factor
        plain = squares / factor / factor
        squares = plain.where(plain.isfinite(), -squares * small * small)
        self._write(moments=torch.stack((samples, (centre + low) / factor, squares)))

    def backward(self) -> None:
        given, problem = self._given, self._problem
        mean, low, invstd = self._statistics()
        centre, gain = (mean + low).to(self._type), invstd * given.get("scale", 1)
        plain, weighted, drift = self._zeros(), self._zeros(), self._zeros()
        factor = shrinking((0.5 / invstd).clamp_(max=torch.finfo(self._type).max / 2) * invstd.sign())
        for piece, centred in self._centred(centre, 1.0 if is_known(factor == 1) else factor):
            dz = self._before_activation(centred, gain / factor, given.get("bias"), piece)
            self._add(plain, dz, piece)
            if problem.mean_rounding:
                self._add(drift, centred, piece)
            self._add(weighted, centred.mul_(dz), piece)
            if "dresidual" in given:
                given["dresidual"][piece] = dz
            if "dx" in given and problem.is_frozen:
                given["dx"][piece] = dz.mul_(crop(gain, piece))
        limit = centre.abs() * problem.mean_rounding
        low = mean - centre if problem.stage else (drift / problem.samples / factor).clamp_(-limit, limit)
        along = (weighted - low * factor * plain) * (invstd / factor)
        self._write(dscale=along, dbias=plain)
        if problem.is_frozen or problem.skip == "dx":
            return
        samples = given.get("saved_count", problem.samples)
        tilt = along / samples * invstd
        level, tilt = (plain / samples - low * tilt).to(self._type), tilt.to(self._type)
        if problem.stage:
            self._write(terms=torch.stack((centre, gain, given.get("bias", torch.zeros_like(gain)), level, tilt)))
        else:
            self._propagate(centre, gain, given.get("bias"), level, tilt)

    def apply_terms(self) -> None:
        given = self._given
        self._propagate(*given["terms"])
        if self._problem.residual_norm:
            given |= {"x": given["residual"], "dx": given["dresidual"]}
            self._propagate(*given["residual_terms"])

    def _propagate(self, centre: Tensor, gain: Tensor, shift: Tensor | None, level: Tensor, tilt: Tensor) -> None:
        for piece, half in self._centred(centre, 0.5):
            dz = self._before_activation(half, 2 * gain, shift, piece).sub_(crop(level, piece))
            self._given["dx"][piece] = dz.addcmul_(half, crop(2 * tilt, piece), value=-1).mul_(crop(gain, piece))

    def _statistics(self) -> tuple[Tensor, Tensor | float, Tensor]:
        """The mean in two parts, so that x - mean keeps its digits, and invstd."""
        given, problem = self._given, self._problem
        if problem.saved and problem.direction != FORWARD:
            return given["saved_mean"], 0.0, given["saved_invstd"]
        if problem.is_frozen:
            return (
                given["running_mean"].to(self._type),
                0.0,
                (given["running_var"].to(self._type) + given["eps"]).rsqrt(),
            )
        samples, centre, low, variance, factor = self._merged() if problem.stage else self._measured()
        invstd = inverse_deviation(variance, factor, given["eps"])[1].nan_to_num_(math.nan, posinf=0)
        centre, low = (centre / factor).to(self._type), low / factor
        self._write(saved_mean=centre + low, saved_invstd=invstd, saved_count=samples)
        if problem.updated:
            momentum = samples.sign() * given["momentum"]  # all ranks may be empty
            unbiased = variance * samples / (samples - 1).clamp_(min=1)
            news = {"running_mean": (centre + low) * momentum, "running_var": unbiased * momentum / factor / factor}
            self._write(**{name: given[name].to(new) * (1 - momentum) + new for name, new in news.items()})
        return centre, low.to(self._type), invstd.to(self._type)

    def _measured(self) -> _Moments:
        x = self._given["x"]
        if x.is_cpu and (moments := self._measured_times(1.0)).variance.isfinite().all():
            return moments
        return self._measured_times(shrinking(peak_of(x, self._problem.sample_dims).to(self._type)))

    def _measured_times(self, factor: Tensor | float) -> _Moments:
        samples = self._problem.samples
        first = self._given["x"][tuple(map(slice, self._problem.broadcast_shape))].to(self._type)
        rough, low, squares = self._zeros(), self._zeros(), self._zeros()
        for piece, centred in self._centred(first, factor):
            self._add(rough, centred, piece)
        centre = (first * factor + rough / samples).to(self._type)
        for piece, centred in self._centred(centre / factor, factor):
            self._add(low, centred, piece)
            self._add(squares, centred.square_(), piece)
        low /= samples
        variance, ones = (squares / samples - low * low).clamp_(min=0), torch.ones_like(low)
        return _Moments(ones * samples, centre, low, variance, ones * factor)

    def _merged(self) -> _Moments:
        """The moments of the whole batch, from those of all ranks."""
        counts, means, squares = self._given["moments"].unflatten(0, (-1, len(MOMENTS))).unbind(1)
        units = torch.ones_like(squares).masked_fill_(squares < 0, 1 / SMALL[self._type])
        spreads = (squares.abs().sqrt_() * units).clamp_(max=torch.finfo(self._type).max)
        factor = shrinking(torch.maximum(means.abs(), spreads).amax(0))
        means, squares = means * factor, squares.abs() * (units * factor) * (units * factor)
        samples = counts.sum(0)
        divisor = samples.clamp(min=1)
        centre = ((counts * means).sum(0) / divisor).to(self._type)
        low = (counts * (means - centre)).sum(0) / divisor
        gaps = means - centre - low
        return _Moments(samples, centre, low, (squares + counts * gaps * gaps).sum(0) / divisor, factor)

    def _centred(self, centre: Tensor, factor: Tensor | float) -> Iterator[tuple[Piece, Tensor]]:
        """Pieces of (x - centre) * factor."""
        offset = -centre * factor
        for piece in pieces(self._problem.x.shape, self._lengths):
            part = self._given["x"][piece]
            out = self._buffer(0, part)
            if part.is_cpu and part.dtype != out.dtype:  # an operator would allocate a widened copy
                part = out.copy_(part)
            if isinstance(factor, Tensor):
                yield piece, torch.addcmul(crop(offset, piece), part, crop(factor, piece), out=out)
            else:
                yield piece, torch.add(crop(offset, piece), part, alpha=factor, out=out)

    def _activation_input(
        self, centred: Tensor, gain: Tensor, shift: Tensor | None, piece: Piece, out: Tensor
    ) -> Tensor:
        torch.mul(centred, crop(gain, piece), out=out)
        given = self._given
        if shift is not None:
            out += crop(shift, piece)
        if self._problem.residual_norm:
            gain = 2 * given["residual_saved_invstd"] * given.get("residual_scale", 1)
            half = torch.add(
                crop(given["residual_saved_mean"] * -0.5, piece),
                given["residual"][piece],
                alpha=0.5,
                out=self._buffer(1, out),
            )
            out.addcmul_(half, crop(gain, piece)).add_(crop(given.get("residual_bias", gain * 0), piece))
        elif "residual" in given and not self._problem.residual_last:
            out += crop(given["residual"], piece)
        return out

    def _before_activation(self, centred: Tensor, gain: Tensor, shift: Tensor | None, piece: Piece) -> Tensor:
        given, activation, out = self._given, self._problem.activation, self._buffer(1, centred)
        if not activation:
            return out.copy_(given["dy"][piece])
        z = given["y"][piece] if "y" in given else self._activation_input(centred, gain, shift, piece, out)
        return activation.gradient(z, given["dy"][piece].to(self._type))

    def _buffer(self, number: int, like: Tensor) -> Tensor:
        return self._buffers[number].as_strided(like.shape, layout_strides(like.shape, self._problem.channels_last))

    def _zeros(self) -> Tensor:
        return torch.zeros(self._problem.broadcast_shape, dtype=self._wide, device=self._given["x"].device)

    def _add(self, total: Tensor, terms: Tensor, piece: Piece) -> None:
        crop(total, piece).add_(terms.sum(self._problem.sample_dims, keepdim=True))

    def _write(self, **values: Tensor) -> None:
        for name in values.keys() & self._given.keys():
            self._given[name].copy_(values[name])


class Passes(Solver[BatchNormProblem]):
    features = FEATURES

    def preference(self, problem: BatchNormProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: BatchNormProblem, device: Device, config: Config) -> Plan:
        shape, dtype, is_backward = problem.x.shape, problem.statistics_type, problem.direction == BACKWARD
        order = (0, *range(2, len(shape)), 1) if problem.channels_last else range(len(shape))
        lengths, scratch = piece_shape(shape, order, piece_bytes(device) // dtype.itemsize), Workspace()
        regions = [
            scratch.reserve(dtype, math.prod(lengths)) for _ in range(1 + (is_backward or problem.residual_norm))
        ]
        names = [*problem.named_inputs, *problem.scalars, *problem.named_outputs]
        alone = {(FORWARD, GATHER): _NamedTensors.export_moments, (BACKWARD, APPLY): _NamedTensors.apply_terms}
        compute = alone.get(
            (problem.direction, problem.stage or ""), _NamedTensors.backward if is_backward else _NamedTensors.forward
        )

        def run(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            given = dict(zip(names, (*inputs, *outputs), strict=True))
            call = _NamedTensors(problem, lengths, given, [region.of(workspace) for region in regions])
            with below_autograd():
                compute(call)

        return Plan(run, scratch.size)


SOLVERS = (
    Passes("batch_norm.passes.fwd", FORWARD),
    Passes("batch_norm.passes.infer", INFERENCE),
    Passes("batch_norm.passes.bwd", BACKWARD),
)
