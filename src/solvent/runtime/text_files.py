"""Reads and writes the files that users name. Reading takes text as people save it."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from solvent.errors import UsageError
from solvent.runtime import storage

LONGEST_LINE = 2**22


def lines(path: Path | str) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, and any line ending; gzipped or not. `-` is standard input."""
    try:
        source: Any = nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")  # noqa: SIM115
        with source as raw:
            stream: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace")
            while line := text.readline(LONGEST_LINE):
                if len(line) == LONGEST_LINE:
                    raise UsageError(f"{path} has a line of more than {LONGEST_LINE:,} characters")
                yield line.rstrip("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read(path: Path | str) -> str:
    """A file that is meant to be small."""
    parts, size = [], 0
    for line in lines(path):
        parts.append(line)
        size += len(line) + 1
        if size > LONGEST_LINE:
            raise UsageError(f"{path} has more than {LONGEST_LINE:,} characters")
    return "\n".join(parts)


def write(path: Path | str, text: str) -> None:
    """Replaces a file whole or not at all. A link is followed, and a pipe or device is written to.

    A name that ends in `.gz` gets gzipped text.
    """
    content = gzip.compress(text.encode(), mtime=0) if str(path).endswith(".gz") else text.encode()
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)
        else:
            storage.write_atomically(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
