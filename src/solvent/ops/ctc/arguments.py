"""Checks the lengths and labels that are on the host, and sends them to the device without waiting for it."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.errors import UsageError
from solvent.runtime.torch_internals import is_stream_capturing

Lengths = Sequence[int] | Tensor
"""Numbers on the host, or a 1D tensor whose values the host does not know."""


def _is_sum_an_int(values: Sequence[Any]) -> bool:
    """Tells plain integers from all else, ten times as fast as a look at each."""
    try:
        return type(sum(values)) is int
    except TypeError:
        return False


def read_lengths(name: str, lengths: Any, batch: int) -> Lengths:
    if isinstance(lengths, Tensor):
        if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
            raise UsageError(f"{name} must be integral, not {lengths.dtype}")
        lengths = lengths if lengths.dim() == 1 else lengths.flatten()
        if lengths.is_cpu and not is_traced():
            lengths = lengths.tolist()
    elif isinstance(lengths, int | torch.SymInt):
        lengths = [lengths]
    if not isinstance(lengths, Tensor):
        if is_traced() and isinstance(lengths, list | tuple) and torch.SymInt in map(type, lengths):
            lengths = torch.stack([torch.full((), each, dtype=torch.int64, device="cpu") for each in lengths])
        elif not (isinstance(lengths, list | tuple) and _is_sum_an_int(lengths)):
            try:
                lengths = list(map(operator.index, lengths))
            except TypeError:
                raise TypeError(f"{name} must be a tensor or a list of integers") from None
    if (count := lengths.shape[0] if isinstance(lengths, Tensor) else len(lengths)) != batch:
        raise UsageError(f"{name} must be of size batch_size, which is {batch}, but has {count} entries")
    return lengths  # type: ignore[no-any-return]


def check_lengths(frames: int, targets: Sequence[int], input_lengths: Lengths, target_lengths: Lengths) -> None:
    """`targets` is that tensor's shape."""
    limits = (
        ("input_lengths", input_lengths, frames, "frames in log_probs"),
        ("target_lengths", target_lengths, targets[-1], "labels in targets"),
    )
    for name, lengths, limit, what in limits:
        if isinstance(lengths, Tensor):
            continue
        if min(lengths) < 0:
            raise UsageError(f"Expected {name} to have value at least 0, but got value {min(lengths)}")
        if max(lengths) > limit:
            raise UsageError(f"Expected {name} to have value at most {limit}, the {what}, but got value {max(lengths)}")
    if len(targets) == 1 and not isinstance(target_lengths, Tensor) and sum(target_lengths) != targets[0]:
        raise UsageError(f"target_lengths add up to {sum(target_lengths)}, but targets has {targets[0]} labels")


def check_labels(targets: Tensor, lengths: Sequence[int], classes: int) -> None:
    """Padding may hold anything."""
    is_stray = (targets < 0) | (targets >= classes)
    if targets.dim() == 2:
        is_stray &= torch.arange(targets.shape[1], device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
    if is_stray.any():
        raise UsageError(f"targets must hold classes from 0 to {classes - 1}, but holds {int(targets[is_stray][0])}")


def sent(values: Lengths, like: Tensor) -> Tensor:
    """A tensor, or the numbers from `read_lengths`, on the device of `like`."""
    if isinstance(values, Tensor):
        if values.device == like.device:
            return values
        # Pageable memory has been read when the call returns. Pinned memory might change before the copy runs.
        return values.to(like.device, non_blocking=values.is_cpu and (is_traced() or not values.is_pinned()))
    if is_traced():
        return sent(torch.tensor(values, dtype=torch.int64, device="cpu"), like)
    if like.is_cuda and is_stream_capturing():  # a replay would read the host's memory again
        return torch.stack([like.new_full((), value, dtype=torch.int64) for value in values])
    words = bytearray(struct.pack(f"{len(values)}q", *values))
    return torch.frombuffer(words, dtype=torch.int64).to(like.device, non_blocking=True)


def sent_lengths(first: Lengths, second: Lengths, like: Tensor) -> Sequence[Tensor]:
    """Two lists go in one copy."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return sent(first, like), sent(second, like)
    gap = len(first) % 2  # so that the second is aligned too
    return sent([*first, *[0] * gap, *second], like).unsafe_split_with_sizes((len(first), gap, len(first)))[::2]
