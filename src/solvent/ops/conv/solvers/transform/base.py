"""What a transform, Winograd's or Fourier's, must provide. A spectrum is (points, groups, ..., channels)."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from solvent.core.invoker import Tensors
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.transform.tiling import TileAxis


def depth_and_rows(problem: ConvProblem) -> tuple[int, int]:
    """One group's channels in the tensor that is cut into overlapping tiles, and in the other."""
    filters, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
    return (filters, channels) if problem.direction == BACKWARD_DATA else (channels, filters)


class Transform(ABC):
    """A change of basis in which correlating a tile with a filter is a product at each point.

    The methods get `spare`, which is real, holds an element for each in their tiles, and is theirs to overwrite,
    and what `constants` returned. Those that transform back may overwrite the spectrum, and return a view of it.
    """

    channels_inner: ClassVar[bool]
    """Whether the transform wants tiles with their channels innermost, rather than their pixels."""
    element_flops: ClassVar[int]
    """The time to cut and transform one element of a tile, as FLOPs of a GEMM."""
    library_copies: ClassVar[int] = 0
    """How many times the size of a spectrum PyTorch allocates by itself to transform it."""
    constant_bytes: ClassVar[int] = 0

    def __init__(self, problem: ConvProblem, tile_axes: Sequence[TileAxis], points: int, dtype: torch.dtype) -> None:
        self.problem, self.tile_axes, self.points, self.dtype = problem, tile_axes, points, dtype
        self.elements = math.prod(along.length for along in tile_axes)
        self.tiles = (problem.x.shape[0], *(along.tiles for along in tile_axes))

    def constants(self, scratch: torch.Tensor) -> Tensors:
        """Makes the tensors that the other methods need, in `constant_bytes` bytes."""
        return ()

    @abstractmethod
    def sources(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        """Transforms overlapping tiles."""

    @abstractmethod
    def filters(self, w: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        """Transforms filters, with their taps reversed for dgrad."""

    @abstractmethod
    def gradients(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Any) -> None:
        """Transforms tiles of y, for wgrad."""

    @abstractmethod
    def results(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Any) -> torch.Tensor:
        """Transforms sources times filters back into tiles of results."""

    @abstractmethod
    def weights(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Any) -> torch.Tensor:
        """Transforms sources times gradients back into filters."""
