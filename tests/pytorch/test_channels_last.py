"""A channels-first model runs in channels last wherever that cannot be observed."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.real_models import MODELS
from support.small_models import FUSION_CASES, image, net, outcome, pair
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from solvent.pytorch.passes import conversions
from solvent.pytorch.report import dry_run_of

LAST = torch.channels_last


def layouts(model, x=None):
    """For each convolution of the forward pass, whether its result is channels last. fp64 would never be, on a GPU."""
    with torch.no_grad():
        calls = dry_run_of(copy.deepcopy(model).float(), (image() if x is None else x).float()).calls
    problems = [ranked.solution.problem for call in calls for ranked in call.chosen]
    return [not p.outputs[0].is_channels_first for p in problems if p.primitive == "conv"]


def assert_same(ours, theirs, x=None):
    found, expected = outcome(ours, x), outcome(theirs, x)
    assert_close(found, expected)
    assert_close((found[0], found[4]), (expected[0], expected[4]), check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("name", FUSION_CASES)
def test_every_fusion_case(name):
    assert_same(*pair(net(FUSION_CASES[name][0])))


@pytest.mark.usefixtures("everywhere")
def test_a_single_sample_that_needs_a_gradient_keeps_its_layout():
    ours, theirs = pair(net(lambda m, x: (m.conv(x), torch.cat([x.sin(), x.flip(-1)], 1))))
    x = random(1, 6, 6, 4, dtype=torch.float64).movedim(-1, 1).clone(memory_format=LAST).requires_grad_()
    assert_close(ours(x), theirs(x), check_stride=True)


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


def _copy_changed(m, x):
    y = m.conv(x)
    tokens = y.permute(0, 2, 3, 1).reshape(3, -1).mul_(2)
    return m.other(y) * tokens.sum()


def _source_changed(m, x):
    y = m.conv(x)
    tokens = y.permute(0, 2, 3, 1).contiguous()
    return m.other(y.mul_(2)) * tokens.sum()


def _assigned(m, x):
    y = m.conv(x)
    y[:, 0] = 1
    return m.other(y)


FORWARDS = {
    "gated": (_gated, [True, False, True]),  # one pixel is in both layouts
    "joined": (lambda m, x: F.avg_pool2d(torch.cat([m.conv(x), x], dim=1), x.size(3) // 2), [True]),
    "half_of_a_vector": (lambda m, x: m.conv(x) * m.bn.weight.repeat(2).chunk(2)[0].view(4, 1, 1), [True]),
    "stacked_by_axis": (lambda m, x: torch.stack([m.conv(x), x], axis=2), [True]),
    "by_keyword": (lambda m, x: torch.add(m.conv(x), other=x, alpha=2), [True]),
    "pooled": (lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 1), [True]),
    "rows": (lambda m, x: m.conv(x).mean(2).relu(), [True]),
    "indices": (lambda m, x: F.max_pool2d(m.conv(x), 2, return_indices=True)[0], [True]),
    "dropped": (lambda m, x: m.other(F.dropout(m.conv(x))), [True, True]),
    "computed_weight": (lambda m, x: F.conv2d(m.conv(x), m.other.weight * 2), [True, True]),
    "own_weight": (lambda m, x: F.conv2d(x, x, padding=1), [True]),
    "added_to_channels_last": (lambda m, x: x.contiguous(memory_format=LAST) + m.conv(x), [True]),
    "strided_input": (lambda m, x: m.conv(x.mT), [True]),
    "stochastic_depth": (_stochastic_depth, [True, True, True]),
    "viewed_between": (_viewed_between, [True, True]),
    "input_changed_meanwhile": (_input_changed_meanwhile, [True, True]),
    "input_changed_like_a_mask": (_input_changed_like_a_mask, [True]),
    "weight_changed_meanwhile": (_weight_changed_meanwhile, [True, True]),
    "changed_through_a_view": (_changed_through_a_view, [False, True, True]),
    "split_and_padded": (lambda m, x: m.conv(F.pad(torch.cat(m.conv(x).chunk(2, 1)[::-1], 1), (1, 0))), [True, True]),
    "resized": (lambda m, x: m.conv(F.interpolate(m.gn(m.conv(x)), scale_factor=2, mode="bilinear")), [True, True]),
    "tokens": (lambda m, x: m.other(F.layer_norm(m.conv(x).view(3, 4, 36).mT, (4,)).mT.view(x.shape)), [True, True]),
    "copy_changed": (_copy_changed, [True, True]),
    "source_changed": (_source_changed, [True, True]),
    "sliced_result": (lambda m, x: m.other(m.conv(x))[:, 1:, ::2], [True, False]),
    "assigned": (_assigned, [False, True]),
    "noise_like": (lambda m, x: m.other((y := m.conv(x)) + torch.randn_like(y)), [True, True]),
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
    if "changed_" in name:  # PyTorch refuses their backward passes
        assert_close(ours(image()), theirs(image()), check_stride=True)
    else:
        assert_same(ours, theirs)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("trains", [False, True])
def test_a_normalized_pixel_leads_to_pytorchs_layout(trains):
    """In a pooling pyramid, the strides of a single pixel decide the layout of all that follows."""

    def pyramid(m, x):
        return m.conv(F.interpolate(m.bn(m.other(F.adaptive_avg_pool2d(x, 1))).relu(), (6, 6), mode="bilinear"))

    x = image().contiguous(memory_format=LAST)
    ours, theirs = pair(net(pyramid).train(trains))
    assert_close(ours(x), theirs(x), check_stride=True)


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
def test_an_input_with_few_channels_gets_a_plain_gradient(shape):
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
    ours, theirs = pair(net(FUSION_CASES["identity_block"][0]).float())
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16), mode():
        assert_close(ours(image(torch.float32)), theirs(image(torch.float32)), rtol=0.05, atol=0.1, check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Conv1d, (2, 4, 6)), (nn.Conv2d, (4, 6, 6)), (nn.Conv3d, (2, 4, 3, 4, 5))]
)
def test_other_ranks(layer, shape):
    model, x = nn.Sequential(layer(4, 4, 2), nn.ReLU(), layer(4, 2, 2)).to(image()), random(*shape)
    assert layouts(model, x) == [shape != (4, 6, 6)] * 2
    assert_same(*pair(model), x)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("layer", [lambda m, x: m.conv(x), lambda m, x: m.gn(x), lambda m, x: F.max_pool2d(x, 2)])
def test_one_sample_of_tokens_gives_pytorchs_layout(layer, moves, request):
    request.getfixturevalue("always" if moves else "cache")
    ours, theirs = pair(net(lambda m, x: layer(m, x.mT.reshape(1, 4, 4, 4)).sin()))
    assert_close(ours(random(1, 16, 4)), theirs(random(1, 16, 4)), check_stride=True)


@pytest.mark.usefixtures("always", "each_path")
def test_norms_in_one_dimension():
    layers = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.ConvTranspose1d(4, 4, 2, 2), nn.BatchNorm1d(4)
    model = nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.SiLU(), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)).to(image())
    assert layouts(model, random(2, 4, 9)) == [True] * 3
    ours, theirs = pair(model)
    assert_same(ours, theirs, random(2, 4, 9))
    assert_same(ours.eval(), theirs.eval(), random(2, 4, 9))


@pytest.mark.usefixtures("always", "each_path")
def test_large_copies_are_solvents_own(monkeypatch):
    monkeypatch.setattr("solvent.pytorch.passes.conversions._MIN_KERNEL_ELEMENTS", 1)
    assert_same(*pair(net()))


@pytest.mark.usefixtures("everywhere")
def test_copies_go_only_where_they_pay():
    model, x = MODELS["resnet50"][0]().to(DEVICE.torch_device).eval(), random(1, 3, 64, 64, dtype=torch.float32)
    assert layouts(model, x) == [True] * 53
    assert solvent.report(model, x).layers[0].why.endswith("moved to channels last")
    assert layouts(model.layer1[0].conv2, random(1, 64, 8, 8, dtype=torch.float32)) == [False]
    with model.layer2[0].conv1.register_forward_hook(lambda *_: None), torch.no_grad():
        summary = solvent.report(model, x).summary
    assert (summary.convolutions, summary.fused) == (53, 52)
    assert summary.channels_last >= 45


def _frames_as_images(m, x):
    def in_time(video):
        return F.conv3d(video, m.other.weight[..., None]).tanh()

    video = in_time(in_time(in_time(x.view(3, 4, 2, 3, 6))))
    halves = torch.cat([video, video * 2], 1).reshape(3, 2, 4, 2, 3, 6)
    video = torch.stack((halves[:, 0], halves[:, 1]), 3).reshape(3, 4, 4, 3, 6)
    images = m.conv(video.permute(0, 2, 1, 3, 4).reshape(12, 4, 3, 6))
    return in_time(in_time(in_time(images.view(3, 4, 4, 3, 6).permute(0, 2, 1, 3, 4))))


@pytest.mark.usefixtures("everywhere")
def test_a_videos_frames_become_images_without_a_copy(monkeypatch):
    ours, theirs = pair(net(_frames_as_images))
    assert layouts(theirs) == [True] * 7
    assert_same(ours, theirs)
    copies = mock.Mock(wraps=conversions._copied)
    monkeypatch.setattr(conversions, "_copied", copies)
    ours(image())
    assert copies.call_count == 2  # of the input and of the result


@pytest.mark.usefixtures("everywhere")
def test_a_detectors_head_stays_in_channels_last():
    def forward(m, x):
        logits = F.conv2d(x, m.other.weight.repeat(64, 1, 1, 1))
        return logits.view(3, -1, 8, 64, 64).permute(0, 3, 4, 1, 2).reshape(3, -1, 8).sigmoid()

    ours, theirs = pair(net(forward))
    x = random(3, 4, 64, 64)
    assert layouts(theirs, x) == [True]
    assert_same(ours, theirs, x)
