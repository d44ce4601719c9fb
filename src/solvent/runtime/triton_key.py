"""Keeps Triton's hash of its own files on disk. Each process would otherwise read hundreds of megabytes for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from solvent.runtime import storage
from solvent.runtime.locks import open_after_fork

_HASHED = ("_C/libtriton.*", "runtime/cache.py", "compiler/**/*.py", "backends/**/*.py", "language/**/*.py")
_lock = open_after_fork(threading.Lock())


def adopt(folder: str) -> None:
    """Hands Triton the key that is stored in this folder of its cache, and stores it if there is none."""
    with _lock:  # or every compiling thread would work it out
        _adopt(folder)


@functools.lru_cache(16)
def _adopt(folder: str) -> None:
    from triton.runtime import cache

    with suppress(OSError):  # Triton then works it out, as usual
        key = stored(Path(folder), Path(cache.__file__).parent.parent, cache.triton_key)
        cache.triton_key = lambda: key


def stored(folder: Path, installation: Path, compute: Callable[[], str]) -> str:
    """The result of `compute`, which runs again when any file that it reads has been touched."""
    files = [(path, path.stat()) for pattern in _HASHED for path in sorted(installation.glob(pattern))]
    stamps = [(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files]
    file = folder / f"{storage.digest(*stamps)}.key"
    with suppress(OSError):
        key, _, checksum = file.read_text(encoding="utf-8", errors="replace").rpartition("\n")
        if checksum == storage.digest(key):
            return key
    key = compute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(file, f"{key}\n{storage.digest(key)}".encode())
    return key
