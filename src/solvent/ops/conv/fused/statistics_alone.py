"""A convolution in training with the statistics of the batch norm after it, which a later kernel applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.core.calls import frozen, is_differentiating
from solvent.core.options import CURRENT, Options
from solvent.framework.arguments import check_floats
from solvent.framework.autocast import autocast
from solvent.framework.autograd import Differentiable
from solvent.framework.dispatch import Run, dispatch
from solvent.ops.batch_norm.arguments import SCALARS, is_plain
from solvent.ops.conv.arguments import geometry
from solvent.ops.conv.autograd import OPERANDS, ConvLayer, ConvStep, with_own_input
from solvent.ops.conv.fused.batch_norm_stats import pays, plain
from solvent.ops.conv.problem import FORWARD, ConvProblem
from solvent.ops.conv.selection import runner_if
from solvent.ops.conv.statistics_problem import RUNNING, StatisticsProblem

_RESULTS = "y", "mean", "invstd"


def measured_convolution(
    x: Tensor,
    arguments: Sequence[Any],
    running: tuple[Tensor | None, Tensor | None],
    eps: float,
    momentum: float,
    channels_last: bool,
) -> Sequence[Tensor] | None:
    """The result, its mean and its invstd. None, with nothing done, where gathering them would not pay.

    `arguments` are those of `convolution` after the input. Running statistics are updated.
    """
    weight, bias, *layer = arguments
    tensors = autocast(x), autocast(weight), autocast(bias), *running
    return dispatch(_resolve, tensors, (*layer, channels_last), CURRENT.get(), eps, momentum)  # type: ignore[no-any-return]


class _Measuring(ConvStep, node="SolventMeasuredConvolution"):
    def __init__(self, layer: ConvLayer, problem: StatisticsProblem, run: Run, cacheable: bool) -> None:
        self.layer, self.direction = layer, FORWARD
        inputs = "a", "b", *[*problem.named_inputs][2:], *problem.scalars
        names = *OPERANDS, *RUNNING
        Differentiable.__init__(
            self, run, cacheable, names=names, scalars=SCALARS, inputs=inputs, outputs=_RESULTS, results=_RESULTS
        )


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x, w, bias, mean, var), (*sizes, channels_last) = tensors, frozen(arguments)
    check_floats({"input": x, "weight": w, "bias": bias}, same_type=True)
    shapes = geometry(tuple(x.shape), tuple(w.shape), None if bias is None else tuple(bias.shape), *sizes)
    if shapes.transposed or not (x.numel() and is_plain(mean) and is_plain(var)) or is_differentiating(mean, var):
        return lambda *_: None, True
    layer = ConvLayer.of(x, w, shapes, settings, channels_last)
    conv = layer.problem(FORWARD, [x, w] if bias is None else [x, w, bias])
    assert isinstance(conv, ConvProblem)
    problem = StatisticsProblem(conv, None if mean is None else mean.dtype)
    if not (found := runner_if(pays, plain, problem, x.device, settings)):
        return lambda *_: None, True
    call, cacheable = _Measuring(layer, problem, *found).resolved()
    return with_own_input(call, layer), cacheable
