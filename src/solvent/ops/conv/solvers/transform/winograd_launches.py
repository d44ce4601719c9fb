"""Plans Winograd's transforms as kernels, around one batched product for each chunk of tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from solvent.activations.kernels import kind
from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.invoker import Plan, Tensors
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import ALIGNMENT, Region, Workspace
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.chunks import Chunking, arrange, product
from solvent.ops.conv.solvers.epilogue import NO_SCALARS, NO_TENSORS, kernel_terms, scalar_count, term_pointers
from solvent.ops.conv.solvers.transform.base import Transform
from solvent.ops.conv.solvers.transform.tiling import Cut
from solvent.ops.conv.solvers.transform.winograd_kernels import Lanes, Strides, collect_tiles, spread_tiles
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor, is_wide
from solvent.runtime.launch import Fixed, Launch, Multiple, Pointer
from solvent.runtime.precision import library_precision

Matrix = Sequence[Sequence[float]]

ROOMY = Chunking(2**20)
"""Few chunks, as far as the bound on the workspace allows: a large product fills the GPU more evenly."""
_WARPS = 4
_MAX_VALUES = 72  # that a lane holds; more would leave registers for too few warps


class Matrices(NamedTuple):
    """Each has a row for each point."""

    source: Matrix
    filter: Matrix
    result: Matrix


def tiles_a_chunk(transform: Transform, config: Chunking) -> int:
    """It is 0 if the spectrum of all filters leaves no room for a tile."""
    problem, spectrum = transform.problem, 4 * transform.points
    room = default_limit(problem) - 3 * ALIGNMENT - spectrum * math.prod(problem.w.shape[:2])  # in three regions
    tile, total = spectrum * (problem.x.shape[1] + problem.y.shape[1]), math.prod(transform.tiles)
    if room < tile:
        return 0
    return ceil_div(total, ceil_div(total, max(1, min(room, config.bytes) // tile)))  # even pieces


class _TransformLaunch(NamedTuple):
    """A launch, and the layout of the spectrum that it writes or reads."""

    launch: Launch
    region: Region
    shape: tuple[int, int, int]
    order: tuple[int, int, int]

    def spectrum(self, workspace: torch.Tensor) -> torch.Tensor:
        """A matrix of tiles by channels for each point and group."""
        return arrange(self.region.of(workspace), self.shape, self.order)


class _Operand:
    """A tensor cut into tiles, and the room for a chunk's spectrum. Each filter is an image of one tile."""

    def __init__(
        self,
        problem: ConvProblem,
        device: Device,
        spec: TensorSpec,
        cuts: Sequence[Cut] | None,
        matrix: Matrix,
        tiles: int,
        layout: Workspace,
    ) -> None:
        self._problem, self._device, self._spec, self._matrix = problem, device, spec, matrix
        self._cuts = cuts or [Cut(taps, taps, taps) for taps in problem.filter]
        self._grouped = 1 if cuts else 0  # the dimension that groups divide
        self._channels = spec.shape[1] // problem.groups if cuts else spec.shape[1]
        # The spectrum follows the tensor's order, so the product does any transposing, at no cost.
        self._tiles_inner = spec.strides[3 if cuts else 0] < spec.strides[1]
        self._points = len(matrix) ** 2
        self._region = layout.reserve(torch.float32, self._points * problem.groups * tiles * self._channels)

    def spread(self, tiles: range) -> _TransformLaunch:
        """The launch is called with the tensor and the workspace."""
        return self._step(spread_tiles, tiles, self._matrix, self._vector(self._spec), (), {})

    def collect(self, tiles: range) -> _TransformLaunch:
        """The launch is called with the tensor, the workspace, and the epilogue's tensors and scalars."""
        problem, bias, residual = self._problem, self._problem.bias, self._problem.residual
        vector = min(self._vector(self._spec), self._vector(residual or self._spec))
        pointers = term_pointers(problem)
        epilogue = {
            **NO_SCALARS,
            "bias_stride": bias.strides[0] if bias else 0,
            "residual_strides": self._strides(residual, vector) if residual else Fixed(None),
            "activation": kind(problem.activation),
            "SCALED": problem.scaled,
            "WHOLE_ROWS": self._spec.strides[3] == 1,
        }
        return self._step(collect_tiles, tiles, list(zip(*self._matrix, strict=True)), vector, pointers, epilogue)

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

    def _step(
        self,
        kernel: Any,
        tiles: range,
        matrix: Matrix,
        vector: int,
        pointers: Sequence[Pointer | None],
        epilogue: dict[str, Any],
    ) -> _TransformLaunch:
        problem, spec, (down, across) = self._problem, self._spec, self._cuts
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
        threads = _WARPS * (64 if self._device.arch.startswith("gfx9") else 32)
        wide = is_wide(operands.reach(problem), self._region.count)
        launch = Launch(
            kernel,
            self._device,
            ceil_div(lanes.total, threads),
            (operands.pointer(spec), self._region.pointer, *pointers),
            {
                "strides": self._strides(spec, vector),
                "lanes": lanes,
                "matrix": tuple(tuple(Fixed(float(number)) for number in row) for row in matrix),
                "VECTOR": vector,
                "INDEX_64": wide,
                "LANES": threads,
                **epilogue,
            },
            scalars=scalar_count(problem) if epilogue else 0,
            wide=wide,
            warps=_WARPS,
        )
        shape = (self._points * problem.groups, len(tiles), self._channels)
        return _TransformLaunch(launch, self._region, shape, (0, 2, 1) if self._tiles_inner else (0, 1, 2))


