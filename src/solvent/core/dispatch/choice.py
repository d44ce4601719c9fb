"""Turns a ranking into the function that a warm call runs."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence

from solvent.core.db import kernel_checks
from solvent.core.dispatch import diagnostics
from solvent.core.heuristics.ranking import Ranked
from solvent.core.heuristics.record_trials import remember
from solvent.core.heuristics.workspace_limit import WorkspaceLimit
from solvent.core.invoker import Invoker, Tensors
from solvent.core.measure.find import MEASURING, Outcome, summary
from solvent.core.options import Options
from solvent.errors import NotApplicableError
from solvent.runtime.device import Device, is_out_of_memory

log = logging.getLogger("solvent")


class Choice:
    """The first solution of a ranking that builds and can be trusted. Call `run` with the inputs."""

    def __init__(
        self,
        ranking: Sequence[Ranked],
        device: Device,
        settings: Options,
        failures: Sequence[str] = (),
        limit: WorkspaceLimit | None = None,
        rank_again: Callable[[], Sequence[Ranked]] | None = None,
    ) -> None:
        """`rank_again` serves a call that runs out of memory, so that the ranking and its plans need not be kept."""
        self._rank, self._device, self._limit = rank_again or functools.partial(list, ranking), device, limit
        self.passed_over: list[str] = []
        """Why each solution that ranks above the chosen one could not be used."""
        self.cacheable = True
        """False if a graph capture deferred a check or a search, so that the choice must not be cached."""
        found = self._first_usable(ranking)
        if found is None:
            raise NotApplicableError(
                "every solver failed:" + "".join(f"\n  {line}" for line in (*failures, *self.passed_over))
            )
        self.chosen, self.invoker = found
        solution = self.chosen.solution
        log.info("%s: %s (%s) by %s", solution.problem, solution.solver, solution.config, self.chosen.source)
        # The watcher refers to this choice, and such a cycle waits for the garbage collector. So it is optional.
        self._watched = None
        if diagnostics.is_watching(settings):
            self._watched = diagnostics.watched(self._run, lambda: self.chosen.solution, device, settings)

    @property
    def run(self) -> Callable[[Tensors], Tensors]:
        return self._watched or self._run

    def _run(self, inputs: Tensors) -> Tensors:
        try:
            return self.invoker.unchecked(inputs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self._device.is_capturing() or self._may_have_updated(self.chosen):
                raise
            shortage = error.with_traceback(None)  # its frames hold the failed attempt's memory
        try:
            return self._run_leaner(inputs, shortage)
        finally:
            del shortage  # or a cycle through this frame would keep the inputs alive

    def _run_leaner(self, inputs: Tensors, shortage: BaseException) -> Tensors:
        """Tries solutions with less workspace, and keeps the first that runs."""
        problem, empty = self.invoker.problem, self._device.allocator()
        with self._device.made_current():
            for spec in problem.outputs:  # raises if no solver could help
                empty(tuple(spec.shape), tuple(spec.strides), spec.dtype)
        limit, ranking = self._workspace(self.chosen), self._rank()
        while found := self._first_usable([r for r in ranking if self._workspace(r) < limit]):
            ranked, invoker = found
            try:
                outputs = invoker.unchecked(inputs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._may_have_updated(ranked):
                    raise
                limit = self._workspace(ranked)
                continue
            names = self.chosen.solution.solver, problem, ranked.solution.solver, ranked.solution.config
            log.warning("%s ran out of memory on '%s', so %s (%s) replaces it", *names)
            self.chosen, self.invoker = found
            return outputs
        try:
            raise shortage
        finally:
            del shortage

    def _may_have_updated(self, ranked: Ranked) -> bool:
        """Whether a run that ran out of memory may have changed an input already, so that a retry would do it twice.

        Kernels have all their memory before the first launch, but PyTorch's operators allocate as they go.
        """
        return bool(ranked.solution.problem.updated) and not ranked.solution.specializations(self._device)

    def _workspace(self, ranked: Ranked) -> float:
        """The solution's workspace in bytes. The vendor's is unknown, and counts as infinite."""
        try:
            solver = ranked.solution.solver
            return math.inf if solver.family == "vendor" else ranked.solution.plan(self._device).workspace_bytes
        except Exception:
            return math.inf

    def _first_usable(self, ranking: Sequence[Ranked]) -> tuple[Ranked, Invoker] | None:
        for ranked in ranking:
            solution = ranked.solution
            if self._limit and not self._limit.allows(solution):
                continue
            try:
                invoker = solution.build_offered(self._device)
            except Exception as error:  # a kernel that does not compile must not end the user's job
                log.warning("%s could not be built: %s", solution, error)
                self.passed_over.append(f"{solution}: {summary(error)}")
                continue
            trusted = self._is_trusted(ranked)
            if trusted is None:
                if substitute := self._first_usable([r for r in ranking if self._is_fallback(r)]):
                    return substitute
                log.warning("%s runs unchecked", solution)
            if trusted is not False:
                return ranked, invoker
        return None

    def _is_fallback(self, ranked: Ranked) -> bool:
        """Whether this may replace a kernel that cannot be checked now. A CUDA graph gets no slow composition."""
        if self._device.is_capturing() and ranked.solution.solver.family != "vendor":
            return False
        return not ranked.is_suspect and bool(kernel_checks.has_passed(ranked.solution, self._device))

    def _is_trusted(self, ranked: Ranked) -> bool | None:
        """Whether the solution may run. Checks its kernels on first use, and gives None if it cannot do that now."""
        if ranked.is_reused:
            return True
        solution, device = ranked.solution, self._device
        passed = kernel_checks.has_passed(solution, device)
        if ranked.is_verified and passed is not False:
            return True
        reason = "its kernel has failed a check on this device"
        if passed is None or (passed and ranked.is_suspect):
            if device.is_capturing():
                self.cacheable = False
                return None
            with MEASURING:
                if not ranked.is_suspect and kernel_checks.has_passed(solution, device):  # by another thread
                    return True
                trial = kernel_checks.check(solution, device, may_shrink=not ranked.is_suspect)
                remember([trial], device)
            if trial.outcome is Outcome.OUT_OF_MEMORY:
                return None
            passed, reason = trial.outcome is Outcome.VERIFIED, str(trial.reason)
        if not passed:
            self.passed_over.append(f"{solution}: {reason}")
        return passed
