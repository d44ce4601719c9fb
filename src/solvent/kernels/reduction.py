"""The kernel that reduces a tensor over some of its dimensions, and its launches.

A program loops over its split of a tile of rows (see `tile_iterator`), with one accumulator for each element of the
tile, and combines those at the end. If rows are split, a second launch reduces the partial results in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.framework.memory_format import memory_order
from solvent.kernels.rounding import rounded_for
from solvent.kernels.tile_iterator import (
    TileIterator,
    kept_offsets,
    load_tiles,
    program_work,
    reduced_indices,
    step_stride,
)
from solvent.kernels.tiling import Loop, Space, TileGrid, TileShape, default_first
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents

_LOOPS = (
    Loop(4, 4, ctas_per_sm=4, stages=3),
    Loop(8, 4, ctas_per_sm=4, stages=1),
    Loop(2, 8, ctas_per_sm=16, stages=1),
)
PARTIALS_LOOP = Loop(8, 8, ctas_per_sm=1, stages=1)
"""The config for reducing another kernel's partial sums."""
_IDENTITIES = {"sum": 0.0, "prod": 1.0, "max": float("-inf"), "min": float("inf")}


class Reduction(NamedTuple):
    """A reduction in three stages: `prepare` each element, `combine` a row's, and `finish` the result."""

    combine: str
    prepare: str = "plain"
    """plain, abs, square, nonzero (1 in place of 0), zero (1 for 0, else 0), equal (1 where x is `other`), equal_abs"""
    finish: str = "plain"
    """plain, mean or root"""
    last_nan: bool = False
    """Whether the last NaN gives the index, and not the first."""


@jit
def blended(value: tl.tensor, old: tl.tensor, offsets: tl.tensor, mask: tl.tensor, factors: tl.tuple) -> tl.tensor:
    """MIOpen's alpha * value + beta * old, if there is an `old`."""
    if old is not None:
        before = tl.load(old + offsets, mask, 0.0).to(value.dtype)
        alpha, beta = factors
        value = tl.full((), alpha, value.dtype) * value + tl.full((), beta, value.dtype) * before
    return value


@jit
def _prepared(value: tl.tensor, other: tl.tensor, PREPARE: tl.constexpr) -> tl.tensor:
    if PREPARE == "abs" or PREPARE == "equal_abs":
        value = tl.abs(value)
    if PREPARE == "square":
        value *= value
    elif PREPARE == "nonzero":
        value = tl.where(value == 0, 1, value)
    elif PREPARE == "zero":
        value = (value == 0).to(value.dtype)
    elif PREPARE == "equal" or PREPARE == "equal_abs":
        value = (value == other).to(value.dtype)
    return value


@jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def _join(total: tl.tensor, value: tl.tensor, COMBINE: tl.constexpr) -> tl.tensor:
    if COMBINE == "sum":
        total += value
    elif COMBINE == "prod":
        total *= value
    elif COMBINE == "max":
        total = tl.maximum(total, value, tl.PropagateNan.ALL)
    else:
        total = tl.minimum(total, value, tl.PropagateNan.ALL)
    return total


@jit
def _over_lanes(total: tl.tensor, COMBINE: tl.constexpr) -> tl.tensor:
    if COMBINE == "sum":
        result = tl.sum(total, 0)
    elif COMBINE == "prod":
        result = tl.reduce(total, 0, _times)
    else:
        result = tl.max(total, 0) if COMBINE == "max" else tl.min(total, 0)
        result += tl.sum(tl.where(total != total, total, 0), 0)  # tl.max and tl.min ignore NaN
    return result


