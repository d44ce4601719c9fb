"""The warp-specialized, persistent sm_90 kernel for wgrad.

GEMM mapping. M = a group's gradient channels, N = filter taps times a group's channels of x, K = pixels, with split-K.
N comes in blocks, each one tap of some channels, and a WGMMA takes a line of blocks. With im2col, each block is a TMA
load. With a patch, the blocks are neighbouring taps, which all read the one patch.

Warp roles. One producer warp loads x and one the gradient. One to three consumer warpgroups run WGMMA and store; they
share a tile by its rows, or take a line each. In NCHW, WGMMA takes the gradient as it is, and two more warps transpose
x in place. With a prologue, two or four apply that instead (see `prologue`).

Bias gradient. One more WGMMA multiplies the gradient by 8 columns of ones. The lines of all column tiles have the same
gradient, so each takes a share of a split's steps, and writes a partial sum of its own.

Shared memory. Triton's scratch for the stores comes first. Above it lie the mbarriers, the stages of x and those of the
gradient (see `pipeline`), in swizzled rows of 32, 64 or 128 bytes. The ones come last.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.kernels import sm90, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.conv.solvers.sm90 import pipeline, prologue
from solvent.ops.conv.solvers.sm90.wgrad import norm_prologue, tiles
from solvent.ops.conv.solvers.sm90.wgrad.tiles import Item, Shape, Work
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.language import gluon_jit, jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class Tensors(NamedTuple):
    """The kernel's per-call parameters."""

    x: tl.tensor  # a TMA descriptor
    gradient: tl.tensor  # likewise
    vectors: Vectors
    out: tl.tensor
    bias: tl.tensor  # the bias gradient's partial sums, or None


