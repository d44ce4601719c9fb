"""Samples and baselines for the primitives whose problems are an `OpProblem`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.primitive import Expected, TorchBaseline
from solvent.core.sampling import sample_positions, shrink
from solvent.framework.named_primitive import NamedPrimitive, Reference, result_specs, sample_limit, widened
from solvent.framework.named_problem import Given
from solvent.framework.pieces import crop, piece_shape, pieces
from solvent.framework.problem import BACKWARD, F

References = Mapping[str, Reference]


class OpPrimitive(NamedPrimitive[F]):
    @abstractmethod
    def reference(self, problem: F, given: Given) -> References:
        """Each result by name. The float64 tensors in `given` have their logical shapes, cut along `batch_dims`."""

    @abstractmethod
    def in_pytorch(self, problem: F, given: Given) -> Sequence[Tensor]:
        """The forward problem as its users write it. The first results are those that have gradients."""

    def is_training(self, problem: F) -> bool:
        """Whether a forward problem saves something for the backward pass."""
        return False

    def baseline(self, problem: F) -> TorchBaseline | None:
        forward = problem.forward()
        names = list(forward.input_positions)  # torch.compile cannot trace `by_name`
        return TorchBaseline(
            lambda *inputs: self.in_pytorch(forward, dict(zip(names, inputs, strict=True))),
            forward,
            problem.direction == BACKWARD or self.is_training(forward),
        )

    def expect(self, problem: F, inputs: Sequence[Any], generator: torch.Generator) -> list[Expected]:
        named = dict(zip(problem.named_inputs, inputs, strict=False))
        tensors = {name: tensor.view(problem.logical_specs[name].shape) for name, tensor in named.items()}
        sizes, limit = problem.batch_sizes(sample_limit(inputs[0]))
        counts = shrink(sizes, limit)
        sample = {
            dim: sample_positions(size, count, generator)
            for dim, (size, count) in enumerate(zip(sizes, counts, strict=True))
            if count < size
        }
        references = dict(self._sampled(problem, tensors, sample))
        summed = [name for name in problem.named_outputs if problem.is_summed(name)]
        if summed and sample:
            references |= self._totals(problem, tensors, summed, sizes, limit)

        def expected(name: str) -> Expected:
            spec = problem.logical_specs[name]
            index = [
                sample[dim] if dim in sample and name not in summed else torch.arange(size, device=generator.device)
                for dim, size in enumerate(spec.shape)
            ]
            return self.expected(problem, name, spec, index, references[name])

        return list(map(expected, result_specs(problem)))

    def sampled_scalars(self, problem: F, sample: Mapping[int, Tensor]) -> Given:
        """What the reference is given besides the inputs. `sample` has the positions in each dimension that is cut."""
        return problem.scalars

    def _sampled(self, problem: F, tensors: Mapping[str, Tensor], sample: Mapping[int, Tensor]) -> References:
        given = dict(self.sampled_scalars(problem, sample))
        for name, tensor in tensors.items():
            for dim in sorted(sample, key=lambda dim: len(sample[dim]) / problem.logical_shape[dim]):
                tensor = tensor.index_select(dim, sample[dim]) if tensor.shape[dim] > 1 else tensor
            given[name] = widened(tensor)
        return self.reference(problem, given)

    def _totals(
        self, problem: F, tensors: Mapping[str, Tensor], names: Sequence[str], sizes: Sequence[int], limit: int
    ) -> References:
        """The outputs that sum over `batch_dims`, which no sample can give, computed a piece at a time."""
        first = next(iter(tensors.values()))
        totals = {name: first.new_zeros(2, *problem.logical_specs[name].shape, dtype=torch.float64) for name in names}
        for piece in pieces(problem.logical_shape, piece_shape(sizes, problem.batch_dims, limit), problem.batch_dims):
            references = self.reference(
                problem, {n: widened(crop(t, piece)) for n, t in tensors.items()} | problem.scalars
            )
            for name in names:
                for total, part in zip(totals[name], references[name], strict=True):
                    crop(total, piece).add_(part)
        return {name: Reference(*total) for name, total in totals.items()}


def blend(reference: Reference, given: Given) -> Reference:
    """Applies alpha * result + beta * old, if the problem blends."""
    if "old" not in given:
        return reference
    new, old = given["alpha"] * reference.value, given["beta"] * given["old"]
    return Reference(new + old, abs(given["alpha"]) * reference.roundings + 2 * (new.abs() + old.abs()))


def summing(terms: int) -> float:
    """The roundings of a sum, as a share of the sum of its terms' sizes."""
    return float(min(terms, 16 + terms**0.5 / 8))


def vary(flat: Tensor, amount: float) -> None:
    """Shifts parts of the data. In uniform data, another row's statistics or missing samples would hardly show."""
    for i, part in enumerate(flat.chunk(13)):
        part += amount * (i * 5 % 13 / 13 - 0.5)
