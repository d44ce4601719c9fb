"""Batch norm's sums are stable, and right beside every block size."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.batch_norm import assert_near, parameters, step, widened
from support.helpers import DEVICE, H100, KERNEL_DEVICE, assert_right, random, solver
from torch.testing import assert_close

import solvent
from solvent import functional as S
from solvent.core import registry
from solvent.core.invoker import Invoker, Plan
from solvent.core.measure.verification import Checker
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.ops.batch_norm.solvers.layout import BatchNormLayout, BatchNormTiling
from solvent.runtime import indexing

pytestmark = pytest.mark.usefixtures("splitting")


def hard_data(kind):
    x = random(6, 4, 30, 30, dtype=torch.float32)
    if kind == "far from zero":
        return x + 10_000
    if kind == "constant":
        return torch.tensor([0.0, 0.1, -12345.678, 1e4], device=x.device).view(4, 1, 1).expand_as(x).contiguous()
    if kind == "huge constant":
        return torch.tensor([1.2345e7, -1.2345e9, 1.2345e12, 1.2345e30], device=x.device).view(4, 1, 1) + 0 * x
    if kind == "outlier first":
        x[0, :, 0, 0] = 1e6
        return x
    return (x / 10 + torch.tensor([5, -5, 5, -5], device=x.device).view(4, 1, 1)).bfloat16()


@pytest.mark.usefixtures("each_path", "shipped")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", ["far from zero", "constant", "huge constant", "outlier first", "narrow bf16"])
def test_statistics_are_stable_by_default(kind, memory_format, monkeypatch):
    monkeypatch.delenv("SOLVENT_VENDOR")
    x = hard_data(kind).contiguous(memory_format=memory_format)
    weight, bias = (t.detach() for t in parameters(4)[2:])
    var, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0, keepdim=True)
    invstd = (var + 1e-5).rsqrt()
    truth = (x - mean) * invstd * weight.view(4, 1, 1) + bias.view(4, 1, 1)
    y, saved_mean, saved_invstd = S.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    assert_close(y.double(), truth, rtol=max(torch.finfo(x.dtype).eps, 2e-6), atol=2e-6)
    assert_close(saved_mean.double(), mean.flatten(), rtol=1e-6, atol=1e-7)
    assert_close(saved_invstd.double(), invstd.flatten(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "vendor"), [(torch.float16, False), (torch.float32, False), (torch.float16, True)])
def test_millions_of_samples_a_channel(memory_format, dtype, vendor):
    x = (random(64, 2, 224, 224, dtype=dtype) + 64).contiguous(memory_format=memory_format).requires_grad_()
    given = [x, *parameters(2)]
    expected = step(F.batch_norm, *widened(given), training=True)
    with solvent.options(vendor=vendor):
        actual = step(S.batch_norm, *given, training=True)
    for ours, truth in zip(actual, expected, strict=True):
        assert_close(ours.double().cpu(), truth, rtol=torch.finfo(ours.dtype).eps, atol=1e-4 * truth.abs().max().item())


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_gradients_do_not_suffer_from_the_rounding_of_the_saved_mean(memory_format):
    given = [hard_data("far from zero").contiguous(memory_format=memory_format).requires_grad_(), *parameters(4)]
    dy = random(*given[0].shape, dtype=torch.float32, seed=1) + 0.5

    def gradients(function, x, *others):
        return torch.autograd.grad(function(x, *others, training=True), (x, *others[2:]), dy.to(x))

    assert_near(gradients(S.batch_norm, *given), gradients(F.batch_norm, *widened(given)))


def test_a_check_notices_samples_that_were_left_out():
    problem = parse_problem("batch_norm fwd fp32 x=64x2x112x112")

    def run(inputs, outputs, workspace):
        var, mean = torch.var_mean(
            inputs[0].double().transpose(0, 1).flatten(1)[:, : -dropped or None], 1, correction=0
        )
        outputs[0].copy_((inputs[0] - mean.view(2, 1, 1)) / (var.view(2, 1, 1) + inputs[1]).sqrt())

    checker, faults = Checker(problem, DEVICE), []
    for dropped in (0, 1):  # noqa: B007
        faults.append(checker.check(Invoker(problem, DEVICE, Plan(run), False), solver("batch_norm.passes.fwd")).fault)
    assert list(map(bool, faults)) == [False, True]


def test_one_large_image_is_checked_on_a_smaller_one():
    problem = parse_problem("batch_norm bwd fp16 x=1x64x1030x1024:cl saved")
    half = problem.halved()
    assert half.memory_bytes < 0.51 * problem.memory_bytes
    ours = [registry.solution(p, H100, "batch_norm.direct.bwd").specializations(H100) for p in (problem, half)]
    assert ours[0] == ours[1] != []


def edge_cases():
    """Counts on both sides of a wave of either width, of a tile, and of a program's step."""
    for name in ("direct.fwd", "direct.bwd", "direct.infer", "wave.fwd", "wave.bwd"):
        for layout in ("", ":cl")[: 1 + ("direct" in name)]:
            yield pytest.param(solver(f"batch_norm.{name}"), layout, id=name + layout)


