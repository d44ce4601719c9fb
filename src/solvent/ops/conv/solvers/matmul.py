"""Convolutions whose windows do not overlap, as plain GEMMs on the weights in place.

The 1x1 solvers use x in place too. The patch solvers, for filters no larger than their stride, move x through one copy
that puts each window in a row.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import Shape, TensorSpec, dense_strides
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.common.chunks import (
    BLAS_LIMIT,
    Box,
    Chunking,
    arrange,
    boxes,
    chunkings,
    fill_with_bias,
    gemm,
    largest_box,
)
from solvent.ops.conv.solvers.epilogue import FoldedEpilogue, by_channel, epilogue_into, unpacker
from solvent.ops.conv.solvers.operands import is_pointwise, merged_axes, pixel_count
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import library_precision


class _Slice(NamedTuple):
    """Part of a tensor, worked out once because each step of slicing costs microseconds."""

    shape: Shape
    strides: Shape
    offset: int = 0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


class _BoxOperands(NamedTuple):
    """The matrices of one box of pixels: (pixels, columns), or one such for each image."""

    x: _Slice  # in x itself, or in the staging buffer
    y: _Slice
    w: _Slice  # (output channels, terms)
    w_transposed: _Slice
    windows: _Slice  # (channels, *taps, images, *pixels) of x
    staged: _Slice  # the same, in the staging buffer


class _GemmOperands:
    """Sees x as pixels by terms, y as pixels by channels, and w as channels by terms."""

    def __init__(self, problem: ConvProblem, patches: bool) -> None:
        self._problem, self._patches = problem, patches
        self.terms = problem.w.numel // problem.w.shape[0]
        # Pixels at one stride across the whole batch make one matrix; else each image is one.
        self.single = all(not merged_axes(spec)[0] for spec in (problem.y, *[problem.x] * (not patches)))
        self.piece = functools.lru_cache(64)(self._piece)

    def _piece(self, box: Box) -> _BoxOperands:
        problem, terms = self._problem, self.terms
        x, w, y = problem.x, problem.w, problem.y
        starts, lengths = zip(*box, strict=True)
        steps = (x.strides[0], *map(operator.mul, x.strides[2:], problem.stride))
        windows = _Slice((*w.shape[1:], *lengths), (*x.strides[1:], *steps), sum(map(operator.mul, starts, steps)))

        taps, (image, *pixel) = range(1, problem.rank + 1), range(problem.rank + 1, 2 * problem.rank + 2)
        row = (0, *taps) if w.is_channels_first else (*taps, 0)  # a row holds its terms in w's order
        pixels = math.prod(lengths[1:])
        # A copy runs fastest when it keeps the source's innermost dimension.
        if problem.taps == 1 and x.is_channels_first and not self.single:
            order, staged_rows = (image, *row, *pixel), (terms * pixels, 1, pixels)
        else:
            order, staged_rows = (image, *pixel, *row), (terms * pixels, terms, 1)

        def rows(strides: Shape, columns: int, offset: int) -> _Slice:
            if self.single:
                return _Slice((lengths[0] * pixels, columns), strides[1:], offset)
            return _Slice((lengths[0], pixels, columns), strides, offset)

        def in_place(spec: TensorSpec) -> _Slice:
            axes, batch_stride = merged_axes(spec)
            strides = (spec.strides[0], axes[0][1] if axes else batch_stride, spec.strides[1])
            return rows(strides, spec.shape[1], sum(map(operator.mul, starts, (spec.strides[0], *spec.strides[2:]))))

        batch = () if self.single else lengths[:1]
        return _BoxOperands(
            rows(staged_rows, terms, 0) if self._patches else in_place(x),
            in_place(y),
            _Slice((*batch, w.shape[0], terms), (*(0,) * len(batch), terms, 1)),
            _Slice((*batch, terms, w.shape[0]), (*(0,) * len(batch), 1, terms)),
            windows,
            _Slice(windows.shape, dense_strides(windows.shape, order)),
        )


class PlainGemm(Solver[ConvProblem]):
    def __init__(self, id: str, direction: str, patches: bool) -> None:
        super().__init__(id, direction)
        self._patches = patches

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if not self._patches and not is_pointwise(problem):
            return "needs a 1x1 filter with stride 1 and no padding"
        if self._patches and (is_pointwise(problem) or not _has_patches(problem)):
            return "needs a stride no smaller than the filter, above 1, without padding or dilation"
        if problem.groups > 1:
            return "needs one group"
        if not (problem.w.is_packed and problem.y.is_packed and (self._patches or problem.x.is_packed)):
            return "needs packed tensors, channels first or last"
        if problem.residual and problem.residual.strides != problem.outputs[0].strides:
            return "needs a residual in the output's layout"
        if problem.is_fused and problem.direction == BACKWARD_DATA and not _covers(problem):
            return "fuses only where the windows cover the output"
        if problem.dtype.itemsize == 2 and not device.is_gpu:
            return "needs fp32 or fp64 on this device"
        if max(pixel_count(problem.y), problem.w.numel, *problem.x.strides[:1], problem.y.strides[0]) >= BLAS_LIMIT:
            return "is too large for BLAS's 32-bit sizes"
        return None

    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return chunkings(device, lambda config: self.workspace_bytes(problem, device, config))

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.3

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        patches, direction, w = self._patches, problem.direction, problem.w
        sizes, matrices = (problem.y.shape[0], *problem.y.shape[2:]), _GemmOperands(problem, patches)
        acc_type = acc_dtype(problem.dtype)
        partial_per_image = direction == BACKWARD_WEIGHTS and not matrices.single

        # With an epilogue, a 16-bit result waits in fp32: in the staging buffer, if it passes through that.
        unpack, has_epilogue = unpacker(problem), bool(problem.bias) or problem.is_fused
        scatters = patches and direction == BACKWARD_DATA
        staged_type = acc_type if has_epilogue and scatters else w.dtype
        widens = has_epilogue and acc_type != w.dtype and not scatters
        wide_columns = problem.outputs[0].shape[1] * widens

        def cost(box: Sequence[int]) -> int:
            partials = (box[0] - 1) * w.numel * acc_type.itemsize * partial_per_image
            row = matrices.terms * staged_type.itemsize * patches + wide_columns * acc_type.itemsize
            return math.prod(box) * row + partials

        box_shape = largest_box(sizes, cost, config.bytes)
        has_partials = direction == BACKWARD_WEIGHTS and (partial_per_image or box_shape != sizes)
        layout = Workspace()
        staging = layout.reserve(staged_type, math.prod(box_shape) * matrices.terms * patches)
        wide = layout.reserve(acc_type, math.prod(box_shape) * wide_columns)
        partials = layout.reserve(acc_type, (box_shape[0] if partial_per_image else 1) * w.numel * has_partials)
        total = layout.reserve(acc_type, w.numel * has_partials)
        precision = library_precision("matmul", device, w.dtype, problem.tf32)
        covered = _covers(problem)

        def read(x: torch.Tensor, piece: _BoxOperands, workspace: torch.Tensor) -> torch.Tensor:
            if patches:
                x = piece.staged.of(staging.of(workspace)).copy_(piece.windows.of(x))
            return piece.x.of(x)

        def finish(out: torch.Tensor, acc: torch.Tensor, view: _Slice, terms: FoldedEpilogue) -> None:
            """Applies the epilogue. `view` says which part of the output `out` is."""
            if terms.residual is not None:
                terms = terms._replace(residual=view.of(terms.residual))
            epilogue_into(out, acc, terms, problem.activation)

        def write(
            a: torch.Tensor,
            b: torch.Tensor,
            view: _Slice,
            target: torch.Tensor,
            terms: FoldedEpilogue,
            workspace: torch.Tensor,
        ) -> None:
            acc = out = view.of(target)
            if widens:
                order = (*range(out.dim() - 2), -2, -1) if out.stride(-1) == 1 else (*range(out.dim() - 2), -1, -2)
                acc = arrange(wide.of(workspace), out.shape, order)
            with precision:
                gemm(a, b, acc)
            if has_epilogue and not scatters:
                finish(out, acc, view, terms)

        def forward(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            x, weights, terms = inputs[0], inputs[1], unpack(inputs)
            for piece in map(matrices.piece, boxes(sizes, box_shape)):
                rows = read(x, piece, workspace)
                write(rows, piece.w_transposed.of(weights), piece.y, outputs[0], terms, workspace)

        def backward_data(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            gradient, weights, terms, x = inputs[0], inputs[1], unpack(inputs), outputs[0]
            if not covered:
                fill_with_bias(x, terms.bias)
            for piece in map(matrices.piece, boxes(sizes, box_shape)):
                factors = piece.y.of(gradient), piece.w.of(weights)
                if patches:
                    staged = staging.of(workspace)
                    write(*factors, piece.x, staged, terms, workspace)
                    shift, gain = by_channel(
                        terms.bias, terms.alpha, lambda vector: vector.view(-1, *(1,) * (2 * problem.rank + 1))
                    )
                    finish(
                        piece.windows.of(x),
                        piece.staged.of(staged),
                        piece.windows,
                        terms._replace(bias=shift, alpha=gain),
                    )
                else:
                    write(*factors, piece.x, x, terms, workspace)

        def backward_weights(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            (x, gradient), out = inputs, outputs[0].as_strided((w.shape[0], matrices.terms), (matrices.terms, 1))
            acc = partials.of(workspace).view(-1, *out.shape) if has_partials else out
            for i, piece in enumerate(map(matrices.piece, boxes(sizes, box_shape))):
                rows = read(x, piece, workspace)
                target = acc[: len(rows)] if partial_per_image else acc[0] if has_partials else out
                with precision:
                    gemm(piece.y.of(gradient).mT, rows, target, accumulate=i > 0)
            if has_partials:
                out.copy_(torch.sum(acc, 0, out=total.of(workspace).view(out.shape)))

        runs = {FORWARD: forward, BACKWARD_DATA: backward_data, BACKWARD_WEIGHTS: backward_weights}
        return Plan(runs[direction], layout.size)


def _covers(problem: ConvProblem) -> bool:
    """Whether every position of x lies in a window."""
    return all(p * r == h for p, r, h in zip(problem.y.shape[2:], problem.filter, problem.x.shape[2:], strict=True))


def _has_patches(problem: ConvProblem) -> bool:
    """Whether the windows lie inside x without overlapping. A single window needs no stride."""
    return all(
        padding == 0
        and (dilation == 1 or taps == 1)
        and (taps <= stride or count == 1)
        and (count - 1) * stride + taps <= size
        for (taps, stride, padding, dilation), size, count in zip(
            problem.axes, problem.x.shape[2:], problem.y.shape[2:], strict=True
        )
    )


SOLVERS = (
    PlainGemm("conv.gemm.1x1_fwd", FORWARD, patches=False),
    PlainGemm("conv.gemm.1x1_bwd", BACKWARD_DATA, patches=False),
    PlainGemm("conv.gemm.1x1_wrw", BACKWARD_WEIGHTS, patches=False),
    PlainGemm("conv.gemm.patch_fwd", FORWARD, patches=True),
    PlainGemm("conv.gemm.patch_bwd", BACKWARD_DATA, patches=True),
    PlainGemm("conv.gemm.patch_wrw", BACKWARD_WEIGHTS, patches=True),
)
