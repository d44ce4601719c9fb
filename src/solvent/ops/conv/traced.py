"""A layer as a tracer sees it: each direction is a call of `torch.ops.solvent.conv`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch._guards import detect_fake_mode

from solvent.core.calls import is_traced
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.framework import custom_ops
from solvent.framework.arguments import has_no_work
from solvent.framework.dispatch import runner
from solvent.ops.conv.arguments import Geometry, wants_channels_last
from solvent.ops.conv.autograd import ConvLayer, ConvStep
from solvent.ops.conv.fused.activation_autograd import FusedStep
from solvent.ops.conv.problem import BACKWARD_DATA, BiasProblem, ConvProblem, Norm, StatisticsProblem


def layer_of(
    input: Tensor, weight: Tensor, geometry: Geometry, settings: Options, channels_last: bool = False
) -> ConvLayer:
    """Its results have PyTorch's layout, unless `channels_last` asks for that one."""
    if channels_last:
        return (_TracedLayer if is_traced() else ConvLayer)(geometry, True, settings, weight.is_contiguous())
    if not is_traced():
        return ConvLayer(geometry, wants_channels_last(input, weight, geometry), settings)
    # PyTorch's choice of back end turns on sizes. The first sizes fix the layout, and others must not recompile.
    shapes = getattr(detect_fake_mode(), "shape_env", None)
    with shapes.suppress_guards() if shapes else nullcontext():
        return _TracedLayer(geometry, wants_channels_last(input, weight, geometry), settings)


def step_of(layer: ConvLayer, direction: str, operands: Tensors, **epilogue: Any) -> ConvStep:
    has_work = is_traced() and not any(map(has_no_work, operands)) and 0 not in layer.result_shape(direction)
    return (_TracedStep if has_work else ConvStep)(layer, direction, operands, **epilogue)


class _TracedLayer(ConvLayer):
    """It caches nothing, as symbolic sizes make no key."""

    def run(self, direction: str, a: Tensor, b: Any = None, bias: Tensor | None = None) -> Tensor:
        if not is_traced():
            return super().run(direction, a, b, bias)
        return step_of(self, direction, [t for t in (a, b, bias) if t is not None]).call(a, b, bias)


class _TracedStep(ConvStep):
    def __init__(self, layer: ConvLayer, direction: str, operands: Tensors, **epilogue: Any) -> None:
        self.layer, self.direction = layer, direction
        problem = layer.problem(direction, operands, **epilogue)
        self.compute, self.cacheable = runner(problem, operands[0].device, layer.settings)


def _replay(problem: ConvProblem | BiasProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    if isinstance(problem, BiasProblem):
        return (inputs[0].sum((0, *range(2, inputs[0].dim()))),)
    shapes = problem.x.shape, problem.w.shape, problem.y.shape
    windows = problem.stride, problem.padding, problem.dilation
    geometry = Geometry(*shapes, *windows, problem.groups, problem.direction == BACKWARD_DATA, (0,) * problem.rank)
    layer = _TracedLayer(geometry, not problem.outputs[0].is_channels_first, settings)
    if not problem.is_fused:
        return (layer.run(problem.direction, *inputs),)
    a, b, *rest = inputs
    bias, residual = (rest.pop(0) if spec else None for spec in (problem.bias, problem.residual))
    activation = problem.activation
    inner = activation if activation and activation.shows_its_slope(a.dtype) else None
    epilogue = {"residual": problem.residual, "activation": inner, "scaled": problem.scaled}
    step = step_of(layer, problem.direction, (a, b) if bias is None else (a, b, bias), **epilogue)
    z = FusedStep(step, inner, problem.scaled, None)(a, b, bias, residual, *(rest or (1.0, 1.0)))
    return (activation.value(z) if activation and not inner else z,)


custom_ops.define("conv", _replay, ConvProblem, BiasProblem, StatisticsProblem, Norm, updating=3)
