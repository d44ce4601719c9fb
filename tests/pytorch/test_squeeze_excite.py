"""Squeeze-and-excite, under `accelerate` and the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, KERNEL_DEVICE, random
from support.small_models import assert_alike, image, net, operations, outcome, pair
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from solvent.core.db import shipped
from solvent.kernels import sm90
from solvent.pytorch.cuda_graphs import policy

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.skipif(DEVICE.is_gpu and not shipped.covers(DEVICE), reason="it is fused only on GPUs with records"),
]


def gate(m, pooled):
    return m.other(pooled.view(-1, 4, 1, 1)).sigmoid()


def excited(m, a):
    return a * gate(m, a.mean((2, 3), keepdim=True))


def block(m, x):
    return excited(m, F.silu(m.bn(m.conv(x)), inplace=True))


def residual_block(m, x):
    y = m.bn(m.conv(x))
    n, c, _, _ = y.size()
    y = y * gate(m, F.adaptive_avg_pool2d(y, 1).view(n, c)).expand_as(y)
    y += x
    return m.relu(y)


def statistics_in_a_copy(m, x):
    return excited(m, F.batch_norm(x, *torch.ones(4, 2).to(x).T, training=True))


def unused_product(m, x):
    factor = gate(m, x.mean((2, 3)))
    (x * factor).relu_()
    return factor


CASES = {
    "block": (block, ["conv2d + batch_norm + silu + mean", "mul"]),
    "residual": (residual_block, ["conv2d + batch_norm + mean", "mul + add + relu"]),
    "no_convolution": (lambda m, x: excited(m, F.hardswish(m.bn(x))), ["batch_norm + hardswish + mean", "mul"]),
    "no_norm": (lambda m, x: x + excited(m, m.conv(x)), ["mean", "mul + add"]),
    "gate_first": (lambda m, x: torch.mul(gate(m, x.flatten(2).mean(-1)), x), ["mean", "mul"]),
    "axis_by_axis": (lambda m, x: x * gate(m, x.mean(3, keepdim=True).mean(dim=2)), ["mean", "mul"]),
    "whole_window": (lambda m, x: x * gate(m, F.avg_pool2d(x, x.size(2))), ["mean", "mul"]),
    "refused_norm": (statistics_in_a_copy, ["batch_norm + mean", "mul"]),
    "part_of_the_image": (lambda m, x: x * gate(m, F.avg_pool2d(x, 4)), []),
    "mean_of_channels": (lambda m, x: x * gate(m, x[..., :4, :].mean((1, 3))), []),
    "unused_product": (unused_product, []),
    "third_use": (lambda m, x: excited(m, x) + x, []),
    "foreign_gate": (lambda m, x: x * gate(m, m.bn.weight.expand(3, 4).contiguous()) + x.mean((2, 3), True), []),
}


@pytest.mark.parametrize(("forward", "fused"), CASES.values(), ids=CASES)
def test_spellings(forward, fused):
    ours, theirs = pair(net(forward))
    assert_alike(ours, theirs)
    found = operations(ours, image().requires_grad_() * 1)
    assert [each for each in found if {"mean", "mul"} & {*each.split(" + ")}] == fused


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_without_gradients(training):
    ours, theirs = pair(net(residual_block).train(training))
    assert_close((ours(image()), ours.state_dict()), (theirs(image()), theirs.state_dict()))
    assert operations(ours)[-1] == "mul + add + relu"


def test_the_layout_after_a_norm_of_a_transposed_image():
    ours, theirs = pair(net(lambda m, x: excited(m, m.bn(x.transpose(2, 3)))))
    assert_close(ours(image()), theirs(image()), check_stride=True)


def test_only_the_gate_is_trained():
    def gradient(model):
        model.requires_grad_(False).other.requires_grad_()
        return torch.autograd.grad(model(image()).square().sum(), model.other.weight)

    assert_close(*map(gradient, pair(net(residual_block))))


@pytest.mark.parametrize("forward", [block, residual_block])
def test_double_backward(forward):
    def penalty_gradients(model):
        x = image().requires_grad_()
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, model.bn.weight, model.bn.bias, model.other.weight])

    assert_close(*map(penalty_gradients, pair(net(forward))))


@pytest.mark.parametrize("used", [0, 1])
def test_a_loss_on_one_stage_alone(used):
    def forward(m, x):
        a = m.bn(x).relu()
        pooled = a.mean((2, 3), keepdim=True)
        return pooled, a * gate(m, pooled)

    def gradients(model):
        x = image().requires_grad_()
        return torch.autograd.grad(model(x)[used].square().sum(), [x, model.bn.weight, model.bn.bias])

    assert_close(*map(gradients, pair(net(forward))))


def test_replay(replays):
    """The emulator of CUDA graphs follows only PyTorch's operators."""
    kernels = dict.fromkeys(("squeeze_excite.direct", "batch_norm.direct", "batch_norm.wave"), DEVICE.is_gpu)
    ours, theirs = pair(net(lambda m, x: block(m, residual_block(m, x))))
    with solvent.options(solvers=kernels):
        for step in range(policy.WARM_CALLS + 3):
            assert_alike(ours, theirs, random(3, 4, 6, 6, seed=step))
    assert replays


