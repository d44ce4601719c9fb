"""How the persistent kernels divide a layer among programs and warps."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core.solver import Config
from solvent.ops.rnn.problem import FORWARD, RnnProblem, padded
from solvent.ops.rnn.solvers.instructions import STRIP_BYTES, STRIP_ROWS
from solvent.ops.rnn.solvers.persistent_kernel import Tile
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

WARPS = 8
_MAX_OPERAND_REGISTERS = 200
"""Of a thread's 255. The others hold addresses and the cell's values."""
STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Split(Config):
    units: int
    """The hidden units of a program."""
    k_warps: int
    """The warps that divide K. The rest of the factor divides M."""
    piece: int
    """The most vectors of 16 bytes that a thread loads at once."""
    pause: int
    """The cycles from writing a row to the first load of the others'. A load that comes too early delays the write."""


class LayerShape(NamedTuple):
    """All that decides the kernel's tiles. The length and the batch are no part of it."""

    hidden: int
    gate_size: int
    is_forward: bool
    itemsize: int
    sms: int
    """Those for one side."""

    @classmethod
    def of(cls, problem: RnnProblem, device: Device) -> LayerShape:
        sizes = problem.hidden, problem.gate_size
        return cls(*sizes, problem.direction == FORWARD, problem.dtype.itemsize, device.num_sms // problem.sides)

    def tile(self, config: Split) -> Tile:
        depth, m_warps = self.hidden if self.is_forward else self.gate_size, WARPS // config.k_warps
        strips = ceil_div(config.units * self.gate_size // depth, STRIP_ROWS * m_warps)
        vectors = ceil_div(depth * self.itemsize, STRIP_BYTES * config.k_warps)
        piece = ceil_div(vectors, ceil_div(vectors, config.piece))
        pair_bytes = 8 * (strips * STRIP_ROWS * m_warps + 4)  # the 4 spreads a warp's stores over all banks
        sizes = config.units, WARPS, config.k_warps, strips, vectors, piece, 16 // self.itemsize, pair_bytes
        return Tile(self.hidden, depth, padded(depth), *sizes)

    def programs(self, config: Split) -> int:
        """The size of a group."""
        return ceil_div(self.hidden, config.units)

    def fits(self, config: Split) -> bool:
        tile = self.tile(config)
        registers = 4 * (tile.STRIPS * tile.VECTORS + tile.PIECE) + 2 * tile.STRIPS
        fits_shared = 8 * config.k_warps * tile.PAIR_BYTES <= STATIC_SHARED_BYTES
        return bool(registers <= _MAX_OPERAND_REGISTERS and fits_shared and self.programs(config) <= self.sms)

    def tiles_of_group(self, config: Split, batch: int) -> int:
        return ceil_div(ceil_div(batch, STRIP_ROWS), self.sms // self.programs(config))

    def tile_microseconds(self, config: Split) -> float:
        """An H100's time for a tile: its instructions, its loads from L2, its MMAs and its sums in shared memory."""
        tile = self.tile(config)
        loaded, mmas = WARPS * tile.VECTORS * STRIP_ROWS * STRIP_BYTES, tile.STRIPS * tile.VECTORS
        return float(0.45 + loaded / 70e3 + mmas / 250 + config.k_warps * tile.PAIR_BYTES / 28e3)


@functools.lru_cache(256)
def best_splits(layer: LayerShape) -> list[Split]:
    """The best split for each number of units that fits, the best first.

    The more units a program has, the fewer programs load each row. But one that writes part of a sector is slow.
    """
    best = []
    for units in (32, 16, 24, 8) if layer.itemsize == 2 else (32, 24, 16, 8):
        pause = min(350, 100 + 15 * ceil_div(layer.hidden, units))
        splits = itertools.starmap(Split, itertools.product([units], (8, 4, 2, 1), (12, 8, 4), [pause]))
        if fitting := list(filter(layer.fits, splits)):
            best.append(min(fitting, key=layer.tile_microseconds))
    return best


def why_not_resident(problem: RnnProblem, device: Device) -> str | None:
    """Why `w_hh` cannot stay in registers, or None."""
    if reason := device.why_no_kernels():
        return reason
    if device.capability < 90:
        return f"needs an NVIDIA GPU of sm_90 or later, not {device.arch}"
    if problem.dtype.itemsize > 2 and not problem.tf32:
        return "needs fp16, bf16 or TF32"
    if problem.projection:
        return "has no projection"
    return None if best_splits(LayerShape.of(problem, device)) else "needs w_hh to fit the GPU's registers"
