"""An infinity or NaN in an image reaches the outputs that depend on it, and no others."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from support.helpers import (
    CPU,
    DEVICE,
    KERNEL_DEVICE,
    KERNEL_FAMILIES,
    ROOT,
    THOROUGH,
    is_interpreted,
    listed_problems,
    listed_solutions,
)
from support.solver_strategies import problems_for

import solvent
from solvent.activations.reference import activate
from solvent.core import registry
from solvent.core.measure.verification import random_inputs
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.ops.conv import reference
from solvent.ops.conv.solvers.grouped.solver import GroupedSolver

DATA = ROOT / "tests" / "data"
SOLVERS = [s for s in registry.solvers("conv") if s.direction in ("fwd", "bwd", "wrw") and s.keeps_zeros]


def sums_of(problem, inputs):
    if count := len(problem.sources):
        return sums_of(problem.unfused, [torch.cat(inputs[:count], problem.cat_dim), *inputs[count:]])
    index = [torch.arange(size, device=inputs[0].device) for size in problem.outputs[0].shape]
    if problem.direction == "wrw":
        return reference.weights(problem, inputs, index)
    return sum(reference.addends(problem, inputs, index))


def assert_contained(solution, device):
    """Tiles are filled up at the far corner, and neighbouring groups share them."""
    problem, invoker = solution.problem, solution.build(device)
    for place in range(1 + (problem.direction == "wrw")):
        inputs = random_inputs(problem, device)
        image = inputs[place]
        image[(-1,) * image.dim()] = math.inf
        image[(0, 0, *(size // 2 for size in image.shape[2:]))] = math.nan
        expected, (result, *_) = sums_of(problem, inputs), invoker(*inputs)
        if problem.is_fused:  # whose steps may turn an infinity into a number or NaN
            expected, result = activate(problem.activation, expected)[expected.isfinite()], result[expected.isfinite()]
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        message = f"{solution}, with operand {place}: {{}}".format
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=scale / 64, equal_nan=True, msg=message)


@pytest.mark.parametrize("solver", [s for s in SOLVERS if s.family != "hopper" or THOROUGH], ids=str)
def test_random_problems(solver):
    device = KERNEL_DEVICE if solver.family in KERNEL_FAMILIES else CPU if solver.family == "vendor" else DEVICE

    @settings(max_examples=(6 if THOROUGH else 2) if solver.family in KERNEL_FAMILIES else 20)
    @given(problems_for(solver))
    def check(problem):
        assume(not solver.why_not(problem, device))
        assume(not (solver.family == "hopper" and is_interpreted(device) and problem.groups * problem.taps > 9))
        assert_contained(Solution(problem, solver, solver.configs(problem, device)[0]), device)

    check()


def test_the_vendor_keeps_an_infinity_at_the_end_of_an_odd_row():
    problem = registry.parse_problem("conv wrw bf16 x=1x1x23 w=12x1x3 stride=2")
    (solver,) = (each for each in SOLVERS if each.id == "conv.vendor.wrw")
    if reason := solver.why_not(problem, CPU):
        pytest.skip(reason)
    assert_contained(Solution(problem, solver, solver.configs(problem, CPU)[0]), CPU)


SHARED_TILES = [
    "conv fwd fp16 x=2x32x5x6:cl w=32x4x3x3:cl padding=1 groups=8 bias=32 residual=2x32x5x6:cl activation=silu",
    "conv bwd bf16 x=2x12x7x8 w=18x2x3x2 padding=1 stride=2 groups=6",
    "conv fwd fp16 x=1x16x3x4x5:cl w=16x8x2x3x3 padding=2 dilation=1x2x2 groups=2",
    "conv bwd fp16 x=2x24x19:cl w=24x3x5 padding=1 groups=8",
]


@pytest.mark.every_kernel
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "problem", [*listed_problems(DATA / "grouped.txt"), *map(registry.parse_problem, SHARED_TILES)], ids=str
)
def test_depthwise_and_grouped(problem):
    (solver,) = (s for s in SOLVERS if isinstance(s, GroupedSolver) and not s.why_not(problem, KERNEL_DEVICE))
    config = replace(solver.configs(problem, KERNEL_DEVICE)[0], warps_per_sm=0)
    assert_contained(Solution(problem, solver, config), KERNEL_DEVICE)


@pytest.mark.every_kernel
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_toeplitz_products(direction):
    if reason := sm90.why_unavailable(KERNEL_DEVICE):
        pytest.skip(reason)
    for solution in listed_solutions(DATA / "toeplitz.txt", KERNEL_DEVICE):
        if solution.problem.direction == direction:
            assert_contained(solution, KERNEL_DEVICE)


@pytest.mark.every_kernel
def test_hopper_weight_gradients():
    if reason := sm90.why_unavailable(KERNEL_DEVICE):
        pytest.skip(reason)
    solutions = [s for s in listed_solutions(DATA / "instances.txt", KERNEL_DEVICE) if s.problem.direction == "wrw"]
    for line, name, config in [
        ("x=2x3x9x11:cl w=16x3x3x3:cl padding=1", "thin_wrw", "load=patch,m=64,n=256,bytes=32,lines=1,k=64,waves=1"),
        ("x=1x16x5x5:cl w=8x16x3x3:cl", "wrw", "load=patch,m=64,n=192,bytes=32,lines=3,k=64,waves=1"),
    ]:
        problem = registry.parse_problem(f"conv wrw fp16 {line}")
        solutions.append(registry.solution(problem, KERNEL_DEVICE, f"conv.hopper.{name}", config))
    for solution in solutions:
        assert_contained(solution, KERNEL_DEVICE)


@pytest.mark.parametrize("channels", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_by_default_an_infinity_stays_in_its_group(channels, layout, shipped):
    """cuDNN shares tiles among narrow groups too."""
    x = torch.ones(4, 32 * channels, 14, 14, dtype=torch.float16, device=DEVICE.torch_device)
    x[1, 0, 5, 5] = math.inf
    x = x.contiguous(memory_format=layout).requires_grad_()
    w = x.new_full((32 * channels, channels, 3, 3), 1 / 64).contiguous(memory_format=layout)
    with solvent.options(vendor=True):
        y = solvent.functional.conv2d(x, w, padding=1, groups=32)
    for result in (y, *torch.autograd.grad(y, x, x.detach())):
        assert int(result.isinf().sum()) == int((~result.isfinite()).sum()) == 9 * channels


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (64, 2)])
def test_by_default_an_infinity_stays_in_its_taps_and_pixels(channels, stride, shipped):
    x = torch.ones(4, channels, 14, 14, dtype=torch.float16, device=DEVICE.torch_device)
    x[2, -1, -1, -1] = math.inf
    w = x.new_ones(channels, channels, 3, 3).requires_grad_()
    with solvent.options(vendor=True):
        y = solvent.functional.conv2d(x.requires_grad_(), w, stride=stride)
    gradient = torch.full_like(y, 2**-10)
    (dw,) = torch.autograd.grad(y, w, gradient, retain_graph=True)
    gradient[1, 0, 2, 2] = math.inf
    (dx,) = torch.autograd.grad(y, x, gradient)
    assert [int((~each.isfinite()).sum()) for each in (dw, dx)] == [channels * (stride == 1), 9 * channels]


@pytest.mark.parametrize("is_autocast", [False, True])
def test_by_default_an_infinity_stays_in_its_pixel_on_the_cpu(is_autocast):
    """oneDNN reads past an odd number of channels."""
    dtype = torch.float32 if is_autocast else torch.bfloat16
    layer = solvent.accelerate(torch.nn.Conv2d(3, 3, 1).to(dtype))
    x = torch.ones(2, 3, 8, 8, dtype=dtype).contiguous(memory_format=torch.channels_last)
    x[1, 0, 5, 5] = math.inf
    with solvent.options(vendor=True), torch.autocast("cpu", enabled=is_autocast):
        y = layer(x.requires_grad_())
    for result in (y, *torch.autograd.grad(y, x, x.detach().to(y.dtype))):
        assert int((~result.isfinite()).sum()) == 3
