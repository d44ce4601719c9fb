"""`solvent db`: lists, exports, imports, merges and clears the user's records, and refreshes exported ones."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from solvent.cli.bench.baseline import let_pytorch_tune
from solvent.cli.common import Parser, chosen_device, complain, counted, positive, print_json, print_table
from solvent.core import text_files
from solvent.core.db import database, kernel_checks
from solvent.core.db.records import Record
from solvent.core.heuristics import neighbours
from solvent.core.tuning.refresh import refresh
from solvent.errors import SolventError, UsageError
from solvent.runtime import storage
from solvent.runtime.device import Device

_ACTIONS = {
    "list": (0, 0),
    "export": (1, 1),
    "import": (1, None),
    "merge": (2, None),
    "refresh": (1, None),
    "clear": (0, 0),
}
"""The fewest and the most files that each action takes."""
_MAX_COMPLAINTS = 20
_USAGE = """solvent db list             each record's best solution; with --json, every entry
       solvent db export FILE      write the records to one file (- is standard output)
       solvent db import FILE...   add the files' records to the user's
       solvent db merge OUT FILE...  combine files into OUT, keeping what it holds
       solvent db refresh FILE...  measure the best stale entries in the files again, on this device
       solvent db clear            delete the records"""


def run(words: Sequence[str]) -> int:
    parser = Parser("db", "Manages the user's records. --device and --match narrow every action.")
    parser.usage = _USAGE
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("files", nargs="*", metavar="FILE")
    parser.add_argument("--match", default="", metavar="TEXT", help="only records whose problem or device has this")
    parser.add_argument("--best", type=positive, default=3, metavar="N", help="refresh: entries of each problem (3)")
    parser.add_argument("--budget", type=positive, default=600, metavar="S", help="refresh: seconds in all (600)")
    arguments = parser.parse_intermixed_args(words)
    action, files = arguments.action, arguments.files
    fewest, most = _ACTIONS[action]
    if len(files) < fewest or (most is not None and len(files) > most):
        raise UsageError(f"wrong number of files for 'db {action}'\nusage: {_USAGE}")
    device = arguments.device and chosen_device(arguments.device).identity
    complaints: list[str] = []

    def matches(its_device: str, problem: str) -> bool:
        return device in (None, its_device) and arguments.match in f"{its_device}\n{problem}"

    def chosen(records: Iterable[Record]) -> Iterator[Record]:
        return (record for record in records if matches(record.device, record.problem))

    if action == "list":
        _list(chosen(database.user_records()), arguments.json)
    elif action == "export":
        _report(arguments, "exported", _write(files[0], (r.line() for r in chosen(database.user_records()))))
    elif action == "import":
        _report(arguments, "imported", _import(chosen(_read(files, complaints))))
    elif action == "merge":
        held = _read_whole(files[0]) if files[0] != "-" and Path(files[0]).is_file() else ()
        _report(arguments, "merged", _write(files[0], _merged(chain(held, chosen(_read(files[1:], complaints))))))
    elif action == "refresh":
        count = _refresh(files, chosen_device(arguments.device), matches, arguments.best, arguments.budget)
        _report(arguments, "refreshed", count)
    else:
        kernel_checks.clear(matches)  # or a cleared fault would go on rejecting its kernel
        _report(arguments, "deleted", _clear(chosen(database.user_records()), not (device or arguments.match)))
    for complaint in complaints:
        complain(complaint)
    return 2 if complaints else 0


def _report(arguments: argparse.Namespace, verb: str, count: int) -> None:
    if arguments.files[:1] == ["-"] and arguments.action != "import":
        return
    if arguments.json:
        print_json({verb: count})
    else:
        print(f"{verb.capitalize()} {count} record{'s' * (count != 1)}.")


def _list(records: Iterable[Record], as_json: bool) -> None:
    if as_json:
        for record in records:
            for entry in record.entries:
                print_json({"device": record.device, "problem": record.problem} | entry.to_json())
        return

    def row(record: Record) -> list[str]:
        best, faults = record.best, sum(entry.outcome.rejects for entry in record.entries)
        winner = [best.solver, best.config, f"{(best.seconds or 0) * 1e6:,.1f} us"] if best else ["", "", ""]
        return [record.device, record.problem, *winner, str(len(record.entries)), str(faults)]

    columns = ("device", "problem", "solver", "config", ">time", ">entries", ">faults")
    print_table(f"Records in {storage.cache_directory()}", columns, sorted(map(row, records)))


def _read(files: Sequence[str], complaints: list[str]) -> Iterator[Record]:
    for file in files:
        unnamed = 0
        try:
            for number, line in enumerate(text_files.lines(file), 1):
                try:
                    yield from [Record.parse(line)] if line.strip() else []
                except UsageError as error:
                    if len(complaints) < _MAX_COMPLAINTS:
                        complaints.append(f"{file}, line {number} is skipped: {error}")
                    else:
                        unnamed += 1
        except UsageError as error:
            complaints.append(str(error))
        if unnamed:
            complaints.append(f"{file}: {counted(unnamed, 'more line')} cannot be read")


def _read_whole(file: str) -> Iterator[Record]:
    """The records of a file that will be rewritten, and so must have no line that is skipped."""
    complaints: list[str] = []
    yield from _read([file], complaints)
    if complaints:
        raise UsageError(f"{file} is left unchanged, as rewriting would lose part of it: {complaints[0]}")


def _merged(records: Iterable[Record]) -> Iterable[str]:
    """One line for each device and problem. They are held in memory, so their number and size are limited."""
    lines: dict[tuple[str, str], str] = {}
    size = 0
    for record in records:
        before = lines.get(key := (record.device, record.problem), "")
        lines[key] = (Record.parse(before) if before else record).merged(record.entries).line()
        size += len(lines[key]) - len(before)
        if len(lines) > text_files.MAX_KEPT_LINES or size > text_files.MAX_KEPT_CHARACTERS:
            limits = f"{text_files.MAX_KEPT_LINES:,} records or {text_files.MAX_KEPT_CHARACTERS >> 20} MiB"
            raise UsageError(f"nothing is written, as the result would exceed {limits}; `db import` has no such limit")
    return lines.values()


def _refresh(files: Sequence[str], device: Device, matches: Callable[[str, str], bool], best: int, budget: int) -> int:
    """Rewrites the files even if it is interrupted, so that no measurement is lost."""
    if "-" in files:
        raise UsageError("'db refresh' rewrites its files, so it cannot read standard input")
    held = {file: list(map(Record.parse, _merged(_read_whole(file)))) for file in files}
    own = [record for record in chain(*held.values()) if record.device == device.identity]
    if not own:
        raise UsageError(f"the files have no record of {device.identity}")
    if len({record.problem for record in own}) < len(own):
        raise UsageError("a problem has records in several of the files; merge them first")
    let_pytorch_tune()
    fresh = {}
    try:
        for record in refresh(
            [record for record in own if matches(record.device, record.problem)], device, best, budget
        ):
            fresh[record.device, record.problem] = record
    finally:
        for file, records in held.items():
            if (updated := [fresh.get((record.device, record.problem), record) for record in records]) != records:
                _write(file, (record.line() for record in updated))
    return len(fresh)


def _write(file: str, unsorted: Iterable[str]) -> int:
    lines = sorted(unsorted)
    if file == "-":
        sys.stdout.writelines(lines)
    else:
        text_files.write(file, "".join(lines))
    return len(lines)


def _import(records: Iterable[Record]) -> int:
    stored: Counter[bool] = Counter()
    for record in records:
        stored[database.add(record)] += 1
        neighbours.introduce(record)
    if stored[False]:
        raise SolventError(f"{stored[False]} of {stored.total()} records could not be stored")
    return stored[True]


def _clear(records: Iterable[Record], everything: bool) -> int:
    gone = [database.remove(record.device, record.problem) for record in records]
    if everything:
        database.clear()  # damaged files, and drafts left by killed writers
    if not all(gone):
        raise SolventError(f"{gone.count(False)} of {len(gone)} records could not be deleted")
    return len(gone)
