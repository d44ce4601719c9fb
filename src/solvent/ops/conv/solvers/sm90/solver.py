"""The one path from a problem to a Hopper instance: list, look up, check and build."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from solvent.core import registry
from solvent.core.heuristics.ranking import Ranker
from solvent.core.invoker import Plan
from solvent.core.options import Options
from solvent.core.solver import Config, Solution, Solver
from solvent.errors import NotApplicableError
from solvent.framework.kernel_solver import Launches
from solvent.kernels import sm90
from solvent.ops.conv.problem import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    BIAS_GRADIENT,
    FORWARD,
    PADDING_MODE,
    PROLOGUE,
    SOURCES,
    ConvProblem,
)
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import unpack_output
from solvent.ops.conv.solvers.sm90 import costs, prologue
from solvent.ops.conv.solvers.sm90.config import Fit, Instance, Sizes
from solvent.ops.conv.solvers.sm90.fprop_dgrad import instances as fprop_dgrad
from solvent.ops.conv.solvers.sm90.staging import Staged, stage_nchw
from solvent.ops.conv.solvers.sm90.staging import stage as stage_channels_last
from solvent.ops.conv.solvers.sm90.thin import stage_few_channels
from solvent.runtime.device import Device
from solvent.runtime.dtypes import type_name
from solvent.runtime.indexing import INDEX_64_FROM, is_wide

Staging = Callable[[ConvProblem, Device], Staged | str]

_FOUND, _TUNED, _MARGIN = 3, 8, 1.25
"""Find times this many of the best estimates, and tuning this many, unless they are this far behind the best."""
_WIDE = "has no instance with 64-bit indices"


def _try_staging(stage: Staging, problem: ConvProblem, device: Device) -> Staged | str:
    try:
        return stage(problem, device)
    except NotApplicableError as error:  # a copy that no launch can make
        return str(error)


class HopperSolver(Solver[ConvProblem]):
    """Runs any instance of a family, on operands as `stage` prepares them."""

    def __init__(self, id: str, direction: str, instances: Sequence[Instance], stage: Staging) -> None:
        super().__init__(id, direction)
        if stage is stage_channels_last:
            self.features = frozenset(
                {PROLOGUE} if direction == BACKWARD_WEIGHTS else {PROLOGUE, PADDING_MODE, SOURCES}
            )
        if direction == BACKWARD_WEIGHTS:
            self.features |= {BIAS_GRADIENT}
        self.instances = {str(instance): instance for instance in instances}
        self._stage = functools.lru_cache(64)(functools.partial(_try_staging, stage))
        self._fit = functools.lru_cache(64)(self._try_fit)
        self._listed = functools.lru_cache(64)(self._list)
        self._candidates = functools.lru_cache(256)(lambda sizes: [i for i in instances if i.is_candidate(sizes)])
        self._default_instances = functools.lru_cache(256)(lambda sizes: [i for i in instances if i.is_default(sizes)])

    def takes_type(self, problem: ConvProblem) -> bool:
        return problem.dtype.itemsize == 2 or (problem.tf32 and self.direction != BACKWARD_WEIGHTS)

    def is_too_wide(self, problem: ConvProblem, workspace_elements: int = 0) -> bool:
        """Whether the problem, or its copies, need wider indices than the kernel has."""
        return is_wide(operands.max_index(problem), workspace_elements)

    def estimate(self, fit: Fit) -> float:
        """The rough seconds by which instances are ranked. They leave out the copies."""
        assert isinstance(fit, fprop_dgrad.FpropDgradFit)
        return costs.seconds(fit)

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := sm90.why_unavailable(device):
            return reason
        if not self.takes_type(problem):
            return f"has no {'tf32' if problem.tf32 else type_name(problem.dtype)} instance"
        if self.is_too_wide(problem):
            return _WIDE
        if isinstance(staged := self._stage(problem, device), str):
            return staged
        if self.is_too_wide(problem, staged.launches.workspace.size // problem.dtype.itemsize):
            return _WIDE
        if reason := prologue.why_not_staged(staged):
            return reason
        likeliest = itertools.chain(self._default_instances(Sizes.of(staged.problem)), self.instances.values())
        if all(isinstance(instance.fit(staged, device), str) for instance in likeliest):
            reasons = dict.fromkeys(str(instance.fit(staged, device)) for instance in self.instances.values())
            return f"no instance fits ({'; '.join(reasons)})"
        return None

    def configs(self, problem: ConvProblem, device: Device) -> list[Instance]:
        return list(dict.fromkeys([*self._defaults(problem, device), *self._promising(problem, device)[:_FOUND]]))

    def search_space(self, problem: ConvProblem, device: Device) -> list[Instance]:
        return self._promising(problem, device)[_FOUND:]

    def all_configs(self, problem: ConvProblem, device: Device) -> dict[str, Config]:
        """Every valid instance, so that a stored id outlives a change to the estimates."""
        return super().all_configs(problem, device) | self.configs_named(problem, device, self.instances)

    def configs_named(self, problem: ConvProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        known = (name for name in names if name in self.instances)
        return {name: self.instances[name] for name in known if not self.why_not_config(problem, device, name)}

    def why_not_config(self, problem: ConvProblem, device: Device, name: str) -> str | None:
        fit = self._fit(problem, device, self.instances[name]) if name in self.instances else None
        return fit if isinstance(fit, str) else None

    def preference(self, problem: ConvProblem, device: Device) -> float:
        """Above the portable kernels' where a step is full of real channels, and a filter repays any copies."""
        if problem.sources:
            return 0.75 if self._beats_concatenating(problem, device) else 0.3
        if problem.changes_source:
            return 0.75 if self.prologue_seconds(problem, device) < costs.copy_seconds(problem.inputs[0]) else 0.3
        staged = self._staged(problem, device)
        sizes = Sizes.of(staged.problem)
        has_work = problem.taps > 1 and min(sizes.rows, sizes.depth_bytes) >= 48
        is_bound_by_stores = sizes.depth_bytes * sizes.taps < 512 and not sizes.writes_channels_last
        if not has_work or is_bound_by_stores or not self._defaults(problem, device):
            return 0.3
        return 0.65 if staged.copies else 0.75

    def seconds(self, problem: ConvProblem, device: Device, instance: Instance) -> float:
        """A rough time, copies included."""
        copying = costs.copying_seconds(self._staged(problem, device))
        return self.estimate(self.fitted(problem, device, instance)) + copying

    def prologue_seconds(self, problem: ConvProblem, device: Device) -> float:
        """The rough seconds that changing the source adds to the best instance."""
        if self.why_not(problem.unfused, device):
            return math.inf
        (fused, _), (plain, _) = (self._listed(each, device)[0] for each in (problem, problem.unfused))
        return fused - plain

    def plan(self, problem: ConvProblem, device: Device, config: Instance) -> Plan:
        launches = Launches(problem, device, after=self._staged(problem, device).launches)
        (name, out), *_ = problem.named_outputs.items()
        self.fitted(problem, device, config).add_launches(launches, out)
        if name in launches.substitutes:
            unpack_output(launches, name, out)
        return launches.plan()

    def _beats_concatenating(self, problem: ConvProblem, device: Device) -> bool:
        """Whether the copy takes longer than is lost on the instances that the sources rule out."""
        whole = problem.unfused
        if self.why_not(whole, device) or (whole.features and self.preference(whole, device) < 0.5):
            return False
        own, plain = (self.seconds(each, device, self._promising(each, device)[0]) for each in (problem, whole))
        return own < plain + costs.copy_seconds(whole.x)

    def _staged(self, problem: ConvProblem, device: Device) -> Staged:
        if isinstance(staged := self._stage(problem, device), str):
            raise NotApplicableError(f"{self.id} does not apply to '{problem}': {staged}")
        return staged

    def _try_fit(self, problem: ConvProblem, device: Device, instance: Instance) -> Fit | str:
        return instance.fit(self._staged(problem, device), device)

    def fitted(self, problem: ConvProblem, device: Device, instance: Instance) -> Fit:
        if isinstance(fit := self._fit(problem, device, instance), str):
            raise NotApplicableError(f"{self.id} cannot run {instance} on '{problem}': {fit}")
        return fit

    def _defaults(self, problem: ConvProblem, device: Device) -> list[Instance]:
        # The usual defaults' im2col would apply a prologue once for each tap, and their loads may cross sources.
        if problem.features:
            return self._promising(problem, device)[:1]
        staged = self._staged(problem, device)
        defaults = self._default_instances(Sizes.of(staged.problem))
        return [instance for _, instance in self._ranked(defaults, staged, device)]

    def _ranked(self, instances: Iterable[Instance], staged: Staged, device: Device) -> list[tuple[float, Instance]]:
        """The instances that fit, with their rough seconds, the fastest first."""
        fits = ((instance.fit(staged, device), instance) for instance in instances)
        timed = ((self.estimate(fit), instance) for fit, instance in fits if isinstance(fit, Fit))
        return sorted(timed, key=lambda pair: pair[0])

    def _list(self, problem: ConvProblem, device: Device) -> list[tuple[float, Instance]]:
        """The candidate instances in ranked order, or failing those all."""
        staged = self._staged(problem, device)
        candidates = self._ranked(self._candidates(Sizes.of(staged.problem)), staged, device)
        return candidates or self._ranked(self.instances.values(), staged, device)

    def _promising(self, problem: ConvProblem, device: Device) -> list[Instance]:
        best = self._listed(problem, device)[:_TUNED]
        return [instance for seconds, instance in best if seconds <= best[0][0] * _MARGIN]


