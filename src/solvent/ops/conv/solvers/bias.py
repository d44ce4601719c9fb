"""The bias gradient: a kernel, and a GEMM with a vector of ones for devices where no kernel runs.

In the kernel, a program sums a range of pixels for a tile of channels, and all its warps do the same work. The partial
sums of these ranges go through the split-K reduction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from solvent.core.db import shipped
from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solver
from solvent.core.workspace import Workspace
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.parts import Delegating, Selections
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, BIAS, BIAS_GRADIENT, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.chunks import Chunking, arrange, boxes, chunkings, crop, gemm, largest_box
from solvent.ops.conv.solvers.common.split_k import add_bias_reduction
from solvent.ops.conv.solvers.operands import Pixels, pixel_offsets
from solvent.ops.conv.solvers.tiles import kernel_refusal
from solvent.ops.conv.solvers.vendor import vendor_allowance
from solvent.runtime.device import Device
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Multiple
from solvent.runtime.precision import library_precision
from solvent.runtime.tile_access import load_tile


@jit
def sum_pixels(
    gradient: tl.tensor,
    partials: tl.tensor,
    view: Pixels,
    pixel_count: tl.tensor,
    pixels_per_split: tl.tensor,
    channels: tl.tensor,
    channel_tiles: FastDivmod,
    PIXELS_FASTEST: tl.constexpr,
    INDEX_64: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    split, channel_tile = divide(program_index(INDEX_64), channel_tiles, INDEX_64)
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    acc = tl.zeros((PIXELS, CHANNELS), tl.float32)
    first = split * pixels_per_split
    for start in range(0, tl.minimum(pixels_per_split, pixel_count - first), PIXELS):
        pixel = first + start + tl.arange(0, PIXELS)
        mask = (pixel < pixel_count)[:, None] & (channel < channels)[None, :]
        rows = pixel_offsets(pixel, view, 1, INDEX_64)
        acc += load_tile(gradient, rows, channel * view.channel_stride, mask, PIXELS_FASTEST).to(tl.float32)
    tl.store(partials + split * channels + channel, tl.sum(acc, 0), channel < channels)


class DirectBias(Direct[BiasProblem]):
    def refusal(self, problem: BiasProblem, device: Device) -> str | None:
        return kernel_refusal(problem.y.dtype, device)

    def preference(self, problem: BiasProblem, device: Device) -> float:
        """Above the vendor's on GPUs where kernels are timed: PyTorch's sum takes up to four times as long."""
        return 0.95 if shipped.covers(device) else 0.5

    def launch(self, problem: BiasProblem, config: Config, launches: Launches) -> None:
        y, device = problem.y, launches.device
        channels, pixel_count, pixels_fastest = y.shape[1], operands.pixel_count(y), operands.pixels_fastest(y)
        block_channels = min(16 if pixels_fastest else 64, power_of_two_above(channels))
        block_pixels = 4096 // block_channels
        channel_tiles = ceil_div(channels, block_channels)
        usual_splits = ceil_div(4 * device.num_sms, channel_tiles)
        pixels_per_split = ceil_div(pixel_count, usual_splits * block_pixels) * block_pixels
        splits = ceil_div(pixel_count, pixels_per_split)
        partials = launches.scratch("bias_partials", torch.float32, splits * channels)
        wide = is_wide(y.span, pixel_count, *y.strides)
        launches.launch(
            sum_pixels,
            splits * channel_tiles,
            ("y", "bias_partials"),
            {
                "view": operands.pixels(y, operands.vector_along(y, 1, channels)),
                "pixel_count": pixel_count,
                "pixels_per_split": pixels_per_split,
                "channels": Multiple(channels, math.gcd(channels, 8)),
                "channel_tiles": divisor(channel_tiles),
                "PIXELS_FASTEST": pixels_fastest,
                "INDEX_64": wide,
                "PIXELS": block_pixels,
                "CHANNELS": block_channels,
            },
            wide=wide,
        )
        add_bias_reduction(launches, partials, splits, usual_splits, problem.outputs[0])


class GemmBias(Solver[BiasProblem]):
    def configs(self, problem: BiasProblem, device: Device) -> list[Chunking]:
        return chunkings(device, lambda config: self.workspace_bytes(problem, device, config))

    def preference(self, problem: BiasProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: BiasProblem, device: Device, config: Chunking) -> Plan:
        # BLAS may add a long vector term by term, and in fp32 a constant gradient then drifts by percents.
        y, dtype = problem.y, torch.float32 if device.torch_device.type == "mps" else torch.float64
        channels, sizes = y.shape[1], (y.shape[0], *y.shape[2:])

        def cost(box: Sequence[int]) -> int:
            return math.prod(box) * (channels + 1) * dtype.itemsize

        box_shape = largest_box(sizes, cost, config.bytes)
        pixels = math.prod(box_shape)
        scratch = Workspace()
        regions = [scratch.reserve(dtype, count) for count in (pixels * channels, pixels, channels)]
        order = (0, 1, 2) if operands.pixels_fastest(y) else (0, 2, 1)
        precision = library_precision("matmul", device, dtype, tf32=False)

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            staging, ones, total = (region.of(workspace) for region in regions)
            ones.fill_(1)
            for i, box in enumerate(boxes(sizes, box_shape)):
                chunk = crop(inputs[0], box).transpose(0, 1)
                matrix = arrange(staging, (1, channels, chunk[0].numel()), order)
                matrix.view(chunk.shape).copy_(chunk)
                with precision:
                    gemm(matrix, ones[None, : matrix.shape[2], None], total.view(1, -1, 1), accumulate=i > 0)
            outputs[0].copy_(total)

        return Plan(run, scratch.size)


class _BothGradients(Selections):
    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: None) -> Tensors:
        weights, bias = self.choices()
        return *weights.run(inputs), *bias.run(inputs[1:])


class UnfusedBias(Delegating[ConvProblem]):
    """Runs the plain wgrad, and then the bias gradient, each by the solution that is selected for it."""

    features = frozenset({BIAS_GRADIENT})

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        return None if problem.bias else "has no bias gradient to compute"

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.2

    def parts(self, problem: ConvProblem) -> Sequence[Problem]:
        return [replace(problem, bias=None), BiasProblem(problem.y, problem.deterministic)] if problem.bias else []

    def error_allowance(self, problem: ConvProblem) -> float:
        return vendor_allowance(problem.dtype)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        return Plan(_BothGradients(self.parts(problem), device))


SOLVERS = (
    DirectBias("conv.direct.bias", BIAS),
    GemmBias("conv.gemm.bias", BIAS),
    UnfusedBias("conv.unfused.wrw_bias", BACKWARD_WEIGHTS),
)
