"""Gathers the inputs of a chunk of pixels into a matrix (im2col), with few strided copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from solvent.ops.conv.solvers.common.chunks import Box, arrange, spatial_slice


class Slide(NamedTuple):
    """Along one axis, pixel i and tap j read the source at origin + i * step + j * dilation."""

    taps: int
    step: int
    origin: int
    dilation: int

    @property
    def taps_at_once(self) -> int:
        """Dilated taps are copied one by one: a window over all of them would be mostly unused."""
        return self.taps if self.dilation == 1 else 1

    def window(self, pixels: int) -> int:
        return (pixels - 1) * self.step + self.taps_at_once


@dataclass(frozen=True)
class Gather:
    slides: tuple[Slide, ...]
    channels: int
    groups: int
    channels_inner: bool
    """Whether scratch buffers keep channels innermost, as the source does, rather than pixels."""

    @property
    def terms(self) -> int:
        """The GEMM's K: a group's taps times its channels."""
        return math.prod(slide.taps for slide in self.slides) * self.channels // self.groups

    def column_elements(self, box: Sequence[int]) -> int:
        return math.prod(box) * self.groups * self.terms

    def window_elements(self, box: Sequence[int]) -> int:
        return box[0] * self.channels * math.prod(s.window(n) for s, n in zip(self.slides, box[1:], strict=True))

    def matrix(self, flat: torch.Tensor, rows: int, box: Box) -> torch.Tensor:
        """Scratch memory as (groups, rows, pixels)."""
        shape = (self.groups, rows, math.prod(length for _, length in box))
        return arrange(flat, shape, (0, 2, 1) if self.channels_inner else (0, 1, 2))

    def columns(self, source: torch.Tensor, box: Box, flat: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
        """Fills `flat` and returns it as (groups, terms, pixels). `window` is scratch for padding."""
        matrix = self.matrix(flat, self.terms, box)
        lengths = [length for _, length in box]
        per_group = self.channels // self.groups
        target = matrix.view(self.groups, *(slide.taps for slide in self.slides), per_group, *lengths)
        at_once = [slide.taps_at_once for slide in self.slides]
        images = source.narrow(0, *box[0])
        for first in itertools.product(*(range(0, s.taps, s.taps_at_once) for s in self.slides)):
            spans = [
                (slide.origin + start * slide.step + tap * slide.dilation, slide.window(length))
                for slide, (start, length), tap in zip(self.slides, box[1:], first, strict=True)
            ]
            padded = self._padded(images, spans, window)
            image, channel, *spatial = padded.stride()
            steps = (stride * slide.step for stride, slide in zip(spatial, self.slides, strict=True))
            patches = padded.as_strided(
                (self.groups, *at_once, per_group, *lengths), (channel * per_group, *spatial, channel, image, *steps)
            )
            target[(slice(None), *(slice(j, j + n) for j, n in zip(first, at_once, strict=True)))].copy_(patches)
        return matrix

    def _padded(self, images: torch.Tensor, spans: list[tuple[int, int]], scratch: torch.Tensor) -> torch.Tensor:
        """The spans of each axis: a view if they lie inside the source, else a copy with zeros."""
        starts = [max(start, 0) for start, _ in spans]
        inside = spatial_slice(images, (slice(max(start, 0), max(start + length, 0)) for start, length in spans))
        shape = (*images.shape[:2], *(length for _, length in spans))
        if inside.shape == shape:
            return inside
        dims = range(len(shape))
        padded = arrange(scratch, shape, (0, *dims[2:], 1) if self.channels_inner else dims).zero_()
        if inside.numel():
            places = zip(starts, spans, inside.shape[2:], strict=True)
            spatial_slice(padded, (slice(at - span[0], at - span[0] + size) for at, span, size in places)).copy_(inside)
        return padded
