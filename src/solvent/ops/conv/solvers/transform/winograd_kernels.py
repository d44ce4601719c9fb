"""Winograd's transforms as kernels: each tile t becomes matrix t matrix^T, on its way to or from a spectrum.

Mapping. A lane is a thread. It takes one tile of VECTOR channels, and keeps it in registers as a tuple of rows. The
spectrum has a plane for each point, column by column, and the lanes in order within a plane, so its accesses are
consecutive. BLAS does the GEMM between the transforms, for each point and group: M = tiles, N = output channels and K =
source channels, or for wgrad K = tiles.

All warps do the same work. Shared memory is used only where Triton changes a tile's layout for a store.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.ops.conv.solvers.epilogue import (
    Epilogue,
    apply_epilogue,
    load_norm,
)
from solvent.runtime.indexing import FastDivmod, divide, program_index, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Strides(NamedTuple):
    group: Integer
    image: Integer
    channel: Integer
    row: Integer
    column: Integer


class Lanes(NamedTuple):
    """Which tile and channels each lane of a launch takes."""

    total: int
    first_tile: int
    tiles: FastDivmod
    vectors: FastDivmod  # of a group's channels
    down: FastDivmod  # an image's tiles
    across: FastDivmod
    height: int
    width: int
    top: int  # the padding before the first tile
    left: int
    hop: Integer
    tiles_inner: Integer  # whether neighbouring lanes differ in their tile, rather than their channels


class TileOrigin(NamedTuple):
    """Where a lane's tile starts."""

    group: tl.tensor
    image: tl.tensor
    channel: tl.tensor
    row: tl.tensor
    column: tl.tensor


@jit
def _place(lane: tl.tensor, lanes: Lanes, VECTOR: tl.constexpr, INDEX_64: tl.constexpr) -> TileOrigin:
    if lanes.tiles_inner:
        rest, tile = divide(lane, lanes.tiles, INDEX_64)
        group, vector = divide(rest, lanes.vectors, INDEX_64)
    else:
        rest, vector = divide(lane, lanes.vectors, INDEX_64)
        group, tile = divide(rest, lanes.tiles, INDEX_64)
    rest, column = divide(tile + lanes.first_tile, lanes.across, INDEX_64)
    image, row = divide(rest, lanes.down, INDEX_64)
    return TileOrigin(group, image, vector * VECTOR, row * lanes.hop - lanes.top, column * lanes.hop - lanes.left)


@jit
def _offset(place: TileOrigin, strides: Strides) -> tl.tensor:
    plane = place.group * strides.group + place.image * strides.image + place.channel * strides.channel
    return plane + place.row * strides.row + place.column * strides.column


@jit
def _times(matrix: tl.tuple, values: tl.tuple) -> tl.tuple:
    """Multiplies a vector by the matrix, which is compiled in, so that its zeros and ones cost no multiplication."""
    sums: tl.tuple = ()
    for i in tl.static_range(len(matrix)):
        total = None
        for k in tl.static_range(len(values)):
            if matrix[i][k] != 0:
                if total is None:
                    total = values[k] if matrix[i][k] == 1 else values[k] * matrix[i][k]
                elif matrix[i][k] == -1:
                    total -= values[k]
                else:
                    total += values[k] if matrix[i][k] == 1 else values[k] * matrix[i][k]
        sums += (total,)
    return sums


