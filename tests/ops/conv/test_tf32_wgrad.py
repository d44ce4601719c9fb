"""The Hopper weight gradient in TF32. `data/instances/tf32-wgrad.txt` has the cases that reach each branch."""

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE, assert_right, solver

from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.verification import random_inputs
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")


def default_solution(name, layer, device=H100):
    problem, owner = parse_problem(f"conv wrw tf32 {layer}"), solver(f"conv.hopper.{name}")
    return Solution(problem, owner, owner.configs(problem, device)[0])


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("name", "instance"),
    [
        (name, i)
        for name in ("tf32_wrw", "planar_tf32_wrw")
        for i in solver(f"conv.hopper.{name}").instances.values()
        if i.waves == 1
    ],
    ids=str,
)
def test_every_tile(name, instance):
    """No size fills its last tile."""
    suffix = "" if "planar" in name else ":cl"
    problem = parse_problem(f"conv wrw tf32 x=9x136x61x52{suffix} w=264x136x3x3{suffix} padding=1")
    assert_right([Solution(problem, solver(f"conv.hopper.{name}"), instance)], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(("name", "suffix"), [("tf32_wrw", ":cl"), ("planar_tf32_wrw", "")])
def test_an_input_past_2_to_the_31_elements(name, suffix):
    layer = f"x=33x64x1024x1024{suffix} w=4x64x3x3{suffix} padding=1"
    solution, device = default_solution(name, layer, KERNEL_DEVICE), KERNEL_DEVICE.torch_device
    x, gradient = (torch.empty_strided(s.shape, s.strides, device=device).zero_() for s in solution.problem.inputs)
    x[-1, :, -3:, -3:] = torch.arange(64 * 9.0, device=device).view(64, 3, 3)
    gradient[-1, :, -2, -2] = 1
    (result,) = solution.build(KERNEL_DEVICE)(x, gradient)
    assert torch.equal(result, x[-1, :, -3:, -3:].expand_as(result))


@runs
@pytest.mark.parametrize("suffix", ["", ":cl"])
def test_operands_keep_the_range_of_fp32(suffix):
    solution = default_solution("tf32_wrw", f"x=1x8x4x8{suffix} w=8x8x1x2{suffix} y=1x8x4x7{suffix}", KERNEL_DEVICE)
    (x, gradient), invoker = random_inputs(solution.problem, KERNEL_DEVICE), solution.build(KERNEL_DEVICE)
    (expected,), (result,) = invoker(x, gradient), invoker(x * 2.0**100, gradient * 2.0**-100)
    assert expected.any()
    assert torch.equal(result, expected)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(("name", "suffix"), [("tf32_wrw", ":cl"), ("planar_tf32_wrw", "")])
def test_operands_are_rounded_and_not_truncated(name, suffix):
    solution = default_solution(name, f"x=1x32x3x36{suffix} w=32x32x3x3{suffix}", KERNEL_DEVICE)
    inputs = [values.fill_(1 - 2**-14) for values in random_inputs(solution.problem, KERNEL_DEVICE)]
    (result,) = solution.build(KERNEL_DEVICE)(*inputs)
    assert (result == 34).all()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("tf32_wrw", "x=8x64x29x29:cl w=64x64x3x3:cl stride=2"),
        ("tf32_wrw", "x=8x64x14x14:cl w=64x64x3x3 y=8x64x14x14 padding=1"),
        ("planar_tf32_wrw", "x=8x64x14x14 w=64x64x1x1"),
        ("planar_tf32_wrw", "x=8x64x56x56 w=64x64x3x3 padding=1 stride=2"),
        ("planar_tf32_wrw", "x=8x3x224x224:cl w=64x3x7x7:cl padding=3 stride=2"),
    ],
)
def test_what_can_be_read_in_place_is_not_copied(name, layer):
    kernels = [each.kernel.fn.__name__ for each in default_solution(name, layer).specializations(H100)]
    assert kernels == ["sm90_tf32_wgrad", "reduce_split_k"]


@pytest.mark.parametrize(("name", "suffix"), [("tf32_wrw", ":cl"), ("planar_tf32_wrw", "")])
def test_a_new_size_needs_no_new_kernel(name, suffix):
    layers = (f"x={x}{suffix} w=96x48x3x3{suffix} padding=1" for x in ("64x48x64x64", "3x48x21x44"))
    first, second = (set(default_solution(name, layer).specializations(H100)) for layer in layers)
    assert first == second


@pytest.mark.parametrize(
    "layer", ["x=64x256x28x28:cl w=256x256x3x3:cl", "x=64x256x28x28 w=256x256x3x3", "x=16x96x4000 w=96x96x7"]
)
def test_it_is_the_choice_without_records(layer):
    assert "tf32_wrw" in candidates(parse_problem(f"conv wrw tf32 {layer}"), H100, Options())[0].solver.id


@pytest.mark.parametrize(
    ("name", "line", "reason"),
    [
        ("tf32_wrw", "fp32 x=8x64x9x9:cl w=64x64x3x3:cl", "has no fp32 instance"),
        ("tf32_wrw", "tf32 x=2200x8x700x700:cl w=8x8x3x3:cl", "64-bit indices"),
        ("tf32_wrw", "tf32 x=8x18x9x9:cl w=18x6x3x3:cl groups=3", "a multiple of 4 channels in each group"),
        ("planar_tf32_wrw", "tf32 x=8x64x9x9 w=64x64x3x3", "rows that are aligned to 16 bytes"),
        ("planar_tf32_wrw", "tf32 x=2x40x68 w=6x20x1 y=2x6x68:cl groups=2", "a multiple of 4 filters in each group"),
        ("planar_tf32_wrw", "tf32 x=8x64x1000 w=64x64x3 stride=9", "longer than 256 pixels"),
    ],
)
def test_refusals(name, line, reason):
    assert reason in solver(f"conv.hopper.{name}").why_not(parse_problem(f"conv wrw {line}"), H100)
