"""`solvent verify`, in real worker processes."""

import json
import time

import pytest
from support.helpers import DEVICE, PROBLEM, run_python

from solvent.cli import layers
from solvent.cli.main import main
from solvent.core.db import database
from solvent.core.heuristics.candidates import candidates
from solvent.core.options import Options
from solvent.core.registry import parse_problem

SOLVER = """
from support import rare_collection, flaky_solver
from support.flaky_solver import Fault, Flaky

Flaky.configs = lambda self, problem, device: [Fault(m) for m in {faults!r}.get(problem.w.shape[0], ["fast"])]
Flaky.search_space = lambda self, problem, device: ()
build = Flaky.build
Flaky.build = lambda *arguments: 1 / 0 if arguments[3].fault == "broken" else build(*arguments)
"""


@pytest.fixture
def verify(flaky, tmp_path):
    """Runs the command on forward problems with these numbers of filters, each with its own configs."""

    def run(faults, *flags):
        (tmp_path / "sitecustomize.py").write_text(SOLVER.format(faults=faults))
        lines = [f"conv fwd fp32 x=2x3x6x6 w={filters}x3x3x3" for filters in faults]
        result = run_python("-m", "solvent", "verify", *lines, "--direction", "fwd", "--json", *flags, **flaky(""))
        rows = [json.loads(line) for line in result.stdout.splitlines()]
        seen = [(parse_problem(r["problem"]).w.shape[0], r["mode"], r["config"], r["verified"]) for r in rows]
        return result, sorted(seen, key=lambda row: row[0])

    return run


def test_every_layer_is_checked_in_each_type_and_direction_and_nothing_is_recorded(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SOLVENT_CONV_VENDOR", "1")
    monkeypatch.setenv("SOLVENT_FIND_MODE", "normal")
    path = tmp_path / "layers.txt"
    path.write_text(f"{PROBLEM}\nconvfp16 -n 64 -c 3 -H 6 -W 6 -k 4 -F 4\n")
    results = command("verify --json --batch 3 --jobs 2", path, "--dtype", "fp32", "fp64")
    problems = [
        parse_problem(f"conv {direction} {dtype} x=3x3x6x6 w=4x3x3x3")
        for direction in ("fwd", "bwd", "wrw")
        for dtype in ("fp32", "fp64")
    ]
    own = [s for p in problems for s in candidates(p, DEVICE, Options()) if s.solver.family != "vendor"]
    assert sorted((r["problem"], r["solver"], r["config"]) for r in results if r["mode"] == "find") == sorted(
        (str(s.problem), s.solver.id, str(s.config)) for s in own
    )
    assert sorted(r["problem"] for r in results if r["mode"] == "immediate") == sorted(map(str, problems))
    assert all(r["verified"] and r["time_us"] is None and "vendor" not in r["solver"] for r in results)
    assert not list(database.user_records())


def test_a_crash_costs_one_candidate_and_is_named(verify):
    result, seen = verify({1: ["fast", "crash"], 2: ["fast"]})
    assert seen == [
        (1, "find", "fault=fast", True),
        (1, "find", "fault=crash", False),
        (1, "immediate", "fault=fast", True),
        (2, "find", "fault=fast", True),
        (2, "immediate", "fault=fast", True),
    ]
    assert result.returncode == 1
    assert "w=1x3x3x3 y=2x1x4x4' FAILED in find mode: conv.planted.fwd:fault=crash: its process died" in result.stderr
    assert "1 of 2 problems verified, 1 FAILED" in result.stderr


def test_immediate_mode_fails_on_a_wrong_result_and_on_a_fallback(verify):
    result, seen = verify({1: ["broken", "fast"], 2: ["wrong", "fast"]}, "--mode", "immediate")
    assert seen == [
        (1, "immediate", None, False),
        (1, "immediate", "fault=fast", True),
        (2, "immediate", "fault=wrong", False),
    ]
    assert result.returncode == 1
    assert "the call passed over conv.planted.fwd (fault=broken)" in result.stderr


def test_the_budget_ends_the_run_and_a_bad_line_is_reported(tmp_path, capsys):
    path = tmp_path / "layers.txt"
    path.write_text(f"{PROBLEM}\n")
    start = time.monotonic()
    assert main(["verify", str(path), "--budget", "0.3"]) == 1
    assert time.monotonic() - start < 20
    assert "0 of 3 problems verified, 3 left" in capsys.readouterr().out
    path.write_text(f"{PROBLEM}\nconv -n two\n")
    assert main(["verify", str(path), "--budget", "0.001"]) == 2
    assert "layers.txt, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "changes", "expected"),
    [
        (
            "conv fwd tf32 x=8x4x6x6 w=8x4x3x3 bias=8",
            (2, "fp16", "channels_last"),
            "conv fwd fp16 x=2x4x6x6:cl w=8x4x3x3:cl bias=8",
        ),
        (
            "conv bwd fp16 x=8x4x6:1x48x8 w=8x4x3@2",
            (2, "tf32", None),
            "conv bwd tf32 x=2x4x6:1x12x2 w=8x4x3@4 y=2x8x4:cl",
        ),
        ("conv bias fp16 y=8x4x6:0x1x0", (3, None, None), "conv bias fp16 y=3x4x6:0x1x0"),
        (
            "batch_norm bwd fp16 x=8x4x6 scale=fp16 running=fp32",
            (2, "fp64", "channels_last"),
            "batch_norm bwd fp64 x=2x4x6:cl scale=fp64 running=fp64",
        ),
        ("batch_norm fwd fp32 x=8x4x6 scale=fp32", (8, "bf16", None), "batch_norm fwd bf16 x=8x4x6 scale=fp32"),
        ("fold fold fp32 x=8x4x6 kernel=3", (1, "fp16", "channels_last"), "fold fold fp16 x=1x4x6 kernel=3"),
    ],
)
def test_a_layer_takes_another_batch_type_and_layout(line, changes, expected):
    assert layers.varied(parse_problem(line), *changes) == parse_problem(expected)


def test_a_view_or_a_bias_does_not_keep_a_layer_from_its_other_directions():
    assert list(
        map(str, layers.all_directions(parse_problem("conv fwd fp32 x=2x4x6:0x1x0 w=8x4x3 y=2x8x4 bias=8")))
    ) == [
        "conv fwd fp32 x=2x4x6:0x1x0 w=8x4x3 y=2x8x4 bias=8",
        "conv bwd fp32 x=2x4x6 w=8x4x3 y=2x8x4",
        "conv wrw fp32 x=2x4x6:0x1x0 w=8x4x3 y=2x8x4",
    ]


def test_a_fused_layers_other_directions_are_plain():
    fused = parse_problem("conv fwd fp32 x=2x4x8x8 w=6x4x3x3 bias=6 residual=2x6x6x6 activation=relu scaled")
    plain = [parse_problem(f"conv {direction} fp32 x=2x4x8x8 w=6x4x3x3") for direction in ("bwd", "wrw")]
    assert layers.all_directions(fused) == [fused, *plain]


def test_an_unknown_flag_is_not_taken_for_a_file(command):
    assert "unknown flag --bogus" in command("verify", PROBLEM, "--bogus", status=2)
