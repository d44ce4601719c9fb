"""The plans that launch the two kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from solvent.activations.kernels import kind
from solvent.core.invoker import Plan, Tensors
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.non_finite import Order, operands_of
from solvent.ops.conv.solvers.common.packing import between_copies, packed, transposed
from solvent.ops.conv.solvers.common.split_k import sum_launch, weight_dims
from solvent.ops.conv.solvers.epilogue import NO_SCALARS, scalar_count, term_pointers
from solvent.ops.conv.solvers.grouped.config import GroupedLayer, Strips, VectorStrips
from solvent.ops.conv.solvers.grouped.copies import copied, images, in_one_layout
from solvent.ops.conv.solvers.grouped.fprop_dgrad_kernel import strip_data
from solvent.ops.conv.solvers.grouped.layout import Layout
from solvent.ops.conv.solvers.grouped.stencil import Constants
from solvent.ops.conv.solvers.grouped.wgrad_kernel import strip_weights
from solvent.ops.conv.solvers.igemm.fprop_dgrad import data_run
from solvent.ops.conv.solvers.tiles import uses_tf32
from solvent.runtime.device import Device
from solvent.runtime.indexing import is_wide
from solvent.runtime.launch import Fixed, Launch, Multiple, Pointer

_REGISTERS = {12: 168}
"""By `fill`, what lets that many warps share an SM. The check for NaN would take a few more, and so a second wave."""
Offsets = Mapping[str, int]
"""Where in the workspace the copies of x, y, w or the residual are."""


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


def _pointer(problem: ConvProblem, name: str, offsets: Offsets) -> Pointer | None:
    spec = getattr(problem, name)
    return operands.pointer(spec, offsets.get(name, 0)) if spec else None


def _data(problem: ConvProblem, device: Device, config: Strips, layout: Layout, offsets: Offsets) -> Plan:
    source, out = ("y", "x") if layout.layer.backward else ("x", "y")
    bias, residual, absent = problem.bias, problem.residual, Fixed(None)
    source_view, pieces = layout.source_access()
    residual_view, residual_pieces = layout.out_access(residual) if residual else (absent, None)
    wide, shares_tiles = _is_wide(problem, layout), layout.step.stack and layout.step.groups > 1
    launch = Launch(
        strip_data,
        device,
        layout.programs,
        (
            _pointer(problem, source, offsets),
            _pointer(problem, "w", offsets),
            *term_pointers(problem, offsets.get("residual", 0)),
            _pointer(problem, out, offsets),
        ),
        _shared_arguments(problem, device, config, layout)
        | {
            **NO_SCALARS,
            "filters": layout.filters(problem.w),
            "unrolled": layout.unrolled() if shares_tiles else (),
            "source_view": source_view,
            "residual_view": residual_view,
            "out_view": layout.out_access(layout.out, is_stored=True)[0],
            "bias_stride": bias.strides[0] if bias else 0,
            "activation": kind(problem.activation),
            "PIECES": pieces,
            "CHECKED": Constants(layout.step.strip.stencil.covering() if shares_tiles else ()),
            "RESIDUAL_PIECES": residual_pieces,
            "RESIDENT": bool(config.resident),
            "SCALED": problem.scaled,
            "INDEX_64": wide,
        },
        scalars=scalar_count(problem),
        wide=wide,
        warps=layout.warps,
        registers=_REGISTERS.get(config.fill) if shares_tiles else None,
    )
    return Plan(data_run(problem, launch), launches=[launch])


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


def _weights(
    problem: ConvProblem, device: Device, config: Strips, layout: Layout, offsets: Offsets, scratch: Workspace
) -> Plan:
    step, w = layout.step, problem.w
    part_size = layout.part_size
    parts = scratch.reserve(torch.float32, layout.splits * part_size)
    dims, order = weight_dims(w, w.shape[1]), None
    if not step.stack:
        padded_run, padded_taps = step.taps * part_size // w.numel, problem.taps * part_size // w.numel
        dims = _padded_dims(w, step.taps, padded_run)
        order = Order(w.shape[1] * padded_taps, padded_taps, 1, padded_taps, step.taps, padded_run)
    again = operands_of(problem, [offsets.get(name, 0) for name in "xy"], order)
    total = sum_launch(device, parts, layout.splits, layout.usual_splits, w, dims, again)
    (x_view, pieces), (gradient_view, gradient_pieces) = layout.source_access(), layout.out_access(problem.y)
    wide = _is_wide(problem, layout, parts.count + layout.lanes * part_size)
    product = Launch(
        strip_weights,
        device,
        layout.programs,
        (_pointer(problem, "x", offsets), _pointer(problem, "y", offsets), parts.pointer),
        _shared_arguments(problem, device, config, layout)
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

    def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
        product(inputs[0], inputs[1], workspace)
        total(workspace, outputs[0], inputs[0], inputs[1])

    return Plan(run, scratch.size, [product, total])


def packs_weights(problem: ConvProblem, layer: GroupedLayer, config: Strips) -> bool:
    """Lanes that load their own weights at every step need them side by side."""
    is_looped = isinstance(config, VectorStrips) and not config.resident and not layer.for_weights
    return is_looped and not layer.is_planar and problem.w.strides[0] != 1


def planned(problem: ConvProblem, device: Device, config: Strips) -> Plan:
    inner, scratch = in_one_layout(problem), Workspace()
    layer, out = GroupedLayer.of(inner), {FORWARD: "y", BACKWARD_DATA: "x"}.get(problem.direction)
    specs = images(problem)
    copies = {name: packed(specs[name], specs[name].shape[1], device, scratch, name == out) for name in copied(problem)}
    if packs_weights(problem, layer, config):
        copies["w"] = packed(transposed(problem.w), problem.w.shape[0], device, scratch)
        inner = replace(inner, w=transposed(copies["w"].spec))
    layout, offsets = Layout(inner, layer, device, config), {name: copy.offset for name, copy in copies.items()}
    plan = (
        _data(inner, device, config, layout, offsets)
        if out
        else _weights(inner, device, config, layout, offsets, scratch)
    )
    if not copies:
        return plan

    names = ["x", "y"] if layer.for_weights else ["y" if layer.backward else "x", "w", *problem.terms]
    launches = {name: copy.launch for name, copy in copies.items() if copy.launch}
    packs = [(i, launches[name]) for i, name in enumerate(names) if name in launches]
    return between_copies(plan, packs, launches.get(out or ""), scratch.size)
