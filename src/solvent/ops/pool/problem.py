"""Pooling problems."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import Shape, TensorSpec, join
from solvent.errors import UsageError
from solvent.framework.memory_format import suggests_channels_last
from solvent.framework.named_problem import Specs
from solvent.framework.problem import BACKWARD, FORWARD, LONG_SUM, OpProblem
from solvent.framework.windows import GEOMETRY_LIMIT, check_windows
from solvent.ops.batch_norm.problem import TERMS
from solvent.runtime.dtypes import acc_dtype

AROUND_NORM = frozenset({"batch norm"})
"""The `features` of a max pool that has changed places with the batch norm before it."""
MAX_NUMBERED = 128
"""The most taps that an int8 index can number."""
_MANY_TAPS, _MAX_IMAGES = 2**20, 64
"""Limits on a window, since solvers and the reference go through every tap, also those in the padding."""


class Axis(NamedTuple):
    """The windows along one dimension. Adaptive ones have a stride of 0, and at most `taps` taps."""

    size: int
    windows: int
    taps: int
    stride: int = 0
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overlaps(self) -> int:
        """The most windows that span one place."""
        most = -(-self.reach // self.stride) if self.stride else _adaptive(self.windows, self.size).taps
        return min(most, self.windows)


@dataclass(frozen=True)
class PoolProblem(OpProblem):
    """Pooling over a `kernel`'s windows, or over adaptive ones that give an `output` size. In `bwd`, x is dx.

    A maximum's index is the first largest element's, or the last NaN's. It counts through the `image`, as PyTorch's
    does, or through the `window`, which takes a byte.
    """

    primitive: ClassVar[str] = "pool"
    choices: ClassVar = {"mode": ("max", "avg"), "indices": ("window", "image")}
    mode: str
    kernel: Shape | None = None
    stride: Shape | None = None
    """By default the kernel."""
    padding: Shape | None = None
    dilation: Shape | None = None
    output: Shape | None = None
    ceil: bool = False
    count_padding: bool = False
    divisor: int | None = None
    indices: str | None = None
    signs: torch.dtype | None = None
    """The type of a vector by whose signs `fwd` multiplies each channel to compare its values.

    A window with NaN may then give any value, as the batch norm that follows turns the whole channel into NaN.
    """
    normalized: bool = False
    """Whether `bwd` goes on through an `activation` and a batch norm of x, from the norm's terms over the pooled x."""
    activation: Activation | None = None

    def canonicalize(self) -> None:
        rank = len(self.x.shape) - 2
        if not 1 <= rank <= 3:
            raise UsageError(f"x={self.x} must have 3 to 5 dimensions")
        for name in ("kernel", "stride", "padding", "dilation", "output"):
            if (values := getattr(self, name)) is not None:
                if len(values) not in (1, rank):
                    raise UsageError(f"{name}={join(values)} must be one value or one for each of {rank} axes")
                self.set(**{name: values * (rank // len(values))})
        defaults = {"stride": self.kernel, "padding": (0,) * rank, "dilation": (1,) * rank}
        self.set(**{name: None for name, default in defaults.items() if getattr(self, name) == default})
        self._check_windows()
        is_max = self.mode == "max"
        if (self.count_padding or self.divisor is not None) if is_max else (self.indices or self.dilation):
            raise UsageError("count_padding and divisor= are for mode=avg; dilation= and indices= are for mode=max")
        if self.divisor is not None and not 0 < abs(self.divisor) < GEOMETRY_LIMIT:
            raise UsageError("divisor must be not zero, and below 2^31")
        if self.indices == "window" and (self.output or self.taps > MAX_NUMBERED):
            raise UsageError(f"indices=window needs a kernel= of at most {MAX_NUMBERED} elements")
        if self.features and (
            self.indices != "window" or (self.normalized if self.direction == FORWARD else self.signs)
        ):
            raise UsageError("signs= is for fwd and normalized for bwd, each with indices=window")
        if self.signs not in (None, self.dtype, acc_dtype(self.dtype)) or (self.activation and not self.normalized):
            raise UsageError("signs= must be the type of x or of its sums, and activation= needs normalized")
        check_fuses(self.activation)
        self.set(count_padding=self.count_padding and bool(self.padding) and not self.divisor)
        if self.direction == BACKWARD:
            self.set(
                x=self._laid_out(self.x.shape), indices=self.indices or (self.cheapest_indices if is_max else None)
            )

    def _check_windows(self) -> None:
        if (self.kernel is None) == (self.output is None):
            raise UsageError("pooling needs either kernel= or output=")
        if self.output and (self.stride or self.padding or self.dilation or self.ceil or self.divisor):
            raise UsageError("output= takes no stride=, padding=, dilation=, ceil or divisor=")
        if not all(0 < size < GEOMETRY_LIMIT for size in self.kernel or self.output or ()):
            raise UsageError("the sizes of kernel= and output= must be from 1 to 2^31 - 1")
        if self.kernel:
            ones = (1,) * len(self.kernel)
            check_windows(
                self.kernel, self.stride or self.kernel, self.padding or (0,) * len(ones), self.dilation or ones
            )
        taps = math.prod(self.kernel or ())
        if taps > _MANY_TAPS and taps > _MAX_IMAGES * math.prod(self.x.shape[2:]):
            raise UsageError(f"a window of over 2^20 elements may be at most {_MAX_IMAGES} times as large as the image")
        for axis in self.axes if self.kernel else ():
            if axis.padding > axis.reach // 2:
                raise UsageError(
                    f"pad should be at most half of effective kernel size, but got pad={axis.padding}, "
                    f"kernel_size={axis.taps} and dilation={axis.dilation}"
                )
            if axis.windows < 1:
                raise UsageError(f"Output size is too small: a window of {axis.reach} does not fit x={self.x}")
            # Only a dilation beyond the image's size lets a window step over it.
            can_miss = axis.dilation > axis.size
            starts = range(-axis.padding, 0, axis.stride)[: min(axis.windows, 2**16)] if can_miss else ()
            if any(start % axis.dilation >= axis.size for start in starts):
                raise UsageError(f"with dilation={axis.dilation}, a window holds nothing but padding")

    @functools.cached_property
    def axes(self) -> list[Axis]:
        sizes = self.x.shape[2:]
        if self.kernel is None:
            return list(map(_adaptive, sizes, self.output or ()))
        columns = (
            self.kernel,
            self.stride or self.kernel,
            self.padding or [0] * len(sizes),
            self.dilation or [1] * len(sizes),
        )
        return [_counted(Axis(size, 0, *rest), self.ceil) for size, *rest in zip(sizes, *columns, strict=True)]

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def terms(self) -> int:
        """The length of the longest sum."""
        if self.direction == BACKWARD:
            return math.prod(axis.overlaps for axis in self.axes)
        return self.taps if self.mode == "avg" else 1

    @property
    def acc_dtype(self) -> torch.dtype:
        """The accumulator's type: fp64 for a long window, whose terms are added one by one."""
        return torch.float64 if self.terms > LONG_SUM else acc_dtype(self.x.dtype)

    @property
    def cheapest_indices(self) -> str:
        return "window" if self.kernel and self.taps <= MAX_NUMBERED else "image"

    @functools.cached_property
    def y(self) -> TensorSpec:
        return self._laid_out((*self.x.shape[:2], *(axis.windows for axis in self.axes)))

    def _laid_out(self, shape: Shape) -> TensorSpec:
        return TensorSpec.dense(shape, self.x.dtype, suggests_channels_last(self.x))

    def tensors(self) -> tuple[Specs, Specs]:
        indices = (
            replace(self.y, dtype=torch.int8 if self.indices == "window" else torch.int64) if self.indices else None
        )
        if self.direction == FORWARD:
            signs = TensorSpec.dense(self.x.shape[1:2], self.signs) if self.signs else None
            return {"x": self.x, "signs": signs}, {"y": self.y, "indices": indices}
        norm = (
            {"x": self.x, **dict.fromkeys(TERMS, TensorSpec.dense(self.x.shape[1:2], acc_dtype(self.dtype)))}
            if self.normalized
            else {}
        )
        return {"dy": self.gradient, "indices": indices, **norm}, {"dx": self.x}

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        return TensorSpec.dense((1, *spec.shape, *[1] * len(self.axes)), spec.dtype) if len(spec.shape) == 1 else spec

    @property
    def features(self) -> frozenset[str]:
        return AROUND_NORM if self.signs or self.normalized else frozenset()

    @property
    def pooled_share(self) -> float:
        """The elements of y for each of x, by which the norm's level and tilt are multiplied."""
        return math.prod(axis.windows / axis.size for axis in self.axes)

    def backward(self, wanted: Collection[str]) -> Self:
        return replace(self, direction=BACKWARD, signs=None)

    def forward(self) -> Self:
        return replace(self, direction=FORWARD, dy=None, normalized=False, activation=None)

    @property
    def batch_dims(self) -> Shape:
        return 0, 1

    @property
    def flops(self) -> int:
        return self.y.numel * self.taps


def _counted(axis: Axis, ceil: bool) -> Axis:
    """Fills in the number of windows. In ceiling mode the last may hang over the end, if it starts inside the image."""
    windows = (axis.size + 2 * axis.padding - axis.reach + (axis.stride - 1 if ceil else 0)) // axis.stride + 1
    if ceil and axis.reach - axis.padding < axis.stride:  # else all start inside, and a graph need not ask
        windows = torch.sym_min(windows, (axis.size + axis.padding - 1) // axis.stride + 1)
    return axis._replace(windows=windows)


def _adaptive(size: int, windows: int) -> Axis:
    common = math.gcd(size, windows) if type(size) is type(windows) is int else 1  # it would fix a symbolic size
    return Axis(size, windows, (size + 2 * windows - common - 1) // windows)
