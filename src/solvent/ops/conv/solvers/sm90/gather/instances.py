"""The sm_90 instances for fprop and dgrad that gather from NCHW in place, and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from solvent.activations.kernels import kind
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.epilogue import epilogue_names
from solvent.ops.conv.solvers.sm90 import pipeline, staging
from solvent.ops.conv.solvers.sm90.config import Fit, Instance, Sizes, compiled_in
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Work
from solvent.ops.conv.solvers.sm90.fprop_dgrad.geometry import LayerGeometry, geometry_of
from solvent.ops.conv.solvers.sm90.fprop_dgrad.instances import ARGUMENT_BYTES
from solvent.ops.conv.solvers.sm90.fprop_dgrad.weights import are_transposed, weights_of
from solvent.ops.conv.solvers.sm90.gather import layout as gather_layout
from solvent.ops.conv.solvers.sm90.gather.kernel import Axis, Layer, Shape, sm90_gather_fprop_dgrad
from solvent.ops.conv.solvers.sm90.gather.layout import has_gaps, plane_alignment, plane_strides
from solvent.ops.conv.solvers.sm90.loads import Reads
from solvent.ops.conv.solvers.sm90.staging import Staged
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import INDEX_64_FROM, ceil_div, divisor, power_of_two_above
from solvent.runtime.launch import INT32_LIMIT
from solvent.runtime.overlap import supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT

GATHER, IMAGES = "gather", "images"
_LOADERS = 2
_STORED_BYTES = {GATHER: 48 * 1024, IMAGES: 64 * 1024}
"""The most of a tile that waits in shared memory to be stored."""


def stage(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem, of which only the weights may need a copy, or says why it cannot be."""
    if not all(map(staging.has_contiguous_planes, (problem.x, problem.y))):
        return f"needs channels first, with contiguous planes, and tensors that are aligned to {ALIGNMENT} bytes"
    if has_gaps(problem) and (problem.taps > 1 or any(problem.padding) or problem.is_fused or problem.bias):
        return "takes a stride only with a filter of one tap, no padding and no epilogue"
    if reason := staging.group_refusal(problem):
        return reason
    launches = Launches(problem, device)
    inner = staging.with_operands(problem, problem.inputs[0], staging.readable_weights(launches, problem))
    return Staged(inner, launches, staging.copies_in(problem, launches), nchw=True)


@dataclass(frozen=True)
class GatherInstance(Instance):
    """A tile is m pixels by n channels. Its `load` is `gather` for any run of pixels, or `images` for whole ones."""

    @property
    def consumers(self) -> int:
        return 3 if self.m % 3 == 0 else 2

    def is_default(self, sizes: Sizes) -> bool:
        channels, size = 64 if sizes.rows <= 64 else 128, 128 if sizes.depth_bytes > 64 else 64
        return (self.load, self.m, self.n, self.bytes) == (GATHER, 192, channels, size)

    def is_candidate(self, sizes: Sizes) -> bool:
        is_filled = sizes.rows + -sizes.rows % self.n <= 1.2 * (sizes.rows + -sizes.rows % 64)
        return is_filled and (self.load == GATHER or sizes.taps == 1)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        layer = geometry_of(staged)
        if isinstance(layer, str):
            return layer
        if self.load == IMAGES and (reason := gather_layout.why_not_whole(staged.problem, layer, self.m)):
            return reason
        fit = GatherFit(self, staged, device, layer)
        if layer.batch * max(fit.layout.source.pitch.value, fit.layout.out.pitch.value) >= INDEX_64_FROM // 2:
            return "counts its positions in 32 bits"
        return fit if fit.has_room(2, 2) else "its loads do not fit in shared memory"


_TILES = {
    GATHER: (*((192, n) for n in (64, 96, 128, 160, 192)), (128, 256), (256, 128), (384, 64)),
    IMAGES: ((128, 64), (128, 128), (128, 256), (192, 128), (192, 192), (256, 64), (256, 128)),
}
INSTANCES = (
    *(GatherInstance(load, m, n, size) for load, tiles in _TILES.items() for m, n in tiles for size in (128, 64)),
    *(GatherInstance(GATHER, 192, n, 32) for n in (64, 128)),
)


