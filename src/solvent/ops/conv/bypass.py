"""A convolution that also hands on its input, as a residual block's first one does.

Autograd would add the input's two gradients in a pass of its own. Here the backward data kernel does, in its epilogue.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from solvent.core.calls import fast_apply, is_differentiating
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.common.dispatch import dispatch
from solvent.ops.conv.autograd import Layer, SolventConvolution, Step
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS
from solvent.runtime.precision import convolution_modes


def convolve(step: Step, x: Tensor, w: Tensor, bias: Tensor | None, bypass: list[Tensor] | None) -> Tensor:
    """A forward `step.call`. If there is a gradient to add, `bypass` gets a view of x for its other users."""
    if bypass is None or not (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return step.call(x, w, bias)
    y, *bypass[:] = _apply(x, w, bias, step)
    return y  # type: ignore[no-any-return]


def _resolve(tensors: Any, arguments: tuple[Any, ...], settings: Options) -> tuple[Any, bool]:
    step = Step(arguments[0], BACKWARD_DATA, tensors[:2], residual=TensorSpec.of(tensors[2]))
    return lambda *inputs: step.compute(inputs)[0], step.is_final


def _input_gradient(layer: Layer, dy: Tensor, w: Tensor, more: Tensor | None) -> Tensor:
    if more is None:
        return layer.run(BACKWARD_DATA, dy, w)
    if is_differentiating(dy, w, more):
        return layer.run(BACKWARD_DATA, dy, w) + more
    return dispatch(_resolve, (dy, w, more), (layer, convolution_modes()), layer.settings)  # type: ignore[no-any-return]


class SolventBypassedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return SolventConvolution.forward(ctx, x, w, bias, step), x

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, more: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return more, None, None, None
        layer, needs, (x, w) = ctx.step.layer, ctx.needs_input_grad, ctx.saved_tensors
        dx = _input_gradient(layer, dy, w, more)
        return (
            dx,
            layer.run(BACKWARD_WEIGHTS, x, dy) if needs[1] else None,
            layer.run(BIAS, dy) if needs[2] else None,
            None,
        )


_apply = fast_apply(SolventBypassedConvolution)
