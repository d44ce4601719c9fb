"""The roofline plot, as SVG for the report's page, which styles it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from solvent.cli.bench.baseline import Peaks

_WIDTH, _HEIGHT = 1100, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 1084, 12, 412
_MARGIN = 0.2
"""The space at each end of an axis, in powers of ten."""
_MIN_RADIUS, _MAX_RADIUS = 3.0, 13.0
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")
_LABEL_HEIGHT = 15


@dataclass(frozen=True)
class Point:
    intensity: float
    """Operations for each byte."""
    rate: float
    """Operations a second."""
    weight: float
    style: str
    text: str
    link: str


class _Axis:
    """A logarithmic axis, at least a power of ten long."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = max(_MARGIN, (1.05 - (high - low)) / 2)
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end
        self.least, self.most = 10**self._low, 10**self._high

    def place(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        steps = (1, 2, 5) if self._high - self._low < 3 else (1,)
        powers = range(math.floor(self._low), math.ceil(self._high))
        return [v for power in powers for step in steps if self.least <= (v := step * 10.0**power) <= self.most]


def _with_prefix(value: float) -> str:
    group = min(max(math.floor(math.log10(value) / 3 + 1e-9), 0), len(_PREFIXES) - 1)
    return f"{value / 1000**group:.3g} {_PREFIXES[group]}"


def draw(points: Sequence[Point], roofs: dict[str, Peaks]) -> str:
    """The plot, with a roof for each type whose peaks are known."""
    ridges = [peaks.flops / peaks.bandwidth for peaks in roofs.values()]
    x = _Axis([point.intensity for point in points] + ridges + [4 * ridge for ridge in ridges], _LEFT, _RIGHT)
    y = _Axis([point.rate for point in points] + [peaks.flops for peaks in roofs.values()], _BOTTOM, _TOP)
    head = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Roofline plot">'
    return "\n".join([head, *_frame(x, y), *_marks(points, x, y), *_roofs(roofs, x, y), "</svg>"])


def _frame(x: _Axis, y: _Axis) -> Iterator[str]:
    for tick in x.ticks():
        yield f'<path class="grid" d="M{x.place(tick)} {_TOP}V{_BOTTOM}"/>'
        yield f'<text x="{x.place(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,g}</text>'
    for tick in y.ticks():
        yield f'<path class="grid" d="M{_LEFT} {y.place(tick)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 7}" y="{y.place(tick)}" dy="4" text-anchor="end">{_with_prefix(tick)}</text>'
    yield f'<path class="axis" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">FLOP per byte</text>'
    yield f'<text transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)" text-anchor="middle">FLOP/s</text>'


def _roofs(roofs: dict[str, Peaks], x: _Axis, y: _Axis) -> Iterator[str]:
    highest_first, label = sorted(roofs, key=roofs.__getitem__, reverse=True), -math.inf
    for peaks, kinds in itertools.groupby(highest_first, roofs.__getitem__):
        start, top = max(x.least, y.least / peaks.bandwidth), y.place(peaks.flops)
        slope = f"M{x.place(start)} {y.place(start * peaks.bandwidth)}L{x.place(peaks.flops / peaks.bandwidth)} {top}"
        yield f'<path class="roof" d="{slope}H{_RIGHT}"/>'
        label = top - 6 if top - 6 >= label + _LABEL_HEIGHT else max(top, label) + _LABEL_HEIGHT
        text = f"{', '.join(kinds)}: {_with_prefix(peaks.flops)}FLOP/s, {_with_prefix(peaks.bandwidth)}B/s"
        yield f'<text class="peak" x="{_RIGHT - 4}" y="{label:.1f}" text-anchor="end">{escape(text)}</text>'


def _marks(points: Sequence[Point], x: _Axis, y: _Axis) -> Iterator[str]:
    """Draws the heaviest point first, so that a small mark lies on top, where it can be pointed at."""
    heaviest = max(point.weight for point in points)
    for point in sorted(points, key=lambda point: -point.weight):
        radius = max(_MIN_RADIUS, _MAX_RADIUS * math.sqrt(point.weight / heaviest))
        place = f'cx="{x.place(point.intensity)}" cy="{y.place(point.rate)}" r="{radius:.1f}"'
        circle = f'<circle class="{point.style}" {place}><title>{escape(point.text)}</title></circle>'
        yield f'<a href="{escape(point.link)}" tabindex="-1">{circle}</a>'
