"""How the norm kernels find their parameters.

A row of the tile iterator is a row of a layer norm, whose parameters go by column, or one channel of one image of a
group norm, whose parameters go by channel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.scaling import inverse_deviation
from solvent.kernels.tile_iterator import TileIterator, WorkTile, reduced_indices
from solvent.runtime.indexing import FastDivmod, divide, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier


class NormArguments(NamedTuple):
    members: FastDivmod
    """The number of rows in a group, which share their statistics."""
    period: FastDivmod
    """The number of rows after which the parameters repeat."""
    groups: Integer
    """The number of groups in all."""
    BY_COLUMN: Any
    RMS: Any
    CLAMPED: Any


@jit
def invstd_of(squares: tl.tensor, count: tl.tensor, eps: tl.tensor, norm: NormArguments) -> tl.tensor:
    """A row's invstd, from its sum of squared deviations, which may be scaled as `kernels.scaling` describes."""
    invstd = inverse_deviation(squares, count, 0.0 if norm.CLAMPED else eps, False)
    return clamped(invstd, eps) if norm.CLAMPED else invstd


@jit
def clamped(invstd: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The smaller of invstd and 1 / eps. NaN passes through."""
    bound = 1 / tl.full((), eps, invstd.dtype)
    return tl.where(invstd > bound, bound, invstd)


@jit
def unless_clamped(tilt: tl.tensor, invstd: tl.tensor, eps: tl.tensor, norm: NormArguments) -> tl.tensor:
    """The gradient's term that comes through invstd, which is 0 in a row whose invstd is at its bound."""
    if norm.CLAMPED:
        margin = tl.full((), 2.0**-49 if invstd.dtype == tl.float64 else 2.0**-20, invstd.dtype)
        tilt = tl.where(invstd * tl.full((), eps, invstd.dtype) < 1 - margin, tilt, 0)
    return tilt


@jit
def by_column(
    vector: tl.tensor, DEFAULT: tl.constexpr, start: tl.tensor, iterator: TileIterator, norm: NormArguments
) -> tl.tuple:
    """A step's tiles of a layer norm's parameter. As whole tiles, they need no layout conversion."""
    tiles: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        tile = tl.full((iterator.REDUCED, iterator.KEPT), DEFAULT, iterator.ACC_DTYPE)
        if vector is not None and norm.BY_COLUMN:
            column, exists = reduced_indices(start + u * iterator.REDUCED, iterator)
            tile = tl.load(vector + tl.broadcast_to(column, tile.shape), exists, DEFAULT).to(iterator.ACC_DTYPE)
        tiles += (tile,)
    return tiles


@jit
def by_channel(
    vector: tl.tensor,
    DEFAULT: tl.constexpr,
    channel: tl.tensor,
    exists: tl.tensor,
    iterator: TileIterator,
    norm: NormArguments,
) -> tl.tensor:
    """A group norm's parameter for each row, or DEFAULT."""
    values = tl.full(channel.shape, DEFAULT, iterator.ACC_DTYPE)
    if vector is not None and not norm.BY_COLUMN:
        values = tl.load(vector + divide(channel, norm.period, iterator.INDEX_64)[1], exists, DEFAULT).to(
            iterator.ACC_DTYPE
        )
    return values


@jit
def by_group(vector: tl.tensor, group: tl.tensor, exists: tl.tensor, iterator: TileIterator) -> tl.tensor:
    """A saved statistic, or 0."""
    values = tl.zeros(group.shape, iterator.ACC_DTYPE)
    if vector is not None:
        values = tl.load(vector + group, exists, 0.0)
    return values


@jit
def row_constants(
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    norm: NormArguments,
) -> tl.tuple:
    """Each row's mean and invstd, and the gain and shift that give the activation's input."""
    group = work.kept if norm.BY_COLUMN else divide(work.kept, norm.members, iterator.INDEX_64)[0]
    scale = by_group(invstd, group, work.exists, iterator)
    gain = scale * by_channel(weight, 1.0, work.kept, work.exists, iterator, norm)
    shift = by_channel(bias, 0.0, work.kept, work.exists, iterator, norm)
    return by_group(mean, group, work.exists, iterator), scale, gain, shift


@jit
def group_work(iterator: TileIterator, norm: NormArguments) -> tl.tuple:
    """The work of a program in a launch over groups: its groups, and a work tile of their first rows."""
    group = program_index(iterator.INDEX_64) * iterator.KEPT + tl.arange(0, iterator.KEPT)
    wait_for_earlier(iterator.USE_PDL)
    gdc_launch_dependents(iterator.USE_PDL)
    zero = program_index(iterator.INDEX_64) * 0
    return group, WorkTile(zero, group * norm.members.value, group < norm.groups, zero)


@jit
def members_from(start: tl.tensor, work: WorkTile, iterator: TileIterator, norm: NormArguments) -> tl.tuple:
    """A tile of members by groups: their channels, and which exist."""
    member = (start + tl.arange(0, iterator.PARTIALS))[:, None]
    return work.kept[None, :] + member, (member < norm.members.value) & work.exists[None, :]


@jit
def store_terms(
    terms: tl.tensor, values: tl.tuple, channel: tl.tensor, exists: tl.tensor, iterator: TileIterator
) -> None:
    for kind in tl.static_range(len(values)):
        tl.store(
            terms + kind * iterator.kept + channel,
            values[kind] + tl.zeros(channel.shape, iterator.ACC_DTYPE),
            exists,
        )
