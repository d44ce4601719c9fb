"""Reduction problems."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BLEND, FORWARD, OpProblem, checked_dims

OPERATIONS = ("sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2")
"""The operations, in MIOpen's order."""
EXTREMES = ("min", "max", "absmax")


@dataclass(frozen=True)
class ReduceProblem(OpProblem):
    """A reduction over `dims`. y is contiguous, and keeps those with a size of 1.

    An index counts through `dims` in order, and names the first extreme. That element alone then gets the gradient,
    which equal extremes otherwise share.
    """

    primitive: ClassVar[str] = "reduce"
    choices: ClassVar = {"op": OPERATIONS}
    op: str
    dims: Shape
    indices: bool = False
    blended: bool = False
    """y is alpha * result + beta * old."""
    last_nan: bool = False
    """Among NaNs the index names the last, as pooling's does."""

    def canonicalize(self) -> None:
        self.set(dims=checked_dims(self.dims, self.x))
        if self.indices and self.op not in EXTREMES:
            raise UsageError(f"only {', '.join(EXTREMES)} have indices, not {self.op}")
        self.set(last_nan=self.last_nan and self.indices and self.direction == FORWARD)
        if self.blended and self.direction != FORWARD:
            raise UsageError("only a forward problem can be blended")

    @property
    def y(self) -> TensorSpec:
        return TensorSpec.dense(
            [1 if dim in self.dims else size for dim, size in enumerate(self.x.shape)], self.x.dtype
        )

    def tensors(self) -> tuple[Specs, Specs]:
        y, op = self.y, self.op
        indices = TensorSpec.dense(y.shape, torch.int64) if self.indices else None
        if self.direction == FORWARD:
            return {"x": self.x, "old": y if self.blended else None}, {"y": y, "indices": indices}
        needs_x = op not in ("sum", "mean", *("min", "max") * self.indices)
        needs_y = op == "norm2" or (op in EXTREMES and not self.indices)
        inputs = {
            "dy": self.gradient,
            "x": self.x if needs_x else None,
            "y": y if needs_y else None,
            "indices": indices,
        }
        return inputs, {"dx": packed_like(self.x)}

    @property
    def scalars(self) -> dict[str, float]:
        return BLEND if self.blended else {}

    @property
    def batch_dims(self) -> Shape:
        return tuple(dim for dim in range(len(self.x.shape)) if dim not in self.dims)

    @property
    def length(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.dims)

    @property
    def squares_may_leave_range(self) -> bool:
        """Whether the reduction adds squares that can overflow or vanish in fp32, although their root would not."""
        return self.op == "norm2" and self.x.dtype in (torch.float32, torch.bfloat16)
