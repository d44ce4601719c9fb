"""The sm_90 instances for wgrad in TF32, and their launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.ops.conv.solvers.common.non_finite import operands_of
from solvent.ops.conv.solvers.common.split_k import add_reduction, split, weight_dims
from solvent.ops.conv.solvers.operands import is_pointwise
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.config import IM2COL, ROW, Fit, Instance, Sizes, compiled_in
from solvent.ops.conv.solvers.sm90.loads import Reads, by_im2col, by_patches
from solvent.ops.conv.solvers.sm90.staging import Staged, as_one_row, as_planes, is_readable
from solvent.ops.conv.solvers.sm90.tf32_wgrad.kernel import SECTOR, SIDE, Axis, Shape, Stage, Work, sm90_tf32_wgrad
from solvent.ops.conv.solvers.sm90.wgrad.instances import reads_of
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import MAX_BOX, TensorMap

_MAX_LOADS = 12
"""The most loads of x in one step. The producer keeps each one's place in registers."""
_SCRATCH_BYTES = 512
"""The shared memory that Triton takes to start the warps."""


@dataclass(frozen=True)
class Tf32WgradInstance(Instance):
    """A tile is m of a filter's weights by n filters."""

    waves: int
    """K is split until there are this many items for each SM."""

    @property
    def warpgroups(self) -> int:
        return {64: 1, 192: 3}.get(self.m, 2)

    def is_default(self, sizes: Sizes) -> bool:
        size = 64 if self.load == IM2COL and sizes.depth_bytes <= 64 else 128
        return (self.m, self.n, self.bytes) == (128, 64 if sizes.rows <= 64 else 128, size)

    def is_candidate(self, sizes: Sizes) -> bool:
        """Tiles must be mostly full. More waves help only where one leaves SMs idle."""
        weights = sizes.depth_bytes // 4 * sizes.taps
        down, across = ceil_div(weights, self.m), ceil_div(sizes.rows, self.n)
        is_full = down * self.m <= 1.35 * 64 * ceil_div(weights, 64) + 64 * (weights < 256)
        is_full &= across * self.n <= (1.35 if self.m > 64 else 1.6) * SIDE * ceil_div(sizes.rows, SIDE)
        is_full &= self.load == ROW or self.fits_depth(sizes)
        return is_full and (self.waves == 1 or 16 < down * across * sizes.groups < 256)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        operands = _operands(staged, self.load, self.bytes)
        if isinstance(operands, str):
            return operands
        fit = Tf32WgradFit(self, staged, device, operands)
        if self.waves > 1 and fit.splits == 1:
            return "has nothing to split"
        if fit.loads > _MAX_LOADS:
            return f"needs more than {_MAX_LOADS} loads in a step"
        if not pipeline.fits(device, fit.x_bytes, 3, 4 * SIDE * self.n, 3, _SCRATCH_BYTES):
            return "its loads do not fit in shared memory"
        return fit


# A thread needs 16 registers for each 64 rows of x, which rules out tiles with 192 accumulators.
_TILES = [(64, n) for n in (32, 128, 256)] + [(128, n) for n in (64, 128, 256)]
_TILES += [(192, n) for n in (32, 64, 96, 128, 192)] + [(256, n) for n in (64, 96, 128, 160)]


def _instances(load: str, sizes: Sequence[int], tiles: Sequence[tuple[int, int]]) -> tuple[Tf32WgradInstance, ...]:
    return tuple(
        Tf32WgradInstance(load, m, n, size, waves)
        for m, n in tiles
        for size in sizes
        for waves in ((1, 2, 3) if m >= 192 and n >= 128 else (1,))
        if 4 * m // size <= _MAX_LOADS
    )


IM2COL_INSTANCES = _instances(IM2COL, (128, 64, 32), _TILES)
NCHW_INSTANCES = _instances(ROW, (128,), _TILES)
# In channels last, rows pay only with few filters, where loading x for each tap would take longer than the WGMMAs.
CHANNELS_LAST_INSTANCES = IM2COL_INSTANCES + _instances(ROW, (128,), [(192, 32), (192, 64), (192, 96), (384, 32)])


