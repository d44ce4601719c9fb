"""The small linear layer in one launch for each direction, with its casts, its bias and its activation.

GEMM mapping. Forward, M = samples, N = filters and K = channels. Backward, the first programs compute dx, with
M = samples, N = channels and K = filters. The others compute the weight's gradient, with M = filters, N = channels and
K = samples, and the bias gradient on the way. A program takes one small tile, so that many SMs share the work.

Warps. In a long sum each takes a slice of K, and their sums are added at the end. Otherwise Triton divides the tile
among them. It also allocates the shared memory, for those sums and for the MMA's operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solvent.activations.kernels import ActivationKind, activate, activation_gradient, kind
from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.small_linear.problem import SmallLinearProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer, Multiple
from solvent.runtime.overlap import gdc_launch_dependents, supports_pdl, wait_for_earlier

_WARPS = 4


class Matrix(NamedTuple):
    rows: Integer
    columns: Integer
    row_stride: Integer
    column_stride: Integer


class Tile(NamedTuple):
    """A program's share of a GEMM. All is compiled in."""

    ROWS: Integer
    COLUMNS: Integer
    STEP: Integer
    SLICES: Integer
    """The parts of a step, one for each warp."""


@jit
def _locate(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The offsets and the mask of indices that broadcast against each other."""
    return rows * matrix.row_stride + columns * matrix.column_stride, (rows < matrix.rows) & (columns < matrix.columns)


@jit
def _load(tensor: tl.tensor, matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    offsets, mask = _locate(matrix, rows, columns)
    return tl.load(tensor + offsets, mask, 0.0)


@jit
def _store(
    tensor: tl.tensor, matrix: Matrix, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor, is_mine: tl.tensor
) -> None:
    if tensor is not None:
        offsets, mask = _locate(matrix, rows, columns)
        tl.store(tensor + offsets, tile.to(tensor.dtype.element_ty), mask & is_mine)


@jit
def _start(number: tl.tensor, matrix: Matrix, tile: Tile) -> tl.tuple:
    """The rows and the columns of a matrix's tile, shaped to broadcast, and its accumulator."""
    across = tl.cdiv(matrix.columns, tile.COLUMNS)
    rows = (number // across * tile.ROWS + tl.arange(0, tile.ROWS))[:, None]
    columns = (number % across * tile.COLUMNS + tl.arange(0, tile.COLUMNS))[None, :]
    if tile.SLICES > 1:
        found = rows[None, :, :], columns[None, :, :], tl.zeros((tile.SLICES, tile.ROWS, tile.COLUMNS), tl.float32)
    else:
        found = rows, columns, tl.zeros((tile.ROWS, tile.COLUMNS), tl.float32)
    return found


@jit
def _terms(start: tl.tensor, tile: Tile) -> tl.tuple:
    """One step's indices along K: for the left operand, and for the right one."""
    terms = start + tl.arange(0, tile.STEP // tile.SLICES)
    if tile.SLICES > 1:
        terms = terms[None, :] + tl.arange(0, tile.SLICES)[:, None] * (tile.STEP // tile.SLICES)
    return tl.expand_dims(terms, -2), tl.expand_dims(terms, -1)


@jit
def _joined(acc: tl.tensor, tile: Tile) -> tl.tensor:
    if tile.SLICES > 1:
        acc = tl.sum(acc, 0, keep_dims=True)
    return acc


@jit
def small_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    w: tl.tensor,
    x_view: Matrix,
    w_view: Matrix,
    y_view: Matrix,
    activation: ActivationKind,
    tile: Tile,
    USE_PDL: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    number = program_index(INDEX_64)
    samples, filters, acc = _start(number, y_view, tile)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    shift = 0.0 if bias is None else tl.load(bias + filters, filters < y_view.columns, 0.0).to(x.dtype.element_ty)
    for start in range(0, x_view.columns, tile.STEP):
        across, down = _terms(start, tile)
        right = _load(weight, w_view, filters, down).to(x.dtype.element_ty)
        _store(w, w_view, filters, down, right, number < tl.cdiv(y_view.columns, tile.COLUMNS))
        acc = tl.dot(_load(x, x_view, samples, across), right, acc)
    total = _joined(acc, tile) + shift
    _store(z, y_view, samples, filters, total, True)
    _store(y, y_view, samples, filters, activate(total, activation), True)


@jit
def _before_activation(
    dy: tl.tensor,
    z: tl.tensor,
    views: tl.tuple,
    samples: tl.tensor,
    filters: tl.tensor,
    activation: ActivationKind,
) -> tl.tensor:
    dz = _load(dy, views[0], samples, filters)
    if z is not None:
        point = _load(z, views[1], samples, filters).to(tl.float32)
        dz = activation_gradient(point, dz.to(tl.float32), activation).to(dz.dtype)
    return dz


@jit
def small_linear_gradients(
    x: tl.tensor,
    w: tl.tensor,
    z: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    x_view: Matrix,
    w_view: Matrix,
    y_view: Matrix,
    dy_view: Matrix,
    dx_view: Matrix,
    dx_tiles: tl.tensor,
    activation: ActivationKind,
    tile: Tile,
    weight_tile: Tile,
    USE_PDL: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    number = program_index(INDEX_64)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    if number < dx_tiles:
        samples, channels, acc = _start(number, dx_view, tile)
        for start in range(0, y_view.columns, tile.STEP):
            across, down = _terms(start, tile)
            dz = _before_activation(dy, z, (dy_view, y_view), samples, across, activation)
            acc = tl.dot(dz, _load(w, w_view, down, channels), acc)
        _store(dx, dx_view, samples, channels, _joined(acc, tile), True)
    else:
        rows, columns, total = _start(number - dx_tiles, w_view, weight_tile)
        sums, ones = total, tl.full((weight_tile.STEP, weight_tile.COLUMNS), 1, tl.float32).to(x.dtype.element_ty)
        for first in tl.range(0, x_view.rows, weight_tile.STEP, num_stages=1):
            along, below = _terms(first, weight_tile)
            left = _before_activation(dy, z, (dy_view, y_view), along, rows, activation)
            total = tl.dot(left, _load(x, x_view, below, columns), total)
            sums = tl.dot(left, ones, sums)
        _store(dweight, w_view, rows, columns, total, True)
        if dbias is not None:
            tl.store(dbias + (rows + columns), sums.to(dbias.dtype.element_ty), (rows < w_view.rows) & (columns == 0))


@dataclass(frozen=True)
class LinearTiling(Config):
    step: int
    """The terms of K in one step of a long sum."""
    stages: int


_SHORT_SUM, _SHORT_TILE = 128, Tile(32, 32, 64, 1)
"""A sum of at most so many terms takes one step of this tile. The weight's gradient always has it.

With 64 rows Triton would use WGMMA. Triton 3.6 then lets the next step overwrite the registers that the MMA for the
bias gradient still reads, which makes that gradient wrong on an H100."""


def _count(tile: Any, rows: int, columns: int) -> int:
    return ceil_div(rows, tile.ROWS) * ceil_div(columns, tile.COLUMNS)


def _matrix(spec: TensorSpec) -> Matrix:
    (rows, columns), (down, across) = spec.shape[:2], spec.strides[:2]
    if across != 1:
        return Matrix(rows, columns, down, across)
    vector = math.gcd(columns, down, 8)
    return Matrix(rows, Multiple(columns, vector), Multiple(down, vector), Fixed(1))


class DirectSmallLinear(Direct[SmallLinearProblem]):
    def refusal(self, problem: SmallLinearProblem, device: Device) -> str | None:
        if problem.dtype.itemsize != 2:
            return "multiplies only 16-bit types"
        return super().refusal(problem, device)

    def configs(self, problem: SmallLinearProblem, device: Device) -> Sequence[LinearTiling]:
        return (LinearTiling(256, 3 if device.is_nvidia else 1),)  # only NVIDIA's chips prefetch

    def launch(self, problem: SmallLinearProblem, config: LinearTiling, launches: Launches) -> None:
        (samples, channels), filters, is_forward = problem.x.shape[:2], problem.filters, problem.direction == FORWARD
        terms, columns = (channels, filters) if is_forward else (filters, channels)
        tile = Tile(16, 16, config.step, _WARPS)
        if terms <= _SHORT_SUM:
            tile = _SHORT_TILE._replace(STEP=max(16, power_of_two_above(terms)))
        tiles, overlaps = _count(tile, samples, columns), supports_pdl(launches.device)
        wide = is_wide(*(reach for spec in problem.inputs + problem.outputs for reach in (spec.span, spec.numel)))
        views = {"x_view": problem.x, "w_view": problem.inputs[1], "y_view": problem.y}
        constants = {"tile": Tile._make(map(Fixed, tile)), "USE_PDL": overlaps, "INDEX_64": wide}
        kernel, tensors = small_linear, ["x", "weight", "bias", "y", "z", "w"]
        if not is_forward:
            kernel, tensors = small_linear_gradients, ["x", "w", "z", "dy", "dx", "dweight", "dbias"]
            views |= {"dy_view": problem.gradient, "dx_view": problem.outputs[0]}
            constants |= {"dx_tiles": tiles, "weight_tile": Tile._make(map(Fixed, _SHORT_TILE))}
            tiles += _count(_SHORT_TILE, filters, channels)
        launches.launch(
            kernel,
            tiles,
            tensors,
            {name: _matrix(spec) for name, spec in views.items()}
            | constants
            | {"activation": kind(problem.activation)},
            wide=wide,
            warps=_WARPS,
            stages=config.stages if terms > _SHORT_SUM else 1,
            overlaps=overlaps,
        )


SOLVERS = (
    DirectSmallLinear("small_linear.direct.fwd", FORWARD),
    DirectSmallLinear("small_linear.direct.bwd", BACKWARD),
)
