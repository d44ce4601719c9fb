"""Gives a worker a device that no other worker times on, whichever client or scheduler that one serves."""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from solvent.errors import UsageError
from solvent.runtime import storage
from solvent.runtime.compiler import usable_cores
from solvent.runtime.device import Device, describe


@dataclass(frozen=True)
class LockableDevice:
    """A device, which is locked by holding `count` of these keys."""

    device: Device
    keys: Sequence[str]
    count: int = 1


@dataclass(frozen=True)
class DeviceLock:
    device: Device
    held: dict[str, socket.socket]

    def close(self) -> None:
        for holder in self.held.values():
            holder.close()


def visible_devices(kind: str) -> list[LockableDevice]:
    """Each GPU that this process sees, or a core for each of its threads."""
    if kind == "cpu":
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(usable_cores())
        keys = [f"{socket.gethostname()} core {core}" for core in cores]
        return [LockableDevice(describe("cpu"), keys, min(len(keys), torch.get_num_threads()))]
    if not torch.cuda.is_available():
        raise UsageError("it sees no GPU (--device cpu tunes for the workers' CPUs)")
    return [LockableDevice(describe(f"cuda:{index}"), [_gpu_key(index)]) for index in range(torch.cuda.device_count())]


def _gpu_key(index: int) -> str:
    """Names a GPU. NVIDIA's UUID is the same from every container, but some of AMD's chips have none."""
    facts: Any = torch.cuda.get_device_properties(index)
    if not torch.version.hip:
        return f"GPU {facts.uuid}"
    return f"{socket.gethostname()} GPU {facts.uuid} {facts.pci_domain_id}:{facts.pci_bus_id}:{facts.pci_device_id}"


def first_free(devices: Sequence[LockableDevice]) -> DeviceLock | None:
    for each in devices:
        lock = DeviceLock(each.device, {})
        for key in each.keys:
            if holder := _hold(key):
                lock.held[key] = holder
            if len(lock.held) == each.count:
                return lock
        lock.close()
    return None


def _hold(key: str) -> socket.socket | None:
    """Binds a name in Linux's abstract namespace, and never listens on it.

    Unlike a lock file it holds across users and private temporary folders, and unlike dask's lock it is free the moment
    that its holder dies.
    """
    holder = socket.socket(socket.AF_UNIX)
    try:
        if sys.platform == "linux":
            holder.bind(f"\0solvent-{storage.digest(key)}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder
