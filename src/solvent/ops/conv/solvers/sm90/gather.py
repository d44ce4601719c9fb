"""The sm_90 instances for fprop and dgrad that gather from NCHW in place, and their launches."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.epilogue import epilogue_names
from solvent.ops.conv.solvers.sm90 import pipeline, staging
from solvent.ops.conv.solvers.sm90.config import Fit, Instance, Sizes, compiled_in
from solvent.ops.conv.solvers.sm90.fprop_dgrad import ARGUMENT_BYTES
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import Work
from solvent.ops.conv.solvers.sm90.fprop_dgrad_geometry import LayerGeometry, geometry_of
from solvent.ops.conv.solvers.sm90.fprop_dgrad_weights import are_transposed, weights_of
from solvent.ops.conv.solvers.sm90.gather_kernel import Axis, Layer, Shape, sm90_gather_fprop_dgrad
from solvent.ops.conv.solvers.sm90.gather_rows import Planes
from solvent.ops.conv.solvers.sm90.loads import Reads
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor, power_of_two_above
from solvent.runtime.launch import INT32_LIMIT, Fixed
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT

GATHER, IMAGES = "gather", "images"
_SECTOR_BYTES = 32
_LOADERS = 2
_STORED_BYTES = 64 * 1024


def _has_planes(spec: TensorSpec) -> bool:
    axes = zip(spec.shape[:1:-1], spec.strides[:1:-1], _plane_strides(spec), strict=True)
    is_dense = all(size == 1 or stride == wanted for size, stride, wanted in axes)
    return is_dense and spec.alignment == ALIGNMENT and math.prod(spec.shape[2:]) > 1


def _has_gaps(problem: ConvProblem) -> bool:
    return problem.direction == BACKWARD_DATA and max(problem.stride) > 1


def _plane_strides(spec: TensorSpec) -> list[int]:
    """The strides of a contiguous plane, innermost first."""
    return list(itertools.accumulate(spec.shape[:2:-1], operator.mul, initial=1))


def stage(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem, of which only the weights may need a copy, or says why it cannot be."""
    if not (_has_planes(problem.inputs[0]) and _has_planes(problem.outputs[0])):
        return f"needs channels first, with contiguous planes, and tensors that are aligned to {ALIGNMENT} bytes"
    if _has_gaps(problem) and (problem.taps > 1 or any(problem.padding) or problem.is_fused or problem.bias):
        return "takes a stride only with a filter of one tap, no padding and no epilogue"
    if reason := staging.group_refusal(problem):
        return reason
    launches = Launches(problem, device)
    inner = staging.with_operands(problem, problem.inputs[0], staging.readable_weights(launches, problem))
    return Staged(inner, launches, staging.copies_in(inner, launches), nchw=True)


