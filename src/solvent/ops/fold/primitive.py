"""Fold's and unfold's test data, samples and tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from solvent.core.primitive import Expected, Primitive
from solvent.core.sampling import fill_uniform, sample_positions, shrink
from solvent.ops.fold import reference
from solvent.ops.fold.problem import UNFOLD, FoldProblem
from solvent.runtime.dtypes import acc_dtype


class Fold(Primitive[FoldProblem]):
    name = "fold"
    linear = True
    self_test = (
        "fold unfold fp16 x=2x8x14x14 kernel=3 padding=1",
        "fold fold fp32 x=2x8x14x14 kernel=3 stride=2 padding=1",
    )

    def parse(self, words: list[str]) -> FoldProblem:
        return FoldProblem.parse(words)

    def fill(
        self, problem: FoldProblem, inputs: Sequence[torch.Tensor], exact: bool, generator: torch.Generator
    ) -> None:
        largest = min(1.0, 2**14 / _terms(problem))  # an expanded view adds one value again and again
        if exact:
            inputs[0].random_(-2, 3, generator=generator).mul_(2 ** math.floor(math.log2(largest)))
        else:
            fill_uniform(inputs[0], -largest, largest, generator)

    def expect(
        self, problem: FoldProblem, inputs: Sequence[torch.Tensor], generator: torch.Generator
    ) -> list[Expected]:
        (out,), budget = problem.outputs, 2**23 if inputs[0].is_cuda else 2**21
        counts = shrink(out.shape, budget if problem.direction == UNFOLD else budget // problem.windows.taps)
        index = [sample_positions(size, count, generator) for size, count in zip(out.shape, counts, strict=True)]
        if problem.direction == UNFOLD:
            return [Expected(index, reference.unfold(problem.windows, inputs[0], index), 0.0, 0.0, 0.0)]
        terms, limits = _terms(problem), torch.finfo(out.dtype)
        # Each addition rounds in fp32 or fp64, in the worst case always the same way, and the result once more.
        summing = torch.finfo(acc_dtype(out.dtype)).eps * (terms - 1)
        absolute = summing * math.sqrt(terms) * min(1.0, 2**14 / terms) + limits.smallest_normal * limits.eps
        value = reference.fold(problem.windows, inputs[0], index)
        return [Expected(index, value, 0.0, limits.eps / 2 + summing, absolute)]


def _terms(problem: FoldProblem) -> int:
    return 1 if problem.direction == UNFOLD else math.prod(problem.windows.overlaps)


PRIMITIVE = Fold()
