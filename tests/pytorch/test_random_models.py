"""Seeded random small models give PyTorch's values, layouts, sharing and gradients, however they are run."""

import copy
import random as python_random

import pytest
import torch
import torch.nn.functional as F
from support.helpers import THOROUGH, random
from support.small_models import image, net
from torch import nn
from torch.testing import assert_close

import solvent


def _assigned(a, b):
    a = a * 1
    a[:, :2] = b[:, 2:]
    return a


def _without_gradient(m, a, b):
    with torch.no_grad():
        gate = m.other(b).sigmoid()
    return a * gate


STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.other(a),
    lambda m, a, b: m.bn(m.conv(a)),
    lambda m, a, b: (m.bn2(m.other(a)) + b).relu(),
    lambda m, a, b: F.silu(b + m.bn(m.conv(a))),
    lambda m, a, b: F.leaky_relu(m.conv(a) + b, 0.1),
    lambda m, a, b: m.other(F.silu(m.gn(a))),
    lambda m, a, b: F.instance_norm(a).tanh(),
    lambda m, a, b: (a * 2).relu_(),
    lambda m, a, b: (a * 1).add_(b),
    lambda m, a, b: a.add_(1),
    lambda m, a, b: a.mT.mul_(0.5).mT,
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda m, a, b: F.max_pool2d(a + 0.1 * b.sin(), 3, 1, 1),
    lambda m, a, b: a.reshape(3, 4, 36).view(3, 4, 6, 6),
    lambda m, a, b: a.contiguous().view(3, -1).softmax(1).view_as(b),
    lambda m, a, b: a.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    lambda m, a, b: a.mT,
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: torch.cat([a.chunk(2, 1)[1], b[:, :2]], 1),
    lambda m, a, b: F.pad(a, (1, 0, 0, 1))[..., 1:, :-1],
    lambda m, a, b: F.interpolate(F.avg_pool2d(a, 2), scale_factor=2),
    lambda m, a, b: F.dropout(a, 0.25),
    lambda m, a, b: F.dropout(a, 0.25, training=False) / 1.0,
    lambda m, a, b: _assigned(a, b),
    _without_gradient,
]


