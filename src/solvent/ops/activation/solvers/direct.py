"""Activations as element-wise kernels: one tile for each program (see `kernels.tile_iterator`).

PReLU's backward kernel takes each slope's elements as a row, and loops over its split of them. It writes dx and a
partial sum of the slope's gradient, which the shared reduction adds up.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.activations.kernels import ActivationKind, activate, activation_gradient, kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.channel_io import load_vector, store_partials
from solvent.kernels.reduction import PARTIALS_LOOP, Reduction, add_reduction
from solvent.kernels.tile_iterator import TileIterator, load_tile, load_tiles, program_work, step_stride, store_tile
from solvent.kernels.tiling import ELEMENT_TILES, Loop, Space, Tile
from solvent.ops.activation.problem import ActivationProblem
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl


@jit
def activate_elements(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, iterator: TileIterator, views: tl.tuple, activation: ActivationKind
) -> None:
    work = program_work(iterator, False)
    z = load_tile(x, views.x, work.first, work, iterator)
    if weight is None:
        z = activate(z, activation)
    else:
        z *= tl.where(z > 0, 1, load_tile(weight, views.weight, work.first, work, iterator))
    store_tile(y, views.y, work.first, z, work, iterator, False)


@jit
def activation_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    activation: ActivationKind,
    FROM_RESULT: tl.constexpr,
) -> None:
    work = program_work(iterator, False)
    z, g = load_tile(x, views.x, work.first, work, iterator), load_tile(dy, views.dy, work.first, work, iterator)
    if FROM_RESULT:
        g *= z * (1 - z) if activation.NAME == "sigmoid" else 1 - z * z
    else:
        g = activation_gradient(z, g, activation)
    store_tile(dx, views.dx, work.first, g, work, iterator, False)


@jit
def prelu_gradients(
    x: tl.tensor,
    dy: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
) -> None:
    work = program_work(iterator, False)
    slope, total = (
        load_vector(weight, 0.0, work, iterator),
        tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE),
    )
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        xs, dys = (
            load_tiles(x, views.x, start, work, iterator, False),
            load_tiles(dy, views.dy, start, work, iterator, False),
        )
        for u in tl.static_range(iterator.UNROLL):
            z, g = xs[u].to(iterator.ACC_DTYPE), dys[u].to(iterator.ACC_DTYPE)
            total += tl.where(z > 0, 0, z * g)
            store_tile(dx, views.dx, start + u * iterator.REDUCED, tl.where(z > 0, g, g * slope), work, iterator, False)
    store_partials(partials, (tl.sum(total, 0),), work, iterator)


class DirectActivation(Direct[ActivationProblem]):
    def configs(self, problem: ActivationProblem, device: Device) -> Sequence[Tile]:
        if problem.slopes and problem.direction == BACKWARD:
            return Loop(4, 2, ctas_per_sm=16, stages=1), Loop(8, 4, ctas_per_sm=4, stages=1)
        return ELEMENT_TILES

    def launch(self, problem: ActivationProblem, config: Loop, launches: Launches) -> None:
        shape, specs, device = problem.logical_shape, problem.logical_specs, launches.device
        order = memory_order(shape, problem.x)
        if problem.slopes and problem.direction == BACKWARD:
            reduced = [dim for dim in order if dim != 1 or problem.slopes == 1]
            space = Space(shape, {name: specs[name] for name in ("x", "dy", "dx")}, [1] * (problem.slopes > 1), reduced)
            grid = space.looping(device, config)
            launches.scratch("partials", space.acc_dtype, grid.splits * problem.slopes)
            launches.add(prelu_gradients, grid, ("x", "dy", "weight", "dx", "partials"))
            partials = TensorSpec.dense((grid.splits, problem.slopes), space.acc_dtype)
            specs = {"partials": partials, "dweight": TensorSpec.dense((1, problem.slopes), problem.x.dtype)}
            add_reduction(launches, specs, (0,), Reduction("sum"), PARTIALS_LOOP)
            return
        grid, activation = Space.of_elements(shape, specs, order).elements(device, config), kind(problem.function)
        if problem.direction == FORWARD:
            launches.add(
                activate_elements, grid, ("x", "weight", "x" if problem.inplace else "y"), activation=activation
            )
        else:
            launches.add(
                activation_gradients, grid, ("x", "dy", "dx"), activation=activation, FROM_RESULT=problem.from_result
            )


SOLVERS = (DirectActivation("activation.direct.fwd", FORWARD), DirectActivation("activation.direct.bwd", BACKWARD))
