"""Dropout problems."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework.memory_format import packed_like
from solvent.framework.named_problem import Specs
from solvent.framework.problem import FORWARD, OpProblem


@dataclass(frozen=True)
class DropoutProblem(OpProblem):
    """y = x * scale where an element is kept, and x * 0 elsewhere. The backward problem does the same to dy.

    The element at offset i in y is kept if word i % 4 of Philox-4x32-10, with the counter i // 4 and the seed as
    its key, is at least p * 2^32.
    """

    primitive: ClassVar[str] = "dropout"
    mask: bool = False
    """Whether a mask replaces the seed: bytes, laid out as y, that are 1 for the elements to keep."""

    def canonicalize(self) -> None:
        self.set(x=self.x if self.direction == FORWARD else self.y)

    @property
    def y(self) -> TensorSpec:
        return packed_like(self.x)

    def tensors(self) -> tuple[Specs, Specs]:
        seed = TensorSpec.dense((1,), torch.int64)
        keeps = {"mask": replace(self.y, dtype=torch.int8)} if self.mask else {"seed": seed}
        if self.direction == FORWARD:
            return {"x": self.x, **keeps}, {"y": self.y}
        return {"dy": self.gradient, **keeps}, {"dx": self.y}

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        return TensorSpec.dense((1,) * len(self.x.shape), spec.dtype) if name == "seed" else spec

    @property
    def scalars(self) -> dict[str, float]:
        return {"p": 0.3, "scale": 1 / 0.7}

    @property
    def batch_dims(self) -> Shape:
        return tuple(range(len(self.x.shape)))
