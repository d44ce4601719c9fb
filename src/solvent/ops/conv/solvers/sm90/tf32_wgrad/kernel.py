"""The warp-specialized, persistent sm_90 kernel for wgrad in TF32.

WGMMA reads TF32 from shared memory only with K contiguous and aligned. Here K is the pixels, so channels last has the
wrong order, and in NCHW a tap's shift breaks the alignment.

GEMM mapping. M = filter taps times a group's channels of x, N = a group's gradient channels, K = pixels, 32 a step,
with split-K. M comes in blocks, each one tap of some channels. With im2col, each block is a TMA load. A load of a row,
with its halo, serves all taps along the last axis. The splits take the steps in turn, so that all SMs read the same
part of memory at a time. Where the rows of NCHW share cache lines, a split's steps are consecutive instead.

Warp roles. One producer warp loads x and one the gradient; TMA rounds both to TF32. One to three consumer warpgroups
share a tile by its rows. They load x into registers, from where WGMMA takes it in any order. Two more warps transpose
a channels-last gradient in place.

Shared memory. It holds the mbarriers, the stages of the gradient and those of x (see `pipeline`). Rows are swizzled,
except those of x in NCHW that have a halo. Results go from registers straight to global memory.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import VERSION, gluon_jit, jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier

SIDE = 32
"""The pixels in a step, and the channels in a load of the gradient. Either fill a swizzled row of 128 bytes."""
SECTOR = 8
"""The elements in 32 bytes. TMA is up to three times slower on rows that are not whole sectors."""
_SIDE, _SECTOR = map(tl.constexpr if VERSION else int, (SIDE, SECTOR))


class Axis(NamedTuple):
    length: FastDivmod  # in steps, or for im2col in pixels
    first: int  # where the first of them starts in x
    step: int  # from one to the next there
    dilation: int
    taps: FastDivmod  # those that have loads of their own


class Stage(NamedTuple):
    """How the loads of x lie in a stage, in bytes."""

    load_size: int
    load_stride: int
    channel_stride: int
    tap_stride: int


class Work(NamedTuple):
    """How the work is divided. Programs take items in turn; an item is a tile and a split of K."""

    items: int
    row_tiles: FastDivmod
    column_tiles: FastDivmod
    groups: FastDivmod
    chunks: FastDivmod  # blocks that one tap's channels take
    block_channels: FastDivmod
    load_taps: FastDivmod
    blocks: int
    steps: int
    splits: int
    steps_per_split: int
    lengths: tuple[FastDivmod, ...]  # of the gradient's axes, the first in steps
    run: int  # the pixels along that first axis
    channels: int  # of a group
    filters: int  # likewise
    filter_stride: int  # of the output
    split_stride: int
    stage: Stage


class Shape(NamedTuple):
    """The constants that are compiled into the kernel."""

    rows: Integer
    columns: Integer
    warpgroups: Integer
    loads: Integer  # of x in a step, at most
    pixel_bytes: Integer  # from one of a step's pixels to the next, in a load of x
    is_row: Integer
    is_im2col: Integer  # whether x's TMA descriptor is in im2col mode
    is_x_nchw: Integer
    is_direct: Integer  # whether WGMMA can read x from shared memory
    transposers: Integer  # warps, of which a gradient in NCHW needs none
    stores_pairs: Integer
    use_pdl: Integer


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    x: tl.tensor  # a TMA descriptor
    gradient: tl.tensor  # likewise
    out: tl.tensor


class Item(NamedTuple):
    row: tl.tensor
    column: tl.tensor
    group: tl.tensor
    split: tl.tensor
    first_step: tl.tensor
    last_step: tl.tensor
    stride: tl.tensor


@jit
def _item(number: tl.tensor, work: Work, shape: Shape) -> Item:
    number, row_tile = divide(number, work.row_tiles, False)
    number, column_tile = divide(number, work.column_tiles, False)
    split, group = divide(number, work.groups, False)
    first, last, stride = split, work.steps, work.splits
    if shape.is_x_nchw and not shape.is_direct:
        first, stride = split * work.steps_per_split, 1
        last = tl.minimum(first + work.steps_per_split, work.steps)
    return Item(row_tile * shape.rows, column_tile * shape.columns, group, split, first, last, stride)


@jit
def _row(row: tl.tensor, work: Work) -> tl.tuple:
    """A row of M as its load, its tap and channel within that, and whether it exists (else it gets the last load)."""
    block, channel = divide(row, work.block_channels, False)
    load, tap = divide(tl.minimum(block, work.blocks - 1), work.load_taps, False)
    return load, tap, channel, block < work.blocks


@jit
def _load(
    source: tl.tensor, channel: tl.tensor, place: tl.tuple, target: tl.tensor, loaded: tl.tensor, NCHW: tl.constexpr
) -> None:
    corner: tl.tuple = (place[0], channel) if NCHW else (channel, place[0])
    sm90.tma_load(source, corner + place[1:], (), target, loaded)


@jit
def _gradient_producer(tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    sm90.prefetch(tensors.gradient)
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = _item(number, work, shape)
        channel = item.group * work.filters + item.column
        # TMA is slow to fill in zeros, so columns that are not stored keep what the stage held.
        columns = tl.minimum((work.filters - item.column + _SIDE - 1) & -_SIDE, shape.columns)
        for step in range(item.first_step, item.last_step, item.stride):
            image = step
            place: tl.tuple = ()
            for a in tl.static_range(len(work.lengths)):
                image, position = divide(image, work.lengths[a], False)
                place += (position * (_SIDE if a == 0 else 1),)
            place += (image,)
            buffer, loaded = pipeline.producer_acquire(base, memory.b, state, 128 * columns)
            for first in tl.static_range(0, shape.columns, _SIDE):
                if first < columns:
                    target = buffer + 128 * first
                    _load(tensors.gradient, channel + first, place, target, loaded, shape.transposers == 0)
            state = pipeline.advance(memory.b, state)


@jit
def _x_producer(tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    sm90.prefetch(tensors.x)
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = _item(number, work, shape)
        first = _row(item.row, work)[0]
        loads = _row(item.row + shape.rows - 1, work)[0] + 1 - first
        channels: tl.tuple = ()
        shifts: tl.tuple = ()
        for load in tl.static_range(shape.loads):
            taps, chunk = divide(first + load, work.chunks, False)
            shift: tl.tuple = ()
            for a in tl.static_range(len(axes)):
                taps, tap = divide(taps, axes[a].taps, False)
                shift += (tap * axes[a].dilation,)
            channels += (item.group * work.channels + chunk * work.block_channels.value,)
            shifts += (shift,)
        for step in range(item.first_step, item.last_step, item.stride):
            rest = step
            if not shape.is_row:
                runs, part = divide(step, work.lengths[0], False)
                rest = runs * work.run + part * _SIDE
            place: tl.tuple = ()
            for a in tl.static_range(len(axes)):
                rest, position = divide(rest, axes[a].length, False)
                place += (axes[a].first + position * axes[a].step,)
            place += (rest,)
            buffer, loaded = pipeline.producer_acquire(base, memory.a, state, loads * work.stage.load_size)
            for load in tl.static_range(shape.loads):
                if load < loads:
                    target = buffer + load * work.stage.load_stride
                    if shape.is_im2col:
                        corner: tl.tuple = (channels[load],)
                        sm90.tma_load(tensors.x, corner + place, shifts[load], target, loaded)
                    else:
                        shifted: tl.tuple = ((place[0] + shifts[load][0]) & (-_SECTOR if shape.is_x_nchw else -1),)
                        for a in tl.static_range(1, len(axes)):
                            shifted += (place[a] + shifts[load][a],)
                        shifted += (rest,)
                        _load(tensors.x, channels[load], shifted, target, loaded, shape.is_x_nchw)
            state = pipeline.advance(memory.a, state)


@jit
def _transposer(tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = _item(number, work, shape)
        for _ in range(item.first_step, item.last_step, item.stride):
            buffer, loaded = pipeline.stage(base, memory.b, state)
            sm90.mbarrier_wait(loaded, state.phase)
            sm90_shared.transpose_words(buffer, shape.columns // _SIDE)
            pipeline.rewriter_release(loaded)
            state = pipeline.advance(memory.b, state)


@jit
def _held_rows(rows: tl.tensor, shape: Shape) -> tl.tensor:
    """The rows of the tile that these rows of an accumulator stand for.

    In channels last, a thread's two rows become neighbours, which it loads and stores at once. The 16 lanes that load
    together take two vectors of 16 bytes, half a swizzled row apart, as then their four pixels have no bank conflict.
    """
    if not shape.is_x_nchw:
        HALF: tl.constexpr = shape.pixel_bytes // 32
        rest = (rows >> 4 << 1) + (rows >> 2 & 1)
        vector = rest + (rest & -HALF) + (rows >> 1 & 1) * HALF
        rows = 4 * vector + 2 * (rows & 1) + (rows >> 3 & 1)
    return rows


@jit
def _store(acc: tl.tuple, FIRST_ROW: tl.constexpr, item: Item, out: tl.tensor, work: Work, shape: Shape) -> None:
    PIECES: tl.constexpr = shape.columns // _SIDE
    rows, columns = sm90_registers.indices(acc[0])
    out += item.split * work.split_stride + item.group * work.filters * work.filter_stride
    for part in tl.static_range(shape.rows // 64 // shape.warpgroups):
        load, tap, channel, exists = _row(item.row + FIRST_ROW + 64 * part + _held_rows(rows, shape), work)
        outer, chunk = divide(load, work.chunks, False)
        tap += outer * work.load_taps.value
        channel += chunk * work.block_channels.value
        exists &= channel < work.channels
        for piece in tl.static_range(PIECES):
            filters = item.column + piece * _SIDE + columns
            pointers = out + ((tap * work.channels + channel)[:, None] + (filters * work.filter_stride)[None, :])
            mask = exists[:, None] & (filters < work.filters)[None, :]
            if shape.stores_pairs:
                sm90_registers.store_row_pairs(pointers, acc[part * PIECES + piece], mask)
            else:
                tl.store(pointers, acc[part * PIECES + piece], mask)


@jit
def _x_offsets(piece: tl.tensor, ROW: tl.constexpr, item: Item, work: Work, axis: Axis, shape: Shape) -> tl.tensor:
    """Where a stage holds the first pixels of the tile's 64 rows from ROW, in the form that their WGMMA takes."""
    rows, columns = sm90_registers.indices(piece)
    load, tap, channel, _ = _row(item.row + ROW + _held_rows(rows, shape), work)
    starts = (load - _row(item.row, work)[0]) * work.stage.load_stride + channel * work.stage.channel_stride
    starts += tap * work.stage.tap_stride
    if shape.is_x_nchw:
        load_tap = divide(divide(load, work.chunks, False)[0], axis.taps, False)[1]
        starts += 4 * ((axis.first + load_tap * axis.dilation) & (_SECTOR - 1))
    offsets = starts[:, None] + (columns // 2 * shape.pixel_bytes)[None, :]
    if not shape.is_x_nchw:
        offsets = sm90_shared.swizzled(offsets, shape.pixel_bytes)
    return offsets


@jit
def _consumer(
    WARPGROUP: tl.constexpr, tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape
) -> None:
    PARTS: tl.constexpr = shape.rows // 64 // shape.warpgroups
    FIRST_ROW: tl.constexpr = WARPGROUP * PARTS * 64
    base, gradient_state, x_state = sm90.shared_memory(memory.size), pipeline.initial_state(), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = _item(number, work, shape)
        acc = sm90_wgmma.zeros(PARTS * shape.columns // _SIDE, _SIDE)
        offsets: tl.tuple = ()
        for part in tl.static_range(PARTS):
            offsets += (_x_offsets(acc[0], FIRST_ROW + 64 * part, item, work, axes[0], shape),)
        for _ in range(item.first_step, item.last_step, item.stride):
            x, x_free = pipeline.consumer_wait(base, memory.a, x_state, 0)
            gradient, gradient_free = pipeline.consumer_wait(base, memory.b, gradient_state, shape.transposers)
            if shape.is_direct:
                acc = sm90_wgmma.wgmma_wait(
                    sm90_wgmma.wgmma(
                        acc,
                        x + 128 * FIRST_ROW,
                        (128, False, 1024, 0),
                        gradient,
                        (128, False, 1024, 0),
                        PARTS,
                        _SIDE,
                        tl.constexpr(tl.float32),
                    )
                )
            else:
                addresses: tl.tuple = ()
                for part in tl.static_range(PARTS):
                    addresses += (x + offsets[part],)
                acc = sm90_wgmma.wgmma_through_registers(
                    acc, addresses, shape.pixel_bytes, not shape.is_x_nchw, gradient
                )
            sm90.mbarrier_arrive(x_free)
            sm90.mbarrier_arrive(gradient_free)
            x_state, gradient_state = pipeline.advance(memory.a, x_state), pipeline.advance(memory.b, gradient_state)
        _store(acc, FIRST_ROW, item, tensors.out, work, shape)


@gluon_jit
def sm90_tf32_wgrad(
    x: tl.tensor, gradient: tl.tensor, out: tl.tensor, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    pipeline.init_barriers(memory, shape.warpgroups, shape.transposers)
    sm90.specialize(
        _consumer,
        shape.warpgroups,
        (_x_producer, _gradient_producer, _transposer),
        (1, 1, shape.transposers) if shape.transposers > 0 else (1, 1),
        (Tensors(x, gradient, out), work, axes, memory, shape),
    )
