"""Temporary changes to process-wide settings of other libraries."""

from __future__ import annotations

import threading
from collections.abc import Callable

from solvent.runtime.locks import open_after_fork


class Override:
    """A context that keeps a global setting changed while any thread is inside it.

    `change` alters the setting and returns what undoes that, or None if it was already right.
    """

    def __init__(self, change: Callable[[], Callable[[], object] | None]) -> None:
        self._change = change
        self._undo: Callable[[], object] | None = None
        self._holders: list[int] = []
        self._lock = threading.Lock()
        open_after_fork(self)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._undo = self._change()
            self._holders.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders.remove(threading.get_ident())
            if not self._holders and self._undo:
                self._undo()

    def _at_fork_reinit(self) -> None:
        """Forgets the other threads, which will never leave the context in a forked child."""
        was_held, self._lock = bool(self._holders), threading.Lock()
        self._holders = [each for each in self._holders if each == threading.get_ident()]
        if was_held and not self._holders and self._undo:
            self._undo()
