"""Selects a solution for a convolution whose kernel also makes a neighbouring pass, where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from solvent.core import switches
from solvent.core.calls import is_traced
from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import select
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Solution, Solver
from solvent.errors import NotApplicableError
from solvent.framework import payload
from solvent.framework.dispatch import Run, runner
from solvent.kernels import sm90
from solvent.ops.conv.problem import ConvProblem
from solvent.runtime.device import Device, describe
from solvent.runtime.torch_internals import no_dispatch_modes

P = TypeVar("P", bound=Problem)
Pays = Callable[[P, Device, Options], bool]
Plain = Callable[[Solution], Solution | None]
"""Gives the solution of the plain convolution that runs the same instance, if there is one."""


def has_hopper_kernels(device: torch.device) -> bool:
    return not sm90.why_unavailable(describe(device))


def is_available(solver: Solver[P], problem: P, device: Device, settings: Options) -> bool:
    switch = switches.switch(solver, settings.switches)
    return not ((switch and not switch.on) or solver.why_not(problem, device))


def loses_at_most(
    seconds: float, conv: ConvProblem, can_fuse: Callable[[Solution], Any], device: Device, settings: Options
) -> bool:
    """Whether a solution that can fuse is at most this much slower than the plain problem's best."""
    first, *_ = ranking = Ranker(conv, device, settings).ranking()
    able = next((ranked for ranked in ranking if can_fuse(ranked.solution)), None)
    if not (able and able.expected_seconds and first.expected_seconds):
        return able is first
    return able.expected_seconds - first.expected_seconds <= seconds


def choice_if(pays: Pays[P], plain: Plain, problem: P, device: Device, settings: Options) -> Choice | None:
    try:
        choice = select(problem, device, settings) if pays(problem, device, settings) else None
    except NotApplicableError:  # the separate layers may still run, and otherwise say why not
        return None
    if not choice or not (solution := plain(choice.chosen.solution)):
        return None
    # The plain problem's ranking picks the instance. It must lean towards this one, or each size would compile another.
    heuristic.note_use(solution, device)
    return choice


def at_first_sizes(problem: P) -> P | None:
    """A traced problem with the sizes of the call that is being captured. None if one depends on a tensor's values."""
    text, symbols = payload.encode_problem(problem)
    if None in (sizes := [symbol.node.hint for symbol in symbols]):
        return None
    return payload.decode_problem(text, sizes, {problem.direction: type(problem)}) if sizes else problem  # type: ignore[return-value]


def runner_if(
    pays: Pays[P], plain: Plain, problem: P, device: torch.device, settings: Options
) -> tuple[Run, bool] | None:
    """Like `runner`, but None where fusing does not pay. A graph with symbolic sizes decides by its first ones."""
    if not is_traced():
        choice = choice_if(pays, plain, problem, describe(device), settings)
        return (choice.run, choice.cacheable) if choice else None
    if not (first := at_first_sizes(problem)):
        return None
    with no_dispatch_modes():
        is_worth = pays(first, describe(device), resolved(settings))
    return runner(problem, device, settings) if is_worth else None
