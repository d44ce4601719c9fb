"""Stands in for NVIDIA's driver library, and keeps what each launch hands to it."""

import ctypes
import struct
from types import SimpleNamespace

from solvent.runtime import cuda_driver, torch_internals

STREAM = 0x5000


def _address(reference):
    return ctypes.addressof(getattr(reference, "_obj", reference))


def _read_config(reference):
    """A CUlaunchConfig, with the bytes of each attribute."""
    *sizes, stream, start, count = struct.unpack("@7IPPI", ctypes.string_at(_address(reference), 52))
    attributes = [ctypes.string_at(start + 72 * i, 72) for i in range(count)]
    return SimpleNamespace(grid=sizes[:3], block=sizes[3:6], shared=sizes[6], stream=stream, attributes=attributes)


class MockDriver:
    def __init__(self):
        self.version, self.is_cooperative, self.blocks_per_sm, self.clusters = 12080, 1, 2, 16
        self.launches, self.queries, self.function_attributes = [], [], []

    def __getattr__(self, name):
        """Any other call succeeds."""
        return lambda *_: 0

    def cuDriverGetVersion(self, answer):
        answer._obj.value = self.version

    def cuDeviceGetAttribute(self, answer, attribute, device):
        answer._obj.value = self.is_cooperative

    def cuFuncSetAttribute(self, function, attribute, value):
        self.function_attributes.append((attribute, value))

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, answer, function, threads, shared):
        self.queries.append((threads, shared.value))
        answer._obj.value = self.blocks_per_sm

    def cuOccupancyMaxActiveClusters(self, answer, function, config):
        """`clusters` of None stands for a size that the driver rejects."""
        self.queries.append(_read_config(config))
        answer._obj.value = self.clusters or 0
        return 912 if self.clusters is None else 0

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        launch = _read_config(config)
        launch.raw = ctypes.string_at(_address(config), 56)
        if extra:
            _, start, _, size, _ = extra._obj
            launch.parameters = ctypes.string_at(start, ctypes.c_size_t.from_address(size).value)
        else:
            launch.pointers = list(pointers._obj)
        self.launches.append(launch)


def install(monkeypatch):
    driver = MockDriver()
    monkeypatch.setattr(cuda_driver, "_library", lambda: driver)
    monkeypatch.setattr(cuda_driver, "_version", cuda_driver._version.__wrapped__)
    monkeypatch.setattr(torch_internals, "current_raw_stream", lambda index: STREAM)
    return driver
