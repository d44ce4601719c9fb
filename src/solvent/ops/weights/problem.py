"""The problem of preparing weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from solvent.core.tensor_spec import FULL_ALIGNMENT, Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.problem_lines import TensorList
from solvent.runtime.dtypes import acc_dtype

GAIN, NORM = "gain", "norm"
MAX_GROUP = 16
"""The weights that one launch prepares."""


def vector_shape(weight: Sequence[int]) -> Shape:
    """The shape of g, which has a number for each filter and broadcasts to the weight."""
    return weight[0], *[1] * (len(weight) - 1)


@dataclass(frozen=True)
class WeightsProblem(NamedProblem):
    """Each tensor of y is the one of w, in another type or layout. A filter is a slice along the first dimension.

    With the factor `gain`, filter k is multiplied by g[k]. With `norm`, it is scaled to the Euclidean length g[k],
    which is weight norm. `bwd` gives the gradients of w, and with `norm` those of g too.
    """

    primitive: ClassVar[str] = "weights"
    directions: ClassVar = (FORWARD, BACKWARD)
    choices: ClassVar = {"factor": (GAIN, NORM)}
    direction: str
    w: TensorList
    y: TensorList
    factor: str | None = None
    deterministic: bool = False

    def canonicalize(self) -> None:
        if not self.w or [spec.shape for spec in self.w] != [spec.shape for spec in self.y]:
            raise UsageError("w= and y= must list the same shapes")
        for specs in (self.w, self.y):
            if not all(spec.shape and spec.is_packed and spec.dtype == specs[0].dtype for spec in specs):
                raise UsageError("the tensors of a list must be packed, have a dimension, and have one type")
        results = "y" if self.direction == FORWARD else "w"
        self.set(**{results: tuple(replace(spec, alignment=FULL_ALIGNMENT) for spec in getattr(self, results))})

    def tensors(self) -> tuple[Specs, Specs]:
        w, dtype = self.w, self.dtype if self.factor == NORM else acc_dtype(self.dtype)
        g = tuple(TensorSpec.dense(vector_shape(spec.shape), dtype) for spec in w) if self.factor else ()
        if self.direction == FORWARD:
            return {"w": w, "g": g}, {"y": self.y}
        if self.factor == NORM:
            return {"dy": self.y, "g": g, "w": w}, {"dw": w, "dg": g}
        return {"dy": self.y, "g": g}, {"dw": w}

    @property
    def flops(self) -> int:
        return sum(spec.numel for spec in self.w)
