"""Holds PyTorch's BLAS and convolution libraries to the precision that a problem asks for.

They take TF32 from process-wide switches, which are the user's. PyTorch cannot put one back as it was, and its older
switches raise in every thread while they disagree with the newer ones. So the calls are changed, in this thread only.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from solvent.runtime.device import Device
from solvent.runtime.override import Override

_C: Any = torch._C
_Undo = Callable[[], object] | None
_owns_process = False
_SUMS_OF_PRODUCTS = {
    torch.mm,
    torch.bmm,
    torch.addmm,
    torch.baddbmm,
    torch.convolution,
    torch.ops.aten.convolution_backward.default,
}


@contextmanager
def own_process() -> Iterator[None]:
    """For Solvent's command and its workers. No user's code runs there, and cuDNN must be timed as it is."""
    global _owns_process
    before, _owns_process = _owns_process, True
    try:
        yield
    finally:
        _owns_process = before


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


class StrictFp32(TorchFunctionMode):
    """While a switch allows less than fp32, products are taken in fp64, or cuDNN is told to do without TF32."""

    def __init__(self, is_gpu: bool, operation: str) -> None:
        self._switch = "cuda" if is_gpu else "mkldnn", operation
        # oneDNN ignores TF32 on a CPU that lacks it.
        self._inexact = ("bf16", "tf32") if is_gpu or torch.cpu._is_amx_fp16_supported() else ("bf16",)

    def __enter__(self) -> Any:
        if _precision(*self._switch) in self._inexact:
            super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        if _C._len_torch_function_stack() and torch.overrides._get_current_function_mode() is self:
            super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _SUMS_OF_PRODUCTS:
            return func(*args, **kwargs)
        if func is torch.convolution and args[0].is_cuda:
            cudnn = torch.backends.cudnn
            switches: Any = cudnn.benchmark, wants_determinism(), cudnn.enabled, False  # the last is allow_tf32
            return torch._convolution(*args, *switches)
        out = kwargs.pop("out", None)
        found = func(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda t: t.to(args[0].dtype), found) if out is None else out.copy_(found)


def _strict_cudnn() -> _Undo:
    before = _precision("cuda", "conv")
    _C._set_fp32_precision_setter("cuda", "conv", "ieee")
    return partial(_C._set_fp32_precision_setter, "cuda", "conv", before)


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
    if wants_determinism():  # as in every call of a function, which takes its problem from the switches
        return None
    _C._set_cudnn_deterministic(True)
    return partial(_C._set_cudnn_deterministic, False)


_STRICT_CUDNN = Override(_strict_cudnn)
_WIDE_HALF_SUMS = Override(_wide_half_sums)
DETERMINISTIC_CUDNN = Override(_deterministic_cudnn)


def library_precision(operation: str, device: Device, dtype: torch.dtype, tf32: bool) -> AbstractContextManager[None]:
    """A reusable context in which `matmul` or `conv` is at least as exact as asked."""
    if dtype == torch.float32 and not tf32:
        is_own_cudnn = device.is_gpu and operation == "conv" and _owns_process
        return _STRICT_CUDNN if is_own_cudnn else StrictFp32(device.is_gpu, operation)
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
