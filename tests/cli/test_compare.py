"""`solvent compare`, on files as people save them."""

import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solvent.cli import saved_runs
from solvent.cli.main import main
from solvent.cli.replay.report import csv_text, json_lines
from solvent.errors import UsageError


def row(name, time=100.0, noise=1.0, **more):
    verified = time is not None
    found = {"problem": name, "count": 2, "time_us": time, "noise_us": noise, "verified": verified, "solver": "a.b.c"}
    return found | {"reason": None if verified else "3 elements are wrong", "device": "GPU"} | more


@pytest.fixture
def files(tmp_path):
    def write(*runs):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(runs))]
        for path, rows in zip(paths, runs, strict=True):
            path.write_text(json_lines(rows))
        return list(map(str, paths))

    return write


@pytest.mark.parametrize(
    ("before", "after", "flags", "change", "status"),
    [
        ([row("p")], [row("p", 111.9)], "", "same", 0),
        ([row("p")], [row("p", 112.1)], "", "slower", 1),
        ([row("p")], [row("p", 104)], "--threshold 1%", "slower", 1),
        ([row("p")], [row("p", 150, noise=45)], "", "same", 0),
        ([row("p"), row("p", 140), row("p", 105)], [row("p", 145)], "", "same", 0),
        ([row("p", noise=None), row("p", 900, None, solver="x.y.z")], [row("p", 145)], "", "slower", 1),
        ([row("p"), *[row("p", 140, solver="x.y.z")] * 2], [row("p", 145)], "", "same", 0),
        ([row("p")], [row("p", count=50)], "", "same", 0),
        ([row("p")], [row("p", 50)], "", "faster", 0),
        ([row("p")], [row("p", None)], "", "broken", 1),
        ([row("p")], [row("p"), row("p", None)], "", "broken", 1),
        ([], [row("p", None)], "", "broken", 1),
        ([row("p", None)], [row("p", None)], "", "still broken", 0),
        ([row("p", None)], [row("p")], "", "fixed", 0),
        ([row("p")], [row("p", None, verified=True)], "", "untimed", 0),
        ([], [row("p")], "", "new", 0),
        ([row("p")], [], "", "missing", 0),
        ([row("p")], [], "--strict", "missing", 1),
    ],
)
def test_each_kind_of_change(command, files, before, after, flags, change, status):
    paths = files([*before, row("q")], [*after, row("q")])
    found = {
        r["problem"]: (r["change"], r["regression"]) for r in command(f"compare --json {flags}", *paths, status=status)
    }
    assert found == {"p": (change, bool(status)), "q": ("same", False)}
    assert change in command(f"compare {flags}", *paths, status=status).splitlines()[-1]


def test_odd_counts_mixed_devices_and_cut_rows(command, files, tmp_path, capsys):
    assert main(["compare", *files([row("p"), row("p", 120, device="CPU")], [row("p", count=0.5)])]) == 0
    out, err = capsys.readouterr()
    assert ("110.0 us before, 100.0 us after" in out, "CPU and GPU and then GPU" in err) == (True, True)
    (tmp_path / "cut.csv").write_text(csv_text([row("q"), row("p", None)]).rpartition(",false")[0])
    assert "line 3: the row is cut short" in command("compare", *files([row("p")]), tmp_path / "cut.csv", status=2)


def test_no_time_of_a_noisy_run_counts_as_steady(command, files):
    steady, noisy = ([row("q", noise=noise), row("r", noise=noise)] for noise in (1, 40))
    before, quiet, busy = files([row("p"), *steady], [row("p", 150), *steady], [row("p", 150), *noisy])
    assert "1 regression" in command("compare", before, quiet, status=1)
    assert "No regressions" in command("compare", before, busy)


def test_the_listing_puts_the_costliest_regression_first_and_names_the_devices(files, capsys):
    before = [row(name) for name in ("steady", "rare", "common", "odd\x1b[2J")]
    after = [row("steady"), row("rare", 300), row("common", 150, count=99, solver="x.y.z"), row("odd\x1b[2J", None)]
    assert main(["compare", *files(before, [each | {"device": "Other"} for each in after])]) == 1
    out, err = capsys.readouterr()
    listed = [line.split() for line in out.splitlines() if "BROKEN" in line or "SLOWER" in line]
    assert [words[-1] for words in listed] == ["odd\\x1b[2J", "common", "rare"]
    for text in ("+50%", "a.b.c -> x.y.z", "3 elements are wrong", "3 regressions (1 broken, 2 slower, 1 same)"):
        assert text in out
    assert "steady" not in out
    assert "different devices, GPU and then Other" in err


