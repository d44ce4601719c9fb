"""The task that a dask worker runs for as long as it tunes for one client.

It takes orders from a dask queue and reports as events, both in JSON. One task keeps one tuner, so the checking process
and the compilers outlast each problem.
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
from solvent.cluster.job import Job
from solvent.core import registry
from solvent.core.db import database
from solvent.core.db.records import Record
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import save
from solvent.core.measure.find import EXAMINING, Trial, summary
from solvent.core.measure.verification import check_size
from solvent.core.solver import Solution
from solvent.core.tuning import tune
from solvent.core.tuning.processes import ids
from solvent.core.tuning.result import TuningResult
from solvent.errors import NotApplicableError, SolventError, UsageError
from solvent.runtime.compiler import usable_cores
from solvent.runtime.device import Device

_POLL_SECONDS = 0.1


class _DismissedError(Exception):
    """The client has gone, or has no more use for this worker."""


class _Link:
    """The way to the client. It must be made in the task's own thread."""

    def __init__(self, job: Job) -> None:
        self.worker: Worker = get_worker()
        self._job, self._task = job, self.worker.get_current_task()

    def is_dismissed(self) -> bool:
        """The scheduler cancels the task when the client lets go of it, or dies."""
        task = self.worker.state.tasks.get(self._task)
        return task is None or task.state == "cancelled" or self.worker.status.name in ("closing", "closed")

    def send(self, kind: str, **facts: Any) -> None:
        if self.is_dismissed():
            raise _DismissedError
        self.worker.log_event(self._job.topic, json.dumps({"name": self._job.name, "kind": kind, **facts}))


def serve(text: str) -> None:
    job = Job.parse(text)
    link = _Link(job)
    if job.threads:
        torch.set_num_threads(job.threads)
    offered = device_locks.offers(job.kind)
    with suppress(_DismissedError), ExitStack() as stack:
        claim = stack.enter_context(_claimed(offered, link))
        # Under dask's folder, which it clears even after a worker was killed.
        scratch = tempfile.TemporaryDirectory(dir=link.worker.local_directory, ignore_cleanup_errors=True)
        stack.enter_context(job.applied(Path(stack.enter_context(scratch)).absolute(), _sharers(job, len(offered))))
        stack.callback(database.forget)
        station = stack.enter_context(closing(_Station(claim.device, job, link)))
        orders = stack.enter_context(closing(Queue(job.name)))
        stack.enter_context(_watching(link, station, orders))
        link.send("ready", device=claim.device.identity, keys=list(claim.held))
        while order := orders.get():
            station.obey(json.loads(order))


@contextmanager
def _claimed(offered: Sequence[device_locks.Offer], link: _Link) -> Iterator[device_locks.Claim]:
    """Waits for a device, and for this process, whose variables a job changes: it may have threads for several."""
    has_told, pause = False, threading.Event()
    while not link.is_dismissed():
        if EXAMINING.acquire(blocking=False):
            try:
                if claim := device_locks.first_free(offered):
                    with closing(claim):
                        yield claim
                    return
            finally:
                EXAMINING.release()
        if not has_told:
            link.send("waiting", device=offered[0].device.identity)
            has_told = True
        pause.wait(_POLL_SECONDS)
    raise _DismissedError


def _sharers(job: Job, devices: int) -> int:
    """How many workers compile on this one's cores. One that is confined to a GPU and some cores has them to itself."""
    if job.threads or job.kind == "cpu" or (devices == 1 and usable_cores() == os.cpu_count()):
        return job.neighbours
    return min(job.neighbours, devices)


@contextmanager
def _watching(link: _Link, station: _Station, orders: Queue) -> Iterator[None]:
    """Ends a dismissed task's waits, for a candidate or for an order, so that the device is free at once."""
    ended = threading.Event()

    def watch() -> None:
        has_woken = False
        while not ended.wait(_POLL_SECONDS):
            if link.is_dismissed():
                station.interrupt()
                if not has_woken:
                    has_woken = True
                    with suppress(Exception):  # without a scheduler, the wait has ended by itself
                        orders.put("")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join(1)  # before the queue is closed


class _Station:
    def __init__(self, device: Device, job: Job, link: _Link) -> None:
        self._device, self._settings, self._link = device, job.settings, link
        self._tuner = tune.Tuner(device, job.settings, job.timeout, self._keep)
        self._results: dict[str, tune.Result] = {}
        self._untuned: dict[str, Solution] = {}
        self._is_line_in_order = False
        self.interrupt, self.close = self._tuner.interrupt, self._tuner.close

    def obey(self, order: Any) -> None:
        for line in order["records"]:
            database.add(Record.parse(line))
        if "seconds" in order:
            answers = [self._work(order["problem"], order["seconds"], order["ahead"])]
        else:
            answers = [self._prepare(line, tried) for line, tried in order["problems"].items()]
        self._link.send("done", answers=answers)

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
                return self._standing(line)
        except (UsageError, NotApplicableError) as error:
            return {"refusal": str(error)}
        except Exception as error:  # it would end every worker that met this problem
            return asdict(TuningResult(line, device.identity, failure=summary(error)))
        self._tuner.expect([result], urgent=False)
        self._is_line_in_order = False
        return asdict(TuningResult(line, device.identity, left=len(result.remaining)))

    def _work(self, line: str, seconds: float, ahead: Sequence[str]) -> dict[str, Any]:
        result = self._results[line]
        # Leftovers may have come between the coming problems. Putting them all first each time would be slow.
        self._tuner.expect([result, *(self._results[later] for later in ahead if not self._is_line_in_order)])
        try:
            self._tuner.work_on(result, seconds)
        except (_DismissedError, SolventError, OSError):  # the worker's trouble, not the problem's
            raise
        except Exception as error:
            result.failure = summary(error)
        self._is_line_in_order = not result.remaining
        return self._standing(line)

    def _standing(self, line: str) -> dict[str, Any]:
        return asdict(TuningResult.of(self._results[line], self._untuned[line], self._device, self._settings))

    def _keep(self, trials: Sequence[Trial], is_race: bool) -> None:
        """The record does not become a neighbour, so what a problem would run untuned is the same on every worker."""
        if record := save(trials, self._device, as_search=True):
            self._link.send("raced" if is_race else "tried", record=record.line())
