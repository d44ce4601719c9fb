"""The sm_90 solvers for layers with a few input channels, which read x in place, and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.common.split_k import add_reduction, fewest_splits
from solvent.ops.conv.solvers.epilogue import epilogue_names
from solvent.ops.conv.solvers.operands import unaligned
from solvent.ops.conv.solvers.sm90 import costs, pipeline
from solvent.ops.conv.solvers.sm90.config import Fit, Instance, Sizes, compiled_in, scratch_bytes
from solvent.ops.conv.solvers.sm90.few_channels.stem_fprop_kernel import Output, sm90_stem_fprop
from solvent.ops.conv.solvers.sm90.few_channels.stem_tiling import (
    COPIED_ELEMENTS,
    COPIED_ROWS,
    Terms,
    Tiling,
    Workers,
    best_tiling,
)
from solvent.ops.conv.solvers.sm90.few_channels.stem_wgrad_kernel import Splits, sm90_stem_wgrad
from solvent.ops.conv.solvers.sm90.few_channels.stem_windows import Axis, Shape, Work
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.sm90.staging import Staged, as_one_row, as_planes, copied, copies_in, is_readable
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed, Multiple
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT, TensorMap

_MAX_CHANNELS, _MAX_WORDS = 8, 512
_GRADIENT_BYTES = 24 * 1024
"""Of a consumer's stages."""
_WINDOW_BYTES = 44 * 1024
_SPARE_BYTES = 5120
"""For the mbarriers, the alignment, the bias and gain, and the words that fill up a window's last row."""
# Fitted to an H100. Cycles are an SM's.
_CYCLE, _BYTE_SECONDS = 6e-10, 3.66e-13
_FPROP_SECONDS, _WGRAD_SECONDS = 3.3e-6, 1.2e-5
_GATHER_CYCLES, _WGRAD_GATHER_CYCLES = 37.0, 52.0
_WGMMA_WAIT_CYCLES, _WGRAD_WAIT_CYCLES, _STORE_WAIT_CYCLES = 220.0, 200.0, 450.0
_PARTIAL_SECTOR_SLOWNESS = 1.9


def _planes(spec: TensorSpec) -> TensorSpec | None:
    """The gradient in channels first, if TMA can start a load at each of its planes."""
    return as_planes(spec) if spec.strides[1] != 1 and math.prod(spec.shape[2:][-2:]) % 8 == 0 else None


