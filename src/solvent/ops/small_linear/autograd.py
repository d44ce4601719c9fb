"""The small linear layer as one node of autograd's graph, with the casts of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework import custom_ops
from solvent.framework.autograd import Gradients, Operation
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.ops.small_linear.problem import SmallLinearProblem


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """`activation(linear(x, weight, bias))` in x's type. x and the weight may have further dimensions of size 1."""
    return dispatch(_resolve, (x, weight, bias), (activation,), CURRENT.get(), (weight, bias))  # type: ignore[no-any-return]


class SmallLinear(Operation, node="SolventSmallLinear"):
    """Like autocast, it saves the rounded weight, so the parameter may change before the backward pass.

    Its one scalar holds the parameters, which give higher derivatives their path.
    """

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        outputs = self.problem.named_outputs
        return {"x": "x", "w": "w" if "w" in outputs else "weight"} | ({"z": "z"} if "z" in outputs else {})

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        if torch.is_grad_enabled():  # what was saved must depend on the arguments again
            x, saved, (weight, bias) = given["x"], dict(given), scalars[0]
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
            saved["w"] = given["w"].detach() + (weight - weight.detach())
            if "z" in saved:
                again = F.linear(x.flatten(1), saved["w"].flatten(1), bias).view_as(saved["z"])
                saved["z"] = saved["z"] + (again - again.detach())
            given = saved
        return super().gradients(given, wanted, scalars)


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x, weight, bias), (name,) = tensors, arguments
    types = weight.dtype, None if bias is None else bias.dtype
    activation = None if name is None else Activation.parse(name)
    problem = SmallLinearProblem(FORWARD, TensorSpec.of(x), weight.shape[0], *types, activation)
    return SmallLinear(problem, {"x": x, "weight": weight, "bias": bias}, settings, ("parameters",)).resolved()


custom_ops.define("small_linear", None, SmallLinearProblem)
