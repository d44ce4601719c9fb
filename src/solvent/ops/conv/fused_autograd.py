"""Differentiates a fused convolution: the activation by PyTorch's operators, and the rest as a plain layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.dispatch import Run
from solvent.framework.named_problem import Given
from solvent.ops.conv.autograd import OPERANDS, SOURCE_NAMES, ConvLayer, ConvStep
from solvent.ops.conv.prologue import VECTORS
from solvent.runtime.dtypes import acc_dtype

_TENSORS = (*OPERANDS, "residual")


class FusedStep(ConvStep, node="SolventFusedConvolution"):
    """A layer with its epilogue. Call it with input, weight, bias, residual, alpha and beta."""

    scalar_names: ClassVar[tuple[str, ...]] = ("alpha", "beta")

    def __init__(
        self,
        layer: ConvLayer,
        direction: str,
        tensors: Sequence[Any],
        activation: Activation | None,
        scaled: bool,
        recompute: Callable[..., Tensor] | None = None,
        measure: Callable[[Given], tuple[Run, bool] | None] | None = None,
        **source: Any,
    ) -> None:
        """`recompute` is the same call without the activation, for one whose slope cannot be told from its output.

        `source` has the problem's fields for a prologue, whose vectors then follow the residual. Given the fields,
        `measure` may return what also gathers a norm's statistics.
        """
        self._activation, self._recompute = activation, recompute
        given = dict(zip((*_TENSORS, *VECTORS, *SOURCE_NAMES[1:]), tensors, strict=False))
        residual = None if given["residual"] is None else TensorSpec.of(given["residual"])
        epilogue = {"residual": residual, "activation": activation, "scaled": scaled}
        measured = measure(epilogue | source) if measure else None
        super().__init__(layer, direction, given, self.scalar_names, measured, **epilogue, **source)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        if self._recompute:
            return {name: name for name in _TENSORS}
        return {**super().saved_for_backward(wanted), **({"y": "y"} if self._activation else {})}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        (alpha, beta), a, b = scalars, given.get("a"), given.get("b")
        dz = self._times_slope(given["dy"], given, scalars)
        scaled = _times(dz, alpha)
        if alpha == 1 or (a is None and b is None):
            found = self._layer_gradients(wanted, dz, given)
        else:  # alpha does not scale the bias
            operands = tuple(name for name in wanted if name != "bias")
            found = self._layer_gradients(operands, scaled, given)
            if "bias" in wanted:
                found = {**found, **self.layer.gradients(self.direction, ("bias",), dz, None, None)}
        if "residual" not in wanted:
            return found
        return {**found, "dresidual": scaled if beta == alpha else _times(dz, beta)}

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        return self.layer.gradients(self.direction, wanted, dz, given.get("a"), given.get("b"))

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        alpha, beta = scalars
        dz = _times(super().tangent({**given, "dbias": None}, ()), alpha)
        if "dbias" in given:
            dz = dz + given["dbias"].view(-1, *(1,) * (dz.dim() - 2))
        if "dresidual" in given:
            dz = dz + _times(given["dresidual"], beta)
        return self._times_slope(dz, given, scalars)

    def _times_slope(self, change: Tensor, given: Given, scalars: Sequence[float]) -> Tensor:
        if self._activation is None:
            return change
        if self._recompute is None:
            return self._activation.gradient(given["y"], change)
        z, wide = self._recompute(*map(given.get, _TENSORS), *scalars), acc_dtype(change.dtype)
        return self._activation.gradient(z.to(wide), change.to(wide)).to(change.dtype)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
