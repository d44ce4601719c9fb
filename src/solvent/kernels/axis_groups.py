"""Sorts tensors' dimensions into kept and reduced axes, and finds each tensor's vector width along them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from solvent.core.tensor_spec import Shape
from solvent.kernels.coordinates import axis_sizes, stride_argument
from solvent.kernels.tile_iterator import TensorAccess
from solvent.runtime.launch import Fixed

Axes = Sequence[Sequence[int]]
"""Groups of dimensions, each of which has a single stride in every tensor."""


@dataclass(frozen=True)
class AxisGroups:
    shape: Shape
    kept_axes: Axes
    reduced_axes: Axes
    widest: int
    """The number of elements in the widest load."""

    def vector_widths(self, *tensors: Shape) -> tuple[int, int]:
        """The largest vector width that any of these strides allows along the kept axes, and along the reduced ones."""
        kept, reduced = (max(self._vector_width(strides, axes) for strides in tensors) for axes in self._both)
        return kept, reduced

    def is_adjacent(self, strides: Shape) -> tuple[bool, bool]:
        """Whether the innermost kept axis is contiguous, and whether the innermost reduced one is."""
        kept, reduced = (strides[axes[-1][-1]] == 1 < self.shape[axes[-1][-1]] for axes in self._both)
        return kept, reduced

    def view(self, strides: Shape, tile: tuple[int, int]) -> TensorAccess:
        """The kernel's view of a tensor with these strides. `tile` has a tile's kept and reduced extents."""
        vector_widths = list(map(min, self.vector_widths(strides), tile))
        kept_strides, reduced_strides = (
            tuple(stride_argument(strides[axis[-1]], factor, axis is axes[-1]) for axis in axes)
            for axes, factor in zip(self._both, reversed(vector_widths), strict=True)
        )
        is_broadcast = tile[1] > 1 and not any(strides[axis[-1]] for axis in self.reduced_axes)
        adjacent = [length > 1 and is_so for length, is_so in zip(tile, self.is_adjacent(strides), strict=True)]
        return TensorAccess(kept_strides, reduced_strides, *map(Fixed, (*vector_widths, *adjacent, is_broadcast)))

    @property
    def _both(self) -> tuple[Axes, Axes]:
        return self.kept_axes, self.reduced_axes

    def _vector_width(self, strides: Shape, axes: Axes) -> int:
        """The vector width along `axes`. Only three widths are used, so that new image sizes need few new kernels."""
        *outer, inner = (strides[axis[-1]] for axis in axes)
        numbers = (*outer, axis_sizes(self.shape, axes)[-1])
        vector_widths = (
            vector
            for vector in (self.widest, self.widest // 2)
            if vector and not any(number % vector for number in numbers)
        )
        return next(vector_widths, 1) if inner == 1 else 1
