"""The solvers that run a layer's loop over time in one persistent kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Launches
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import BACKWARD, FORWARD, RnnProblem, padded
from solvent.ops.rnn.solvers import cells, stepping
from solvent.ops.rnn.solvers.instructions import STRIP_BYTES, STRIP_ROWS
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, is_wide
from solvent.ops.rnn.solvers.persistent_kernel import Tile, rnn_persistent
from solvent.runtime.blas import Matrix
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.launch import Fixed

_WARPS = 8
_MAX_OPERAND_REGISTERS = 200
"""Of a thread's 255. The others hold addresses and the cell's values."""
_STATIC_SHARED_BYTES = 48 * 1024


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


class _Layer(NamedTuple):
    """All that decides the kernel's tiles. The length and the batch are no part of it."""

    hidden: int
    gate_size: int
    is_forward: bool
    itemsize: int
    sms: int
    """Those for one side."""

    @classmethod
    def of(cls, problem: RnnProblem, device: Device) -> _Layer:
        sizes = problem.hidden, problem.gate_size
        return cls(*sizes, problem.direction == FORWARD, problem.dtype.itemsize, device.num_sms // problem.sides)

    def tile(self, config: Split) -> Tile:
        depth, m_warps = self.hidden if self.is_forward else self.gate_size, _WARPS // config.k_warps
        strips = ceil_div(config.units * self.gate_size // depth, STRIP_ROWS * m_warps)
        vectors = ceil_div(depth * self.itemsize, STRIP_BYTES * config.k_warps)
        piece = ceil_div(vectors, ceil_div(vectors, config.piece))
        pair_bytes = 8 * (strips * STRIP_ROWS * m_warps + 4)  # the 4 spreads a warp's stores over all banks
        sizes = config.units, _WARPS, config.k_warps, strips, vectors, piece, 16 // self.itemsize, pair_bytes
        return Tile(self.hidden, depth, padded(depth), *sizes)

    def programs(self, config: Split) -> int:
        """The size of a group."""
        return ceil_div(self.hidden, config.units)

    def fits(self, config: Split) -> bool:
        tile = self.tile(config)
        registers = 4 * (tile.STRIPS * tile.VECTORS + tile.PIECE) + 2 * tile.STRIPS
        fits_shared = 8 * config.k_warps * tile.PAIR_BYTES <= _STATIC_SHARED_BYTES
        return bool(registers <= _MAX_OPERAND_REGISTERS and fits_shared and self.programs(config) <= self.sms)

    def tiles_of_group(self, config: Split, batch: int) -> int:
        return ceil_div(ceil_div(batch, STRIP_ROWS), self.sms // self.programs(config))

    def tile_microseconds(self, config: Split) -> float:
        """An H100's time for a tile: its instructions, its loads from L2, its MMAs and its sums in shared memory."""
        tile = self.tile(config)
        loaded, mmas = _WARPS * tile.VECTORS * STRIP_ROWS * STRIP_BYTES, tile.STRIPS * tile.VECTORS
        return float(0.45 + loaded / 70e3 + mmas / 250 + config.k_warps * tile.PAIR_BYTES / 28e3)


@functools.lru_cache(256)
def _splits(layer: _Layer) -> list[Split]:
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


class Persistent(Recurrence):
    def refusal(self, problem: RnnProblem, device: Device) -> str | None:
        if reason := device.why_no_kernels():
            return reason
        if device.capability < 90:
            return f"needs an NVIDIA GPU of sm_90 or later, not {device.arch}"
        if problem.dtype.itemsize > 2 and not problem.tf32:
            return "needs fp16, bf16 or TF32"
        if problem.projection:
            return "has no projection"
        return None if self.configs(problem, device) else "needs w_hh to fit the GPU's registers"

    def configs(self, problem: RnnProblem, device: Device) -> list[Split]:
        return _splits(_Layer.of(problem, device))[:2]

    def search_space(self, problem: RnnProblem, device: Device) -> Iterable[Split]:
        splits = _splits(_Layer.of(problem, device))
        return [replace(split, pause=pause) for split in splits for pause in (100, 200, 350, 500)]

    def preference(self, problem: RnnProblem, device: Device) -> float:
        """A large batch of a large layer is quicker in GEMMs, whose tiles load less for each product."""
        layer = _Layer.of(problem, device)
        config = _splits(layer)[0]
        microseconds = layer.tiles_of_group(config, problem.batch) * layer.tile_microseconds(config)
        return 0.9 if microseconds < stepping.step_microseconds(problem) else 0.5

    def loop(self, problem: RnnProblem, device: Device, config: Split) -> Steps:
        launches, layer, names = Launches(problem, device), _Layer.of(problem, device), cells.Tensors.names(problem)
        tile, groups = (
            layer.tile(config),
            ceil_div(problem.batch, STRIP_ROWS * layer.tiles_of_group(config, problem.batch)),
        )
        exchanged = Matrix(problem.sides * problem.rows, tile.DEPTH, tile.PITCH)
        if layer.is_forward:
            launches.scratch(names.exchanged, problem.dtype, exchanged.rows * exchanged.pitch)
        if count := cells.state_elements(problem):
            launches.scratch("state", torch.float32, count)
        launches.launch(
            rnn_persistent,
            problem.sides * groups * layer.programs(config),
            [names, *(cells.of_both_sides(problem, name) for name in ("w_hh", "b_ih", "b_hh"))],
            {
                "sizes": cells.Sizes.of(problem),
                "groups": groups,
                "pause": config.pause,
                "cell": cells.Cell.of(problem),
                "tile": Tile(*map(Fixed, tile)),
            },
            wide=is_wide(problem),
            warps=_WARPS,
            cooperative=True,
        )
        integers = torch.int16 if layer.itemsize == 2 else torch.int32

        def mark_as_unwritten(given: Given, workspace: Any) -> None:
            """In `fwd` the exchanged rows are the start of the workspace, and their padding is not yet zero."""
            memory = given.get(names.exchanged, workspace).view(integers)
            exchanged.of(memory).fill_(-1)
            if layer.is_forward and tile.PITCH > tile.DEPTH:
                exchanged._replace(columns=tile.PITCH - tile.DEPTH, offset=tile.DEPTH).of(memory).zero_()

        return Steps.of(problem, launches).between([mark_as_unwritten], [])


SOLVERS = (Persistent("rnn.persistent.fwd", FORWARD), Persistent("rnn.persistent.bwd", BACKWARD))
