"""What a cluster's client decides, without a cluster."""

import importlib.util
import json
import os
from contextlib import closing
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from support.helpers import H100, PROBLEM, run_python

import solvent
from solvent.cluster import connection, coordinator, device_locks, worker_task
from solvent.cluster.job import ClusterJob
from solvent.cluster.scheduling import WorkQueue
from solvent.core import registry
from solvent.core.db import database
from solvent.core.db.records import Record
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import CURRENT, workspace_limit
from solvent.core.tuning import processes, runner
from solvent.core.tuning.result import TuningResult
from solvent.core.workarounds import workarounds
from solvent.miopen.logs.lines import problems_in
from solvent.runtime import environment, language


def work_queue_of(count, *workers, budget=600):
    lines = (f"conv fwd fp32 x={batch}x3x6x6 w=4x3x3x3" for batch in range(1, count + 1))
    work = WorkQueue("chip", list(map(registry.parse_problem, lines)), budget)
    for worker in workers:
        work.join(worker)
    return work


def handle(work, worker, left=0):
    """Carries out the worker's next request."""
    if request := work.request_of(worker) or work.next_request(worker):
        rest = 5 if request.seconds is None else left
        work.finish(worker, [TuningResult(item.line, "chip", left=rest) for item in request.items])
    return request


def test_timing_starts_early_and_a_lead_builds_up_for_the_compilers():
    work = work_queue_of(200, "a")
    requests = list(iter(lambda: handle(work, "a"), None))
    timed = [request for request in requests if request.seconds is not None]
    assert (requests[1], [request.items[0] for request in timed], work.is_over) == (timed[0], work.items, True)
    assert min(len(request.ahead) for request in timed[10:130]) > 50
    assert timed[0].seconds == pytest.approx(600 / 200, rel=0.2)


def test_a_late_worker_takes_over_half_of_what_another_holds():
    work = work_queue_of(7, "a")
    handle(work, "a")
    work.next_request("a")
    work.join("b")
    assert handle(work, "b").items == work.items[4:]
    assert work.next_request("b").seconds == pytest.approx(600 * 2 / 6, rel=0.2)


def test_every_problem_has_a_turn_before_any_has_two_and_the_budget_ends_the_run(monkeypatch):
    work, timed = work_queue_of(20, "a"), []
    while len(timed) < 40:
        request = handle(work, "a", left=3)
        timed += request.items if request.seconds else []
    assert timed == work.items * 2
    work.items[0].tried["solver", "config"] = Outcome.VERIFIED
    monkeypatch.setattr(work, "_deadline", 0)
    assert (work.next_request("a"), work.is_over) == (None, True)


def test_a_problem_that_kills_workers_as_it_is_prepared_is_the_only_one_blamed():
    work = work_queue_of(12, "a")
    poison, deaths = work.items[3], 0
    while request := work.next_request("a"):
        if poison in request.items:
            work.leave("a", has_died=True)
            work.join("a")
            deaths += 1
        else:
            handle(work, "a")
    assert (deaths, work.is_over, [item for item in work.items if item.deaths]) == (4, True, [poison])
    assert [result.problem for result in work.results() if result.failure] == [poison.line]


def test_a_fusion_plan_waits_for_its_parts_on_other_workers():
    (plan,) = problems_in("CBAInfer -F 4 -n 2 -c 4 -H 6 -W 6 -k 4")
    work = WorkQueue("chip", [plan], 600)
    workers = [str(number) for number, _ in enumerate(work.items)]
    for worker in workers:
        work.join(worker)
    for worker in workers:
        handle(work, worker)
    assert work.items[-1].parts
    for worker in workers[:-1]:
        assert work.next_request(workers[-1]) is None
        handle(work, worker)
    assert work.next_request(workers[-1]).items == work.items[-1:]


@pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))
def test_a_worker_compiles_later_problems_ahead_and_goes_on_where_another_stopped(monkeypatch):
    compiled, reports = set(), []

    def trial(self, solution, best_seconds, repeats):
        assert self._compilers.wait_for(solution) is None
        return Trial(solution, Outcome.VERIFIED, seconds=len(reports) ** 4 * 1e-6)

    monkeypatch.setattr(worker_task, "check_size", lambda *_: None)
    monkeypatch.setattr(runner.WorkerRunner, "trial", trial)
    monkeypatch.setattr(processes.Compilers, "_compile", lambda _, solution, index: compiled.add(str(solution.problem)))
    channel = SimpleNamespace(send=lambda kind, **facts: reports.append(json.loads(json.dumps(facts))))
    first, later = (str(registry.parse_problem(f"conv bias {kind} y=8x64x4x4")) for kind in ("fp16", "fp32"))
    job = ClusterJob.here(CURRENT.get(), None)
    with (
        closing(worker_task._WorkerTask(H100, job, channel)) as one,
        closing(worker_task._WorkerTask(H100, job, channel)) as other,
    ):
        one.handle({"problems": {first: [], later: []}, "records": []})
        assert all(one._tuner._compilers.wait_for(solution) is None for solution in one._results[later].remaining)
        assert compiled == {first, later}
        one.handle({"problem": first, "seconds": 0, "ahead": [later], "records": []})
        (entry,) = Record.parse(reports[1]["record"]).entries
        database.clear()
        other.handle({"problems": {first: [[entry.solver, entry.config]]}, "records": []})
    listed, tuned, resumed = (TuningResult.from_json(reports[index]["answers"][0]) for index in (0, 2, 3))
    assert (tuned.device, tuned.config, tuned.verified) == (H100.identity, entry.config, True)
    assert tuned.left == resumed.left == listed.left - 1


OWN = asdict(TuningResult(str(PROBLEM), "chip"))


