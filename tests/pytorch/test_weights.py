"""Neighbouring layers' weights are normalised, cast and moved to channels last together."""

import copy
import warnings

import pytest
import torch
from support.helpers import DEVICE, random
from support.small_models import outcome, pair
from torch import nn
from torch.testing import assert_close

import solvent
from solvent.pytorch.report import dry_run_of

pytestmark = pytest.mark.usefixtures("always")


def hooked_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, but audio models still use it
        return nn.utils.weight_norm(layer)


WRAPPERS = {
    "plain": lambda layer: layer,
    "parametrized": nn.utils.parametrizations.weight_norm,
    "hooked": hooked_weight_norm,
    "other dimension": lambda layer: nn.utils.parametrizations.weight_norm(layer, dim=2),
}


def vocoder(wrapper="plain", dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Conv1d(8, 8, 3, padding=1), nn.ConvTranspose1d(8, 16, 4, 2), nn.Conv1d(16, 8, 5)
    first, second, third = (WRAPPERS[wrapper](layer.to(DEVICE.torch_device, dtype)) for layer in layers)
    return nn.Sequential(first, nn.LeakyReLU(0.1), second, nn.LeakyReLU(0.1), third)


def signal(dtype=torch.float64):
    return random(2, 8, 9, dtype=dtype)


def on_the_cpu(model):
    """The reference. On a GPU, PyTorch's weight norm takes its root in fp32 even for fp64."""
    return model.cpu()


def preparations(model, x):
    problems = [problem for problem, _ in dry_run_of(model, x).chosen if problem.primitive == "weights"]
    return [(problem.direction, problem.factor, len(problem.w)) for problem in problems]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_results_and_gradients_follow_the_weights(wrapper):
    ours, theirs = solvent.accelerate(vocoder(wrapper)), on_the_cpu(vocoder(wrapper))
    for _ in range(2):
        found, expected = outcome(ours, signal()), outcome(theirs, signal().cpu())
        assert_close(
            (found[0], found[2], found[4], ours[0].weight if wrapper == "hooked" else None),
            (expected[0], expected[2], expected[4], theirs[0].weight if wrapper == "hooked" else None),
            check_device=False,
            check_stride=True,
        )
        with torch.no_grad():
            assert_close(ours(signal()).cpu(), theirs(signal().cpu()))
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.data.add_(0.1)  # which leaves the version as it is


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ("plain", [("fwd", None, 6), ("bwd", None, 6)]),
        ("parametrized", [("fwd", "norm", 3), ("fwd", None, 3), ("bwd", None, 3), ("bwd", "norm", 3)]),
        ("hooked", [("fwd", "norm", 3), ("fwd", None, 6), ("bwd", None, 6), ("bwd", "norm", 3)]),
    ],
)
def test_autocast_takes_one_launch_of_each_kind(wrapper, expected):
    ours, theirs, x = (
        solvent.accelerate(vocoder(wrapper, torch.float32)),
        vocoder(wrapper, torch.float32),
        signal().float(),
    )
    with torch.autocast(DEVICE.torch_device.type, torch.float16):
        assert preparations(ours, x) == expected
        found, wanted = outcome(ours, x)[4], outcome(theirs, x)[4]
    for name, exact in outcome(vocoder(wrapper), x.double())[4].items():
        assert (found[name].dtype, found[name].stride()) == (torch.float32, exact.stride())
        assert (found[name] - exact).norm() <= 2 * (wanted[name] - exact).norm()


def test_a_mere_copy_is_made_only_where_nothing_saves_it():
    model, x = solvent.accelerate(vocoder(dtype=torch.float16)), signal(torch.float16)
    assert preparations(model, x) == []
    with torch.no_grad():
        assert preparations(model, x) == [("fwd", None, 3)]


def test_gradients_have_the_strides_of_weights_in_channels_last():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3))
    model = solvent.accelerate(model.to(DEVICE.torch_device, memory_format=torch.channels_last))
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        x = random(2, 8, 5, 5).float()
        assert preparations(model, x) == [("fwd", None, 4), ("bwd", None, 4)]
        model(x).sum().backward()
    assert [each.grad.stride() for each in model.parameters()] == [each.stride() for each in model.parameters()]


@pytest.mark.parametrize("size", [1, 3])
def test_a_hooked_weight_and_its_result_have_pytorchs_strides(size):
    def strides(prepare):
        model = nn.Sequential(*(hooked_weight_norm(nn.Conv2d(8, 8, size)) for _ in range(2)))
        model = prepare(model.to(DEVICE.torch_device, memory_format=torch.channels_last))
        return model(random(2, 8, 6, 6).float()).stride(), model[0].weight.stride()

    assert strides(solvent.accelerate) == strides(lambda model: model)


def test_double_backward():
    """PyTorch's own operator takes the norm for a constant here, so the formula is the reference."""

    def penalty(model):
        gradients = torch.autograd.grad(model(signal()).square().sum(), [*model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), [*model.parameters()])

    ours, theirs = pair(vocoder("parametrized"))
    for layer in theirs[::2]:
        layer.parametrizations.weight[0].forward = lambda g, v: g * v / v.norm(dim=(1, 2), keepdim=True)
    assert_close(penalty(ours), penalty(theirs))


class Heads(nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]


class WritingHeads(nn.ModuleList):
    def forward(self, x):
        results = [x.new_zeros(2, 9, 16) for _ in self]
        for head, result in zip(self, results, strict=True):
            result[:, 1:] = head(x)
        return results


@pytest.mark.parametrize("heads", [Heads, WritingHeads])
def test_each_head_keeps_its_own_backward_pass(heads):
    def gradients(model):
        first, second, _ = model(signal().to(next(model.parameters()).device))
        first.sum().backward()
        second.sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    ours, theirs = pair(heads(vocoder("parametrized") for _ in range(3)))
    assert_close(gradients(ours), gradients(on_the_cpu(theirs)), check_device=False)


def test_a_frozen_layer_gets_no_gradient():
    model = vocoder("parametrized")
    model[2].requires_grad_(False)
    ours, theirs = pair(model)
    assert_close(outcome(ours, signal())[4], outcome(on_the_cpu(theirs), signal().cpu())[4], check_device=False)
    assert [each for each in preparations(ours, signal()) if each[0] == "bwd"] == [("bwd", "norm", 2)]


def test_the_backend(graphs):
    torch.compiler.reset()
    ours = torch.compile(copy.deepcopy(theirs := vocoder("parametrized")), backend="solvent", dynamic=True)
    found, expected = outcome(ours, signal()), outcome(on_the_cpu(theirs), signal().cpu())
    assert_close((found[0], [*found[4].values()]), (expected[0], [*expected[4].values()]), check_device=False)
    assert [graph.count("torch.ops.solvent.weights") for graph in graphs] == [1, 1]
