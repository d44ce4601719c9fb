"""Implicit GEMM for wgrad, reading any layout in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from solvent.core.solver import stored_as
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, BIAS_GRADIENT, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.split_k import add_bias_reduction, add_reduction, fewest_splits, weight_dims
from solvent.ops.conv.solvers.igemm.bf16x6 import math_mode, split_tilings
from solvent.ops.conv.solvers.igemm.wgrad_kernel import Axis, igemm_wgrad
from solvent.ops.conv.solvers.tiles import GemmTiling, fit, kernel_refusal, search_tilings
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Fixed, Integer, Multiple


@dataclass(frozen=True)
class WgradTiling(GemmTiling):
    waves: int = 1
    """K is split until there are this many programs for each SM. At 0, no second launch has to sum it."""
    k_order: str = field(default="pixels", metadata=stored_as("walk"))
    """What one step of K takes: neighbouring `pixels`, or one position in many `images`."""


_WIDE = WgradTiling(128, 256, 64, 8, 4, waves=1)
_SQUARE = WgradTiling(128, 128, 64, 4, 3, waves=2)
_DEEP = WgradTiling(128, 128, 64, 8, 5, waves=1)
_FLAT = WgradTiling(64, 128, 64, 4, 4, waves=2)
_SMALL = WgradTiling(64, 64, 64, 4, 4, waves=2)
_NARROW = (WgradTiling(128, 128, 32, 8, 2, waves=2), WgradTiling(64, 64, 32, 4, 2, waves=4))
_UNSPLIT, _MAX_UNSPLIT_PIXELS = WgradTiling(32, 64, 64, 4, 4, waves=0), 1024
# Their `waves` are the programs that share an SM.
_BF16X6 = (
    WgradTiling(128, 128, 32, 8, 3, waves=1),
    WgradTiling(128, 64, 32, 4, 3, waves=2),
    WgradTiling(64, 128, 32, 4, 3, waves=2),
    WgradTiling(64, 64, 32, 4, 3, waves=3),
)


def is_vectorizable(problem: ConvProblem) -> bool:
    """Whether x and the gradient can both be loaded eight bytes or more at a time."""
    problem = operands.without_stride(problem)
    x, gradient, groups = problem.x, problem.y, problem.groups
    x_pixel_vector = operands.pixels_per_load(x) if operands.is_pointwise(problem) else 1
    x_width = max(x_pixel_vector, operands.vector_along(x, 1, x.shape[1] // groups))
    gradient_width = max(
        operands.pixels_per_load(gradient), operands.vector_along(gradient, 1, gradient.shape[1] // groups)
    )
    return min(x_width, gradient_width) * problem.dtype.itemsize >= 8


def tilings(problem: ConvProblem, device: Device) -> list[WgradTiling]:
    """Find's tilings. The default does not depend on the image size, except through the width of loads."""
    rows, columns = problem.w.shape[0] // problem.groups, problem.w.shape[1] * problem.taps
    is_short = problem.dtype.itemsize == 2 and operands.pixel_count(problem.y) <= _MAX_UNSPLIT_PIXELS
    unsplit = [_UNSPLIT] if is_short and problem.w.is_channels_last else []
    if not is_vectorizable(problem):
        return _bf16x6_tilings(problem, device, "pixels") + fit(
            [*_NARROW, *unsplit], problem, device, rows, columns, 2**30
        )
    if rows <= 64:
        default = _FLAT
    elif problem.taps > 1 or rows * columns >= 2**19:
        default = _WIDE
    else:
        default = _DEEP if operands.pixels_fastest(problem.y) else _SMALL
    chosen = [default, _WIDE, _SQUARE, _DEEP, _FLAT, _SMALL]
    batch = problem.x.shape[0]
    fills_steps = -batch % default.k <= batch // 8
    if fills_steps and not operands.is_pointwise(problem) and not operands.merged_axes(problem.y)[0]:
        chosen = [*(replace(tiling, k_order="images") for tiling in chosen), _SQUARE]
    return _bf16x6_tilings(problem, device, chosen[0].k_order) + fit(
        chosen + unsplit, problem, device, rows, columns, 2**30
    )


def _bf16x6_tilings(problem: ConvProblem, device: Device, k_order: str) -> list[WgradTiling]:
    """Each with enough waves to leave hardly an SM idle, and then with the fewest."""
    rows, columns = problem.w.shape[0] // problem.groups, problem.w.shape[1] * problem.taps
    chosen = []
    for tiling in split_tilings(_BF16X6, problem, device, rows, columns, 2**30):
        tiles = ceil_div(rows, tiling.m) * ceil_div(columns, tiling.n) * problem.groups
        choices = range(tiling.waves, 7 * tiling.waves, tiling.waves)
        even = next((w for w in choices if w * device.num_sms % tiles <= 0.1 * w * device.num_sms), tiling.waves)
        chosen += [replace(tiling, waves=waves, k_order=k_order) for waves in dict.fromkeys((even, tiling.waves))]
    return chosen


def search_space(problem: ConvProblem, device: Device) -> list[WgradTiling]:
    """More tilings to tune. More waves need no new kernel, and even out tiles that do not divide among SMs."""
    if not is_vectorizable(problem):
        return []
    rows, columns = problem.w.shape[0] // problem.groups, problem.w.shape[1] * problem.taps
    shapes = search_tilings(problem, device, rows, columns, 2**30, split_k=True)
    k_order, longest_step = tilings(problem, device)[0].k_order, max(tiling.k for tiling in shapes)
    return [
        WgradTiling(**vars(tiling), waves=waves, k_order=k_order)
        for tiling in shapes
        if tiling.k == longest_step  # K is long here
        for waves in ((1, 3) if tiling.warps == 8 else (2, 4))
    ]


