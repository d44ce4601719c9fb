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
    """The results that a gradient loads at once. Except on the sliding axis, those are all readers of an element."""


@jit
def _tile(tiling: Tiling, outer: Span) -> tl.tuple:
    """The program's positions on the three axes, and its tile's offsets and masks in the source and the target."""
    row_tile, position, run, lane_tile = coordinates(
        program_index(tiling.INDEX_64), tiling.program_axes, tiling.INDEX_64
    )
    rows = row_tile * tiling.ROWS + tl.arange(0, tiling.ROWS)
    lanes = lane_tile * tiling.LANES + tl.arange(0, tiling.LANES)
    if tiling.TRANSPOSED:
        row, lane = rows[None, :], lanes[:, None]
    else:
        row, lane = rows[:, None], lanes[None, :]
    # Spare rows repeat the last one, so that all of a thread's loads share their predicates.
    place = coordinates(tl.minimum(row, tiling.rows - 1), tiling.row_axes, tiling.INDEX_64)
    place += coordinates(lane, tiling.lane_axes, tiling.INDEX_64)
    source, target = place[0] * tiling.source_strides[0], place[0] * tiling.target_strides[0]
    for axis in tl.static_range(1, len(place)):
        source = source + place[axis] * tiling.source_strides[axis]
        target = target + place[axis] * tiling.target_strides[axis]
    target += position * outer.target_stride
    loads = lane < tiling.lanes
    return position, run * tiling.run, place[tiling.INNER_AXIS], source, loads, target, loads & (row < tiling.rows)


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
def _tap_terms(result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The offset, weight and mask of each element that a result reads. An absent axis has one such term."""
    terms: tl.tuple = ()
    if not span.EXISTS:
        terms += ((0, 1.0, True),)
    else:
        first, weights = _taps(result, span, rule)
        for tap in tl.static_range(rule.TAPS):
            terms += ((_clamped(first + tap, span) * span.source_stride, weights[tap], True),)
    return terms


@jit
def _gathered(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, outer: tl.tuple, inner: tl.tuple, DTYPE: tl.constexpr
) -> tl.tensor:
    """One tile of weighted sums over the terms of two axes. A sum starts with its first term, so -0 stays -0."""
    for i in tl.static_range(len(outer)):
        pointers = base + (offsets + outer[i][0])
        part = inner[0][1] * tl.load(pointers + inner[0][0], mask & inner[0][2], 0.0).to(DTYPE)
        for j in tl.static_range(1, len(inner)):
            part += inner[j][1] * tl.load(pointers + inner[j][0], mask & inner[j][2], 0.0).to(DTYPE)
        part = outer[i][1] * tl.where(outer[i][2], part, 0.0)
        if i == 0:
            total = part
        else:
            total += part
    return total


@jit
def resample_taps(
    x: tl.tensor, y: tl.tensor, tiling: Tiling, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the result's tiles."""
    position, result, places, source, loads, target, stores = _tile(tiling, outer)
    outer_terms, inner_terms = _tap_terms(position, outer, rule), _tap_terms(places, inner, rule)
    if not sliding.EXISTS:
        total = _gathered(x, source, loads, outer_terms, inner_terms, tiling.ACC_DTYPE)
        tl.store(y + target, rounded_for(y, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(source.shape, tiling.ACC_DTYPE),)
        end, following = tl.minimum(result + tiling.run, sliding.output), _taps(result, sliding, rule)[0]
        while result < end:
            first, weights = _taps(result, sliding, rule)
            following = tl.maximum(following, first)
            while following < first + rule.TAPS:
                offsets = source + _clamped(following, sliding) * sliding.source_stride
                values = _gathered(x, offsets, loads, outer_terms, inner_terms, tiling.ACC_DTYPE)
                window = window[1:] + (values,)  # noqa: RUF005
                following += 1
            total = weights[0] * window[0]
            for tap in tl.static_range(1, rule.TAPS):
                total += weights[tap] * window[tap]
            tl.store(y + (target + result * sliding.target_stride), rounded_for(y, total), stores)
            result += 1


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
    """The element's weight in a result, and whether the result exists and begins no later than the element."""
    first, weights = _taps(result, span, rule)
    weight = weights[0]
    if rule.TAPS > 1:  # at an edge, several taps read one element
        weight = tl.zeros(result.shape, rule.DTYPE)
        for tap in tl.static_range(rule.TAPS):
            weight += tl.where(_clamped(first + tap, span) == element, weights[tap], 0.0)
    return weight, (_clamped(first, span) <= element) & (result < span.output)


@jit
def _reader_terms(element: tl.tensor, span: Span, rule: Rule, CONSECUTIVE: tl.constexpr) -> tl.tuple:
    """The offset of an element's first reader, and each reader's distance from that, weight and mask.

    CONSECUTIVE readers cost no address arithmetic. Otherwise none lies past the end, so that loads need no mask.
    """
    terms: tl.tuple = ()
    if not span.EXISTS:
        start, terms = 0, ((0, 1.0, True),)
    else:
        first = _first_reader(element, span, rule)
        start = first * span.source_stride
        for reader in tl.static_range(span.UNROLLED):
            weight, reads = _share(element, first + reader, span, rule)
            distance = reader if CONSECUTIVE else tl.minimum(reader, span.output - 1 - first)
            terms += ((distance * span.source_stride, weight, reads),)
    return start, terms


@jit
def resample_gradient(
    dy: tl.tensor, dx: tl.tensor, tiling: Tiling, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the gradient's tiles. The window holds the sums of an element and of those after it."""
    position, start, places, source, loads, target, stores = _tile(tiling, outer)
    outer_start, outer_terms = _reader_terms(position, outer, rule, False)
    inner_start, inner_terms = _reader_terms(places, inner, rule, True)
    source += outer_start + inner_start
    if not sliding.EXISTS:
        total = _gathered(dy, source, loads, outer_terms, inner_terms, tiling.ACC_DTYPE)
        tl.store(dx + target, rounded_for(dx, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(source.shape, tiling.ACC_DTYPE),)
        result, end = _first_reader(start, sliding, rule), tl.minimum(start + tiling.run, sliding.size)
        element = start - (rule.TAPS - 1)
        while element < end:
            while _share(element, result, sliding, rule)[1]:
                taken = result * 0
                for u in tl.static_range(sliding.UNROLLED):
                    is_due = _share(element, result + u, sliding, rule)[1]
                    offsets = source + tl.minimum(result + u, sliding.output - 1) * sliding.source_stride
                    values = _gathered(dy, offsets, loads, outer_terms, inner_terms, tiling.ACC_DTYPE)
                    values = tl.where(is_due, values, 0.0)
                    added: tl.tuple = ()
                    for tap in tl.static_range(rule.TAPS):
                        weight = _share(element + tap, result + u, sliding, rule)[0]
                        if tap > 1:  # at the first edge there are fewer elements than taps, and 0 spreads infinities
                            values = tl.where(
                                _taps(result + u, sliding, rule)[0] + rule.TAPS <= element + tap, 0.0, values
                            )
                        added += (window[tap] + weight * values,)
                    window, taken = added, taken + is_due.to(result.dtype)
                result += taken
            pointers = dx + (target + element * sliding.target_stride)
            tl.store(pointers, rounded_for(dx, window[0]), stores & (element >= start))
            window = window[1:] + (tl.zeros(source.shape, tiling.ACC_DTYPE),)  # noqa: RUF005
            element += 1
