"""Convolution as im2col and a BLAS GEMM, a chunk of pixels at a time. These solvers take every problem."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import Shape
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers.common.chunks import (
    Box,
    Chunking,
    arrange,
    boxes,
    chunkings,
    crop,
    fill_with_bias,
    gemm,
    spatial_slice,
)
from solvent.ops.conv.solvers.epilogue import FoldedEpilogue, by_channel, epilogue_into, unpacker
from solvent.ops.conv.solvers.im2col.columns import Slide
from solvent.ops.conv.solvers.im2col.workspace import Buffers, Scratch
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div


class _Phase(NamedTuple):
    """Along one axis: some output positions, the taps that reach them, and how those read."""

    positions: slice
    taps: slice
    slide: Slide


def _forward_phase(taps: int, stride: int, padding: int, dilation: int) -> _Phase:
    return _Phase(slice(None), slice(None), Slide(taps, stride, -padding, dilation))


def _backward_phases(taps: int, stride: int, padding: int, dilation: int, size: int) -> list[_Phase]:
    """The phases of dgrad: positions a stride apart are an unstrided convolution of the gradient with reversed taps."""
    common = math.gcd(stride, dilation)
    phases = []
    for first in range(min(taps, stride // common)):
        count = ceil_div(taps - first, stride // common)
        shift, residue = divmod(first * dilation - padding, stride)
        slide = Slide(count, 1, -shift - (count - 1) * dilation // common, dilation // common)
        if residue < size:
            phases.append(_Phase(slice(residue, None, stride), slice(first, None, stride // common), slide))
    return phases


def _as_pixels(matrix: Tensor, box: Box) -> Tensor:
    """Views (groups, channels, pixels) as (images, groups, channels, *spatial)."""
    return matrix.view(*matrix.shape[:2], *(length for _, length in box)).movedim(2, 0)


def _data_phases(problem: ConvProblem) -> tuple[list[list[_Phase]], Shape]:
    """Each axis's phases, and how far apart the positions of one lie."""
    if problem.direction == FORWARD:
        return [[_forward_phase(*axis)] for axis in problem.axes], (1,) * problem.rank
    sizes = problem.x.shape[2:]
    return [_backward_phases(*axis, size) for axis, size in zip(problem.axes, sizes, strict=True)], problem.stride


class _Gemm(Solver[ConvProblem]):
    @abstractmethod
    def scratch(self, problem: ConvProblem, device: Device, config: Chunking) -> Scratch: ...

    def configs(self, problem: ConvProblem, device: Device) -> list[Chunking]:
        return chunkings(device, lambda config: self.scratch(problem, device, config).uncut_bytes)

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.2


