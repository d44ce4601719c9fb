"""What kernels read and write once a channel: parameters, statistics and partial sums."""

from __future__ import annotations

from solvent.kernels.tile_iterator import Share, Walk
from solvent.runtime.language import jit, tl


@jit
def load_vector(vector: tl.tensor, DEFAULT: tl.constexpr, share: Share, walk: Walk) -> tl.tensor:
    if vector is None:
        values = tl.full((walk.CHANNELS,), DEFAULT, walk.SUM)
    else:
        values = tl.load(vector + share.channel, share.exists, DEFAULT).to(walk.SUM)
    return values


@jit
def store_vector(vector: tl.tensor, values: tl.tensor, share: Share) -> None:
    if vector is not None:
        tl.store(vector + share.channel, values.to(vector.dtype.element_ty), share.exists)


@jit
def load_vectors(first: tl.tensor, COUNT: tl.constexpr, share: Share, walk: Walk) -> tl.tuple:
    vectors: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        vectors += (load_vector(first + kind * walk.channels, 0.0, share, walk),)
    return vectors


@jit
def store_vectors(first: tl.tensor, vectors: tl.tuple, share: Share, walk: Walk) -> None:
    if first is not None:
        for kind in tl.static_range(len(vectors)):
            store_vector(first + kind * walk.channels, vectors[kind], share)


@jit
def given_statistics(
    mean: tl.tensor, spread: tl.tensor, eps: tl.tensor, IS_VARIANCE: tl.constexpr, share: Share, walk: Walk
) -> tl.tuple:
    """The mean and invstd."""
    invstd = load_vector(spread, 1.0, share, walk)
    if IS_VARIANCE:
        invstd = 1 / tl.sqrt(invstd + tl.full((), eps, walk.SUM))
    return load_vector(mean, 0.0, share, walk), invstd


@jit
def store_parts(parts: tl.tensor, sums: tl.tuple, share: Share, walk: Walk) -> None:
    store_vectors(parts + share.split * len(sums) * walk.channels, sums, share, walk)


@jit
def load_parts(parts: tl.tensor, COUNT: tl.constexpr, split: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    """For each of the COUNT sums that a program stores, a tile of programs by channels."""
    first = parts + (split * COUNT * walk.channels)[:, None] + share.channel[None, :]
    mask = (split < walk.splits)[:, None] & share.exists[None, :]
    tiles: tl.tuple = ()
    for kind in tl.static_range(COUNT):
        tiles += (tl.load(first + kind * walk.channels, mask, 0.0),)
    return tiles
