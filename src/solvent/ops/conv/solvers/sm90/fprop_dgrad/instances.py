"""The sm_90 instances for fprop and dgrad, and their launches."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field

import torch

from solvent.activations.kernels import kind
from solvent.activations.spec import Activation
from solvent.core.solver import OPTIONAL, stored_as
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches, View
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.epilogue import Epilogue, epilogue_names
from solvent.ops.conv.solvers.sm90 import pipeline, prologue, sources
from solvent.ops.conv.solvers.sm90.config import (
    IM2COL,
    PATCH,
    ROW,
    Fit,
    Instance,
    Sizes,
    compiled_in,
    scratch_bytes,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad import cluster_sums
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import (
    Axis,
    MomentsLayout,
    Output,
    Shape,
    SumsInputs,
    SumsMemory,
    Work,
    sample_bias,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad.geometry import LayerGeometry, geometry_of
from solvent.ops.conv.solvers.sm90.fprop_dgrad.kernel import sm90_fprop_dgrad
from solvent.ops.conv.solvers.sm90.fprop_dgrad.split_k import add_finishing
from solvent.ops.conv.solvers.sm90.fprop_dgrad.weights import are_transposed, weights_of
from solvent.ops.conv.solvers.sm90.loads import Loads
from solvent.ops.conv.solvers.sm90.staging import Staged, is_bound_by_memory
from solvent.ops.conv.solvers.source import vector_names
from solvent.runtime.device import Device
from solvent.runtime.dtypes import triton_type
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import INT32_LIMIT, Fixed, Multiple
from solvent.runtime.overlap import supports_pdl

_TILE_REGISTERS = 200
"""A consumer thread's registers that can hold accumulators and loaded data. Addresses and counters need the rest."""
ARGUMENT_BYTES = 2048
"""Triton hands the kernel's arguments to its partitions through shared memory, and needs at most this much."""
_NO_SUMS = SumsInputs()
_PREFETCHED = 4


