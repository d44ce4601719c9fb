"""Convolution problems and their one-line form."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch

from solvent.activations.spec import Activation, check_fuses
from solvent.core.tensor_spec import FULL_ALIGNMENT, Shape, TensorSpec, dense_strides
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, Reader, Specs
from solvent.framework.problem_lines import Line, TensorList, check_spec, half_batch, window_values
from solvent.framework.windows import MIN_GEOMETRY, check_windows, output_size
from solvent.ops.conv.prologue import READERS, Prologue
from solvent.runtime.dtypes import acc_dtype, type_name

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, STATISTICS = "fwd", "bwd", "wrw", "bias", "stats"
ZEROS, REFLECT, REPLICATE = "zeros", "reflect", "replicate"
PROLOGUE, PADDING_MODE, SOURCES = "prologue", "padding mode", "concatenation"
BIAS_GRADIENT = "bias gradient"
"""The `features` of a problem."""
MAX_SOURCES = 25
"""A source's TMA descriptor takes 128 of the 4,096 bytes that a kernel's parameters may have."""
_RESULT = {FORWARD: "y", BACKWARD_DATA: "x", BACKWARD_WEIGHTS: "w"}
"""The field that each direction computes."""


def transposed_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    """The least size whose `output_size` is `size`."""
    return (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1


def concatenated_shape(shapes: Sequence[Sequence[int]], dim: int) -> Shape:
    first, *others = [(*shape[:dim], *shape[dim + 1 :]) for shape in shapes]
    if any(len(shape) <= dim for shape in shapes) or any(rest != first for rest in others):
        raise UsageError(f"the sources may differ only in dimension {dim}, but are {list(map(list, shapes))}")
    return (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim:])


class Norm(NamedTuple):
    """The types of a fused, frozen batch norm's vectors. `running` is that of the mean and the variance."""

    scale: torch.dtype | None
    shift: torch.dtype | None
    running: torch.dtype

    @property
    def vectors(self) -> dict[str, torch.dtype | None]:
        return {"scale": self.scale, "shift": self.shift, "mean": self.running, "var": self.running}


