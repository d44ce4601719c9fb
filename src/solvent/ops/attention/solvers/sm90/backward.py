"""Attention's backward pass on Hopper. One launch gives dq, and another dk and dv, so no sum crosses programs.

GEMMs, with queries as rows: scores = q @ k.T and dp = dy @ v.T from shared memory, then dq += ds @ k with ds in
registers. With keys as rows, all is transposed: k @ q.T and v @ dy.T, then dk += ds @ q and dv += p @ dy.

Warps: two consumer warpgroups with 64 rows each, and three producer warps.

Shared memory: the mbarriers, the stages of the rows' two operands, and those of each of the columns' two. `tiles`
describes them.
"""

from __future__ import annotations

from solvent.kernels import sm90, sm90_attention, sm90_registers, sm90_shared, sm90_wgmma
from solvent.ops.attention.solvers.sm90 import tiles
from solvent.ops.attention.solvers.sm90.tiles import Layout, Work
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.runtime.language import gluon_jit, jit, tl


@jit
def _column_terms(address: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Loads one term for each column of a piece. Those of two neighbours lie together."""
    columns = sm90_registers.indices(piece)[1]
    return sm90_shared.load_shared(address + (columns // 2 * 16 + columns % 2 * 4), tl.float32, 2)[None, :]


@jit
def _consumer(
    GROUP: tl.constexpr,
    maps: tl.tuple,
    terms: tl.tensor,
    results: tl.tuple,
    scale: tl.tensor,
    work: Work,
    strides: tl.tuple,
    layout: Layout,
) -> None:
    base = sm90.shared_memory(layout.size)
    resident, first, second = pipeline.initial_state(), pipeline.initial_state(), pipeline.initial_state()
    factor = tl.cast(scale * 1.4426950408889634, tl.float32)  # exponentials have the base 2
    for wave in range(tiles.tile_count(work)):
        tile = tiles.tile_of(wave, work, layout)
        row = tile.row + 64 * GROUP
        acc = sm90_wgmma.zeros(layout.depth // 16, 16)
        dv = sm90_wgmma.zeros(layout.value_depth // 16, 16)
        if not layout.by_keys:
            rows = row + sm90_registers.indices(acc[0])[0]
            index = (tile.batch * work.heads.value + tile.head).to(tl.int64)
            at = terms + 2 * index * work.padded_queries + (rows // 2 * 4 + rows % 2)
            row_lse, row_delta = tl.load(at, rows < work.rows, 0.0), tl.load(at + 2, rows < work.rows, 0.0)
        a, a_read = pipeline.consumer_wait(base, layout.resident, resident, 0)
        a, resident = a + GROUP * 64 * 128, pipeline.advance(layout.resident, resident)

        for _member in range(work.group.value if layout.by_keys else 1):
            for step in range(tile.steps):
                shape = sm90_wgmma.zeros(layout.columns // 16, 16)
                b, b_read = pipeline.consumer_wait(base, layout.first, first, 0)
                scores = sm90_attention.start_scores(shape, a, layout.rows, b, layout.depth, layout.dtype)
                c, c_read = pipeline.consumer_wait(base, layout.second, second, 0)
                later = a + (layout.depth + 63) // 64 * 128 * layout.rows
                dp = sm90_attention.start_scores(shape, later, layout.rows, c, layout.value_depth, layout.dtype)
                column_terms = c + (layout.second.load_bytes - 8 * layout.columns)

                scores = tiles.masked(
                    sm90_attention.finished(scores, 1), row, tile.start + step * layout.columns, work, layout
                )
                p: tl.tuple = ()
                for i in tl.static_range(len(scores)):
                    lse = _column_terms(column_terms + 128 * i, shape[i]) if layout.by_keys else row_lse[:, None]
                    p += (tl.exp2(scores[i] * factor - lse),)
                p = sm90_registers.computed_here(p, step)  # or the assembler would wait for dp first
                dp = sm90_attention.finished(dp, 0)
                if not layout.by_keys:
                    sm90.mbarrier_arrive(c_read)
                ds: tl.tuple = ()
                for i in tl.static_range(len(scores)):
                    delta = (
                        _column_terms(column_terms + (128 * i + 8), shape[i]) if layout.by_keys else row_delta[:, None]
                    )
                    ds += (p[i] * (dp[i] - delta),)

                ds = sm90_attention.rounded(ds, layout.dtype)
                if layout.by_keys:
                    dv = sm90_attention.start_weighted_sum(dv, sm90_attention.rounded(p, layout.dtype), c)
                acc = sm90_attention.start_weighted_sum(acc, ds, b)
                if layout.by_keys:
                    dv = sm90_attention.finished(dv, 1)
                    sm90.mbarrier_arrive(c_read)
                acc = sm90_attention.finished(acc, 0)
                sm90.mbarrier_arrive(b_read)
                first, second = pipeline.advance(layout.first, first), pipeline.advance(layout.second, second)

        sm90.mbarrier_arrive(a_read)
        tiles.store(results[0], strides[0], tiles.scaled(acc, tl.cast(scale, tl.float32)), tile, row, work)
        if layout.by_keys:
            tiles.store(results[1], strides[1], dv, tile, row, work)


@jit
def _producer(
    WHICH: tl.constexpr,
    maps: tl.tuple,
    terms: tl.tensor,
    results: tl.tuple,
    scale: tl.tensor,
    work: Work,
    strides: tl.tuple,
    layout: Layout,
) -> None:
    if WHICH == 0:
        tiles.load_resident(maps, work, layout)
    else:
        tiles.load_streamed(maps[WHICH], terms, work, layout, WHICH == 1)


@gluon_jit
def attention_backward_sm90(
    maps: tl.tuple,
    terms: tl.tensor,
    results: tl.tuple,
    scale: tl.tensor,
    work: Work,
    strides: tl.tuple,
    layout: Layout,
) -> None:
    """`maps` are those of q, k, v and dy for dq, or of k, q, dy and v for dk and dv. `terms` are from `row_terms`."""
    tiles.init_barriers(layout)
    sm90.specialize(
        _consumer,
        layout.warpgroups,
        _producer,
        (1, 1, 1),
        (maps, terms, results, scale, work, strides, layout),
        1,
        8 * layout.warpgroups + 8,
    )
