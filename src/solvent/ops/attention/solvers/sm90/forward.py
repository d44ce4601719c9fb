"""Attention's forward pass on Hopper, after FlashAttention-3.

GEMMs: scores = q @ k.T with both operands in shared memory, then acc += probabilities @ v with the probabilities in
registers. A step starts its scores together with the sum of the step before, and its softmax runs during that sum.

Warps: two or three consumer warpgroups with 64 queries each, and a producer warp each for q, k and v.

Shared memory: the mbarriers, and then the stages of q, k and v. `tiles` describes them.
"""

from __future__ import annotations

from solvent.kernels import sm90, sm90_attention, sm90_registers, sm90_wgmma
from solvent.ops.attention.solvers.sm90 import tiles
from solvent.ops.attention.solvers.sm90.tiles import Layout, Strides, Work
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.runtime.language import gluon_jit, jit, tl


@jit
def _take_turn(base: tl.tensor, phase: tl.tensor, GROUP: tl.constexpr, layout: Layout) -> tl.tensor:
    """Taking turns keeps the warpgroups apart, so that one's exponentials run during another's products.

    With wide heads there are too few stages for that.
    """
    if layout.slices == 1:
        sm90.mbarrier_wait(base + (layout.turns + 8 * GROUP), phase)
    return phase ^ 1


@jit
def _pass_turn(base: tl.tensor, GROUP: tl.constexpr, layout: Layout) -> None:
    if layout.slices == 1:
        sm90.mbarrier_arrive(base + (layout.turns + 8 * ((GROUP + 1) % layout.warpgroups)))


