"""Lets the sm_90 fprop kernel read a concatenation from its sources, each through a TMA descriptor of its own.

A load's coordinate along the concatenated dimension picks the descriptor, so no load may cross from one source into the
next. Shared memory then holds what it would for the concatenated tensor.
"""

from __future__ import annotations

import itertools

from solvent.framework.kernel_solver import View
from solvent.kernels import sm90
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.config import Instance
from solvent.ops.conv.solvers.sm90.loads import Loads
from solvent.ops.conv.solvers.sm90.staging import Staged, as_matrix, as_one_row
from solvent.runtime.language import jit, tl


def why_not_fitting(staged: Staged, instance: Instance) -> str | None:
    if not staged.sources:
        return None
    if staged.cat_dim > 1:
        is_outer = 0 < instance.patch_axes < coordinate(staged)
        return None if is_outer else "needs a patch or a row that does not reach across the sources"
    if any(start * staged.problem.dtype.itemsize % instance.bytes for start in starts(staged)):
        return "a load would reach into the next source's channels"
    return None


def coordinate(staged: Staged) -> int:
    """Which of a load's coordinates runs through the sources. The channel is first, then the innermost axis."""
    return 0 if staged.cat_dim == 1 else staged.problem.rank + 2 - staged.cat_dim


def starts(staged: Staged) -> tuple[int, ...]:
    """Where each source but the first starts."""
    sizes = [spec.shape[staged.cat_dim] for spec in staged.sources.values()]
    return tuple(itertools.accumulate(sizes[:-1]))


def tensor_maps(staged: Staged, loads: Loads, channels: int) -> tuple[View, ...]:
    """The descriptors of the sources, of which a plain problem has one."""
    sources = staged.sources or {operands.operand_names(staged.problem)[0]: staged.problem.inputs[0]}
    is_matrix = as_matrix(staged)
    specs = {name: (is_matrix and as_one_row(spec)) or spec for name, spec in sources.items()}
    return tuple(View(name, loads.tensor_map(spec, channels)) for name, spec in specs.items())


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
) -> None:
    """Starts a load from the source that holds `corner`. Padding belongs to the first and the last."""
    if len(maps) == 1:
        sm90.tma_load(maps[0], corner, shifts, buffer, loaded)
    else:
        chosen, start = 0, 0
        for i in tl.static_range(len(maps) - 1):
            is_past = corner[COORDINATE] >= starts[i]
            chosen, start = tl.where(is_past, i + 1, chosen), tl.where(is_past, starts[i], start)
        inside: tl.tuple = ()
        for i in tl.static_range(len(corner)):
            inside += (corner[i] - start if i == COORDINATE else corner[i],)
        for i in tl.static_range(len(maps)):
            if chosen == i:
                sm90.tma_load(maps[i], inside, shifts, buffer, loaded)
