"""What problems share: the reading of their lines, and the limits of their tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from solvent.core.tensor_spec import DTYPE_NAMES, DTYPES, Shape, TensorSpec, split
from solvent.errors import UsageError
from solvent.framework.windows import MIN_GEOMETRY

ELEMENT_LIMIT = 2**48


class Line(dict[str, str]):
    """The words after a primitive's name: a direction, a type, and then `name=value` fields and bare flags."""

    def __init__(self, primitive: str, words: Sequence[str], kinds: Sequence[str] = tuple(DTYPES)) -> None:
        if len(words) < 2 or words[1] not in kinds:
            raise UsageError(f"a problem starts with {primitive!r}, a direction and a type ({', '.join(kinds)})")
        super().__init__(word.partition("=")[::2] for word in words[2:])
        self.direction, self.kind = words[:2]
        self.dtype = DTYPES.get(self.kind, torch.float32)

    def expect(self, required: Sequence[str], optional: Sequence[str], flags: Sequence[str] = ()) -> None:
        flags = [*flags, "deterministic"]
        known = [*required, *optional, *flags]
        for name in sorted(self.keys() - set(known)):
            raise UsageError(f"unknown field {name!r}; expected one of {', '.join(known)}")
        for name in sorted(set(required) - self.keys()):
            raise UsageError(f"the problem lacks {name}=")
        for name in filter(self.get, flags):
            raise UsageError(f"{name} takes no value")

    def tensor(self, name: str) -> TensorSpec:
        return TensorSpec.parse(self[name], self.dtype, name)

    def integer(self, name: str) -> int:
        if not re.fullmatch(r"-?\d{1,18}", self[name]):
            raise UsageError(f"{name} must be a whole number, not {self[name]!r}")
        return int(self[name])

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        if name in self and self[name] not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {self[name]!r}")
        return self.get(name)

    def per_axis(self, name: str, rank: int, least: int) -> Shape:
        """`least` is also the default."""
        values = split(self.get(name, str(least)), name)
        if len(values) not in (1, rank) or min(values) < least:
            raise UsageError(f"{name} must be one value or one for each axis, none below {least}")
        return values * (rank // len(values))

    def windows(self, rank: int) -> tuple[Shape, Shape, Shape]:
        stride, padding, dilation = (self.per_axis(name, rank, least) for name, least in MIN_GEOMETRY.items())
        return stride, padding, dilation


def check_spec(name: str, spec: TensorSpec) -> None:
    if any(size < 1 for size in spec.shape):  # `min` would tie a compiled graph to the order of its sizes
        raise UsageError(f"{name}={spec} is empty")
    if spec.numel > ELEMENT_LIMIT or spec.span > ELEMENT_LIMIT:
        raise UsageError(f"{name}={spec} is beyond the limit of 2^48 elements")
    if spec.dtype not in DTYPE_NAMES:
        raise UsageError(f"{name} has type {spec.dtype}, but must be one of {', '.join(DTYPES)}")


def half_batch(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(spec.shape[0] // 2, *spec.shape[1:]))
