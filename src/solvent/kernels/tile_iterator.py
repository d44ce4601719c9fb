"""How kernels walk their tensors: in tiles of samples by channels, a few tiles a step.

The names are batch norm's. A channel is whatever is summed together, such as a row of a softmax, and its samples
are the terms. The programs that share channels take their steps in turn, so that together they read memory in order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.coordinates import coordinates, offset_of
from solvent.runtime.indexing import FastDivmod, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import wait_for_earlier


class TileIterator(NamedTuple):
    channels: Integer
    samples: Integer
    channel_axes: tuple[FastDivmod, ...]
    sample_axes: tuple[FastDivmod, ...]
    channel_tiles: FastDivmod
    splits: Integer
    """The programs that share a channel."""
    CHANNELS: Integer
    SAMPLES: Integer
    PARTS: Integer
    """The rows of a tile of partial sums."""
    UNROLL: Integer
    STAGES: Integer
    USE_PDL: Any
    ACC_DTYPE: Any
    INDEX_64: Any


class View(NamedTuple):
    """One tensor's strides along the walk's axes, and how many elements lie in an aligned run."""

    channel_strides: tuple[Integer, ...]
    sample_strides: tuple[Integer, ...]
    CHANNEL_RUN: Integer
    SAMPLE_RUN: Integer
    CHANNELS_ADJACENT: Any
    SAMPLES_ADJACENT: Any
    IS_BROADCAST: Any
    """It is the same for all samples."""


class Share(NamedTuple):
    """What one program does."""

    split: tl.tensor
    channel: tl.tensor
    exists: tl.tensor
    first: tl.tensor


@jit
def program_share(iterator: TileIterator, IS_REVERSED: tl.constexpr) -> Share:
    """Every kernel starts with this. A second pass is reversed, to start with what the cache still holds."""
    split, channel_tile = divide(program_index(iterator.INDEX_64), iterator.channel_tiles, iterator.INDEX_64)
    if IS_REVERSED:
        split = iterator.splits - 1 - split
    channel = channel_tile * iterator.CHANNELS + tl.arange(0, iterator.CHANNELS)
    wait_for_earlier(iterator.USE_PDL)
    return Share(split, channel, channel < iterator.channels, split * (iterator.SAMPLES * iterator.UNROLL))


@jit
def channel_offsets(view: View, share: Share, iterator: TileIterator) -> tl.tensor:
    place = coordinates(share.channel, iterator.channel_axes, iterator.INDEX_64)
    return offset_of(place, view.channel_strides, view.CHANNEL_RUN, view.CHANNELS_ADJACENT)


@jit
def samples_from(start: tl.tensor, iterator: TileIterator) -> tl.tuple:
    """A tile's samples, and which of them exist, as columns."""
    sample = (start + tl.arange(0, iterator.SAMPLES))[:, None]
    return sample, sample < iterator.samples


@jit
def locate(view: View, start: tl.tensor, share: Share, iterator: TileIterator) -> tl.tuple:
    """A tile's offsets and mask."""
    sample = start + tl.arange(0, iterator.SAMPLES)
    place = coordinates(sample, iterator.sample_axes, iterator.INDEX_64)
    rows = offset_of(place, view.sample_strides, view.SAMPLE_RUN, view.SAMPLES_ADJACENT)
    columns = channel_offsets(view, share, iterator)
    return rows[:, None] + columns[None, :], (sample < iterator.samples)[:, None] & share.exists[None, :]


@jit
def load_tile(tensor: tl.tensor, view: View, start: tl.tensor, share: Share, iterator: TileIterator) -> tl.tensor:
    """For element-wise kernels. Floats come in the type of the sums."""
    if view.IS_BROADCAST:
        tile = tl.load(tensor + channel_offsets(view, share, iterator), share.exists, 0)[None, :]
    else:
        offsets, mask = locate(view, start, share, iterator)
        tile = tl.load(tensor + offsets, mask, 0)
    if tile.dtype.is_floating():
        tile = tile.to(iterator.ACC_DTYPE)
    return tl.broadcast_to(tile, (iterator.SAMPLES, iterator.CHANNELS))


@jit
def load_tiles(
    tensor: tl.tensor, view: View, start: tl.tensor, share: Share, iterator: TileIterator, EVICTS: tl.constexpr
) -> tl.tuple:
    """UNROLL tiles. With EVICTS they leave the cache first, and so spare what a second pass has yet to read."""
    tiles: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        if tensor is None:
            tiles += (start,)
        else:
            offsets, mask = locate(view, start + u * iterator.SAMPLES, share, iterator)
            tiles += (tl.load(tensor + offsets, mask, 0.0, eviction_policy="evict_first" if EVICTS else ""),)
    return tiles


@jit
def store_tile(
    tensor: tl.tensor,
    view: View,
    start: tl.tensor,
    tile: tl.tensor,
    share: Share,
    iterator: TileIterator,
    EVICTS: tl.constexpr,
) -> None:
    offsets, mask = locate(view, start, share, iterator)
    tl.store(tensor + offsets, tile.to(tensor.dtype.element_ty), mask, eviction_policy="evict_first" if EVICTS else "")


@jit
def pitch_of(iterator: TileIterator) -> tl.tensor:
    """From one step of a program to its next."""
    return iterator.splits * (iterator.SAMPLES * iterator.UNROLL)


@jit
def steps_of(share: Share, iterator: TileIterator) -> tl.tensor:
    return tl.cdiv(iterator.samples - share.first, pitch_of(iterator))


@jit
def samples_of(split: tl.tensor, iterator: TileIterator) -> tl.tensor:
    STEP: tl.constexpr = iterator.SAMPLES * iterator.UNROLL
    rounds = iterator.samples // pitch_of(iterator)
    return rounds * STEP + tl.minimum(
        tl.maximum(iterator.samples - rounds * pitch_of(iterator) - split * STEP, 0), STEP
    )


@jit
def backwards(step: tl.tensor, share: Share, iterator: TileIterator) -> tl.tensor:
    return share.first + (steps_of(share, iterator) - 1 - step) * pitch_of(iterator)
