"""A convolution in training that also gives the statistics of the batch norm after it, where that is faster."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core import switches
from solvent.core.calls import is_traced
from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import select
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.ranking import Ranker
from solvent.core.invoker import Tensors
from solvent.core.options import Options, resolved
from solvent.core.solver import Solution
from solvent.errors import NotApplicableError
from solvent.framework.binding import picker
from solvent.framework.dispatch import Run, runner
from solvent.ops.batch_norm.problem import INFERENCE, SAVED, BatchNormProblem
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.batch_norm_autograd import Passes
from solvent.ops.conv.problem import FORWARD, ConvProblem, StatisticsProblem
from solvent.ops.conv.solvers.sm90.batch_norm_stats import SOLVER, StatisticsInstance, counterpart
from solvent.runtime.device import Device, describe
from solvent.runtime.torch_internals import no_dispatch_modes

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
        (y,) = normalize(inputs((z, residual, scale, shift, mean, invstd, eps)))
        return z, y, mean, invstd

    return run


def pays(problem: StatisticsProblem, device: Device, settings: Options) -> bool:
    """Whether the output is large enough, and a kernel that can measure it is about the plain problem's best."""
    conv, switch = problem.conv, switches.switch(SOLVER, settings.switches)
    if (size := conv.y.numel * conv.dtype.itemsize) < _MIN_BYTES or conv.y.shape[1] // conv.groups < _MIN_CHANNELS:
        return False
    if (switch and not switch.on) or SOLVER.why_not(problem, device):
        return False
    first, *_ = ranking = Ranker(conv, device, settings).ranking()
    able = next((ranked for ranked in ranking if counterpart(ranked.solution)), None)
    if not (able and able.expected_seconds and first.expected_seconds):
        return able is first
    return able.expected_seconds - first.expected_seconds <= _MAX_LOST * size / BYTES_PER_SECOND


def _choice(problem: StatisticsProblem, device: Device, settings: Options) -> Choice | None:
    try:
        choice = select(problem, device, settings) if pays(problem, device, settings) else None
    except NotApplicableError:  # the separate layers may still run, and otherwise say why not
        return None
    if not choice or not isinstance(config := choice.chosen.solution.config, StatisticsInstance):
        return None
    # The plain problem's ranking picks the instance. It must lean towards this one, or each size would compile another.
    heuristic.note_use(Solution(problem.conv, config.owner, config.owner.instances[config.plain_id]), device)
    return choice


def _runner(problem: StatisticsProblem, device: torch.device, settings: Options) -> tuple[Run, bool] | None:
    if not is_traced():
        choice = _choice(problem, describe(device), settings)
        return (choice.run, choice.cacheable) if choice else None
    if not all(type(size) is int for size in problem.conv.x.shape + problem.conv.x.strides):
        return None  # whether it pays depends on the sizes
    with no_dispatch_modes():
        is_worth = pays(problem, describe(device), resolved(settings))
    return runner(problem, device, settings) if is_worth else None


def measured(layer: ConvLayer, operands: Tensors, norm: BatchNormProblem) -> tuple[Passes, bool] | None:
    """What runs the convolution and the norm's training pass, and whether it may be cached. None if not fused."""
    conv, device = layer.problem(FORWARD, operands), operands[0].device
    assert isinstance(conv, ConvProblem)
    if not (found := _runner(StatisticsProblem(conv, norm.running), device, layer.settings)):
        return None
    (convolve, cacheable), norm = found, replace(norm, direction=INFERENCE, running=None)
    normalize, may_cache = runner(norm, device, layer.settings)
    return _passes(convolve, normalize, norm), cacheable and may_cache
