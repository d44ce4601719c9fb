"""What kernels read and write once a channel: parameters, statistics and partial sums."""

from __future__ import annotations

from solvent.kernels.tile_iterator import Share, TileIterator
from solvent.runtime.language import jit, tl


@jit
def load_vector(vector: tl.tensor, DEFAULT: tl.constexpr, share: Share, iterator: TileIterator) -> tl.tensor:
    if vector is None:
        values = tl.full((iterator.CHANNELS,), DEFAULT, iterator.ACC_DTYPE)
    else:
        values = tl.load(vector + share.channel, share.exists, DEFAULT).to(iterator.ACC_DTYPE)
    return values


@jit
def store_vector(vector: tl.tensor, values: tl.tensor, share: Share) -> None:
    if vector is not None:
        tl.store(vector + share.channel, values.to(vector.dtype.element_ty), share.exists)


@jit
def load_vectors(first: tl.tensor, COUNT: tl.constexpr, share: Share, iterator: TileIterator) -> tl.tuple:
    vectors: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        vectors += (load_vector(first + kind * iterator.channels, 0.0, share, iterator),)
    return vectors


@jit
def store_vectors(first: tl.tensor, vectors: tl.tuple, share: Share, iterator: TileIterator) -> None:
    if first is not None:
        for kind in tl.static_range(len(vectors)):
            store_vector(first + kind * iterator.channels, vectors[kind], share)


@jit
def given_statistics(
    mean: tl.tensor, spread: tl.tensor, eps: tl.tensor, IS_VARIANCE: tl.constexpr, share: Share, iterator: TileIterator
) -> tl.tuple:
    """The mean and invstd."""
    invstd = load_vector(spread, 1.0, share, iterator)
    if IS_VARIANCE:
        invstd = 1 / tl.sqrt(invstd + tl.full((), eps, iterator.ACC_DTYPE))
    return load_vector(mean, 0.0, share, iterator), invstd


@jit
def store_parts(parts: tl.tensor, sums: tl.tuple, share: Share, iterator: TileIterator) -> None:
    store_vectors(parts + share.split * len(sums) * iterator.channels, sums, share, iterator)


@jit
def load_parts(
    parts: tl.tensor, COUNT: tl.constexpr, split: tl.tensor, share: Share, iterator: TileIterator
) -> tl.tuple:
    """For each of the COUNT sums that a program stores, a tile of programs by channels."""
    first = parts + (split * COUNT * iterator.channels)[:, None] + share.channel[None, :]
    mask = (split < iterator.splits)[:, None] & share.exists[None, :]
    tiles: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        tiles += (tl.load(first + kind * iterator.channels, mask, 0.0),)
    return tiles
