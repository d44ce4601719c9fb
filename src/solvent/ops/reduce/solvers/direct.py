"""Reductions on the kernel of `kernels.reduction`, and their gradients as an element-wise kernel.

A program of the gradient takes one tile of dx (see `kernels.tile_iterator`), over which dy is broadcast. All warps do
the same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.reduction import Reduction, add_reduction, loops
from solvent.kernels.tile_iterator import TileIterator, load_tile, locate, program_work, store_tile
from solvent.kernels.tiling import ELEMENT_TILES, Loop, Space, Tile, TileGrid, TileShape
from solvent.ops.reduce.problem import EXTREMES, ReduceProblem
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.language import jit, tl

_REDUCTIONS = {
    "sum": Reduction("sum"),
    "prod": Reduction("prod"),
    "min": Reduction("min"),
    "max": Reduction("max"),
    "absmax": Reduction("max", "abs"),
    "mean": Reduction("sum", finish="mean"),
    "norm1": Reduction("sum", "abs"),
    "norm2": Reduction("sum", "square", "root"),
}


@jit
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    indices: tl.tensor,
    numbers: tl.tensor,
    dx: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    length: tl.tensor,
    OP: tl.constexpr,
) -> None:
    """Writes one tile of dx. `count` has each row's ties; for a product, its zeros, and y the product of the rest.

    `numbers` is only a view, whose offsets are the elements' indices within their rows.
    """
    work = program_work(iterator, False)
    g = load_tile(dy, views.dy, work.first, work, iterator)
    value = g if x is None else load_tile(x, views.x, work.first, work, iterator)
    result = g if y is None else load_tile(y, views.y, work.first, work, iterator)
    ties = g if count is None else load_tile(count, views.count, work.first, work, iterator)
    if OP == "mean":
        g *= 1 / tl.cast(length, iterator.ACC_DTYPE)
    elif OP == "norm2":
        g = tl.where(result == 0, 0, value * (g / result))
    elif OP == "prod":
        g *= tl.where(ties == 0, result / value, tl.where((ties == 1) & (value == 0), result, 0))
    elif indices is not None:
        number = locate(views.numbers, work.first, work, iterator)[0]
        g = tl.where(load_tile(indices, views.indices, work.first, work, iterator).to(number.dtype) == number, g, 0)
    elif count is not None:
        g = tl.where((tl.abs(value) if OP == "absmax" else value) == result, g / ties, 0)
        g = tl.where(result != result, result, g)
    if OP == "absmax" or OP == "norm1":
        g = tl.where(value > 0, g, tl.where(value < 0, -g, g * 0))
    store_tile(dx, views.dx, work.first, g, work, iterator, False)


class DirectForward(Direct[ReduceProblem]):
    def configs(self, problem: ReduceProblem, device: Device) -> Sequence[Loop]:
        return loops(problem.x, problem.dims)

    def launch(self, problem: ReduceProblem, config: Loop, launches: Launches) -> None:
        specs, reduction = {"x": problem.x, "y": problem.y}, _REDUCTIONS[problem.op]._replace(last_nan=problem.last_nan)
        if (
            problem.squares_may_leave_range
        ):  # accumulators take the widest of these types, and fp64 holds any fp32 square
            specs["y"] = replace(problem.y, dtype=torch.float64)
        add_reduction(launches, specs, problem.dims, reduction, config, old="old", indices="indices" * problem.indices)


class DirectBackward(Direct[ReduceProblem]):
    def configs(self, problem: ReduceProblem, device: Device) -> Sequence[Tile]:
        return ELEMENT_TILES

    def launch(self, problem: ReduceProblem, config: Tile, launches: Launches) -> None:
        x, op, specs = problem.x, problem.op, dict(problem.logical_specs)
        wide = TensorSpec.dense(problem.y.shape, acc_dtype(x.dtype))
        before: dict[str, Reduction] = {}
        if op == "prod":
            before = {"y": Reduction("prod", "nonzero"), "count": Reduction("sum", "zero")}
        elif op in EXTREMES and not problem.indices:
            before = {"count": Reduction("sum", "equal_abs" if op == "absmax" else "equal")}
        for name, reduction in before.items():
            launches.scratch(name, wide.dtype, wide.numel)
            specs[name] = wide
            other = "y" * (op != "prod")
            add_reduction(
                launches, {"x": x, name: wide}, problem.dims, reduction, loops(x, problem.dims)[0], other=other
            )
        if problem.indices:
            shape = [size if dim in problem.dims else 1 for dim, size in enumerate(x.shape)]
            specs["numbers"] = TensorSpec.dense(shape, x.dtype)
        order = memory_order(x.shape, x)
        kept, reduced = ([dim for dim in order if (dim in problem.dims) == group] for group in (False, True))
        space = Space(x.shape, specs, kept, reduced)
        if (
            space.is_kept_inner
            and space.vector_widths[0] > 1
            and space.kept >= (width := 32 * config.warps * space.vector_widths[0])
        ):
            # A thread takes several elements of its rows, and loads what they share once.
            grid = TileGrid(space, launches.device, TileShape(width, 2 * config.loads, 1, config.warps))
        else:
            grid = Space.of_elements(x.shape, specs, order).elements(launches.device, config)
        tensors = "dy", "x", "y", "count", "indices", "numbers", "dx"
        launches.add(reduce_gradient, grid, tensors, length=problem.length, OP=op)


SOLVERS = (DirectForward("reduce.direct.fwd", FORWARD), DirectBackward("reduce.direct.bwd", BACKWARD))
