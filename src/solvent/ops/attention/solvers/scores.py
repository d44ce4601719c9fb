"""A tile of scores and its dropout, for the portable kernels of both directions."""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.attention.problem import AttentionProblem
from solvent.ops.attention.solvers.operands import Strides, rows_of, size_of
from solvent.runtime.indexing import power_of_two_above
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer


class Sizes(NamedTuple):
    heads: int
    group: int
    queries: int
    keys: int
    depth: Integer
    value_depth: Integer
    causal: Integer
    has_row_mask: Integer
    """Whether the mask is the same for all queries, as one for padded keys is."""


class Place(NamedTuple):
    """A tile of scores. The head is q's."""

    batch: tl.tensor
    head: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


def sizes_of(problem: AttentionProblem) -> Sizes:
    depths = size_of(problem.depth), size_of(problem.value_depth)
    flags = problem.causal, bool(problem.mask and (problem.mask.shape[2] == 1 or not problem.mask.strides[2]))
    return Sizes(problem.heads, problem.group, problem.queries, problem.keys, *depths, *map(Fixed, flags))


def tile_side(size: int, most: int) -> int:
    """A power of two that covers `size` if it may. Tensor cores need 16."""
    return max(16, min(most, power_of_two_above(size)))


@jit
def products(
    left: tl.tensor,
    left_strides: Strides,
    right: tl.tensor,
    right_strides: Strides,
    depth: tl.tensor,
    place: Place,
    sizes: Sizes,
    STEP: tl.constexpr,
    IS_ONE_STEP: tl.constexpr,
) -> tl.tensor:
    """A tile of left @ right.T, where left has a row for each query, and right for each key."""
    total = tl.zeros((place.rows.shape[0], place.columns.shape[0]), tl.float32)
    for start in range(0, STEP if IS_ONE_STEP else depth, STEP):
        features = start + tl.arange(0, STEP)
        exists = (features < depth)[None, :]
        a = rows_of(left, left_strides, place.batch, place.head, place.rows, features)
        b = rows_of(right, right_strides, place.batch, place.head // sizes.group, place.columns, features)
        a = tl.load(a, (place.rows < sizes.queries)[:, None] & exists, 0.0)
        b = tl.load(b, (place.columns < sizes.keys)[:, None] & exists, 0.0)
        total = tl.dot(a, tl.trans(b), total, "ieee")
    return total


@jit
def masked(scores: tl.tensor, mask: tl.tensor, strides: Strides, place: Place, sizes: Sizes) -> tl.tensor:
    """Applies the masks. Scores past the last query or key are hidden too."""
    is_seen = (place.rows < sizes.queries)[:, None] & (place.columns < sizes.keys)[None, :]
    if mask is not None:
        if sizes.has_row_mask:
            row = rows_of(mask, strides, place.batch, place.head, tl.arange(0, 1), place.columns)
            given = tl.load(row, (place.columns < sizes.keys)[None, :], 0)
        else:
            given = tl.load(rows_of(mask, strides, place.batch, place.head, place.rows, place.columns), is_seen, 0)
        if mask.dtype.element_ty == tl.uint8:
            is_seen &= given != 0
        else:
            scores += given.to(tl.float32)
    if sizes.causal:
        is_seen &= place.columns[None, :] <= place.rows[:, None]
    return tl.where(is_seen, scores, float("-inf"))


@jit
def is_kept(seed: tl.tensor, p: tl.tensor, column: tl.tensor, place: Place, sizes: Sizes) -> tl.tensor:
    """Which probabilities dropout keeps. `column` is the tile's first, and Philox runs once for four of them."""
    COLUMNS: tl.constexpr = place.columns.shape[0]
    lines = (place.batch * sizes.heads + place.head).to(tl.int64) * sizes.queries + place.rows
    counter = (lines * ((sizes.keys + 3) // 4))[:, None] + (column // 4 + tl.arange(0, COLUMNS // 4))[None, :]
    zero = tl.zeros(counter.shape, tl.uint32)
    a, b, c, d = tl.philox(tl.load(seed), counter.to(tl.uint32), (counter >> 32).to(tl.uint32), zero, zero)
    bits = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (place.rows.shape[0], COLUMNS))
    return bits >= (tl.full((), p, tl.float64) * 4294967296.0).to(tl.int64).to(tl.uint32)
