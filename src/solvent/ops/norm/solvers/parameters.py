"""How the norm kernels find their parameters.

A channel of their walk is a row of a layer norm, whose parameters go by sample; or one channel of one image of a
group norm, whose parameters go by channel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.tile_iterator import Share, Walk, samples_from
from solvent.runtime.indexing import Divisor, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import admit_next, wait_for_earlier


class Norm(NamedTuple):
    members: Divisor
    """The channels that share their statistics."""
    period: Divisor
    """The channels after which parameters repeat."""
    groups: Integer
    """The sets of members."""
    BY_SAMPLE: Any
    RMS: Any


@jit
def by_sample(vector: tl.tensor, DEFAULT: tl.constexpr, start: tl.tensor, walk: Walk, norm: Norm) -> tl.tuple:
    """A step's tiles of a layer norm's parameter. As whole tiles, they reach each thread without an exchange."""
    tiles: tl.tuple = ()
    for u in tl.static_range(walk.UNROLL):
        tile = tl.full((walk.SAMPLES, walk.CHANNELS), DEFAULT, walk.SUM)
        if vector is not None and norm.BY_SAMPLE:
            sample, exists = samples_from(start + u * walk.SAMPLES, walk)
            tile = tl.load(vector + tl.broadcast_to(sample, tile.shape), exists, DEFAULT).to(walk.SUM)
        tiles += (tile,)
    return tiles


@jit
def by_channel(
    vector: tl.tensor, DEFAULT: tl.constexpr, channel: tl.tensor, exists: tl.tensor, walk: Walk, norm: Norm
) -> tl.tensor:
    values = tl.full(channel.shape, DEFAULT, walk.SUM)
    if vector is not None and not norm.BY_SAMPLE:
        values = tl.load(vector + divide(channel, norm.period, walk.WIDE)[1], exists, DEFAULT).to(walk.SUM)
    return values


@jit
def by_group(vector: tl.tensor, group: tl.tensor, exists: tl.tensor, walk: Walk) -> tl.tensor:
    """A saved statistic, or 0."""
    values = tl.zeros(group.shape, walk.SUM)
    if vector is not None:
        values = tl.load(vector + group, exists, 0.0)
    return values


@jit
def group_share(walk: Walk, norm: Norm) -> tl.tuple:
    """For a launch over groups: the program's groups, and a share of their first channels."""
    group = program_index(walk.WIDE) * walk.CHANNELS + tl.arange(0, walk.CHANNELS)
    wait_for_earlier(walk.OVERLAPS)
    admit_next(walk.OVERLAPS)
    zero = program_index(walk.WIDE) * 0
    return group, Share(zero, group * norm.members.value, group < norm.groups, zero)


@jit
def members_from(start: tl.tensor, share: Share, walk: Walk, norm: Norm) -> tl.tuple:
    """A tile of members by groups: their channels, and which exist."""
    member = (start + tl.arange(0, walk.PARTS))[:, None]
    return share.channel[None, :] + member, (member < norm.members.value) & share.exists[None, :]


@jit
def store_terms(terms: tl.tensor, values: tl.tuple, channel: tl.tensor, exists: tl.tensor, walk: Walk) -> None:
    for kind in tl.static_range(len(values)):
        tl.store(terms + kind * walk.channels + channel, values[kind] + tl.zeros(channel.shape, walk.SUM), exists)
