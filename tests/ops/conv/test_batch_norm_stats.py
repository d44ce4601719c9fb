"""In training, Hopper's forward kernel gathers the statistics of the batch norm that follows it."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from support.helpers import H100, KERNEL_DEVICE, assert_right, random, solver
from torch.testing import assert_close

import solvent
from ops.conv.test_fused_batch_norm import VECTORS, arguments_of, composed, last, problems_of
from solvent.core import registry
from solvent.core.db import database
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.kernels import sm90
from solvent.ops.conv import selection
from solvent.ops.conv.fused import batch_norm_stats
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.ops.conv.solvers.sm90.batch_norm_stats import counterpart
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")
OWNER = solver("conv.hopper.stats")


@pytest.fixture
def small_layers(kernels, monkeypatch):
    """Small layers go to Hopper's kernels, which compute their statistics too."""
    monkeypatch.setattr(batch_norm_stats, "_MIN_BYTES", 0)
    for name in ("IGEMM_FWD", "IGEMM_PACKED_FWD", "GEMM_FWD", "GEMM_1X1_FWD"):
        monkeypatch.setenv(f"SOLVENT_CONV_{name}", "0")


def training_arguments(**changes):
    given = arguments_of((2, 16, 3, 5), (16, 16, 1, 1), torch.float16, 16, training=True, momentum=0.3)
    return given | {"input": last(given["input"])} | changes


def results(function, given, order):
    """The output, running statistics, gradients, and for the second order the gradient of the first of those."""
    given = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    names = ("input", "weight", "bias", "residual", "scale", "shift")
    leaves = [given[name].requires_grad_() for name in names if given.get(name) is not None]
    y = function(**given)
    gradients = torch.autograd.grad(y, leaves, random(*y.shape).to(y), create_graph=order > 1)
    second = torch.autograd.grad(gradients[0].float().square().sum(), leaves[1]) if order > 1 else ()
    return y, *(given[name] for name in VECTORS[:2]), *gradients, *second


@runs
@pytest.mark.usefixtures("small_layers")
@pytest.mark.parametrize(
    ("changes", "order"),
    [
        ({"residual": last(random(2, 16, 3, 5, dtype=torch.float16))}, 1),
        ({"running_mean": None, "running_var": None, "shift": None, "bias": random(16).round().half()}, 2),
    ],
)
def test_results_and_derivatives_are_the_compositions(changes, order, caplog):
    given = training_arguments(**changes)
    assert_close(*(results(function, given, order) for function in (convolution_batch_norm, composed)))
    assert [problem.direction for problem in problems_of(given, caplog)] == ["stats", "infer"]


@runs
@pytest.mark.usefixtures("small_layers")
def test_its_switch_and_differentiated_running_statistics_keep_the_layers_apart(caplog):
    given = training_arguments()
    with solvent.options(solvers={OWNER.id: False}):
        assert [problem.direction for problem in problems_of(given, caplog)] == ["fwd", "fwd"]
    before = given["running_mean"].requires_grad_().clone()
    with pytest.raises(UsageError, match="not differentiable with respect to running_mean"):
        convolution_batch_norm(**given)
    assert torch.equal(given["running_mean"], before)


@runs
@pytest.mark.usefixtures("small_layers")
def test_the_graph_holds_large_tensors_only_as_saved_ones():
    """Otherwise a checkpoint could not free them."""
    given, saved = training_arguments(), []
    given["weight"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(weakref.ref(tensor)), lambda _: None):
        y = convolution_batch_norm(**given)
    large = [tensor for reference in saved if (tensor := reference()) is not None and tensor.shape == y.shape]
    assert len(saved) > 1
    assert all(tensor is given["input"] for tensor in large)


@runs
def test_statistics_are_exact_far_from_zero_and_of_a_constant_channel():
    problem = parse_problem("conv stats fp16 x=1x16x700:cl w=16x16x1 bias=16")
    x, w = last(random(1, 16, 700).half()), torch.eye(16)[..., None].to(KERNEL_DEVICE.torch_device, torch.float16)
    x[:, 0] = 0
    instance = "load=im2col,m=64,n=64,bytes=32,turns=1,split=0,solver=fwd"
    solution = registry.solution(problem, KERNEL_DEVICE, OWNER.id, instance)
    y, mean, invstd = solution.build(KERNEL_DEVICE)(x, w, x.new_full((16,), 1000.5), 0.0)
    var, truth = torch.var_mean(y.double(), (0, 2), correction=0)
    assert_close(mean.double(), truth, rtol=1e-7, atol=0)
    assert_close(invstd[1:].double(), var[1:].rsqrt(), rtol=1e-6, atol=0)
    assert (mean[0], invstd[0]) == (1000.5, 0)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("instance", "layer"),
    [
        ("im2col,m=128,n=192,bytes=128,turns=1,split=0,solver=fwd", "bf16 x=37x64x29x29:cl w=1000x64x1x1"),
        ("im2col,m=192,n=128,bytes=64,turns=1,split=0,solver=fwd", "fp16 x=37x24x53x53:cl w=144x24x1x1 bias=144"),
        ("im2col,m=256,n=192,bytes=128,turns=0,split=0,solver=fwd", "bf16 x=90x64x28x28 w=300x64x3x3 padding=1"),
        ("patch,m=64,n=224,bytes=128,turns=1,split=0,solver=fwd", "bf16 x=23x128x61x53:cl w=80x64x3x3:cl groups=2"),
        ("row,m=128,n=192,bytes=64,turns=1,split=0,solver=planar_fwd", "fp16 x=5x32x70x200 w=72x32x3x3 padding=1"),
    ],
)
def test_programs_that_take_many_tiles(instance, layer):
    problem = parse_problem(f"conv stats {layer} running=fp32")
    assert_right([registry.solution(problem, KERNEL_DEVICE, OWNER.id, f"load={instance}")], KERNEL_DEVICE)


