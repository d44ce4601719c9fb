"""The reference and test data for preparing weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from solvent.framework.named_primitive import NamedPrimitive, Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import summing
from solvent.framework.problem import FORWARD
from solvent.ops.weights.problem import GAIN, NORM, WeightsProblem


class Weights(NamedPrimitive[WeightsProblem]):
    name = "weights"
    problem_type = WeightsProblem
    self_test = ("weights fwd fp32 w=16x8x3x3,16 y=16x8x3x3:cl/fp16,16/fp16",)

    def adjust(self, problem: WeightsProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == "w" and problem.factor == NORM:  # a filter of zeros has no direction
            flat += torch.where(flat < 0, -0.25, 0.25)

    def reference(self, problem: WeightsProblem, given: Given) -> Mapping[str, Sequence[Reference]]:
        found = [
            _one(problem, **dict(zip(given, tensors, strict=True))) for tensors in zip(*given.values(), strict=True)
        ]
        return {name: [each[name] for each in found] for name in found[0]}


def _one(problem: WeightsProblem, **given: Tensor) -> dict[str, Reference]:
    name, source = ("y", given["w"]) if problem.direction == FORWARD else ("dw", given["dy"])
    if problem.factor is None:
        return {name: Reference(source, source.abs())}
    g = given["g"]
    if problem.factor == GAIN:
        return {name: Reference(g * source, 2 * (g * source).abs())}
    w, roundings = given["w"], 8 + 2 * summing(source[0].numel())
    length = w.square().sum_to_size(g.shape).sqrt()
    direction = w / length
    if problem.direction == FORWARD:
        return {"y": Reference(g * direction, roundings * (g * direction).abs())}
    dg, dg_size = (terms.sum_to_size(g.shape) for terms in (source * direction, (source * direction).abs()))
    dw, dw_size = source - dg * direction, source.abs() + dg_size * direction.abs()
    return {
        "dw": Reference(dw * g / length, 2 * roundings * dw_size * g.abs() / length),
        "dg": Reference(dg, roundings * dg_size),
    }


PRIMITIVE = Weights()
