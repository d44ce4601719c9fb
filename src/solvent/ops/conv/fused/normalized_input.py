"""Differentiates a layer whose input is the result of a `DeferredInput` norm, and so is never stored.

The node saves the norm's input and vectors, and wgrad applies them again as it loads. Dgrad's result is the gradient of
the norm's result, which the norm's own node expects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from solvent.core.calls import check_has_memory, is_differentiating
from solvent.core.options import Options
from solvent.framework.autograd import Gradients
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.activated_input import PrologueLayer
from solvent.ops.conv.fused.linked_input import LinkedStep
from solvent.ops.conv.fused.prologue import stored_result
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD
from solvent.ops.conv.prologue import Prologue


class NormalizedLayer:
    """The gradients of a layer with such an input. `given` has the prologue's vectors, by their names in a problem."""

    def __init__(self, layer: ConvLayer, prologue: Prologue) -> None:
        self.layer, self.loading, self.vectors = layer, PrologueLayer.around(layer, prologue), tuple(prologue.vectors)
        self.stored = functools.partial(stored_result, prologue)

    def gradients(self, wanted: tuple[str, ...], dz: Tensor, x: Any, w: Any, given: Given) -> Gradients:
        """As `ConvLayer.gradients`."""
        if "b" not in wanted:
            return self.layer.gradients(FORWARD, wanted, dz, None, w)
        if is_differentiating(dz, x, w):
            return self.layer.gradients(FORWARD, wanted, dz, self.stored(x, given), w)
        tensors = x, dz, *map(given.get, self.vectors)
        found: Gradients = dispatch(self._resolve_wgrad, tensors, ("bias" in wanted,), self.layer.settings)
        left = tuple(name for name in wanted if f"d{name}" not in found)
        return {**found, **self.layer.gradients(FORWARD, left, dz, None, w)} if left else found

    def _resolve_wgrad(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        (x, dz, *_), (wants_bias,) = tensors, arguments
        check_has_memory("a gradient", dz)
        both = self.loading.bind_with_bias(x, dz) if wants_bias else None
        run, cacheable = both or self.loading.bind(BACKWARD_WEIGHTS, (x, dz))
        return lambda *given: dict(zip(("db", "dbias"), run(given), strict=False)), cacheable


class NormalizedStep(FusedStep, node="SolventNormalizedConvolution"):
    def __init__(self, layer: ConvLayer, *arguments: Any, **fields: Any) -> None:
        super().__init__(layer, *arguments, **fields)
        self._normalized = NormalizedLayer(layer, fields["prologue"])

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        vectors = self._normalized.vectors if "b" in wanted else ()
        return {**super().saved_for_backward(wanted), **{name: name for name in vectors}}

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        return self._normalized.gradients(wanted, dz, given.get("a"), given.get("b"), given)


class LinkedNormalizedStep(LinkedStep, NormalizedStep, node="SolventLinkedNormalizedConvolution"):
    """Its dgrad kernel may also gather the norm's backward sums."""
