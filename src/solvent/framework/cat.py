"""Concatenation and splitting in channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.core.tensor_spec import layout_strides
from solvent.runtime.torch_internals import fast_apply, forward_ad_level, is_legacy_batched

_WIDE = torch.complex128
"""A type of 16 bytes. Copies do not look at its values."""
_MIN_WIDENED_BYTES = 2**22
"""Below this size, the host's time for the views counts for more than the copy's."""


def cat_channels_last(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`cat` in channels last. PyTorch's falls back to channels first in 1D, and for ambiguous slices."""
    rank = tensors[0].dim()
    if dim % rank == 1 and _gains_from_widening(tensors):
        return _concatenate(True, 1, *tensors)  # type: ignore[no-any-return]
    moved = (0, *range(2, rank), 1).index(dim % rank)
    return torch.cat([tensor.movedim(1, -1) for tensor in tensors], moved).movedim(-1, 1)


def placeholder_for(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """A tensor with the concatenation's shape and gradient, but without its values."""
    return _concatenate(False, dim, *tensors)  # type: ignore[no-any-return]


def split_channels_last(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """`split` along the channels, whose gradient is joined by `cat_channels_last`."""
    if not (x.requires_grad and torch.is_grad_enabled()) or forward_ad_level() >= 0:
        return x.split_with_sizes(sizes, 1)
    return _split(x, sizes)  # type: ignore[no-any-return]


def _gains_from_widening(tensors: Sequence[Tensor]) -> bool:
    """PyTorch's GPU kernel takes one element at a time in 3D, or if a source is a slice: 2 to 3 times as slow."""
    first = tensors[0]
    if is_traced() or forward_ad_level() >= 0 or any(map(is_legacy_batched, tensors)):
        return False
    if sum(tensor.nbytes for tensor in tensors) < _MIN_WIDENED_BYTES:
        return False
    is_slow = first.dim() > 4 or not all(tensor.movedim(1, -1).is_contiguous() for tensor in tensors)
    return is_slow and all(tensor.dtype == first.dtype and _has_wide_rows(tensor) for tensor in tensors)


def _has_wide_rows(tensor: Tensor) -> bool:
    """Whether the pixels are evenly spaced, and each is a run of whole, aligned units of 16 bytes."""
    channels, expected = tensor.shape[1], tensor.stride(-1)
    for dim in (*range(tensor.dim() - 1, 1, -1), 0):
        if tensor.shape[dim] > 1 and tensor.stride(dim) != expected:
            return False
        expected *= tensor.shape[dim]
    unit = math.gcd(channels, tensor.stride(-1), tensor.storage_offset()) * tensor.itemsize
    is_aligned = math.gcd(unit, tensor.data_ptr()) % _WIDE.itemsize == 0
    return is_aligned and channels > 0 and tensor.stride(1) == 1 and not tensor.is_neg()


def _wide_rows(tensor: Tensor) -> Tensor:
    channels = tensor.shape[1]
    return tensor.as_strided((tensor.numel() // channels, channels), (tensor.stride(-1), 1)).view(_WIDE)


class SolventCat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: bool, dim: int, *tensors: Tensor) -> Tensor:
        ctx.dim, ctx.sizes, shape = dim, [tensor.shape[dim] for tensor in tensors], [*tensors[0].shape]
        shape[dim] = sum(ctx.sizes)
        ctx.set_materialize_grads(False)
        if not copies:
            return tensors[0].new_empty_strided(shape, [0] * len(shape))
        result = tensors[0].new_empty_strided(shape, layout_strides(shape, True))
        torch.cat([_wide_rows(tensor) for tensor in tensors], 1, out=_wide_rows(result))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *([None] * len(ctx.sizes) if gradient is None else gradient.split(ctx.sizes, ctx.dim))


class SolventSplit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.sizes = sizes
        ctx.set_materialize_grads(False)
        return x.split_with_sizes(sizes, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if (like := next((each for each in gradients if each is not None), None)) is None:
            return None, None
        shapes = ((like.shape[0], size, *like.shape[2:]) for size in ctx.sizes)
        parts = [like.new_zeros(shape) if each is None else each for each, shape in zip(gradients, shapes, strict=True)]
        return cat_channels_last(parts, 1), None


_concatenate, _split = fast_apply(SolventCat), fast_apply(SolventSplit)
