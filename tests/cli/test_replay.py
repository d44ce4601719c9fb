"""`solvent replay`, in real worker processes, and its reports."""

import csv
import gzip
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.helpers import DEVICE, PROBLEM, ROOT, python_command, solver

from solvent.cli import destinations
from solvent.cli.bench.baseline import Peaks
from solvent.cli.main import main
from solvent.cli.replay import command as replay
from solvent.cli.replay import measure as replay_measure
from solvent.cli.replay.html import html_page
from solvent.cli.replay.measure import Measurement, Replayer
from solvent.cli.replay.report import Run, csv_text, print_run, ranked_records
from solvent.core.db import database
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import Options, resolved
from solvent.core.registry import parse_problem
from solvent.core.solver import Config, Solution
from solvent.errors import SolventError
from solvent.miopen.logs.workload import RecordedTime, WorkloadItem

SOFTMAX = "softmax fwd fp32 x=4x8 dims=1"
HOSTILE = '=HYPERLINK("x")</title><img src=x onerror=alert(1)>[bold]\x1b[2J\udcff'
SOLVER = """
from support import rare_collection, flaky_solver
from support.flaky_solver import Fault, Flaky

Flaky.configs = lambda self, problem, device: [Fault({faults!r}[problem.w.shape[0]])]
Flaky.search_space = lambda self, problem, device: ()
from solvent.cli.bench import baseline
baseline._peak_rates = lambda *_: (1e12, 1e11)
"""


def layer(filters):
    return str(parse_problem(f"conv fwd fp32 x=2x3x6x6 w={filters}x3x3x3"))


def workload(folder, *lines):
    path = folder / "layers.txt"
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def measured(item, microseconds, baseline=None, name="conv.gemm.fwd"):
    trial = Trial(Solution(item.problem, solver(name), Config()), Outcome.VERIFIED, 0, microseconds / 1e6, 0.0)
    return Measurement(item, trial, "heuristic", "", microseconds / 1e8, baseline and baseline / 1e6, 1e-6)


def run_of(*measurements, sources=("a.log",), **more):
    records = ranked_records(measurements, {"device": "GPU"})
    return replace(Run(sources, {"device": "GPU"}, records, {"fp32": Peaks(1e12, 1e11)}, [], []), **more)


@pytest.fixture
def sample():
    items = [
        WorkloadItem(parse_problem(layer(filters)), count, "a.log", filters)
        for filters, count in ((1, 1), (2, 100), (3, 9))
    ]
    failure = Measurement(WorkloadItem(PROBLEM, 1, "a.log", 4), failure="it broke")
    vendor = measured(items[2], 20, 20, "conv.vendor.fwd")
    return run_of(failure, measured(items[0], 1000, 3000), measured(items[1], 30), vendor)


@pytest.fixture
def pretend(monkeypatch):
    """Each problem takes 10 us, without a worker. A problem with the given number of filters calls `action` first."""
    actions = {}

    def measure(self, item):
        actions.get(item.problem.w.shape[0], int)()
        return measured(item, 10, 20)

    monkeypatch.setattr(Replayer, "_measure", measure)
    return actions


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_a_workload_is_checked_timed_ranked_and_saved(tmp_path, capsys):
    huge = "conv fwd fp32 x=100000x1024x512x512 w=1024x1024x3x3"
    path = workload(tmp_path, SOFTMAX, *[PROBLEM] * 3, "conv -n two", huge)
    outputs = [tmp_path / name for name in ("run.jsonl.gz", "run.csv", "run.html")]
    assert main(["replay", str(path), "--json", *(f"--output={output}" for output in outputs)]) == 2
    out, err = capsys.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    assert {(r["problem"], r["count"], r["line"]) for r in rows} == {
        (str(PROBLEM), 3, 2),
        (str(parse_problem(SOFTMAX)), 1, 1),
    }
    assert rows[0]["total_us"] >= rows[1]["total_us"]
    for row in rows:
        assert (row["verified"], row["source"], row["vendor"]) == (True, "heuristic", False)
        assert row["total_us"] == pytest.approx(row["count"] * row["time_us"], abs=0.01)
        assert row["speedup"] == pytest.approx(row["peer_us"] / row["time_us"], abs=0.01)
        assert min(row["noise_us"], row["floor_us"]) >= 0
    assert "layers.txt, line 5: " in err
    assert re.search(r"layers.txt, line 6: checking 'conv fwd fp32 x=100000\S+ .* needs", err)
    assert not list(database.user_records())
    assert gzip.decompress(outputs[0].read_bytes()).decode() == out
    page = Page(outputs[2].read_text())
    assert len(page.all("circle")) == 2
    assert "1 problem not run: too large" in page.text
    assert main(["compare", str(outputs[0]), str(outputs[1])]) == 0
    assert "No regressions (2 same)" in capsys.readouterr().out


