"""A convolution in training that also gives the statistics of the batch norm after it, where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.framework.binding import picker
from solvent.framework.dispatch import runner
from solvent.kernels import sm90_wgmma
from solvent.ops.batch_norm.problem import INFERENCE, MASK_WORD_BITS, RESIDUAL_NORM, SAVED, BatchNormProblem
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.problem import FORWARD, ConvProblem
from solvent.ops.conv.prologue import VECTORS
from solvent.ops.conv.selection import is_available, loses_at_most, runner_if
from solvent.ops.conv.solvers.sm90.batch_norm_stats import SOLVER, StatisticsInstance, counterpart, why_not_gathering
from solvent.ops.conv.statistics_problem import RUNNING, StatisticsProblem
from solvent.runtime.device import Device

Measuring = Callable[..., Tensors]
"""Given x, w, bias, the running statistics, any prologue's `VECTORS`, eps and momentum, it returns y, its mean and
its invstd."""
_MIN_BYTES, _MIN_CHANNELS = 2**20, 16
"""The output's size, and a group's channels, below which measuring takes longer than the read that it saves."""
_MAX_LOST = 0.5
"""How much slower than the plain problem's choice the measuring kernel may be, as a share of the read it saves."""
_MEASURING = 0.45
"""What a group norm's statistics add to the kernel, as a share of that read. A tile's unused channels count too."""


def pays(problem: StatisticsProblem, device: Device, settings: Options) -> bool:
    """Whether the output is large enough, and a kernel that can measure it is about the plain problem's best."""

    def can_measure(solution: Solution) -> bool:
        return (config := counterpart(solution)) is not None and not why_not_gathering(problem, device, config)

    conv, y = problem.conv, problem.result
    size, channels = y.numel * conv.dtype.itemsize, y.shape[1] // conv.groups
    share = 1 - _MEASURING * (channels + -channels % sm90_wgmma.ROWS) / channels if problem.norm_groups else _MAX_LOST
    if size < _MIN_BYTES or channels < _MIN_CHANNELS or share < 0:
        return False
    allowed = share * size / BYTES_PER_SECOND
    return is_available(SOLVER, problem, device, settings) and loses_at_most(
        allowed, conv, can_measure, device, settings
    )


def plain(solution: Solution) -> Solution | None:
    problem, config = solution.problem, solution.config
    if not (isinstance(problem, StatisticsProblem) and isinstance(config, StatisticsInstance)):
        return None
    return Solution(problem.conv, config.owner, config.owner.instances[config.plain_id])


def measuring(
    layer: ConvLayer, operands: Tensors, running: torch.dtype | None, **fields: Any
) -> tuple[Measuring, bool] | None:
    """What runs the convolution with its statistics, and whether that may be cached. None if it does not pay.

    If the problem's further `fields` have several sources, those take the place of x.
    """
    conv, device = layer.problem(FORWARD, operands, **fields), operands[0].device
    assert isinstance(conv, ConvProblem)
    problem = StatisticsProblem(conv, running)
    if not (found := runner_if(pays, plain, problem, device, layer.settings)):
        return None
    sources = [*conv.named_inputs][: len(conv.sources) or 1]
    run, cacheable = found
    names = *sources, "w", "bias", *RUNNING, *(VECTORS if conv.prologue else ()), "eps", "momentum"
    inputs = picker(names, (*problem.named_inputs, *problem.scalars))
    return lambda *given: run(inputs(given)), cacheable


def applying(
    norm: BatchNormProblem,
    device: torch.device,
    settings: Options,
    masks: bool = False,
    **residual: Any,
) -> tuple[Callable[..., Tensors], bool]:
    """What applies a training norm's statistics, and whether that may be cached.

    It takes x, the residual, scale, shift, mean and invstd, and then those four of a residual that it normalises too.
    With `masks`, a ReLU after a residual also gives its mask if it can. `residual` has the problem's fields for it.
    """
    norm = replace(norm, direction=INFERENCE, running=None, **residual)
    if masks and norm.residual and norm.can_mask and norm.channels % MASK_WORD_BITS == 0:
        norm = replace(norm, mask=True)
    run, cacheable = runner(norm, device, settings)
    inputs = picker(("x", "residual", "scale", "bias", *SAVED, *RESIDUAL_NORM), norm.named_inputs)
    return lambda *given: run((*inputs(given), 0.0)), cacheable  # invstd holds eps already
