"""Stores records: the user's, a file each, and those shipped with Solvent.

A file's name follows from its device and problem, so a lookup reads no other. Any fault is a miss.
"""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from solvent.core import registry
from solvent.core.records import NewerFormatError, Record
from solvent.errors import UsageError
from solvent.runtime import environment, storage, text_files
from solvent.runtime.cache import BoundedCache

_FOLDER = "records"
_OWN_FILE = re.compile(rf"{_FOLDER}/[a-z0-9-]+/[0-9a-f]{{2}}/([0-9a-f]{{30}}\.json|\.[0-9a-f]{{32}}\.tmp)")
_unsaved: BoundedCache[str, Record] = BoundedCache(8192)
_updating = threading.Lock()


def device_name(device: str) -> str:
    """A device's identity as a file name."""
    return re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")[:100] or "device"


def _name(device: str, problem: str) -> str:
    digest = storage.digest(device, problem)
    return f"{_FOLDER}/{device_name(device)}/{digest[:2]}/{digest[2:]}.json"


def _read(path: Path, name: str) -> Record | None:
    """Raises NewerFormatError for a file that must be left alone."""
    try:
        with path.open("rb") as file:
            record = Record.parse(file.read(text_files.LONGEST_LINE))
        if _name(record.device, record.problem) != name:
            raise UsageError("it belongs to another problem")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        storage.report_unusable(Path(str(path).removesuffix(name)), error)
        return None
    except UsageError as error:
        environment.warn_once(f"the record {path} is ignored: {error}")
        if isinstance(error, NewerFormatError):
            raise
        return None
    return record


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _load(name: str) -> tuple[Record | None, bool]:
    """All that is stored under the name, and whether a file of a newer format has it."""
    found, is_taken = [], False
    for path in sorted((place / name for place in storage.places()), key=_modified):
        try:
            found.append(_read(path, name))
        except NewerFormatError:
            is_taken = True
    records = [record for record in (*found, _unsaved.get(name)) if record]
    return functools.reduce(lambda a, b: a.merged(b.entries), records) if records else None, is_taken


def user_record(device: str, problem: str) -> Record | None:
    return _load(_name(device, problem))[0]


def add(record: Record) -> bool:
    """Merges the record into the user's, and tells whether it reached a disk.

    Of two processes that add to one problem at the same instant, the later one's file stands.
    """
    name = _name(record.device, record.problem)
    with _updating:
        old, is_taken = _load(name)
        record = (old or Record(record.device, record.problem)).merged(record.entries)
        if not is_taken and storage.save(name, record.line()):
            _unsaved.pop(name, None)
            return True
        _unsaved.put(name, record)
        return False


def remove(device: str, problem: str) -> bool:
    """Tells whether the record is gone. A file of a newer format is left alone."""
    name = _name(device, problem)
    _unsaved.pop(name, None)
    return all([_delete(place, name) for place in storage.places()])  # noqa: C419


def _delete(place: Path, name: str) -> bool:
    try:
        _read(place / name, name)
        (place / name).unlink()
    except (FileNotFoundError, NotADirectoryError, NewerFormatError):
        pass
    except OSError as error:
        storage.report_unusable(place, error)
        return False
    return True


def clear() -> None:
    _unsaved.clear()
    for place, name in _files():
        _delete(place, name)


def _files() -> Iterator[tuple[Path, str]]:
    """Records and drafts. Anything else there is the user's."""
    for place in storage.places():
        for folder, _, files in os.walk(place / _FOLDER):
            for name in (Path(folder, file).relative_to(place).as_posix() for file in files):
                if _OWN_FILE.fullmatch(name):
                    yield place, name


def user_records() -> Iterator[Record]:
    names = {name for _, name in _files() if name.endswith(".json")}
    return filter(None, (_load(name)[0] for name in sorted(names | _unsaved.keys())))


def shipped_record(device: str, problem: str) -> Record | None:
    path = registry.data_file(problem.partition(" ")[0], f"{_FOLDER}/{device_name(device)}.jsonl")
    return _shipped(path).get((device, problem)) if path else None


@functools.lru_cache(16)
def _shipped(path: Path) -> dict[tuple[str, str], Record]:
    try:
        return {(r.device, r.problem): r for r in map(Record.parse, text_files.lines(path))}
    except UsageError as error:
        environment.warn_once(f"the shipped records {path} are ignored: {error}")
        return {}


def forget() -> None:
    """Drops what is held only in memory."""
    _unsaved.clear()