@jit
def _on_both_axes(matrix: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """The transpose of matrix tile matrix^T: rows give columns, and columns give rows."""
    halves: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        halves += (_times(matrix, tile[i]),)
    lines: tl.tuple = ()
    for j in tl.static_range(len(matrix)):
        line: tl.tuple = ()
        for i in tl.static_range(len(tile)):
            line += (halves[i][j],)
        lines += (_times(matrix, line),)
    return lines


@jit
def _load_row(tensor: tl.tensor, start: tl.tensor, stride: tl.tensor, inside: tl.tensor, columns: tl.tuple) -> tl.tuple:
    row: tl.tuple = ()
    for j in tl.static_range(len(columns)):
        row += (tl.load(tensor + (start + j * stride), inside & columns[j], 0.0).to(tl.float32),)
    return row


@jit
def _side_by_side(row: tl.tuple) -> tl.tensor:
    """Joins two to four columns into one tensor. The last of three is repeated."""
    if len(row) == 2:
        joined = tl.join(row[0], row[1])
    else:
        joined = tl.join(tl.join(row[0], row[2]), tl.join(row[1], row[len(row) - 1]))
    return tl.reshape(joined, (row[0].shape[0], (len(row) + 1) // 2 * 2))


@jit
def winograd_transform(
    tensor: tl.tensor,
    spectrum: tl.tensor,
    strides: Strides,
    lanes: Lanes,
    matrix: tl.tuple,
    VECTOR: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = program_index(INDEX_64) * LANES + tl.arange(0, LANES)[:, None]
    live, channel = lane < lanes.total, tl.arange(0, VECTOR)[None, :]
    place = _place(lane, lanes, VECTOR, INDEX_64)
    corner = _offset(place, strides) + channel
    columns: tl.tuple = ()
    for j in tl.static_range(len(matrix[0])):
        columns += (live & within(place.column + j, lanes.width, INDEX_64),)
    tile: tl.tuple = ()
    for i in tl.static_range(len(matrix[0])):
        inside = within(place.row + i, lanes.height, INDEX_64)
        tile += (_load_row(tensor, corner + i * strides.row, strides.column, inside, columns),)
    points = _on_both_axes(matrix, tile)
    target, plane = spectrum + (lane * VECTOR + channel), lanes.total * VECTOR
    for i in tl.static_range(len(matrix)):
        for j in tl.static_range(len(matrix)):
            tl.store(target, points[i][j], live)
            target += plane


@jit
def winograd_inverse(
    tensor: tl.tensor,
    spectrum: tl.tensor,
    epilogue: Epilogue,
    strides: Strides,
    lanes: Lanes,
    matrix: tl.tuple,
    bias_stride: tl.tensor,
    residual_strides: Strides,
    activation: tl.tuple,
    WHOLE_ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX_64: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Transforms back and applies the epilogue. With WHOLE_ROWS, a store takes adjacent columns, to fill sectors."""
    lane = program_index(INDEX_64) * LANES + tl.arange(0, LANES)[:, None]
    live, channel = lane < lanes.total, tl.arange(0, VECTOR)[None, :]
    source, plane = spectrum + (lane * VECTOR + channel), lanes.total * VECTOR
    points: tl.tuple = ()
    for _i in tl.static_range(len(matrix[0])):
        line: tl.tuple = ()
        for _j in tl.static_range(len(matrix[0])):
            line += (tl.load(source, live),)
            source += plane
        points += (line,)
    tile = _on_both_axes(matrix, points)

    place = _place(lane, lanes, VECTOR, INDEX_64)
    gain, bias, added = None, None, None
    out_channel = place.group * lanes.vectors.value * VECTOR + place.channel + channel
    if epilogue.bias is not None:
        bias = tl.load(epilogue.bias + out_channel * bias_stride, live)
    if epilogue.var is not None:
        gain, bias = load_norm(bias, epilogue, out_channel, live)
    corner = _offset(place, strides) + channel
    if epilogue.residual is not None:
        residual_corner = _offset(place, residual_strides) + channel
    for j in tl.static_range(1 if WHOLE_ROWS else len(matrix)):
        if WHOLE_ROWS:
            column = tl.arange(0, (len(matrix) + 1) // 2 * 2)[None, :]
        else:
            column = j
        inside = live & (place.column + column < lanes.width) & (column < len(matrix))
        for i in tl.static_range(len(matrix)):
            mask = inside & (place.row + i < lanes.height)
            sums = _side_by_side(tile[i]) if WHOLE_ROWS else tile[i][j]
            if epilogue.residual is not None:
                within_tile = i * residual_strides.row + column * residual_strides.column
                added = tl.load(epilogue.residual + (residual_corner + within_tile), mask)
            result = apply_epilogue(sums, gain, bias, added, epilogue, activation).to(tensor.dtype.element_ty)
            tl.store(tensor + (corner + i * strides.row + column * strides.column), result, mask)
