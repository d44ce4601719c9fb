"""Small models for the tests of `accelerate`, and their comparison with the originals."""

import copy
import random as python_random
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import solvent
from support.helpers import DEVICE, random

SETTINGS = {"factor": 2.0}


class Net(nn.Module):
    """Layers for a forward pass that each test writes."""

    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.bn, self.bn2, self.gn = nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=0.3), nn.GroupNorm(2, 4)
        self.relu, self.scale, self.sizes = nn.ReLU(inplace=True), 1.5, [2, 2]
        self.table = OrderedDict(a=2)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 0.2, 0.4)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += self.bn2(self.other(x))
        return F.max_pool2d(self.relu(y), self.sizes) * self.scale * SETTINGS["factor"]


def net(forward=None):
    torch.manual_seed(0)
    kind = type("Net", (Net,), {"forward": forward}) if forward else Net
    return kind().to(DEVICE.torch_device, torch.float64)


def image(dtype=torch.float64):
    return random(3, 4, 6, 6, dtype=dtype)


def outcome(model, x=None):
    """All that a step computes or changes."""
    torch.manual_seed(1)
    python_random.seed(1)
    leaf = (image() if x is None else x.detach()).requires_grad_()
    y = model(given := leaf * 1)
    model.zero_grad()
    y.backward(random(*y.shape, dtype=y.dtype, seed=1).to(y.device))
    return y, given, leaf.grad, model.state_dict(), {name: p.grad for name, p in model.named_parameters()}


def pair(model):
    return solvent.accelerate(copy.deepcopy(model)), model


def assert_alike(ours, theirs, x=None):
    assert_close(outcome(ours, x), outcome(theirs, x))


def operations(model, x=None):
    return [layer.operation for layer in solvent.report(model, image() if x is None else x).layers]


def _kept_for_later(self, x):
    y = self.bn(self.conv(x))
    return F.relu(y) + y


def _residual_changed_meanwhile(self, x):
    y, residual = self.bn(x), self.other(x)
    y = y + residual
    residual.relu_()
    return F.relu(y)


def _statistics_read_meanwhile(self, x):
    y = self.bn(x)
    return F.relu(y + self.bn.running_mean.view(1, 4, 1, 1) * 1) * self.bn.num_batches_tracked


def _added_into_the_input(self, x):
    x += self.bn(self.conv(x * 1))
    return x


def _changed_after_leaky_relu(self, x):
    y = F.leaky_relu(self.conv(x))
    y += x
    return y


def _residual_changed_afterwards(self, x):
    total = self.other(x)
    total += F.silu(self.bn(self.conv(x)) + total)
    return total


def _by_type_of_dictionary(self, x):
    return self.bn(x) * (2 if isinstance(self.table, OrderedDict) else 3) * self.table["a"]


def _unpacked(self, x):
    n, c, h, w = x.shape
    return self.bn(x).relu().reshape(n, c, h * w)


# Each case is a forward pass, and the operations that the report must list for it.
FUSION_CASES = {
    "block": (None, ["conv2d + batch_norm", "conv2d + batch_norm + add + relu", "max_pool2d"]),
    "identity_block": (
        lambda m, x: x + m.bn2(m.other(m.bn(m.conv(x)).tanh())),
        ["conv2d + batch_norm + tanh", "conv2d + batch_norm + add"],
    ),
    "bias_relu": (lambda m, x: torch.relu(m.conv(x)), ["conv2d + relu"]),
    "functional": (lambda m, x: F.gelu(F.conv2d(x, m.conv.weight, padding="same") + x), ["conv2d + add"]),
    "transposed": (
        lambda m, x: F.relu6(m.bn(F.conv_transpose2d(x, m.conv.weight, None, 2, 1, 1))),
        ["conv_transpose2d + batch_norm + clamp"],
    ),
    "before_convolution": (lambda m, x: m.conv(F.silu(m.bn(x))), ["batch_norm + silu", "conv2d"]),
    "residual_first": (lambda m, x: x + m.bn(m.conv(x)), ["conv2d + batch_norm + add"]),
    "broadcast": (lambda m, x: F.elu(m.bn(x) + x.mean((2, 3), True), 0.5), ["batch_norm"]),
    "elu": (lambda m, x: F.elu(m.bn(x) + m.conv(x).sin(), 0.5), ["conv2d", "batch_norm + add + elu:0.5"]),
    "sample_bias": (lambda m, x: m.conv(x) + x.mean((2, 3), True), ["conv2d + add"]),
    "instance_norm": (lambda m, x: F.leaky_relu(F.instance_norm(x), 0.2), ["instance_norm + leaky_relu:0.2"]),
    "idle_steps": (
        lambda m, x: m.other(F.dropout(m.conv(x).to(x.dtype) / 1.0, 0.0).relu()),
        ["conv2d + relu", "conv2d"],
    ),
    "number": (lambda m, x: (m.bn(x) + 2).relu(), ["batch_norm"]),
    "group_norm": (lambda m, x: m.conv(F.silu(m.gn(x))), ["group_norm + silu", "conv2d"]),
    "shared_norm": (lambda m, x: F.relu(m.bn(x) + m.bn(x * x)), ["batch_norm", "batch_norm + add + relu"]),
    "kept_for_later": (_kept_for_later, ["conv2d + batch_norm"]),
    "residual_changed_meanwhile": (_residual_changed_meanwhile, ["conv2d", "batch_norm + add"]),
    "statistics_read_meanwhile": (_statistics_read_meanwhile, ["batch_norm"]),
    "added_into_the_input": (_added_into_the_input, ["conv2d + batch_norm"]),
    "changed_after_leaky_relu": (_changed_after_leaky_relu, ["conv2d"]),
    "residual_changed_afterwards": (_residual_changed_afterwards, ["conv2d", "conv2d + batch_norm + add"]),
    "by_type_of_dictionary": (_by_type_of_dictionary, ["batch_norm"]),
    "children": (lambda m, x: [*m.children()][2](m.conv(x)), ["conv2d + batch_norm"]),
    "tokens": (lambda m, x: F.avg_pool1d(x.flatten(2).mT.contiguous().mT, 2).mT.view(3, -1), ["avg_pool1d"]),
    "unpacked": (_unpacked, ["batch_norm + relu"]),
    "random": (lambda m, x: F.dropout(m.bn(x), 0.5, m.training) + torch.rand(6).to(x), ["batch_norm"]),
    "others": (
        lambda m, x: F.fold(F.unfold(F.avg_pool2d(F.instance_norm(x), 2), 2), 3, 2),
        ["instance_norm", "avg_pool2d", "unfold", "fold"],
    ),
    "indices": (
        lambda m, x: F.max_unpool2d(*(F.max_pool2d_with_indices(x, 2)[i] for i in (0, 1)), 2),
        ["max_pool2d_with_indices"] * 2,
    ),
}
