"""The sm_90 solvers for unstrided layers with few output channels, and their launches."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, SOURCES, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import transposed
from solvent.ops.conv.solvers.epilogue import epilogue_names
from solvent.ops.conv.solvers.sm90 import costs, pipeline, sources
from solvent.ops.conv.solvers.sm90.config import ROW, Fit, Instance, Sizes, compiled_in, scratch_bytes
from solvent.ops.conv.solvers.sm90.few_channels.strip_kernel import Axis, Shape, Work, sm90_strip
from solvent.ops.conv.solvers.sm90.loads import Loads
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.sm90.staging import Staged, copied, copies_in, is_readable, stage, with_operands
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed, Multiple
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import MAX_BOX, TensorMap

_CHANNELS = (8, 16, 32, 48)
_MAX_COLUMNS = 192
"""Of a WGMMA."""
# Fitted to an H100. Cycles are an SM's.
_CYCLE, _BYTE_SECONDS, _START_SECONDS = 7.1e-10, 3.66e-13, 2e-6
_WGMMA_CYCLES, _STEP_CYCLES, _LOAD_CYCLES = 15.4, 4.3, 14.6
_STEP_WAIT_CYCLES, _ROW_WAIT_CYCLES, _ITEM_WAIT_CYCLES = 30.0, 605.0, 380.0
_PARTIAL_SECTOR_BYTES = 91.0


def stage_rows(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem in channels last, with the summed channels innermost in the weights too."""
    if problem.outputs[0].shape[1] > _CHANNELS[-1] or problem.groups > 1:
        return f"is for one group of at most {_CHANNELS[-1]} output channels"
    if problem.taps == 1 or max(problem.stride) > 1 or problem.residual:
        return "needs several taps, no stride and no residual"
    if problem.rank > 1 and problem.dilation[-2] > 1:
        return "needs neighbouring rows in the filter"
    if problem.direction == FORWARD:
        staged = stage(problem, device)
        is_usable = isinstance(staged, str) or is_readable(staged.problem.w)
        return staged if is_usable else "needs weights whose filters are not innermost"
    launches, y, w = Launches(problem, device), problem.y, problem.w
    w = w if is_readable(w, 0) else transposed(copied(launches, "w", transposed(w)))
    inner = with_operands(problem, y if is_readable(y) else copied(launches, "y", y), w)
    return Staged(inner, launches, copies_in(inner, launches))


@dataclass(frozen=True)
class StripInstance(Instance):
    """It takes up to m channels, and each of its warpgroups 64 of n pixels."""

    def is_default(self, sizes: Sizes) -> bool:
        return self.is_candidate(sizes) and self.n == (192 if self.m == 8 else 128)

    def is_candidate(self, sizes: Sizes) -> bool:
        return self.m == min(m for m in _CHANNELS if m >= sizes.rows) and self.fits_depth(sizes)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        problem = staged.problem
        if problem.outputs[0].shape[1] > self.m:
            return "has too few channels"
        if reason := sources.why_not_fitting(staged, self):
            return reason
        fit = StripFit(self, staged, device)
        if fit.filter_rows * self.m > _MAX_COLUMNS or fit.strip.box > MAX_BOX:
            return "the filter is too large"
        stages = 2 * fit.warpgroups
        if not pipeline.fits(device, fit.weight_bytes, 1, fit.stage_bytes, stages, fit.scratch_bytes):
            return "the weights do not fit in shared memory"
        return fit


INSTANCES = tuple(
    StripInstance(ROW, m, n, size)
    for m in _CHANNELS
    for n in (128, 192)
    for size in (128, 64, 32)
    if n == 128 or m == 8
)
"""A third warpgroup helps only where the WGMMAs are short."""


class Strip(NamedTuple):
    """The pixels of a WGMMA: `width` of each of so many `images`, which lie `pitch` apart in M and `box` in a load."""

    width: int
    images: int
    pitch: int
    box: int


