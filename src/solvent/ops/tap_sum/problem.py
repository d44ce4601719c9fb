"""The problems of tap sums."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import FORWARD, OpProblem


@dataclass(frozen=True)
class TapSumProblem(OpProblem):
    """y[c, k, t] = sum over j < factor of x[k, c, taps - 1 - t + j], along each spatial axis.

    A convolution with the weight x, after nearest upsampling by `factors`, equals a transposed convolution with the
    weight y and those strides.
    """

    primitive: ClassVar[str] = "tap_sum"
    factors: Shape
    to: torch.dtype | None = None
    """The type of y and of its gradient, if not x's."""
    last: bool = False
    """Whether y is in channels last."""
    divisor: int = 1
    """A power of two by which each sum is divided before it is rounded."""

    def canonicalize(self) -> None:
        if not 1 <= len(self.factors) == len(self.x.shape) - 2 <= 3 or min(self.factors) < 1:
            raise UsageError(
                f"x={self.x} must have 3 to 5 dimensions, and a positive factor for each but the first two"
            )
        if self.divisor < 1 or self.divisor.bit_count() != 1:
            raise UsageError(f"divisor={self.divisor} must be a power of two")
        if self.to == self.x.dtype:
            self.set(to=None)
        if self.to and (self.x.dtype != torch.float32 or self.to not in (torch.float16, torch.bfloat16)):
            raise UsageError("to= narrows fp32 to fp16 or bf16")
        if self.dy and self.dy.dtype != self.y.dtype:
            raise UsageError(f"dy has type {self.dy.dtype}, but must have y's, {self.y.dtype}")

    @property
    def given_specs(self) -> dict[str, TensorSpec]:
        """Only x, as dy may have another type."""
        return {"x": self.x}

    @property
    def y(self) -> TensorSpec:
        (k, c, *taps) = self.x.shape
        sizes = (size + factor - 1 for size, factor in zip(taps, self.factors, strict=True))
        return TensorSpec.dense((c, k, *sizes), self.to or self.x.dtype, self.last)

    def tensors(self) -> tuple[Specs, Specs]:
        if self.direction == FORWARD:
            return {"x": self.x}, {"y": self.y}
        return {"dy": self.gradient}, {"dx": packed_like(self.x)}

    @property
    def batch_dims(self) -> Shape:
        """None, as x and y have their channels in opposite orders."""
        return ()

    @property
    def terms(self) -> int:
        return math.prod(self.factors)

    @property
    def flops(self) -> int:
        return self.x.numel * self.terms
