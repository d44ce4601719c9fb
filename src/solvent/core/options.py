"""Settings, from `solvent.options` blocks and, beneath those, from the environment."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from solvent.core import registry
from solvent.core.solver import Solver
from solvent.errors import UsageError

FIND_MODES = ("fast", "hybrid", "normal")
_TRUE = ("1", "yes", "on", "true", "enable", "enabled")
_FALSE = ("0", "no", "off", "false", "disable", "disabled")


class Options(NamedTuple):
    """A tuple, because every warm call hashes it. None leaves a setting to the environment."""

    find_mode: str | None = None
    workspace_limit: int | None = None
    switches: tuple[tuple[str, bool], ...] = ()


CURRENT: ContextVar[Options] = ContextVar("solvent_options", default=Options())  # noqa: B039


@contextmanager
def options(
    *,
    find_mode: str | None = None,
    workspace_limit: int | None = None,
    vendor: bool | None = None,
    solvers: Mapping[str, bool] | None = None,
) -> Iterator[None]:
    """Changes settings for the calls made inside the block, and for their backward passes.

    Blocks nest, and belong to the thread or task that enters them.

    Args:
        find_mode: "fast" never searches. "hybrid" and "normal" run Find on a new problem.
        workspace_limit: The most scratch memory, in bytes, that one call may use.
        vendor: Whether PyTorch's own kernels may be chosen.
        solvers: Switches by solver id or prefix, such as `{"conv.gemm": False}`.
    """
    settings = CURRENT.get()
    if find_mode is not None:
        settings = settings._replace(find_mode=_checked_mode(find_mode, "find_mode"))
    if workspace_limit is not None:
        if not isinstance(workspace_limit, int) or isinstance(workspace_limit, bool) or workspace_limit < 0:
            raise UsageError(f"workspace_limit must be a number of bytes, not {workspace_limit!r}")
        settings = settings._replace(workspace_limit=workspace_limit)
    if solvers is not None and not isinstance(solvers, Mapping):
        raise UsageError(f"solvers must map ids or prefixes to True or False, not {solvers!r}")
    switches = {**({} if vendor is None else {"vendor": vendor}), **(solvers or {})}
    for name, value in switches.items():
        _check_switch(name, value)
    token = CURRENT.set(settings._replace(switches=tuple(sorted((dict(settings.switches) | switches).items()))))
    try:
        yield
    finally:
        CURRENT.reset(token)


def find_mode(settings: Options, default: str = "fast") -> str:
    return settings.find_mode or _checked_mode(os.environ.get("SOLVENT_FIND_MODE") or default, "SOLVENT_FIND_MODE")


def switched_off(solver: Solver[Any], settings: Options) -> str | None:
    """Names the setting that turns the solver off, if the most specific one does."""
    explicit = dict(settings.switches)
    for name in _switch_names(solver):
        if name in explicit:
            return None if explicit[name] else f"switched off by the option {name}=False"
        variable = "SOLVENT_" + name.upper().replace(".", "_")
        text = os.environ.get(variable, "").strip()
        if text.lower() in _TRUE:
            return None
        if text.lower() in _FALSE:
            return f"switched off by {variable}={text}"
        if text:
            raise UsageError(f"{variable} must be 0 or 1, not {text!r}")
    return None


def _switch_names(solver: Solver[Any]) -> list[str]:
    """The most specific first."""
    primitive, family, _ = solver.id.split(".")
    return [solver.id, f"{primitive}.{family}", *["vendor"] * (family == "vendor"), primitive]


def _checked_mode(mode: object, source: str) -> str:
    if not isinstance(mode, str) or mode.strip().lower() not in FIND_MODES:
        raise UsageError(f"{source} must be one of {', '.join(FIND_MODES)}, not {mode!r}")
    return mode.strip().lower()


def _check_switch(name: str, value: object) -> None:
    known = {n for p in registry.primitive_names() for s in registry.solvers(p) for n in _switch_names(s)}
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, 1, 0)[0]
        raise UsageError(f"no solver id starts with {name!r}; the nearest is {nearest!r}")
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}")
