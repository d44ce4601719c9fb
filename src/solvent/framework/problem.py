"""The base of the problems that map a tensor x to a tensor y, with a forward and a backward direction."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, TypeVar

import torch

from solvent.core.tensor_spec import Shape, TensorSpec, join
from solvent.errors import UsageError
from solvent.framework.named_problem import NamedProblem, half_along, outermost_dim
from solvent.framework.problem_lines import check_spec

FORWARD, BACKWARD = "fwd", "bwd"
BLEND = {"alpha": 0.75, "beta": -0.5}
"""The scalars of a problem whose output is alpha * result + beta * old."""
LONG_SUM = 4096
"""The number of terms beyond which a sequential fp32 sum can drift by over 2^-13."""


@dataclass(frozen=True)
class OpProblem(NamedProblem):
    """`fwd` computes y from x, and `bwd` the gradients. Slices along `batch_dims` are independent."""

    directions: ClassVar = (FORWARD, BACKWARD)
    direction: str
    x: TensorSpec
    dy: TensorSpec | None = field(default=None, kw_only=True)
    """The gradient that a backward problem is given, unless it is laid out as the forward result."""
    deterministic: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not self.x.shape:
            raise UsageError("x must have at least 1 dimension")
        for name, spec in self.given_specs.items():
            if spec.dtype != self.x.dtype:
                raise UsageError(f"{name} has type {spec.dtype}, but must have x's, {self.x.dtype}")
        super().__post_init__()
        check_spec("the result", self.y)
        if self.dy and (self.direction == FORWARD or self.dy.shape != self.y.shape):
            raise UsageError(f"dy={self.dy} needs the direction bwd and the shape {join(self.y.shape)}")
        if self.dy == self.y:
            self.set(dy=None)

    @property
    @abstractmethod
    def y(self) -> TensorSpec:
        """The forward result."""

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def gradient(self) -> TensorSpec:
        return self.dy or self.y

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

    @functools.cached_property
    def logical_specs(self) -> dict[str, TensorSpec]:
        return {name: self.logical_spec(name, spec) for name, spec in (self.named_inputs | self.named_outputs).items()}

    def is_summed(self, name: str) -> bool:
        """Whether this output is a sum over some of `batch_dims`."""
        return any(self.logical_specs[name].shape[dim] < self.logical_shape[dim] for dim in self.batch_dims)

    def batch_sizes(self, limit: int) -> tuple[list[int], int]:
        """`logical_shape` with 1 outside `batch_dims`, and how many slices make a tensor of `limit` elements."""
        sizes = [size if dim in self.batch_dims else 1 for dim, size in enumerate(self.logical_shape)]
        return sizes, max(1, limit * math.prod(sizes) // max(spec.numel for spec in self.logical_specs.values()))

    @property
    def flops(self) -> int:
        return math.prod(self.logical_shape)

    def halved(self) -> Self | None:
        dim = outermost_dim(self.x)
        size = self.x.shape[dim]
        halves = {name: half_along(spec, dim) for name, spec in self.given_specs.items() if spec.shape[dim] == size}
        return self._if_legal(halves) if size >= 4 else None


F = TypeVar("F", bound=OpProblem)


def checked_dims(dims: Shape, x: TensorSpec) -> Shape:
    if not dims or len(set(dims)) < len(dims) or not 0 <= min(dims) <= max(dims) < len(x.shape):
        raise UsageError(f"dims={join(dims)} must name different dimensions of x={x}, counted from 0")
    return tuple(sorted(dims))
