"""Remembers which compiled kernels have passed or failed a check, and checks the others on first use.

A mark belongs to a solution's binaries, not to its problem, so a new image size needs no new check.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from solvent.core.db.records import revision
from solvent.core.measure.find import CandidateRunner, Outcome, Trial, isolated, summary
from solvent.core.solver import Solution
from solvent.runtime import storage
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device

_FOLDER = "checks"
_CHEAP_BYTES = 64 * 2**20
_unsaved: BoundedCache[str, None] = BoundedCache(8192)


def _name(solution: Solution, device: Device) -> str | None:
    """None for a solution without kernels."""
    solver, specializations = solution.solver, solution.specializations(device)
    code = device.identity, device.compiler, solver.id, revision(solver), solution.config
    return _digested(*code, *specializations) if specializations else None


@functools.lru_cache(4096)
def _digested(*parts: object) -> str:
    digest = storage.digest(*parts)
    return f"{_FOLDER}/{digest[:2]}/{digest[2:]}"


def _exists(name: str, places: Sequence[Path]) -> bool:
    return name in _unsaved or any(os.access(f"{place}/{name}", os.F_OK) for place in places)


def has_passed(solution: Solution, device: Device) -> bool | None:
    """False if its kernels ever failed, and None if nothing is known. True if it has none."""
    name = _name(solution, device)
    if name is None:
        return True
    places = list(storage.places())
    return False if _exists(f"{name}.failed", places) else _exists(f"{name}.passed", places) or None


def save_result(trial: Trial, device: Device) -> None:
    solution = trial.solution
    if (trial.outcome is Outcome.VERIFIED or trial.outcome.is_fault) and (name := _name(solution, device)):
        name += ".failed" if trial.outcome.is_fault else ".passed"
        note = f"{device.identity}\n{solution.problem}\n{solution.solver} ({solution.config}): {trial.reason}\n"
        if not _exists(name, list(storage.places())) and not storage.save(name, note):
            _unsaved.put(name, None)


def check(solution: Solution, device: Device, may_shrink: bool = True) -> Trial:
    """Checks the solution's kernels, on a smaller batch if that runs the same ones. It marks nothing."""
    name = _name(solution, device)
    while may_shrink and name and solution.problem.memory_bytes > _CHEAP_BYTES and (half := solution.problem.halved()):
        smaller = replace(solution, problem=half)
        if solution.solver.why_not(half, device) or _name(smaller, device) != name:
            break
        solution = smaller
    with isolated(device):
        try:
            return CandidateRunner(solution.problem, device).trial(solution, repeats=0)
        except (RuntimeError, MemoryError) as error:  # no room for the test data
            return Trial(solution, Outcome.OUT_OF_MEMORY, reason=summary(error))


def forget() -> None:
    """Drops what is held only in memory."""
    _unsaved.clear()


def clear(matches: Callable[[str, str], bool] = lambda device, problem: True) -> None:
    """Deletes the marks that were made on the matching devices and problems."""
    forget()
    for path in (path for place in storage.places() for path in (place / _FOLDER).glob("??/*.*ed")):
        with suppress(OSError):
            device, problem, *_ = [*path.read_text(encoding="utf-8", errors="replace").split("\n"), ""]
            if re.fullmatch(r"[0-9a-f]{30}\.(passed|failed)", path.name) and matches(device, problem):
                path.unlink()