def test_find_is_recorded_and_then_used(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Replayer, "_peaks", lambda *_: None)
    (found,) = command("replay --json --find --no-pytorch", workload(tmp_path, PROBLEM))
    assert (found["verified"], found["source"], found["peer_us"]) == (True, "find", None)
    (record,) = database.user_records()
    assert (record.best.solver, record.best.config) == (found["solver"], found["config"])
    monkeypatch.setenv("SOLVENT_FIND_MODE", "hybrid")
    first, wanted = Replayer(DEVICE, resolved(Options()), None, False)._choices(PROBLEM)
    assert (first.source, wanted) == ("user-db", [])


def test_a_crash_costs_its_problem_and_ctrl_c_keeps_what_was_measured(flaky, tmp_path):
    variables = flaky("")
    (tmp_path / "sitecustomize.py").write_text(SOLVER.format(faults={4: "crash", 3: "fast", 2: "hang", 1: "fast"}))
    path, saved, log = workload(tmp_path, *map(layer, (1, 2, 3, 4))), tmp_path / "run.csv", Path(variables["FAULT_LOG"])
    words, environment = python_command("-m", "solvent", "replay", path, "-o", saved, "--no-pytorch", **variables)
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and "hang" in log.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130, err
    rows = list(csv.DictReader(saved.read_text().splitlines()))
    assert [(r["problem"], r["verified"], r["outcome"]) for r in rows] == [
        (layer(3), "true", "verified"),
        (layer(4), "false", "crashed"),
    ]
    assert f"line 4: '{layer(4)}' FAILED: conv.planted.fwd:fault=crash: its process died" in err
    assert re.search("2 problems not run.*interrupted", err)
    assert "1 of 2 problems verified, 1 FAILED" in out
    assert [record.problem for record in database.user_records()] == [layer(4)]


class Scripted:
    """A runner whose worker answers from lists."""

    def __init__(self, checks, rounds, answers):
        self.checks, self.rounds, self.answers = iter(checks), iter(rounds), answers

    def trial(self, solution, *_, **__):
        return Trial(solution, next(self.checks), reason="the check")

    def attempt(self, request, solution):
        seconds = next(self.rounds)
        return (
            Trial(solution, Outcome.UNCHECKED, 0, seconds) if seconds else Trial(solution, Outcome.HUNG, reason="hung")
        )

    def ask(self, request, *_, **__):
        if request not in self.answers:
            raise replay_measure.WorkerError("its process died")
        return self.answers[request]

    def close(self):
        pass


@pytest.fixture
def scripted(command, tmp_path, monkeypatch):
    def run(checks, rounds=(), status=0, **answers):
        monkeypatch.setattr(replay_measure, "WorkerRunner", lambda *_: Scripted(checks, rounds, answers))
        monkeypatch.setattr(replay_measure, "_ROUNDS_SECONDS", 1e9)
        return command("replay --json", workload(tmp_path, PROBLEM, PROBLEM), status=status)[0]

    return run


def test_the_time_is_the_median_of_rounds_and_the_noise_their_spread(scripted):
    row = scripted([Outcome.VERIFIED], [5e-6, 4e-6, 9e-6, 4e-6, 5e-6, 6e-6], pytorch=1e-5, peaks=[2e9, 1e12])
    assert [row[key] for key in ("time_us", "noise_us", "total_us", "speedup")] == [5, 5, 10, 2]
    assert row["floor_us"] == PROBLEM.flops / 2e3


@pytest.mark.parametrize("peaks", [[1e3, 1e15], [1e15, 1e3]])
@pytest.mark.parametrize("pytorch", [4e-6, 1e-5])
def test_no_time_lies_below_the_roofline_though_the_peaks_were_measured_too_low(scripted, peaks, pytorch):
    row = scripted([Outcome.VERIFIED], [5e-6] * 6, pytorch=pytorch, peaks=peaks)
    assert row["floor_us"] == min(row["time_us"], row["peer_us"])


def test_a_failure_of_pytorch_or_of_the_peaks_costs_only_that_figure(scripted):
    row = scripted([Outcome.VERIFIED], [5e-6] * 6)
    assert [row[key] for key in ("verified", "time_us", "peer_us", "floor_us")] == [True, 5, None, None]


def test_a_wrong_result_or_a_hang_has_no_time(scripted):
    hung = scripted([Outcome.VERIFIED], [5e-6, None], status=1)
    assert (hung["verified"], hung["time_us"], hung["reason"]) == (False, None, "while it was timed, hung")
    wrong = scripted([Outcome.WRONG], status=1)
    assert (wrong["verified"], wrong["outcome"], wrong["total_us"]) == (False, "wrong", None)


