"""A replay as one page, which needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Iterator
from html import escape
from importlib import resources
from typing import NamedTuple

from solvent.cli.bench.report import setup_text
from solvent.cli.common import counted, duration
from solvent.cli.replay import roofline
from solvent.cli.replay.report import Record, Run, notes, ratio, speed_text, total_us
from solvent.core.text_files import printable

_MAX_NAMED = 4
_EVEN = 1.05
"""Speeds within this factor of PyTorch's are not coloured."""
_STYLES = {
    "faster": "faster than PyTorch",
    "even": "within 5%",
    "slower": "slower than PyTorch",
    "vendor": "PyTorch's own kernel",
    "alone": "PyTorch not timed",
}


class _Column(NamedTuple):
    name: str
    meaning: str
    key: str
    """The field that the column sorts by. The column is left out if no record has it."""
    cell: Callable[[Record], str]
    is_text: bool = False


def html_page(run: Run) -> str:
    style, script = (
        resources.files("solvent.cli.replay").joinpath(f"replay.{e}").read_text("utf-8") for e in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    more = len(run.sources) - _MAX_NAMED
    names = escape(", ".join(run.sources[:_MAX_NAMED]) + f" and {more:,} more" * (more > 0))
    body = "\n".join([*_figures(run), *_notices(run), *_plot(run), *_table(run)])
    return f"""\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>Solvent replay: {names}</title>
<style>{style}</style>
</head>
<body>
<h1>Replay of {names}</h1>
<p class="quiet">{escape(setup_text(run.facts))}</p>
{body}
<script>{script}</script>
</body>
</html>
"""


def _time(microseconds: float | None) -> str:
    return duration(microseconds).replace("us", "\N{MICRO SIGN}s")


def _figures(run: Run) -> Iterator[str]:
    def figure(name: str, value: str, detail: str, style: str = "") -> str:
        return f'<div><dt>{name}</dt><dd class="value {style}">{value}</dd><dd class="quiet">{detail}</dd></div>'

    failed = len(run.records) - len(run.timed)
    yield '<dl class="figures">'
    if run.timed:
        yield figure("Total time", _time(run.total_us), counted(sum(r["count"] for r in run.timed), "call"))
    for key, name, form in (
        ("peer_us", "Speed over PyTorch", "{:.2f}x"),
        ("floor_us", "Share of peak speed", "{:.0%}"),
    ):
        if records := run.having(key):
            some = f" for {len(records):,} of the problems" * (len(records) < len(run.timed))
            mark = "*" * (key == "peer_us" and any(record["vendor"] for record in records))
            yield figure(
                name, form.format(ratio(records, key)) + mark, f"against {_time(total_us(records, key))}{some}"
            )
    detail = f"{failed:,} failed" if failed else "none failed"
    yield figure("Verified", f"{len(run.timed):,} of {len(run.records):,}", detail, "failed" * bool(failed))
    yield "</dl>"


def _notices(run: Run) -> Iterator[str]:
    if run.gaps:
        gaps = "".join(f"<li>{escape(gap)}</li>" for gap in run.gaps)
        yield f'<div class="notice"><b>This is not the whole workload.</b><ul>{gaps}</ul></div>'
    if run.warnings:
        warnings = "".join(f"<li>{escape(warning)}</li>" for warning in run.warnings)
        yield f"<details><summary>Warnings about the input</summary><ul>{warnings}</ul></details>"
    yield from (f'<p class="quiet">{escape(note)}</p>' for note in notes(run))


def _style(record: Record) -> str:
    speedup = record["speedup"]
    if record["vendor"] or not speedup:
        return "vendor" if record["vendor"] else "alone"
    return "faster" if speedup > _EVEN else "slower" if speedup < 1 / _EVEN else "even"


def _plot(run: Run) -> Iterator[str]:
    points = [
        roofline.Point(
            record["flops"] / record["bytes"],
            record["flops"] / record["time_us"] * 1e6,
            record["total_us"],
            _style(record),
            f"{record['problem']}\n{record['solver']}: {record['count']:,} x {_time(record['time_us'])}",
            f"#row-{rank}",
        )
        for rank, record in enumerate(run.records, 1)
        if record["time_us"] and record["flops"] and record["bytes"]
    ]
    yield "<h2>Roofline</h2>"
    if not points:
        yield '<p class="quiet">No problem that does arithmetic was timed, so there is nothing to plot.</p>'
        return
    styles = {point.style for point in points}
    keys = "".join(f'<li class="{style}">{escape(text)}</li>' for style, text in _STYLES.items() if style in styles)
    yield f'<ul class="legend">{keys}</ul><div class="plot">{roofline.draw(points, run.peaks)}</div>'
    caption = "A mark's area shows its total time, and a click leads to its row."
    if run.peaks:
        caption += " The lines are the best rates measured on this device, in any GEMM, copy or problem."
    else:
        caption += " This device's peaks are unknown, so there is no roof."
    if left_out := len(run.timed) - len(points):
        caption += f" Not shown: {counted(left_out, 'problem')} without arithmetic."
    yield f'<p class="quiet">{caption}</p>'


def _below(text: str | None, style: str = "") -> str:
    """A long text is cut short on the page, so its title repeats it."""
    safe = escape(printable(text or ""))
    attributes = f' class="{style}"' * bool(style) + f' title="{safe}"' * (style == "long")
    return f"<small{attributes}>{safe}</small>" if safe else ""


def _problem(record: Record) -> str:
    failure = "" if record["verified"] else _below(record["reason"], "failed")
    return f"<code>{escape(record['problem'])}</code>{failure}" + _below(f"{record['file']}, line {record['line']}")


def _total(record: Record, whole_us: float) -> str:
    if not record["verified"]:
        return f'<b class="failed">{escape(record["outcome"])}</b>'
    return _time(record["total_us"]) + _below(f"{record['total_us'] / whole_us:.1%}")


def _own_time(record: Record) -> str:
    if not record["time_us"]:
        return ""
    return _time(record["time_us"]) + _below(f"\N{PLUS-MINUS SIGN}{record['noise_us'] / 2 / record['time_us']:.1%}")


def _solver(record: Record) -> str:
    if not record["solver"]:
        return ""
    name = f'<code title="{escape(record["config"])}">{escape(record["solver"])}</code>'
    return name + _below(record["source"] + ", PyTorch's kernel" * record["vendor"])


def _columns(run: Run) -> list[_Column]:
    whole = run.total_us
    columns = [
        _Column("Problem", "And where it was first seen", "problem", _problem, is_text=True),
        _Column("Total", "Count times Solvent's time, and its share", "total_us", lambda r: _total(r, whole)),
        _Column("Count", "Calls in the workload", "count", lambda r: f"{r['count']:,}"),
        _Column("Solvent", "One call, and its noise", "time_us", _own_time),
        _Column("PyTorch", "One call", "peer_us", lambda r: _time(r["peer_us"])),
        _Column(
            "Speed", "PyTorch's time over Solvent's", "speedup", lambda r: f"<b class={_style(r)}>{speed_text(r)}</b>"
        ),
        _Column("Roofline", "One call at the device's peak rates", "floor_us", lambda r: _time(r["floor_us"])),
        _Column(
            "Other device",
            "MIOpen's time and solver in the find-db",
            "recorded_us",
            lambda r: _time(r["recorded_us"]) + _below(r["recorded_solver"], "long"),
        ),
        _Column("Solver", "And how it was chosen", "solver", _solver, is_text=True),
    ]
    return [c for c in columns if c.key == "total_us" or any(record[c.key] is not None for record in run.records)]


def _table(run: Run) -> Iterator[str]:
    columns = _columns(run)
    yield '<div class="heading"><h2>Problems</h2><output class="quiet"></output>'
    yield '<input type="search" placeholder="Filter, such as: wrw fp16" aria-label="Filter" hidden></div>'
    yield '<div class="table"><table><thead><tr>'
    for column in columns:
        attributes = ' class="text"' * column.is_text + ' aria-sort="descending"' * (column.key == "total_us")
        yield f'<th scope="col"{attributes}><button title="{escape(column.meaning)}">{column.name}</button></th>'
    yield "</tr></thead><tbody>"
    # A failure must not hide below thousands of rows.
    for rank, record in sorted(enumerate(run.records, 1), key=lambda pair: pair[1]["verified"]):
        cells = []
        for column in columns:
            value = record[column.key]
            attributes = ' class="text"' if column.is_text else "" if value is None else f' data-value="{value}"'
            cells.append(f"<td{attributes}>{column.cell(record)}</td>")
        yield f'<tr id="row-{rank}">{"".join(cells)}</tr>'
    yield '</tbody></table></div><button id="all" hidden>Show all</button>'
