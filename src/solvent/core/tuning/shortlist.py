"""A brief Find for a model's problems on a GPU whose architecture has no shipped records.

There a plain call stays with the vendor. A model waits for its kernels anyway, so it times a few beside the vendor.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable

from solvent.core import registry
from solvent.core.db import database, shipped
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.record_trials import find_and_remember
from solvent.core.options import Options, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.core.tuning import processes
from solvent.runtime.device import Device

BUDGET_SECONDS = 45.0
"""For timing one graph's problems, once their kernels are compiled."""
_CONFIGS = (2, 1)
"""How many configs are timed of the likeliest solver, and of the next."""


def is_due(device: Device, settings: Options) -> bool:
    """Whether a model's problems are to be timed on this device. Any Find mode that the user sets says no."""
    is_unset = resolved(settings).find_mode != resolved(settings, "normal").find_mode
    return is_unset and device.is_gpu and not (shipped.covers(device) or device.why_no_kernels())


def shortlist(problem: Problem, device: Device, settings: Options) -> list[Solution]:
    """The vendor and the likeliest kernels. Empty where the vendor is off, or known to be slow or wrong."""
    vendor, *others = candidates(problem, device, settings)
    if vendor.solver.family != "vendor":
        return []
    kernels = [each for each in others if each.solver.keeps_zeros and each.specializations(device)]
    found = []
    for solver, count in zip(dict.fromkeys(each.solver for each in kernels), _CONFIGS, strict=False):
        timer = registry.cost_model(problem.primitive).timer(problem, solver, device)
        own = [each for each in kernels if each.solver is solver]
        found += sorted(own, key=lambda solution: timer(solution.config))[:count]
    return [vendor, *found] if found else []


def measure(problems: Iterable[Problem], device: Device, settings: Options) -> None:
    """Times the problems that have no record, the largest first, but no deterministic one: its bits would vary."""
    new = [p for p in problems if not (p.deterministic or database.user_record(device.identity, str(p)))]
    new.sort(key=lambda problem: -problem.bytes)
    lists = [solutions for problem in new if (solutions := shortlist(problem, device, resolved(settings)))]
    processes.compile_ahead([solution for solutions in lists for solution in solutions], device)
    deadline = time.monotonic() + BUDGET_SECONDS
    for solutions in lists:
        if time.monotonic() > deadline:
            break
        find_and_remember(solutions, device, logging.INFO)  # the user asked for no search
