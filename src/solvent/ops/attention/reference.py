"""Attention in float64, with a bound on each element's error. Tensors here have a dimension for a group's heads."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from solvent.framework.named_primitive import Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.framework.primitive import summing
from solvent.ops.attention.problem import AttentionProblem
from solvent.ops.dropout.primitive import philox
from solvent.runtime.dtypes import epsilon


class Sample(NamedTuple):
    """The positions at which results are wanted."""

    batches: Tensor
    key_heads: Tensor
    queries: Tensor
    keys: Tensor

    def query_heads(self, group: int) -> Tensor:
        return (self.key_heads[:, None] * group + torch.arange(group, device=self.keys.device)).flatten()


def _summed(terms: int) -> float:
    """The roundings of a product's sum. Tensor cores truncate once in every 16 terms."""
    return 2 + summing(terms) + terms / 16


class _Block:
    """The scores of the sample's queries with all keys, or of all queries with its keys."""

    def __init__(self, problem: AttentionProblem, given: Given, sample: Sample, by_keys: bool) -> None:
        self.problem, self.given, self.sample = problem, given, sample
        every = torch.arange(problem.queries if by_keys else problem.keys, device=sample.keys.device)
        self.queries, self.keys = (every, sample.keys) if by_keys else (sample.queries, every)
        self.q, self.k, self.v = map(self.rows, "qkv")
        self.scores = given["scale"] * self.q @ self.k.mT
        self.roundings = _summed(problem.depth) * given["scale"] * self.q.abs() @ self.k.abs().mT
        places = sample.batches, sample.query_heads(problem.group), self.queries, self.keys
        batch, head, query, key = grid = [
            index.view(*[1] * dim, -1, *[1] * (3 - dim)) for dim, index in enumerate(places)
        ]
        if problem.mask:
            mask = self._grouped(given["mask"].expand(problem.scores)[tuple(grid)])
            self.scores += mask.double() if mask.is_floating_point() else torch.where(mask != 0, 0.0, -math.inf)
        if problem.causal:
            self.scores.masked_fill_(key > query, -math.inf)
        self.roundings += 4 * self.scores.abs().nan_to_num(posinf=0.0)
        self.gain: Tensor | float = 1.0
        if problem.dropout:
            counter = ((batch * problem.heads + head) * problem.queries + query) * -(-problem.keys // 4) + key // 4
            words = philox(counter, int(given["seed"])).gather(-1, (key % 4).expand_as(counter)[..., None])[..., 0]
            self.gain = self._grouped(words >= int(given["p"] * 2**32)).double() * given["gain"]

    def _grouped(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (len(self.sample.key_heads), -1))

    def rows(self, name: str) -> Tensor:
        """The block's part of a tensor. A statistic becomes a column."""
        sample, is_key = self.sample, name in ("k", "v")
        heads = sample.key_heads if is_key else sample.query_heads(self.problem.group)
        found = self.given[name][sample.batches[:, None, None], heads[:, None], self.keys if is_key else self.queries]
        return self._grouped(found if found.dim() == 4 else found[..., None]).double()

    def narrowed(self, value: Tensor, roundings: Tensor, least: Tensor | float = 1.0) -> Reference:
        """A factor of a product, which has the operands' type. `least` scales the error of a subnormal number."""
        dtype = self.problem.dtype
        size = value.abs() + least * torch.finfo(dtype).smallest_normal
        return Reference(value, roundings + size * (epsilon(dtype) / 2 / unit_of(self.problem)))


def _product(left: Reference, right: Tensor, terms: int) -> Reference:
    return Reference(left.value @ right, (left.roundings + _summed(terms) * left.value.abs()) @ right.abs())


def forward(problem: AttentionProblem, given: Given, sample: Sample) -> dict[str, Reference]:
    block = _Block(problem, given, sample, False)
    peak = block.scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -math.inf, 0.0)
    weights = (block.scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    z_inv = (1 / total).masked_fill(total == 0, 0.0)
    p, peak_error = weights * z_inv, block.roundings.amax(-1, keepdim=True)
    relative = block.roundings + 4 * peak.abs() + 8
    total_error = (p * relative).sum(-1, keepdim=True) + _summed(problem.keys)
    kept = p * block.gain
    y = _product(block.narrowed(kept, kept * (relative + total_error), z_inv * block.gain), block.v, problem.keys)
    return {
        "y": Reference(y.value.flatten(1, 2), torch.as_tensor(y.roundings).flatten(1, 2)),
        "peak": Reference(peak.flatten(1, 2)[..., 0], peak_error.flatten(1, 2)[..., 0]),
        "z_inv": Reference(z_inv.flatten(1, 2)[..., 0], (z_inv * (total_error + peak_error)).flatten(1, 2)[..., 0]),
    }


def _factors(block: _Block) -> tuple[Reference, Reference]:
    """The kept probabilities and the scores' gradient, from the given statistics and y."""
    peak, y, dy, terms = *map(block.rows, ("peak", "y", "dy")), block.problem.value_depth
    p = (block.scores - peak).exp() * block.rows("z_inv")
    relative = block.roundings + 4 * peak.abs() + 8 + 4 * math.log(block.problem.keys)
    ds = p * (dy @ block.v.mT * block.gain - (y * dy).sum(-1, keepdim=True))
    sizes = dy.abs() @ block.v.abs().mT * block.gain + (y * dy).abs().sum(-1, keepdim=True)
    kept = p * block.gain
    return block.narrowed(kept, kept * relative), block.narrowed(ds, ds.abs() * relative + p * sizes * _summed(terms))


def backward(problem: AttentionProblem, given: Given, sample: Sample) -> dict[str, Reference]:
    block = _Block(problem, given, sample, False)
    by_queries, scale = _factors(block)[1], given["scale"]
    found = {"dq": [each.flatten(1, 2) * scale for each in _tensors(_product(by_queries, block.k, problem.keys))]}
    block = _Block(problem, given, sample, True)
    by_keys = _factors(block)
    p, ds = (Reference(*(each.mT for each in _tensors(factor))) for factor in by_keys)
    if problem.mask and problem.mask_gradient:  # the sample has all that it sums over
        value, error = (
            each.flatten(1, 2) for each in _tensors(by_keys[1] if problem.mask.shape[2] == 1 else by_queries)
        )
        error = error + _summed(math.prod(problem.scores) // problem.mask.numel) * value.abs()
        shape = list(map(min, problem.mask.shape, value.shape))
        found["dmask"] = [value.sum_to_size(shape), error.sum_to_size(shape)]
    terms = problem.queries * problem.group
    found["dk"] = [each.sum(2) * scale for each in _tensors(_product(ds, block.q, terms))]
    found["dv"] = [each.sum(2) for each in _tensors(_product(p, block.rows("dy"), terms))]
    return {name: Reference(*pair) for name, pair in found.items()}


def _tensors(reference: Reference) -> tuple[Tensor, Tensor]:
    return reference.value, torch.as_tensor(reference.roundings)
