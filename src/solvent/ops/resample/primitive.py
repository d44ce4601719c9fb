"""Resampling's reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.framework.named_primitive import Reference
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References, summing
from solvent.framework.problem import FORWARD
from solvent.ops.resample.problem import ResampleProblem


def as_in_pytorch(problem: ResampleProblem, x: Tensor) -> Tensor:
    linear = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    mode = {"linear": linear, "cubic": "bicubic"}.get(problem.mode, problem.mode)
    return F.interpolate(x, problem.output or None, problem.scales or None, mode, problem.corners or None)


def _filter(problem: ResampleProblem, dim: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A row for each result along `dim`: the elements around it, their weights, and the roundings of those."""
    size, output = problem.x.shape[dim], problem.y.shape[dim]
    result = torch.arange(output, dtype=torch.float64, device=device)[:, None]
    step = 1 / problem.scales[dim - 2] if problem.scales else size / output
    if problem.mode.startswith("nearest"):  # the roundings to fp32 are part of the definition
        ratio = torch.tensor([step, 1] if problem.scales else [size, output], dtype=torch.float32, device="cpu")
        at = (result.float() + 0.5 * (problem.mode == "nearest-exact")) * (ratio[0] / ratio[1]).item()
        return at.long().clamp(max=size - 1), torch.ones_like(result), torch.zeros_like(result)
    at = result * (size - 1) / max(output - 1, 1) if problem.corners else (result + 0.5) * step - 0.5
    # A rounded coordinate may cross a whole number, and so reach one element further.
    elements = at.floor() + torch.arange(-problem.taps // 2, problem.taps // 2 + 2, device=device)
    d = (elements - at).abs()
    if problem.mode == "linear":
        weights = (1 - d).clamp(min=0)
    else:  # Keys' kernel with a = -0.75
        weights = torch.where(d < 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2 * (d < 2))
    roundings = (3 * at.abs() + 4 * problem.taps) * (d < problem.taps / 2 + (at.abs() + 1) * 2**-21)
    return elements.long().clamp(0, size - 1), weights, roundings


class Resample(OpPrimitive[ResampleProblem]):
    name = "resample"
    problem_type = ResampleProblem
    self_test = ("resample fwd fp32 x=2x8x7x7 mode=linear output=14",)

    def reference(self, problem: ResampleProblem, given: Given) -> References:
        is_forward = problem.direction == FORWARD

        def filtered(values: Tensor, dim: int, elements: Tensor, weights: Tensor) -> Tensor:
            values = values.movedim(dim, -1)
            if is_forward:
                return (values[..., elements] * weights).sum(-1).movedim(-1, dim)
            total = values.new_zeros(*values.shape[:-1], problem.x.shape[dim])
            return total.index_add_(-1, elements.flatten(), (values[..., None] * weights).flatten(-2)).movedim(-1, dim)

        value = given["x" if is_forward else "dy"]
        size, error = value.abs(), torch.zeros_like(value)
        for dim in range(2, value.dim()):
            elements, weights, roundings = _filter(problem, dim, value.device)
            error = filtered(error, dim, elements, weights.abs()) + filtered(size, dim, elements, roundings)
            value, size = filtered(value, dim, elements, weights), filtered(size, dim, elements, weights.abs())
        return {"y" if is_forward else "dx": Reference(value, error + summing(problem.terms - 1) * size)}

    def in_pytorch(self, problem: ResampleProblem, given: Given) -> Sequence[Tensor]:
        return (as_in_pytorch(problem, given["x"]),)


PRIMITIVE = Resample()
