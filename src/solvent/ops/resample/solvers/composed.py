"""Resampling as one weighted gather along each axis. The gradient gathers too, so it repeats bit for bit."""

from __future__ import annotations

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.resample.problem import Axis, ResampleProblem


def _taps(problem: ResampleProblem, axis: Axis, device: torch.device) -> tuple[Tensor, Tensor]:
    """A row for each result: the elements that it reads, and their weights."""
    at = (torch.arange(axis.output, device=device).to(problem.coordinate_dtype)[:, None] + problem.shift) * axis.step
    if problem.taps == 1:
        return at.long().clamp(max=axis.size - 1), torch.ones_like(at)
    at = at - problem.shift
    t = at - at.floor()
    u = 1 - t
    near = [u, t] if problem.taps == 2 else [(1.25 * d - 2.25) * d * d + 1 for d in (t, u)]
    weights = near if problem.taps == 2 else [-0.75 * t * u * u, *near, -0.75 * u * t * t]
    elements = at.floor().long() + torch.arange(1 - problem.taps // 2, 1 + problem.taps // 2, device=device)
    return elements.clamp(0, axis.size - 1), torch.cat(weights, 1)


def _readers(axis: Axis, elements: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transposes `_taps`. A row for each element: the results that may read it, its weights in them, and which do."""
    element = torch.arange(axis.size, device=elements.device)[:, None]
    first = torch.searchsorted(elements[:, -1].contiguous(), element)
    unclamped = first + torch.arange(axis.readers, device=elements.device)
    results = unclamped.clamp(max=axis.output - 1)
    reads = (elements[results] == element[..., None]) & (results == unclamped)[..., None]
    return results, (weights[results] * reads).sum(-1), reads.any(-1)


class Composed(Composition[ResampleProblem]):
    def formula(self, problem: ResampleProblem, given: Given) -> Results:
        is_forward = problem.direction == FORWARD
        values = given["x" if is_forward else "dy"]
        for axis in problem.axes:
            index, weights = _taps(problem, axis, values.device)
            if is_forward and problem.taps == 1:
                values = values.index_select(axis.dim, index.flatten())
                continue
            if not is_forward:
                index, weights, reads = _readers(axis, index, weights)
            shape = *index.shape, *[1] * (values.dim() - 1 - axis.dim)
            terms = values.index_select(axis.dim, index.flatten()).unflatten(axis.dim, index.shape)
            if not is_forward:  # a weight of 0 would spread infinities
                terms = terms.where(reads.view(shape), 0)
            values = (terms * weights.view(shape)).sum(axis.dim + 1)
        return {"y" if is_forward else "dx": values if problem.axes else values.clone()}


SOLVERS = (Composed("resample.composed.fwd", FORWARD), Composed("resample.composed.bwd", BACKWARD))
