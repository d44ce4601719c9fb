"""Settings, from `solvent.options` blocks and, beneath those, from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from solvent.core import switches
from solvent.errors import UsageError
from solvent.runtime import environment
from solvent.runtime.checkpoints import Carrier

_CHOICES = {
    "find_mode": ("fast", "hybrid", "normal"),
    "find_enforce": ("none", "update", "search", "search_update", "clean"),
    "check_numerics": ("off", "warn", "raise"),
}
_OTHER_VARIABLES = (
    "SOLVENT_WORKSPACE_LIMIT",
    "SOLVENT_LOG_CALLS",
    "SOLVENT_CUDA_GRAPHS",
    "SOLVENT_LOG_LEVEL",
    "SOLVENT_CACHE_DIR",
    "SOLVENT_SETTINGS",
)
_UNITS = {"": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class Options(NamedTuple):
    """The user's settings. None leaves one to the environment. It is a tuple, as every warm call hashes it."""

    find_mode: str | None = None
    workspace_limit: int | None = None
    switches: tuple[tuple[str, bool], ...] = ()
    find_enforce: str | None = None
    check_numerics: str | None = None
    log_calls: bool | None = None
    cuda_graphs: bool | None = None
    """This may stay None once resolved: models are then replayed, and other calls are taken not to be."""

    @classmethod
    def from_json(cls, named: Mapping[str, Any]) -> Options:
        """Reads `_asdict()` back from JSON, which has turned its tuples into lists. Unknown names are left out."""
        known = {name: value for name, value in named.items() if name in cls._fields}
        known["switches"] = tuple(map(tuple, known.get("switches", ())))
        return cls(**known)


CURRENT: ContextVar[Options] = ContextVar("solvent_options", default=Options())  # noqa: B039
_INTO_CHECKPOINTS = Carrier(CURRENT)


@contextmanager
def options(
    *,
    find_mode: str | None = None,
    find_enforce: str | None = None,
    workspace_limit: int | None = None,
    vendor: bool | None = None,
    solvers: Mapping[str, bool] | None = None,
    check_numerics: str | bool | None = None,
    log_calls: bool | None = None,
    cuda_graphs: bool | None = None,
) -> Iterator[None]:
    """Changes settings for the calls made inside the block, and for their backward passes.

    Blocks nest, and belong to the thread or task that enters them.

    Args:
        find_mode: "fast" never searches. "hybrid" runs Find on a problem with no record, and
            "normal" once on every problem.
        find_enforce: "search" tunes each problem that is not yet tuned, "update" measures afresh,
            "search_update" does both, and "clean" deletes the problem's record. "none" does none.
        workspace_limit: The most scratch memory, in bytes, that one call may use. By default it is
            the size of the call's tensors plus 64 MiB.
        vendor: Whether PyTorch's own kernels may be chosen.
        solvers: Switches by solver id or prefix, such as `{"conv.gemm": False}`.
        check_numerics: "warn" or "raise" (also True) when a result holds NaN or infinity; or "off".
        log_calls: Whether each call logs a command that replays it.
        cuda_graphs: False keeps an accelerated model from being replayed as a CUDA graph. True says that calls
            will be replayed, so that the heuristic leaves out the host's time.
    """
    old = CURRENT.get()
    if workspace_limit is not None and (type(workspace_limit) is not int or workspace_limit < 0):
        raise UsageError(f"workspace_limit must be a number of bytes, not {workspace_limit!r}")
    for name, flag in {"log_calls": log_calls, "cuda_graphs": cuda_graphs}.items():
        if flag is not None and not isinstance(flag, bool):
            raise UsageError(f"{name} must be True or False, not {flag!r}")
    if solvers is not None and not isinstance(solvers, Mapping):
        raise UsageError(f"solvers must map ids or prefixes to True or False, not {solvers!r}")
    changed = {**({} if vendor is None else {"vendor": vendor}), **(solvers or {})}
    for name, value in changed.items():
        switches.check_option(name, value)
    given = Options(
        find_mode=_choice("find_mode", find_mode),
        workspace_limit=workspace_limit,
        switches=tuple(sorted((dict(old.switches) | changed).items())),
        find_enforce=_choice("find_enforce", find_enforce),
        check_numerics=_choice("check_numerics", check_numerics),
        log_calls=log_calls,
        cuda_graphs=cuda_graphs,
    )
    merged = Options._make(outer if inner is None else inner for inner, outer in zip(given, old, strict=True))
    with applied(merged), _INTO_CHECKPOINTS:
        yield


