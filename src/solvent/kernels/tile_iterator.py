"""How kernels walk their tensors: in tiles of samples by channels, a few tiles a step.

The names are batch norm's. A channel is whatever is summed together, such as a row of a softmax, and its samples
are the terms. The programs that share channels take their steps in turn, so that together they read memory in order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.coordinates import coordinates, offset_of
from solvent.runtime.indexing import Divisor, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import wait_for_earlier


class Walk(NamedTuple):
    channels: Integer
    samples: Integer
    channel_axes: tuple[Divisor, ...]
    sample_axes: tuple[Divisor, ...]
    channel_tiles: Divisor
    splits: Integer
    """The programs that share a channel."""
    CHANNELS: Integer
    SAMPLES: Integer
    PARTS: Integer
    """The rows of a tile of partial sums."""
    UNROLL: Integer
    STAGES: Integer
    OVERLAPS: Any
    SUM: Any
    WIDE: Any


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
def program_share(walk: Walk, IS_REVERSED: tl.constexpr) -> Share:
    """Every kernel starts with this. A second pass is reversed, to start with what the cache still holds."""
    split, channel_tile = divide(program_index(walk.WIDE), walk.channel_tiles, walk.WIDE)
    if IS_REVERSED:
        split = walk.splits - 1 - split
    channel = channel_tile * walk.CHANNELS + tl.arange(0, walk.CHANNELS)
    wait_for_earlier(walk.OVERLAPS)
    return Share(split, channel, channel < walk.channels, split * (walk.SAMPLES * walk.UNROLL))


@jit
def channel_offsets(view: View, share: Share, walk: Walk) -> tl.tensor:
    place = coordinates(share.channel, walk.channel_axes, walk.WIDE)
    return offset_of(place, view.channel_strides, view.CHANNEL_RUN, view.CHANNELS_ADJACENT)


@jit
def samples_from(start: tl.tensor, walk: Walk) -> tl.tuple:
    """A tile's samples, and which of them exist, as columns."""
    sample = (start + tl.arange(0, walk.SAMPLES))[:, None]
    return sample, sample < walk.samples


@jit
def locate(view: View, start: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    """A tile's offsets and mask."""
    sample = start + tl.arange(0, walk.SAMPLES)
    place = coordinates(sample, walk.sample_axes, walk.WIDE)
    rows = offset_of(place, view.sample_strides, view.SAMPLE_RUN, view.SAMPLES_ADJACENT)
    columns = channel_offsets(view, share, walk)
    return rows[:, None] + columns[None, :], (sample < walk.samples)[:, None] & share.exists[None, :]


@jit
def load_tile(tensor: tl.tensor, view: View, start: tl.tensor, share: Share, walk: Walk) -> tl.tensor:
    """For element-wise kernels. Floats come in the type of the sums."""
    if view.IS_BROADCAST:
        tile = tl.load(tensor + channel_offsets(view, share, walk), share.exists, 0)[None, :]
    else:
        offsets, mask = locate(view, start, share, walk)
        tile = tl.load(tensor + offsets, mask, 0)
    if tile.dtype.is_floating():
        tile = tile.to(walk.SUM)
    return tl.broadcast_to(tile, (walk.SAMPLES, walk.CHANNELS))


@jit
def load_tiles(
    tensor: tl.tensor, view: View, start: tl.tensor, share: Share, walk: Walk, EVICTS: tl.constexpr
) -> tl.tuple:
    """UNROLL tiles. With EVICTS they leave the cache first, and so spare what a second pass has yet to read."""
    tiles: tl.tuple = ()
    for u in tl.static_range(walk.UNROLL):
        if tensor is None:
            tiles += (start,)
        else:
            offsets, mask = locate(view, start + u * walk.SAMPLES, share, walk)
            tiles += (tl.load(tensor + offsets, mask, 0.0, eviction_policy="evict_first" if EVICTS else ""),)
    return tiles


@jit
def store_tile(
    tensor: tl.tensor, view: View, start: tl.tensor, tile: tl.tensor, share: Share, walk: Walk, EVICTS: tl.constexpr
) -> None:
    offsets, mask = locate(view, start, share, walk)
    tl.store(tensor + offsets, tile.to(tensor.dtype.element_ty), mask, eviction_policy="evict_first" if EVICTS else "")


@jit
def pitch_of(walk: Walk) -> tl.tensor:
    """From one step of a program to its next."""
    return walk.splits * (walk.SAMPLES * walk.UNROLL)


@jit
def steps_of(share: Share, walk: Walk) -> tl.tensor:
    return tl.cdiv(walk.samples - share.first, pitch_of(walk))


@jit
def samples_of(split: tl.tensor, walk: Walk) -> tl.tensor:
    STEP: tl.constexpr = walk.SAMPLES * walk.UNROLL
    rounds = walk.samples // pitch_of(walk)
    return rounds * STEP + tl.minimum(tl.maximum(walk.samples - rounds * pitch_of(walk) - split * STEP, 0), STEP)


@jit
def backwards(step: tl.tensor, share: Share, walk: Walk) -> tl.tensor:
    return share.first + (steps_of(share, walk) - 1 - step) * pitch_of(walk)
