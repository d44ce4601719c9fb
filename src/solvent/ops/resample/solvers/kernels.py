"""Resampling's kernels. A program has a tile of ROWS by LANES, with adjacent lanes, and slides it along one axis.

A launch resamples up to three axes, each in its own way:

- The `inner` axis lies in the tile. Its taps are worked out once, and loaded for each element.
- The `outer` axis is treated alike, but a program has only one position on it.
- Along the `sliding` axis, a program keeps a window of TAPS tiles in registers. So it gathers each source tile once,
  however many results depend on it.

All warps do the same work, and no shared memory is used. The gradient gathers too: an element finds the first result
that reads it, and adds its readers in order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.coordinates import coordinates
from solvent.kernels.rounding import rounded_for
from solvent.runtime.indexing import FastDivmod, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Tiling(NamedTuple):
    rows: Integer
    lanes: Integer
    row_axes: tuple[FastDivmod, ...]
    lane_axes: tuple[FastDivmod, ...]
    program_axes: tuple[FastDivmod, ...]
    """They split a program's index into a tile of rows, an outer position, a run and a tile of lanes."""
    run: Integer
    """The positions on the sliding axis that one program writes."""
    source_strides: tuple[Integer, ...]
    """The stride along each axis of the rows and lanes, or 0 along the inner one."""
    target_strides: tuple[Integer, ...]
    INNER_AXIS: Integer
    ROWS: Integer
    LANES: Integer
    VECTOR: Integer
    """The lanes in one load."""
    TRANSPOSED: Any
    """Whether the lanes are the tile's first dimension."""
    ACC_DTYPE: Any
    INDEX_64: Any


class Rule(NamedTuple):
    """How a result's index becomes taps."""

    TAPS: Integer
    SHIFT: Any
    DTYPE: Any


class Span(NamedTuple):
    """One resampled axis. For a launch that lacks it, all fields are 0."""

    EXISTS: Any
    size: Integer
    output: Integer
    source_stride: Integer
    target_stride: Integer
    step_high: Integer
    step_low: Integer
    """The halves of the step's bits in fp64, as a launch's fixed arguments are integers."""
    slack: Integer
    UNROLLED: Integer
    """The positions of the source that are loaded at once. Except on the sliding axis, those are all that count."""


@jit
def _tile(tiling: Tiling, outer: Span) -> tl.tuple:
    """The program's positions on the three axes, its tile's offsets in the source and the target, and its mask."""
    row_tile, position, run, lane_tile = coordinates(
        program_index(tiling.INDEX_64), tiling.program_axes, tiling.INDEX_64
    )
    rows = row_tile * tiling.ROWS + tl.arange(0, tiling.ROWS)
    lanes = lane_tile * tiling.LANES + tl.arange(0, tiling.LANES)
    # Spare rows and lanes repeat earlier ones, as a masked load costs more instructions.
    kept_rows = tl.minimum(rows, tiling.rows - 1)
    kept_lanes = tl.where(lanes < tiling.lanes, lanes, lanes % tiling.VECTOR)
    if tiling.VECTOR > 1:
        kept_lanes = tl.max_contiguous(tl.multiple_of(kept_lanes, tiling.VECTOR), tiling.VECTOR)
    if tiling.TRANSPOSED:
        row, lane = kept_rows[None, :], kept_lanes[:, None]
        exists = (rows < tiling.rows)[None, :] & (lanes < tiling.lanes)[:, None]
    else:
        row, lane = kept_rows[:, None], kept_lanes[None, :]
        exists = (rows < tiling.rows)[:, None] & (lanes < tiling.lanes)[None, :]
    place = coordinates(row, tiling.row_axes, tiling.INDEX_64) + coordinates(lane, tiling.lane_axes, tiling.INDEX_64)
    source, target = place[0] * tiling.source_strides[0], place[0] * tiling.target_strides[0]
    for axis in tl.static_range(1, len(place)):
        source = source + place[axis] * tiling.source_strides[axis]
        target = target + place[axis] * tiling.target_strides[axis]
    target += position * outer.target_stride
    return position, run * tiling.run, place[tiling.INNER_AXIS], source, target, exists


