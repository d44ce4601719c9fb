"""The Hopper instances that gather from channels first in place."""

import math

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE, assert_right, solver

from solvent.core import registry
from solvent.core.measure.verification import random_inputs
from solvent.core.registry import parse_problem
from solvent.kernels import sm90
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")


def solution(instance, line, chip):
    problem = parse_problem(f"conv {line}")
    return registry.solution(problem, chip, f"conv.hopper.gather_{problem.direction}", f"load={instance}")


@runs
@pytest.mark.parametrize(
    ("instance", "line"),
    [
        pytest.param("gather,m=192,n=160,bytes=64", "fwd fp16 x=9x8x7x7 w=168x8x1x1", id="tiles across images"),
        pytest.param("gather,m=192,n=64,bytes=32", "fwd fp16 x=2x8x19x21 w=8x8x1x1", id="overlapping tiles"),
        pytest.param("gather,m=192,n=96,bytes=64", "bwd bf16 x=2x104x14x14 w=16x104x1x1", id="pairs"),
        pytest.param("gather,m=384,n=64,bytes=64", "bwd tf32 x=5x24x9x11 w=20x24x3x1", id="an output that grows"),
        pytest.param(
            "gather,m=192,n=64,bytes=32", "fwd tf32 x=3x16x13x15 w=16x8x2x1 stride=2 padding=3x2 groups=2", id="padding"
        ),
        pytest.param("gather,m=192,n=64,bytes=32", "bwd fp16 x=2x8x28x28 w=8x8x1x1 stride=2", id="aligned gaps"),
        pytest.param("gather,m=192,n=64,bytes=32", "bwd tf32 x=1x40x50x27 w=8x40x1x1 stride=3x2", id="odd gaps"),
        pytest.param("images,m=256,n=64,bytes=64", "fwd fp16 x=12x40x7x7 w=72x40x1x1 bias=72", id="odd images"),
        pytest.param("images,m=128,n=64,bytes=64", "fwd tf32 x=5x8x6x7 w=8x8x1x1", id="images in pairs"),
        pytest.param("images,m=128,n=64,bytes=64", "bwd fp16 x=3x8x6x7 w=8x8x1x1 padding=1x2", id="part of each image"),
    ],
)
def test_planes_of_any_alignment(instance, line):
    assert_right([solution(instance, line, KERNEL_DEVICE)], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize("instance", solver("conv.hopper.gather_fwd").instances)
def test_every_instance(instance):
    """No size fills its last tile, and each program takes several."""
    layer = "x=2100x72x7x7 w=264x72x1x1" if "images" in instance else "x=61x72x29x31 w=264x72x3x3 padding=1"
    assert_right([solution(instance.removeprefix("load="), f"fwd bf16 {layer}", KERNEL_DEVICE)], KERNEL_DEVICE)


@runs
@pytest.mark.parametrize(("instance", "taps"), [("gather,m=192,n=64,bytes=32", 2), ("images,m=128,n=64,bytes=64", 1)])
def test_an_infinity_reaches_only_its_own_outputs(instance, taps):
    """A row's last pixel lies where the next row has its padding, and a stage keeps the channels of its last load."""
    chosen = solution(instance, f"fwd fp16 x=3x8x3x5 w=8x8x1x{taps} padding=0x{taps - 1}", KERNEL_DEVICE)
    x, w = random_inputs(chosen.problem, KERNEL_DEVICE)
    x[1, -1, :, -1] = math.inf
    (result,) = chosen.build(KERNEL_DEVICE)(x, w)
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), padding=chosen.problem.padding)
    assert torch.equal(result.isfinite().cpu(), expected.isfinite())


@pytest.mark.parametrize(
    ("instance", "taps"), [("gather,m=192,n=128,bytes=128", 3), ("images,m=256,n=128,bytes=128", 1)]
)
def test_another_size_needs_no_other_kernel(instance, taps):
    lines = (
        f"fwd fp16 x=16x256x{size}x{size + 2} w=256x256x{taps}x{taps}:cl y=16x256x{size - taps + 1}x{size + 3 - taps}"
        for size in (9, 11, 13)
    )
    assert len({tuple(solution(instance, line, H100).specializations(H100)) for line in lines}) == 1
