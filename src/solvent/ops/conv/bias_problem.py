"""The problem of a convolution's bias gradient."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import half_batch
from solvent.ops.conv.problem import (
    BIAS,
    check_ranks,
)


@dataclass(frozen=True)
class BiasProblem(NamedProblem):
    """The gradient of a convolution's bias: y summed over all but its channels."""

    primitive: ClassVar[str] = "conv"
    directions: ClassVar = (BIAS,)
    y: TensorSpec
    deterministic: bool = False
    direction: str = BIAS

    def canonicalize(self) -> None:
        check_ranks(y=self.y)

    def halved(self) -> BiasProblem | None:
        return replace(self, y=half_batch(self.y)) if self.y.shape[0] >= 4 else None

    def tensors(self) -> tuple[Specs, Specs]:
        return {"y": self.y}, {"bias": TensorSpec.dense(self.y.shape[1:2], self.y.dtype)}

    @property
    def flops(self) -> int:
        return self.y.numel
