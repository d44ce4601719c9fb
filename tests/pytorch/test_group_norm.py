"""A group or instance norm takes a modulation, a residual and an activation into its passes."""

import pytest
import torch
import torch.nn.functional as F
from support.small_models import assert_alike, image, net, operations, pair
from torch.testing import assert_close


def _residual_block(m, x):
    y = F.instance_norm(m.conv(x))
    y += m.gn(m.other(x))
    return F.leaky_relu(y, 0.1, inplace=True)


def _adaptive(m, x):
    scale, shift = torch.cat([x, x * x], 1).mean((2, 3), True).chunk(2, 1)
    return F.silu(m.gn(x) * (1 + scale) + shift)


def _shift_changed_afterwards(m, x):
    shift = x.mean((2, 3), True)
    y = F.silu(F.group_norm(x, 2) * x.amax((2, 3), True) + shift)
    return y + shift.mul_(2)


CASES = {
    "shift_changed_afterwards": (_shift_changed_afterwards, ["group_norm + modulate + silu"]),
    "residual_block": (_residual_block, ["conv2d", "conv2d", "group_norm", "instance_norm + add + leaky_relu:0.1"]),
    "slope_needs_the_input": (lambda m, x: F.silu(m.gn(x) + x), ["group_norm + add"]),
    "adaptive": (_adaptive, ["group_norm + modulate + silu"]),
    "adaptive_in_1d": (
        lambda m, x: x[..., 0, :1] * F.instance_norm(x.flatten(2)) + x[..., 1, :1],
        ["instance_norm + modulate"],
    ),
    "factor_for_each_pixel": (lambda m, x: m.gn(x) * x + x[..., :1, :1], ["group_norm"]),
}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("case", CASES)
def test_results_gradients_and_strides_are_pytorchs(case):
    forward, expected = CASES[case]
    ours, theirs = pair(net(forward))
    assert operations(ours) == expected
    for x in (image(), image().contiguous(memory_format=torch.channels_last)):
        assert_alike(ours, theirs, x)
        assert ours(x).stride() == theirs(x).stride()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("forward", [_residual_block, _adaptive])
def test_double_backward(forward):
    results = []
    for model in pair(net(forward)):
        (gradient,) = torch.autograd.grad(model(x := image().requires_grad_()).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), (x, model.gn.weight)))
    assert_close(*results)
