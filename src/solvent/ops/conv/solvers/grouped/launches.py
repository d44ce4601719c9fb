"""Builds the launches of the direct grouped and depthwise kernels."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.non_finite import Order, operands_of
from solvent.ops.conv.solvers.common.packing import packed, packed_output, transposed, unpack_output
from solvent.ops.conv.solvers.common.split_k import add_bias_reduction, add_reduction, weight_dims
from solvent.ops.conv.solvers.epilogue import (
    epilogue_arguments,
    epilogue_names,
)
from solvent.ops.conv.solvers.grouped.config import GroupedConfig, GroupedLayer, SimtConfig
from solvent.ops.conv.solvers.grouped.copies import copied, in_one_layout
from solvent.ops.conv.solvers.grouped.fprop_dgrad_kernel import grouped_fprop_dgrad
from solvent.ops.conv.solvers.grouped.layout import LaneLayout
from solvent.ops.conv.solvers.grouped.stencil import Constants
from solvent.ops.conv.solvers.grouped.wgrad_kernel import grouped_wgrad
from solvent.ops.conv.solvers.tiles import uses_tf32
from solvent.runtime.device import Device
from solvent.runtime.indexing import is_wide
from solvent.runtime.launch import Fixed, Multiple

_REGISTERS = {12: 168}
"""By `warps_per_sm`, the register limit that keeps so many warps resident. The NaN check would otherwise exceed it."""


def _is_wide(problem: ConvProblem, layout: LaneLayout, *counts: int) -> bool:
    """Whether indices need 64 bits. The last program's idle lanes count on past the end."""
    steps = layout.all_steps + layout.steps * (layout.lanes + layout.items_per_lane * layout.together)
    return is_wide(operands.max_index(problem), layout.programs * layout.lanes * layout.items_per_lane, steps, *counts)


def _shared_arguments(
    problem: ConvProblem, device: Device, config: GroupedConfig, layout: LaneLayout
) -> dict[str, object]:
    step = layout.step
    return {
        "iterator": layout.iterator(),
        "channels": layout.channels(),
        "ROWS": Constants(step.sliding_window.rows),
        "ROW_TABLE": Constants(step.sliding_window.table(layout.layer.is_wgrad)),
        "COLUMN_TABLE": Constants(step.output_tile.stencil.table(layout.layer.is_wgrad)),
        "OUTER_TAPS": step.outer_taps,
        "PREFETCH": int(config.prefetch_depth == 1),
        "STAGES": config.prefetch_depth + 1 if config.prefetch_depth > 1 else 1,
        "TF32": uses_tf32(problem, device) and step.stack > 0,
        "LANES": layout.lanes,
    }


def _add_fprop_dgrad(launches: Launches, problem: ConvProblem, config: GroupedConfig, layout: LaneLayout) -> None:
    residual, absent = problem.residual, Fixed(None)
    source_view, pieces = layout.source_access()
    residual_view, residual_pieces = layout.out_access(residual) if residual else (absent, None)
    wide, shares_tiles = _is_wide(problem, layout), layout.step.stack and layout.step.groups > 1
    launches.launch(
        grouped_fprop_dgrad,
        layout.programs,
        (*operands.operand_names(problem), epilogue_names(problem)),
        _shared_arguments(problem, launches.device, config, layout)
        | epilogue_arguments(problem)
        | {
            "filters": layout.filters(problem.w),
            "unrolled": layout.unrolled() if shares_tiles else (),
            "source_view": source_view,
            "residual_view": residual_view,
            "out_view": layout.out_access(layout.out, is_stored=True)[0],
            "PIECES": pieces,
            "CHECKED": Constants(layout.step.output_tile.stencil.covering() if shares_tiles else ()),
            "RESIDUAL_PIECES": residual_pieces,
            "RESIDENT": bool(config.resident),
            "INDEX_64": wide,
        },
        wide=wide,
        warps=layout.warps,
        registers=_REGISTERS.get(config.warps_per_sm) if shares_tiles else None,
    )


