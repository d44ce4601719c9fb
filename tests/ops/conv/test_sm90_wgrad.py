"""Hopper's weight gradients: channels first in place, one launch and very large tensors."""

from dataclasses import replace

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE, assert_right, solver

from solvent.core import registry
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.kernels import sm90
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")

PLANAR = solver("conv.hopper.planar_wrw")
TILE = "load=im2col,m=64,n=64,bytes=128,lines=1,k=64"
BAND = "load=band,m=64,n=192,bytes=128,lines=3,k=16,waves=1"
PLANE = "load=plane,m=64,n=64,bytes=128,lines=2"


def solution(name, config, layer, chip):
    return registry.solution(parse_problem(f"conv wrw fp16 {layer}"), chip, f"conv.hopper.{name}", config)


def kernels(chosen):
    return [specialization.kernel.fn.__name__ for specialization in chosen.specializations(H100)]


@runs
@pytest.mark.parametrize(("pixels", "filters"), [(57, 8), (49, 16), (58, 8), (60, 8), (72, 8), (80, 8)])
def test_planes_of_every_alignment(pixels, filters):
    layer = f"x=2x8x{pixels} w={filters}x8x1"
    assert_right([solution("planar_wrw", PLANE, layer, KERNEL_DEVICE)], KERNEL_DEVICE)


@runs
@pytest.mark.parametrize(("config", "weights"), [(PLANE, "8x8x1x1"), (BAND, "8x8x1x3")])
def test_many_splits_are_summed_in_their_own_order(config, weights):
    chip = KERNEL_DEVICE if KERNEL_DEVICE.is_gpu else replace(KERNEL_DEVICE, num_sms=132)
    assert_right([solution("planar_wrw", config, f"x=2x8x3x6 w={weights}", chip)], chip)


@pytest.mark.parametrize(
    ("name", "config", "layer", "expected"),
    [
        ("wrw", f"{TILE},waves=0", "x=1x1024x14x14:cl w=256x1024x1x1", ["sm90_wgrad"]),
        ("planar_wrw", PLANE, "x=64x832x7x7 w=48x832x1x1", ["sm90_wgrad_planes", "reduce_split_k"]),
        ("planar_wrw", BAND, "x=64x64x35x35 w=96x64x3x3 padding=1", ["sm90_wgrad_bands", "reduce_split_k"]),
    ],
)
def test_what_is_launched(name, config, layer, expected):
    assert kernels(solution(name, config, layer, H100)) == expected


@pytest.mark.parametrize(("config", "weights"), [(PLANE, "64x256x1x1"), (BAND, "64x256x3x3")])
def test_planes_of_another_size_need_no_other_kernel(config, weights):
    layers = (f"x=16x256x{size}x{size + 2} w={weights}" for size in (7, 14, 16, 33))
    assert len({tuple(solution("planar_wrw", config, layer, H100).specializations(H100)) for layer in layers}) == 1


@pytest.mark.gpu
@runs
@pytest.mark.parametrize("config", [name for name in PLANAR.instances if "load=row" not in name])
def test_every_instance_for_planes(config):
    """No size fills its last tile."""
    weights = "264x520x1x1" if "load=plane" in config else "72x520x3x5"
    problem = parse_problem(f"conv wrw bf16 x=9x520x21x23 w={weights}")
    assert_right([Solution(problem, PLANAR, PLANAR.instances[config])], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(("name", "layout", "taps"), [("wrw", ":cl", 3), ("planar_wrw", "", 1), ("planar_wrw", "", 3)])
def test_operands_with_more_than_two_billion_elements(name, layout, taps):
    """Only the last image, which lies beyond 32-bit indices, has a gradient."""
    layer = f"x=2100x1024x32x32{layout} w=8x1024x{taps}x{taps}{layout} padding={taps // 2}"
    problem, place = parse_problem(f"conv wrw fp16 {layer}"), KERNEL_DEVICE.torch_device
    x, gradient = (
        torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=place).zero_() for spec in problem.inputs
    )
    x[-1], gradient[-1] = (torch.randint_like(each[-1], -1, 2) for each in (x, gradient))
    (result,) = solver(f"conv.hopper.{name}").build(problem, KERNEL_DEVICE)(x, gradient)
    expected = torch.nn.grad.conv2d_weight(x[-1:].double(), problem.w.shape, gradient[-1:].double(), padding=taps // 2)
    assert torch.equal(result.double(), expected.round())
