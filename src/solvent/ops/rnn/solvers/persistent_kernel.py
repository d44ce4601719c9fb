"""A layer's whole loop over time in one kernel, with `w_hh` in registers.

GEMM mapping: an iteration multiplies `w_hh` (M x K) by the exchanged rows (K x samples). In `fwd`, M is the gates and K
the hidden state, and in `bwd` they change places. A program owns a few hidden units, and so their part of M and all of
K. The programs that together own all units of one side are a group. Groups share out the batch in tiles of 8 samples.

Warp roles: all warps divide K, and M too if K is short. Each loads its part of a tile straight from L2 into the operand
of `mma.sync`. Then the owners, which have a thread for each unit and sample, add up the sums and apply the cell.

There is no barrier between programs. The exchanged rows start as a sentinel, and a warp loads until none is left. That
is one trip through L2, where a counter takes three. The launch is cooperative, so every writer is running. A program
with several tiles loads the next while it finishes the last.

Shared memory: two alternating buffers of fp32 sums, each [warps along K, pairs of samples, M + 4, 2].
"""

# Triton's tuples are built up item by item.
# mypy: disable-error-code="assignment"

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.ops.rnn.solvers import cells, instructions
from solvent.ops.rnn.solvers.cells import Cell, Element, Sizes, Tensors
from solvent.runtime.language import jit, ptx_jit, tl


class Tile(NamedTuple):
    """How a program's work is divided. All are compiled in."""

    HIDDEN: Any
    DEPTH: Any
    """K."""
    PITCH: Any
    """The length of an exchanged row, with its zeros."""
    UNITS: Any
    WARPS: Any
    K_WARPS: Any
    STRIPS: Any
    """A warp's strips along M."""
    VECTORS: Any
    """A warp's strips along K."""
    PIECE: Any
    """How many of those are loaded at once."""
    VECTOR: Any
    """The elements in 16 bytes."""
    PAIR_BYTES: Any
    """The size of one warp's sums for a pair of samples."""


@jit
def _load_weights(
    w: tl.tensor, cell: Cell, tile: Tile, first_unit: tl.tensor, m: tl.tensor, k: tl.tensor, overlap: tl.tensor
) -> tl.tuple:
    """A thread's words, strip by strip. `m` and `k` are those of its first, and the first `overlap` of K are zeros."""
    STEP: tl.constexpr = tile.HIDDEN if cell.BACKWARD else 1
    strips = ()
    for strip in tl.static_range(tile.STRIPS):
        gate, unit = (m + 8 * strip) // tile.UNITS, first_unit + (m + 8 * strip) % tile.UNITS
        is_row = (unit < tile.HIDDEN) & (gate < (1 if cell.BACKWARD else cell.GATES))
        row = w + (unit if cell.BACKWARD else (gate * tile.HIDDEN + unit) * tile.HIDDEN) + k * STEP
        strips += (instructions.load_weights(row, overlap, tl.where(is_row, tile.DEPTH - k, 0), tile.VECTORS, STEP),)
    return strips


@jit
def as_holder(
    w_hh: tl.tuple, cell: Cell, tile: Tile, side: tl.tensor, first_unit: tl.tensor, thread: tl.tensor, sums: tl.tensor
) -> tl.tuple:
    """A thread holds one row of each strip. Returns its weights, its first k, and where its sums go."""
    k_warp, quarter = thread // 32 % tile.K_WARPS, thread % 4
    m = thread // 32 // tile.K_WARPS * tile.STRIPS * 8 + thread % 32 // 4
    SHARE: tl.constexpr = 4 * tile.VECTORS * tile.VECTOR
    k = tl.minimum(k_warp * SHARE, tile.PITCH - SHARE) + quarter * tile.VECTOR  # no warp reads past the row's end
    weights = _load_weights(w_hh[0] if side == 0 else w_hh[1], cell, tile, first_unit, m, k, k_warp * SHARE - k)
    return weights, k, sums + (4 * k_warp + quarter) * tile.PAIR_BYTES + 8 * m


