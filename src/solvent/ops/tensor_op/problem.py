"""Problems of tensor operations and transforms."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import in_order, memory_order
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BACKWARD, FORWARD, OpProblem

BINARY = ("add", "mul", "min", "max")


@dataclass(frozen=True)
class TensorOpProblem(OpProblem):
    """y = op(alpha1 * x, alpha2 * other) + beta * old. All have one rank, and broadcast.

    Without `other`, it is 1. `copy` gives its first operand and `set` its second. The gradients of the linear
    operations are forward problems, so only `min` and `max` have a backward one. It gives both at y's shape.
    """

    primitive: ClassVar[str] = "tensor_op"
    choices: ClassVar = {"op": (*BINARY, "copy", "set")}
    op: str
    other: TensorSpec | None = None
    old: TensorSpec | None = None
    scaled: bool = False
    """Whether each call gives alpha1, alpha2 and beta. Otherwise all are 1."""
    to: torch.dtype | None = None
    """y's type, if not x's."""
    order: Shape | None = None
    """y's dimensions in memory, outermost first, if not as its inputs have them."""

    def canonicalize(self) -> None:
        for name, spec in self.given_specs.items():
            sizes = zip(spec.shape, self.logical_shape, strict=False)
            if len(spec.shape) != len(self.x.shape) or any(size not in (1, full) for size, full in sizes):
                raise UsageError(f"{name}={spec} must have as many dimensions as x={self.x}, and broadcast with it")
        if self.other and self.op not in BINARY:
            raise UsageError(f"op={self.op} takes no other=")
        if self.direction != FORWARD and (self.op not in ("min", "max") or self.old or self.to):
            raise UsageError("a backward problem needs op=min or op=max, and takes neither old= nor to=")
        if self.to == self.x.dtype:
            self.set(to=None)
        if self.y == in_order(self.logical_shape, self._natural_order, self.y.dtype):
            self.set(order=None)

    @property
    def _operands(self) -> list[TensorSpec]:
        return [spec for spec in (self.x, self.other, self.old) if spec and len(spec.shape) == len(self.x.shape)]

    @property
    def _natural_order(self) -> Shape:
        return memory_order(self.logical_shape, *self._operands)

    @property
    def logical_shape(self) -> Shape:
        return tuple(map(max, zip(*(spec.shape for spec in self._operands), strict=True)))

    @property
    def y(self) -> TensorSpec:
        return in_order(self.logical_shape, self.order or self._natural_order, self.to or self.x.dtype)

    def tensors(self) -> tuple[Specs, Specs]:
        if self.direction == FORWARD:
            return {"x": self.x, "other": self.other, "old": self.old}, {"y": self.y}
        return {"x": self.x, "other": self.other, "dy": self.gradient}, {"dx": self.y, "dother": self.other and self.y}

    def backward(self, wanted: Collection[str]) -> Self:
        return replace(self, direction=BACKWARD, old=None)

    @property
    def scalars(self) -> dict[str, float]:
        return {"alpha1": 0.75, "alpha2": -1.5, "beta": 0.5} if self.scaled else {}

    @property
    def batch_dims(self) -> Shape:
        return tuple(range(len(self.x.shape)))

    @property
    def bytes(self) -> int:
        return self.data_bytes - (self.op == "set") * min(self.x.numel, self.x.span) * self.x.dtype.itemsize
