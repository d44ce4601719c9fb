"""Matrix products in the precision that a problem asks for, whatever PyTorch's switches say.

PyTorch takes TF32 from a process-wide switch, which by default is off for its GEMMs but on for its recurrent layers.
So on NVIDIA's GPUs, products in fp32 go straight to the cuBLAS that PyTorch has loaded, where TF32 is an argument.
That also halves the host's time for a call.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from solvent.errors import SolventError
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT
from solvent.runtime.precision import library_precision

# From cublas_api.h and library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_32F_FAST_TF32, _GEMM_DEFAULT = 68, 69, 77, -1
_FACTORS = byref(c_float(0)), byref(c_float(1))


@functools.cache
def _cublas_gemm() -> Any:
    """`cublasGemmEx`, or None if PyTorch's cuBLAS is no shared library of the usual name."""
    try:
        gemm = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}").cublasGemmEx
    except OSError:
        return None
    matrix = c_void_p, c_int, c_int
    gemm.argtypes = c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, c_int, c_int
    return gemm


def _operand(matrix: Tensor) -> tuple[bool, tuple[int, int, int]]:
    """Whether the matrix is stored by columns, and its address, type and leading dimension."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    is_by_columns = across != 1 and columns != 1
    leading = max(across, rows) if is_by_columns else max(down, columns)
    return is_by_columns, (matrix.data_ptr(), _TYPES[matrix.dtype], leading)


class Gemm:
    """Stores a @ b in `out`, or adds it. `out` has contiguous rows, and may be in fp32 for 16-bit operands."""

    def __init__(self, device: Device, dtype: torch.dtype, tf32: bool) -> None:
        self._precision = library_precision("matmul", device, dtype, tf32)
        self._has_cublas = device.is_gpu and device.capability >= 80
        self._compute = (
            _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F_PEDANTIC if dtype.itemsize > 2 else _COMPUTE_32F
        )

    def __call__(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        self.bound(a, b, out, accumulate)()

    def bound(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> Callable[[], None]:
        """Returns what multiplies these tensors on the stream that is current now, as often as it is called."""
        is_direct = self._has_cublas and out.dtype == torch.float32 and max(*a.shape, b.shape[1]) < INT32_LIMIT
        if not (is_direct and (gemm := _cublas_gemm())):
            return functools.partial(self._in_pytorch, a, b, out, accumulate)
        # cuBLAS stores by columns, so it computes the transpose, b.T @ a.T.
        (turns_a, left), (turns_b, right), (_, result) = map(_operand, (a, b, out))
        handle = torch.cuda.current_blas_handle()
        arguments = handle, turns_b, turns_a, b.shape[1], *a.shape, _FACTORS[1], *right, *left, _FACTORS[accumulate]
        arguments += (*result, self._compute, _GEMM_DEFAULT)

        def multiply() -> None:
            if status := gemm(*arguments):
                raise SolventError(f"cublasGemmEx failed with status {status}")

        return multiply

    def _in_pytorch(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
        if a.itemsize == 2 and not a.is_cuda:  # a CPU may round partial sums to 16 bits
            product = torch.mm(a.float(), b.float())
            out.copy_(product.add_(out) if accumulate else product)
            return
        widening: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        with self._precision:
            if accumulate:
                torch.addmm(out, a, b, out=out, **widening)
            else:
                torch.mm(a, b, out=out, **widening)