@contextmanager
def applied(settings: Options) -> Iterator[None]:
    """Makes these the current settings, as when a backward pass calls functions under its forward pass's."""
    token = CURRENT.set(settings)
    try:
        yield
    finally:
        CURRENT.reset(token)


def resolved(settings: Options, default_mode: str = "fast") -> Options:
    """The settings with the environment's values, or else the defaults, in place of each None."""
    for message in unknown_variables():
        environment.warn_once(message)
    return _resolved(settings, default_mode)


@environment.per_environment
def _resolved(settings: Options, default_mode: str) -> Options:
    own_mode = settings.find_mode or _from_environment("find_mode", own_only=True)
    return settings._replace(
        find_mode=own_mode or _from_environment("find_mode") or default_mode,
        workspace_limit=workspace_limit(settings),
        # An alias must not start a search that Solvent's own setting rules out.
        find_enforce=settings.find_enforce or _from_environment("find_enforce", own_mode == "fast") or "none",
        check_numerics=settings.check_numerics or _from_environment("check_numerics") or "off",
        log_calls=bool(_flag(settings.log_calls, "log_calls")),
        cuda_graphs=_flag(settings.cuda_graphs, "cuda_graphs"),
    )


def _flag(option: bool | None, name: str) -> bool | None:
    if option is not None:
        return option
    setting = environment.get(switches.variable(name))
    return switches.is_on(setting) if setting else None


def workspace_limit(settings: Options) -> int | None:
    """The option, or else the variable. None stands for the default, which depends on the problem."""
    if settings.workspace_limit is not None:
        return settings.workspace_limit
    return _limit_from_environment()


@environment.per_environment
def _limit_from_environment() -> int | None:
    if not (setting := environment.own("SOLVENT_WORKSPACE_LIMIT")):
        return None
    match = re.fullmatch(r"([0-9]{1,30}) ?([a-z]*)", setting.value.lower())
    if not match or match[2] not in _UNITS:
        raise UsageError(f"{setting.origin} must be a whole number of bytes, KiB, MiB or GiB, such as 512MiB")
    return int(match[1]) * _UNITS[match[2]]


@environment.per_environment
def unknown_variables() -> Sequence[str]:
    """A message for each unknown `SOLVENT_` variable. It is no error, as it may be meant for another release."""
    known = {*map(switches.variable, (*switches.all_names(), *_CHOICES)), *_OTHER_VARIABLES}
    return [
        f"{name} is not a variable of Solvent; the nearest is {environment.nearest(name, known)}"
        for name in os.environ
        if name.startswith("SOLVENT_") and name not in known
    ]


def _from_environment(name: str, own_only: bool = False) -> str | None:
    setting = (environment.own if own_only else environment.get)(switches.variable(name))
    return setting and _choice(name, setting.value, switches.variable(name))


def _choice(name: str, value: object, source: str | None = None) -> str | None:
    if value is None:
        return None
    choices, text = _CHOICES[name], str(value).strip().lower()
    if name == "check_numerics" and environment.boolean(text) is not None:
        return "raise" if environment.boolean(text) else "off"
    if text not in choices:
        hint = f"the nearest is {environment.nearest(text, choices)}"
        raise UsageError(f"{source or name} must be one of {', '.join(choices)}, not {value!r}; {hint}")
    return text