def test_a_problem_with_no_solver_fails_alone(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SOLVENT_CONV", "0")
    rows = command("replay --json", workload(tmp_path, layer(1), layer(2)), status=1)
    assert [(row["verified"], row["solver"]) for row in rows] == [(False, None)] * 2
    assert "no solver is left" in rows[0]["reason"]


def test_top_takes_the_heaviest_and_says_what_is_left(pretend, tmp_path, capsys):
    assert main(["replay", str(workload(tmp_path, layer(9), layer(1), layer(1), layer(2))), "--top", "2", "--csv"]) == 0
    out, err = capsys.readouterr()
    assert [row["problem"] for row in csv.DictReader(out.splitlines())] == [layer(1), layer(9)]
    assert re.search("1 problem not run.*outside --top 2", err)


def test_a_problem_that_would_use_up_the_budget_goes_last(pretend, command, tmp_path):
    pretend[64] = lambda: signal.raise_signal(signal.SIGALRM)
    path = workload(tmp_path, "conv fwd fp16 x=1x64x1024x1024 w=64x64x101x101 padding=50", layer(1))
    assert [row["problem"] for row in command("replay --json --budget 30", path, status=1)] == [layer(1)]


def gone():
    raise SolventError("a worker could not start")


@pytest.mark.parametrize(
    ("action", "status", "cause"),
    [
        (lambda: signal.raise_signal(signal.SIGALRM), 1, "the budget ran out"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "terminated"),
        (gone, 1, "the run failed"),
    ],
)
def test_a_run_that_is_cut_short_saves_what_it_has(pretend, tmp_path, capsys, action, status, cause):
    pretend[2], saved, handler = action, tmp_path / "run.jsonl", signal.getsignal(signal.SIGTERM)
    assert main(["replay", str(workload(tmp_path, *map(layer, (1, 2, 3)))), "-o", str(saved)]) == status
    assert json.loads(saved.read_text())["problem"] == layer(3)
    assert re.search(f"2 problems not run.*{cause}", capsys.readouterr().err)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_the_budget_ends_a_wait_and_an_empty_run_replaces_no_file(pretend, command, tmp_path):
    pretend[1], saved = lambda: time.sleep(1000), tmp_path / "run.jsonl"
    saved.write_text("earlier")
    assert command("replay --budget 0.05", workload(tmp_path, layer(1)), "-o", saved, status=1) == ""
    assert saved.read_text() == "earlier"


@pytest.mark.parametrize(
    ("bad", "count"),
    [
        (["conv -n two"] * 30, 30),
        ([f"conv -n x{i}" for i in range(300)], 300),
        (["solvent conv -n a; solvent conv -n b; solvent conv -n b"] * 12, 12),
    ],
)
def test_unusable_lines_and_files_are_counted(pretend, command, tmp_path, bad, count):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(layer(1).encode())[:-9])
    err = command("replay", workload(tmp_path, layer(1), *bad), tmp_path / "cut.gz", status=2)
    assert err.splitlines()[-2:] == [
        f"solvent: {count} lines of the input could not be used",
        "solvent: 1 file could not be used, or only in part",
    ]


def test_list_counts_and_needs_no_device(command, tmp_path, monkeypatch):
    path = workload(tmp_path, layer(1), layer(2), layer(1))
    expected = [{"problem": layer(1), "count": 2}, {"problem": layer(2), "count": 1}]
    assert command("replay --list --json --device cuda:99", path) == expected
    with path.open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert command("replay --list").splitlines() == [
            f"2  {layer(1)}",
            f"1  {layer(2)}",
            "2 distinct problems in 3 calls",
        ]


def test_closed_and_narrow_streams(pretend, tmp_path, monkeypatch):
    path, saved = workload(tmp_path, layer(1), "conv -n two").rename(tmp_path / "caf\xe9"), tmp_path / "run.csv"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["replay", str(path), "--csv"]) == 2
    (row,) = csv.DictReader(sys.stdout.buffer.getvalue().decode().splitlines())
    assert row["file"].endswith("caf\\xe9")
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["replay", str(path), "-o", str(saved)]) == 2
    assert layer(1) in saved.read_text()
    sys.stdout.close()
    sys.stderr.close()


def test_mistakes_come_before_any_work(command, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "Replayer", None)
    path = workload(tmp_path, PROBLEM).rename(tmp_path / "layers.csv")
    (tmp_path / "link.jsonl").symlink_to(path)
    (tmp_path / "folder.html").mkdir()
    for name, complaint in [
        ("layers.csv", "is an input"),
        ("link.jsonl", "is an input"),
        ("absent/run.html", "No such file"),
        ("folder.html", "is a folder"),
        ("x" * 300 + ".csv", "too long"),
        ("run.pdf", "must end in"),
    ]:
        assert complaint in command("replay", path, "-o", tmp_path / name, status=2)
    with path.open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert "is an input" in command("replay -o", path, status=2)
    assert "--json or --csv" in command("replay --json --csv", path, status=2)
    assert "budget must be" in command("replay --budget nan", path, status=2)
    assert "no problem to replay" in command("replay", workload(tmp_path, "# nothing"), status=2)
    assert path.read_text() == f"{PROBLEM}\n"


