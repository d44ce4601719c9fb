"""Which elements a result reads along one axis and with what weights, worked out inside a kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Rule(NamedTuple):
    """How a result's index becomes taps."""

    TAPS: Integer
    SHIFT: Any
    DTYPE: Any
    GRADIENT: Any
    """Whether the source is the results' gradient, and the target the elements'."""


class Span(NamedTuple):
    """One resampled axis. For a launch that lacks it, UNROLLED is 1 and the other fields are 0."""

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
    """The positions of the source that are read at once. Except on the sliding axis, those are all that count."""


@jit
def _step(span: Span, rule: Rule) -> tl.tensor:
    low = tl.cast(span.step_low, tl.uint32).to(tl.int64)
    return ((tl.cast(span.step_high, tl.int64) << 32) | low).to(tl.float64, bitcast=True).to(rule.DTYPE)


@jit
def taps_of(result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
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
def clamped(element: tl.tensor, span: Span) -> tl.tensor:
    return tl.minimum(tl.maximum(element, 0), span.size - 1)


@jit
def first_reader(element: tl.tensor, span: Span, rule: Rule) -> tl.tensor:
    """The first result whose last tap is not before the element. The forward rule corrects an estimate from below."""
    step = _step(span, rule)
    at = (element - rule.TAPS // 2).to(rule.DTYPE) + (rule.SHIFT if rule.TAPS > 1 else 0.0)
    estimate = tl.minimum(at / tl.where(step > 0, step, 1.0) - rule.SHIFT, tl.cast(span.output, rule.DTYPE))
    result = tl.maximum(tl.maximum(estimate, 0.0).to(element.dtype) - span.slack, 0)
    result = tl.where(element > 0, result, 0)
    for _ in range(2 * span.slack + 1):
        result += (clamped(taps_of(result, span, rule)[0] + (rule.TAPS - 1), span) < element).to(result.dtype)
    return result


@jit
def share(element: tl.tensor, result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The element's weight in the result, and whether the result exists and reads it."""
    first, weights = taps_of(result, span, rule)
    weight = weights[0]
    if rule.TAPS > 1:  # at an edge, several taps read one element
        weight = tl.zeros(result.shape, rule.DTYPE)
        for tap in tl.static_range(rule.TAPS):
            weight += tl.where(clamped(first + tap, span) == element, weights[tap], 0.0)
    reads = (clamped(first, span) <= element) & (element <= clamped(first + (rule.TAPS - 1), span))
    return weight, reads & (result < span.output)


@jit
def first_term(position: tl.tensor, span: Span, rule: Rule) -> tl.tensor:
    """The first of UNROLLED consecutive positions in the source that include all that count for one in the target.

    At an edge they are moved inwards, so that their loads need no mask.
    """
    if rule.GRADIENT:
        first = tl.minimum(first_reader(position, span, rule), span.output - span.UNROLLED)
    else:
        first = tl.minimum(clamped(taps_of(position, span, rule)[0], span), span.size - span.UNROLLED)
    return first


@jit
def terms(position: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The offset of a position's first term, and each term's `share`. An absent axis has one term."""
    shares: tl.tuple = ()
    if not span.EXISTS:
        start, shares = 0, ((1.0, True),)
    else:
        start = first_term(position, span, rule)
        for i in tl.static_range(span.UNROLLED):
            if rule.GRADIENT:
                shares += (share(position, start + i, span, rule),)
            else:
                shares += (share(start + i, position, span, rule),)
    return start * span.source_stride, shares
