"""Fits an sm_90 wgrad instance to a problem, and adds its launches."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from solvent.core.solver import OPTIONAL
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.common.non_finite import operands_of
from solvent.ops.conv.solvers.common.split_k import add_bias_reduction, add_reduction, fewest_splits, split, weight_dims
from solvent.ops.conv.solvers.sm90 import pipeline, prologue
from solvent.ops.conv.solvers.sm90.config import (
    Fit,
    Instance,
    Sizes,
    compiled_in,
    scratch_bytes,
)
from solvent.ops.conv.solvers.sm90.loads import Loads, Reads
from solvent.ops.conv.solvers.sm90.staging import Staged, as_matrix, as_one_row, is_readable
from solvent.ops.conv.solvers.sm90.wgrad.kernel import sm90_wgrad
from solvent.ops.conv.solvers.sm90.wgrad.tiles import Axis, Shape, Work
from solvent.ops.conv.solvers.source import vector_names
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed, Multiple
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT, TensorMap

_ONES_BYTES = 256
"""Eight rows of 32 bytes, which serve every term of K."""
_MOST_UNSPLIT_TILES = 66
"""With more tiles than half an H100's SMs, one wave does not split K either."""


@dataclass(frozen=True)
class WgradInstance(Instance):
    """A wgrad tile is m of the gradient's channels by `lines` of at most n columns; a step takes k pixels."""

    lines: int
    k: int
    waves: int
    """K is split until there are this many items for each SM. At 0 it is not split, which saves a launch."""
    swapped: int = field(default=0, metadata=OPTIONAL)
    """1 takes x's channels as rows and shifts the gradient for each tap, as few filters leave WGMMA's M half empty."""

    @property
    def warpgroups(self) -> int:
        return self.lines if self.lines > 1 else {64: 1, 192: 3}.get(self.m, 2)

    @property
    def fit_type(self) -> type[WgradFit]:
        return WgradFit

    def is_default(self, sizes: Sizes) -> bool:
        return super().is_default(sizes) and (self.lines, self.k, self.waves) == (1, 64, 1)

    def is_candidate(self, sizes: Sizes) -> bool:
        """Adds narrow blocks, which put more taps into a line. More waves help only where one leaves SMs idle."""
        if self.swapped:
            channels = sizes.depth_bytes // 2
            if sizes.rows / ceil_div(sizes.rows, 64) > 0.9 * channels / ceil_div(channels, 64):
                return False
            sizes = sizes._replace(rows=channels, depth_bytes=2 * sizes.rows)
        is_narrow_of_use = self.patch_axes and (self.lines == 3 or sizes.widest_filter * self.bytes > 256)
        if not (
            self.fits_rows(sizes) and (self.fits_depth(sizes) or (is_narrow_of_use and self.bytes < sizes.depth_bytes))
        ):
            return False
        tiles = ceil_div(sizes.rows, self.m) * ceil_div(sizes.depth_bytes * sizes.taps, 2 * self.n * self.lines)
        tiles *= sizes.groups
        return self.waves == 1 or (16 < tiles < 256 if self.waves else tiles <= _MOST_UNSPLIT_TILES)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        given = staged.problem
        if self.swapped:
            if isinstance(swapped := _swapped(staged), str):
                return swapped
            staged = swapped
        problem, (_, reads) = staged.problem, reads_of(staged)
        if problem.dtype.itemsize != 2:
            return "32-bit WGMMA cannot sum across pixels in channels last"
        blocks, block_axis, line_axis = self.n * 2 // self.bytes, 0, 0
        taps = [1] * len(reads)
        if self.patch_axes:
            wide = [a for a, axis in enumerate(reads[: self.patch_axes]) if axis.taps > 1] or [0]
            block_axis, line_axis = wide[0], wide[-1]
            along = self.lines if block_axis == line_axis else 1
            count = reads[block_axis].taps
            blocks = ceil_div(count, along * ceil_div(count, along * blocks))
            taps[block_axis] = blocks
            taps[line_axis] *= self.lines
            if self.lines > math.prod(axis.taps for axis in reads[: self.patch_axes]):
                return "has more lines than taps"
        loads = self.fitted_loads(staged, device, taps)
        if isinstance(loads, str):
            return loads
        if reason := prologue.why_not_fitting(problem, reads, loads, self.patch_axes):
            return reason
        fit = self.fit_type(self, staged, device, loads, taps, blocks, block_axis, line_axis, given)
        return fit.refusal() or fit

    def fitted_loads(self, staged: Staged, device: Device, taps: list[int]) -> Loads | str:
        """The loads of x for tiles of so many `taps` along each axis, or why there are none."""
        x, reads = reads_of(staged)
        if staged.nchw and not all(is_readable(spec, len(spec.shape) - 1) for spec in (x, staged.problem.y)):
            return f"a row of channels first must be aligned to {ALIGNMENT} bytes"
        return self.loads(staged, self.k, reads, x.shape[0], taps)


