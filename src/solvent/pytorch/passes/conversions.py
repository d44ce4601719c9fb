"""The calls that convert a graph's values between layouts. Each copies only if its tensor has another layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent.core.calls import is_differentiating, is_traced
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides
from solvent.framework.cat import cat_channels_last
from solvent.framework.dispatch import dispatch, runner
from solvent.framework.problem import FORWARD
from solvent.ops.tensor_op.problem import TensorOpProblem
from solvent.pytorch.passes.effects import example, shape_of, strides_of
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import fast_apply, is_legacy_batched

_MIN_KERNEL_ELEMENTS = 2**18
"""PyTorch's copy does not tile a transposition. Below this size that costs less than one more kernel to compile."""


def channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def memory_order(tensor: Tensor) -> Shape:
    """The tensor's dimensions, outermost first. Where sizes of 1 leave a choice, a usual layout is preferred."""
    shape, strides, rank = shape_of(tensor), strides_of(tensor), tensor.dim()
    for order in (tuple(range(rank)), channels_last_order(rank))[: 1 + (rank > 2)]:
        if strides == dense_strides(shape, order):
            return order
    return tuple(sorted(range(rank), key=lambda dim: (-strides[dim], shape[dim] == 1)))


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's elements neither overlap nor leave gaps."""
    shape = shape_of(tensor)
    wanted = dense_strides(shape, memory_order(tensor))
    return all(size == 1 or a == b for size, a, b in zip(shape, strides_of(tensor), wanted, strict=True))


def _inverse(order: Shape) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _resolve_copy(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Any], bool]:
    (x,), (dtype, order) = tensors, arguments
    run, cacheable = runner(
        TensorOpProblem(FORWARD, TensorSpec.of(x), "copy", to=dtype, order=order), x.device, settings
    )
    shape, strides = tuple(x.shape), dense_strides(x.shape, order)
    return lambda x: run((x,))[0].as_strided_(shape, strides), cacheable


def _copied(x: Tensor, dtype: torch.dtype, order: Shape, settings: Options) -> Tensor:
    if is_traced() and not DRY_RUN.get():  # Inductor folds this into the kernel that makes x
        return (
            x.permute(order)
            .to(dtype, copy=True, memory_format=torch.contiguous_format)
            .permute(_inverse(order))
            .clone()
        )
    if x.dtype in FLOAT_TYPES and x.numel() >= _MIN_KERNEL_ELEMENTS and not is_legacy_batched(x):
        return dispatch(_resolve_copy, (x,), (dtype, order), settings)  # type: ignore[no-any-return]
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order), dtype=dtype).copy_(x)


class SolventLayout(torch.autograd.Function):
    """A copy in the `target` type and order, or else a view. The gradient is converted, as a hook may `view` it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, target: tuple[torch.dtype, Shape] | None, gradient_layout: Layout, settings: Options
    ) -> Tensor:
        ctx.gradient_layout, ctx.dtype, ctx.settings = gradient_layout, x.dtype, settings
        ctx.set_materialize_grads(False)
        return x[...] if target is None else _copied(x, *target, settings)  # `view_as` changes strides of sizes of 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        found = None if gradient is None else ctx.gradient_layout.convert(gradient, ctx.dtype, ctx.settings)
        return found, None, None, None


_apply = fast_apply(SolventLayout)


@dataclass(frozen=True, eq=False)
class Layout:
    """A call that returns its tensor with the dimensions in this order in memory."""

    order: Shape
    is_exact: bool
    """Whether the strides must be dense. Otherwise any with the right innermost dimension will do, as a slice's."""
    dtype: torch.dtype | None = None
    """A cast that may be part of a copy."""
    __name__ = "in_layout"

    def __call__(self, x: Tensor) -> Tensor:
        return self.convert(x, x.dtype, None)

    def convert(self, x: Tensor, dtype: torch.dtype, settings: Options | None) -> Tensor:
        if x.dtype == dtype:
            if x.stride() == dense_strides(x.shape, self.order):
                return x
            if (moved := x.permute(self.order)).is_contiguous():  # only the strides of sizes of 1 differ
                return moved.view(-1).view(moved.shape).permute(_inverse(self.order))
            if not self.is_exact and x.stride(self.order[-1]) == 1:
                return x
        target, settings = (self.dtype or dtype, self.order), settings or CURRENT.get()
        if not is_differentiating(x):
            return _copied(x, *target, settings)
        return _apply(x, target, Layout(memory_order(x), False), settings)  # type: ignore[no-any-return]


def pytorchs_layout(node: Node) -> Layout:
    return Layout(memory_order(example(node)), is_dense(example(node)))


@dataclass(frozen=True, eq=False)
class GradientLayout:
    """A call that returns a view of its tensor, whose gradient is converted to this layout."""

    layout: Layout
    __name__ = "with_gradient_layout"

    def __call__(self, x: Tensor) -> Tensor:
        return _apply(x, None, self.layout, CURRENT.get()) if is_differentiating(x) else x


def stack_like_sources(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`stack`, which keeps the channels innermost if they are so in its first source."""
    first = tensors[0]
    if dim % (first.dim() + 1) < 2 or first.stride(1) != 1:
        return torch.stack(list(tensors), dim)
    return cat_channels_last([tensor.unsqueeze(dim) for tensor in tensors], dim)


def pad_channels_last(x: Tensor, pad: Sequence[int], value: float | None) -> Tensor:
    """Constant padding of spatial dimensions, with the result in channels last."""
    return F.pad(x.movedim(1, -1), (0, 0, *pad), value=value).movedim(-1, 1)
