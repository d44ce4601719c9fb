"""Local response normalisation's problems."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import FORWARD, OpProblem

_MAX_TAPS = 2**16


@dataclass(frozen=True)
class LrnProblem(OpProblem):
    """y = x * (k + alpha * the mean of x^2 over a window) ^ -beta. What lies outside x counts as 0.

    The window starts size // 2 before its element.
    """

    primitive: ClassVar[str] = "lrn"
    size: int
    within: bool = False
    """The window spans each spatial dimension, and not the channels."""

    def canonicalize(self) -> None:
        if not 3 <= len(self.x.shape) <= (5 if self.within else 64):
            raise UsageError(f"x={self.x} must have at least 3 dimensions, and at most 5 for a window within channels")
        if self.size < 1 or self.taps > _MAX_TAPS:
            raise UsageError(f"size={self.size} must be positive, and make a window of at most 2^16 elements")

    @property
    def dims(self) -> Shape:
        return tuple(range(2, len(self.x.shape))) if self.within else (1,)

    @property
    def taps(self) -> int:
        return int(self.size ** len(self.dims))

    @property
    def y(self) -> TensorSpec:
        return packed_like(self.x)

    def tensors(self) -> tuple[Specs, Specs]:
        if self.direction == FORWARD:
            return {"x": self.x}, {"y": self.y}
        return {"x": self.x, "dy": self.gradient}, {"dx": self.y}

    @property
    def scalars(self) -> dict[str, float]:
        return {"alpha": 3.0, "beta": 0.75, "k": 0.5}

    @property
    def batch_dims(self) -> Shape:
        return tuple(dim for dim in range(len(self.x.shape)) if dim not in self.dims)

    @property
    def flops(self) -> int:
        return 2 * self.x.numel * self.taps * (1 if self.direction == FORWARD else 2)
