"""The task that a dask worker runs for as long as it tunes for one client.

It takes requests from a dask queue and reports as events, both in JSON. One task keeps one tuner, so the checking
process and the compilers outlast each problem.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from distributed import Queue, Worker, get_worker

from solvent.cluster import device_locks
from solvent.cluster.job import ClusterJob
from solvent.core import registry
from solvent.core.db import database
from solvent.core.db.records import Record
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import save
from solvent.core.measure.find import MEASURING, Trial, summary
from solvent.core.measure.verification import check_size
from solvent.core.solver import Solution
from solvent.core.tuning import tune
from solvent.core.tuning.processes import ids
from solvent.core.tuning.result import TuningResult
from solvent.errors import NotApplicableError, SolventError, UsageError
from solvent.runtime.compiler import usable_cores
from solvent.runtime.device import Device

_POLL_SECONDS = 0.1


class _CancelledError(Exception):
    """The client has gone, or has no more use for this worker."""


class _ClientChannel:
    """Sends reports to the client. Make it in the task's own thread."""

    def __init__(self, job: ClusterJob) -> None:
        self.worker: Worker = get_worker()
        self._job, self._task = job, self.worker.get_current_task()

    def is_cancelled(self) -> bool:
        """Whether the scheduler has cancelled the task, as it does when the client lets go of it or dies."""
        task = self.worker.state.tasks.get(self._task)
        return task is None or task.state == "cancelled" or self.worker.status.name in ("closing", "closed")

    def send(self, kind: str, **facts: Any) -> None:
        if self.is_cancelled():
            raise _CancelledError
        self.worker.log_event(self._job.topic, json.dumps({"name": self._job.name, "kind": kind, **facts}))


def serve(text: str) -> None:
    job = ClusterJob.parse(text)
    channel = _ClientChannel(job)
    if job.threads:
        torch.set_num_threads(job.threads)
    devices = device_locks.visible_devices(job.kind)
    with suppress(_CancelledError), ExitStack() as stack:
        lock = stack.enter_context(_locked(devices, channel))
        # Under dask's folder, which it clears even after a worker was killed.
        scratch = tempfile.TemporaryDirectory(dir=channel.worker.local_directory, ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch)).absolute()
        stack.enter_context(job.applied(folder, _workers_on_these_cores(job, len(devices))))
        stack.callback(database.forget)
        task = stack.enter_context(closing(_WorkerTask(lock.device, job, channel)))
        requests = stack.enter_context(closing(Queue(job.name)))
        stack.enter_context(_watching(channel, task, requests))
        channel.send("ready", device=lock.device.identity, keys=list(lock.held))
        while request := requests.get():
            task.handle(json.loads(request))


@contextmanager
def _locked(
    devices: Sequence[device_locks.LockableDevice], channel: _ClientChannel
) -> Iterator[device_locks.DeviceLock]:
    """Waits for a device, and for this process, whose variables a job changes: it may have threads for several."""
    has_told, pause = False, threading.Event()
    while not channel.is_cancelled():
        if MEASURING.acquire(blocking=False):
            try:
                if lock := device_locks.first_free(devices):
                    with closing(lock):
                        yield lock
                    return
            finally:
                MEASURING.release()
        if not has_told:
            channel.send("waiting", device=devices[0].device.identity)
            has_told = True
        pause.wait(_POLL_SECONDS)
    raise _CancelledError


def _workers_on_these_cores(job: ClusterJob, devices: int) -> int:
    """How many workers compile on this one's cores. One that is confined to a GPU and some cores has them to itself."""
    if job.threads or job.kind == "cpu" or (devices == 1 and usable_cores() == os.cpu_count()):
        return job.workers_on_host
    return min(job.workers_on_host, devices)


@contextmanager
def _watching(channel: _ClientChannel, task: _WorkerTask, requests: Queue) -> Iterator[None]:
    """Ends a cancelled task's waits, for a candidate or for a request, so that the device is free at once."""
    ended = threading.Event()

    def watch() -> None:
        has_woken = False
        while not ended.wait(_POLL_SECONDS):
            if channel.is_cancelled():
                task.interrupt()
                if not has_woken:
                    has_woken = True
                    with suppress(Exception):  # without a scheduler, the wait has ended by itself
                        requests.put("")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join(1)  # before the queue is closed


class _WorkerTask:
    def __init__(self, device: Device, job: ClusterJob, channel: _ClientChannel) -> None:
        self._device, self._settings, self._channel = device, job.settings, channel
        self._tuner = tune.Tuner(device, job.settings, job.timeout, self._keep)
        self._results: dict[str, tune.Result] = {}
        self._untuned: dict[str, Solution] = {}
        self._is_queue_sorted = False
        self.interrupt, self.close = self._tuner.interrupt, self._tuner.close

    def handle(self, request: Any) -> None:
        for line in request["records"]:
            database.add(Record.parse(line))
        if "seconds" in request:
            answers = [self._work(request["problem"], request["seconds"], request["ahead"])]
        else:
            answers = [self._prepare(line, tried) for line, tried in request["problems"].items()]
        self._channel.send("done", answers=answers)

    def _prepare(self, line: str, tried: Sequence[Sequence[str]]) -> dict[str, Any]:
        """Lists the candidates, less those that any worker has tried in this run, and starts to compile them."""
        device, settings, done = self._device, self._settings, set(map(tuple, tried))
        try:
            if line not in self._results:
                problem = registry.parse_problem(line)
                check_size(problem, device)
                self._untuned[line] = Ranker(problem, device, settings).untuned()
                candidates = tune.untried(problem, device, settings, tune.is_afresh(settings))
                self._results[line] = tune.Result(problem, candidates)
            result = self._results[line]
            result.remaining = [solution for solution in result.remaining if ids(solution) not in done]
            if not result.remaining:
                return self._summary(line)
        except (UsageError, NotApplicableError) as error:
            return {"refusal": str(error)}
        except Exception as error:  # it would end every worker that met this problem
            return asdict(TuningResult(line, device.identity, failure=summary(error)))
        self._tuner.expect([result], urgent=False)
        self._is_queue_sorted = False
        return asdict(TuningResult(line, device.identity, left=len(result.remaining)))

    def _work(self, line: str, seconds: float, ahead: Sequence[str]) -> dict[str, Any]:
        result = self._results[line]
        # Leftovers may have come between the coming problems. Putting them all first each time would be slow.
        self._tuner.expect([result, *(self._results[later] for later in ahead if not self._is_queue_sorted)])
        try:
            self._tuner.work_on(result, seconds)
        except (_CancelledError, SolventError, OSError):  # the worker's trouble, not the problem's
            raise
        except Exception as error:
            result.failure = summary(error)
        self._is_queue_sorted = not result.remaining
        return self._summary(line)

    def _summary(self, line: str) -> dict[str, Any]:
        return asdict(TuningResult.of(self._results[line], self._untuned[line], self._device, self._settings))

    def _keep(self, trials: Sequence[Trial], is_race: bool) -> None:
        """Saves and reports trials. They do not guide the heuristic, so the untuned choice is alike on all workers."""
        if record := save(trials, self._device, as_search=True):
            self._channel.send("raced" if is_race else "tried", record=record.line())
