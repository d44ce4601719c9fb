"""Runs the directions of one layer, differentiably.

Forward, backward data and backward weights are bilinear, and the derivatives of each are the other
two. So one autograd function serves all of them, to any order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from solvent.core.calls import (
    CALLS,
    check_has_memory,
    fast_apply,
    is_differentiating,
    is_lazy,
    materialized,
    tensor_key,
)
from solvent.core.dispatch.selection import select
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import Shape, TensorSpec, layout_strides
from solvent.ops.conv.arguments import Geometry
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD, BiasProblem, ConvProblem
from solvent.runtime.device import describe
from solvent.runtime.precision import convolution_modes


@dataclass(frozen=True, eq=False)
class ConvLayer:
    """What a forward call fixes for all its derivatives. It is hashed by identity, which is quick."""

    geometry: Geometry
    channels_last: bool
    settings: Options
    keep_weight_layout: bool = False
    """The caller has moved a channels-first layer to channels last, and its weight's gradient must not follow."""

    def run(self, direction: str, a: torch.Tensor, b: Any = None, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The operands are in the order of the problem's inputs."""
        operands = [tensor for tensor in (a, b, bias) if tensor is not None]
        try:
            key = (self, direction, convolution_modes(), *map(tensor_key, operands))
        except RuntimeError:
            for tensor in operands:
                check_has_memory("a gradient", tensor)
            raise
        step = CALLS.get(key)
        if step is None:
            if any(map(is_lazy, operands)):
                return self.run(direction, *map(materialized, operands))
            step = ConvStep(self, direction, operands)
            if step.cacheable:
                CALLS.put(key, step)
        return step.call(a, b, bias)

    def result_shape(self, direction: str) -> Shape:
        g = self.geometry
        if direction == BIAS:
            return (g.w[1] * g.groups if g.transposed else g.w[0],)
        return {FORWARD: g.y, BACKWARD_DATA: g.x, BACKWARD_WEIGHTS: g.w}[direction]

    def gives_channels_last(self, direction: str) -> bool:
        return self.channels_last and not (direction == BACKWARD_WEIGHTS and self.keep_weight_layout)

    def problem(self, direction: str, operands: Tensors, **epilogue: Any) -> ConvProblem | BiasProblem:
        tf32, deterministic = convolution_modes()
        a, *others = map(TensorSpec.of, operands)
        if direction == BIAS:
            return BiasProblem(a, deterministic)
        b, bias = others[0], others[1] if len(others) > 1 else None
        out = TensorSpec.dense(self.result_shape(direction), a.dtype, self.gives_channels_last(direction))
        tensors = {FORWARD: (a, b, out), BACKWARD_DATA: (out, b, a), BACKWARD_WEIGHTS: (a, out, b)}[direction]
        tf32 = tf32 and a.dtype == torch.float32 and operands[0].is_cuda
        g = self.geometry
        return ConvProblem(
            direction, *tensors, g.stride, g.padding, g.dilation, g.groups, bias, tf32, deterministic, **epilogue
        )


class ConvStep:
    """One direction of a layer, bound to the shapes, strides and alignment of its operands."""

    compute: Callable[[Tensors], Tensors]

    def __init__(self, layer: ConvLayer, direction: str, operands: Tensors, **epilogue: Any) -> None:
        """`epilogue` has the fields of a fused problem. Only `compute` serves such a step."""
        self.layer, self.direction, self.cacheable = layer, direction, True
        shape = layer.result_shape(direction)
        strides = layout_strides(shape, layer.gives_channels_last(direction))
        if 0 in shape or any(tensor.is_meta or not tensor.numel() for tensor in operands):
            self.compute = lambda inputs: (inputs[0].new_zeros(shape),)
            return
        problem = layer.problem(direction, operands, **epilogue)
        choice = select(problem, describe(operands[0].device), layer.settings)
        self.compute, self.cacheable = choice.run, choice.cacheable
        # The strides of dimensions of size 1 are how PyTorch tells the memory format.
        if 1 in shape and [spec.strides for spec in choice.invoker.outputs] != [strides]:
            run = self.compute
            self.compute = lambda inputs: (run(inputs)[0].as_strided_(shape, strides),)

    def call(self, a: torch.Tensor, b: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        if is_differentiating(a, b, bias):
            result: torch.Tensor = _apply(a, b, bias, self)
            return result
        return self.compute((a, b, bias) if bias is not None else (a,) if b is None else (a, b))[0]  # type: ignore[arg-type]


def with_own_input(call: Callable[..., torch.Tensor], layer: ConvLayer) -> Callable[..., torch.Tensor]:
    """Where "same" pads unevenly, PyTorch saves a padded copy. So the input may change before the backward pass."""
    if not layer.geometry.is_uneven:
        return call
    return lambda x, w, *rest: call(x.clone() if is_differentiating(w) else x, w, *rest)


def adjoints(direction: str, a: Any, b: Any, gradient: torch.Tensor) -> tuple[tuple[str, Any, Any], ...]:
    """The arguments of `ConvLayer.run` for the gradient of each operand."""
    if direction == FORWARD:
        return (BACKWARD_DATA, gradient, b), (BACKWARD_WEIGHTS, a, gradient)
    if direction == BACKWARD_DATA:
        return (FORWARD, gradient, b), (BACKWARD_WEIGHTS, gradient, a)
    return (BACKWARD_DATA, b, gradient), (FORWARD, a, gradient)


class SolventConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: Any, bias: torch.Tensor | None, step: ConvStep) -> torch.Tensor:
        needs = ctx.needs_input_grad
        ctx.step = step
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(a, b)
        return step.compute((a, b, bias) if bias is not None else (a,) if b is None else (a, b))[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, direction = ctx.step.layer, ctx.step.direction
        if direction == BIAS:
            shape = layer.geometry.output
            return gradient[: shape[1]].view(-1, *(1,) * (len(shape) - 2)).expand(shape), None, None, None
        a, b = ctx.saved_tensors
        wanted = zip((*adjoints(direction, a, b, gradient), (BIAS, gradient)), ctx.needs_input_grad, strict=False)
        return *(layer.run(*call) if needed else None for call, needed in wanted), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        layer: ConvLayer = ctx.step.layer
        direction, (a, b), (da, db, dbias, _) = ctx.step.direction, ctx.saved_tensors, tangents
        if direction == BIAS:
            return layer.run(BIAS, da)
        return layer.run(direction, da, b, dbias) + layer.run(direction, a, db)


_apply = fast_apply(SolventConvolution)
