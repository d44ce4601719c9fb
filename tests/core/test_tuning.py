"""Tuning, in real worker processes."""

import os
import signal
import subprocess
import threading
import time
from contextlib import closing

import pytest
from support.helpers import DEVICE, H100, PROBLEM, Sized, chosen, python_command, run_python, solver, store

import solvent
from solvent.core import registry
from solvent.core.db import database
from solvent.core.dispatch import selection
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.find import Outcome
from solvent.core.options import Options
from solvent.core.tuning import processes, tune
from solvent.miopen.logs.lines import read
from solvent.runtime import device, language

LINE = str(PROBLEM)


def outcomes():
    return {e.config.removeprefix("fault="): e for record in database.user_records() for e in record.entries}


def test_a_crash_a_hang_or_a_wrong_result_costs_one_candidate(flaky, tmp_path):
    variables = flaky("slow crash hang killed wrong fast")
    result = run_python("-m", "solvent", "tune", LINE, "--timeout", "8", **variables)
    assert result.returncode == 1, result.stderr
    entries = outcomes()
    assert [entry.outcome.value for entry in map(entries.get, variables["FAULTS"].split())] == [
        "verified", "crashed", "hung", "interrupted", "wrong", "verified",
    ]  # fmt: skip
    assert "Segmentation" in entries["crash"].reason
    assert "fault=fast" in result.stdout


@pytest.mark.gpu
def test_a_fault_or_a_hang_on_the_gpu_costs_one_candidate(flaky):
    variables = flaky("fault spin fast")
    result = run_python("-m", "solvent", "tune", LINE, "--timeout", "8", **variables)
    assert result.returncode == 1, result.stderr
    assert [outcomes()[fault].outcome.value for fault in variables["FAULTS"].split()] == ["crashed", "hung", "verified"]


