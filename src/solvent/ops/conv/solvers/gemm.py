"""Convolution as im2col and a BLAS product, a chunk of pixels at a time. It takes every problem."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import sum_type
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.chunks import (
    Box,
    Chunking,
    boxes,
    chunkings,
    crop,
    fill_with_bias,
    largest_box,
    product,
    spatial_slice,
)
from solvent.ops.conv.solvers.columns import Gather, Slide
from solvent.ops.conv.solvers.epilogue import finish_into, unpacker
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div
from solvent.runtime.precision import library_precision


class _Phase(NamedTuple):
    """Along one axis: some output positions, the taps that reach them, and how those read."""

    positions: slice
    taps: slice
    slide: Slide


def _forward_phase(taps: int, stride: int, padding: int, dilation: int) -> _Phase:
    return _Phase(slice(None), slice(None), Slide(taps, stride, -padding, dilation))


def _backward_phases(taps: int, stride: int, padding: int, dilation: int, size: int) -> list[_Phase]:
    """Positions a stride apart are an unstrided convolution of the gradient with reversed taps."""
    common = math.gcd(stride, dilation)
    phases = []
    for first in range(min(taps, stride // common)):
        count = ceil_div(taps - first, stride // common)
        shift, residue = divmod(first * dilation - padding, stride)
        slide = Slide(count, 1, -shift - (count - 1) * dilation // common, dilation // common)
        if residue < size:
            phases.append(_Phase(slice(residue, None, stride), slice(first, None, stride // common), slide))
    return phases


class _Scratch:
    """The buffers for one chunk: its columns, its padded window, and its rows of y or x."""

    def __init__(
        self,
        problem: ConvProblem,
        device: Device,
        config: Chunking,
        slides: Iterable[Slide],
        sizes: Sequence[int],
        row_channels: int,
    ) -> None:
        source = problem.inputs[0]
        # CPUs multiply fp32 faster than 16-bit types, and their BLAS has no mixed product.
        self.dtype = problem.dtype if device.is_gpu else sum_type(problem.dtype)
        wide_rows = problem.groups == 1 or source.shape[1] // problem.groups >= 8
        channels_inner = source.strides[1] < source.strides[-1] and wide_rows
        self.gather = gather = Gather(tuple(slides), source.shape[1], problem.groups, channels_inner)

        types = (self.dtype, self.dtype, sum_type(self.dtype) if problem.bias or problem.is_fused else self.dtype)

        def buffers(box: Sequence[int]) -> Iterable[tuple[torch.dtype, int]]:
            counts = gather.column_elements(box), gather.window_elements(box), math.prod(box) * row_channels
            return zip(types, counts, strict=True)

        self.box = largest_box(sizes, lambda box: sum(t.itemsize * count for t, count in buffers(box)), config.bytes)
        self.layout = Workspace()
        self._regions = [self.layout.reserve(*buffer) for buffer in buffers(self.box)]
        self.precision = library_precision("matmul", device, self.dtype, problem.tf32)

    def buffers(self, workspace: torch.Tensor) -> list[torch.Tensor]:
        return [region.of(workspace) for region in self._regions]


def _as_pixels(matrix: torch.Tensor, box: Box) -> torch.Tensor:
    """(groups, channels, pixels) as (images, groups, channels, *spatial)."""
    return matrix.view(*matrix.shape[:2], *(length for _, length in box)).movedim(2, 0)


class _Gemm(Solver[ConvProblem]):
    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return chunkings(device, lambda config: self.workspace_bytes(problem, device, config))

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.2


class GemmData(_Gemm):
    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        out, groups = problem.outputs[0], problem.groups
        backward = problem.direction == BACKWARD_DATA
        if backward:
            axes = [_backward_phases(*axis, size) for axis, size in zip(problem.axes, out.shape[2:], strict=True)]
            steps = problem.stride
        else:
            axes = [[_forward_phase(*axis)] for axis in problem.axes]
            steps = (1,) * problem.rank
        covered = all(len(a) == min(s, n) for a, s, n in zip(axes, steps, out.shape[2:], strict=True))
        longest = [max((phase.slide for phase in axis), default=Slide(1, 1, 0, 1)) for axis in axes]
        sizes = (out.shape[0], *map(ceil_div, out.shape[2:], steps))
        scratch = _Scratch(problem, device, config, longest, sizes, out.shape[1])
        rows = out.shape[1] // groups
        weight_count = out.shape[1] * scratch.gather.terms
        packed = scratch.layout.reserve(scratch.dtype, weight_count)
        unreversed = scratch.layout.reserve(scratch.dtype, weight_count * backward)
        reversal = scratch.layout.reserve(torch.int64, problem.taps * backward)
        unpack, is_fused = unpacker(problem), problem.is_fused

        def filters(w: torch.Tensor, workspace: torch.Tensor) -> torch.Tensor:
            """(groups, rows, terms) from the taps of one phase."""
            w = w.unflatten(0, (groups, -1))
            flat = packed.of(workspace)[: w.numel()]
            if not backward:
                w = w.movedim(2, -1)
                return flat.view(w.shape).copy_(w).flatten(2)
            w = w.movedim((1, 2), (-2, -1))
            staged = unreversed.of(workspace)[: w.numel()].view(w.shape).copy_(w).flatten(1, -3)
            taps = staged.shape[1]
            order = torch.arange(taps - 1, -1, -1, device=w.device, out=reversal.of(workspace)[:taps])
            return torch.index_select(staged, 1, order, out=flat.view(staged.shape)).flatten(1, 2).mT

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            source, w, (bias, residual, alpha, beta) = inputs[0], inputs[1], unpack(inputs)
            columns, window, results = scratch.buffers(workspace)
            shift = None if bias is None else bias.view(groups, rows, *(1,) * problem.rank)

            def finish(target: torch.Tensor, added: torch.Tensor | None, box: Box, sums: torch.Tensor) -> None:
                part = crop(target, box).unflatten(1, (groups, rows))
                added = None if added is None else crop(added, box).unflatten(1, (groups, rows))
                finish_into(part, _as_pixels(sums, box), shift, added, alpha, beta, problem.activation)

            if not covered and is_fused:  # no tap reaches some positions
                for box in boxes((out.shape[0], *out.shape[2:]), scratch.box):
                    finish(outputs[0], residual, box, scratch.gather.matrix(results, rows, box).zero_())
            elif not covered:
                fill_with_bias(outputs[0], bias)
            for phases in itertools.product(*axes):
                gather = Gather(tuple(p.slide for p in phases), source.shape[1], groups, scratch.gather.channels_inner)
                left = filters(spatial_slice(w, (phase.taps for phase in phases)), workspace)
                target = spatial_slice(outputs[0], (phase.positions for phase in phases))
                added = None if residual is None else spatial_slice(residual, (phase.positions for phase in phases))
                for box in boxes((len(target), *target.shape[2:]), scratch.box):
                    result = gather.matrix(results, rows, box)
                    right = gather.columns(source, box, columns, window)
                    with scratch.precision:
                        product(left, right, result)
                    finish(target, added, box, result)

        return Plan(run, scratch.layout.size)


class GemmWeights(_Gemm):
    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        y, groups = problem.y, problem.groups
        sizes, rows = (y.shape[0], *y.shape[2:]), y.shape[1] // groups
        slides = (_forward_phase(*axis).slide for axis in problem.axes)
        scratch = _Scratch(problem, device, config, slides, sizes, y.shape[1])
        gather = scratch.gather
        sums = scratch.layout.reserve(sum_type(problem.dtype), problem.w.numel)

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            x, gradient = inputs
            columns, window, gradients = scratch.buffers(workspace)
            total = sums.of(workspace).view(groups, rows, gather.terms)
            for i, box in enumerate(boxes(sizes, scratch.box)):
                left = gather.matrix(gradients, rows, box)
                _as_pixels(left, box).copy_(crop(gradient, box).unflatten(1, (groups, rows)))
                right = gather.columns(x, box, columns, window).mT
                with scratch.precision:
                    product(left, right, total, accumulate=i > 0)
            outputs[0].copy_(total.view(y.shape[1], *problem.filter, -1).movedim(-1, 1))

        return Plan(run, scratch.layout.size)


SOLVERS = (
    GemmData("conv.gemm.fwd", FORWARD),
    GemmData("conv.gemm.bwd", BACKWARD_DATA),
    GemmWeights("conv.gemm.wrw", BACKWARD_WEIGHTS),
)
