"""The differentiable function of tap sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.core.options import Options
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework import custom_ops
from solvent.framework.arguments import check_floats
from solvent.framework.autocast import autocast_type
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call
from solvent.framework.problem import FORWARD
from solvent.ops.tap_sum.problem import TapSumProblem


def sum_taps(weight: Tensor, factors: Shape, channels_last: bool, divisor: int) -> Tensor:
    """The weight of a transposed convolution that equals nearest upsampling and then a convolution with `weight`.

    Under autocast, fp32 taps are summed before they are narrowed, so that each is rounded once.
    """
    arguments = factors, autocast_type(weight), channels_last, divisor
    return call(_resolve, (weight,), arguments)  # type: ignore[no-any-return]


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (weight,) = tensors
    check_floats({"weight": weight})
    problem = TapSumProblem(FORWARD, TensorSpec.of(weight), *arguments)
    return Operation(problem, {"x": weight}, settings).resolved()


custom_ops.define("tap_sum", Operation.replay, TapSumProblem)
