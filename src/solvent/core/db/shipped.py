"""Shares the shipped records among the chips of one architecture, with their times scaled to each."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from solvent.core import registry
from solvent.core.cost_model import FITTED_SMS, LAUNCH_SECONDS
from solvent.core.db import database
from solvent.core.db.records import Record
from solvent.runtime.device import Device

_MEASURED = {"sm_90": ("NVIDIA H100 80GB HBM3", FITTED_SMS, 3.352e12)}
"""By architecture, the name, SM count and memory bandwidth of the chip that the records come from."""


@functools.lru_cache(64)
def source(device: Device) -> Device:
    """The chip whose shipped records serve the device."""
    if device.arch not in _MEASURED:
        return device
    name, num_sms, bandwidth = _MEASURED[device.arch]
    measured = replace(device, name=name, num_sms=num_sms, bandwidth=bandwidth)
    return device if measured.identity == device.identity else measured


def covers(device: Device) -> bool:
    """Whether Solvent's kernels run on the device, and have been timed on its architecture."""
    return not device.why_no_kernels() and database.has_shipped_records(source(device).identity)


def problems(device: Device, primitive: str) -> Iterable[str]:
    return database.shipped_problems(source(device).identity, primitive)


def record(device: Device, problem: str) -> Record | None:
    origin = source(device)
    found = database.shipped_record(origin.identity, problem)
    return _scaled(found, origin, device) if found and origin != device else found


@functools.lru_cache(1024)
def _scaled(found: Record, origin: Device, device: Device) -> Record:
    """The record with its times scaled to the device. No entry names a compiler, so each kernel is still checked."""
    there, here = (modelled(found, each) if origin.num_sms != device.num_sms else {} for each in (origin, device))
    moving = registry.parse_problem(found.problem).bytes / origin.bandwidth
    slowness = origin.bandwidth / (device.bandwidth or origin.bandwidth)
    entries = []
    for entry in found.entries:
        key, seconds = (entry.solver, entry.config), entry.seconds
        if seconds:
            # The memory-bound share of the time scales with the bandwidth, and the rest with the waves of tiles.
            share = min(1.0, moving / (seconds + LAUNCH_SECONDS))
            seconds *= share * slowness + (1 - share) * (here[key] / there[key] if key in here and key in there else 1)
        entries.append(replace(entry, compiler="", seconds=seconds))
    return Record(device.identity, found.problem, tuple(entries))


def modelled(found: Record, device: Device) -> dict[tuple[str, str], float]:
    """By solver and config, the cost model's seconds for each entry that applies to the device and has an estimate."""
    problem, seconds = registry.parse_problem(found.problem), {}
    for solver in registry.solvers_for(problem):
        names = [entry.config for entry in found.entries if entry.solver == solver.id]
        if names and not solver.why_not(problem, device):
            timer = registry.cost_model(problem.primitive).timer(problem, solver, device)
            for name, config in solver.configs_named(problem, device, names).items():
                if math.isfinite(estimate := timer(config)):
                    seconds[solver.id, name] = estimate
    return seconds
