"""Reads saved results: JSON lines, or CSV as Solvent or a spreadsheet wrote it."""

from __future__ import annotations

import csv
import itertools
import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from solvent.core import text_files
from solvent.core.measure.find import Outcome
from solvent.core.text_files import brief, printable
from solvent.errors import UsageError

_Row = tuple[int, dict[str, Any]]

_ADVICE = "save a run with `solvent replay -o FILE.jsonl` or `-o FILE.csv`"
_DELIMITERS = ",;\t"
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_NUMBERS = ("time_us", "noise_us", "count", "total_us", "peer_us", "speedup", "floor_us", "error")
_COLUMNS = {"problem", "verified", "outcome", "solver", "reason", "device", *_NUMBERS}
"""The columns that are kept, so that a wide table costs no more memory than its text."""
_MAX_TITLE_LINES = 20
_TOTAL = re.compile(r"(grand |sub)?(total|sum)\b[^=]*", re.IGNORECASE)
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
"""The mark in 1,234 may part thousands or decimals."""
_MAX_NUMBER = 1e18
_MAX_PROBLEM_LENGTH = 4096


@dataclass(frozen=True)
class SavedResult:
    """What a run says of one problem."""

    solver: str
    fault: str | None
    time_us: float | None
    noise_us: float
    count: int
    device: str
    is_replayed: bool
    """Replay gives a problem one row, so further rows are further runs, and not rival solvers."""


def read(path: str) -> dict[str, SavedResult]:
    """A saved run's results by problem. Rows without one, such as the benchmark's summaries, are skipped."""
    name = "standard input" if path == "-" else path
    found: dict[str, list[SavedResult]] = {}
    for number, row in _rows(text_files.kept_lines(path), name):
        if problem := " ".join(_text(row, "problem").split()):
            try:
                found.setdefault(brief(problem, _MAX_PROBLEM_LENGTH), []).append(_result(row))
            except UsageError as error:
                raise UsageError(printable(f"{name}, line {number}: {error}")) from None
    if not found:
        raise UsageError(f"{name} holds no results; {_ADVICE}")
    return _with_typical_noise({problem: _pooled(results) for problem, results in found.items()})


def _with_typical_noise(results: dict[str, SavedResult]) -> dict[str, SavedResult]:
    """On a busy machine, a few rounds can agree by chance, so no time counts as steadier than its run's median."""
    shares = [result.noise_us / result.time_us for result in results.values() if result.time_us]
    typical = statistics.median_low(shares or [0])
    return {
        problem: replace(result, noise_us=max(result.noise_us, round(typical * (result.time_us or 0), 3)))
        for problem, result in results.items()
    }


def _pooled(results: Sequence[SavedResult]) -> SavedResult:
    """One result for a problem's rows. Differences between runs count as noise, and the fastest solver stands."""
    first = min(results, key=lambda result: (not result.fault, result.time_us or math.inf))
    first = replace(first, device=" and ".join(sorted({result.device for result in results} - {""})))
    runs = [result for result in results if result.is_replayed or result.solver == first.solver]
    times = [result.time_us for result in runs if result.time_us]
    if first.fault or not times:
        return first
    noise = max(max(times) - min(times), *(result.noise_us for result in runs))
    return replace(first, time_us=statistics.median(times), noise_us=noise)


def _rows(lines: Iterable[str], name: str) -> Iterator[_Row]:
    # Joined files have a byte-order mark at each seam.
    numbered = ((number, line.lstrip("\ufeff")) for number, line in enumerate(lines, 1))
    filled = ((number, line) for number, line in numbered if line.strip() and not re.fullmatch(r"sep=.\s*", line))
    if first := next(filled, None):
        reader = _json_rows if first[1].lstrip().startswith("{") else _csv_rows
        yield from reader(itertools.chain([first], filled), name)


def _json_rows(lines: Iterator[tuple[int, str]], name: str) -> Iterator[_Row]:
    for number, line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UsageError(f"{name}, line {number}: it is not a JSON object; {_ADVICE}")
        yield number, row


