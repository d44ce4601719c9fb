"""The sm_90 dgrad instances, with the backward sums of the batch norm before the layer gathered in their epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from solvent.core.cost_model import BYTES_PER_SECOND, LAUNCH_SECONDS
from solvent.core.invoker import Plan
from solvent.core.solver import Config, Solution, Solver
from solvent.framework.kernel_solver import Launches
from solvent.ops.batch_norm.problem import SAVED
from solvent.ops.batch_norm.solvers.direct import add_terms
from solvent.ops.conv.solvers.sm90 import solver as plain
from solvent.ops.conv.solvers.sm90.fprop_dgrad import FpropDgradFit, FpropDgradInstance
from solvent.ops.conv.solvers.sm90.fprop_dgrad_arguments import SumsInputs
from solvent.ops.conv.solvers.sm90.sums_epilogue import PARTIAL_VALUES
from solvent.ops.conv.sums_problem import SUMS, SumsProblem
from solvent.runtime.device import Device

PLAIN = next(solver for solver in plain.SOLVERS if solver.id == "conv.hopper.bwd")


def _has_room(instance: Any, problem: SumsProblem) -> bool:
    """Whether the instance has whole results, and registers for the epilogue's loads. fp32 results free none."""
    accumulators = instance.m * instance.n // (128 if instance.ping_pong else 256)
    return not instance.split_k and ((problem.dtype.itemsize == 2 and not problem.shortcut) or accumulators <= 128)


def can_gather(problem: SumsProblem, solution: Solution) -> bool:
    """Whether a solution of the plain problem runs an instance that can gather the sums."""
    return solution.solver is PLAIN and _has_room(solution.config, problem)


class HopperSums(Solver[SumsProblem]):
    def refusal(self, problem: SumsProblem, device: Device) -> str | None:
        conv = problem.conv
        if reason := PLAIN.why_not(conv, device):
            return reason
        if conv.x.strides[1] != 1 or conv.w.shape[1] % 8:
            return "needs x in channels last, with a multiple of 8 channels in each group"
        if conv.residual not in (None, conv.x):
            return "needs the residual laid out like x"
        return None if self.search_space(problem, device) else "has no instance with registers for the sums"

    def configs(self, problem: SumsProblem, device: Device) -> list[Any]:
        """The instance that the plain problem would get, so that its records serve this one too."""
        ranked = (each for each in plain.ranked_among([PLAIN], problem.conv, device) if can_gather(problem, each))
        return [next((solution.config for solution in ranked), None) or self.search_space(problem, device)[0]]

    def search_space(self, problem: SumsProblem, device: Device) -> list[Any]:
        conv = problem.conv
        return [i for i in (*PLAIN.configs(conv, device), *PLAIN.search_space(conv, device)) if _has_room(i, problem)]

    def all_configs(self, problem: SumsProblem, device: Device) -> dict[str, Config]:
        return super().all_configs(problem, device) | self.configs_named(problem, device, PLAIN.instances)

    def configs_named(self, problem: SumsProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        return {
            name: each
            for name, each in PLAIN.configs_named(problem.conv, device, names).items()
            if _has_room(each, problem)
        }

    def why_not_config(self, problem: SumsProblem, device: Device, name: str) -> str | None:
        return PLAIN.why_not_config(problem.conv, device, name)

    def preference(self, problem: SumsProblem, device: Device) -> float:
        return 0.75

    def seconds(self, problem: SumsProblem, device: Device, instance: FpropDgradInstance) -> float:
        more = (problem.bytes - problem.conv.bytes) / BYTES_PER_SECOND
        return PLAIN.seconds(problem.conv, device, instance) + more + LAUNCH_SECONDS

    def plan(self, problem: SumsProblem, device: Device, config: FpropDgradInstance) -> Plan:
        fit = PLAIN.fitted(problem.conv, device, config)
        assert isinstance(fit, FpropDgradFit)
        launches, partials = Launches(problem, device, after=fit.staged.launches), fit.partials * fit.phases
        scratch = ("moments", "shortcut_partials")
        for name in scratch[: len(problem.norm_names)]:
            launches.scratch(name, torch.float32, partials * PARTIAL_VALUES * problem.conv.x.shape[1])
        own = "norm_input", None if problem.mask else "norm_output", "mask", "scale", "shift", *SAVED
        shortcut = "shortcut_input", *(f"shortcut_{name}" for name in SAVED), scratch[1]
        fit.add_gemm(launches, False, SumsInputs(*own, *shortcut * problem.shortcut), problem.activation)
        for names, name in zip(problem.norm_names, scratch, strict=False):
            add_terms(launches, problem.norm, names | {"partials": name}, partials, fit.max_partials * fit.phases)
        return launches.plan()


SOLVER = HopperSums("conv.hopper.sums", SUMS)
SOLVERS = (SOLVER,)
