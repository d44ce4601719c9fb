"""Allocates large CPU tensors on huge pages, as NumPy does.

Memory of this size comes fresh from the system on each call, and faulting it in 4 KiB at a time
takes several times as long as filling it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap

import torch

from solvent.runtime.torch_internals import empty_strided_cpu

_FRESH_BYTES = 32 * 2**20  # from here on, glibc never reuses freed memory
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = empty_strided_cpu(shape, strides, dtype)
    if _ADVICE is not None and tensor.nbytes >= _FRESH_BYTES:
        lead = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        # Only advice: if the system refuses it, nothing changes.
        _library().madvise(ctypes.c_void_p(tensor.data_ptr() + lead), ctypes.c_size_t(length), _ADVICE)
    return tensor
