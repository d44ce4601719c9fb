"""Turns a flat index into coordinates and offsets inside a kernel, with the host code for its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from solvent.runtime.dtypes import acc_dtype, triton_type
from solvent.runtime.indexing import FastDivmod, divide, divisor
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple

VECTOR_BYTES = 16
"""The size of the widest load."""


def kernel_acc_dtype(dtype: torch.dtype) -> Any:
    return triton_type(acc_dtype(dtype))


def divisors(sizes: Sequence[int]) -> tuple[FastDivmod, ...]:
    """The divisors with which `coordinates` splits an index. The outermost size needs none."""
    return tuple(divisor(size) for size in sizes[1:])


def promised(value: int, factor: int) -> Integer:
    """`value` as a multiple of `factor` if it is one. Lesser factors are not promised, to keep the kernels few."""
    return Multiple(value, 1 if value % factor else factor)


def stride_argument(stride: int, factor: int, is_innermost: bool) -> Integer:
    return Fixed(1) if stride == 1 and is_innermost else promised(stride, factor)


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]], dims: Sequence[int]) -> list[list[int]]:
    """Merges `dims` into the fewest axes that have a single stride in every tensor. Sizes of 1 are left out."""
    groups: list[list[int]] = []
    for dim in (dim for dim in dims if shape[dim] > 1):
        if groups and all(each[groups[-1][-1]] == each[dim] * shape[dim] for each in strides):
            groups[-1].append(dim)
        else:
            groups.append([dim])
    return groups


def axis_sizes(shape: Sequence[int], axes: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[dim] for dim in axis) for axis in axes]


@jit
def coordinates(index: tl.tensor, inner: tl.tuple, INDEX_64: tl.constexpr) -> tl.tuple:
    """The coordinates of a flat index, the outermost first."""
    found: tl.tuple = ()
    for axis in tl.static_range(len(inner) - 1, -1, -1):
        index, coordinate = divide(index, inner[axis], INDEX_64)
        found = (coordinate,) + found  # noqa: RUF005
    return (index,) + found  # noqa: RUF005


@jit
def offset_of(position: tl.tuple, strides: tl.tuple, VECTOR: tl.constexpr, ADJACENT: tl.constexpr = False) -> tl.tensor:
    """The offsets of coordinates, with a hint that they form aligned vectors, which a division hides from the compiler.

    If they are only ADJACENT, the hint has no alignment. It then widens no load, but coalesces a warp's accesses.
    """
    offset = position[0] * strides[0]
    for axis in tl.static_range(1, len(strides)):
        offset += position[axis] * strides[axis]
    if VECTOR > 1:  # a hint holds only in the function that computes its value
        offset = tl.max_contiguous(tl.multiple_of(offset, VECTOR), VECTOR)
    elif ADJACENT and len(strides) > 1:
        offset = tl.max_contiguous(offset, 2)
    return offset
