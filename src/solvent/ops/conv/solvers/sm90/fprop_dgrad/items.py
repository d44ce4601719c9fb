"""How the warps of the sm_90 fprop and dgrad kernels go through their work: items, chunks of channels, and taps."""

from __future__ import annotations

from solvent.kernels import sm90
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import Item, Shape, Work
from solvent.runtime.indexing import divide
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import wait_for_earlier


@jit
def item_count(work: Work) -> tl.tensor:
    return tl.cdiv(work.items - tl.program_id(0), tl.num_programs(0)) * work.phases_per_item.value


@jit
def numbered_item(number: tl.tensor, work: Work, axes: tl.tuple, shape: Shape) -> Item:
    wave, part = divide(number, work.phases_per_item, False)
    index = tl.program_id(0) + wave * tl.num_programs(0)
    if shape.cluster_bytes > 0:
        index, rank = divide(index, work.splits, False)
    more, tile = divide(index, work.tiles, False)
    tile, row_tile = divide(tile, work.row_tiles, False)
    pixel_tile, group = divide(tile, work.groups, False)
    if shape.gathers_moments:  # L2 holds the end of the source, and should hold the start of the output for batch norm
        pixel_tile = work.moments_layout.last_tile - pixel_tile
    phase, split = (part + more) % shape.phases, (part + more) // shape.phases
    if shape.cluster_bytes > 0:
        split = rank
    weight, loads, reuses = 0, 1, 1
    residues: tl.tuple = ()
    taps: tl.tuple = ()
    shifts: tl.tuple = ()
    for a in tl.static_range(len(axes)):
        residue = phase % len(axes[a].phases)
        phase //= len(axes[a].phases)
        count, shift, first = axes[a].phases[0].taps, axes[a].phases[0].shift, axes[a].phases[0].weight
        for other in tl.static_range(1, len(axes[a].phases)):
            count = tl.where(residue == other, axes[a].phases[other].taps, count)
            shift = tl.where(residue == other, axes[a].phases[other].shift, shift)
            first = tl.where(residue == other, axes[a].phases[other].weight, first)
        residues += (residue,)
        taps += (count,)
        shifts += (shift,)
        weight += first
        if a < shape.patch_axes:
            reuses *= count
        else:
            loads *= count
    first_chunk = split * work.chunks_per_split
    last_chunk = tl.minimum(first_chunk + work.chunks_per_split, work.chunks)
    loads = tl.where(reuses == 0, 0, loads)
    row = row_tile * shape.rows
    return Item(row, group, pixel_tile, split, first_chunk, last_chunk, residues, taps, shifts, weight, loads, reuses)


@jit
def wait_for_start(shape: Shape) -> None:
    if shape.multicast > 1 or shape.cluster_bytes > 0:
        sm90.cluster_sync()
    wait_for_earlier(shape.use_pdl)


@jit
def first_tap(COUNT: tl.constexpr) -> tl.tuple:
    tap: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tap += (tl.program_id(0) * 0,)
    return tap


@jit
def next_tap(tap: tl.tuple, taps: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    """The next tap, counting through the axes from FIRST on, and 1 if it has wrapped round to the first."""
    following: tl.tuple = ()
    carry = 1
    for a in tl.static_range(len(tap)):
        index = tap[a]
        if a >= FIRST:
            index += carry
            carry = (index == taps[a]).to(tl.int32)
            index = tl.where(carry == 1, 0, index)
        following += (index,)
    return following, carry


@jit
def chunk_start(chunk: tl.tensor, work: Work, shape: Shape) -> tl.tensor:
    """A chunk's first channel. The last moves back by the terms that it skips, since TMA is slow to fill in zeros."""
    return chunk * shape.depth - tl.where(chunk == work.chunks - 1, shape.skipped_terms, 0)
