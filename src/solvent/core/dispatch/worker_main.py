"""The program of a worker. It answers requests, in JSON, on the connection that it is given."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from solvent.core import registry
from solvent.core.dispatch import selection
from solvent.core.heuristics import heuristic, size_reuse
from solvent.core.invoker import Invoker, Plan
from solvent.core.measure.find import CandidateRunner, Outcome, Trial, isolated, summary
from solvent.core.measure.timing import synchronize
from solvent.core.options import CURRENT, Options
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.core.tuning.processes import ids
from solvent.runtime import compiler, device, precision


class Requests:
    """What a worker can be asked to do. Each public method is one request."""

    _device: device.Device
    _problem: Problem
    _runner: CandidateRunner | None

    def start(self, name: str, threads: int, vendor_searches: bool, chip: dict[str, Any] | None) -> None:
        """Takes on the parent's device. Given a chip, the worker only compiles, and uses no GPU memory."""
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = vendor_searches
        if chip:
            self._device = replace(device.target(chip["arch"], chip["num_sms"]), shared_bytes=chip["shared_bytes"])
        else:
            self._device = device.named(name)

    def compile(self, problem: str, ids: tuple[str, str], launch: int) -> None:
        solution = registry.solution(registry.parse_problem(problem), self._device, *ids)
        compiler.compile_specialization(solution.plan(self._device).launches[launch].specialization)

    def configure(self, options: Any) -> None:
        CURRENT.set(Options.from_json(options))

    def open(self, problem: str) -> None:
        self._runner = None  # its memory goes first
        self._problem = registry.parse_problem(problem)
        with isolated(self._device):
            self._runner = CandidateRunner(self._problem, self._device)

    def trial(self, ids: tuple[str, str], best_seconds: float, repeats: int) -> dict[str, Any]:
        assert self._runner
        return self._trial_json(self._runner.trial(self._solution(ids), best_seconds, repeats))

    def call(self) -> dict[str, Any]:
        """Selects as the first call in a process would, and checks what that call returns."""
        assert self._runner
        heuristic.forget_uses()
        size_reuse.forget()
        choice = selection.select(self._problem, self._device, CURRENT.get())
        solution, plan = choice.chosen.solution, Plan(lambda inputs, *_: choice.run(inputs))
        whole_call = Invoker(self._problem, self._device, plan, allocates_outputs=True)
        trial = self._runner.trial(solution, repeats=0, built=whole_call)
        return {
            "ids": ids(solution),
            "source": choice.chosen.source,
            "passed_over": choice.passed_over,
            "trial": self._trial_json(replace(trial, workspace_bytes=choice.invoker.workspace_bytes)),
        }

    def race(self, finalists: list[tuple[str, str]]) -> list[float]:
        assert self._runner
        return self._runner.race([self._solution(ids) for ids in finalists])

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        try:
            synchronize(self._device)
        except RuntimeError as error:  # after a GPU fault, every call in the process fails
            trial = replace(trial, outcome=Outcome.CRASHED, seconds=None, reason=summary(error))
        fields = {name: value for name, value in vars(trial).items() if name not in ("solution", "parts")}
        return fields | {"outcome": trial.outcome.name}

    def _solution(self, ids: tuple[str, str]) -> Solution:
        return registry.solution(self._problem, self._device, *ids)


def _exit_with_parent() -> None:
    """Exits when standard input closes, as it does however the parent dies. A hung kernel does not block this."""
    os.read(0, 1)
    os._exit(0)


@precision.own_process()
def serve(requests: Requests) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.disable()  # the parent reports
    connection = Connection(int(sys.argv[1]))
    try:
        while True:
            name, *arguments = json.loads(connection.recv_bytes())
            try:
                reply = {"result": getattr(requests, name)(*arguments)}
            except Exception as error:
                reply = {"error": summary(error)}
            connection.send_bytes(json.dumps(reply).encode())
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    serve(Requests())