@pytest.mark.parametrize("fault", ["unrounded", "a sample left out", "biased running variance"])
def test_the_check_catches_wrong_statistics(fault):
    problem = parse_problem("conv stats bf16 x=4x16x12x12 w=8x16x1x1 bias=8 running=fp32")
    gemm = solver("conv.gemm.stats")
    invoker = gemm.build(problem, KERNEL_DEVICE)
    honest = invoker.run

    def run(inputs, outputs, workspace):
        x, w, bias, _, running_var, _, momentum = inputs
        honest(inputs, outputs, workspace)
        samples = outputs[0].transpose(0, 1).flatten(1).double()
        if fault == "unrounded":
            outputs[1].copy_(torch.conv2d(x.double(), w.double(), bias.double()).mean((0, 2, 3)))
        elif fault == "a sample left out":
            outputs[1].copy_(samples[:, 1:].mean(1))
        else:
            running_var -= momentum * samples.var(1) / problem.samples

    invoker.run = run
    name = "running_var" if "running" in fault else "mean"
    assert Checker(problem, KERNEL_DEVICE).check(invoker, gemm).fault.startswith(f"{name}: ")


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("bf16 x=128x256x14x14:cl w=1024x256x1x1", True),
        ("fp16 x=128x12x112x112:cl w=64x12x4x4:cl padding=2", True),
        ("fp16 x=128x512x7x7 w=512x512x3x3 padding=1", True),
        ("fp16 x=2x512x7x7:cl w=512x512x3x3:cl padding=1", False),
        ("tf32 x=128x256x14x14:cl w=256x256x3x3:cl padding=1", True),
        ("fp16 x=128x256x56x56 w=64x256x1x1", False),
    ],
)
def test_large_layers_are_measured_by_the_instance_that_they_would_get(layer, expected, monkeypatch):
    """Unless a layer like it has been timed with its statistics."""
    lines = tuple(line for line in database.shipped_problems(H100.identity, "conv") if "conv stats" not in line)
    monkeypatch.setattr(database, "shipped_problems", lambda *_: lines)
    problem = parse_problem(f"conv stats {layer} running=fp32")
    assert batch_norm_stats.pays(problem, H100, Options()) == expected
    if expected:
        plain, ours = (Ranker(p, H100, Options()).ranking()[0].solution for p in (problem.conv, problem))
        assert ours.config == counterpart(plain)


@pytest.mark.usefixtures("shipped")
def test_new_sizes_share_a_few_kernels(monkeypatch):
    def select(problem, device, settings):
        chosen = Ranker(problem, device, settings).ranking()[0]
        heuristic.note_use(chosen.solution, device)  # as the real one does
        return SimpleNamespace(chosen=chosen)

    monkeypatch.setattr(selection, "select", select)
    lines = (f"conv stats fp16 x=16x256x{size}x{size}:cl w=256x256x3x3:cl" for size in range(16, 64, 4))
    choices = [
        selection.choice_if(batch_norm_stats.pays, batch_norm_stats.plain, parse_problem(line), H100, Options())
        for line in lines
    ]
    assert len({choice.chosen.solution.config for choice in choices if choice}) in range(1, 5)


@pytest.mark.usefixtures("shipped")
def test_an_instance_may_be_a_little_slower_than_the_plain_choice():
    problem = parse_problem("conv stats fp16 x=128x64x56x56:cl w=256x64x1x1")
    assert not counterpart(Ranker(problem.conv, H100, Options()).ranking()[0].solution)
    assert batch_norm_stats.pays(problem, H100, Options())


def test_a_line_takes_no_epilogue():
    with pytest.raises(UsageError, match="with at most a bias"):
        parse_problem("conv stats fp16 x=1x1x4 w=1x1x1 activation=relu")
