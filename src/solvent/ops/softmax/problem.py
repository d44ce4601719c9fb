"""Softmax problems."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BLEND, FORWARD, OpProblem, checked_dims


@dataclass(frozen=True)
class SoftmaxProblem(OpProblem):
    """Softmax over all of `dims` together, with contiguous results. `bwd` reads y, and takes only x's shape."""

    primitive: ClassVar[str] = "softmax"
    dims: Shape
    log: bool = False
    blended: bool = False
    """The output is alpha * result + beta * old."""

    def canonicalize(self) -> None:
        self.set(dims=checked_dims(self.dims, self.x), x=self.x if self.direction == FORWARD else self.y)

    @property
    def y(self) -> TensorSpec:
        return TensorSpec.dense(self.x.shape, self.x.dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        old = self.y if self.blended else None
        if self.direction == FORWARD:
            return {"x": self.x, "old": old}, {"y": self.y}
        return {"y": self.y, "dy": self.gradient, "old": old}, {"dx": self.y}

    @property
    def scalars(self) -> dict[str, float]:
        return BLEND if self.blended else {}

    @property
    def batch_dims(self) -> Shape:
        return tuple(dim for dim in range(len(self.x.shape)) if dim not in self.dims)

    @property
    def length(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.dims)