@functools.lru_cache(256)
def _strip(width: int, batch: int, halo: int, pixels_fastest: bool) -> Strip:
    """The strip that needs the fewest WGMMAs. These step over the halo only if each image has eight pixels."""
    boxes = {images: min(width + halo, (sm90_wgmma.ROWS + halo) // images) for images in range(1, 9)}
    strips = [Strip(box - halo, images, box, box) for images, box in boxes.items() if box > halo]
    strips += [Strip(8, 8, 8, 8 + halo)] * (halo <= 8)

    def cost(strip: Strip) -> float:
        narrowness = 1 + 8 * pixels_fastest / strip.width  # in channels first, short rows fill sectors only in part
        return ceil_div(width, strip.width) * ceil_div(batch, strip.images) * narrowness

    return min(strips, key=cost)


def _sector_waste(out: TensorSpec, strip: Strip) -> float:
    """The bytes for each output that would take as long as the stores' partly filled sectors do."""
    if not operands.pixels_fastest(out):
        return 0
    alignment = math.gcd(32, math.gcd(out.shape[-1], strip.width) * out.dtype.itemsize)
    return (2 - alignment / 16) * _PARTIAL_SECTOR_BYTES / min(32, strip.width)


@functools.lru_cache(256)
def _walk(height: int, strips: int, halo: int, workers: int) -> int:
    """The rows of an item that let the busiest warpgroup end first."""
    counts = {max(1, waves * workers // strips) for waves in range(1, 9)} | {1, 2, 3, 4}
    lengths = sorted({ceil_div(height, count) for count in counts}, reverse=True)
    return min(lengths, key=lambda rows: ceil_div(strips * ceil_div(height, rows), workers) * (rows + halo))


class StripFit(Fit):
    def __init__(self, instance: StripInstance, staged: Staged, device: Device) -> None:
        self.instance, self.staged, self.device = instance, staged, device
        problem, out = staged.problem, staged.problem.outputs[0]
        (self.width, self.height, self.slices), batch = (*out.shape[:1:-1], 1, 1)[:3], out.shape[0]
        self.filter_columns, self.filter_rows, self.filter_slices = (*problem.filter[::-1], 1, 1)[:3]
        halo, self.warpgroups = (self.filter_columns - 1) * problem.dilation[-1], instance.n // sm90_wgmma.ROWS
        self.strip = _strip(self.width, batch, halo, operands.pixels_fastest(out))
        strips = ceil_div(self.width, self.strip.width) * self.slices * ceil_div(batch, self.strip.images)
        self.rows = _walk(self.height, strips, self.filter_rows - 1, self.warpgroups * device.num_sms)
        self.items = strips * ceil_div(self.height, self.rows)
        self.chunks = ceil_div(problem.inputs[0].shape[1] * problem.dtype.itemsize, instance.bytes)
        self.weight_bytes = problem.taps * self.chunks * instance.m * instance.bytes
        self.stage_bytes = max(self.strip.box * self.strip.images, sm90_wgmma.ROWS + halo) * instance.bytes
        self.piece = math.gcd(instance.m, 32)
        self.scratch_bytes = scratch_bytes(self.warpgroups, self.piece, problem.dtype.itemsize)

    def seconds(self) -> float:
        """A WGMMA is bound by the tensor cores or by shared memory, and a row also waits for its own stores."""
        instance, out = self.instance, self.staged.problem.outputs[0]
        columns, loads = instance.m * self.filter_rows, self.filter_slices * self.chunks
        step = instance.bytes / 32 * max(columns / 2, _WGMMA_CYCLES + columns / 4) + _STEP_CYCLES
        row = loads * (self.filter_columns * step + _LOAD_CYCLES)
        waiting = row + loads * self.filter_columns * _STEP_WAIT_CYCLES + _ROW_WAIT_CYCLES
        each, rows = ceil_div(self.items, self.device.num_sms), self.rows + self.filter_rows - 1
        turns = ceil_div(each, self.warpgroups)
        busy = costs.soft_max(each * rows * row, turns * (rows * waiting + _ITEM_WAIT_CYCLES))
        moved = self.staged.min_bytes + out.numel * _sector_waste(out, self.strip)
        return _START_SECONDS + costs.soft_max(busy * _CYCLE, moved * _BYTE_SECONDS)

    def _axis(self, a: int, extent: int, vector: int) -> Axis:
        """The axis `a`, counted from the innermost. One that the problem lacks has a single position."""
        problem, out = self.staged.problem, self.staged.problem.outputs[0]
        if a >= problem.rank:
            return Axis(divisor(1), 1, 1, 0, 1, 1, Multiple(0, vector))
        (taps, _, padding, dilation), size = problem.axes[-1 - a], out.shape[-1 - a]
        sign, stride = 1 if problem.direction == FORWARD else -1, Multiple(out.strides[-1 - a] * (size > 1), vector)
        return Axis(divisor(ceil_div(size, extent)), extent, size, -sign * padding, taps, sign * dilation, stride)

    def _weights(self, depth: int) -> TensorMap:
        problem = self.staged.problem
        w = problem.w if problem.direction == FORWARD else transposed(problem.w)
        shape, strides = ((t[1], t[0], *t[:1:-1], 1, 1)[:5] for t in (w.shape, w.strides))
        return TensorMap(w.dtype, shape, strides, (depth, self.instance.m, 1, self.filter_rows, 1))

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        instance, problem, strip = self.instance, self.staged.problem, self.strip
        depth, pixels_fastest = instance.bytes // problem.dtype.itemsize, operands.pixels_fastest(out)
        vector = 1 if pixels_fastest else operands.vector_along(out, 1, out.shape[1])
        batch_stride = Multiple(out.strides[0] * (out.shape[0] > 1), vector)
        work = Work(
            self.items,
            self._axis(0, strip.width, vector),
            self._axis(1, self.rows, vector),
            self._axis(2, 1, vector),
            Axis(divisor(1), strip.images, out.shape[0], 0, 1, 1, batch_stride),
            divisor(strip.pitch),
            problem.inputs[0].shape[1],
            self.chunks,
            sources.starts(self.staged),
            Multiple(out.shape[1], vector),
            operands.channel_stride(out),
            problem.bias.strides[0] if problem.bias else 0,
        )
        memory = pipeline.memory(self.device, self.weight_bytes, self.stage_bytes, 1, self.scratch_bytes, 1)
        memory = memory._replace(b=memory.b._replace(load_bytes=strip.box * strip.images * instance.bytes))
        group_rows = strip.box if strip.pitch < strip.box else 8
        matrices = pipeline.Matrices(
            sm90_wgmma.Matrix(Fixed(instance.bytes), Fixed(False), group_rows * instance.bytes, Fixed(0)),
            sm90_wgmma.Matrix(*map(Fixed, (instance.bytes, False, 8 * instance.bytes, 0))),
        )
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            rank=problem.rank,
            channels=instance.m,
            filter_rows=self.filter_rows,
            depth=depth,
            piece=self.piece,
            warpgroups=self.warpgroups,
            cat_coordinate=sources.coordinate(self.staged),
            pixels_fastest=pixels_fastest,
            vector=vector,
            use_pdl=supports_pdl(self.device),
        )
        loads = Loads((), (), 0, (strip.box, *[1] * (problem.rank - 1), strip.images))
        maps = sources.tensor_maps(self.staged, loads, depth), View("w", self._weights(depth))
        launches.launch(
            sm90_strip,
            min(self.items, self.device.num_sms),
            (*maps, operands.operand_names(problem)[2], epilogue_names(problem)),
            {
                "work": work,
                "memory": memory,
                "matrices": matrices,
                "shape": Shape(**shape, activation=kind(problem.activation)),
            },
            overlaps=supports_pdl(self.device),
            reserved_bytes=pipeline.reserved_bytes(memory),
        )


class StripSolver(HopperSolver):
    features = frozenset({SOURCES})

    def estimate(self, fit: Fit) -> float:
        assert isinstance(fit, StripFit)
        return fit.seconds()

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.78


SOLVERS = tuple(
    StripSolver(f"conv.hopper.strip_{direction}", direction, INSTANCES, stage_rows)
    for direction in (FORWARD, BACKWARD_DATA)
)