def _frozen_norm(m, a):
    scale = m.bn.weight.reshape(1, -1, 1, 1) * (m.variance.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
    return a * scale + (m.bn.bias.reshape(1, -1, 1, 1) - m.mean.reshape(1, -1, 1, 1) * scale)


def _excited(m, a):
    return a * m.other(a.mean((2, 3), keepdim=True)).sigmoid()


def _halved(a):
    return a[..., ::2, ::2]


AROUND_CONVOLUTIONS = [
    lambda m, a, b: m.two(torch.cat([a, b], 1)),
    lambda m, a, b: F.silu(m.bn(m.two(torch.cat([b, a], 1)))),
    lambda m, a, b: m.two(F.relu(m.wide_bn(torch.cat([a, b], 1)))),
    lambda m, a, b: m.two(F.pad(torch.cat([a, b], 1), (1, 0, 0, 1)))[..., 1:, 1:],
    lambda m, a, b: m.conv(F.interpolate(_halved(a), scale_factor=2)),
    lambda m, a, b: m.unpadded(F.pad(F.interpolate(_halved(a), size=b.shape[2:]), (1, 1, 1, 1))) + b,
    lambda m, a, b: F.interpolate(_halved(m.conv(a)), scale_factor=2, mode="bilinear") + b,
    lambda m, a, b: m.unpadded(F.pad(a, (2, 0, 0, 2))),
    lambda m, a, b: m.unpadded(F.pad(F.elu(a), (1, 1, 2, 0), "reflect")),
    lambda m, a, b: m.bn2(m.unpadded(F.pad(a, (1, 1, 1, 1), "replicate"))).relu_(),
    lambda m, a, b: (_frozen_norm(m, m.conv(a)) + b).relu_(),
    lambda m, a, b: m.normed(F.leaky_relu(a, 0.1)) + b,
    lambda m, a, b: m.conv(a) * 0.2 + b,
    lambda m, a, b: (b - m.other(a)) / 2**0.5,
    lambda m, a, b: m.conv(a) + b.mean((2, 3))[:, :, None, None],
    lambda m, a, b: m.conv(F.silu(m.gn(a), inplace=True)) + b,
    lambda m, a, b: F.silu(m.gn(a) * (1 + b[..., :1, :1]) + b[..., 1:2, :1]),
    lambda m, a, b: F.leaky_relu(F.instance_norm(a) + b, inplace=True),
    lambda m, a, b: F.silu(F.normalize(a, dim=1) * 2 * m.gn.weight[:, None, None]),
    lambda m, a, b: b + F.layer_norm(a.movedim(1, -1), (4,), m.gn.weight).movedim(-1, 1),
    lambda m, a, b: m.conv(a * a.sigmoid()),
    lambda m, a, b: m.conv(_excited(m, F.silu(m.bn(m.conv(a))))),
    lambda m, a, b: (_excited(m, a) + b).relu_(),
    lambda m, a, b: m.bn2(m.other(m.bn(m.conv(a)).relu_())).relu() + b,
    lambda m, a, b: (m.bn(m.conv(a)) + m.bn2(m.other(b))).relu_(),
    lambda m, a, b: F.max_pool2d(m.bn(m.conv(a)).relu(), 3, 1, 1),
]


def _forward(m, x):
    values = [x * 1]
    for step, a, b in m.plan:
        values.append((STEPS + AROUND_CONVOLUTIONS)[step](m, values[a], values[b]))
    return [values[i] for i in m.shown]


def drawn(seed, around_convolutions=False):
    draw, model = python_random.Random(seed), net(_forward)
    recent = [range(max(0, i - 2), i + 1) for i in range(8)]
    weights = [3] * 6 + [1] * (len(STEPS) - 6)
    if around_convolutions:
        weights += [2] * len(AROUND_CONVOLUTIONS)
        model.two, model.wide_bn, model.unpadded = nn.Conv2d(8, 4, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(4, 4, 3)
        model.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, padding=1))
        model.mean, model.variance = nn.Buffer(torch.randn(4)), nn.Buffer(torch.rand(4) + 0.5)
        model.to(model.conv.weight)
    model.plan = tuple(
        (*draw.choices(range(len(weights)), weights), i, draw.choice(each)) for i, each in enumerate(recent)
    )
    model.shown = *draw.sample(range(1, 8), seed % 3), 8
    return model


def observed(model, step, inner_gradients=True):
    """Everything that the caller can see, or None if PyTorch refuses the backward pass."""
    torch.manual_seed(step)
    *others, y = results = model(x := (image() + step).requires_grad_())
    sources = [x, *model.parameters(), *[each for each in others if each.requires_grad and inner_gradients]]
    sharing = [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in results] for b in results]
    return results, sharing, torch.autograd.grad(y, sources, random(*y.shape), allow_unused=True), model.state_dict()


def assert_same_observations(ours, theirs, steps, **settings):
    for step in range(steps):
        try:
            expected = observed(theirs, step, **settings)
        except RuntimeError:  # an in-place step has changed what the backward pass needs
            with torch.no_grad():
                ours.load_state_dict(theirs.state_dict())
                found, expected = ((torch.manual_seed(0), model(image()))[1] for model in (ours, theirs))
            assert_close(found, expected, check_stride=True)
            continue
        found = observed(ours, step, **settings)
        assert_close(found, expected)
        assert_close(found[0], expected[0], check_stride=True)


@pytest.mark.usefixtures("always", "replays")
@pytest.mark.parametrize("seed", range(400 if THOROUGH and not torch.cuda.is_available() else 45))
def test_accelerated(seed):
    theirs = drawn(seed)
    ours = solvent.accelerate(copy.deepcopy(theirs))
    assert_same_observations(ours, theirs, 4)
    assert not solvent.report(ours, image()).graph_breaks


@pytest.mark.usefixtures("every_fusion", "replays")
@pytest.mark.parametrize("seed", range(200 if THOROUGH and not torch.cuda.is_available() else 12))
def test_fusions_around_convolutions(seed):
    theirs = drawn(seed, around_convolutions=True)
    ours = solvent.accelerate(copy.deepcopy(theirs))
    assert_same_observations(ours, theirs, 3)
    with torch.no_grad():
        for _ in range(3):
            found, expected = ((torch.manual_seed(0), model.eval()(image()))[1] for model in (ours, theirs))
            assert_close(found, expected, check_stride=True)
