"""The launches of layer, RMS and group norm.

If whole rows fit a program's registers, one launch reads x once. Longer rows and groups of channels take three: partial
sums for each row, their combination into a few terms, and an element-wise pass. That pass runs backwards, to start
with the data still in L2.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.tiling import ELEMENT_TILES, Loop, Space, Tile, TileGrid, TileShape, default_first
from solvent.ops.norm.problem import SUMS, NormProblem
from solvent.ops.norm.solvers.backward import combine_sums, differentiate_rows, sum_parameters, sum_rows
from solvent.ops.norm.solvers.forward import add_residual, combine_moments, measure_rows, normalize_rows
from solvent.ops.norm.solvers.parameters import NormArguments
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed

_MAX_IN_REGISTERS = {FORWARD: 16384, BACKWARD: 8192}
_STREAMING = Tile(4, 2)
_FORWARD_LOOPS = Loop(1, 4, 4, 3), Loop(4, 4, 4, 3), Loop(4, 8, 4, 1)
_APPLYING = Loop(4, 4, 1, 1), Loop(4, 2, 1, 1), Loop(4, 8, 1, 1)
_BACKWARD_LOOPS = Loop(1, 4, 8, 3), Loop(4, 4, 2, 3), Loop(4, 2, 4, 3), Loop(4, 1, 6, 3)


def _space(problem: NormProblem, *names: str) -> Space:
    specs = problem.named_inputs | problem.named_outputs
    dims, split = range(len(problem.x.shape)), len(problem.batch_dims)
    return Space(problem.x.shape, {name: specs[name] for name in names if name in specs}, dims[:split], dims[split:])


def _parameter_count(problem: NormProblem) -> int:
    if not problem.groups:
        return problem.length
    return problem.x.shape[1] * (problem.x.shape[0] if problem.per_sample else 1)


def _norm(problem: NormProblem) -> NormArguments:
    members, period = (problem.logical_shape[2], _parameter_count(problem)) if problem.groups else (1, 1)
    groups = problem.x.numel // problem.length
    flags = not problem.groups, problem.rms, problem.clamped
    return NormArguments(divisor(members), divisor(period), groups, *map(Fixed, flags))


def _whole(problem: NormProblem, space: Space, config: Loop) -> TileShape | None:
    if space.reduced != problem.length or problem.given or problem.statistics_only:
        return None
    return space.whole(config, _MAX_IN_REGISTERS[problem.direction], not problem.groups)


def _suits_one_warp(problem: NormProblem, space: Space) -> bool:
    """Whether one warp should take a row, so that neither its sums nor the parameters' gradients need a barrier."""
    return not problem.groups and not space.is_kept_inner and 128 <= problem.length * space.dtype.itemsize <= 3072


class DirectForward(Direct[NormProblem]):
    def configs(self, problem: NormProblem, device: Device) -> Sequence[Loop]:
        if problem.given:
            return _APPLYING
        space = _space(problem, "x", "y")
        if _suits_one_warp(problem, space):
            return default_first(_FORWARD_LOOPS, 0)
        if space.is_kept_inner and not problem.groups:  # fewer lanes share a pixel's channels, and its sums
            return default_first(_FORWARD_LOOPS, 2)
        return default_first(
            _FORWARD_LOOPS, 1 if space.is_kept_inner or _whole(problem, space, _FORWARD_LOOPS[1]) else 2
        )

    def launch(self, problem: NormProblem, config: Loop, launches: Launches) -> None:
        space, device, norm = _space(problem, "x", "residual", "shortcut", "y", "sum"), launches.device, _norm(problem)
        more = {"norm": norm, "activation": kind(problem.activation), "GIVEN": problem.given}
        if whole := space.streaming(config) if problem.given else _whole(problem, space, config):
            tensors = "x", "residual", "weight", "bias", "", "shortcut", "y", "sum", "mean", "invstd"
            launches.add(normalize_rows, TileGrid(space, device, whole), tensors, ("eps",), **more)
            return
        x = "sum" if problem.residual else "x"
        if problem.residual:
            specs = {name: problem.logical_specs[name] for name in ("x", "residual", "sum")}
            flat = Space.of_elements(problem.logical_shape, specs, range(len(problem.logical_shape)))
            launches.add(add_residual, flat.elements(device, ELEMENT_TILES[0]), tuple(specs))
        first, space = _space(problem, x).looping(device, config), _space(problem, x, "shortcut", "y")
        launches.scratch("partials", space.acc_dtype, 3 * first.splits * space.kept)
        if not problem.statistics_only:
            launches.scratch("terms", space.acc_dtype, 3 * space.kept)
        launches.add(measure_rows, first, (x, "partials"))
        second = first.for_partials(device, norm.groups, first.splits * norm.members.value)
        launches.add(
            combine_moments, second, ("partials", "weight", "bias", "mean", "invstd", "terms"), ("eps",), norm=norm
        )
        if problem.statistics_only:
            return
        tensors = x, "", "weight", "bias", "terms", "shortcut", "y", "", "", ""
        launches.add(normalize_rows, TileGrid(space, device, space.streaming(_STREAMING)), tensors, ("eps",), **more)


