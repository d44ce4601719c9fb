"""`solvent plot`."""

import json
import sys
from xml.etree import ElementTree

import pytest

import solvent.cli.bench

ROW = {
    "group": "mine",
    "case": "first",
    "layout": "channels_last",
    "direction": "fwd",
    "problem": "conv fwd fp16 x=2x3x6x6 w=4x3x3x3",
    "speedup": 1.5,
    "device": "Some GPU",
    "torch": "2.11",
}


@pytest.fixture
def saved(tmp_path):
    def save(*changes):
        path = tmp_path / "results.jsonl"
        path.write_text("\n".join(c if isinstance(c, str) else json.dumps(ROW | c) for c in changes))
        return path

    return save


def test_the_picture_shows_losses_and_failures_keeps_text_and_repeats(command, saved, tmp_path):
    odd = r"<b> & $\frac$ 層"
    path = saved({}, {"speedup": 0.4, "direction": "wrw"}, {"case": odd + "\0", "speedup": None}, {"batch": 1}, "{}")
    for name in ("a.svg", "b.svg"):
        command("plot", path, "-o", tmp_path / name)
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    assert {element.text for element in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")} >= {
        "Some GPU, torch 2.11",
        "mine, fp16: slower in 1 of 2",
        "mine, fp16, batch 1: slower in 0 of 1",
        f"{odd}  (1 without a result)",
        *("0.5x", "1x", "channels last", "fwd", "wrw"),
    }
    command("plot", saved({}), "-o", tmp_path / "c.png")
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a table", "line 1: it is not a JSON object"),
        ("{}", "no timed cases"),
        ({"speedup": "fast"}, "line 1: its 'speedup'"),
        ({"speedup": float("nan")}, "impossible"),
        ({"group": None}, "its 'group'"),
        ({}, "cannot write"),
    ],
)
def test_bad_input_is_named(command, saved, tmp_path, line, message):
    assert message in command("plot", saved(line), "-o", tmp_path / "absent" / "speed.svg", status=2)


def test_without_matplotlib_the_error_names_the_extra(command, saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "solvent.cli.bench.speed_chart", raising=False)
    monkeypatch.delattr(solvent.cli.bench, "speed_chart", raising=False)
    assert "extra `plot`" in command("plot", saved({}), "-o", tmp_path / "speed.svg", status=2)
