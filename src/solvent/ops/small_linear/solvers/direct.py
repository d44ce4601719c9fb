"""The small linear layer in one launch for each direction, with its casts, its bias and its activation.

GEMM mapping. Forward, M = samples, N = filters and K = channels. Backward, the first programs compute dx, with
M = samples, N = channels and K = filters. The others compute the weight's gradient, with M = filters, N = channels and
K = samples, and the bias gradient on the way. A program takes one small square tile, so that many SMs share the work.

Warps. Each takes a slice of K, and their sums are added at the end. Triton allocates the shared memory, for that and
for the MMA's operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

_SHORT_SUM, _SIDE, _LONG_SUM_SIDE = 128, 32, 16
"""A sum of more terms than the first gets the smaller tile."""


class Matrix(NamedTuple):
    rows: Integer
    columns: Integer
    row_stride: Integer
    column_stride: Integer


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
def _tile(number: tl.tensor, matrix: Matrix, SIDE: tl.constexpr) -> tl.tuple:
    """The rows and the columns of a matrix's tile, shaped [1, SIDE, 1] and [1, 1, SIDE]."""
    across = tl.cdiv(matrix.columns, SIDE)
    rows, columns = number // across * SIDE + tl.arange(0, SIDE), number % across * SIDE + tl.arange(0, SIDE)
    return rows[None, :, None], columns[None, None, :]


@jit
def _terms(start: tl.tensor, STEP: tl.constexpr, WARPS: tl.constexpr) -> tl.tuple:
    """One step's indices along K, with a slice for each warp: for the left operand, and for the right one."""
    terms = start + tl.arange(0, WARPS)[:, None] * (STEP // WARPS) + tl.arange(0, STEP // WARPS)[None, :]
    return terms[:, None, :], terms[:, :, None]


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
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    number = program_index(INDEX_64)
    samples, filters = _tile(number, y_view, SIDE)
    acc = tl.zeros((WARPS, SIDE, SIDE), tl.float32)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    shift = 0.0 if bias is None else tl.load(bias + filters, filters < y_view.columns, 0.0).to(x.dtype.element_ty)
    for start in range(0, x_view.columns, STEP):
        across, down = _terms(start, STEP, WARPS)
        right = _load(weight, w_view, filters, down).to(x.dtype.element_ty)
        _store(w, w_view, filters, down, right, number < tl.cdiv(y_view.columns, SIDE))
        acc = tl.dot(_load(x, x_view, samples, across), right, acc)
    total = tl.sum(acc, 0, keep_dims=True) + shift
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
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    WEIGHT_SIDE: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
    INDEX_64: tl.constexpr,
) -> None:
    number = program_index(INDEX_64)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    if number < dx_tiles:
        samples, channels = _tile(number, dx_view, SIDE)
        acc = tl.zeros((WARPS, SIDE, SIDE), tl.float32)
        for start in range(0, y_view.columns, STEP):
            across, down = _terms(start, STEP, WARPS)
            dz = _before_activation(dy, z, (dy_view, y_view), samples, across, activation)
            acc = tl.dot(dz, _load(w, w_view, down, channels), acc)
        _store(dx, dx_view, samples, channels, tl.sum(acc, 0, keep_dims=True), True)
    else:
        rows, columns = _tile(number - dx_tiles, w_view, WEIGHT_SIDE)
        total = tl.zeros((WARPS, WEIGHT_SIDE, WEIGHT_SIDE), tl.float32)
        sums = total
        for first in tl.range(0, x_view.rows, 16 * WARPS, num_stages=1):
            along, below = _terms(first, 16 * WARPS, WARPS)
            left = _before_activation(dy, z, (dy_view, y_view), along, rows, activation)
            total = tl.dot(left, _load(x, x_view, below, columns), total)
            sums = tl.dot(left, tl.full((WARPS, 16, WEIGHT_SIDE), 1, tl.float32).to(left.dtype), sums)
        _store(dweight, w_view, rows, columns, tl.sum(total, 0, keep_dims=True), True)
        if dbias is not None:
            bias = tl.sum(sums, 0, keep_dims=True).to(dbias.dtype.element_ty)
            tl.store(dbias + (rows + columns), bias, (rows < w_view.rows) & (columns == 0))


@dataclass(frozen=True)
class LinearTiling(Config):
    step: int
    """The terms of K in one step of a long sum."""
    warps: int
    stages: int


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
        if not device.is_nvidia:  # there is no prefetching, and less shared memory
            return (LinearTiling(256, 4, 1),)
        return LinearTiling(256, 4, 3), LinearTiling(512, 4, 3), LinearTiling(512, 8, 3)

    def launch(self, problem: SmallLinearProblem, config: LinearTiling, launches: Launches) -> None:
        (samples, channels), filters, is_forward = problem.x.shape[:2], problem.filters, problem.direction == FORWARD
        terms, columns = (channels, filters) if is_forward else (filters, channels)
        step, side, warps = config.step, _LONG_SUM_SIDE, config.warps
        if terms <= _SHORT_SUM:
            step, side, warps = max(64, power_of_two_above(terms)), _SIDE, 4
        tiles, overlaps = ceil_div(samples, side) * ceil_div(columns, side), supports_pdl(launches.device)
        wide = is_wide(*(reach for spec in problem.inputs + problem.outputs for reach in (spec.span, spec.numel)))
        views = {"x_view": problem.x, "w_view": problem.inputs[1], "y_view": problem.y}
        constants = {"SIDE": side, "STEP": step, "WARPS": warps, "USE_PDL": overlaps, "INDEX_64": wide}
        kernel, tensors = small_linear, ["x", "weight", "bias", "y", "z", "w"]
        if not is_forward:
            kernel, tensors = small_linear_gradients, ["x", "w", "z", "dy", "dx", "dweight", "dbias"]
            views |= {"dy_view": problem.gradient, "dx_view": problem.outputs[0]}
            constants |= {"dx_tiles": tiles, "WEIGHT_SIDE": _SIDE}
            tiles += ceil_div(filters, _SIDE) * ceil_div(channels, _SIDE)
        launches.launch(
            kernel,
            tiles,
            tensors,
            {name: _matrix(spec) for name, spec in views.items()}
            | constants
            | {"activation": kind(problem.activation)},
            wide=wide,
            warps=warps,
            stages=config.stages if terms > step else 1,
            overlaps=overlaps,
        )


SOLVERS = (
    DirectSmallLinear("small_linear.direct.fwd", FORWARD),
    DirectSmallLinear("small_linear.direct.bwd", BACKWARD),
)
