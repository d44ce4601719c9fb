"""The picture of speed-ups: a panel for each group, a line for each case, a mark for each problem."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from solvent.cli.bench.report import setup_text
from solvent.cli.layers import LAYOUTS
from solvent.errors import UsageError

Row = dict[str, Any]

_STYLE = {
    "font.size": 8,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "solvent",  # or the ids would be random
    "text.parse_math": False,
}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")  # these stay distinct for colour-blind readers
_MARKERS = "os^Dv<>PX*"
_CASE_INCHES, _PANEL_INCHES, _CHARACTER_INCHES = 0.2, 0.55, 0.07
_MAX_LABEL_LENGTH = 110
_LIMITS = {"cases": 1000, "panels": 100, "layouts": 8, "directions": 32, "devices and versions": 50}
_MIN_SPEEDUP = 0.001  # results are rounded to this


def draw(rows: Sequence[Row], kind: str) -> bytes:
    """The picture as SVG or PNG. Equal rows give equal bytes."""
    # The font's lack of a glyph only shifts an SVG's layout: the viewer draws its text.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", "Glyph")
        picture = io.BytesIO()
        _figure(rows).savefig(picture, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return picture.getvalue()


def _figure(rows: Sequence[Row]) -> Figure:
    panels: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        panels.setdefault(_panel_title(row), {}).setdefault(row["case"], []).append(row)
    layouts = [row["layout"] for row in rows]
    colours = dict(zip(dict.fromkeys([*LAYOUTS, *layouts]), itertools.cycle(_COLOURS)))
    colours = {layout: colour for layout, colour in colours.items() if layout in layouts}
    directions = dict.fromkeys(row["direction"] for row in rows)
    markers = dict(zip(directions, itertools.cycle(_MARKERS)))
    setups = [_printable(text) for text in dict.fromkeys(map(setup_text, rows)) if text]

    counts = [len(cases) for cases in panels.values()]
    sizes = sum(counts), len(panels), len(colours), len(markers), len(setups)
    for (things, most), size in zip(_LIMITS.items(), sizes, strict=True):
        if size > most:
            raise UsageError(f"one picture holds at most {most} {things}")

    width = 6.5 + _CHARACTER_INCHES * max(len(_printable(row["case"])) for row in rows)
    height = 1 + 0.17 * len(setups) + _CASE_INCHES * sum(counts) + _PANEL_INCHES * len(panels)
    figure = Figure((width, height), layout="constrained")
    figure.suptitle("\n".join(["Solvent's own solvers against PyTorch", *setups]), fontsize=9.5)
    speeds = [1, *filter(None, map(_speed, rows))]
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=counts)[:, 0]
    for axes, (title, cases) in zip(grid, panels.items(), strict=True):
        _scale(axes, min(speeds) / 1.25, max(speeds) * 1.25)
        _panel(axes, title, cases, colours, markers)
    grid[-1].set_xlabel("PyTorch's time over Solvent's: left of the line, Solvent is slower")

    keys = [Line2D([], [], color=colour, linewidth=5) for colour in colours.values()]
    keys += [Line2D([], [], color="0.3", marker=m, fillstyle="none", linestyle="none") for m in markers.values()]
    labels = [_printable(label.replace("_", " ")) for label in (*colours, *markers)]
    figure.legend(keys, labels, loc="outside lower center", ncols=min(len(keys), 8), frameon=False)
    return figure


def _scale(axes: Axes, low: float, high: float) -> None:
    axes.set_xscale("log")
    powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
    ticks = [2.0**power for power in powers if power % (1 + len(powers) // 10) == 0]
    if len(powers) < 4:
        ticks += [tick for tick in (0.35, 0.7, 0.85, 1.2, 1.5, 3) if low < tick < high]
    axes.set_xticks(ticks, [f"{tick:.3g}x" if tick < 1 else f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.axvspan(low, 1, color="0.95", linewidth=0, zorder=0)
    axes.axvline(1, color="black", linewidth=1)


def _panel(
    axes: Axes, title: str, cases: dict[str, list[Row]], colours: dict[str, str], markers: dict[str, str]
) -> None:
    placed = [(line, row) for line, rows in enumerate(cases.values()) for row in rows if _speed(row)]
    for (lane, (layout, colour)), (direction, marker) in itertools.product(enumerate(colours.items()), markers.items()):
        shift = ((lane + 0.5) / len(colours) - 0.5) * 0.7
        marks = [
            (_speed(r), line + shift) for line, r in placed if (r["layout"], r["direction"]) == (layout, direction)
        ]
        if marks:
            speeds, lines = zip(*marks, strict=True)
            axes.plot(speeds, lines, marker, color=colour, fillstyle="none", markersize=4.5, markeredgewidth=1.1)
    missing = {case: sum(not _speed(row) for row in rows) for case, rows in cases.items()}
    labels = [_printable(case) + f" ({count} without a result)" * bool(count) for case, count in missing.items()]
    axes.set_yticks(range(len(cases)), labels)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(color="0.88", linewidth=0.5)
    axes.set_axisbelow(True)
    losses = sum(row["speedup"] < 1 for _, row in placed)
    axes.set_title(f"{title}: slower in {losses} of {len(placed)}", loc="left", fontsize=9, fontweight="bold")


def _speed(row: Row) -> float | None:
    """The speed-up, or None if either side failed."""
    return None if row["speedup"] is None or row.get("verified") is False else max(row["speedup"], _MIN_SPEEDUP)


def _panel_title(row: Row) -> str:
    batch = [f"batch {row['batch']}"] if row.get("batch") else []
    return ", ".join(map(_printable, [row["group"], *row["problem"].split()[2:3], *batch]))


def _printable(text: str) -> str:
    """A label without control characters, which XML cannot hold."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 3] + "..."