class Operands(NamedTuple):
    """How x and the gradient are loaded, whatever the tile."""

    x: TensorMap
    axes: tuple[Axis, ...]
    stage: Stage
    channels: int
    """Of x in a load."""
    taps: int
    """That a load serves."""
    pixel_bytes: int
    gradient: TensorSpec
    """With the axes along which the steps go."""
    is_gradient_nchw: bool

    @property
    def lengths(self) -> tuple[int, ...]:
        """The steps along each of the gradient's axes, from the innermost."""
        return ceil_div(self.gradient.shape[-1], SIDE), *self.gradient.shape[-2:1:-1]


@functools.lru_cache(256)
def _operands(staged: Staged, load: str, size: int) -> Operands | str:
    if load == ROW:
        return _by_rows(staged)
    (x, reads), y = reads_of(staged), staged.problem.y
    if isinstance(loads := by_im2col(SIDE, tuple(reads), x.shape[0]), str):
        return loads
    gradient = (planes := as_planes(y)) or as_one_row(y)
    assert gradient
    stage = Stage(SIDE * size, SIDE * size, 4, 0)
    x_map = loads.tensor_map(x, size // 4)
    return Operands(x_map, tuple(map(_axis, reads)), stage, size // 4, 1, size, gradient, bool(planes))


def _axis(reads: Reads) -> Axis:
    return Axis(divisor(reads.positions), reads.first, reads.step, reads.dilation, divisor(reads.taps))


def _by_rows(staged: Staged) -> Operands | str:
    """The loads whose steps go along the last axis. Each has the halo of all its taps, unless those lie far apart."""
    (x, (last, *others)), y = reads_of(staged), staged.problem.y
    if not (is_readable(y) or is_readable(y, len(y.shape) - 1)):
        return "the gradient's rows are not aligned"
    channels, taps = SIDE, last.taps
    if staged.nchw:
        depth, taps = staged.problem.w.shape[1], taps if last.dilation < SIDE * last.step else 1
        start = max((last.first + tap * last.dilation) % SECTOR for tap in range(0, last.taps, taps))
        width = start + (SIDE - 1) * last.step + (taps - 1) * last.dilation + 1
        if width > SIDE:
            channels = ceil_div(depth, ceil_div(depth, SIDE))
            # A warp loads eight channels at once, which an odd number of sectors spreads over all banks.
            width += (SECTOR * (channels >= 8) - width) % (2 * SECTOR)
        if width > MAX_BOX:
            return f"the halo makes a load longer than {MAX_BOX} pixels"
        x_map, size, pixel_bytes = _tensor_map(x, True, width, channels), 4 * width * channels, 4 * last.step
        stage = Stage(size, size + -size % 128, 4 * width, 4 * last.dilation)
    else:
        if last.taps == 1:
            return "a row needs several taps"
        loads = by_patches(1, SIDE, (last, *others), x.shape[0], (last.taps, *(1 for _ in others)), 0)
        if isinstance(loads, str):
            return loads
        x_map, size, pixel_bytes = loads.tensor_map(x, channels), 128 * loads.pixels, 128
        stage = Stage(size, size + -size % 1024, 4, 128 * last.dilation)
    steps = last._replace(positions=ceil_div(last.positions, SIDE), step=SIDE * last.step, taps=last.taps // taps)
    axes = tuple(map(_axis, (steps, *others)))
    return Operands(x_map, axes, stage, channels, taps, pixel_bytes, y, not is_readable(y))


def _tensor_map(spec: TensorSpec, is_nchw: bool, pixels: int, channels: int) -> TensorMap:
    """The descriptor whose box is some channels by some pixels along the last axis."""
    last, *others = range(len(spec.shape) - 1, 1, -1)
    order, box = ((last, 1), (pixels, channels)) if is_nchw else ((1, last), (channels, pixels))
    shape, strides = (tuple(values[dim] for dim in (*order, *others, 0)) for values in (spec.shape, spec.strides))
    return TensorMap(spec.dtype, shape, strides, (*box, *(1 for _ in shape[2:])), is_swizzled=box[0] == SIDE)


@dataclass
class Tf32WgradFit(Fit):
    instance: Tf32WgradInstance
    staged: Staged
    device: Device
    operands: Operands

    def __post_init__(self) -> None:
        instance, problem, operands = self.instance, self.staged.problem, self.operands
        self.steps = operands.gradient.shape[0] * math.prod(operands.lengths)
        self.filters = problem.w.shape[0] // problem.groups
        self.chunks = ceil_div(problem.w.shape[1], operands.channels)
        self.blocks = self.chunks * problem.taps
        # A tile may start within a load.
        load_rows = operands.taps * operands.channels
        spanned = ceil_div(instance.m + load_rows - math.gcd(instance.m, load_rows), load_rows)
        self.loads = min(spanned, self.blocks // operands.taps)
        self.is_direct = self.staged.nchw and operands.x.row_bytes == 128
        self.x_bytes = (spanned if self.is_direct else self.loads) * operands.stage.load_stride
        self.row_tiles = ceil_div(self.blocks * operands.channels, instance.m)
        self.column_tiles = ceil_div(self.filters, instance.n)
        self.tiles = self.row_tiles * self.column_tiles * problem.groups
        splitting = split(problem, self.device, self.tiles, self.steps, instance.waves)
        self.usual_splits, self.steps_per_split, self.splits = splitting
        # The last step of a row or an image may take pixels of x that have no gradient.
        self.may_overrun = not is_pointwise(problem) if instance.load == ROW else operands.is_gradient_nchw

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        problem = self.staged.problem
        channels = self.staged.weight_channels or problem.w.shape[1]
        if channels < out.shape[1]:  # the staging has made taps of some channels
            out = problem.w
        is_final = max(self.splits, self.usual_splits) == 1 and not self.may_overrun
        if is_final and channels == out.shape[1] and out.is_channels_last and out.alignment >= 8:
            self._add_gemm(launches, "w")
            return
        partials = launches.scratch("partials", torch.float32, self.splits * problem.w.numel)
        self._add_gemm(launches, "partials")
        again = operands_of(problem) if self.may_overrun else None
        add_reduction(launches, partials, self.splits, self.usual_splits, "w", out, weight_dims(out, channels), again)

    def _add_gemm(self, launches: Launches, destination: str) -> None:
        instance, problem, operands = self.instance, self.staged.problem, self.operands
        channels, is_nchw = problem.w.shape[1], operands.is_gradient_nchw
        work = Work(
            self.tiles * self.splits,
            divisor(self.row_tiles),
            divisor(self.column_tiles),
            divisor(problem.groups),
            divisor(self.chunks),
            divisor(operands.channels),
            divisor(operands.taps),
            self.blocks,
            self.steps,
            self.splits,
            self.steps_per_split,
            tuple(map(divisor, operands.lengths)),
            operands.gradient.shape[-1],
            channels,
            self.filters,
            channels * problem.taps,
            problem.w.numel,
            operands.stage,
        )
        memory = pipeline.memory(self.device, self.x_bytes, 4 * SIDE * instance.n, 1, _SCRATCH_BYTES)
        overlaps = supports_pdl(self.device)
        shape = compiled_in(
            rows=instance.m,
            columns=instance.n,
            warpgroups=instance.warpgroups,
            loads=self.loads + -self.loads % 4 if instance.load == ROW else 4 * instance.m // instance.bytes,
            pixel_bytes=operands.pixel_bytes,
            is_row=instance.load == ROW,
            is_im2col=bool(operands.x.im2col),
            is_x_nchw=self.staged.nchw,
            is_direct=self.is_direct,
            transposers=0 if is_nchw else 2,
            stores_pairs=not self.staged.nchw and channels % 2 == 0,
            use_pdl=overlaps,
        )
        gradient_map = _tensor_map(operands.gradient, is_nchw, SIDE, SIDE)
        launches.launch(
            sm90_tf32_wgrad,
            min(work.items, self.device.num_sms),
            (View("x", operands.x), View("y", gradient_map), destination),
            {"work": work, "axes": operands.axes, "memory": memory, "shape": Shape(**shape)},
            overlaps=overlaps,
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