@jit
def as_owner(tile: Tile, first_unit: tl.tensor, thread: tl.tensor, sums: tl.tensor) -> tl.tuple:
    """A thread shares a pair of samples with its neighbour. Returns its sample, its unit, and where its sums are."""
    pair, own_unit = thread // (2 * tile.UNITS), thread // 2 % tile.UNITS
    unit = tl.where(pair < 4, first_unit + own_unit, tile.HIDDEN)
    return 2 * pair + thread % 2, unit, sums + pair % 4 * tile.PAIR_BYTES + 8 * own_unit + 4 * (thread % 2)


@jit
def load_sums(cell: Cell, tile: Tile, addresses: tl.tensor) -> tl.tuple:
    sums = ()
    for gate in tl.static_range(1 if cell.BACKWARD else cell.GATES):
        sums += (instructions.load_sum(addresses + 8 * gate * tile.UNITS, tile.K_WARPS, 4 * tile.PAIR_BYTES),)
    return sums


@jit
def _source(tensors: Tensors, tile: Tile, rows: tl.tuple, sample: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Where a thread's vectors of an exchanged row start, and whether there is such a row. If not, it reads another."""
    is_row = sample < rows[1]
    return tensors.exchanged + ((rows[0] + tl.where(is_row, sample, 0)) * tile.PITCH + k), is_row


@jit
def _load_piece(source: tl.tuple, tile: Tile, FIRST: tl.constexpr) -> tl.tuple:
    COUNT: tl.constexpr = min(tile.PIECE, tile.VECTORS - FIRST)
    return instructions.load_vectors(source[0] + FIRST * 4 * tile.VECTOR, COUNT)


@jit
def prefetch(tensors: Tensors, cell: Cell, tile: Tile, at: Element, unit: tl.tensor) -> None:
    """Brings what an element will use into L2. A load from memory would hold up those of the exchanged rows.

    Eight neighbouring units share a sector, so each takes one block.
    """
    is_used, block = at.is_active if cell.BACKWARD else at.was_active, unit % 8
    shift = block * tile.HIDDEN
    if cell.BACKWARD:
        instructions.prefetch(tensors.saved + (at.saved + shift), is_used & (block < cell.BLOCKS))
        instructions.prefetch(tensors.exchanged + (at.exchanged + shift), is_used & (block < cell.GATES))
        instructions.prefetch(tensors.y + at.y, is_used)
    else:
        instructions.prefetch(tensors.saved + (at.saved + shift), is_used & (block < cell.GATES))
        if tensors.exchanged is not None:
            instructions.prefetch(tensors.exchanged + at.exchanged, at.is_active)


@ptx_jit
def rnn_persistent(
    tensors: Tensors,
    w_hh: tl.tuple,
    b_ih: tl.tuple,
    b_hh: tl.tuple,
    sizes: Sizes,
    groups: tl.tensor,
    pause: tl.tensor,
    cell: Cell,
    tile: Tile,
) -> None:
    GROUP: tl.constexpr = (tile.HIDDEN + tile.UNITS - 1) // tile.UNITS
    BUFFER_BYTES: tl.constexpr = 4 * tile.K_WARPS * tile.PAIR_BYTES
    program, thread = tl.program_id(0), tl.arange(0, 32 * tile.WARPS)
    first_unit, group, side = program % GROUP * tile.UNITS, program // GROUP % groups, program // GROUP // groups
    first_sample, stride = (8 * group).to(groups.dtype), 8 * groups
    has_one_tile = first_sample + stride >= sizes.batch

    shared, strip_row = instructions.shared_memory(2 * BUFFER_BYTES), thread % 32 // 4
    weights, k, written = as_holder(w_hh, cell, tile, side, first_unit, thread, shared)
    own_sample, unit, read = as_owner(tile, first_unit, thread, shared)
    own_b_ih = cells.load_bias(b_ih, cell, side, unit, tile.HIDDEN)
    own_b_hh = cells.load_bias(b_hh, cell, side, unit, tile.HIDDEN)

    is_owner = instructions.is_among_first(8 * tile.UNITS) != 0 if 8 * tile.UNITS < 32 * tile.WARPS else True

    # `later` and `latest` are the next iterations' `after`. Their offsets are loaded early, for the prefetch.
    before = cells.span(tensors.offsets, sizes, side, -1, cell.BACKWARD)
    after = cells.span(tensors.offsets, sizes, side, 0, cell.BACKWARD)
    later = cells.span(tensors.offsets, sizes, side, 1, cell.BACKWARD)
    latest = cells.span(tensors.offsets, sizes, side, 2, cell.BACKWARD)
    source, buffer = _source(tensors, tile, before, strip_row, k), 0
    first_at = cells.locate(sizes, cell, tile.HIDDEN, side, first_sample + own_sample, unit, before, after)
    words, loaded = _load_piece(source, tile, 0), cells.load(tensors, cell, tile.HIDDEN, first_at)
    for index in range(sizes.steps + 1):
        following = cells.span(tensors.offsets, sizes, side, index + 3, cell.BACKWARD)
        for sample in range(first_sample, sizes.batch, stride):
            own = sample + own_sample
            if is_owner:
                ahead = cells.locate(sizes, cell, tile.HIDDEN, side, own, unit, later, latest)
                prefetch(tensors, cell, tile, ahead, unit)
            at = cells.locate(sizes, cell, tile.HIDDEN, side, own, unit, before, after)
            operands = cells.load_first(tensors, at, tl.float32) + loaded
            is_last = sample + stride >= sizes.batch
            next_sample = tl.where(is_last, first_sample, sample + stride)
            next_before, next_after = _either(is_last, after, before), _either(is_last, later, after)
            next_own = next_sample + own_sample
            next_at = cells.locate(sizes, cell, tile.HIDDEN, side, next_own, unit, next_before, next_after)
            next_source = _source(tensors, tile, next_before, next_sample + strip_row, k)

            acc, piece = (tl.zeros(thread.shape, tl.float32),) * (2 * tile.STRIPS), words
            for first in tl.static_range(0, tile.VECTORS, tile.PIECE):
                piece = instructions.await_vectors(piece, source[0] + first * 4 * tile.VECTOR, source[1])
                acc = instructions.multiply(acc, weights, first, piece, tensors.exchanged.dtype.element_ty)
                if first + tile.PIECE < tile.VECTORS:
                    piece = _load_piece(source, tile, first + tile.PIECE)
            source = next_source
            if has_one_tile:  # the next rows depend on this tile
                instructions.store_sums(written + buffer, acc)
                tl.debug_barrier()
                if is_owner:
                    _finish(tensors, cell, tile, at, operands, read + buffer, own_b_ih, own_b_hh)
                tl.debug_barrier()  # or the other warps' loads would queue up before the owners' stores
                if is_owner:
                    loaded = cells.load(tensors, cell, tile.HIDDEN, next_at)
                instructions.pause(pause)
                words = _load_piece(source, tile, 0)
            else:
                words = _load_piece(source, tile, 0)
                instructions.store_sums(written + buffer, acc)
                if is_owner:
                    loaded = cells.load(tensors, cell, tile.HIDDEN, next_at)
                tl.debug_barrier()
                if is_owner:
                    _finish(tensors, cell, tile, at, operands, read + buffer, own_b_ih, own_b_hh)
            buffer = BUFFER_BYTES - buffer
        before, after, later, latest = after, later, latest, following


@jit
def _either(condition: tl.tensor, first: tl.tuple, second: tl.tuple) -> tl.tuple:
    return tl.where(condition, first[0], second[0]), tl.where(condition, first[1], second[1])


@jit
def _finish(
    tensors: Tensors,
    cell: Cell,
    tile: Tile,
    at: Element,
    loaded: tl.tuple,
    addresses: tl.tensor,
    b_ih: tl.tuple,
    b_hh: tl.tuple,
) -> None:
    """Adds up the warps' sums and applies the cell. Other programs wait for the exchanged row, so that goes first."""
    exchanged, rest = cells.compute(tensors, cell, at, loaded, load_sums(cell, tile, addresses), b_ih, b_hh)
    for block in tl.static_range(len(exchanged)):
        instructions.publish(tensors.exchanged + at.exchanged + block * tile.HIDDEN, exchanged[block], at.is_active)
    cells.store(tensors, cell, tile.HIDDEN, at, rest)
