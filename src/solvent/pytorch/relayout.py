"""The copies that take a stretch of a channels-first model into channels last, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import autocast_type, fast_apply, is_differentiating, saved_tensor_hooks
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import cached_strides
from solvent.ops.common.vendor import kernels_lead
from solvent.runtime.device import describe

_FIRST, _LAST = torch.contiguous_format, {4: torch.channels_last, 5: torch.channels_last_3d}
_MOST_CHANNELS = 16
"""Of the input: an image or a latent. A stretch between wide tensors loses more by its copies than it gains."""


def _gains(x: Tensor) -> bool:
    """Whether channels last is known to be faster for a stretch with this input."""
    if not (x.is_cuda and x.shape[1] <= _MOST_CHANNELS and autocast_type(x) in (torch.float16, torch.bfloat16)):
        return False
    return kernels_lead(describe(x.device))


def settings_for(x: Any, *weights: Any) -> Options | None:
    """Those of the stretch's convolutions, or None if it stays as it is.

    All must be plainly channels first, as PyTorch's results then are too.
    """
    if not (type(x) is Tensor and x.layout is torch.strided and not x.is_nested):
        return None
    is_watched = saved_tensor_hooks() or torch._C._len_torch_function_stack()  # they would see its values
    if is_watched or (rank := x.dim()) not in _LAST or not x.numel() or not _gains(x):
        return None
    for each in (x, *weights):
        if not (isinstance(each, Tensor) and each.dim() == rank and each.stride() == cached_strides(each.shape, False)):
            return None
    return CURRENT.get()._replace(hides_layout=True)


def inside(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The convolution under the stretch's settings. A copy of its weight would cost the host more than it saves."""

    def run(settings: Options | None, /, *args: Any, **kwargs: Any) -> Tensor:
        if settings is None:
            return convolve(*args, **kwargs)
        token = CURRENT.set(settings)  # `applied` takes microseconds
        try:
            return convolve(*args, **kwargs)
        finally:
            CURRENT.reset(token)

    run.__name__ = convolve.__name__
    return run


class SolventLayout(torch.autograd.Function):
    """A copy whose gradient goes back in the source's layout: hooks and callers of `autograd.grad` may `view` it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, layout: Any, back: Any) -> Tensor:
        ctx.there, ctx.back = (dtype, layout), (x.dtype, back)
        return x.to(dtype, copy=True, memory_format=layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _copy(gradient, ctx.back[0], ctx.back[1], ctx.there[1]), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0].to(ctx.there[0], copy=True, memory_format=ctx.there[1])


_apply = fast_apply(SolventLayout)


def _copy(x: Tensor, dtype: torch.dtype, layout: torch.memory_format, back: torch.memory_format) -> Tensor:
    return _apply(x, dtype, layout, back) if is_differentiating(x) else x.to(dtype, copy=True, memory_format=layout)


def enter(settings: Options | None, x: Tensor, is_operand: bool) -> Tensor:
    """If one convolution alone reads x, autocast's cast is part of the copy."""
    if settings is None:
        return x
    return _copy(x, autocast_type(x) if is_operand else x.dtype, _LAST[x.dim()], _FIRST)


def leave(settings: Options | None, y: Tensor) -> Tensor:
    return y if settings is None else _copy(y, y.dtype, _FIRST, _LAST.get(y.dim(), _FIRST))
