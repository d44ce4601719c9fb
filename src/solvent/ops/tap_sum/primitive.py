"""The reference of tap sums."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, summing
from solvent.framework.problem import FORWARD
from solvent.ops.tap_sum.problem import TapSumProblem


class TapSum(OpPrimitive[TapSumProblem]):
    name = "tap_sum"
    problem_type = TapSumProblem
    linear = True
    self_test = ("tap_sum fwd fp32 x=16x8x3x3 factors=2x2 last",)

    def reference(self, problem: TapSumProblem, given: Given) -> References:
        is_forward = problem.direction == FORWARD

        def summed(values: Tensor) -> Tensor:
            for dim, (taps, factor) in enumerate(zip(problem.x.shape[2:], problem.factors, strict=True), 2):
                r, t = (torch.arange(size, device=values.device) for size in (taps, taps + factor - 1))
                j = r[:, None] + t - (taps - 1)
                matrix = ((j >= 0) & (j < factor)).double()
                values = (values.movedim(dim, -1) @ (matrix if is_forward else matrix.T)).movedim(-1, dim)
            return values.transpose(0, 1) / problem.divisor

        source = given["x" if is_forward else "dy"]
        roundings = summing(problem.terms - 1) * summed(source.abs())
        return {"y" if is_forward else "dx": Reference(summed(source), roundings)}

    def in_pytorch(self, problem: TapSumProblem, given: Given) -> Sequence[Tensor]:
        x = given["x"]
        planes = x.flip(tuple(range(2, x.dim()))).transpose(0, 1).reshape(-1, 1, *x.shape[2:])
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
        window = x.new_full((1, 1, *problem.factors), 1 / problem.divisor)
        return (spread(planes, window).view(problem.y.shape).to(problem.y.dtype),)


PRIMITIVE = TapSum()
