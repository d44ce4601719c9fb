"""The `solvent` command."""

import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import DEVICE, H100, ROOT, Planted, listed_lines, run_python, solver

from solvent.cli.bench import command as bench
from solvent.cli.bench.baseline import roofline_seconds
from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.miopen.driver.bases import BASES
from solvent.miopen.driver.flags import Values

SMALL = "-n 2 -c 4 -H 8 -W 6 -k 6"
RESULT_KEYS = {"problem", "solver", "config", "time_us", "workspace_bytes", "verified", "error", "source"}


def problems(line):
    name, *words = line.split()
    return [str(job.problem) for job in BASES[name].jobs(Values(BASES[name].flags, words))]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("conv -F 1", "fwd fp32 x=100x3x32x32 w=32x3x3x3"),
        (f"convfp16 {SMALL} -y 1 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3 -g 2 -F 4",
         "wrw fp16 x=2x4x8x6 w=6x2x1x2 padding=1x0 stride=2x1 dilation=1x3 groups=2"),
        (f"convbfp16 {SMALL} --batchsize 5 -n 7 --forw 2 --conv_stride_d 0 --dilation_d 0",
         "bwd bf16 x=7x4x8x6 w=6x4x3x3"),
        (f"conv {SMALL} -F 1 --out_layout nhwc -M 0 -b 1", "fwd tf32 x=2x4x8x6 w=6x4x3x3 y=2x6x6x4:cl bias=6"),
        (f"conv {SMALL} -F 1 -I CHWN -f NHWC", "fwd fp32 x=2x4x8x6:1x96x12x2 w=6x4x3x3:cl y=2x6x6x4"),
        (f"conv {SMALL} -F 1 -_ 3 -! 5 -@ 2 -$ 1 -# 2 -^ 1 -I NDHWC -O NDHWC",
         "fwd fp32 x=2x4x5x8x6:cl w=6x4x2x3x3 padding=1x0x0 stride=2x1x1"),
        (f"conv {SMALL} -F 1 -m trans -u 2 -v 2 -Y 1 -g 2 -I NHWC",
         "bwd fp32 x=2x6x18x13 w=4x3x3x3 y=2x4x8x6:cl stride=2 groups=2"),
        ("conv -F 1 -n 1 -H 224 -W 7 -u 2 -p 9 -z same", "fwd fp32 x=1x3x224x7 w=32x3x3x3 stride=2x1 padding=0x1"),
        (f"conv {SMALL} -F 1 -p 2 -z valid", "fwd fp32 x=2x4x8x6 w=6x4x3x3"),
    ],
)  # fmt: skip
def test_flags_mean_what_they_do_in_miopen(line, expected):
    assert problems(line) == [str(parse_problem(f"conv {expected}"))]


def test_the_lines_that_scripts_look_for(command):
    out = command(f"convfp16 {SMALL} -y 3 -x 2 -t 1 -w 1 -b 1 -i 2")
    assert out.startswith("MIOpenDriver convfp16 -n 2")
    for name in ("Forward", "Backward Data", "Backward Weights"):
        assert re.search(rf"^MIOpen {name} Conv\. Algorithm: [05], Solution: \d+/conv\.", out, re.M)
        assert re.search(rf"^GPU Kernel Time {name} Conv\. Elapsed: \d+\.\d{{6}} ms \(average\)$", out, re.M)
        assert re.search(rf"^Wall-clock Time {name} Conv\. Elapsed: ", out, re.M)
    assert out.count("stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs") == 3
    assert "stats: fwd-conv3x2u1, 2, 4, 6, 5, 3, 2, 6, 17280, 1068, 720, " in out
    assert "stats: bwdd-conv3x2u1, 2, 4, 3, 2, 6, 6, 5, 17280, " in out
    assert "stats: bwdw-conv3x2u1, 2, 4, 6, 5, 3, 2, 6, 17280, " in out
    verdicts = re.findall(r"^(.*) Verifies OK on [CG]PU reference \((\S+) < (\S+)\)$", out, re.M)
    backward = [f"Backward Convolution {name}" for name in ("Data", "Weights", "Bias")]
    assert [name for name, _, _ in verdicts] == ["Forward Convolution", *backward]
    assert all(0 < float(error) < float(tolerance) < 2e-3 for _, error, tolerance in verdicts)


def test_json_has_one_verified_result_for_each_direction(command):
    records = command(f"conv {SMALL} --json -t 1 --device cpu")
    assert [record["problem"] for record in records] == problems(f"conv {SMALL}")
    for record in records:
        assert record.keys() >= RESULT_KEYS
        assert (record["verified"], record["source"]) == (True, "find")
        assert record["time_us"] > 0


