"""The norms in PyTorch's element-wise operators and sums."""

from __future__ import annotations

import torch
from torch import Tensor

from solvent.core.tensor_spec import Shape
from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.standardizing import peak_of, shrinking, standardized
from solvent.ops.norm.problem import NormProblem


def _without_rounding(standard: Tensor, offset: Tensor, dims: Shape) -> Tensor:
    """Subtracts a mean small enough to come from rounding the saved one, which lies `offset` deviations from 0."""
    rest = standard.mean(dims, keepdim=True)
    return standard.sub_(rest.where(rest.abs() <= offset.abs() * torch.finfo(offset.dtype).eps, 0))


def _affine(standard: Tensor, given: Given) -> Tensor:
    z: Tensor = standard * given["weight"] if "weight" in given else standard
    return z + given["bias"] if "bias" in given else z


def _with_saved(problem: NormProblem, x: Tensor, given: Given) -> Tensor:
    """(x - mean) * invstd for given statistics. Half of x - mean cannot overflow."""
    invstd: Tensor = given["invstd"]
    return x * invstd if problem.rms else torch.add(given["mean"] / -2, x, alpha=0.5) * (2 * invstd)


def _standardized(problem: NormProblem, x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    if not problem.clamped:
        return standardized(x, problem.dims, eps, problem.rms)
    factor = shrinking(peak_of(x.detach(), problem.dims))
    root = torch.linalg.vector_norm(x * factor, dim=problem.dims, keepdim=True) / problem.length**0.5 / factor
    root = root.clamp_min(eps)
    return x / root, torch.zeros_like(root), 1 / root


class Composed(Composition[NormProblem]):
    def formula(self, problem: NormProblem, given: Given) -> Results:
        return self._forward(problem, given) if problem.direction == FORWARD else self._backward(problem, given)

    def _forward(self, problem: NormProblem, given: Given) -> Results:
        x = given["x"]
        if problem.residual:
            x = (x + given["residual"]).to(problem.x.dtype).to(x.dtype)
        if problem.given and not given["is_recorded"]:
            standard, mean, invstd = _with_saved(problem, x, given), given["mean"], given["invstd"]
        else:
            standard, mean, invstd = _standardized(problem, x, given["eps"])
        z = _affine(standard, given)
        z = z + given["shortcut"] if problem.shortcut else z
        return {"y": problem.activation.value(z) if problem.activation else z, "sum": x, "mean": mean, "invstd": invstd}

    def _backward(self, problem: NormProblem, given: Given) -> Results:
        x, dz, dims = given["x"], given["dy"], problem.dims
        if given["is_recorded"]:  # the saved statistics depend on x too, which autograd cannot see
            standard, _, invstd = _standardized(problem, x, given["eps"])
        else:
            standard, invstd = _with_saved(problem, x, given), given["invstd"]
            if not problem.rms:
                standard = _without_rounding(standard, given["mean"] * invstd, dims)
        if problem.activation:
            dz = problem.activation.gradient(_affine(standard, given), dz)
        plain, weighted = dz, dz * standard
        if problem.given and not given["is_recorded"]:
            plain, weighted = given["plain"], given["weighted"]

        def mean(values: Tensor) -> Tensor:
            return (values * given["weight"] if problem.weight else values).sum(dims, keepdim=True) / problem.length

        g, tilt = dz * given["weight"] if problem.weight else dz, mean(weighted)
        if problem.clamped:  # invstd does not depend on x in a row that is at the bound
            tilt = tilt.where(invstd * given["eps"] < 1 - 8 * torch.finfo(invstd.dtype).eps, 0)
        dx = g.addcmul(standard, tilt, value=-1)
        dx = (dx if problem.rms else dx - mean(plain)) * invstd
        results = {"dx": dx + given["residual"] if problem.residual else dx}
        for name in problem.named_outputs.keys() - {"dx"}:
            shape = list(map(min, problem.logical_specs[name].shape, dz.shape))
            results[name] = (weighted if name in ("dweight", "weighted") else plain).sum_to_size(shape)
        return results


SOLVERS = (Composed("norm.composed.fwd", FORWARD), Composed("norm.composed.bwd", BACKWARD))
