"""Whatever a file holds, its reader gives a short message in plain text, and holds a bounded part of it."""

import gzip
import json
import logging
import tracemalloc

import pytest
from support.helpers import PROBLEM

import solvent
from solvent.cli.bench import plot
from solvent.cli.main import main
from solvent.core import text_files
from solvent.miopen.logs import workload

ESCAPES = "\x1b]0;title\x07\x1b[2J[/bold]\ud800\u202e"
ROW = {"group": "g", "case": "c", "layout": "channels_last", "direction": "fwd", "problem": str(PROBLEM), "speedup": 1}
WORKAROUND = '[[workaround]]\nname = "a"\nreason = "b"\nsolvers = ["conv.gemm.fwd"]\n'


def assert_plain(text, longest=2500):
    assert 0 < len(text) < longest
    assert text.replace("\n", "").isprintable()


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "file.gz").write_bytes(gzip.compress(text.encode(), 1))
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 5000,
        "a = " + "{b = " * 5000,
        "a = " + "9" * 5000,
        "a." * 5000 + "a = 1",
        '"a" . ' * 5000 + "a = 1",
        "k" * 100_000 + " = 1",
        WORKAROUND + "k" * 100_000 + " = 1",
        WORKAROUND.replace("conv.gemm", "\\u001b[2J" * 20_000),
        "#\n" * 2**21 + "#",
    ],
    ids=lambda text: ascii(text[:8] + text[-12:]),
)
def test_a_bad_settings_file(text, saved, command, monkeypatch):
    monkeypatch.setenv("SOLVENT_SETTINGS", str(saved(text)))
    assert_plain(command("solvers conv", status=2), 1000)
    with pytest.raises(solvent.SolventError) as caught:
        solvent.solutions(str(PROBLEM))
    assert_plain(str(caught.value), 1000)


def test_a_workarounds_reason_is_printed_as_text(saved, command, monkeypatch):
    monkeypatch.setenv("SOLVENT_SETTINGS", str(saved(WORKAROUND.replace('"b"', '"\\u001b[2J[/bold]"'))))
    assert "\\x1b[2J[/bold]" in command("solvers conv -F 1")


@pytest.mark.parametrize("field", ["format", "problem", "solver", "config"])
@pytest.mark.parametrize("value", [ESCAPES, "x" * 10**6, 10**4000, [[]]], ids=["escapes", "long", "number", "list"])
def test_a_bad_saved_solution(field, value, saved):
    data = {"format": 1, "problem": str(PROBLEM), "solver": "conv.gemm.fwd", "config": "none"} | {field: value}
    with pytest.raises(solvent.SolventError) as caught:
        solvent.Solution.load(saved(json.dumps(data)))
    assert_plain(str(caught.value))


@pytest.mark.parametrize("words", ["replay --list", "tune", "verify", "db import", "plot -o a.svg", "compare -"])
def test_a_files_name_is_printed_as_text(words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    name, *rest = words.split()
    assert main([name, *rest[: name == "db"], "\x1b[2J\udc80", *rest[name == "db" :]]) == 2
    assert_plain(capsys.readouterr().err)


@pytest.mark.parametrize("name", ["replay", "tune", "verify"])
def test_thousands_of_problems_that_are_too_large_get_few_complaints(name, saved, command):
    lines = (f"activation fwd fp32 x=2x{10**15 + i} function=relu\n" for i in range(2000))
    assert command(name, saved("".join(lines)), status=2).count("\n") < 310


def test_long_words_in_a_log_are_not_kept(saved):
    path = saved("".join(f'{{"problem": "{"a" * 10**6}{i}"}}\n' for i in range(8)))
    tracemalloc.start()
    workload.read([str(path)], lambda _: None)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10**6


def test_a_find_db_time_that_overflows_is_left_out(saved):
    key = "3-6-6-3x3-4-4-4-2-0x0-1x1-1x1-0-NCHW-FP32-F"
    (item,) = workload.read([str(saved(f"{key}=Gemm:1e308,0,miopenConvolutionFwdAlgoGEMM\n"))], lambda _: None)
    assert item.recorded is None


def test_a_run_that_expands_beyond_the_limit_is_refused(saved, command, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_KEPT_LINES", 1000)
    path = saved("problem,verified,time_us\n" + "a=1,true,1\n" * 1000)
    assert "more than 1,000 lines" in command("compare", path, path, status=2)


@pytest.mark.parametrize("field", ["group", "case", "layout", "direction", "batch", "device"])
def test_a_picture_holds_a_bounded_number_of_everything(field, saved, command, tmp_path):
    rows = (ROW | {field: i if field == "batch" else str(i)} for i in range(1, 1002))
    path = saved("".join(f"{json.dumps(row)}\n" for row in rows))
    assert "one picture holds at most" in command("plot -o", tmp_path / "a.svg", path, status=2)


def test_a_picture_holds_a_bounded_number_of_results(saved, command, tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "_MAX_ROWS", 10)
    path = saved(f"{json.dumps(ROW)}\n" * 11 + "not read")
    assert "at most 10 results" in command("plot -o", tmp_path / "a.svg", path, status=2)


def test_what_is_logged_is_plain_text(caplog):
    logging.getLogger("solvent").warning("a stored solution is skipped: %s", ESCAPES * 10_000)
    assert_plain(caplog.messages[0])
