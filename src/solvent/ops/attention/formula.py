"""Attention in PyTorch's operators, for the composition and for higher derivatives.

Tensors here have five dimensions: batch, the heads of k, the members of a group, positions and features.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from solvent.framework.named_problem import Given
from solvent.framework.pieces import Piece, crop
from solvent.ops.attention.problem import AttentionProblem
from solvent.ops.dropout.solvers.composed import philox_words
from solvent.runtime.dtypes import acc_dtype

WHOLE: Piece = (slice(0, None),) * 4


def grouped(problem: AttentionProblem, tensor: Tensor, piece: Piece) -> Tensor:
    """A view of the piece of a tensor that has a row for each query. A statistic becomes a column."""
    tensor = tensor if tensor.dim() == 4 else tensor[..., None]
    return crop(tensor.unflatten(1, (-1, min(problem.group, tensor.shape[1]))), (*piece, slice(None)))


def of_keys(tensor: Tensor, piece: Piece) -> Tensor:
    """A view of the piece's heads of a tensor that has a row for each key."""
    return tensor[piece[0], piece[1], None]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(acc_dtype(tensor.dtype))


def scores(problem: AttentionProblem, given: Given, piece: Piece) -> Tensor:
    q, k = widened(grouped(problem, given["q"], piece)), widened(of_keys(given["k"], piece))
    found: Tensor = q @ k.mT * given["scale"]
    if problem.mask:
        mask = grouped(problem, given["mask"], piece)
        found = found + mask if mask.is_floating_point() else found.masked_fill(mask == 0, -math.inf)
    if problem.causal:
        is_later = torch.ones(found.shape[-2:], dtype=torch.bool, device=q.device).triu_(piece[3].start + 1)
        found = found.masked_fill(is_later, -math.inf)
    return found


def gains(problem: AttentionProblem, given: Given, piece: Piece, like: Tensor) -> Tensor:
    """Dropout's factor for each of the piece's scores. Its rows follow each other in the whole."""
    batch, key_head, member, row = (cut.start for cut in piece)
    pitch = problem.keys + -problem.keys % 4
    first = ((batch * problem.heads + key_head * problem.group + member) * problem.queries + row) * pitch
    words = philox_words(first, math.prod(like.shape[:-1]) * pitch, given["seed"]).view(*like.shape[:-1], pitch)
    return (words[..., : problem.keys] >= int(given["p"] * 2**32)).to(like.dtype) * given["gain"]  # type: ignore[no-any-return]


def forward(problem: AttentionProblem, given: Given, piece: Piece = WHOLE) -> dict[str, Tensor]:
    found = scores(problem, given, piece)
    peak = found.detach().amax(-1, keepdim=True)
    is_empty = peak == -math.inf
    peak = peak.masked_fill(is_empty, 0.0)
    weights = (found - peak).exp()
    z_inv = weights.sum(-1, keepdim=True).masked_fill(is_empty, math.inf).reciprocal()
    weights = weights * z_inv
    if problem.dropout:
        weights = weights * gains(problem, given, piece, weights)
    return {"y": weights @ widened(of_keys(given["v"], piece)), "peak": peak, "z_inv": z_inv}
