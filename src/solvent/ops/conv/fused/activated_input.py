"""Differentiates a layer whose input is an activation's result that is never stored.

The node saves the activation's input. wgrad activates it again as it loads, and dgrad's result gets the slope.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.framework.autograd import Gradients
from solvent.framework.named_problem import Given
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.prologue import Prologue


@dataclass(frozen=True, eq=False, kw_only=True)
class PrologueLayer(ConvLayer):
    """A layer whose wgrad has a prologue. That is not bilinear, so its gradients cannot be differentiated."""

    prologue: Prologue

    @classmethod
    def around(cls, layer: ConvLayer, prologue: Prologue) -> PrologueLayer:
        return cls(layer.geometry, layer.channels_last, layer.settings, layer.keep_weight_layout, prologue=prologue)

    def problem(self, direction: str, operands: Tensors, **epilogue: Any) -> ConvProblem | BiasProblem:
        prologue = self.prologue if direction == BACKWARD_WEIGHTS else None
        return super().problem(direction, operands, **epilogue, prologue=prologue)


class ActivatedStep(FusedStep, node="SolventActivatedConvolution"):
    """A `FusedStep` whose prologue is an activation alone."""

    def __init__(self, layer: ConvLayer, *arguments: Any, **fields: Any) -> None:
        super().__init__(layer, *arguments, **fields)
        self._before = fields["prologue"].activation
        self._loading = PrologueLayer.around(layer, fields["prologue"])

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {**super().saved_for_backward(wanted), **({"a": "a"} if "a" in wanted else {})}

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        x, w = given.get("a"), given.get("b")
        if "b" not in wanted:
            found = super()._layer_gradients(wanted, dz, given)
        elif self.direction == FORWARD and not is_differentiating(dz, x, w):
            found = self._loading.gradients(FORWARD, wanted, dz, x, w)
        else:
            found = self.layer.gradients(self.direction, wanted, dz, self._before.value(x), w)
        return {**found, "da": self._before.gradient(x, found["da"])} if "a" in wanted else found
