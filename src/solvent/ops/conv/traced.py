"""The operator `torch.ops.solvent.conv`, which a tracer records for each direction of a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.framework import custom_ops
from solvent.framework.autocast import activated
from solvent.ops.conv.arguments import Geometry
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.ops.conv.problem import BACKWARD_DATA, BIAS_GRADIENT, ConvProblem
from solvent.ops.conv.solvers.source import changed_source
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.ops.conv.sums_problem import SumsProblem


def _replay(problem: ConvProblem | BiasProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    if isinstance(problem, BiasProblem):
        return (inputs[0].sum((0, *range(2, inputs[0].dim()))),)
    if problem.changes_source:
        given, (_, *others) = problem.by_name(inputs), (*problem.unfused.named_inputs, *problem.scalars)
        source = changed_source(problem, given, (slice(None),) * (problem.rank + 2)).to(problem.dtype)
        return _replay(problem.unfused, [source, *map(given.get, others)], settings)
    shapes = problem.x.shape, problem.w.shape, problem.y.shape
    windows = problem.stride, problem.padding, problem.dilation
    geometry = Geometry(*shapes, *windows, problem.groups, problem.direction == BACKWARD_DATA, (0,) * problem.rank)
    layer = ConvLayer(geometry, not problem.outputs[0].is_channels_first, settings)
    if BIAS_GRADIENT in problem.features:
        return layer.run(problem.direction, *inputs), *_replay(BiasProblem(problem.y), inputs[1:], settings)
    if not problem.is_fused:
        return (layer.run(problem.direction, *inputs),)
    (a, b), given = inputs[:2], problem.by_name(inputs)
    bias, residual = given.get("bias"), given.get("residual")
    activation = problem.activation
    inner = activation if activation and activation.shows_its_slope(a.dtype) else None
    step = FusedStep(layer, problem.direction, (a, b, bias, residual), inner, problem.scaled)
    z = step(a, b, bias, residual, given.get("alpha", 1.0), given.get("beta", 1.0))
    return (z if inner else activated(activation, z),)


custom_ops.define("conv", _replay, ConvProblem, BiasProblem, StatisticsProblem, SumsProblem, max_updating_outputs=3)
