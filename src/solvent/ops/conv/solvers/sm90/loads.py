"""Cuts the pixels that a kernel reads into TMA loads."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core.tensor_spec import TensorSpec
from solvent.runtime.indexing import ceil_div
from solvent.runtime.tensor_map import MAX_BOX, Im2colAxis, TensorMap

_PATCH_WIDTH = 8
"""WGMMA steps from one group of eight pixels to the next by any stride, so those can be a patch's rows."""


class Reads(NamedTuple):
    """How one spatial axis of a tensor is read: each of `positions` by up to `taps` taps."""

    size: int
    first: int
    step: int
    positions: int
    taps: int
    dilation: int
    farthest_shift: int

    @property
    def overhang(self) -> int:
        """How far the last read lies past the tensor's last position."""
        return self.first + (self.positions - 1) * self.step + self.farthest_shift - (self.size - 1)

    @property
    def reaches_padding(self) -> bool:
        return self.first < 0 or self.overhang > 0

    @classmethod
    def forward(cls, size: int, positions: int, taps: int, stride: int, padding: int, dilation: int) -> Reads:
        return cls(size, -padding, stride if positions > 1 else 1, positions, taps, dilation, (taps - 1) * dilation)

    @classmethod
    def in_order(cls, size: int) -> Reads:
        return cls.forward(size, size, 1, 1, 0, 1)


@dataclass(frozen=True)
class Loads:
    """How a tensor's pixels are cut into TMA loads. Axes come innermost first."""

    extents: tuple[int, ...]
    """Positions of each axis in one load; all 1 for im2col, whose loads run on from axis to axis."""
    counts: tuple[int, ...]
    total: int
    box: tuple[int, ...]
    """The TMA box, without its channels."""
    group_rows: int = 8
    """Rows of the box from one group of eight pixels to the next."""
    im2col: tuple[Im2colAxis, ...] = ()
    nchw_boxes: int = 0
    """Square boxes of channels by pixels, in a load of an NCHW tensor."""

    @functools.cached_property
    def pixels(self) -> int:
        return math.prod(self.box)

    def tensor_map(self, spec: TensorSpec, channels: int) -> TensorMap:
        last, *others = range(len(spec.shape) - 1, 1, -1)
        order = (last, 1, *others, 0) if self.nchw_boxes else (1, last, *others, 0)
        shape, strides = (tuple(values[dim] for dim in order) for values in (spec.shape, spec.strides))
        box = (channels, channels, *self.box[1:]) if self.nchw_boxes else (channels, *self.box)
        return TensorMap(spec.dtype, shape, strides, box, im2col=self.im2col)


@functools.lru_cache(256)
def by_im2col(pixels: int, reads: tuple[Reads, ...], batch: int) -> Loads | str:
    """The loads in TMA's im2col mode, or why that cannot read so."""
    rank, counts = len(reads), tuple(axis.positions for axis in reads)
    total = ceil_div(batch * math.prod(counts), pixels)
    if batch == 1 and reads == (Reads.in_order(counts[0]),):  # a plain matrix
        return Loads((1,), counts, total, (pixels, 1))
    im2col = tuple(Im2colAxis(axis.first, axis.step, axis.positions) for axis in reads)
    if not all(
        mode.is_possible(axis.size, axis.farthest_shift, rank) for mode, axis in zip(im2col, reads, strict=True)
    ):
        return "im2col cannot reach so large a stride, padding or filter"
    return Loads((1,) * rank, counts, total, (pixels,), im2col=im2col)


@functools.lru_cache(256)
def by_patches(
    axes: int, pixels: int, reads: tuple[Reads, ...], batch: int, taps: tuple[int, ...], square: int
) -> Loads | str:
    """Patches of `pixels` positions along one or two `axes`, with the halo of `taps`; or why there are none.

    `square` is the side of an NCHW tensor's boxes, and otherwise 0.
    """
    if axes > len(reads):
        return "a patch needs two axes"
    if reads[0].step != 1:
        return "a patch or a row needs a stride of 1 along the last axis"
    extents = ((pixels,) if axes == 1 else (_PATCH_WIDTH, pixels // _PATCH_WIDTH)) + (1,) * (len(reads) - axes)
    box = [(e - 1) * axis.step + (t - 1) * axis.dilation + 1 for e, axis, t in zip(extents, reads, taps, strict=True)]
    if square:  # up to 7 more pixels align the start
        box[0] = ceil_div(box[0] + 7, square) * square
    elif max(box) > MAX_BOX:
        return f"the halo makes a load longer than {MAX_BOX} pixels"
    counts = tuple(ceil_div(axis.positions, extent) for axis, extent in zip(reads, extents, strict=True))
    group_rows, nchw_boxes = box[0] * reads[1].step if axes == 2 else 8, square and box[0] // square
    return Loads(extents, counts, batch * math.prod(counts), (*box, 1), group_rows, nchw_boxes=nchw_boxes)
