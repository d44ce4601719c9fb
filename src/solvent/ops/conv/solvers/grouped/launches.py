"""The plans that launch the two kernels."""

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
from solvent.ops.conv.solvers.common.split_k import add_reduction, weight_dims
from solvent.ops.conv.solvers.epilogue import (
    epilogue_arguments,
    epilogue_names,
)
from solvent.ops.conv.solvers.grouped.config import GroupedLayer, Strips, VectorStrips
from solvent.ops.conv.solvers.grouped.copies import copied, in_one_layout
from solvent.ops.conv.solvers.grouped.fprop_dgrad_kernel import strip_data
from solvent.ops.conv.solvers.grouped.layout import Layout
from solvent.ops.conv.solvers.grouped.stencil import Constants
from solvent.ops.conv.solvers.grouped.wgrad_kernel import strip_weights
from solvent.ops.conv.solvers.tiles import uses_tf32
from solvent.runtime.device import Device
from solvent.runtime.indexing import is_wide
from solvent.runtime.launch import Fixed, Multiple

_REGISTERS = {12: 168}
"""By `fill`, what lets that many warps share an SM. The check for NaN would take a few more, and so a second wave."""


def _is_wide(problem: ConvProblem, layout: Layout, *counts: int) -> bool:
    """The last program's idle lanes count on past the end."""
    steps = layout.all_steps + layout.steps * (layout.lanes + layout.turns * layout.together)
    return is_wide(operands.reach(problem), layout.programs * layout.lanes * layout.turns, steps, *counts)


def _shared_arguments(problem: ConvProblem, device: Device, config: Strips, layout: Layout) -> dict[str, object]:
    step = layout.step
    return {
        "walk": layout.walk(),
        "channels": layout.channels(),
        "ROWS": Constants(step.roll.rows),
        "ROW_TABLE": Constants(step.roll.table(layout.layer.for_weights)),
        "COLUMN_TABLE": Constants(step.strip.stencil.table(layout.layer.for_weights)),
        "OUTER_TAPS": step.outer_taps,
        "AHEAD": int(config.ahead == 1),
        "STAGES": config.ahead + 1 if config.ahead > 1 else 1,
        "TF32": uses_tf32(problem, device) and step.stack > 0,
        "LANES": layout.lanes,
    }


def _data(launches: Launches, problem: ConvProblem, config: Strips, layout: Layout) -> None:
    residual, absent = problem.residual, Fixed(None)
    source_view, pieces = layout.source_access()
    residual_view, residual_pieces = layout.out_access(residual) if residual else (absent, None)
    wide, shares_tiles = _is_wide(problem, layout), layout.step.stack and layout.step.groups > 1
    launches.launch(
        strip_data,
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
            "CHECKED": Constants(layout.step.strip.stencil.covering() if shares_tiles else ()),
            "RESIDUAL_PIECES": residual_pieces,
            "RESIDENT": bool(config.resident),
            "INDEX_64": wide,
        },
        wide=wide,
        warps=layout.warps,
        registers=_REGISTERS.get(config.fill) if shares_tiles else None,
    )


def _padded_dims(w: TensorSpec, unrolled_taps: int, padded_taps: int) -> list[tuple[int, int]]:
    """As `weight_dims`, for a part of filters by channels by taps, with padding after each run of unrolled taps."""
    others = math.prod(w.shape[2:]) // unrolled_taps
    taps, each = [(unrolled_taps, 1), (others, padded_taps)], others * padded_taps
    channels, filters = (w.shape[1], each), (w.shape[0], w.shape[1] * each)
    if w.is_channels_first:
        dims = [*taps, channels, filters]
    else:
        dims = [channels, *taps, filters] if w.is_channels_last else [filters, *taps, channels]
    return [dim for dim in dims if dim[0] > 1]


def _weights(launches: Launches, problem: ConvProblem, config: Strips, layout: Layout) -> None:
    step, w = layout.step, problem.w
    part_size = layout.part_size
    parts = launches.scratch("parts", torch.float32, layout.splits * part_size)
    dims, order = weight_dims(w, w.shape[1]), None
    if not step.stack:
        padded_run, padded_taps = step.taps * part_size // w.numel, problem.taps * part_size // w.numel
        dims = _padded_dims(w, step.taps, padded_run)
        order = Order(w.shape[1] * padded_taps, padded_taps, 1, padded_taps, step.taps, padded_run)
    (x_view, pieces), (gradient_view, gradient_pieces) = layout.source_access(), layout.out_access(problem.y)
    wide = _is_wide(problem, layout, parts.count + layout.lanes * part_size)
    launches.launch(
        strip_weights,
        layout.programs,
        ("x", "y", "parts"),
        _shared_arguments(problem, launches.device, config, layout)
        | {
            "x_view": x_view,
            "gradient_view": gradient_view,
            "splits": layout.splits,
            "turns": layout.turns,
            "part_size": Multiple(part_size, math.gcd(w.shape[1], 4) if step.stack else 1),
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
    add_reduction(launches, parts, layout.splits, layout.usual_splits, "w", w, dims, operands_of(problem, order))


def packs_weights(problem: ConvProblem, layer: GroupedLayer, config: Strips) -> bool:
    """Lanes that load their own weights at every step need them side by side."""
    is_looped = isinstance(config, VectorStrips) and not config.resident and not layer.for_weights
    return is_looped and not layer.is_planar and problem.w.strides[0] != 1


def add_launches(launches: Launches, problem: ConvProblem, config: Strips) -> None:
    """Adds the kernel, between any copies that bring its tensors into one layout."""
    inner, to_copy, ((out_name, out),) = in_one_layout(problem), copied(problem), problem.named_outputs.items()
    layer = GroupedLayer.of(inner)
    for name, spec in problem.named_inputs.items():
        if name in to_copy:
            packed(launches, name, spec, spec.shape[1])
        elif name == "w" and packs_weights(problem, layer, config):
            inner = replace(inner, w=transposed(packed(launches, name, transposed(spec), spec.shape[0])))
    if out_name in to_copy:
        packed_output(launches, out_name, out)
    (_weights if layer.for_weights else _data)(launches, inner, config, Layout(inner, layer, launches.device, config))
    if out_name in to_copy:
        unpack_output(launches, out_name, out)
