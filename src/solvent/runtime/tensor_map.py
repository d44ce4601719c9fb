"""TMA descriptors (tensor maps), and their limits."""

from __future__ import annotations

from dataclasses import dataclass

import torch

ALIGNMENT = 16
"""The alignment that TMA needs of the first element and of every stride, in bytes."""
MAX_BOX = 256
TYPE_NAME = "tensor_map"
"""The type of a descriptor in a kernel's signature."""
MAX_ELEMENT_STRIDE = 8
_REACH = {1: 2**15, 2: 2**7, 3: 2**4}
"""How far the corners of an im2col bounding box may lie from the tensor's edges, by the number of spatial axes."""


@dataclass(frozen=True)
class Im2colAxis:
    """One spatial axis of an im2col descriptor, which visits `count` pixels from `first`, every `step`."""

    first: int
    step: int
    count: int

    def overhang(self, size: int) -> int:
        """The last position, counted from the axis's last."""
        return self.first + (self.count - 1) * self.step - (size - 1)

    def is_possible(self, size: int, farthest_shift: int, rank: int) -> bool:
        reach = _REACH[rank]
        ends_fit = all(-reach <= end < reach for end in (self.first, self.overhang(size)))
        return ends_fit and self.step <= MAX_ELEMENT_STRIDE and farthest_shift < 2 * reach


@dataclass(frozen=True)
class TensorMap:
    """A tensor argument that TMA loads into shared memory. What lies outside the tensor reads as zero.

    Dimensions come innermost first, and that one is contiguous. A load takes a `box`, whose rows are swizzled.
    With `im2col`, the dimensions are channels, spatial axes and batch, and the box is channels by pixels (im2col).
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    offset: int = 0
    """The byte offset of a region within a byte tensor, such as the workspace."""
    im2col: tuple[Im2colAxis, ...] = ()
    is_swizzled: bool = True
    """If not, a box's rows may be any multiple of 16 bytes long."""

    @property
    def byte_strides(self) -> list[int]:
        """The strides of all but the innermost dimension. One of size 1 may have any, so it gets a legal one."""
        pairs = zip(self.shape[1:], self.strides[1:], strict=True)
        return [stride * self.dtype.itemsize if size > 1 else ALIGNMENT for size, stride in pairs]

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.dtype.itemsize
