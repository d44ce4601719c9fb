"""The Hopper kernel for forward and backward data.

Rows are output channels and columns are pixels, because only the columns of a product may be any multiple of 8.
One warp loads weights and one the source, while two warpgroups multiply. They share a tile by its channels, or
take tiles in turns, so that one stores while the other multiplies.

The source comes by im2col, one load for each tap, or as a patch with its halo. All taps of the first
`patch_axes` axes read that one patch, each starting at another pixel. Strided backward data is split into
phases, as in the portable kernel. A planar source is channels first, and two more warps transpose its loads.
"""

from __future__ import annotations

from solvent.kernels import sm90
from solvent.ops.conv.solvers.epilogue import Epilogue
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.epilogue import load_norms, normalized, store_tile
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import Item, Output, Shape, Tensors, Work
from solvent.runtime.indexing import divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


@jit
def _item_count(work: Work) -> tl.tensor:
    return tl.cdiv(work.items - tl.program_id(0), tl.num_programs(0)) * work.burst.value


@jit
def _item(number: tl.tensor, work: Work, axes: tl.tuple, shape: Shape) -> Item:
    lap, part = divide(number, work.burst, False)
    more, tile = divide(tl.program_id(0) + lap * tl.num_programs(0), work.tiles, False)
    tile, row_tile = divide(tile, work.row_tiles, False)
    pixel_tile, group = divide(tile, work.groups, False)
    if shape.measures:  # L2 holds the end of the source, and should hold the start of the output for batch norm
        pixel_tile = work.tally.last_tile - pixel_tile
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
    """Counts through the axes from FIRST on. After the last tap, it is back at the first and says so."""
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
def _load_weights(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = sm90.shared_memory(memory.size), pipeline.first_slot()
    loads_left = work.weight_loads
    sm90.prefetch(tensors.weights)
    wait_for_earlier(shape.overlaps)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        chunk, tap = item.first_chunk, _first_tap(len(axes))
        for _step in range((item.last_chunk - item.first_chunk) * item.loads * item.reuses):
            place = item.weight
            for a in tl.static_range(len(axes)):
                place += tap[a] * axes[a].weight_step
            slot, loaded = pipeline.wait_until_free(base, memory.a, cursor, memory.a.load_bytes * (loads_left > 0))
            if loads_left > 0:
                loads_left -= 1
                if matrices[0].transposed:
                    for block in tl.static_range(shape.rows // 64):
                        corner = item.row + 64 * block, place, chunk * shape.depth, item.group
                        sm90.tma_load(tensors.weights, corner, (), slot + block * 128 * shape.depth, loaded)
                else:
                    sm90.tma_load(tensors.weights, (chunk * shape.depth, place, item.row, item.group), (), slot, loaded)
            cursor = pipeline.next_slot(memory.a, cursor)
            tap, wrapped = _next_tap(tap, item.taps, 0)
            chunk += wrapped


@jit
def _load_source(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = sm90.shared_memory(memory.size), pipeline.first_slot()
    sm90.prefetch(tensors.source)
    wait_for_earlier(shape.overlaps)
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
                if shape.walks:
                    place += (starts[a],)
                    shifts += (shift,)
                else:
                    place += (starts[a] + shift,)
            place += (image,)
            slot, loaded = pipeline.wait_until_free(base, memory.b, cursor, memory.b.load_bytes)
            if shape.squares > 0:
                pipeline.load_planes(
                    tensors.source, place[0], channel + place[1:], slot, loaded, shape.squares, shape.depth
                )
            else:
                sm90.tma_load(tensors.source, channel + place, shifts, slot, loaded)
            cursor = pipeline.next_slot(memory.b, cursor)
            tap, wrapped = _next_tap(tap, item.taps, shape.patch_axes)
            chunk += wrapped


@jit
def _transpose_source(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = sm90.shared_memory(memory.size), pipeline.first_slot()
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        cursor = pipeline.transpose(
            base, memory.b, cursor, (item.last_chunk - item.first_chunk) * item.loads, shape.depth
        )


@jit
def _multiply(
    ME: tl.constexpr,
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = shape.rows // (64 if shape.turns else 128)
    PIECES: tl.constexpr = shape.pixels // shape.piece
    FIRST_ROW: tl.constexpr = 0 if shape.turns else ME * BLOCKS * 64
    base, weight_cursor, source_cursor = sm90.shared_memory(memory.size), pipeline.first_slot(), pipeline.first_slot()
    wait_for_earlier(shape.overlaps)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        loads = (item.last_chunk - item.first_chunk) * item.loads
        if shape.turns and number % 2 != ME:
            weight_cursor = pipeline.skip(memory.a, weight_cursor, loads * item.reuses)
            source_cursor = pipeline.skip(memory.b, source_cursor, loads)
        else:
            sums = sm90.zeros(BLOCKS * PIECES, shape.piece)
            if tensors.epilogue.var is not None:  # early, so that the products hide the wait
                norms = load_norms(sums[0], item, tensors.epilogue, output, FIRST_ROW, BLOCKS)
            if shape.turns:  # or a slot's barrier could be whole laps behind, and pass
                sm90.mbarrier_wait(pipeline.spare_barrier(base, memory, ME), (number // 2 + 1 - ME) & 1)
            tap, used_weights, used_source = _first_tap(shape.patch_axes), 0, 0
            for _step in range(loads * item.reuses):
                source, source_free = pipeline.wait_until_full(base, memory.b, source_cursor, shape.squares)
                weights, weights_free = pipeline.wait_until_full(base, memory.a, weight_cursor, 0)
                if shape.squares > 0:
                    source += ((axes[0].first + item.shifts[0]) & 7) * matrices[1].row_bytes
                for a in tl.static_range(shape.patch_axes):
                    source += tap[a] * axes[a].tap_bytes
                weights += FIRST_ROW * matrices[1].row_bytes
                sums = sm90.wgmma(sums, weights, matrices[0], source, matrices[1], BLOCKS, shape.depth, shape.dtype)
                sm90.mbarrier_arrive(used_weights)
                sm90.mbarrier_arrive(used_source)
                tap, wrapped = _next_tap(tap, item.taps, 0)
                weight_cursor = pipeline.next_slot(memory.a, weight_cursor)
                used_weights, used_source = weights_free, source_free * wrapped
                if wrapped == 1:
                    source_cursor = pipeline.next_slot(memory.b, source_cursor)
            if shape.turns:
                sm90.mbarrier_arrive(pipeline.spare_barrier(base, memory, 1 - ME))
            sums = sm90.wgmma_wait(sums)
            sm90.mbarrier_arrive(used_weights)
            sm90.mbarrier_arrive(used_source)
            if tensors.epilogue.var is not None:
                sums = normalized(sums, norms)
            store_tile(sums, item, tensors, work.tally, axes, output, shape, FIRST_ROW, BLOCKS)


@gluon_jit
def sm90_fprop_dgrad(
    source: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    epilogue: Epilogue,
    moments: tl.tensor,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: pipeline.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.overlaps)
    pipeline.make_barriers(memory, 1 if shape.turns else 2, shape.squares)
    sm90.specialize(
        _multiply,
        2,
        (_load_source, _load_weights, _transpose_source),
        (1, 1, 2) if shape.squares > 0 else (1, 1),
        (Tensors(source, weights, out, epilogue, moments), work, axes, output, memory, matrices, shape),
    )