@jit
def _step(span: Span, rule: Rule) -> tl.tensor:
    low = tl.cast(span.step_low, tl.uint32).to(tl.int64)
    return ((tl.cast(span.step_high, tl.int64) << 32) | low).to(tl.float64, bitcast=True).to(rule.DTYPE)


@jit
def _taps(result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The first of the consecutive elements that a result reads, which may lie outside the axis, and their weights."""
    centre = result.to(rule.DTYPE) + rule.SHIFT
    weights: tl.tuple
    if rule.TAPS == 1:
        first, weights = (centre * _step(span, rule)).to(result.dtype), (tl.full((), 1, rule.DTYPE),)
    else:
        at = centre * _step(span, rule) - rule.SHIFT
        whole = tl.floor(at)
        first, t = whole.to(result.dtype) - (rule.TAPS // 2 - 1), at - whole
        u = 1 - t
        if rule.TAPS == 2:
            weights = u, t
        else:
            before, after = (1.25 * t - 2.25) * t * t + 1, (1.25 * u - 2.25) * u * u + 1
            weights = -0.75 * t * u * u, before, after, -0.75 * u * t * t
    return first, weights


@jit
def _clamped(element: tl.tensor, span: Span) -> tl.tensor:
    return tl.minimum(tl.maximum(element, 0), span.size - 1)


@jit
def _first_reader(element: tl.tensor, span: Span, rule: Rule) -> tl.tensor:
    """The first result whose last tap is not before the element. The forward rule corrects an estimate from below."""
    step = _step(span, rule)
    at = (element - rule.TAPS // 2).to(rule.DTYPE) + (rule.SHIFT if rule.TAPS > 1 else 0.0)
    estimate = tl.minimum(at / tl.where(step > 0, step, 1.0) - rule.SHIFT, tl.cast(span.output, rule.DTYPE))
    result = tl.maximum(tl.maximum(estimate, 0.0).to(element.dtype) - span.slack, 0)
    result = tl.where(element > 0, result, 0)
    for _ in range(2 * span.slack + 1):
        result += (_clamped(_taps(result, span, rule)[0] + (rule.TAPS - 1), span) < element).to(result.dtype)
    return result


@jit
def _share(element: tl.tensor, result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The element's weight in the result, and whether the result exists and reads it."""
    first, weights = _taps(result, span, rule)
    weight = weights[0]
    if rule.TAPS > 1:  # at an edge, several taps read one element
        weight = tl.zeros(result.shape, rule.DTYPE)
        for tap in tl.static_range(rule.TAPS):
            weight += tl.where(_clamped(first + tap, span) == element, weights[tap], 0.0)
    reads = (_clamped(first, span) <= element) & (element <= _clamped(first + (rule.TAPS - 1), span))
    return weight, reads & (result < span.output)


@jit
def _terms(position: tl.tensor, span: Span, rule: Rule, GRADIENT: tl.constexpr) -> tl.tuple:
    """The offset of consecutive positions in the source that include all that count, and each one's `_share`.

    At an edge they are moved inwards, so that their loads need no mask. An absent axis has one term.
    """
    shares: tl.tuple = ()
    if not span.EXISTS:
        start, shares = 0, ((1.0, True),)
    elif GRADIENT:
        start = tl.minimum(_first_reader(position, span, rule), span.output - span.UNROLLED)
        for i in tl.static_range(span.UNROLLED):
            shares += (_share(position, start + i, span, rule),)
    else:
        start = tl.minimum(_clamped(_taps(position, span, rule)[0], span), span.size - span.UNROLLED)
        for i in tl.static_range(span.UNROLLED):
            shares += (_share(start + i, position, span, rule),)
    return start * span.source_stride, shares


@jit
def _gathered(
    pointers: tl.tensor, offset: tl.tensor, shares: tl.tuple, outer: Span, inner: Span, tiling: Tiling
) -> tl.tensor:
    """One tile of weighted sums over the outer and the inner axis.

    A term that does not count is left out, as its weight of 0 would spread infinities.
    """
    for i in tl.static_range(len(shares[0])):
        row = pointers + (offset + i * outer.source_stride)
        for j in tl.static_range(len(shares[1])):
            weight, counts = shares[1][j]
            term = weight * tl.load(row + j * inner.source_stride).to(tiling.ACC_DTYPE)
            if j == 0:
                part = tl.where(counts, term, 0.0)
            else:
                part = tl.where(counts, part + term, part)
        weight, counts = shares[0][i]
        if i == 0:
            total = tl.where(counts, weight * part, 0.0)
        else:
            total = tl.where(counts, total + weight * part, total)
    return total


@jit
def resample_taps(
    x: tl.tensor, y: tl.tensor, tiling: Tiling, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the result's tiles."""
    position, result, places, source, target, stores = _tile(tiling, outer)
    offset, outer_shares = _terms(position, outer, rule, False)
    inner_offsets, inner_shares = _terms(places, inner, rule, False)
    sources, targets = x + (source + inner_offsets), y + target
    if not sliding.EXISTS:
        total = _gathered(sources, offset, (outer_shares, inner_shares), outer, inner, tiling)
        tl.store(targets, rounded_for(y, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(source.shape, tiling.ACC_DTYPE),)
        end, following = tl.minimum(result + tiling.run, sliding.output), _taps(result, sliding, rule)[0]
        while result < end:
            first, weights = _taps(result, sliding, rule)
            following = tl.maximum(following, first)
            while following < first + rule.TAPS:
                at = offset + _clamped(following, sliding) * sliding.source_stride
                values = _gathered(sources, at, (outer_shares, inner_shares), outer, inner, tiling)
                window = window[1:] + (values,)  # noqa: RUF005
                following += 1
            total = weights[0] * window[0]
            for tap in tl.static_range(1, rule.TAPS):
                total += weights[tap] * window[tap]
            tl.store(targets + result * sliding.target_stride, rounded_for(y, total), stores)
            result += 1


@jit
def _begins_at(element: tl.tensor, result: tl.tensor, span: Span, rule: Rule) -> tl.tensor:
    """Whether the result exists, and the element is the first that it reads."""
    return (_clamped(_taps(result, span, rule)[0], span) == element) & (result < span.output)


@jit
def resample_gradient(
    dy: tl.tensor, dx: tl.tensor, tiling: Tiling, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the gradient's tiles. The window holds the sums of an element and of those after it."""
    position, start, places, source, target, stores = _tile(tiling, outer)
    offset, outer_shares = _terms(position, outer, rule, True)
    inner_offsets, inner_shares = _terms(places, inner, rule, True)
    sources, targets = dy + (source + inner_offsets), dx + target
    if not sliding.EXISTS:
        total = _gathered(sources, offset, (outer_shares, inner_shares), outer, inner, tiling)
        tl.store(targets, rounded_for(dx, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(source.shape, tiling.ACC_DTYPE),)
        result, end = _first_reader(start, sliding, rule), tl.minimum(start + tiling.run, sliding.size)
        element = start - (rule.TAPS - 1)
        while element < end:
            while _begins_at(element, result, sliding, rule):
                values: tl.tuple = ()
                for u in tl.static_range(sliding.UNROLLED):
                    at = offset + tl.minimum(result + u, sliding.output - 1) * sliding.source_stride
                    values += (_gathered(sources, at, (outer_shares, inner_shares), outer, inner, tiling),)
                taken = result * 0
                for u in tl.static_range(sliding.UNROLLED):
                    is_due = _begins_at(element, result + u, sliding, rule)
                    added: tl.tuple = ()
                    for tap in tl.static_range(rule.TAPS):
                        weight, reads = _share(element + tap, result + u, sliding, rule)
                        counts = is_due if tap < 2 else is_due & reads  # at an edge, PyTorch too reads two elements
                        added += (tl.where(counts, window[tap] + weight * values[u], window[tap]),)
                    window, taken = added, taken + is_due.to(result.dtype)
                result += taken
            tl.store(targets + element * sliding.target_stride, rounded_for(dx, window[0]), stores & (element >= start))
            window = window[1:] + (tl.zeros(source.shape, tiling.ACC_DTYPE),)  # noqa: RUF005
            element += 1
