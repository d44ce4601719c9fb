"""Softmax in PyTorch's element-wise operators and sums."""

from __future__ import annotations

from solvent.framework.composite_solver import Composition, Results, blend
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.softmax.problem import SoftmaxProblem


class Composed(Composition[SoftmaxProblem]):
    def formula(self, problem: SoftmaxProblem, given: Given) -> Results:
        dims = problem.dims
        if problem.direction == FORWARD:
            lowered = given["x"] - given["x"].detach().amax(dims, keepdim=True)
            powers = lowered.exp()
            total = powers.sum(dims, keepdim=True)
            return {"y": blend(lowered - total.log() if problem.log else powers / total, given)}
        y, dy = given["y"], given["dy"]
        if problem.log:
            return {"dx": blend(dy - y.exp() * dy.sum(dims, keepdim=True), given)}
        return {"dx": blend(y * (dy - (dy * y).sum(dims, keepdim=True)), given)}


SOLVERS = (Composed("softmax.composed.fwd", FORWARD), Composed("softmax.composed.bwd", BACKWARD))
