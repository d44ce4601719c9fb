"""Layers on which PyTorch's own CPU kernels crash do not reach them."""

import copy

import pytest
import torch
from support.helpers import CPU, H100, run_python, solver

import solvent
from solvent.core.registry import parse_problem


@pytest.mark.parametrize(
    ("line", "device", "is_refused"),
    [
        ("wrw fp32 x=2x4x56x56:cl w=1x4x1x1 stride=2", CPU, True),
        ("wrw fp32 x=3x15x28x112:cl w=40x15x1x1 stride=1x4", CPU, True),
        ("wrw fp32 x=2x16x56x56:cl w=32x16x1x1 stride=2", CPU, False),
        ("wrw fp32 x=2x4x56x56:cl w=1x4x1x1", CPU, False),
        ("wrw fp32 x=2x4x56x56:cl w=1x4x3x3 stride=2", CPU, False),
        ("fwd fp32 x=2x4x56x56:cl w=1x4x1x1 stride=2", CPU, False),
        ("wrw fp32 x=2x4x56x56:cl w=1x4x1x1 stride=2", H100, False),
    ],
)
def test_the_vendor_refuses_the_wgrad_of_thin_strided_1x1_layers_on_the_cpu(line, device, is_refused):
    problem = parse_problem(f"conv {line}")
    assert bool(solver(f"conv.vendor.{problem.direction}").why_not(problem, device)) == is_refused


def train_thin_strided_layers():
    torch.set_num_threads(4)  # the overrun grows with the number of threads
    layers = torch.nn.Conv2d(4, 1, 1, 2), torch.nn.Conv2d(12, 17, 1, 2), torch.nn.ConvTranspose2d(8, 4, 1, 2, 0, 1)
    for layer in layers:
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randint(-1, 2, (2, layer.in_channels, 56, 56)).contiguous(memory_format=torch.channels_last)
            ours, exact = solvent.accelerate(copy.deepcopy(layer).to(dtype)), copy.deepcopy(layer).double()
            with torch.profiler.profile() as profile:
                gradient = torch.randint_like(y := ours(x.to(dtype)), -1, 2)
                y.backward(gradient)
            assert "aten::convolution_backward" not in {event.name for event in profile.events()}
            exact(x.double()).backward(gradient.double())
            torch.testing.assert_close(ours.weight.grad, exact.weight.grad.to(dtype))


def test_an_accelerated_model_trains_such_layers_by_default():
    result = run_python("-c", "from ops.conv.test_vendor_faults import *; train_thin_strided_layers()")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_the_vendor_refuses_narrow_depthwise_layers_with_wide_filters_on_the_cpu(dtype, layout, monkeypatch):
    monkeypatch.setattr("solvent.ops.conv.solvers.vendor.onednn_supports", lambda _: True)
    line = f"conv fwd {dtype} x=1x{{0}}x40x40{layout} w={{0}}x1x17x17 padding=8 groups={{0}}"
    narrow, wide = (solver("conv.vendor.fwd").why_not(parse_problem(line.format(count)), CPU) for count in (16, 17))
    assert (narrow, wide) == ("may hang on this CPU", None)