def test_a_checkpoint():
    assert_alike(*pair(net(lambda m, x: checkpoint(lambda x: residual_block(m, x), x, use_reentrant=False))))


def test_autocast_in_channels_last():
    def step(model, dtype):
        x = random(3, 4, 6, 6, dtype=torch.float32).to(model.bn.weight.dtype)
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            y, _, dx, _, gradients = outcome(model, x.contiguous(memory_format=torch.channels_last))
        return y, dx, gradients["bn.weight"], gradients["other.weight"]

    exact = step(net(block), None)
    for ours, theirs, value in zip(
        *(step(each, torch.bfloat16) for each in pair(net(block).float())), exact, strict=True
    ):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert (ours - value).norm() <= 2 * (theirs - value).norm()


@pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="it needs Hopper's kernels")
def test_the_convolution_gathers_the_statistics(monkeypatch):
    monkeypatch.setattr("solvent.ops.conv.fused.statistics_alone.pays", lambda *_: True)

    def step(model):
        with torch.autocast(DEVICE.torch_device.type, torch.float16):
            y, _, dx, state, gradients = outcome(model, image(torch.float32))
        return y, dx, state, gradients["conv.weight"]

    ours, theirs = pair(net(block).float())
    assert_close(step(ours), step(theirs), rtol=2**-7, atol=2**-7)
    with torch.autocast(DEVICE.torch_device.type, torch.float16):
        assert "conv.hopper.stats" in solvent.report(ours, image(torch.float32)).layers[0].runs_on


def two_layers(m, x):
    pooled = x.mean((2, 3)).to(torch.bfloat16)
    hidden = F.silu(F.linear(pooled, m.other.weight.flatten(1)), inplace=True)
    return F.conv2d(hidden[..., None, None], m.conv.weight[..., :1, :1], m.conv.bias).sigmoid()


@pytest.mark.parametrize("backend", [False, True])
def test_the_layers_of_a_gate(backend, graphs):
    def results(model):
        x = image(model.conv.bias.dtype).requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16):
            y, given = model(x), (x, model.other.weight, model.conv.weight, model.conv.bias)
        found = y, *torch.autograd.grad(y.square().sum(), given, retain_graph=not backend)
        if backend:
            return found
        first = torch.autograd.grad(y.square().sum(), given, create_graph=True)
        return *found, *torch.autograd.grad(sum(each.square().sum() for each in first), given)

    torch.compiler.reset()
    ours, theirs = pair(net(two_layers).float())
    if backend:
        ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    assert_close(results(ours), results(theirs), rtol=2**-5, atol=2**-10)
    if backend:
        assert [graph.count("torch.ops.solvent.small_linear.") for graph in graphs] == [2, 2]
    else:
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
            assert operations(ours, image(torch.float32)) == ["linear + silu", "conv2d + sigmoid"]


def test_a_gates_weight_may_change_before_the_backward_pass():
    def gradient(model):
        x = image(torch.float32).requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16):
            y = model(x)
        with torch.no_grad():
            model.conv.weight.zero_()
        return torch.autograd.grad(y.sum(), x)

    assert_close(*map(gradient, pair(net(two_layers).float())), rtol=2**-5, atol=2**-12)


@pytest.mark.parametrize("forward", [block, residual_block])
def test_the_backend_with_dynamic_sizes(forward, graphs):
    torch.compiler.reset()
    theirs = net(forward)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    for x in random(3, 4, 6, 6, dtype=torch.float64), random(5, 4, 7, 7, dtype=torch.float64):
        assert_close(outcome(ours, x)[:3], outcome(theirs, x)[:3])
    assert [graph.count("torch.ops.solvent.squeeze_excite.") for graph in graphs] == [2, 2]