class GemmFpropDgrad(_Gemm):
    def scratch(self, problem: ConvProblem, device: Device, config: Chunking) -> Scratch:
        out, backward, (axes, steps) = problem.outputs[0], problem.direction == BACKWARD_DATA, _data_phases(problem)
        longest = [max((phase.slide for phase in axis), default=Slide(1, 1, 0, 1)) for axis in axes]
        sizes = (out.shape[0], *map(ceil_div, out.shape[2:], steps))

        def for_weights(dtype: torch.dtype, count: int) -> Buffers:
            """The packed filters and, for dgrad, a copy to reverse and the order of its taps."""
            return [(dtype, count), (dtype, count * backward), (torch.int64, problem.taps * backward)]

        return Scratch(problem, device, config, longest, sizes, out.shape[1], for_weights)

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        backward, (axes, steps) = problem.direction == BACKWARD_DATA, _data_phases(problem)
        covered = all(len(a) == min(s, n) for a, s, n in zip(axes, steps, problem.outputs[0].shape[2:], strict=True))
        scratch, unpack, is_fused = self.scratch(problem, device, config), unpacker(problem), problem.is_fused

        def filters(w: Tensor, packed: Tensor, unreversed: Tensor, reversal: Tensor) -> Tensor:
            """Packs the taps of one phase as (groups, rows, terms)."""
            flat = packed[: w.numel()]
            if not backward:
                w = w.movedim(2, -1)
                return flat.view(w.shape).copy_(w).flatten(2)
            w = w.movedim((1, 2), (-2, -1))
            staged = unreversed[: w.numel()].view(w.shape).copy_(w).flatten(1, -3)
            taps = staged.shape[1]
            order = torch.arange(taps - 1, -1, -1, device=w.device, out=reversal[:taps])
            return torch.index_select(staged, 1, order, out=flat.view(staged.shape)).flatten(1, 2).mT

        def convolve(source: Tensor, w: Tensor, terms: FoldedEpilogue, out: Tensor, workspace: Tensor) -> None:
            bias, residual, alpha, beta = terms
            columns, window, results, *weights = scratch.buffers(workspace)
            widest = scratch.gather(scratch.slides, source.shape[1])
            groups, rows = widest.groups, out.shape[1] // widest.groups
            shift, gain = by_channel(bias, alpha, lambda vector: vector.view(groups, rows, *(1,) * problem.rank))

            def finish(target: Tensor, added: Tensor | None, box: Box, acc: Tensor) -> None:
                part = crop(target, box).unflatten(1, (groups, rows))
                added = None if added is None else crop(added, box).unflatten(1, (groups, rows))
                chunk_terms = FoldedEpilogue(bias=shift, residual=added, alpha=gain, beta=beta)
                epilogue_into(part, _as_pixels(acc, box), chunk_terms, problem.activation)

            if not covered and is_fused:  # no tap reaches some positions
                for box in boxes((len(out), *out.shape[2:]), scratch.box):
                    finish(out, residual, box, widest.matrix(results, rows, box).zero_())
            elif not covered:
                fill_with_bias(out, bias)
            for phases in itertools.product(*axes):
                gather = scratch.gather(tuple(phase.slide for phase in phases), source.shape[1])
                left = filters(spatial_slice(w, (phase.taps for phase in phases)).unflatten(0, (groups, -1)), *weights)
                target = spatial_slice(out, (phase.positions for phase in phases))
                added = None if residual is None else spatial_slice(residual, (phase.positions for phase in phases))
                for box in boxes((len(target), *target.shape[2:]), scratch.box):
                    result = gather.matrix(results, rows, box)
                    right = gather.columns(source, box, columns, window)
                    with scratch.precision:
                        gemm(left, right, result)
                    finish(target, added, box, result)

        def run(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            convolve(inputs[0], inputs[1], unpack(inputs), outputs[0], workspace)

        def run_pieces(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            source, w, (bias, residual, alpha, beta) = inputs[0], inputs[1], unpack(inputs)
            for gathered, channels, rows in scratch.pieces():
                part = w.narrow(0, *gathered).narrow(1, *rows) if backward else w.narrow(0, *channels)
                shift, gain = by_channel(bias, alpha, methodcaller("narrow", 0, *channels))
                added = None if residual is None else residual.narrow(1, *channels)
                out = outputs[0].narrow(1, *channels)
                convolve(source.narrow(1, *gathered), part, FoldedEpilogue(shift, added, gain, beta), out, workspace)

        return Plan(run_pieces if scratch.is_cut else run, scratch.bytes)


class GemmWgrad(_Gemm):
    def scratch(self, problem: ConvProblem, device: Device, config: Chunking) -> Scratch:
        batch, channels, *sizes = problem.y.shape
        slides = [_forward_phase(*axis).slide for axis in problem.axes]
        return Scratch(problem, device, config, slides, (batch, *sizes), channels, lambda t, n: [(acc_dtype(t), n)])

    def plan(self, problem: ConvProblem, device: Device, config: Chunking) -> Plan:
        scratch, sizes = self.scratch(problem, device, config), (problem.y.shape[0], *problem.y.shape[2:])

        def run(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            (x, gradient), (out,) = inputs, outputs
            columns, window, gradients, acc = scratch.buffers(workspace)
            gather = scratch.gather(scratch.slides, x.shape[1])
            groups, rows = gather.groups, len(out) // gather.groups
            total = arrange(acc, (groups, rows, gather.terms), (0, 1, 2))
            for i, box in enumerate(boxes(sizes, scratch.box)):
                left = gather.matrix(gradients, rows, box)
                _as_pixels(left, box).copy_(crop(gradient, box).unflatten(1, (groups, rows)))
                right = gather.columns(x, box, columns, window).mT
                with scratch.precision:
                    gemm(left, right, total, accumulate=i > 0)
            out.copy_(total.view(len(out), *problem.filter, -1).movedim(-1, 1))

        def run_pieces(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            for gathered, channels, _ in scratch.pieces():
                parts = inputs[0].narrow(1, *gathered), inputs[1].narrow(1, *channels)
                run(parts, [outputs[0].narrow(0, *channels)], workspace)

        return Plan(run_pieces if scratch.is_cut else run, scratch.bytes)


SOLVERS = (
    GemmFpropDgrad("conv.gemm.fwd", FORWARD),
    GemmFpropDgrad("conv.gemm.bwd", BACKWARD_DATA),
    GemmWgrad("conv.gemm.wrw", BACKWARD_WEIGHTS),
)
