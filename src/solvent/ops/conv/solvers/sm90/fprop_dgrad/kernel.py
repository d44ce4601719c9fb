"""The warp-specialized, persistent sm_90 kernel for fprop and dgrad.

GEMM mapping. M = a group's output channels, N = pixels, K = filter taps times a group's source channels. Pixels are on
N because only WGMMA's N may be any multiple of 8. The source comes by TMA in im2col mode, one load for each tap, or as
a patch with its halo. All taps of the first `patch_axes` axes read that one patch, each starting at another pixel. A
strided dgrad is split into phases, as in the portable kernel.

Warp roles. One producer warp loads the source and one the weights. Two or three consumer warpgroups run WGMMA and the
epilogue. They cooperate on a tile, each taking a share of its channels, or two play ping-pong on alternate tiles, so
that one stores while the other multiplies. For an NCHW source, two more warps transpose each load in place. With a
prologue or a padding mode, two or four apply that instead (see `prologue`).

Clusters. With a multicast, two programs take the same pixels and load them in turn. With small tiles, up to eight
split K (see `cluster_sums`).

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, the source's stages and the
weights' stages (see `pipeline`), in swizzled rows of 32, 64 or 128 bytes.
"""

from __future__ import annotations

from solvent.kernels import sm90, sm90_wgmma
from solvent.ops.conv.solvers.epilogue import Epilogue
from solvent.ops.conv.solvers.sm90 import pipeline, prologue, sources
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, Output, Shape, SumsInputs, Tensors, Work
from solvent.ops.conv.solvers.sm90.fprop_dgrad.cluster_sums import exchange
from solvent.ops.conv.solvers.sm90.fprop_dgrad.epilogue import (
    load_norms,
    load_residuals,
    normalized,
    store_sums,
    store_tile,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad.items import (
    chunk_start,
    first_tap,
    item_count,
    next_tap,
    numbered_item,
    wait_for_start,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad.sums_epilogue import finish_tile, start_tile
from solvent.ops.conv.solvers.sm90.fprop_dgrad.weights import multiply_words, weights_producer, word_offsets
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.indexing import divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents


@jit
def _tile_start(item: Item, axes: tl.tuple, shape: Shape) -> tl.tuple:
    """The image in which a tile starts to read, and the place along each axis."""
    image = item.pixel_tile * (1 if shape.patch_axes else shape.pixels)
    starts: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        image, position = divide(image, axes[a].length, False)
        starts += (axes[a].first + position * axes[a].step,)
    return image, starts


@jit
def _each_source_load(
    tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape, REWRITES: tl.constexpr
) -> None:
    """Starts each load of the source in turn, or with REWRITES applies the prologue to it."""
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    wait_for_start(shape)
    for number in range(item_count(work)):
        item = numbered_item(number, work, axes, shape)
        image, starts = _tile_start(item, axes, shape)
        chunk, tap = item.first_chunk, first_tap(len(axes))
        for _step in range((item.last_chunk - item.first_chunk) * item.loads):
            channel: tl.tuple = (item.group * work.depth + chunk_start(chunk, work, shape),)
            place: tl.tuple = ()
            shifts: tl.tuple = ()
            for a in tl.static_range(len(axes)):
                shift = item.shifts[a] + tap[a] * axes[a].dilation
                if shape.is_im2col:
                    place += (starts[a],)
                    shifts += (shift,)
                else:
                    place += (starts[a] + shift,)
            place += (image,)
            if shape.padding_mode != "zeros":
                place = prologue.moved_inside(place, work.rewriting, shape.patch_axes)
            if REWRITES:
                buffer, loaded = pipeline.stage(base, memory.b, state)
            else:
                buffer, loaded = pipeline.producer_acquire(base, memory.b, state, memory.b.load_bytes)
            if REWRITES:
                load = prologue.Load(buffer, memory.b.load_bytes, loaded, state.phase, channel[0], place)
                prologue.rewrite(load, item.pixel_tile, tensors.vectors, work.rewriting)
                pipeline.rewriter_release(loaded)
            elif shape.nchw_boxes > 0:
                pipeline.load_nchw(
                    tensors.sources[0], place[0], channel + place[1:], buffer, loaded, shape.nchw_boxes, shape.depth
                )
            elif pipeline.is_sender(state, shape.multicast):
                sources.load(
                    tensors.sources,
                    work.source_starts,
                    shape.cat_coordinate,
                    channel + place,
                    shifts,
                    buffer,
                    loaded,
                    shape.multicast,
                )
            state = pipeline.advance(memory.b, state)
            tap, wrapped = next_tap(tap, item.taps, shape.patch_axes)
            chunk += wrapped
    if shape.multicast > 1:
        pipeline.producer_tail(base, memory.b, state)


@jit
def _source_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    sources.prefetch(tensors.sources)
    if not shape.patch_axes and len(tensors.sources) == 1:  # DRAM need not idle until the previous kernel has ended
        item = numbered_item(0, work, axes, shape)
        image, starts = _tile_start(item, axes, shape)
        shifts: tl.tuple = item.shifts if shape.is_im2col else ()
        for chunk in range(item.first_chunk, tl.minimum(item.first_chunk + work.prefetched, item.last_chunk)):
            channel: tl.tuple = (item.group * work.depth + chunk * shape.depth,)
            sm90.tma_prefetch(tensors.sources[0], channel + starts + (image,), shifts)
    _each_source_load(tensors, work, axes, memory, shape, False)


@jit
def _rewriter(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    if shape.nchw_boxes > 0:
        base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
        for number in range(item_count(work)):
            item = numbered_item(number, work, axes, shape)
            loads = (item.last_chunk - item.first_chunk) * item.loads
            state = pipeline.transpose(base, memory.b, state, loads, shape.depth)
    else:
        _each_source_load(tensors, work, axes, memory, shape, True)


@jit
def _consumer(
    WARPGROUP: tl.constexpr,
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = shape.rows // (64 if shape.ping_pong else 64 * shape.consumers)
    PIECES: tl.constexpr = shape.pixels // shape.piece
    FIRST_ROW: tl.constexpr = 0 if shape.ping_pong else WARPGROUP * BLOCKS * 64
    base, weight_state, source_state = (
        sm90.shared_memory(memory.size),
        pipeline.initial_state(),
        pipeline.initial_state(),
    )
    wait_for_start(shape)
    for number in range(item_count(work)):
        item = numbered_item(number, work, axes, shape)
        loads = (item.last_chunk - item.first_chunk) * item.loads
        if shape.ping_pong and number % 2 != WARPGROUP:
            weight_state = pipeline.skip(memory.a, weight_state, loads * item.reuses)
            source_state = pipeline.skip(memory.b, source_state, loads)
        else:
            acc = sm90_wgmma.zeros(BLOCKS * PIECES, shape.piece)
            if tensors.epilogue.var is not None and shape.cluster_bytes == 0:  # early, so that the MMAs hide the wait
                norms = load_norms(acc[0], item, tensors.epilogue, output, FIRST_ROW, BLOCKS)
            if tensors.sums.x is not None:
                started = start_tile(
                    acc[0],
                    memory.size,
                    WARPGROUP,
                    item,
                    tensors,
                    work.moments_layout,
                    axes,
                    output,
                    shape,
                    FIRST_ROW,
                    BLOCKS,
                )
            residuals: tl.tuple = ()
            if shape.residuals_ahead > 0:
                residuals = load_residuals(
                    acc[0], (), shape.residuals_ahead, item, tensors.epilogue, axes, output, shape, FIRST_ROW, BLOCKS
                )
            if shape.ping_pong:  # otherwise a stage's barrier could be two phases behind, and pass
                sm90.mbarrier_wait(
                    pipeline.ordering_barrier(base, memory, WARPGROUP), (number // 2 + 1 - WARPGROUP) & 1
                )
            if shape.gathers_weights:
                words = word_offsets(acc[0], FIRST_ROW, BLOCKS, shape)
            tap, used_weights, used_source = first_tap(shape.patch_axes), 0, 0
            for last in tl.static_range(1 + (shape.skipped_terms > 0)):
                chunks = 1 if last else item.last_chunk - item.first_chunk - (shape.skipped_terms > 0)
                for _step in range(chunks * item.loads * item.reuses):
                    source, source_free = pipeline.consumer_wait(base, memory.b, source_state, shape.rewriters)
                    weights, weights_free = pipeline.consumer_wait(base, memory.a, weight_state, 0)
                    if shape.nchw_boxes > 0:
                        source += ((axes[0].first + item.shifts[0]) & 7) * matrices.b.row_bytes
                    for a in tl.static_range(shape.patch_axes):
                        source += tap[a] * axes[a].tap_bytes
                    if shape.gathers_weights:
                        acc = multiply_words(acc, weights, words, source, matrices, shape)
                    else:
                        weights += FIRST_ROW * matrices.b.row_bytes
                        acc = sm90_wgmma.wgmma(
                            acc,
                            weights,
                            matrices.a,
                            source,
                            matrices.b,
                            BLOCKS,
                            shape.depth,
                            shape.dtype,
                            shape.skipped_terms * last,
                        )
                    sm90.mbarrier_arrive(used_weights)
                    sm90.mbarrier_arrive(used_source, shape.multicast)
                    tap, wrapped = next_tap(tap, item.taps, 0)
                    weight_state = pipeline.advance(memory.a, weight_state)
                    used_weights, used_source = weights_free, source_free * wrapped
                    if wrapped == 1:
                        source_state = pipeline.advance(memory.b, source_state)
            if shape.ping_pong:
                sm90.mbarrier_arrive(pipeline.ordering_barrier(base, memory, 1 - WARPGROUP))
            acc = sm90_wgmma.wgmma_wait(acc)
            sm90.mbarrier_arrive(used_weights)
            sm90.mbarrier_arrive(used_source, shape.multicast)
            if tensors.epilogue.var is not None and shape.cluster_bytes == 0:
                acc = normalized(acc, norms)
            if tensors.sums.x is not None:
                finish_tile(
                    acc,
                    started,
                    memory.size,
                    WARPGROUP,
                    item,
                    tensors,
                    work.moments_layout,
                    axes,
                    output,
                    shape,
                    FIRST_ROW,
                )
            elif shape.cluster_bytes > 0:
                buffer = base + memory.size - shape.cluster_bytes
                # A program has one item, so no warpgroup takes a turn at this barrier.
                exchange(acc, buffer, pipeline.ordering_barrier(base, memory, 0), item.split, work.splits.value)
                store_sums(acc, buffer, work.splits.value, item, tensors, axes, output, shape, FIRST_ROW)
            else:
                store_tile(acc, residuals, item, tensors, work.moments_layout, axes, output, shape, FIRST_ROW, BLOCKS)


@gluon_jit
def sm90_fprop_dgrad(
    source_maps: tl.tuple,
    weights: tl.tensor,
    vectors: Vectors,
    out: tl.tensor,
    epilogue: Epilogue,
    moments: tl.tensor,
    sums: SumsInputs,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, 1 if shape.ping_pong else shape.consumers, shape.rewriters, shape.multicast)
    sm90.specialize(
        _consumer,
        shape.consumers,
        (_source_producer, weights_producer, _rewriter),
        (1, 1, shape.rewriters) if shape.rewriters > 0 else (1, 1),
        (
            Tensors(source_maps, weights, vectors, out, epilogue, moments, sums),
            work,
            axes,
            output,
            memory,
            matrices,
            shape,
        ),
        work.splits.value if shape.cluster_bytes > 0 else shape.multicast,
    )
