"""The sm_90 dgrad instances, with the backward sums of the norm before the layer gathered in their epilogue."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from solvent.core.cost_model import BYTES_PER_SECOND, LAUNCH_SECONDS
from solvent.core.invoker import Plan
from solvent.core.solver import Config, Solution, Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import NotApplicableError
from solvent.framework.kernel_solver import Launches
from solvent.ops.batch_norm.problem import MASK_WORD_BITS, SAVED
from solvent.ops.batch_norm.solvers.direct import add_terms
from solvent.ops.conv.solvers.operands import max_index, vector_along
from solvent.ops.conv.solvers.sm90 import pipeline
from solvent.ops.conv.solvers.sm90 import solver as plain
from solvent.ops.conv.solvers.sm90.batch_norm_stats import spans_samples
from solvent.ops.conv.solvers.sm90.fprop_dgrad.arguments import SumsInputs, SumsMemory
from solvent.ops.conv.solvers.sm90.fprop_dgrad.instances import FpropDgradFit, FpropDgradInstance
from solvent.ops.conv.solvers.sm90.fprop_dgrad.sums_epilogue import MASK_BYTES, PARTIAL_VALUES, PIECE_BYTES, TERM_BYTES
from solvent.ops.conv.sums_problem import SUMS, SumsProblem
from solvent.ops.norm.problem import SUMS as GROUP_SUMS
from solvent.ops.norm.problem import NormProblem
from solvent.ops.norm.solvers.backward import export_sums
from solvent.ops.norm.solvers.direct import totals_grid
from solvent.runtime.device import Device
from solvent.runtime.indexing import divisor, is_wide
from solvent.runtime.launch import Multiple

PLAIN = next(solver for solver in plain.SOLVERS if solver.id == "conv.hopper.bwd")


_MAX_STAGES = 3
"""The pieces that are copied ahead. So many take the epilogue about as long as a read of memory does."""
_MAX_MEMORY_BOUND_TERMS, _MAX_SHORT_TERMS = 1024, 2304
"""The products in an output up to which a 1x1 layer is fastest with a default instance, and a tile's GEMM is short."""


def _suits_a_short_gemm(fit: FpropDgradFit) -> bool:
    """Whether the epilogue has its registers and some of shared memory's bandwidth, and keeps no MMA waiting."""
    instance = fit.instance
    if instance.m < min(128, fit.layer.rows):
        return False
    return instance.accumulators <= 128 and bool(
        instance.ping_pong or fit.items * fit.phases_per_item <= fit.device.num_sms
    )


def _reads_mask(problem: SumsProblem) -> bool:
    """The mask is copied in words, so it must end with a whole one."""
    return problem.mask and problem.conv.x.shape[1] % MASK_WORD_BITS == 0


