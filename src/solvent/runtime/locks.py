"""Locks that a forked child finds released. The threads that held them do not exist there."""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

L = TypeVar("L")
_known: weakref.WeakSet[Any] = weakref.WeakSet()


def open_after_fork(lock: L) -> L:
    """Registers a lock, or anything else with the `_at_fork_reinit` of Python's locks, for release in a child."""
    _known.add(lock)
    return lock


def _open_all() -> None:
    for lock in _known:
        if not getattr(lock, "_is_owned", bool)():  # the forking thread is yet to release its own
            lock._at_fork_reinit()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_open_all)
