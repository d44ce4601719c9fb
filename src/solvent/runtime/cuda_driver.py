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
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from solvent.errors import NotApplicableError, SolventError
from solvent.runtime import torch_internals
from solvent.runtime.device import Device
from solvent.runtime.dtypes import DATA_TYPES
from solvent.runtime.tensor_map import TensorMap

Start = Callable[[Sequence[float]], None]
"""Launches on the current stream, given the address of each TMA descriptor's tensor, then each pointer or scalar."""

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # attributes of a function
_COOPERATIVE_LAUNCH = 95  # of a device
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # of a launch
_PREFER_SHARED = 1
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE, _END = 1, 2, 0
_LAUNCH_CONFIG = struct.Struct("@7IPPI4x")  # grid, block, shared bytes, stream, attributes and their count
_LAUNCH_ATTRIBUTE = struct.Struct("@i4x3I52x")  # an id, and a union of 64 bytes
_STREAM_OFFSET = 32
_MAX_PORTABLE_CLUSTER, _MAX_CLUSTER = 8, 16
_DEFAULT_SHARED_LIMIT = 48 * 1024
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MAP_SWIZZLES = {32: 1, 64: 2, 128: 3}
_MAP_FETCHES_128_BYTES = 2
_C_TYPES: dict[str, Any] = {"i": c_int, "I": c_uint, "Q": c_uint64, "P": c_void_p}

_FIRST_TO_CAPTURE_PDL = 12030
"""Drivers before CUDA 12.3 cannot put programmatic dependent launches into a graph."""
_LAST_TO_OVERREAD, _OVERREAD_BYTES, _OVERREAD_FLAG = 13010, 128 * 1024, (10, 0x20)
"""Up to CUDA 13.1, the descriptor of a smaller tensor may have a bit set that makes TMA fault: this byte, this bit."""


class Grid(NamedTuple):
    """How many programs (CTAs) a launch has, and how the GPU must schedule them."""

    programs: int
    overlaps: bool = False
    """Programmatic dependent launch (PDL): programs may start before the previous kernel ends."""
    cooperative: bool = False
    """All programs are resident at once, so they may wait for each other."""
    cluster: int = 1
    """Consecutive programs that run together, and can read each other's shared memory."""

    def refusal(self, device: Device) -> str | None:
        """Why no kernel can be launched so on this device, or None. `bind` checks what depends on the kernel."""
        if self.cooperative and not device.is_nvidia:
            return f"a cooperative launch needs an NVIDIA GPU, not {device.name}"
        if self.cluster == 1:
            return None
        if device.capability < 90:
            return f"a cluster launch needs an NVIDIA GPU of sm_90 or later, not {device.name}"
        if not 1 <= self.cluster <= _MAX_CLUSTER or self.programs % self.cluster:
            return (
                f"a cluster has 1 to {_MAX_CLUSTER} programs and divides the grid's {self.programs}, not {self.cluster}"
            )
        return None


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
    """Makes PyTorch's primary context current in a thread that has made no CUDA call of its own."""
    context, device = c_void_p(), c_int()
    _call("cuCtxGetCurrent", byref(context))
    if not context:
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)


def load(binary: Any, index: int, shared_bytes: int) -> c_void_p:
    """The kernel's handle on the current GPU. It is never unloaded, as a CUDA graph may hold it."""
    _ensure_context(index)
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), binary.kernel)
    _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
    if shared_bytes > _DEFAULT_SHARED_LIMIT:
        _call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def is_plain(binary: Any) -> bool:
    """Whether the kernel needs neither several CTAs for one program (`num_ctas`) nor Triton's scratch memory."""
    facts = binary.metadata
    return facts.num_ctas == 1 and not facts.global_scratch_size and not facts.profile_scratch_size


def _array(letter: str, values: Sequence[int]) -> Any:
    """A C array of the type that has this letter in `struct`, which fills it several times faster than ctypes."""
    return _array_type(letter, len(values)).from_buffer_copy(struct.pack(f"{len(values)}{letter}", *values))


