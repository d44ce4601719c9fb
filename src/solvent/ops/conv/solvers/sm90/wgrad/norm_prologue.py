"""Applies a norm to wgrad's loads of im2col, whose channels stay the same for all steps of a work item.

A stage's loads count as one tile, side by side. So a thread has four channels of one load, and fetches their
coefficients once for each sample, or in a batch norm once in all. That fetch takes longer than rewriting a load.
"""

from __future__ import annotations

from solvent.kernels import sm90, sm90_shared
from solvent.ops.conv.solvers.sm90 import pipeline, prologue
from solvent.ops.conv.solvers.source import Vectors
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl


@jit
def rewrite_steps(
    base: tl.tensor,
    pipe: pipeline.Pipeline,
    state: pipeline.State,
    first_step: tl.tensor,
    last_step: tl.tensor,
    channels: tl.tuple,
    vectors: Vectors,
    rewriting: prologue.Rewriting,
) -> pipeline.State:
    """Rewrites each step's stage, whose loads start at these `channels`. Pixels past the last stay zero."""
    WARPS: tl.constexpr = rewriting.form.warps
    CHANNELS: tl.constexpr = rewriting.form.channels
    PIXELS: tl.constexpr = rewriting.form.pixels
    ROW: tl.constexpr = 2 * CHANNELS
    COLUMNS: tl.constexpr = CHANNELS << (len(channels) > 1) + (len(channels) > 2) + (len(channels) > 4)
    LANES: tl.constexpr = min(COLUMNS // 4, 32 * WARPS)
    AT_ONCE: tl.constexpr = 32 * WARPS // LANES
    rows, columns = sm90_shared.stage_indices(PIXELS // 8 * AT_ONCE, COLUMNS, 4, LANES, WARPS)
    load, column = columns // CHANNELS, columns % CHANNELS
    channel = column
    for i in tl.static_range(len(channels)):
        channel = tl.where(load == i, channels[i] + column, channel)
    known = divide(first_step * PIXELS, rewriting.sample_length, False)[0]
    terms = prologue.coefficients_of(channel, known, vectors, rewriting)
    for step in range(first_step, last_step):
        buffer, loaded = pipeline.stage(base, pipe, state)
        buffer += load[None, :] * (PIXELS * ROW)
        sample, before = divide(step * PIXELS, rewriting.sample_length, False)
        count = tl.minimum(rewriting.pixels - step * PIXELS, PIXELS)
        sm90.mbarrier_wait(loaded, state.phase)
        for start in range(-before, count, rewriting.sample_length.value):
            if rewriting.form.is_per_sample:  # noqa: SIM102 (the outer test is made by the compiler)
                if sample != known:
                    known, terms = sample, prologue.coefficients_of(channel, sample, vectors, rewriting)
            low, high = tl.maximum(start, 0), tl.minimum(start + rewriting.sample_length.value, count)
            size = tl.where(load < len(channels), (high - low) * ROW, 0)[None, :]
            # A thread's pixels lie 8 apart, where the swizzle repeats.
            for row in range(0, 8, AT_ONCE):
                offsets = sm90_shared.swizzled((row + rows % AT_ONCE)[:, None] * ROW + column[None, :] * 2, ROW)
                addresses = buffer + offsets + (rows // AT_ONCE)[:, None] * (8 * ROW)
                values = prologue.changed(sm90_shared.load_shared(addresses, rewriting.form.dtype), terms, rewriting)
                sm90_shared.store_shared(addresses, buffer + low * ROW, size, values)
            sample += 1
        pipeline.rewriter_release(loaded)
        state = pipeline.advance(pipe, state)
    return state
