"""Attention's reference, which covers a sample of the heads and rows of a large problem."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.primitive import Expected
from solvent.core.sampling import sample_positions, shrink
from solvent.framework.named_primitive import NamedPrimitive, Reference, sample_limit
from solvent.framework.named_problem import Given
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.ops.attention.reference import Sample, backward, forward

_LEAST_ROWS = 32


class Attention(NamedPrimitive[AttentionProblem]):
    name = "attention"
    problem_type = AttentionProblem
    self_test = ("attention fwd bf16 q=2x4x150x64 k=2x2x150x64 v=2x2x150x64 causal",)

    def adjust(
        self, problem: AttentionProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        """Scores get a deviation of 2 to 3. A flat softmax would hide a wrong key among the others."""
        if name == "q":
            flat *= 2 ** round(math.log2(64 / math.sqrt(problem.depth)))
        elif name == "mask" and flat.is_floating_point():
            flat.masked_fill_(flat < -0.8, -math.inf).mul_(2)
        elif name == "mask":
            flat.clamp_(63, 64).sub_(63)
        elif name == "peak":
            flat += math.log(problem.keys) + 2
        elif name == "z_inv":
            flat.mul_(0.25).add_(0.5)

    def reference(self, problem: AttentionProblem, given: Given) -> Mapping[str, Reference]:
        """The whole of each result."""
        everything = Sample(*(torch.arange(size, device=given["q"].device) for size in _extent(problem)))
        return self._sampled(problem, given, everything)

    def expect(self, problem: AttentionProblem, inputs: Sequence[Any], generator: torch.Generator) -> list[Expected]:
        batch, heads, queries, keys = extent = _extent(problem)
        limit, longest = sample_limit(inputs[0]), problem.group * max(queries, keys)
        counts = shrink((batch, heads), limit // (longest * max(_LEAST_ROWS, problem.depth)))
        summed = [size == 1 for size in problem.mask.shape] if problem.mask and problem.mask_gradient else [False] * 4
        counts = [extent[dim] if summed[dim] else counts[dim] for dim in (0, 1)]
        rows = max(_LEAST_ROWS, limit // (longest * counts[0] * counts[1]))
        counts += [rows, keys if summed[2] and summed[3] else rows]
        sample = Sample(*map(sample_positions, extent, counts, [generator] * 4))
        found, expected = self._sampled(problem, problem.by_name(inputs), sample), []
        for name, spec in problem.named_outputs.items():
            index = [torch.arange(size, device=inputs[0].device) for size in spec.shape]
            by_queries = sample.batches, sample.query_heads(problem.group), sample.queries
            if name in ("dk", "dv"):
                index[:3] = sample.batches, sample.key_heads, sample.keys
            elif name == "dmask":
                places = *by_queries, sample.keys if summed[2] else index[3]
                index = [index[dim] if summed[dim] else places[dim] for dim in range(4)]
            else:
                index[:3] = by_queries
            expected.append(self.expected(problem, name, spec, index, found[name]))
        return expected

    def _sampled(self, problem: AttentionProblem, given: Given, sample: Sample) -> Mapping[str, Reference]:
        return (forward if problem.direction == FORWARD else backward)(problem, given, sample)


def _extent(problem: AttentionProblem) -> tuple[int, int, int, int]:
    return problem.batch, problem.k.shape[1], problem.queries, problem.keys


PRIMITIVE = Attention()
