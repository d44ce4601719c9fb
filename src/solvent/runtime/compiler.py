"""Compiles kernel specializations for a device, each once."""

from __future__ import annotations

import functools
import logging
import operator
import os
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from solvent.errors import NotApplicableError
from solvent.runtime import cuda_driver, storage, triton_key
from solvent.runtime.cache import BoundedCache
from solvent.runtime.code_digest import code_digest
from solvent.runtime.device import Device
from solvent.runtime.locks import open_after_fork
from solvent.runtime.override import Override

log = logging.getLogger("solvent")

T = TypeVar("T")
ArgumentPath = tuple[int, ...]
"""An argument's position, followed by its positions inside tuples."""


@dataclass(frozen=True)
class Specialization:
    """All that decides a kernel's machine code. Launches with equal specializations share a binary."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[ArgumentPath, Any], ...]
    multiples: tuple[tuple[ArgumentPath, int], ...]
    warps: int
    stages: int
    device: Device
    registers: int | None = None
    """On NVIDIA's chips, the most that a thread may take."""
    buffer_loads: bool = False
    """On AMD chips: every access lies less than 2 GiB past its pointer argument, so offsets can have 32 bits."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.kernel.fn, self.types, self.constants, self.multiples, self.warps, self.stages, self.device))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that the compiler is given, the same in every process. It leaves out the device."""
        signature = self.types, self.constants, self.attributes, self.options
        return code_digest((_kernel_digest(self.kernel.fn), type(self.kernel).__name__, *signature))

    @property
    def options(self) -> dict[str, Any]:
        # Triton's default for fused multiply-adds depends on its version and on a variable.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return options | {"maxnreg": self.registers} if self.registers and self.device.is_nvidia else options

    @property
    def attributes(self) -> dict[ArgumentPath, list[list[Any]]]:
        """What the compiler may assume about each argument."""
        attributes: dict[ArgumentPath, list[list[Any]]] = {}
        for path, factor in self.multiples:
            attributes[path] = [["tt.divisibility", factor]]
            if self.buffer_loads and str(functools.reduce(operator.getitem, path, self.types)).startswith("*"):
                attributes[path].append(["tt.pointer_range", 32])
        return attributes


_kernel_digest = functools.lru_cache(1024)(code_digest)

_binaries: BoundedCache[Specialization, Any] = BoundedCache(4096)
_handles: BoundedCache[Specialization, Any] = BoundedCache(4096)
_resident: set[Any] = set()
"""Binaries that Triton loaded. From 3.8 it unloads one that is collected, though a CUDA graph may still run it."""
_compilations = 0
_loading = open_after_fork(threading.Lock())
BEFORE_COMPILING: ContextVar[Callable[[], None] | None] = ContextVar("solvent_before_compiling", default=None)
"""Called once, when a kernel is missing from the cache: a caller that knows of more can compile them together."""


def _save_cache_setting() -> Callable[[], None]:
    from triton import knobs

    scope = knobs.cache.scope()
    scope.__enter__()
    return lambda: scope.__exit__(None, None, None)


# Triton has one cache setting for the process, and the user's own kernels must keep theirs.
_OWN_CACHE = Override(_save_cache_setting)


