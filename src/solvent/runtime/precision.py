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

from solvent.runtime.device import Device
from solvent.runtime.override import Override
from solvent.runtime.torch_internals import (
    are_algorithms_deterministic,
    convolution_with_switches,
    cublas_bf16_reduction,
    cublas_fp16_accumulation,
    cublas_fp16_reduction,
    current_function_mode,
    fp32_precision,
    function_mode_count,
    is_cudnn_deterministic,
    set_cublas_bf16_reduction,
    set_cublas_fp16_accumulation,
    set_cublas_fp16_reduction,
    set_cudnn_deterministic,
    set_fp32_precision,
    tree_map_only,
)

_Undo = Callable[[], object] | None
_owns_process = False
_GEMMS_AND_CONVOLUTIONS = {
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
    """While a switch allows less than fp32, GEMMs run in fp64, or cuDNN is told to do without TF32."""

    def __init__(self, is_gpu: bool, operation: str) -> None:
        self._switch = "cuda" if is_gpu else "mkldnn", operation
        # oneDNN ignores TF32 on a CPU that lacks it.
        self._inexact = ("bf16", "tf32") if is_gpu or torch.cpu.get_capabilities().get("amx_fp16") else ("bf16",)

    def __enter__(self) -> Any:
        if fp32_precision(*self._switch) in self._inexact:
            super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        if function_mode_count() and current_function_mode() is self:
            super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _GEMMS_AND_CONVOLUTIONS:
            return func(*args, **kwargs)
        if func is torch.convolution and args[0].is_cuda:
            cudnn = torch.backends.cudnn
            switches: Any = cudnn.benchmark, wants_determinism(), cudnn.enabled, False  # the last is allow_tf32
            return convolution_with_switches(*args, *switches)
        out = kwargs.pop("out", None)
        found = func(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda t: t.to(args[0].dtype), found) if out is None else out.copy_(found)


def _strict_cudnn() -> _Undo:
    before = fp32_precision("cuda", "conv")
    set_fp32_precision("cuda", "conv", "ieee")
    return partial(set_fp32_precision, "cuda", "conv", before)


def _fp32_accumulation() -> _Undo:
    """By default cuBLAS may add its split-K partial sums in 16 bits."""
    fp16 = cublas_fp16_reduction()
    bf16 = cublas_bf16_reduction()
    accumulation = cublas_fp16_accumulation()
    set_cublas_fp16_reduction(False, fp16[1])
    set_cublas_bf16_reduction(False, bf16[1])
    set_cublas_fp16_accumulation(False)

    def undo() -> None:
        set_cublas_fp16_reduction(*fp16)
        set_cublas_bf16_reduction(*bf16)
        set_cublas_fp16_accumulation(accumulation)

    return undo


def _deterministic_cudnn() -> _Undo:
    if wants_determinism():  # as in every call of a function, which takes its problem from the switches
        return None
    set_cudnn_deterministic(True)
    return partial(set_cudnn_deterministic, False)


_STRICT_CUDNN = Override(_strict_cudnn)
_FP32_ACCUMULATION = Override(_fp32_accumulation)
DETERMINISTIC_CUDNN = Override(_deterministic_cudnn)


def library_precision(operation: str, device: Device, dtype: torch.dtype, tf32: bool) -> AbstractContextManager[None]:
    """A reusable context in which `matmul` or `conv` is at least as exact as asked."""
    if dtype == torch.float32 and not tf32:
        is_own_cudnn = device.is_gpu and operation == "conv" and _owns_process
        return _STRICT_CUDNN if is_own_cudnn else StrictFp32(device.is_gpu, operation)
    if dtype.itemsize == 2 and device.is_gpu and operation == "matmul":
        return _FP32_ACCUMULATION
    return nullcontext()


def wants_determinism() -> bool:
    return bool(are_algorithms_deterministic() or is_cudnn_deterministic())


def recurrent_tf32() -> bool:
    """Whether PyTorch's switches now allow TF32 in recurrent layers."""
    return bool(fp32_precision("cuda", "rnn") == "tf32")


def convolution_modes() -> tuple[bool, bool]:
    """Whether PyTorch's switches now allow TF32 in convolutions, and ask for determinism."""
    return fp32_precision("cuda", "conv") == "tf32", are_algorithms_deterministic() or is_cudnn_deterministic()
