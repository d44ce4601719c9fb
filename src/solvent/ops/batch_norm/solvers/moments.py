"""Mean and variance inside a kernel, exact whatever the offset of the data.

Each lane of a tile sums its samples' distances from a centre, which follows the lane's mean. The
mean comes out as two numbers, high and low, so that x - mean keeps its digits when both are large.
"""

from __future__ import annotations

from solvent.ops.batch_norm.solvers.vectors import load_parts
from solvent.ops.batch_norm.solvers.walk import Share, View, Walk, load_tiles, pitch_of, samples_of
from solvent.runtime.language import jit, tl


@jit
def _average(weight: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A plain product would be fused into the sum's first step, and threads would round the result differently."""
    return tl.sum(tl.fma(weight, values, tl.zeros_like(values)), 0)


@jit
def _over_lanes(count: tl.tensor, total: tl.tensor, pivot: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    weight = (count / total)[:, None]
    high = _average(weight, pivot + mean)
    high += _average(weight, pivot - high + mean)  # now a constant channel's is exact
    gap = pivot - high + mean
    low = _average(weight, gap)
    squares = tl.sum(squares + count[:, None] * gap * gap, 0) - total * low * low
    return high, low, tl.where(squares < 0, 0, squares)


@jit
def measure(x: tl.tensor, view: View, share: Share, walk: Walk) -> tl.tuple:
    """High, low, and the sum of squared deviations, of the program's samples."""
    lane = tl.arange(0, walk.SAMPLES)
    centre = tl.zeros((walk.SAMPLES, walk.CHANNELS), walk.SUM)
    sums, squares, seen = centre, centre, tl.zeros((), walk.SUM)
    for start in tl.range(share.first, walk.samples, pitch_of(walk), num_stages=walk.STAGES):
        tiles = load_tiles(x, view, start, share, walk, False)
        moved = tl.where(seen == 0, tiles[0].to(walk.SUM), centre + sums * (1 / seen))
        move = moved - centre
        rest = sums - seen * move
        centre, sums, squares = moved, rest, squares - move * (sums + rest)
        for u in tl.static_range(walk.UNROLL):
            exists = start + u * walk.SAMPLES + lane < walk.samples
            distance = tl.where(exists[:, None], tiles[u].to(walk.SUM) - centre, 0)
            sums += distance
            squares += distance * distance
        seen += walk.UNROLL
    total = samples_of(share.split, walk)
    count = tl.cdiv(total - lane, walk.SAMPLES).to(walk.SUM)
    mean = sums * (1 / tl.maximum(count, 1))[:, None]
    return _over_lanes(count, total.to(walk.SUM), centre, mean, squares - sums * mean)


@jit
def combine(parts: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    """The moments of whole channels, from those that each program stored (Chan's update)."""
    pivot = tl.zeros((walk.PARTS, walk.CHANNELS), walk.SUM)
    mean, squares, count = pivot, pivot, tl.zeros((walk.PARTS,), walk.SUM)
    for start in range(0, walk.splits, walk.PARTS):
        split = start + tl.arange(0, walk.PARTS)
        high, low, more = load_parts(parts, 3, split, share, walk)
        added = tl.where(split < walk.splits, samples_of(split, walk), 0).to(walk.SUM)
        count += added
        pivot = tl.where(start == 0, high, pivot)
        value = high - pivot + low
        change = added[:, None] * (value - mean)
        mean += change * (1 / tl.maximum(count, 1))[:, None]
        squares += more + change * (value - mean)
    return _over_lanes(count, tl.cast(walk.samples, walk.SUM), pivot, mean, squares)
