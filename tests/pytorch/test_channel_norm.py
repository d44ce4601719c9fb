"""Norms over each pixel's channels are found in the spellings of real libraries, and give what those do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.small_models import assert_alike, image, net, operations, outcome, pair
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from solvent.ops.norm import functional


def _wan(m, x):
    wide = x.float() if x.dtype.itemsize == 2 else x
    return F.normalize(wide, dim=1).to(x.dtype) * m.root * m.gamma + m.offset


def _diffusers(m, x):
    x = x.movedim(1, -1)
    y = x * torch.rsqrt(x.to(torch.float64).pow(2).mean(-1, keepdim=True) + m.eps)
    return (y.to(m.gn.weight.dtype) * m.gn.weight + m.gn.bias).movedim(-1, 1)


def _convnext(m, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + m.eps)
    return m.gn.weight[:, None, None] * x + m.gn.bias[:, None, None]


def _by_variance(m, x):
    variance = torch.var(x, dim=1, unbiased=False, keepdim=True)
    return (x - torch.mean(x, dim=1, keepdim=True)) * (variance + m.eps).rsqrt() * m.gamma


SPELLINGS = {
    "wan": _wan,
    "after_a_permutation": lambda m, x: _wan(m, x.transpose(2, 3)),
    "unit_length": lambda m, x: F.normalize(x, eps=1.1),
    "timm": lambda m, x: x * torch.rsqrt(torch.mean(x.pow(2), dim=1, keepdim=True) + m.eps) * m.gamma,
    "ltx": lambda m, x: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + m.eps),
    "power": lambda m, x: (m.eps + (x * x).mean([-3], True)) ** -0.5 * x,
    "diffusers": _diffusers,
    "rms_norm": lambda m, x: F.rms_norm(x.permute(0, 2, 3, 1), (4,), m.gn.weight).permute(0, 3, 1, 2),
    "layer_norm": lambda m, x: F.layer_norm(x.transpose(1, 3), (4,), m.gn.weight, m.gn.bias).transpose(1, 3),
    "convnext": _convnext,
    "by_variance": _by_variance,
}


def model_of(forward):
    model = net(forward)
    model.gamma = torch.nn.Parameter(random(4, 1, 1, dtype=torch.float64, seed=2))
    model.root, model.offset, model.eps = 2.0, 0.0, 0.1
    return model


def activated(spelling):
    return model_of(lambda m, x: F.silu(SPELLINGS[spelling](m, x)))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_one_call_with_pytorchs_values_and_strides(spelling):
    ours, theirs = pair(activated(spelling))
    for x in (image(), image().contiguous(memory_format=torch.channels_last)):
        x[0, :, 0, 0] = 0
        assert operations(ours, x) == ["channel_norm + silu"]
        assert_alike(ours, theirs, x)
        assert ours(x).stride() == theirs(x).stride()


def _changed_meanwhile(m, x):
    root = torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)
    x[0] *= 2
    return x * root


def _deviation_used_again(m, x):
    root = torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)
    return x * root + root


LOOKALIKES = {
    "other_dimension": lambda m, x: F.normalize(x, dim=2),
    "other_order": lambda m, x: F.normalize(x, p=1),
    "other_data": lambda m, x: x * torch.rsqrt((x + 1).pow(2).mean(1, keepdim=True) + 0.1),
    "other_power": lambda m, x: x / torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
    "half_centred": lambda m, x: x * torch.rsqrt((x - x.mean(1, True)).pow(2).mean(1, keepdim=True) + 0.1),
    "unbiased": lambda m, x: (x - x.mean(1, True)) * torch.rsqrt(x.var(1, keepdim=True) + 0.1),
    "not_moved_back": lambda m, x: F.normalize(x.permute(0, 2, 3, 1), dim=-1).permute(0, 3, 2, 1),
    "narrowed": lambda m, x: x * torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + 0.1),
    "changed_meanwhile": _changed_meanwhile,
    "deviation_used_again": _deviation_used_again,
}


@pytest.mark.parametrize("name", LOOKALIKES)
@torch.no_grad()
def test_other_arithmetic_is_left_alone(name):
    ours, theirs = pair(model_of(lambda m, x: m.conv(LOOKALIKES[name](m, x))))
    assert operations(ours) == ["conv2d"]
    assert_close(ours(image()), theirs(image()))


def test_only_terms_for_each_channel_join_the_norm():
    ours, theirs = pair(model_of(lambda m, x: (_wan(m, x) + m.gamma) * m.gamma * x[0, 0] + 1))
    assert operations(ours) == ["channel_norm"]
    assert_alike(ours, theirs)


@pytest.mark.usefixtures("kernels")
def test_16_bits_are_as_near_to_float64_as_pytorchs_with_the_same_nan():
    exact, x = activated("wan").bfloat16().double(), image(torch.bfloat16)
    x[0, 0, 0, 0], x[0, 0, 0, 1], x[1] = torch.inf, torch.nan, x[1] * 1e-15
    ours, theirs = pair(copy.deepcopy(exact).bfloat16())
    with torch.no_grad():
        found, expected, truth = ours(x), theirs(x), exact(x.double())
    assert torch.equal(found.isnan(), expected.isnan())
    assert (found - truth).nan_to_num().norm() <= (expected - truth).nan_to_num().norm()


@pytest.mark.parametrize(("spelling", "dtype"), [("wan", torch.bfloat16), ("convnext", torch.float64)])
def test_the_input_may_change_where_pytorch_saves_a_copy(spelling, dtype):
    gradients = []
    for model in pair(activated(spelling).to(dtype)):
        y = model(x := image(dtype))
        x.zero_()
        y.sum().backward()
        gradients.append((model.gamma.grad, model.gn.weight.grad))
    assert_close(*gradients, rtol=0.02, atol=0.02)


def test_under_autocast_a_norm_before_padding_stays_in_16_bits(monkeypatch):
    types, norm = [], functional.channel_norm
    monkeypatch.setattr(functional, "channel_norm", lambda x, *a, **k: types.append(x.dtype) or norm(x, *a, **k))
    ours, theirs = pair(model_of(lambda m, x: m.other(F.pad(F.silu(_wan(m, m.conv(x))), (2, 0)))).float())
    with torch.autocast(image().device.type, torch.bfloat16):
        found, expected = (model(image(torch.float32)) for model in (ours, theirs))
    assert set(types) == {torch.bfloat16}
    assert_close(found, expected, rtol=0.03, atol=0.03)


def test_double_backward():
    results = []
    for model in pair(activated("unit_length")):
        (gradient,) = torch.autograd.grad(model(x := image().requires_grad_()).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), x))
    assert_close(*results)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("spelling", "dynamic"), [("wan", False), ("wan", True), ("diffusers", True)])
def test_the_backend_fuses_it(spelling, dynamic, graphs):
    torch.compiler.reset()
    theirs = activated(spelling)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=dynamic)
    for size in (6, 7)[: 1 + dynamic]:
        x = random(3, 4, size, 5, dtype=torch.float64)
        assert_close(outcome(ours, x)[:3], outcome(theirs, x)[:3])
    assert len(graphs) == 2  # forward and backward
    assert "solvent.norm" in graphs[0]
    assert "aten.silu" not in graphs[0]
    ours.root = theirs.root = ours.eps = theirs.eps = 0.7
    assert_close(ours(x), theirs(x))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("dim", "compiled"), [(1, 2), (3, 1)])
@torch.no_grad()
def test_only_the_channels_of_a_fused_norm_are_fixed(dim, compiled, graphs):
    torch.compiler.reset()
    model = net(lambda m, x: F.silu(F.normalize(x, dim=m.dim) * 2))
    model.dim = dim
    ours = torch.compile(model, backend="solvent", dynamic=True)
    for size in (4, 5):
        x = random(3, size, 9, size + 2, dtype=torch.float64)
        assert_close(ours(x), model(x))
    assert len(graphs) == compiled


def test_checkpointing_with_dynamic_floats(graphs):
    torch.compiler.reset()
    theirs = model_of(lambda m, x: checkpoint(lambda z: m.gn(z) * m.root, x * m.root, use_reentrant=False))
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", dynamic=True)
    assert_close(outcome(ours)[:3], outcome(theirs)[:3])
