"""Hopper's dgrad kernel gathers the backward sums of the batch norm that gave the convolution its input."""

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE, assert_right, solver

from ops.conv.test_fused_batch_norm import last
from solvent.core import registry
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.kernels import sm90
from solvent.ops.conv.fused import batch_norm_sums
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")
SUMS = solver("conv.hopper.sums")


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("instance", "layer"),
    [
        ("im2col,m=128,n=128,bytes=128,turns=1", "bf16 x=17x992x29x29:cl w=64x992x1x1 residual=17x992x29x29:cl"),
        ("im2col,m=128,n=128,bytes=128,turns=1", "tf32 x=17x384x29x29:cl w=64x384x1x1 residual=17x384x29x29:cl"),
        ("im2col,m=256,n=128,bytes=128,turns=0", "fp16 x=90x304x28x28:cl w=64x304x3x3 padding=1"),
        ("im2col,m=128,n=96,bytes=128,turns=1", "bf16 x=40x256x57x55:cl w=64x256x3x3:cl stride=2 padding=1"),
        ("im2col,m=64,n=128,bytes=128,turns=1", "bf16 x=9x64x57x55:cl w=64x64x1x1:cl stride=2"),
        ("patch,m=64,n=224,bytes=128,turns=1", "bf16 x=23x160x61x53:cl w=128x80x3x3:cl groups=2"),
    ],
)
@pytest.mark.parametrize(
    "norm", ["activation=relu after_residual mask shortcut", "activation=silu scale=fp32 shift=fp32"]
)
def test_programs_that_take_many_tiles(instance, layer, norm):
    problem = parse_problem(f"conv sums {layer} {norm}")
    assert_right([registry.solution(problem, KERNEL_DEVICE, SUMS.id, f"load={instance},split=0")], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("instance", "layer"),
    [
        ("patch,m=64,n=224,bytes=64,turns=1", "fp16 x=2x32x41x61x53:cl w=32x32x3x3x3:cl padding=1"),
        ("im2col,m=128,n=128,bytes=128,turns=1", "bf16 x=3x320x128x128:cl w=64x320x3x3:cl padding=1"),
        ("im2col,m=256,n=128,bytes=128,turns=0", "bf16 x=5x256x63x64:cl w=64x256x3x3:cl stride=2 padding=1"),
    ],
)
def test_a_group_norms_samples_are_kept_apart(instance, layer):
    problem = parse_problem(f"conv sums {layer} activation=silu scale=fp32 shift=fp32 norm_groups=32")
    assert_right([registry.solution(problem, KERNEL_DEVICE, SUMS.id, f"load={instance},split=0")], KERNEL_DEVICE)


@pytest.mark.parametrize("fault", ["dbias", "dresidual"])
def test_the_check_catches_a_sample_left_out_and_a_missing_slope(fault):
    problem = parse_problem("conv sums bf16 x=4x8x12x12:cl w=16x8x1x1 activation=relu after_residual")
    unfused = solver("conv.unfused.sums")
    invoker = unfused.build(problem, KERNEL_DEVICE)
    honest = invoker.run

    def run(inputs, outputs, workspace):
        dz, terms, dscale, dbias = honest(inputs, outputs, workspace)
        if fault == "dbias":
            return dz, terms, dscale, dbias - dz.amax((0, 2, 3))  # one pixel, and not one that ReLU has zeroed
        return last(torch.conv_transpose2d(inputs[0].float(), inputs[1].float()).to(dz)), terms, dscale, dbias

    invoker.run = run
    assert Checker(problem, KERNEL_DEVICE).check(invoker, SUMS).fault.startswith(f"{fault}: ")


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("bf16 x=128x1024x14x14:cl w=256x1024x1x1 residual=128x1024x14x14:cl activation=relu after_residual", True),
        ("fp16 x=128x64x56x56:cl w=64x64x3x3:cl padding=1 activation=relu", True),
        ("fp16 x=64x32x160x160:cl w=64x32x3x3:cl stride=2 padding=1 activation=silu", False),
        ("bf16 x=8x128x256x256:cl w=128x128x3x3:cl padding=1 activation=silu norm_groups=32", True),
        ("fp16 x=2x64x64x64x64:cl w=64x64x3x3x3:cl padding=1 activation=leaky_relu norm_groups=64", True),
        ("bf16 x=8x1280x16x16:cl w=1280x1280x3x3:cl padding=1 activation=silu norm_groups=32", False),
        ("fp16 x=2x32x128x128x128:cl w=3x32x1x1x1 activation=leaky_relu norm_groups=32", False),
        ("fp16 x=64x256x20x20:cl w=256x256x1x1 residual=64x256x20x20:cl activation=silu", False),
        ("fp16 x=2x512x7x7:cl w=512x512x3x3:cl padding=1", False),
        ("fp16 x=128x256x56x56 w=64x256x1x1", False),
        ("fp16 x=128x256x56x56:cl w=256x1x3x3:cl groups=256", False),
    ],
)
def test_large_layers_in_channels_last_gather(layer, expected):
    assert batch_norm_sums.pays(parse_problem(f"conv sums {layer}"), H100, Options()) == expected


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("layer", ["x=128x512x28x28:cl w=128x512x1x1", "x=128x128x28x28:cl w=128x128x3x3:cl padding=1"])
def test_short_gemms_get_tiles_that_leave_the_epilogue_registers(layer):
    (instance,) = SUMS.configs(parse_problem(f"conv sums bf16 {layer} activation=relu"), H100)
    assert (instance.m, instance.ping_pong) == (128, 1)
    assert instance.n <= 128