@jit
def _gradient_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    sm90.prefetch(tensors.gradient)
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        for step in range(item.first_step, item.last_step):
            place: tl.tuple = ()
            if shape.is_patch:
                place += tiles.patch_place(step, axes)
            else:
                place += (step * shape.pixels,)
            buffer, loaded = pipeline.producer_acquire(base, memory.a, state, memory.a.load_bytes)
            for block in tl.static_range(shape.rows // 64):
                # A block past the last repeats it, as TMA takes three times as long to fill one with zeros.
                channel = item.group * work.rows + tl.minimum(item.row + 64 * block, (work.rows - 1) & -64)
                target = buffer + block * 128 * shape.pixels
                if shape.nchw_boxes > 0:
                    for pixel in tl.static_range(0, shape.pixels, 64):
                        square: tl.tuple = (place[0] + pixel, channel)
                        sm90.tma_load(tensors.gradient, square + place[1:], (), target + 128 * pixel, loaded)
                else:
                    corner: tl.tuple = (channel,)
                    sm90.tma_load(tensors.gradient, corner + place, (), target, loaded)
            state = pipeline.advance(memory.a, state)


@jit
def _each_x_load(
    tensors: Tensors, work: Work, axes: tl.tuple, memory: pipeline.Memory, shape: Shape, REWRITES: tl.constexpr
) -> None:
    """Starts each step's loads of x in turn, or with REWRITES applies the prologue to them."""
    base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        channels, shifts = tiles.loads(item, work, axes, shape)
        for step in range(item.first_step, item.last_step):
            place = tiles.x_place(step, shifts[0], axes, shape)
            if REWRITES:
                buffer, loaded = pipeline.stage(base, memory.b, state)  # all its loads get the same change
                whole = prologue.Load(buffer, memory.b.load_bytes, loaded, state.phase, channels[0], place)
                prologue.rewrite(whole, step, tensors.vectors, work.rewriting)
                pipeline.rewriter_release(loaded)
            else:
                buffer, loaded = pipeline.producer_acquire(base, memory.b, state, memory.b.load_bytes)
                for load in tl.static_range(len(channels)):
                    corner: tl.tuple = (channels[load],)
                    target = buffer + load * shape.pixels * 2 * shape.channels
                    if shape.nchw_boxes > 0:
                        pipeline.load_nchw(
                            tensors.x, place[0], corner + place[1:], buffer, loaded, shape.nchw_boxes, shape.channels
                        )
                    else:
                        sm90.tma_load(
                            tensors.x, corner + place, shifts[load] if shape.is_im2col else (), target, loaded
                        )
            state = pipeline.advance(memory.b, state)


@jit
def _x_producer(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    sm90.prefetch(tensors.x)
    _each_x_load(tensors, work, axes, memory, shape, False)


@jit
def _rewriter(
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    if shape.nchw_boxes > 0:
        base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
        for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
            item = tiles.item_of(number, work, shape)
            state = pipeline.transpose(base, memory.b, state, item.last_step - item.first_step, shape.channels)
    elif not shape.is_patch and work.rewriting.form.by_sample:  # type: ignore[union-attr]
        base, state = sm90.shared_memory(memory.size), pipeline.initial_state()
        wait_for_earlier(shape.use_pdl)
        for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
            item = tiles.item_of(number, work, shape)
            channels, _ = tiles.loads(item, work, axes, shape)
            state = norm_prologue.rewrite_steps(
                base, memory.b, state, item.first_step, item.last_step, channels, tensors.vectors, work.rewriting
            )
    else:
        _each_x_load(tensors, work, axes, memory, shape, True)


@jit
def _store_bias(sums: tl.tensor, row: tl.tensor, share: tl.tensor, item: Item, out: tl.tensor, work: Work) -> None:
    """Stores a column of `sums`, which are all equal, in the partial sum with the number `share`."""
    rows, columns = sm90_registers.indices(sums)
    rows += item.row + row
    out += (share * work.groups.value + item.group) * work.rows
    tl.store(out + (rows[:, None] + columns[None, :]), sums, (rows < work.rows)[:, None] & (columns == 0)[None, :])


@jit
def _consumer(
    WARPGROUP: tl.constexpr,
    tensors: Tensors,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = shape.rows // 64 * shape.lines // shape.warpgroups
    PIECES: tl.constexpr = shape.blocks * shape.channels // shape.piece
    FIRST_ROW: tl.constexpr = WARPGROUP * BLOCKS * 64 if shape.lines == 1 else 0
    LINE: tl.constexpr = WARPGROUP % shape.lines
    base, gradient_state, x_state = sm90.shared_memory(memory.size), pipeline.initial_state(), pipeline.initial_state()
    wait_for_earlier(shape.use_pdl)
    for number in range(tl.program_id(0), work.items, tl.num_programs(0)):
        item = tiles.item_of(number, work, shape)
        acc, used_gradient, used_x = sm90_wgmma.zeros(BLOCKS * PIECES, shape.piece), 0, 0
        start = LINE * work.line_bytes
        if shape.nchw_boxes > 0:
            _, shifts = tiles.loads(item, work, axes, shape)
            start += ((axes[0].first + shifts[0][0]) & 7) * matrices.b.row_bytes
        if shape.ones_bytes > 0:
            sums, share = sm90_wgmma.zeros(BLOCKS, 8), item.column_tile * shape.lines + LINE
            first_summed = item.first_step + share * work.bias_steps
        for step in range(item.first_step, item.last_step):
            gradient, gradient_free = pipeline.consumer_wait(base, memory.a, gradient_state, 0)
            x, x_free = pipeline.consumer_wait(base, memory.b, x_state, shape.rewriters)
            gradient += FIRST_ROW * 2 * shape.pixels
            x += start
            if shape.ones_bytes > 0:  # noqa: SIM102 (the outer test is made by the compiler)
                if (step >= first_summed) & (step < first_summed + work.bias_steps):
                    ones = base + memory.size - shape.ones_bytes
                    sums = sm90_wgmma.wgmma(
                        sums, gradient, matrices.a, ones, (32, True, 0, 0), BLOCKS, shape.pixels, shape.dtype
                    )
            acc = sm90_wgmma.wgmma(acc, gradient, matrices.a, x, matrices.b, BLOCKS, shape.pixels, shape.dtype)
            sm90.mbarrier_arrive(used_gradient)
            sm90.mbarrier_arrive(used_x)
            used_gradient, used_x = gradient_free, x_free
            gradient_state, x_state = (
                pipeline.advance(memory.a, gradient_state),
                pipeline.advance(memory.b, x_state),
            )
        acc = sm90_wgmma.wgmma_wait(acc)
        sm90.mbarrier_arrive(used_gradient)
        sm90.mbarrier_arrive(used_x)
        if shape.ones_bytes > 0:
            sums = sm90_wgmma.wgmma_wait(sums)
            share += item.split * work.column_tiles.value * shape.lines
            for block in tl.static_range(BLOCKS):
                _store_bias(sums[block], tl.cast(FIRST_ROW + 64 * block, tl.int32), share, item, tensors.bias, work)
        for piece in tl.static_range(PIECES):
            for block in tl.static_range(BLOCKS):
                result = acc[block * PIECES + piece].to(tensors.out.dtype.element_ty)
                result = sm90_registers.for_memory(result, shape.is_swapped, shape.vector)
                rows, _channels = sm90_registers.indices(result)
                line, column = tl.cast(LINE, tl.int32), tl.cast(piece * shape.piece, tl.int32)
                tiles.store(result, FIRST_ROW + 64 * block + rows, line, column, item, tensors.out, work, axes, shape)


@gluon_jit
def sm90_wgrad(
    x: tl.tensor,
    gradient: tl.tensor,
    vectors: Vectors,
    out: tl.tensor,
    bias: tl.tensor,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    matrices: pipeline.Matrices,
    shape: Shape,
) -> None:
    gdc_launch_dependents(shape.use_pdl)
    if shape.ones_bytes > 0:
        sm90_shared.fill_ones(
            sm90.shared_memory(memory.size) + memory.size - shape.ones_bytes, shape.ones_bytes, shape.dtype
        )
    pipeline.init_barriers(memory, shape.warpgroups, shape.rewriters)
    sm90.specialize(
        _consumer,
        shape.warpgroups,
        (_x_producer, _gradient_producer, _rewriter),
        (1, 1, shape.rewriters) if shape.rewriters > 0 else (1, 1),
        (Tensors(x, gradient, vectors, out, bias), work, axes, memory, matrices, shape),
    )