@jit
def _start_scores(base: tl.tensor, q: tl.tensor, keys: pipeline.State, layout: Layout) -> tl.tuple:
    """Returns the scores in flight, the barrier that releases their last stage, and the pipeline's next state."""
    k, read = pipeline.consumer_wait(base, layout.first, keys, 0)
    scores = sm90_attention.start_scores(
        sm90_wgmma.zeros(layout.columns // 16, 16), q, layout.rows, k, layout.depth // layout.slices, layout.dtype
    )
    keys = pipeline.advance(layout.first, keys)
    for i in tl.static_range(1, layout.slices):
        k, following = pipeline.consumer_wait(base, layout.first, keys, 0)
        later = q + i * (layout.depth // layout.slices) * 2 * layout.rows
        scores = sm90_attention.start_scores(
            scores, later, layout.rows, k, layout.depth // layout.slices, layout.dtype, True
        )
        scores = sm90_attention.finished(scores, 1)
        sm90.mbarrier_arrive(read)
        read, keys = following, pipeline.advance(layout.first, keys)
    return scores, read, keys


@jit
def _largest(scores: tl.tuple) -> tl.tensor:
    largest = scores[0]
    for i in tl.static_range(1, len(scores)):
        largest = tl.maximum(largest, scores[i])
    return tl.max(largest, 1)


@jit
def _exponentials(scores: tl.tuple, factor: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """2 ** (factor * scores - peak), and the sums of its rows."""
    weights: tl.tuple = ()
    for i in tl.static_range(len(scores)):
        weights += (tl.exp2(scores[i] * factor - peak[:, None]),)
    total = weights[0]
    for i in tl.static_range(1, len(scores)):
        total += weights[i]
    return weights, tl.sum(total, 1)


@jit
def _consumer(
    GROUP: tl.constexpr,
    maps: tl.tuple,
    y: tl.tensor,
    statistics: tl.tuple,
    scale: tl.tensor,
    work: Work,
    strides: Strides,
    layout: Layout,
) -> None:
    base = sm90.shared_memory(layout.size)
    turn = tl.program_id(0) * 0 + (1 if GROUP == 0 else 0)  # a phase bit, with which the first warpgroup need not wait
    queries, keys, values = pipeline.initial_state(), pipeline.initial_state(), pipeline.initial_state()
    factor = tl.cast(scale * 1.4426950408889634, tl.float32)  # exponentials and `peak` have the base 2
    for wave in range(tiles.tile_count(work)):
        tile = tiles.tile_of(wave, work, layout)
        row = tile.row + 64 * GROUP
        q, q_read = pipeline.consumer_wait(base, layout.resident, queries, 0)
        q, queries = q + GROUP * 64 * 128, pipeline.advance(layout.resident, queries)

        turn = _take_turn(base, turn, GROUP, layout)
        scores, k_read, keys = _start_scores(base, q, keys, layout)
        _pass_turn(base, GROUP, layout)
        scores = sm90_attention.finished(scores, 0)
        sm90.mbarrier_arrive(k_read)
        scores = tiles.masked(scores, row, tile.start, work, layout)
        peak = tl.maximum(_largest(scores) * factor, -3.4028234e38)  # finite, so that hidden scores get 0 and not NaN
        weights, total = _exponentials(scores, factor, peak)
        earlier = sm90_attention.rounded(weights, layout.dtype)
        acc = sm90_wgmma.zeros(layout.value_depth // 16, 16)

        for step in range(1, tile.steps):
            turn = _take_turn(base, turn, GROUP, layout)
            scores, k_read, keys = _start_scores(base, q, keys, layout)
            v, v_read = pipeline.consumer_wait(base, layout.second, values, 0)
            acc = sm90_attention.start_weighted_sum(acc, earlier, v)
            _pass_turn(base, GROUP, layout)
            scores = sm90_attention.finished(scores, 1)
            sm90.mbarrier_arrive(k_read)
            scores = tiles.masked(scores, row, step * layout.columns, work, layout)
            new_peak = tl.maximum(peak, _largest(scores) * factor)
            weights, more = _exponentials(scores, factor, new_peak)
            decay = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + more
            weights = sm90_registers.computed_here(weights, step)  # or the assembler would wait for the sum first
            acc = sm90_attention.finished(acc, 0)
            sm90.mbarrier_arrive(v_read)
            earlier = sm90_attention.rounded(weights, layout.dtype)
            acc, values = tiles.scaled(acc, decay[:, None]), pipeline.advance(layout.second, values)

        sm90.mbarrier_arrive(q_read)
        v, v_read = pipeline.consumer_wait(base, layout.second, values, 0)
        acc = sm90_attention.start_weighted_sum(acc, earlier, v)
        z_inv = tl.where(total == 0, 0.0, 1 / total)
        acc = sm90_attention.finished(acc, 0)
        sm90.mbarrier_arrive(v_read)
        values = pipeline.advance(layout.second, values)
        tiles.store(y, strides, tiles.scaled(acc, z_inv[:, None]), tile, row, work)
        if len(statistics) > 0:
            rows = row + sm90_registers.indices(acc[0])[0]
            at = (tile.batch * work.heads.value + tile.head).to(tl.int64) * work.rows + rows
            exists = (rows < work.rows) & (tile.feature == 0)
            tl.store(
                statistics[0] + at,
                sm90_registers.like(tl.where(total == 0, 0.0, peak * 0.6931471805599453), at),
                exists,
            )
            tl.store(statistics[1] + at, sm90_registers.like(z_inv, at), exists)


@jit
def _producer(
    WHICH: tl.constexpr,
    maps: tl.tuple,
    y: tl.tensor,
    statistics: tl.tuple,
    scale: tl.tensor,
    work: Work,
    strides: Strides,
    layout: Layout,
) -> None:
    if WHICH == 0:
        tiles.load_resident(maps, work, layout)
    else:
        tiles.load_streamed(maps[WHICH], y, work, layout, WHICH == 1)


@gluon_jit
def attention_forward_sm90(
    maps: tl.tuple, y: tl.tensor, statistics: tl.tuple, scale: tl.tensor, work: Work, strides: Strides, layout: Layout
) -> None:
    """`maps` are those of q, k and v. `statistics` is empty, or `peak` and `z_inv`."""
    tiles.init_barriers(layout)
    sm90.specialize(
        _consumer,
        layout.warpgroups,
        _producer,
        (1, 1, 1),
        (maps, y, statistics, scale, work, strides, layout),
        1,
        8 * layout.warpgroups + 8,
    )
