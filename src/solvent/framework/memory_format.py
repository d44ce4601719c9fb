"""The layouts that PyTorch gives its results."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides, join
from solvent.errors import UsageError
from solvent.runtime.cache import by_sizes
from solvent.runtime.torch_internals import suggest_memory_format


def memory_order(shape: Shape, *specs: TensorSpec) -> Shape:
    """The dimensions, outermost first, of an element-wise result. The first tensor that tells two apart decides."""

    def belongs_outside(a: int, b: int) -> bool | None:
        for spec in specs:
            if spec.shape[a] > 1 < spec.shape[b] and spec.strides[a] and spec.strides[b]:
                if spec.strides[a] != spec.strides[b]:
                    return spec.strides[a] > spec.strides[b]
                if shape[a] > shape[b]:
                    return True
        return None

    long = [dim for dim, size in enumerate(shape) if size > 1]
    inward = long[::-1]
    for start in range(1, len(inward)):
        at = start
        for before in reversed(range(start)):
            swaps = belongs_outside(inward[before], inward[at])
            if swaps:
                inward[before], inward[at], at = inward[at], inward[before], before
            elif swaps is False:
                break
    return tuple(inward.pop() if dim in long else dim for dim in range(len(shape)))


def in_order(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    if sorted(order) != list(range(len(shape))):
        raise UsageError(f"order={join(order)} must name each of the {len(shape)} dimensions once")
    return TensorSpec(tuple(shape), dense_strides(shape, order), dtype)


@by_sizes
def packed_like(spec: TensorSpec) -> TensorSpec:
    return in_order(spec.shape, memory_order(spec.shape, spec), spec.dtype)


def hides_channels_last(tensor: torch.Tensor) -> bool:
    """Whether PyTorch may take channels last for channels first, by the stride of a size of 1, which no spec keeps."""
    if tensor.dim() not in (4, 5) or 1 not in tensor.shape:
        return False
    return suggest_memory_format(tensor) == torch.contiguous_format


def suggests_channels_last(spec: TensorSpec) -> bool:
    """Whether PyTorch takes the tensor for channels last, as it does a slice of one, in four or five dimensions."""
    packed = packed_like(spec)
    return len(spec.shape) in (4, 5) and packed.is_channels_last and not packed.is_channels_first
