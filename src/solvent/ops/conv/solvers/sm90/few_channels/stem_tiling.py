"""Cuts the output of a layer with a few input channels into tiles, and estimates their time on an H100.

Shared memory's bandwidth bounds the kernels, unless a warpgroup's own chain of waits takes longer than all the others'
work. Times are in cycles of one SM.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from solvent.ops.conv.problem import FORWARD, ConvProblem
from solvent.ops.conv.solvers.sm90.costs import soft_max
from solvent.runtime.indexing import ceil_div

COPIED_ROWS, COPIED_ELEMENTS = 8, 512
"""What a warpgroup loads of a window at once."""
_TILE_PIXELS = (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
_COPIED_ELEMENT_CYCLES = 0.22
_COPY_WAIT_CYCLES = 2000.0
_TILE_WAIT_CYCLES = 900.0


class Terms(NamedTuple):
    """How the terms of an output lie in a window. Axes come innermost first, and there are always three."""

    filter: tuple[int, ...]
    steps: tuple[int, ...]
    padded: int  # the channels of a pixel
    itemsize: int
    lead: int  # 1 if the terms under a row of the filter start in the middle of a word
    row_words: int  # of 32 bits under a row of the filter, with any that fill it up

    @classmethod
    def of(cls, problem: ConvProblem) -> Terms:
        filter_, steps = ((*sizes[::-1], 1, 1)[:3] for sizes in (problem.filter, problem.stride))
        channels, itemsize = problem.x.shape[1], problem.dtype.itemsize
        padded = channels + (channels * steps[0] * itemsize % 4 > 0)  # outputs must lie whole words apart
        unit = 4 if problem.direction == FORWARD else 1
        lead = problem.padding[-1] * padded * itemsize % 4 // 2
        row_words = ceil_div((lead + filter_[0] * padded) * itemsize, 4 * unit) * unit
        return cls(filter_, steps, padded, itemsize, lead, row_words)

    @property
    def words(self) -> int:
        return self.row_words * self.filter[1] * self.filter[2]


class Workers(NamedTuple):
    """The warpgroups that share the tiles, and what 64 pixels cost each."""

    total: int
    per_sm: int
    window_bytes: int  # the most
    block_cycles: float  # of shared memory
    block_wait_cycles: float


class Tiling(NamedTuple):
    """Tiles cut up lines, which are whole planes of the output, or single rows of a wide one."""

    cycles: float
    tiles: int
    pixels: int
    line_pixels: int
    rows: int  # in a slice of the window
    row_bytes: int


@functools.lru_cache(256)
def best_tiling(terms: Terms, shape: tuple[int, ...], workers: Workers, takes_rows: bool, vector: int) -> Tiling | None:
    """The tiling of an output of this shape that ends first, if any fits. A load of x takes `vector` elements."""
    width, height = (*shape[:1:-1], 1)[:2]
    pixels, tilings = math.prod(shape) // shape[1], []
    for line in (width * height, width)[: 1 + (takes_rows and width > 64 and height > 1)]:
        for size in _TILE_PIXELS:
            spanned = min(line // width, ceil_div(width - math.gcd(size, width) + size, width))
            columns = min(width, size) if line == width else width
            length = ((columns - 1) * terms.steps[0] + terms.filter[0]) * terms.padded
            rows, row_bytes = (
                (spanned - 1) * terms.steps[1] + terms.filter[1],
                ceil_div(length * terms.itemsize + 14, 16) * 16,
            )
            if rows * row_bytes * terms.filter[2] > workers.window_bytes or size >= line + 128:
                break
            tiles, blocks = pixels // line * ceil_div(line, size), ceil_div(line, 64) / ceil_div(line, size)
            busy = rows * length * terms.filter[2] * _COPIED_ELEMENT_CYCLES / vector + blocks * workers.block_cycles
            copies = (
                ceil_div(length, max(COPIED_ELEMENTS, 128 * vector)) * ceil_div(rows, COPIED_ROWS) * terms.filter[2]
            )
            waiting = _TILE_WAIT_CYCLES + copies * _COPY_WAIT_CYCLES + blocks * workers.block_wait_cycles
            each = ceil_div(tiles * workers.per_sm, workers.total)
            cycles = soft_max(each * busy, ceil_div(tiles, workers.total) * waiting)
            tilings.append(Tiling(cycles, tiles, size, line, rows, row_bytes))
    return min(tilings, default=None)
