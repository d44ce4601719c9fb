"""The Hopper solvers of attention: their tile shapes, shared memory and launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches, View
from solvent.kernels import sm90, sm90_wgmma
from solvent.kernels.sm90_attention import BOX, PIECE
from solvent.ops.attention.problem import BACKWARD, FORWARD, AttentionProblem
from solvent.ops.attention.solvers.operands import why_not_vectors
from solvent.ops.attention.solvers.row_terms import add_row_terms
from solvent.ops.attention.solvers.sm90.backward import attention_backward_sm90
from solvent.ops.attention.solvers.sm90.forward import attention_forward_sm90
from solvent.ops.attention.solvers.sm90.tiles import Layout, Strides, Work
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.runtime import indexing
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed, Multiple, map_leaves
from solvent.runtime.tensor_map import TensorMap

_T = TypeVar("_T")
_BARRIER_BYTES = 1024
_COMPILER_BYTES = 1024
_MAX_STAGES = 4
_MAX_DEPTH, _MAX_BACKWARD_DEPTH = 512, 192
_MAX_WIDTH = 256
"""WGMMA's largest N, whose accumulator takes half of a thread's registers."""


@dataclass(frozen=True)
class Tiling(Config):
    warpgroups: int
    columns: int


@dataclass(frozen=True)
class Columns(Config):
    """The columns of a step in the launch for dq, and in that for dk and dv. Both have two warpgroups."""

    dq: int
    dkv: int


# By the largest head size that they serve. Scores get the registers that the results leave.
_FORWARD = {
    64: (Tiling(3, 128), Tiling(2, 128), Tiling(2, 208), Tiling(3, 80)),
    128: (Tiling(2, 128), Tiling(2, 80)),
    256: (Tiling(2, 80), Tiling(2, 64)),
    _MAX_DEPTH: (Tiling(2, 64),),
}
_BACKWARD = {
    64: Columns(128, 128),
    96: Columns(128, 96),
    128: Columns(128, 80),
    160: Columns(64, 48),
    _MAX_BACKWARD_DEPTH: Columns(64, 32),
}


def _by_depth(table: Mapping[int, _T], problem: AttentionProblem) -> _T:
    return next(entry for most, entry in table.items() if max(problem.depth, problem.value_depth) <= most)


def _relative_time(problem: AttentionProblem, device: Device, tiling: Tiling) -> float:
    """Fitted on an H100: a step costs 16 columns more than it has, and a tile 200. Three warpgroups overlap best."""
    rows = sm90_wgmma.ROWS * tiling.warpgroups
    waves = ceil_div(problem.batch * problem.heads * ceil_div(problem.queries, rows), device.num_sms)
    steps: float = ceil_div(problem.keys, tiling.columns)
    if problem.causal:
        steps = min(steps, (problem.queries + rows + tiling.columns) / (2 * tiling.columns))
    return waves * (steps * (tiling.columns + 16) + 200) * (rows + 32)


def _round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def _layout(problem: AttentionProblem, device: Device, tiling: Tiling, by_keys: bool = False) -> Layout:
    rows, columns = sm90_wgmma.ROWS * tiling.warpgroups, tiling.columns
    # A wide q leaves room for one step of k. Loading that in halves still overlaps it with the products.
    slices = ceil_div(problem.depth, _MAX_WIDTH)
    depth = _round_up(problem.depth, PIECE if slices == 1 else BOX * slices)
    value_depth = _round_up(problem.value_depth, PIECE)
    if problem.direction == FORWARD and value_depth > _MAX_WIDTH:
        value_depth = _round_up(value_depth // 2, BOX)
    loads = [
        2 * rows * (_round_up(depth, BOX) + _round_up(value_depth, BOX) * (problem.direction == BACKWARD)),
        2 * columns * _round_up(depth // slices, BOX),
        2 * columns * _round_up(value_depth, BOX) + 8 * columns * by_keys,
    ]
    sizes, stages = [_round_up(load, sm90.SWIZZLE_SPAN) for load in loads], [1, slices, 1]
    left = device.shared_bytes - _BARRIER_BYTES - _COMPILER_BYTES - sm90.SWIZZLE_SPAN
    left -= sum(size * count for size, count in zip(sizes, stages, strict=True))
    for i in (1, 2, 0, *[1, 2] * (_MAX_STAGES - 2)):
        if sizes[i] <= left:
            stages[i], left = stages[i] + 1, left - sizes[i]
    resident = pipeline.Pipeline(_BARRIER_BYTES, 0, stages[0], sizes[0], loads[0])
    first = pipeline.after(resident, loads[1], stages[1])
    second = pipeline.after(first, loads[2], stages[2])
    shape = tiling.warpgroups, rows, columns, depth, value_depth, slices
    memory = resident, first, second, 8 * sum(stages), pipeline.end(second)
    return Layout(triton_type(problem.dtype), *shape, problem.causal, by_keys, *memory)


def why_not_hopper(problem: AttentionProblem, device: Device, max_depth: int = _MAX_DEPTH) -> str | None:
    if reason := sm90.why_unavailable(device):
        return reason
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return "needs fp16 or bf16"
    if problem.mask or problem.dropout:
        return "takes no dropout, and no mask but the causal one"
    if problem.depth > max_depth or problem.value_depth > max_depth:
        return f"needs a head size up to {max_depth}"
    if any(spec.numel >= indexing.INDEX_64_FROM * spec.shape[0] for spec in problem.outputs):
        return "needs samples of fewer than 2^31 elements"
    return why_not_vectors(problem)


class _Hopper(Direct[AttentionProblem]):
    max_depth: int

    def refusal(self, problem: AttentionProblem, device: Device) -> str | None:
        return why_not_hopper(problem, device, self.max_depth)

    def preference(self, problem: AttentionProblem, device: Device) -> float:
        return 0.9


def _launch(
    launches: Launches,
    kernel: Any,
    problem: AttentionProblem,
    layout: Layout,
    operands: Sequence[str],
    tensors: Sequence[Any],
    results: Sequence[str],
    pitch: int = 0,
) -> None:
    """The first and the fourth of the `operands` belong to the rows."""
    specs = problem.named_inputs | problem.named_outputs
    maps = []
    for i, name in enumerate(operands):
        spec, box = specs[name], (BOX, layout.columns if i in (1, 2) else layout.rows, 1, 1)
        maps.append(View(name, TensorMap(spec.dtype, spec.shape[::-1], spec.strides[::-1], box)))
    (batch, heads, rows, _), columns = specs[operands[0]].shape, specs[operands[1]].shape[2]
    parts, row_tiles = ceil_div(problem.value_depth, layout.value_depth), ceil_div(rows, layout.rows)
    count = batch * heads * row_tiles * parts
    work = Work(count, divisor(parts), divisor(row_tiles), divisor(heads), divisor(problem.group), rows, columns, pitch)
    strides = tuple(
        Strides(*(Multiple(each, 8) for each in (*specs[name].strides[:3], specs[name].shape[3]))) for name in results
    )
    arguments = {
        "work": work,
        "strides": strides[0] if problem.direction == FORWARD else strides,
        "layout": map_leaves(Fixed, layout),
    }
    programs, reserved = min(count, launches.device.num_sms), layout.size + sm90.SWIZZLE_SPAN
    launches.launch(kernel, programs, [tuple(maps), *tensors], arguments, ["scale"], reserved_bytes=reserved)


class HopperForward(_Hopper):
    max_depth = _MAX_DEPTH

    def configs(self, problem: AttentionProblem, device: Device) -> list[Tiling]:
        return sorted(_by_depth(_FORWARD, problem), key=lambda tiling: _relative_time(problem, device, tiling))

    def launch(self, problem: AttentionProblem, config: Tiling, launches: Launches) -> None:
        layout, statistics = _layout(problem, launches.device, config), ("peak", "z_inv") * problem.statistics
        _launch(launches, attention_forward_sm90, problem, layout, "qkv", ["y", statistics], ["y"])


class HopperBackward(_Hopper):
    max_depth = _MAX_BACKWARD_DEPTH

    def configs(self, problem: AttentionProblem, device: Device) -> list[Columns]:
        return [_by_depth(_BACKWARD, problem)]

    def launch(self, problem: AttentionProblem, config: Columns, launches: Launches) -> None:
        pitch, kernel = _round_up(problem.queries, config.dkv), attention_backward_sm90
        add_row_terms(problem, launches, pitch, True)
        layout = _layout(problem, launches.device, Tiling(2, config.dq))
        _launch(launches, kernel, problem, layout, ["q", "k", "v", "dy"], ["terms", ("dq",)], ["dq"], pitch)
        layout = _layout(problem, launches.device, Tiling(2, config.dkv), True)
        _launch(launches, kernel, problem, layout, ["k", "q", "dy", "v"], ["terms", ("dk", "dv")], ["dk", "dv"], pitch)


SOLVERS = (HopperForward("attention.hopper.fwd", FORWARD), HopperBackward("attention.hopper.bwd", BACKWARD))
