"""Matrix products that are planned ahead, in the precision that a problem asks for whatever PyTorch's switches say.

PyTorch takes TF32 from a process-wide switch, which by default is off for its GEMMs but on for its recurrent layers.
So on NVIDIA's GPUs, products go straight to the cuBLAS that PyTorch has loaded, where TF32 is an argument. That also
spares the host PyTorch's views and dispatch.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.errors import SolventError
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT
from solvent.runtime.precision import library_precision
from solvent.runtime.torch_internals import no_autocast

# From cublas_api.h and library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32, _GEMM_DEFAULT, _DISALLOW_REDUCED_PRECISION_REDUCTION = 68, 77, -1, 16
_FACTORS = byref(c_float(0)), byref(c_float(1))


@functools.cache
def _cublas() -> Any:
    """None if PyTorch's cuBLAS is no shared library of the usual name."""
    try:
        library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        return None
    matrix = c_void_p, c_int, c_int
    library.cublasGemmEx.argtypes = c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, c_int, c_int
    library.cublasSetMathMode.argtypes = c_void_p, c_int
    return library


class Matrix(NamedTuple):
    """Rows within a dense tensor, `pitch` elements apart from its element `offset` on, or their transpose."""

    rows: int
    columns: int
    pitch: int
    offset: int = 0
    is_transposed: bool = False

    def transposed(self) -> Matrix:
        return self._replace(is_transposed=not self.is_transposed)

    def part(self, first: int, count: int) -> Matrix:
        """Some of the rows."""
        return self._replace(rows=count, offset=self.offset + first * self.pitch)

    def of(self, tensor: Tensor) -> Tensor:
        rows = tensor.detach().as_strided(
            (self.rows, self.columns), (self.pitch, 1), int(tensor.storage_offset()) + self.offset
        )
        return rows.T if self.is_transposed else rows


def _operand(matrix: Matrix, tensor: Tensor) -> tuple[int, int, int]:
    dtype = tensor.dtype
    return tensor.data_ptr() + matrix.offset * dtype.itemsize, _TYPES[dtype], matrix.pitch


class Gemm:
    """Stores a @ b in `out`, or adds it. `out` is not transposed, and may be in fp32 for 16-bit operands."""

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        tf32: bool,
        a: Matrix,
        b: Matrix,
        out: Matrix,
        accumulate: bool = False,
    ) -> None:
        self._matrices, self._accumulate = (a, b, out), accumulate
        self._precision = library_precision("matmul", device, dtype, tf32)
        self._compute = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
        fits = dtype in _TYPES and max(size for each in (a, b, out) for size in each[:3]) < INT32_LIMIT
        self._is_direct = fits and device.is_gpu and device.capability >= 80
        # cuBLAS stores by columns, so it computes the transpose, b.T @ a.T.
        self._shape = b.is_transposed, a.is_transposed, out.columns, out.rows, a.rows if a.is_transposed else a.columns

    def __call__(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        self.bound(a, b, out)()

    def bound(self, *tensors: Tensor) -> Callable[[], None]:
        """Returns what multiplies these tensors on the current stream, until PyTorch next calls cuBLAS."""
        if not (self._is_direct and (cublas := _cublas())):
            return functools.partial(self._in_pytorch, *map(Matrix.of, self._matrices, tensors))
        a, b, out = map(_operand, self._matrices, tensors)
        handle = torch.cuda.current_blas_handle()
        cublas.cublasSetMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)  # PyTorch sets its own for each call
        arguments = handle, *self._shape, _FACTORS[1], *b, *a, _FACTORS[self._accumulate], *out, self._compute

        def multiply() -> None:
            if status := cublas.cublasGemmEx(*arguments, _GEMM_DEFAULT):
                raise SolventError(f"cublasGemmEx failed with status {status}")

        return multiply

    def _in_pytorch(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        widening: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        with no_autocast(), self._precision:
            if a.itemsize == 2 and not a.is_cuda:  # a CPU may round partial sums to 16 bits
                product = torch.mm(a.float(), b.float())
                out.copy_(product.add_(out) if self._accumulate else product)
            elif self._accumulate:
                torch.addmm(out, a, b, out=out, **widening)
            else:
                torch.mm(a, b, out=out, **widening)
