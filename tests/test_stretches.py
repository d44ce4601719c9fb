"""A channels-first model runs in channels last wherever nothing can tell."""

import copy
import random as python_random

import pytest
import torch
import torch.nn.functional as F
from real_models import MODELS
from small_models import CHAINS, image, net, outcome, pair
from support import DEVICE, random
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from solvent.pytorch import relayout, stretches
from solvent.pytorch.report import rehearse

LAST = torch.channels_last


@pytest.fixture
def everywhere(monkeypatch):
    """Converts on any device, in any type."""
    monkeypatch.setattr(relayout, "_gains", lambda _: True)


@pytest.fixture
def always(everywhere, monkeypatch):
    """And however short the stretch is."""
    monkeypatch.setattr(stretches, "_LEAST_CONVOLUTIONS", 1)


def layouts(model, x=None):
    """For each convolution of the forward pass, whether its result is channels last. fp64 would never be, on a GPU."""
    with torch.no_grad():
        calls = rehearse(copy.deepcopy(model).float(), (image() if x is None else x).float()).calls
    problems = [ranked.solution.problem for call in calls for ranked in call.chosen]
    return [not p.outputs[0].is_channels_first for p in problems if p.primitive == "conv"]


def assert_same(ours, theirs, x=None):
    found, expected = outcome(ours, x), outcome(theirs, x)
    assert_close(found, expected)
    assert_close((found[0], found[4]), (expected[0], expected[4]), check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("name", CHAINS)
def test_every_chain(name):
    assert_same(*pair(net(CHAINS[name][0])))


def _gated(m, x):
    y = m.conv(x)
    return m.conv(y * F.hardsigmoid(m.other(y.mean((2, 3), keepdim=True))))


def _stochastic_depth(m, x):
    y = m.conv(x)
    z = m.other(y)
    return m.conv(y + z * z.new_empty((z.shape[0], 1, 1, 1)).bernoulli_(0.5).div_(0.5)) + x


def _input_changed_like_a_mask(m, x):
    buffer = x.new_empty(x.shape)
    y = m.conv(same := buffer.copy_(x))
    buffer.div_(2)
    return y + same


def _viewed_between(m, x):
    y = m.conv(x)
    return m.other(y) + y.view(3, -1).sum()


def _input_changed_meanwhile(m, x):
    y = m.other(x)
    x.view(-1).mul_(2)
    return y + m.conv(x)


def _weight_changed_meanwhile(m, x):
    y = m.conv(x)
    m.filters.mul_(2)
    return F.conv2d(y, m.filters)


def _changed_through_a_view(m, x):
    y = m.conv(x)
    z = m.other(y)
    y.view(-1).mul_(2)
    return z + m.conv(y)


FORWARDS = {
    "gated": (_gated, [True, False, True]),  # one pixel is in both layouts
    "joined": (lambda m, x: F.avg_pool2d(torch.cat([m.conv(x), x], dim=1), x.size(3) // 2), [True]),
    "by_keyword": (lambda m, x: torch.add(m.conv(x), other=x, alpha=2), [True]),
    "pooled": (lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 1), [True]),
    "rows": (lambda m, x: m.conv(x).mean(2).relu(), [True]),
    "indices": (lambda m, x: F.max_pool2d(m.conv(x), 2, return_indices=True)[0], [True]),
    "dropped": (lambda m, x: m.other(F.dropout(m.conv(x))), [True, True]),
    "computed_weight": (lambda m, x: F.conv2d(m.conv(x), m.other.weight * 2), [True, False]),
    "own_weight": (lambda m, x: F.conv2d(x, x, padding=1), [False]),
    "added_to_channels_last": (lambda m, x: x.contiguous(memory_format=LAST) + m.conv(x), [False]),
    "strided_input": (lambda m, x: m.conv(x.mT), [False]),
    "stochastic_depth": (_stochastic_depth, [True, True, True]),
    "viewed_between": (_viewed_between, [True, False]),
    "input_changed_meanwhile": (_input_changed_meanwhile, [True, False]),
    "input_changed_like_a_mask": (_input_changed_like_a_mask, [True]),
    "weight_changed_meanwhile": (_weight_changed_meanwhile, [True, True]),
    "changed_through_a_view": (_changed_through_a_view, [True, True, False]),
    "checkpointed": (lambda m, x: checkpoint(m.block, x, use_reentrant=True), [True, True]),
    "checkpointed_by_hooks": (lambda m, x: checkpoint(m.block, x, use_reentrant=False), [True, True]),
}


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("name", FORWARDS)
def test_what_is_converted(name):
    forward, expected = FORWARDS[name]
    model = net(forward)
    model.register_buffer("filters", random(4, 4, 1, 1))
    model.block = nn.Sequential(model.conv, model.bn, model.relu, model.other)
    assert layouts(model) == expected
    ours, theirs = pair(model)
    if "changed" in name:  # PyTorch refuses their backward passes
        assert_close(ours(image()), theirs(image()), check_stride=True)
    else:
        assert_same(ours, theirs)


_STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.other(a),
    lambda m, a, b: m.bn(m.conv(a)),
    lambda m, a, b: (m.bn2(m.other(a)) + b).relu(),
    lambda m, a, b: (a * 1).relu_(),
    lambda m, a, b: (a * 1).add_(b),
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda m, a, b: a.view(3, 4, 36).view(3, 4, 6, 6),
]


def _all_values(m, x):
    values = [x]
    for step, a, b in m.plan:
        values.append(_STEPS[step](m, values[a], values[b]))
    return [values[i] for i in m.shown]


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("seed", range(25))
def test_random_models_give_gradients_with_respect_to_all_that_they_show(seed):
    def run(model):
        *others, y = model(x := image().requires_grad_())
        sources = [x, *model.parameters(), *others]
        gradients = torch.autograd.grad(y, sources, random(*y.shape), allow_unused=True)
        assert all(gradient is None or gradient.is_contiguous() for gradient in gradients)
        return y, others, gradients[: len(sources) - len(others)], gradients

    draw, model = python_random.Random(seed), net(_all_values)
    recent = [range(max(0, i - 2), i + 1) for i in range(10)]
    model.plan = tuple((draw.randrange(len(_STEPS)), i, draw.choice(each)) for i, each in enumerate(recent))
    model.shown = *draw.sample(range(1, 10), seed % 3), 10
    ours, theirs = pair(model)
    assert not solvent.report(ours, image()).untraced
    assert_close(run(ours), run(theirs), check_stride=True)


@pytest.mark.usefixtures("always")
def test_second_derivatives_and_forward_mode():
    def run(model):
        x = image().requires_grad_()
        (dx,) = torch.autograd.grad(model(x), x, dy := (image() + 2).requires_grad_(), create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(image(), image() + 1))).tangent
        found = *torch.autograd.grad(dx.square().sum(), (x, dy, model.conv.weight, model.other.weight)), tangent
        assert model is theirs or all(tensor.is_contiguous() for tensor in found)
        return found

    ours, theirs = pair(net(lambda m, x: m.other(m.conv(x).tanh() * 2)))
    assert_close(run(ours), run(theirs))


