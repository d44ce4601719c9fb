"""A convolution with its batch statistics on any device: im2col and BLAS, then two passes over the result."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Workspace
from solvent.framework.standardizing import inverse_deviation, peak_of, shrinking
from solvent.ops.conv.problem import FORWARD, STATISTICS
from solvent.ops.conv.solvers.common.chunks import Chunking, boxes, crop, largest_box
from solvent.ops.conv.solvers.im2col.solver import GemmFpropDgrad
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.runtime.device import Device

_FPROP = GemmFpropDgrad("conv.gemm.fwd", FORWARD)


class GemmStatistics(Solver[StatisticsProblem]):
    def refusal(self, problem: StatisticsProblem, device: Device) -> str | None:
        return "takes only batch norm's statistics" if problem.norm_groups else None

    def configs(self, problem: StatisticsProblem, device: Device) -> list[Chunking]:
        return _FPROP.configs(problem.conv, device)

    def preference(self, problem: StatisticsProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: StatisticsProblem, device: Device, config: Chunking) -> Plan:
        convolution, (batch, channels, *pixels) = _FPROP.plan(problem.conv, device, config), problem.conv.y.shape
        sizes, dims, samples = (batch, *pixels), [0, *range(2, 2 + len(pixels))], problem.samples
        box = largest_box(sizes, lambda box: math.prod(box) * channels * 8, config.bytes)
        wide = Workspace().reserve(torch.float64, math.prod(box) * channels)  # the GEMM is done with that memory

        def chunks(y: Tensor, workspace: Tensor) -> Iterator[Tensor]:
            for part in (crop(y, box) for box in boxes(sizes, box)):
                yield wide.of(workspace)[: part.numel()].view(part.shape).copy_(part)

        def run(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            convolution.run(inputs, outputs[:1], workspace)
            (y, saved_mean, saved_invstd), given = outputs, problem.by_name(inputs)
            mean, squares = (y.new_zeros((channels, *(1,) * len(pixels)), dtype=torch.float64) for _ in range(2))
            factor = shrinking(peak_of(y, tuple(dims))[0].double())
            for chunk in chunks(y, workspace):
                mean += chunk.mul_(factor).sum(dims).view_as(mean)
            mean /= samples
            for chunk in chunks(y, workspace):
                squares += chunk.mul_(factor).sub_(mean).square_().sum(dims).view_as(mean)
            invstd = inverse_deviation(squares / samples, factor, given["eps"])[1]
            saved_mean.copy_(mean.div_(factor).flatten())
            saved_invstd.copy_(invstd.nan_to_num_(math.nan, posinf=0).flatten())
            if problem.updated:
                momentum = given["momentum"]
                news = mean * momentum, squares / max(1, samples - 1) * momentum / factor / factor
                with below_autograd():
                    for at, new in zip(problem.updated, news, strict=True):
                        inputs[at].copy_(inputs[at].double() * (1 - momentum) + new.flatten())

        return Plan(run, max(convolution.workspace_bytes, wide.count * 8))


SOLVERS = (GemmStatistics("conv.gemm.stats", STATISTICS),)
