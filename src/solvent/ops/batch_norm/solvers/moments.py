"""Mean and variance inside a kernel, exact whatever the offset of the data.

Each lane of a tile runs Welford's update on its samples, less the first that it saw. The mean
comes out as two numbers, high and low, so that x - mean keeps its digits when both are large.
"""

from __future__ import annotations

from solvent.ops.batch_norm.solvers.walk import Share, View, Walk, load_parts, load_tiles, store_part
from solvent.runtime.language import jit, tl


@jit
def _over_lanes(count: tl.tensor, total: tl.tensor, pivot: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    weight = (count / total)[:, None]
    high = tl.sum(weight * (pivot + mean), 0)
    gap = pivot - high[None, :] + mean
    low = tl.sum(weight * gap, 0)
    squares = tl.sum(squares + count[:, None] * gap * gap, 0) - total * low * low
    return high, low, tl.where(squares < 0, 0, squares)


@jit
def measure(x: tl.tensor, view: View, share: Share, walk: Walk) -> tl.tuple:
    """High, low, and the sum of squared deviations, of the program's samples."""
    lane = tl.arange(0, walk.SAMPLES)
    pivot = tl.zeros((walk.SAMPLES, walk.CHANNELS), walk.SUM)
    mean, squares, seen = pivot, pivot, tl.zeros((), walk.SUM)
    for start in range(share.first, share.end, walk.SAMPLES * walk.UNROLL):
        tiles = load_tiles(x, view, start, share, walk, False)
        pivot = tl.where(start == share.first, tiles[0].to(walk.SUM), pivot)
        for u in tl.static_range(walk.UNROLL):
            seen += 1
            value = tiles[u].to(walk.SUM) - pivot
            change = tl.where((start + u * walk.SAMPLES + lane < share.end)[:, None], value - mean, 0)
            mean += change * (1 / seen)
            squares += change * (value - mean)
    total = share.end - share.first
    return _over_lanes(tl.cdiv(total - lane, walk.SAMPLES).to(walk.SUM), total.to(walk.SUM), pivot, mean, squares)


@jit
def store_moments(parts: tl.tensor, moments: tl.tuple, share: Share, walk: Walk) -> None:
    for kind in tl.static_range(3):
        store_part(parts, kind, moments[kind], share, walk)


@jit
def combine(parts: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    """The moments of whole channels, from those that each program stored (Chan's update)."""
    pivot = tl.zeros((walk.PARTS, walk.CHANNELS), walk.SUM)
    mean, squares, count = pivot, pivot, tl.zeros((walk.PARTS,), walk.SUM)
    for start in range(0, walk.splits, walk.PARTS):
        split = start + tl.arange(0, walk.PARTS)
        high, low = load_parts(parts, 0, split, share, walk), load_parts(parts, 1, split, share, walk)
        squares += load_parts(parts, 2, split, share, walk)
        left = walk.samples - tl.minimum(split, walk.splits) * walk.length
        added = tl.minimum(tl.maximum(left, 0), walk.length).to(walk.SUM)
        count += added
        pivot = tl.where(start == 0, high, pivot)
        value = high - pivot + low
        change = added[:, None] * (value - mean)
        mean += change * (1 / tl.maximum(count, 1))[:, None]
        squares += change * (value - mean)
    return _over_lanes(count, tl.cast(walk.samples, walk.SUM), pivot, mean, squares)
