"""The accuracy of a convolution's prologue, and its infinities, beyond what random data shows."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import CPU, KERNEL_DEVICE, random, solver
from torch.nn.grad import conv2d_weight
from torch.testing import assert_close

import solvent
from solvent.activations.spec import Activation
from solvent.core.dispatch.selection import select
from solvent.core.options import CURRENT
from solvent.core.registry import parse_problem
from solvent.kernels import sm90

DEVICE = KERNEL_DEVICE.torch_device
_NO_HOPPER = sm90.why_unavailable(KERNEL_DEVICE)
each_solver = pytest.mark.parametrize(
    "name", [pytest.param("hopper", marks=pytest.mark.skipif(bool(_NO_HOPPER), reason=str(_NO_HOPPER))), "unfused"]
)
each_type = pytest.mark.parametrize("kind", ["fp16", "bf16"])


def run(name, line, *tensors, direction="fwd"):
    problem = parse_problem(f"conv {direction} {line}")
    inputs = [
        torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=DEVICE).copy_(tensor)
        for spec, tensor in zip(problem.inputs, tensors, strict=True)
    ]
    (y,) = solver(f"conv.{name}.{direction}").build(problem, KERNEL_DEVICE)(*inputs)
    return y.cpu(), *(each.cpu().double() for each in inputs)


@each_solver
@each_type
@pytest.mark.parametrize("activation", ["silu", "leaky_relu:0.1", "relu"])
def test_an_activation_is_rounded_about_once(name, kind, activation):
    x = torch.linspace(-16, 16, 64 * 64).view(1, 64, 64)
    line = f"{kind} x=1x64x64:cl w=64x64x1 source_activation={activation}"
    y, x, _ = run(name, line, x, torch.eye(64)[..., None])
    limits = torch.finfo(y.dtype)
    expected = Activation.parse(activation).value(x)
    assert_close(y.double(), expected, rtol=0.51 * limits.eps, atol=limits.smallest_normal * limits.eps)


@each_solver
@each_type
@pytest.mark.parametrize("activation", ["silu", "leaky_relu:0.1", "relu"])
def test_infinities_and_nan_pass_as_in_pytorch(name, kind, activation):
    x = torch.ones(1, 16, 8)
    x[0, 3, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    y, x, w = run(name, f"{kind} x=1x16x8:cl w=8x16x1 source_activation={activation}", x, torch.ones(8, 16, 1))
    assert_close(y, F.conv1d(Activation.parse(activation).value(x), w).to(y.dtype), equal_nan=True)


@each_solver
def test_a_large_mean_cancels_and_the_padding_stays_zero(name):
    """The 24 channels leave part of a load empty, where the mean's opposite would overflow."""
    line = "fp16 x=1x24x5x9:cl w=8x24x3x3:cl padding=1 source_mean=1x1/fp32 source_invstd=1x1/fp32 source_shift=1x24"
    vectors = torch.tensor(3002.0), torch.tensor(997.3), random(1, 24)
    y, x, w, _, _, shift = run(name, line, torch.tensor(3002.0), random(8, 24, 3, 3, seed=1), *vectors)
    assert_close(y, F.conv2d(shift[..., None, None].expand(x.shape), w, padding=1).half())


@each_solver
@pytest.mark.parametrize("taps", [1, 3])
def test_a_large_mean_cancels_in_the_weight_gradient(name, taps):
    """The 45 pixels leave part of a step empty, where the mean's opposite would overflow."""
    layer = f"fp16 x=1x24x5x9:cl w=8x24x{taps}x{taps}:cl padding={taps // 2}"
    line = f"{layer} source_mean=1x1/fp32 source_invstd=1x1/fp32 source_shift=1x24"
    tensors = torch.tensor(3002.0), random(1, 8, 5, 9), torch.tensor(3002.0), torch.tensor(997.3), random(1, 24)
    dw, x, dy, _, _, shift = run(name, line, *tensors, direction="wrw")
    assert_close(dw, conv2d_weight(shift[..., None, None].expand(x.shape), dw.shape, dy, padding=taps // 2).half())


@each_solver
def test_an_infinity_reaches_only_the_taps_that_read_it(name):
    """A patch also holds the corner for taps that have no gradient there. Those are summed again, with the prologue."""
    line = "fp16 x=2x16x5x5:cl w=8x16x3x3:cl source_shift=2x16 source_activation=relu"
    x = random(2, 16, 5, 5).mul(4).round()
    x[1, 3, 4, 4] = math.inf
    dw, x, dy, shift = run(name, line, x, torch.ones(2, 8, 3, 3), random(2, 16).mul(4).round(), direction="wrw")
    assert_close(dw, conv2d_weight((x + shift[..., None, None]).relu(), dw.shape, dy).half())


def test_the_plain_part_is_selected_under_the_settings_of_the_whole():
    """They are not the current ones in a backward pass, or in a compiled graph."""
    problem = parse_problem("conv fwd fp32 x=1x4x5 w=4x4x3 source_activation=relu")
    with solvent.options(vendor=True):
        settings = CURRENT.get()
    (part,) = select(problem, CPU, settings).invoker.run.choices()
    assert part.chosen.solution.solver.family == "vendor"
