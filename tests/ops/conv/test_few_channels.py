"""The Hopper solvers for layers with few channels on either side."""

import pytest
from support.helpers import H100, KERNEL_DEVICE, ROOT, assert_right, listed_solutions, solver

from solvent.core import registry
from solvent.core.heuristics.candidates import candidates
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.runtime import language

from .test_non_finite import assert_contained

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")

LISTED = [] if language.NO_GLUON else listed_solutions(ROOT / "tests/data/instances/few-channels.txt", H100)


@runs
@pytest.mark.parametrize("solution", LISTED, ids=str)
def test_zeros_in_the_weights_spread_no_infinity(solution):
    assert_contained(solution, KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("fwd bf16 x=37x3x131x136:cl w=100x3x7x7 stride=2 padding=3 bias=100 scale=fp32 running=fp32", "stem_fwd"),
        ("fwd tf32 x=3x1x90001 w=7x1x9 stride=2 padding=4 activation=silu scaled", "stem_fwd"),
        ("wrw bf16 x=5x3x9x61x1096:cl w=72x3x2x3x5 stride=1x2x2 padding=1", "stem_wrw"),
        ("fwd bf16 x=43x72x37x35 w=44x72x3x5 padding=1x4 dilation=1x2 scale=fp32 running=fp32", "strip_fwd"),
        ("fwd fp16 x=23x16x29x55:cl w=16x16x3x3:cl padding=1", "strip_fwd"),  # eight images in a strip
        ("bwd tf32 x=23x9x29x55:cl w=16x9x2x6:cl y=23x16x29x55:cl padding=0x2", "strip_bwd"),
        ("fwd fp16 x=9x1x90001 w=33x1x251 stride=5 padding=125", "stem_fwd"),
        ("bwd fp16 x=3x5x17x45x131:cl w=40x5x3x3x3 padding=1 bias=5 activation=tanh", "strip_bwd"),
        ("bwd tf32 x=9x3x7x67x101 w=20x3x3x5x7 stride=1x2x3 padding=2 bias=3 scaled", "phases_bwd"),
    ],
)
def test_odd_sizes_of_which_each_program_takes_several_tiles(line, name):
    problem, owner = registry.parse_problem(f"conv {line}"), solver(f"conv.hopper.{name}")
    solution = Solution(problem, owner, owner.configs(problem, KERNEL_DEVICE)[0])
    assert_right([solution], KERNEL_DEVICE)
    assert_contained(solution, KERNEL_DEVICE)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("fwd fp16 x=128x3x224x224 w=64x3x7x7 stride=2 padding=3", "stem_fwd"),
        ("wrw bf16 x=128x3x224x224 w=64x3x7x7 stride=2 padding=3", "stem_wrw"),
        ("bwd fp16 x=512x3x227x227:cl w=64x3x11x11:cl stride=4", "phases_bwd"),
        ("fwd tf32 x=64x128x56x56:cl w=32x128x3x3:cl padding=1", "strip_fwd"),
        ("bwd bf16 x=64x3x224x224:cl w=64x3x3x3:cl padding=1", "strip_bwd"),
    ],
)
def test_the_cost_model_chooses_them(line, name):
    problem, model = registry.parse_problem(f"conv {line}"), registry.cost_model("conv")
    hopper = [solution for solution in candidates(problem, H100, Options()) if solution.solver.family == "hopper"]
    best = min(hopper, key=lambda solution: model.timer(problem, solution.solver, H100)(solution.config))
    assert best.solver.id == f"conv.hopper.{name}"


@pytest.mark.parametrize("solution", [s for s in LISTED if not s.problem.sources], ids=str)
def test_another_batch_needs_no_other_kernel(solution):
    problem, batch = solution.problem, solution.problem.x.shape[0]
    larger = registry.parse_problem(str(problem).replace(f" x={batch}x", " x=37x").replace(f" y={batch}x", " y=37x"))
    other = registry.solution(larger, H100, solution.solver.id, str(solution.config))
    assert other.specializations(H100) == solution.specializations(H100)