@pytest.fixture
def interruptible():
    """A shell's background job ignores Ctrl-C, and the processes it starts would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_keeps_its_work_leaves_no_worker_and_resumes(flaky, tmp_path, stop, status):
    log = tmp_path / "log"
    command, environment = python_command("-m", "solvent", "tune", LINE, **flaky("slow hang"))
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and "hang" in log.read_text()):
            time.sleep(0.05)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]  # ends only once the worker has closed stderr too
    assert (process.returncode, "Traceback" in errors, list(outcomes())) == (status, False, ["slow"])
    if stop == signal.SIGINT:
        log.unlink()
        assert run_python("-m", "solvent", "tune", LINE, **flaky("slow fast")).returncode == 0
        assert set(log.read_text().split()) == {"fast"}


def test_a_budget_stops_the_search_and_a_rerun_finishes_it(command, tmp_path):
    path = tmp_path / "layers.txt"
    path.write_text(f"# two layers\n{LINE}\n./bin/MIOpenDriver conv -n 2 -y 1 -x 1 -F 2\n", "utf-16", newline="\r\n")
    first = command("tune --json --budget 0.001", path)
    assert [row["tried"] for row in first] == [1, 0]
    second = command("tune --json", path)
    assert [(row["tried"], row["left"]) for row in second] == [(row["left"], 0) for row in first]
    assert all(row["verified"] and row["time_us"] <= row["untuned_us"] for row in second)
    (best,) = solvent.tune(LINE)
    assert (
        chosen() == (best.solver, best.config, "user-db") == tuple(second[0][k] for k in ("solver", "config", "source"))
    )


def test_what_is_tried_again(plant):
    sized = plant(Sized(range(7)))
    kinds = ["WRONG", "CRASHED", "HUNG", "FAILED", "INTERRUPTED", "OUT_OF_MEMORY"]
    store(sized, {f"size={size}": Outcome[kind] for size, kind in enumerate(kinds)} | {"size=6": 1})
    for afresh, sizes in ((False, [3, 4, 5]), (True, [6, 2, 3, 4, 5])):
        untried = tune.untried(PROBLEM, DEVICE, Options(), afresh)
        assert [solution.config.size for solution in untried if solution.solver is sized] == sizes


def test_enforced_search_tunes_a_call_once(monkeypatch):
    with solvent.options(find_enforce="search"):
        assert chosen()[2] == "find"
    assert len(next(database.user_records()).entries) == len(candidates(PROBLEM, DEVICE, Options(), whole_space=True))
    monkeypatch.setattr(processes.Worker, "__init__", None)
    selection.forget()
    with solvent.options(find_enforce="search"):
        assert chosen()[0].startswith("conv.")


def test_lines_as_people_keep_them():
    text = f"""
        solvent: solvent {LINE} -S conv.gemm.fwd:kib=512 --device cpu
        MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -H 6 -W 6 -k 4 -F 1 -t 1  # the same
        MIOPEN_FIND_MODE=1 "C:\\bin\\x" MIOpenDriver.exe convfp16 -_ 3 -# 2 -F 2
        # solvent conv
        {{"format": 1, "problem": "{LINE}", "entries": []}}
        conv -n two
        hello
    """
    problems, complaints = read(text.splitlines(), "file")
    assert (problems[0], problems[1].stride, len(problems)) == (PROBLEM, (2, 1, 1), 2)
    assert [complaint.split(":")[0] for complaint in complaints] == ["file, line 7", "file, line 8"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune", "no problem to tune"),
        ("tune absent.txt", "cannot read absent.txt"),
        ("tune conv -n 0", "-n/--batchsize"),
        ("tune conv -n 1 --budget -1", "budget must be"),
        ("tune conv -n 1000000 -H 1000 -W 1000", "needs"),
    ],
)
def test_a_mistake_exits_with_2(command, words, message):
    assert message in command(words, status=2)


needs_triton = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))


@needs_triton
@pytest.mark.parametrize("direction", ["fwd", "wrw"])
def test_the_search_space_is_pruned_to_the_chip_and_the_problem(direction):
    h100, igemm = device.target("sm_90", 132), solver(f"conv.igemm.{direction}")
    problem = registry.parse_problem(f"conv {direction} fp16 x=128x320x28x28:cl w=320x320x3x3:cl padding=1")
    space = igemm.search_space(problem, h100)
    assert len(space) >= 10
    assert all(c.stages * (c.m + c.n) * c.k * 2 <= h100.shared_bytes for c in space)
    assert not [c for c in space if (c.n if direction == "fwd" else c.m) == 256]  # 320 channels would fill 512


@needs_triton
def test_kernels_that_are_wanted_now_are_compiled_first(monkeypatch):
    order, gate = [], threading.Event()
    monkeypatch.setattr(processes, "usable_cores", lambda: 1)
    monkeypatch.setattr(processes.Compilers, "_compile", lambda _, s, index: order.append(s) if gate.wait() else None)
    a, b, c, d = candidates(registry.parse_problem("conv fwd fp16 x=8x256x56x56:cl w=256x256x1x1"), H100, Options())[:4]
    with closing(processes.Compilers(H100)) as compilers:
        compilers.expect([a, b, c, d])
        compilers.expect([a, d, c])
        compilers.expect([b, c], urgent=False)
        gate.set()
        assert compilers.wait_for(b) is None
    assert order == [a, d, c, b]


COMPILE = """
import sys
from contextlib import closing
from solvent.core import registry
from solvent.core.tuning import processes as workers
from solvent.runtime import compiler, device

chip = device.target("sm_80")
solution = registry.solution(registry.parse_problem("conv bias fp16 y=8x64x4x4"), chip, "conv.direct.bias")
if sys.argv[1] == "workers":
    with closing(workers.Compilers(chip)) as compilers:
        compilers.expect([solution])
        assert compilers.wait_for(solution) is None
else:
    print(compiler.compile_specialization(solution.plan(chip).launches[1].specialization).name)
"""


@needs_triton
def test_workers_fill_the_kernel_cache_and_damage_to_it_costs_a_warning(tmp_path):
    def compile_into(folder, how="here"):
        result = run_python("-c", COMPILE, how, SOLVENT_CACHE_DIR=str(folder), TMPDIR=str(tmp_path))
        assert (result.returncode, result.stdout) == (0, "reduce_split_k\n" * (how == "here")), result.stderr
        return result.stderr

    assert compile_into(tmp_path / "cache", "workers") == ""
    binaries = list(tmp_path.glob("cache/kernels/*/*.cubin"))
    assert sorted(path.stem for path in binaries) == ["reduce_split_k", "sum_pixels"]
    (binary,) = (path for path in binaries if path.stem == "reduce_split_k")
    size = binary.write_bytes(binary.read_bytes()[:-100]) + 100
    assert (compile_into(tmp_path / "cache"), binary.stat().st_size) == ("", size)
    binary.with_suffix(".json").write_text("{")
    assert compile_into(tmp_path / "cache").count("cannot be used") == 1
    (tmp_path / f"solvent-{os.getuid()}").chmod(0o777)  # nor may the private folder be used
    assert compile_into(binaries[0] / "below").count("cannot be used") == 1
