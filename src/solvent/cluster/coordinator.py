"""The client's side: gives each worker a task and then requests, and records what comes back."""

from __future__ import annotations

import json
import logging
import operator
import pkgutil
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from distributed import Future, KilledWorker, Queue
from distributed.comm.addressing import get_address_host

from solvent.cluster.connection import Cluster
from solvent.cluster.job import ClusterJob
from solvent.cluster.scheduling import Request, WorkQueue
from solvent.core.calls import CALLS
from solvent.core.db import database
from solvent.core.db.records import Record, field
from solvent.core.heuristics import neighbours
from solvent.core.measure.find import summary
from solvent.core.problem import Problem
from solvent.core.tuning.result import TuningResult
from solvent.errors import SolventError, UsageError

log = logging.getLogger("solvent")

WAIT_SECONDS = 300.0
_POLL_SECONDS = 0.25
_NOTICE_SECONDS = 20.0


@dataclass
class _WorkerHandle:
    """One worker's task."""

    name: str
    address: str
    task: Future[Any]
    requests: Queue
    since: float
    work: WorkQueue | None = None
    """The work for its model of device, once it has described that."""
    keys: frozenset[str] = frozenset()
    """The keys of its device's lock, once it holds that."""


def tune(
    problems: Sequence[Problem],
    cluster: Cluster,
    job: ClusterJob,
    budget: float,
    wait: float | None,
    on_progress: Callable[[int, int], None],
) -> tuple[list[TuningResult], list[str]]:
    """Where each problem stands on each model of device, and a complaint for each that a model cannot run."""
    with closing(_Coordinator(problems, cluster, job, budget, wait)) as coordinator:
        try:
            coordinator.run(on_progress)
        except Exception as error:
            if isinstance(error, OSError) or cluster.client.status != "running":
                raise SolventError(
                    "the scheduler is lost; what was measured is recorded, and a rerun resumes"
                ) from error
            raise
    work_queues = [work for _, work in sorted(coordinator.work_queues.items())]
    refusals = dict.fromkeys(item.refusal for work in work_queues for item in work.items if item.refusal)
    return [result for work in work_queues for result in work.results()], list(refusals)