class DirectBackward(Direct[NormProblem]):
    def configs(self, problem: NormProblem, device: Device) -> Sequence[Loop]:
        space = _space(problem, "x", "dy", "dx")
        if _suits_one_warp(problem, space):
            return default_first(_BACKWARD_LOOPS, 0)
        fits_registers = _whole(problem, space, _BACKWARD_LOOPS[1])
        return default_first(_BACKWARD_LOOPS, 1 if fits_registers and not space.is_kept_inner else 2)

    def launch(self, problem: NormProblem, config: Loop, launches: Launches) -> None:
        space, device, norm = _space(problem, "x", "dy", "residual", "dx"), launches.device, _norm(problem)
        more, wanted = {"norm": norm, "activation": kind(problem.activation)}, list(problem.named_outputs)[1:]
        whole, rows = _whole(problem, space, config), space.kept // norm.period.value
        sums = list(SUMS) if problem.given else [f"{name} partials" for name in SUMS]
        if not whole:
            first, parameters = _space(problem, "x", "dy").looping(device, config), ("weight", "bias", "mean", "invstd")
            if problem.given:
                first = TileGrid(first.space, device, first.tiling, splits=1)
            else:
                for name in sums:
                    launches.scratch(name, space.acc_dtype, first.splits * space.kept)
                launches.add(sum_rows, first, ("x", "dy", *parameters, *sums), **more)
            if problem.statistics_only:
                _add_totals(launches, sums, SUMS, TensorSpec.dense((first.splits, space.kept), space.acc_dtype))
                return
            rows *= first.splits
            launches.scratch("terms", space.acc_dtype, 5 * space.kept)
            second = first.for_partials(device, norm.groups, first.splits * norm.members.value)
            launches.add(combine_sums, second, (*sums, *parameters, "terms"), ("eps",), norm=norm)

        tiling = whole or space.streaming(_STREAMING)
        grid = TileGrid(space, device, tiling)
        if wanted and not problem.groups:  # few programs, as each leaves a row of partial sums
            limit = max(1, config.ctas_per_sm * device.num_sms * config.warps // tiling.warps // grid.splits)
            rows = ceil_div(grid.kept_tiles, ceil_div(grid.kept_tiles, limit))
            grid = TileGrid(space, device, tiling, stages=space.stages(device, tiling, config), kept_tiles=rows)
        width = _parameter_count(problem)
        partials = own = [f"{name} partials" * (name in wanted) for name in ("dbias", "dweight")]
        if problem.groups and not whole:  # the first launch has made them
            partials, own = sums, ["", ""]
        for name in filter(None, own):
            launches.scratch(name, space.acc_dtype, rows * width)
        tensors = "x", "dy", "residual", "weight", "bias", "mean", "invstd", "terms", "dx", *own
        launches.add(differentiate_rows, grid, tensors, ("eps",), **more)
        if wanted:
            _add_totals(launches, partials, ("dbias", "dweight"), TensorSpec.dense((rows, width), space.acc_dtype))


def totals_grid(device: Device, names: Sequence[str], spec: TensorSpec) -> TileGrid:
    """The grid of a launch that adds up partial sums along their first dimension."""
    tiling = TileShape(8, 128, 4, 8) if spec.shape[0] > 64 else TileShape(128, 4, 4, 4)
    space = Space(spec.shape, dict.fromkeys(filter(None, names), spec), range(1, len(spec.shape)), [0])
    return TileGrid(space, device, tiling, splits=1)


def _add_totals(launches: Launches, partials: Sequence[str], totals: Sequence[str], spec: TensorSpec) -> None:
    launches.add(sum_parameters, totals_grid(launches.device, partials, spec), (*partials, *totals))


SOLVERS = (DirectForward("norm.direct.fwd", FORWARD), DirectBackward("norm.direct.bwd", BACKWARD))
