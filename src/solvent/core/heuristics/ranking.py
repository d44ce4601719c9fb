"""Orders a problem's solutions by what is known: the user's record, the shipped one, then the heuristic."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from solvent.core import registry, switches
from solvent.core.db import database, kernel_checks, shipped
from solvent.core.db.records import Entry, Record
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.candidates import Rules
from solvent.core.measure.find import Outcome
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.errors import NotApplicableError
from solvent.runtime import environment
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

_CLEAR_LEAD = 1.3


@dataclass(frozen=True)
class Ranked:
    """A solution in a ranking, with what is known of it."""

    solution: Solution
    source: str = "heuristic"
    seconds: float | None = None
    verified: tuple[Entry, Device] | None = None
    """The entry of a check that it passed on this problem, and the device."""
    is_suspect: bool = False
    """Whether the solution has failed to run, or was wrong with other code or another compiler."""
    estimate: float | None = None
    """The heuristic's seconds, where none are recorded."""
    is_reused: bool = False
    """Whether this process runs the same kernels, checked, on another size."""

    @property
    def is_verified(self) -> bool:
        """Whether today's code has passed on this problem. It costs a plan, so a ranking does not ask."""
        entry, device = self.verified or (None, None)
        return bool(entry and device and entry.is_current(self.solution, device))

    @property
    def expected_seconds(self) -> float | None:
        return self.seconds or self.estimate


def _may_beat(guess: Ranked, winner: Ranked) -> bool:
    """Whether a solver that a shipped record omits is likely to be clearly faster than its winner."""
    return not (guess.estimate and winner.seconds) or guess.estimate * _CLEAR_LEAD < winner.seconds


