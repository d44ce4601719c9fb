"""Temporary changes to process-wide settings of other libraries."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Override:
    """A context that keeps a global setting changed while any thread is inside it.

    `change` alters the setting and returns what undoes that, or None if it was already right.
    """

    def __init__(self, change: Callable[[], Callable[[], object] | None]) -> None:
        self._change = change
        self._undo: Callable[[], object] | None = None
        self._holders = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._undo = self._change()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and self._undo:
                self._undo()
