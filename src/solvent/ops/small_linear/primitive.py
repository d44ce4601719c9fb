"""The small linear layer's reference."""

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
from solvent.ops.small_linear.problem import SmallLinearProblem


def _product(left: Tensor, roundings: Tensor | float, right: Tensor) -> Reference:
    """The matrix product, where `left` may be off by `roundings`. Tensor cores truncate once in every 16 terms."""
    terms = left.shape[-1]
    return Reference(left @ right, (roundings + (2 + summing(terms) + terms / 16) * left.abs()) @ right.abs())


class SmallLinear(OpPrimitive[SmallLinearProblem]):
    name = "small_linear"
    problem_type = SmallLinearProblem
    self_test = ("small_linear bwd bf16 x=8x96x1x1 filters=24 weight=fp32 bias=fp32 activation=silu",)

    def reference(self, problem: SmallLinearProblem, given: Given) -> References:
        x, unit = given["x"], unit_of(problem)
        if problem.direction == FORWARD:
            w, bias = (given.get(name, x.new_zeros(())).to(problem.dtype).double() for name in ("weight", "bias"))
            sums = _product(x, 0.0, w.mT)
            z = Reference(sums.value + bias, sums.roundings + sums.value.abs() + bias.abs())
            return {"y": Reference(*with_error(activate, problem.activation, *z, unit)), "z": z, "w": Reference(w)}
        dz, roundings = given["dy"], torch.zeros_like(given["dy"])
        if problem.activation:  # the factors of a product have x's type
            factor, error = with_error(slope, problem.activation, given["z"], 0.0, unit)
            limits = torch.finfo(problem.dtype)
            dz, roundings = dz * factor, dz.abs() * error
            roundings += (dz.abs() + limits.smallest_normal) * limits.eps / unit
        by_filter = dz.permute(1, 2, 0), roundings.permute(1, 2, 0)
        dbias = _product(*by_filter, x.new_ones(len(x), 1))
        return {
            "dx": _product(dz, roundings, given["w"]),
            "dweight": _product(*by_filter, x[:, 0]),
            "dbias": Reference(*(each.mT for each in dbias)),  # type: ignore[union-attr]
        }

    def in_pytorch(self, problem: SmallLinearProblem, given: Given) -> Sequence[Tensor]:
        bias = given["bias"].to(problem.dtype) if problem.bias else None
        z = F.linear(given["x"].flatten(1), given["weight"].flatten(1).to(problem.dtype), bias).view(problem.y.shape)
        return (problem.activation.value(z) if problem.activation else z,)


PRIMITIVE = SmallLinear()
