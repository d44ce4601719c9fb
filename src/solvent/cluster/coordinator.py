"""The client's side: gives each worker a task and then orders, and records what comes back."""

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
from solvent.cluster.job import Job
from solvent.cluster.scheduling import Backlog, Order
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
class _Post:
    """One worker's task."""

    name: str
    address: str
    task: Future[Any]
    orders: Queue
    since: float
    backlog: Backlog | None = None
    """Known once it has described its device."""
    keys: frozenset[str] = frozenset()
    """Empty until the device is its own."""


def tune(
    problems: Sequence[Problem],
    cluster: Cluster,
    job: Job,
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
    backlogs = [backlog for _, backlog in sorted(coordinator.backlogs.items())]
    refusals = dict.fromkeys(item.refusal for backlog in backlogs for item in backlog.items if item.refusal)
    return [standing for backlog in backlogs for standing in backlog.standings()], list(refusals)


class _Coordinator:
    def __init__(
        self, problems: Sequence[Problem], cluster: Cluster, job: Job, budget: float, wait: float | None
    ) -> None:
        self._problems, self._cluster, self._client, self._budget = problems, cluster, cluster.client, budget
        self._job = replace(job, kind=cluster.kind, threads=cluster.threads, topic=f"solvent-{uuid.uuid4().hex}")
        self._wait, self._awaits_better_workers = wait or WAIT_SECONDS, wait is not None and not cluster.processes
        self.backlogs: dict[str, Backlog] = {}
        self._posts: dict[str, _Post] = {}
        self._engaged = 0
        self._unusable: dict[str, str] = {}
        self._released: set[str] = set()
        """Workers whose model is done."""
        self._spares: set[str] = set()
        """Workers whose device another of ours has, though they could not tell."""
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._client.subscribe_topic(self._job.topic, lambda event: self._inbox.put(event[1]))

    def run(self, on_progress: Callable[[int, int], None]) -> None:
        last_poll, last_work, has_noticed = 0.0, time.monotonic(), False
        while True:
            if time.monotonic() - last_poll > _POLL_SECONDS:
                self._poll()
                last_poll = time.monotonic()
                items = [item for backlog in self.backlogs.values() for item in backlog.items]
                on_progress(
                    sum(item.is_finished or item.turns > 0 for item in items), len(items) or len(self._problems)
                )
            self._dispatch()
            now = time.monotonic()
            if any(post.keys for post in self._posts.values()):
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
        for post in list(self._posts.values()):
            self._dismiss(post)
        CALLS.clear()  # a call cached earlier may hold a solution now known to be slower, or wrong

    def _is_done(self, idle_seconds: float) -> bool:
        """While no worker works. Raises if there is work, and no hope of a worker."""
        is_late = idle_seconds > self._wait
        undone = [backlog for backlog in self.backlogs.values() if not backlog.is_over]
        running = sum(process.poll() is None for process in self._cluster.processes)
        if self.backlogs and not undone:  # but a worker that has yet to join or answer may have another model
            is_starting = any(time.monotonic() - post.since < self._wait for post in self._posts.values())
            if not is_late and (is_starting or self._engaged < running):
                return False
            for post in self._posts.values():
                log.warning("the worker %s was not used: it stayed busy with other work", post.address)
            return True
        processes = self._cluster.processes
        if processes and not running:
            raise SolventError("every worker has ended; SOLVENT_LOG_LEVEL=debug shows dask's log, and a rerun resumes")
        are_all_unusable = not self._posts and len(self._unusable) >= max(1, len(processes))
        is_hopeless = are_all_unusable and (processes or not (self.backlogs or self._awaits_better_workers))
        if not is_late and not is_hopeless:
            return False
        if len(undone) == len(self.backlogs):
            resumes = "; what was measured is recorded, and a rerun resumes" * bool(undone)
            raise SolventError(f"there is no worker to tune on: {self._why_idle()}{resumes}")
        for item in (item for backlog in undone for item in backlog.items if not item.is_finished):
            item.standing = replace(item.standing, failure=f"no worker with that device was free for {self._wait:g} s")
        return True

    def _why_idle(self) -> str:
        counts = Counter(
            "waiting for a device that is in use" if post.backlog else "starting, or busy with other work"
            for post in self._posts.values()
        ) + Counter("unusable" for _ in self._unusable)
        return ", ".join(f"{count} {state}" for state, count in counts.items()) or "the scheduler has none"

    def _poll(self) -> None:
        """Notices the workers that have come, gone or failed."""
        present = set(self._client.nthreads())
        ended = [post for post in self._posts.values() if post.address not in present or post.task.done()]
        self._drain()  # their last words
        for post in (post for post in ended if post.name in self._posts):
            error = post.task.exception() if post.task.status == "error" else None
            is_cut_off = isinstance(error, KilledWorker) or (post.keys and isinstance(error, OSError))
            if error and post.address in present and not is_cut_off:
                self._refuse(post, _reason(error))
            else:
                self._lose(post)
        self._unusable = {address: why for address, why in self._unusable.items() if address in present}
        hosts = Counter(map(get_address_host, present))
        known = {post.address for post in self._posts.values()} | self._unusable.keys() | self._released | self._spares
        for address in sorted(present - known):
            self._engage(address, len(self._cluster.processes) or hosts[get_address_host(address)])

    def _engage(self, address: str, neighbours: int) -> None:
        """The task is made of the standard library's functions and text, so the scheduler needs no Solvent."""
        job = replace(self._job, name=f"solvent-{uuid.uuid4().hex}", neighbours=neighbours)
        there: dict[str, Any] = {"workers": [address], "pure": False}
        serve = self._client.submit(pkgutil.resolve_name, "solvent.cluster.worker_task:serve", **there)
        task = self._client.submit(operator.call, serve, job.text(), key=job.name, **there)
        self._engaged += 1
        self._posts[job.name] = _Post(job.name, address, task, Queue(job.name, self._client), time.monotonic())

    def _dismiss(self, post: _Post, has_died: bool = False) -> None:
        del self._posts[post.name]
        post.task.release()
        post.orders.close()
        if post.backlog and post.keys:
            post.backlog.leave(post.name, has_died)
            self._spares.clear()

    def _lose(self, post: _Post) -> None:
        order = post.backlog.order_of(post.name) if post.backlog and post.keys else None
        during = f" while it had '{order.items[0].line}'" if order and len(order.items) == 1 else ""
        log.warning("the worker %s was lost%s", post.address, during)
        self._dismiss(post, has_died=True)

    def _refuse(self, post: _Post, reason: str) -> None:
        log.warning("the worker %s is not used: %s", post.address, reason)
        self._unusable[post.address] = reason
        self._dismiss(post)

    def _dispatch(self) -> None:
        for post in list(self._posts.values()):
            if post.backlog and post.backlog.is_over:  # its device may be wanted by another client
                self._released.add(post.address)
                self._dismiss(post)
            elif post.backlog and post.keys and (order := post.backlog.next_order(post.name)):
                post.orders.put(_text(order, post.backlog.device))

    def _drain(self) -> None:
        while not self._inbox.empty():
            self._receive(self._inbox.get())

    def _receive(self, text: Any) -> None:
        try:
            message = json.loads(text)
            post = self._posts[field(message, "name", str)]
        except (TypeError, ValueError, KeyError):  # late, or from no worker of this run
            return
        try:
            kind = field(message, "kind", str)
            if kind in ("waiting", "ready"):
                self._welcome(post, field(message, "device", str), field(message, "keys", list | None) or [])
            else:
                self._accept(post, kind, message)
        except UsageError as error:
            self._refuse(post, f"its report cannot be read: {error}")

    def _welcome(self, post: _Post, device: str, keys: list[Any]) -> None:
        claimed = frozenset(map(str, keys))
        if post.keys:  # it died, and dask has run the task again on a new worker at the same address
            self._lose(post)
        elif any(claimed & other.keys for other in self._posts.values()):
            log.info("the worker %s stands by, as another has its %s", post.address, device)
            self._dismiss(post)
            self._spares.add(post.address)
        else:
            if device not in self.backlogs:
                self.backlogs[device] = Backlog(device, self._problems, self._budget)
            post.backlog, post.keys = self.backlogs[device], claimed
            log.info("the worker %s %s %s", post.address, "tunes on" if claimed else "waits for its", device)
            if claimed:
                post.backlog.join(post.name)

    def _accept(self, post: _Post, kind: str, message: Any) -> None:
        if not (post.backlog and post.keys and (order := post.backlog.order_of(post.name))):
            raise UsageError("it had no order")
        asked = [(post.backlog.device, item.line) for item in order.items]
        if kind == "done":
            answers = list(map(_answer, field(message, "answers", list)))
            if len(answers) != len(asked) or any(
                isinstance(answer, TuningResult) and (answer.device, answer.problem) != pair
                for answer, pair in zip(answers, asked, strict=True)
            ):
                raise UsageError("it is about other problems")
            post.backlog.finish(post.name, answers)
            return
        record = Record.parse(field(message, "record", str))
        if [(record.device, record.problem)] != asked:
            raise UsageError("it is about another problem or device")
        database.add(record)
        if not order.items[0].tried:
            neighbours.introduce(record)
        for entry in record.entries if kind == "tried" else ():
            order.items[0].tried[entry.solver, entry.config] = entry.outcome
            subject = f"{entry.solver} ({entry.config}) on '{record.problem}' at {post.address}"
            entry.outcome.report(subject, entry.reason)


def _text(order: Order, device: str) -> str:
    """With what the client knows: of the problems to prepare, or of the parts of the problem to time."""
    if order.seconds is None:
        facts: dict[str, Any] = {"problems": {item.line: list(item.tried) for item in order.items}}
    else:
        facts = {"problem": order.items[0].line, "seconds": order.seconds, "ahead": [i.line for i in order.ahead]}
    known = order.items if order.seconds is None else order.items[0].parts
    records = filter(None, (database.user_record(device, item.line) for item in known))
    return json.dumps(facts | {"records": [record.line() for record in records]})


def _answer(data: Any) -> TuningResult | str:
    return field(data, "refusal", str | None) or TuningResult.from_json(data)


def _reason(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("solvent"):
        return "Solvent is not installed there" if error.name == "solvent" else "it has an older version of Solvent"
    return str(error) if isinstance(error, SolventError) else summary(error)
