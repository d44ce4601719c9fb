"""The Hopper instances that gather from channels first."""

import pytest
from support.helpers import KERNEL_DEVICE, assert_right, solver

from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.kernels import sm90

runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")


@runs
@pytest.mark.parametrize(
    ("tile", "line"),
    [
        ("load=gather,m=192,n=64,bytes=64", "fwd fp16 x=5x40x7x7 w=56x40x2x2 padding=1 bias=56"),
        ("load=gather,m=192,n=160,bytes=64", "fwd fp16 x=3x8x15x17 w=168x8x1x1"),
        ("load=gather,m=192,n=160,bytes=64", "fwd fp16 x=9x8x7x7 w=168x8x1x1"),
        ("load=gather,m=192,n=128,bytes=32", "bwd fp16 x=5x104x13x14 w=8x104x1x1 stride=2"),
        ("load=gather,m=192,n=64,bytes=32", "bwd tf32 x=1x24x50x26 w=8x24x1x1 stride=3x2"),
        ("load=images,m=128,n=64,bytes=64", "fwd tf32 x=5x8x6x7 w=8x8x1x1"),
        ("load=gather,m=192,n=64,bytes=32", "bwd fp16 x=1x8x28x28 w=8x8x1x1 stride=2"),
        ("load=gather,m=192,n=64,bytes=32", "fwd fp16 x=2x8x17x17 w=8x8x1x1"),
        ("load=images,m=384,n=96,bytes=64", "fwd fp16 x=12x40x7x7 w=104x40x1x1 bias=104"),
        ("load=images,m=128,n=128,bytes=64", "bwd tf32 x=3x104x13x14 w=12x104x1x1 stride=2"),
        ("load=gather,m=384,n=64,bytes=64", "bwd tf32 x=3x24x9x11 w=20x24x3x1"),
        ("load=gather,m=192,n=96,bytes=64", "bwd bf16 x=2x104x14x14 w=16x104x1x1"),
        (
            "load=gather,m=192,n=64,bytes=64",
            "fwd tf32 x=3x16x13x15 w=16x8x2x1 stride=2 padding=3x2 groups=2 residual=3x16x9x10",
        ),
    ],
)
def test_planes_of_any_alignment(tile, line):
    problem = parse_problem(f"conv {line}")
    owner = solver(f"conv.hopper.gather_{problem.direction}")
    assert_right([Solution(problem, owner, owner.instances[tile])], KERNEL_DEVICE)
