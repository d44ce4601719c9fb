"""Implicit GEMM for fprop and dgrad, reading and writing any layout in place."""

from __future__ import annotations

import math

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.epilogue import (
    epilogue_arguments,
    epilogue_names,
)
from solvent.ops.conv.solvers.igemm.bf16x6 import math_mode, split_tilings
from solvent.ops.conv.solvers.igemm.fprop_dgrad_kernel import Axis, Weights, igemm_fprop_dgrad
from solvent.ops.conv.solvers.tiles import GemmTiling, fit, kernel_refusal, search_tilings
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Fixed, Integer, Multiple

_SQUARE = GemmTiling(128, 128, 64, 8, 3)
_SHALLOW = GemmTiling(128, 128, 32, 4, 4)  # for a short K, where loading and storing take most of the time
_SMALL = GemmTiling(64, 64, 64, 4, 4)
_OTHERS = (GemmTiling(128, 256, 64, 8, 4), GemmTiling(256, 128, 64, 8, 4), GemmTiling(128, 64, 64, 4, 3))
# Loads of single elements go through registers and are not pipelined, so they need many warps.
_NARROW = (GemmTiling(128, 128, 32, 8, 2), GemmTiling(64, 64, 32, 4, 2))
_BF16X6 = (GemmTiling(128, 64, 32, 4, 3), GemmTiling(128, 128, 64, 8, 3), GemmTiling(64, 64, 32, 4, 3))


def depth_and_columns(problem: ConvProblem) -> tuple[int, int]:
    """Channels of one group in the tensor that is read, and in the one that is written."""
    return problem.inputs[0].shape[1] // problem.groups, problem.outputs[0].shape[1] // problem.groups


