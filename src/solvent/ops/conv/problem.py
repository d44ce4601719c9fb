"""Convolution problems and their one-line form."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.problem import Problem
from solvent.core.tensor_spec import DTYPE_NAMES, DTYPES, Shape, TensorSpec, acc_dtype, dense_strides, split
from solvent.errors import UsageError
from solvent.framework.problem_lines import Line, check_spec, half_batch
from solvent.framework.windows import check_windows, output_size, window_words

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, STATISTICS = "fwd", "bwd", "wrw", "bias", "stats"


def transposed_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    """The least size whose `output_size` is `size`."""
    return (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1


class Norm(NamedTuple):
    """The types of a frozen batch norm's vectors. `running` is that of the mean and the variance."""

    scale: torch.dtype | None
    shift: torch.dtype | None
    running: torch.dtype

    @property
    def vectors(self) -> dict[str, torch.dtype | None]:
        return {"scale": self.scale, "shift": self.shift, "mean": self.running, "var": self.running}

    def __str__(self) -> str:
        return " ".join(f"{name}={DTYPE_NAMES[dtype]}" for name, dtype in self._asdict().items() if dtype)


@dataclass(frozen=True)
class ConvProblem(Problem):
    """y[n, k, p] = sum over c and r of x[n, c, p * stride - padding + r * dilation] * w[k, c, r].

    x counts as zero outside its bounds. `fwd` computes y; `bwd` and `wrw` read a gradient shaped
    like y and compute one shaped like x or w. All three shapes are given, so uneven "same" padding
    and output padding need no fields, and a transposed convolution is a `bwd` problem with a bias.
    `fwd` and `bwd` write activation(alpha * sum + bias + beta * residual), rounded once. A `norm` turns
    z = alpha * sum + bias into scale * (z - mean) / sqrt(var + eps) + shift before the residual is added.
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
    residual: TensorSpec | None = None
    activation: Activation | None = None
    scaled: bool = False
    """Whether each call gives alpha and beta. Otherwise both are 1."""
    norm: Norm | None = None

    def __post_init__(self) -> None:
        if self.direction not in (FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS):
            raise UsageError(f"the direction must be fwd, bwd, wrw, bias or stats, not {self.direction!r}")
        for name in ("x", "w", "y"):
            _check_tensor(name, getattr(self, name), len(self.x.shape))
        check_windows(self.filter, self.stride, self.padding, self.dilation)
        self._check_channels()
        check_fuses(self.activation)
        self._check_epilogue()
        if any(spec.dtype != self.dtype for spec in (self.w, self.y, self.bias, self.residual) if spec):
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

    def _check_epilogue(self) -> None:
        if self.is_fused and self.direction == BACKWARD_WEIGHTS:
            raise UsageError("a wrw problem takes no residual, norm or activation, and is not scaled")
        for name, dtype in self.norm._asdict().items() if self.norm else ():
            _check_vector_type(name, dtype, self.dtype)
        if self.residual:
            if self.residual.shape != self.outputs[0].shape:
                raise UsageError(f"residual={self.residual} must have the shape of the output {self.outputs[0]}")
            check_spec("residual", self.residual)

    def __str__(self) -> str:
        words = ["conv", self.direction, "tf32" if self.tf32 else DTYPE_NAMES[self.dtype]]
        words += [f"x={self.x}", f"w={self.w}", f"y={self.y}"]
        words += window_words(self.stride, self.padding, self.dilation)
        if self.groups != 1:
            words.append(f"groups={self.groups}")
        epilogue = {"bias": self.bias, "residual": self.residual, "activation": self.activation}
        words += [f"{name}={value}" for name, value in epilogue.items() if value]
        if self.norm:
            words.append(str(self.norm))
        return " ".join(words + ["scaled"] * self.scaled + ["deterministic"] * self.deterministic)

    def halved(self) -> ConvProblem | None:
        if self.x.shape[0] < 4 or not self.outputs[0].is_packed:
            return None
        residual = half_batch(self.residual) if self.residual else None
        return replace(self, x=half_batch(self.x), y=half_batch(self.y), residual=residual)

    @property
    def is_fused(self) -> bool:
        """Whether the epilogue is more than a bias."""
        return bool(self.residual or self.activation or self.scaled or self.norm)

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

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(self.filter)

    @functools.cached_property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """Taps, stride, padding and dilation of each spatial axis."""
        return list(zip(self.filter, self.stride, self.padding, self.dilation, strict=True))

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        if self.direction == BACKWARD_WEIGHTS:
            return self.x, self.y
        source = self.x if self.direction == FORWARD else self.y
        if self.is_fused:
            return source, self.w, *self.terms.values()
        return (source, self.w, self.bias) if self.bias else (source, self.w)

    @property
    def terms(self) -> dict[str, TensorSpec]:
        """The epilogue's tensors, in the order of the inputs."""
        specs = {name: spec for name, spec in (("bias", self.bias), ("residual", self.residual)) if spec}
        if self.norm:
            shape = self.outputs[0].shape[1:2]
            specs |= {name: TensorSpec.dense(shape, dtype) for name, dtype in self.norm.vectors.items() if dtype}
        return specs

    @property
    def scalars(self) -> dict[str, float]:
        # Their products with small integers are exact, and no larger than fp16 holds.
        factors = {"alpha": 0.75, "beta": -1.5} if self.scaled else {}
        return factors | {"eps": 0.25} if self.norm else factors  # a usual eps would vanish in the rounding

    @functools.cached_property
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
        return replace(self, y=half_batch(self.y)) if self.y.shape[0] >= 4 else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.y,)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec.dense(self.y.shape[1:2], self.y.dtype),)

    @property
    def flops(self) -> int:
        return self.y.numel