@functools.cache
def _array_type(letter: str, length: int) -> Any:
    """The type of a C array. ctypes holds these only weakly, and is slow to make one."""
    return _C_TYPES[letter] * length


def _encode(tensor: TensorMap, place: int, address: int) -> None:
    """Writes the TMA descriptor of a tensor at `address` to the host's memory at `place`."""
    rank, im2col, strides = len(tensor.shape), tensor.im2col, tensor.byte_strides
    head = c_void_p(place), DATA_TYPES[tensor.dtype].tma, rank, c_void_p(address)
    sizes = _array("Q", tensor.shape), _array("Q", strides)
    steps = _array("I", [1, *(axis.step for axis in im2col), 1] if im2col else [1] * rank)
    tail = steps, 0, _MAP_SWIZZLES[tensor.row_bytes] if tensor.is_swizzled else 0, _MAP_FETCHES_128_BYTES, 0
    if im2col:
        lower = _array("i", [axis.first for axis in im2col])
        upper = _array("i", [axis.overhang(size) for axis, size in zip(im2col, tensor.shape[1:], strict=False)])
        _call("cuTensorMapEncodeIm2col", *head, *sizes, lower, upper, *tensor.box, *tail)
    else:
        _call("cuTensorMapEncodeTiled", *head, *sizes, _array("I", tensor.box), *tail)


def _descriptor_updater(tensor: TensorMap, place: int) -> Callable[[Any], None]:
    """Returns a function that points the TMA descriptor at `place` to the address that it is given."""
    pairs = zip(tensor.shape, [tensor.dtype.itemsize, *tensor.byte_strides], strict=True)
    is_small = sum((size - 1) * stride for size, stride in pairs) + 1 < _OVERREAD_BYTES
    byte, bit = _OVERREAD_FLAG
    flags = ctypes.c_uint8.from_address(place + byte) if is_small and _version() <= _LAST_TO_OVERREAD else None
    replace, pointer, last = _library().cuTensorMapReplaceAddress, c_void_p(place), None

    def update(address: Any) -> None:
        nonlocal last
        if address != last:
            if last is None or replace(pointer, c_void_p(address)):  # a second failure is reported
                _encode(tensor, place, address)
            if flags is not None:
                flags.value &= ~bit
            last = address

    return update


@functools.lru_cache(256)
def _offsets(layout: str) -> list[int]:
    return [struct.calcsize(f"{layout[:i]}0{letter}") for i, letter in enumerate(layout)]


class _PerThread(threading.local):
    """A launch's parameter memory, one for each thread. Threads may switch between writing it and launching."""

    buffers: tuple[Any, tuple[Any, ...]]

    def __init__(
        self,
        function: c_void_p,
        index: int,
        config: bytes,
        parameters: bytes,
        maps: Sequence[TensorMap],
        layout: str,
        is_cooperative: bool,
    ) -> None:
        _ensure_context(index)
        memory = ctypes.create_string_buffer(config + parameters + bytes(_MAP_BYTES * len(maps) + _MAP_ALIGNMENT))
        start = ctypes.addressof(memory) + len(config)
        # Only the driver knows where it aligns TMA descriptors, and it cannot capture a cooperative launch whose
        # parameters are one buffer. So for those it is given each parameter apart.
        if maps or is_cooperative:
            end = start + len(parameters)
            places = [end + -end % _MAP_ALIGNMENT + _MAP_BYTES * i for i in range(len(maps))]
            self.updaters = list(map(_descriptor_updater, maps, places))
            places += [start + offset for offset in _offsets(layout)]
            self.buffers = memory, (byref(memory), function, byref(_array("P", places)), None)
        else:
            self.size = c_size_t(len(parameters))  # the driver reads it at every launch
            extra = _PARAMETER_BUFFER, start, _PARAMETER_BUFFER_SIZE, ctypes.addressof(self.size), _END
            self.buffers = memory, (byref(memory), function, None, byref(_array("P", extra)))


