"""Cuts images into overlapping tiles, and joins tiles of results, for the solvers that transform them.

Images are (images, groups, channels, *spatial). Tiles are (groups, images, *tiles, channels, *within a tile).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.common.chunks import Box, arrange
from solvent.runtime.indexing import ceil_div


class TileAxis(NamedTuple):
    """Along one axis: a tile holds `length` positions of the source, and gives results `step` apart."""

    total: int
    """The results of the whole axis."""
    results: int
    """The results of one tile."""
    length: int
    step: int = 1
    origin: int = 0
    """Where the source starts in the first tile."""
    spacing: int = 1
    """How far apart the source's elements are put."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.total, self.results)

    @property
    def hop(self) -> int:
        return self.results * self.step

    def window(self, tiles: int) -> int:
        return (tiles - 1) * self.hop + self.length

    def of_results(self) -> TileAxis:
        """The same tiles in an image of results, where they do not overlap."""
        return TileAxis(self.total, self.results, self.results)


def extents(problem: ConvProblem) -> list[int]:
    """How far the filter reaches along each axis."""
    return [(taps - 1) * dilation + 1 for taps, _, _, dilation in problem.axes]


def tile_axis(problem: ConvProblem, axis: int, length: int) -> TileAxis:
    """The tiles of one axis. Dgrad is an fprop with reversed taps, over the gradient spread out by the stride."""
    extent, stride, padding = extents(problem)[axis], problem.stride[axis], problem.padding[axis]
    if problem.direction == BACKWARD_DATA:
        return TileAxis(problem.x.shape[2 + axis], length - extent + 1, length, 1, extent - 1 - padding, stride)
    return TileAxis(problem.y.shape[2 + axis], (length - extent) // stride + 1, length, stride, padding)


def last_axes(tensor: torch.Tensor, slices: Sequence[slice]) -> torch.Tensor:
    return tensor[(slice(None),) * (tensor.dim() - len(slices)) + tuple(slices)]


def window_elements(tile_axes: Sequence[TileAxis], box: Sequence[int]) -> int:
    """The scratch memory that `split` or `join` needs for each channel of a box of tiles."""
    return box[0] * math.prod(along.window(tiles) for along, tiles in zip(tile_axes, box[1:], strict=True))


def split(
    images: torch.Tensor, tile_axes: Sequence[TileAxis], box: Box, scratch: torch.Tensor, channels_inner: bool
) -> torch.Tensor:
    """The box's tiles, with zeros outside the images."""
    window, tiles = _window(scratch, images.shape[1], images.shape[2], tile_axes, box, channels_inner)
    taken, placed = [], []
    for along, (first, count), size in zip(tile_axes, box[1:], images.shape[3:], strict=True):
        origin = along.origin - first * along.hop
        start = max(0, ceil_div(-origin, along.spacing))
        stop = max(start, min(size, ceil_div(along.window(count) - origin, along.spacing)))
        taken.append(slice(start, stop))
        placed.append(slice(origin + start * along.spacing, origin + stop * along.spacing, along.spacing))
    inside = last_axes(images.narrow(0, *box[0]), taken)
    if inside.shape != window.shape:
        window.zero_()
    last_axes(window, placed).copy_(inside)
    return tiles


def join(
    tiles: torch.Tensor, tile_axes: Sequence[TileAxis], box: Box, scratch: torch.Tensor, channels_inner: bool
) -> torch.Tensor:
    """The box's tiles of results as images, which end where the whole images do."""
    whole = [along.of_results() for along in tile_axes]
    window, target = _window(scratch, len(tiles), tiles.shape[2 + len(tile_axes)], whole, box, channels_inner)
    target.copy_(tiles)
    return last_axes(window, [slice(length) for _, length in result_box(tile_axes, box)[1:]])


def result_box(tile_axes: Sequence[TileAxis], box: Box) -> Box:
    """The pixels that a box of tiles gives."""
    spans = (
        (first * along.results, count * along.results) for along, (first, count) in zip(tile_axes, box[1:], strict=True)
    )
    return box[0], *((at, min(length, along.total - at)) for along, (at, length) in zip(tile_axes, spans, strict=True))


def _window(
    scratch: torch.Tensor, groups: int, channels: int, tile_axes: Sequence[TileAxis], box: Box, channels_inner: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same memory as images and as tiles."""
    images, *counts = (length for _, length in box)
    spatial = range(3, 3 + len(tile_axes))
    order = (1, 0, *spatial, 2) if channels_inner else (1, 0, 2, *spatial)
    window = arrange(scratch, (images, groups, channels, *map(TileAxis.window, tile_axes, counts)), order)
    image, group, channel, *within = window.stride()
    hops = (stride * along.hop for stride, along in zip(within, tile_axes, strict=True))
    shape = (groups, images, *counts, channels, *(along.length for along in tile_axes))
    return window, window.as_strided(shape, (group, image, *hops, channel, *within))
