"""The small linear layer's problems."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.named_problem import Specs
from solvent.framework.problem import FORWARD, OpProblem
from solvent.runtime.dtypes import acc_dtype


@dataclass(frozen=True)
class SmallLinearProblem(OpProblem):
    """y = activation(z), where z[n, k] = bias[k] + the sum over c of x[n, c] * weight[k, c], in training.

    Weight and bias are first rounded to x's type, as autocast rounds them. For the backward pass, `fwd` also writes z,
    and as `w` the rounded weight. After its first two, x may have dimensions of size 1, as a 1x1 convolution's input.
    """

    primitive: ClassVar[str] = "small_linear"
    filters: int
    weight: torch.dtype
    bias: torch.dtype | None = None
    activation: Activation | None = None

    def canonicalize(self) -> None:
        x = self.x
        check_fuses(self.activation)
        if len(x.shape) < 2 or any(size != 1 for size in x.shape[2:]) or self.filters < 1:
            raise UsageError(f"x={x} must be a matrix, but for sizes of 1, and filters={self.filters} positive")
        if {self.weight, self.bias} - {None, x.dtype, acc_dtype(x.dtype)}:
            raise UsageError(f"weight and bias must have the type {x.dtype} or {acc_dtype(x.dtype)}")

    @property
    def y(self) -> TensorSpec:
        return TensorSpec.dense((self.x.shape[0], self.filters, *self.x.shape[2:]), self.dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        w, z = TensorSpec.dense((self.filters, *self.x.shape[1:]), self.dtype), self.y if self.activation else None
        weight = replace(w, dtype=self.weight)
        bias = TensorSpec.dense((self.filters,), self.bias) if self.bias else None
        if self.direction == FORWARD:
            rounded = None if self.weight == self.dtype else w
            return {"x": self.x, "weight": weight, "bias": bias}, {"y": self.y, "z": z, "w": rounded}
        dx = TensorSpec.dense(self.x.shape, self.dtype)
        return {"x": self.x, "w": w, "z": z, "dy": self.gradient}, {"dx": dx, "dweight": weight, "dbias": bias}

    @property
    def batch_dims(self) -> Shape:
        return (0,)

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        """Each tensor as a batch of matrices: of one row for each sample, or one matrix for all."""
        if name in ("bias", "dbias"):
            return replace(spec, shape=(1, 1, *spec.shape), strides=(0, 0, *spec.strides))
        (rows, columns), (down, across) = spec.shape[:2], spec.strides[:2]
        if name in ("w", "weight", "dweight"):
            return replace(spec, shape=(1, rows, columns), strides=(0, down, across))
        return replace(spec, shape=(rows, 1, columns), strides=(down, 0, across))

    @property
    def flops(self) -> int:
        return self.x.numel * self.filters * (2 if self.direction == FORWARD else 4)
