"""Attention's forward pass in portable Triton, after FlashAttention-2.

GEMMs: a program takes some queries of one head and goes through the keys, with scores = q @ k.T and then
acc += probabilities @ v. If v is wide, each program takes a part of its features. All warps do the same work, and
shared memory is the compiler's.
"""

from __future__ import annotations

from dataclasses import dataclass

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Launches
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.ops.attention.solvers.operands import Portable, Strides, all_strides, needs_64_bits, rows_of
from solvent.ops.attention.solvers.scores import Place, Sizes, is_kept, masked, products, sizes_of, tile_side
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl

_ROW_BYTES = 256
"""The most that a tile takes of a row of q, k or v at once."""
_LARGE_SHARED_BYTES = 160 * 1024


@jit
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    peak: tl.tensor,
    z_inv: tl.tensor,
    scale: tl.tensor,
    p: tl.tensor,
    gain: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: Strides,
    y_strides: Strides,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    IS_ONE_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    parts, row_tiles = tl.cdiv(sizes.value_depth, WIDTH), tl.cdiv(sizes.queries, ROWS)
    part, rest = tl.program_id(0) % parts, tl.program_id(0) // parts
    row = (row_tiles - 1 - rest % row_tiles) * ROWS  # under a causal mask, the longest tiles start first
    index = rest // row_tiles
    batch, head = index // sizes.heads, index % sizes.heads
    rows, features = row + tl.arange(0, ROWS), part * WIDTH + tl.arange(0, WIDTH)
    largest = tl.full((ROWS,), -3.4028234663852886e38, tl.float32)  # finite, so that hidden scores get 0 and not NaN
    total, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for column in range(0, tl.minimum(sizes.keys, row + ROWS) if sizes.causal else sizes.keys, COLUMNS):
        place = Place(batch, head, rows, column + tl.arange(0, COLUMNS))
        scores = products(q, q_strides, k, k_strides, sizes.depth, place, sizes, STEP, IS_ONE_STEP)
        scores = masked(scores * tl.full((), scale, tl.float32), mask, mask_strides, place, sizes)
        following = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2((scores - following[:, None]) * 1.4426950408889634)
        decay = tl.exp2((largest - following) * 1.4426950408889634)
        largest, total = following, total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights = tl.where(is_kept(seed, p, column, place, sizes), weights, 0.0)
        exists = (place.columns < sizes.keys)[:, None] & (features < sizes.value_depth)[None, :]
        values = tl.load(rows_of(v, v_strides, batch, head // sizes.group, place.columns, features), exists, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], "ieee")
    inverse = tl.where(total == 0, 0.0, 1 / total)
    acc *= (inverse if seed is None else inverse * tl.full((), gain, tl.float32))[:, None]
    exists = (rows < sizes.queries)[:, None] & (features < sizes.value_depth)[None, :]
    tl.store(rows_of(y, y_strides, batch, head, rows, features), acc.to(y.dtype.element_ty), exists)
    if peak is not None:
        at, is_written = index * sizes.queries + rows, (rows < sizes.queries) & (part == 0)
        tl.store(peak + at, tl.where(total == 0, 0.0, largest), is_written)
        tl.store(z_inv + at, inverse, is_written)


@dataclass(frozen=True)
class Tile(Config):
    rows: int
    columns: int
    warps: int


class DirectForward(Portable):
    def configs(self, problem: AttentionProblem, device: Device) -> list[Tile]:
        if problem.dtype.itemsize > 2:
            return [Tile(64, 32, 4)]
        return [Tile(128, 64, 8)] * (device.shared_bytes >= _LARGE_SHARED_BYTES) + [Tile(64, 64, 4)]

    def launch(self, problem: AttentionProblem, config: Tile, launches: Launches) -> None:
        most = _ROW_BYTES // problem.dtype.itemsize
        step, width = tile_side(problem.depth, most), tile_side(problem.value_depth, most)
        programs = problem.batch * problem.heads * ceil_div(problem.queries, config.rows)
        arguments = all_strides(problem, "q", "k", "v", "mask", "y") | {
            "sizes": sizes_of(problem),
            "ROWS": config.rows,
            "COLUMNS": config.columns,
            "STEP": step,
            "IS_ONE_STEP": problem.depth <= step,
            "WIDTH": width,
        }
        has_room = launches.device.shared_bytes >= _LARGE_SHARED_BYTES and problem.depth <= step and not problem.mask
        launches.launch(
            attention_forward,
            programs * ceil_div(problem.value_depth, width),
            ["q", "k", "v", "mask", "seed", "y", "peak", "z_inv"],
            arguments,
            ["scale", "p", "gain"],
            wide=needs_64_bits(problem),
            warps=config.warps,
            stages=3 if has_room else 1 + launches.device.is_nvidia,
        )


SOLVERS = (DirectForward("attention.direct.fwd", FORWARD),)
