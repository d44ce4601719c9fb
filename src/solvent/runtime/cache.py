"""Caches that cannot grow without limit."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, cast

from solvent.runtime.locks import open_after_fork

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")


class BoundedCache(dict[K, V]):
    """Drops its oldest entry when full. Reads are plain dictionary reads, to keep warm calls cheap."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = open_after_fork(threading.Lock())
        self.generation = 0
        """How often it has been cleared, for those who keep something derived from it."""

    def put(self, key: K, value: V) -> None:
        with self._lock:
            if key not in self and len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = value

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self.generation += 1

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Drops afterwards what was added inside the block, by any thread."""
        with self._lock:
            newest = next(reversed(self), None)
        try:
            yield
        finally:
            with self._lock:
                while self and next(reversed(self)) is not newest:
                    self.popitem()


def by_sizes(function: Callable[P, V]) -> Callable[P, V]:
    """Keeps the latest results of a function of sizes. A tracer's symbolic ones cannot be hashed, and pass by."""
    plain = cast(Callable[..., V], function)
    cached = functools.lru_cache(1024)(plain)

    @functools.wraps(function, updated=())
    def remembered(*arguments: Any) -> V:
        try:
            return cached(*arguments)
        except TypeError:
            return plain(*arguments)

    return cast(Callable[P, V], remembered)