class GatherFit(Fit):
    def __init__(self, instance: GatherInstance, staged: Staged, device: Device, layer: LayerGeometry) -> None:
        self.instance, self.staged, self.device, self.layer, problem = instance, staged, device, layer, staged.problem
        row_bytes = instance.m * layer.itemsize * math.prod(map(len, layer.phases))
        most_rows = power_of_two_above(_STORED_BYTES[instance.load] // row_bytes + 1) // 2
        self.depth, self.stored_rows = instance.bytes // layer.itemsize, min(instance.n, max(8, most_rows))
        lay_out = gather_layout.as_images if instance.load == IMAGES else gather_layout.in_windows
        self.layout = lay_out(problem, layer, instance.m, self.depth, self.stored_rows)
        self.row_tiles, self.chunks = ceil_div(layer.rows, instance.n), ceil_div(layer.depth, self.depth)
        self.tiles = self.row_tiles * layer.groups * ceil_div(layer.batch * layer.positions, self.layout.tile_step)
        self.programs = min(self.tiles, device.num_sms)
        self.weight_bytes = (instance.n + -instance.n % sm90_wgmma.ROWS * are_transposed(problem)) * instance.bytes
        self.scratch_bytes = ARGUMENT_BYTES + self.layout.out_bytes

    def has_room(self, weights: int, source: int) -> bool:
        """Whether shared memory holds so many stages."""
        sizes = self.weight_bytes, weights, self.layout.source_bytes, source
        return pipeline.fits(self.device, *sizes, self.scratch_bytes)

    @property
    def resident_stages(self) -> int:
        """The pipeline stages that keep the weights resident, if a program's tiles share them and they fit. Else 0."""
        steps = self.chunks * self.layer.taps
        stages = steps * ceil_div(2, steps)
        return stages if self.has_room(stages, 3) and self.programs % (self.row_tiles * self.layer.groups) == 0 else 0

    @property
    def in_pairs(self) -> bool:
        """Whether one access can take two pixels of the source, and without gaps, of the output."""
        problem = self.staged.problem
        is_even = min(map(plane_alignment, (problem.inputs[0], problem.outputs[0]))) > self.layer.itemsize
        return is_even and all(axis == Reads.in_order(axis.size) for axis in self.layer.reads)

    @property
    def is_ragged(self) -> bool:
        """Whether a tile's part of a plane may start or end inside a vector."""
        return has_gaps(self.staged.problem) or plane_alignment(self.staged.problem.outputs[0]) < ALIGNMENT

    def _axes(self, weight_strides: list[int]) -> tuple[Axis, ...]:
        problem, layer = self.staged.problem, self.layer
        strides, out_steps = plane_strides(problem.inputs[0]), gather_layout.out_steps(problem, layer)
        axes = []
        for a, (reads, (phase, *_)) in enumerate(zip(layer.reads, layer.phases, strict=True)):
            source = reads.first, reads.step, reads.dilation, reads.size, strides[a]
            weights = layer.tap_steps[a] * weight_strides[a], (phase._replace(weight=phase.weight * weight_strides[a]),)
            axes.append(Axis(divisor(reads.positions), *source, out_steps[a], *weights))
        return tuple(axes)

    def _layer(self) -> Layer:
        problem, layout = self.staged.problem, self.layout
        reach = max(0, layout.lead - gather_layout.first_read(problem, self.layer))
        return Layer(
            source=layout.source,
            out=layout.out,
            pixels=self.layer.batch * self.layer.positions,
            skipped_images=ceil_div(reach, layout.source.pitch.value),
            window_offset=-layout.lead,
            tile_step=layout.tile_step,
            tile_images=layout.tile_step // self.layer.positions,
            rounding=layout.rounding,
            is_ragged=int(self.is_ragged),
            row_offsets=tuple(row * layout.source.row_bytes for row in range(8, self.depth, 8)),
            stage_rows=self.depth,
            buffer_bytes=layout.out_bytes,
            bias_stride=problem.bias.strides[0] if problem.bias else 0,
        )

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        problem, layer, instance, overlaps = self.staged.problem, self.layer, self.instance, supports_pdl(self.device)
        weights = weights_of(problem, layer, instance.n, self.depth)
        sizes = self.weight_bytes, self.layout.source_bytes, layer.taps, self.scratch_bytes
        memory = pipeline.memory(self.device, *sizes, self.resident_stages)
        memory = memory._replace(size=memory.size + self.layout.out_bytes)
        work = Work(
            items=self.tiles,
            tiles=divisor(self.tiles),
            row_tiles=divisor(self.row_tiles),
            groups=divisor(layer.groups),
            depth=layer.depth,
            chunks=self.chunks,
            chunks_per_split=self.chunks,
            weight_loads=self.resident_stages or INT32_LIMIT - 1,
            weight_boxes=weights.boxes,
        )
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            itemsize=layer.itemsize,
            rows=instance.n,
            pixels=instance.m,
            depth=self.depth,
            consumers=instance.consumers,
            loaders=0 if instance.load == IMAGES else _LOADERS,
            in_pairs=self.in_pairs,
            has_gaps=has_gaps(problem),
            stored_rows=self.stored_rows,
            patch_axes=problem.rank,
            use_pdl=overlaps,
        )
        source_name, _, out_name = operands.operand_names(problem)
        launches.launch(
            sm90_gather_fprop_dgrad,
            self.programs,
            (View("w", weights.tensor_map), source_name, out_name, epilogue_names(problem)),
            {
                "work": work,
                "axes": self._axes(weights.strides),
                "layer": self._layer(),
                "memory": memory,
                "matrices": pipeline.Matrices(weights.matrix, weights.matrix),
                "shape": Shape(**shape, activation=kind(problem.activation)),
            },
            overlaps=overlaps,
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
