"""Tuning on a real dask scheduler and worker processes, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from distributed import Client
from support.helpers import PROBLEM, ROOT, Planted, python_command

import solvent
from solvent.cli.main import main
from solvent.cluster import connection
from solvent.core.db import database

pytestmark = pytest.mark.xdist_group("cluster")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition):
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def layer(batch):
    return f"conv fwd fp32 x={batch}x3x6x6 w=4x3x3x3 y={batch}x4x4x4"


def recorded():
    return {
        (r.device, r.problem): [e.config.removeprefix("fault=") for e in r.entries] for r in database.user_records()
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A client of a scheduler, and the process that forks workers."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("from support import rare_collection, flaky_solver\n")
    file = folder / "scheduler.json"
    forking, variables = python_command(
        "-P", ROOT / "tests" / "support" / "cluster_node.py", CUDA_VISIBLE_DEVICES="", SOLVENT_VENDOR=""
    )
    variables["PYTHONPATH"] = f"{folder}{os.pathsep}{variables['PYTHONPATH']}"
    command = [
        sys.executable,
        "-m",
        "distributed.cli.dask_scheduler",
        *LOOPBACK,
        "--port",
        "0",
        "--scheduler-file",
        file,
    ]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stderr=log) as scheduler,
        subprocess.Popen(
            forking, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        ) as node,
    ):
        try:
            until(lambda: file.exists() and file.read_text().endswith("}"))
            with Client(json.loads(file.read_text())["address"], set_as_default=False, timeout=120) as client:
                yield client, node
        finally:
            scheduler.kill()
            node.kill()


class Fleet:
    """One test's workers. Each has a cache folder and a log of its own."""

    def __init__(self, client, node, folder):
        self.client, self.node, self.folder, self.workers = client, node, folder, []
        self.tune = f"tune --scheduler {client.scheduler.address}"

    def add(self, gpus=None, faults="slow fast", nthreads=1, **variables):
        home = self.folder / f"worker{len(self.workers)}"
        home.mkdir()
        variables |= {"FAULTS": faults, "FAULT_LOG": str(home / "log"), "SOLVENT_CACHE_DIR": str(home / "cache")}
        variables |= {"GPUS": " ".join(f"{self.folder}/{gpu}" for gpu in gpus)} if gpus else {}
        flags = [self.client.scheduler.address, *LOOPBACK, "--no-nanny", "--memory-limit", "0"]
        flags += ["--nthreads", str(nthreads), "--local-directory", str(home), "--name", str(home)]
        print(json.dumps([flags, variables]), file=self.node.stdin, flush=True)
        worker = psutil.Process(int(self.node.stdout.readline()))
        worker.faults = lambda: set((home / "log").read_text().split()) if (home / "log").exists() else set()
        self.workers.append(worker)
        until(lambda: str(home) in self.names() or has_ended(worker))
        return worker

    def names(self):
        return [worker["name"] for worker in self.client.scheduler_info(-1)["workers"].values()]

    def clear(self):
        for worker in self.workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        until(lambda: not self.client.nthreads())


@pytest.fixture
def fleet(site, tmp_path, monkeypatch, plant):
    """Only the client's switches say that the flaky solver is the one to tune."""
    plant(Planted(None))
    monkeypatch.setenv("SOLVENT_CONV", "0")
    monkeypatch.setenv("SOLVENT_CONV_PLANTED", "1")
    fleet = Fleet(*site, tmp_path)
    yield fleet
    fleet.clear()


def test_each_model_tunes_each_problem_once_and_fresh_workers_resume(fleet, command, tmp_path):
    lines = [layer(batch) for batch in (1, 2, 3)]
    fleet.add("a", SOLVENT_CONV_PLANTED_FWD="0")  # a worker's own switches do not count
    fleet.add("b", THREADS="2")
    rows = command(f"{fleet.tune} --json", *lines)
    models = list(dict.fromkeys(row["device"] for row in rows))
    assert [model[-11:] for model in models] == ["(1 threads)", "(2 threads)"]
    assert [(row["device"], row["problem"]) for row in rows] == [(model, line) for model in models for line in lines]
    assert {(row["config"], row["verified"], row["tried"], row["left"]) for row in rows} == {("fault=fast", True, 2, 0)}
    assert all(row["time_us"] < row["untuned_us"] for row in rows)
    assert recorded() == {(model, line): ["slow", "fast"] for model in models for line in lines}
    assert command("db export", tmp_path / "fleet.jsonl") == "Exported 6 records.\n"
    assert not list(tmp_path.glob("worker*/cache/records"))

    fleet.clear()
    fresh = [fleet.add("a"), fleet.add("b", THREADS="2")]
    table = command(fleet.tune, *lines)
    assert [line for line in table.splitlines() if "Tuned on" in line] == [f"Tuned on {model}" for model in models]
    assert (table.count("fault=fast"), [worker.faults() for worker in fresh]) == (6, [set(), set()])


def test_a_killed_worker_loses_one_candidate_and_a_late_one_takes_its_gpu(fleet, command, caplog):
    faults, lines = "slow stall fast", [layer(1), layer(2)]
    with ThreadPoolExecutor() as threads:
        run = threads.submit(command, f"{fleet.tune} --json --wait 240 --timeout 240", *lines)
        first = fleet.add("a", faults, STALL_WHILE=str(fleet.folder))
        until(lambda: run.done() or ("stall" in first.faults() and recorded()))
        assert list(recorded().values()) == [["slow"]]
        second = fleet.add("a", faults)
        orphans = first.children(recursive=True)
        first.kill()
        rows = run.result()
    assert [(row["tried"], row["left"]) for row in rows] == [(3, 0), (3, 0)]
    assert (fleet.folder / "worker1" / "log").read_text().split()[0] == "stall"
    assert second.faults() == set(faults.split())
    assert f"was lost while it had '{lines[0]}'" in caplog.text
    assert until(lambda: orphans and all(map(has_ended, orphans)))