@jit
def reduce_tiles(
    x: tl.tensor,
    x_indices: tl.tensor,
    other: tl.tensor,
    old: tl.tensor,
    y: tl.tensor,
    indices: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    count: tl.tensor,
    split_stride: tl.tensor,
    COMBINE: tl.constexpr,
    PREPARE: tl.constexpr,
    FINISH: tl.constexpr,
    IDENTITY: tl.constexpr,
    LAST_NAN: tl.constexpr,
) -> None:
    """Reduces x's rows into y. The tensors from `other` on have y's view. The first extreme gives the index."""
    work = program_work(iterator, False)
    gdc_launch_dependents(iterator.USE_PDL)
    LAST: tl.constexpr = 2**63 - 1 if iterator.INDEX_64 else 2**31 - 1
    offsets = kept_offsets(views.y, work, iterator)
    wanted = (
        tl.zeros((iterator.KEPT,), iterator.ACC_DTYPE)
        if other is None
        else tl.load(other + offsets, work.exists).to(iterator.ACC_DTYPE)
    )
    total = tl.full((iterator.REDUCED, iterator.KEPT), IDENTITY, iterator.ACC_DTYPE)
    best_index = tl.full((iterator.REDUCED, iterator.KEPT), LAST, tl.int64 if iterator.INDEX_64 else tl.int32)
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        tiles = load_tiles(x, views.x, start, work, iterator, False)
        index_tiles = load_tiles(x_indices, views.x, start, work, iterator, False)
        for u in tl.static_range(iterator.UNROLL):
            index, exists = reduced_indices(start + u * iterator.REDUCED, iterator)
            value = tl.where(exists, _prepared(tiles[u].to(iterator.ACC_DTYPE), wanted, PREPARE), IDENTITY)
            if indices is None:
                total = _join(total, value, COMBINE)
            else:
                at = tl.where(exists, (index if x_indices is None else index_tiles[u]).to(best_index.dtype), LAST)
                beats = (value > total if COMBINE == "max" else value < total) | ((value != value) & (total == total))
                if LAST_NAN:
                    takes = beats | ((value == total) & (at < best_index)) | ((value != value) & (at > best_index))
                else:
                    takes = beats | (((value == total) | (value != value)) & (at < best_index))
                total, best_index = tl.where(takes, value, total), tl.where(takes, at, best_index)
    result = _over_lanes(total, COMBINE)
    offsets += work.split * split_stride
    if indices is not None:
        first = tl.min(tl.where((total == result) | (total != total), best_index, LAST), 0)
        if LAST_NAN:
            first = tl.where(result != result, tl.max(tl.where(total != total, best_index, 0), 0), first)
        tl.store(indices + offsets, first, work.exists)
    if FINISH == "mean":
        result /= tl.cast(count, iterator.ACC_DTYPE)
    elif FINISH == "root":
        result = tl.sqrt(result)
    tl.store(y + offsets, rounded_for(y, blended(result, old, offsets, work.exists, (alpha, beta))), work.exists)


def loops(x: TensorSpec, dims: Shape) -> Sequence[Loop]:
    """The configs, the default first. Short rows want many in a program if contiguous, and few lanes if not."""
    inner = next((dim for dim in reversed(memory_order(x.shape, x)) if x.shape[dim] > 1), 0)
    is_short = math.prod(x.shape[dim] for dim in dims) <= 512
    return default_first(_LOOPS, 0 if not is_short else 1 if inner in dims else 2)


def add_reduction(
    launches: Launches,
    specs: Mapping[str, TensorSpec],
    dims: Shape,
    reduction: Reduction,
    config: Loop,
    *,
    other: str = "",
    old: str = "",
    indices: str = "",
) -> None:
    """Adds the launches that reduce the first of `specs` to the second, which is dense, as the other tensors are."""
    (source, x), (target, y) = specs.items()
    order, device = memory_order(x.shape, x), launches.device
    kept = [dim for dim in order if dim not in dims]
    space = Space(x.shape, specs, kept, dims if indices else [dim for dim in order if dim in dims])
    grid, constants = space.looping(device, config), {"COMBINE": reduction.combine, "count": space.reduced}
    constants |= {"IDENTITY": _IDENTITIES[reduction.combine], "LAST_NAN": reduction.last_nan}
    first = {"PREPARE": reduction.prepare, "split_stride": y.numel}
    if grid.splits == 1:
        tensors = source, "", other, old, target, indices
        launches.add(reduce_tiles, grid, tensors, ("alpha", "beta"), FINISH=reduction.finish, **first, **constants)
        return

    partials, partial_indices = f"{target} partials", f"{target} partial indices" * bool(indices)
    for name, dtype in ((partials, space.acc_dtype), (partial_indices, torch.int64)):
        if name:
            launches.scratch(name, dtype, grid.splits * y.numel)
    space.strides[partials] = space.strides[target]
    tensors = source, "", other, "", partials, partial_indices
    launches.add(reduce_tiles, grid, tensors, ("alpha", "beta"), FINISH="plain", **first, **constants)

    shape = grid.splits, y.numel
    flat = {partials: TensorSpec.dense(shape, space.acc_dtype), target: TensorSpec.dense((1, y.numel), y.dtype)}
    width = 1 if y.numel == 1 else 8 if y.numel < 2**14 else 128
    last = TileGrid(Space(shape, flat, [1], [0]), device, TileShape(width, 512 // width, 4, 4), splits=1)
    if grid.wide and not last.wide:  # the indices and the count need it
        last.widen()
    rest = {"PREPARE": "plain", "FINISH": reduction.finish, "split_stride": 0}
    launches.add(
        reduce_tiles,
        last,
        (partials, partial_indices, "", old, target, indices),
        ("alpha", "beta"),
        **rest,
        **constants,
    )
