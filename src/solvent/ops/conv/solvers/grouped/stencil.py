"""Which source position and filter tap meet in which output, along one axis, as tables that kernels unroll.

Direction, stride, padding and dilation all end here, so the kernels have no case for any of them.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

Geometry = tuple[int, int, int, int]
"""Taps, stride, padding and dilation."""
Table = tuple[tuple[tuple[int, int], ...], ...]
"""For each accumulator, the index of the left and of the right factor of each of its terms."""
Piece = tuple[int, int]
"""The offset and the length of one load."""

POINT: Geometry = (1, 1, 0, 1)
_WIDEST_SPACING = 64  # each residue takes lanes, however small the image


@dataclass(frozen=True, repr=False)
class Constants:
    """Nested numbers as one `tl.constexpr`. Triton would take a tuple apart, and cannot index one that is nested."""

    items: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        item = self.items[index]
        return Constants(item) if isinstance(item, tuple) else item

    def __repr__(self) -> str:
        return repr(self.items).replace(" ", "")


class Term(NamedTuple):
    output: int
    source: int
    tap: int


class Stencil(NamedTuple):
    """An axis as a row of equal units.

    A term of unit q joins the output at residue + spacing * (q * outputs + term.output) with the source at
    residue + origin + spacing * (q * advance + term.source), for each residue below `spacing`.
    """

    spacing: int
    origin: int
    outputs: int
    advance: int
    taps: int
    terms: tuple[Term, ...]

    def table(self, is_wgrad: bool) -> Table:
        """The terms of each output, from sources and taps; or for wgrad those of each tap, from outputs and sources."""
        if is_wgrad:
            return tuple(tuple((t.output, t.source) for t in self.terms if t.tap == i) for i in range(self.taps))
        acc: list[list[tuple[int, int]]] = [[] for _ in range(self.outputs)]
        for term in self.terms:
            acc[term.output].append((term.source, term.tap))
        return tuple(map(tuple, acc))

    def covering(self) -> tuple[int, ...]:
        """Few outputs that between them read every source."""
        reads = [{term.source for term in self.terms if term.output == i} for i in range(self.outputs)]
        left, chosen = set().union(*reads), []
        while left:
            chosen.append(max(range(self.outputs), key=lambda i: len(reads[i] & left)))
            left -= reads[chosen[-1]]
        return tuple(sorted(chosen))

    def numbered(self, offsets: list[int]) -> Stencil:
        """The stencil with each source named by its index in `offsets`."""
        places = {offset: i for i, offset in enumerate(offsets)}
        return self._replace(terms=tuple(term._replace(source=places[term.source]) for term in self.terms))


def _unit(geometry: Geometry, backward: bool, may_space: bool) -> Stencil:
    taps, stride, padding, dilation = geometry
    if stride == 1 and 1 < dilation <= _WIDEST_SPACING and taps > 1 and may_space:
        # Outputs that lie `dilation` apart share their sources, as neighbours do without dilation.
        sign = -1 if backward else 1
        return Stencil(dilation, -sign * padding, 1, 1, taps, tuple(Term(0, sign * tap, tap) for tap in range(taps)))
    if not backward:
        return Stencil(1, 0, 1, stride, taps, tuple(Term(0, tap * dilation - padding, tap) for tap in range(taps)))
    landings = [divmod(tap * dilation - padding, stride) for tap in range(taps)]
    return Stencil(1, 0, stride, 1, taps, tuple(Term(phase, -lag, tap) for tap, (lag, phase) in enumerate(landings)))


class OutputTile(NamedTuple):
    """A lane's outputs along the last axis: one unit of `stencil`, whose sources are the elements of `pieces`."""

    stencil: Stencil
    pieces: tuple[Piece, ...]


@functools.lru_cache(1024)
def output_tile(geometry: Geometry, backward: bool, units: int, vector_width: int, may_space: bool) -> OutputTile:
    """The tile of `units` neighbouring units, whose sources are loaded in aligned vectors of `vector_width`."""
    unit = _unit(geometry, backward, may_space)
    terms = tuple(
        Term(i * unit.outputs + output, i * unit.advance + source, tap)
        for i in range(units)
        for output, source, tap in unit.terms
    )
    vectors: dict[int, list[int]] = {}
    for offset in sorted({term.source for term in terms}):
        vectors.setdefault(offset // vector_width, []).append(offset)
    pieces = []
    for needed in vectors.values():  # the shortest aligned load that holds them
        length = 1 << (needed[0] ^ needed[-1]).bit_length()
        pieces.append((needed[0] - needed[0] % length, length))
    whole = unit._replace(outputs=units * unit.outputs, advance=units * unit.advance, terms=terms)
    return OutputTile(whole.numbered([first + i for first, length in pieces for i in range(length)]), tuple(pieces))


def spans(pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
    """Merges neighbouring single elements into as few pieces as possible, with powers of two for lengths."""
    merged: list[Piece] = []
    for first, length in pieces:
        while merged and merged[-1] == (first - length, length):
            first, length = merged.pop()[0], 2 * length
        merged.append((first, length))
    return tuple(merged)


class SlidingWindow(NamedTuple):
    """The axis down which a lane slides. A step loads the source `rows` of one unit, and completes its outputs.

    The same rows add to `lag` later units, whose outputs follow in the terms of `stencil`.
    """

    stencil: Stencil
    rows: tuple[int, ...]
    lag: int

    def table(self, is_wgrad: bool) -> Table:
        return self.stencil._replace(outputs=(self.lag + 1) * self.stencil.outputs).table(is_wgrad)

    def period(self, source_size: int, out_size: int) -> tuple[int, int]:
        """An image's first unit and its steps. The padding below one image is also that above the next."""
        spacing, origin, outputs, advance, *_ = self.stencil
        step = spacing * advance
        first = -((spacing - 1 + origin + spacing * self.rows[-1]) // step)
        end = (source_size - 1 - origin - spacing * self.rows[0]) // step + 1
        first = min(0, max(first, -self.lag))
        return first, max(-(-out_size // (spacing * outputs)) - first, end + self.lag)


@functools.lru_cache(1024)
def sliding_window(geometry: Geometry, backward: bool) -> SlidingWindow:
    unit = _unit(geometry, backward, may_space=True)
    last = max(term.source for term in unit.terms)
    lags = [(last - term.source) // unit.advance for term in unit.terms]
    terms = tuple(
        Term(output + lag * unit.outputs, source + lag * unit.advance, tap)
        for (output, source, tap), lag in zip(unit.terms, lags, strict=True)
    )
    rows = sorted({term.source for term in terms})
    return SlidingWindow(unit._replace(terms=terms).numbered(rows), tuple(rows), max(lags))
