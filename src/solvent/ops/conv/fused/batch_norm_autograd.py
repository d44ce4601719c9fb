"""A convolution and its batch norm in training, as one node of autograd's graph.

Without a CUDA graph, a step waits for the host, which pays for each node: here the weight's cast and two layers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.calls import CALLS, fast_apply, is_differentiating, is_lazy, is_traced, saved_tensor_hooks, tensor_key
from solvent.core.invoker import Tensors
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.batch_norm.autograd import gradients, resolve_gradients, saved_for_backward, skipped
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD
from solvent.ops.conv.traced import step_of
from solvent.runtime.precision import convolution_modes

Passes = Callable[..., Tensors]
"""Given input, weight, bias, residual, scale, shift, running mean and variance, eps and momentum, it returns the
convolution's output, the norm's, and the saved mean and invstd."""


@dataclass(frozen=True, eq=False)
class Training:
    """Call it with the arguments of `passes`, whose weight may be wider than the input, and then `bypass`.

    If that is a list and the input needs a gradient, it gets a view of the input for the input's other users. The
    backward data kernel then adds their gradient in its epilogue, where autograd would make a pass of its own.
    """

    layer: ConvLayer
    passes: Passes
    activation: Activation | None

    def __call__(self, x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Tensor:
        if not is_differentiating(x, w, bias, residual, scale, shift):
            return self.passes(x, w.to(x.dtype), bias, residual, scale, shift, *rest[:4])[1]
        if rest[4] is None or not x.requires_grad:
            return _apply(x, w, bias, residual, scale, shift, (self, rest[:4], False))  # type: ignore[no-any-return]
        y, *rest[4][:] = _apply(x, w, bias, residual, scale, shift, (self, rest[:4], True))
        return y  # type: ignore[no-any-return]


def _wanted(needs: Sequence[bool]) -> tuple[bool, bool]:
    return needs[0] or needs[1] or needs[2], needs[4] or needs[5]


def _bind(training: Training, needs: Any, dy: Tensor, more: Any, x: Tensor, w: Tensor, *saved: Any) -> tuple[Any, bool]:
    """What runs the norm's gradients and the convolution's three, and whether that may be cached."""
    layer, z = training.layer, saved[0]  # its gradient is laid out as it is
    arguments = True, training.activation, skipped(_wanted(needs))
    norm, cacheable = resolve_gradients((dy, *saved), arguments, layer.settings)
    steps = [
        needs[0] and step_of(layer, BACKWARD_DATA, (z, w), residual=None if more is None else TensorSpec.of(more)),
        needs[1] and step_of(layer, BACKWARD_WEIGHTS, (x, z)),
        needs[2] and step_of(layer, BIAS, (z,)),
    ]
    return (norm, *[step and step.compute for step in steps]), cacheable and all(s.cacheable for s in steps if s)


def _one_by_one(ctx: Any, dy: Tensor, more: Any, x: Tensor, w: Tensor, z: Tensor, *saved: Any) -> tuple[Any, ...]:
    """Each pass looks at its own tensors, and can be differentiated."""
    (training, weight, bias, eps, _), needs = ctx.state, ctx.needs_input_grad
    layer = training.layer
    if torch.is_grad_enabled():  # what was saved must depend on the arguments again
        if weight is not None:  # it may have been updated since, so it gives only the gradient's way
            cast = weight.to(x.dtype)
            w = w + (cast - cast.detach())
        again = layer.run(FORWARD, x, w, bias)
        z = z + (again - again.detach())
    found = gradients(dy, (z, *saved), True, training.activation, _wanted(needs), layer.settings, eps)
    dz = found["dx"].to(x.dtype) if _wanted(needs)[0] else z
    dx = layer.run(BACKWARD_DATA, dz, w) if needs[0] else None
    dw = layer.run(BACKWARD_WEIGHTS, x, dz) if needs[1] else None
    return dx if more is None else dx + more, dw, layer.run(BIAS, dz) if needs[2] else None, found


class SolventConvolutionBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, call: Any
    ) -> Any:
        training, rest, is_bypassed = call
        w = weight.to(x.dtype)
        z, y, mean, invstd = training.passes(x, w, bias, residual, scale, shift, *rest)
        ctx.save_for_backward(
            x, w, z, *saved_for_backward(training.activation, y, residual, scale, shift), mean, invstd
        )
        ctx.state = training, None if w is weight else weight, bias, rest[2], saved_tensor_hooks() is None
        if not is_bypassed:
            return y
        ctx.set_materialize_grads(False)
        return y, x

    @staticmethod
    def backward(ctx: Any, dy: Any, more: Any = None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return more, *[None] * 6
        (training, _, _, eps, is_as_saved), needs, saved = ctx.state, ctx.needs_input_grad, ctx.saved_tensors
        bound = None
        is_plain = is_as_saved and not is_differentiating(dy, more, *saved)
        if is_plain and is_traced():
            bound = _bind(training, needs, dy, more, *saved)[0]
        elif is_plain:
            # The forward call's key vouches for the rest. A parameter stands for all, which may have been moved since.
            watched = dy, more, saved[0], saved[1], saved[5]
            key = training, needs, convolution_modes(), *[t if t is None else tensor_key(t) for t in watched]
            bound = CALLS.get(key)
            if bound is None and not (is_lazy(dy) or is_lazy(more)):
                bound, cacheable = _bind(training, needs, dy, more, *saved)
                if cacheable:
                    CALLS.put(key, bound)
        if bound is None:
            dx, dw, dbias, found = _one_by_one(ctx, dy, more, *saved)
        else:
            (norm, of_input, of_weight, of_bias), x, w = bound, saved[0], saved[1]
            found = norm(dy, *saved[2:], eps)
            del saved
            ctx.maybe_clear_saved_tensors()  # the convolution's output goes before its input's gradient comes
            dz = found.get("dx")
            dx = of_input((dz, w) if more is None else (dz, w, more))[0] if of_input else None
            dw = of_weight((x, dz))[0] if of_weight else None
            dbias = of_bias((dz,))[0] if of_bias else None
        dresidual = found.get("dresidual", dy) if needs[3] else None
        dscale, dshift = found["dscale"] if needs[4] else None, found["dbias"] if needs[5] else None
        return dx, dw, dbias, dresidual, dscale, dshift, None


_apply = fast_apply(SolventConvolutionBatchNorm)