class _ViewsProducts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.view(-1).view(result.shape) if function.__name__ in ("mul", "__mul__") else result


@pytest.mark.usefixtures("always")
def test_what_sees_inner_values_sees_pytorchs_layout():
    ours, theirs = pair(net(lambda m, x: m.other(m.conv(x).tanh() * 2)))
    flat = torch.autograd.graph.saved_tensors_hooks(lambda t: (t.view(-1), t.shape), lambda p: p[0].view(p[1]))
    for watcher in (flat, _ViewsProducts()):
        with watcher:
            assert_same(ours, theirs)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("shape", [(2, 4, 1, 4), (1, 4, 4, 1), (2, 4, 1, 1)])
def test_a_thin_input_gets_a_plain_gradient(shape):
    x = random(*shape).requires_grad_()
    (dx,) = torch.autograd.grad(solvent.accelerate(net(lambda m, x: m.conv(x)))(x).square().sum(), x)
    assert dx.stride() == x.stride()


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("converted", ["input", "conv", "other"])
def test_anything_in_channels_last_leaves_the_layout_to_pytorchs_rule(converted):
    ours, theirs = pair(net())
    assert_same(ours, theirs)
    for model in (ours, theirs) if converted != "input" else ():
        getattr(model, converted).to(memory_format=LAST)
    x = image().contiguous(memory_format=LAST) if converted == "input" else image()
    assert_close(ours(x), theirs(x), check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_keeps_the_type_of_an_input_that_is_also_added(mode):
    ours, theirs = pair(net(CHAINS["identity_block"][0]).float())
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16), mode():
        assert_close(ours(image(torch.float32)), theirs(image(torch.float32)), rtol=0.05, atol=0.1, check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Conv1d, (2, 4, 6)), (nn.Conv2d, (4, 6, 6)), (nn.Conv3d, (2, 4, 3, 4, 5))]
)
def test_other_ranks(layer, shape):
    model, x = nn.Sequential(layer(4, 4, 2), nn.ReLU(), layer(4, 2, 2)).to(image()), random(*shape)
    assert layouts(model, x) == [len(shape) == 5] * 2
    assert_same(*pair(model), x)


@pytest.mark.usefixtures("everywhere")
def test_a_real_model_is_one_stretch_and_a_block_is_too_short():
    model, x = MODELS["resnet50"][0]().to(DEVICE.torch_device).eval(), random(1, 3, 64, 64, dtype=torch.float32)
    assert layouts(model, x) == [True] * 53
    assert solvent.report(model, x).layers[0].why.endswith("moved to channels last")
    assert layouts(model.layer1[0], random(1, 64, 8, 8, dtype=torch.float32)) == [False] * 4
