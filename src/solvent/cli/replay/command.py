"""`solvent replay`: runs the problems of logs, scripts and find-dbs, and ranks them by total time."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import torch

from solvent.cli import destinations
from solvent.cli.bench.report import setup
from solvent.cli.common import Parser, chosen_device, complain, counted, positive
from solvent.cli.progress import counting_lines, with_progress
from solvent.cli.replay.html import html_page
from solvent.cli.replay.measure import Measurement, Replayer
from solvent.cli.replay.report import Record, Run, csv_text, json_lines, print_run, ranked_records, record_of, summary
from solvent.cli.stopping import Stopped, stoppable
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT, resolved
from solvent.core.text_files import printable
from solvent.core.tuning.runner import check_seconds
from solvent.errors import SolventError, UsageError
from solvent.miopen.logs import workload
from solvent.miopen.logs.workload import InputWarning, WorkloadItem
from solvent.runtime.device import Device

_WRITERS: dict[str, Callable[[Sequence[Record]], str]] = {".jsonl": json_lines, ".json": json_lines, ".csv": csv_text}
_HTML = ".html"
_MAX_WARNINGS = 200
# Rough figures, which only order the problems.
_FLOPS_PER_BYTE, _LAUNCH_BYTES = 100, 5e6
_GPU_MEASURING, _CPU_MEASURING = 5e10, 2e7
"""The cost, in bytes, that a second of checking and timing gets through. A CPU's is for each thread."""
_BUDGET_SHARE = 0.25


def _parser() -> Parser:
    parser = Parser("replay", "Checks and times each distinct problem of a workload, and ranks them by total time.")
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="logs, scripts, lists or find-dbs; by default standard input")
    add("--csv", action="store_true", help="print CSV, and nothing else")
    add("-o", "--output", action="append", default=[], help="also write a .html, .jsonl or .csv file; may be repeated")
    add("--list", action="store_true", help="only print the problems and their counts")
    add("--find", action="store_true", help="run a full Find on each problem first, and record it")
    add("--top", type=positive, metavar="N", help="only the N problems that should take longest in total")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="stop then, and report what was measured")
    add("--timeout", type=float, metavar="SECONDS", help="after this, one candidate counts as hung")
    add("--no-pytorch", action="store_true", help="do not time PyTorch, whose searches take most of a GPU's run")
    return parser


class _WarningPrinter:
    """Prints each warning about the input at once, and keeps the first few for the report."""

    def __init__(self) -> None:
        self.has_fault = False
        self._count = self._bad_lines = self._bad_files = 0
        self._kept: list[str] = []

    def add(self, warning: InputWarning) -> None:
        complain(str(warning))
        self._count += 1
        if warning.is_fault:
            self.has_fault = True
            self._bad_lines += warning.lines
            self._bad_files += not (warning.line or warning.lines)
        if self._count <= _MAX_WARNINGS:
            self._kept.append(printable(str(warning)))

    def gaps(self) -> list[str]:
        lines = f"{counted(self._bad_lines, 'line')} of the input could not be used"
        files = f"{counted(self._bad_files, 'file')} could not be used, or only in part"
        return [lines] * bool(self._bad_lines) + [files] * bool(self._bad_files)

    def texts(self) -> list[str]:
        more = self._count - len(self._kept)
        return self._kept + [f"{more:,} more were printed during the run"] * bool(more)


