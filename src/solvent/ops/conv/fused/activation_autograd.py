"""Differentiates a fused convolution: the activation by PyTorch's operators, and the rest as a plain layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from solvent.activations.spec import Activation
from solvent.core.calls import fast_apply, is_differentiating
from solvent.ops.conv.autograd import ConvStep, adjoints
from solvent.ops.conv.problem import BIAS
from solvent.runtime.dtypes import acc_dtype


@dataclass(frozen=True)
class FusedStep:
    """The forward pass on one kind of tensors. Its arguments are input, weight, bias, residual, alpha and beta."""

    step: ConvStep
    activation: Activation | None
    scaled: bool
    recompute: Callable[..., Tensor] | None
    """The same call without the activation, if the slope needs the activation's input."""

    def __call__(self, *arguments: Any) -> Tensor:
        if is_differentiating(*arguments[:4]):
            return _apply(*arguments, self)  # type: ignore[no-any-return]
        return self.compute(arguments)

    def compute(self, arguments: Sequence[Any]) -> Tensor:
        return self.step.compute([item for item in arguments[: 6 if self.scaled else 4] if item is not None])[0]

    def times_slope(self, change: Tensor, saved: Sequence[Any], factors: Sequence[float]) -> Tensor:
        if self.activation is None:
            return change
        if self.recompute is None:
            return self.activation.gradient(saved[2], change)
        z, wide = self.recompute(*saved, *factors), acc_dtype(change.dtype)
        return self.activation.gradient(z.to(wide), change.to(wide)).to(change.dtype)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class SolventFusedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, w, bias, residual, *ctx.factors, fused = arguments
        ctx.fused, y = fused, fused.compute(arguments)
        if fused.recompute:
            everything = needed = [x, w, bias, residual]
        else:
            everything, needs = [x, w, y if fused.activation else None], ctx.needs_input_grad
            needed = [x if needs[1] else None, w if needs[0] else None, everything[2]]
        ctx.save_for_backward(*needed)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*everything)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        step, saved, needs, (alpha, beta) = ctx.fused.step, ctx.saved_tensors, ctx.needs_input_grad, ctx.factors
        dz = ctx.fused.times_slope(dy, saved, ctx.factors)
        calls = *adjoints(step.direction, saved[0], saved[1], _times(dz, alpha) if any(needs[:2]) else dz), (BIAS, dz)
        found = [step.layer.run(*call) if needed else None for call, needed in zip(calls, needs, strict=False)]
        return *found, _times(dz, beta) if needs[3] else None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        step, saved, (dx, dw, dbias, dresidual), (alpha, beta) = (
            ctx.fused.step,
            ctx.saved_tensors,
            tangents[:4],
            ctx.factors,
        )
        dz = _times(step.layer.run(step.direction, dx, saved[1]) + step.layer.run(step.direction, saved[0], dw), alpha)
        if dbias is not None:
            dz = dz + dbias.view(-1, *(1,) * (dz.dim() - 2))
        if dresidual is not None:
            dz = dz + _times(dresidual, beta)
        return ctx.fused.times_slope(dz, saved, ctx.factors)  # type: ignore[no-any-return]


_apply = fast_apply(SolventFusedConvolution)
