"""Tensor operations in PyTorch's element-wise operators."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.tensor_op.problem import TensorOpProblem

OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "copy": lambda a, b: a.clone(),
    "set": lambda a, b: b,
}


class Composed(Composition[TensorOpProblem]):
    def formula(self, problem: TensorOpProblem, given: Given) -> Results:
        alpha1, alpha2, beta = (given.get(name, 1) for name in ("alpha1", "alpha2", "beta"))
        a, b = given["x"], given["other"] if problem.other else given["x"].new_ones(())
        a, b = a if alpha1 == 1 else a * alpha1, b if alpha2 == 1 else b * alpha2
        if problem.direction == FORWARD:
            y = OPERATORS[problem.op](a, b)
            return {"y": torch.add(y, given["old"], alpha=beta) if problem.old else y}
        dy = torch.where(a == b, given["dy"] / 2, given["dy"])
        loses, wins = (a < b, a > b) if problem.op == "max" else (a > b, a < b)
        return {"dx": alpha1 * dy.masked_fill(loses, 0), "dother": alpha2 * dy.masked_fill(wins, 0)}


SOLVERS = (Composed("tensor_op.composed.fwd", FORWARD), Composed("tensor_op.composed.bwd", BACKWARD))
