"""The sm_90 instances for the wgrad of 1x1 layers in NCHW, and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.non_finite import operands_of
from solvent.ops.conv.solvers.common.split_k import add_reduction, split
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.config import Fit, Instance, Sizes, compiled_in, scratch_bytes
from solvent.ops.conv.solvers.sm90.staging import Staged, has_contiguous_planes, stage_nchw
from solvent.ops.conv.solvers.sm90.wgrad.planes_kernel import Shape, Work, sm90_wgrad_planes
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Multiple
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT, TensorMap

_STEP = 64
_RESIDUES = 8


def _has_planes(spec: TensorSpec) -> bool:
    """Whether TMA can read the tensor through `planes_map`."""
    image_bytes = spec.strides[0] * spec.dtype.itemsize if spec.shape[0] > 1 else ALIGNMENT
    is_aligned = image_bytes > 0 and image_bytes % ALIGNMENT == 0
    has_stride = math.prod(spec.shape[2:]) <= spec.strides[1] and not is_wide(_RESIDUES * 4 * spec.strides[1])
    return has_contiguous_planes(spec) and is_aligned and has_stride


def why_no_planes(problem: ConvProblem) -> str | None:
    if problem.w.shape[1] % _RESIDUES or problem.w.shape[0] // problem.groups % _RESIDUES:
        return f"needs a multiple of {_RESIDUES} channels in each group"
    if not (_has_planes(problem.x) and _has_planes(problem.y)):
        return f"needs channels first, in images that are aligned to {ALIGNMENT} bytes"
    return None


def stage_planes(problem: ConvProblem, device: Device) -> Staged | str:
    """Takes NCHW operands as they are, or says why no instance can."""
    if why_no_planes(problem):
        return stage_nchw(problem, device)
    return Staged(problem, Launches(problem, device), [], nchw=True)


@dataclass(frozen=True)
class PlanesInstance(Instance):
    """A tile is m of the gradient's channels by `lines` of n channels of x."""

    lines: int

    @property
    def patch_axes(self) -> int:
        return 0

    @property
    def warpgroups(self) -> int:
        return 3 if self.m == 192 or self.lines == 3 else 2

    def is_default(self, sizes: Sizes) -> bool:
        return (self.m, self.n, self.lines) == ((64, 64, 2) if sizes.rows <= 64 else (128, 128, 1))

    def is_candidate(self, sizes: Sizes) -> bool:
        return sizes.taps == 1 and self.fits_rows(sizes)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        if not operands.is_pointwise(staged.problem) or staged.problem.bias:
            return "a plane needs a 1x1 filter with stride 1, no padding and no bias"
        return why_no_planes(staged.problem) or PlanesFit(self, staged, device)


_TILES = [(64, 32, 3), (64, 64, 2), (64, 128, 2), (128, 96, 1), (128, 128, 1), (128, 192, 1), (128, 256, 1)]
_TILES += [(192, 96, 1), (192, 128, 1), (256, 128, 1)]

INSTANCES = tuple(PlanesInstance("plane", m, n, 2 * _STEP, lines) for m, n, lines in _TILES)


