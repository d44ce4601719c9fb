"""The kernel of tap sums. A sum and its gradient follow the same formula, so one kernel serves both directions.

A program writes one tile. Its rows are the convolution's output channels, and its columns the input channels and the
result's taps, in the weight's order in memory. Triton transposes the tile through shared memory. All warps do the same
work.
"""

from __future__ import annotations

import math

from solvent.core.solver import Config
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.memory_format import memory_order
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import coordinates, divisors, kernel_acc_dtype, promised, stride_argument
from solvent.kernels.rounding import rounded_for
from solvent.ops.tap_sum.problem import TapSumProblem
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, program_index, within
from solvent.runtime.language import jit, tl
from solvent.runtime.overlap import gdc_launch_dependents, is_pdl_worthwhile, supports_pdl, wait_for_earlier
from solvent.runtime.tile_access import load_tile, store_tile

_ROWS, _COLUMNS, _VECTOR = 64, 32, 8


@jit
def sum_taps(
    source: tl.tensor,
    target: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    column_tiles: FastDivmod,
    column_axes: tl.tuple,
    source_sizes: tl.tuple,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    row_strides: tl.tuple,
    last_taps: tl.tuple,
    terms: tl.tensor,
    term_axes: tl.tuple,
    SCALE: tl.constexpr,
    CHANNEL_AXIS: tl.constexpr,
    LOADS_ROWS: tl.constexpr,
    STORES_ROWS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INDEX_64: tl.constexpr,
    USE_PDL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row_tile, column_tile = divide(program_index(INDEX_64), column_tiles, INDEX_64)
    row, column = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    position = coordinates(column, column_axes, INDEX_64)
    total = tl.zeros((ROWS, COLUMNS), ACC_DTYPE)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    for term in range(terms):
        shifts = coordinates(term, term_axes, INDEX_64)
        offset, exists = position[CHANNEL_AXIS] * source_strides[CHANNEL_AXIS], column < column_count
        for axis in tl.static_range(len(position)):
            if axis != CHANNEL_AXIS:
                tap = last_taps[axis] - position[axis] + shifts[axis]
                offset += tap * source_strides[axis]
                exists &= within(tap, source_sizes[axis], INDEX_64)
        mask = (row < row_count)[:, None] & exists[None, :]
        total += load_tile(source, row * row_strides[0], offset, mask, LOADS_ROWS).to(ACC_DTYPE)
    offset = position[0] * target_strides[0]
    for axis in tl.static_range(1, len(position)):
        offset += position[axis] * target_strides[axis]
    mask = (row < row_count)[:, None] & (column < column_count)[None, :]
    store_tile(target, row * row_strides[1], offset, rounded_for(target, total * SCALE), mask, STORES_ROWS)


class DirectTapSum(Direct[TapSumProblem]):
    def launch(self, problem: TapSumProblem, config: Config, launches: Launches) -> None:
        (source,), (target,), x = problem.inputs, problem.outputs, problem.x
        is_forward = problem.direction == FORWARD
        # The dimensions are counted as in x. y has the first two the other way round.
        in_y = (1, 0, *range(2, len(x.shape)))
        in_source, in_target = (range(len(in_y)), in_y) if is_forward else (in_y, range(len(in_y)))
        dims = [dim for dim in memory_order(x.shape, x) if dim]
        sizes = [target.shape[in_target[dim]] for dim in dims]
        row_strides = source.strides[in_source[0]], target.strides[in_target[0]]
        factors = [(1, 1, *problem.factors)[dim] for dim in dims]
        column_tiles = ceil_div(math.prod(sizes), _COLUMNS)
        wide = is_wide(source.span, source.numel, target.numel)
        vectors = [_VECTOR if stride == 1 else 1 for stride in row_strides]
        arguments = {
            "row_count": promised(x.shape[0], _VECTOR),
            "column_count": math.prod(sizes),
            "column_tiles": divisor(column_tiles),
            "column_axes": divisors(sizes),
            "source_sizes": tuple(source.shape[in_source[dim]] for dim in dims),
            "source_strides": tuple(promised(source.strides[in_source[dim]], vectors[0]) for dim in dims),
            "target_strides": tuple(promised(target.strides[in_target[dim]], vectors[1]) for dim in dims),
            "row_strides": tuple(stride_argument(stride, 1, True) for stride in row_strides),
            "last_taps": tuple(x.shape[dim] - 1 for dim in dims),
            "terms": problem.terms,
            "term_axes": divisors(factors),
            "SCALE": 1 / problem.divisor,
            "CHANNEL_AXIS": dims.index(1),
            "LOADS_ROWS": row_strides[0] == 1,
            "STORES_ROWS": row_strides[1] == 1,
            "ACC_DTYPE": kernel_acc_dtype(x.dtype),
            "INDEX_64": wide,
            "USE_PDL": supports_pdl(launches.device),
            "ROWS": _ROWS,
            "COLUMNS": _COLUMNS,
        }
        tensors = *problem.named_inputs, *problem.named_outputs
        programs = ceil_div(x.shape[0], _ROWS) * column_tiles
        overlaps = is_pdl_worthwhile(launches.device, target.numel * target.dtype.itemsize)
        launches.launch(sum_taps, programs, tensors, arguments, wide=wide, overlaps=overlaps)


SOLVERS = (DirectTapSum("tap_sum.direct.fwd", FORWARD), DirectTapSum("tap_sum.direct.bwd", BACKWARD))