@functools.cache
def _attributes(overlaps: bool, cooperative: bool, cluster: int) -> tuple[Any, int]:
    """An array of launch attributes, and its length. The cache keeps it alive, as launches hold only its address."""
    values = [(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * overlaps + [(_COOPERATIVE, 1, 0, 0)] * cooperative
    values += [(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    return ctypes.create_string_buffer(b"".join(_LAUNCH_ATTRIBUTE.pack(*each) for each in values)), len(values)


def _config(grid: Grid, threads: int, shared_bytes: int, attributes: Any, count: int) -> bytes:
    return _LAUNCH_CONFIG.pack(grid.programs, 1, 1, threads, 1, 1, shared_bytes, 0, ctypes.addressof(attributes), count)


def _check_occupancy(
    name: str, function: c_void_p, device: Device, grid: Grid, threads: int, shared_bytes: int
) -> None:
    """Refuses a launch whose programs cannot be resident together: a cluster's, or all of a cooperative grid."""
    answer, handle = c_int(), c_int()
    if grid.cooperative:
        _call("cuDeviceGet", byref(handle), device.torch_device.index)
        _call("cuDeviceGetAttribute", byref(answer), _COOPERATIVE_LAUNCH, handle)
        if not answer.value:
            raise NotApplicableError(f"{name} needs a cooperative launch, which the driver of {device.name} lacks")
    if grid.cluster > 1:
        if grid.cluster > _MAX_PORTABLE_CLUSTER:
            _call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        config = _config(grid, threads, shared_bytes, *_attributes(False, False, grid.cluster))
        try:
            _call("cuOccupancyMaxActiveClusters", byref(answer), function, ctypes.create_string_buffer(config))
        except SolventError as error:
            raise NotApplicableError(f"{name} cannot run in clusters of {grid.cluster}: {error}") from error
        resident = answer.value * grid.cluster
    else:
        _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(answer), function, threads, c_size_t(shared_bytes))
        resident = answer.value * device.num_sms
    if resident < (needed := grid.programs if grid.cooperative else grid.cluster):
        raise NotApplicableError(f"{name} needs {needed} programs resident at once, and {device.name} holds {resident}")


def bind(
    binary: Any,
    function: c_void_p,
    device: Device,
    grid: Grid,
    reserved_bytes: int,
    maps: Sequence[TensorMap],
    layout: str,
    integers: Sequence[int],
) -> Start:
    """Lays out a launch's parameters, and returns the function that starts it.

    The parameters are `maps`, and then in the `struct` format `layout`: those of each call, `integers` and two nulls.
    """
    index, threads = device.torch_device.index, 32 * binary.metadata.num_warps
    shared_bytes = binary.metadata.shared + reserved_bytes
    if grid.cooperative or grid.cluster > 1:
        _ensure_context(index)
        _check_occupancy(binary.name, function, device, grid, threads, shared_bytes)
    varying = layout[: -len(integers) - 2]
    parameters = struct.pack(layout, *[0] * len(varying), *integers, 0, 0)
    overlaps = grid.overlaps and _version() >= _FIRST_TO_CAPTURE_PDL
    attributes, count = _attributes(overlaps, grid.cooperative, grid.cluster)
    config, attribute = _config(grid, threads, shared_bytes, attributes, count), ctypes.addressof(attributes)
    local = _PerThread(function, index, config, parameters, maps, layout, grid.cooperative)
    write = struct.Struct(f"@PPI4x{varying}").pack_into
    launch, current_stream = _library().cuLaunchKernelEx, torch_internals.current_raw_stream

    def start(values: Sequence[float]) -> None:
        memory, arguments = local.buffers
        write(memory, _STREAM_OFFSET, current_stream(index), attribute, count, *values)
        if launch(*arguments):  # nothing was launched; a second failure is reported
            _ensure_context(index)
            _call("cuLaunchKernelEx", *arguments)

    def start_with_maps(values: Sequence[float]) -> None:
        for update, address in zip(local.updaters, values, strict=False):
            update(address)
        start(values[len(maps) :])

    return start_with_maps if maps else start
