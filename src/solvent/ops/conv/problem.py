"""Convolution problems and their one-line form."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from solvent.core.problem import Problem
from solvent.core.tensor_spec import DTYPE_NAMES, DTYPES, Shape, TensorSpec, dense_strides, join, split
from solvent.errors import UsageError

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS = "fwd", "bwd", "wrw", "bias"
GEOMETRY_LIMIT = 2**31
"""Stride, padding and the reach of a dilated filter stay below this."""
ELEMENT_LIMIT = 2**48


def output_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


def transposed_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    """The least size whose `output_size` is `size`."""
    return (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1


@dataclass(frozen=True)
class ConvProblem(Problem):
    """y[n, k, p] = sum over c and r of x[n, c, p * stride - padding + r * dilation] * w[k, c, r].

    x counts as zero outside its bounds. `fwd` computes y; `bwd` and `wrw` read a gradient shaped
    like y and compute one shaped like x or w. All three shapes are given, so uneven "same" padding
    and output padding need no fields, and a transposed convolution is a `bwd` problem with a bias.
    """

    primitive: ClassVar[str] = "conv"
    direction: str
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    bias: TensorSpec | None = None
    tf32: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.direction not in (FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS):
            raise UsageError(f"the direction must be fwd, bwd, wrw or bias, not {self.direction!r}")
        for name in ("x", "w", "y"):
            _check_tensor(name, getattr(self, name), len(self.x.shape))
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1)):
            values = getattr(self, name)
            if len(values) != self.rank or not all(least <= v < GEOMETRY_LIMIT for v in values):
                raise UsageError(f"{name} must be {self.rank} values from {least} to 2^31 - 1, not {values}")
        if any(d * (r - 1) >= GEOMETRY_LIMIT for d, r in zip(self.dilation, self.filter, strict=True)):
            raise UsageError(f"dilation {self.dilation} stretches the filter beyond 2^31 - 1")
        self._check_channels()
        if any(spec.dtype != self.dtype for spec in self.inputs + self.outputs):
            raise UsageError("all tensors of a convolution must have one type")
        if self.tf32 and DTYPE_NAMES[self.dtype] != "fp32":
            raise UsageError("tf32 applies to fp32 only")
        _check_output(self.outputs[0])

    def _check_channels(self) -> None:
        (n, c), (k, per_group) = self.x.shape[:2], self.w.shape[:2]
        if self.groups < 1 or k % self.groups or c != per_group * self.groups:
            raise UsageError(f"groups={self.groups} does not fit x={self.x} and w={self.w}")
        if self.y.shape[:2] != (n, k):
            raise UsageError(f"y={self.y} must start with {n}x{k}")
        if self.bias and self.direction == BACKWARD_WEIGHTS:
            raise UsageError("a wrw problem takes no bias")
        if self.bias and self.bias.shape != self.outputs[0].shape[1:2]:
            raise UsageError(f"bias={self.bias} must have {self.outputs[0].shape[1]} elements")

    def __str__(self) -> str:
        words = ["conv", self.direction, "tf32" if self.tf32 else DTYPE_NAMES[self.dtype]]
        words += [f"x={self.x}", f"w={self.w}", f"y={self.y}"]
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
            if set(getattr(self, name)) != {default}:
                words.append(f"{name}={join(getattr(self, name))}")
        if self.groups != 1:
            words.append(f"groups={self.groups}")
        if self.bias:
            words.append(f"bias={self.bias}")
        return " ".join(words + ["deterministic"] * self.deterministic)

    def halved(self) -> ConvProblem | None:
        if self.x.shape[0] < 4 or not self.outputs[0].is_packed:
            return None
        return replace(self, x=_half_batch(self.x), y=_half_batch(self.y))

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.x.shape) - 2

    @property
    def filter(self) -> Shape:
        return self.w.shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.filter)

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """Taps, stride, padding and dilation of each spatial axis."""
        return list(zip(self.filter, self.stride, self.padding, self.dilation, strict=True))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        if self.direction == BACKWARD_WEIGHTS:
            return self.x, self.y
        source = self.x if self.direction == FORWARD else self.y
        return (source, self.w, self.bias) if self.bias else (source, self.w)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return ({FORWARD: self.y, BACKWARD_DATA: self.x, BACKWARD_WEIGHTS: self.w}[self.direction],)

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * self.w.shape[1] * self.taps

    @property
    def bytes(self) -> int:
        if self.direction == BACKWARD_DATA:
            return super().bytes
        read = math.prod(min(1, taps / stride) for taps, stride, _, _ in self.axes)
        return super().bytes - int(min(self.x.numel, self.x.span) * (1 - read)) * self.dtype.itemsize


@dataclass(frozen=True)
class BiasProblem(Problem):
    """The gradient of a convolution's bias: y summed over all but its channels."""

    primitive: ClassVar[str] = "conv"
    y: TensorSpec
    deterministic: bool = False
    direction: str = BIAS

    def __post_init__(self) -> None:
        _check_tensor("y", self.y, len(self.y.shape))

    def __str__(self) -> str:
        return f"conv bias {DTYPE_NAMES[self.y.dtype]} y={self.y}" + " deterministic" * self.deterministic

    def halved(self) -> BiasProblem | None:
        return replace(self, y=_half_batch(self.y)) if self.y.shape[0] >= 4 else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.y,)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec.dense(self.y.shape[1:2], self.y.dtype),)

    @property
    def flops(self) -> int:
        return self.y.numel