def _axis(geometry: tuple[int, int, int, int], size: int, count: int, stride: Integer) -> Axis:
    taps, step, padding, dilation = geometry
    checked = padding > 0 or (count - 1) * step + (taps - 1) * dilation >= size
    return Axis(divisor(count), size, stride, padding, *map(Fixed, (taps, step, dilation, checked)))


def add_gemm(launches: Launches, problem: ConvProblem, tiling: WgradTiling, out: TensorSpec) -> None:
    """Adds the GEMM and, unless that can write the output itself, the split-K reduction.

    `problem` describes the tensors that the GEMM will get, which may be copies with more channels than `out` keeps.
    """
    problem, device = operands.without_stride(problem), launches.device
    x, gradient, groups = problem.x, problem.y, problem.groups
    rows, channels = problem.w.shape[0] // groups, problem.w.shape[1]
    columns = channels * problem.taps
    x_vector = operands.vector_along(x, 1, channels)
    gradient_view = operands.pixels(
        gradient, operands.vector_along(gradient, 1, rows), gradient_pixel_vector := operands.pixels_per_load(gradient)
    )

    x_pixel_vector = 1
    pointwise = operands.is_pointwise(problem)
    across_batch = tiling.k_order == "images" and not gradient_view.axes
    if pointwise and not across_batch:
        merged, batch_stride = operands.merged_axes(x)
        x_pixel_vector = operands.pixels_per_load(x)
        axes = [_axis((1, 1, 0, 1), n, n, Multiple(stride, x_vector)) for n, stride in merged]
    else:
        batch_stride = x.strides[0]
        axes = [
            _axis(problem.axes[dim - 2], x.shape[dim], gradient.shape[dim], Multiple(x.strides[dim], x_vector))
            for dim in range(problem.rank + 1, 1, -1)
        ]

    batch, pixel_count = x.shape[0], operands.pixel_count(gradient)
    image_pixels = pixel_count // batch
    steps = ceil_div(batch, tiling.k) * image_pixels if across_batch else ceil_div(pixel_count, tiling.k)
    row_tiles, column_tiles = ceil_div(rows, tiling.m), ceil_div(columns, tiling.n)
    tiles = row_tiles * column_tiles * groups
    usual_splits = max(1, tiling.waves * device.num_sms // tiles)
    steps_per_split = ceil_div(steps, max(usual_splits, fewest_splits(problem)))
    splits = ceil_div(steps, steps_per_split)

    partials, is_split = None, max(usual_splits, splits) > 1
    if is_split or out.shape != problem.w.shape or not out.is_channels_last:
        partials = launches.scratch("partials", torch.float32 if is_split else out.dtype, splits * problem.w.numel)

    sums = launches.scratch("bias_partials", torch.float32, splits * rows * groups) if problem.bias else None
    wide = is_wide(operands.max_index(problem), splits * problem.w.numel)
    launches.launch(
        igemm_wgrad,
        tiles * splits,
        ("x", "y", "partials" if partials else "w", "bias_partials"),
        {
            "axes": tuple(axes),
            "batch_stride": Multiple(batch_stride, x_vector),
            "channel_stride": operands.channel_stride(x, x_pixel_vector),
            "gradient_view": gradient_view,
            "pixel_count": Multiple(pixel_count, max(x_pixel_vector, gradient_pixel_vector)),
            "image_pixels": divisor(image_pixels),
            "batch": batch,
            "row_count": Multiple(rows, math.gcd(rows, 8)),
            "channels": Multiple(channels, math.gcd(channels, 8)),
            "column_count": Multiple(columns, math.gcd(channels, 8)),
            "steps": steps,
            "steps_per_split": steps_per_split,
            "column_tiles": divisor(column_tiles),
            "row_tiles": divisor(row_tiles),
            "groups": divisor(groups),
            "X_PIXEL_VECTOR": x_pixel_vector,
            "X_PIXELS_FASTEST": operands.pixels_fastest(x),
            "GRADIENT_PIXEL_VECTOR": gradient_pixel_vector,
            "GRADIENT_PIXELS_FASTEST": operands.pixels_fastest(gradient),
            "ACROSS_BATCH": across_batch,
            "MATH": math_mode(problem, device, tiling),
            "INDEX_64": wide,
            "M": tiling.m,
            "N": tiling.n,
            "K": tiling.k,
        },
        wide=wide,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    if partials:
        add_reduction(launches, partials, splits, usual_splits, "w", out, weight_dims(out, channels))
    if sums:
        add_bias_reduction(launches, sums, splits, usual_splits, TensorSpec.dense(out.shape[:1], out.dtype))


class ImplicitGemmWgrad(Direct[ConvProblem]):
    features = frozenset({BIAS_GRADIENT})

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.bias and problem.dtype.itemsize != 2:
            return "sums a bias gradient on tensor cores, and so only in 16 bits"
        return kernel_refusal(problem.dtype, device)

    def configs(self, problem: ConvProblem, device: Device) -> Sequence[WgradTiling]:
        return tilings(problem, device)

    def search_space(self, problem: ConvProblem, device: Device) -> Sequence[WgradTiling]:
        return search_space(problem, device)

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return operands.in_place_preference(problem, is_vectorizable(problem))

    def launch(self, problem: ConvProblem, config: Any, launches: Launches) -> None:
        add_gemm(launches, problem, config, problem.w)


SOLVERS = (ImplicitGemmWgrad("conv.igemm.wrw", BACKWARD_WEIGHTS),)