def kernel_plan(transform: Transform, matrices: Matrices, device: Device, config: Chunking) -> Plan:
    problem, layout = transform.problem, Workspace()
    is_weights, is_forward = problem.direction == BACKWARD_WEIGHTS, problem.direction == FORWARD
    total, most, rows = (
        math.prod(transform.tiles),
        tiles_a_chunk(transform, config),
        problem.w.shape[0] // problem.groups,
    )
    other = problem.y if is_weights else problem.outputs[0]
    w = _Operand(problem, device, problem.w, None, matrices.filter, rows, layout)
    source = _Operand(problem, device, problem.inputs[0], transform.cuts, matrices.source, most, layout)
    result = _Operand(problem, device, other, [c.of_results() for c in transform.cuts], matrices.result, most, layout)
    filters = (w.collect if is_weights else w.spread)(range(rows))
    chunks = [
        (source.spread(tiles), (result.spread if is_weights else result.collect)(tiles))
        for tiles in (range(first, min(first + most, total)) for first in range(0, total, most))
    ]
    # Never TF32: transforming back would multiply its error.
    precision, pick = library_precision("matmul", device, torch.float32, tf32=False), kernel_terms(problem)

    def data(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
        filters.launch(inputs[1], workspace)
        factor, (terms, scalars) = filters.spectrum(workspace), pick(inputs)
        factor = factor.mT if is_forward else factor
        with precision:
            for sources, results in chunks:
                sources.launch(inputs[0], workspace)
                product(sources.spectrum(workspace), factor, results.spectrum(workspace))
                results.launch(outputs[0], workspace, *terms, *scalars)

    def weights(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
        sums = filters.spectrum(workspace)
        with precision:
            for i, (sources, gradients) in enumerate(chunks):
                sources.launch(inputs[0], workspace)
                gradients.launch(inputs[1], workspace)
                product(gradients.spectrum(workspace).mT, sources.spectrum(workspace), sums, accumulate=i > 0)
        filters.launch(outputs[0], workspace, *NO_TENSORS)

    launches = [filters.launch, *(step.launch for chunk in chunks for step in chunk)]
    return Plan(weights if is_weights else data, layout.size, launches)
