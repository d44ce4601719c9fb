"""What the Hopper kernels share: the order of tiles, the producers, the masks and the stores.

A tile has 64 rows for each consumer warpgroup. Rows are queries, or keys in the kernel for the gradients of k and v.
Their operands stay resident in shared memory, while those of the columns stream past, a step at a time. Each of the
three pipelines has a producer warp. Where y is too wide for the registers, a tile takes half of its features.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels import sm90, sm90_attention, sm90_registers
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90.pipeline import Pipeline
from solvent.runtime.indexing import FastDivmod, divide
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Layout(NamedTuple):
    """All that is compiled into a kernel. Depths are multiples of 16."""

    dtype: Any
    warpgroups: int
    rows: int
    columns: int
    depth: int
    value_depth: int
    """In the forward pass, that of a tile's part."""
    slices: int
    """In how many stages a step's first operand comes, each with a part of its depth."""
    causal: bool
    by_keys: bool
    resident: Pipeline
    first: Pipeline
    second: Pipeline
    turns: int
    """Where the mbarriers lie by which the warpgroups of the forward pass take turns."""
    size: int


class Work(NamedTuple):
    tiles: int
    parts: FastDivmod
    row_tiles: FastDivmod
    heads: FastDivmod
    """Those of the rows."""
    group: FastDivmod
    rows: int
    columns: int
    padded_queries: int
    """The pitch of the row terms."""


class Strides(NamedTuple):
    """Of a result, which has `width` contiguous features."""

    batch: Integer
    head: Integer
    row: Integer
    width: Integer


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    feature: tl.tensor
    start: tl.tensor
    """The first column."""
    steps: tl.tensor
    """For each head of the columns."""


@jit
def init_barriers(layout: Layout) -> None:
    base = sm90.shared_memory(layout.size)
    pipeline.init_barriers_of(base, layout.resident, 1, 4 * layout.warpgroups)
    pipeline.init_barriers_of(base, layout.first, 1, 4 * layout.warpgroups)
    pipeline.init_barriers_of(base, layout.second, 1, 4 * layout.warpgroups)
    sm90.mbarrier_init(base + layout.turns, layout.warpgroups, 4)


@jit
def _tile_index(wave: tl.tensor) -> tl.tensor:
    """Every other wave runs backwards through the programs, which evens out the unequal tiles of a causal mask."""
    programs = tl.num_programs(0)
    return wave * programs + tl.where(wave % 2 == 0, tl.program_id(0), programs - 1 - tl.program_id(0))


@jit
def tile_count(work: Work) -> tl.tensor:
    full = work.tiles // tl.num_programs(0)
    return full + (_tile_index(full) < work.tiles).to(tl.int32)


@jit
def tile_of(wave: tl.tensor, work: Work, layout: Layout) -> Tile:
    """A head's tiles are neighbours, so that they share its columns in L2. The longest come first."""
    rest, part = divide(_tile_index(wave), work.parts, False)
    rest, row_tile = divide(rest, work.row_tiles, False)
    batch, head = divide(rest, work.heads, False)
    row, start, end = row_tile * layout.rows, wave * 0, work.columns
    if layout.causal:
        if layout.by_keys:
            start = row // layout.columns * layout.columns
        else:
            row = (work.row_tiles.value - 1 - row_tile) * layout.rows
            end = tl.minimum(end, row + layout.rows)
    return Tile(
        batch, head, row, part * layout.value_depth, start, (end - start + (layout.columns - 1)) // layout.columns
    )


