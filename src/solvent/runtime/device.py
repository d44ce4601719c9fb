"""What solvers need to know about a device."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from solvent.errors import UsageError
from solvent.runtime import environment, language, pages
from solvent.runtime.torch_internals import current_gpu, empty_strided_cuda

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""Makes an uninitialised tensor from its shape, strides and type."""

# Shared memory that one block may use, in KiB. AMD chips not listed have 64.
_SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx950": 160}


@dataclass(frozen=True)
class Device:
    """A device, real or only compiled for."""

    torch_device: torch.device
    name: str
    arch: str = ""
    """`sm_90`, `gfx942` and the like; empty where there is no GPU."""
    num_sms: int = 1
    shared_bytes: int = 0
    bandwidth: float = field(default=0.0, compare=False)
    """The peak bandwidth of the device's memory, in bytes a second; 0 if it is not known."""

    @functools.cached_property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    @functools.cached_property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @functools.cached_property
    def capability(self) -> int:
        """90 for sm_90, and 0 for a device that is not NVIDIA's."""
        return int(self.arch[3:]) if self.is_nvidia else 0

    @property
    def identity(self) -> str:
        """The name under which records are stored, whose wording must not change. A CPU's has the thread count now."""
        if self.arch:
            return f"{self.name} ({self.arch}, {self.num_sms} processors)"
        return f"{_cpu_model()} ({torch.get_num_threads()} threads)" if self.name == "CPU" else self.name

    @property
    def compiler(self) -> str:
        """The versions that decide the code which runs here."""
        return f"triton {language.VERSION}, " * bool(self.arch) + f"torch {torch.__version__}"

    def is_capturing(self) -> bool:
        if not self.is_gpu:
            return False
        with self.made_current():
            return torch.cuda.is_current_stream_capturing()

    def why_no_kernels(self) -> str | None:
        """Why Triton kernels cannot run here, or None."""
        if not self.arch:
            return "Triton kernels need a GPU"
        if self.is_nvidia and self.capability < 80:
            return f"Triton kernels need sm_80 or later, not {self.arch}"
        if language.UNAVAILABLE:
            return language.UNAVAILABLE
        if self.arch.startswith("gfx103") and language.RELEASE >= (3, 9):
            return f"Triton {language.VERSION} does not compile for {self.arch} (use 3.6 to 3.8)"
        if self.is_gpu and language.INTERPRETING:
            return "TRITON_INTERPRET is set"
        return None

    def made_current(self) -> AbstractContextManager[object]:
        """A context in which kernels launch, and `allocator` allocates, on this device."""
        is_elsewhere = self.is_gpu and current_gpu() != self.torch_device.index
        return torch.cuda.device(self.torch_device) if is_elsewhere else nullcontext()

    def allocator(self) -> Allocator:
        """The allocator that Inductor uses: it skips the dispatcher, and takes a third of the time."""
        if self.torch_device.type == "cpu":
            return pages.empty
        if self.is_gpu:
            return empty_strided_cuda
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=self.torch_device)

    def memory_bytes(self) -> int | None:
        """The device's whole memory, where it can be told."""
        if self.is_gpu:
            return int(torch.cuda.get_device_properties(self.torch_device).total_memory)
        if self.torch_device.type == "cpu" and hasattr(os, "sysconf"):
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return None


def describe(device: torch.device | str) -> Device:
    """The facts of a device that is present."""
    device = torch.device(device)
    if device.type != "cuda":
        return Device(torch.device("cpu") if device.type == "cpu" else device, device.type.upper())
    return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)


def named(name: torch.device | str | None, argument: str = "device") -> Device:
    """The device that a user names; by default the GPU, if there is one."""
    if name is None:
        return describe("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = str(name).partition(":")
    if str(name) != "cpu" and (kind != "cuda" or (colon and not (index.isascii() and index.isdigit()))):
        raise UsageError(f"{argument} must be cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(f"{argument} {name} is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return describe(torch.device(kind, int(index)) if index else kind)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator, the driver and cuBLAS raise plain RuntimeErrors."""
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


@functools.cache
def _cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.machine() or "CPU"


@functools.cache
def _describe_gpu(index: int) -> Device:
    facts: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch = facts.gcnArchName.split(":")[0]
        shared, bandwidth = _SHARED_KIB.get(arch, 64) * 1024, 0.0
    else:
        arch, shared = f"sm_{facts.major}{facts.minor}", facts.shared_memory_per_block_optin
        # Two transfers a cycle. The clock is in kHz, and the bus in bits.
        bandwidth = 2 * facts.memory_clock_rate * 1e3 * facts.memory_bus_width / 8
    place, num_sms = torch.device("cuda", index), facts.multi_processor_count
    device = Device(place, facts.name, arch, num_sms, shared, bandwidth=bandwidth)
    if cause := device.why_no_kernels():
        environment.warn_once(f"{device.name} gets none of Solvent's kernels: {cause}")
    return device


def target(arch: str, num_sms: int = 100) -> Device:
    """A GPU that is not present: kernels can be planned and compiled for it, but not run."""
    return Device(torch.device("meta"), arch, arch, num_sms, _SHARED_KIB.get(arch, 64) * 1024)
