"""Hopper's kernel gathers the statistics of a group or instance norm that reads its result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import H100, KERNEL_DEVICE, assert_right, random, solver
from torch import nn
from torch.testing import assert_close

import solvent
from solvent.core import registry
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.kernels import sm90
from solvent.ops.conv.fused import batch_norm_stats
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")
OWNER = solver("conv.hopper.stats")


@pytest.fixture
def small_layers(kernels, monkeypatch):
    """Small layers go to Hopper's kernels, which compute their statistics too."""
    monkeypatch.setattr(batch_norm_stats, "_MIN_BYTES", 0)
    monkeypatch.setattr(batch_norm_stats, "_MEASURING", 0)
    for name in ("IGEMM_FWD", "IGEMM_PACKED_FWD", "GEMM_FWD", "GEMM_1X1_FWD"):
        monkeypatch.setenv(f"SOLVENT_CONV_{name}", "0")


class Block(nn.Module):
    """The end of a diffusion model's block and the start of the next: the sum feeds a norm and a shortcut."""

    def __init__(self, between=None):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.between = nn.Conv2d(16, 16, 1), nn.GroupNorm(4, 16), between
        self.to(KERNEL_DEVICE.torch_device, torch.float16)

    def forward(self, x):
        y = self.conv(x) + x
        if self.between:
            self.between(y)
        return F.silu(self.norm(y)) * y


def image():
    return random(2, 16, 8, 16, dtype=torch.float16).contiguous(memory_format=torch.channels_last)


def solvers_of(model):
    return " ".join(layer.runs_on for layer in solvent.report(model, image()).layers)


def step(model, dtype=torch.float16):
    y = model(x := image().to(dtype).requires_grad_())
    return y, *torch.autograd.grad(y, [x, *model.parameters()], random(*y.shape, seed=1).half().to(y))


def assert_as_near_to_float64(ours, theirs):
    truths = step(copy.deepcopy(theirs).double(), torch.float64)
    for found, expected, truth in zip(step(ours), step(theirs), truths, strict=True):
        assert (found - truth).norm() <= 1.5 * (expected - truth).norm()


@runs
@pytest.mark.usefixtures("small_layers")
def test_a_sum_with_other_users_is_measured_by_its_convolution():
    ours = solvent.accelerate(Block())
    assert OWNER.id in solvers_of(ours)
    assert_as_near_to_float64(ours, Block())


@runs
@pytest.mark.usefixtures("small_layers")
def test_a_result_that_changes_before_the_norm_is_measured_again():
    ours, theirs = (Block(lambda y: y[:, :3].add_(2)) for _ in range(2))
    assert OWNER.id not in solvers_of(solvent.accelerate(ours))
    with torch.no_grad():
        assert_close(ours(image()), theirs(image()), rtol=5e-3, atol=5e-3)


@runs
@pytest.mark.usefixtures("small_layers")
def test_the_backend_passes_the_statistics_on(graphs):
    torch.compiler.reset()
    assert_as_near_to_float64(torch.compile(Block(), backend="solvent", fullgraph=True), Block())
    assert '"norm_groups":4' in graphs[0]
    assert '"given":true' in graphs[0]


@runs
def test_statistics_are_exact_far_from_zero_and_past_the_range_of_squares():
    problem = parse_problem("conv stats bf16 x=2x16x128:cl w=16x16x1 bias=16 norm_groups=8")
    x = random(2, 128, 16).bfloat16().mT
    x[1, 2:4] *= 1e30
    w, instance = torch.eye(16).to(x)[..., None], "load=im2col,m=64,n=64,bytes=32,turns=1,split=0,solver=fwd"
    invoker = registry.solution(problem, KERNEL_DEVICE, OWNER.id, instance).build(KERNEL_DEVICE)
    y, mean, invstd = invoker(x, w, x.new_full((16,), 100), 0.0)
    var, truth = torch.var_mean(y.double().reshape(2, 8, -1), 2, correction=0)
    assert_close((mean - truth) / var.sqrt(), torch.zeros_like(var), rtol=0, atol=1e-5)
    assert_close(invstd.double(), var.rsqrt(), rtol=1e-6, atol=0)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("instance", "layer"),
    [
        (
            "patch,m=64,n=256,bytes=128,turns=1,split=0,solver=fwd",
            "bf16 x=2x128x301x250:cl w=128x128x3x3:cl padding=1 bias=128 residual=2x128x301x250:cl norm_groups=32",
        ),
        (
            "im2col,m=128,n=128,bytes=128,turns=1,split=0,solver=fwd",
            "fp16 x=37x64x32x32:cl w=320x64x1x1 residual=37x320x32x32:320x1x0x0 scaled norm_groups=32",
        ),
        (
            "patch,m=128,n=192,bytes=128,turns=1,split=0,solver=bwd",
            "bf16 x=1x256x402x500:cl w=64x256x4x4:cl stride=2 padding=1 bias=256 norm_groups=32 transposed",
        ),
        (
            "im2col,m=256,n=128,bytes=128,turns=0,split=0,solver=bwd",
            "fp16 x=3x256x32x64:cl w=64x256x2x2:cl stride=2 norm_groups=8 transposed",
        ),
        (
            "patch,m=64,n=128,bytes=64,turns=1,split=0,solver=fwd",
            "fp16 x=2x32x30x50x60:cl w=32x32x3x3x3:cl padding=1 activation=leaky_relu:0.01 norm_groups=32",
        ),
        (
            "im2col,m=128,n=128,bytes=128,turns=1,split=0,solver=fwd",
            "tf32 x=4x64x96x96:cl w=128x64x1x1 residual=4x128x96x96:cl norm_groups=1",
        ),
    ],
)
def test_programs_that_take_many_tiles(instance, layer):
    problem = parse_problem(f"conv stats {layer}")
    assert_right([registry.solution(problem, KERNEL_DEVICE, OWNER.id, f"load={instance}")], KERNEL_DEVICE)


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("bf16 x=1x128x1024x1024:cl w=128x128x3x3:cl padding=1 residual=1x128x1024x1024:cl", True),
        ("bf16 x=1x256x1024x1024:cl w=256x256x4x4:cl stride=2 padding=1 transposed", True),
        ("fp16 x=2x64x64x64x64:cl w=64x64x3x3x3:cl padding=1", True),
        # The kernel for few filters gathers no statistics, and gains more than they would save.
        ("fp16 x=2x32x128x128x128:cl w=32x32x3x3x3:cl padding=1", False),
        ("fp16 x=64x256x7x7:cl w=1024x256x1x1", False),
    ],
)
def test_large_layers_are_measured_unless_tiles_span_samples(layer, expected):
    assert batch_norm_stats.pays(parse_problem(f"conv stats {layer} norm_groups=32"), H100, Options()) == expected
