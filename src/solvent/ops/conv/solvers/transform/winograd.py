"""Winograd's F(2x2, 3x3) and F(4x4, 3x3): 16 or 36 products for a tile, in place of 36 or 144."""

from __future__ import annotations

import functools
import math
import struct
from typing import NamedTuple

import torch

from solvent.core.invoker import Plan
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.common.chunks import Chunking
from solvent.ops.conv.solvers.tiles import kernel_refusal
from solvent.ops.conv.solvers.transform.base import Transform, depth_and_rows
from solvent.ops.conv.solvers.transform.schedule import LARGE
from solvent.ops.conv.solvers.transform.solver import TransformSolver
from solvent.ops.conv.solvers.transform.tiling import tile_axis
from solvent.ops.conv.solvers.transform.winograd_launches import ROOMY, WinogradMatrices, kernel_plan, tiles_per_chunk
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype

_TAPS = 3
# Numerator and denominator, by results a tile. With 1/2 in place of the usual 2, F(4x4) has a third of the gain.
_POINTS = {2: ((0, 1), (1, 1), (-1, 1), (1, 0)), 4: ((0, 1), (1, 1), (-1, 1), (1, 2), (-2, 1), (1, 0))}
_MIN_CHANNELS = 16
_NUMBERS = 88  # the most that a table has, in whole 64-bit words


class _PointCoefficients(NamedTuple):
    """One point's part of the three matrices, in integers. Its filter is divided by `divisor`."""

    source: list[int]
    filter: list[int]
    result: list[int]
    divisor: int


@functools.cache
def _table(size: int) -> list[_PointCoefficients]:
    """Toom and Cook's construction: filters and results are evaluated at the points, sources meet Lagrange's basis."""
    rows = []
    for p, q in _POINTS[size]:
        basis, divisor = [1], 1
        for other_p, other_q in (point for point in _POINTS[size] if point != (p, q)):
            basis = [other_q * lower - other_p * same for lower, same in zip([0, *basis], [*basis, 0], strict=True)]
            divisor *= other_q * p - other_p * q
        taps, results = ([p**i * q ** (count - 1 - i) for i in range(count)] for count in (_TAPS, size))
        rows.append(_PointCoefficients(basis, taps, results, divisor))
    return rows


def _rows(size: int, direction: str) -> list[_PointCoefficients]:
    """The table for a direction. Dgrad reverses the taps."""
    return [row._replace(filter=row.filter[::-1]) if direction == BACKWARD_DATA else row for row in _table(size)]


def gain(size: int, direction: str) -> float:
    """The size of the terms that a result of one tile adds up, for factors of size 1, as a root of summed squares."""

    def square(row: _PointCoefficients, i: int) -> float:
        factor, back = (row.result, row.filter) if direction == BACKWARD_WEIGHTS else (row.filter, row.result)
        return (back[i] * math.hypot(*factor) * math.hypot(*row.source) / row.divisor) ** 2

    # Each of the two axes contributes the root of this.
    return max(
        sum(square(row, i) for row in _table(size)) for i in range(_TAPS if direction == BACKWARD_WEIGHTS else size)
    )


class _MatrixTensors(NamedTuple):
    """The three matrices, as tensors."""

    source: torch.Tensor
    filter: torch.Tensor
    result: torch.Tensor


class _WinogradTransform(Transform):
    channels_inner = True
    element_flops = 120
    constant_bytes = _NUMBERS * (8 + 1)

    def __init__(self, problem: ConvProblem, size: int) -> None:
        self._size, self._length = size, size + _TAPS - 1
        tile_axes = [tile_axis(problem, axis, self._length) for axis in range(2)]
        super().__init__(problem, tile_axes, self._length**2, acc_dtype(problem.dtype))
        rows = _rows(size, problem.direction)
        numbers = [n for row in rows for n in (*row.source, *row.filter, *row.result, row.divisor)]
        self._count = len(numbers)
        packed = struct.pack(f"{self._count}b{-self._count % 8}x", *numbers)
        self._words = [word for (word,) in struct.iter_unpack("q", packed)]

    def constants(self, scratch: torch.Tensor) -> _MatrixTensors:
        """Builds the matrices with `fill_`, eight numbers at a time: a graph cannot capture a copy from the host."""
        for target, word in zip(scratch[:_NUMBERS].view(torch.int64), self._words, strict=False):
            target.fill_(word)
        table = scratch[_NUMBERS:].view(self.dtype)[: self._count].copy_(scratch[: self._count].view(torch.int8))
        source, taps, result, divisor = table.view(self._length, -1).split([self._length, _TAPS, self._size, 1], 1)
        return _MatrixTensors(source, taps.div_(divisor), result)

    def sources(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: _MatrixTensors) -> None:
        _transform(constants.source, tiles, out, spare)

    def filters(self, w: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: _MatrixTensors) -> None:
        _transform(constants.filter, w, out, spare)

    def gradients(self, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor, constants: _MatrixTensors) -> None:
        _transform(constants.result, tiles, out, spare)

    def results(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: _MatrixTensors) -> torch.Tensor:
        return _inverse(constants.result, spectrum, spare)

    def weights(self, spectrum: torch.Tensor, spare: torch.Tensor, constants: _MatrixTensors) -> torch.Tensor:
        return _inverse(constants.filter, spectrum, spare)


