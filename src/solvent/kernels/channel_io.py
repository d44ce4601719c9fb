"""Loads and stores of per-row values, which in batch norm are per channel: parameters, statistics and partial sums."""

from __future__ import annotations

from solvent.kernels.tile_iterator import TileIterator, WorkTile
from solvent.runtime.language import jit, tl


@jit
def load_vector(vector: tl.tensor, DEFAULT: tl.constexpr, work: WorkTile, iterator: TileIterator) -> tl.tensor:
    if vector is None:
        values = tl.full((iterator.KEPT,), DEFAULT, iterator.ACC_DTYPE)
    else:
        values = tl.load(vector + work.kept, work.exists, DEFAULT).to(iterator.ACC_DTYPE)
    return values


@jit
def store_vector(vector: tl.tensor, values: tl.tensor, work: WorkTile) -> None:
    if vector is not None:
        tl.store(vector + work.kept, values.to(vector.dtype.element_ty), work.exists)


@jit
def load_vectors(first: tl.tensor, COUNT: tl.constexpr, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    vectors: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        vectors += (load_vector(first + kind * iterator.kept, 0.0, work, iterator),)
    return vectors


@jit
def store_vectors(first: tl.tensor, vectors: tl.tuple, work: WorkTile, iterator: TileIterator) -> None:
    if first is not None:
        for kind in tl.static_range(len(vectors)):
            store_vector(first + kind * iterator.kept, vectors[kind], work)


@jit
def given_statistics(
    mean: tl.tensor,
    deviation: tl.tensor,
    eps: tl.tensor,
    IS_VARIANCE: tl.constexpr,
    work: WorkTile,
    iterator: TileIterator,
) -> tl.tuple:
    """The saved mean and invstd. `deviation` holds invstd, or with IS_VARIANCE the variance."""
    invstd = load_vector(deviation, 1.0, work, iterator)
    if IS_VARIANCE:
        invstd = 1 / tl.sqrt(invstd + tl.full((), eps, iterator.ACC_DTYPE))
    return load_vector(mean, 0.0, work, iterator), invstd


@jit
def store_partials(partials: tl.tensor, sums: tl.tuple, work: WorkTile, iterator: TileIterator) -> None:
    store_vectors(partials + work.split * len(sums) * iterator.kept, sums, work, iterator)


@jit
def load_partials(
    partials: tl.tensor, COUNT: tl.constexpr, split: tl.tensor, work: WorkTile, iterator: TileIterator
) -> tl.tuple:
    """For each of the COUNT partial sums that a program stores, a tile of splits by rows."""
    first = partials + (split * COUNT * iterator.kept)[:, None] + work.kept[None, :]
    mask = (split < iterator.splits)[:, None] & work.exists[None, :]
    tiles: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        tiles += (tl.load(first + kind * iterator.kept, mask, 0.0),)
    return tiles
