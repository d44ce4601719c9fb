"""Depthwise convolution as a Toeplitz product: its kernels, its refusals and when it is chosen."""

import json
import os
from dataclasses import replace

import pytest
from support.helpers import (
    H100,
    KERNEL_DEVICE,
    QUICK_COMPILING,
    ROOT,
    THOROUGH,
    assert_right,
    listed_solutions,
    run_with_assembly,
    solver,
)

from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.options import Options, resolved
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")

LIST = ROOT / "tests" / "data" / "toeplitz.txt"
LISTED = [] if language.NO_GLUON else listed_solutions(LIST, H100)


def owner(problem):
    return solver(f"conv.depthwise.toeplitz_{problem.direction}")


@runs
@pytest.mark.every_kernel
@pytest.mark.parametrize("solution", LISTED, ids=str)
def test_listed_configs(solution):
    assert_right([solution], KERNEL_DEVICE)


@runs
@pytest.mark.parametrize(("direction", "above"), [("fwd", 1), ("wrw", 0), ("bwd", 3)])
def test_uneven_padding_keeps_the_images_of_a_batch_apart(direction, above):
    problem = parse_problem(f"conv {direction} fp16 x=3x2x5x8 w=2x1x4x3 y=3x2x5x8 padding={above}x1 groups=2")
    assert_right([Solution(problem, owner(problem), owner(problem).configs(problem, KERNEL_DEVICE)[0])], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("layer", ["x=37x72x61x44:cl w=72x1x7x7 padding=3", "x=150x72x45x28 w=72x1x11x11 padding=5"])
def test_long_segments_with_the_best_configs(direction, layer):
    problem = parse_problem(f"conv {direction} bf16 {layer} groups=72")
    configs = owner(problem).configs(problem, KERNEL_DEVICE)
    assert_right([Solution(problem, owner(problem), config) for config in configs], KERNEL_DEVICE)


@pytest.mark.skipif(not THOROUGH and "EXPECTED_TRITON" not in os.environ, reason="left to .ci/check-gluon")
def test_listed_configs_compile_with_this_triton():
    result = run_with_assembly("compile_for.py", "sm_90", LIST, **QUICK_COMPILING)
    assert result.returncode == 0, result.stderr[-2000:]
    kernels = [kernel for kernel in map(json.loads, result.stdout.splitlines()) if "toeplitz" in kernel["kernel"]]
    assert len(kernels) == len(LISTED)
    assert all("mma.sync" in kernel["features"] and kernel["shared"] <= H100.shared_bytes for kernel in kernels)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("fp16 x=2x8x9x9 w=16x1x7x7 groups=8", "one filter a group"),
        ("fp32 x=2x8x9x9 w=8x1x7x7 groups=8", "fp16 or bf16"),
        ("fp16 x=2x8x9x9 w=8x1x7x7 groups=8 stride=2", "without stride"),
        ("fp16 x=2x8x9x9:cl w=8x1x2x3 groups=8", "at least 7 taps"),
        ("fp16 x=2x8x9x9 w=8x1x7x7 groups=8 padding=7", "less padding"),
        ("fp16 x=2x8x9x9:cl w=8x1x7x7 y=2x8x3x40:cl groups=8", "less padding"),
        ("fp16 x=2x8x1x9 w=8x1x1x7 y=2x8x2x3 groups=8", "less padding"),
        ("fp16 x=2x8x900x1 w=8x1x769x1 groups=8", "shared memory"),
        ("fp16 x=2x12x9x9:cl w=12x1x7x7 groups=12", "16 bytes"),
        ("fp16 x=2x8x99x99:cl w=8x1x91x91 groups=8", "shared memory"),
        ("fp16 x=64x64x1024x1024 w=64x1x7x7 groups=64", "32-bit"),
    ],
)
def test_a_refusal_names_its_cause(fields, reason):
    problem = parse_problem(f"conv fwd {fields}")
    assert reason in owner(problem).why_not(problem, H100)


def test_it_needs_hopper():
    problem = parse_problem("conv fwd fp16 x=2x8x9x9 w=8x1x7x7 groups=8")
    assert "Hopper" in owner(problem).why_not(problem, replace(H100, arch="sm_80"))


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_the_default_serves_every_size_within_the_workspace_limit(direction, layout):
    kernels = set()
    for batch, side in (1, 8), (3, 20), (128, 56), (2, 1000):
        problem = parse_problem(
            f"conv {direction} bf16 x={batch}x96x{side}x{side}{layout} w=96x1x7x7 padding=3 groups=96"
        )
        plan = owner(problem).plan(problem, H100, owner(problem).configs(problem, H100)[0])
        assert plan.workspace_bytes <= default_limit(problem)
        kernels.add(tuple(launch.specialization for launch in plan.launches))
    assert len(kernels) == 1


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize(
    ("layer", "is_chosen"),
    [
        ("x=96x160x24x24:cl w=160x1x7x7 padding=3 groups=160", True),
        ("x=16x192x40x40 w=192x1x21x21 padding=10 groups=192", True),
        ("x=1x256x30000 w=256x1x41 padding=20 groups=256", True),
        ("x=96x144x64x64:cl w=144x1x3x3 padding=1 groups=144", False),
    ],
)
def test_the_choice_on_an_h100(direction, layer, is_chosen, shipped):
    problem = parse_problem(f"conv {direction} bf16 {layer}")
    first, *_ = Ranker(problem, H100, resolved(Options())).ranking()
    assert (first.solution.solver is owner(problem)) == is_chosen
