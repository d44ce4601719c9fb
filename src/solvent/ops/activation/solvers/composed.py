"""Activations in PyTorch's element-wise operators."""

from __future__ import annotations

import torch

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.activation.problem import ActivationProblem


class Composed(Composition[ActivationProblem]):
    def formula(self, problem: ActivationProblem, given: Given) -> Results:
        x, weight, function = given["x"], given.get("weight", 0), problem.function
        if problem.direction == FORWARD:
            y = function.value(x) if function else torch.where(x > 0, x, x * weight)
            return {"x" if problem.inplace else "y": y}
        dy = given["dy"]
        if function is None:
            dweight = torch.where(x > 0, 0, x * dy).sum_to_size(weight.shape)
            return {"dx": torch.where(x > 0, dy, dy * weight), "dweight": dweight}
        if problem.from_result:
            return {"dx": dy * (x * (1 - x) if function.name == "sigmoid" else 1 - x * x)}
        return {"dx": function.gradient(x, dy)}


SOLVERS = (Composed("activation.composed.fwd", FORWARD), Composed("activation.composed.bwd", BACKWARD))
