"""Workarounds: data that turns exact solvers or configs off by default, where a fault was seen."""

from __future__ import annotations

import functools
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import platformdirs
import torch

from solvent.core import registry, text_files
from solvent.core.solver import Solution
from solvent.core.text_files import brief
from solvent.errors import UsageError
from solvent.runtime import environment, language
from solvent.runtime.device import Device

_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")
"""Matches a key of very many dotted parts, with whose square the TOML parser's memory grows."""


@dataclass(frozen=True)
class Workaround:
    """One `[[workaround]]` table. Its lists hold patterns with * for any text, and an absent list covers everything."""

    name: str
    reason: str
    solvers: Sequence[str]
    """Whole ids, each optionally followed by a colon and a pattern for config ids."""
    devices: Sequence[str] = ("*",)
    torch: Sequence[str] = ("*",)
    triton: Sequence[str] = ("*",)
    problems: Sequence[str] = ("*",)

    @functools.cached_property
    def _configs(self) -> dict[str, list[str]]:
        """The patterns for each solver's configs."""
        found: dict[str, list[str]] = {}
        for solver, _, config in (entry.partition(":") for entry in self.solvers):
            found.setdefault(solver, []).append(config or "*")
        return found

    def is_active(self, device: Device) -> bool:
        return (
            _matches(self.devices, device.name, device.arch, device.identity, device.torch_device.type)
            and _matches(self.torch, torch.__version__, torch.__version__.partition("+")[0])
            and _matches(self.triton, str(language.VERSION))
        )

    def covers(self, solution: Solution, device: Device) -> bool:
        configs = self._configs.get(solution.solver.id, ())
        return (
            bool(configs)
            and _matches(configs, str(solution.config))
            and _matches(self.problems, str(solution.problem))
            and self.is_active(device)
        )


def _matches(patterns: Sequence[str], *texts: str) -> bool:
    return any(fnmatchcase(text.lower(), pattern.lower()) for pattern in patterns for text in texts)


def settings_file() -> Path | None:
    if chosen := environment.own("SOLVENT_SETTINGS"):
        return Path(os.path.expanduser(chosen.value))
    try:
        usual = platformdirs.user_config_path("solvent") / "settings.toml"
    except RuntimeError:  # no home
        return None
    return usual if os.path.isfile(usual) else None


@environment.per_environment
def workarounds() -> tuple[Workaround, ...]:
    """All workarounds: the user's, then those shipped."""
    paths = [settings_file(), *(registry.data_file(name, "workarounds.toml") for name in registry.primitive_names())]
    return tuple(workaround for path in paths if path for workaround in _read(path))


@functools.lru_cache(64)
def _read(path: Path) -> list[Workaround]:
    """Reads a file of workarounds. A mistake raises, since skipping it would run a kernel that the user turned off."""
    text = text_files.read(path)
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        tables = tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply: it may hold only [[workaround]] tables") from None
    except ValueError as error:  # also for a number of thousands of digits
        raise UsageError(f"{path} is not valid TOML: {brief(str(error))}") from None
    entries = tables.pop("workaround", [])
    if tables or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{path} may hold only [[workaround]] tables, not {brief(next(iter(tables), 'workaround'))!r}")
    return [_parse(entry, f"{path}, workaround {number}") for number, entry in enumerate(entries, 1)]


def _parse(entry: dict[str, Any], where: str) -> Workaround:
    keys = [field.name for field in fields(Workaround)]
    for key in sorted(entry.keys() - set(keys)):
        raise UsageError(f"{where}: unknown key {brief(key)!r}; the nearest is {environment.nearest(key, keys)!r}")
    values: dict[str, Any] = {}
    for key in dict.fromkeys([*keys[:3], *entry]):
        value, is_list = entry.get(key), key not in ("name", "reason")
        items = value if is_list and isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) and item for item in items):
            raise UsageError(f"{where}: {key} must be {'a list of texts' if is_list else 'text'}, and not empty")
        values[key] = tuple(items) if is_list else brief(str(value))
    known = {solver.id for solver in registry.all_solvers()}
    for solver in sorted({text.partition(":")[0] for text in values["solvers"]} - known):
        nearest = environment.nearest(solver, known)
        raise UsageError(f"{where}: {brief(solver)!r} is not a whole solver id; the nearest is {nearest!r}")
    return Workaround(**values)
