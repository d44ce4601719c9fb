"""Zero padding before a convolution becomes that layer's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.small_models import image, net, operations, outcome, pair
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("own_kernels")
FOLDED, ALONE = ["pad + conv2d"], ["conv2d"]


def _same(m, x):
    """As in timm's layer, the amounts follow from the size."""
    x = x * 2
    height, width = (max((-(-size // 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
    x = F.pad(x, (width // 2, width - width // 2, height // 2, height - height // 2), value=0)
    return F.conv2d(x, m.conv.weight, None, 2)


def _changed_afterwards(m, x):
    y = m.conv(F.pad(z := x * 2, (1, 0)))
    return y.sum() * z.add_(1)


CASES = {
    "after": (lambda m, x: F.conv2d(nn.ZeroPad2d((0, 1, 0, 1))(x * 2), m.conv.weight, stride=2), FOLDED),
    "on top of its own": (lambda m, x: m.conv(torch.constant_pad_nd(x * 2, [3, 0])).relu(), ["pad + conv2d + relu"]),
    "same": (_same, FOLDED),
    "valid": (lambda m, x: F.conv2d(F.pad(x * 2, (1, 1, 2, 2, 0, 0)), m.conv.weight, padding="valid"), FOLDED),
    "longer than the image": (lambda m, x: F.conv2d(F.pad(x[..., :1] * 2, (0, 9)), m.conv.weight, dilation=2), FOLDED),
    "causal in 1D": (
        lambda m, x: F.conv1d(F.pad(x.flatten(2) * 2, (4, 0)), m.conv.weight[:, :, 0], dilation=2),
        ["pad + conv1d"],
    ),
    "causal in 3D": (
        lambda m, x: F.conv3d(F.pad(x[:, :, :2, None] * 2, (0, 0, 1, 1, 2, 0)), m.conv.weight[..., None]),
        ["pad + conv3d"],
    ),
    "batch norm": (lambda m, x: m.bn(m.conv(F.pad(x * 2, (2, 0, 0, 1)))), ["pad + conv2d + batch_norm"]),
    "two users": (lambda m, x: m.conv(y := F.pad(x * 2, (1, 0))) * m.other(y), FOLDED * 2),
    "another value": (lambda m, x: m.conv(F.pad(x * 2, (1, 0), value=1.0)), ALONE),
    "channels": (lambda m, x: m.conv(F.pad(x[:, 1:] * 2, (0, 0, 0, 0, 1, 0))), ALONE),
    "transposed": (lambda m, x: F.conv_transpose2d(F.pad(x * 2, (1, 0)), m.conv.weight), ["conv_transpose2d"]),
    "changed afterwards": (_changed_afterwards, ALONE),
}


@pytest.mark.parametrize("name", CASES)
def test_padding_is_folded_where_it_is_zeros(name):
    forward, expected = CASES[name]
    ours, theirs = pair(net(forward))
    assert operations(ours) == expected
    assert_close(outcome(ours), outcome(theirs), check_stride=True)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("name", ["same", "causal in 1D", "batch norm"])
def test_in_channels_last(name):
    ours, theirs = pair(net(CASES[name][0]))
    assert_close(outcome(ours), outcome(theirs))


@torch.no_grad()
def test_negative_padding_is_a_view():
    ours, theirs = pair(net(lambda m, x: m.conv(F.pad(x, (-1, 1, 2, -3)))))
    assert operations(ours) == FOLDED
    assert_close(ours(image()), theirs(image()), check_stride=True)


def test_the_backend_folds_amounts_that_follow_from_dynamic_sizes(graphs):
    torch.compiler.reset()
    theirs = net(_same)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    for sizes in (7, 9), (8, 11):
        x = random(3, 4, *sizes, dtype=torch.float64)
        assert_close(outcome(ours, x)[:3], outcome(theirs, x)[:3])
    assert len(graphs) == 2  # forward and backward
    assert "constant_pad_nd" not in "".join(graphs)
