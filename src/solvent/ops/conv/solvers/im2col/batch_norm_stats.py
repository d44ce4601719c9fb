"""A convolution with a norm's statistics on any device: im2col and BLAS, then two passes over the result."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from solvent.core.calls import below_autograd
from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.workspace import Workspace
from solvent.framework.standardizing import inverse_deviation, peak_of, shrinking
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, STATISTICS, StatisticsProblem
from solvent.ops.conv.solvers.common.chunks import Chunking, boxes, crop, largest_box
from solvent.ops.conv.solvers.im2col.solver import GemmFpropDgrad
from solvent.runtime.device import Device

_GEMMS = {direction: GemmFpropDgrad(f"conv.gemm.{direction}", direction) for direction in (FORWARD, BACKWARD_DATA)}


def _pooled(problem: StatisticsProblem, values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduces a value for each sample and channel to one for each statistic."""
    return reduce(values.view(*problem.statistics_shape, -1), 2) if problem.norm_groups else reduce(values, 0)


def _spread(problem: StatisticsProblem, values: Tensor) -> Tensor:
    """Gives each sample and channel the value of its statistic, in a shape that broadcasts to the result's."""
    batch, channels, *pixels = problem.result.shape
    values = values.repeat_interleave(channels // values.shape[-1], -1).expand(batch, channels)
    return values.view(batch, channels, *(1,) * len(pixels))


class GemmStatistics(Solver[StatisticsProblem]):
    def configs(self, problem: StatisticsProblem, device: Device) -> list[Chunking]:
        return _GEMMS[problem.conv.direction].configs(problem.conv, device)

    def preference(self, problem: StatisticsProblem, device: Device) -> float:
        return 0.2

    def plan(self, problem: StatisticsProblem, device: Device, config: Chunking) -> Plan:
        conv, (batch, channels, *pixels) = problem.conv, problem.result.shape
        convolution = _GEMMS[conv.direction].plan(conv, device, config)
        operands = [problem.input_positions[name] for name in conv.input_positions]
        sizes, dims, samples = (batch, *pixels), tuple(range(2, 2 + len(pixels))), problem.samples
        box = largest_box(sizes, lambda box: math.prod(box) * channels * 8, config.bytes)
        wide = Workspace().reserve(torch.float64, math.prod(box) * channels)  # the GEMM is done with that memory

        def total(y: Tensor, factor: Tensor, centre: Tensor | None, workspace: Tensor) -> Tensor:
            """For each statistic, the sum of y * factor, or of its squared distances from a `centre`."""
            sums, factor = y.new_zeros((batch, channels), dtype=torch.float64), _spread(problem, factor)
            centre = centre if centre is None else _spread(problem, centre)
            for each in boxes(sizes, box):
                part, images = crop(y, each), slice(each[0][0], sum(each[0]))
                chunk = wide.of(workspace)[: part.numel()].view(part.shape).copy_(part).mul_(factor[images])
                sums[images] += (chunk if centre is None else chunk.sub_(centre[images]).square_()).sum(dims)
            return _pooled(problem, sums, torch.sum)

        def run(inputs: Tensors, outputs: Tensors, workspace: Tensor) -> None:
            convolution.run([inputs[at] for at in operands], outputs[:1], workspace)
            (y, saved_mean, saved_invstd), given = outputs, problem.by_name(inputs)
            factor = shrinking(_pooled(problem, peak_of(y, dims).reshape(batch, channels).double(), torch.amax))
            mean = total(y, factor, None, workspace) / samples
            squares = total(y, factor, mean, workspace)
            invstd = inverse_deviation(squares / samples, factor, given["eps"])[1]
            saved_mean.copy_(mean.div_(factor))
            saved_invstd.copy_(invstd if problem.norm_groups else invstd.nan_to_num_(math.nan, posinf=0))
            if problem.updated:
                momentum = given["momentum"]
                news = mean * momentum, squares / max(1, samples - 1) * momentum / factor / factor
                with below_autograd():
                    for at, new in zip(problem.updated, news, strict=True):
                        inputs[at].copy_(inputs[at].double() * (1 - momentum) + new)

        return Plan(run, max(convolution.workspace_bytes, wide.count * 8))


SOLVERS = (GemmStatistics("conv.gemm.stats", STATISTICS),)