def _padded_dims(w: TensorSpec, unrolled_taps: int, padded_taps: int) -> list[tuple[int, int]]:
    """Like `weight_dims`, for a partial sum of filters by channels by taps, padded after each set of unrolled taps."""
    others = math.prod(w.shape[2:]) // unrolled_taps
    taps, each = [(unrolled_taps, 1), (others, padded_taps)], others * padded_taps
    channels, filters = (w.shape[1], each), (w.shape[0], w.shape[1] * each)
    if w.is_channels_first:
        dims = [*taps, channels, filters]
    else:
        dims = [channels, *taps, filters] if w.is_channels_last else [filters, *taps, channels]
    return [dim for dim in dims if dim[0] > 1]


def _add_wgrad(launches: Launches, problem: ConvProblem, config: GroupedConfig, layout: LaneLayout) -> None:
    step, w = layout.step, problem.w
    partial_size = layout.partial_size
    partials = launches.scratch("partials", torch.float32, layout.splits * partial_size)
    sums = launches.scratch("bias_partials", torch.float32, layout.splits * w.shape[0]) if problem.bias else None
    dims, order = weight_dims(w, w.shape[1]), None
    if not step.stack:
        padded_run, padded_taps = step.taps * partial_size // w.numel, problem.taps * partial_size // w.numel
        dims = _padded_dims(w, step.taps, padded_run)
        order = Order(w.shape[1] * padded_taps, padded_taps, 1, padded_taps, step.taps, padded_run)
    (x_view, pieces), (gradient_view, gradient_pieces) = layout.source_access(), layout.out_access(problem.y)
    wide = _is_wide(problem, layout, partials.count + layout.lanes * partial_size)
    launches.launch(
        grouped_wgrad,
        layout.programs,
        ("x", "y", "partials", "bias_partials"),
        _shared_arguments(problem, launches.device, config, layout)
        | {
            "x_view": x_view,
            "gradient_view": gradient_view,
            "splits": layout.splits,
            "items_per_lane": layout.items_per_lane,
            "partial_size": Multiple(partial_size, math.gcd(w.shape[1], 4) if step.stack else 1),
            "filters": w.shape[0],
            "PIECES": pieces,
            "GRADIENT_PIECES": gradient_pieces,
            "CHUNK": layout.chunk,
            "TOGETHER": layout.together,
            "APART": layout.is_apart,
            "INDEX_64": wide,
        },
        wide=wide,
        warps=layout.warps,
    )
    add_reduction(launches, partials, layout.splits, layout.usual_splits, "w", w, dims, operands_of(problem, order))
    if sums:
        add_bias_reduction(launches, sums, layout.splits, layout.usual_splits, problem.outputs[1])


def packs_weights(problem: ConvProblem, layer: GroupedLayer, config: GroupedConfig) -> bool:
    """Whether the weights are first transposed. Lanes that load theirs at every step need them side by side."""
    is_looped = isinstance(config, SimtConfig) and not config.resident and not layer.is_wgrad
    return is_looped and not layer.is_nchw and problem.w.strides[0] != 1


def add_launches(launches: Launches, problem: ConvProblem, config: GroupedConfig) -> None:
    """Adds the kernel, between any copies that bring its tensors into one layout."""
    inner, to_copy, ((out_name, out), *_) = in_one_layout(problem), copied(problem), problem.named_outputs.items()
    layer = GroupedLayer.of(inner)
    for name, spec in problem.named_inputs.items():
        if name in to_copy:
            packed(launches, name, spec, spec.shape[1])
        elif name == "w" and packs_weights(problem, layer, config):
            inner = replace(inner, w=transposed(packed(launches, name, transposed(spec), spec.shape[0])))
    if out_name in to_copy:
        packed_output(launches, out_name, out)
    (_add_wgrad if layer.is_wgrad else _add_fprop_dgrad)(
        launches, inner, config, LaneLayout(inner, layer, launches.device, config)
    )
    if out_name in to_copy:
        unpack_output(launches, out_name, out)