def _as_tiles(spectrum: torch.Tensor, side: int) -> torch.Tensor:
    """The spectrum's first points as square tiles."""
    return spectrum[: side * side].view(side, side, *spectrum.shape[1:]).movedim((0, 1), (-2, -1))


def _transform(matrix: torch.Tensor, tiles: torch.Tensor, out: torch.Tensor, spare: torch.Tensor) -> None:
    _as_tiles(out, matrix.shape[1]).copy_(tiles)
    _on_both_axes(matrix, out, spare)


def _inverse(matrix: torch.Tensor, spectrum: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    _on_both_axes(matrix.T, spectrum, spare)
    return _as_tiles(spectrum, matrix.shape[1])


def _on_both_axes(matrix: torch.Tensor, spectrum: torch.Tensor, spare: torch.Tensor) -> None:
    """Replaces each tile t, at the start of the spectrum, by matrix t matrix^T."""
    (after, before), flat = matrix.shape, spectrum.view(len(spectrum), -1)
    half = spare[: after * before * flat.shape[1]].view(after, -1)
    torch.mm(matrix, flat[: before * before].view(before, -1), out=half)
    target = flat[: after * after].view(after, after, -1)
    torch.bmm(matrix.expand(after, -1, -1), half.view(after, before, -1), out=target)


class Winograd(TransformSolver):
    """Winograd convolution. A tile size is a solver of its own, not a config, because it decides the error."""

    def __init__(self, id: str, direction: str, size: int) -> None:
        super().__init__(id, direction)
        self._size = size

    def transform(self, problem: ConvProblem) -> Transform:
        return _WinogradTransform(problem, self._size)

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.filter != (_TAPS, _TAPS) or max(*problem.stride, *problem.dilation) > 1:
            return "needs a 3x3 filter with stride 1 and no dilation"
        if min(depth_and_rows(problem)) < _MIN_CHANNELS:
            return f"needs {_MIN_CHANNELS} input and output channels in a group, to repay its transforms"
        return super().refusal(problem, device)

    def uses_kernels(self, problem: ConvProblem, device: Device) -> bool:
        """Whether kernels apply. They transform all filters at once; only the composition takes a block at a time."""
        return not kernel_refusal(problem.dtype, device) and tiles_per_chunk(self.transform(problem), ROOMY) > 0

    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        if not self.uses_kernels(problem, device):
            return super().configs(problem, device)
        transform = self.transform(problem)
        return [ROOMY, LARGE] if tiles_per_chunk(transform, LARGE) < tiles_per_chunk(transform, ROOMY) else [ROOMY]

    def search_space(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return [] if self.uses_kernels(problem, device) else super().search_space(problem, device)

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        if not self.uses_kernels(problem, device):
            return super().plan(problem, device, config)
        rows = _rows(self._size, problem.direction)
        taps = [[tap / row.divisor for tap in row.filter] for row in rows]
        matrices = WinogradMatrices([row.source for row in rows], taps, [row.result for row in rows])
        return kernel_plan(self.transform(problem), matrices, device, config)

    def error_allowance(self, problem: ConvProblem) -> float:
        """Eight deviations of a random walk with a step for each rounding, at the size of the transformed terms."""
        if problem.direction == BACKWARD_WEIGHTS:
            terms, direct_terms = math.prod(self.transform(problem).tiles), problem.y.numel // problem.y.shape[1]
        else:
            terms = depth_and_rows(problem)[0]
            direct_terms = terms * problem.taps
        roundings = terms + 6 * (self._size + _TAPS - 1)  # three transforms, along two axes
        unit = torch.finfo(acc_dtype(problem.dtype)).eps / 2
        return 8 * unit * math.sqrt(roundings) * gain(self._size, problem.direction) * math.sqrt(terms / direct_terms)


SOLVERS = (
    Winograd("conv.winograd.f2_fwd", FORWARD, 2),
    Winograd("conv.winograd.f2_bwd", BACKWARD_DATA, 2),
    Winograd("conv.winograd.f2_wrw", BACKWARD_WEIGHTS, 2),
    Winograd("conv.winograd.f4_fwd", FORWARD, 4),
    Winograd("conv.winograd.f4_bwd", BACKWARD_DATA, 4),
    Winograd("conv.winograd.f4_wrw", BACKWARD_WEIGHTS, 4),
)
