"""Mean and variance inside a kernel, exact whatever the offset of the data.

Each lane of a tile sums its samples' distances from a centre, which follows the lane's mean. The
mean comes out as two numbers, high and low, so that x - mean keeps its digits when both are large.
"""

from __future__ import annotations

from solvent.ops.common.vectors import load_parts
from solvent.ops.common.walk import Share, View, Walk, load_tiles, pitch_of, samples_from, samples_of
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl


@jit
def _average(weight: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A plain product would be fused into the sum's first step, and threads would round the result differently."""
    return tl.sum(tl.fma(weight, values, tl.zeros_like(values)), 0)


@jit
def over_lanes(count: tl.tensor, total: tl.tensor, pivot: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """High, low and the sum of squared deviations, from those of each row. A row's mean is `pivot + mean`."""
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
    return over_lanes(count, total.to(walk.SUM), centre, mean, squares - sums * mean)


@jit
def measure_tiles(tiles: tl.tuple, walk: Walk) -> tl.tuple:
    """As `measure`, of whole channels that a program holds. Samples that do not exist must be 0."""
    share = 1 / tl.cast(walk.samples, walk.SUM)
    total = tiles[0]
    for u in tl.static_range(1, walk.UNROLL):
        total += tiles[u]
    high = tl.sum(total, 0) * share
    sums, squares = tl.zeros_like(total), tl.zeros_like(total)
    for u in tl.static_range(walk.UNROLL):
        distance = tl.where(samples_from(u * walk.SAMPLES, walk)[1], tiles[u] - high, 0)
        sums += distance
        squares += distance * distance
    rest = tl.sum(sums, 0)
    deviations = tl.sum(squares, 0) - rest * (rest * share)
    return high, rest * share, tl.where(deviations < 0, 0, deviations)


@jit
def combine(parts: tl.tensor, share: Share, walk: Walk, members: tl.tuple) -> tl.tuple:
    """The moments of whole channels, from those that each program stored (Chan's update).

    If `members` is a divisor, of groups of that many channels, each of which starts at one of `share`'s.
    """
    pivot = tl.zeros((walk.PARTS, walk.CHANNELS), walk.SUM)
    mean, squares, count = pivot, pivot, tl.zeros((walk.PARTS,), walk.SUM)
    size = 1 if members is None else members.value
    for start in range(0, walk.splits * size, walk.PARTS):
        split, first = start + tl.arange(0, walk.PARTS), parts
        if members is not None:
            split, member = divide(split, members, walk.WIDE)
            first += member[:, None]
        high, low, more = load_parts(first, 3, split, share, walk)
        added = tl.where(split < walk.splits, samples_of(split, walk), 0).to(walk.SUM)
        count += added
        pivot = tl.where(start == 0, high, pivot)
        value = high - pivot + low
        change = added[:, None] * (value - mean)
        mean += change * (1 / tl.maximum(count, 1))[:, None]
        squares += more + change * (value - mean)
    return over_lanes(count, tl.cast(walk.samples * size, walk.SUM), pivot, mean, squares)
