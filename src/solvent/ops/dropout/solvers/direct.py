"""Dropout as one element-wise kernel for both directions: one tile for each program (see `kernels.tile_iterator`).

The mask is not stored. Each element takes its Philox word from the seed and its offset in the result. All warps do the
same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.tile_iterator import TileIterator, load_tile, locate, program_work
from solvent.kernels.tiling import ELEMENT_TILES, Space, Tile
from solvent.ops.dropout.problem import DropoutProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import program_index
from solvent.runtime.language import jit, tl


@jit
def _philox(seed: tl.tensor, counter: tl.tensor, INDEX_64: tl.constexpr) -> tl.tuple:
    zero = tl.zeros(counter.shape, tl.uint32)
    return tl.philox(
        tl.load(seed), counter.to(tl.uint32), (counter >> 32).to(tl.uint32) if INDEX_64 else zero, zero, zero
    )


@jit
def drop_elements(
    x: tl.tensor,
    seed: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    p: tl.tensor,
    scale: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    work = program_work(iterator, False)
    value = load_tile(x, views.x, work.first, work, iterator)
    offsets, exists = locate(views.y, work.first, work, iterator)
    if mask is None:
        if iterator.REDUCED == 1:  # the tile is contiguous in y, so the generator runs once for four elements
            counter = program_index(iterator.INDEX_64) * (iterator.KEPT // 4) + tl.arange(0, iterator.KEPT // 4)
            a, b, c, d = _philox(seed, counter, iterator.INDEX_64)
            bits = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (1, iterator.KEPT))
        else:
            a, b, c, d = _philox(seed, offsets >> 2, iterator.INDEX_64)
            is_even = (offsets & 1) == 0
            bits = tl.where((offsets & 2) == 0, tl.where(is_even, a, b), tl.where(is_even, c, d))
        keeps = bits >= (tl.full((), p, tl.float64) * 4294967296.0).to(tl.int64).to(tl.uint32)
    else:
        keeps = tl.load(mask + offsets, exists, 0) != 0
    value *= tl.where(keeps, tl.full((), scale, iterator.ACC_DTYPE), 0)
    tl.store(y + offsets, value.to(y.dtype.element_ty), exists)


class DirectDropout(Direct[DropoutProblem]):
    def configs(self, problem: DropoutProblem, device: Device) -> Sequence[Tile]:
        return ELEMENT_TILES

    def launch(self, problem: DropoutProblem, config: Tile, launches: Launches) -> None:
        source, result = ("x", "y") if problem.direction == FORWARD else ("dy", "dx")
        specs = {name: problem.logical_specs[name] for name in (source, result)}
        space = Space.of_elements(problem.logical_shape, specs, memory_order(problem.logical_shape, problem.y))
        launches.add(
            drop_elements, space.elements(launches.device, config), (source, "seed", "mask", result), ("p", "scale")
        )


SOLVERS = (DirectDropout("dropout.direct.fwd", FORWARD), DirectDropout("dropout.direct.bwd", BACKWARD))