def test_a_problem_that_kills_workers_is_set_aside_and_the_others_are_tuned(fleet, capsys):
    workers = [fleet.add("a", "poison") for _ in range(4)]
    assert main([*fleet.tune.split(), "--json", layer(13), layer(1), layer(2)]) == 1
    out, err = capsys.readouterr()
    assert [json.loads(line)["verified"] for line in out.splitlines()] == [None, True, True]
    assert [line for line in err.splitlines() if "FAILED" in line] == [
        f"solvent: tuning '{layer(13)}' FAILED: it is set aside, as 3 workers died on it"
    ]
    assert sum(map(has_ended, workers)) == 3


def test_workers_that_share_a_gpu_do_not_both_time_on_it(fleet, command, caplog, tmp_path):
    caplog.set_level("INFO", "solvent")
    (gate := tmp_path / "gate").touch()
    workers = [fleet.add("ab", "stall", STALL_WHILE=str(gate)) for _ in range(3)]

    def heard():
        return {message.split()[2] for message in caplog.messages if message.startswith("the worker")}

    with ThreadPoolExecutor() as threads:
        run = threads.submit(command, f"{fleet.tune} --json --timeout 240", *map(layer, range(1, 5)))
        try:
            until(lambda: run.done() or (len(heard()) == 3 and sum(bool(worker.faults()) for worker in workers) >= 2))
            workers.append(fleet.add("a", "stall", OWN_NAMESPACE="1"))
            until(lambda: run.done() or len(heard()) == 4)
            assert [caplog.text.count(words) for words in ("tunes on", "waits for", "stands by")] == [2, 1, 1]
        finally:
            gate.unlink()
        assert [row["tried"] for row in run.result()] == [1] * 4
    assert sum(bool(worker.faults()) for worker in workers) == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.sampled(2)
def test_a_second_client_gets_the_gpu_only_when_the_first_has_gone(fleet, command, caplog, stop):
    status = 130 if stop == signal.SIGINT else -9
    caplog.set_level("INFO", "solvent")
    worker = fleet.add("a", "slow stall", nthreads=2, STALL_WHILE=str(fleet.folder))
    interruptible = "import signal, sys; signal.signal(2, signal.default_int_handler)"
    program = f"{interruptible}; from solvent.cli.main import main; sys.exit(main())"
    words, variables = python_command("-c", program, *fleet.tune.split(), "--timeout", "240", layer(1))
    with (
        subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True) as first,
        ThreadPoolExecutor() as threads,
    ):
        try:
            until(lambda: first.poll() is not None or ("stall" in worker.faults() and recorded()))
            (checker,) = worker.children()
            second = threads.submit(command, f"{fleet.tune} --json --budget 0.001", layer(2))
            until(lambda: second.done() or "waits for its" in caplog.text)
            assert "tunes on" not in caplog.text
        finally:
            first.send_signal(stop)
        errors = first.communicate(timeout=120)[1]
        assert [(row["tried"], row["left"]) for row in second.result()] == [(1, 1)]
    assert (first.returncode, "Traceback" in errors, has_ended(checker)) == (status, False, True)
    assert list(recorded().values()) == [["slow"], ["slow"]]


def test_unusable_workers_are_named(fleet, capsys, caplog):
    assert main([*fleet.tune.split(), "--wait", "3", layer(1)]) == 1
    assert "no worker to tune on: the scheduler has none" in capsys.readouterr().err
    fleet.add()
    fleet.add("a", VERSION="9.9")
    fleet.add("b", NO_SOLVENT="1")
    assert main([*fleet.tune.split(), layer(1)]) == 1
    assert "no worker to tune on: 3 unusable" in capsys.readouterr().err
    for reason in ("it sees no GPU", "it has Solvent 9.9", "Solvent is not installed there"):
        assert f"is not used: {reason}" in caplog.text


def test_an_unreachable_scheduler_is_named(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert main(["tune", "--scheduler", address, "--wait", "0.2", layer(1)]) == 1
    assert f"no dask scheduler answers at {address}" in capsys.readouterr().err


def test_a_local_cluster_stays_on_loopback_and_leaves_nothing_behind(monkeypatch):
    seen, ends, kill = [], set(), connection._kill

    def look_and_kill(process):
        seen.extend([nanny := psutil.Process(process.pid), *nanny.children(recursive=True)])
        for each in (psutil.Process(), *seen):
            with suppress(psutil.Error):
                ends.update(end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end)
        kill(process)

    monkeypatch.setattr(connection, "_kill", look_and_kill)
    variables = dict(os.environ)
    with solvent.options(solvers={"conv": False, "conv.gemm": True}):
        (best,) = solvent.tune(str(PROBLEM), device="cpu", workers=1)
    assert (best.solver, best.source, ends, os.environ) == ("conv.gemm.fwd", "user-db", {"127.0.0.1"}, variables)
    assert {entry.solver for record in database.user_records() for entry in record.entries} == {"conv.gemm.fwd"}
    assert until(lambda: all(map(has_ended, seen)))


@pytest.mark.gpu
def test_a_worker_tunes_on_the_gpu(command):
    (row,) = command("tune --json --workers 1 --budget 15", "conv fwd fp16 x=8x64x28x28:cl w=64x64x1x1")
    assert (row["verified"], row["device"]) == (True, next(database.user_records()).device)
    assert "processors" in row["device"]