def test_a_report_whose_folder_has_gone_is_saved_elsewhere(pretend, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "reports"
    folder.mkdir()
    pretend[1] = folder.rmdir
    monkeypatch.setattr(destinations.tempfile, "tempdir", str(tmp_path))
    assert main(["replay", str(workload(tmp_path, layer(1))), "-o", str(folder / "run.jsonl")]) == 1
    rescue = re.search("saved as (.*) instead", capsys.readouterr().err)[1]
    assert json.loads(Path(rescue).read_text())["problem"] == layer(1)


def test_the_table_ranks_by_total_and_marks_the_vendor(sample, capsys, monkeypatch):
    print_run(sample)
    out = capsys.readouterr().out
    assert re.findall(r"w=(\d)x", out) == list("2134")
    assert re.search(r"\*1\.00x .* conv\.vendor\.fwd\*", out)
    assert "PyTorch: 3.18 ms for 2 of the problems; Solvent has 2.69x" in out
    assert "not Solvent's own. On the others, Solvent has 3.00x" in out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "100")
    print_run(sample)
    assert f"\n    {layer(2)}\n" in capsys.readouterr().out


def test_users_text_stays_text(capsys):
    item = WorkloadItem(PROBLEM, 1, HOSTILE, 1, RecordedTime(2e-6, HOSTILE, HOSTILE))
    run = run_of(measured(item, 10), Measurement(item, failure=HOSTILE), sources=replay._names([HOSTILE]))
    print_run(run)
    table, sheet, html = capsys.readouterr().out, csv_text(run.records), html_page(run)
    for text in (table, sheet, html):
        assert "[bold]\\x1b[2J\\udcff" in text
        assert b"\x1b" not in text.encode()
    assert "recorded on another device" in table
    cells = [cell for row in csv.reader(io.StringIO(sheet)) for cell in row if "HYPERLINK" in cell]
    assert [cell[:2] for cell in cells] == ["'="] * 7
    assert not Page(html).all("img")


def test_the_page_stands_alone_and_its_marks_lead_to_rows(sample):
    page = Page(html_page(sample))
    assert not [tag for tag, attributes in page.tags if "src" in attributes or tag == "link"]
    assert not re.search(r"https?:|url\(|@import", page.text)
    assert [row["id"] for row in page.all("tr")[1:]] == ["row-4", "row-1", "row-2", "row-3"]
    assert [link["href"] for link in page.all("a")] == ["#row-1", "#row-2", "#row-3"]
    marks = page.all("circle")
    assert [mark["class"] for mark in marks] == ["alone", "faster", "vendor"]
    assert float(marks[2]["cy"]) < float(marks[0]["cy"]) < float(marks[1]["cy"])  # the highest rate is on top
    assert "fp32: 1 TFLOP/s, 100 GB/s" in page.text


def test_the_page_does_without_peaks_and_without_times(sample):
    assert "there is no roof" in html_page(replace(sample, peaks={}, records=sample.records[:1]))
    assert "nothing to plot" in html_page(replace(sample, records=sample.records[-1:]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_sorts_and_filters_the_table(sample, tmp_path):
    (tmp_path / "report.html").write_text(html_page(sample))
    (tmp_path / "user.html").write_text("""<iframe src="report.html"></iframe><script>
        onload = () => {
            const page = frames[0].document, seen = [], filter = page.querySelector("input");
            const shown = () => [...page.querySelectorAll("tbody tr:not([hidden])")];
            const look = () => seen.push(shown().map(row => row.id[4]).join(""));
            for (const name of ["Solvent", "Solvent", "Problem"]) {
                [...page.querySelectorAll("button")].find(button => button.textContent == name).click();
                look();
            }
            filter.value = "GEMM fwd";
            filter.dispatchEvent(new Event("input"));
            look();
            document.title = seen.join(" ");
        }</script>""")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (
        not os.geteuid()
    )
    words = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "user.html").as_uri()]
    assert (
        "<title>2134 3124 2134 21</title>" in subprocess.run(words, capture_output=True, text=True, timeout=120).stdout
    )


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(Replayer, "_measure", lambda self, item: measured(item, 10))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall("^solvent ([^#\n]*)", (ROOT / "docs" / "replay.md").read_text(), re.M)
    assert {line.split()[0] for line in commands} == {"replay", "compare"}
    for line in commands:
        assert main(line.split()) == 0, line
