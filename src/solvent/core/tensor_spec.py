"""What a solver may know about a tensor."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from solvent.core.calls import address_of
from solvent.errors import UsageError
from solvent.runtime.cache import by_sizes
from solvent.runtime.launch import Pointer

Shape = tuple[int, ...]

FULL_ALIGNMENT = 16
_SCALAR = "scalar"
"""The shape of a tensor without dimensions."""
_TEXT = re.compile(rf"(?P<shape>[\dx]+|{_SCALAR})(?::(?P<layout>cl|[\dx]+))?(?:@(?P<alignment>\d{{1,2}}))?")


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """Strides of a packed tensor whose dimensions lie in memory in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def layout_strides(shape: Sequence[int], channels_last: bool) -> Shape:
    rank = len(shape)
    return dense_strides(shape, (0, *range(2, rank), 1) if channels_last and rank > 2 else range(rank))


cached_strides = by_sizes(layout_strides)
"""`layout_strides` with a cache, as checking and planning a problem ask about the same few shapes many times."""


def join(numbers: Sequence[int]) -> str:
    return "x".join(map(str, numbers))


def size_text(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def split(text: str, name: str) -> Shape:
    """The inverse of `join`."""
    if not re.fullmatch(r"\d{1,19}(x\d{1,19})*", text):
        raise UsageError(f"{name} must be whole numbers joined by 'x', not {text!r}")
    return tuple(map(int, text.split("x")))


@by_sizes
def _normal_strides(shape: Shape, given: Shape) -> Shape:
    def meaningful(strides: Shape) -> Shape:
        return tuple([stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True)])

    wanted = meaningful(given)
    for channels_last in (False, True):
        if meaningful(strides := cached_strides(shape, channels_last)) == wanted:
            return strides
    return wanted


@dataclass(frozen=True)
class TensorSpec:
    """Shape, strides, type and the alignment of the first element (in bytes, 16 at most).

    The stride of a dimension of size 1 means nothing, so it is normalised: tensors that differ
    only there have equal specs.
    """

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    alignment: int = FULL_ALIGNMENT

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides):
            raise UsageError(f"shape {join(self.shape)} and strides {join(self.strides)} differ in length")
        if self.alignment not in (1, 2, 4, 8, 16) or self.alignment < self.dtype.itemsize:
            raise UsageError(f"{self.dtype} data cannot have an alignment of {self.alignment} bytes")
        if 1 in self.shape:
            object.__setattr__(self, "strides", _normal_strides(self.shape, self.strides))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        alignment = math.gcd(address_of(tensor), FULL_ALIGNMENT)
        return _shared(tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> TensorSpec:
        return _shared(tuple(shape), cached_strides(tuple(shape), channels_last), dtype, FULL_ALIGNMENT)

    @classmethod
    def parse(cls, text: str, dtype: torch.dtype, name: str) -> TensorSpec:
        """Reads what `str` writes: `shape[:cl|:strides][@alignment]`. The shape of a 0-d tensor is `scalar`."""
        match = _TEXT.fullmatch(text)
        if not match:
            raise UsageError(f"{name} must look like 8x3x32x32, 8x3x32x32:cl or 8x3:6x2@4, not {text!r}")
        shape, layout = () if match["shape"] == _SCALAR else split(match["shape"], name), match["layout"]
        strides = layout_strides(shape, layout == "cl") if layout in (None, "cl") else split(layout, name)
        return cls(shape, strides, dtype, int(match["alignment"] or FULL_ALIGNMENT))

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = join(self.shape) or _SCALAR
        if not self.is_channels_first:
            text += ":cl" if self.is_channels_last else ":" + join(self.strides)
        return text if self.alignment == FULL_ALIGNMENT else f"{text}@{self.alignment}"

    @property
    def pointer(self) -> Pointer:
        """The tensor as a kernel argument."""
        return Pointer(self.dtype, self.alignment)

    @functools.cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        ends: int = sum(map(operator.mul, self.shape, self.strides))
        return 1 + ends - sum(self.strides)

    @functools.cached_property
    def is_channels_first(self) -> bool:
        return self.strides == cached_strides(self.shape, False)

    @functools.cached_property
    def is_channels_last(self) -> bool:
        strides = cached_strides(self.shape, True)
        return self.strides == (_normal_strides(self.shape, strides) if 1 in self.shape else strides)

    @property
    def is_packed(self) -> bool:
        return self.is_channels_first or self.is_channels_last


_shared = by_sizes(TensorSpec)
"""Interns specs, to reuse their cached properties: one layer's output is the next one's input, and weights recur."""
