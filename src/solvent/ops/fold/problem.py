"""Fold and unfold problems and their one-line form."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from solvent.core.tensor_spec import Shape, TensorSpec, join
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Specs
from solvent.framework.problem_lines import Line, half_batch, window_values
from solvent.framework.windows import MIN_GEOMETRY, check_windows, output_size

UNFOLD, FOLD = "unfold", "fold"
_MAX_TAPS = 2**24


@dataclass(frozen=True)
class Windows:
    """The windows over an image of `sizes`."""

    sizes: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def __post_init__(self) -> None:
        if not 1 <= len(self.sizes) <= 3:
            raise UsageError(f"the image must have 1 to 3 spatial dimensions, not {len(self.sizes)}")
        if len(self.kernel) != len(self.sizes) or min(self.kernel) < 1:
            raise UsageError(f"kernel_size must be {len(self.sizes)} values of at least 1, not {self.kernel}")
        check_windows(self.kernel, self.stride, self.padding, self.dilation)
        if self.taps > _MAX_TAPS:
            raise UsageError(f"kernel_size={self.kernel} is beyond the limit of 2^24 elements")
        if any(count < 1 for count in self.counts):
            raise UsageError(
                f"Given an image of size {self.sizes}, {self}, calculated shape of the array of sliding blocks as "
                f"{self.counts}, which is too small: its components must be at least one"
            )

    def __str__(self) -> str:
        return f"kernel_size={self.kernel}, dilation={self.dilation}, padding={self.padding}, stride={self.stride}"

    @property
    def counts(self) -> Shape:
        """How many windows lie along each axis."""
        return tuple(map(output_size, self.sizes, self.kernel, self.stride, self.padding, self.dilation))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def periods(self) -> Shape:
        """Along each axis, the taps that reach one pixel lie this far apart."""
        return tuple(s // math.gcd(s, d) for s, d in zip(self.stride, self.dilation, strict=True))

    @property
    def overlaps(self) -> Shape:
        """The most taps that reach one pixel, along each axis."""
        return tuple(-(-taps // period) for taps, period in zip(self.kernel, self.periods, strict=True))

    def columns_shape(self, batch: int, channels: int) -> Shape:
        return batch, channels * self.taps, math.prod(self.counts)


@dataclass(frozen=True)
class FoldProblem(NamedProblem):
    """columns[n, (c, r), p] = x[n, c, p * stride - padding + r * dilation], and 0 outside x.

    `unfold` computes the columns. `fold` is its transpose: it sums them into x.
    """

    primitive: ClassVar[str] = "fold"
    directions: ClassVar = (UNFOLD, FOLD)
    direction: str
    x: TensorSpec
    columns: TensorSpec
    windows: Windows
    deterministic: bool = False

    def canonicalize(self) -> None:
        shape = self.windows.columns_shape(*self.x.shape[:2])
        if self.columns.shape != shape or self.x.shape[2:] != self.windows.sizes:
            raise UsageError(f"columns={self.columns} must have the shape {join(shape)}")
        (out,) = self.outputs
        if out != TensorSpec.dense(out.shape, self.inputs[0].dtype):
            raise UsageError(f"the output {out} must be aligned and contiguous, and have the input's type")

    @classmethod
    def of(cls, direction: str, x: TensorSpec, windows: Windows, deterministic: bool = False) -> Self:
        """The problem with contiguous columns."""
        columns = TensorSpec.dense(windows.columns_shape(*x.shape[:2]), x.dtype)
        return cls(direction, x, columns, windows, deterministic)

    def line_values(self) -> dict[str, Any]:
        windows, is_dense = self.windows, self.columns == TensorSpec.dense(self.columns.shape, self.x.dtype)
        return {
            "x": self.x,
            "columns": None if is_dense else self.columns,
            "kernel": windows.kernel,
            **window_values(windows.stride, windows.padding, windows.dilation),
            "deterministic": self.deterministic,
        }

    @classmethod
    def from_line(cls, line: Line) -> Self:
        geometry = dict.fromkeys(("kernel", *MIN_GEOMETRY), Line.__getitem__)
        values = cls.read(line, windows=None, columns=Line.tensor, **geometry)
        x, rank = values["x"], len(values["x"].shape) - 2
        if "kernel" not in line:
            raise UsageError("the problem lacks kernel=")
        if not 1 <= rank <= 3:
            raise UsageError(f"x={x} must have 3 to 5 dimensions")
        windows = Windows(x.shape[2:], line.per_axis("kernel", rank, 1), *line.windows(rank))
        problem = cls.of(line.direction, x, windows, "deterministic" in line)
        return replace(problem, columns=values.get("columns", problem.columns))

    def halved(self) -> FoldProblem | None:
        return replace(self, x=half_batch(self.x), columns=half_batch(self.columns)) if self.x.shape[0] >= 4 else None

    def tensors(self) -> tuple[Specs, Specs]:
        image, columns = {"x": self.x}, {"columns": self.columns}
        return (image, columns) if self.direction == UNFOLD else (columns, image)

    @property
    def flops(self) -> int:
        return self.columns.numel * (self.direction == FOLD)
