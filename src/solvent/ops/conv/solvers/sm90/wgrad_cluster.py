"""Sums the splits of a wgrad tile within a cluster, through distributed shared memory, which saves a second launch.

Each program of the cluster has computed one split, and owns an equal share of each warpgroup's rows. Once all have
finished with their pipelines, they send their rows into the owners' stages. The owner adds them in the order of the
splits. A cluster's programs are resident together, so they can wait for each other on any GPU.
"""

from __future__ import annotations

from solvent.kernels import sm90
from solvent.ops.conv.solvers.sm90 import pipeline, wgrad_tiles
from solvent.ops.conv.solvers.sm90.wgrad_tiles import Item, Shape, Work
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl


@jit
def sum_and_store(
    WARPGROUP: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    acc: tl.tuple,
    item: Item,
    out: tl.tensor,
    work: Work,
    axes: tl.tuple,
    memory: pipeline.Memory,
    shape: Shape,
) -> None:
    """All other warps of the program must call `cluster_sync` once, when they are done."""
    COLUMNS: tl.constexpr = shape.blocks * shape.channels
    PIECES: tl.constexpr = COLUMNS // shape.piece
    ROWS: tl.constexpr = 64 * len(acc) // PIECES
    LANES: tl.constexpr = shape.piece // 4
    base, splits, share = sm90.shared_memory(memory.size), work.cluster.value, work.owned_rows
    received = pipeline.ordering_barrier(base, memory, 0)
    buffer, split_bytes = base + memory.b.start + WARPGROUP * (ROWS + 8) * COLUMNS * 4, share.value * COLUMNS * 4
    owned = tl.minimum(tl.maximum(ROWS - item.split * share.value, 0), share.value)
    sm90.mbarrier_expect_tx(received, splits * owned * COLUMNS)  # each of the four warps expects a quarter
    sm90.cluster_sync()
    for index in tl.static_range(len(acc)):
        piece = sm90.for_memory(acc[index], False, 4)
        tile_rows, tile_columns = sm90.indices(piece)
        owner, slot = divide(index // PIECES * 64 + tile_rows, share, False)
        places = (slot * COLUMNS)[:, None] + (index % PIECES * shape.piece + tile_columns)[None, :]
        sm90.send_vectors(buffer + item.split * split_bytes + 4 * places, piece, received, owner[:, None])
    sm90.mbarrier_wait(received, 0)
    rows, columns = sm90.stage_indices(128 // LANES, shape.piece, 4, LANES, 4)
    for first in range(0, owned, 128 // LANES):
        addresses = buffer + 4 * ((tl.minimum(first + rows, owned - 1) * COLUMNS)[:, None] + columns[None, :])
        sums: tl.tuple = ()
        for index in tl.static_range(PIECES):
            sums += (sm90.load_shared(addresses + 4 * shape.piece * index, tl.float32),)
        for split in range(1, splits):
            more: tl.tuple = ()
            for index in tl.static_range(PIECES):
                terms = sm90.load_shared(addresses + split * split_bytes + 4 * shape.piece * index, tl.float32)
                more += (sums[index] + terms,)
            sums = more
        own_rows = tl.where(first + rows < owned, FIRST_ROW + item.split * share.value + first + rows, work.rows)
        for index in tl.static_range(PIECES):
            line, column = tl.cast(WARPGROUP % shape.lines, tl.int32), tl.cast(index * shape.piece, tl.int32)
            wgrad_tiles.store(
                sums[index].to(out.dtype.element_ty), own_rows, line, column, item, out, work, axes, shape
            )