def run(words: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    check_seconds(arguments.budget, arguments.timeout)
    if arguments.json and arguments.csv:
        raise UsageError("choose --json or --csv; -o writes further formats to files")
    if not arguments.files and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("name a file to replay, or pipe one in")
    sources = arguments.files or ["-"]
    for path in arguments.output:
        destinations.check(path, [*_WRITERS] if arguments.list else [_HTML, *_WRITERS], sources)
    device = None if arguments.list else chosen_device(arguments.device)
    warnings = _WarningPrinter()
    with counting_lines() as on_progress:
        items = workload.read(sources, warnings.add, on_progress)
    if not items:
        raise UsageError(f"there is no problem to replay in {', '.join(_names(sources))}")
    status = _list(items, arguments) if device is None else _replay(items, sources, device, warnings, arguments)
    return max(status, 2 * warnings.has_fault)


def _names(sources: Sequence[str]) -> list[str]:
    return ["standard input" if source == "-" else printable(source) for source in sources]


def _cost(item: WorkloadItem) -> float:
    return max(item.problem.flops / _FLOPS_PER_BYTE, item.problem.bytes) + _LAUNCH_BYTES


def _weight(item: WorkloadItem) -> float:
    return item.count * _cost(item)


def _affordable_first(items: Sequence[WorkloadItem], device: Device, budget: float) -> list[WorkloadItem]:
    """Puts last the problems that would use up much of the budget, as one could leave nothing measured."""
    rate = _GPU_MEASURING if device.is_gpu else _CPU_MEASURING * torch.get_num_threads()
    return sorted(items, key=lambda item: max(_cost(item) / rate, budget * _BUDGET_SHARE))


def _list(items: Sequence[WorkloadItem], arguments: argparse.Namespace) -> int:
    shown = sorted(items, key=_weight, reverse=True)[: arguments.top] if arguments.top else items
    records: list[Record] = [{"problem": str(item.problem), "count": item.count} for item in shown]
    written = [destinations.write(path, _WRITERS[destinations.kind(path)](records)) for path in arguments.output]
    if arguments.json or arguments.csv:
        print((csv_text if arguments.csv else json_lines)(records), end="")
    else:
        width = len(f"{max(item.count for item in shown):,}")
        print("\n".join(f"{record['count']:>{width},}  {record['problem']}" for record in records))
        print(f"{counted(len(items), 'distinct problem')} in {counted(sum(item.count for item in items), 'call')}")
    return int(not all(written))


def _fitting(items: Sequence[WorkloadItem], device: Device, warnings: _WarningPrinter) -> list[WorkloadItem]:
    fitting, refused = [], 0
    for item in items:
        try:
            check_size(item.problem, device)
            fitting.append(item)
        except UsageError as error:
            if (refused := refused + 1) <= _MAX_WARNINGS:  # the report counts them all
                warnings.add(InputWarning(item.source, item.line, str(error), is_fault=True))
    return fitting


def _replay(
    items: Sequence[WorkloadItem],
    sources: Sequence[str],
    device: Device,
    warnings: _WarningPrinter,
    arguments: argparse.Namespace,
) -> int:
    gaps = warnings.gaps()
    # The heaviest first, so that a run cut short has covered most of the time.
    fitting = sorted(_fitting(items, device, warnings), key=_weight, reverse=True)
    chosen, facts = _affordable_first(fitting[: arguments.top], device, arguments.budget), setup(device)
    settings = resolved(CURRENT.get()._replace(find_mode="normal") if arguments.find else CURRENT.get())
    with closing(Replayer(device, settings, arguments.timeout, not arguments.no_pytorch)) as replayer:
        done, stop = _measure(replayer, chosen, arguments.budget)
    done = list(map(replayer.with_roofline, done))

    if too_large := len(items) - len(fitting):
        gaps.append(f"{counted(too_large, 'problem')} not run: too large for the device")
    for left, cause in ((fitting[len(chosen) :], f"outside --top {arguments.top}"), (chosen[len(done) :], stop)):
        if left:
            share = sum(map(_weight, left)) / sum(map(_weight, fitting))
            gaps.append(f"{counted(len(left), 'problem')} not run, an estimated {share:.1%} of the time: {cause}")
    status = stop.status if stop and len(done) < len(chosen) else 0
    if done:  # an earlier report is worth more than an empty one
        peaks = {kind: rates for kind, rates in replayer.peaks.items() if rates}
        report = Run(_names(sources), facts, ranked_records(done, facts), peaks, gaps, warnings.texts())
        is_written = _publish(report, arguments)
        status = max(status, int(not is_written or len(report.timed) < len(done)))
    for gap in gaps + ["nothing was measured, so no file is written"] * bool(arguments.output and not done):
        complain(gap)
    return status


def _measure(
    replayer: Replayer, items: Sequence[WorkloadItem], budget: float
) -> tuple[list[Measurement], Stopped | None]:
    done: list[Measurement] = []
    try:
        with closing(with_progress(replayer.measurements(items), "Replaying", len(items))) as each, stoppable(budget):
            for measurement in each:
                done.append(measurement)
                if not (record := record_of(measurement))["verified"]:
                    culprit = f"{record['solver']}:{record['config']}: " if record["solver"] else ""
                    failure = f"'{record['problem']}' FAILED: {culprit}{record['reason']}"
                    complain(str(InputWarning(record["file"], record["line"], failure, is_fault=True)))
    except Stopped as stop:
        return done, stop
    except (SolventError, OSError) as error:  # such as a worker that cannot start on a GPU that has gone
        with suppress(OSError):
            complain(f"the run FAILED: {error}")
        return done, Stopped("the run failed", 1)
    return done, None


def _publish(report: Run, arguments: argparse.Namespace) -> bool:
    """Writes the files and then prints, as stdout's reader may have gone. Tells whether all were written."""
    written = [
        destinations.write(path, html_page(report) if kind == _HTML else _WRITERS[kind](report.records))
        for path in arguments.output
        for kind in [destinations.kind(path)]
    ]
    if arguments.json or arguments.csv:
        print((csv_text if arguments.csv else json_lines)(report.records), end="", flush=True)
        print(*summary(report), sep="\n", file=sys.stderr)
    else:
        print_run(report)
        sys.stdout.flush()
    return all(written)
