"""The warp-specialized, persistent sm_90 kernel for fprop and dgrad.

GEMM mapping. M = a group's output channels, N = pixels, K = filter taps times a group's source channels. Pixels are on
N because only WGMMA's N may be any multiple of 8. The source comes by TMA in im2col mode, one load for each tap, or as
a patch with its halo. All taps of the first `patch_axes` axes read that one patch, each starting at another pixel. A
strided dgrad is split into phases, as in the portable kernel.

Warp roles. One producer warp loads the source and one the weights. Two consumer warpgroups run WGMMA and the epilogue.
They cooperate on a tile, each taking half its channels, or play ping-pong on alternate tiles, so that one stores while
the other multiplies. For an NCHW source, two more warps transpose each load in place. With a prologue or a
padding mode, two or four apply that instead (see `prologue`).

Shared memory. Triton's scratch for the epilogue comes first. Above it lie the mbarriers, the source's stages and the
weights' stages (see `pipeline`), in swizzled rows of 32, 64 or 128 bytes.
"""

from __future__ import annotations

from solvent.kernels import sm90
from solvent.ops.conv.solvers.epilogue import Epilogue
from solvent.ops.conv.solvers.sm90 import pipeline, prologue, sources
from solvent.ops.conv.solvers.sm90.epilogue import load_norms, load_residuals, normalized, store_tile
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import Item, Output, Shape, SumsInputs, Tensors, Work
from solvent.ops.conv.solvers.sm90.sums_epilogue import finish_tile, start_tile
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.indexing import divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


@jit
def _item_count(work: Work) -> tl.tensor:
    return tl.cdiv(work.items - tl.program_id(0), tl.num_programs(0)) * work.phases_per_item.value


@jit
def _item(number: tl.tensor, work: Work, axes: tl.tuple, shape: Shape) -> Item:
    wave, part = divide(number, work.phases_per_item, False)
    more, tile = divide(tl.program_id(0) + wave * tl.num_programs(0), work.tiles, False)
    tile, row_tile = divide(tile, work.row_tiles, False)
    pixel_tile, group = divide(tile, work.groups, False)
    if shape.gathers_moments:  # L2 holds the end of the source, and should hold the start of the output for batch norm
        pixel_tile = work.moments_layout.last_tile - pixel_tile
    phase, split = (part + more) % shape.phases, (part + more) // shape.phases
    weight, loads, reuses = 0, 1, 1
    residues: tl.tuple = ()
    taps: tl.tuple = ()
    shifts: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        residue = phase % len(axes[a].phases)
        phase //= len(axes[a].phases)
        count, shift, first = axes[a].phases[0].taps, axes[a].phases[0].shift, axes[a].phases[0].weight
        for other in tl.static_range(1, len(axes[a].phases)):
            count = tl.where(residue == other, axes[a].phases[other].taps, count)
            shift = tl.where(residue == other, axes[a].phases[other].shift, shift)
            first = tl.where(residue == other, axes[a].phases[other].weight, first)
        residues += (residue,)
        taps += (count,)
        shifts += (shift,)
        weight += first
        if a < shape.patch_axes:
            reuses *= count
        else:
            loads *= count
    first_chunk = split * work.chunks_per_split
    last_chunk = tl.minimum(first_chunk + work.chunks_per_split, work.chunks)
    loads = tl.where(reuses == 0, 0, loads)
    row = row_tile * shape.rows
    return Item(row, group, pixel_tile, split, first_chunk, last_chunk, residues, taps, shifts, weight, loads, reuses)


@jit
def _first_tap(COUNT: tl.constexpr) -> tl.tuple:
    tap: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tap += (tl.program_id(0) * 0,)
    return tap


