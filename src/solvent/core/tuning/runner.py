"""Runs candidates in a worker, and replaces the worker when one takes it down."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from solvent.core import registry
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.core.tuning.processes import PROGRAM, Compilers, Worker, WorkerError, WorkerLostError, ids
from solvent.errors import UsageError
from solvent.runtime.device import Device

_SETUP_SECONDS = 120


class CallResult(NamedTuple):
    """What became of a call that chose its own solution."""

    trial: Trial
    source: str
    passed_over: Sequence[str] = ()
    """Why the call could not use the solutions that it would have preferred."""


def check_seconds(budget: float, timeout: float | None) -> None:
    for name, seconds in (("budget", budget), ("timeout", 1 if timeout is None else timeout)):
        if not isinstance(seconds, int | float) or not 0 < seconds <= (math.inf if name == "budget" else 1e5):
            raise UsageError(f"{name} must be a positive number of seconds, not {seconds!r}")


class WorkerRunner:
    """Runs the trials of one thread in a worker. Raises WorkerError for trouble that is no candidate's fault."""

    def __init__(
        self, device: Device, settings: Options, compilers: Compilers, timeout: float | None, program: str = PROGRAM
    ) -> None:
        """`compilers` must expect each solution before its trial. Another `program` may serve further requests."""
        self._device, self._compilers, self._timeout, self._program = device, compilers, timeout, program
        self._settings = settings._replace(find_mode="fast", find_enforce="none")
        """The worker's settings, under which it starts no search of its own."""
        self._worker: Worker | None = None
        self._opened: Problem | None = None
        self._is_interrupted = False

    def trial(self, solution: Solution, best_seconds: float, repeats: int) -> Trial:
        worker, timeout = self._worker_for(solution.problem), self._timeout_for(solution.problem)
        if crash := self._compilers.wait_for(solution):
            return Trial(solution, crash.outcome, reason=str(crash))
        return self._survived(solution, lambda: worker.ask(timeout, "trial", ids(solution), best_seconds, repeats))

    def call(self, problem: Problem) -> CallResult:
        reply = self._worker_for(problem).ask(self._timeout_for(problem), "call")
        solution = registry.solution(problem, self._device, *reply["ids"])
        return CallResult(self._received(solution, reply["trial"]), reply["source"], reply["passed_over"])

    def race(self, finalists: Sequence[Solution]) -> list[float]:
        problem = finalists[0].problem
        timeout = self._timeout_for(problem) * len(finalists)
        return list(self._worker_for(problem).ask(timeout, "race", list(map(ids, finalists))))

    def ask(self, request: str, problem: Problem, *arguments: Any, min_timeout: float = 0) -> Any:
        """Makes a request that only this `program` serves. It may drop the data of the problem that is open."""
        self._opened = None
        return self._started().ask(max(self._timeout_for(problem), min_timeout), request, str(problem), *arguments)

    def attempt(self, request: str, solution: Solution) -> Trial:
        """Like `ask`, for a request that runs a solution and is answered with a trial."""
        return self._survived(solution, lambda: self.ask(request, solution.problem, ids(solution)))

    def interrupt(self) -> None:
        """Ends the request under way, and refuses later ones. Any thread may call this."""
        self._is_interrupted = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        """Ends the worker. The next request starts a new one."""
        if self._worker:
            self._worker.kill()
        self._worker = self._opened = None

    def _survived(self, solution: Solution, ask: Callable[[], Any]) -> Trial:
        """The trial that the worker answers with. If the worker is lost meanwhile, that is the solution's outcome."""
        try:
            return self._received(solution, ask())
        except WorkerLostError as error:
            self.close()
            if self._is_interrupted:
                raise
            return Trial(solution, error.outcome, reason=str(error))

    def _received(self, solution: Solution, facts: Any) -> Trial:
        trial = Trial(solution, **facts | {"outcome": Outcome[facts["outcome"]]})
        if trial.outcome.is_fault:  # a wrong kernel may have written anywhere
            self.close()
        return trial

    def _timeout_for(self, problem: Problem) -> float:
        """Seconds allowed for a candidate: far more than any sound solver takes, as one that hangs is rejected."""
        return self._timeout or 60 + (problem.flops + problem.bytes) / (1e10 if self._device.is_gpu else 1e8)

    def _started(self) -> Worker:
        if self._is_interrupted:
            raise WorkerError("it was interrupted")
        if self._worker is None:
            self._worker = Worker(self._device, program=self._program)
            self._worker.wait_until_ready()
            self._worker.ask(_SETUP_SECONDS, "configure", self._settings._asdict())
        return self._worker

    def _worker_for(self, problem: Problem) -> Worker:
        worker = self._started()
        if self._opened != problem:
            worker.ask(_SETUP_SECONDS + self._timeout_for(problem), "open", str(problem))
            self._opened = problem
        return worker
