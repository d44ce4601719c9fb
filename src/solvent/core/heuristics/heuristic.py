"""Orders the solutions of a problem that has no record: a cost model, corrected by the nearest measured problems."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from solvent.core import registry
from solvent.core.db import shipped
from solvent.core.heuristics import neighbours
from solvent.core.heuristics.neighbours import Neighbour
from solvent.core.heuristics.workspace_limit import WorkspaceLimit
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.runtime import tensor_map
from solvent.runtime.cache import BoundedCache
from solvent.runtime.compiler import Specialization
from solvent.runtime.device import Device
from solvent.runtime.launch import leaves

_PRIOR_WEIGHT = 0.2
_UNMEASURED = 0.03
"""Added to the logarithm of a time that rests only on other configs, or other solvers."""
_VENDOR_MARGIN, _DECIDING_NEIGHBOURS, _DECIDING_DISTANCE = 1.2, 2, 3.5
_MORE_KERNELS = 3
_PENALTY_PER_KERNEL, _PENALTY_OVER_BUDGET = 1.1, 4.0
# The host's time for a call, for each launch and TMA descriptor in it, and for a call through PyTorch's operators.
_CALL_SECONDS, _LAUNCH_SECONDS, _MAP_SECONDS, _LIBRARY_SECONDS = 8e-6, 7e-6, 1.5e-6, 30e-6
_EAGER_SHARE = 2 / 3
"""How much the host's time counts. It bounds a call in eager mode, but not in a CUDA graph."""


@dataclass(frozen=True)
class _LayerHistory:
    choices: frozenset[tuple[Solver[Any], Config]]
    kernels: frozenset[Specialization]
    kernel_budget: int
    """How many kernels the layer may have: those of its first size, and a few more."""


_layers: BoundedCache[Hashable, _LayerHistory] = BoundedCache(8192)


def guesses(
    defaults: Sequence[Solution],
    space: Callable[[], Iterable[Solution]],
    device: Device,
    limit: WorkspaceLimit,
    is_replayed: bool,
) -> dict[Solution, float | None]:
    """`defaults` and the best of `space`, the best first, each with its estimated seconds.

    `defaults` is in the order of the solvers' own preferences, which stands where nothing is measured.
    """
    preferred = defaults[0]
    # An estimate may change with what ran before, and so may the order of a sum.
    near = [] if preferred.problem.deterministic else neighbours.nearest(preferred.problem, device)
    seconds = _estimates(space(), near, device) if near else {}

    def place(solution: Solution) -> float:
        """The sort key. A vendor that is not preferred is known to be slow or wrong here, so it goes last."""
        if solution.solver.family == "vendor":
            return 0 if solution == preferred else math.inf
        return seconds.get(solution, math.inf)

    order = sorted(defaults, key=place)
    own = sorted((s for s in seconds if s.solver.family != "vendor"), key=seconds.__getitem__)
    best, penalty = _cheapest(own, seconds, device, limit, 0 if is_replayed else _EAGER_SHARE)
    if preferred.solver.family == "vendor" and best:
        stays = _vendor_stays(preferred, seconds.get(preferred), seconds[best] * penalty, near, device)
    else:  # the shipped records omit a family only where it had no chance
        stays = preferred not in seconds and not shipped.covers(device)
    first = [preferred, best] if stays or not best else [best]
    return {solution: seconds.get(solution) for solution in (*filter(None, first), *order)}


def note_use(solution: Solution, device: Device) -> None:
    """Notes that a layer runs this solution, so that its later sizes prefer the same kernels."""
    key, kernels = layer_key(solution.problem, device), _kernels(solution, device)
    layer = _layers.get(key, _LayerHistory(frozenset(), kernels, len(kernels) + _MORE_KERNELS))
    choices = layer.choices | {(solution.solver, solution.config)}
    _layers.put(key, _LayerHistory(choices, layer.kernels | kernels, layer.kernel_budget))


def earlier_choices(problem: Problem, device: Device) -> list[Solution]:
    """What other sizes of the layer have run, whether or not it applies to this one."""
    layer = _layers.get(layer_key(problem, device))
    return sorted((Solution(problem, *choice) for choice in (layer.choices if layer else ())), key=str)


def forget_uses() -> None:
    _layers.clear()


def forget() -> None:
    forget_uses()
    neighbours.forget()