class WideSolver(HopperSolver):
    def is_too_wide(self, problem: ConvProblem, workspace_elements: int = 0) -> bool:
        """TMA computes the operands' addresses, and the output's offsets may have 64 bits. All else has 32."""
        out, (x, y) = problem.outputs[0], (problem.x, problem.y)
        pixels = 2 * math.prod(problem.stride) * max(map(operands.pixel_count, (x, y)))
        slices = (spec.numel // spec.shape[0] // spec.shape[2] for spec in (x, y))
        others = (spec.span for spec in problem.inputs[1 + len(problem.sources[1:]) :] if spec != out)
        has_sample_bias = problem.residual not in (None, out) and is_wide(out.span)
        return has_sample_bias or max(pixels, *slices, *out.strides[1:], *others) >= INDEX_64_FROM


def ranked_among(solvers: Collection[HopperSolver], problem: ConvProblem, device: Device) -> list[Solution]:
    """The problem's solutions in the order of its records and estimates, if only these solvers were on."""
    others = tuple((solver.id, False) for solver in registry.solvers_for(problem) if solver not in solvers)
    try:
        return [ranked.solution for ranked in Ranker(problem, device, Options(switches=others)).ranking()]
    except NotApplicableError:  # they are switched off
        return []


SOLVERS = tuple(
    solver(f"conv.hopper.{prefix}{direction}", direction, fprop_dgrad.INSTANCES, staging)
    for prefix, solver, staging in (
        ("", WideSolver, stage_channels_last),
        ("planar_", WideSolver, stage_nchw),
        ("thin_", HopperSolver, stage_few_channels),
    )
    for direction in (FORWARD, BACKWARD_DATA)
)
