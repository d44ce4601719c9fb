"""Draws test data, and chooses which outputs of a large problem to check."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from solvent.runtime.dtypes import acc_dtype


def fill_uniform(flat: torch.Tensor, low: float, high: float, generator: torch.Generator) -> None:
    # 16-bit uniform_ is biased, and a bias would make long sums grow with their length.
    for piece in flat.split(2**26):
        wide = torch.empty_like(piece, dtype=acc_dtype(piece.dtype))
        piece.copy_(wide.uniform_(low, high, generator=generator))


def shrink(sizes: Sequence[int], limit: int) -> list[int]:
    """Halves the largest size until their product is within `limit`, but none below two."""
    counts = list(sizes)
    while math.prod(counts) > limit and max(counts) > 2:
        largest = counts.index(max(counts))
        counts[largest] = (counts[largest] + 1) // 2
    return counts


def sample_positions(size: int, count: int, generator: torch.Generator) -> torch.Tensor:
    """`count` sorted positions, or all. Faults gather at the edges, so half are the outermost."""
    device = generator.device
    if count >= size:
        return torch.arange(size, device=device)
    edge = max(1, count // 4)
    inner = count - 2 * edge
    # One from each of `inner` equal parts of the middle.
    bounds = edge + torch.arange(inner + 1, device=device) * (size - 2 * edge) // max(inner, 1)
    middle = bounds[:-1] + torch.randint(2**62, (inner,), generator=generator, device=device) % bounds.diff()
    return torch.cat([torch.arange(edge, device=device), middle, torch.arange(size - edge, size, device=device)])
