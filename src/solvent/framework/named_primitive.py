"""Test data and tolerances for the primitives whose problems are a `NamedProblem`."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.core.primitive import Expected, Primitive, ValidRange
from solvent.core.sampling import fill_uniform, sample_positions, shrink
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.framework.named_problem import Given, N, NamedProblem, list_name
from solvent.runtime.dtypes import acc_dtype, epsilon


class Reference(NamedTuple):
    """A reference's float64 result, before it is rounded to the output's type."""

    value: Tensor
    roundings: Tensor | float = 0.0
    """The error allowed before the result's own rounding, in units of the accumulator's epsilon."""


class NamedPrimitive(Primitive[N]):
    problem_type: type[N]
    linear = False
    elementwise = False
    """Whether an element of a result depends only on the same position in inputs of its shape, and on 0-d inputs.

    The reference then gets a sample of each large tensor.
    """

    @abstractmethod
    def reference(self, problem: N, given: Given) -> Mapping[str, Reference | Sequence[Reference]]:
        """Each output and updated input by name, from float64 or integer inputs. A list has one for each tensor."""

    def adjust(self, problem: N, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        """Changes an input, which holds numbers from -1 to 1 or integers, into what the problem needs.

        Each tensor of a list comes under the list's name.
        """

    def valid_range(self, problem: N, name: str) -> ValidRange | None:
        """The rule for every element of a result, such as an index, for which `Expected.valid`'s default is wrong."""
        return None

    def parse(self, words: list[str]) -> N:
        return self.problem_type.parse(words)

    def fill(self, problem: N, inputs: Sequence[Tensor], exact: bool, generator: torch.Generator) -> None:
        for name, flat in zip(problem.named_inputs, inputs, strict=True):
            if not flat.is_floating_point():
                flat.random_(torch.iinfo(flat.dtype).min if flat.itemsize == 1 else 0, None, generator=generator)
            elif not exact:
                fill_uniform(flat, -1, 1, generator)
            elif flat.itemsize == 1:  # PyTorch draws no fp8
                flat.copy_(torch.empty_like(flat, dtype=torch.int8).random_(-2, 3, generator=generator))
            else:
                flat.random_(-2, 3, generator=generator)
            self.adjust(problem, list_name(name), flat, exact, generator)

    def expect(self, problem: N, inputs: Sequence[Any], generator: torch.Generator) -> list[Expected]:
        specs = result_specs(problem)
        limit = max(2**12, sample_limit(inputs[0]) // len(specs))

        @functools.cache
        def index(shape: Shape) -> list[Tensor]:
            counts = shrink(shape, limit) if self.elementwise else shape
            return [sample_positions(size, count, generator) for size, count in zip(shape, counts, strict=True)]

        def sampled(tensor: Tensor) -> Tensor:
            is_cut = self.elementwise and tensor.numel() > limit
            return widened(tensor[torch.meshgrid(index(tuple(tensor.shape)), indexing="ij")] if is_cut else tensor)

        given = problem.by_name([sampled(each) if isinstance(each, Tensor) else each for each in inputs])
        references: dict[str, Reference] = {}
        for name, found in self.reference(problem, given).items():
            if isinstance(found, Reference):
                references[name] = found
            else:
                references |= {f"{name}[{i}]": each for i, each in enumerate(found)}
        return [self.expected(problem, name, spec, index(spec.shape), references[name]) for name, spec in specs.items()]

    def expected(self, problem: N, name: str, spec: TensorSpec, index: list[Tensor], reference: Reference) -> Expected:
        """Adds the rounding to the result's type to a reference that covers the positions in `index`."""
        value = reference.value.double().expand([len(positions) for positions in index]).clone()
        error, valid = reference.roundings * unit_of(problem), self.valid_range(problem, list_name(name))
        if not spec.dtype.is_floating_point:
            if isinstance(error, Tensor) or error:  # a value that is close to a tie may round either way
                return Expected(index, value, 0.0, 0.0, error + 0.5, name, spec.shape, valid)
            return Expected(index, value.round_(), 0.0, 0.0, 0.0, name, spec.shape, valid)
        eps = epsilon(spec.dtype)
        # Kernels may flush fp32's subnormal numbers.
        least = max(torch.finfo(spec.dtype).smallest_normal * eps, torch.finfo(acc_dtype(spec.dtype)).smallest_normal)
        return Expected(index, value, 0.0, eps / 2, error + least, name, spec.shape, valid)


def result_specs(problem: NamedProblem) -> dict[str, TensorSpec]:
    """The outputs and then the updated inputs, which is the order of the checker's results."""
    inputs = list(problem.named_inputs.items())
    return problem.named_outputs | dict(inputs[i] for i in problem.updated)


def sample_limit(tensor: Tensor) -> int:
    """How many elements a reference takes at once on this tensor's device."""
    return 2**22 if tensor.is_cuda else 2**20


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def unit_of(problem: NamedProblem) -> float:
    """The epsilon that `Reference.roundings` counts. Integers are scaled in fp32."""
    return torch.finfo(acc_dtype(problem.dtype) if problem.dtype.is_floating_point else torch.float32).eps