def weight_vectors(problem: ConvProblem) -> tuple[int, int]:
    """Weights that one load can take along w's first and second dimension."""
    k, c = problem.w.shape[:2]
    w = problem.w
    if problem.taps == 1:  # the strides of the taps are never used
        w = TensorSpec(w.shape[:2], w.strides[:2], w.dtype, w.alignment)
    return operands.vector_along(w, 0, k // problem.groups), operands.vector_along(w, 1, c)


def is_vectorizable(problem: ConvProblem) -> bool:
    """Whether the source and the weights can both be loaded eight bytes or more at a time."""
    problem = operands.without_stride(problem)
    source = problem.inputs[0]
    pixel_vector = operands.pixels_per_load(source) if operands.is_pointwise(problem) else 1
    vector = operands.vector_along(source, 1, depth_and_columns(problem)[0])
    return min(max(pixel_vector, vector), max(weight_vectors(problem))) * problem.dtype.itemsize >= 8


def _is_brief(problem: ConvProblem, device: Device) -> bool:
    """Whether the GEMM is one wave with a short K, which ends before two copies could even start."""
    depth, columns = depth_and_columns(problem)
    return depth * problem.taps <= 256 and _tiles(problem, columns) <= device.num_sms


def _tiles(problem: ConvProblem, columns: int) -> int:
    return ceil_div(operands.pixel_count(problem.outputs[0]), 128) * ceil_div(columns, 128) * problem.groups


def tilings(problem: ConvProblem, device: Device) -> list[GemmTiling]:
    """Find's tilings. The default has at most two size classes, so that new image sizes reuse compiled kernels."""
    depth, columns = depth_and_columns(problem)
    terms = depth * problem.taps
    chosen = [*_NARROW]
    if is_vectorizable(problem):
        tiles = _tiles(problem, columns)
        shallow = terms <= 256 and (columns > depth or problem.taps > 1)
        chosen = [_SHALLOW if shallow else _SQUARE, _SQUARE, _SHALLOW, *_OTHERS]
        if tiles < 2 * device.num_sms:
            # A channels-first source already has a specialization for each vector width.
            first = tiles < device.num_sms // 2 and not operands.pixels_fastest(problem.inputs[0])
            chosen.insert(0 if first else len(chosen), _SMALL)
    sizes = 2**30, columns, terms
    return split_tilings(_BF16X6, problem, device, *sizes) + fit(chosen, problem, device, *sizes)


def search_space(problem: ConvProblem, device: Device) -> list[GemmTiling]:
    """Further tilings for tuning. Narrow loads are not pipelined, which leaves nothing to tune."""
    depth, columns = depth_and_columns(problem)
    sizes = operands.pixel_count(problem.outputs[0]), columns, depth * problem.taps
    return search_tilings(problem, device, *sizes, split_k=False) if is_vectorizable(problem) else []


def _axis(
    geometry: tuple[int, int, int, int],
    backward: bool,
    size: int,
    out_size: int,
    stride: Integer,
    weight_stride: Integer,
) -> Axis:
    taps, step, padding, dilation = geometry
    dilation = dilation if taps > 1 else 1
    if backward:
        common = math.gcd(step, dilation)
        origin = ceil_div(padding, step)
        lead, phases, steps = origin * step - padding, step, (1, -dilation // common, step // common)
        checked = (taps, step, padding) != (1, 1, 0) or out_size > size
    else:
        origin, lead, phases, steps = -padding, 0, 1, (step, dilation, 1)
        checked = padding > 0 or (out_size - 1) * step + (taps - 1) * dilation >= size
    count = divisor(ceil_div(out_size, phases))
    constants = map(Fixed, (taps, *steps, phases, dilation, checked))
    return Axis(count, size, stride, weight_stride, origin, lead, out_size, *constants)


def _output_view(
    spec: TensorSpec, columns: int, phases: int, source_pixel_vector: int
) -> tuple[operands.Pixels, Integer]:
    """The kernel's view of the output or the residual, and the pixels that one access can take."""
    vector = operands.vector_along(spec, 1, columns)
    view = operands.pixels(spec, vector)
    if phases > 1:
        strides = (operands.PixelAxis(divisor(1), Multiple(s, vector)) for s in spec.strides[:1:-1])
        return view._replace(axes=tuple(strides), batch_stride=Multiple(spec.strides[0], vector)), Fixed(1)
    return view, Fixed(
        operands.pixels_per_load(spec)
    ) if source_pixel_vector > 1 else operands.pixels_per_load_argument(spec)


def _piece(tiling: GemmTiling, problem: ConvProblem, source_pixel_vector: int) -> int:
    """The columns that the epilogue takes at a time. A whole tile's residual or norm would not fit in registers."""
    residual = problem.residual
    if not (residual or problem.norm):
        return tiling.n
    # Single elements take a register each.
    may_be_narrow = residual and operands.pixels_fastest(residual) and source_pixel_vector == 1
    if tiling.warps == 8 and tiling.m * tiling.n <= 128 * 128:  # two programs share an SM up to 128 registers
        return min(tiling.n, 16 if may_be_narrow else 32)
    return min(tiling.n, 32 if may_be_narrow or problem.norm else 64)


def add_gemm(launches: Launches, problem: ConvProblem, tiling: GemmTiling) -> None:
    """Adds the launch. `problem` describes the tensors that it will get, which may be copies."""
    problem = operands.without_stride(problem)
    backward = problem.direction == BACKWARD_DATA
    source, w, out = problem.inputs[0], problem.w, problem.outputs[0]
    depth, columns = depth_and_columns(problem)
    source_vector = operands.vector_along(source, 1, depth)
    weight_vector = max(weight_vectors(problem))

    source_pixel_vector = 1
    if operands.is_pointwise(problem):
        merged, batch_stride = operands.merged_axes(source)
        source_pixel_vector = operands.pixels_per_load(source)
        axes = [_axis((1, 1, 0, 1), False, n, n, Multiple(s, source_vector), Fixed(0)) for n, s in merged]
    else:
        batch_stride = source.strides[0]
        axes = [
            _axis(
                problem.axes[dim - 2],
                backward,
                source.shape[dim],
                out.shape[dim],
                Multiple(source.strides[dim], source_vector),
                Multiple(w.strides[dim], weight_vector) if w.shape[dim] > 1 else Fixed(0),
            )
            for dim in range(problem.rank + 1, 1, -1)
        ]

    phases = math.prod(problem.stride) if backward else 1
    pixel_count = operands.pixel_count(out)
    if phases > 1:
        pixel_count = out.shape[0] * math.prod(axis.length.value for axis in axes)
    out_view, out_pixel_vector = _output_view(out, columns, phases, source_pixel_vector)
    residual, absent = problem.residual, Fixed(None)
    residual_view, residual_pixel_vector = (
        _output_view(residual, columns, phases, source_pixel_vector) if residual else (absent, absent)
    )

    k_stride, c_stride = (Fixed(1) if s == 1 else Multiple(s, weight_vector) for s in w.strides[:2])
    group_stride = Multiple(w.shape[0] // problem.groups * w.strides[0], weight_vector)
    few_channels = problem.taps > 1 and depth < tiling.k
    column_tiles = ceil_div(columns, tiling.n)
    wide = is_wide(operands.max_index(problem))
    launches.launch(
        igemm_fprop_dgrad,
        ceil_div(pixel_count, tiling.m) * phases * problem.groups * column_tiles,
        (*operands.operand_names(problem), epilogue_names(problem)),
        {
            **epilogue_arguments(problem),
            "axes": tuple(axes),
            "batch_stride": Multiple(batch_stride, source_vector),
            "channel_stride": operands.channel_stride(source, source_pixel_vector),
            "weights": Weights(group_stride, *((c_stride, k_stride) if backward else (k_stride, c_stride))),
            "residual_view": residual_view,
            "residual_pixel_vector": residual_pixel_vector,
            "out_view": out_view,
            "out_pixel_vector": out_pixel_vector,
            "pixel_count": Multiple(pixel_count, source_pixel_vector),
            "column_count": Multiple(columns, math.gcd(columns, 8)),
            "depth": Fixed(depth) if few_channels else Multiple(depth, math.gcd(depth, 8)),
            "column_tiles": divisor(column_tiles),
            "groups": divisor(problem.groups),
            "PHASES": phases,
            "FEW_CHANNELS": few_channels,
            "WHOLE_STEPS": depth % tiling.k == 0,
            "SOURCE_PIXEL_VECTOR": source_pixel_vector,
            "SOURCE_PIXELS_FASTEST": operands.pixels_fastest(source),
            "WEIGHT_DEPTH_FASTEST": (w.strides[0] < w.strides[1]) == backward,
            "RESIDUAL_PIXELS_FASTEST": operands.pixels_fastest(residual or out),
            "OUT_PIXELS_FASTEST": operands.pixels_fastest(out),
            "MATH": math_mode(problem, launches.device, tiling),
            "INDEX_64": wide,
            "M": tiling.m,
            "N": tiling.n,
            "K": tiling.k,
            "PIECE": _piece(tiling, problem, source_pixel_vector),
        },
        wide=wide,
        warps=tiling.warps,
        stages=tiling.stages,
    )


class ImplicitGemmFpropDgrad(Direct[ConvProblem]):
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        return kernel_refusal(problem.dtype, device)

    def configs(self, problem: ConvProblem, device: Device) -> list[GemmTiling]:
        return tilings(problem, device)

    def search_space(self, problem: ConvProblem, device: Device) -> list[GemmTiling]:
        return search_space(problem, device)

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return operands.in_place_preference(problem, is_vectorizable(problem) or _is_brief(problem, device))

    def launch(self, problem: ConvProblem, config: GemmTiling, launches: Launches) -> None:
        add_gemm(launches, problem, config)


SOLVERS = (ImplicitGemmFpropDgrad("conv.igemm.fwd", FORWARD), ImplicitGemmFpropDgrad("conv.igemm.bwd", BACKWARD_DATA))