def _stage(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the gradient of wgrad, which alone may need a copy."""
    if problem.x.shape[1] > _MAX_CHANNELS or problem.groups > 1:
        return f"is for one group of at most {_MAX_CHANNELS} input channels"
    if max(problem.dilation) > 1 or problem.residual or problem.taps == 1:
        return "needs several taps, no dilation and no residual"
    if Terms.of(problem).words > _MAX_WORDS:
        return f"needs a filter of at most {4 * _MAX_WORDS} bytes"
    launches, y = Launches(problem, device), problem.y
    if problem.direction == FORWARD and not (y.is_channels_first or y.is_channels_last):
        return "needs an output in channels first or last"
    if problem.direction == BACKWARD_WEIGHTS and not (_planes(y) or (is_readable(y) and as_one_row(y))):
        problem = replace(problem, y=copied(launches, "y", y))
    return Staged(problem, launches, copies_in(problem, launches))


@dataclass(frozen=True)
class StemInstance(Instance):
    """A tile has n filters. In wgrad it has m terms, and in fprop each warpgroup takes 64 of m pixels."""

    def is_default(self, sizes: Sizes) -> bool:
        """The least tile that holds the layer, or the largest."""
        filters, terms = ceil_div(sizes.rows, 32) * 32, ceil_div(sizes.taps * sizes.depth_bytes, 128) * 64
        return self.n == filters if self in FPROP_INSTANCES else (self.m, self.n) == (min(terms, 192), min(filters, 64))

    def is_candidate(self, sizes: Sizes) -> bool:
        return self.n < sizes.rows + 32

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        problem = staged.problem
        if problem.direction == FORWARD and problem.w.shape[0] > self.n:
            return "has too few filters"
        fit = (StemFprop if problem.direction == FORWARD else StemWgrad)(self, staged, device)
        return fit if fit.found else "no window fits in shared memory"


FPROP_INSTANCES = tuple(StemInstance("window", m, n, 128) for m, n in ((256, 32), (256, 64), (192, 96), (192, 128)))
WGRAD_INSTANCES = tuple(StemInstance("window", m, n, 128) for m in (64, 128, 192) for n in (32, 64))


class StemFit(Fit):
    """What fprop and wgrad share."""

    found: Tiling | None
    warpgroups: int
    piece: int

    def __init__(self, instance: StemInstance, staged: Staged, device: Device) -> None:
        self.instance, self.staged, self.device = instance, staged, device
        self.problem, self.terms = staged.problem, Terms.of(staged.problem)
        x = self.problem.x
        is_dense = x.strides[-1] == x.shape[1] == self.terms.padded and (x.strides[1] == 1 or x.shape[1] == 1)
        self.may_take_vectors = is_dense and x.alignment == ALIGNMENT
        full = ALIGNMENT // x.dtype.itemsize
        are_rows_aligned = math.gcd(full, x.shape[-1] * x.shape[1], x.strides[0], *x.strides[2:-1]) == full
        self.vector = full if self.may_take_vectors and are_rows_aligned else 1
        self.x_name = "x" if self.may_take_vectors else unaligned("x", x.dtype)

    @property
    def tiling(self) -> Tiling:
        assert self.found
        return self.found

    def seconds(self) -> float:
        y, moving = self.problem.y, self.staged.min_bytes * _BYTE_SECONDS
        if self.problem.direction != FORWARD:
            return _WGRAD_SECONDS + costs.soft_max(self.tiling.cycles * _CYCLE, moving)
        if not y.is_channels_last and self.tiling.line_pixels * y.dtype.itemsize % 32:
            moving *= _PARTIAL_SECTOR_SLOWNESS
        return _FPROP_SECONDS + costs.soft_max(self.tiling.cycles * _CYCLE, moving)

    def _window_bytes(self, others: int) -> int:
        return min(_WINDOW_BYTES, (self.device.shared_bytes - others - _SPARE_BYTES) // self.warpgroups)

    def _arguments(self, b: pipeline.Pipeline, pixel_vector: int, vector: int, **constants: Any) -> dict[str, Any]:
        """The arguments of both kernels. `b` holds WGMMA's b; its a comes from registers."""
        problem, tiling, terms, x, w = self.problem, self.tiling, self.terms, self.problem.x, self.problem.w
        axes = [
            Axis(divisor(problem.y.shape[d]), x.shape[d], step, padding, x.strides[d], w.strides[d])
            for d, (_, step, padding, _) in enumerate(problem.axes, 2)
        ]
        columns, rows, slices = (axes[::-1] + [Axis(divisor(1), 1, 1, 0, 0, 0)] * 2)[:3]
        slice_bytes, line = tiling.rows * tiling.row_bytes, tiling.line_pixels
        work = Work(
            columns,
            rows,
            slices,
            tiling.tiles,
            tiling.pixels,
            divisor(ceil_div(line, tiling.pixels)),
            Multiple(line, pixel_vector),
            divisor(math.prod(problem.y.shape[2:][-2:]) // line),
            x.strides[0],
            x.strides[1],
            int(self.vector > 1) if self.may_take_vectors else Fixed(0),
            Multiple(w.shape[0], vector),
            pipeline.end(b) + 1024,
            terms.filter[2] * slice_bytes,
            slice_bytes,
            tiling.row_bytes,
        )
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            itemsize=terms.itemsize,
            channels=x.shape[1],
            padded=terms.padded,
            **dict(zip(("filter_columns", "filter_rows", "filter_slices"), terms.filter, strict=True)),
            lead=terms.lead,
            row_words=terms.row_words,
            filters=self.instance.n,
            piece=self.piece,
            warpgroups=self.warpgroups,
            copied_rows=COPIED_ROWS,
            copied_elements=COPIED_ELEMENTS,
            vector=pixel_vector * vector,
            use_pdl=supports_pdl(self.device),
            **constants,
        )
        size = work.window_start + self.warpgroups * work.window_bytes + 16
        return {"work": work, "memory": pipeline.Memory(size, pipeline.after(b, 0, 0), b), "shape": Shape(**shape)}

    def _launch(self, launches: Launches, kernel: Any, programs: int, tensors: Any, arguments: dict[str, Any]) -> None:
        programs, reserved = min(programs, self.device.num_sms), pipeline.reserved_bytes(arguments["memory"])
        launches.launch(
            kernel, programs, tensors, arguments, overlaps=supports_pdl(self.device), reserved_bytes=reserved
        )


class StemFprop(StemFit):
    def __init__(self, instance: StemInstance, staged: Staged, device: Device) -> None:
        super().__init__(instance, staged, device)
        terms, n = self.terms, instance.n
        self.warpgroups, self.piece = instance.m // sm90_wgmma.ROWS, math.gcd(n, 128 // terms.itemsize)
        self.weight_bytes = ceil_div(terms.words, 32) * n * 128
        room = self._window_bytes(self.weight_bytes + scratch_bytes(self.warpgroups, self.piece, terms.itemsize))
        busy = ceil_div(terms.words, 8) * (_GATHER_CYCLES + n / 4) + 1.5 * n * terms.itemsize
        waiting = ceil_div(terms.words, 32) * _WGMMA_WAIT_CYCLES + n // self.piece * _STORE_WAIT_CYCLES
        workers = Workers(self.warpgroups * device.num_sms, self.warpgroups, room, busy, waiting)
        self.found = best_tiling(terms, self.problem.y.shape, workers, True, self.vector)

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        problem, w, full = self.problem, self.problem.w, 16 // self.terms.itemsize
        filters, pixels = out.shape[1], math.prod(out.shape[2:])
        pixels_fastest = not out.is_channels_last or filters == 1
        vector = 1 if pixels_fastest else math.gcd(full, filters)
        pixel_vector = full if pixels_fastest and self.tiling.line_pixels % full == 0 else 1
        constants = {"blocks": 1, "pixels_fastest": pixels_fastest}
        arguments = self._arguments(pipeline.after(None, self.weight_bytes, 1), pixel_vector, vector, **constants)
        arguments["output"] = Output(
            Multiple(filters * pixels, pixel_vector * vector),
            Multiple(pixels, pixel_vector) if pixels_fastest else Fixed(1),
            Fixed(1) if pixels_fastest else Multiple(filters, vector),
            w.strides[0],
            w.strides[1],
            problem.bias.strides[0] if problem.bias else 0,
            Fixed(self.terms.padded * self.terms.steps[0] * self.terms.itemsize % 16 == 8),
            kind(problem.activation),
        )
        arguments["matrix"] = sm90_wgmma.Matrix(*map(Fixed, (128, False, 1024, 0)))
        tensors = self.x_name, unaligned("w", w.dtype), "y", epilogue_names(problem)
        self._launch(launches, sm90_stem_fprop, self.tiling.tiles, tensors, arguments)


class StemWgrad(StemFit):
    def __init__(self, instance: StemInstance, staged: Staged, device: Device) -> None:
        super().__init__(instance, staged, device)
        y, blocks, n = self.problem.y, instance.m // sm90_wgmma.ROWS, instance.n
        self.warpgroups, self.piece = 3 if blocks * n <= 64 else 2, 16  # as the registers allow
        self.term_tiles, self.filter_tiles = ceil_div(2 * self.terms.words, instance.m), ceil_div(y.shape[1], n)
        self.usual_splits = max(1, self.warpgroups * device.num_sms // (self.term_tiles * self.filter_tiles))
        self.planes = _planes(y)
        room = self._window_bytes(self.warpgroups * _GRADIENT_BYTES + scratch_bytes(self.warpgroups, self.piece, 4))
        busy, waiting = 4 * blocks * (_WGRAD_GATHER_CYCLES + n / 4) + n, (1 + blocks) * _WGRAD_WAIT_CYCLES
        workers = Workers(self.usual_splits, self.warpgroups, room, busy, waiting)
        self.found = best_tiling(self.terms, y.shape, workers, not self.planes or y.shape[-1] % 8 == 0, self.vector)

    def _gradient_map(self) -> TensorMap:
        y, n, line = self.problem.y, self.instance.n, self.tiling.line_pixels
        outer = math.prod(y.shape[2:]) // line, y.shape[0]
        if self.planes:
            return TensorMap(y.dtype, (line, y.shape[1], *outer), (1, y.strides[1], line, y.strides[0]), (64, n, 1, 1))
        row = as_one_row(y)
        assert row
        strides = 1, row.strides[2], line * row.strides[2], y.strides[0]
        return TensorMap(y.dtype, (y.shape[1], line, *outer), strides, (n, 64, 1, 1))

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        problem, terms, size, gradient = self.problem, self.terms, 128 * self.instance.n, self._gradient_map()
        count = min(self.tiling.tiles, ceil_div(fewest_splits(problem), self.usual_splits) * self.usual_splits)
        partials = launches.scratch("partials", torch.float32, count * out.shape[0] * 2 * terms.words)
        stages = pipeline.after(None, size, self.warpgroups * (_GRADIENT_BYTES // size))
        constants = {"blocks": self.instance.m // sm90_wgmma.ROWS, "pixels_fastest": bool(self.planes)}
        arguments, items = self._arguments(stages, 1, 1, **constants), count * self.term_tiles * self.filter_tiles
        arguments["splits"] = Splits(items, count, divisor(self.term_tiles), divisor(self.filter_tiles))
        arguments["matrix"] = sm90_wgmma.Matrix(
            *map(Fixed, (gradient.row_bytes, not self.planes, 8 * gradient.row_bytes, 0))
        )
        tensors = View("y", gradient), self.x_name, "partials"
        self._launch(launches, sm90_stem_wgrad, ceil_div(items, self.warpgroups), tensors, arguments)
        taps = 2 * terms.row_words * terms.filter[1], 2 * terms.row_words, terms.padded
        dims = zip(out.strides, out.shape, (2 * terms.words, 1, *taps[-problem.rank :]), strict=True)
        add_reduction(launches, partials, count, self.usual_splits, "w", out, [dim[1:] for dim in sorted(dims)])


class StemSolver(HopperSolver):
    def __init__(self, direction: str, instances: tuple[StemInstance, ...]) -> None:
        super().__init__(f"conv.hopper.stem_{direction}", direction, instances, _stage)
        self.features = frozenset()

    def estimate(self, fit: Fit) -> float:
        assert isinstance(fit, StemFit)
        return fit.seconds()

    def preference(self, problem: ConvProblem, device: Device) -> float:
        """Above the copying solver's, whose lead is small where it has one."""
        return 0.7


SOLVERS = StemSolver(FORWARD, FPROP_INSTANCES), StemSolver(BACKWARD_WEIGHTS, WGRAD_INSTANCES)
