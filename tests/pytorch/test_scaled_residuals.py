"""Constant factors around a residual, and biases for each sample, join a convolution's epilogue."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.small_models import assert_alike, image, net, operations, pair
from torch.testing import assert_close

import solvent


def _in_place(m, x):
    y = m.conv(x).mul_(0.1)
    y += x
    y /= 2
    return y


def _into_the_residual(m, x):
    total = x * 2
    total += m.conv(x) * 0.5
    return total.view(-1)


def _into_a_residual_with_a_view(m, x):
    view = (total := x * 2)[:]
    total += m.conv(x)
    return view * 1


def _mean_of_blocks(m, x):
    total = x.sin()
    total += m.conv(x) + x
    return F.leaky_relu(total / 2, 0.1) * 1.5


def _embedding_after_the_convolution(m, x):
    y = m.conv(x)
    return y + F.linear(F.silu(x.mean((2, 3))), m.other.weight.flatten(1))[:, :, None, None]


CASES = {
    "scaled branch": (lambda m, x: x + 0.2 * m.conv(x), "conv2d + mul + add"),
    "divided sum": (lambda m, x: (x + m.conv(x)) / math.sqrt(2), "conv2d + add + div"),
    "scaled residual": (lambda m, x: torch.add(m.conv(x), x, alpha=0.5).relu(), "conv2d + add + relu"),
    "alpha on the branch": (lambda m, x: x.add(m.conv(x), alpha=3), "conv2d + add"),
    "noise removed": (lambda m, x: x - m.conv(x), "conv2d + sub"),
    "residual removed": (lambda m, x: torch.sub(m.conv(x), x, alpha=2), "conv2d + sub"),
    "nested": (lambda m, x: (m.conv(x) * 0.2 + x) * 0.2 + x.sin(), "conv2d + mul + add + mul"),
    "no residual": (lambda m, x: F.leaky_relu(m.conv(x) / -3 * 2) * 1.5, "conv2d + div + mul + leaky_relu"),
    "mean of blocks": (_mean_of_blocks, "conv2d + add + div + leaky_relu:0.1"),
    "in place": (_in_place, "conv2d + mul + add + div"),
    "into the residual": (_into_the_residual, "conv2d + mul + add"),
    "into a residual with a view": (_into_a_residual_with_a_view, "conv2d"),
    "reciprocal": (lambda m, x: torch.div(2, m.conv(x)), "conv2d"),
    "rounded division": (lambda m, x: m.conv(x).div(2, rounding_mode="floor"), "conv2d"),
    "zero": (lambda m, x: m.conv(x) * 0, "conv2d"),
    "behind a norm": (lambda m, x: x - m.bn(m.conv(x)), "conv2d + batch_norm"),
    "time embedding": (_embedding_after_the_convolution, "conv2d + add"),
}


@pytest.mark.parametrize(("forward", "expected"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("training", [False, True])
def test_the_result_and_gradients_are_pytorchs(forward, expected, training):
    ours, theirs = pair(net(forward).train(training))
    assert operations(ours) == [expected]
    assert_alike(ours, theirs)


@pytest.mark.parametrize("forward", [lambda m, x: m.conv(x) / 64, lambda m, x: x.add(m.conv(x), alpha=1 / 64)])
def test_a_scaled_bias_gradient_stays_in_the_range_of_fp16(forward):
    ours = solvent.accelerate(net(forward).half())
    y = ours(image(torch.float16))
    y.backward(torch.full_like(y, 1024))
    assert ours.conv.bias.grad.tolist() == [16 * y[:, 0].numel()] * 4


def test_with_dynamic_sizes_a_factor_is_a_constant_until_it_changes(graphs):
    torch.compiler.reset()
    model = net(lambda m, x: x + m.bn(m.conv(x)).relu() + m.other(x) * m.scale).eval()
    compiled = torch.compile(model, backend="solvent", dynamic=True)
    for model.scale in (1.5, 0.5, 0.25, 0.125):
        with torch.no_grad():
            assert_close(compiled(image()), model(image()))
    assert ["aten.mul" in graph for graph in graphs] == [False, True]


def test_a_residual_fuses_if_an_equal_size_has_another_expression(graphs):
    """On a GPU, group norm gives its result the width (h * w) // h, as this view does."""
    torch.compiler.reset()
    model = net(lambda m, x: m.bn(m.conv(x.flatten(2).view(*x.shape[:3], -1))) + x).eval()
    compiled = torch.compile(model, backend="solvent", dynamic=True)
    with torch.no_grad():
        for x in (image(), image()[..., :5, :5].contiguous()):
            assert_close(compiled(x), model(x))
    assert {"aten.add" in graph for graph in graphs} == {False}
