"""Bounds a transform's workspace: filters go a block at a time, and each block meets the tiles a box at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.workspace import Workspace
from solvent.ops.conv.solvers.common.chunks import Chunking, largest_box
from solvent.ops.conv.solvers.transform.base import Transform, depth_and_rows
from solvent.ops.conv.solvers.transform.tiling import window_elements
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div

MEDIUM, LARGE = Chunking(16 * 1024), Chunking(48 * 1024)
_LOAD_TILES = 6  # reading a block's spectra takes as long as multiplying them by so many tiles
STEP_FLOPS = 2e7  # the host's time for a box


class Schedule:
    """The sizes of a block of filters and of a box of tiles, and their buffers."""

    def __init__(self, transform: Transform, config: Chunking = MEDIUM) -> None:
        self.transform, problem = transform, transform.problem
        self.real = acc_dtype(problem.dtype)
        self.depth, self.rows = depth_and_rows(problem)
        self.is_elementwise = min(self.depth, self.rows) == 1
        one_tile = (1,) * len(transform.tiles)
        room = default_limit(problem) - LARGE.bytes

        def is_too_large(block: Sequence[int]) -> bool:
            tile_room = config.bytes if block[0] > 1 else LARGE.bytes  # rows share their tiles, so they are cut last
            return self._filter_bytes(block) > room or self._tile_bytes(block, one_tile) > tile_room

        self.block = largest_box((problem.groups, self.rows), is_too_large, 0)
        self.fits = not is_too_large(self.block)
        self.box = largest_box(transform.tiles, lambda box: self._tile_bytes(self.block, box), config.bytes)

        (groups, rows), tiles, self.layout = self.block, math.prod(self.box), Workspace()
        planes = [groups * count for count in (tiles * self.depth, tiles * rows, rows * self.depth)]
        self.regions = [
            self.layout.reserve(
                self.real, groups * max(self.depth, rows) * window_elements(transform.tile_axes, self.box)
            ),
            self.layout.reserve(self.real, max(planes) * transform.elements),
            self.layout.reserve(torch.uint8, transform.constant_bytes),
            *(self.layout.reserve(transform.dtype, count * transform.points) for count in planes),
        ]

    @property
    def work(self) -> float:
        """The time for the whole problem, as FLOPs of a GEMM."""
        transform, depth, rows = self.transform, self.depth, self.rows
        tiles, blocks = math.prod(transform.tiles), ceil_div(rows, self.block[1])
        box_count = math.prod(map(ceil_div, transform.tiles, self.box))
        spectra = tiles * (depth * (blocks if box_count > 1 else 1) + rows) + depth * rows
        products = (tiles + _LOAD_TILES * box_count) * depth * rows * (8 if transform.dtype.is_complex else 2)
        each_group = spectra * transform.elements * transform.element_flops + products * transform.points
        steps = ceil_div(transform.problem.groups, self.block[0]) * blocks * box_count
        return transform.problem.groups * each_group + steps * STEP_FLOPS

    def _bytes(self, spectra: int, at_once: int) -> int:
        """The memory for keeping `spectra` single spectra, and for transforming `at_once` of them together."""
        transform = self.transform
        kept = (spectra + at_once * transform.library_copies) * transform.points * transform.dtype.itemsize
        return kept + at_once * transform.elements * self.real.itemsize

    def _filter_bytes(self, block: Sequence[int]) -> int:
        count = math.prod(block) * self.depth
        return self._bytes(count, count)

    def _tile_bytes(self, block: Sequence[int], box: Sequence[int]) -> int:
        (groups, rows), tiles = block, math.prod(box)
        widest = max(self.depth, rows)
        window = widest * window_elements(self.transform.tile_axes, box) * self.real.itemsize
        return groups * (window + self._bytes(tiles * (self.depth + rows), tiles * widest))
