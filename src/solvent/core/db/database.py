"""Stores records: the user's, a file each, and those shipped with Solvent.

A file's name follows from its device and problem, so a lookup reads no other. Any fault is a miss.
"""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from solvent.core import registry, text_files
from solvent.core.db.records import NewerFormatError, Record
from solvent.errors import UsageError
from solvent.runtime import environment, journal, storage
from solvent.runtime.cache import BoundedCache
from solvent.runtime.locks import open_after_fork

_FOLDER, _RECENT = "records", "recent"
_MAX_RECENT = 64
_PROBLEM = re.compile(r'"problem": "([^"]+)"')
_OWN_FILE = re.compile(
    rf"{_FOLDER}/[a-z0-9-]+/[0-9a-f]{{2}}/([0-9a-f]{{30}}\.json({journal.SUFFIX})?|\.[0-9a-f]{{32}}\.tmp)"
)
_unsaved: BoundedCache[str, Record] = BoundedCache(8192)
_updating = open_after_fork(threading.Lock())
_changes = 0


@functools.lru_cache(64)
def device_name(device: str) -> str:
    """A device's identity as a file name."""
    return re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")[:100] or "device"


def _name(device: str, problem: str) -> str:
    digest = storage.digest(device, problem)
    return f"{_FOLDER}/{device_name(device)}/{digest[:2]}/{digest[2:]}.json"


def _read(path: Path, name: str) -> Record | None:
    """The record in a file, or None. Raises NewerFormatError for a file that must be left alone."""
    try:
        with path.open("rb") as file:
            record = Record.parse(file.read(text_files.MAX_LINE_LENGTH))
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


def _load(name: str) -> tuple[Record | None, bool]:
    """All that is stored under the name, and whether a file of a newer format has it."""
    found, is_taken = [], False
    for path in sorted((place / name for place in storage.places()), key=storage.modified):
        try:
            found.append(_read(path, name))
        except NewerFormatError:
            is_taken = True
    records = [record for record in (*found, _unsaved.get(name)) if record]
    return functools.reduce(lambda a, b: a.merged(b.entries), records) if records else None, is_taken


def user_record(device: str, problem: str) -> Record | None:
    name = _name(device, problem)
    return _load(name)[0] if _is_stored(name) else None


def has_user_record(device: str, problem: str) -> bool:
    """Whether the user has a record of the problem, even a damaged one. It reads no record."""
    return _is_stored(_name(device, problem))


def _is_stored(name: str) -> bool:
    return name in _unsaved or storage.may_exist(name)


def changes() -> int:
    """A counter that grows whenever this process changes the user's records."""
    return _changes


def _note_change() -> None:
    global _changes
    _changes += 1


def add(record: Record) -> bool:
    """Merges the record into the user's, and tells whether it reached a disk."""
    name = _name(record.device, record.problem)

    def merged(additions: Iterable[Path]) -> Record:
        others = [entry for path in additions if (each := _read(path, name)) for entry in each.entries]
        return (_load(name)[0] or Record(record.device, record.problem)).merged([*others, *record.entries])

    with _updating:
        _note_change()
        try:
            if not _load(name)[1] and journal.add(name, record.line(), lambda paths: merged(paths).line()):
                _unsaved.pop(name, None)
                return True
        except UsageError as error:
            environment.warn_once(f"a result is not stored: {error}")
        _unsaved.put(name, merged(()))
        return False


def remove(device: str, problem: str) -> bool:
    """Deletes a record, and tells whether it is gone. A file of a newer format is left alone."""
    name = _name(device, problem)
    _note_change()
    _unsaved.pop(name, None)
    for place in storage.places():
        journal.discard(place / name)
    return all([_delete(place, name) for place in storage.places()])  # noqa: C419


def _delete(place: Path, name: str) -> bool:
    try:
        if name.endswith(".json"):
            _read(place / name, name)
        (place / name).unlink()
    except (FileNotFoundError, NotADirectoryError, NewerFormatError):
        pass
    except OSError as error:
        storage.report_unusable(place, error)
        return False
    return True


def clear() -> None:
    _note_change()
    _unsaved.clear()
    for place, name in _files():
        _delete(place, name)
    for path in (path for place in storage.places() for path in (place / _RECENT).glob("[0-9a-f]" * 32 + ".txt")):
        with suppress(OSError):
            path.unlink()


def _files(top: str = _FOLDER) -> Iterator[tuple[Path, str]]:
    """The files of records, and those that killed writers have left. Any other file there is the user's."""
    for place in storage.places():
        for folder, _, files in os.walk(place / top):
            prefix = Path(folder).relative_to(place).as_posix()
            for name in (f"{prefix}/{file}" for file in files):
                if _OWN_FILE.fullmatch(name):
                    yield place, name


def user_record_names(device: str | None = None) -> list[str]:
    """The sorted file names of the user's records, of one device or of all. It reads no record."""
    folder = f"{_FOLDER}/{device_name(device)}" if device else _FOLDER
    names = {name for _, name in _files(folder) if name.endswith(".json")}
    return sorted(names | {name for name in list(_unsaved) if name.startswith(f"{folder}/")})


def user_records(names: Iterable[str] | None = None) -> Iterator[Record]:
    """The user's records with these file names, or all."""
    return filter(None, (_load(name)[0] for name in (user_record_names() if names is None else names)))


def recent_problems(device: str, topic: str) -> list[str]:
    """The last problems added under the topic. It is only an index: a line that is lost costs no record."""
    problems: list[str] = []
    name = _recent_name(device, topic)
    for place in storage.places():
        with suppress(OSError), open(f"{place}/{name}", encoding="utf-8", errors="replace") as file:
            problems += file.read(text_files.MAX_LINE_LENGTH).splitlines()[-_MAX_RECENT:]
    return problems


def add_recent(device: str, topic: str, problem: str) -> None:
    if problem not in (problems := recent_problems(device, topic)):
        storage.save(_recent_name(device, topic), "\n".join([*dict.fromkeys(problems), problem][-_MAX_RECENT:]))


def _recent_name(device: str, topic: str) -> str:
    return f"{_RECENT}/{storage.digest(device, topic)}.txt"


def shipped_problems(device: str, primitive: str) -> Iterable[str]:
    return _shipped(_shipped_path(device, primitive))


def shipped_record(device: str, problem: str) -> Record | None:
    line = _shipped(_shipped_path(device, problem.partition(" ")[0])).get(problem)
    return _parse_shipped(line) if line else None


@functools.lru_cache(64)
def has_shipped_records(device: str) -> bool:
    return any(registry.data_file(primitive, _shipped_name(device)) for primitive in registry.primitive_names())


def _shipped_name(device: str) -> str:
    return f"{_FOLDER}/{device_name(device)}.jsonl.gz"


@functools.lru_cache(256)
def _shipped_path(device: str, primitive: str) -> Path | None:
    return registry.data_file(primitive, _shipped_name(device))


@functools.lru_cache(16)
def _shipped(path: Path | None) -> dict[str, str]:
    """Each problem's line of JSON. Parsing them all would hold up the first call."""
    try:
        return {found[1]: line for line in (text_files.lines(path) if path else ()) if (found := _PROBLEM.search(line))}
    except UsageError as error:
        environment.warn_once(f"the shipped records are ignored: {error}")
        return {}


@functools.lru_cache(1024)
def _parse_shipped(line: str) -> Record | None:
    try:
        return Record.parse(line)
    except UsageError as error:
        environment.warn_once(f"a shipped record is ignored: {error}")
        return None


def forget() -> None:
    """Drops what is held only in memory."""
    _unsaved.clear()
