"""How pooling maps to programs: each takes a tile of ROWS by LANES, whose lanes are contiguous in memory.

In NCHW a row is one channel of one image, and the lanes are positions. In channels last a row is one position of one
image, and the lanes are channels. All that depends on the position is worked out once for all of the tile's channels.
All warps do the same work, and taps are loaded from global memory, through the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.problem import FORWARD
from solvent.kernels.coordinates import (
    VECTOR_BYTES,
    coordinates,
    divisors,
    kernel_acc_dtype,
    promised,
    stride_argument,
)
from solvent.kernels.tiling import Tile, default_first
from solvent.ops.batch_norm.problem import TERMS
from solvent.ops.pool.problem import PoolProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, map_leaves
from solvent.runtime.overlap import supports_pdl, wait_for_earlier
from solvent.runtime.tile_access import ALONG_ROWS

_NCHW_LANES = 128


class PoolIterator(NamedTuple):
    rows: Integer
    lanes: Integer
    row_axes: tuple[FastDivmod, ...]
    lane_axes: tuple[FastDivmod, ...]
    lane_tiles: FastDivmod
    ROWS: Integer
    LANES: Integer
    NCHW: Any
    """Whether the lanes are positions rather than channels."""
    USE_PDL: Any
    ACC_DTYPE: Any
    INDEX_64: Any


class Span(NamedTuple):
    """The windows along one dimension."""

    size: FastDivmod
    windows: FastDivmod
    TAPS: Integer
    STRIDE: Integer
    """The stride, or 0 for adaptive windows."""
    PADDING: Integer
    DILATION: Integer


def tiles(problem: PoolProblem) -> Sequence[Tile]:
    """The configs, the default first. Taller tiles share the work on a position, which pays where averages overlap."""
    overlaps = problem.direction != FORWARD if problem.output else problem.axes[-1].stride == 1
    return default_first(
        (Tile(4, 1), Tile(4, 2), Tile(2, 1)), 2 if problem.normalized else problem.mode == "avg" and overlaps
    )


class PoolGrid:
    """The programs that cover `counts` positions along each axis."""

    def __init__(
        self, problem: PoolProblem, device: Device, config: Tile, counts: Sequence[int], store_width: int = 1
    ) -> None:
        """In NCHW, a lane writes `store_width` neighbours at once."""
        (batch, channels), specs, axes = problem.x.shape[:2], problem.logical_specs, problem.axes
        self.is_nchw = channels == 1 or problem.x.strides[1] != 1 or math.prod(problem.x.shape[2:]) == 1
        self._specs, widest = specs, VECTOR_BYTES // problem.x.dtype.itemsize
        row_sizes: Sequence[int]
        if self.is_nchw:
            row_sizes, lane_sizes = (batch, channels), tuple(counts)
            self._vector = 1 if axes[-1].size % store_width else store_width
            lanes = min(_NCHW_LANES, max(32, power_of_two_above(math.prod(counts))))
            each = 4
        else:
            row_sizes, lane_sizes = (batch, *counts), (channels,)
            each = self._vector = next(vector for vector in (widest, widest // 2, 1) if channels % vector == 0)
            lanes = min(
                16 * widest, channels & -channels if channels % 32 == 0 else min(64, power_of_two_above(channels))
            )
        rows = max(1, 32 * config.warps * config.loads * each // lanes)
        lane_tiles = ceil_div(math.prod(lane_sizes), lanes)
        self.programs, self.warps = ceil_div(math.prod(row_sizes), rows) * lane_tiles, config.warps
        self.overlaps = supports_pdl(device)
        products = [
            (a.size + 1) * (a.windows + 1) if problem.output else a.size + 2 * (a.reach + a.stride) for a in axes
        ]
        self.wide = is_wide(*products, problem.taps, *(max(spec.span, spec.numel) for spec in specs.values()))
        self._iterator = PoolIterator(
            math.prod(row_sizes),
            promised(math.prod(lane_sizes), 1 if self.is_nchw else self._vector),
            divisors(row_sizes),
            divisors(lane_sizes),
            divisor(lane_tiles),
            *map(Fixed, (rows, lanes, self.is_nchw, self.overlaps, kernel_acc_dtype(problem.acc_dtype), self.wide)),
        )
        self._spans = tuple(
            Span(
                divisor(a.size),
                divisor(a.windows),
                *map(Fixed, (a.taps if a.stride else 0, a.stride, a.padding, a.dilation)),
            )
            for a in axes
        )
        if self.is_nchw and self._vector > 1:
            last = self._spans[-1]
            self._spans = (
                *self._spans[:-1],
                last._replace(size=last.size._replace(value=promised(axes[-1].size, store_width))),
            )

    def arguments(self, tensors: Any) -> dict[str, Any]:
        specs = {name: spec for name, spec in self._specs.items() if name not in ("signs", *TERMS)}
        strides = map_leaves(lambda name: self._strides(name, specs[name]) if name in specs else Fixed(None), tensors)
        return {"iterator": self._iterator, "spans": self._spans, "strides": strides}

    def _strides(self, name: str, spec: TensorSpec) -> tuple[Integer, ...]:
        inner = len(spec.shape) - 1 if self.is_nchw else 1
        vector = 1 if self.is_nchw and name != "dx" else self._vector
        return tuple(stride_argument(stride, vector, dim == inner) for dim, stride in enumerate(spec.strides))


@jit
def program_positions(iterator: PoolIterator) -> tl.tuple:
    """For each element of the program's tile: its image, its channel, its position along each axis, and its mask."""
    row_tile, lane_tile = divide(program_index(iterator.INDEX_64), iterator.lane_tiles, iterator.INDEX_64)
    rows = row_tile * iterator.ROWS + tl.arange(0, iterator.ROWS)
    lanes = lane_tile * iterator.LANES + tl.arange(0, iterator.LANES)
    if iterator.NCHW and ALONG_ROWS:  # a warp must lie along the lanes
        row, lane = rows[None, :], lanes[:, None]
    else:
        row, lane = rows[:, None], lanes[None, :]
    outer, inner = (
        coordinates(row, iterator.row_axes, iterator.INDEX_64),
        coordinates(lane, iterator.lane_axes, iterator.INDEX_64),
    )
    position: tl.tuple = ()
    if iterator.NCHW:
        channel, position = outer[1], inner
    else:
        channel = lane
        for axis in tl.static_range(1, len(outer)):
            position += (outer[axis],)
    wait_for_earlier(iterator.USE_PDL)
    return outer[0], channel, position, (row < iterator.rows) & (lane < iterator.lanes)