def _half_batch(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(spec.shape[0] // 2, *spec.shape[1:]))


def _check_tensor(name: str, spec: TensorSpec, dims: int) -> None:
    if not 3 <= len(spec.shape) <= 5 or len(spec.shape) != dims:
        raise UsageError(f"{name}={spec} must have 3 to 5 dimensions, as many as the other tensors")
    if min(spec.shape) < 1:
        raise UsageError(f"{name}={spec} is empty")
    if max(spec.numel, spec.span) > ELEMENT_LIMIT:
        raise UsageError(f"{name}={spec} is beyond the limit of 2^48 elements")
    if spec.dtype not in DTYPE_NAMES:
        raise UsageError(f"{name} has type {spec.dtype}, but must be one of {', '.join(DTYPES)}")


def _check_output(spec: TensorSpec) -> None:
    spatial = range(2, len(spec.shape))
    layouts = ((0, 1, *spatial), (0, *spatial, 1), (1, *spatial, 0))
    if spec not in [TensorSpec(spec.shape, dense_strides(spec.shape, order), spec.dtype) for order in layouts]:
        raise UsageError(f"the output {spec} must be aligned and packed: channels first, last, or batch last")


def parse(words: list[str]) -> ConvProblem | BiasProblem:
    """Reads the words after `conv`. Without `y=`, y gets its usual size and x's layout."""
    if len(words) < 2 or words[1] not in (*DTYPES, "tf32"):
        raise UsageError(f"a problem starts with 'conv', a direction and a type ({', '.join(DTYPES)}, tf32)")
    direction, kind = words[:2]
    dtype = DTYPES["fp32" if kind == "tf32" else kind]
    deterministic = "deterministic" in words[2:]
    fields = dict(word.partition("=")[::2] for word in words[2:] if word != "deterministic")
    required = ["y"] if direction == BIAS else ["x", "w"]
    optional = [] if direction == BIAS else ["y", "stride", "padding", "dilation", "groups", "bias"]
    for name in fields.keys() - {*required, *optional}:
        raise UsageError(f"unknown field {name!r}; expected one of {', '.join(required + optional)}")
    for name in sorted(set(required) - fields.keys()):
        raise UsageError(f"the problem lacks {name}=")
    specs: dict[str, TensorSpec] = {
        n: TensorSpec.parse(fields[n], dtype, n) for n in ("x", "w", "y", "bias") if n in fields
    }
    if direction == BIAS:
        return BiasProblem(specs["y"], deterministic)

    x, w = specs["x"], specs["w"]
    for name in ("x", "w"):
        _check_tensor(name, specs[name], len(x.shape))

    def per_axis(name: str, default: int) -> Shape:
        values = split(fields.get(name, str(default)), name)
        if len(values) not in (1, len(x.shape) - 2) or min(values) < default:
            raise UsageError(f"{name} must be one value or one for each axis, none below {default}")
        return values * ((len(x.shape) - 2) // len(values))

    geometry = per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1)
    sizes = map(output_size, x.shape[2:], w.shape[2:], *geometry)
    y = specs.get("y") or TensorSpec.dense((x.shape[0], w.shape[0], *sizes), dtype, not x.is_channels_first)
    groups = split(fields.get("groups", "1"), "groups")
    if len(groups) != 1:
        raise UsageError("groups must be one number")
    return ConvProblem(direction, x, w, y, *geometry, groups[0], specs.get("bias"), kind == "tf32", deterministic)
