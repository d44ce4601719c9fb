"""Batch norm's derivatives in PyTorch's operators, for where they must be differentiated again or pushed forward."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.framework.standardizing import standardized
from solvent.runtime.dtypes import acc_dtype


class Linearized:
    """Batch norm around one point. `running` is the frozen mean and variance, or None in training."""

    def __init__(
        self,
        tensors: tuple[Any, ...],
        running: tuple[Tensor, Tensor] | None,
        activation: Activation | None,
        eps: float,
    ) -> None:
        """`tensors` are x, y, the residual, the weight and the bias. A ReLU needs y or else the last three."""
        x, y, residual, weight, bias = tensors
        self._dims, self._type = (0, *range(2, x.dim())), acc_dtype(x.dtype)
        self._is_frozen, self._activation, x = running is not None, activation, x.to(self._type)
        if running:
            invstd = (self._wide(running[1]) + eps).rsqrt()
            self._standard = (x - self._wide(running[0])) * invstd
        else:
            self._standard, _, invstd = standardized(x, self._dims, eps)
        self._gain: Tensor = invstd * self._wide(weight, 1)
        self._z = self._standard * self._wide(weight, 1) + self._wide(bias) + self._wide(residual) if y is None else y

    def gradients(self, dy: Tensor) -> dict[str, Tensor]:
        dz = self._through_activation(dy.to(self._type))
        dscale, dbias = (dz * self._standard).sum(self._dims), dz.sum(self._dims)
        return {"dx": self._through_statistics(dz), "dscale": dscale, "dbias": dbias, "dresidual": dz}

    def tangent(self, dx: Tensor, dresidual: Any, dweight: Any, dbias: Any) -> Tensor:
        others = self._standard * self._wide(dweight) + self._wide(dbias) + self._wide(dresidual)
        return self._through_activation(self._through_statistics(dx.to(self._type)) + others).to(dx.dtype)

    def _through_activation(self, change: Tensor) -> Tensor:
        return self._activation.gradient(self._z, change) if self._activation else change

    def _through_statistics(self, change: Tensor) -> Tensor:
        """The Jacobian is symmetric, so this serves both ways."""
        if not self._is_frozen:
            along = (change * self._standard).mean(self._dims, keepdim=True)
            change = change - change.mean(self._dims, keepdim=True) - self._standard * along
        return change * self._gain

    def _wide(self, tensor: Tensor | None, absent: float = 0) -> Any:
        if tensor is None:
            return absent
        return (tensor.view(-1, *[1] * (len(self._dims) - 1)) if tensor.dim() == 1 else tensor).to(self._type)
