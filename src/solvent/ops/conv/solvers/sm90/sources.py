"""Lets the sm_90 fprop kernel read a concatenation from its sources, each through a TMA descriptor of its own.

A load's coordinate along the concatenated dimension picks the descriptor, so no load may cross from one source into the
next. Shared memory then holds what it would for the concatenated tensor.
"""

from __future__ import annotations

import itertools

from solvent.framework.kernel_solver import View
from solvent.kernels import sm90
from solvent.ops.conv.problem import MAX_SOURCES
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.config import Instance
from solvent.ops.conv.solvers.sm90.loads import Loads
from solvent.ops.conv.solvers.sm90.staging import Staged, as_matrix, as_one_row
from solvent.runtime.indexing import power_of_two_above
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import INT32_LIMIT


def why_not_fitting(staged: Staged, instance: Instance) -> str | None:
    if not staged.sources:
        return None
    if staged.cat_dim > 1:
        is_outer = 0 < instance.patch_axes < coordinate(staged)
        return None if is_outer else "needs a patch or a row that does not reach across the sources"
    if any(start * staged.problem.dtype.itemsize % instance.bytes for start in _starts(staged)):
        return "a load would reach into the next source's channels"
    return None


def coordinate(staged: Staged) -> int:
    """Which of a load's coordinates runs through the sources. The channel is first, then the innermost axis."""
    return 0 if staged.cat_dim == 1 else staged.problem.rank + 2 - staged.cat_dim


def _starts(staged: Staged) -> tuple[int, ...]:
    """Where each source but the first starts."""
    sizes = [spec.shape[staged.cat_dim] for spec in staged.sources.values()]
    return tuple(itertools.accumulate(sizes[:-1]))


def _unused(count: int) -> int:
    """Descriptors that fill up to a power of two, so that a dense block's layers share a few kernels."""
    return min(MAX_SOURCES, power_of_two_above(count)) - count if count else 0


def starts(staged: Staged) -> tuple[int, ...]:
    """The start of each descriptor but the first. No load reaches an unused one."""
    return *_starts(staged), *[INT32_LIMIT - 1] * _unused(len(staged.sources))


def tensor_maps(staged: Staged, loads: Loads, channels: int) -> tuple[View, ...]:
    """The descriptors of the sources, of which a plain problem has one."""
    sources = staged.sources or {operands.operand_names(staged.problem)[0]: staged.problem.inputs[0]}
    is_matrix = as_matrix(staged)
    specs = {name: (is_matrix and as_one_row(spec)) or spec for name, spec in sources.items()}
    maps = [View(name, loads.tensor_map(spec, channels)) for name, spec in specs.items()]
    return *maps, *maps[-1:] * _unused(len(staged.sources))


@jit
def prefetch(maps: tl.tuple) -> None:
    for i in tl.static_range(len(maps)):
        sm90.prefetch(maps[i])


@jit
def load(
    maps: tl.tuple,
    starts: tl.tuple,
    COORDINATE: tl.constexpr,
    corner: tl.tuple,
    shifts: tl.tuple,
    buffer: tl.tensor,
    loaded: tl.tensor,
    PROGRAMS: tl.constexpr = 1,
    FIRST: tl.constexpr = 0,
    SKIPPED: tl.constexpr = 0,
) -> None:
    """Starts a load from the source that holds `corner`, by bisecting those from FIRST on but the last SKIPPED.

    Padding belongs to the first source and the last.
    """
    END: tl.constexpr = len(maps) - SKIPPED
    MIDDLE: tl.constexpr = (FIRST + END) // 2
    if END - FIRST == 1:
        inside: tl.tuple = ()
        for i in tl.static_range(len(corner)):
            inside += (corner[i] - starts[FIRST - 1] if FIRST > 0 and i == COORDINATE else corner[i],)
        sm90.tma_load(maps[FIRST], inside, shifts, buffer, loaded, PROGRAMS)
    elif corner[COORDINATE] < starts[MIDDLE - 1]:
        load(maps, starts, COORDINATE, corner, shifts, buffer, loaded, PROGRAMS, FIRST, len(maps) - MIDDLE)
    else:
        load(maps, starts, COORDINATE, corner, shifts, buffer, loaded, PROGRAMS, MIDDLE, SKIPPED)
