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
from solvent.ops.conv.solvers.sm90.staging import Staged, stage_nchw
from solvent.ops.conv.solvers.sm90.wgrad_planes_kernel import Shape, Work, sm90_wgrad_planes
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Multiple
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT, TensorMap

_STEP = 64
_RESIDUES = 8


def has_planes(spec: TensorSpec) -> bool:
    """Whether each channel's pixels are contiguous, and each image starts where TMA can."""
    pixels = math.prod(spec.shape[2:])
    inner = [(size, stride) for size, stride in zip(spec.shape[2:], spec.strides[2:], strict=True) if size > 1]
    is_contiguous = all(stride == math.prod(size for size, _ in inner[a + 1 :]) for a, (_, stride) in enumerate(inner))
    image_bytes = spec.strides[0] * spec.dtype.itemsize if spec.shape[0] > 1 else ALIGNMENT
    is_aligned = spec.alignment == ALIGNMENT and image_bytes > 0 and image_bytes % ALIGNMENT == 0
    return (
        is_contiguous and is_aligned and 1 < pixels <= spec.strides[1] and not is_wide(_RESIDUES * 4 * spec.strides[1])
    )


def why_no_planes(problem: ConvProblem) -> str | None:
    if problem.w.shape[1] % _RESIDUES or problem.w.shape[0] // problem.groups % _RESIDUES:
        return f"needs a multiple of {_RESIDUES} channels in each group"
    if not (has_planes(problem.x) and has_planes(problem.y)):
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
        return self.lines if self.lines > 1 else {64: 1, 192: 3}.get(self.m, 2)

    def is_default(self, sizes: Sizes) -> bool:
        return (self.m, self.n, self.lines) == ((64, 64, 2) if sizes.rows <= 64 else (128, 128, 1))

    def is_candidate(self, sizes: Sizes) -> bool:
        return sizes.taps == 1 and self.fits_rows(sizes)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        if not operands.is_pointwise(staged.problem) or staged.problem.bias:
            return "a plane needs a 1x1 filter with stride 1, no padding and no bias"
        return why_no_planes(staged.problem) or PlanesFit(self, staged, device)


_TILES = [(m, n, 1) for m in (128, 192, 256) for n in (64, 96, 128, 192, 256) if m * n <= 192 * 192]
_TILES += [(m, n, lines) for m, lines in ((64, 2), (64, 3), (128, 2)) for n in (32, 64, 128)]

INSTANCES = tuple(PlanesInstance("plane", m, n, 2 * _STEP, lines) for m, n, lines in _TILES)


def planes_map(spec: TensorSpec, period: int, pixels: int, channels: int, is_swizzled: bool = False) -> TensorMap:
    """A view whose rows are a `period` of planes long. A box takes `pixels` of so many `channels` of one residue."""
    (batch, count, *sizes), (image_stride, stride) = spec.shape, spec.strides[:2]
    shape = ((period - 1) * stride + math.prod(sizes), count // period, batch)
    strides = (1, period * stride, image_stride)
    return TensorMap(spec.dtype, shape, strides, (pixels, channels, 1), is_swizzled=is_swizzled)


@dataclass
class PlanesFit(Fit):
    instance: PlanesInstance
    staged: Staged
    device: Device

    def __post_init__(self) -> None:
        instance, problem = self.instance, self.staged.problem
        self.period = _RESIDUES // math.gcd(_RESIDUES, problem.x.strides[1])
        self.rows, self.columns = problem.w.shape[0] // problem.groups, problem.w.shape[1] // self.period
        self.pixels = math.prod(problem.y.shape[2:])
        self.loaded_pixels = self.pixels + _RESIDUES - _RESIDUES // self.period
        self.plane_steps = ceil_div(self.loaded_pixels, _STEP)
        self.steps = problem.y.shape[0] * self.plane_steps
        self.column_tiles = ceil_div(self.period * ceil_div(self.columns, instance.n), instance.lines)
        self.row_tiles = ceil_div(self.rows, instance.m)
        self.tiles = self.column_tiles * self.row_tiles * problem.groups
        self.usual_splits, self.steps_per_split, self.splits = split(problem, self.device, self.tiles, self.steps, 1)
        # Room for the shifts, in an odd multiple of 16 bytes, so that eight rows lie in different banks.
        self.gradient_pixels = _STEP + (8 if instance.lines == 1 else 24)

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        """Also unsplit, a second launch puts the columns in order, and repairs what the next plane's pixels spoil."""
        problem, channels = self.staged.problem, self.period * self.columns
        partials = launches.scratch("partials", torch.float32, self.splits * out.numel)
        self._add_gemm(launches)
        dims, plain = [(self.period, self.columns), (self.columns, 1), (out.shape[0], channels)], [(out.numel, 1)]
        if not out.is_channels_last:
            dims, plain = [dims[2], *dims[:2]], [dims[2], (channels, 1)]
        again = operands_of(problem)
        add_reduction(launches, partials, self.splits, self.usual_splits, "w", out, dims, again, operand_dims=plain)

    def _add_gemm(self, launches: Launches) -> None:
        instance, problem, overlaps = self.instance, self.staged.problem, supports_pdl(self.device)
        vector = math.gcd(4, self.columns)
        work = Work(
            self.tiles * self.splits,
            divisor(1),
            divisor(self.column_tiles),
            divisor(self.row_tiles),
            divisor(problem.groups),
            self.steps,
            self.steps_per_split,
            divisor(self.plane_steps),
            self.pixels,
            problem.x.strides[1],
            problem.y.strides[1],
            divisor(self.period),
            self.rows,
            Multiple(self.columns, vector),
        )
        load_bytes = 2 * (instance.m * self.gradient_pixels + instance.lines * instance.n * _STEP)
        memory = pipeline.memory(self.device, 0, load_bytes, 1, scratch_bytes(instance.warpgroups, 32, 4), a_stages=1)
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            rows=instance.m,
            lines=instance.lines,
            columns=instance.n,
            warpgroups=instance.warpgroups,
            gradient_pixels=self.gradient_pixels,
            vector=vector,
            use_pdl=overlaps,
        )
        x = planes_map(problem.x, self.period, _STEP, instance.n, is_swizzled=True)
        gradient = planes_map(problem.y, _RESIDUES, self.gradient_pixels, instance.m // _RESIDUES)
        launches.launch(
            sm90_wgrad_planes,
            min(work.items, self.device.num_sms),
            (View("x", x), View("y", gradient), "partials"),
            {"work": work, "memory": memory, "shape": Shape(**shape)},
            overlaps=overlaps,
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
