"""What a convolution does to its source, which is its first input, before it multiplies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.problem_lines import Line, check_spec, half_batch
from solvent.runtime.dtypes import acc_dtype

PIECEWISE_LINEAR = ("relu", "leaky_relu", "clamp")
VECTORS = ("source_mean", "source_invstd", "source_var", "source_scale", "source_shift")
"""The names of a prologue's tensors among a problem's inputs and in its line."""


def _number(line: Line, name: str) -> float:
    try:
        return float(line[name])
    except ValueError:
        raise UsageError(f"{name} must be a number, not {line[name]!r}") from None


READERS = {
    **dict.fromkeys(VECTORS, Line.tensor),
    "source_eps": _number,
    "source_activation": lambda line, name: Activation.parse(line[name]),
}
"""The words of a line that spell a prologue's fields."""


@dataclass(frozen=True)
class Prologue:
    """activation((source - mean) * invstd * scale + shift), rounded once to the source's type. Padding stays zero.

    Any part may be absent, and `var` stands for an invstd of 1 / sqrt(var + eps). Each tensor has one row, or one for
    each sample. Its columns divide the channels into equal runs, so that group norm has a column for each group.
    """

    mean: TensorSpec | None = None
    invstd: TensorSpec | None = None
    var: TensorSpec | None = None
    scale: TensorSpec | None = None
    shift: TensorSpec | None = None
    eps: float | None = None
    activation: Activation | None = None

    @property
    def vectors(self) -> dict[str, TensorSpec]:
        specs = self.mean, self.invstd, self.var, self.scale, self.shift
        return {name: spec for name, spec in zip(VECTORS, specs, strict=True) if spec}

    @property
    def is_per_sample(self) -> bool:
        return any(spec.shape[0] > 1 for spec in self.vectors.values())

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether it needs no exponential, which would take longer than all the rest."""
        return not self.activation or self.activation.name in PIECEWISE_LINEAR

    def check(self, source: TensorSpec) -> None:
        check_fuses(self.activation)
        if not (self.vectors or self.activation):
            raise UsageError("a prologue needs a tensor or an activation")
        if (self.invstd and self.var) or (self.var is None) != (self.eps is None):
            raise UsageError("source_var= and source_eps= go together, in place of source_invstd=")
        if self.eps is not None and not 0 <= self.eps < math.inf:
            raise UsageError(f"source_eps must be finite and not negative, not {self.eps}")
        samples, channels = source.shape[:2]
        for name, spec in self.vectors.items():
            check_spec(name, spec, tuple(dict.fromkeys((source.dtype, acc_dtype(source.dtype)))))
            if len(spec.shape) != 2 or spec.shape[0] not in (samples, 1) or channels % spec.shape[1]:
                raise UsageError(f"{name}={spec} must have 1 or {samples} rows, and columns that divide {channels}")

    def halved(self) -> Prologue:
        """The prologue of half the batch."""
        specs = self.vectors.items()
        halves: Any = {name.removeprefix("source_"): half_batch(spec) for name, spec in specs if spec.shape[0] > 1}
        return replace(self, **halves)

    def line_values(self) -> Mapping[str, Any]:
        return {**self.vectors, "source_eps": self.eps, "source_activation": self.activation}

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> Prologue | None:
        """The prologue in the values of a line's words, which lose them."""
        parts = [values.pop(name, None) for name in READERS]
        return cls(*parts) if parts.count(None) < len(parts) else None
