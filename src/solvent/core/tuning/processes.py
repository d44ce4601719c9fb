"""Compiles and runs candidates in other processes, so that a crash or a hang costs one candidate."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from multiprocessing.connection import Pipe
from typing import Any

import torch

from solvent.core.measure.find import Outcome
from solvent.core.solver import Solution
from solvent.errors import SolventError
from solvent.runtime.compiler import Specialization, compile_together, is_cached, usable_cores
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

PROGRAM = "solvent.core.dispatch.worker_main"
_FEW_KERNELS = 6
"""Up to this many kernels compile in threads, which finish before other processes could start."""
_START_SECONDS = 300
_COMPILE_SECONDS = 300
_MAX_COMPILERS = 32
_SENT_FROM_OUTSIDE = (1, 2, 9, 15)  # HUP, INT, KILL and TERM: a scheduler or a full host, not the candidate


class WorkerError(SolventError):
    """A request failed."""


class WorkerLostError(WorkerError):
    """The worker died, or was killed for not answering, during a request."""

    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome


_Job = Future[WorkerLostError | None]


def ids(solution: Solution) -> tuple[str, str]:
    return solution.solver.id, str(solution.config)


class Worker:
    """A worker process. A fork would inherit CUDA's state, and `spawn` would run the user's script again."""

    def __init__(self, device: Device, only_compiles: bool = False, program: str = PROGRAM) -> None:
        chip = {name: getattr(device, name) for name in ("arch", "num_sms", "shared_bytes")} if only_compiles else None
        self._start_request = (
            "start",
            str(device.torch_device),
            torch.get_num_threads(),
            torch.backends.cudnn.benchmark,
            chip,
        )
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", program, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )

    def wait_until_ready(self) -> None:
        try:
            self.ask(_START_SECONDS, *self._start_request)
        except WorkerError as error:  # no candidate is to blame
            raise SolventError(f"a worker could not start: {error}") from None

    def ask(self, seconds: float, *request: Any) -> Any:
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            if not self._connection.poll(seconds):
                self.kill()
                raise WorkerLostError(f"no answer in {seconds:g} s", Outcome.HUNG)
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            status = self._process.returncode or 0
            self.kill()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            outcome = Outcome.INTERRUPTED if -status in _SENT_FROM_OUTSIDE else Outcome.CRASHED
            raise WorkerLostError(f"its process died ({cause})", outcome) from None
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any assembler that it has started
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        if self._process.stdin:
            self._process.stdin.close()


class Compilers:
    """Fills the kernel cache from several processes, in the order asked. Threads would queue for the GIL."""

    def __init__(self, device: Device) -> None:
        self._device = device
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's processes share the cores
        share = (usable_cores() - 1) // (max(1, int(ranks)) if ranks.isdecimal() else 1)
        self._threads = ThreadPoolExecutor(max(1, min(share, _MAX_COMPILERS)))
        self._workers: dict[int, Worker] = {}
        self._jobs: dict[Specialization, _Job] = {}
        self._needs: dict[Solution, list[_Job]] = {}
        self._queue: dict[_Job, tuple[Solution, int]] = {}
        self._lock, self._closed = threading.Lock(), False

    def expect(self, solutions: Iterable[Solution], urgent: bool = True) -> None:
        """Queues the solutions' kernels in this order: at the front if `urgent`, or else at the back."""
        queue: dict[_Job, tuple[Solution, int]] = {}
        known = len(self._jobs)
        for solution in solutions:
            if solution not in self._needs:
                self._needs[solution] = [
                    self._jobs.setdefault(v, Future()) for v in solution.specializations(self._device)
                ]
            for index, job in enumerate(self._needs[solution]):
                queue.setdefault(job, (solution, index))
        with self._lock:
            queue = queue | self._queue if urgent else self._queue | queue
            self._queue = {job: task for job, task in queue.items() if not (job.running() or job.done())}
        for _ in range(len(self._jobs) - known):
            self._threads.submit(self._compile_next)

    def wait_for(self, solution: Solution) -> WorkerLostError | None:
        """Waits for the solution's kernels. Tells how the compiler crashed or hung on one, if it did."""
        return next(filter(None, (job.result() for job in self._needs[solution])), None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            workers, waiting, self._queue = list(self._workers.values()), self._queue, {}
        for job in waiting:  # another thread may be waiting for it
            job.set_result(None)
        for worker in workers:
            worker.kill()

    def _compile_next(self) -> None:
        with self._lock:
            if self._closed:
                return
            job = next(iter(self._queue))
            task = self._queue.pop(job)
            job.set_running_or_notify_cancel()
        try:
            job.set_result(self._compile(*task))
        except Exception as error:
            job.set_exception(error)

    def _compile(self, solution: Solution, index: int) -> WorkerLostError | None:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                return None
            is_new = thread not in self._workers
            if is_new:
                self._workers[thread] = Worker(self._device, only_compiles=True)
            worker = self._workers[thread]
        try:
            if is_new:
                worker.wait_until_ready()
            worker.ask(_COMPILE_SECONDS, "compile", str(solution.problem), ids(solution), index)
        except WorkerLostError as error:
            with self._lock:
                del self._workers[thread]
            return WorkerLostError(f"while compiling, {error}", error.outcome)
        except WorkerError:  # an ordinary error, which the trial will meet and report
            pass
        return None


def compile_ahead(solutions: Sequence[Solution], device: Device) -> None:
    """Fills the kernel cache. A failure is left for whoever needs that kernel to meet."""
    missing = {v for solution in solutions for v in solution.specializations(device) if not is_cached(v)}
    log.info("compiling %d kernels", len(missing))
    if len(missing) <= _FEW_KERNELS or usable_cores() <= 2:
        compile_together(missing)
        return
    solutions = [solution for solution in solutions if missing.intersection(solution.specializations(device))]
    with closing(Compilers(device)) as compilers:
        compilers.expect(solutions)
        for solution in solutions:
            compilers.wait_for(solution)