@dataclass(frozen=True)
class ConvProblem(NamedProblem):
    """y[n, k, p] = sum over c and r of x[n, c, p * stride - padding + r * dilation] * w[k, c, r].

    x counts as zero outside its bounds. `fwd` computes y; `bwd` and `wrw` read a gradient shaped
    like y and compute one shaped like x or w. All three shapes are given, so uneven "same" padding
    and output padding need no fields, and a transposed convolution is a `bwd` problem with a bias.
    `fwd` and `bwd` write activation(alpha * sum + bias + beta * residual), rounded once. A `norm` turns
    z = alpha * sum + bias into scale * (z - mean) / sqrt(var + eps) + shift before the residual is added.
    `wrw` with a bias also writes that bias's gradient, as a `BiasProblem` does.
    A `prologue` first changes the source, which is y in `bwd` and otherwise x.
    """

    primitive: ClassVar[str] = "conv"
    directions: ClassVar = tuple(_RESULT)
    math_modes: ClassVar = ("tf32",)
    choices: ClassVar = {"padding_mode": (ZEROS, REFLECT, REPLICATE)}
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
    prologue: Prologue | None = None
    padding_mode: str = ZEROS
    """What x holds outside its bounds, in the words of PyTorch's layers."""
    sources: TensorList = ()
    """In `fwd`, the tensors that a call gives in place of x, which is their concatenation along `cat_dim`."""
    cat_dim: int = 1

    def canonicalize(self) -> None:
        check_ranks(x=self.x, w=self.w, y=self.y)
        check_windows(self.filter, self.stride, self.padding, self.dilation)
        self._check_channels()
        check_fuses(self.activation)
        self._check_epilogue()
        self._check_source()
        self._check_concatenation()
        for spec in (self.w, self.y, self.bias, self.residual, *self.sources):
            if spec and spec.dtype != self.x.dtype:
                raise UsageError("all tensors of a convolution must have one type")
        if self.tf32 and self.dtype != torch.float32:
            raise UsageError("tf32 applies to fp32 only")
        _check_output(self.outputs[0])

    def _check_channels(self) -> None:
        (n, c), (k, per_group) = self.x.shape[:2], self.w.shape[:2]
        if self.groups < 1 or k % self.groups or c != per_group * self.groups:
            raise UsageError(f"groups={self.groups} does not fit x={self.x} and w={self.w}")
        if self.y.shape[:2] != (n, k):
            raise UsageError(f"y={self.y} must start with {n}x{k}")
        if self.bias and self.direction == BACKWARD_WEIGHTS:
            if self.bias != TensorSpec.dense((k,), self.dtype):
                raise UsageError(f"in wrw, bias={self.bias} must be a packed vector of {k}")
        elif self.bias and self.bias.shape != self.outputs[0].shape[1:2]:
            raise UsageError(f"bias={self.bias} must have {self.outputs[0].shape[1]} elements")

    def _check_epilogue(self) -> None:
        if self.is_fused and self.direction == BACKWARD_WEIGHTS:
            raise UsageError("a wrw problem takes no residual, norm or activation, and is not scaled")
        for name, dtype in self.norm._asdict().items() if self.norm else ():
            check_vector_type(name, dtype, self.dtype)
        if self.residual and self.residual.shape != self.outputs[0].shape:
            raise UsageError(f"residual={self.residual} must have the shape of the output {self.outputs[0]}")

    def _check_source(self) -> None:
        if self.prologue:
            self.prologue.check(self.y if self.direction == BACKWARD_DATA else self.x)
        if self.padding_mode != ZEROS and self.direction == BACKWARD_DATA:
            raise UsageError("a bwd problem is padded with zeros")
        if self.padding_mode == REFLECT:
            for size, before, padded in zip(self.x.shape[2:], self.padding, self._padded_sizes, strict=True):
                if before >= size or padded - before >= 2 * size:
                    raise UsageError(f"reflected padding must be smaller than x={self.x}")

    def _check_concatenation(self) -> None:
        dim, shape = self.cat_dim, self.x.shape
        if not self.sources and dim == 1:
            return
        if self.direction != FORWARD or not 2 <= len(self.sources) <= MAX_SOURCES or not 1 <= dim < len(shape):
            raise UsageError(f"sources= takes 2 to {MAX_SOURCES} tensors in fwd, and cat_dim= a dimension from 1 on")
        if concatenated_shape([spec.shape for spec in self.sources], dim) != shape or not self.x.is_packed:
            raise UsageError(f"x={self.x} must be packed, and the concatenation of the sources")
        self.set(x=replace(self.x, alignment=FULL_ALIGNMENT))

    @property
    def _padded_sizes(self) -> list[int]:
        """The positions that the filter passes over along each axis, padding included."""
        return [transposed_size(n, r, s, 0, d) for n, (r, s, _, d) in zip(self.y.shape[2:], self.axes, strict=True)]

    @functools.cached_property
    def features(self) -> frozenset[str]:
        present = {PROLOGUE: self.prologue, PADDING_MODE: self.padding_mode != ZEROS, SOURCES: self.sources}
        present[BIAS_GRADIENT] = self.direction == BACKWARD_WEIGHTS and self.bias is not None
        return frozenset(name for name, value in present.items() if value)

    @property
    def changes_source(self) -> bool:
        return bool(self.prologue) or self.padding_mode != ZEROS

    @functools.cached_property
    def unfused(self) -> ConvProblem:
        """The plain problem that is left once the source is written out, packed, as the GEMM sees it.

        Several sources are only concatenated, which may leave other features.
        """
        if self.sources:
            return replace(self, sources=(), cat_dim=1)
        (name, source), *_ = self.named_inputs.items()
        shape, padding = source.shape, self.padding
        if self.padding_mode != ZEROS:
            shape, padding = (*shape[:2], *self._padded_sizes), (0,) * self.rank
        is_last = not (self.x.is_channels_first and self.y.is_channels_first)
        written: Any = {name: TensorSpec.dense(shape, self.dtype, is_last)}
        return replace(self, **written, padding=padding, prologue=None, padding_mode=ZEROS)

    @property
    def type_word(self) -> str:
        return "tf32" if self.tf32 else type_name(self.x.dtype)

    def line_values(self) -> dict[str, Any]:
        return {
            "x": self.x,
            "w": self.w,
            "y": self.y,
            **window_values(self.stride, self.padding, self.dilation),
            "padding_mode": None if self.padding_mode == ZEROS else self.padding_mode,
            "sources": self.sources,
            "cat_dim": None if self.cat_dim == 1 else self.cat_dim,
            "groups": None if self.groups == 1 else self.groups,
            **(self.prologue.line_values() if self.prologue else {}),
            "bias": self.bias,
            "residual": self.residual,
            "activation": self.activation,
            **(self.norm._asdict() if self.norm else {}),
            "scaled": self.scaled,
            "deterministic": self.deterministic,
        }

    @classmethod
    def from_line(cls, line: Line) -> Self:
        values = cls.read(line, **LAYER_READERS, **dict.fromkeys(Norm._fields, Line.data_type))
        scale, shift, running = (values.pop(name, None) for name in Norm._fields)
        if (scale or shift) and not running:
            raise UsageError("scale= and shift= belong to a frozen batch norm, which needs running=")
        return cls(**completed(line, values), norm=Norm(scale, shift, running) if running else None)

    def halved(self) -> ConvProblem | None:
        if self.x.shape[0] < 4 or not self.outputs[0].is_packed:
            return None
        residual = half_batch(self.residual) if self.residual else None
        prologue = self.prologue.halved() if self.prologue else None
        x, y, sources = half_batch(self.x), half_batch(self.y), tuple(map(half_batch, self.sources))
        return replace(self, x=x, y=y, residual=residual, prologue=prologue, sources=sources)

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

    def tensors(self) -> tuple[Specs, Specs]:
        """The inputs and the output. Each tensor has its field's name, also where it holds a gradient."""
        vectors = self.prologue.vectors if self.prologue else {}
        if self.direction == BACKWARD_WEIGHTS:
            return {"x": self.x, "y": self.y, **vectors}, {"w": self.w, "bias": self.bias}
        if self.direction == FORWARD:
            return {"x": self.sources or self.x, "w": self.w, **self.terms, **vectors}, {"y": self.y}
        return {"y": self.y, "w": self.w, **self.terms, **vectors}, {"x": self.x}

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
        """The outputs. `tensors` cannot give them, as the shapes of the epilogue's inputs follow from the first."""
        if self.direction == BACKWARD_WEIGHTS and self.bias:
            return self.w, self.bias
        return (getattr(self, _RESULT[self.direction]),)

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * self.w.shape[1] * self.taps

    @property
    def bytes(self) -> int:
        if self.direction == BACKWARD_DATA:
            return super().bytes
        read = math.prod(min(1, taps / stride) for taps, stride, _, _ in self.axes)
        return super().bytes - int(min(self.x.numel, self.x.span) * (1 - read)) * self.dtype.itemsize


