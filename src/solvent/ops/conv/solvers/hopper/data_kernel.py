"""The Hopper kernel for forward and backward data.

Rows are output channels and columns are pixels, because only the columns of a product may be any multiple of 8.
One warp loads weights and one the source, while two warpgroups multiply. They share a tile by its channels, or
take tiles in turns, so that one stores while the other multiplies.

The source comes by im2col, one load for each tap, or as a patch with its halo. All taps of the first
`patch_axes` axes read that one patch, each starting at another pixel. Strided backward data is split into
phases, as in the portable kernel. A planar source is channels first, and two more warps transpose its loads.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.epilogue import finished
from solvent.ops.conv.solvers.hopper import ring
from solvent.ops.conv.solvers.operands import Pixels, add_in_runs, pixel_offsets
from solvent.runtime import hopper
from solvent.runtime.indexing import Divisor, divide
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import admit_next, wait_for_earlier


class Phase(NamedTuple):
    """The taps that reach every `len(phases)`-th output position along one axis."""

    taps: int
    shift: int  # of the first tap in the source
    weight: int  # the first tap's place among the weights


class Axis(NamedTuple):
    length: Divisor  # in tiles, or for im2col in pixels
    first: int  # where the first of them starts in the source
    step: int  # from one to the next there
    dilation: int
    weight_step: int
    tap_bytes: int  # from one tap to the next in a patch
    phases: tuple[Phase, ...]
    out_size: Integer
    out_stride: Integer


class Work(NamedTuple):
    """Programs take items in turn. An item is a tile, and a phase or a split of its sum."""

    items: int
    burst: Divisor  # phases that a program takes at once, which evens out their unequal work
    tiles: Divisor
    row_tiles: Divisor
    groups: Divisor
    depth: int  # source channels in a group
    chunks: int  # steps that they take
    chunks_per_split: int
    weight_loads: int  # later steps find their weights still in the ring


class Output(NamedTuple):
    view: Pixels
    pixels: Integer
    rows: Integer  # channels in a group
    split_stride: Integer
    bias_stride: int
    pixels_fastest: Integer
    vector: Integer
    scaled: Integer
    activation: tuple[Integer, ...]


class Shape(NamedTuple):
    """All compiled in."""

    dtype: Integer
    rows: Integer
    pixels: Integer
    width: Integer  # of a patch's tile, in pixels
    depth: Integer
    piece: Integer
    patch_axes: Integer
    walks: Integer  # whether the source's map does
    squares: Integer  # in a load of channels first, and otherwise 0
    turns: Integer
    phases: Integer
    overlaps: Integer


class Terms(NamedTuple):
    bias: tl.tensor
    residual: tl.tensor
    out: tl.tensor
    alpha: tl.tensor
    beta: tl.tensor


class Item(NamedTuple):
    row: tl.tensor
    group: tl.tensor
    pixel_tile: tl.tensor
    split: tl.tensor
    first_chunk: tl.tensor
    last_chunk: tl.tensor
    residues: tl.tuple
    taps: tl.tuple
    shifts: tl.tuple
    weight: tl.tensor
    loads: tl.tensor  # of the source, for each chunk
    reuses: tl.tensor  # of each load


@jit
def _item_count(work: Work) -> tl.tensor:
    return tl.cdiv(work.items - tl.program_id(0), tl.num_programs(0)) * work.burst.value


@jit
def _item(number: tl.tensor, work: Work, axes: tl.tuple, shape: Shape) -> Item:
    lap, part = divide(number, work.burst, False)
    more, tile = divide(tl.program_id(0) + lap * tl.num_programs(0), work.tiles, False)
    tile, row_tile = divide(tile, work.row_tiles, False)
    pixel_tile, group = divide(tile, work.groups, False)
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
    maps: tl.tuple,
    terms: Terms,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: ring.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = hopper.shared_memory(memory.size), ring.first_slot()
    loads_left = work.weight_loads
    hopper.prefetch(maps[1])
    wait_for_earlier(shape.overlaps)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        chunk, tap = item.first_chunk, _first_tap(len(axes))
        for _step in range((item.last_chunk - item.first_chunk) * item.loads * item.reuses):
            place = item.weight
            for a in tl.static_range(len(axes)):
                place += tap[a] * axes[a].weight_step
            slot, loaded = ring.wait_until_free(base, memory.a, cursor, memory.a.load_bytes * (loads_left > 0))
            if loads_left > 0:
                loads_left -= 1
                if matrices[0].transposed:
                    for block in tl.static_range(shape.rows // 64):
                        corner = item.row + 64 * block, place, chunk * shape.depth, item.group
                        hopper.copy(maps[1], corner, (), slot + block * 128 * shape.depth, loaded)
                else:
                    hopper.copy(maps[1], (chunk * shape.depth, place, item.row, item.group), (), slot, loaded)
            cursor = ring.next_slot(memory.a, cursor)
            tap, wrapped = _next_tap(tap, item.taps, 0)
            chunk += wrapped


@jit
def _load_source(
    maps: tl.tuple,
    terms: Terms,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: ring.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = hopper.shared_memory(memory.size), ring.first_slot()
    hopper.prefetch(maps[0])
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
            slot, loaded = ring.wait_until_free(base, memory.b, cursor, memory.b.load_bytes)
            if shape.squares > 0:
                ring.load_planes(maps[0], place[0], channel + place[1:], slot, loaded, shape.squares, shape.depth)
            else:
                hopper.copy(maps[0], channel + place, shifts, slot, loaded)
            cursor = ring.next_slot(memory.b, cursor)
            tap, wrapped = _next_tap(tap, item.taps, shape.patch_axes)
            chunk += wrapped


@jit
def _transpose_source(
    maps: tl.tuple,
    terms: Terms,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: ring.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    base, cursor = hopper.shared_memory(memory.size), ring.first_slot()
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        cursor = ring.transpose(base, memory.b, cursor, (item.last_chunk - item.first_chunk) * item.loads, shape.depth)


@jit
def _pixel_places(column: tl.tensor, item: Item, axes: tl.tuple, output: Output, shape: Shape) -> tl.tuple:
    """The output offsets of a tile's columns, and which of them exist."""
    RUN: tl.constexpr = output.vector if output.pixels_fastest else 1
    if shape.patch_axes:
        image = item.pixel_tile
    else:
        image = item.pixel_tile * shape.pixels + column
    if shape.patch_axes == 0 and shape.phases == 1:
        offsets, exists = pixel_offsets(image, output.view, RUN, False), image < output.pixels
    else:
        offsets = column * 0
        exists = column >= 0 if shape.patch_axes else image < output.pixels
        for a in tl.static_range(len(axes)):
            image, position = divide(image, axes[a].length, False)
            if a == 0 and shape.patch_axes:
                position = position * shape.width + column % shape.width
            elif a < shape.patch_axes:
                position = position * (shape.pixels // shape.width) + column // shape.width
            if len(axes[a].phases) > 1:
                position = position * len(axes[a].phases) + item.residues[a]
            exists &= position < axes[a].out_size
            offsets += position * axes[a].out_stride
        offsets = add_in_runs(offsets, image * output.view.batch_stride, RUN)
        if RUN > 1:
            exists = tl.max_constancy(exists, RUN)
    return offsets, exists


@jit
def _places(
    piece: tl.tensor, row: tl.tensor, column: tl.tensor, item: Item, axes: tl.tuple, output: Output, shape: Shape
) -> tl.tuple:
    rows, columns = hopper.indices(piece)
    offsets, exists = _pixel_places(column + columns, item, axes, output, shape)
    rows += row
    channels = (item.group * output.rows + rows) * output.view.channel_stride
    return channels[:, None] + offsets[None, :], (rows < output.rows)[:, None] & exists[None, :]


@jit
def _store(
    piece: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    item: Item,
    terms: Terms,
    axes: tl.tuple,
    output: Output,
    shape: Shape,
) -> None:
    bias = None
    residual = None
    row = tl.multiple_of(row + item.row, 64)
    if terms.residual is not None:
        piece = hopper.for_memory(piece, not output.pixels_fastest, output.vector)
        offsets, mask = _places(piece, row, column, item, axes, output, shape)
        residual = tl.load(terms.residual + offsets, mask, 0.0)
    if terms.bias is not None:
        rows = row + hopper.indices(piece)[0]
        bias = tl.load(terms.bias + (item.group * output.rows + rows) * output.bias_stride, rows < output.rows, 0.0)[
            :, None
        ]
    piece = finished(piece, bias, residual, terms.alpha, terms.beta, output.scaled, output.activation)
    result = hopper.for_memory(piece.to(terms.out.dtype.element_ty), not output.pixels_fastest, output.vector)
    offsets, mask = _places(result, row, column, item, axes, output, shape)
    tl.store(terms.out + item.split * output.split_stride + offsets, result, mask)


@jit
def _multiply(
    ME: tl.constexpr,
    maps: tl.tuple,
    terms: Terms,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: ring.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = shape.rows // (64 if shape.turns else 128)
    PIECES: tl.constexpr = shape.pixels // shape.piece
    FIRST_ROW: tl.constexpr = 0 if shape.turns else ME * BLOCKS * 64
    base, weight_cursor, source_cursor = hopper.shared_memory(memory.size), ring.first_slot(), ring.first_slot()
    wait_for_earlier(shape.overlaps)
    for number in range(_item_count(work)):
        item = _item(number, work, axes, shape)
        loads = (item.last_chunk - item.first_chunk) * item.loads
        if shape.turns and number % 2 != ME:
            weight_cursor = ring.skip(memory.a, weight_cursor, loads * item.reuses)
            source_cursor = ring.skip(memory.b, source_cursor, loads)
        else:
            sums = hopper.zeros(BLOCKS * PIECES, shape.piece)
            if shape.turns:  # or a slot's barrier could be whole laps behind, and pass
                hopper.wait(ring.spare_barrier(base, memory, ME), (number // 2 + 1 - ME) & 1)
            tap, used_weights, used_source = _first_tap(shape.patch_axes), 0, 0
            for _step in range(loads * item.reuses):
                source, source_free = ring.wait_until_full(base, memory.b, source_cursor, shape.squares)
                weights, weights_free = ring.wait_until_full(base, memory.a, weight_cursor, 0)
                if shape.squares > 0:
                    source += ((axes[0].first + item.shifts[0]) & 7) * matrices[1].row_bytes
                for a in tl.static_range(shape.patch_axes):
                    source += tap[a] * axes[a].tap_bytes
                weights += FIRST_ROW * matrices[1].row_bytes
                sums = hopper.multiply(
                    sums, weights, matrices[0], source, matrices[1], BLOCKS, shape.depth, shape.dtype
                )
                hopper.arrive(used_weights)
                hopper.arrive(used_source)
                tap, wrapped = _next_tap(tap, item.taps, 0)
                weight_cursor = ring.next_slot(memory.a, weight_cursor)
                used_weights, used_source = weights_free, source_free * wrapped
                if wrapped == 1:
                    source_cursor = ring.next_slot(memory.b, source_cursor)
            if shape.turns:
                hopper.arrive(ring.spare_barrier(base, memory, 1 - ME))
            sums = hopper.finish(sums)
            hopper.arrive(used_weights)
            hopper.arrive(used_source)
            for piece in tl.static_range(PIECES):
                for block in tl.static_range(BLOCKS):
                    row, column = tl.cast(FIRST_ROW + 64 * block, tl.int32), tl.cast(piece * shape.piece, tl.int32)
                    _store(sums[block * PIECES + piece], row, column, item, terms, axes, output, shape)


@gluon_jit
def hopper_data(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    work: Work,
    axes: tl.tuple,
    output: Output,
    memory: ring.Memory,
    matrices: tl.tuple,
    shape: Shape,
) -> None:
    admit_next(shape.overlaps)
    ring.make_barriers(memory, 1 if shape.turns else 2, shape.squares)
    hopper.specialize(
        _multiply,
        2,
        (_load_source, _load_weights, _transpose_source),
        (1, 1, 2) if shape.squares > 0 else (1, 1),
        ((source, weights), Terms(bias, residual, out, alpha, beta), work, axes, output, memory, matrices, shape),
    )
