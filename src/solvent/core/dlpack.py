"""Other libraries' arrays, as tensors that share their memory through DLPack."""

from __future__ import annotations

import ctypes
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from solvent.errors import UsageError

_READ_ONLY, _COPIED = 1, 2
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("layout", _DLTensor),
    )


def is_array(value: Any) -> bool:
    return not isinstance(value, (torch.Tensor, numbers.Number)) and hasattr(value, "__dlpack__")


def imported(value: Any, written_as: str | None = None) -> Any:
    """An array as a tensor, and anything else as it is. `written_as` names an argument that the call changes."""
    return from_dlpack(_Inspected(value, written_as)) if is_array(value) else value


def all_imported(values: Sequence[Any], written: Mapping[int, str] | None = None) -> list[Any]:
    return [imported(value, written.get(i) if written else None) for i, value in enumerate(values)]


class _Inspected:
    """Looks at the capsule on its way to PyTorch, which ignores its flags and aborts on a negative stride.

    PyTorch still makes the request, so it names its current stream, for which the producer orders its work.
    """

    def __init__(self, array: Any, written_as: str | None) -> None:
        self._array, self._written_as = array, written_as
        self._kind = f"{type(array).__module__.partition('.')[0]} array"

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        try:
            capsule = self._array.__dlpack__(**request)
        except BufferError as error:
            raise UsageError(f"a {self._kind} cannot be shared through DLPack: {error}") from None
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        header = _Versioned.from_address(address) if name == b"dltensor_versioned" else None
        layout = header.layout if header else _DLTensor.from_address(address)
        strides = [*(layout.strides[: layout.rank] if layout.strides else ()), *getattr(self._array, "strides", ())]
        if any(stride < 0 for stride in strides):  # CuPy's capsule does not show them as negative
            raise UsageError(
                f"a {self._kind} of shape {layout.shape[: layout.rank]} has a negative stride, "
                "which no tensor can have; pass a copy"
            )
        if self._written_as and not self._is_writable(header):
            raise UsageError(f"{self._written_as} is changed in place, but it is a read-only {self._kind}")
        return capsule

    def _is_writable(self, header: _Versioned | None) -> bool:
        """Whether the array may be changed. Capsules before DLPack 1.0, such as JAX's, have no flags that say so."""
        if header and header.flags & (_READ_ONLY | _COPIED):
            return False
        for name in ("__array_interface__", "__cuda_array_interface__"):
            if interface := getattr(self._array, name, None):
                return not interface["data"][1]
        return header is not None
