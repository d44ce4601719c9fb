"""Attention's backward pass in portable Triton, for any head size: plain GEMMs over one block of queries at a time.

GEMMs: `score_gradients` computes q @ k.T and dy @ v.T, and from them writes the block's probabilities p and the scores'
gradient ds to the workspace. `operand_gradients` then gives dq = ds @ k, dk = ds.T @ q and dv = p.T @ dy. Nothing is
computed twice, and no tile must hold a whole head, which is why wide heads are fast. A block's size follows the
workspace limit, so memory stays linear in the lengths. All warps do the same work, and shared memory is the compiler's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.solver import Config
from solvent.framework.kernel_solver import Launches
from solvent.framework.pieces import piece_shape, pieces
from solvent.ops.attention.problem import BACKWARD, AttentionProblem
from solvent.ops.attention.solvers.operands import Portable, Strides, all_strides, needs_64_bits, rows_of
from solvent.ops.attention.solvers.row_terms import add_row_terms
from solvent.ops.attention.solvers.scores import Place, Sizes, is_kept, masked, products, sizes_of, tile_side
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer, Multiple

MAX_BLOCK_BYTES = 2**29
_STEP_BYTES = 128
_ALIGNMENT_BYTES = 4096
"""Enough for the gaps between the workspace's regions."""
_LARGE_SHARED_BYTES = 160 * 1024


class Block(NamedTuple):
    """The scores in the workspace: whole tiles of some batches, heads of q, and queries, with all keys."""

    batch: int
    batches: int
    head: int
    heads: int
    members: int
    """How many of those heads share one of k and v."""
    row: Integer
    rows: Integer
    pitch: Integer