@dataclass(frozen=True)
class StatisticsProblem(Problem):
    """A forward convolution, and what batch norm measures of its rounded y in training.

    It writes y, each channel's mean and 1 / sqrt(var + eps). Running statistics are updated in place.
    """

    primitive: ClassVar[str] = "conv"
    conv: ConvProblem
    running: torch.dtype | None = None
    direction: str = field(default=STATISTICS, init=False)
    deterministic: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.conv.direction != FORWARD or self.conv.is_fused:
            raise UsageError("a stats problem is a forward convolution whose epilogue is at most a bias")
        _check_vector_type("running", self.running, self.conv.dtype)
        object.__setattr__(self, "deterministic", self.conv.deterministic)

    def __str__(self) -> str:
        line = str(self.conv).replace(FORWARD, STATISTICS, 1)
        return f"{line} running={DTYPE_NAMES[self.running]}" if self.running else line

    def halved(self) -> StatisticsProblem | None:
        return replace(self, conv=half) if (half := self.conv.halved()) else None

    @property
    def samples(self) -> int:
        return self.conv.y.numel // self.conv.y.shape[1]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.conv.inputs + (self._pair(self.running) if self.running else ())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.conv.y, *self._pair(acc_dtype(self.conv.dtype))

    @property
    def scalars(self) -> dict[str, float]:
        return {"eps": 0.25, "momentum": 0.3} if self.running else {"eps": 0.25}

    @property
    def updated(self) -> tuple[int, ...]:
        return tuple(range(len(self.conv.inputs), len(self.inputs)))

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def bytes(self) -> int:
        return self.conv.bytes

    def _pair(self, dtype: torch.dtype) -> tuple[TensorSpec, ...]:
        return (TensorSpec.dense(self.conv.y.shape[1:2], dtype),) * 2


def _check_vector_type(name: str, dtype: torch.dtype | None, data: torch.dtype) -> None:
    if dtype not in (None, data, acc_dtype(data)):
        raise UsageError(f"{name} has type {dtype}, but must be {data} or {acc_dtype(data)}")


def _check_tensor(name: str, spec: TensorSpec, dims: int) -> None:
    if not 3 <= len(spec.shape) <= 5 or len(spec.shape) != dims:
        raise UsageError(f"{name}={spec} must have 3 to 5 dimensions, as many as the other tensors")
    check_spec(name, spec)


def _check_output(spec: TensorSpec) -> None:
    if spec == TensorSpec.dense(spec.shape, spec.dtype, not spec.is_channels_first):
        return
    spatial = range(2, len(spec.shape))
    layouts = ((0, 1, *spatial), (0, *spatial, 1), (1, *spatial, 0))
    if spec not in [TensorSpec(spec.shape, dense_strides(spec.shape, order), spec.dtype) for order in layouts]:
        raise UsageError(f"the output {spec} must be aligned and packed: channels first, last, or batch last")


def _parse_norm(line: Line) -> Norm | None:
    scale, shift, running = (DTYPES.get(line.choice(name, list(DTYPES)) or "") for name in Norm._fields)
    if (scale or shift) and not running:
        raise UsageError("scale= and shift= belong to a frozen batch norm, which needs running=")
    return Norm(scale, shift, running) if running else None


def parse(words: list[str]) -> ConvProblem | BiasProblem | StatisticsProblem:
    """Reads the words after `conv`. Without `y=`, y gets its usual size and x's layout."""
    line = Line("conv", words, (*DTYPES, "tf32"))
    deterministic = "deterministic" in line
    if line.direction == BIAS:
        line.expect(["y"], [])
        return BiasProblem(line.tensor("y"), deterministic)
    layer = ["y", "stride", "padding", "dilation", "groups", "bias"]
    if line.direction == STATISTICS:
        line.expect(["x", "w"], [*layer, "running"])
        conv = parse([FORWARD, *(word for word in words[1:] if not word.startswith("running="))])
        assert isinstance(conv, ConvProblem)
        return StatisticsProblem(conv, DTYPES.get(line.choice("running", list(DTYPES)) or ""))
    line.expect(["x", "w"], [*layer, "residual", "activation", *Norm._fields], ["scaled"])
    x, w = line.tensor("x"), line.tensor("w")
    for name, spec in (("x", x), ("w", w)):
        _check_tensor(name, spec, len(x.shape))
    geometry = line.windows(len(x.shape) - 2)
    shape = (x.shape[0], w.shape[0], *map(output_size, x.shape[2:], w.shape[2:], *geometry))
    y = line.tensor("y") if "y" in line else TensorSpec.dense(shape, x.dtype, not x.is_channels_first)
    groups = split(line.get("groups", "1"), "groups")
    if len(groups) != 1:
        raise UsageError("groups must be one number")
    bias, residual = (line.tensor(name) if name in line else None for name in ("bias", "residual"))
    activation = Activation.parse(line["activation"]) if "activation" in line else None
    fields: dict[str, Any] = {"residual": residual, "activation": activation, "norm": _parse_norm(line)}
    fields |= {"tf32": line.kind == "tf32", "deterministic": deterministic, "scaled": "scaled" in line}
    return ConvProblem(line.direction, x, w, y, *geometry, groups[0], bias, **fields)
