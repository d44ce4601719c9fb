"""Local response normalisation as an element-wise kernel: one tile for each program (see `kernels.tile_iterator`).

Each element loads its window's taps from global memory, through the cache. The gradient sums a term over a window,
and each term needs a window of its own. For small windows one launch does both; for larger ones an earlier launch
stores the terms. A program whose squares overflow starts again, with those sums scaled. Powers are applied in parts,
as the whole may be out of range where the result is not.

All warps do the same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import promised
from solvent.kernels.fast_math import can_approximate, log2
from solvent.kernels.scaling import has_overflowed, is_finite, large, signed_root, small
from solvent.kernels.tile_iterator import TensorAccess, TileIterator, WorkTile, locate, program_work, store_tile
from solvent.kernels.tiling import ELEMENT_TILES, Space, Tile
from solvent.ops.lrn.problem import LrnProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import FastDivmod, divide, divisor, is_wide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer

_MAX_NESTED, _MAX_UNROLLED = 7, 27


class WindowStrides(NamedTuple):
    """Each tensor's strides along the window's dimensions."""

    x: Any
    dy: Any
    terms: Any


class Window(NamedTuple):
    inner: tuple[FastDivmod, ...]
    """The result's stride along each dimension of the window, in kept indices."""
    sizes: tuple[FastDivmod, ...]
    SIZE: Integer
    TAPS: Integer
    UNROLLED: Integer
    """The taps in one step of the loop over them."""
    APPROXIMATES: Any


@jit
def _positions(work: WorkTile, iterator: TileIterator, window: Window) -> tl.tuple:
    positions: tl.tuple = ()
    for axis in tl.static_range(len(window.sizes)):
        position = divide(
            divide(work.kept, window.inner[axis], iterator.INDEX_64)[0], window.sizes[axis], iterator.INDEX_64
        )[1]
        positions += (position[None, :],)
    return positions


@jit
def _neighbour(
    tensor: tl.tensor,
    view: TensorAccess,
    strides: tl.tuple,
    tap: tl.tensor,
    before: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    window: Window,
) -> tl.tensor:
    """A tap of the window that starts `before` each element, and 0 outside the tensor."""
    offsets, mask = locate(view, work.first, work, iterator)
    positions = _positions(work, iterator, window)
    for axis in tl.static_range(len(strides)):
        shift = tap % window.SIZE - before
        tap = tap // window.SIZE
        mask &= within(positions[axis] + shift, window.sizes[axis].value, iterator.INDEX_64)
        offsets += shift * strides[axis]
    return tl.load(tensor + offsets, mask, 0.0).to(iterator.ACC_DTYPE)


@jit
def _squares(
    x: tl.tensor,
    view: TensorAccess,
    strides: tl.tuple,
    before: tl.tensor,
    factor: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    window: Window,
    UNROLLED: tl.constexpr,
) -> tl.tensor:
    """The sum of the squares of the window's values times `factor`."""
    total = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
    for first in range(0, window.TAPS, UNROLLED):
        for u in tl.static_range(UNROLLED):
            value = _neighbour(x, view, strides, first + u, before, work, iterator, window) * factor
            total += value * value
    return total


@jit
def _log_base(
    x: tl.tensor,
    view: TensorAccess,
    strides: tl.tuple,
    before: tl.tensor,
    affine: tl.tuple,
    work: WorkTile,
    iterator: TileIterator,
    window: Window,
    RESCALES: tl.constexpr,
) -> tl.tuple:
    """The logarithm of k + alpha * the window's mean square, and that number, which may have overflowed."""
    gain, k = affine
    base = k + gain * _squares(x, view, strides, before, 1, work, iterator, window, 1 if RESCALES else window.UNROLLED)
    logarithm = log2(base, window.APPROXIMATES)
    if RESCALES:
        factor = small(base)
        scaled = gain * _squares(x, view, strides, before, factor, work, iterator, window, 1)
        again = log2(scaled, window.APPROXIMATES) - 2 * log2(factor, window.APPROXIMATES)
        again = tl.where(scaled == 0, log2(k, window.APPROXIMATES), again)  # alpha is 0
        logarithm = tl.where(is_finite(base), logarithm, again)
    return logarithm, base


