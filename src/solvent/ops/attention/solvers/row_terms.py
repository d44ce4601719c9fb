"""The first launch of a backward pass: for each query, delta = sum(y * dy), which the softmax's gradient subtracts.

A program takes some rows of one head. All warps do the same work, and there is no shared memory but the compiler's.
"""

from __future__ import annotations

import torch

from solvent.framework.kernel_solver import Launches
from solvent.ops.attention.problem import AttentionProblem
from solvent.ops.attention.solvers.operands import Strides, all_strides, needs_64_bits, rows_of, size_of
from solvent.runtime.indexing import ceil_div, power_of_two_above
from solvent.runtime.language import jit, tl

_ELEMENTS = 4096


@jit
def row_terms(
    y: tl.tensor,
    dy: tl.tensor,
    peak: tl.tensor,
    z_inv: tl.tensor,
    terms: tl.tensor,
    y_strides: Strides,
    dy_strides: Strides,
    row_tiles: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    batch, head = index // heads, index % heads
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    products = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, width, WIDTH):
        features = start + tl.arange(0, WIDTH)
        exists = (rows < queries)[:, None] & (features < width)[None, :]
        left = tl.load(rows_of(y, y_strides, batch, head, rows, features), exists, 0.0)
        right = tl.load(rows_of(dy, dy_strides, batch, head, rows, features), exists, 0.0)
        products += left.to(tl.float32) * right.to(tl.float32)
    delta, index = tl.sum(products, 1), index.to(tl.int64)
    if peak is None:
        tl.store(terms + index * pitch + rows, delta, rows < pitch)
    else:
        inverse = tl.load(z_inv + index * queries + rows, rows < queries, 0.0)
        lse = tl.load(peak + index * queries + rows, rows < queries, 0.0) * 1.4426950408889634 - tl.log2(inverse)
        at = terms + 2 * index * pitch + (rows // 2 * 4 + rows % 2)
        tl.store(at, lse, rows < pitch)
        tl.store(at + 2, delta, rows < pitch)


def add_row_terms(problem: AttentionProblem, launches: Launches, pitch: int, with_lse: bool) -> None:
    """Fills the scratch `terms`, with `pitch` rows for each head.

    `with_lse`, each two rows have their log-sum-exps in base 2, and then their deltas.
    """
    width = min(128, power_of_two_above(problem.value_depth))
    rows, heads = min(128, _ELEMENTS // width), problem.batch * problem.heads
    launches.scratch("terms", torch.float32, heads * pitch * (1 + with_lse))
    arguments = all_strides(problem, "y", "dy") | {
        "row_tiles": ceil_div(pitch, rows),
        "heads": problem.heads,
        "queries": problem.queries,
        "pitch": pitch,
        "width": size_of(problem.value_depth),
        "ROWS": rows,
        "WIDTH": width,
    }
    tensors = ["y", "dy", *(("peak", "z_inv") if with_lse else (None, None)), "terms"]
    launches.launch(row_terms, heads * ceil_div(pitch, rows), tensors, arguments, wide=needs_64_bits(problem))
