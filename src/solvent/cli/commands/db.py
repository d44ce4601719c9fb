"""`solvent db`: lists, exports, imports, merges and clears the user's records."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from solvent.cli.common import Parser, chosen_device, complain, counted, print_json, print_table
from solvent.core import text_files
from solvent.core.db import database, kernel_checks
from solvent.core.db.records import Record
from solvent.core.heuristics import neighbours
from solvent.errors import SolventError, UsageError
from solvent.runtime import storage

_ACTIONS = {"list": (0, 0), "export": (1, 1), "import": (1, None), "merge": (2, None), "clear": (0, 0)}
"""The fewest and the most files that each takes."""
_MAX_COMPLAINTS = 20
_USAGE = """solvent db list             each record's best solution; with --json, every entry
       solvent db export FILE      write the records to one file (- is standard output)
       solvent db import FILE...   add the files' records to the user's
       solvent db merge OUT FILE...  combine files into OUT, keeping what it holds
       solvent db clear            delete the records"""


def run(words: Sequence[str]) -> int:
    parser = Parser("db", "Manages the user's records. --device and --match narrow every action.")
    parser.usage = _USAGE
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("files", nargs="*", metavar="FILE")
    parser.add_argument("--match", default="", metavar="TEXT", help="only records whose problem or device has this")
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
        _report(arguments, "exported", _write(files[0], chosen(database.user_records())))
    elif action == "import":
        _report(arguments, "imported", _import(chosen(_read(files, complaints))))
    elif action == "merge":
        held = list(_merged(_read(files[:1], complaints))) if files[0] != "-" and Path(files[0]).is_file() else []
        if complaints:
            raise UsageError(f"{files[0]} is left unchanged, as merging would lose part of it: {complaints[0]}")
        _report(arguments, "merged", _write(files[0], _merged(chain(held, chosen(_read(files[1:], complaints))))))
    else:
        kernel_checks.clear(matches)  # or a cleared fault would go on barring its kernel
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


def _merged(records: Iterable[Record]) -> Iterable[Record]:
    merged: dict[tuple[str, str], Record] = {}
    for record in records:
        key = record.device, record.problem
        merged[key] = merged.get(key, record).merged(record.entries)
    return merged.values()


def _write(file: str, records: Iterable[Record]) -> int:
    lines = sorted(record.line() for record in records)
    if file == "-":
        sys.stdout.writelines(lines)
    else:
        text_files.write(file, "".join(lines))
    return len(lines)


def _import(records: Iterable[Record]) -> int:
    stored = []
    for record in records:
        stored.append(database.add(record))
        neighbours.introduce(record)
    if not all(stored):
        raise SolventError(f"{stored.count(False)} of {len(stored)} records could not be stored")
    return len(stored)


def _clear(records: Iterable[Record], everything: bool) -> int:
    doomed = list(records)
    gone = [database.remove(record.device, record.problem) for record in doomed]
    if everything:
        database.clear()  # damaged files, and drafts left by killed writers
    if not all(gone):
        raise SolventError(f"{gone.count(False)} of {len(gone)} records could not be deleted")
    return len(gone)
