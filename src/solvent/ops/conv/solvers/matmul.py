"""Convolutions whose windows do not overlap, as plain matrix products on the weights in place.

The 1x1 solvers use x in place too. The patch solvers, for filters no larger than their stride,
move x through one copy that puts each window in a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.chunks import (
    BLAS_LIMIT,
    Box,
    Chunking,
    arrange,
    boxes,
    chunkings,
    crop,
    largest_box,
    product,
    sum_type,
)
from solvent.ops.conv.solvers.operands import is_pointwise, merged_axes, pixel_count
from solvent.runtime.device import Device
from solvent.runtime.precision import library_precision


def _is_packed(spec: TensorSpec) -> bool:
    return spec.is_channels_first or spec.is_channels_last


def _rows(tensor: torch.Tensor, one_matrix: bool) -> torch.Tensor:
    """A view as (images, pixels, channels), or with all images in one matrix."""
    return tensor.movedim(1, -1).view(1 if one_matrix else len(tensor), -1, tensor.shape[1])


class MatrixProduct(Solver[ConvProblem]):
    def __init__(self, id: str, direction: str, patches: bool) -> None:  # noqa: A002
        super().__init__(id, direction)
        self._patches = patches

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if not self._patches and not is_pointwise(problem):
            return "needs a 1x1 filter with stride 1 and no padding"
        if self._patches and (is_pointwise(problem) or not _has_patches(problem)):
            return "needs a stride no smaller than the filter, above 1, without padding or dilation"
        if problem.groups > 1:
            return "needs one group"
        if not all(map(_is_packed, (problem.w, problem.y, *[problem.x] * (not self._patches)))):
            return "needs packed tensors, channels first or last"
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
        sizes, terms = (problem.y.shape[0], *problem.y.shape[2:]), w.numel // w.shape[0]
        # Pixels at one stride across the whole batch make one matrix; else each image is one.
        one_matrix = all(not merged_axes(spec)[0] for spec in (problem.y, *[problem.x] * (not patches)))
        sums_type = sum_type(problem.dtype)
        parts_per_image = direction == BACKWARD_WEIGHTS and not one_matrix

        def cost(box: Sequence[int]) -> int:
            parts = (box[0] - 1) * w.numel * sums_type.itemsize * parts_per_image
            return math.prod(box) * terms * w.dtype.itemsize * patches + parts

        box_shape = largest_box(sizes, cost, config.bytes)
        in_parts = direction == BACKWARD_WEIGHTS and (parts_per_image or box_shape != sizes)
        part_count = box_shape[0] if parts_per_image else 1
        layout = Workspace()
        staging = layout.reserve(w.dtype, math.prod(box_shape) * terms * patches)
        parts = layout.reserve(sums_type, part_count * w.numel * in_parts)
        total = layout.reserve(sums_type, w.numel * in_parts)
        precision = library_precision("matmul", device, w.dtype, problem.tf32)
        spatial = range(problem.rank)
        # A row holds channels and taps in the order that w does.
        term_order = (0, *(1 + a for a in spatial)) if w.is_channels_first else (*(1 + a for a in spatial), 0)
        pixel_order = range(problem.rank + 1, 2 * problem.rank + 2)
        # Copies run fastest when they keep the source's innermost dimension.
        pixels_inner = problem.taps == 1 and problem.x.is_channels_first and not one_matrix
        order = (pixel_order[0], *term_order, *pixel_order[1:]) if pixels_inner else (*pixel_order, *term_order)
        covered = all(p * r == h for p, r, h in zip(sizes[1:], problem.filter, problem.x.shape[2:], strict=True))

        def windows(x: torch.Tensor, box: Box) -> torch.Tensor:
            """(channels, *taps, images, *pixels) of one box."""
            image, channel, *strides = x.stride()
            steps = [image, *(stride * step for stride, step in zip(strides, problem.stride, strict=True))]
            offset = sum(start * step for (start, _), step in zip(box, steps, strict=True))
            shape = (*w.shape[1:], *(length for _, length in box))
            return x.as_strided(shape, (channel, *strides, *steps), x.storage_offset() + offset)

        def x_rows(x: torch.Tensor, box: Box, workspace: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            """The box's windows as rows, and the same memory shaped like `windows` if it is a copy."""
            if not patches:
                return _rows(crop(x, box), one_matrix), None
            staged = arrange(staging.of(workspace), (*w.shape[1:], *(length for _, length in box)), order)
            return staged.permute(*pixel_order, *term_order).view(1 if one_matrix else box[0][1], -1, terms), staged

        def matrix(weights: torch.Tensor, count: int) -> torch.Tensor:
            return weights.as_strided((count, w.shape[0], terms), (0, terms, 1))

        def forward(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            x, weights, *bias = inputs
            for box in boxes(sizes, box_shape):
                (rows, staged), out = x_rows(x, box, workspace), _rows(crop(outputs[0], box), one_matrix)
                if staged is not None:
                    staged.copy_(windows(x, box))
                if bias:
                    out.copy_(bias[0])
                with precision:
                    product(rows, matrix(weights, len(rows)).mT, out, accumulate=bool(bias))

        def backward_data(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            (gradient, weights, *bias), x = inputs, outputs[0]
            if not covered:
                x.copy_(bias[0].view(-1, *(1,) * problem.rank)) if bias else x.zero_()
            for box in boxes(sizes, box_shape):
                rows, staged = x_rows(x, box, workspace)
                if bias and staged is not None:
                    staged.movedim(0, -1).copy_(bias[0])
                elif bias:
                    rows.copy_(bias[0])
                with precision:
                    product(_rows(crop(gradient, box), one_matrix), matrix(weights, len(rows)), rows, bool(bias))
                if staged is not None:
                    windows(x, box).copy_(staged)

        def backward_weights(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            (x, gradient), out = inputs, matrix(outputs[0], 1)
            sums = parts.of(workspace).view(-1, *out.shape[1:]) if in_parts else out
            for i, box in enumerate(boxes(sizes, box_shape)):
                rows, staged = x_rows(x, box, workspace)
                if staged is not None:
                    staged.copy_(windows(x, box))
                with precision:
                    product(_rows(crop(gradient, box), one_matrix).mT, rows, sums[: len(rows)], accumulate=i > 0)
            if in_parts:
                out.copy_(torch.sum(sums, 0, out=total.of(workspace).view(out.shape[1:])))

        runs = {FORWARD: forward, BACKWARD_DATA: backward_data, BACKWARD_WEIGHTS: backward_weights}
        return Plan(runs[direction], layout.size)


def _has_patches(problem: ConvProblem) -> bool:
    """Whether the windows lie inside x without overlapping. A single window needs no stride."""
    return all(
        padding == 0 and (dilation == 1 or taps == 1) and (taps <= stride or count == 1) and (count - 1) * stride + taps <= size
        for (taps, stride, padding, dilation), size, count in zip(problem.axes, problem.x.shape[2:], problem.y.shape[2:], strict=True)
    )


SOLVERS = (
    MatrixProduct("conv.gemm.1x1_fwd", FORWARD, patches=False),
    MatrixProduct("conv.gemm.1x1_bwd", BACKWARD_DATA, patches=False),
    MatrixProduct("conv.gemm.1x1_wrw", BACKWARD_WEIGHTS, patches=False),
    MatrixProduct("conv.gemm.patch_fwd", FORWARD, patches=True),
    MatrixProduct("conv.gemm.patch_bwd", BACKWARD_DATA, patches=True),
    MatrixProduct("conv.gemm.patch_wrw", BACKWARD_WEIGHTS, patches=True),
)
