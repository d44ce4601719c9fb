"""Lets processes add to one file at the same time, without a lock and without losing an addition.

A writer leaves a busy marker, and its addition, beside the file. It replaces the file with all additions
merged in, and does so again if more have come meanwhile. So whoever replaces the file last has seen them all.
Additions are deleted only when nobody is busy, as a busy writer may be about to put back an older state.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from solvent.runtime import storage

_BUSY, _ADDITION = "busy", "add"
SUFFIX = rf"\.[0-9a-f]{{32}}\.({_BUSY}|{_ADDITION})"
"""What follows the file's name in those of its markers and additions."""
_TIMEOUT_NS = 3600 * 10**9
"""A busy marker older than this is that of a writer that was killed."""


def add(name: str, addition: str, merged: Callable[[list[Path]], str]) -> bool:
    """Adds to a file, and tells whether that reached a disk.

    `merged` must read the additions, which may be gone, before the file.
    """
    own = f"{name}.{uuid.uuid4().hex}"
    if (place := storage.save(f"{own}.{_BUSY}", _BUSY)) is None:
        return False
    path, seen = place / name, None
    try:
        if storage.save(f"{own}.{_ADDITION}", addition) == place:
            seen = _merge_all(place, name, merged)
    finally:
        if seen is None:  # or every later writer would fail on it too
            _delete([each / f"{own}.{_ADDITION}" for each in storage.places()])
        _delete([place / f"{own}.{_BUSY}"])
    markers = _beside(path, _BUSY)
    if seen and all(0 < storage.modified(marker) < time.time_ns() - _TIMEOUT_NS for marker in markers):
        _delete([*seen, *markers])
    return seen is not None


def _merge_all(place: Path, name: str, merged: Callable[[list[Path]], str]) -> list[Path] | None:
    """The additions that the file now holds, or None if it cannot be written."""
    waiting = _beside(place / name, _ADDITION)
    while storage.save(name, merged(waiting)):
        seen, waiting = waiting, _beside(place / name, _ADDITION)
        if set(waiting) <= set(seen):
            return seen
    return None


def discard(path: Path) -> None:
    """Deletes the additions to a file that is being deleted, so that they do not come back."""
    _delete(_beside(path, _ADDITION))


def _beside(path: Path, kind: str) -> list[Path]:
    """The file's markers or additions, the oldest first."""
    return sorted(path.parent.glob(f"{path.name}.*.{kind}"), key=storage.modified)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
