"""Where Solvent writes, and how: by atomic rename and without locks, which shared file systems break."""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from solvent.runtime import environment


def digest(*parts: object) -> str:
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="replace")).hexdigest()[:32]


def cache_directory() -> Path | None:
    """The folder that the user chose, or else theirs. None if they have no home."""
    try:
        path = _named_directory()
        return path and path.absolute()
    except (RuntimeError, OSError):
        return None


@environment.per_environment
def _named_directory() -> Path | None:
    if chosen := environment.get("SOLVENT_CACHE_DIR"):
        return Path(chosen.value).expanduser()
    usual = platformdirs.user_cache_path("solvent")
    return usual if usual.is_absolute() else None


def _stand_in(chosen: Path | None, create: bool) -> Path | None:
    """The private fallback folder in the temporary directory, or None if others could have prepared it."""
    try:
        path = f"{tempfile.gettempdir()}/solvent-{os.getuid()}"
        if create:
            Path(path).mkdir(0o700, exist_ok=True)
        status = os.lstat(path)
    except (OSError, AttributeError):  # Windows has no getuid
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return _inside(path, chosen) if is_private else None


@functools.lru_cache(16)
def _inside(private: str, chosen: Path | None) -> Path:
    return Path(private, digest(chosen)[:12])


def places(create: bool = False) -> Iterator[Path]:
    """The cache folder, then its stand-in for when it cannot be written. Readers look in both.

    The stand-in is created only when a writer gets that far.
    """
    if chosen := cache_directory():
        yield chosen
    if private := _stand_in(chosen, create):
        yield private


def may_exist(name: str) -> bool:
    """Whether any place may have such a file. A place that cannot be read is left for the reader to report."""
    for place in places():
        try:
            os.stat(f"{place}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            pass
        return True
    return False


def modified(path: Path) -> int:
    """A file's modification time in nanoseconds, or 0 if it is gone."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def report_unusable(place: Path, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or error
    environment.warn_once(f"{place} cannot be used ({cause}), so Solvent uses a temporary stand-in")


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file so that readers see the old content or the new, whenever the writer dies."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def save(name: str, text: str) -> Path | None:
    """Writes a file in the first place that takes it, and returns that place."""
    for place in places(create=True):
        try:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(place / name, text.encode())
        except OSError as error:
            report_unusable(place, error)
        else:
            return place
    return None