class _Coordinator:
    def __init__(
        self, problems: Sequence[Problem], cluster: Cluster, job: ClusterJob, budget: float, wait: float | None
    ) -> None:
        self._problems, self._cluster, self._client, self._budget = problems, cluster, cluster.client, budget
        self._job = replace(job, kind=cluster.kind, threads=cluster.threads, topic=f"solvent-{uuid.uuid4().hex}")
        self._wait, self._awaits_better_workers = wait or WAIT_SECONDS, wait is not None and not cluster.processes
        self.work_queues: dict[str, WorkQueue] = {}
        self._workers: dict[str, _WorkerHandle] = {}
        self._started = 0
        self._unusable: dict[str, str] = {}
        self._released: set[str] = set()
        """Workers whose model is done."""
        self._standby: set[str] = set()
        """Workers whose device another of ours has, though they could not tell."""
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._client.subscribe_topic(self._job.topic, lambda event: self._inbox.put(event[1]))

    def run(self, on_progress: Callable[[int, int], None]) -> None:
        last_poll, last_work, has_noticed = 0.0, time.monotonic(), False
        while True:
            if time.monotonic() - last_poll > _POLL_SECONDS:
                self._poll()
                last_poll = time.monotonic()
                items = [item for work in self.work_queues.values() for item in work.items]
                on_progress(
                    sum(item.is_finished or item.turns > 0 for item in items), len(items) or len(self._problems)
                )
            self._dispatch()
            now = time.monotonic()
            if any(worker.keys for worker in self._workers.values()):
                last_work, has_noticed = now, False
            elif self._is_done(now - last_work):
                return
            elif now - last_work > _NOTICE_SECONDS and not has_noticed:
                log.warning("waiting up to %g s for a worker: %s", self._wait, self._why_idle())
                has_noticed = True
            with suppress(queue.Empty):
                self._receive(self._inbox.get(timeout=_POLL_SECONDS))

    def close(self) -> None:
        self._drain()
        for worker in list(self._workers.values()):
            self._cancel(worker)
        CALLS.clear()  # a call cached earlier may hold a solution now known to be slower, or wrong

    def _is_done(self, idle_seconds: float) -> bool:
        """Whether the run is over, asked while no worker is ready. Raises if work is left that none can do."""
        is_late = idle_seconds > self._wait
        undone = [work for work in self.work_queues.values() if not work.is_over]
        running = sum(process.poll() is None for process in self._cluster.processes)
        if self.work_queues and not undone:  # but a worker that has yet to join or answer may have another model
            is_starting = any(time.monotonic() - worker.since < self._wait for worker in self._workers.values())
            if not is_late and (is_starting or self._started < running):
                return False
            for worker in self._workers.values():
                log.warning("the worker %s was not used: it stayed busy with other work", worker.address)
            return True
        processes = self._cluster.processes
        if processes and not running:
            raise SolventError("every worker has ended; SOLVENT_LOG_LEVEL=debug shows dask's log, and a rerun resumes")
        are_all_unusable = not self._workers and len(self._unusable) >= max(1, len(processes))
        is_hopeless = are_all_unusable and (processes or not (self.work_queues or self._awaits_better_workers))
        if not is_late and not is_hopeless:
            return False
        if len(undone) == len(self.work_queues):
            resumes = "; what was measured is recorded, and a rerun resumes" * bool(undone)
            raise SolventError(f"there is no worker to tune on: {self._why_idle()}{resumes}")
        for item in (item for work in undone for item in work.items if not item.is_finished):
            item.result = replace(item.result, failure=f"no worker with that device was free for {self._wait:g} s")
        return True

    def _why_idle(self) -> str:
        counts = Counter(
            "waiting for a device that is in use" if worker.work else "starting, or busy with other work"
            for worker in self._workers.values()
        ) + Counter("unusable" for _ in self._unusable)
        return ", ".join(f"{count} {state}" for state, count in counts.items()) or "the scheduler has none"

    def _poll(self) -> None:
        """Notices the workers that have come, gone or failed."""
        present = set(self._client.nthreads())
        ended = [worker for worker in self._workers.values() if worker.address not in present or worker.task.done()]
        self._drain()  # their last reports
        for worker in (worker for worker in ended if worker.name in self._workers):
            error = worker.task.exception() if worker.task.status == "error" else None
            is_cut_off = isinstance(error, KilledWorker) or (worker.keys and isinstance(error, OSError))
            if error and worker.address in present and not is_cut_off:
                self._refuse(worker, _reason(error))
            else:
                self._lose(worker)
        self._unusable = {address: why for address, why in self._unusable.items() if address in present}
        hosts = Counter(map(get_address_host, present))
        known = (
            {worker.address for worker in self._workers.values()}
            | self._unusable.keys()
            | self._released
            | self._standby
        )
        for address in sorted(present - known):
            self._start_task(address, len(self._cluster.processes) or hosts[get_address_host(address)])

    def _start_task(self, address: str, workers_on_host: int) -> None:
        """Submits a worker's task. It holds only text and standard functions, so the scheduler needs no Solvent."""
        job = replace(self._job, name=f"solvent-{uuid.uuid4().hex}", workers_on_host=workers_on_host)
        there: dict[str, Any] = {"workers": [address], "pure": False}
        serve = self._client.submit(pkgutil.resolve_name, "solvent.cluster.worker_task:serve", **there)
        task = self._client.submit(operator.call, serve, job.text(), key=job.name, **there)
        self._started += 1
        self._workers[job.name] = _WorkerHandle(
            job.name, address, task, Queue(job.name, self._client), time.monotonic()
        )

    def _cancel(self, worker: _WorkerHandle, has_died: bool = False) -> None:
        del self._workers[worker.name]
        worker.task.release()
        worker.requests.close()
        if worker.work and worker.keys:
            worker.work.leave(worker.name, has_died)
            self._standby.clear()

    def _lose(self, worker: _WorkerHandle) -> None:
        request = worker.work.request_of(worker.name) if worker.work and worker.keys else None
        during = f" while it had '{request.items[0].line}'" if request and len(request.items) == 1 else ""
        log.warning("the worker %s was lost%s", worker.address, during)
        self._cancel(worker, has_died=True)

    def _refuse(self, worker: _WorkerHandle, reason: str) -> None:
        log.warning("the worker %s is not used: %s", worker.address, reason)
        self._unusable[worker.address] = reason
        self._cancel(worker)

    def _dispatch(self) -> None:
        for worker in list(self._workers.values()):
            if worker.work and worker.work.is_over:  # its device may be wanted by another client
                self._released.add(worker.address)
                self._cancel(worker)
            elif worker.work and worker.keys and (request := worker.work.next_request(worker.name)):
                worker.requests.put(_text(request, worker.work.device))

    def _drain(self) -> None:
        while not self._inbox.empty():
            self._receive(self._inbox.get())

    def _receive(self, text: Any) -> None:
        try:
            message = json.loads(text)
            worker = self._workers[field(message, "name", str)]
        except (TypeError, ValueError, KeyError):  # late, or from no worker of this run
            return
        try:
            kind = field(message, "kind", str)
            if kind in ("waiting", "ready"):
                self._register(worker, field(message, "device", str), field(message, "keys", list | None) or [])
            else:
                self._accept(worker, kind, message)
        except UsageError as error:
            self._refuse(worker, f"its report cannot be read: {error}")

    def _register(self, worker: _WorkerHandle, device: str, keys: list[Any]) -> None:
        locked = frozenset(map(str, keys))
        if worker.keys:  # it died, and dask has run the task again on a new worker at the same address
            self._lose(worker)
        elif any(locked & other.keys for other in self._workers.values()):
            log.info("the worker %s stands by, as another has its %s", worker.address, device)
            self._cancel(worker)
            self._standby.add(worker.address)
        else:
            if device not in self.work_queues:
                self.work_queues[device] = WorkQueue(device, self._problems, self._budget)
            worker.work, worker.keys = self.work_queues[device], locked
            log.info("the worker %s %s %s", worker.address, "tunes on" if locked else "waits for its", device)
            if locked:
                worker.work.join(worker.name)

    def _accept(self, worker: _WorkerHandle, kind: str, message: Any) -> None:
        if not (worker.work and worker.keys and (request := worker.work.request_of(worker.name))):
            raise UsageError("it had no request")
        asked = [(worker.work.device, item.line) for item in request.items]
        if kind == "done":
            answers = list(map(_answer, field(message, "answers", list)))
            if len(answers) != len(asked) or any(
                isinstance(answer, TuningResult) and (answer.device, answer.problem) != pair
                for answer, pair in zip(answers, asked, strict=True)
            ):
                raise UsageError("it is about other problems")
            worker.work.finish(worker.name, answers)
            return
        record = Record.parse(field(message, "record", str))
        if [(record.device, record.problem)] != asked:
            raise UsageError("it is about another problem or device")
        database.add(record)
        if not request.items[0].tried:
            neighbours.introduce(record)
        for entry in record.entries if kind == "tried" else ():
            request.items[0].tried[entry.solver, entry.config] = entry.outcome
            subject = f"{entry.solver} ({entry.config}) on '{record.problem}' at {worker.address}"
            entry.outcome.report(subject, entry.reason)


def _text(request: Request, device: str) -> str:
    """A request as JSON, with the client's records of the problems to prepare, or of the timed problem's parts."""
    if request.seconds is None:
        facts: dict[str, Any] = {"problems": {item.line: list(item.tried) for item in request.items}}
    else:
        facts = {"problem": request.items[0].line, "seconds": request.seconds, "ahead": [i.line for i in request.ahead]}
    known = request.items if request.seconds is None else request.items[0].parts
    records = filter(None, (database.user_record(device, item.line) for item in known))
    return json.dumps(facts | {"records": [record.line() for record in records]})


def _answer(data: Any) -> TuningResult | str:
    return field(data, "refusal", str | None) or TuningResult.from_json(data)


def _reason(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("solvent"):
        return "Solvent is not installed there" if error.name == "solvent" else "it has an older version of Solvent"
    return str(error) if isinstance(error, SolventError) else summary(error)