def test_all_runs_the_solvers_that_apply(command, monkeypatch):
    monkeypatch.setenv("SOLVENT_VENDOR", "1")
    monkeypatch.setenv("SOLVENT_CONV_GEMM_BWD", "0")
    line = f"conv {SMALL} -y 1 -x 1 --json"
    listed = command(f"solvers {line}")
    assert all(record["applicable"] == (record["reason"] is None) for record in listed)
    assert {"solver": "conv.gemm.bwd", "reason": "switched off by SOLVENT_CONV_GEMM_BWD=0"}.items() <= next(
        record for record in listed if record["solver"] == "conv.gemm.bwd"
    ).items()
    ran = command(f"{line} --all")
    assert sorted(r["solver"] for r in ran) == sorted(r["solver"] for r in listed if r["applicable"])
    assert all(record["verified"] for record in ran)


def test_immediate_mode(command, monkeypatch):
    out = command(f"conv {SMALL} -F 1 -S 0")
    number = re.search(r"- id: (\d+) algo: 0, .* name: conv\.gemm\.fwd", out)[1]
    for choice in (number, "conv.gemm.fwd", "conv.gemm"):
        (record,) = command(f"conv {SMALL} -F 1 -S {choice} --json")
        assert (record["solver"], record["source"], record["verified"]) == ("conv.gemm.fwd", "heuristic", True)
    assert command(f"conv {SMALL} -F 1 -S 85 -V 0 --json")[0]["verified"] is None
    monkeypatch.setenv("SOLVENT_FIND_MODE", "fast")
    assert command(f"conv {SMALL} -F 1 --json")[0]["source"] == "heuristic"


def test_a_wrong_result_exits_with_1(command, plant):
    plant(Planted(lambda run, inputs, outputs, workspace, calls: outputs[0].zero_()))
    assert "FAILED" not in command(f"conv {SMALL} -F 1")  # the winner is right
    assert "FAILED" not in command(f"conv {SMALL} -F 1 -S 0")  # and the fault is remembered
    for flags in ("--all", "-S conv.planted", "-S conv.planted.fwd:default"):
        out = command(f"conv {SMALL} -F 1 {flags}", status=1)
        assert re.search(r"^Forward Convolution FAILED: 1 > 0 \(conv\.planted\.fwd", out, re.M)
    command("db clear")
    assert command(f"conv {SMALL} -F 1 -n 3 -S 0 --json", status=1)[0]["verified"] is False


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a command is needed"),
        ("convbf16", "the nearest is convbfp16"),
        ("conv --batchsze 2", "--batchsize"),
        ("conv --batchsize=2", "--batchsize VALUE"),
        ("conv -n", "-n needs a value"),
        ("conv -n two", "-n/--batchsize must be an integer"),
        ("conv -n 0", "-n/--batchsize must be at least 1"),
        ("conv -u 0", "-u/--conv_stride_h"),
        ("conv -g 2", "-g/--group_count"),
        ("conv -F 8", "-F/--forw"),
        ("conv -y 40", "Kernel size"),
        ("conv -m fft", "-m/--mode"),
        ("conv -I NDHWC", "-I/--in_layout"),
        ("conv -m trans -Y 1", "output padding"),
        ("conv -U fp8", "not supported"),
        ("conv -S conv.gemm.fw", "the nearest is conv.gemm.fwd"),
        ("conv -S conv.gemm.fwd -F 2", "solves fwd problems"),
        ("conv --device tpu", "--device"),
        ("conv --device cuda:99", "not available"),
        ("conv -n 1000000 -H 1000 -W 1000", "needs"),
        ("conv -n 99999999999 -H 99999999999", "2^48"),
        ("find conv fwd fp16 x=1x2x3", "lacks w="),
        ("find conv sideways fp16 x=1x2x3 w=1x2x1", "direction"),
        ("bench resnet5", "unknown group"),
        ("bench --case nothing", "matches no case"),
        ("bench --batch 0", "--batch: must be a positive"),
        ("bench --direction up", "these have fwd, wrw, bwd"),
        ("bench --file absent.txt", "cannot read absent.txt"),
        ("verify", "no problem to verify"),
        ("verify absent.txt", "cannot read absent.txt"),
        ("verify conv --jobs many", "--jobs: must be a positive"),
        ("verify conv -n 2 --budget nan", "budget must be"),
        ("verify conv -n 2 --dtype int8", "invalid choice"),
        ("verify conv -n 2 --batch 99999999999999", "beyond the limit"),
        ("plot results.jsonl -o speed.gif", ".svg or .png"),
    ],
)
def test_a_mistake_exits_with_2_and_names_the_cause(command, line, message):
    assert message in command(line, status=2)


