"""Turns a packed sequence's `batch_sizes`, which are on the host, into the problem's `offsets` on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_traced
from solvent.errors import UsageError
from solvent.runtime.device import describe
from solvent.runtime.torch_internals import no_dispatch_modes


def checked_batch(batch_sizes: Any, data: Tensor) -> int:
    """Checks that the sizes fit the data, and returns the number of samples."""
    if not isinstance(batch_sizes, Tensor):
        raise TypeError(f"batch_sizes must be a tensor, not {type(batch_sizes).__name__}")
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not batch_sizes.is_cpu or not len(batch_sizes):
        raise UsageError("batch_sizes must be a 1D int64 tensor on the CPU, with at least one step")
    if data.dim() != 2:
        raise UsageError(f"packed data must have 2 dimensions, got {data.dim()}")
    with no_dispatch_modes():
        sizes: list[int] = batch_sizes.tolist()
    if not isinstance(sizes[0], int):
        raise UsageError("batch_sizes has no values in this trace, so a packed call cannot be exported; pad the input")
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise UsageError("batch_sizes must be positive, and must not grow from one step to the next")
    if sum(sizes) != len(data):
        raise UsageError(f"batch_sizes add up to {sum(sizes)} rows, but data has {len(data)}")
    return sizes[0]


def offsets_of(batch_sizes: Tensor, data: Tensor) -> Tensor:
    """It does not wait for the GPU."""
    if describe(data.device).is_capturing():  # a CUDA graph would read the host's memory again at each replay
        values, counts = (each.tolist() for each in batch_sizes.unique_consecutive(return_counts=True))
        runs = [
            data.new_full((n,), size, dtype=torch.int64) for size, n in zip([0, *values], [1, *counts], strict=True)
        ]
        return torch.cat(runs).cumsum(0)
    offsets = torch.zeros(
        len(batch_sizes) + 1, dtype=torch.int64, device="cpu", pin_memory=data.is_cuda and not is_traced()
    )
    offsets[1:] = batch_sizes.cumsum(0)
    return offsets.to(data.device, non_blocking=True)
