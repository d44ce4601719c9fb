"""Softmax's reference and test data."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, blend, summing, vary
from solvent.framework.problem import FORWARD
from solvent.ops.softmax.problem import SoftmaxProblem


class Softmax(OpPrimitive[SoftmaxProblem]):
    name = "softmax"
    problem_type = SoftmaxProblem
    self_test = ("softmax fwd bf16 x=8x100 dims=1",)

    def adjust(self, problem: SoftmaxProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        if name == "x":  # so large that exp overflows unless the maximum comes off first
            vary(flat.mul_(4), 4)
            flat += 100
        elif name == "y":  # shares, which long rows would otherwise lose below fp16's range
            flat.add_(1.25).div_(min(problem.length, 2**10))
            if problem.log:
                flat.log_()

    def reference(self, problem: SoftmaxProblem, given: Given) -> References:
        dims, sums = problem.dims, summing(problem.length)
        if problem.direction == FORWARD:
            lowered = given["x"] - given["x"].amax(dims, keepdim=True)
            logarithm = lowered - lowered.exp().sum(dims, keepdim=True).log()
            error = 4 * logarithm.abs() + sums + 16
            reference = (
                Reference(logarithm, error) if problem.log else Reference(logarithm.exp(), logarithm.exp() * error)
            )
            return {"y": blend(reference, given)}
        y, dy = given["y"], given["dy"]
        terms, share = (dy, y.exp()) if problem.log else (dy * y, y)
        error = share * terms.abs().sum(dims, keepdim=True) * (sums + 4 * y.abs() + 8) + 4 * terms.abs()
        return {"dx": blend(Reference(terms - share * terms.sum(dims, keepdim=True), error), given)}

    def in_pytorch(self, problem: SoftmaxProblem, given: Given) -> Sequence[Tensor]:
        x, dims, function = given["x"], problem.dims, torch.log_softmax if problem.log else torch.softmax
        if len(dims) == 1:
            y = function(x, dims[0])
        else:
            rows = x.permute(*problem.batch_dims, *dims)
            y = function(rows.flatten(-len(dims)), -1).view(rows.shape).movedim(tuple(range(-len(dims), 0)), dims)
        return (given["alpha"] * y + given["beta"] * given["old"] if problem.blended else y,)


PRIMITIVE = Softmax()
