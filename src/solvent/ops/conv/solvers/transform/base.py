"""What a transform, Winograd's or Fourier's, must provide. A spectrum is (points, groups, ..., channels)."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from solvent.core.invoker import Tensors
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers.transform.tiling import Cut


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
    """Whether it wants tiles with their channels innermost, rather than their pixels."""
    element_flops: ClassVar[int]
    """The time to cut and transform one element of a tile, as operations of a matrix product."""
    library_copies: ClassVar[int] = 0
    """How many times the size of a spectrum PyTorch allocates by itself to transform it."""
    constant_bytes: ClassVar[int] = 0

    def __init__(self, problem: ConvProblem, cuts: Sequence[Cut], points: int, dtype: torch.dtype) -> None:
        self.problem, self.cuts, self.points, self.dtype = problem, cuts, points, dtype
        self.elements = math.prod(cut.length for cut in cuts)
        self.tiles = (problem.x.shape[0], *(cut.tiles for cut in cuts))

    def constants(self, scratch: torch.Tensor) -> Tensors:
        """Makes the tensors that the other methods need, in `constant_bytes` bytes."""
        return ()

    @abstractmethod
    def sources(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Tensors) -> None:
        """Transforms overlapping tiles."""

    @abstractmethod
    def filters(self, w: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Tensors) -> None:
        """Transforms filters, with their taps reversed for backward data."""

    @abstractmethod
    def gradients(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: Tensors) -> None:
        """Transforms tiles of y, for backward weights."""

    @abstractmethod
    def results(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Tensors) -> torch.Tensor:
        """Tiles of results, from sources times filters."""

    @abstractmethod
    def weights(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: Tensors) -> torch.Tensor:
        """Filters, from sources times gradients."""