@pytest.mark.parametrize(("tested", "layout"), list(edge_cases()))
def test_counts_beside_every_block_size(tested, layout):
    def problem(channels, samples):
        statistics = "running=fp32" if tested.direction == "infer" else "saved"
        return parse_problem(f"batch_norm {tested.direction} fp16 x=1x{channels}x{samples}{layout} {statistics}")

    channels = 64 if layout else 1
    cases = [(c, s, None) for c, s in zip((65, 64, 63, 33, 32, 31), (31, 32, 33, 63, 64, 65), strict=True) if layout]
    cases += [(2, samples, None) for samples in (31, 32, 33, 63, 64, 65) if not layout] + [(33, 5, None)]
    for config in tested.configs(problem(channels, 64), KERNEL_DEVICE):
        for gap in (1, 8):  # single elements, and whole vectors
            tile = BatchNormLayout(problem(channels, 64 + gap), KERNEL_DEVICE, config).iterator.REDUCED.value
            edges = (tile - gap, tile + gap, tile * config.unroll - gap, tile * config.unroll + gap)
            cases += [(channels, samples, config) for samples in edges if samples > 0 and (gap == 1 or not layout)]
    for channels, samples, config in cases:
        config = config or tested.configs(problem(channels, samples), KERNEL_DEVICE)[0]
        assert_right([Solution(problem(channels, samples), tested, config)], KERNEL_DEVICE)


FEW_SMS = replace(KERNEL_DEVICE, num_sms=4)


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(("launches", "samples", "ctas_per_sm"), [(2, 90, 4), (3, 270, 17)])
def test_more_partial_sums_than_one_tile_holds(direction, launches, samples, ctas_per_sm):
    """With one sample a thread, a GPU could also round a channel's mean differently in each thread."""
    problem = parse_problem(f"batch_norm {direction} fp32 x=1x32x{samples}:cl")
    config = BatchNormTiling(32, unroll=1, warps=1, ctas_per_sm=ctas_per_sm, stages=1, launches=launches)
    layout = BatchNormLayout(problem, FEW_SMS, config)
    assert layout.splits > 2 * (layout if launches == 2 else layout.for_partials()).iterator.PARTIALS.value
    assert_right([Solution(problem, solver(f"batch_norm.direct.{direction}"), config)], FEW_SMS)


@pytest.mark.parametrize(("launches", "wide_from"), [(2, 2**31), (3, 2**31), (3, 0)])
@pytest.mark.parametrize(
    "line",
    [
        "fwd fp16 x=3x24x43:cl residual=3x24x43 scale=fp32 bias=fp16 running=fp32 activation=relu saved",
        "fwd fp64 x=5x2x259 running=fp64",
        "bwd bf16 x=3x72x27:cl y=3x72x27:cl scale=fp32 activation=relu saved",
        "bwd fp32 x=5x2x259 residual=5x2x259 scale=fp32 bias=fp32 activation=silu",
        "bwd fp32 x=131x4x5 scale=fp32 running=fp32 per_activation",
        "bwd fp16 x=3x24x43:cl skip=dx saved",
    ],
)
def test_programs_that_share_channels(line, launches, wide_from, monkeypatch):
    monkeypatch.setattr(indexing, "INDEX_64_FROM", wide_from)
    problem = parse_problem(f"batch_norm {line}")
    tested = solver(f"batch_norm.direct.{problem.direction}")
    config = replace(tested.configs(problem, FEW_SMS)[0], unroll=1, warps=2, ctas_per_sm=2, launches=launches)
    assert BatchNormLayout(problem, FEW_SMS, config).splits > 1
    assert_right([Solution(problem, tested, config)], FEW_SMS)
