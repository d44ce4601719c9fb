"""A convolution with any epilogue gathers the backward sums of the group, instance or batch norm before it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ops.conv.test_fused_batch_norm import last
from support.helpers import KERNEL_DEVICE, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import solvent
from pytorch.test_linked_norms import in_parts, once, pytestmark, runs, second_order

pytestmark = [pytestmark, runs]


class Layers(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.run = run
        self.group, self.instance = nn.GroupNorm(4, 32), nn.InstanceNorm2d(32)
        self.a, self.b, self.batch = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)
        for norm in (self.group, self.batch):
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias, 0, 0.3)

    def forward(self, x):
        return self.run(self, x)


def diffusion_block(m, x):
    h = m.a(F.silu(m.group(x))) + x[:, :, :1, :1]
    return (x + m.b(F.dropout(F.silu(m.group(h)), 0.0))) / 2


def before_an_activation(m, x):
    return F.silu(m.b(F.leaky_relu(m.instance(m.a(x).tanh()))))


def around_a_batch_norm(m, x):
    return m.b(F.relu(m.batch(m.a(m.group(x))) + 9 * x.sign()))  # rounding changes no sign


def used_twice(m, x):
    y = F.silu(m.group(x))
    return m.a(y) * m.b(y)


def also_the_residual(m, x):
    y = F.silu(m.group(x))
    return m.a(y) + y


def checkpointed(m, x):
    return checkpoint(lambda x: diffusion_block(m, x), x, use_reentrant=False)


def gradients(model, dtype, backward):
    x = last((random(2, 32, 8, 8) + random(2, 32, 1, 1)).half().to(dtype)).requires_grad_()
    y = model(x)
    loss, leaves = (y * random(*y.shape, dtype=torch.float16)).sum(), [x, *model.parameters()]
    found = backward(loss + sum(0 * each.sum() for each in leaves[1:]), leaves, [y])
    return y, found[0], torch.cat([each.flatten() for each in found[1:]])


def assert_as_float64(run, backward, way_in=solvent.accelerate):
    model = Layers(run).to(KERNEL_DEVICE.torch_device, torch.float16)
    expected = gradients(copy.deepcopy(model).double(), torch.float64, backward)
    for ours, truth in zip(gradients(way_in(model), torch.float16, backward), expected, strict=True):
        assert (ours - truth).norm() <= 5e-3 * truth.norm()


@pytest.mark.parametrize(
    ("run", "groups"), [(diffusion_block, [4, 4]), (before_an_activation, [32]), (around_a_batch_norm, [None, 4])]
)
def test_linked_norms_need_no_pass_for_their_sums(run, groups, enter, problems):
    assert_as_float64(run, once, enter)
    assert [p.norm_groups for p in problems("conv sums")] == groups
    assert all(p.given for p in problems("norm bwd"))
    assert all(p.stage == "apply" for p in problems("batch_norm bwd"))


@pytest.mark.parametrize("run", [used_twice, also_the_residual, checkpointed])
def test_other_norms_take_their_own_sums(run, problems):
    assert_as_float64(run, once)
    assert not problems("conv sums")


@pytest.mark.parametrize("backward", [in_parts, second_order])
def test_other_backward_passes(backward, problems):
    assert_as_float64(diffusion_block, backward)
    assert problems("conv sums")
