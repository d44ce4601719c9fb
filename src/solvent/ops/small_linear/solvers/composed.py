"""The small linear layer in PyTorch's operators."""

from __future__ import annotations

from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.small_linear.problem import SmallLinearProblem


def _product(left: Tensor, right: Tensor) -> Tensor:
    """The matrix product in fp64, which no TF32 switch affects."""
    return (left.double() @ right.double()).to(left.dtype)


class Composed(Composition[SmallLinearProblem]):
    def formula(self, problem: SmallLinearProblem, given: Given) -> Results:
        x, activation = given["x"], problem.activation
        if problem.direction == FORWARD:
            w, bias = (given.get(name, x.new_zeros(())).to(problem.dtype).to(x.dtype) for name in ("weight", "bias"))
            z = _product(x, w.mT) + bias
            return {"y": activation.value(z) if activation else z, "z": z, "w": w}
        dz = activation.gradient(given["z"], given["dy"]) if activation else given["dy"]
        dweight = _product(dz.permute(1, 2, 0), x[:, 0])
        return {"dx": _product(dz, given["w"]), "dweight": dweight, "dbias": dz.sum(0, keepdim=True)}


SOLVERS = (Composed("small_linear.composed.fwd", FORWARD), Composed("small_linear.composed.bwd", BACKWARD))
