"""A small layer's whole forward loop, with one thread block cluster for each side and tile of 8 samples.

GEMM mapping and warp roles: those of `persistent_kernel`, with 32 units in a program. A group is a cluster, whose
programs send their part of the exchanged rows straight to each other's shared memory. Clusters never wait for each
other, so there may be more of them than the GPU holds at once.

Shared memory: two alternating buffers of 8 exchanged rows, an mbarrier for each, and one buffer of sums. A program can
only send again when it has every other's rows, and so knows that they have read what it will overwrite.
"""

from __future__ import annotations

from solvent.ops.rnn.solvers import cells, cluster_instructions, instructions
from solvent.ops.rnn.solvers.cells import Cell, Sizes, Tensors
from solvent.ops.rnn.solvers.persistent_kernel import Tile, as_holder, as_owner, load_sums, prefetch
from solvent.runtime.language import ptx_jit, tl


@ptx_jit
def rnn_cluster(
    tensors: Tensors,
    w_hh: tl.tuple,
    b_ih: tl.tuple,
    b_hh: tl.tuple,
    sizes: Sizes,
    cell: Cell,
    tile: Tile,
) -> None:
    GROUP: tl.constexpr = (tile.HIDDEN + tile.UNITS - 1) // tile.UNITS
    SIZE: tl.constexpr = 16 // tile.VECTOR
    ROW_BYTES: tl.constexpr = tile.PITCH * SIZE // 128 * 128 + 64  # two rows that are read together use all banks
    dtype: tl.constexpr = tensors.saved.dtype.element_ty
    program, thread = tl.program_id(0), tl.arange(0, 32 * tile.WARPS)
    cluster, first_unit = program // GROUP, program % GROUP * tile.UNITS
    side, first_sample = cluster % sizes.sides, cluster // sizes.sides * 8
    rows = instructions.shared_memory(16 * ROW_BYTES + 16 + 4 * tile.K_WARPS * tile.PAIR_BYTES)
    barriers, sums = rows + 16 * ROW_BYTES, rows + 16 * ROW_BYTES + 16
    weights, k, written = as_holder(w_hh, cell, tile, side, first_unit, thread, sums)
    own_sample, unit, read = as_owner(tile, first_unit, thread, sums)
    own_b_ih = cells.load_bias(b_ih, cell, side, unit, tile.HIDDEN)
    own_b_hh = cells.load_bias(b_hh, cell, side, unit, tile.HIDDEN)
    sample, received = first_sample + own_sample, rows + thread % 32 // 4 * ROW_BYTES + k * SIZE

    # A warp owns 16 units of two samples. As a sender, a thread takes one vector of those, of its own sample.
    in_warp = thread // 2 % (16 // tile.VECTOR) * tile.VECTOR
    lane, sent_unit = 2 * in_warp + thread % 2, unit - thread // 2 % 16 + in_warp
    sent, rank = rows + own_sample * ROW_BYTES + sent_unit.to(tl.int32) * SIZE, thread % 32 // (32 // tile.VECTOR)
    rank = tl.where(sent_unit < tile.HIDDEN, rank, GROUP)
    cluster_instructions.set_up(rows, 16 * ROW_BYTES, barriers, 32 * tile.WARPS)

    before = cells.span(tensors.offsets, sizes, side, -1, cell.BACKWARD)
    after = cells.span(tensors.offsets, sizes, side, 0, cell.BACKWARD)
    later = cells.span(tensors.offsets, sizes, side, 1, cell.BACKWARD)
    latest = cells.span(tensors.offsets, sizes, side, 2, cell.BACKWARD)
    at = cells.locate(sizes, cell, tile.HIDDEN, side, sample, unit, before, after)
    # The state stays in a register, so what `cells.load` gives for it is dropped.
    loaded, state = cells.load(tensors, cell, tile.HIDDEN, at)[1:], tl.zeros(thread.shape, tl.float32)
    buffer = 0
    for index in range(sizes.steps + 1):
        following = cells.span(tensors.offsets, sizes, side, index + 3, cell.BACKWARD)
        at = cells.locate(sizes, cell, tile.HIDDEN, side, sample, unit, before, after)
        operands = cells.load_first(tensors, at, tl.float32) + (state,) + loaded  # noqa: RUF005
        next_at = cells.locate(sizes, cell, tile.HIDDEN, side, sample, unit, after, later)
        loaded = cells.load(tensors, cell, tile.HIDDEN, next_at)[1:]
        ahead = cells.locate(sizes, cell, tile.HIDDEN, side, sample, unit, latest, following)
        prefetch(tensors, cell, tile, ahead, unit)
        if index > 0:
            cluster_instructions.receive(barriers + 8 * buffer, (index - 1) // 2 % 2, 8 * tile.DEPTH * SIZE)
        words = cluster_instructions.load_vectors(received + buffer * 8 * ROW_BYTES, tile.VECTORS)
        acc = (tl.zeros(thread.shape, tl.float32),) * (2 * tile.STRIPS)
        instructions.store_sums(written, instructions.multiply(acc, weights, 0, words, dtype))
        tl.debug_barrier()
        exchanged, rest = cells.compute(tensors, cell, at, operands, load_sums(cell, tile, read), own_b_ih, own_b_hh)
        buffer, state = 1 - buffer, rest[1]
        if index < sizes.steps:  # after the last, another program may have ended
            addresses = sent + buffer * 8 * ROW_BYTES
            cluster_instructions.send(exchanged[0], lane, addresses, barriers + 8 * buffer, rank, GROUP, dtype)
        cells.store(tensors, cell, tile.HIDDEN, at, rest)
        before, after, later, latest = after, later, latest, following
