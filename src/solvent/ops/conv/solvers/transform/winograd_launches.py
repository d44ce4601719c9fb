"""Plans Winograd's transforms as kernels, around one batched GEMM for each chunk of tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.invoker import Plan, Tensors
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import ALIGNMENT
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.chunks import Chunking, arrange, gemm
from solvent.ops.conv.solvers.epilogue import (
    epilogue_arguments,
    epilogue_names,
)
from solvent.ops.conv.solvers.transform.base import Transform
from solvent.ops.conv.solvers.transform.tiling import TileAxis
from solvent.ops.conv.solvers.transform.winograd_kernels import Lanes, Strides, winograd_inverse, winograd_transform
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Fixed, Multiple
from solvent.runtime.precision import library_precision

Matrix = Sequence[Sequence[float]]

ROOMY = Chunking(2**20)
"""Few chunks, as far as the bound on the workspace allows: a large GEMM fills the GPU more evenly."""
_WARPS = 4
_MAX_VALUES = 72  # that a lane holds; more would leave registers for too few warps


class WinogradMatrices(NamedTuple):
    """Winograd's three matrices, each with a row for each point."""

    source: Matrix
    filter: Matrix
    result: Matrix


def tiles_per_chunk(transform: Transform, config: Chunking) -> int:
    """The tiles in a chunk, or 0 if the spectrum of all filters leaves no room for one."""
    problem, spectrum = transform.problem, 4 * transform.points
    room = default_limit(problem) - 3 * ALIGNMENT - spectrum * math.prod(problem.w.shape[:2])  # in three regions
    tile, total = spectrum * (problem.x.shape[1] + problem.y.shape[1]), math.prod(transform.tiles)
    if room < tile:
        return 0
    return ceil_div(total, ceil_div(total, max(1, min(room, config.bytes) // tile)))  # even pieces


class _Operand:
    """A tensor cut into tiles, and the room for a chunk's spectrum. Each filter is an image of one tile."""

    def __init__(
        self,
        launches: Launches,
        problem: ConvProblem,
        name: str,
        tile_axes: Sequence[TileAxis] | None,
        matrix: Matrix,
        tiles: int,
    ) -> None:
        self._launches, self._problem, self._name, self._matrix = launches, problem, name, matrix
        self._spec = spec = (problem.named_inputs | problem.named_outputs)[name]
        self._tile_axes = tile_axes or [TileAxis(taps, taps, taps) for taps in problem.filter]
        self._grouped = 1 if tile_axes else 0  # the dimension that groups divide
        self._channels = spec.shape[1] // problem.groups if tile_axes else spec.shape[1]
        # The spectrum follows the tensor's order, so the GEMM does any transposing, at no cost.
        self._tiles_inner = spec.strides[3 if tile_axes else 0] < spec.strides[1]
        self._points = len(matrix) ** 2
        count = self._points * problem.groups * tiles * self._channels
        self._region = launches.scratch(f"spectrum of {name}", torch.float32, count)

    def spectrum(self, workspace: torch.Tensor, tiles: range) -> torch.Tensor:
        """A matrix of tiles by channels for each point and group."""
        shape = (self._points * self._problem.groups, len(tiles), self._channels)
        return arrange(self._region.of(workspace), shape, (0, 2, 1) if self._tiles_inner else (0, 1, 2))

    def transform_tiles(self, tiles: range) -> None:
        """Adds the launch that transforms these tiles into the spectrum."""
        self._launch(winograd_transform, tiles, self._matrix, self._vector(self._spec), (), {})

    def invert_tiles(self, tiles: range) -> None:
        """Adds the launch that transforms the spectrum back into these tiles, and applies the epilogue."""
        problem, residual = self._problem, self._problem.residual
        vector = min(self._vector(self._spec), self._vector(residual or self._spec))
        arguments = epilogue_arguments(problem) | {
            "residual_strides": self._strides(residual, vector) if residual else Fixed(None),
            "WHOLE_ROWS": self._spec.strides[3] == 1,
        }
        matrix = list(zip(*self._matrix, strict=True))
        self._launch(winograd_inverse, tiles, matrix, vector, [epilogue_names(problem)], arguments)

    def _vector(self, spec: TensorSpec) -> int:
        widest = 4 if 4 * self._points <= _MAX_VALUES else 2
        return 1 if self._tiles_inner else math.gcd(widest, operands.vector_along(spec, 1, self._channels))

    def _strides(self, spec: TensorSpec, vector: int) -> Strides:
        groups, (image, _, row, column) = self._problem.groups, spec.strides
        group = spec.shape[self._grouped] // groups * spec.strides[self._grouped] if groups > 1 else 0
        return Strides(
            Multiple(group, vector),
            Multiple(image, vector),
            operands.channel_stride(spec),
            Multiple(row, vector),
            Fixed(1) if column == 1 else Multiple(column, vector),
        )

    def _launch(
        self, kernel: Any, tiles: range, matrix: Matrix, vector: int, tensors: Sequence[Any], arguments: dict[str, Any]
    ) -> None:
        problem, spec, (down, across) = self._problem, self._spec, self._tile_axes
        vectors = self._channels // vector
        lanes = Lanes(
            total=problem.groups * len(tiles) * vectors,
            first_tile=tiles.start,
            tiles=divisor(len(tiles)),
            vectors=divisor(vectors),
            down=divisor(down.tiles),
            across=divisor(across.tiles),
            height=spec.shape[2],
            width=spec.shape[3],
            top=down.origin,
            left=across.origin,
            hop=Fixed(down.hop),
            tiles_inner=Fixed(self._tiles_inner),
        )
        threads = _WARPS * (64 if self._launches.device.arch.startswith("gfx9") else 32)
        wide = is_wide(operands.max_index(problem), self._region.count)
        self._launches.launch(
            kernel,
            ceil_div(lanes.total, threads),
            (self._name, f"spectrum of {self._name}", *tensors),
            {
                "strides": self._strides(spec, vector),
                "lanes": lanes,
                "matrix": tuple(tuple(Fixed(float(number)) for number in row) for row in matrix),
                "VECTOR": vector,
                "INDEX_64": wide,
                "LANES": threads,
                **arguments,
            },
            wide=wide,
            warps=_WARPS,
        )


def kernel_plan(transform: Transform, matrices: WinogradMatrices, device: Device, config: Chunking) -> Plan:
    problem, launches = transform.problem, Launches(transform.problem, device)
    total, most = math.prod(transform.tiles), tiles_per_chunk(transform, config)
    chunks = [range(first, min(first + most, total)) for first in range(0, total, most)]
    rows = range(problem.w.shape[0] // problem.groups)
    source_name, result_name = ("y", "x") if problem.direction == BACKWARD_DATA else ("x", "y")
    w = _Operand(launches, problem, "w", None, matrices.filter, len(rows))
    source = _Operand(launches, problem, source_name, transform.tile_axes, matrices.source, most)
    result = _Operand(
        launches, problem, result_name, [c.of_results() for c in transform.tile_axes], matrices.result, most
    )

    def fprop_dgrad(tiles: range, workspace: torch.Tensor) -> None:
        filters = w.spectrum(workspace, rows)
        filters = filters.mT if problem.direction == FORWARD else filters
        gemm(source.spectrum(workspace, tiles), filters, result.spectrum(workspace, tiles))

    def wgrad(tiles: range, workspace: torch.Tensor) -> None:
        factors = result.spectrum(workspace, tiles).mT, source.spectrum(workspace, tiles)
        gemm(*factors, w.spectrum(workspace, rows), accumulate=tiles.start > 0)

    if problem.direction == BACKWARD_WEIGHTS:
        for tiles in chunks:
            source.transform_tiles(tiles)
            result.transform_tiles(tiles)
            launches.call(functools.partial(wgrad, tiles))
        w.invert_tiles(rows)
    else:
        w.transform_tiles(rows)
        for tiles in chunks:
            source.transform_tiles(tiles)
            launches.call(functools.partial(fprop_dgrad, tiles))
            result.invert_tiles(tiles)
    # Never TF32: transforming back would multiply its error.
    plan, precision = launches.plan(), library_precision("matmul", device, torch.float32, tf32=False)

    def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
        with precision:
            plan.run(inputs, outputs, workspace)

    return replace(plan, run=run)
