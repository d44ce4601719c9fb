"""`solvent plot`: draws the results that `solvent bench --json` printed."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from solvent.cli.common import Parser
from solvent.core import text_files
from solvent.core.db.records import field
from solvent.errors import UsageError
from solvent.runtime import storage

_FORMATS = ("svg", "png")
_TEXTS = ("group", "case", "layout", "direction", "problem")
_FACTS = ("device", "solvent", "torch", "cudnn", "triton")
_MAX_ROWS = 100_000


def run(words: Sequence[str]) -> int:
    parser = Parser("plot", "Draws each case's speed-up, from the output of `solvent bench --json`.", runs=False)
    parser.add_argument("files", nargs="+", metavar="FILE", help="saved results, or - for standard input")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the picture to write: .svg or .png")
    arguments = parser.parse_intermixed_args(words)
    output, kind = arguments.output, arguments.output.suffix.lower()[1:]
    if kind not in _FORMATS:
        raise UsageError(f"the name of the output must end in .svg or .png, unlike {output}")
    try:
        from solvent.cli.bench import speed_chart
    except ImportError as error:
        raise UsageError(f"plot needs matplotlib, which Solvent's extra `plot` installs ({error})") from None
    rows = list(itertools.islice((row for path in arguments.files for row in _rows(path)), _MAX_ROWS + 1))
    if not rows:
        raise UsageError(
            f"there are no timed cases in {', '.join(arguments.files)}; `solvent bench --json` prints them"
        )
    if len(rows) > _MAX_ROWS:
        raise UsageError(f"one picture holds at most {_MAX_ROWS:,} results")
    try:
        storage.write_atomically(output.resolve(), speed_chart.draw(rows, kind))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror or error}") from None
    return 0


def _rows(path: str) -> Iterator[dict[str, Any]]:
    """A file's timed cases, without the summaries and the groups `calls` and `records`."""
    for number, line in enumerate(text_files.lines(path), 1):
        where = f"{'standard input' if path == '-' else path}, line {number}"
        try:
            row = json.loads(line.strip() or "{}")
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UsageError(f"{where}: it is not a JSON object; save the output of `solvent bench --json`")
        if "case" in row and "speedup" in row:
            try:
                yield _drawn_part(row)
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None


def _drawn_part(row: dict[str, Any]) -> dict[str, Any]:
    """The fields that the picture needs, shortened so that a row's memory is bounded."""
    texts = {name: field(row, name, str) for name in _TEXTS} | {name: row.get(name) or "" for name in _FACTS}
    batch, speedup = field(row, "batch", int | None), field(row, "speedup", int | float | None)
    if speedup is not None and not 0 <= speedup < 1e9:
        raise UsageError(f"its speed-up of {speedup} is impossible")
    kept = {name: sys.intern(text_files.shortened(str(text))) for name, text in texts.items()}
    return kept | {"batch": batch, "speedup": speedup, "verified": row.get("verified") is not False}
