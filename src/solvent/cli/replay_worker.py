"""The program of replay's worker, which also times as the benchmark does."""

from __future__ import annotations

from typing import Any

from solvent.cli import peer
from solvent.core import registry
from solvent.core.find import isolated
from solvent.core.problem import Problem
from solvent.core.timing import synchronize
from solvent.core.worker import Requests, serve
from solvent.errors import SolventError


class _TimingRequests(Requests):
    def configure(self, options: Any) -> None:
        super().configure(options)
        peer.let_pytorch_tune()

    def time(self, line: str, ids: tuple[str, str]) -> dict[str, Any]:
        solution = registry.solution(self._alone(line), self._device, *ids)
        return self._facts(peer.timed(solution, self._device))

    def pytorch(self, line: str) -> float | None:
        """On a GPU a failure raises, so that this process is replaced: the next solver would be blamed for it."""
        problem = self._alone(line)
        seconds = peer.pytorch_seconds(problem, self._device)
        synchronize(self._device)
        if seconds is None and self._device.is_gpu and peer.has_peer(problem, self._device):
            raise SolventError("its call failed or ran out of memory")
        return seconds

    def peaks(self, line: str) -> peer.Peaks:
        with isolated(self._device):
            return peer.peaks(self._alone(line), self._device)

    def _alone(self, line: str) -> Problem:
        """Frees the tensors of the last check, as timing has its own."""
        self._examiner = None
        return registry.parse_problem(line)


if __name__ == "__main__":
    serve(_TimingRequests())