def planes_map(spec: TensorSpec, period: int, pixels: int, channels: int, is_swizzled: bool = False) -> TensorMap:
    """A view whose rows are a `period` of planes long. A box takes `pixels` of so many `channels` of one residue."""
    (batch, count, *sizes), (image_stride, stride) = spec.shape, spec.strides[:2]
    shape = ((period - 1) * stride + math.prod(sizes), count // period, batch)
    strides = (1, period * stride, image_stride)
    return TensorMap(spec.dtype, shape, strides, (pixels, channels, 1), is_swizzled=is_swizzled)


def _period(stride: int, alignment: int) -> int:
    """After how many planes, `stride` pixels apart, one starts as far from a multiple of `alignment` as the first."""
    return alignment // math.gcd(alignment, stride)


def _alignments(stride: int, channels: int) -> list[int]:
    """The alignments in pixels whose periods divide the channels, the faster first."""
    return [alignment for alignment in (16, 8) if channels % _period(stride, alignment) == 0]


@dataclass
class PlanesFit(Fit):
    instance: PlanesInstance
    staged: Staged
    device: Device

    def __post_init__(self) -> None:
        instance, problem = self.instance, self.staged.problem
        self.rows, channels = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        self.pixels = math.prod(problem.y.shape[2:])
        x_stride, gradient_stride = problem.x.strides[1], problem.y.strides[1]
        self.gradient_alignment = _alignments(gradient_stride, self.rows)[0]
        self.boxes = _period(gradient_stride, self.gradient_alignment)

        def sizes(alignment: int) -> tuple[int, int]:
            """The column tiles, and the steps of a plane."""
            period = _period(x_stride, alignment)
            lines = period * ceil_div(channels // period, instance.n)
            return ceil_div(lines, instance.lines), ceil_div(self.pixels + alignment - alignment // period, _STEP)

        self.x_alignment = min(_alignments(x_stride, channels), key=lambda alignment: math.prod(sizes(alignment)))
        self.period = _period(x_stride, self.x_alignment)
        self.columns, (self.column_tiles, self.plane_steps) = channels // self.period, sizes(self.x_alignment)
        self.steps = problem.y.shape[0] * self.plane_steps
        self.row_tiles = ceil_div(self.rows, instance.m)
        self.tiles = self.column_tiles * self.row_tiles * problem.groups
        _, self.steps_per_split, self.splits = split(problem, self.device, self.tiles, self.steps, 1)
        usual_tiles = ceil_div(channels, instance.lines * instance.n) * self.row_tiles * problem.groups
        self.usual_splits = max(1, self.device.num_sms // usual_tiles)
        self.padded_columns = self.columns + -self.columns % 4
        # TMA is slow to fill a row with zeros, so the lines share a residue's columns evenly.
        self.line_columns = 4 * ceil_div(self.columns, 4 * ceil_div(self.columns, instance.n))
        self.loaded_rows = min(instance.m, self.rows)
        self.gradient_pixels = _STEP + (16 if instance.lines == 1 else 32)  # with room for the shifts

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        """Also unsplit, a second launch puts the columns in order, and repairs what the next plane's pixels spoil."""
        problem, (filters, channels), row = self.staged.problem, out.shape[:2], self.period * self.padded_columns
        partials = launches.scratch("partials", torch.float32, self.splits * filters * row)
        self._add_gemm(launches)
        dims = [(self.period, self.padded_columns), (self.columns, 1), (filters, row)]
        plain = [(self.period, 1), (self.columns, self.period), (filters, channels)]
        if not out.is_channels_last:
            dims, plain = [dims[2], *dims[:2]], [plain[2], *plain[:2]]
        again, vector = operands_of(problem), math.gcd(4, channels // math.gcd(16, channels))  # for any period
        add_reduction(
            launches, partials, self.splits, self.usual_splits, "w", out, dims, again, operand_dims=plain, widest=vector
        )

    def _add_gemm(self, launches: Launches) -> None:
        instance, problem, overlaps = self.instance, self.staged.problem, supports_pdl(self.device)
        work = Work(
            self.tiles * self.splits,
            divisor(self.column_tiles),
            divisor(self.row_tiles),
            divisor(problem.groups),
            self.steps,
            self.steps_per_split,
            divisor(self.plane_steps),
            self.pixels,
            problem.x.strides[1],
            problem.y.strides[1],
            self.x_alignment,
            self.gradient_alignment,
            divisor(self.period),
            divisor(self.boxes),
            divisor(instance.m // self.boxes),
            self.rows,
            self.columns,
            Multiple(self.line_columns, 4),
            Multiple(self.padded_columns, 4),
        )
        size = 2 * (instance.m * self.gradient_pixels + instance.lines * instance.n * _STEP)
        load_bytes = 2 * (self.loaded_rows * self.gradient_pixels + instance.lines * self.line_columns * _STEP)
        memory = pipeline.memory(self.device, 0, size, 1, scratch_bytes(instance.warpgroups, 32, 4), a_stages=1)
        memory = memory._replace(b=memory.b._replace(load_bytes=load_bytes))
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            rows=instance.m,
            lines=instance.lines,
            columns=instance.n,
            warpgroups=instance.warpgroups,
            gradient_pixels=self.gradient_pixels,
            use_pdl=overlaps,
        )
        x = planes_map(problem.x, self.period, _STEP, self.line_columns, is_swizzled=True)
        gradient = planes_map(problem.y, self.boxes, self.gradient_pixels, self.loaded_rows // self.boxes)
        launches.launch(
            sm90_wgrad_planes,
            min(work.items, self.device.num_sms),
            (View("x", x), View("y", gradient), "partials"),
            {"work": work, "memory": memory, "shape": Shape(**shape)},
            overlaps=overlaps,
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
