"""Activation problems."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BACKWARD, FORWARD, OpProblem

_SLOPE_FROM_RESULT = Activation.parse("sigmoid"), Activation.parse("tanh")


@dataclass(frozen=True)
class ActivationProblem(OpProblem):
    """y = function(x), or PReLU with `slopes` weights: one, or one for each index of dimension 1."""

    primitive: ClassVar[str] = "activation"
    function: Activation | None = None
    slopes: int | None = None
    inplace: bool = False
    from_result: bool = False
    """The backward problem is given y in place of x."""

    def canonicalize(self) -> None:
        if (self.function is None) == (self.slopes is None):
            raise UsageError("an activation needs either function=, or slopes= for PReLU")
        if self.slopes not in (None, 1, *self.x.shape[1:2]):
            raise UsageError(f"slopes={self.slopes} must be 1 or the channels of x={self.x}")
        if self.inplace and (self.slopes or self.direction == BACKWARD or self.x.strides != self.y.strides):
            raise UsageError("inplace needs a forward problem with function=, and an x without gaps or overlaps")
        if self.from_result and (self.direction == FORWARD or self.function not in _SLOPE_FROM_RESULT):
            raise UsageError("from_result needs a backward problem of sigmoid or tanh")

    @property
    def y(self) -> TensorSpec:
        return packed_like(self.x)

    def tensors(self) -> tuple[Specs, Specs]:
        weight = TensorSpec.dense((self.slopes,), self.x.dtype) if self.slopes else None
        if self.direction == FORWARD:
            return {"x": self.x, "weight": weight}, {"y": None if self.inplace else self.y}
        return {"x": self.x, "weight": weight, "dy": self.gradient}, {"dx": self.y, "dweight": weight}

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        if name not in ("weight", "dweight"):
            return spec
        return TensorSpec.dense([spec.numel if dim == 1 else 1 for dim in self.batch_dims], spec.dtype)

    @property
    def batch_dims(self) -> Shape:
        return tuple(range(len(self.x.shape)))

    @property
    def in_place(self) -> tuple[str, ...]:
        return ("x",) if self.inplace else ()

    @property
    def bytes(self) -> int:
        return self.data_bytes + self.updated_bytes

    @property
    def needs_input(self) -> bool:
        """Whether the backward pass needs x. Other functions save y, as PyTorch's do, which forbids changing y."""
        function = self.function
        if function is None or function.name not in ("relu", *["leaky_relu"] * self.inplace):
            return function not in _SLOPE_FROM_RESULT
        return not function.shows_its_slope(self.x.dtype)

    @property
    def saved_for_backward(self) -> Mapping[str, str]:
        if self.needs_input:
            return {"x": "original"} if self.inplace else super().saved_for_backward
        return {"x": "x" if self.inplace else "y"}

    def backward(self, wanted: Collection[str]) -> Self:
        return replace(self, direction=BACKWARD, inplace=False, from_result=self.function in _SLOPE_FROM_RESULT)

    def forward(self) -> Self:
        return replace(self, direction=FORWARD, dy=None, from_result=False)
