"""Files that a long run writes at its end: checked at its start, and never lost."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress

from solvent.cli.common import complain
from solvent.core import text_files
from solvent.errors import UsageError


def kind(path: str) -> str:
    """The suffix that decides the format."""
    return os.path.splitext(path.removesuffix(".gz"))[1].lower()


def check(path: str, kinds: Collection[str], sources: Sequence[str]) -> None:
    if kind(path) not in kinds:
        raise UsageError(f"the name of an output must end in one of {', '.join(kinds)}, unlike {path}")
    if any(_is_source(path, source) for source in sources):
        raise UsageError(f"{path} is an input, so it cannot be an output")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise UsageError(f"cannot write {path}: it is read-only")
    try:
        with suppress(FileNotFoundError):
            os.stat(path)  # a name that is too long fails here
        if os.path.isfile(path) or not os.path.exists(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def _is_source(path: str, source: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(sys.stdin.fileno() if source == "-" else source))
    except (OSError, ValueError):
        return False


def write(path: str, text: str) -> bool:
    """Writes the file, and tells whether that worked. If not, the text goes to the temporary folder."""
    try:
        text_files.write(path, text)
    except UsageError as error:
        complain(str(error))
        with suppress(OSError, UsageError):
            descriptor, rescue = tempfile.mkstemp(kind(path), "solvent-")
            os.close(descriptor)
            text_files.write(rescue, text)
            complain(f"it is saved as {rescue} instead")
        return False
    return True
