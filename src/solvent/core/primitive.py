"""What Find, the driver, the benchmark and the tests need to know about a primitive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from solvent.core.problem import Problem

P = TypeVar("P", bound=Problem)


class ValidRange(NamedTuple):
    """The values that any element of a result may have, whether or not the reference's sample covers it."""

    least: float
    most: float
    """Both ends are valid values, so an infinite end admits that infinity."""
    nan: bool = False


@dataclass(frozen=True)
class Expected:
    """The float64 reference for one result, or for a sample of it."""

    index: Sequence[torch.Tensor]
    """For each dimension, the positions that `value` covers."""
    value: torch.Tensor
    typical: float
    """The size of a typical element, which errors of summation are proportional to."""
    relative: float
    """Error allowed in proportion to each element."""
    absolute: float | torch.Tensor
    """Error allowed in addition: one figure, or a tensor that broadcasts to `value`."""
    name: str = ""
    """The result's name, for a problem that has several."""
    shape: Sequence[int] | None = None
    """The result is compared as a view of this shape."""
    valid: ValidRange | None = None
    """By default, every finite value of the result's type, and whichever of NaN and the infinities `value` holds."""


@dataclass(frozen=True)
class TorchBaseline:
    """What a PyTorch user would write in a problem's place. For a backward problem, autograd differentiates it."""

    function: Callable[..., Sequence[torch.Tensor]]
    forward: Problem
    """The problem whose inputs `function` takes."""
    is_training: bool


class Primitive(ABC, Generic[P]):
    """A primitive's module `primitive.py` holds one instance of this, named `PRIMITIVE`."""

    name: str
    linear: bool
    """Whether small integers have exact results, which solvers must then match bit for bit."""
    self_test: Sequence[str]
    """Lines of small problems that `solvent doctor` runs."""

    def is_exact(self, problem: P) -> bool:
        """Whether this problem keeps the promise of `linear`."""
        return self.linear

    def baseline(self, problem: P) -> TorchBaseline | None:
        """The benchmark's baseline, if not the vendor solver: PyTorch may save other tensors for backward."""
        return None

    @abstractmethod
    def parse(self, words: list[str]) -> P:
        """Reads a problem's line, less its first word."""

    @abstractmethod
    def fill(self, problem: P, inputs: Sequence[torch.Tensor], exact: bool, generator: torch.Generator) -> None:
        """Fills the flat memory under each input: with small integers if `exact`, else at random."""

    @abstractmethod
    def expect(self, problem: P, inputs: Sequence[torch.Tensor], generator: torch.Generator) -> list[Expected]:
        """The reference for each output, then for each updated input; sampled if the whole would be slow."""