@functools.lru_cache(64)
def _swapped(staged: Staged) -> Staged | str:
    """The wgrad of the convolution from y to x. Its weights are these, transposed and flipped."""
    problem = staged.problem
    padding = tuple((taps - 1) * dilation - padding for taps, _, padding, dilation in problem.axes)
    sizes = zip(problem.x.shape[2:], problem.y.shape[2:], problem.padding, padding, strict=True)
    if problem.features or max(problem.stride) > 1 or min(padding) < 0 or any(x + p != y + q for x, y, p, q in sizes):
        return "swapping needs a stride of 1, even padding that the filter spans, and nothing fused"
    shape = (problem.x.shape[1], problem.y.shape[1] // problem.groups, *problem.filter)
    w = TensorSpec.dense(shape, problem.dtype, channels_last=True)
    return replace(staged, problem=replace(problem, x=problem.y, w=w, y=problem.x, padding=padding))


@functools.lru_cache(64)
def reads_of(staged: Staged) -> tuple[TensorSpec, list[Reads]]:
    """x as it is read, and how along each axis from the innermost."""
    problem = staged.problem
    if matrix := as_matrix(staged):
        return matrix, [Reads.in_order(matrix.shape[2])]
    axes = zip(problem.x.shape[2:], problem.y.shape[2:], problem.axes, strict=True)
    return problem.x, [Reads.forward(size, positions, *axis) for size, positions, axis in axes][::-1]


@dataclass
class WgradFit(Fit):
    instance: WgradInstance
    staged: Staged
    device: Device
    loads: Loads
    taps: list[int]
    """The taps of each axis in one tile."""
    blocks: int
    block_axis: int
    line_axis: int
    given: ConvProblem
    """The problem before any swap of its operands."""

    def __post_init__(self) -> None:
        instance, problem = self.instance, self.staged.problem
        (self.x, self.reads), self.channels = reads_of(self.staged), instance.bytes // 2
        self.piece = math.gcd(32, self.channels)
        self.rows, self.chunks = problem.w.shape[0] // problem.groups, ceil_div(problem.w.shape[1], self.channels)
        self.tap_tiles = [ceil_div(axis.taps, count) for axis, count in zip(self.reads, self.taps, strict=True)]
        loads_a_step = 1 if instance.patch_axes else instance.lines * self.blocks
        self.x_bytes = loads_a_step * self.loads.pixels * instance.bytes
        self.column_tiles = ceil_div(self.chunks * math.prod(self.tap_tiles), loads_a_step)
        self.row_tiles = ceil_div(self.rows, instance.m)
        self.tiles = self.column_tiles * self.row_tiles * problem.groups
        splitting = split(problem, self.device, self.tiles, self.loads.total, instance.waves)
        self.usual_splits, self.steps_per_split, self.splits = splitting
        columns = self.blocks * self.channels
        self.accumulators = instance.m * instance.lines * columns // (128 * instance.warpgroups)  # of a thread
        # A warpgroup of rewriters takes the registers that a third consumer or a large tile needs.
        has_room = instance.warpgroups == 1 or (instance.m * instance.lines == 128 and columns <= 192)
        self.rewriters = 2 if self.staged.nchw else prologue.warps(problem, has_room)
        self.ones_bytes = _ONES_BYTES if problem.bias else 0
        self.scratch_bytes = scratch_bytes(instance.warpgroups, self.piece, 4) + self.ones_bytes

    def refusal(self) -> str | None:
        instance, problem = self.instance, self.staged.problem
        if not instance.waves and fewest_splits(problem) > 1:
            return "one split of so many pixels would lose accuracy"
        if instance.waves > 1 and self.splits == 1:
            return "has nothing to split"
        if problem.bias and self.rewriters and self.accumulators >= 192:  # the assembler would wait for each WGMMA
            return "has no registers for the bias gradient"
        if not pipeline.fits(self.device, 2 * instance.m * instance.k, 3, self.x_bytes, 3, self.scratch_bytes):
            return "its loads do not fit in shared memory"
        return None

    @property
    def takes_other_pixels(self) -> bool:
        """Whether zeros that stand for no gradient meet pixels of x, as in a patch at the edge."""
        pairs = zip(self.reads, self.loads.extents, strict=True)
        return bool(self.instance.swapped) or any(axis.positions % extent for axis, extent in pairs)

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        if not (bias := self.staged.problem.bias):
            self._add_weights(launches, out)
            return
        shares = self.column_tiles * self.instance.lines
        partials = launches.scratch("bias_partials", torch.float32, self.splits * shares * bias.numel)
        self._add_weights(launches, out)
        add_bias_reduction(launches, partials, self.splits * shares, self.usual_splits * shares, bias)

    def _add_weights(self, launches: Launches, out: TensorSpec) -> None:
        w = self.given.w
        channels = self.staged.weight_channels or w.shape[1]
        is_split = max(self.splits, self.usual_splits) > 1  # so that a tiny image needs no other kernel
        if is_split or self.takes_other_pixels or channels != out.shape[1] or not out.is_channels_last:
            partials = launches.scratch("partials", torch.float32 if is_split else out.dtype, self.splits * w.numel)
            self._add_gemm(launches, "partials", partials.dtype)
            again = operands_of(self.given) if self.instance.patch_axes else None
            add_reduction(
                launches, partials, self.splits, self.usual_splits, "w", out, weight_dims(out, channels), again
            )
        else:
            self._add_gemm(launches, "w", out.dtype)

    def _gradient_map(self) -> TensorMap:
        y = self.staged.problem.y
        if self.instance.patch_axes:
            return replace(self.loads, box=(*self.loads.extents, 1)).tensor_map(y, sm90_wgmma.ROWS)
        row = as_one_row(y)
        assert row
        return TensorMap(y.dtype, row.shape[1:], row.strides[1:], (sm90_wgmma.ROWS, self.instance.k))

    def _add_gemm(self, launches: Launches, destination: str, dtype: torch.dtype) -> None:
        instance, problem, loads, reads = self.instance, self.staged.problem, self.loads, self.reads
        line_taps = self.blocks if self.block_axis == self.line_axis else 1
        axes = tuple(
            Axis(
                divisor(loads.counts[a]),
                loads.extents[a],
                axis.first,
                axis.step * loads.extents[a],
                axis.dilation,
                axis.taps,
                divisor(self.tap_tiles[a]),
                self.taps[a],
                line_taps * (a == self.line_axis),
                int(a == self.block_axis),
            )
            for a, axis in enumerate(reads)
        )
        block_rows, line_rows = instance.k, instance.k * self.blocks
        if instance.patch_axes:
            block_rows = reads[self.block_axis].dilation * math.prod(loads.box[: self.block_axis])
            line_rows = line_taps * reads[self.line_axis].dilation * math.prod(loads.box[: self.line_axis])
        is_swapped, channels = bool(instance.swapped), self.given.w.shape[1]
        vector = math.gcd(channels, 16 // dtype.itemsize)
        work = Work(
            self.tiles * self.splits,
            divisor(self.column_tiles),
            divisor(self.row_tiles),
            divisor(problem.groups),
            divisor(self.chunks),
            self.chunks * math.prod(self.tap_tiles),
            loads.total,
            self.steps_per_split,
            Multiple(self.rows, vector) if is_swapped else self.rows,
            problem.w.shape[1] if is_swapped else Multiple(channels, vector),
            Multiple(channels * problem.taps, vector),
            Multiple(problem.w.numel, vector),
            line_rows * instance.bytes,
            block_rows * instance.bytes,
            ceil_div(self.steps_per_split, self.column_tiles * instance.lines),
            prologue.arguments(
                problem, reads, self.x.shape[0], loads, bool(instance.patch_axes), self.channels, self.rewriters
            ),
        )
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            rows=instance.m,
            lines=instance.lines,
            blocks=self.blocks,
            channels=self.channels,
            pixels=instance.k,
            piece=self.piece,
            warpgroups=instance.warpgroups,
            is_patch=bool(instance.patch_axes),
            is_swapped=is_swapped,
            is_im2col=bool(loads.im2col),
            nchw_boxes=loads.nchw_boxes,
            rewriters=self.rewriters,
            vector=vector,
            use_pdl=supports_pdl(self.device),
            ones_bytes=self.ones_bytes,
        )
        arguments = {"work": work, "axes": axes, "shape": Shape(**shape)}
        self.add_kernel(launches, min(work.items, self.device.num_sms), destination, arguments)

    def add_kernel(self, launches: Launches, programs: int, destination: str, arguments: dict[str, Any]) -> None:
        instance, problem, loads = self.instance, self.staged.problem, self.loads
        memory = pipeline.memory(self.device, 2 * instance.m * instance.k, self.x_bytes, 1, self.scratch_bytes)
        memory = memory._replace(size=memory.size + self.ones_bytes)
        x_strides = loads.group_rows * instance.bytes, arguments["work"].block_bytes
        matrices = pipeline.Matrices(
            sm90_wgmma.Matrix(*map(Fixed, (128, not loads.nchw_boxes, 1024, 0))),
            sm90_wgmma.Matrix(Fixed(instance.bytes), Fixed(True), *x_strides),
        )
        maps = loads.tensor_map(self.x, self.channels), self._gradient_map()
        operands = map(View, ("y", "x") if instance.swapped else ("x", "y"), maps)
        launches.launch(
            sm90_wgrad,
            programs,
            (*operands, vector_names(problem), destination, "bias_partials"),
            arguments | {"memory": memory, "matrices": matrices},
            overlaps=supports_pdl(self.device),
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