@pytest.mark.parametrize(
    ("name", "value"), [("SOLVENT_CONV", "0"), ("SOLVENT_VENDOR", "2"), ("SOLVENT_FIND_MODE", "x")]
)
def test_an_unusable_setting_exits_with_2(command, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert name in command(f"conv {SMALL}", status=2)


@pytest.mark.parametrize("line", ["--help", "conv -h", "conv -n 2 -?", "solvers conv --help", "find -h", "bench -h"])
def test_help(command, line):
    assert command(line).startswith("usage: solvent")


@pytest.mark.parametrize(
    "line",
    [
        "conv bwd tf32 x=2x4x8x6:cl w=6x2x3x3@4 y=2x6x3x2:1x2x12x0 stride=2 groups=2 bias=4 deterministic",
        "batch_norm bwd fp16 x=2x4x8:cl residual=2x4x8:1x2x0@2 out=first bias=fp32 activation=elu:0.5 skip=dx saved",
        "fold fold bf16 x=2x3x6x6 columns=2x12x9:108x1x12 kernel=2 stride=2x2",
    ],
)
@given(data=st.data())
def test_a_damaged_problem_line_parses_or_is_a_usage_error(line, data):
    start = data.draw(st.integers(0, len(line)))
    line = line[:start] + data.draw(st.text("0123x:@= -cl", max_size=3)) + line[start + data.draw(st.integers(0, 9)) :]
    try:
        problem = parse_problem(line)
    except UsageError:
        return
    assert parse_problem(str(problem)) == problem


def test_find_ranks_solvers_beside_pytorch(command):
    out = command("find", "conv fwd fp32 x=2x4x8x8 w=4x4x1x1")
    assert re.search(r"solver +time +rate +workspace +verified +vs PyTorch", out)
    assert re.search(r"conv\.gemm\.1x1_fwd +[\d.,]+ us +[\d.]+ GFLOP/s +0 B +yes +[\d.]+x", out)


def test_bench_sets_own_solvers_beside_the_baseline_and_the_roofline(command, monkeypatch):
    layers = [{"name": f"n{n}", "problem": f"x={n}x4x8x8{{}} w=4x4x3x3{{}}", "count": n} for n in (1, 3)]
    group = {"primitive": "conv", "dtype": "fp32", "directions": ["fwd"], "weighted": True, "cases": layers}
    monkeypatch.setattr(bench, "suite", lambda: {"tiny": group})
    monkeypatch.setenv("SOLVENT_CONV_VENDOR", "1")
    *rows, last, first, best = command("bench tiny --json")
    assert [total["layout"] for total in (last, first, best)] == ["channels_last", "channels_first", "best"]
    assert all(row["verified"] and "vendor" not in row["solver"] and row["floor_us"] < row["peer_us"] for row in rows)
    own, baseline = (rows[0][key] + 3 * rows[1][key] for key in ("time_us", "peer_us"))
    assert last["speedup"] == pytest.approx(baseline / own, abs=2e-3)
    assert "worst case" in command("bench tiny --heuristic")


def test_bench_takes_another_batch_and_some_directions(command):
    usual = command("bench all --list").splitlines()
    assert usual == [str(case.problem) for name in bench.suite() for case in bench.cases(name, bench.LAYOUTS)]
    assert command("bench resnet50 --batch 1 --direction fwd --list").splitlines() == [
        str(parse_problem(line.replace("x=128x", "x=1x").replace("y=128x", "y=1x")))
        for line in command("bench resnet50 --list").splitlines()
        if " fwd " in line
    ]


def test_bench_takes_a_file_and_plot_draws_its_output(command, tmp_path):
    path = tmp_path / "layers.txt"
    path.write_text("convfp16 -n 2 -c 4 -H 8 -W 8 -k 4\nconv fwd fp64 x=2x4x9x9:cl w=8x4x1x1\n")
    results = command("bench --json --heuristic --dtype fp32 --batch 3 --direction fwd --file", path)
    *rows, last, first, _ = results
    assert [(row["layout"], row["case"]) for row in rows] == [
        (layout, f"fp32 {case}") for layout in bench.LAYOUTS for case in ("x=3x4x8x8 w=4x4x3x3", "x=3x4x9x9 w=8x4x1x1")
    ]
    assert [":cl" in row["problem"] for row in rows] == [True, True, False, False]
    assert last["speedup"] == pytest.approx((rows[0]["speedup"] * rows[1]["speedup"]) ** 0.5, abs=5e-3)
    assert (first["directions"], first["batch"], first["torch"]) == ("fwd", 3, torch.__version__)
    path.write_text("\n".join(map(json.dumps, results)))
    command("plot", path, "-o", tmp_path / "speed.svg")
    assert f"torch {torch.__version__}" in (tmp_path / "speed.svg").read_text()
    path.write_text("conv -n 2\nconv -n two\n")
    assert "layers.txt, line 2" in command("bench --file", path, status=2)


@pytest.mark.parametrize("line", listed_lines(ROOT / "tests" / "data" / "driver.txt"))
def test_regression_lines(command, line):
    results = command(f"{line} --all --json -i 1")
    assert results
    assert all(result["verified"] for result in results)


def test_the_lines_that_scripts_look_for_in_batch_norm_and_fold(command):
    out = command("bnormfp16 -m 1 -n 4 -b 1 -s 1 -t 1")
    assert re.search(r"^GPU Kernel Min Time Backwards Batch Normalization Elapsed: [\d.]+ ms$", out, re.M)
    assert re.findall(r"verification passed on (\w+) \(", out) == ["dx", "dscale", "dbias"]
    assert out.endswith("Backwards Prop Batch Norm Verifies on CPU and GPU.\n")
    out = command("unfold -F 0 -t 1")
    assert re.findall(r"GPU Kernel Time Unfold (\w+) Elapsed", out) == ["Forward", "Backward"]
    assert re.findall(r"(\w+) Unfold Verifies OK", out) == ["Forward", "Backward"]


@pytest.mark.parametrize("damage", [1.001, float("nan")])
@pytest.mark.parametrize(
    "name", ["y", "saved_mean", "saved_invstd", "running_mean", "running_var", "dx", "dscale", "dbias"]
)
def test_only_the_output_that_is_wrong_fails(command, plant, name, damage):
    direction = "bwd" if name.startswith("d") else "fwd"

    class Spoiled(type(solver(f"batch_norm.passes.{direction}"))):
        def plan(self, problem, device, config):
            plan = super().plan(problem, device, config)

            def run(inputs, outputs, workspace):
                plan.run(inputs, outputs, workspace)
                names = [*problem.named_inputs, *problem.scalars, *problem.named_outputs]
                [*inputs, *outputs][names.index(name)].mul_(damage)

            return replace(plan, run=run)

    spoiled = plant(Spoiled(f"batch_norm.planted.{direction}", direction))
    line = f"bnorm -m 1 -n 4 -s 1 -r 1 -b {int(direction == 'bwd')} -S {spoiled}"
    out = command(line, status=1)
    assert [re.search(r"FAILED on (\w+)", line)[1] for line in out.splitlines() if "FAILED" in line] == [name]
    assert out.count("verification passed") == (2 if direction == "bwd" else 4)
    (result,) = command(f"{line} --json", status=1)
    assert [output for output, verdict in result["outputs"].items() if not verdict["verified"]] == [name]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bnorm -F 3", "-F/--forw"),
        ("bnorm -A 2", "must be 1"),
        ("bnorm -f 6", "power"),
        ("bnorm -f power", "cannot be fused"),
        ("bnorm -f rellu", "'relu'"),
        ("bnorm -f 8 -x junk", "must be a number"),
        ("bnorm -D 2 -L NHWC", "NDHWC"),
        ("bnorm -n 2000000000 -c 2000000000", "2^48"),
        ("batch_norm infer fp32 x=2x3", "running or saved"),
        ("batch_norm fwd fp16 x=2x3 scale=bf16", "scale has type"),
        ("batch_norm fwd fp16 x=2x3 saved=1", "takes no value"),
        ("unfold -k 9x9", "too small"),
        ("unfold -D 2x3", "1 to 3"),
        ("unfold -k 2x2x2", "kernel_size"),
        ("unfold -D 0x3x4x4", "empty"),
        ("unfold -s 0", "stride"),
        ("fold -D 3x12x13", "N x (C * 4) x 12"),
        ("fold -k 9223372036854775806", "2^31"),
    ],
)
def test_a_mistake_in_batch_norm_or_fold_is_named(command, line, message):
    assert message in command(line, status=2)


def test_the_suite_parses():
    counts = {name: len(list(bench.cases(name, ["channels_last", "channels_first"]))) for name in bench.suite()}
    assert list(counts.values()) == [
        136,
        48,
        24,
        46,
        36,
        72,
        48,
        14,
        16,
        16,
        18,
        12,
        12,
        16,
        16,
        8,
        12,
        22,
        6,
        17,
        11,
        3,
    ]


def test_it_works_without_triton():
    script = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('solvent', run_name='__main__')"
    result = run_python("-c", script, "conv", *SMALL.split(), "--all")
    warning = rf"{re.escape(DEVICE.name)} gets none of Solvent's kernels: Triton cannot be imported \(.*\)\n"
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(warning if DEVICE.is_gpu else "", result.stderr)
    assert result.stdout.count("Verifies OK") == 3


def test_the_roofline_of_tf32_is_at_half_the_rate_of_16_bits():
    line = "conv fwd {} x=64x512x28x28 w=512x512x3x3"
    half, tf32 = (roofline_seconds(parse_problem(line.format(name)), H100) for name in ("fp16", "tf32"))
    assert tf32 == pytest.approx(2 * half)