def _csv_rows(lines: Iterator[tuple[int, str]], name: str) -> Iterator[_Row]:
    number, rows = 0, []

    def rest() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007
            if line != head:
                yield f"{line}\n"

    try:
        for number, head in itertools.islice(lines, _MAX_TITLE_LINES + 1):  # noqa: B007
            delimiter = max(_DELIMITERS, key=head.count)
            columns = [cell.strip().lower() for cell in next(csv.reader([head], delimiter=delimiter))]
            if "problem" in columns:
                break
        else:
            raise UsageError(f"{name} is neither JSON lines nor CSV with a column 'problem'; {_ADVICE}")
        places = {column: place for place, column in enumerate(columns) if column in _COLUMNS}
        for cells in csv.reader(rest(), delimiter=delimiter):
            row = {column: cells[place].strip() if place < len(cells) else "" for column, place in places.items()}
            if _TOTAL.fullmatch(row["problem"]):
                continue
            if any(cells) and places.get("verified", -1) >= len(cells):
                raise UsageError(f"{name}, line {number}: the row is cut short")
            if not _is_annotation(row):
                rows.append((number, row))
    except csv.Error as error:
        raise UsageError(f"{name}, line {number}: it is not CSV ({error})") from None
    mark = _decimal_mark([row.get(key, "") for _, row in rows for key in _NUMBERS], delimiter)
    for number, row in rows:
        yield number, _typed(row, mark)


def _is_annotation(row: dict[str, str]) -> bool:
    """Whether a row is no result, as a total is in any language: it has no verdict, no solver and no `=`."""
    return row.get("verified") == "" and not row.get("solver") and "=" not in row["problem"]


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Guesses the decimal mark, since a spreadsheet writes its user's own."""
    for cell in cells:
        if (marks := re.findall("[.,]", cell)) and (len(set(marks)) > 1 or not _EITHER_WAY.fullmatch(cell)):
            return str(marks[-1])
    return "," if delimiter == ";" else "."


def _typed(row: dict[str, str], decimal_mark: str) -> dict[str, Any]:
    """Converts a CSV row's cells. What is no number stays text, to be refused if it matters."""
    typed: dict[str, Any] = {key: cell or None for key, cell in row.items()}
    for key in (key for key in _NUMBERS if row.get(key)):
        digits = re.sub(r"[\s']", "", row[key]).replace("." if decimal_mark == "," else ",", "")
        try:
            typed[key] = float(digits.replace(",", "."))
        except ValueError:
            continue
    if "verified" in row:
        typed["verified"] = _TRUTHS.get(row["verified"].lower(), typed["verified"])
        if not isinstance(typed["verified"], bool) and row.get("outcome"):  # they translate TRUE and FALSE, too
            typed["verified"] = row["outcome"] == Outcome.VERIFIED.value
    return typed


def _text(row: dict[str, Any], key: str) -> str:
    return "" if row.get(key) is None else str(row[key])


def _number(row: dict[str, Any], key: str) -> float | None:
    value = row.get(key)
    if value is not None and (type(value) not in (int, float) or not 0 <= value < _MAX_NUMBER):
        raise UsageError(f"its {key!r} must be a number that is not negative, unlike {str(value)[:40]!r}")
    return value and round(value, 6)  # a ratio of two must stay finite


def _result(row: dict[str, Any]) -> SavedResult:
    if "verified" not in row or "time_us" not in row:
        raise UsageError(f"it lacks 'verified' or 'time_us', so it is not the result of a run; {_ADVICE}")
    if not isinstance(row["verified"], bool | None):
        raise UsageError(f"its 'verified' must be true or false, not {str(row['verified'])[:40]!r}")
    fault = brief(_text(row, "reason") or "it failed") if row["verified"] is False else None
    return SavedResult(
        brief(_text(row, "solver")),
        fault,
        None if fault else _number(row, "time_us") or None,
        _number(row, "noise_us") or 0,
        max(1, int(_number(row, "count") or 1)),
        brief(_text(row, "device")),
        row.get("noise_us") is not None,
    )
