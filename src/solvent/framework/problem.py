"""A problem that is described by its fields alone. Its line, its checks and its tensors' names follow from them."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

import torch

from solvent.activations.spec import Activation
from solvent.core.problem import Problem
from solvent.core.tensor_spec import DTYPE_NAMES, DTYPES, Shape, TensorSpec, join, split
from solvent.errors import UsageError
from solvent.framework.problem_lines import Line, check_spec

FORWARD, BACKWARD = "fwd", "bwd"
BLEND = {"alpha": 0.75, "beta": -0.5}
"""The scalars of a problem whose output is alpha * result + beta * old."""
LONG_SUM = 4096
"""Added one by one in fp32, more terms than this can drift by over 2^-13 of their sum."""
Specs = Mapping[str, TensorSpec | None]
Given = Mapping[str, Any]
"""A call's tensors and scalars, by name."""

_READERS: dict[str, Callable[[Line, str], Any]] = {
    "Activation": lambda line, name: Activation.parse(line[name]),
    "Shape": lambda line, name: split(line[name], name),
    "TensorSpec": Line.tensor,
    "bool": lambda line, name: True,
    "int": Line.integer,
    "str": Line.__getitem__,
    "torch.dtype": lambda line, name: DTYPES[str(line.choice(name, list(DTYPES)))],
}


@dataclass(frozen=True)
class OpProblem(Problem):
    """A line has a word for each field that differs from its default. `x` gives the type."""

    direction: str
    x: TensorSpec
    dy: TensorSpec | None = field(default=None, kw_only=True)
    """The gradient that a backward problem is given, unless it is laid out as the forward result."""
    deterministic: bool = field(default=False, kw_only=True)

    choices: ClassVar[Mapping[str, Collection[str]]] = {}
    """What the fields that hold a word may hold."""

    def __post_init__(self) -> None:
        for name, allowed in {"direction": (FORWARD, BACKWARD), **self.choices}.items():
            if getattr(self, name) not in (None, *allowed):
                raise UsageError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        for name, spec in self.given_specs.items():
            check_spec(name, spec)
        self.canonicalize()
        check_spec("the result", self.y)
        if self.dy and (self.direction == FORWARD or self.dy.shape != self.y.shape):
            raise UsageError(f"dy={self.dy} needs the direction bwd and the shape {join(self.y.shape)}")
        if self.dy == self.y:
            self.set(dy=None)

    def canonicalize(self) -> None:
        """Checks the fields, and gives those that can be spelled in several ways one spelling."""

    def set(self, **values: Any) -> None:
        """For `canonicalize`."""
        vars(self).update(values)

    @property
    @abstractmethod
    def y(self) -> TensorSpec:
        """The forward result."""

    @property
    def gradient(self) -> TensorSpec:
        return self.dy or self.y

    @abstractmethod
    def tensors(self) -> tuple[Specs, Specs]:
        """The inputs and the outputs, by name and in order. Those that are None are left out."""

    @property
    @abstractmethod
    def batch_dims(self) -> Shape:
        """The dimensions of `logical_shape` along which slices are independent, but for sums of parameters."""

    @property
    def logical_shape(self) -> Shape:
        return self.logical_spec("x", self.x).shape

    def logical_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        """A view of the tensor with the dimensions of `logical_shape`, and a size of 1 where it is broadcast."""
        return spec

    def backward(self, wanted: Collection[str]) -> Self:
        """The problem that gives at least the gradients of these inputs."""
        return replace(self, direction=BACKWARD)

    def forward(self) -> Self:
        """The inverse of `backward`."""
        return replace(self, direction=FORWARD, dy=None)

    @property
    def saved_for_backward(self) -> Mapping[str, str]:
        """The inputs of the backward problem that the forward pass must save, and what it calls them."""
        names = self.named_inputs | self.named_outputs
        return {name: name for name in self.backward(names).named_inputs if name in names}

    @property
    def given_specs(self) -> dict[str, TensorSpec]:
        """The fields that hold a tensor, which may have any layout."""
        return {f.name: spec for f in fields(self) if isinstance(spec := getattr(self, f.name), TensorSpec)}

    @functools.cached_property
    def named_inputs(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.tensors()[0].items() if spec}

    @functools.cached_property
    def named_outputs(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.tensors()[1].items() if spec}

    @functools.cached_property
    def logical_specs(self) -> dict[str, TensorSpec]:
        return {name: self.logical_spec(name, spec) for name, spec in (self.named_inputs | self.named_outputs).items()}

    def is_summed(self, name: str) -> bool:
        """Whether this output is a sum over some of the free dimensions."""
        return any(self.logical_specs[name].shape[dim] < self.logical_shape[dim] for dim in self.batch_dims)

    def free_sizes(self, limit: int) -> tuple[list[int], int]:
        """`logical_shape`, with 1 where it is not free; and how many places make a tensor of `limit` elements."""
        sizes = [size if dim in self.batch_dims else 1 for dim, size in enumerate(self.logical_shape)]
        return sizes, max(1, limit * math.prod(sizes) // max(spec.numel for spec in self.logical_specs.values()))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.named_inputs.values())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.named_outputs.values())

    @property
    def flops(self) -> int:
        return math.prod(self.logical_shape)

    def halved(self) -> Self | None:
        dim = max(range(len(self.x.shape)), key=lambda dim: self.x.strides[dim] * (self.x.shape[dim] > 1))
        size = self.x.shape[dim]
        halves: dict[str, Any] = {
            name: replace(spec, shape=(*spec.shape[:dim], size // 2, *spec.shape[dim + 1 :]))
            for name, spec in self.given_specs.items()
            if spec.shape[dim] == size
        }
        try:
            return replace(self, **halves) if size >= 4 else None
        except UsageError:  # another field depends on that dimension
            return None

    def __str__(self) -> str:
        return self._line

    @functools.cached_property
    def _line(self) -> str:
        words = [self.primitive, self.direction, DTYPE_NAMES[self.x.dtype]]
        for each in self._fields():
            if (value := getattr(self, each.name)) != each.default:
                words.append(each.name if value is True else f"{each.name}={_text(value)}")
        return " ".join(words)

    @classmethod
    def parse(cls, words: list[str]) -> Self:
        """Reads the words after the primitive's name."""
        line, kinds = Line(cls.primitive, words), {f.name: str(f.type).removesuffix(" | None") for f in cls._fields()}
        required = [f.name for f in cls._fields() if f.default is MISSING]
        flags = [name for name, kind in kinds.items() if kind == "bool" and name != "deterministic"]
        line.expect(required, [name for name in kinds if name not in (*required, *flags, "deterministic")], flags)
        return cls(line.direction, **{name: _READERS[kinds[name]](line, name) for name in line})

    @classmethod
    @functools.cache
    def _fields(cls) -> list[Field[Any]]:
        return sorted(fields(cls)[1:], key=lambda each: each.kw_only is True)


F = TypeVar("F", bound=OpProblem)


def _text(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return DTYPE_NAMES[value]
    return join(value) if isinstance(value, tuple) else str(value)


def checked_dims(dims: Shape, x: TensorSpec) -> Shape:
    if not dims or len(set(dims)) < len(dims) or not 0 <= min(dims) <= max(dims) < len(x.shape):
        raise UsageError(f"dims={join(dims)} must name different dimensions of x={x}, counted from 0")
    return tuple(sorted(dims))