class Ranker:
    """What the records say about one problem. Switches, workarounds and limits apply here, not in the store."""

    def __init__(self, problem: Problem, device: Device, settings: Options) -> None:
        self.problem, self.device, self.settings = problem, device, settings
        self._rules = Rules(problem, device, settings)
        self.limit = self._rules.limit
        self.defaults = self._rules.offered()
        """Find's solutions, and those that only the workspace limit keeps from it."""
        identity, line = device.identity, str(problem)
        self._tiers = {
            "system-db": self._resolve(shipped.record(device, line)),
            "user-db": self._resolve(database.user_record(identity, line)),
        }
        self.entries = self._tiers["system-db"] | self._tiers["user-db"]
        self.rejected = {
            solution: entry
            for solution, entry in self.entries.items()
            if entry.outcome.rejects and self.is_current(solution)
        }

    def is_current(self, solution: Solution) -> bool:
        return solution in self.entries and self.entries[solution].is_current(solution, self.device)

    def measured(self, conclusively: bool) -> set[Solver[Any]]:
        """The solvers with an entry. Not configs, as one that a later release adds must not unsettle a choice."""
        return {
            solution.solver
            for solution, entry in self.entries.items()
            if not entry.outcome.rejects and not (conclusively and entry.outcome.is_inconclusive)
        }

    @functools.cached_property
    def guesses(self) -> dict[Solution, float | None]:
        """The heuristic's order and times, whatever this problem's own records say."""
        return heuristic.guesses(self.defaults, self._space, self.device, self.limit, bool(self.settings.cuda_graphs))

    def _space(self) -> list[Solution]:
        """What tuning tries, and what is compiled already though its solver does not put it forward for this size."""
        space = [s for s in self._rules.offered(whole_space=True) if not self._needs_opt_in(s)]
        offered, solvers = set(space), {solution.solver for solution in space}
        return space + [
            s
            for s in heuristic.earlier_choices(self.problem, self.device)
            if s.solver in solvers and s not in offered and not self._rules.why_forbidden(s)
            if s.solver.configs_named(self.problem, self.device, [str(s.config)])
        ]

    def ranking(self) -> list[Ranked]:
        """The solutions, the best first. To spare planning, only the first is held to the workspace limit."""
        winners = {source: self._timed(source) for source in self._tiers}
        measured = {solution.solver for solution in self.entries}
        is_complete = any(winners.values()) and not any(
            s.solver not in measured and self.limit.allows(s) for s in self.defaults
        )
        guesses = dict.fromkeys(self.defaults) if is_complete else self.guesses
        order = self._from_first_allowed(
            self.describe(s, estimate=guesses[s])
            for s in sorted(guesses, key=self._needs_opt_in)
            if s not in self.rejected
        )
        for source, entries in self._tiers.items():
            timed = [self.describe(solution, source, entries[solution].seconds) for solution in winners[source]]
            # A record made with the favourite switched off does not say that anything beats it.
            unbeaten = order[:1] if order and order[0].solution.solver not in {s.solver for s in entries} else []
            if source == "system-db" and timed:
                unbeaten = [ranked for ranked in unbeaten if _may_beat(ranked, timed[0])]
            order = [*unbeaten, *timed, *order]
        unique: dict[Solution, Ranked] = {}
        for ranked in order:
            unique.setdefault(ranked.solution, ranked)
        return self._from_first_allowed(sorted(unique.values(), key=lambda ranked: ranked.is_suspect))

    def untuned(self) -> Solution:
        """What would run if the user had no record of the problem."""
        return next(iter(self._timed("system-db") or sorted(self.guesses, key=self._needs_opt_in)))

    def without_rejected(self) -> list[Ranked]:
        """The ranking within the limit, less kernels that have failed elsewhere. It plans all, so it is slower."""
        allowed = (ranked for ranked in self.ranking() if self.limit.allows(ranked.solution))
        return [ranked for ranked in allowed if kernel_checks.has_passed(ranked.solution, self.device) is not False]

    def contenders(self, ranking: Sequence[Ranked]) -> list[Solution]:
        """What a full Find tries of a ranking: the defaults, and the best so far, which tuning may have found."""
        return [r.solution for r in ranking if r is ranking[0] or r.solution in self.defaults]

    def exactly(self, solution: Solution) -> Ranked:
        """The solution that a user names, or an error if the settings rule it out."""
        if reason := self._rules.why_forbidden(solution) or self.limit.why_exceeded(solution):
            raise NotApplicableError(f"{solution} cannot run: {reason}")
        return next((ranked for ranked in self.ranking() if ranked.solution == solution), self.describe(solution))

    def describe(
        self, solution: Solution, source: str = "heuristic", seconds: float | None = None, estimate: float | None = None
    ) -> Ranked:
        outcome = self.entries[solution].outcome if solution in self.entries else Outcome.UNCHECKED
        verified = (self.entries[solution], self.device) if outcome is Outcome.VERIFIED else None
        return Ranked(solution, source, seconds, verified, outcome is Outcome.FAILED or outcome.rejects, estimate)

    def failure(self, solution: Solution) -> str:
        entry = self.entries[solution]
        return f"{solution} is recorded as {entry.outcome.value} ({entry.reason}); `solvent db clear` forgets that"

    def _timed(self, source: str) -> list[Solution]:
        """A record's timed solutions, the fastest first. A shipped one omits a vendor known to be slow or wrong."""
        entries = self._tiers[source]
        timed = [s for s, e in entries.items() if e.outcome is Outcome.VERIFIED and e.seconds and self._may_run(s)]
        if source == "system-db":
            timed = [s for s in timed if s.solver.family != "vendor" or s == self.defaults[0]]
            timed = [s for s in timed if not self._needs_opt_in(s)]
        timed.sort(key=lambda solution: entries[solution].seconds or 0)
        if timed and source == "user-db" and self.limit.is_default and (reason := self.limit.why_exceeded(timed[0])):
            environment.warn_once(f"a stored solution is skipped: {timed[0]} {reason}")
        return list(itertools.dropwhile(lambda solution: not self.limit.allows(solution), timed))

    def _needs_opt_in(self, solution: Solution) -> bool:
        """Whether the solver loses exact zeros and is not switched on. Programs that dilate a mask rely on them."""
        return not (solution.solver.keeps_zeros or switches.switch(solution.solver, tuple(self.settings.switches)))

    def _from_first_allowed(self, order: Iterable[Ranked]) -> list[Ranked]:
        return list(itertools.dropwhile(lambda ranked: not self.limit.allows(ranked.solution), order))

    def _may_run(self, solution: Solution) -> bool:
        return solution not in self.rejected and not self._rules.why_forbidden(solution)

    def _resolve(self, record: Record | None) -> dict[Solution, Entry]:
        """Each solution's entry for today's code and compiler, or else its newest, as a hint."""
        if record is None:
            return {}
        solvers = {solver.id: solver for solver in registry.solvers_for(self.problem)}
        configs = {solver: self._configs_of(solver, record) for solver in solvers.values()}
        found: dict[Solution, Entry] = {}
        best = record.best
        for entry in record.entries:
            solver = solvers.get(entry.solver)
            config = configs[solver].get(entry.config) if solver else None
            if solver is None or config is None:
                self._report_miss(entry, entry is best)
                continue
            solution = Solution(self.problem, solver, config)
            if solution not in found or not found[solution].is_current(solution, self.device):
                found[solution] = entry
        return found

    def _configs_of(self, solver: Solver[Any], record: Record) -> dict[str, Config]:
        names = [entry.config for entry in record.entries if entry.solver == solver.id]
        if not names or solver.why_not(self.problem, self.device):
            return {}
        return solver.configs_named(self.problem, self.device, names)

    def _report_miss(self, entry: Entry, was_chosen: bool) -> None:
        if was_chosen or log.isEnabledFor(logging.INFO):
            try:
                registry.solution(self.problem, self.device, entry.solver, entry.config)
            except NotApplicableError as error:
                (environment.warn_once if was_chosen else log.info)(f"a stored solution is skipped: {error}")
