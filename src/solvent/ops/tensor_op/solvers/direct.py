"""Tensor operations and transforms as element-wise kernels: one tile for each program (see `kernels.tile_iterator`).

All warps do the same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.rounding import rounded_for
from solvent.kernels.tile_iterator import TensorAccess, TileIterator, WorkTile, load_tile, program_work, store_tile
from solvent.kernels.tiling import ELEMENT_TILES, Space, Tile
from solvent.ops.tensor_op.problem import TensorOpProblem
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl


@jit
def _operand(
    tensor: tl.tensor,
    view: TensorAccess,
    factor: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    SCALED: tl.constexpr,
) -> tl.tensor:
    if tensor is None:
        value = tl.full((iterator.REDUCED, iterator.KEPT), 1, iterator.ACC_DTYPE)
    else:
        value = load_tile(tensor, view, work.first, work, iterator)
    if SCALED:
        value *= tl.full((), factor, iterator.ACC_DTYPE)
    return value


@jit
def combine_elements(
    x: tl.tensor,
    other: tl.tensor,
    old: tl.tensor,
    y: tl.tensor,
    alpha1: tl.tensor,
    alpha2: tl.tensor,
    beta: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    OP: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    work = program_work(iterator, False)
    a, b = (
        _operand(x, views.x, alpha1, work, iterator, SCALED),
        _operand(other, views.other, alpha2, work, iterator, SCALED),
    )
    if OP == "add":
        a += b
    elif OP == "mul":
        a *= b
    elif OP == "min":
        a = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif OP == "max":
        a = tl.maximum(a, b, tl.PropagateNan.ALL)
    elif OP == "set":
        a = b
    if old is not None:
        a += _operand(old, views.old, beta, work, iterator, SCALED)
    store_tile(y, views.y, work.first, rounded_for(y, a), work, iterator, False)


@jit
def choose_gradients(
    x: tl.tensor,
    other: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    dother: tl.tensor,
    alpha1: tl.tensor,
    alpha2: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    OP: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    work = program_work(iterator, False)
    a, b = (
        _operand(x, views.x, alpha1, work, iterator, SCALED),
        _operand(other, views.other, alpha2, work, iterator, SCALED),
    )
    if OP == "min":
        a, b = b, a
    g = load_tile(dy, views.dy, work.first, work, iterator) * tl.where(a == b, 0.5, 1.0)
    first = tl.where(a < b, 0, g) * _operand(None, None, alpha1, work, iterator, SCALED)
    store_tile(dx, views.dx, work.first, first, work, iterator, False)
    if dother is not None:
        second = tl.where(a > b, 0, g) * _operand(None, None, alpha2, work, iterator, SCALED)
        store_tile(dother, views.dother, work.first, second, work, iterator, False)


class DirectTensorOp(Direct[TensorOpProblem]):
    def configs(self, problem: TensorOpProblem, device: Device) -> Sequence[Tile]:
        return ELEMENT_TILES

    def launch(self, problem: TensorOpProblem, config: Tile, launches: Launches) -> None:
        space = Space.of_elements(
            problem.logical_shape, problem.logical_specs, memory_order(problem.logical_shape, problem.y)
        )
        grid, constants = space.elements(launches.device, config), {"OP": problem.op, "SCALED": problem.scaled}
        if problem.direction == FORWARD:
            tensors = "x" * (problem.op != "set"), "other", "old", "y"
            launches.add(combine_elements, grid, tensors, ("alpha1", "alpha2", "beta"), **constants)
        else:
            launches.add(
                choose_gradients, grid, ("x", "other", "dy", "dx", "dother"), ("alpha1", "alpha2"), **constants
            )


SOLVERS = (DirectTensorOp("tensor_op.direct.fwd", FORWARD), DirectTensorOp("tensor_op.direct.bwd", BACKWARD))
