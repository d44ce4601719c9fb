"""Holds PyTorch's BLAS and convolution libraries to the precision that a problem asks for.

They take it from global switches only. Every override here makes arithmetic stricter, so another
thread that runs meanwhile may be slower but is never less exact.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from solvent.runtime.device import Device
from solvent.runtime.override import Override

_C: Any = torch._C
_Undo = Callable[[], object] | None


def _strict_fp32(backend: str, operation: str) -> _Undo:
    before = _C._get_fp32_precision_getter(backend, operation)
    if before in ("ieee", "none"):
        return None
    _C._set_fp32_precision_setter(backend, operation, "ieee")

    def undo() -> None:
        # A value that was inherited from a wider switch must go on following it.
        _C._set_fp32_precision_setter(backend, operation, "none")
        if _C._get_fp32_precision_getter(backend, operation) != before:
            _C._set_fp32_precision_setter(backend, operation, before)

    return undo


def _wide_half_sums() -> _Undo:
    """By default cuBLAS may add its split sums in 16 bits."""
    fp16 = _C._get_cublas_allow_fp16_reduced_precision_reduction()
    bf16 = _C._get_cublas_allow_bf16_reduced_precision_reduction()
    accumulation = _C._get_cublas_allow_fp16_accumulation()
    _C._set_cublas_allow_fp16_reduced_precision_reduction(False, fp16[1])
    _C._set_cublas_allow_bf16_reduced_precision_reduction(False, bf16[1])
    _C._set_cublas_allow_fp16_accumulation(False)

    def undo() -> None:
        _C._set_cublas_allow_fp16_reduced_precision_reduction(*fp16)
        _C._set_cublas_allow_bf16_reduced_precision_reduction(*bf16)
        _C._set_cublas_allow_fp16_accumulation(accumulation)

    return undo


def _deterministic_cudnn() -> _Undo:
    before = _C._get_cudnn_deterministic()
    _C._set_cudnn_deterministic(True)
    return partial(_C._set_cudnn_deterministic, before)


_STRICT = {
    (is_gpu, operation): Override(partial(_strict_fp32, "cuda" if is_gpu else "mkldnn", operation))
    for is_gpu in (False, True)
    for operation in ("matmul", "conv")
}
_WIDE_HALF_SUMS = Override(_wide_half_sums)
DETERMINISTIC_CUDNN = Override(_deterministic_cudnn)


def library_precision(operation: str, device: Device, dtype: torch.dtype, tf32: bool) -> AbstractContextManager[None]:
    """A reusable context in which `matmul` or `conv` is at least as exact as asked."""
    if dtype == torch.float32 and not tf32:
        return _STRICT[device.is_gpu, operation]
    if dtype.itemsize == 2 and device.is_gpu and operation == "matmul":
        return _WIDE_HALF_SUMS
    return nullcontext()


_precision, _deterministic, _cudnn_deterministic = (  # looked up once, as every call asks
    _C._get_fp32_precision_getter,
    _C._get_deterministic_algorithms,
    _C._get_cudnn_deterministic,
)


def wants_determinism() -> bool:
    return bool(_deterministic() or _cudnn_deterministic())


def convolution_modes() -> tuple[bool, bool]:
    """Whether PyTorch's switches now allow TF32 in convolutions, and ask for determinism."""
    return _precision("cuda", "conv") == "tf32", _deterministic() or _cudnn_deterministic()
