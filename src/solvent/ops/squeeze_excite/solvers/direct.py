"""Squeeze-and-excite's kernel solvers: one pass over x for each stage, and small launches that add up sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import promised
from solvent.kernels.tiling import Loop, Space, TileGrid, TileShape, default_first
from solvent.ops.squeeze_excite.problem import SQUEEZE, SqueezeExciteProblem
from solvent.ops.squeeze_excite.solvers import kernels
from solvent.runtime.device import Device

_VIEWED = ("x", "dy", "y", "residual", "dx", "dresidual", "mean")
_READ_BY_PIXELS = (*_VIEWED, "invstd", "scale", "bias")
_SMALL_IMAGE = 64
_SAMPLES_TILE = TileShape(kept=8, reduced=64, unroll=1, warps=4)


def _tensors(kernel: Any, without: Sequence[str] = ()) -> list[str | None]:
    """Each of the kernel's tensor parameters gets the tensor of its own name."""
    return [None if name in without else name for name in itertools.takewhile("iterator".__ne__, kernel.arg_names)]


def _add_summing(launches: Launches, kernel: Any, grid: TileGrid, count: int, **constants: Any) -> None:
    """Adds a kernel that has `count` sums for each row, and where programs share rows, the launch that joins them."""
    rows = grid.space.kept
    launches.scratch("partials", grid.space.acc_dtype, count * grid.splits * rows * (grid.splits > 1))
    launches.add(kernel, grid, _tensors(kernel), **constants)
    if grid.splits > 1:
        lanes = 4 if grid.splits <= 16 else 32 if grid.splits <= 128 else 256
        joining = TileGrid(grid.space, launches.device, TileShape(512 // lanes, lanes, 1, 4), grid.splits)
        joining.programs = joining.kept_tiles
        launches.add(kernel, joining, _tensors(kernel, _READ_BY_PIXELS), **constants)


def _add_sum_over_samples(launches: Launches, problem: SqueezeExciteProblem) -> None:
    shape = problem.x.shape[:2]
    space = Space(shape, {"dpooled": TensorSpec.dense(shape, problem.dtype)}, [1], [0])
    space.without_vectors()
    launches.scratch("totals", space.acc_dtype, 2 * shape[1])
    grid = TileGrid(space, launches.device, _SAMPLES_TILE, splits=1)
    launches.add(kernels.sum_samples, grid, _tensors(kernels.sum_samples), pixels=problem.pixels)


class DirectSqueezeExcite(Direct[SqueezeExciteProblem]):
    def configs(self, problem: SqueezeExciteProblem, device: Device) -> Sequence[Loop]:
        """Sums across warps take much of the time in small images, which therefore get one warp a program."""
        is_small = problem.pixels <= _SMALL_IMAGE and not problem.y.is_channels_first
        return default_first((Loop(2, 2, 8, 3), Loop(1, 2, 16, 4), Loop(2, 4, 8, 1)), int(is_small))

    def search_space(self, problem: SqueezeExciteProblem, device: Device) -> Iterable[Loop]:
        sizes = itertools.product((1, 2, 4), (1, 2, 4), (3, 5))
        return [Loop(warps, loads, 16 // warps, stages) for warps, loads, stages in sizes]

    def launch(self, problem: SqueezeExciteProblem, config: Loop, launches: Launches) -> None:
        specs = {name: spec for name in _VIEWED if (spec := problem.logical_specs.get(name))}
        space = Space(problem.x.shape, specs, (0, 1), problem.image_dims)
        grid, first = space.looping(launches.device, config), {"activation": kind(problem.activation)}
        both = first | {"output_activation": kind(problem.output_activation)}
        if problem.direction == FORWARD and problem.stage == SQUEEZE:
            _add_summing(launches, kernels.squeeze, grid, 1, **first)
        elif problem.direction == FORWARD:
            launches.add(kernels.excite, grid, _tensors(kernels.excite), **both)
        elif problem.stage != SQUEEZE:
            _add_summing(launches, kernels.excite_gradients, grid, problem.blocks, **both, BLOCKS=problem.blocks)
        else:
            if problem.normalizes:
                _add_sum_over_samples(launches, problem)
            samples, channels = problem.x.shape[:2]
            sizes = {"samples": samples, "channels": promised(channels, 4)}
            launches.add(kernels.squeeze_gradients, grid, _tensors(kernels.squeeze_gradients), **first, **sizes)


SOLVERS = (
    DirectSqueezeExcite("squeeze_excite.direct.fwd", FORWARD),
    DirectSqueezeExcite("squeeze_excite.direct.bwd", BACKWARD),
)
