"""MIOpen's environment variables, as aliases of Solvent's. A value that means nothing here is ignored."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from solvent.core import registry, switches
from solvent.runtime import environment
from solvent.runtime.environment import Setting


def _numbered(*entries: tuple[str, str]) -> dict[str, str]:
    """A table by name and by number from 1, as MIOpen takes either."""
    return {key: value for number, (name, value) in enumerate(entries, 1) for key in (name, str(number))}


_FIND_MODES = _numbered(
    ("normal", "normal"),
    ("fast", "fast"),
    ("hybrid", "hybrid"),
    ("fast_hybrid", "normal"),
    ("dynamic_hybrid", "hybrid"),
    ("trust_verify", "hybrid"),
    ("trust_verify_full", "hybrid"),
)
FIND_ENFORCE = _numbered(
    ("none", "none"),
    ("db_update", "update"),
    ("search", "search"),
    ("search_db_update", "search_update"),
    ("db_clean", "clean"),
)
_LOG_LEVELS = dict(zip("1234567", ("error", "error", "error", "warning", "info", "debug", "debug"), strict=True))
_BOOLEANS = {text: text for text in environment.TRUE + environment.FALSE}
_ALGORITHMS = {"GEMM": "GEMM", "DIRECT": "DIRECT", "FFT": "FFT", "WINOGRAD": "WINOGRAD", "IMPLICIT_GEMM": "IGEMM"}
_KIN = {"HOPPER": "IGEMM", "GROUPED": "IGEMM", "DEPTHWISE": "DIRECT"}
"""Families that MIOpen would count as one of its algorithms."""


def _one_of(table: Mapping[str, str]) -> Callable[[str], str | None]:
    return lambda text: table.get(text.lower())


def _numerics(text: str) -> str | None:
    """Translates MIOpen's bit mask, in which 4 and 8 stop the program."""
    try:
        bits = int(text, 8) if text.startswith("0") and text.isdigit() else int(text, 0)
    except ValueError:
        return None
    return "raise" if bits & 0x0C else "warn" if bits & 0x13 else None


_ALIASES: dict[str, tuple[str, Callable[[str], str | None]]] = {
    "MIOPEN_FIND_MODE": ("SOLVENT_FIND_MODE", _one_of(_FIND_MODES)),
    "MIOPEN_FIND_ENFORCE": ("SOLVENT_FIND_ENFORCE", _one_of(FIND_ENFORCE)),
    "MIOPEN_USER_DB_PATH": ("SOLVENT_CACHE_DIR", lambda text: os.path.join(text, "solvent")),
    "MIOPEN_LOG_LEVEL": ("SOLVENT_LOG_LEVEL", _one_of(_LOG_LEVELS)),
    "MIOPEN_ENABLE_LOGGING_CMD": ("SOLVENT_LOG_CALLS", _one_of(_BOOLEANS)),
    "MIOPEN_CHECK_NUMERICS": ("SOLVENT_CHECK_NUMERICS", _numerics),
    **{f"MIOPEN_DEBUG_CONV_{a}": (f"SOLVENT_CONV_{b}", _one_of(_BOOLEANS)) for a, b in _ALGORITHMS.items()},
}


def translate() -> dict[str, Setting]:
    settings = {}
    for alias, (name, convert) in _ALIASES.items():
        if (given := environment.own(alias)) and (value := convert(given.value)):
            settings[name] = Setting(value, given.origin)
    for family, kin in _KIN.items():
        if setting := settings.get(f"SOLVENT_CONV_{kin}"):
            settings[f"SOLVENT_CONV_{family}"] = setting
    if only := environment.own("MIOPEN_DEBUG_FIND_ONLY_SOLVER"):
        settings |= _only(only)
    return settings


def _only(given: Setting) -> dict[str, Setting]:
    """Turns off the rivals of the named solvers. Directions in which none is named are left alone."""
    names = {name.strip() for name in given.value.split(";")}
    solvers = {solver: (solver.id.partition(".")[0], solver.direction) for solver in registry.all_solvers()}
    named = {direction for solver, direction in solvers.items() if solver.id in names}
    return {
        switches.variable(solver.id): Setting(str(int(solver.id in names)), given.origin)
        for solver, direction in solvers.items()
        if direction in named
    }
