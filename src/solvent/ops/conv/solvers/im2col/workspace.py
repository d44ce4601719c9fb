"""The workspace of im2col convolution: a chunk of pixels, and as many filters as the default limit holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.tensor_spec import Shape
from solvent.core.workspace import Region, Workspace
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.common.chunks import Chunking, boxes, largest_box
from solvent.ops.conv.solvers.im2col.columns import Gather, Slide
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import library_precision

Buffers = list[tuple[torch.dtype, int]]
"""The type and length of each buffer."""


class Piece(NamedTuple):
    """Whole groups, or some rows of one group, so that its channels are consecutive. Each is a start and a length."""

    gathered: tuple[int, int]
    """Channels of the tensor that becomes the columns."""
    channels: tuple[int, int]
    """Channels of the tensor that has one for each row."""
    rows: tuple[int, int]
    """`channels`, counted within a group."""


def _laid_out(buffers: Buffers) -> tuple[list[Region], int]:
    layout = Workspace()
    return [layout.reserve(*buffer) for buffer in buffers], layout.size


def _bytes(buffers: Buffers) -> int:
    return sum(dtype.itemsize * count for dtype, count in buffers)


class Scratch:
    """A chunk's columns, its padded window and its rows of y or x, then the buffers for weights.

    `for_weights` gives those from the type of the GEMM and the number of weights in a piece.
    """

    def __init__(
        self,
        problem: ConvProblem,
        device: Device,
        config: Chunking,
        slides: Sequence[Slide],
        sizes: Shape,
        row_channels: int,
        for_weights: Callable[[torch.dtype, int], Buffers],
    ) -> None:
        source = problem.inputs[0]
        # CPUs multiply fp32 faster than 16-bit types, and their BLAS has no mixed-precision GEMM.
        dtype = problem.dtype if device.is_gpu else acc_dtype(problem.dtype)
        self._types = (dtype, dtype, acc_dtype(dtype) if problem.bias or problem.is_fused else dtype)
        self._per_group = source.shape[1] // problem.groups
        self._channels_inner = source.strides[1] < source.strides[-1] and (problem.groups == 1 or self._per_group >= 8)
        self._sizes, self._for_weights = sizes, for_weights
        self.slides = tuple(slides)
        self.precision = library_precision("matmul", device, dtype, problem.tf32)

        self._whole = (problem.groups, row_channels // problem.groups)
        self._lay_out(self._whole, config.bytes)
        self.uncut_bytes = self.bytes
        if self.bytes > (limit := default_limit(problem)):
            budget = min(config.bytes, limit // 2)
            self._lay_out(largest_box(self._whole, lambda piece: self._max_bytes(piece, budget), limit), budget)

    @property
    def is_cut(self) -> bool:
        return self._piece != self._whole

    def pieces(self) -> Iterator[Piece]:
        for (group, groups), (row, rows) in boxes(self._whole, self._piece):
            gathered = (group * self._per_group, groups * self._per_group)
            yield Piece(gathered, (group * self._whole[1] + row, groups * rows), (row, rows))

    def gather(self, slides: tuple[Slide, ...], channels: int) -> Gather:
        return Gather(slides, channels, channels // self._per_group, self._channels_inner)

    def buffers(self, workspace: torch.Tensor) -> list[torch.Tensor]:
        return [region.of(workspace) for region in self._regions]

    def _lay_out(self, piece: Shape, budget: int) -> None:
        """Sizes the buffers for a `piece`, which is a number of groups and of rows in each."""
        self._piece = piece
        self.box = largest_box(self._sizes, lambda box: _bytes(self._chunk(piece, box)), budget)
        self._regions, self.bytes = _laid_out(self._chunk(piece, self.box) + self._weights(piece))

    def _max_bytes(self, piece: Sequence[int], budget: int) -> int:
        """An upper bound on the workspace. Unlike the exact need, it grows with the piece, so it can be searched."""
        pixel = self._chunk(piece, (1,) * len(self._sizes))
        alignment = [(torch.uint8, 1)] * len(pixel)
        return _laid_out([(torch.uint8, max(budget, _bytes(pixel))), *alignment, *self._weights(piece)])[1]

    def _chunk(self, piece: Sequence[int], box: Sequence[int]) -> Buffers:
        gather = self.gather(self.slides, piece[0] * self._per_group)
        counts = gather.column_elements(box), gather.window_elements(box), math.prod(box) * math.prod(piece)
        return list(zip(self._types, counts, strict=True))

    def _weights(self, piece: Sequence[int]) -> Buffers:
        return self._for_weights(self._types[0], math.prod(piece) * self.gather(self.slides, self._per_group).terms)