@jit
def _load(
    source: tl.tensor, corner: tl.tuple, buffer: tl.tensor, loaded: tl.tensor, ROWS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    for box in tl.static_range((DEPTH + 63) // 64):
        moved = corner[0] + 64 * box, corner[1], corner[2], corner[3]
        sm90.tma_load(source, moved, (), buffer + box * 128 * ROWS, loaded)


@jit
def load_resident(maps: tl.tuple, work: Work, layout: Layout) -> None:
    base, state = sm90.shared_memory(layout.size), pipeline.initial_state()
    for wave in range(tile_count(work)):
        tile = tile_of(wave, work, layout)
        corner = 0, tile.row, tile.head, tile.batch
        buffer, loaded = pipeline.producer_acquire(base, layout.resident, state, layout.resident.load_bytes)
        _load(maps[0], corner, buffer, loaded, layout.rows, layout.depth)
        if len(maps) > 3:
            _load(
                maps[3],
                corner,
                buffer + (layout.depth + 63) // 64 * 128 * layout.rows,
                loaded,
                layout.rows,
                layout.value_depth,
            )
        state = pipeline.advance(layout.resident, state)


@jit
def load_streamed(source: tl.tensor, terms: tl.tensor, work: Work, layout: Layout, IS_FIRST: tl.constexpr) -> None:
    """Loads one operand of the columns. If these are queries, their row terms follow the second one in its stage."""
    base, state = sm90.shared_memory(layout.size), pipeline.initial_state()
    for wave in range(tile_count(work)):
        tile = tile_of(wave, work, layout)
        for member in range(work.group.value if layout.by_keys else 1):
            head = tile.head * work.group.value + member if layout.by_keys else divide(tile.head, work.group, False)[0]
            for step in range(tile.steps):
                column = tile.start + step * layout.columns
                if IS_FIRST:
                    for i in tl.static_range(layout.slices):
                        buffer, loaded = pipeline.producer_acquire(base, layout.first, state, layout.first.load_bytes)
                        corner = i * (layout.depth // layout.slices), column, head, tile.batch
                        _load(source, corner, buffer, loaded, layout.columns, layout.depth // layout.slices)
                        state = pipeline.advance(layout.first, state)
                else:
                    buffer, loaded = pipeline.producer_acquire(base, layout.second, state, layout.second.load_bytes)
                    corner = tile.feature, column, head, tile.batch
                    _load(source, corner, buffer, loaded, layout.columns, layout.value_depth)
                    if layout.by_keys:
                        index = tile.batch * work.heads.value * work.group.value + head
                        run = terms + 2 * (index.to(tl.int64) * work.padded_queries + column)
                        sm90.load_run(
                            run, 8 * layout.columns, buffer + (layout.second.load_bytes - 8 * layout.columns), loaded
                        )
                    state = pipeline.advance(layout.second, state)


@jit
def masked(scores: tl.tuple, row: tl.tensor, column: tl.tensor, work: Work, layout: Layout) -> tl.tuple:
    """Sets hidden scores to minus infinity. Most steps have none, and skip the work.

    Queries past the end need no mask: TMA gives them zeros, so they add nothing to the gradient of a key.
    """
    rows, columns = sm90_registers.indices(scores[0])
    if not layout.by_keys:
        if column + layout.columns > (tl.minimum(work.columns, row + 1) if layout.causal else work.columns):
            ends = tl.minimum(rows + (row + 1), work.columns) if layout.causal else rows * 0 + work.columns
            scores = sm90_attention.hidden(scores, (ends - column)[:, None] - columns[None, :], False)
    elif layout.causal and column < row + 63:
        scores = sm90_attention.hidden(scores, (rows + (row - column))[:, None] - columns[None, :], True)
    return scores


@jit
def scaled(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    products: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        products += (pieces[i] * factor,)
    return products


@jit
def store(result: tl.tensor, strides: Strides, acc: tl.tuple, tile: Tile, row: tl.tensor, work: Work) -> None:
    """Stores a warpgroup's 64 rows, straight from its registers."""
    start = tile.batch.to(tl.int64) * strides.batch + tile.head.to(tl.int64) * strides.head
    rows, columns = sm90_registers.indices(acc[0])
    pointers = (result + start + tile.feature + (row + rows).to(tl.int64) * strides.row)[:, None] + columns[None, :]
    widths = tl.where(row + rows < work.rows, strides.width - tile.feature, 0)[:, None]
    sm90_attention.store_rows(pointers, sm90_attention.rounded(acc, result.dtype.element_ty), widths)
