"""What the BLAS compositions share: cutting pixels into chunks that fit a budget, and the GEMM call."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from solvent.core.solver import Config
from solvent.core.tensor_spec import Shape, dense_strides
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

Box = tuple[tuple[int, int], ...]
"""Start and length along the batch and each spatial axis."""

# BLAS takes sizes and leading dimensions as 32-bit integers.
BLAS_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Chunking(Config):
    kib: int
    """The most scratch memory for one chunk of pixels."""

    @property
    def bytes(self) -> int:
        return self.kib * 1024


def chunkings(device: Device, workspace: Callable[[Chunking], int]) -> list[Chunking]:
    """A chunk size that suits the device's caches, and a lean one if that makes a difference."""
    usual, lean = (Chunking(48 * 1024), Chunking(4096)) if device.is_gpu else (Chunking(8192), Chunking(512))
    return [usual, lean] if workspace(lean) < workspace(usual) else [usual]


def largest_box(sizes: Sequence[int], cost: Callable[[Sequence[int]], int], budget: int) -> Shape:
    """The largest box within `budget`, or else one element. Outer axes are cut first, so its pixels are consecutive."""
    box = list(sizes)
    for axis, size in enumerate(sizes):
        inner = box[axis + 1 :]
        fitting = bisect.bisect_right(range(1, size + 1), budget, key=lambda n: cost([*box[:axis], n, *inner]))
        box[axis] = ceil_div(size, ceil_div(size, max(fitting, 1)))  # even pieces
        if fitting:
            break
    return tuple(box)


def boxes(sizes: Sequence[int], box: Sequence[int]) -> Iterable[Box]:
    if sizes == box:  # the usual case, and on a GPU the host's time counts
        return [tuple([(0, size) for size in sizes])]
    starts = (range(0, size, length) for size, length in zip(sizes, box, strict=True))
    return (
        tuple((at, min(length, size - at)) for at, length, size in zip(corner, box, sizes, strict=True))
        for corner in itertools.product(*starts)
    )


def spatial_slice(tensor: torch.Tensor, slices: Iterable[slice]) -> torch.Tensor:
    return tensor[(slice(None), slice(None), *slices)]


def crop(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """The box's pixels, with all their channels."""
    return spatial_slice(tensor.narrow(0, *box[0]), (slice(start, start + length) for start, length in box[1:]))


def arrange(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """A view of scratch memory whose dimensions are stored in `order`, outermost first."""
    return flat.as_strided(shape, dense_strides(shape, order))


def fill_with_bias(out: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """Gives every position the value that it has if no tap reaches it."""
    if bias is None:
        out.zero_()
    else:
        out.movedim(1, -1).copy_(bias)


def round_into(out: torch.Tensor, acc: torch.Tensor, bias: torch.Tensor | None) -> None:
    """Adds the bias before the one rounding. cuBLAS would round a 16-bit result first."""
    if bias is None:
        out.copy_(acc)
    else:
        torch.add(acc, bias, out=out)


def gemm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, accumulate: bool = False) -> None:
    """out = a b, or out += a b, for matrices or batches. On a GPU, `out` may be fp32 for 16-bit data."""
    if out.dim() == 3 and out.shape[0] == 1:  # cuBLAS splits a long sum only when it is not batched
        a, b, out = a[0], b[0], out[0]
    elif out.dim() == 3 and out.stride(2) != 1:  # a batch is fast on CPUs only if it is written by rows
        a, b, out = b.mT, a.mT, out.mT
    if accumulate and out.is_cuda and out.dim() == 2 and len(out) == 1:
        # addmm would hand the row to cuBLASLt as a bias, which rejects some strides of a.
        a, b, out = a[None], b[None], out[None]
    multiply: Any = torch.addmm if out.dim() == 2 else torch.baddbmm
    if out.dtype == a.dtype:
        multiply(out, a, b, beta=int(accumulate), out=out)
    else:
        multiply(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
