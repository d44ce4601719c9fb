"""Loads and launches kernels through NVIDIA's driver.

Triton's launcher parses every argument on every call, and needs a C compiler at run time. Here the
arguments are laid out once, and a call writes only the stream and the tensors' addresses.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch

from solvent.errors import SolventError

Start = Callable[[Sequence[float]], None]
"""Launches on the current stream, given the address of each pointer parameter, and then any scalars."""

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES = 8
_PREFER_SHARED = 1
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE, _END = 1, 2, 0
_LAUNCH_CONFIG = struct.Struct("@7IPPI4x")  # grid, block, shared bytes, stream, attributes and their count
_OVERLAP = ctypes.create_string_buffer(struct.pack("@i4xi60x", 6, 1))  # programmatic stream serialisation, on
_STREAM_OFFSET = 32
_DEFAULT_SHARED_LIMIT = 48 * 1024

_FIRST_TO_CAPTURE_OVERLAP = 12030
"""Drivers before CUDA 12.3 cannot put overlapping launches into a graph."""


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise SolventError(f"{name} failed: {(text.value or b'unknown error').decode()} (CUDA error {status})")


@functools.cache
def _version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value


def _ensure_context(index: int) -> None:
    """A thread that has made no CUDA call of its own has none. PyTorch uses the primary one."""
    context, device = c_void_p(), c_int()
    _call("cuCtxGetCurrent", byref(context))
    if not context:
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)


def load(binary: Any, index: int) -> c_void_p:
    """The kernel's handle on the current GPU. It is never unloaded, as a CUDA graph may hold it."""
    _ensure_context(index)
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), binary.kernel)
    _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
    if binary.metadata.shared > _DEFAULT_SHARED_LIMIT:
        _call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.metadata.shared)
    return function


def is_plain(binary: Any) -> bool:
    """Whether the kernel needs no cluster and none of Triton's scratch memory."""
    facts = binary.metadata
    return facts.num_ctas == 1 and not facts.global_scratch_size and not facts.profile_scratch_size


def bind(
    binary: Any, function: c_void_p, index: int, programs: int, layout: str, integers: Sequence[int], overlaps: bool
) -> Start:
    """`layout` gives the parameters in the format of `struct`: those of each call, `integers`, two null pointers."""
    varying = layout[: -len(integers) - 2]
    parameters = struct.pack(layout, *[0] * len(varying), *integers, 0, 0)
    attribute, count = ctypes.addressof(_OVERLAP), int(overlaps and _version() >= _FIRST_TO_CAPTURE_OVERLAP)
    facts = binary.metadata
    config = _LAUNCH_CONFIG.pack(programs, 1, 1, 32 * facts.num_warps, 1, 1, facts.shared, 0, 0, 0)
    size = c_size_t(len(parameters))

    class PerThread(threading.local):
        """Another thread may run between the writing of the addresses and the launch."""

        def __init__(self) -> None:
            _ensure_context(index)
            memory = ctypes.create_string_buffer(config + parameters)
            start = ctypes.addressof(memory) + len(config)
            extra = (c_void_p * 5)(_PARAMETER_BUFFER, start, _PARAMETER_BUFFER_SIZE, ctypes.addressof(size), _END)
            self.buffers = memory, (byref(memory), function, None, byref(extra))

    local = PerThread()
    write = struct.Struct(f"@PPI4x{varying}").pack_into
    launch, current_stream = _library().cuLaunchKernelEx, torch._C._cuda_getCurrentRawStream

    def start(values: Sequence[float]) -> None:
        memory, arguments = local.buffers
        write(memory, _STREAM_OFFSET, current_stream(index), attribute, count, *values)
        if launch(*arguments):  # nothing was launched; a second failure is reported
            _ensure_context(index)
            _call("cuLaunchKernelEx", *arguments)

    return start