ROWS = [row("p x=1", 1234.5, 12.345), row("q", None)]
SHEETS = {
    "own": csv_text(ROWS).encode(),
    "windows": csv_text(ROWS).replace("\n", "\r\n").replace("true", "TRUE").encode("utf-8-sig"),
    "unicode text": csv_text(ROWS).replace(",", "\t").encode("utf-16"),
    "joined": csv_text(ROWS).encode("utf-8-sig") * 2,
    "powershell": json_lines(ROWS).replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(json_lines([*ROWS, {"group": "a summary"}]).encode()),
    "formatted": b'Time_us,Problem,Verified,noise_us\n"1,234.50",p x=1,TRUE,1.2345E+01\n,q,FALSE\n,,,\n',
    "german": b"sep=;\nproblem;time_us;noise_us;verified;outcome\n"
    b"p x=1;1.234,5;12,345;WAHR;verified\nq;;;FALSCH;wrong\n",
    "french": 'problem,noise_us,time_us,verified\np x=1,"12,345","1\u202f234,5",true\nq,,,false\n'.encode(),
}


@pytest.mark.parametrize("name", SHEETS)
def test_results_are_read_however_they_were_saved(tmp_path, name):
    (tmp_path / "run").write_bytes(SHEETS[name])
    found = saved_runs.read(str(tmp_path / "run"))
    assert list(found) == ["p x=1", "q"]
    assert (found["p x=1"].time_us, found["p x=1"].noise_us, found["p x=1"].fault) == (1234.5, 12.345, None)
    assert found["q"].fault


def test_the_drivers_results_compare(command, files):
    results = command("conv -n 1 -c 1 -k 1 -H 4 -W 4 -F 1 -S 0 --json")
    slower = [result | {"time_us": 2 * result["time_us"]} for result in results]
    assert [r["ratio"] for r in command("compare --json", *files(results, slower), status=1)] == [2]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no results"),
        ("<!doctype html>", "neither JSON lines nor CSV"),
        (json.dumps(row("p")) + '\n{"problem": "q", "ti', "line 2: it is not a JSON object"),
        ('{"problem": "p", "count": 1}', "line 1: it lacks 'verified'"),
        (json.dumps(row("p", float("nan"))), "'time_us' must be a number"),
        ("problem,time_us,verified\n\np,###,true", "line 3: its 'time_us' must be a number"),
        ("problem,time_us,verified\np,1,maybe", "must be true or false"),
        (json.dumps(row("other")), "no problem in common"),
    ],
)
def test_bad_input_is_no_verdict(command, files, tmp_path, text, complaint):
    (tmp_path / "bad").write_text(text)
    assert complaint in command("compare", *files([row("p")]), tmp_path / "bad", status=2)


def test_bad_usage(command, files):
    (path,) = files([row("p")])
    assert "cannot read" in command("compare", path, f"{path}.absent", status=2)
    assert "percentage" in command("compare --threshold nan", path, path, status=2)
    assert "standard input" in command("compare - -", status=2)


@settings(max_examples=80)
@given(st.sampled_from(list(SHEETS.values())), st.integers(0, 250), st.integers(0, 5), st.binary(max_size=4))
def test_a_damaged_file_gives_results_or_a_message(sheet, start, length, patch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run").write_bytes(sheet[:start] + patch + sheet[start + length :])
        try:
            answer = saved_runs.read(f"{folder}/run")
        except UsageError as error:
            answer = str(error)
    assert folder in answer if isinstance(answer, str) else all(problem.isprintable() for problem in answer)


@pytest.mark.parametrize("total", ["Total;300;;", "Summe der Zeiten;300;;", "Grand total;300", ";300;;", "Sum;300;2;"])
def test_a_sheet_with_a_title_and_a_total(tmp_path, total):
    rows = "Results, of Monday;;;", ";;;", "Problem;time_us;verified;solver", "p;100;TRUE;a", "q;200;TRUE;a", total
    (path := tmp_path / "sheet.csv").write_text("\n".join(rows))
    assert {name: each.time_us for name, each in saved_runs.read(str(path)).items()} == {"p": 100, "q": 200}


def test_only_known_columns_of_a_wide_table_are_kept():
    lines = "problem,time_us,verified" + "".join(f",c{place}" for place in range(100)), "p,1,true"
    assert list(saved_runs._rows(lines, "wide")) == [(2, {"problem": "p", "time_us": 1, "verified": True})]
