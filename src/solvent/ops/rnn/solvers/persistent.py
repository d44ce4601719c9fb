"""The solvers that run a layer's loop over time in one persistent kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Launches
from solvent.framework.named_problem import Given
from solvent.ops.rnn.problem import BACKWARD, FORWARD, RnnProblem, padded
from solvent.ops.rnn.solvers import cells
from solvent.ops.rnn.solvers.instructions import STRIP_BYTES, STRIP_ROWS
from solvent.ops.rnn.solvers.layer import Recurrence, Steps, is_wide, listed
from solvent.ops.rnn.solvers.persistent_kernel import Tile, rnn_persistent
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.launch import Fixed

_MAX_OPERAND_REGISTERS = 200
_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Split(Config):
    units: int
    """The hidden units of a program."""
    warps: int
    k_warps: int
    """The warps that divide K. The rest of the factor divides M."""
    piece: int
    """The most vectors of 16 bytes that a thread loads at once."""
    pause: int = 0


def _tile(problem: RnnProblem, config: Split) -> Tile:
    size, is_forward = problem.dtype.itemsize, problem.direction == FORWARD
    depth = problem.hidden if is_forward else problem.gate_size
    m_warps, rows = config.warps // config.k_warps, config.units * (problem.gate_size // depth)
    strips, vectors = ceil_div(rows, STRIP_ROWS * m_warps), ceil_div(depth * size, STRIP_BYTES * config.k_warps)
    piece = ceil_div(vectors, ceil_div(vectors, config.piece))
    pair_bytes = 8 * (strips * STRIP_ROWS * m_warps + 4)  # the 4 spreads a warp's stores over all banks
    sizes = config.units, config.warps, config.k_warps, strips, vectors, piece, 16 // size, pair_bytes
    return Tile(problem.hidden, depth, padded(depth), *sizes)


def _groups(problem: RnnProblem, device: Device, config: Split) -> int:
    """The fewest groups on each side with which none has more tiles than it must."""
    room = device.num_sms // (problem.sides * ceil_div(problem.hidden, config.units))
    tiles = ceil_div(problem.batch, STRIP_ROWS)
    return room and ceil_div(tiles, ceil_div(tiles, room))


def _fits(problem: RnnProblem, device: Device, config: Split) -> bool:
    tile = _tile(problem, config)
    registers = 4 * (tile.STRIPS * tile.VECTORS + tile.PIECE) + 2 * tile.STRIPS
    fits_shared = 8 * config.k_warps * tile.PAIR_BYTES <= _STATIC_SHARED_BYTES
    return registers <= _MAX_OPERAND_REGISTERS and fits_shared and _groups(problem, device, config) > 0


def _tile_cycles(problem: RnnProblem, config: Split) -> float:
    """The cycles that a tile's loads from L2, its MMAs and its sums in shared memory take, one after another."""
    tile = _tile(problem, config)
    loads, products = config.warps * tile.VECTORS * STRIP_ROWS * STRIP_BYTES / 45, 7 * tile.STRIPS * tile.VECTORS
    return float(loads + products + config.k_warps * tile.PAIR_BYTES / 16)


def _splits(problem: RnnProblem, device: Device) -> list[Split]:
    """The best split for each number of units that fits, the most first. The batch has no part in the order.

    The more units a program has, the fewer load each row. A program that writes only part of a sector is slow.
    """
    best = []
    for units in (32, 16, 24, 8) if problem.dtype.itemsize == 2 else (32, 24, 16, 8):
        splits = [Split(units, 8, k_warps, piece, 300) for k_warps in (8, 4, 2, 1) for piece in (12, 8, 4)]
        if fitting := [split for split in splits if _fits(problem, device, split)]:
            best.append(min(fitting, key=lambda split: _tile_cycles(problem, split)))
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
        return _splits(problem, device)[:2]

    def search_space(self, problem: RnnProblem, device: Device) -> Iterable[Split]:
        sizes = itertools.product(
            (32, 24, 16, 8), (8, 4), (8, 4, 2, 1), (2, 4, 6, 8, 12, 16), (0, 100, 200, 300, 400, 500, 700)
        )
        space = itertools.starmap(Split, sizes)
        return [c for c in space if c.k_warps <= c.warps and c.units <= 4 * c.warps and _fits(problem, device, c)]

    def preference(self, problem: RnnProblem, device: Device) -> float:
        return 0.9

    def loop(self, problem: RnnProblem, device: Device, config: Split) -> Steps:
        launches, tile, groups = Launches(problem, device), _tile(problem, config), _groups(problem, device, config)
        if count := cells.state_elements(problem):
            launches.scratch("state", torch.float32, count)
        names = cells.Tensors.names(problem)
        launches.launch(
            rnn_persistent,
            problem.sides * groups * ceil_div(problem.hidden, config.units),
            [names, *(cells.of_both_sides(problem, name) for name in ("w_hh", "b_ih", "b_hh"))],
            {
                "sizes": cells.Sizes.of(problem),
                "groups": groups,
                "pause": config.pause,
                "cell": cells.Cell.of(problem),
                "tile": Tile(*map(Fixed, tile)),
            },
            wide=is_wide(problem),
            warps=config.warps,
            cooperative=True,
        )
        loop, integers = listed(problem, launches), torch.int16 if problem.dtype.itemsize == 2 else torch.int32

        def run(given: Given, workspace: Any) -> None:
            given[names.exchanged].view(integers)[..., : tile.DEPTH].fill_(-1)
            loop.run(given, workspace)

        return loop._replace(run=run)


SOLVERS = (Persistent("rnn.persistent.fwd", FORWARD), Persistent("rnn.persistent.bwd", BACKWARD))
