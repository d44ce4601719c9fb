"""Splits a window's steps into a group that a kernel unrolls, and chunks that repeat the group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from solvent.core.tensor_spec import Shape
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer


class Chunks(NamedTuple):
    """The unrolling along one axis, compiled in: the steps in a group, and the number of chunks."""

    group: Integer
    number: Integer
    inner: Integer
    """The product of the chunk counts of all later axes."""


@dataclass(frozen=True)
class Unrolling:
    groups: Shape
    counts: Shape

    @classmethod
    def of(cls, steps: Sequence[int], limit: int) -> Unrolling:
        """The unrolling whose group has at most `limit` steps, taken from the last axes first."""
        groups: list[int] = []
        for count in reversed(steps):
            groups.insert(0, ceil_div(count, ceil_div(count, max(1, limit))))
            limit //= groups[0]
        return cls(tuple(groups), tuple(map(ceil_div, steps, groups)))

    @property
    def chunks(self) -> int:
        return math.prod(self.counts)

    def along(self, axis: int) -> Chunks:
        return Chunks(Fixed(self.groups[axis]), Fixed(self.counts[axis]), Fixed(math.prod(self.counts[axis + 1 :])))

    def steps(self) -> tuple[tuple[Fixed, ...], ...]:
        """The coordinates of each step of the group."""
        return tuple(tuple(map(Fixed, step)) for step in itertools.product(*map(range, self.groups)))


@jit
def first_step(chunk: tl.tensor, along: Chunks) -> tl.tensor:
    """The first step of a chunk along one axis. With a single chunk, the compiler sees a constant."""
    return chunk // along.inner % along.number * along.group
