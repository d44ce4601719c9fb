"""What the conformance tests do not see of Winograd's kernels."""

import math

import pytest
import torch
from support.helpers import CPU, H100, KERNEL_DEVICE, assert_right

from solvent.core import registry
from solvent.core.measure.verification import random_inputs
from solvent.core.solver import Solution
from solvent.ops.conv.solvers.common.chunks import Chunking
from solvent.runtime import indexing

pytestmark = pytest.mark.skipif(bool(KERNEL_DEVICE.why_no_kernels()), reason=str(KERNEL_DEVICE.why_no_kernels()))

each_solver = pytest.mark.parametrize("name", [f"f{m}_{way}" for m in (2, 4) for way in ("fwd", "bwd", "wrw")])


def solution(name, line, device):
    return registry.solution(registry.parse_problem(f"conv {name[3:]} {line}"), device, f"conv.winograd.{name}")


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize(("layout", "wide"), [("", False), (":cl", True)])
def test_uneven_chunks_that_end_inside_an_image(direction, layout, wide, monkeypatch, large_programs):
    if wide:
        monkeypatch.setattr(indexing, "INDEX_64_FROM", 0)
    line = f"fp32 x=3x32x5x2{layout} w=40x16x3x3{layout} padding=1 groups=2"
    whole = solution(f"f2_{direction}", line, KERNEL_DEVICE)
    chunked = Solution(whole.problem, whole.solver, Chunking(24))
    launches = chunked.plan(KERNEL_DEVICE).launches
    assert len(launches) == 1 + 2 * 2  # five tiles, then four
    assert all(("i32" not in str(launch.specialization.types)) == wide for launch in launches)
    assert_right([chunked], KERNEL_DEVICE)


def test_a_nan_reaches_its_receptive_field_and_stays_in_its_image_and_group():
    chosen = solution("f2_fwd", "fp32 x=2x32x5x4 w=34x16x3x3 padding=1 groups=2", KERNEL_DEVICE)
    x, w = random_inputs(chosen.problem, KERNEL_DEVICE)
    x[0, 0, 3, 3] = math.nan
    (y,) = chosen.build(KERNEL_DEVICE)(x, w)
    assert y[0, :17, 2:5, 2:5].isnan().all()
    assert torch.cat([y[0, 17:], y[1]]).isfinite().all()


@each_solver
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_a_new_size_needs_no_new_kernel(name, layout):
    lines = (f"fp32 x={1 + i % 7}x64x{i}x{i + i % 5}{layout} w=96x64x3x3{layout} padding=1" for i in range(2, 300, 17))
    assert (
        len({specialization for line in lines for specialization in solution(name, line, H100).specializations(H100)})
        == 3
    )


@each_solver
@pytest.mark.parametrize(
    "line",
    [
        "fp32 x=128x256x14x14:cl w=256x256x3x3:cl padding=1",
        "fp32 x=32x512x7x7 w=512x512x3x3 padding=1",
        "fp32 x=1x16x12000x12000 w=16x16x3x3 padding=1",
    ],
)
def test_the_workspace_is_within_the_default_limit(name, line):
    chosen = solution(name, line, H100)
    plan = chosen.plan(H100)
    assert plan.workspace_bytes <= chosen.problem.data_bytes + 64 * 2**20
    assert ("i64" in str(plan.launches[1].specialization.types)) == (chosen.problem.x.numel >= 2**31)


@pytest.mark.parametrize(
    ("line", "device"),
    [
        ("fp32 x=1x64x7x7 w=64x64x3x3", CPU),
        ("fp64 x=1x64x7x7 w=64x64x3x3", H100),
        ("fp32 x=1x2048x7x7 w=2048x2048x3x3", H100),
    ],
)
def test_operators_do_what_the_kernels_cannot(line, device):
    plan = solution("f4_fwd", line, device).plan(device)
    assert plan.workspace_bytes
    assert not plan.launches
