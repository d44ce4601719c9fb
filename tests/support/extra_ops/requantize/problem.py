"""The problem of the test primitive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem
from solvent.framework.problem_lines import TensorList
from solvent.runtime.dtypes import DATA_TYPES


@dataclass(frozen=True)
class RequantizeProblem(NamedProblem):
    """Both directions add `scale * rate` to each tensor of `totals`. `decay` does nothing else, so it has no outputs.

    `convert` also writes, for each element of `source`: `scaled`, its product with `scale` as saturated int8;
    `negated`, its whole part times -1; `halved`, its half in its own type; `log`, which is NaN or -inf unless it is
    positive; and `bucket`, an index from 0 to 3.
    """

    primitive: ClassVar = "requantize"
    directions: ClassVar = ("convert", "decay")
    dtypes: ClassVar = tuple(DATA_TYPES)
    in_place: ClassVar = ("totals",)
    direction: str
    source: TensorSpec | None = None
    scale: TensorSpec | None = None
    totals: TensorList = ()
    others: TensorList = ()
    """Inputs that nothing reads or changes."""
    deterministic: bool = False

    def canonicalize(self):
        if not self.scale or bool(self.source) != (self.direction == "convert"):
            raise UsageError("both directions need scale=, and only convert takes source=")

    def tensors(self):
        inputs = {"source": self.source, "totals": self.totals, "others": self.others, "scale": self.scale}
        if self.direction == "decay":
            return inputs, {}
        types = {"scaled": torch.int8, "negated": torch.int32, "halved": self.dtype, "log": torch.float32}
        types["bucket"] = torch.int64
        return inputs, {name: TensorSpec.dense(self.source.shape, dtype) for name, dtype in types.items()}

    @property
    def scalars(self):
        return {"rate": 0.5}

    @property
    def flops(self):
        return 0
