"""Lets one launch work on a list of tensors, each of which takes a run of consecutive programs.

The addresses are kernel parameters, so there is no table to upload or to keep alive for a CUDA graph. Triton cannot
index parameters at run time. They form a binary tree instead, which a program descends by uniform branches.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl


def as_tree(items: Sequence[Any], depth: int) -> Any:
    """Nested pairs with 2^depth leaves. The last item fills those that are left over, which no program reaches."""
    level = [*items, *[items[-1]] * (2**depth - len(items))]
    for _ in range(depth):
        level = list(zip(level[::2], level[1::2], strict=True))
    return level[0]


def partition(sizes: Sequence[int], block: int, depth: int) -> tuple[int, Any]:
    """The number of programs that take `block` elements each, and the `extents` by which they find their tensor.

    A leaf of `extents` is a tensor's size. A node is the first program of its right half, and then both halves.
    """
    padded = [*sizes, *[0] * (2**depth - len(sizes))]
    firsts = [0, *itertools.accumulate(ceil_div(size, block) for size in padded)]
    level: list[Any] = padded
    for half in (2**i for i in range(depth)):
        level = list(zip(firsts[half :: 2 * half], level[::2], level[1::2], strict=True))
    return firsts[-1], level[0]


@jit
def find_tensor(
    tensors: tl.tuple, extents: tl.tuple, program: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    """The program's leaf of `tensors`, that leaf's index, its size and its first program. `first` starts as 0."""
    if DEPTH == 0:
        leaf, index, size = tensors, tl.full((), 0, tl.int32), extents
    else:
        middle, left, right = extents
        if program < middle:
            leaf, index, size, first = find_tensor(tensors[0], left, program, first, DEPTH - 1)
        else:
            leaf, index, size, first = find_tensor(tensors[1], right, program, first * 0 + middle, DEPTH - 1)
            index += tl.full((), 1, tl.int32) << (DEPTH - 1)
    return leaf, index, size, first
