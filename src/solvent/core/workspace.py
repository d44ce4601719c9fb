"""Lays out a solver's scratch buffers in one allocation."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from solvent.runtime.launch import Pointer

ALIGNMENT = 256


@dataclass(frozen=True)
class Region:
    dtype: torch.dtype
    count: int
    offset: int

    def of(self, workspace: torch.Tensor) -> torch.Tensor:
        """The region as a flat tensor."""
        return workspace[self.offset : self.offset + self.count * self.dtype.itemsize].view(self.dtype)

    @property
    def pointer(self) -> Pointer:
        """The region as a kernel argument; the launch is then given the whole workspace."""
        return Pointer(self.dtype, 16, self.offset)


class Workspace:
    """Hands out regions while a solver plans. `size` is then the exact need in bytes."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, dtype: torch.dtype, count: int) -> Region:
        region = Region(dtype, count, self.size)
        self.size += -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return region
