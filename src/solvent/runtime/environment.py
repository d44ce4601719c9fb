"""Reads Solvent's variables, and other libraries' variables that stand in for them."""

from __future__ import annotations

import difflib
import functools
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from solvent.runtime.cache import BoundedCache

TRUE = ("1", "yes", "on", "true", "enable", "enabled")
FALSE = ("0", "no", "off", "false", "disable", "disabled")
_MAX_RESULTS = 1024


class Setting(NamedTuple):
    value: str
    origin: str
    """What the user wrote, as `VARIABLE=text`."""


P = ParamSpec("P")
T = TypeVar("T")


def per_environment(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps a function's results until any variable changes. Reading dozens would take longer than a choice."""
    state: tuple[dict[Any, Any], BoundedCache[Hashable, T]] = {}, BoundedCache(_MAX_RESULTS)

    @functools.wraps(function)
    def cached(*arguments: Any) -> T:
        nonlocal state
        # Undecoded, the variables compare in a microsecond.
        (seen, results), variables = state, getattr(os.environ, "_data", os.environ)
        if variables != seen:
            seen, results = state = dict(variables), BoundedCache(_MAX_RESULTS)
        try:
            return results[arguments]
        except KeyError:
            pass
        results.put(arguments, result := cast(Callable[..., T], function)(*arguments))
        return result

    return cast(Callable[P, T], cached)


_translators: list[Callable[[], Mapping[str, Setting]]] = []


def add_aliases(translate: Callable[[], Mapping[str, Setting]]) -> None:
    """`translate` returns, by Solvent's names, the valid values that foreign variables now ask for."""
    _translators.append(translate)


@per_environment
def aliases() -> Mapping[str, Setting]:
    return {name: setting for translate in _translators for name, setting in translate().items()}


@per_environment
def state() -> Hashable:
    """A value that stays equal while Solvent's variables and their aliases do."""
    return frozenset([*(item for item in os.environ.items() if item[0].startswith("SOLVENT_")), *aliases().items()])


def own(name: str) -> Setting | None:
    """The variable's own setting, without aliases. An empty variable counts as unset."""
    text = os.environ.get(name, "").strip()
    return Setting(text, f"{name}={text}") if text else None


def get(name: str) -> Setting | None:
    return own(name) or aliases().get(name)


def boolean(text: str) -> bool | None:
    return True if text.lower() in TRUE else False if text.lower() in FALSE else None


def nearest(text: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(text[:200], sorted(valid), 1, 0)[0]


@functools.lru_cache(1024)
def warn_once(message: str) -> None:
    """Logs a warning once, for trouble with the surroundings that every call would otherwise report again."""
    logging.getLogger("solvent").warning("%s", message)