@functools.lru_cache(256)
def _fitted(problem: SumsProblem, device: Device, instance: Any) -> FpropDgradFit | None:
    """The instance with as many stages for the epilogue as the GEMM's pipelines can spare. None if it cannot gather."""
    blocks, has_mask = instance.m // (64 if instance.ping_pong else 128), _reads_mask(problem)
    if instance.split_k or blocks > 2 or instance.consumers > 2:
        return None
    plain_fit = PLAIN.fitted(problem.conv, device, instance)
    assert isinstance(plain_fit, FpropDgradFit)
    if problem.norm_groups and spans_samples(plain_fit):
        return None
    tensors = 1 + bool(problem.conv.residual) + (problem.after_residual and not has_mask) + problem.shortcut
    piece, stage_bytes = PIECE_BYTES // 64 // problem.dtype.itemsize, tensors * PIECE_BYTES + has_mask * MASK_BYTES
    table, sums = 4 * TERM_BYTES, blocks * (PARTIAL_VALUES + problem.shortcut) * 64 * piece // 2 * 4
    loads = instance.m * instance.bytes, plain_fit.loads.pixels * instance.bytes
    ranked = []
    for stages in range(1, min(_MAX_STAGES, blocks * instance.n // piece) + 1):
        size = table + max(sums, 2 * PIECE_BYTES + stages * stage_bytes)
        fit = plain_fit.with_sums(piece, SumsMemory(size, table + 2 * PIECE_BYTES, stages, stage_bytes))
        if pipeline.fits(device, loads[0], 3, loads[1], 2, fit.scratch_bytes):
            is_deep = pipeline.fits(device, loads[0], 4, loads[1], 2 if instance.patch_axes else 4, fit.scratch_bytes)
            ranked.append(((stages > 1, bool(fit.resident_stages), is_deep, stages), fit))
    return max(ranked, key=operator.itemgetter(0))[1] if ranked else None


def can_gather(problem: SumsProblem, device: Device, solution: Solution) -> bool:
    """Whether a solution of the plain problem runs an instance that can gather the sums."""
    return solution.solver is PLAIN and _fitted(problem, device, solution.config) is not None


class HopperSums(Solver[SumsProblem]):
    def refusal(self, problem: SumsProblem, device: Device) -> str | None:
        conv = problem.conv
        if reason := PLAIN.why_not(conv, device):
            return reason
        if is_wide(max_index(conv)):
            return "has no instance with 64-bit indices"
        if conv.w.shape[1] % 8 or vector_along(conv.x, 1, conv.w.shape[1]) * conv.dtype.itemsize < 16:
            return "needs x in channels last, with a multiple of 8 channels in each group"
        if conv.residual not in (None, conv.x):
            return "needs the residual laid out like x"
        return None if self.search_space(problem, device) else "has no instance that can gather these sums"

    def configs(self, problem: SumsProblem, device: Device) -> list[Any]:
        """The plain problem's best instance that suits the epilogue, so that its records serve this problem too."""
        conv = problem.conv
        terms = conv.y.shape[1] // conv.groups * conv.taps / math.prod(conv.stride)
        ranked: list[Any] = [solution.config for solution in plain.ranked_among([PLAIN], conv, device)]
        if conv.taps == 1 and terms <= _MAX_MEMORY_BOUND_TERMS:  # the first of these is the best default instance
            ranked = PLAIN.configs(conv, device)[:1] + ranked
        fits = [
            fit for each in (*ranked, *self.search_space(problem, device)) if (fit := _fitted(problem, device, each))
        ]
        if problem.norm_groups and conv.taps > 1 and fits[0].instance.ping_pong:  # measured faster than a smaller tile
            return [fits[0].instance]
        return [max(fits, key=lambda fit: terms > _MAX_SHORT_TERMS or _suits_a_short_gemm(fit)).instance]

    def search_space(self, problem: SumsProblem, device: Device) -> list[Any]:
        conv = problem.conv
        usual = *PLAIN.configs(conv, device), *PLAIN.search_space(conv, device)
        found = [each for each in usual if _fitted(problem, device, each)]
        return found or list(self.configs_named(problem, device, PLAIN.instances).values())[:1]

    def all_configs(self, problem: SumsProblem, device: Device) -> dict[str, Config]:
        return super().all_configs(problem, device) | self.configs_named(problem, device, PLAIN.instances)

    def configs_named(self, problem: SumsProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        return {
            name: each
            for name, each in PLAIN.configs_named(problem.conv, device, names).items()
            if _fitted(problem, device, each)
        }

    def why_not_config(self, problem: SumsProblem, device: Device, name: str) -> str | None:
        return PLAIN.why_not_config(problem.conv, device, name)

    def preference(self, problem: SumsProblem, device: Device) -> float:
        return 0.75

    def seconds(self, problem: SumsProblem, device: Device, instance: FpropDgradInstance) -> float:
        more = (problem.bytes - problem.conv.bytes) / BYTES_PER_SECOND
        return PLAIN.seconds(problem.conv, device, instance) + more + LAUNCH_SECONDS

    def plan(self, problem: SumsProblem, device: Device, config: FpropDgradInstance) -> Plan:
        if not (fit := _fitted(problem, device, config)):
            raise NotApplicableError(f"{self.id} cannot gather the sums of '{problem}' in {config}")
        launches, (batch, channels, *_) = Launches(problem, device, after=fit.staged.launches), problem.conv.x.shape
        samples, members = (batch, channels // problem.norm_groups) if problem.norm_groups else (1, 1)
        scratch, partials = ("moments", "shortcut_partials"), fit.moments_layout(samples).partials.value * fit.phases
        for name in scratch[: len(problem.norm_names)]:
            launches.scratch(name, torch.float32, samples * partials * PARTIAL_VALUES * channels)
        slopes = (None, "mask") if _reads_mask(problem) else ("norm_output", None)
        own = "norm_input", *slopes, "scale", "shift", *SAVED
        shortcut = "shortcut_input", *(f"shortcut_{name}" for name in SAVED), scratch[1]
        inputs = SumsInputs(*own, *shortcut * problem.shortcut)
        fit.add_gemm(launches, False, inputs, problem.activation, samples=samples, members=members)
        if isinstance(norm := problem.norm, NormProblem):
            step = PARTIAL_VALUES * channels
            spec = replace(
                TensorSpec.dense((partials, samples, channels), torch.float32), strides=(step, partials * step, 1)
            )
            tensors, grid = ("moments", "saved_invstd", *GROUP_SUMS), totals_grid(device, ["moments"], spec)
            launches.add(export_sums, grid, tensors, channels=Multiple(channels, 8), members=divisor(members))
        else:
            for names, name in zip(problem.norm_names, scratch, strict=False):
                add_terms(launches, norm, names | {"partials": name}, partials, fit.max_partials * fit.phases)
        return launches.plan()


SOLVER = HopperSums("conv.hopper.sums", SUMS)
SOLVERS = (SOLVER,)
