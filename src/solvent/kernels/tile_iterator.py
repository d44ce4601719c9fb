"""The tile iterator: how the element-wise, reduction and normalisation kernels map a tensor to programs.

Dimensions are either kept or reduced. A row is all the elements with one kept index, which a reduction combines: a row
of a softmax, or a channel of batch norm. An element-wise kernel may put any dimensions in either group.

A tile has the shape [REDUCED, KEPT], and a step loads UNROLL tiles along the rows. A program owns KEPT rows, and shares
them with `splits - 1` others. They take steps in turn, so that together they read memory in order. All warps do the
same work, and the only shared memory is the compiler's: for reductions across warps, transpositions and prefetching.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.coordinates import coordinates, offset_of
from solvent.runtime.indexing import FastDivmod, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import wait_for_earlier


class TileIterator(NamedTuple):
    """A launch's sizes and tiles. `kept` counts rows and `reduced` is their length. Capitals are compiled in."""

    kept: Integer
    reduced: Integer
    kept_axes: tuple[FastDivmod, ...]
    reduced_axes: tuple[FastDivmod, ...]
    kept_tiles: FastDivmod
    splits: Integer
    """The number of programs that share a row."""
    KEPT: Integer
    REDUCED: Integer
    PARTIALS: Integer
    """The number of splits in a tile of partial sums."""
    UNROLL: Integer
    STAGES: Integer
    USE_PDL: Any
    ACC_DTYPE: Any
    INDEX_64: Any


class TensorAccess(NamedTuple):
    """One tensor's strides along the iterator's axes, and its vector width in the kept and the reduced group."""

    kept_strides: tuple[Integer, ...]
    reduced_strides: tuple[Integer, ...]
    KEPT_VECTOR: Integer
    REDUCED_VECTOR: Integer
    KEPT_ADJACENT: Any
    REDUCED_ADJACENT: Any
    IS_BROADCAST: Any
    """Whether the tensor is constant along each row."""


class WorkTile(NamedTuple):
    """One program's work: its split, its rows and their mask, and the reduced index of its first step."""

    split: tl.tensor
    kept: tl.tensor
    exists: tl.tensor
    first: tl.tensor


@jit
def program_work(iterator: TileIterator, IS_REVERSED: tl.constexpr) -> WorkTile:
    """The program's work, once the previous kernel is done. A reversed pass starts with the data still in L2."""
    split, kept_tile = divide(program_index(iterator.INDEX_64), iterator.kept_tiles, iterator.INDEX_64)
    if IS_REVERSED:
        split = iterator.splits - 1 - split
    kept = kept_tile * iterator.KEPT + tl.arange(0, iterator.KEPT)
    wait_for_earlier(iterator.USE_PDL)
    return WorkTile(split, kept, kept < iterator.kept, split * (iterator.REDUCED * iterator.UNROLL))


@jit
def kept_offsets(view: TensorAccess, work: WorkTile, iterator: TileIterator) -> tl.tensor:
    position = coordinates(work.kept, iterator.kept_axes, iterator.INDEX_64)
    return offset_of(position, view.kept_strides, view.KEPT_VECTOR, view.KEPT_ADJACENT)


@jit
def reduced_indices(start: tl.tensor, iterator: TileIterator) -> tl.tuple:
    """A tile's reduced indices and their mask, each of shape [REDUCED, 1]."""
    index = (start + tl.arange(0, iterator.REDUCED))[:, None]
    return index, index < iterator.reduced


@jit
def locate(view: TensorAccess, start: tl.tensor, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    """A tile's offsets and mask."""
    index = start + tl.arange(0, iterator.REDUCED)
    position = coordinates(index, iterator.reduced_axes, iterator.INDEX_64)
    along = offset_of(position, view.reduced_strides, view.REDUCED_VECTOR, view.REDUCED_ADJACENT)
    across = kept_offsets(view, work, iterator)
    return along[:, None] + across[None, :], (index < iterator.reduced)[:, None] & work.exists[None, :]


@jit
def load_tile(
    tensor: tl.tensor, view: TensorAccess, start: tl.tensor, work: WorkTile, iterator: TileIterator
) -> tl.tensor:
    """One tile for an element-wise kernel, with floats converted to the accumulator's type."""
    if view.IS_BROADCAST:
        tile = tl.load(tensor + kept_offsets(view, work, iterator), work.exists, 0)[None, :]
    else:
        offsets, mask = locate(view, start, work, iterator)
        tile = tl.load(tensor + offsets, mask, 0)
    if tile.dtype.is_floating():
        tile = tile.to(iterator.ACC_DTYPE)
    return tl.broadcast_to(tile, (iterator.REDUCED, iterator.KEPT))


@jit
def load_tiles(
    tensor: tl.tensor,
    view: TensorAccess,
    start: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    EVICTS: tl.constexpr,
) -> tl.tuple:
    """One step's UNROLL tiles. With EVICTS the loads use `evict_first`, so the data yet to be read stays in L2."""
    tiles: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        if tensor is None:
            tiles += (start,)
        else:
            offsets, mask = locate(view, start + u * iterator.REDUCED, work, iterator)
            tiles += (tl.load(tensor + offsets, mask, 0.0, eviction_policy="evict_first" if EVICTS else ""),)
    return tiles


@jit
def store_tile(
    tensor: tl.tensor,
    view: TensorAccess,
    start: tl.tensor,
    tile: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    EVICTS: tl.constexpr,
) -> None:
    offsets, mask = locate(view, start, work, iterator)
    tl.store(tensor + offsets, tile.to(tensor.dtype.element_ty), mask, eviction_policy="evict_first" if EVICTS else "")


@jit
def step_stride(iterator: TileIterator) -> tl.tensor:
    """The distance along a row from one step of a program to its next."""
    return iterator.splits * (iterator.REDUCED * iterator.UNROLL)


@jit
def step_count(work: WorkTile, iterator: TileIterator) -> tl.tensor:
    return tl.cdiv(iterator.reduced - work.first, step_stride(iterator))


@jit
def reduced_count(split: tl.tensor, iterator: TileIterator) -> tl.tensor:
    """The number of elements of each row that fall to a split."""
    STEP: tl.constexpr = iterator.REDUCED * iterator.UNROLL
    rounds = iterator.reduced // step_stride(iterator)
    return rounds * STEP + tl.minimum(
        tl.maximum(iterator.reduced - rounds * step_stride(iterator) - split * STEP, 0), STEP
    )


@jit
def backwards(step: tl.tensor, work: WorkTile, iterator: TileIterator) -> tl.tensor:
    """The start of the program's step number `step`, counted from its last."""
    return work.first + (step_count(work, iterator) - 1 - step) * step_stride(iterator)
