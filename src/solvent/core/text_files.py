"""Reads and writes the files that users name. Reading accepts the usual encodings and compression."""

from __future__ import annotations

import functools
import gzip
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

MAX_LINE_LENGTH = 2**22
MAX_KEPT_LINES, MAX_KEPT_CHARACTERS = 500_000, 2**28
_MAX_QUOTE_LENGTH, _MAX_MESSAGE_WIDTH, _MAX_MESSAGE_LINES = 400, 2000, 200
_NOT_TEXT = {
    rb"BZh[1-9]|\xfd7zXZ\0|\x28\xb5\x2f\xfd": "compressed twice, or this Python lacks bz2 or lzma; unpack it first",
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
    """A file's lines with their endings, a longer one in pieces of `MAX_LINE_LENGTH`. `-` is standard input.

    The text is UTF-8, or UTF-16 with a byte-order mark, and may be compressed with gzip, bzip2, xz or zstd.
    """
    if path == "-" and sys.stdin is None:
        raise UsageError("cannot read standard input: it is closed")
    try:
        source: Any = nullcontext(sys.stdin.buffer) if path == "-" else _open_nameless(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    with source as stream:
        try:
            stream = _decompressed(stream)
            head = stream.peek(512)
            if cause := next((cause for magic, cause in _NOT_TEXT.items() if re.match(magic, head)), None):
                raise ContentError(path, f"it is {cause}")
            text = _decoded(stream, head)
            yield from iter(functools.partial(text.readline, MAX_LINE_LENGTH), "")
            text.detach()  # or it would close standard input
        except ContentError:
            raise
        except EOFError:
            raise ContentError(path, "the compressed data is cut short") from None
        except Exception as error:  # each decompressor has errors of its own
            cause = str(error) if getattr(error, "errno", None) else f"the data is damaged ({error})"
            raise ContentError(path, cause) from None


def _open_nameless(path: Path | str) -> io.BufferedReader:
    """xopen would trust a name's extension over the content."""
    file = io.FileIO(path)
    file.name = ""
    return io.BufferedReader(file)


def _decompressed(stream: Any) -> Any:
    if stream.peek(2).startswith(b"\x1f\x8b"):
        return gzip.open(stream)  # xopen's gzip reader loses the last lines of a file that is cut short
    try:
        from xopen import xopen
    except ImportError:  # it needs bz2 and lzma, which some Pythons are built without
        return stream
    return xopen(stream, "rb", threads=0)  # with threads it would start other programs


def _decoded(stream: Any, head: bytes) -> io.TextIOWrapper:
    import webencodings

    encoding = webencodings.decode(head[:3], "utf-8")[1].codec_info.name
    if head.startswith(byte_order_mark := "\ufeff".encode(encoding)):
        stream.read(len(byte_order_mark))
    return io.TextIOWrapper(stream, encoding, "replace", newline="")


def lines(path: Path | str) -> Iterator[str]:
    """A file's lines, without their endings. A line that is too long is an error."""
    for line in pieces(path):
        if len(line) == MAX_LINE_LENGTH:
            raise UsageError(f"{path} has a line of more than {MAX_LINE_LENGTH:,} characters")
        yield line.rstrip("\r\n")


def kept_lines(path: Path | str) -> Iterator[str]:
    """A file's lines up to a limit, for a reader that holds them all: a compressed file can outgrow any memory."""
    size = 0
    for number, line in enumerate(lines(path), 1):
        size += len(line)
        if number > MAX_KEPT_LINES or size > MAX_KEPT_CHARACTERS:
            raise UsageError(f"{path} has more than {MAX_KEPT_LINES:,} lines or {MAX_KEPT_CHARACTERS:,} characters")
        yield line


def read(path: Path | str) -> str:
    """The whole text of a file that is meant to be small."""
    parts, size = [], 0
    for line in lines(path):
        parts.append(line)
        size += len(line) + 1
        if size > MAX_LINE_LENGTH:
            raise UsageError(f"{path} has more than {MAX_LINE_LENGTH:,} characters")
    return "\n".join(parts)


def printable(text: str) -> str:
    """Spells out what a terminal would obey, or an encoder refuse, in text that came from a user's file."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(text: str, longest: int = _MAX_QUOTE_LENGTH) -> str:
    """The text made printable, without its middle if it is long."""
    return shortened(printable(shortened(text, longest)), longest)


def shortened(text: str, longest: int = _MAX_QUOTE_LENGTH) -> str:
    return text if len(text) <= longest else f"{text[: longest // 4]} ... {text[5 - longest * 3 // 4 :]}"


def printable_message(message: object) -> str:
    """A message made printable and short, line by line, as it may quote a file."""
    shown = str(message).split("\n", _MAX_MESSAGE_LINES)
    return "\n".join(brief(line, _MAX_MESSAGE_WIDTH) for line in shown)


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