@jit
def _next_tap(tap: tl.tuple, taps: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    """The next tap, counting through the axes from FIRST on, and 1 if it has wrapped round to the first."""
    following: tl.tuple = ()
    carry = 1
    for a in tl.static_range(len(tap)):
        index = tap[a]
        if a >= FIRST:
            index += carry
            carry = (index == taps[a]).to(tl.int32)
            index = tl.where(carry == 1, 0, index)
        following += (index,)
    return following, carry


@jit
def _weights_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    loads_left = work.weight_loads
    sm90.prefetch(tensors.weights)
    wait_for_earlier(shape.use_pdl)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        chunk, tap = item.first_chunk, _first_tap(len(axes))
        for _step in range((item.last_chunk - item.first_chunk) * item.loads * item.reuses):
            place = item.weight
            for a in tl.static_range(len(axes)):
                place += tap[a] * axes[a].weight_step
            buffer, loaded = pipeline.producer_acquire(base, memory.a, state, memory.a.load_bytes * (loads_left > 0))
            if loads_left > 0:
                loads_left -= 1
                if matrices.a.transposed:
                    for block in tl.static_range(shape.rows // 64):
                        corner = item.row + 64 * block, place, chunk * shape.depth, item.group
                        sm90.tma_load(tensors.weights, corner, (), buffer + block * 128 * shape.depth, loaded)
                else:
                    sm90.tma_load(
                        tensors.weights, (chunk * shape.depth, place, item.row, item.group), (), buffer, loaded
                    )
            state = pipeline.advance(memory.a, state)
            tap, wrapped = _next_tap(tap, item.taps, 0)
            chunk += wrapped


@jit
def _each_source_load(
    tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape, REWRITES: tl.constexpr
) -> None:
    """Starts each load of the source in turn, or with REWRITES applies the prologue to it."""
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        image = item.pixel_tile * (1 if shape.patch_axes else shape.pixels)
        starts: tl.tuple = ()
        for a in tl.static_range(len(axes)):
            image, position = divide(image, axes[a].length, False)
            starts += (axes[a].first + position * axes[a].step,)
        chunk, tap = item.first_chunk, _first_tap(len(axes))
        for _step in range((item.last_chunk - item.first_chunk) * item.loads):
            channel: tl.tuple = (item.group * work.depth + chunk * shape.depth,)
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
            else:
                sources.load(
                    tensors.sources, work.source_starts, shape.cat_coordinate, channel + place, shifts, buffer, loaded
                )
            state = pipeline.advance(memory.b, state)
            tap, wrapped = _next_tap(tap, item.taps, shape.patch_axes)
            chunk += wrapped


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
        for number in range(_item_count(work)):
            item = _item(number, work, axes, shape)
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
    BLOCKS: tl.constexpr = shape.rows // (64 if shape.ping_pong else 128)
    PIECES: tl.constexpr = shape.pixels // shape.piece
    FIRST_ROW: tl.constexpr = 0 if shape.ping_pong else WARPGROUP * BLOCKS * 64
    base, weight_state, source_state = (
        sm90.shared_memory(memory.size),
        pipeline.initial_state(),
        pipeline.initial_state(),
    )
    wait_for_earlier(shape.use_pdl)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        loads = (item.last_chunk - item.first_chunk) * item.loads
        if shape.ping_pong and number % 2 != WARPGROUP:
            weight_state = pipeline.skip(memory.a, weight_state, loads * item.reuses)
            source_state = pipeline.skip(memory.b, source_state, loads)
        else:
            acc = sm90.zeros(BLOCKS * PIECES, shape.piece)
            if tensors.epilogue.var is not None:  # early, so that the MMAs hide the wait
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
            tap, used_weights, used_source = _first_tap(shape.patch_axes), 0, 0
            for _step in range(loads * item.reuses):
                source, source_free = pipeline.consumer_wait(base, memory.b, source_state, shape.rewriters)
                weights, weights_free = pipeline.consumer_wait(base, memory.a, weight_state, 0)
                if shape.nchw_boxes > 0:
                    source += ((axes[0].first + item.shifts[0]) & 7) * matrices.b.row_bytes
                for a in tl.static_range(shape.patch_axes):
                    source += tap[a] * axes[a].tap_bytes
                weights += FIRST_ROW * matrices.b.row_bytes
                acc = sm90.wgmma(acc, weights, matrices.a, source, matrices.b, BLOCKS, shape.depth, shape.dtype)
                sm90.mbarrier_arrive(used_weights)
                sm90.mbarrier_arrive(used_source)
                tap, wrapped = _next_tap(tap, item.taps, 0)
                weight_state = pipeline.advance(memory.a, weight_state)
                used_weights, used_source = weights_free, source_free * wrapped
                if wrapped == 1:
                    source_state = pipeline.advance(memory.b, source_state)
            if shape.ping_pong:
                sm90.mbarrier_arrive(pipeline.ordering_barrier(base, memory, 1 - WARPGROUP))
            acc = sm90.wgmma_wait(acc)
            sm90.mbarrier_arrive(used_weights)
            sm90.mbarrier_arrive(used_source)
            if tensors.epilogue.var is not None:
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
    pipeline.init_barriers(memory, 1 if shape.ping_pong else 2, shape.rewriters)
    sm90.specialize(
        _consumer,
        2,
        (_source_producer, _weights_producer, _rewriter),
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
    )
