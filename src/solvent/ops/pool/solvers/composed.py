"""Pooling in PyTorch's gathers and scatters, one axis at a time, as a window's maximum and sum are separable."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from solvent.framework.composite_solver import Composition, Results
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.batch_norm.problem import TERMS
from solvent.ops.pool.problem import AROUND_NORM, Axis, PoolProblem


def _spans(axis: Axis, dim: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The windows' starts and ends, padding included, shaped to lie along `dim`."""
    number = torch.arange(axis.windows, device=like.device).view(-1, *[1] * (like.dim() - 1 - dim))
    if axis.stride:
        start = number * axis.stride - axis.padding
        return start, start.clamp(max=axis.size + axis.padding - axis.reach) + axis.reach
    return number * axis.size // axis.windows, ((number + 1) * axis.size - 1) // axis.windows + 1


def _taps(axis: Axis, dim: int, like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tap's positions, clamped to the image, and which of them lay inside it."""
    start, end = _spans(axis, dim, like)
    for tap in range(axis.taps):
        at = start + tap * axis.dilation
        yield at.clamp(0, axis.size - 1), (at >= 0) & (at < end.clamp(max=axis.size))


def _averaged(problem: PoolProblem, values: Tensor) -> Tensor:
    count = torch.ones((), dtype=torch.int64, device=values.device)
    for dim, axis in enumerate(problem.axes, 2):
        start, end = _spans(axis, dim, values)
        count = count * (end - start if problem.count_padding else end.clamp(max=axis.size) - start.clamp(min=0))
    return values / (problem.divisor or count)


def _to_image(problem: PoolProblem, numbers: Tensor) -> Tensor:
    """Converts indices within the windows to indices within the image."""
    numbers, index, step = numbers.long(), 0 * numbers.long(), 1
    for dim, axis in reversed(list(enumerate(problem.axes, 2))):
        index += (_spans(axis, dim, numbers)[0] + numbers % axis.taps * axis.dilation) * step
        numbers, step = numbers // axis.taps, step * axis.size
    return index


def _maximum(problem: PoolProblem, x: Tensor) -> Results:
    index, step = torch.zeros((), dtype=torch.int64, device=x.device).expand(x.shape), 1
    is_window = problem.indices == "window"
    for dim, axis in reversed(list(enumerate(problem.axes, 2))):
        best, chosen = x.new_full((), -math.inf), index.new_full((), -1)
        for tap, (at, inside) in enumerate(_taps(axis, dim, x)):
            value = x.index_select(dim, at.flatten())
            takes = inside & ((value > best) | value.isnan() | (chosen < 0))
            found = index.index_select(dim, at.flatten()) + (tap if is_window else at) * step
            best, chosen = value.where(takes, best), found.where(takes, chosen)
        x, index, step = best, chosen, step * (axis.taps if is_window else axis.size)
    return {"y": x, "indices": index}


def _scattered(problem: PoolProblem, dy: Tensor, indices: Tensor) -> Tensor:
    """Max pooling's dx, in a fixed order of addition: by `index_put` on a GPU, and by a scatter on the CPU."""
    index = (_to_image(problem, indices) if problem.indices == "window" else indices).flatten(0, 1).flatten(1)
    rows = dy.flatten(0, 1).flatten(1)
    dx = dy.new_zeros(len(rows), math.prod(problem.x.shape[2:]))
    if dy.is_cpu:
        dx = dx.scatter_add(1, index, rows)
    else:
        dx = dx.index_put((torch.arange(len(rows), device=dy.device)[:, None], index), rows, accumulate=True)
    return dx.view(*dy.shape[:2], *problem.x.shape[2:])


def _gathered(problem: PoolProblem, dy: Tensor) -> Tensor:
    """Average pooling's dx: each position gathers from the windows that hold it."""
    for dim, axis in enumerate(problem.axes, 2):
        start, end = (bound.flatten() for bound in _spans(axis, dim, dy))
        position, shape = torch.arange(axis.size, device=dy.device), (-1, *[1] * (dy.dim() - 1 - dim))
        first, last = torch.searchsorted(end, position, right=True), torch.searchsorted(start, position, right=True)
        total = dy.new_zeros(())
        for step in range(axis.overlaps):
            value = dy.index_select(dim, (first + step).clamp(max=axis.windows - 1))
            total = total + value.where((first + step < last).view(shape), 0)
        dy = total
    return dy


def _through_norm(problem: PoolProblem, dy: Tensor, given: Given) -> Tensor:
    centre, gain, shift, level, tilt = (given[name] for name in TERMS)
    half = given["x"] * 0.5 - centre * 0.5  # which cannot overflow
    dz = problem.activation.gradient(half * (2 * gain) + shift, dy) if problem.activation else dy
    return (dz - (level + half * (2 * tilt)) * problem.pooled_share) * gain  # type: ignore[no-any-return]


class Composed(Composition[PoolProblem]):
    features = AROUND_NORM

    def formula(self, problem: PoolProblem, given: Given) -> Results:
        if problem.direction == BACKWARD:
            dy = given["dy"].to(problem.acc_dtype)
            if problem.normalized:
                return {"dx": _through_norm(problem, _scattered(problem, dy, given["indices"]), given)}
            if problem.mode == "max":
                return {"dx": _scattered(problem, dy, given["indices"])}
            return {"dx": _gathered(problem, _averaged(problem, dy))}
        x = given["x"].to(problem.acc_dtype)
        if problem.signs:
            indices = _maximum(problem, x * given["signs"].sign())["indices"]
            return {
                "y": x.flatten(2).gather(2, _to_image(problem, indices).flatten(2)).view(indices.shape),
                "indices": indices,
            }
        if problem.mode == "max":
            return _maximum(problem, x)
        for dim, axis in enumerate(problem.axes, 2):
            x = sum(x.index_select(dim, at.flatten()).where(inside, 0) for at, inside in _taps(axis, dim, x))
        return {"y": _averaged(problem, x)}


SOLVERS = (Composed("pool.composed.fwd", FORWARD), Composed("pool.composed.bwd", BACKWARD))