@functools.cache
def _last_resort() -> tempfile.TemporaryDirectory[str]:
    """A temporary cache folder, in memory where the system allows, as Triton cannot work without files."""
    return tempfile.TemporaryDirectory(prefix="solvent-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def _with_cache(action: Callable[[], T]) -> T:
    """Runs `action` with Triton's cache in the first place that works."""
    from triton import knobs

    with _OWN_CACHE:
        failures = []
        for place in storage.places(create=True):
            knobs.cache.dir = folder = str(place / "kernels")
            triton_key.adopt(folder)
            try:
                result = action()
                break
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:  # or a damaged file
                failures.append((place / "kernels", error))
        else:
            knobs.cache.dir = _last_resort().name
            result = action()
    for failure in failures:  # only now is it clear that the place was at fault, not the kernel
        storage.report_unusable(*failure)
    return result


def _is_whole(code: bytes) -> bool:
    """Whether an ELF file is complete. A driver trusts its offsets, so a truncated one could crash it."""
    if len(code) < 64 or code[:4] != b"\x7fELF":
        return False
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack_from(
        "<32x2Q6x4H", code
    )
    return bool(len(code) >= max(programs + program_size * program_count, sections + section_size * section_count))


def _repairing(build: Callable[[], Any]) -> Any:
    """The binary, built again if the cached one is damaged."""
    binary = build()
    if not _is_whole(binary.kernel):
        for path in binary.metadata_group.values():
            Path(path).unlink(missing_ok=True)
        binary = build()
    return binary


def compilations() -> int:
    """How many specializations this process has compiled or read from disk."""
    return _compilations


def forget() -> None:
    """Drops the binaries held in memory."""
    _binaries.clear()


class _NotCachedError(Exception):
    pass


def _refuse(*_: Any) -> None:
    raise _NotCachedError


def is_cached(specialization: Specialization) -> bool:
    try:
        _compile(specialization, only_cached=True)
    except _NotCachedError:
        return False
    return True


def compile_specialization(specialization: Specialization) -> Any:
    """The specialization's binary. It needs no GPU."""
    if (prepare := BEFORE_COMPILING.get()) and not is_cached(specialization):
        BEFORE_COMPILING.set(None)
        prepare()
    return _compile(specialization, only_cached=False)


def _compile(specialization: Specialization, only_cached: bool) -> Any:
    global _compilations
    binary = _binaries.get(specialization)
    if binary is None:
        import triton

        start = time.perf_counter()
        source = _source_type(specialization.kernel)(
            specialization.kernel,
            dict(zip(specialization.kernel.arg_names, specialization.types, strict=True)),
            dict(specialization.constants),
            specialization.attributes,
        )
        # Triton's cache key leaves out Solvent's builtins, such as the inline PTX of `kernels.sm90`.
        if specialization.kernel.is_gluon() or getattr(specialization.kernel, "has_builtins", False):
            key = f"{source.hash()}-{_kernel_digest(specialization.kernel.fn)}"
            source.hash = lambda: key
        if only_cached:
            source.make_ir = _refuse  # Triton asks for that only after a miss
        target = _target(specialization.device)
        build = functools.partial(triton.compile, source, target=target, options=specialization.options)
        binary = _with_cache(lambda: _repairing(build))
        _compilations += 1
        _binaries.put(specialization, binary)
        log.debug("compiled %s in %.2f s", binary.name, time.perf_counter() - start)
    return binary


def _source_type(kernel: Any) -> Any:
    if kernel.is_gluon():
        from solvent.runtime.gluon_source import Source

        return Source
    from triton.compiler import ASTSource

    return ASTSource


def usable_cores() -> int:
    """A scheduler may give a job only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_together(specializations: Iterable[Specialization]) -> None:
    """Compiles on all cores. A failure is left for whoever needs that specialization to meet."""

    def attempt(specialization: Specialization) -> None:
        with suppress(Exception):
            compile_specialization(specialization)

    missing = {specialization for specialization in specializations if specialization not in _binaries}
    if len(missing) > 1:
        with ThreadPoolExecutor(min(len(missing), usable_cores())) as pool:
            list(pool.map(attempt, missing))


def load(specialization: Specialization, reserved_bytes: int = 0) -> tuple[Any, Any]:
    """Loads the binary on the current GPU. Returns it, and the driver's handle unless Triton must launch it.

    `reserved_bytes` is the shared memory that a launch needs besides the compiler's.
    """
    binary = compile_specialization(specialization)  # outside the lock, as it can take seconds
    if (needed := binary.metadata.shared + reserved_bytes) > specialization.device.shared_bytes:
        raise NotApplicableError(
            f"{binary.name} needs {needed} bytes of shared memory, "
            f"and {specialization.device.name} has {specialization.device.shared_bytes}"
        )
    with _loading:
        if specialization.device.is_nvidia and cuda_driver.is_plain(binary):
            if specialization not in _handles:
                # Other launches of this binary reserve other sizes.
                limit = specialization.device.shared_bytes if reserved_bytes else needed
                _handles.put(specialization, cuda_driver.load(binary, specialization.device.torch_device.index, limit))
            return binary, _handles[specialization]
        try:
            _with_cache(binary._init_handles)  # Triton also builds and caches its launcher
        except Exception:
            _binaries.pop(specialization, None)  # asked again, it would hand out a launcher that only raises
            raise
        _resident.add(binary)
    return binary, None


def _target(device: Device) -> Any:
    from triton.backends.compiler import GPUTarget

    if device.is_nvidia:
        return GPUTarget("cuda", device.capability, 32)
    return GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
