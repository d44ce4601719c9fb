"""Batch norm's derivatives in PyTorch's operators, for where they must be differentiated again or pushed forward."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.framework.named_problem import Given
from solvent.framework.standardizing import standardized
from solvent.runtime.dtypes import acc_dtype


class Linearized:
    """Batch norm's first derivatives at one point."""

    def __init__(self, given: Given, activation: Activation | None, eps: float) -> None:
        """`given` has the inputs of a backward problem by name. With running statistics, the norm is frozen."""
        x, y, residual, weight, bias = given["x"], *map(given.get, ("y", "residual", "scale", "bias"))
        self._dims, self._type = (0, *range(2, x.dim())), acc_dtype(x.dtype)
        self._is_frozen, self._activation, x = given.get("running_mean") is not None, activation, x.to(self._type)
        if self._is_frozen:
            invstd = (self._wide(given["running_var"]) + eps).rsqrt()
            self._standard = (x - self._wide(given["running_mean"])) * invstd
        else:
            self._standard, _, invstd = standardized(x, self._dims, eps)
        self._gain: Tensor = invstd * self._wide(weight, 1)
        self._z = self._standard * self._wide(weight, 1) + self._wide(bias) + self._wide(residual) if y is None else y

    def gradients(self, dy: Tensor) -> dict[str, Tensor]:
        dz = self._through_activation(dy.to(self._type))
        dscale, dbias = (dz * self._standard).sum(self._dims), dz.sum(self._dims)
        return {"dx": self._through_statistics(dz), "dscale": dscale, "dbias": dbias, "dresidual": dz}

    def tangent(self, tangents: Given) -> Tensor:
        dx, dresidual, dweight, dbias = tangents["dx"], *map(tangents.get, ("dresidual", "dscale", "dbias"))
        others = self._standard * self._wide(dweight) + self._wide(dbias) + self._wide(dresidual)
        return self._through_activation(self._through_statistics(dx.to(self._type)) + others).to(dx.dtype)

    def _through_activation(self, change: Tensor) -> Tensor:
        return self._activation.gradient(self._z, change) if self._activation else change

    def _through_statistics(self, change: Tensor) -> Tensor:
        """Multiplies by the normalisation's Jacobian, which is symmetric, so this serves both modes."""
        if not self._is_frozen:
            along = (change * self._standard).mean(self._dims, keepdim=True)
            change = change - change.mean(self._dims, keepdim=True) - self._standard * along
        return change * self._gain

    def _wide(self, tensor: Tensor | None, absent: float = 0) -> Any:
        if tensor is None:
            return absent
        return (tensor.view(-1, *[1] * (len(self._dims) - 1)) if tensor.dim() == 1 else tensor).to(self._type)
