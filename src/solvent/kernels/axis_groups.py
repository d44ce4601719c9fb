"""Sorts tensors' dimensions into the two sides of a walk, and finds how wide each tensor can be read along them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from solvent.core.tensor_spec import Shape
from solvent.kernels.coordinates import axis_sizes, stride_argument
from solvent.kernels.tile_iterator import View
from solvent.runtime.launch import Fixed

Axes = Sequence[Sequence[int]]
"""Groups of dimensions, each of which every tensor walks with one stride."""


@dataclass(frozen=True)
class AxisGroups:
    shape: Shape
    channel_axes: Axes
    sample_axes: Axes
    widest: int
    """The elements of one load."""

    def runs(self, *tensors: Shape) -> tuple[int, int]:
        """The longest aligned run that any of these strides has along the channels, and along the samples."""
        channels, samples = (max(self._run(strides, axes) for strides in tensors) for axes in self._both)
        return channels, samples

    def is_adjacent(self, strides: Shape) -> tuple[bool, bool]:
        """Whether neighbouring channels, and neighbouring samples, are neighbours in memory."""
        channels, samples = (strides[axes[-1][-1]] == 1 < self.shape[axes[-1][-1]] for axes in self._both)
        return channels, samples

    def view(self, strides: Shape, tile: tuple[int, int]) -> View:
        """`tile` has the channels and the samples of one."""
        runs = list(map(min, self.runs(strides), tile))
        channel_strides, sample_strides = (
            tuple(stride_argument(strides[axis[-1]], factor, axis is axes[-1]) for axis in axes)
            for axes, factor in zip(self._both, reversed(runs), strict=True)
        )
        is_broadcast = tile[1] > 1 and not any(strides[axis[-1]] for axis in self.sample_axes)
        adjacent = [length > 1 and is_so for length, is_so in zip(tile, self.is_adjacent(strides), strict=True)]
        return View(channel_strides, sample_strides, *map(Fixed, (*runs, *adjacent, is_broadcast)))

    @property
    def _both(self) -> tuple[Axes, Axes]:
        return self.channel_axes, self.sample_axes

    def _run(self, strides: Shape, axes: Axes) -> int:
        """Only three lengths are used, so that new image sizes need few new kernels."""
        *outer, inner = (strides[axis[-1]] for axis in axes)
        numbers = (*outer, axis_sizes(self.shape, axes)[-1])
        runs = (run for run in (self.widest, self.widest // 2) if run and not any(number % run for number in numbers))
        return next(runs, 1) if inner == 1 else 1