@dataclass(frozen=True)
class FpropDgradInstance(Instance):
    """An fprop or dgrad instance. A tile is m channels by n pixels."""

    ping_pong: int = field(metadata=stored_as("turns"))
    """1 if the two consumer warpgroups take alternate tiles, and 0 if they cooperate on each."""
    split_k: int = field(default=0, metadata=stored_as("split"))
    """1 splits K among the SMs that would have no tile."""
    multicast: int = field(default=0, metadata=OPTIONAL)
    """1 if two SMs form a cluster, take the same pixels, and share their loads."""

    @property
    def consumers(self) -> int:
        return 3 if self.m == 192 and not self.ping_pong else 2

    @property
    def accumulators(self) -> int:
        """Those of one thread."""
        return self.m * self.n // 128 // (1 if self.ping_pong else self.consumers)

    @property
    def spares_registers(self) -> bool:
        """Whether a fourth warpgroup fits. Its launch gives a thread 128 registers, and one WGMMA may take no more."""
        return self.accumulators <= 128 and self.n <= 192 and self.consumers == 2

    @property
    def sums_in_cluster(self) -> bool:
        """Whether a cluster adds up the splits. Larger tiles take a second launch, and so can fill every SM."""
        return bool(self.split_k) and self.m == 64

    def is_default(self, sizes: Sizes) -> bool:
        """Adds a small tile for small images, except in NCHW, which already has a kernel for each vector width."""
        is_small = (self.load, self.m, self.n, self.bytes) == (IM2COL, 64, 64, 128) and sizes.depth_bytes > 64
        return (
            (super().is_default(sizes) or (is_small and sizes.writes_channels_last))
            and self.ping_pong == 1
            and not (self.split_k or self.multicast)
        )

    def is_candidate(self, sizes: Sizes) -> bool:
        """A multicast costs about a microsecond, which only a long sum repays."""
        return super().is_candidate(sizes) and (not self.multicast or sizes.depth_bytes * sizes.taps >= 2048)

    def fit(self, staged: Staged, device: Device) -> Fit | str:
        layer = geometry_of(staged)
        if isinstance(layer, str):
            return layer
        if layer.groups > 1 and layer.depth * layer.itemsize % self.bytes:
            return "a load would reach into the next group's channels"
        if reason := sources.why_not_fitting(staged, self):
            return reason
        taps = [axis.taps if a < self.patch_axes else 1 for a, axis in enumerate(layer.reads)]
        loads = self.loads(staged, self.n, layer.reads, layer.batch, taps)
        if isinstance(loads, str):
            return loads
        if reason := prologue.why_not_fitting(staged.problem, layer.reads, loads, self.patch_axes):
            return reason
        fit = FpropDgradFit(self, staged, device, layer, loads)
        if self.multicast and (fit.rewriters or fit.row_tiles % 2):
            return "a multicast needs an even number of tiles of channels, and a source that it reads unchanged"
        if self.split_k and fit.splits == 1:
            return "has nothing to split, or no idle SM"
        # The rewriters' last step may read past the source's stages, into those of the weights.
        weights = self.m * self.bytes, max(3, fit.rewriters * prologue.WARP_STEP_BYTES // (self.m * self.bytes))
        if not pipeline.fits(device, *weights, loads.pixels * self.bytes, 2 + bool(fit.rewriters), fit.scratch_bytes):
            return "its loads do not fit in shared memory"
        return fit


_PING_PONG = (
    [(64, n) for n in (32, 64, 128, 192, 224, 256)] + [(128, n) for n in (64, 96, 128, 160, 192)] + [(192, 128)]
)
_COOPERATIVE = ((128, 192), (128, 224), (128, 256), (256, 96), (256, 128), (256, 160), (256, 192))
_SPLIT_K = ((64, 32, 1), (64, 64, 1), (64, 128, 1), (128, 64, 0), (128, 128, 0), (128, 256, 0))
_MULTICAST = ((128, 128), (128, 192))

INSTANCES = (
    *(
        FpropDgradInstance(load, m, n, size, ping_pong)
        for load in (IM2COL, PATCH, ROW)
        for ping_pong, tiles in ((1, _PING_PONG), (0, _COOPERATIVE))
        for m, n in tiles
        for size in (128, 64, 32)
        if load == IM2COL or n >= 96
    ),
    *(FpropDgradInstance(IM2COL, m, n, 128, ping_pong, split_k=1) for m, n, ping_pong in _SPLIT_K),
    *(FpropDgradInstance(IM2COL, m, n, 128, 1, multicast=1) for m, n in _MULTICAST),
    *(FpropDgradInstance(IM2COL, 192, n, 128, 0) for n in (144, 192)),
)


class FpropDgradFit(Fit):
    def __init__(
        self, instance: FpropDgradInstance, staged: Staged, device: Device, layer: LayerGeometry, loads: Loads
    ) -> None:
        self.instance, self.staged, self.device, self.layer, self.loads = instance, staged, device, layer, loads
        self.rewriters = 2 if staged.nchw else prologue.warps(staged.problem, instance.spares_registers)
        self.row_tiles = ceil_div(layer.rows, instance.m)
        self.tiles = self.row_tiles * layer.groups * loads.total
        self.phases = math.prod(map(len, layer.phases))
        self.chunks = ceil_div(layer.depth * layer.itemsize, instance.bytes)
        wanted = max(1, device.num_sms // (self.tiles * self.phases)) if instance.split_k else 1
        if instance.sums_in_cluster:
            wanted = cluster_sums.splits_for(device, self.tiles * self.phases, self.chunks * math.prod(layer.mean_taps))
        self.has_partials = bool(instance.split_k) and not instance.sums_in_cluster
        self.chunks_per_split = ceil_div(self.chunks, wanted)
        self.splits = ceil_div(self.chunks, self.chunks_per_split)
        self.phases_per_item = self.phases if self.splits == 1 and self.tiles > 0.7 * device.num_sms else 1
        self.items = self.tiles * self.splits * self.phases // self.phases_per_item
        self.cluster = self.splits if instance.sums_in_cluster else 1 + instance.multicast
        self.programs = min(self.items, device.num_sms // self.cluster * self.cluster)
        itemsize = 4 if self.has_partials or staged.problem.residual else layer.itemsize
        # Channels first gains by long rows, but a wide piece of fp32 would take too much from the pipelines.
        self.piece = math.gcd(instance.n, 128 // itemsize if layer.pixels_fastest else 32)
        self.scratch_bytes, self.sums_memory = scratch_bytes(instance.consumers, self.piece, itemsize), SumsMemory()
        self.cluster_bytes = 0
        if instance.sums_in_cluster:
            self.piece, self.cluster_bytes = (
                cluster_sums.PIECE,
                cluster_sums.buffer_bytes(instance.n // cluster_sums.PIECE),
            )
            self.scratch_bytes += self.cluster_bytes

    @property
    def skipped_bytes(self) -> int:
        """What the last chunk leaves out. That takes a kernel of its own, so it must save a twentieth of the work."""
        problem, size = self.staged.problem, self.instance.bytes
        unused = -self.layer.depth * self.layer.itemsize % size // 32 * 32
        is_plain = not (self.instance.split_k or self.rewriters or self.staged.sources)
        return unused if is_plain and problem.taps > 1 and 20 * unused >= self.chunks * size else 0

    @property
    def prefetched(self) -> int:
        """The chunks to fetch early. They hold up the first loads, so it takes a layer that waits for memory."""
        return _PREFETCHED if is_bound_by_memory(self.staged.problem) or self.staged.copies else 0

    @property
    def gathers_weights(self) -> bool:
        return self.layer.itemsize == 4 and are_transposed(self.staged.problem)

    @property
    def index_64(self) -> bool:
        return is_wide(operands.max_index(self.staged.problem))

    def with_sums(self, piece: int, memory: SumsMemory) -> FpropDgradFit:
        """The fit for `sums_epilogue`, which has its own shared memory in place of Triton's scratch."""
        fit = copy.copy(self)
        fit.piece, fit.scratch_bytes, fit.sums_memory = piece, ARGUMENT_BYTES + 2 * memory.size, memory
        return fit

    @property
    def resident_stages(self) -> int:
        """The pipeline stages that keep all weights resident, if all tiles have the same and those fit. Otherwise 0."""
        steps = self.chunks * self.layer.taps
        stages, size = steps * ceil_div(4, steps), self.instance.bytes
        is_shared = self.phases * self.splits == 1 and self.programs % (self.row_tiles * self.layer.groups) == 0
        source = self.loads.pixels * size, 3 if self.instance.load == PATCH else 4
        fits = pipeline.fits(self.device, self.instance.m * size, stages, *source, self.scratch_bytes)
        return stages if is_shared and fits else 0

    @property
    def max_partials(self) -> int:
        """The tiles of pixels after which the same warpgroups get the same channels again."""
        workers = self.device.num_sms // self.cluster * self.cluster * (1 + self.instance.ping_pong)
        return workers // math.gcd(workers, self.row_tiles * self.layer.groups)

    @property
    def partials(self) -> int:
        """The partial results of each channel's moments."""
        return min(self.max_partials, self.loads.total)

    def _residuals_ahead(self, gathers_moments: bool) -> int:
        """The pieces of the residual that fit in registers beside the accumulators, if it is loaded in full vectors."""
        problem, instance = self.staged.problem, self.instance
        is_vectorized = self.layer.store_width[bool(instance.patch_axes)] >= 8 and self.layer.itemsize == 2
        if not (problem.residual and is_vectorized) or sample_bias(problem) or instance.split_k:
            return 0
        # A fourth warpgroup takes registers from the consumers.
        accumulators = instance.accumulators
        registers = _TILE_REGISTERS - 40 * (self.rewriters == 4) - 80 * (instance.consumers == 3)
        free = registers - accumulators - 16 * bool(problem.norm or gathers_moments)
        return max(0, min(accumulators // 2, free)) // (self.piece // 4)

    def moments_layout(self, samples: int, members: int = 1) -> MomentsLayout:
        """Where partial results go, if each of so many samples has its own. Then no tile may span two samples."""
        tiles, channels = self.loads.total // samples, self.staged.problem.outputs[0].shape[1]
        partials = divisor(min(self.max_partials, tiles))
        return MomentsLayout(partials, channels, self.loads.total - 1, divisor(tiles), divisor(members))

    def add_launches(self, launches: Launches, out: TensorSpec) -> None:
        if self.has_partials:
            launches.scratch("partials", torch.float32, self.splits * out.numel)
        self.add_gemm(launches, gathers_moments=False)
        if self.has_partials:
            add_finishing(launches, self.staged.problem, self.splits)

    def _output(self) -> tuple[Output, int, int]:
        """The kernel's view of the output, and how many channels, and how many pixels, one store can take."""
        problem, layer, is_split = self.staged.problem, self.layer, self.has_partials
        out = problem.outputs[0]
        width = min(layer.store_width[bool(self.instance.patch_axes)], 4 if is_split else 8)
        vector, pixel_vector = (1, width) if layer.pixels_fastest else (width, 1)
        view = operands.pixels(out, vector, pixel_vector)
        if self.instance.patch_axes or self.phases > 1:  # the axes have their own strides
            view = view._replace(axes=(), batch_stride=Multiple(out.strides[0], vector))
        high, low = divmod(view.batch_stride.value, 2**30) if self.index_64 else (Fixed(0), view.batch_stride.value)
        view = view._replace(batch_stride=Multiple(low, vector))
        pixels = layer.batch * layer.positions
        constants = Fixed(layer.pixels_fastest), Fixed(width)
        output = Output(
            view,
            Multiple(pixels, pixel_vector),
            Multiple(layer.rows, vector),
            high,
            Multiple(out.numel, width) if is_split else Fixed(0),
            problem.bias.strides[0] if problem.bias else 0,
            () if is_split else sample_bias(problem),
            *constants,
            kind(None if is_split else problem.activation),
        )
        return output, vector, pixel_vector

    def add_gemm(
        self,
        launches: Launches,
        gathers_moments: bool,
        sums: SumsInputs = _NO_SUMS,
        slope: Activation | None = None,
        samples: int = 1,
        members: int = 1,
    ) -> None:
        """Adds the main kernel. With `gathers_moments`, it writes so many `samples`' moments to the scratch `moments`.

        With `sums`, it writes there the backward sums of a norm with the activation `slope` and groups of `members`.
        """
        problem, layer, instance, loads = self.staged.problem, self.layer, self.instance, self.loads
        out, depth, overlaps = problem.outputs[0], instance.bytes // layer.itemsize, supports_pdl(self.device)
        weights = weights_of(problem, layer, instance.m, depth)
        output, vector, pixel_vector = self._output()
        output, has_partials = output._replace(activation=kind(slope)) if slope else output, gathers_moments or sums.x
        axes = []
        for a, (reads, stride) in enumerate(zip(layer.reads, weights.strides, strict=False)):
            is_vectorized = a == 0 and pixel_vector > 1 and instance.patch_axes
            axes.append(
                Axis(
                    divisor(loads.counts[a]),
                    reads.first,
                    reads.step * loads.extents[a],
                    reads.dilation,
                    layer.tap_steps[a] * stride,
                    reads.dilation * math.prod(loads.box[:a]) * instance.bytes if a < instance.patch_axes else 0,
                    tuple(phase._replace(weight=phase.weight * stride) for phase in layer.phases[a]),
                    Multiple(out.shape[-1 - a], pixel_vector if is_vectorized else 1),
                    Fixed(1) if is_vectorized else Multiple(out.strides[-1 - a] * (out.shape[-1 - a] > 1), vector),
                )
            )
        fewest_taps = [min(phase.taps for phase in axis) for axis in layer.phases[: instance.patch_axes]]
        sizes = instance.m * instance.bytes, loads.pixels * instance.bytes
        stages = self.resident_stages, 3 if problem.changes_source else 2  # one is loaded, one rewritten and one read
        memory = pipeline.memory(self.device, *sizes, max(1, math.prod(fewest_taps)), self.scratch_bytes, *stages)
        memory = memory._replace(size=memory.size + 2 * self.sums_memory.size + self.cluster_bytes)
        is_patch = bool(instance.patch_axes)
        work = Work(
            items=self.items,
            tiles=divisor(self.tiles),
            row_tiles=divisor(self.row_tiles),
            groups=divisor(layer.groups),
            depth=layer.depth,
            chunks=self.chunks,
            chunks_per_split=self.chunks_per_split,
            weight_loads=self.resident_stages or INT32_LIMIT - 1,
            weight_boxes=weights.boxes,
            phases_per_item=divisor(self.phases_per_item),
            splits=divisor(self.splits),
            source_starts=sources.starts(self.staged),
            prefetched=self.prefetched,
            moments_layout=self.moments_layout(samples, members) if has_partials else Fixed(None),
            rewriting=prologue.arguments(problem, layer.reads, layer.batch, loads, is_patch, depth, self.rewriters),
        )
        source_matrix = Fixed(instance.bytes), Fixed(False), loads.group_rows * instance.bytes, Fixed(0)
        shape = compiled_in(
            dtype=triton_type(problem.dtype),
            rows=instance.m,
            pixels=instance.n,
            width=loads.extents[0],
            depth=depth,
            piece=self.piece,
            patch_axes=instance.patch_axes,
            is_im2col=bool(loads.im2col),
            nchw_boxes=loads.nchw_boxes,
            rewriters=self.rewriters,
            cat_coordinate=sources.coordinate(self.staged),
            padding_mode=problem.padding_mode,
            consumers=instance.consumers,
            ping_pong=bool(instance.ping_pong),
            phases=self.phases,
            multicast=1 + instance.multicast,
            cluster_bytes=self.cluster_bytes,
            index_64=self.index_64,
            gathers_weights=self.gathers_weights,
            skipped_terms=self.skipped_bytes // layer.itemsize,
            use_pdl=overlaps,
            gathers_moments=gathers_moments,
            residuals_ahead=0 if sums.x else self._residuals_ahead(gathers_moments),
        )
        _, _, out_name = operands.operand_names(problem)
        maps = sources.tensor_maps(self.staged, loads, depth), View("w", weights.tensor_map)
        results = ("partials", Epilogue()) if self.has_partials else (out_name, epilogue_names(problem))
        launches.launch(
            sm90_fprop_dgrad,
            self.programs,
            (*maps, vector_names(problem), *results, "moments" if has_partials else None, sums),
            {
                "work": work,
                "axes": tuple(axes),
                "output": output,
                "memory": memory,
                "matrices": pipeline.Matrices(weights.matrix, sm90_wgmma.Matrix(*source_matrix)),
                "shape": Shape(**shape, sums=SumsMemory(*map(Fixed, self.sums_memory))),
            },
            overlaps=overlaps,
            cluster=self.cluster,
            reserved_bytes=pipeline.reserved_bytes(memory),
        )
