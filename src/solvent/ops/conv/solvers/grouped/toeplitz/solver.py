"""The solvers for large depthwise filters on Hopper's tensor cores."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from solvent.core.solver import Config
from solvent.errors import NotApplicableError
from solvent.framework.kernel_solver import Direct, Launches, View
from solvent.kernels import sm90
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS_GRADIENT, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.non_finite import operands_of
from solvent.ops.conv.solvers.common.split_k import add_bias_reduction, add_reduction, weight_dims
from solvent.ops.conv.solvers.epilogue import epilogue_arguments, epilogue_names
from solvent.ops.conv.solvers.grouped.toeplitz import costs
from solvent.ops.conv.solvers.grouped.toeplitz.fprop_dgrad_kernel import Weights, toeplitz_fprop_dgrad
from solvent.ops.conv.solvers.grouped.toeplitz.planes import Grid, Image
from solvent.ops.conv.solvers.grouped.toeplitz.tiling import (
    Layer,
    Tiling,
    ToeplitzConfig,
    fitting_configs,
    image_of,
    reaches_source,
    tiling_of,
)
from solvent.ops.conv.solvers.grouped.toeplitz.wgrad_kernel import toeplitz_wgrad
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Fixed, Pointer, map_leaves

_FEWEST_TAPS, _FEWEST_PREFERRED_TAPS, _WIDEST_SMALL_FILTER = 7, 25, 9
_CONFIGS_IN_FIND, _CONFIGS_IN_TUNING = 2, 4


def _fixed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return map_leaves(Fixed, values)


def _image(problem: ConvProblem, tiling: Tiling, name: str) -> Image:
    image = tiling.image(problem, name)
    return image._replace(column_stride=Fixed(image.column_stride))


def _options(tiling: Tiling, grid: Grid, device: Device) -> dict[str, Any]:
    sizes = {"warps": tiling.config.warps, "registers": tiling.register_limit(device)}
    return sizes | {"reserved_bytes": tiling.shared_bytes(grid.steps), "overlaps": True}


def _arguments(tiling: Tiling, grid: Grid) -> dict[str, Any]:
    config = tiling.config
    return {"grid": grid, "window": _fixed(tiling.window), "CHANNELS": config.channels, "WARPS": config.warps}


def _add_fprop_dgrad(launches: Launches, problem: ConvProblem, tiling: Tiling) -> None:
    grid, segments = tiling.grid(problem, launches.device)
    w = image_of(problem.w)
    weights = Weights(0, w.image_stride, w.row_stride, w.column_stride)
    if problem.direction == BACKWARD_DATA:
        last = (w.height - 1) * w.row_stride + (w.width - 1) * w.column_stride
        weights = Weights(last, w.image_stride, -w.row_stride, -w.column_stride)
    source_name, _, out_name = operands.operand_names(problem)
    launches.launch(
        toeplitz_fprop_dgrad,
        grid.channel_tiles.value * grid.column_tiles.value * segments,
        (source_name, View("w", Pointer(problem.dtype, 2)), out_name, epilogue_names(problem)),
        _arguments(tiling, grid)
        | epilogue_arguments(problem)
        | {
            "source_image": _image(problem, tiling, source_name),
            "out_image": _image(problem, tiling, out_name),
            "residual_image": _image(problem, tiling, "residual" if problem.residual else out_name),
            "weights": weights,
            "source_planes": _fixed(tiling.source),
            "out_planes": _fixed(tiling.out),
            "RESIDENT": tiling.is_resident,
        },
        **_options(tiling, grid, launches.device),
    )


def _add_wgrad(launches: Launches, problem: ConvProblem, tiling: Tiling) -> None:
    device, w = launches.device, problem.w
    grid, segments = tiling.grid(problem, device)
    splits, tiles = grid.column_tiles.value * segments, grid.channel_tiles.value * tiling.bands
    partials = launches.scratch("partials", torch.float32, splits * w.numel)
    if is_wide(partials.count):
        raise NotApplicableError("the partial sums need 64-bit indices")
    sums = launches.scratch("bias_partials", torch.float32, splits * w.shape[0]) if problem.bias else None
    launches.launch(
        toeplitz_wgrad,
        tiles * splits,
        ("x", "y", "partials", "bias_partials"),
        _arguments(tiling, grid)
        | {
            "x_image": _image(problem, tiling, "x"),
            "gradient_image": _image(problem, tiling, "y"),
            "bands": divisor(tiling.bands),
            "filter_height": image_of(w).height,
            "x_planes": _fixed(tiling.source),
            "gradient_planes": _fixed(tiling.out),
        },
        **_options(tiling, grid, launches.device),
    )
    usual_splits = ceil_div(device.num_sms * tiling.occupancy(device), tiles)
    add_reduction(launches, partials, splits, usual_splits, "w", w, weight_dims(w, 1), operands_of(problem))
    if sums:
        add_bias_reduction(launches, sums, splits, usual_splits, problem.outputs[1])


class ToeplitzSolver(Direct[ConvProblem]):
    features = frozenset({BIAS_GRADIENT})

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.groups == 1 or problem.w.shape[:2] != (problem.groups, 1):
            return "needs one input channel and one filter a group"
        if problem.dtype not in (torch.float16, torch.bfloat16):
            return "needs fp16 or bf16"
        if problem.rank > 2 or max(*problem.stride, *problem.dilation) > 1:
            return "needs one or two dimensions, without stride or dilation"
        if problem.taps < _FEWEST_TAPS:
            return f"needs at least {_FEWEST_TAPS} taps"
        if not reaches_source(problem):
            return "needs less padding than the filter's size on each side"
        if is_wide(operands.max_index(problem)):
            return "has 32-bit indices"
        if reason := sm90.why_unavailable(device):
            return reason
        layer = Layer.of(problem)
        if not layer.vector:
            return "needs all images in NCHW, or all in channels last with channels in aligned runs of 16 bytes"
        return None if fitting_configs(layer, device) else "the filter does not fit in registers and shared memory"

    def seconds(self, problem: ConvProblem, device: Device, config: ToeplitzConfig) -> float:
        """The cost model's time."""
        return costs.seconds(problem, device, config)

    def configs(self, problem: ConvProblem, device: Device) -> list[ToeplitzConfig]:
        """The default, which depends on the image size only through the alignment of rows, and the best estimates."""
        layer = Layer.of(problem)
        fitting, columns = fitting_configs(layer, device), 16 if layer.width <= _WIDEST_SMALL_FILTER else 32
        default = min(fitting, key=lambda config: (-config.vector, abs(config.columns - columns)))
        return list(dict.fromkeys([default, *self.search_space(problem, device)[:_CONFIGS_IN_FIND]]))

    def search_space(self, problem: ConvProblem, device: Device) -> list[ToeplitzConfig]:
        fitting = fitting_configs(Layer.of(problem), device)
        return sorted(fitting, key=functools.partial(self.seconds, problem, device))[:_CONFIGS_IN_TUNING]

    def all_configs(self, problem: ConvProblem, device: Device) -> dict[str, Config]:
        fitting = fitting_configs(Layer.of(problem), device)
        return {str(config): config for config in (*self.configs(problem, device), *fitting)}

    def configs_named(self, problem: ConvProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        fitting = {str(config): config for config in fitting_configs(Layer.of(problem), device)}
        return {name: fitting[name] for name in names if name in fitting}

    def preference(self, problem: ConvProblem, device: Device) -> float:
        """Just above the direct kernels for filters that keep CUDA cores busy for longer than memory."""
        if problem.taps < _FEWEST_PREFERRED_TAPS:
            return 0.4
        return 0.96 if problem.is_fused else 0.86

    def launch(self, problem: ConvProblem, config: ToeplitzConfig, launches: Launches) -> None:
        layer = Layer.of(problem)
        (_add_wgrad if layer.is_wgrad else _add_fprop_dgrad)(launches, problem, tiling_of(layer, config))


SOLVERS = (
    ToeplitzSolver("conv.depthwise.toeplitz_fwd", FORWARD),
    ToeplitzSolver("conv.depthwise.toeplitz_bwd", BACKWARD_DATA),
    ToeplitzSolver("conv.depthwise.toeplitz_wrw", BACKWARD_WEIGHTS),
)