@jit
def _in_block(block: Block, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The offsets of scores in the workspace. The rows and columns have two dimensions already."""
    index = (batch - block.batch) * block.heads + (head - block.head)
    return (index * block.rows + (rows - block.row)) * block.pitch + columns


@jit
def score_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dy: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    peak: tl.tensor,
    z_inv: tl.tensor,
    terms: tl.tensor,
    kept: tl.tensor,
    ds: tl.tensor,
    scale: tl.tensor,
    p: tl.tensor,
    gain: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    dy_strides: Strides,
    mask_strides: Strides,
    sizes: Sizes,
    block: Block,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row_tiles, column_tiles = block.rows // SIDE, block.pitch // SIDE
    row, rest = block.row + tl.program_id(0) % row_tiles * SIDE, tl.program_id(0) // row_tiles
    column, rest = rest % column_tiles * SIDE, rest // column_tiles
    batch, head = block.batch + rest // block.heads, block.head + rest % block.heads
    place = Place(batch, head, row + tl.arange(0, SIDE), column + tl.arange(0, SIDE))
    depth, value_depth = sizes.depth, sizes.value_depth
    if sizes.causal:
        depth, value_depth = depth * (column < row + SIDE), value_depth * (column < row + SIDE)
    at, exists = (batch * sizes.heads + head) * sizes.queries + place.rows, place.rows < sizes.queries
    scores = products(q, q_strides, k, k_strides, depth, place, sizes, STEP, False)
    scores = masked(scores * tl.full((), scale, tl.float32), mask, mask_strides, place, sizes)
    weights = tl.exp2((scores - tl.load(peak + at, exists, 0.0)[:, None]) * 1.4426950408889634)
    weights *= tl.load(z_inv + at, exists, 0.0)[:, None]
    dp = products(dy, dy_strides, v, v_strides, value_depth, place, sizes, STEP, False)
    survivors = weights
    if seed is not None:
        factors = tl.where(is_kept(seed, p, column, place, sizes), tl.full((), gain, tl.float32), 0.0)
        survivors, dp = weights * factors, dp * factors
    offsets = _in_block(block, batch, head, place.rows[:, None], place.columns[None, :])
    tl.store(kept + offsets, survivors.to(kept.dtype.element_ty))
    gradient = weights * (dp - tl.load(terms + at, exists, 0.0)[:, None])
    tl.store(ds + offsets, tl.where(weights == 0, 0.0, gradient).to(ds.dtype.element_ty))


@jit
def _query_gradient(
    number: tl.tensor,
    ds: tl.tensor,
    k: tl.tensor,
    k_strides: Strides,
    dq: tl.tensor,
    dq_strides: Strides,
    factor: tl.tensor,
    sizes: Sizes,
    block: Block,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    parts, row_tiles = tl.cdiv(sizes.depth, WIDTH), block.rows // SIDE
    features, rest = number % parts * WIDTH + tl.arange(0, WIDTH), number // parts
    row, rest = block.row + rest % row_tiles * SIDE, rest // row_tiles
    batch, head, rows = block.batch + rest // block.heads, block.head + rest % block.heads, row + tl.arange(0, SIDE)
    acc, is_feature = tl.zeros((SIDE, WIDTH), tl.float32), (features < sizes.depth)[None, :]
    for start in range(0, tl.minimum(sizes.keys, row + SIDE) if sizes.causal else sizes.keys, STEP):
        keys = start + tl.arange(0, STEP)
        left = tl.load(ds + _in_block(block, batch, head, rows[:, None], keys[None, :]))
        right = rows_of(k, k_strides, batch, head // sizes.group, keys, features)
        acc = tl.dot(left, tl.load(right, (keys < sizes.keys)[:, None] & is_feature, 0.0), acc, "ieee")
    result, exists = (acc * factor).to(dq.dtype.element_ty), (rows < sizes.queries)[:, None] & is_feature
    tl.store(rows_of(dq, dq_strides, batch, head, rows, features), result, exists)


@jit
def _key_gradient(
    number: tl.tensor,
    weights: tl.tensor,
    operand: tl.tensor,
    operand_strides: Strides,
    gradient: tl.tensor,
    gradient_strides: Strides,
    sums: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    sizes: Sizes,
    block: Block,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile of weights.T @ operand. If a head of k takes several blocks, `sums` carry it from one to the next."""
    parts, key_tiles, key_heads = tl.cdiv(width, WIDTH), block.pitch // SIDE, block.heads // block.members
    features, rest = number % parts * WIDTH + tl.arange(0, WIDTH), number // parts
    key, rest = rest % key_tiles * SIDE, rest // key_tiles
    batch, first = block.batch + rest // key_heads, block.head + rest % key_heads * block.members
    keys, end = key + tl.arange(0, SIDE), tl.minimum(sizes.queries, block.row + block.rows)
    acc, is_feature = tl.zeros((SIDE, WIDTH), tl.float32), (features < width)[None, :]
    for head in range(first, first + block.members):
        for start in range(tl.maximum(block.row, key) if sizes.causal else block.row, end, STEP):
            rows = start + tl.arange(0, STEP)
            left = tl.load(weights + _in_block(block, batch, head, rows[:, None], keys[None, :]))
            right = rows_of(operand, operand_strides, batch, head, rows, features)
            acc = tl.dot(tl.trans(left), tl.load(right, (rows < end)[:, None] & is_feature, 0.0), acc, "ieee")
    exists = (keys < sizes.keys)[:, None] & is_feature
    if sums is not None:
        is_last = (end == sizes.queries) & ((first + block.members) % sizes.group == 0)
        at = sums + (keys[:, None] * width + features[None, :])
        acc += tl.load(at, exists & (block.row + first % sizes.group > 0), 0.0)
        tl.store(at, acc, exists & ~is_last)
        exists &= is_last
    result = (acc * factor).to(gradient.dtype.element_ty)
    tl.store(rows_of(gradient, gradient_strides, batch, first // sizes.group, keys, features), result, exists)


@jit
def operand_gradients(
    q: tl.tensor,
    k: tl.tensor,
    dy: tl.tensor,
    kept: tl.tensor,
    ds: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dk_sums: tl.tensor,
    dv_sums: tl.tensor,
    scale: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    dy_strides: Strides,
    dq_strides: Strides,
    dk_strides: Strides,
    dv_strides: Strides,
    sizes: Sizes,
    block: Block,
    dq_tiles: tl.tensor,
    dk_tiles: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The three GEMMs share a launch, because dq alone has too few tiles to fill the GPU."""
    number, factor = tl.program_id(0), tl.full((), scale, tl.float32)
    if number < dq_tiles:
        _query_gradient(number, ds, k, k_strides, dq, dq_strides, factor, sizes, block, SIDE, STEP, WIDTH)
    elif number < dq_tiles + dk_tiles:
        tile, width = number - dq_tiles, sizes.depth
        _key_gradient(tile, ds, q, q_strides, dk, dk_strides, dk_sums, width, factor, sizes, block, SIDE, STEP, WIDTH)
    else:
        tile, width = number - dq_tiles - dk_tiles, sizes.value_depth
        _key_gradient(tile, kept, dy, dy_strides, dv, dv_strides, dv_sums, width, 1.0, sizes, block, SIDE, STEP, WIDTH)


@jit
def mask_gradient(
    ds: tl.tensor,
    dmask: tl.tensor,
    sums: tl.tensor,
    dmask_strides: Strides,
    sizes: Sizes,
    block: Block,
    tiles: tl.tuple,
    is_first: tl.tensor,
    SUMS_ROWS: tl.constexpr,
    SUMS_COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Sums ds over the dimensions along which the mask is broadcast. There are so many `tiles` in each dimension."""
    column, rest = tl.program_id(0) % tiles[3] * SIDE, tl.program_id(0) // tiles[3]
    row, rest = block.row + rest % tiles[2] * SIDE, rest // tiles[2]
    batch, head, side = block.batch + rest // tiles[1], block.head + rest % tiles[1], tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for b in range(batch, block.batch + block.batches, tiles[0]):
        for h in range(head, block.head + block.heads, tiles[1]):
            for i in range(row, block.row + block.rows, tiles[2] * SIDE):
                for j in range(column, block.pitch, tiles[3] * SIDE):
                    total += tl.load(ds + _in_block(block, b, h, (i + side)[:, None], (j + side)[None, :])).to(
                        tl.float32
                    )
    rows, columns = row + side, column + side
    if SUMS_ROWS:
        total, rows = tl.sum(total, 0, keep_dims=True), row + tl.arange(0, 1)
    if SUMS_COLUMNS:
        total, columns = tl.sum(total, 1, keep_dims=True), column + tl.arange(0, 1)
    exists = (rows < sizes.queries)[:, None] & (columns < sizes.keys)[None, :]
    if sums is not None:
        at = rows_of(sums, dmask_strides, batch, head, rows, columns)
        total += tl.load(at, exists & (is_first == 0), 0.0)
        tl.store(at, total, exists)
    tl.store(rows_of(dmask, dmask_strides, batch, head, rows, columns), total.to(dmask.dtype.element_ty), exists)


@dataclass(frozen=True)
class Tile(Config):
    side: int


def _blocks(problem: AttentionProblem, side: int, room: int) -> list[Block]:
    """As few blocks as fit into `room` bytes, of about equal size. The first is the largest."""
    shape = problem.batch, problem.k.shape[1], problem.group, ceil_div(problem.queries, side)
    pitch = ceil_div(problem.keys, side) * side
    most = piece_shape(shape, range(4), min(room, MAX_BLOCK_BYTES) // (2 * problem.dtype.itemsize * side * pitch))
    blocks = []
    for piece in pieces(
        shape, [ceil_div(size, ceil_div(size, length)) for size, length in zip(shape, most, strict=True)]
    ):
        batch, key_head, member, tile = (cut.start for cut in piece)
        batches, key_heads, members, tiles = (len(range(size)[cut]) for size, cut in zip(shape, piece, strict=True))
        rows = (Multiple(each, 16) for each in (tile * side, tiles * side, pitch))
        blocks.append(Block(batch, batches, key_head * problem.group + member, key_heads * members, members, *rows))
    return blocks


class DirectBackward(Portable):
    def configs(self, problem: AttentionProblem, device: Device) -> list[Tile]:
        is_large = problem.dtype.itemsize == 2 and device.shared_bytes >= _LARGE_SHARED_BYTES
        return [Tile(128)] * is_large + [Tile(64)]

    def launch(self, problem: AttentionProblem, config: Tile, launches: Launches) -> None:
        add_row_terms(problem, launches, problem.queries, False)
        side, blocks = config.side, self._reserve(problem, config.side, launches)
        step = min(side, _STEP_BYTES // problem.dtype.itemsize)
        width = tile_side(max(problem.depth, problem.value_depth), side)
        options: dict[str, Any] = {
            "wide": needs_64_bits(problem, launches.workspace.size),
            "stages": 3 if launches.device.is_nvidia else 1,
        }
        for block in blocks:
            shared = {"sizes": sizes_of(problem), "block": block, "SIDE": side}
            row_tiles, column_tiles = block.batches * block.heads * block.rows.value // side, block.pitch.value // side
            launches.launch(
                score_gradients,
                row_tiles * column_tiles,
                ["q", "k", "v", "dy", "mask", "seed", "peak", "z_inv", "terms", "kept", "ds"],
                shared | all_strides(problem, "q", "k", "v", "dy", "mask") | {"STEP": min(step, width)},
                ["scale", "p", "gain"],
                warps=side // 16,
                **options,
            )
            key_tiles, parts = (
                block.batches * block.heads // block.members * column_tiles,
                ceil_div(problem.depth, width),
            )
            own = {"dq_tiles": row_tiles * parts, "dk_tiles": key_tiles * parts, "STEP": step, "WIDTH": width}
            launches.launch(
                operand_gradients,
                (row_tiles + key_tiles) * parts + key_tiles * ceil_div(problem.value_depth, width),
                ["q", "k", "dy", "kept", "ds", "dq", "dk", "dv", "dk_sums", "dv_sums"],
                shared | own | all_strides(problem, "q", "k", "dy", "dq", "dk", "dv"),
                ["scale"],
                **options,
            )
            if problem.mask and problem.mask_gradient:
                self._add_mask_gradient(problem, block, launches, options["wide"])

    def _reserve(self, problem: AttentionProblem, side: int, launches: Launches) -> list[Block]:
        """Lays out the workspace, and returns the blocks that it has room for."""

        def blocks() -> list[Block]:
            return _blocks(problem, side, default_limit(problem) - launches.workspace.size - _ALIGNMENT_BYTES)

        if problem.mask and problem.mask_gradient and problem.mask.shape[:3] != problem.scores[:3]:
            launches.scratch("dmask_sums", torch.float32, problem.mask.numel)
        if (first := blocks()[0]).members < problem.group or first.rows.value < problem.queries:
            launches.scratch("dk_sums", torch.float32, problem.keys * problem.depth)
            launches.scratch("dv_sums", torch.float32, problem.keys * problem.value_depth)
        first = (found := blocks())[0]
        for name in ("kept", "ds"):
            launches.scratch(name, problem.dtype, first.batches * first.heads * first.rows.value * first.pitch.value)
        return found

    def _add_mask_gradient(self, problem: AttentionProblem, block: Block, launches: Launches, wide: bool) -> None:
        side, summed = 32, [size == 1 for size in problem.named_outputs["dmask"].shape]
        counts = block.batches, block.heads, block.rows.value // side, block.pitch.value // side
        tiles = tuple(1 if is_summed else count for is_summed, count in zip(summed, counts, strict=True))
        starts = zip(summed, (block.batch, block.head, block.row.value), strict=False)
        arguments = all_strides(problem, "dmask") | {
            "sizes": sizes_of(problem),
            "block": block,
            "tiles": tiles,
            "is_first": int(not any(is_summed and start for is_summed, start in starts)),
            "SUMS_ROWS": summed[2],
            "SUMS_COLUMNS": summed[3],
            "SIDE": side,
        }
        launches.launch(mask_gradient, math.prod(tiles), ["ds", "dmask", "dmask_sums"], arguments, wide=wide)


SOLVERS = (DirectBackward("attention.direct.bwd", BACKWARD),)
