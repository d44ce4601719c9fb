"""The program of replay's worker, which also times as the benchmark does."""

from __future__ import annotations

from typing import Any

from solvent.cli.bench import baseline
from solvent.core import registry
from solvent.core.dispatch.worker_main import Requests, serve
from solvent.core.measure.find import isolated
from solvent.core.measure.timing import synchronize
from solvent.core.problem import Problem
from solvent.errors import SolventError


class _TimingRequests(Requests):
    def configure(self, options: Any) -> None:
        super().configure(options)
        baseline.let_pytorch_tune()

    def time(self, line: str, ids: tuple[str, str]) -> dict[str, Any]:
        solution = registry.solution(self._alone(line), self._device, *ids)
        return self._trial_json(baseline.timed(solution, self._device))

    def pytorch(self, line: str) -> float | None:
        """PyTorch's time. On a GPU a failure raises, so that a new worker runs the next solver."""
        problem = self._alone(line)
        seconds = baseline.pytorch_seconds(problem, self._device)
        synchronize(self._device)
        if seconds is None and self._device.is_gpu and baseline.has_baseline(problem, self._device):
            raise SolventError("its call failed or ran out of memory")
        return seconds

    def peaks(self, line: str) -> baseline.Peaks:
        with isolated(self._device):
            return baseline.peaks(self._alone(line), self._device)

    def _alone(self, line: str) -> Problem:
        """Parses the problem, and frees the tensors of the last check, as timing has its own."""
        self._runner = None
        return registry.parse_problem(line)


if __name__ == "__main__":
    serve(_TimingRequests())
