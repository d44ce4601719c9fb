"""Cuts tensors into pieces, so that a composition of several passes works in cache, and in bounded memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from solvent.core.tensor_spec import Shape
from solvent.runtime.device import Device

Piece = tuple[slice, ...]


def piece_bytes(device: Device) -> int:
    return 2**25 if device.is_gpu else 2**21


def piece_shape(shape: Sequence[int], order: Sequence[int], limit: int) -> Shape:
    """The shape of a piece: from one to `limit` elements. The first dimensions of `order` are cut first."""
    lengths = list(shape)
    for dim in reversed(order):
        lengths[dim] = max(1, min(shape[dim], limit))
        limit //= shape[dim]
    return tuple(lengths)


def pieces(shape: Sequence[int], lengths: Sequence[int], dims: Collection[int] | None = None) -> Iterator[Piece]:
    """The slices of each piece of a tensor. If `dims` are given, the others are not cut."""
    cuts = (
        [slice(at, at + step) for at in range(0, size, step)] if dims is None or dim in dims else [slice(0, None)]
        for dim, (size, step) in enumerate(zip(shape, lengths, strict=True))
    )
    return itertools.product(*cuts)


def crop(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    """The piece of a tensor that may be broadcast."""
    return tensor[tuple([cut if size > 1 else slice(None) for cut, size in zip(piece, tensor.shape, strict=True)])]
