"""Chooses the solution for a problem, searching first only if the settings ask for that."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from solvent.core.calls import CALLS
from solvent.core.db import database, kernel_checks
from solvent.core.dispatch.choice import Choice
from solvent.core.heuristics import heuristic, size_reuse
from solvent.core.heuristics.candidates import Rules
from solvent.core.heuristics.ranking import Ranked, Ranker
from solvent.core.heuristics.record_trials import find_and_remember
from solvent.core.measure.find import MEASURING
from solvent.core.options import CURRENT, Options, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.core.tuning import tune
from solvent.errors import NotApplicableError
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

DRY_RUN: ContextVar[Any] = ContextVar("solvent_dry_run", default=None)
"""The dry run of a model that is under way, if any. It is no part of a cache key, so a warm call passes it by."""
_done: BoundedCache[tuple[Problem, str], set[Solution | str]] = BoundedCache(8192)
"""The solutions that this process has searched, and the enforce settings that it has carried out."""


@contextmanager
def dry_running(dry_run: Any) -> Iterator[None]:
    """Makes `dry_run.select` answer in place of `select`. Backward passes stay on this thread, to be heard too."""
    token = DRY_RUN.set(dry_run)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        DRY_RUN.reset(token)


def select(problem: Problem, device: Device, settings: Options) -> Choice:
    token = CURRENT.set(settings)  # a solver selects for its parts by these, and a backward pass has none current
    try:
        return _select(problem, device, resolved(settings))
    finally:
        CURRENT.reset(token)


def _select(problem: Problem, device: Device, settings: Options) -> Choice:
    if dry_run := DRY_RUN.get():
        return dry_run.select(problem, device, settings)  # type: ignore[no-any-return]
    may_search = settings.find_mode != "fast" or settings.find_enforce != "none"
    is_deferred = may_search and device.is_capturing()
    searched = False
    if may_search and not is_deferred:
        with MEASURING:
            searched = _search(problem, device, settings)
    rank_again = functools.partial(_ranking, problem, device, settings)
    if not may_search:
        rules = Rules(problem, device, settings)
        if ranked := size_reuse.reused_choice(problem, device, settings, rules):
            with suppress(NotApplicableError):
                return Choice([ranked], device, settings, (), rules.limit, rank_again)
    ranker = Ranker(problem, device, settings)
    ranking = [replace(r, source="find") if searched and r.source == "user-db" else r for r in ranker.ranking()]
    failures = [*map(ranker.failure, ranker.rejected)]
    choice = Choice(ranking, device, settings, failures, ranker.limit, rank_again)
    choice.cacheable &= not is_deferred
    heuristic.note_use(choice.chosen.solution, device)
    if choice.cacheable and choice.chosen is ranking[len(choice.passed_over)]:  # and so is no mere fallback
        size_reuse.note(choice.chosen, device, settings)
    return choice


def _ranking(problem: Problem, device: Device, settings: Options) -> list[Ranked]:
    return Ranker(problem, device, settings).ranking()


def enforce(problem: Problem, device: Device, settings: Options) -> bool:
    """Tunes or cleans, if `find_enforce` says so. Tells whether that settles the search."""
    policy = settings.find_enforce
    if policy == "clean":
        database.remove(device.identity, str(problem))
    elif policy in ("search", "search_update"):
        for result in tune.tune([problem], device, settings, afresh=policy == "search_update"):
            if result.failure:
                log.warning("'%s' could not be tuned: %s", problem, result.failure)
    return policy in ("clean", "search", "search_update")


def wanted(ranker: Ranker, ranking: Sequence[Ranked]) -> Sequence[Solution]:
    """The solutions that the Find mode asks to have measured, the likely winners first."""
    settings = ranker.settings
    if settings.find_mode == "normal" or settings.find_enforce == "update":
        return ranker.contenders(ranking)
    if settings.find_mode == "fast":
        return []
    measured = ranker.measured(conclusively=not any(ranked.seconds for ranked in ranking))
    return [ranked.solution for ranked in ranking if ranked.solution.solver not in measured]


def _search(problem: Problem, device: Device, settings: Options) -> bool:
    """Does what the settings ask for, once in a process. Tells whether anything was measured."""
    key, policy = (problem, device.identity), str(settings.find_enforce)
    done = _done.get(key, set())
    _done.put(key, done)
    if policy in done:
        return False
    if enforce(problem, device, settings):
        done.add(policy)
        return policy != "clean"
    ranker = Ranker(problem, device, settings)
    ranking = ranker.without_rejected()
    if not any(ranked.seconds for ranked in ranking):  # whatever beat them is now switched off
        done -= {solution for solution, entry in ranker.entries.items() if entry.outcome.is_inconclusive}
    solutions = [solution for solution in wanted(ranker, ranking) if solution not in done]
    done.update(solutions)
    return bool(solutions) and find_and_remember(solutions, device)


def forget() -> None:
    """Drops all that is held in memory, as if the process were new."""
    CALLS.clear()
    _done.clear()
    database.forget()
    heuristic.forget()
    size_reuse.forget()
    kernel_checks.forget()
