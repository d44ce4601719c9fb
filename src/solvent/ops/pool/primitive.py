"""Pooling's reference and test data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.activations.reference import steepness
from solvent.core.primitive import ValidRange
from solvent.framework.named_primitive import Reference, sample_limit
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References
from solvent.framework.problem import FORWARD
from solvent.ops.batch_norm.primitive import from_terms
from solvent.ops.batch_norm.problem import TERMS
from solvent.ops.pool.problem import Axis, PoolProblem
from solvent.runtime.dtypes import acc_dtype


def _bounds(axis: Axis, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each window starts and ends, padding included."""
    window = torch.arange(axis.windows, device=device)
    if not axis.stride:
        return window * axis.size // axis.windows, -(-(window + 1) * axis.size // axis.windows)
    start = window * axis.stride - axis.padding
    return start, (start + axis.reach).clamp(max=axis.size + axis.padding)


class _Taps(NamedTuple):
    """Consecutive taps, as tensors of taps by flattened windows."""

    number: Tensor
    place: Tensor
    inside: Tensor
    counts: Tensor
    """Whether the tap lies in the image or its padding."""


def _taps(problem: PoolProblem, data: Tensor) -> Iterator[_Taps]:
    """All taps in order, many at a time: a window may have a million, and a first call waits for this."""
    axes, device = problem.axes, data.device
    bounds = [_bounds(axis, device) for axis in axes]
    length = max(1, sample_limit(data) // (math.prod(data.shape[:2]) * math.prod(problem.y.shape[2:])))
    for number in torch.arange(problem.taps, device=device).split(length):
        place = torch.zeros_like(number)[:, None]
        inside = counts = place == 0
        rest = problem.taps
        for axis, (start, end) in zip(axes, bounds, strict=True):
            rest //= axis.taps
            at = start + (number // rest % axis.taps * axis.dilation)[:, None, None]
            place = (place[..., None] * axis.size + at.clamp(0, axis.size - 1)).flatten(1)
            inside = (inside[..., None] & (at >= 0) & (at < end.clamp(max=axis.size))).flatten(1)
            counts = (counts[..., None] & (at < end)).flatten(1)
        yield _Taps(number[:, None], place, inside, counts)


def _divisor(problem: PoolProblem, data: Tensor) -> Any:
    counted = (taps.counts if problem.count_padding else taps.inside for taps in _taps(problem, data))
    return problem.divisor or sum(each.sum(0) for each in counted)


def _forward(problem: PoolProblem, x: Tensor, signs: Tensor | None) -> References:
    shape, x = (*x.shape[:2], *problem.y.shape[2:]), x.flatten(2)
    total, size, index = x.new_zeros(()), x.new_zeros(()), x.new_zeros(())
    largest = chosen = x.new_full((), -math.inf)
    for number, place, inside, _ in _taps(problem, x):
        value = x[..., place]
        if problem.mode == "avg":
            total, size = total + (value * inside).sum(2), size + (value.abs() * inside).sum(2)
        else:
            key = value if signs is None else value * signs.sign().view(1, -1, 1, 1)
            key, first = key.where(inside, -math.inf).max(2, keepdim=True)  # of equal values, the first
            named = (number if problem.indices == "window" else place).expand(*x.shape[:2], *place.shape)
            wins = key[:, :, 0] > largest
            chosen = value.gather(2, first)[:, :, 0].where(wins, chosen)
            largest, index = key[:, :, 0].where(wins, largest), named.gather(2, first)[:, :, 0].where(wins, index)
    if problem.mode == "max":
        return {"y": Reference(chosen.view(shape)), "indices": Reference(index.view(shape))}
    divisor = _divisor(problem, x)
    return {"y": Reference((total / divisor).view(shape), (size / abs(divisor)).view(shape) * (4 + problem.taps**0.5))}


def _backward(problem: PoolProblem, dy: Tensor, indices: Tensor | None) -> References:
    dy = dy.flatten(2)[:, :, None] / (_divisor(problem, dy) if problem.mode == "avg" else 1)
    both = dy.new_zeros(3, *dy.shape[:2], math.prod(problem.x.shape[2:]))
    for number, place, inside, _ in _taps(problem, dy):
        if indices is not None:
            inside = inside & (indices.flatten(2)[:, :, None] == (number if problem.indices == "window" else place))
        both.index_add_(3, place.flatten(), (torch.stack((dy, dy.abs(), torch.ones_like(dy))) * inside).flatten(3))
    dx, size, terms = both.view(3, *dy.shape[:2], *problem.x.shape[2:])
    return {"dx": Reference(dx, size * (4 + terms.sqrt()))}


def _through_norm(problem: PoolProblem, dy: Reference, given: Given) -> References:
    centre, gain, shift, level, tilt = (given[name] for name in TERMS)
    terms = torch.stack((centre, gain, shift, level * problem.pooled_share, tilt * problem.pooled_share))
    unit = torch.finfo(acc_dtype(problem.dtype)).eps
    dx, error = from_terms(problem.activation, unit, {"dy": dy.value, "x": given["x"], "terms": terms})
    return {"dx": Reference(dx, error / unit + dy.roundings * gain.abs() * steepness(problem.activation))}


class Pool(OpPrimitive[PoolProblem]):
    name = "pool"
    problem_type = PoolProblem
    self_test = (
        "pool fwd fp16 x=2x16x14x14:cl mode=max kernel=3 stride=2 padding=1 indices=window",
        "pool bwd fp32 x=2x8x14x14 mode=avg kernel=2",
    )

    def is_exact(self, problem: PoolProblem) -> bool:
        """Whether small integers give exact results. Such data also has the ties that indices must break."""
        return problem.mode == "max" and not problem.normalized

    def adjust(self, problem: PoolProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator) -> None:
        """Makes each index name a random tap of its window that lies inside the image."""
        if name != "indices":
            return
        indices = flat.as_strided(problem.y.shape, problem.y.strides)
        for part in indices.split(max(1, 2**24 // indices[0].numel())):
            chance, index = part.abs().long() % 2**31, 0
            for dim, axis in enumerate(problem.axes, 2):
                start, end = (bound.view(-1, *[1] * (part.dim() - dim - 1)) for bound in _bounds(axis, flat.device))
                first = (axis.dilation - 1 - start.clamp(max=0)) // axis.dilation
                count = (end.clamp(max=axis.size) - 1 - start) // axis.dilation + 1 - first
                tap, chance = first + chance % count, chance // count
                is_window = problem.indices == "window"
                index = index * axis.taps + tap if is_window else index * axis.size + start + tap * axis.dilation
            part[:] = index

    def reference(self, problem: PoolProblem, given: Given) -> References:
        if problem.direction == FORWARD:
            return _forward(problem, given["x"], given.get("signs"))
        found = _backward(problem, given["dy"], given.get("indices"))
        return _through_norm(problem, found["dx"], given) if problem.normalized else found

    def valid_range(self, problem: PoolProblem, name: str) -> ValidRange | None:
        count = problem.taps if problem.indices == "window" else math.prod(problem.x.shape[2:])
        return ValidRange(0, count - 1) if name == "indices" else None

    def is_training(self, problem: PoolProblem) -> bool:
        return bool(problem.indices)

    def in_pytorch(self, problem: PoolProblem, given: Given) -> Sequence[Tensor]:
        return (as_in_pytorch(problem, returns_indices=False)(given["x"]),)


def as_in_pytorch(problem: PoolProblem, returns_indices: bool) -> Callable[[Tensor], Any]:
    """The function of `torch.nn.functional`, with the problem's arguments."""
    rank, is_max = len(problem.axes), problem.mode == "max"
    window: Any = problem.kernel, problem.stride or problem.kernel, problem.padding or (0,) * rank
    if rank == 1 and problem.divisor:  # only the other ranks take one
        flat: Any = [(first, *values) for first, values in zip((1, 1, 0), window, strict=True)]
        flat += problem.ceil, False, problem.divisor
        return lambda x: F.avg_pool2d(x[:, :, None], *flat)[:, :, 0]
    arguments: list[Any]
    if problem.output:
        arguments = [problem.output]
    elif is_max:
        arguments = [*window, problem.dilation or 1, problem.ceil]
    else:
        arguments = [*window, problem.ceil, problem.count_padding, *[problem.divisor] * (rank > 1)]
    arguments += [returns_indices] * is_max
    function = getattr(F, f"{'adaptive_' * bool(problem.output)}{problem.mode}_pool{rank}d")
    return lambda x: function(x, *arguments)


PRIMITIVE = Pool()
