"""Strict fp32 on tensor cores keeps fp32's accuracy, range and infinities."""

import math

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE

from solvent.core import registry
from solvent.core.solver import Solution
from solvent.ops.conv import reference
from solvent.runtime import device

LAYERS = [
    "conv fwd fp32 x=2x40x5x5:cl w=24x40x3x3:cl padding=1",
    "conv fwd fp32 x=2x3x9x9 w=24x3x5x5 stride=2",
    "conv bwd fp32 x=2x24x6x6 w=40x24x3x3 stride=2 padding=1",
    "conv wrw fp32 x=3x24x6x6 w=20x24x1x1",
    "conv wrw fp32 x=64x8x3x3:cl w=20x8x2x2:cl",
]
EPS = torch.finfo(torch.float32).eps


def split_configs(problem, chip):
    solver = next(s for s in registry.solvers_for(problem) if s.id == f"conv.igemm.{problem.direction}")
    return [Solution(problem, solver, config) for config in solver.configs(problem, chip) if config.bf16x6]


def on_tensor_cores(problem):
    return split_configs(problem, H100)[0].build(KERNEL_DEVICE)


def normal_inputs(problem):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(spec.shape, generator=generator) for spec in problem.inputs)
    return [
        torch.empty_strided(spec.shape, spec.strides, device=KERNEL_DEVICE.torch_device).copy_(value)
        for spec, value in zip(problem.inputs, values, strict=True)
    ]


def truth(problem, inputs):
    index = [torch.arange(size, device=inputs[0].device) for size in problem.outputs[0].shape]
    if problem.direction == "wrw":
        return reference.weights(problem, inputs, index)
    return sum(reference.addends(problem, inputs, index))


@pytest.mark.parametrize("exponents", [(0, 0), (-135, 100), (100, -135), (124, -110), (55, 55)], ids=str)
@pytest.mark.parametrize("problem", map(registry.parse_problem, LAYERS), ids=str)
def test_accuracy_over_the_whole_range(problem, exponents):
    inputs = [tensor.mul_(2.0**e) for tensor, e in zip(normal_inputs(problem), exponents, strict=True)]
    expected, (result,) = truth(problem, inputs), on_tensor_cores(problem)(*inputs)
    assert (result - expected).norm() <= 4 * EPS * expected.norm()


@pytest.mark.parametrize("problem", map(registry.parse_problem, LAYERS), ids=str)
def test_infinities_stay_and_change_no_other_output(problem):
    invoker, inputs = on_tensor_cores(problem), normal_inputs(problem)
    (clean,) = invoker(*inputs)
    inputs[0][0, 0, 1, 1], inputs[0][-1, 1, -1, -1], inputs[0][-1, 2, 0, 0] = math.inf, -math.inf, math.nan
    expected, (result,) = truth(problem, inputs).float(), invoker(*inputs)
    assert expected.isinf().any()
    assert expected.isfinite().any()
    torch.testing.assert_close(result, clean.where(expected.isfinite(), expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("exponent", [0, -120, -135, 125])
def test_an_identity_filter_keeps_every_bit(exponent):
    problem = registry.parse_problem("conv fwd fp32 x=2x32x4x4:cl w=32x32x1x1")
    x, w = normal_inputs(problem)
    x.mul_(2.0**exponent)[0, 0, 0, 0] = torch.finfo(torch.float32).max
    assert torch.equal(on_tensor_cores(problem)(x, w.copy_(torch.eye(32)[..., None, None]))[0], x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "line", ["conv fwd fp32 x=2x2048x8x8:cl w=64x2048x3x3:cl", "conv wrw fp32 x=64x64x56x56:cl w=64x64x1x1"]
)
def test_long_sums_of_one_sign_do_not_shrink(line):
    problem = registry.parse_problem(line)
    inputs = [tensor.abs_() for tensor in normal_inputs(problem)]
    errors = on_tensor_cores(problem)(*inputs)[0] / truth(problem, inputs) - 1
    assert errors.mean().abs() <= 2 * EPS
    assert errors.square().mean().sqrt() <= 8 * EPS


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_only_strict_fp32_is_split_and_only_on_fast_tensor_cores(direction):
    def is_split(dtype, chip):
        return bool(split_configs(registry.parse_problem(f"conv {direction} {dtype} x=8x64x9x9 w=64x64x3x3"), chip))

    assert [dtype for dtype in ("fp32", "tf32", "fp16", "bf16") if is_split(dtype, H100)] == ["fp32"]
    assert [arch for arch in ("sm_80", "sm_86", "gfx942") if is_split("fp32", device.target(arch))] == ["sm_80"]