def _why_not_whole(problem: ConvProblem, layer: LayerGeometry, pixels: int) -> str | None:
    """Why tiles of `pixels` cannot take whole images, each in one bulk copy."""
    if math.prod(axis.positions for axis in layer.reads) > pixels:
        return "an image does not fit in a tile"
    for spec in (problem.inputs[0], problem.outputs[0]):
        size = math.prod(spec.shape[2:])
        run = math.gcd(size * spec.shape[1] // layer.groups, spec.strides[0])
        if spec.strides[1] != size or run * layer.itemsize % ALIGNMENT:
            return f"needs images without gaps, in multiples of {ALIGNMENT} bytes"
    return "takes whole images only for a filter of one tap" if problem.taps > 1 or any(problem.padding) else None


@dataclass(frozen=True)
class GatherInstance(Instance):
    """A tile is m pixels by n channels."""

    @property
    def consumers(self) -> int:
        return 3 if self.m % 3 == 0 else 2

    def is_default(self, sizes: Sizes) -> bool:
        return self.load == GATHER and (self.m, self.n, self.bytes) == (
            192,
            64 if sizes.rows <= 64 else 128,
            128 if sizes.depth_bytes > 64 else 64,
        )

    def is_candidate(self, sizes: Sizes) -> bool:
        return sizes.rows + -sizes.rows % self.n <= 1.2 * (sizes.rows + -sizes.rows % 64)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        layer = geometry_of(staged)
        if isinstance(layer, str):
            return layer
        if self.load == IMAGES and (reason := _why_not_whole(staged.problem, layer, self.m)):
            return reason
        fit = GatherFit(self, staged, device, layer)
        if not fit.has_room(2, 2):
            return "its loads do not fit in shared memory"
        return fit


_TILES = {
    GATHER: (*((192, n) for n in (64, 96, 128, 160, 192)), (128, 256), (256, 128), (384, 64)),
    IMAGES: ((128, 64), (128, 128), (128, 256), (192, 128), (192, 192), (256, 64), (256, 128), (384, 96)),
}
INSTANCES = (
    *(GatherInstance(load, m, n, size) for load, tiles in _TILES.items() for m, n in tiles for size in (128, 64)),
    *(GatherInstance(GATHER, 192, n, 32) for n in (64, 128)),
)


def _rows(
    spec: TensorSpec, groups: int, pixels: int, tile_step: int, axes: Sequence[tuple[int, int]], first: int, halo: int
) -> tuple[Planes, int]:
    """The rows for tiles of `pixels`, and how far a window must start before its first pixel.

    `axes` has the pixels along each axis, and the elements from one to the next. Pixels read from `first` on, and
    `halo` elements further.
    """
    itemsize, size = spec.dtype.itemsize, math.prod(spec.shape[2:])
    unit = ALIGNMENT // itemsize
    slack = unit - math.gcd(unit, *spec.strides[:2])
    pitch = ceil_div(size + slack, unit) * unit
    # Each pixel lies one step after the last, plus a jump for each axis that it wraps round.
    before, after, period, covered, alignment = 0, halo + 1 + slack, 1, 0, unit
    for count, step in (*axes, (1, pitch)):
        jump = step - covered
        jumps = (period - math.gcd(tile_step, period) + pixels - 1) // period
        before, after = before + max(0, -jump) * jumps, after + max(0, jump) * jumps
        alignment = math.gcd(alignment, jump * (tile_step if period == 1 else 1))
        period, covered = period * count, step * count
    window = ceil_div(before + after + unit - alignment + (first - before) % alignment, unit) * unit
    # A warp touches eight pixels in each of four rows, which must lie in different banks.
    spacing = 8 * itemsize
    row_bytes = window * itemsize + (spacing - window * itemsize) % (2 * spacing)
    images, channels = spec.shape[0], spec.shape[1] // groups
    return Planes(images, channels, size, *spec.strides[:2], divisor(pitch), window, row_bytes), before


def _whole_planes(spec: TensorSpec, groups: int, images: int, rows: int) -> Planes:
    """So many `rows` of whole images, as they lie in the tensor."""
    size = math.prod(spec.shape[2:])
    sizes = spec.shape[0], spec.shape[1] // groups, size, *spec.strides[:2]
    return Planes(*sizes, divisor(rows * size), images * size, size * spec.dtype.itemsize)


def _stored_rows(channels: int, row_bytes: int) -> int:
    """The channels that are stored at a time. It is a power of two if not all, so that sizes share kernels."""
    most = max(8, power_of_two_above(_STORED_BYTES // row_bytes + 1) // 2)
    return min(channels, most)


class GatherFit(Fit):
    def __init__(self, instance: GatherInstance, staged: Staged, device: Device, layer: LayerGeometry) -> None:
        self.instance, self.staged, self.device, self.layer = instance, staged, device, layer
        source, out = staged.problem.inputs[0], staged.problem.outputs[0]
        self.strides = _plane_strides(source)
        reads = list(zip(layer.reads, self.strides, strict=True))
        self.first = sum(axis.first * stride for axis, stride in reads)
        halo = sum(axis.farthest_shift * stride for axis, stride in reads)
        steps = [(axis.positions, axis.step * stride) for axis, stride in reads]
        self.out_steps = [len(phases) * step for phases, step in zip(layer.phases, _plane_strides(out), strict=True)]
        self.depth, gaps = instance.bytes // layer.itemsize, _has_gaps(staged.problem)
        positions = math.prod(axis.positions for axis in layer.reads)
        self.pixels, self.rounding, self.tile_images = layer.batch * positions, 1, instance.m // positions
        self.is_ragged = gaps or math.gcd(positions, *out.strides[:2]) * layer.itemsize % ALIGNMENT > 0
        is_in_order = all(axis == Reads.in_order(axis.size) for axis in layer.reads)
        self.in_pairs = is_in_order and math.gcd(positions, *source.strides[:2], *out.strides[:2]) % 2 == 0
        if instance.load == IMAGES:
            self.tile_step, self.lead = self.tile_images * positions, 0
            out_row_bytes = self.tile_images * math.prod(out.shape[2:]) * layer.itemsize
            self.stored_rows = _stored_rows(instance.n, out_row_bytes)
            self.source = _whole_planes(source, layer.groups, self.tile_images, self.depth)
            self.out = _whole_planes(out, layer.groups, self.tile_images, self.stored_rows)
            self.source_bytes = self.depth * self.source.window * layer.itemsize
        else:
            # Where stores take most time, tiles overlap by a sector, so that none stores part of one inside a plane.
            is_misaligned = math.gcd(positions, *out.strides[:2]) * layer.itemsize % _SECTOR_BYTES
            if (
                is_misaligned
                and not gaps
                and positions >= 2 * instance.m
                and layer.depth * staged.problem.taps <= 2 * layer.rows
            ):
                self.rounding = _SECTOR_BYTES // layer.itemsize
            self.tile_step = instance.m - (self.rounding & -2)
            self.source, self.lead = _rows(source, layer.groups, instance.m, self.tile_step, steps, self.first, halo)
            steps = [(axis.positions, step) for axis, step in zip(layer.reads, self.out_steps, strict=True)]
            # With gaps, a tile writes all up to the next one's first pixel.
            self.out, _ = _rows(out, layer.groups, instance.m + gaps, self.tile_step, steps, 0, 0)
            out_row_bytes = self.out.window * layer.itemsize | 16
            self.out, self.stored_rows = (
                self.out._replace(row_bytes=out_row_bytes),
                _stored_rows(instance.n, out_row_bytes),
            )
            self.source_bytes = self.depth * self.source.row_bytes
        self.row_tiles, self.chunks = ceil_div(layer.rows, instance.n), ceil_div(layer.depth, self.depth)
        self.tiles = self.row_tiles * layer.groups * ceil_div(self.pixels, self.tile_step)
        self.weight_bytes = (instance.n + -instance.n % sm90.ROWS * are_transposed(staged.problem)) * instance.bytes
        self.out_bytes = self.stored_rows * out_row_bytes
        self.scratch_bytes = ARGUMENT_BYTES + self.out_bytes
        self.programs = min(self.tiles, device.num_sms)

    def has_room(self, weights: int, source: int) -> bool:
        """Whether shared memory holds so many stages."""
        return pipeline.fits(self.device, self.weight_bytes, weights, self.source_bytes, source, self.scratch_bytes)

    @property
    def resident_stages(self) -> int:
        """The pipeline stages that keep the weights resident, if a program's tiles share them and they fit. Else 0."""
        steps = self.chunks * self.staged.problem.taps
        stages = steps * ceil_div(2, steps)
        return stages if self.has_room(stages, 3) and self.programs % (self.row_tiles * self.layer.groups) == 0 else 0

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        problem, layer, instance = self.staged.problem, self.layer, self.instance
        weights = weights_of(problem, layer, instance.n, self.depth)
        axes = tuple(
            Axis(
                divisor(reads.positions),
                reads.first,
                reads.step,
                reads.dilation,
                reads.size,
                self.strides[a],
                self.out_steps[a],
                layer.tap_steps[a] * weights.strides[a],
                (layer.phases[a][0]._replace(weight=layer.phases[a][0].weight * weights.strides[a]),),
            )
            for a, reads in enumerate(layer.reads)
        )
        sizes = self.weight_bytes, self.source_bytes, problem.taps, self.scratch_bytes
        memory = pipeline.memory(self.device, *sizes, self.resident_stages)
        memory = memory._replace(size=memory.size + self.out_bytes)
        work = Work(
            self.tiles,
            divisor(1),
            divisor(self.tiles),
            divisor(self.row_tiles),
            divisor(layer.groups),
            layer.depth,
            (),
            self.chunks,
            self.chunks,
            self.resident_stages or INT32_LIMIT - 1,
            weights.boxes,
            divisor(1),
            0,
            Fixed(None),  # type: ignore[arg-type]
            Fixed(None),
        )
        skipped = ceil_div(max(0, self.lead - self.first), self.source.pitch.value)
        bias_stride = problem.bias.strides[0] if problem.bias else 0
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            itemsize=layer.itemsize,
            rows=instance.n,
            pixels=instance.m,
            depth=self.depth,
            consumers=instance.consumers,
            in_pairs=self.in_pairs,
            has_gaps=_has_gaps(problem),
            loaders=0 if instance.load == IMAGES else _LOADERS,
            stored_rows=self.stored_rows,
            patch_axes=problem.rank,
            phases=1,
            multicast=1,
            skipped_terms=0,
            cluster_bytes=0,
            gathers_moments=False,
            use_pdl=supports_pdl(self.device),
        )
        source_name, _, out_name = operands.operand_names(problem)
        launches.launch(
            sm90_gather_fprop_dgrad,
            self.programs,
            (View("w", weights.tensor_map), source_name, out_name, epilogue_names(problem)),
            {
                "work": work,
                "axes": axes,
                "layer": Layer(
                    self.source,
                    self.out,
                    self.pixels,
                    skipped,
                    -self.lead,
                    self.tile_step,
                    self.rounding,
                    tuple(row * self.source.row_bytes for row in range(8, self.depth, 8)),
                    self.depth,
                    int(self.is_ragged),
                    self.tile_images,
                    self.out_bytes,
                    bias_stride,
                ),
                "memory": memory,
                "matrices": pipeline.Matrices(weights.matrix, ()),
                "shape": Shape(**shape, activation=kind(problem.activation)),
            },
            overlaps=supports_pdl(self.device),
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
