"""Resampling's problems, with PyTorch's rules for coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch

from solvent.core.tensor_spec import Shape, TensorSpec, join
from solvent.errors import UsageError
from solvent.framework.memory_format import suggests_channels_last
from solvent.framework.named_problem import Specs
from solvent.framework.problem import FORWARD, OpProblem
from solvent.framework.problem_lines import ELEMENT_LIMIT, Line

TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
"""For each mode, how many elements along an axis make one result."""
EXACT_COORDINATES = 2**21
"""Below this size, an fp32 coordinate is off by less than one position."""


class Axis(NamedTuple):
    """One dimension that is resampled."""

    dim: int
    size: int
    output: int
    step: float
    """The distance in x between two results, rounded to the coordinates' type."""
    readers: int
    """A bound on how many consecutive results read one element of x."""

    @property
    def slack(self) -> int:
        """A bound on the positions by which rounding moves a result's index that is worked out from x's."""
        return 1 + self.output // EXACT_COORDINATES


@dataclass(frozen=True)
class ResampleProblem(OpProblem):
    """Result j of a spatial dimension lies at the coordinate (j + 0.5) * step - 0.5 of x, whose edges repeat.

    With `corners` it lies at j * step. `nearest` takes the element floor(j * step), and `nearest-exact` the element
    floor((j + 0.5) * step), with the product rounded to fp32.
    """

    primitive: ClassVar[str] = "resample"
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {"mode": tuple(TAPS), "layout": ("first", "last")}
    mode: str
    output: Shape = ()
    scales: tuple[float, ...] = ()
    """Factors in place of `output`. Sizes are rounded down, and the step is a factor's inverse."""
    corners: bool = False
    layout: str | None = None
    """Where the results' channels lie, if x does not suggest it. A 1x1 image, for one, has both layouts."""

    def canonicalize(self) -> None:
        rank = len(self.x.shape) - 2
        if not 1 <= rank <= 3 or (self.mode == "cubic" and rank != 2):
            raise UsageError(f"x={self.x} must have 3 to 5 dimensions, and 4 for mode=cubic")
        if bool(self.output) == bool(self.scales) or len(self.output or self.scales) not in (1, rank):
            raise UsageError("the problem needs either output= or scales=, with one value or one for each axis")
        if not all(0 < scale < ELEMENT_LIMIT for scale in self.scales):
            raise UsageError(f"scales={join(self.scales)} must be positive, and below 2^48")  # type: ignore[arg-type]
        if self.corners and self.taps == 1:
            raise UsageError("corners needs mode=linear or mode=cubic")
        if len(self.output or self.scales) < rank:
            self.set(output=self.output * rank, scales=self.scales * rank)
        if self.scales and (self.corners or all(scale % 1 == 0 for scale in self.scales)):
            self.set(output=self.sizes, scales=())  # the sizes give the same steps
        if self.layout and (self.layout == "last") == suggests_channels_last(self.x):
            self.set(layout=None)

    @classmethod
    def from_line(cls, line: Line) -> Self:
        return cls(**cls.read(line, scales=_read_scales))

    @property
    def sizes(self) -> Shape:
        """The result's spatial sizes."""
        return self.output or scaled_sizes(self.x.shape[2:], self.scales)

    @property
    def taps(self) -> int:
        return TAPS[self.mode]

    @property
    def shift(self) -> float:
        """What is added to a result's index before it is multiplied by the step."""
        return 0.0 if self.corners or self.mode == "nearest" else 0.5

    @property
    def coordinate_dtype(self) -> torch.dtype:
        return torch.float64 if self.x.dtype == torch.float64 and self.taps > 1 else torch.float32

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The dimensions that change, outermost first."""
        number = np.float64 if self.coordinate_dtype == torch.float64 else np.float32
        axes = []
        for dim, (size, output) in enumerate(zip(self.x.shape[2:], self.sizes, strict=True), 2):
            if self.corners:
                step = float(number(size - 1) / number(output - 1)) if output > 1 else 0.0
            else:
                step = float(number(1 / self.scales[dim - 2]) if self.scales else number(size) / number(output))
            is_exact = math.frexp(step)[0] == 0.5 and max(size, output) < EXACT_COORDINATES
            span = self.taps + (0 if is_exact else (size + 1) / EXACT_COORDINATES)
            if size != output or (size > 1 and step != 1):
                axes.append(Axis(dim, size, output, step, min(output, math.ceil(span / step)) if step else output))
        return tuple(axes)

    @property
    def terms(self) -> int:
        """A bound on the length of one sum."""
        return math.prod(self.taps if self.direction == FORWARD else axis.readers for axis in self.axes)

    @property
    def is_channels_last(self) -> bool:
        return self.layout == "last" if self.layout else suggests_channels_last(self.x)

    @property
    def y(self) -> TensorSpec:
        return TensorSpec.dense((*self.x.shape[:2], *self.sizes), self.x.dtype, self.is_channels_last)

    def tensors(self) -> tuple[Specs, Specs]:
        if self.direction == FORWARD:
            return {"x": self.x}, {"y": self.y}
        return {"dy": self.gradient}, {"dx": TensorSpec.dense(self.x.shape, self.x.dtype, self.is_channels_last)}

    @property
    def batch_dims(self) -> Shape:
        return 0, 1

    @property
    def flops(self) -> int:
        return int(2 * self.y.numel * self.taps ** len(self.sizes))


def scaled_sizes(sizes: Shape, scales: tuple[float, ...]) -> Shape:
    """The sizes times the factors, rounded down. A whole factor keeps a symbolic size free of floating point."""
    return tuple(
        size * int(scale) if scale % 1 == 0 else torch.sym_int(size * scale)
        for size, scale in zip(sizes, scales, strict=True)
    )


def _read_scales(line: Line, name: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, line[name].split("x")))
    except ValueError:
        raise UsageError(f"{name} must be numbers joined by x, not {line[name]!r}") from None
