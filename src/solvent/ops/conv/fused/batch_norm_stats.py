"""A convolution in training that also gives the statistics of the batch norm after it, where that is faster."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.framework.binding import picker
from solvent.framework.dispatch import Run, runner
from solvent.ops.batch_norm.problem import INFERENCE, SAVED, BatchNormProblem
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.batch_norm_autograd import Passes
from solvent.ops.conv.fused.selection import is_available, loses_at_most, runner_if
from solvent.ops.conv.problem import FORWARD, ConvProblem, StatisticsProblem
from solvent.ops.conv.solvers.sm90.batch_norm_stats import SOLVER, StatisticsInstance, counterpart, why_not_gathering
from solvent.runtime.device import Device

_MIN_BYTES, _MIN_CHANNELS = 2**20, 16
"""The output's size, and a group's channels, below which measuring takes longer than the read that it saves."""
_MAX_LOST = 0.5
"""How much slower than the plain problem's choice the measuring kernel may be, as a share of the read it saves."""


def _passes(convolve: Run, normalize: Run, norm: BatchNormProblem) -> Passes:
    """`convolve` also gives the statistics, and `normalize` runs `norm`, which only applies them."""
    inputs = picker(("x", "residual", "scale", "bias", *SAVED, "eps"), (*norm.named_inputs, "eps"))

    def run(x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Tensors:
        operands, (running_mean, _, eps, _) = (x, w) if bias is None else (x, w, bias), rest
        z, mean, invstd = convolve((*operands, eps) if running_mean is None else (*operands, *rest))
        y, *mask = normalize(inputs((z, residual, scale, shift, mean, invstd, eps)))
        return z, y, mean, invstd, *mask

    return run


def pays(problem: StatisticsProblem, device: Device, settings: Options) -> bool:
    """Whether the output is large enough, and a kernel that can measure it is about the plain problem's best."""

    def can_measure(solution: Solution) -> bool:
        return (config := counterpart(solution)) is not None and not why_not_gathering(problem, device, config)

    conv, y = problem.conv, problem.result
    if (size := y.numel * conv.dtype.itemsize) < _MIN_BYTES or y.shape[1] // conv.groups < _MIN_CHANNELS:
        return False
    allowed = _MAX_LOST * size / BYTES_PER_SECOND
    return is_available(SOLVER, problem, device, settings) and loses_at_most(
        allowed, conv, can_measure, device, settings
    )


def plain(solution: Solution) -> Solution | None:
    problem, config = solution.problem, solution.config
    if not (isinstance(problem, StatisticsProblem) and isinstance(config, StatisticsInstance)):
        return None
    return Solution(problem.conv, config.owner, config.owner.instances[config.plain_id])


def measured(layer: ConvLayer, operands: Tensors, norm: BatchNormProblem, masks: bool) -> tuple[Passes, bool] | None:
    """What runs the convolution and the norm's training pass, and whether it may be cached. None if not fused.

    With `masks`, a ReLU after a residual also gives its mask if it can.
    """
    conv, device = layer.problem(FORWARD, operands), operands[0].device
    assert isinstance(conv, ConvProblem)
    if not (found := runner_if(pays, plain, StatisticsProblem(conv, norm.running), device, layer.settings)):
        return None
    (convolve, cacheable), norm = found, replace(norm, direction=INFERENCE, running=None)
    norm = replace(norm, mask=masks and bool(norm.residual) and norm.can_mask)
    normalize, may_cache = runner(norm, device, layer.settings)
    return _passes(convolve, normalize, norm), cacheable and may_cache
