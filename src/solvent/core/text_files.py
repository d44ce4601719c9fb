"""Reads and writes the files that users name. Reading takes text as people save it."""

from __future__ import annotations

import codecs
import functools
import gzip
import importlib
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from solvent.errors import UsageError
from solvent.runtime import storage

LONGEST_LINE = 2**22
MAX_KEPT_LINES, MAX_KEPT_CHARACTERS = 500_000, 2**28
_LONGEST_QUOTE, _LONGEST_MESSAGE_LINE, _MAX_MESSAGE_LINES = 400, 2000, 200
_COMPRESSED: dict[bytes, str] = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]": "bz2", rb"\xfd7zXZ\0": "lzma"}
_NOT_TEXT = {
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first, or pipe it in from zstdcat",
    rb"PK\x03\x04": "a zip archive; unpack it first",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it first",
    rb"SQLite format 3\0": "an SQLite database, such as MIOpen's perf-db or kernel cache, and not text",
}


class ContentError(UsageError):
    """A file that opens, but is not text or is damaged."""

    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(f"cannot read {path}: {cause}")
        self.cause = cause


def pieces(path: Path | str) -> Iterator[str]:
    """Lines with their endings, and a longer one in pieces of `LONGEST_LINE`. `-` is standard input.

    The text is UTF-8, or UTF-16 with a byte-order mark, and may be compressed with gzip, bzip2 or xz.
    """
    if path == "-" and sys.stdin is None:
        raise UsageError("cannot read standard input: it is closed")
    try:
        source: Any = nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    with source as stream:
        try:
            if module := _by_magic(stream, _COMPRESSED):
                stream = importlib.import_module(module).open(stream)  # some Pythons are built without them
            if cause := _by_magic(stream, _NOT_TEXT):
                raise ContentError(path, f"it is {cause}")
            is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace", newline="")
            yield from iter(functools.partial(text.readline, LONGEST_LINE), "")
            text.detach()  # or it would close standard input
        except ContentError:
            raise
        except EOFError:
            raise ContentError(path, "the compressed data is cut short") from None
        except Exception as error:  # each decompressor has errors of its own
            is_system = isinstance(error, ImportError) or getattr(error, "errno", None)
            raise ContentError(path, str(error) if is_system else f"the data is damaged ({error})") from None


def _by_magic(stream: Any, table: dict[bytes, str]) -> str | None:
    head = stream.peek(512)
    return next((value for magic, value in table.items() if re.match(magic, head)), None)


def lines(path: Path | str) -> Iterator[str]:
    """As `pieces`, without the endings. A line that is too long is an error."""
    for line in pieces(path):
        if len(line) == LONGEST_LINE:
            raise UsageError(f"{path} has a line of more than {LONGEST_LINE:,} characters")
        yield line.rstrip("\r\n")


def kept_lines(path: Path | str) -> Iterator[str]:
    """As `lines`, for a reader that holds them all: a small compressed file can expand beyond any memory."""
    size = 0
    for number, line in enumerate(lines(path), 1):
        size += len(line)
        if number > MAX_KEPT_LINES or size > MAX_KEPT_CHARACTERS:
            raise UsageError(f"{path} has more than {MAX_KEPT_LINES:,} lines or {MAX_KEPT_CHARACTERS:,} characters")
        yield line


def read(path: Path | str) -> str:
    """A file that is meant to be small."""
    parts, size = [], 0
    for line in lines(path):
        parts.append(line)
        size += len(line) + 1
        if size > LONGEST_LINE:
            raise UsageError(f"{path} has more than {LONGEST_LINE:,} characters")
    return "\n".join(parts)


def printable(text: str) -> str:
    """Spells out what a terminal would obey, or an encoder refuse, in text that came from a user's file."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(text: str, longest: int = _LONGEST_QUOTE) -> str:
    """Printable, and without its middle if it is long."""
    return shortened(printable(shortened(text, longest)), longest)


def shortened(text: str, longest: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= longest else f"{text[: longest // 4]} ... {text[5 - longest * 3 // 4 :]}"


def printable_message(message: object) -> str:
    """For a message that may have several lines, and may quote a file."""
    shown = str(message).split("\n", _MAX_MESSAGE_LINES)
    return "\n".join(brief(line, _LONGEST_MESSAGE_LINE) for line in shown)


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
