"""Remembers which compiled kernels have passed or failed a check, and checks the others on first use.

A check result is stored under the hash of a solution's kernels, not of its problem, so a new image size needs no new
check. It names the problem that was checked and its revision, and lapses when that problem is launched differently.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from solvent.core import registry
from solvent.core.db.database import device_name
from solvent.core.db.revision import revision
from solvent.core.measure.find import Outcome, Trial, find, summary
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.errors import SolventError
from solvent.runtime import storage
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device

_FOLDER = "checks"
_FILE_NAME = re.compile(r"[0-9a-f]{30,32}\.(passed|failed)")
_CHEAP_BYTES = 64 * 2**20
_MAX_RESULT_CHARACTERS = 2**16
_unsaved: BoundedCache[str, _CheckResult] = BoundedCache(8192)


class _CheckResult(NamedTuple):
    """The lines of a result's file."""

    device: str
    problem: str
    verdict: str
    """`solver (config): reason`"""
    revision: str


def _name(solution: Solution, device: Device) -> str | None:
    """The file name of the solution's check results, less its suffix. None for a solution without kernels."""
    kernels = [specialization.digest for specialization in solution.specializations(device)]
    return _file(device.identity, device.compiler, solution.solver.id, solution.config, *kernels) if kernels else None


@functools.lru_cache(4096)
def _file(device: str, *parts: object) -> str:
    return f"{_FOLDER}/{device_name(device)}/{storage.digest(device, *parts)}"


def _read(path: Path | str) -> _CheckResult | None:
    """None if there is no such file. The lines that cannot be read are empty."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            lines = file.read(_MAX_RESULT_CHARACTERS).split("\n")
    except OSError:
        if not os.path.lexists(path):
            return None
        lines = []
    return _CheckResult(*[*lines, "", "", "", ""][:4])


def _results(name: str, places: Sequence[Path]) -> list[_CheckResult]:
    return list(filter(None, (_unsaved.get(name), *[_read(f"{place}/{name}") for place in places])))


@functools.lru_cache(4096)
def _revision_today(line: str, solver: Solver[Any], config: Config, device: Device) -> str | None:
    """The revision of the solver and config on a stored problem. None if the line is damaged."""
    try:
        return revision(Solution(registry.parse_problem(line), solver, config), device)
    except SolventError:
        return None


def _pass_name(name: str, solution: Solution, device: Device, places: Sequence[Path]) -> str | None:
    """The file that records a pass, or None while a failure stands, as a damaged one always does.

    Lapsed failures are part of the name, so that a pass from before them does not count.
    """
    failures = _results(f"{name}.failed", places)
    for failure in failures:
        today = _revision_today(failure.problem, solution.solver, solution.config, device)
        if today in (None, failure.revision) or not failure.revision:
            return None
    if name in _unrevised_failures(tuple(places), device):
        return None
    return f"{_file(device.identity, name, *failures) if failures else name}.passed"


@functools.lru_cache(16)
def _unrevised_failures(places: tuple[Path, ...], device: Device) -> set[str]:
    """The names of the kernels that failed under release 0.1, whose files cannot tell whether they have changed."""
    names = set()
    for result in map(_read, _paths(places, "[0-9a-f][0-9a-f]/*.failed")):
        if result and result.device == device.identity and (ids := re.match(r"(\S+) \((.*?)\): ", result.verdict)):
            with suppress(SolventError):
                names.add(
                    _name(registry.solution(registry.parse_problem(result.problem), device, *ids.groups()), device)
                )
    return set(filter(None, names))


def _paths(places: Sequence[Path], pattern: str) -> Iterator[Path]:
    for place in places:
        with suppress(OSError):
            yield from (path for path in (place / _FOLDER).glob(pattern) if _FILE_NAME.fullmatch(path.name))


def has_passed(solution: Solution, device: Device) -> bool | None:
    """False if the solution's kernels have failed a check, and None if nothing is known. True if it has no kernels."""
    name = _name(solution, device)
    if name is None:
        return True
    places = list(storage.places())
    if (passed := _pass_name(name, solution, device, places)) is None:
        return False
    code = solution.solver, solution.config, device
    return any(each.revision == _revision_today(each.problem, *code) for each in _results(passed, places)) or None


def save_result(trial: Trial, device: Device) -> None:
    """Stores a pass or a fault. The first fault stands, and no pass replaces it."""
    solution, is_fault = trial.solution, trial.outcome.is_fault
    if not (is_fault or trial.outcome is Outcome.VERIFIED) or not (name := _name(solution, device)):
        return
    passed = _pass_name(name, solution, device, list(storage.places()))
    if passed and (is_fault or not has_passed(solution, device)):
        line, verdict = str(solution.problem), f"{solution.solver} ({solution.config}): {trial.reason}"
        today = _revision_today(line, solution.solver, solution.config, device)
        result = _CheckResult(device.identity, line, " ".join(verdict.split()), today or "")
        if not storage.save(file := f"{name}.failed" if is_fault else passed, "\n".join(result) + "\n"):
            _unsaved.put(file, result)


def _is_cheap(problem: Problem) -> bool:
    return problem.memory_bytes <= _CHEAP_BYTES and not problem.is_slow_to_check


def check(solution: Solution, device: Device, may_shrink: bool = True) -> Trial:
    """Checks the solution's kernels, on a smaller batch if that runs the same ones. It stores nothing."""
    name = _name(solution, device)
    while may_shrink and name and not _is_cheap(solution.problem) and (half := solution.problem.halved()):
        smaller = replace(solution, problem=half)
        if solution.solver.why_not(half, device) or _name(smaller, device) != name:
            break
        solution = smaller
    try:
        return find([solution], device, repeats=0)[0]
    except (RuntimeError, MemoryError) as error:  # no room for the test data
        return Trial(solution, Outcome.OUT_OF_MEMORY, reason=summary(error))


def forget() -> None:
    """Drops what is held only in memory."""
    _unsaved.clear()
    _unrevised_failures.cache_clear()


def clear(matches: Callable[[str, str], bool] = lambda device, problem: True) -> None:
    """Deletes the check results of the matching devices and problems."""
    forget()
    for path in _paths(list(storage.places()), "*/*.*ed"):
        if (result := _read(path)) and matches(result.device, result.problem):
            with suppress(OSError):
                path.unlink()
