"""A dictionary that cannot grow without limit."""

from __future__ import annotations

import threading
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Drops its oldest entry when full. Reads are plain dictionary reads, to keep warm calls cheap."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = threading.Lock()

    def put(self, key: K, value: V) -> None:
        with self._lock:
            if key not in self and len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = value

    def clear(self) -> None:
        with self._lock:
            super().clear()