@pytest.mark.parametrize(
    "report",
    [
        {"kind": "tried", "record": "{"},
        {"kind": "tried", "record": Record("another chip", str(PROBLEM)).line()},
        {"kind": "tried", "record": Record("chip", "another problem").line()},
        {"kind": "done", "answers": []},
        {"kind": "done", "answers": [OWN | {"problem": "another"}]},
        {"kind": "done", "answers": [OWN | {"time_us": "quick"}]},
        {"kind": "done", "answers": [OWN | {"left": True}]},
        {"kind": 3},
    ],
)
def test_a_bad_report_is_not_recorded_and_its_problem_goes_elsewhere(report, caplog):
    idle = SimpleNamespace(subscribe_topic=lambda *_: None, release=lambda: None, close=lambda: None)
    client = coordinator._Coordinator(
        [PROBLEM], connection.Cluster(idle, "cpu"), ClusterJob.here(CURRENT.get(), None), 9, None
    )
    client._workers["a"] = coordinator._WorkerHandle("a", "tcp://127.0.0.1:1", idle, idle, 0)
    client._receive(json.dumps({"name": "a", "kind": "ready", "device": "chip", "keys": ["gpu"]}))
    work = client.work_queues["chip"]
    work.next_request("a")
    client._receive(json.dumps({"name": "a"} | report))
    work.join("b")
    assert (list(database.user_records()), work.next_request("b").items) == ([], work.items)
    assert "its report cannot be read" in caplog.text


def test_a_worker_takes_on_the_clients_settings_and_then_its_own_again(monkeypatch, tmp_path, cache):
    (tmp_path / "mine.toml").write_text('[[workaround]]\nname = "mine"\nreason = "r"\nsolvers = ["conv.gemm.fwd"]\n')
    with monkeypatch.context() as client, solvent.options(solvers={"conv.gemm": True}):
        client.setenv("SOLVENT_SETTINGS", str(tmp_path / "mine.toml"))
        client.setenv("SOLVENT_WORKSPACE_LIMIT", "1KiB")
        client.setenv("MIOPEN_DEBUG_CONV_FFT", "0")
        text = ClusterJob.here(CURRENT.get(), 7).text()
    (tmp_path / "mine.toml").unlink()
    monkeypatch.setenv("MIOPEN_DEBUG_CONV_WINOGRAD", "0")
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace(benchmark=False))
    before, job = dict(os.environ), replace(ClusterJob.parse(text), vendor_searches=True)
    with job.applied(tmp_path, 4):
        assert (CURRENT.get().switches, workspace_limit(CURRENT.get())) == ((("conv.gemm", True),), 1024)
        assert (workarounds()[0].name, list(environment.aliases())) == ("mine", ["SOLVENT_CONV_FFT"])
        assert (job.timeout, torch.backends.cudnn.benchmark) == (7, True)
        assert (tmp_path / "kernels").samefile(cache / "kernels")
    assert (os.environ, torch.backends.cudnn.benchmark) == (before, False)


def test_cpu_workers_hold_a_core_for_each_thread(tmp_path):
    cores = [f"{tmp_path} core {core}" for core in range(3)]
    two, one = ([device_locks.LockableDevice(None, cores, count)] for count in (2, 1))
    first = device_locks.first_free(two)
    assert device_locks.first_free(two) is None
    second = device_locks.first_free(one)
    first.close()
    third = device_locks.first_free(two)
    assert (list(second.held), list(third.held)) == (cores[2:], cores[:2])
    second.close()
    third.close()


@pytest.mark.parametrize(
    ("hip", "variables", "seen"),
    [
        (None, {}, ["0", "1"]),
        (None, {"CUDA_VISIBLE_DEVICES": "5, GPU-ab12", "HIP_VISIBLE_DEVICES": "7"}, ["5", "GPU-ab12"]),
        ("7.0", {"ROCR_VISIBLE_DEVICES": "4,6"}, ["0", "1"]),
        ("7.0", {"CUDA_VISIBLE_DEVICES": "3,2"}, ["3", "2"]),
        ("7.0", {"HIP_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "3,2"}, ["1", "0"]),
    ],
)
def test_each_local_worker_sees_one_of_the_visible_gpus(monkeypatch, hip, variables, seen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, variables.get(name, ""))
    names = ["CUDA_VISIBLE_DEVICES", *["HIP_VISIBLE_DEVICES"] * bool(hip)]
    assert connection._places(2, None) == [dict.fromkeys(names, gpu) for gpu in seen]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "positive whole number"),
        ("--workers 999", "needs a GPU of its own: 999 asked for"),
        ("--workers 9999 --device cpu", "needs a core of its own"),
        ("--workers 1 --device tpu", "must be cpu, cuda or cuda:N"),
        ("--workers 1 --scheduler 127.0.0.1:1", "not both"),
        ("--workers 1 --wait -1", "wait must be"),
        ("--wait 5", "--wait goes with"),
        ("--scheduler 127.0.0.1", "must be like tcp://HOST:8786"),
        ("--scheduler 127.0.0.1:1 --device cuda:1", "each worker finds its own"),
    ],
)
def test_a_mistake_exits_with_2(command, flags, message):
    assert message in command(f"tune {flags}", PROBLEM, status=2)


def test_without_dask_the_message_says_what_to_install(command, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "distributed" else find_spec(name))
    assert "pip install distributed" in command("tune --workers 1", PROBLEM, status=2)


def test_other_commands_do_not_import_dask():
    result = run_python("-c", "import solvent.cli.main, sys; print({'dask', 'distributed'} & sys.modules.keys())")
    assert result.stdout == "set()\n", result.stderr
