"""Lets one launch work on a list of tensors, each of which takes a run of consecutive programs.

Triton cannot index kernel parameters at run time, so addresses and sizes go into columns of int64 in the workspace. A
small kernel stores each column from its parameters. Unlike a copy from the host, that leaves nothing to keep alive for
a CUDA graph. No kernel here uses shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from solvent.framework.kernel_solver import Launches, View
from solvent.runtime.indexing import ceil_div
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Pointer
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier

MAX_TENSORS = 256
"""The rows of a table. A launch may have 4 KiB of parameters."""
ROWS_PER_PROGRAM = 16
"""The share of each one-warp program that fills a table. A short table has only so many rows."""
_ADDRESS = Pointer(torch.uint8, 1)


class Table:
    """Columns with a row for each of up to `MAX_TENSORS` tensors. Kernels take each column's name as a pointer."""

    def __init__(self, launches: Launches, sizes: Sequence[int], block: int, name: str) -> None:
        """Each program takes `block` elements. The table starts with the columns that `find_tensor` needs."""
        self._launches, self._name = launches, name
        self.rows = ROWS_PER_PROGRAM if len(sizes) <= ROWS_PER_PROGRAM else MAX_TENSORS
        self.row_programs = self.rows // ROWS_PER_PROGRAM
        sizes = [*sizes, *[0] * (self.rows - len(sizes))]
        *firsts, self.programs = 0, *itertools.accumulate(ceil_div(size, block) for size in sizes)
        self.firsts, self.sizes = self._filled("firsts", integers=firsts), self._filled("sizes", integers=sizes)

    def column(self, name: str, dtype: torch.dtype = torch.int64, count: int = 1) -> str:
        """Reserves `count` columns, which the caller's own kernel fills."""
        self._launches.scratch(name := f"{self._name}.{name}", dtype, count * self.rows)
        return name

    def addresses(self, tensors: Sequence[str]) -> tuple[View, ...]:
        """The kernel parameter from which `own_rows` reads these tensors' addresses."""
        return tuple(View(name, _ADDRESS) for name in (*tensors, *[tensors[-1]] * (self.rows - len(tensors))))

    def address_column(self, name: str, tensors: Sequence[str]) -> str:
        """A column of the tensors' addresses, which a setup launch fills."""
        return self._filled(name, addresses=self.addresses(tensors))

    def _filled(self, name: str, addresses: tuple[View, ...] = (), integers: Sequence[int] = ()) -> str:
        column, pdl = self.column(name), supports_pdl(self._launches.device)
        arguments: dict[str, Any] = {"integers": tuple(integers), "SHARE": ROWS_PER_PROGRAM, "USE_PDL": pdl}
        self._launches.launch(
            fill_column,
            self.row_programs,
            (column, addresses),
            arguments,
            is_setup=True,
            wide=True,
            warps=1,
            overlaps=pdl,
        )
        return column


@jit
def own_rows(values: tl.tuple, SHARE: tl.constexpr) -> tl.tuple:
    """This program's `SHARE` rows of a table, and their `values` as int64. It reads no other parameters."""
    rows, selected = tl.program_id(0) * SHARE + tl.arange(0, SHARE), tl.zeros((SHARE,), tl.int64)
    for first in tl.static_range(0, len(values), SHARE):
        if tl.program_id(0) == first // SHARE:
            for i in tl.static_range(first, first + SHARE):
                selected = tl.where(rows == i, tl.cast(values[i], tl.int64), selected)
    return rows, selected


@jit
def fill_column(
    column: tl.tensor, addresses: tl.tuple, integers: tl.tuple, SHARE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """One of `addresses` and `integers` is empty."""
    gdc_launch_dependents(USE_PDL)
    wait_for_earlier(USE_PDL)
    rows, values = own_rows(addresses + integers, SHARE)
    tl.store(column + rows, values)


@jit
def find_tensor(firsts: tl.tensor, sizes: tl.tensor, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's row of the table, by bisection; the offset of its block in that tensor; and the tensor's size."""
    program, row = tl.program_id(0), tl.full((), 0, tl.int32)
    for level in tl.static_range(ROWS.value.bit_length() - 1):
        middle = row + ROWS // 2 ** (level + 1)
        row = tl.where(tl.load(firsts + middle) <= program, middle, row)
    return row, (program - tl.load(firsts + row)) * BLOCK, tl.load(sizes + row)
