"""Every solver, winner or not, is forced against the float64 reference."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from support.helpers import (
    CPU,
    INTERPRETED,
    KERNEL_DEVICE,
    KERNEL_FAMILIES,
    ROOT,
    THOROUGH,
    assert_right,
    is_interpreted,
    listed_problems,
)
from support.solver_strategies import problems_for
from support.strategies import GROUPED_FAMILIES, TRANSFORM_FAMILIES

from solvent.core import registry
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.ops.conv.solvers.common.chunks import Chunking
from solvent.ops.conv.solvers.grouped.solver import GroupedSolver
from solvent.ops.conv.solvers.grouped.toeplitz.solver import ToeplitzSolver
from solvent.ops.conv.solvers.igemm import packed
from solvent.runtime import indexing
from solvent.runtime.device import Device

pytestmark = pytest.mark.usefixtures("splitting", "large_programs")

SOLVERS = [solver for name in registry.primitive_names() for solver in registry.solvers(name)]


def needs_hopper(solver):
    return solver.family == "hopper" or isinstance(solver, ToeplitzSolver)


def devices(solver):
    if solver.family in KERNEL_FAMILIES:
        if reason := (sm90.why_unavailable if needs_hopper(solver) else Device.why_no_kernels)(KERNEL_DEVICE):
            pytest.skip(reason)
        return [KERNEL_DEVICE]
    has_kernels = solver.family in ("winograd", "unfused") and not KERNEL_DEVICE.why_no_kernels()
    return [CPU, KERNEL_DEVICE] if KERNEL_DEVICE.is_gpu or has_kernels else [CPU]


def is_slow(solver):
    """Whether the solver gets fewer and smaller problems, as the emulator runs every warp of an sm_90 kernel."""
    return solver.family == "hopper" and INTERPRETED


def is_affordable(problem, solver):
    if problem.primitive != "conv":
        return True
    layer = problem.conv if solver.direction in ("stats", "sums") else problem
    return not is_slow(solver) or layer.groups * layer.taps * math.prod(layer.stride) <= 16


def is_sampled(solver, device):
    """Whether the solver gets only a share of the problems: a Winograd program takes the interpreter 0.1 s."""
    return solver.family == "winograd" and is_interpreted(device)


def examples(solver, fused):
    most = all_examples(solver)
    return most if THOROUGH else max(3, most // 2 if fused else most * 3 // 4)


def all_examples(solver):
    if is_slow(solver):
        return 3
    if solver.id.startswith("chain."):  # each problem selects, and on a GPU compiles, for several parts
        return 12
    if solver.family in KERNEL_FAMILIES and INTERPRETED:
        return 8 if solver.family in GROUPED_FAMILIES else 10
    return 15 if solver.family in KERNEL_FAMILIES + TRANSFORM_FAMILIES else 40


def force(problem, solver, device, configs=None):
    assert_right([Solution(problem, solver, config) for config in configs or solver.configs(problem, device)], device)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
@pytest.mark.parametrize("round_", range(3 if KERNEL_DEVICE.is_gpu else 2 if THOROUGH else 1))
def test_random_problems(solver, round_):
    if round_ and solver.family in KERNEL_FAMILIES and INTERPRETED:
        pytest.skip("the interpreter has time for one round")
    force_random_problems(solver, round_, fused=False)


@pytest.mark.parametrize("solver", [s for s in registry.solvers("conv") if s.direction in ("fwd", "bwd")], ids=str)
@pytest.mark.parametrize("round_", range(3 if KERNEL_DEVICE.is_gpu else 1))
def test_random_fused_convolutions(solver, round_):
    force_random_problems(solver, round_, fused=True)


def force_random_problems(solver, round_, fused):
    where, turns = devices(solver), itertools.count(1)

    @seed(round_)
    @settings(max_examples=examples(solver, fused))
    @given(problems_for(solver, fused), st.data())
    def check(problem, data):
        willing = [device for device in where if not solver.why_not(problem, device)]
        assume(willing and is_affordable(problem, solver))
        for device in willing:
            if is_sampled(solver, device) and next(turns) % 6:
                continue
            configs = [*solver.all_configs(problem, device).values()]
            # These problems are small, so only a tiny budget cuts them into chunks.
            extra = [Chunking(2)] if isinstance(configs[0], Chunking) and not is_sampled(solver, device) else []
            config = data.draw(st.sampled_from(configs))
            if isinstance(solver, GroupedSolver) and data.draw(st.booleans()):  # one segment, through all images
                config = replace(config, warps_per_sm=0)
            force(problem, solver, device, [config, *extra])

    check()


def _listed_cases():
    """Of the driver's regression lines, those that the interpreter can afford."""
    data = ROOT / "tests" / "data"
    small = [problem for problem in listed_problems(data / "driver.txt") if problem.bytes < 50_000]
    return [
        pytest.param(problem, solver, id=f"{solver}-{problem}")
        for problem in listed_problems(data / "conformance.txt") + small
        for solver in registry.solvers_for(problem)
        if not solver.why_not(problem, KERNEL_DEVICE) and is_affordable(problem, solver)
    ]


@pytest.mark.parametrize(("problem", "solver"), _listed_cases())
def test_listed_problems_with_every_config(problem, solver):
    for device in devices(solver):
        if not solver.why_not(problem, device):
            configs = solver.configs(problem, device)
            if is_interpreted(device):  # the default, and a third of the others that changes with the problem
                is_sparing = is_slow(solver) or solver.family in GROUPED_FAMILIES
                configs = [configs[0], *configs[1 + len(str(problem)) % 3 :: 3]][: 1 if is_sparing else None]
            force(problem, solver, device, configs)


@pytest.mark.parametrize("solver", [s for s in SOLVERS if s.family in KERNEL_FAMILIES and not needs_hopper(s)], ids=str)
def test_64_bit_indices(solver, monkeypatch):
    """The kernels for tensors past 2^31 elements, forced onto small problems."""
    (device,) = devices(solver)
    monkeypatch.setattr(indexing, "INDEX_64_FROM", 0)
    packed._pack_data.cache_clear()  # it holds launches that were planned under the real limit

    @settings(max_examples=6)
    @given(problems_for(solver))
    def check(problem):
        assume(not solver.why_not(problem, device))
        config = solver.configs(problem, device)[0]
        assert all(
            "'i32'" not in str(launch.specialization.types) for launch in solver.plan(problem, device, config).launches
        )
        force(problem, solver, device, [config])

    check()


@given(st.sampled_from(SOLVERS).flatmap(problems_for))
def test_own_solvers_cover_every_problem_and_its_line_parses_back(problem):
    assert any(s.family != "vendor" and not s.why_not(problem, CPU) for s in registry.solvers_for(problem))
    assert registry.parse_problem(str(problem)) == problem
