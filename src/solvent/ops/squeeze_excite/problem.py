"""Squeeze-and-excite's problems."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BACKWARD, FORWARD, OpProblem
from solvent.runtime.dtypes import acc_dtype

SQUEEZE, EXCITE = "squeeze", "excite"
VECTORS = ("mean", "invstd", "scale", "bias")
SUMS = ("gate", "plain", "weighted", "slopes", "weighted_slopes")
"""The blocks of `sums`, each with a number for every sample and channel. Without a norm there is only the gate.

`plain` sums the gradient that dy gives the activation's input, and `slopes` the activation's slope. In the other two
each term is multiplied by the standardised x."""


@dataclass(frozen=True)
class SqueezeExciteProblem(OpProblem):
    """With a = activation((x - mean) * invstd * scale + bias), which is never stored, there are two stages.

    `squeeze` gives `pooled`, the mean of a over each image. The model turns that into a `gate` of the same shape, and
    `excite` gives y = output_activation(a * gate + residual). Unless the problem `normalizes`, a is x.

    The backward stages run in the other order. `excite` gives the gate's gradient, and `sums`. From those and the
    gradient of `pooled`, `squeeze` gives the rest. It takes mean and invstd to be the batch's own, and its dy is the
    gradient before the output's activation, which `excite` gives as `dresidual`.
    """

    primitive: ClassVar[str] = "squeeze_excite"
    choices: ClassVar = {"stage": (SQUEEZE, EXCITE)}
    stage: str
    normalizes: bool = False
    scale: torch.dtype | None = None
    bias: torch.dtype | None = None
    activation: Activation | None = None
    residual: TensorSpec | None = None
    output_activation: Activation | None = None

    def canonicalize(self) -> None:
        x, is_forward, last = self.x, self.direction == FORWARD, self.output_activation
        check_fuses(self.activation)
        check_fuses(last)
        types = None, x.dtype, acc_dtype(x.dtype)
        rules = (
            (len(x.shape) < 3, f"x={x} must have at least 3 dimensions"),
            (self.scale not in types or self.bias not in types, "scale and bias must have x's type or a wider one"),
            ((self.scale or self.bias or self.activation) and not self.normalizes, "only a norm has an affine part"),
            (self.stage == SQUEEZE and (self.residual or last), "squeeze takes no residual or output_activation"),
            (self.residual and not is_forward, "bwd takes no residual"),
            (self.residual and self.residual.shape != x.shape, f"residual={self.residual} must have x's shape"),
            (last and not is_forward and not last.shows_its_slope(x.dtype), f"y does not show the slope of {last}"),
        )
        for is_broken, complaint in rules:
            if is_broken:
                raise UsageError(complaint)

    @property
    def y(self) -> TensorSpec:
        return packed_like(self.x)

    @property
    def image_dims(self) -> Shape:
        return tuple(range(2, len(self.x.shape)))

    @property
    def pixels(self) -> int:
        return math.prod(self.x.shape[2:])

    @property
    def blocks(self) -> int:
        """How many of `SUMS` the problem has."""
        return len(SUMS) if self.normalizes else 1

    @property
    def pooled(self) -> TensorSpec:
        """The spec of `pooled`, of the gate and of their gradients."""
        return self._per_channel(self.x.shape[0], self.x.dtype)

    @property
    def sums(self) -> TensorSpec:
        return self._per_channel(self.blocks * self.x.shape[0], acc_dtype(self.x.dtype))

    def _per_channel(self, rows: int, dtype: torch.dtype) -> TensorSpec:
        return TensorSpec.dense((rows, self.x.shape[1], *(1 for _ in self.image_dims)), dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        statistic = acc_dtype(self.x.dtype) if self.normalizes else None
        types = zip(VECTORS, (statistic, statistic, self.scale, self.bias), strict=True)
        vectors = {name: TensorSpec.dense(self.x.shape[1:2], dtype) if dtype else None for name, dtype in types}
        if self.direction == FORWARD:
            if self.stage == SQUEEZE:
                return {"x": self.x, **vectors}, {"pooled": self.pooled}
            return {"x": self.x, "gate": self.pooled, "residual": self.residual, **vectors}, {"y": self.y}
        if self.stage == EXCITE:
            y = self.y if self.output_activation else None
            inputs = {"x": self.x, "dy": self.gradient, "y": y, "gate": self.pooled, **vectors}
            return inputs, {"dgate": self.pooled, "sums": self.sums, "dresidual": y}
        x = self.x if self.normalizes else None
        inputs = {"dy": self.gradient, "x": x, "sums": self.sums, "dpooled": self.pooled, **vectors}
        return inputs, {"dx": self.y, "dscale": vectors["scale"], "dbias": vectors["bias"]}

    def backward(self, wanted: Collection[str]) -> Self:
        return replace(self, direction=BACKWARD, residual=None)

    @property
    def batch_dims(self) -> Shape:
        return (1,)

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        if len(spec.shape) > 1:
            return spec
        return replace(self._per_channel(1, spec.dtype), alignment=spec.alignment)

    @property
    def flops(self) -> int:
        return self.x.numel * (2 if self.direction == FORWARD else 4) * (1 + self.normalizes)