def check_vector_type(name: str, dtype: torch.dtype | None, data: torch.dtype) -> None:
    if dtype not in (None, data, acc_dtype(data)):
        raise UsageError(f"{name} has type {dtype}, but must be {data} or {acc_dtype(data)}")


def check_ranks(**specs: TensorSpec) -> None:
    dims = len(next(iter(specs.values())).shape)
    for name, spec in specs.items():
        if len(spec.shape) != dims or not 3 <= dims <= 5:
            raise UsageError(f"{name}={spec} must have 3 to 5 dimensions, as many as the other tensors")


def _check_output(spec: TensorSpec) -> None:
    if spec.is_packed and spec.alignment == FULL_ALIGNMENT:
        return
    batch_last = (*range(1, len(spec.shape)), 0)
    if spec != TensorSpec(spec.shape, dense_strides(spec.shape, batch_last), spec.dtype):
        raise UsageError(f"the output {spec} must be aligned and packed: channels first, last, or batch last")


LAYER_READERS: dict[str, Reader | None] = {
    "y": Line.tensor,
    "tf32": None,
    **READERS,
    **dict.fromkeys(MIN_GEOMETRY, Line.__getitem__),
}


def completed(line: Line, values: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that a line may leave out. Without `y=`, y gets its usual size and x's layout."""
    x, w = values["x"], values["w"]
    check_ranks(x=x, w=w)
    check_spec("w", w)
    geometry = line.windows(len(x.shape) - 2)
    values["prologue"] = Prologue.taken_from(values)
    if "y" not in values:
        shape = (x.shape[0], w.shape[0], *map(output_size, x.shape[2:], w.shape[2:], *geometry))
        values["y"] = TensorSpec.dense(shape, x.dtype, not x.is_channels_first)
    return values | dict(zip(MIN_GEOMETRY, geometry, strict=True)) | {"tf32": line.kind == "tf32"}
