"""Batch norms in training share passes with the next convolution, with a shortcut's norm and with a max pool."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ops.conv.test_fused_batch_norm import last
from support.helpers import KERNEL_DEVICE, random
from torch import nn

import solvent
from solvent.kernels import sm90
from solvent.pytorch.cuda_graphs import policy
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")


class Layers(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.run = run
        self.layers = nn.ModuleList(nn.Sequential(nn.Conv2d(32, 32, 1, bias=False), nn.BatchNorm2d(32)) for _ in "abc")
        for conv, norm in self.layers:
            conv.weight.data = conv.weight.data.mul(8).round() / 8  # so that rounding makes no ties in a pool
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias, 0, 0.3)
        self.layers[0][1].weight.data[0], self.layers[0][1].bias.data[0] = 0, 0.3  # so that ReLU has a slope there

    def forward(self, x):
        return self.run(*self.layers, x)


def blocks(a, b, c, x):
    """A block with a residual, and one whose first layer and shortcut both read that block's output."""
    y = F.relu(a(x) + x)
    return (torch.tanh(c(F.silu(b(y))) + y),)


def blocks_with_inner_result(a, b, c, x):
    y = F.relu(a(x) + x)
    return torch.tanh(c(F.silu(b(y))) + y), y


def added_after_the_activation(a, b, c, x):
    y = x + F.silu(a(x))
    return (y + F.silu(c(b(y).relu())),)


def shortcut(a, b, c, x):
    out = a(x)
    out += b(x)
    return (c(out.relu_()).tanh(),)


def shortcut_before_silu(a, b, c, x):
    return (c(F.silu(a(x) + b(x))).tanh(),)


def first_layer_before_shortcut(a, b, c, x):
    y = a(x)
    return b(x) * y


def stem(a, b, c, x):
    y = F.max_pool2d(a(x).relu(), 3, 2, 1)
    return (torch.tanh(b(y) + c(y)),)


def stem_alone(a, b, c, x):
    return (F.max_pool2d(F.leaky_relu(c(b(a(x)))), 2, ceil_mode=True),)


def stem_with_silu(a, b, c, x):
    return (c(b(F.max_pool2d(F.silu(a(x)), 3, 2, 1)).tanh()),)


def gradients(model, dtype, backward):
    x = last(random(2, 32, 5, 6).mul(8).round().div(8).to(dtype)).requires_grad_()
    outputs = model(x)
    loss = (outputs[0] * random(*outputs[0].shape, dtype=torch.float16)).sum()
    found = backward(loss, [x, *model.parameters()], outputs)
    return outputs[0], found[0], torch.cat([each.flatten() for each in found[1:]])


def assert_as_float64(run, backward, enter=solvent.accelerate):
    model = Layers(run).to(KERNEL_DEVICE.torch_device, torch.float16)
    expected = gradients(copy.deepcopy(model).double(), torch.float64, backward)
    for ours, truth in zip(gradients(enter(model), torch.float16, backward), expected, strict=True):
        assert (ours - truth).norm() <= 5e-3 * truth.norm()


def once(loss, leaves, _):
    return torch.autograd.grad(loss, leaves)


def in_parts(loss, leaves, _):
    """The first pass ends before the norm whose sums it has gathered, and the second has another gradient."""
    first = torch.autograd.grad(loss, leaves[4], retain_graph=True)
    return *first, *torch.autograd.grad(-2 * loss, leaves)


def second_order(loss, leaves, _):
    (dx,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
    return torch.autograd.grad(loss + dx.square().sum() / 16, leaves)


def of_inner_result(loss, leaves, outputs):
    return torch.autograd.grad(loss, [outputs[1], *leaves])


@runs
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (blocks, [("silu", False, False), ("relu", True, True)]),
        (added_after_the_activation, [("relu", False, False), ("silu", False, True)]),
    ],
)
def test_linked_norms_need_no_pass_for_their_sums(run, expected, enter, problems):
    assert_as_float64(run, once, enter)
    assert [(str(p.activation), p.mask, bool(p.conv.residual)) for p in problems("conv sums")] == expected
    assert [p.stage for p in problems("batch_norm bwd")] == [None, "apply", "apply"]


@runs
def test_a_shortcuts_norm_shares_the_passes_of_the_blocks_last(enter, problems):
    assert_as_float64(shortcut, once, enter)
    assert [p.residual_norm for p in problems("batch_norm infer")] == [True, False]
    assert [(p.stage, p.residual_norm) for p in problems("batch_norm bwd")] == [(None, False), ("apply", True)]


@runs
def test_a_residual_after_the_activation_is_added_in_the_norms_pass(problems):
    assert_as_float64(added_after_the_activation, once)
    assert [p.residual_last for p in problems("batch_norm infer")] == [True, False, True]


@runs
def test_a_stem_is_pooled_before_its_norm(enter, problems):
    assert_as_float64(stem, once, enter)
    assert [bool(p.features) for p in problems("pool")] == [True, True]
    assert len(problems("conv sums")) == 1
    assert all(p.x.shape[2:] == (3, 3) for p in problems("batch_norm"))


@runs
@pytest.mark.parametrize(
    ("run", "expected"), [(shortcut_before_silu, []), (stem_with_silu, [False] * 2), (stem_alone, [True] * 2)]
)
def test_what_cannot_share_a_pass_takes_its_own(run, expected, problems):
    assert_as_float64(run, once)
    assert [bool(p.features) for p in problems("pool")] == expected
    assert not any(p.residual_norm for p in problems("batch_norm infer"))


@runs
@pytest.mark.parametrize("run", [blocks, added_after_the_activation, shortcut, stem])
@pytest.mark.parametrize("backward", [in_parts, second_order])
def test_other_backward_passes(run, backward, problems):
    assert_as_float64(run, backward)
    assert problems("conv sums")


@runs
@pytest.mark.parametrize("run", [shortcut, stem])
def test_saved_tensors_may_pass_through_hooks(run, problems):
    with torch.autograd.graph.save_on_cpu():
        assert_as_float64(run, once)
    assert not problems("conv sums")


@pytest.mark.gpu
@runs
@pytest.mark.parametrize("run", [blocks, shortcut, stem])
def test_a_recorded_step_is_right(run, problems, replays, caplog):
    def enter(model):
        model = solvent.accelerate(model)
        for _ in range(2 * (policy.WARM_CALLS + 1)):  # the first try may wait for a new kernel's check
            gradients(model, torch.float16, once)
        replays.clear()
        return model

    with solvent.options(log_calls=False, cuda_graphs=True):
        assert_as_float64(run, once, enter)
    assert replays, [message for message in caplog.messages if "replayed" in message]


@runs
def test_a_shortcut_keeps_the_layout_of_a_batch_of_one(problems):
    model = Layers(first_layer_before_shortcut).to(KERNEL_DEVICE.torch_device, torch.float16)
    x = last(random(1, 32, 5, 6, dtype=torch.float16)).requires_grad_()
    assert solvent.accelerate(model)(x).stride() == x.stride()


@runs
def test_a_result_that_the_user_sees_gets_its_whole_gradient(problems):
    assert_as_float64(blocks_with_inner_result, of_inner_result)
    assert [p.after_residual for p in problems("conv sums")] == [False]