def _vendor_stays(
    vendor: Solution, seconds: float | None, own_seconds: float, near: Sequence[Neighbour], device: Device
) -> bool:
    """Whether the vendor keeps a problem. Its speed jumps between shapes, so no estimate alone decides.

    Where the kernels lead on most shipped problems, it must have won on the nearest one. Elsewhere it must have lost.
    """
    winners = [n.winner for n in near if vendor.solver.id in n.errors and n.distance <= _DECIDING_DISTANCE]
    if shipped.covers(device):
        return winners[:1] == [vendor.solver.id] and seconds is not None and seconds < own_seconds
    has_lost = bool(winners) and vendor.solver.id not in winners[:_DECIDING_NEIGHBOURS]
    return not (has_lost and seconds and own_seconds * _VENDOR_MARGIN < seconds)


def _estimates(solutions: Iterable[Solution], near: Sequence[Neighbour], device: Device) -> dict[Solution, float]:
    """The cost model's seconds, corrected by its errors on the neighbours.

    A config's error is its mean over them, drawn towards its solver's, and that towards its family's.
    """
    weights = [(0.5 + neighbour.distance) ** -3 for neighbour in near]
    seen: dict[Hashable, list[tuple[float, float]]] = {}
    for weight, neighbour in zip((weight / sum(weights) for weight in weights), near, strict=True):
        for name, errors in neighbour.errors.items():
            mean = statistics.fmean(errors.values())
            configs = (((name, config), error) for config, error in errors.items())
            for key, error in ((name.split(".")[1], mean), (name, mean), *configs):
                seen.setdefault(key, []).append((weight, error))

    def blend(key: Hashable, prior: float, weight: float = _PRIOR_WEIGHT) -> float:
        pairs = [*seen.get(key, ()), (weight, prior + _UNMEASURED)]
        return sum(w * error for w, error in pairs) / sum(w for w, _ in pairs)

    timers, seconds = {}, {}
    for solution in solutions:
        problem, solver = solution.problem, solution.solver
        if solver.family in seen:
            if solver not in timers:
                timer = registry.cost_model(problem.primitive).timer(problem, solver, device)
                timers[solver] = timer, blend(solver.id, blend(solver.family, 0, 0))
            timer, error = timers[solver]
            seconds[solution] = timer(solution.config) * math.exp(blend((solver.id, str(solution.config)), error))
    return seconds


def _cheapest(
    solutions: Sequence[Solution], seconds: dict[Solution, float], device: Device, limit: WorkspaceLimit, share: float
) -> tuple[Solution | None, float]:
    """The best of solutions in order of time, once host time and compiling count, and the factor for its compiling."""
    best: tuple[Solution | None, float] = None, 1.0
    least, layer = math.inf, _layers.get(layer_key(solutions[0].problem, device)) if solutions else None

    def cost(solution: Solution, host: float) -> float:
        return seconds[solution] * math.pow(max(1.0, host * device.is_gpu / seconds[solution]), share)

    for solution in solutions:
        if cost(solution, _CALL_SECONDS + _LAUNCH_SECONDS) >= least:  # planning is slow, and no later one can win
            break
        kernels = _kernels(solution, device)
        maps = sum(leaves(kernel.types).count(tensor_map.TYPE_NAME) for kernel in kernels)
        host = _CALL_SECONDS + _LAUNCH_SECONDS * len(kernels) + _MAP_SECONDS * maps if kernels else _LIBRARY_SECONDS
        penalty = _compile_penalty(kernels, layer)
        if (total := cost(solution, host) * penalty) < least and limit.allows(solution):
            best, least = (solution, penalty), total
    return best


def _compile_penalty(kernels: frozenset[Specialization], layer: _LayerHistory | None) -> float:
    """How much faster a solution must be than one that needs no compiling."""
    if layer is None or kernels <= layer.kernels:
        return 1.0
    if len(kernels | layer.kernels) > layer.kernel_budget:
        return _PENALTY_OVER_BUDGET
    return _PENALTY_PER_KERNEL ** len(kernels - layer.kernels)


def layer_key(problem: Problem, device: Device) -> Hashable:
    return device, problem.primitive, registry.cost_model(problem.primitive).layer(problem)


def _kernels(solution: Solution, device: Device) -> frozenset[Specialization]:
    return frozenset(solution.specializations(device))
