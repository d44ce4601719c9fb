"""The activations' reference and test data."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.activations.reference import activate, slope, with_error
from solvent.framework.named_primitive import Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, summing
from solvent.framework.problem import FORWARD
from solvent.ops.activation.problem import ActivationProblem


class Activations(OpPrimitive[ActivationProblem]):
    name = "activation"
    problem_type = ActivationProblem
    self_test = ("activation fwd fp16 x=2x8x14x14 function=gelu",)

    def adjust(
        self, problem: ActivationProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        function = problem.function
        if name != "x" or problem.from_result:
            return
        if function is None or function.name != "power":
            flat *= 7  # past the usual kinks
        elif function.beta:  # bases near 1, which no exponent overflows, and negative ones
            base = torch.where(flat > -0.5, 1 + flat / (2 + abs(function.gamma)), flat)
            flat.copy_(((base - function.alpha) / function.beta).clamp(-1e4, 1e4))

    def reference(self, problem: ActivationProblem, given: Given) -> References:
        x, function, unit = given["x"], problem.function, unit_of(problem)
        if function is None:
            return _prelu(problem, given)
        if problem.direction == FORWARD:
            return dict.fromkeys("xy", Reference(*with_error(activate, function, x, 0.0, unit)))
        if problem.from_result:
            steepness, error = (x if function.name == "sigmoid" else 1 + x) * (1 - x), torch.full_like(x, 8)
        else:
            steepness, error = with_error(slope, function, x, 0.0, unit)
        return {"dx": Reference(given["dy"] * steepness, given["dy"].abs() * error)}

    def in_pytorch(self, problem: ActivationProblem, given: Given) -> Sequence[Tensor]:
        return (problem.function.value(given["x"]) if problem.function else F.prelu(given["x"], given["weight"]),)


def _prelu(problem: ActivationProblem, given: Given) -> References:
    x, weight = given["x"], given["weight"]
    factor = torch.where(x > 0, 1, weight)
    if problem.direction == FORWARD:
        return {"y": Reference(x * factor, (x * factor).abs())}
    dx, terms = given["dy"] * factor, given["dy"] * x.clamp(max=0)
    error = terms.abs().sum_to_size(weight.shape) * (1 + summing(problem.x.numel // (problem.slopes or 1)))
    return {"dx": Reference(dx, dx.abs()), "dweight": Reference(terms.sum_to_size(weight.shape), error)}


PRIMITIVE = Activations()
