"""A convolution reads a concatenation from its sources."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.small_models import image, net, operations, outcome, pair
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from solvent.framework import cat
from solvent.ops.conv.fused import batch_norm_sources
from solvent.pytorch.passes.patterns import concatenation
from solvent.pytorch.report import dry_run_of

pytestmark = pytest.mark.usefixtures("own_kernels", "always")


@pytest.fixture(autouse=True)
def _any_size_pays(monkeypatch):
    monkeypatch.setattr(concatenation, "saves_time", lambda *_: True)


def model_of(forward):
    model = net(forward)
    model.two, model.three = (nn.Conv2d(4 * n, 4, 3, padding=1).to(model.conv.weight) for n in (2, 3))
    return model


def sources_read(model, x=None):
    """For each convolution of the forward pass, the number of its sources; 0 for a plain one."""
    calls = dry_run_of(model, image() if x is None else x).calls
    layers = [[ranked.solution.problem for ranked in call.chosen] for call in calls if call.is_convolution]
    return [max(len(getattr(getattr(p, "conv", p), "sources", ())) for p in problems) for problems in layers]


def _dense_block(m, x):
    features = [x * 2]
    for layer in (m.conv, m.two):
        features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2))
    return features[0] + 0.2 * m.three(torch.cat(features, 1))


def _growing(m, x):
    x = torch.concat((x * 2, m.conv(x)), dim=-3)
    return m.three(torch.concatenate([x, m.two(x).relu()], axis=1))


def _changed_afterwards(m, x):
    y = m.two(torch.cat([z := m.conv(x), x * 2], 1))
    return y * z.add_(1)


def _halves(m, x):
    a, b = m.two(torch.cat([x * 2] * 2, 1)).repeat(1, 2, 1, 1).chunk(2, 1)
    return m.two(F.pad(torch.cat([m.conv(a), b], 1), (1, 0)))


CASES = {
    "dense block": (_dense_block, [0, 2, 3]),
    "growing": (_growing, [0, 2, 3]),
    "slices, twice the same, and padding": (_halves, [2, 0, 2]),
    "two users": (lambda m, x: m.two(y := torch.cat([m.conv(x), x * 2], 1)) * m.two(y), [0, 2, 2]),
    "a source without a gradient": (lambda m, x: m.two(torch.cat([x.detach() * 2, m.conv(x)], 1)), [0, 2]),
    "group norm behind": (lambda m, x: m.gn(m.two(torch.cat([m.conv(x), x * 2], 1))), [0, 2]),
    "1D": (lambda m, x: F.conv1d(torch.cat([(x * 2).flatten(2)] * 2, 1), m.two.weight[..., 0]), [2]),
    "another user": (lambda m, x: m.two(y := torch.cat([m.conv(x), x * 2], 1)) * y.sum(), [0, 0]),
    "odd channels": (lambda m, x: m.conv(torch.cat([x[:, :1] * 2, x[:, 1:] * 3], 1)), [0]),
    "batches": (lambda m, x: m.conv(torch.cat([x * 2, x * 3])), [0]),
    "changed afterwards": (_changed_afterwards, [0, 0]),
}


@pytest.mark.parametrize("name", CASES)
def test_sources_are_read_in_place(name):
    forward, expected = CASES[name]
    ours, theirs = pair(model_of(forward))
    assert sources_read(ours) == expected
    found, wanted = outcome(ours), outcome(theirs)
    assert_close(found, wanted)
    assert_close((found[0], found[4]), (wanted[0], wanted[4]), check_stride=True)


@torch.no_grad()
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rank", [1, 2])
def test_with_a_frozen_batch_norm(rank):
    def forward(m, x):
        x, weight = (x, m.two.weight) if rank == 2 else (x.flatten(2), m.two.weight[..., 0])
        y = (F.conv1d, F.conv2d)[rank - 1](torch.cat([x * 2, x * 3], 1), weight, padding=1)
        return F.silu(F.batch_norm(y, m.bn.running_mean, m.bn.running_var, m.bn.weight, m.bn.bias) + x)

    ours, theirs = pair(model_of(forward))
    assert operations(ours) == [f"cat + conv{rank}d + batch_norm + add + silu"]
    assert sources_read(ours) == [2]
    assert_close(ours(image()), theirs(image()), check_stride=True)


@torch.no_grad()
def test_a_videos_cached_frames():
    def forward(m, x):
        cache, results = None, []
        for frames in x.view(1, 4, 6, 3, 6).split([1, 2, 3], 2):
            missing = 2 - (0 if cache is None else cache.shape[2])
            given = frames if cache is None else torch.cat([cache, frames], 2)
            results.append(F.conv3d(F.pad(given, (0, 0, 1, 1, missing, 0)), m.conv.weight[..., None]))
            cache = frames[:, :, -2:].clone()
        return torch.cat(results, 2)

    ours, theirs = pair(net(forward))
    assert sources_read(ours) == [0, 2, 2]
    assert_close(ours(image()), theirs(image()), check_stride=True)


@pytest.mark.parametrize(("frames", "expected"), [(3, [2]), (2, [2]), (1, [0])])
@torch.no_grad()
def test_a_cache_that_is_copied_from_the_concatenation(frames, expected):
    def forward(m, x):
        video = x.view(1, 4, 6, 3, 6)
        given = torch.cat([video[:, :, :2] * 2, video[:, :, -frames:] * 3], 2)
        return given[:, :, -2:].clone(), F.conv3d(given, m.conv.weight[..., None])

    ours, theirs = pair(net(forward))
    assert sources_read(ours) == expected
    assert_close(ours(image()), theirs(image()), check_stride=True)


@torch.no_grad()
def test_a_cache_that_is_longer_than_the_last_source_at_a_later_size():
    def forward(m, x):
        given = torch.cat([x * 2, x * 3], 2)
        return given[:, :, -3:].clone(), F.conv3d(given, m.conv.weight[:, :, None])

    ours, theirs = pair(net(forward))
    for frames in (5, 6, 2):
        x = random(2, 4, frames, 3, 3, dtype=torch.float64)
        assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_a_source_that_is_empty_at_a_later_size():
    ours, theirs = pair(net(lambda m, x: F.conv3d(torch.cat([x[:, :, 2:], x], 2), m.conv.weight[:, :, None])))
    for frames in (5, 6, 2):
        x = random(2, 4, frames, 3, 3, dtype=torch.float64)
        assert_close(ours(x), theirs(x))


def test_a_buffer_that_is_a_source_may_be_overwritten_before_the_backward_pass():
    def forward(m, x):
        y = m.two(torch.cat([x * 2, m.state], 1))
        m.state.copy_(y.detach())
        return y

    model = model_of(forward)
    model.register_buffer("state", image().contiguous(memory_format=torch.channels_last))
    assert_close(*map(outcome, pair(model)))


def _split_and_join(m, x):
    a, b = F.silu(m.bn(m.conv(x))).repeat(1, 8, 1, 1).chunk(2, 1)
    return m.other(F.silu(m.bn2(m.join(torch.cat([a * 2, b], 1)))))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("mode", ["plain", "frozen weight", "second derivatives", "checkpoint", "backend"])
def test_with_a_batch_norm_in_training(mode, monkeypatch, graphs):
    def run(model):
        x = image(torch.float32).requires_grad_()
        with torch.autocast(DEVICE.torch_device.type, torch.float16):
            y = checkpoint(model, x, use_reentrant=False) if mode == "checkpoint" else model(x)
        leaves = [x, *(p for p in (model.join.weight, model.join.bias, model.bn2.weight) if p.requires_grad)]
        found = torch.autograd.grad(y.float().square().mean(), leaves, create_graph=mode == "second derivatives")
        if mode == "second derivatives":
            found = torch.autograd.grad(found[1].square().sum(), leaves[:2])
        return y.float(), *found, model.bn2.running_var

    monkeypatch.setattr("solvent.ops.conv.fused.batch_norm_stats.pays", lambda problem, *_: bool(problem.conv.sources))
    theirs = net(_split_and_join)
    theirs.join = nn.Conv2d(32, 4, 1)
    theirs.join.weight.requires_grad_(mode != "frozen weight")
    ours, theirs = pair(theirs.to(DEVICE.torch_device, torch.float32))
    if mode == "backend":
        torch.compiler.reset()
        ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True)
    monkeypatch.setattr(batch_norm_sources, "placeholder_for", spy := mock.Mock(wraps=cat.placeholder_for))
    for found, expected in zip(run(ours), run(theirs), strict=True):
        assert_close(found, expected, atol=1e-3 + 0.01 * float(expected.detach().abs().max()), rtol=0)
    if mode == "checkpoint":  # the dry run that compiles ahead has fake tensors, and none of the checkpoint's hooks
        assert not any(type(call.args[0][0]) is torch.Tensor for call in spy.call_args_list)
    else:
        assert spy.called


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 1), (2, 2, 3, 4)])
def test_slices_are_joined_in_wide_units(shape, monkeypatch):
    def run(split, join):
        x = random(*shape, 24, dtype=torch.float16).movedim(-1, 1).requires_grad_()
        a, b = split(x, [8, 16])
        y = join([b, a * 2, a], 1)
        return y, *torch.autograd.grad(y, x, y.detach() + 1)

    monkeypatch.setattr(cat, "_MIN_WIDENED_BYTES", 0)
    found = run(cat.split_channels_last, cat.cat_channels_last)
    assert found[0].grad_fn.name() == "SolventCatBackward"
    assert_close(found, run(lambda x, sizes: x.split(sizes, 1), torch.cat), rtol=0, atol=0)
    assert all(each.movedim(1, -1).is_contiguous() for each in found)


def test_second_derivatives_and_forward_mode():
    def run(model):
        x = image().requires_grad_()
        first = torch.autograd.grad(model(x).square().sum(), (x, model.three.weight), create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(image(), image() + 1))).tangent
        return torch.autograd.grad(sum(g.square().sum() for g in first), (x, model.two.weight)), tangent

    assert_close(*map(run, pair(model_of(_dense_block))))


def test_autocast_narrows_each_source():
    theirs = net(lambda m, x: m.wide(torch.cat([m.first(x), (x * 2).repeat(1, 4, 1, 1)], 1)).float())
    theirs.first, theirs.wide = nn.Conv2d(4, 16, 1), nn.Conv2d(32, 4, 3)
    ours, theirs = pair(theirs.to(DEVICE.torch_device, torch.float32))
    x = image(torch.float32)
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert sources_read(ours, x) == [0, 2]
        assert_close(outcome(ours, x), outcome(theirs, x), atol=0.05, rtol=0.02)


def test_training_needs_a_copy_that_outweighs_the_second_weight_gradient(monkeypatch):
    monkeypatch.undo()
    assert concatenation.saves_time(2**28, 2**27, 2)
    assert not concatenation.saves_time(2**20, 2**19, 2)


def test_the_backend_with_dynamic_sizes(graphs):
    torch.compiler.reset()
    theirs = model_of(_dense_block)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    for sizes in (7, 9), (8, 11):
        x = random(3, 4, *sizes, dtype=torch.float64)
        assert_close(outcome(ours, x)[:3], outcome(theirs, x)[:3])
    forward, _ = graphs
    assert "aten.cat" not in forward
