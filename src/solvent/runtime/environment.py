"""Reads Solvent's variables, and other libraries' variables that stand in for them."""

from __future__ import annotations

import difflib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

TRUE = ("1", "yes", "on", "true", "enable", "enabled")
FALSE = ("0", "no", "off", "false", "disable", "disabled")


class Setting(NamedTuple):
    value: str
    origin: str
    """What the user wrote, as `VARIABLE=text`."""


_translators: list[Callable[[], Mapping[str, Setting]]] = []


def add_aliases(translate: Callable[[], Mapping[str, Setting]]) -> None:
    """`translate` returns, by Solvent's names, the valid values that foreign variables now ask for."""
    _translators.append(translate)


def aliases() -> dict[str, Setting]:
    return {name: setting for translate in _translators for name, setting in translate().items()}


def own(name: str) -> Setting | None:
    """An empty variable counts as unset."""
    text = os.environ.get(name, "").strip()
    return Setting(text, f"{name}={text}") if text else None


def get(name: str) -> Setting | None:
    return own(name) or aliases().get(name)


def boolean(text: str) -> bool | None:
    return True if text.lower() in TRUE else False if text.lower() in FALSE else None


def nearest(text: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(text, sorted(valid), 1, 0)[0]


@functools.lru_cache(1024)
def warn_once(message: str) -> None:
    """For trouble with the surroundings, which every call would otherwise report again."""
    logging.getLogger("solvent").warning("%s", message)