@jit
def _response(
    x: tl.tensor,
    dy: tl.tensor,
    terms: tl.tensor,
    scalars: tl.tuple,
    views: tl.tuple,
    strides: WindowStrides,
    work: WorkTile,
    iterator: TileIterator,
    window: Window,
    STEP: tl.constexpr,
    RESCALES: tl.constexpr,
) -> tl.tuple:
    """The tile that `lrn_elements` stores, and numbers that are not finite if it must be redone with RESCALES."""
    gain, k, power = scalars
    BEFORE: tl.constexpr = window.SIZE // 2
    AFTER: tl.constexpr = (window.SIZE - 1) // 2
    value = _neighbour(x, views.x, strides.x, 0, 0, work, iterator, window)
    logarithm, bases = _log_base(x, views.x, strides.x, BEFORE, (gain, k), work, iterator, window, RESCALES)
    half = tl.exp2(0.5 * power * logarithm)
    if STEP == "result":
        result = value * half * half
    elif STEP == "terms":
        result = signed_root(_neighbour(dy, views.dy, strides.dy, 0, 0, work, iterator, window)) * signed_root(value)
        quarter = tl.exp2(0.25 * (power - 1) * logarithm)
        result = result * quarter * quarter
    else:
        total = tl.zeros_like(value)
        UNROLLED: tl.constexpr = 1 if RESCALES else window.UNROLLED
        for first in range(0, window.TAPS, UNROLLED):
            for u in tl.static_range(UNROLLED):
                if terms is None:  # the window has one dimension, and the compiler merges the loads that repeat
                    start = BEFORE + AFTER - first - u
                    there, base = _log_base(x, views.x, strides.x, start, (gain, k), work, iterator, window, RESCALES)
                    other = _neighbour(x, views.x, strides.x, first + u, AFTER, work, iterator, window)
                    term = _neighbour(dy, views.dy, strides.dy, first + u, AFTER, work, iterator, window)
                    if RESCALES:
                        quarter = tl.exp2(0.25 * (power - 1) * there)
                        term *= (other * quarter * quarter) * (value * quarter * quarter)
                    else:
                        term *= other * tl.exp2((power - 1) * there)
                    total += tl.where(other == 0, 0, term)
                    bases += base
                else:
                    root = _neighbour(terms, views.terms, strides.terms, first + u, AFTER, work, iterator, window)
                    total += value * root * tl.abs(root)
        if terms is None and not RESCALES:
            total *= value
            bases *= large(bases)  # its powers underflow long before a base overflows
        result = _neighbour(dy, views.dy, strides.dy, 0, 0, work, iterator, window) * half * half
        result += 2 * gain * power * total
    return result, bases


@jit
def lrn_elements(
    x: tl.tensor,
    dy: tl.tensor,
    terms: tl.tensor,
    y: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    k: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    strides: WindowStrides,
    window: Window,
    STEP: tl.constexpr,
) -> None:
    """Writes to y what STEP names: the result, the signed roots of the gradient's `terms`, or the gradient.

    `strides` are along the window's dimensions.
    """
    work = program_work(iterator, False)
    scalars = (
        tl.full((), alpha, iterator.ACC_DTYPE) / window.TAPS,
        tl.full((), k, iterator.ACC_DTYPE),
        -tl.full((), beta, iterator.ACC_DTYPE),
    )
    result, bases = _response(x, dy, terms, scalars, views, strides, work, iterator, window, STEP, False)
    store_tile(y, views.y, work.first, result, work, iterator, False)
    if has_overflowed(x, bases):
        tl.debug_barrier()  # another thread may have written what this one overwrites
        result = _response(x, dy, terms, scalars, views, strides, work, iterator, window, STEP, True)[0]
        store_tile(y, views.y, work.first, result, work, iterator, False)


class DirectLrn(Direct[LrnProblem]):
    def configs(self, problem: LrnProblem, device: Device) -> Sequence[Tile]:
        return Tile(4, 1), *ELEMENT_TILES[:1]

    def launch(self, problem: LrnProblem, config: Tile, launches: Launches) -> None:
        shape, dims, specs, y = problem.logical_shape, problem.dims, dict(problem.logical_specs), problem.y
        space = Space(shape, specs, memory_order(shape, y), ())
        is_nested = len(dims) == 1 and problem.size <= _MAX_NESTED
        if problem.direction == BACKWARD and not is_nested:
            launches.scratch("terms", space.acc_dtype, y.numel)
            specs["terms"] = replace(y, dtype=space.acc_dtype)
            space = Space(shape, specs, memory_order(shape, y), ())
        vector = space.vector_widths[0]
        if any(spec.strides[dim] % vector for spec in specs.values() for dim in dims):
            space.without_vectors()
            vector = 1
        grid = space.in_vectors().elements(launches.device, config)
        if is_wide(space.reach + problem.size * sum(spec.strides[dim] for spec in specs.values() for dim in dims)):
            grid.widen()
        window = Window(
            tuple(divisor(max(1, y.strides[dim] // vector)) for dim in dims),
            tuple(divisor(shape[dim]) for dim in dims),
            Fixed(problem.size),
            Fixed(problem.taps),
            Fixed(next(n for n in range(_MAX_UNROLLED, 0, -1) if problem.taps % n == 0)),
            Fixed(can_approximate(launches.device, space.acc_dtype)),
        )
        strides = WindowStrides._make(
            tuple(promised(specs[name].strides[dim], vector) for dim in dims) if name in specs else Fixed(None)
            for name in WindowStrides._fields
        )

        def add(terms: str, result: str, step: str) -> None:
            tensors, scalars = ("x", "dy", terms, result), tuple(problem.scalars)
            launches.add(lrn_elements, grid, tensors, scalars, strides=strides, window=window, STEP=step)

        if "terms" in specs:
            add("", "terms", "terms")
        add(*(("", "y", "result") if problem.direction == FORWARD else ("terms", "dx", "gradient")))


SOLVERS = (DirectLrn("lrn.direct.fwd", FORWARD), DirectLrn("lrn.direct.bwd", BACKWARD))