@jit
def load_channels(vector: tl.tensor, channel: tl.tensor, iterator: PoolIterator) -> tl.tensor:
    """A vector's values for the tile's channels. Only lanes can lie beyond the last channel."""
    return tl.load(vector + channel) if iterator.NCHW else tl.load(vector + channel, channel < iterator.lanes, 0.0)


@jit
def bounds(window: tl.tensor, span: Span, iterator: PoolIterator) -> tl.tuple:
    """Where a window starts and ends, padding included."""
    if span.STRIDE == 0:
        start = divide(window * span.size.value, span.windows, iterator.INDEX_64)[0]
        end = divide((window + 1) * span.size.value - 1, span.windows, iterator.INDEX_64)[0] + 1
    else:
        start = window * span.STRIDE - span.PADDING
        end = tl.minimum(start + ((span.TAPS - 1) * span.DILATION + 1), span.size.value + span.PADDING)
    return start, end


@jit
def inverse_count(
    windows: tl.tuple, spans: tl.tuple, iterator: PoolIterator, DIVISOR: tl.constexpr, COUNTS_PADDING: tl.constexpr
) -> tl.tensor:
    """The factor that turns a window's sum into its average."""
    count = tl.full((), DIVISOR if DIVISOR else 1, iterator.ACC_DTYPE)
    if not DIVISOR:
        for axis in tl.static_range(len(spans)):
            start, end = bounds(windows[axis], spans[axis], iterator)
            if not COUNTS_PADDING:
                start, end = tl.maximum(start, 0), tl.minimum(end, spans[axis].size.value)
            count = count * tl.maximum(end - start, 1).to(iterator.ACC_DTYPE)
    return 1 / count
