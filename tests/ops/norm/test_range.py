"""Every norm is right on data whose squares are out of range, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, KERNEL_DEVICE, random, solver
from torch.testing import assert_close

import solvent
from solvent import functional as S
from solvent.core import registry
from solvent.core.db import shipped
from solvent.core.registry import parse_problem
from solvent.kernels import sm90

TYPES = [torch.float32, torch.bfloat16, torch.float64]
KINDS = ["ordinary", "outlier", "wide", "far from zero", "whole range", "huge constant", "ordinary", "wider"]


def extreme_rows(length, dtype):
    """A row of each kind."""
    rows, most = random(len(KINDS), length), torch.finfo(dtype).max
    root = math.sqrt(most)
    rows[1, length // 3] = 4 * root
    rows[2] *= root
    rows[3] = (rows[3] + 20) * 1e6 * root
    rows[4] = (3 * rows[4] + 2).tanh() * most
    rows[5] = most / 3.3
    rows[7] *= most / 1e4
    return rows.to(dtype)


def normalized(rows, dy, about_zero=False, eps=1e-5):
    """The result, the gradient and invstd in fp64, in which each row is first brought near 1."""
    rows, dy = rows.double().cpu(), dy.double().cpu()
    factor = (-rows.abs().amax(1, keepdim=True).log2().floor()).exp2()
    centred = rows * factor if about_zero else (rows * factor - rows[:, :1] * factor)
    centred = centred if about_zero else centred - centred.mean(1, keepdim=True)
    variance = centred.square().mean(1, keepdim=True)
    factor = factor.where(variance > 0, 1)
    scale = (variance + eps * factor * factor).rsqrt()
    y, level = centred * scale, 0 if about_zero else dy.mean(1, keepdim=True)
    return y, (dy - level - y * (dy * y).mean(1, keepdim=True)) * scale * factor, scale * factor


def assert_rows(actual, expected):
    """Each row is held to its own size."""
    size = expected.abs().amax(1, keepdim=True).clamp(min=torch.finfo(actual.dtype).tiny)
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 1e-2}[actual.dtype]
    assert_close(actual.double().cpu() / size, expected / size, rtol=0, atol=tolerance)


def as_images(rows, last):
    return rows.view(len(rows), 2, -1, 2).transpose(0, 1).contiguous(memory_format=last)


def batch(rows, last=torch.contiguous_format):
    y = S.batch_norm(as_images(rows, last), None, None, rows.new_ones(len(rows)), training=True)
    return y.transpose(0, 1).flatten(1)


def group(rows, last=torch.contiguous_format):
    return S.group_norm(rows.view(2, len(rows), -1, 2).contiguous(memory_format=last), len(rows) // 2).reshape_as(rows)


NORMS = {
    "layer": lambda rows: S.layer_norm(rows, rows.shape[1:], rows.new_ones(rows.shape[1])),
    "layer with a residual": lambda rows: S.add_layer_norm(rows, torch.zeros_like(rows), rows.shape[1:])[0],
    "rms": lambda rows: S.rms_norm(rows, rows.shape[1:], eps=1e-5),
    "instance": lambda rows: S.instance_norm(rows.view(2, 4, -1)).view_as(rows),
    "group": group,
    "group in channels last": lambda rows: group(rows, torch.channels_last),
    "batch": batch,
    "batch in channels last": lambda rows: batch(rows, torch.channels_last),
}


def check(name, dtype, length):
    rows, dy = extreme_rows(length, dtype).requires_grad_(), random(len(KINDS), length, dtype=dtype, seed=1)
    y, dx, _ = normalized(rows.detach(), dy, about_zero=name == "rms")
    actual = NORMS[name](rows)
    assert_rows(actual.detach(), y)
    assert_rows(torch.autograd.grad(actual, rows, dy)[0], dx)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", NORMS)
def test_own_solvers(name, dtype):
    check(name, dtype, 300)


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", NORMS)
def test_the_default(name, dtype):
    if DEVICE.is_gpu and not shipped.covers(DEVICE):
        pytest.skip("PyTorch's kernels are the default on this GPU")
    with solvent.options(vendor=True):
        check(name, dtype, 300)


@pytest.mark.usefixtures("each_path", "splitting")
@pytest.mark.parametrize(
    ("name", "dtype", "length"),
    [
        ("layer", torch.float32, 17000),
        ("rms", torch.bfloat16, 17000),
        ("rms", torch.float64, 17000),
        ("batch", torch.float32, 9000),
        ("batch in channels last", torch.bfloat16, 3000),
        ("batch in channels last", torch.float64, 1500),
    ],
)
def test_rows_that_programs_share(name, dtype, length):
    check(name, dtype, length)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("name", ["layer", "group in channels last", "batch in channels last"])
@pytest.mark.parametrize("value", [1e30, math.inf, math.nan])
def test_other_rows_do_not_change(name, value):
    rows = random(len(KINDS), 100, dtype=torch.float32)
    before = NORMS[name](rows)
    rows[0, 7] = value
    after = NORMS[name](rows)
    assert torch.equal(after[1:], before[1:])
    assert after[0].isfinite().all() if math.isfinite(value) else after[0].isnan().all()


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("value", [1e10, 1.2345e18, 1.2345e25])
@pytest.mark.parametrize("length", [77, 768])
def test_a_constant_row_gives_zeros(length, value):
    x = torch.full((2, length), value, device=DEVICE.torch_device)
    assert not S.layer_norm(x, (length,)).any()


@pytest.mark.usefixtures("each_path")
def test_a_running_variance_that_fits_though_the_batch_s_does_not():
    x = random(50, 2, 4, dtype=torch.float32) * 3e19
    actual, expected = ([t.new_zeros(2), t.new_ones(2)] for t in (x, x.double()))
    S.batch_norm(x, *actual, training=True, momentum=0.01)
    F.batch_norm(x.double(), *expected, training=True, momentum=0.01)
    assert_close([t.double() for t in actual], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_gradients_that_are_differentiated_again(name):
    rows, dy = extreme_rows(60, torch.float32).requires_grad_(), random(len(KINDS), 60, dtype=torch.float32, seed=1)
    (dx,) = torch.autograd.grad(NORMS[name](rows), rows, dy, create_graph=True)
    assert_rows(dx.detach(), normalized(rows.detach(), dy)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("gathers", "applies"), [("direct", "direct"), ("direct", "passes"), ("passes", "direct")])
def test_ranks_that_share_a_batch(gathers, applies, dtype):
    rows, dy = extreme_rows(80, dtype), random(len(KINDS), 80, dtype=dtype, seed=1)
    xs, dys = ([half.T.contiguous() for half in t.chunk(2, 1)] for t in (rows, dy))

    def run(family, direction, words, *inputs):
        problem = parse_problem(f"batch_norm {direction} fp{8 * dtype.itemsize} x=40x8 {words}")
        return solver(f"batch_norm.{family}.{direction}").build(problem, KERNEL_DEVICE)(*inputs, 1e-5)

    moments = torch.cat([run(gathers, "fwd", "stage=gather", x)[0] for x in xs])
    results = [run(applies, "fwd", "stage=apply ranks=2 saved", x, moments) for x in xs]
    terms = [run(gathers, "bwd", "stage=gather saved", *pair, *results[0][1:])[0] for pair in zip(dys, xs, strict=True)]
    terms[0][3:] += terms[1][3:]
    dxs = [run(applies, "bwd", "stage=apply", *pair, terms[0])[0] for pair in zip(dys, xs, strict=True)]
    y, dx, _ = normalized(rows, dy)
    assert_rows(torch.cat([result[0] for result in results]).T, y)
    assert_rows(torch.cat(dxs).T, dx)


@pytest.mark.parametrize(
    ("name", "config", "dtype", "layout"),
    [
        ("hopper", "load=im2col,m=64,n=64,bytes=32,turns=1,split=0,solver=fwd", "bf16", ":cl"),
        ("hopper", "load=im2col,m=64,n=64,bytes=32,turns=1,split=0,solver=fwd", "bf16", ""),
        ("gemm", None, "fp64", ""),
    ],
)
def test_statistics_from_a_convolution(name, config, dtype, layout):
    if name == "hopper" and (reason := sm90.why_unavailable(KERNEL_DEVICE)):
        pytest.skip(reason)
    problem = parse_problem(f"conv stats {dtype} x=2x16x152{layout} w=16x16x1")
    rows = extreme_rows(304, problem.conv.dtype).repeat(2, 1)
    x = rows.new_empty_strided(problem.conv.x.shape, problem.conv.x.strides).copy_(rows.view(16, 2, -1).transpose(0, 1))
    tested = solver(f"conv.{name}.stats")
    owner = registry.solution(problem, KERNEL_DEVICE, tested.id, config or str(tested.configs(problem, DEVICE)[0]))
    y, mean, invstd = owner.build(KERNEL_DEVICE)(x, torch.eye(16).to(x)[..., None], 1e-5)
    assert torch.equal(y, x)
    expected = normalized(rows, rows * 0)[2]
    assert_rows(invstd[:, None], expected)
    truth = (rows.double().cpu() / 512).mean(1) * 512
    assert_close((mean.double().cpu() - truth) * expected[:, 0], torch.zeros_like(truth), rtol=0, atol=1e-5)


def lrn_of_large_values(x, size, beta, within):
    """In fp64, which holds the squares of fp32."""
    if not within:
        return F.local_response_norm(x, size, 0.5, beta)
    return x * (1 + 0.5 * F.avg_pool2d(x * x, size, 1, size // 2)) ** -beta


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(
    ("size", "beta", "within"), [(5, 0.75, False), (4, 0.5, False), (9, 0.5, False), (3, 0.5, True)]
)
def test_local_response_norm(size, beta, within):
    sizes = torch.tensor([1, 1e13, 1e18, 1e22, 1e30 if beta == 0.5 else 1e20], device=DEVICE.torch_device)
    x = (random(5, 10, 3, 4, dtype=torch.float32) * sizes.view(-1, 1, 1, 1)).requires_grad_()
    dy, wide = random(*x.shape, dtype=torch.float32, seed=1), x.detach().double().cpu().requires_grad_()
    actual = S.local_response_norm(x, size, 0.5, beta, within_channel=within)
    expected = lrn_of_large_values(wide, size, beta, within)
    assert_rows(actual.detach().flatten(1), expected.detach().flatten(1))
    gradients = torch.autograd.grad(actual, x, dy)[0], torch.autograd.grad(expected, wide, dy.to(wide))[0]
    assert_rows(*(each.flatten(1) for each in gradients))


@pytest.mark.usefixtures("each_path")
def test_local_response_norm_in_fp64():
    x = random(2, 10, 6)
    expected = F.local_response_norm(x, 5, 0.5, 0.5, 0.0)
    assert_close(S.local_response_norm(x * 1e300, 5, 0.5, 0.5), expected, rtol=1e-12, atol=0)
