"""A batch norm in training is linked to the convolution that reads it, whose dgrad kernel gathers its sums."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from ops.conv.test_fused_batch_norm import last
from support.helpers import KERNEL_DEVICE, random
from torch import nn

import solvent
from solvent.core.registry import parse_problem
from solvent.kernels import sm90
from solvent.ops.conv.fused import batch_norm_stats, batch_norm_sums
from solvent.runtime import language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")


@pytest.fixture
def gathered(kernels, monkeypatch, caplog):
    """Small layers gather too. Gives a function that lists the sums, and the whole backward norms, that have run."""
    for module in (batch_norm_stats, batch_norm_sums):
        monkeypatch.setattr(module, "pays", lambda *_: True)

    def problems():
        lines = [record.getMessage() for record in caplog.records if record.name == "solvent.calls"]
        found = [parse_problem(line.removeprefix("solvent ").partition(" -S ")[0]) for line in lines]
        passes = [p for p in found if (p.primitive, p.direction) == ("batch_norm", "bwd") and not p.stage]
        return [p for p in found if p.direction == "sums"], passes

    with caplog.at_level(logging.INFO), solvent.options(log_calls=True, cuda_graphs=False):
        yield problems


class Blocks(nn.Module):
    """A block with a residual, and one whose first layer and shortcut both read that block's output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)) for _ in "abc")
        for _, norm in self.layers:
            nn.init.normal_(norm.weight, 1, 0.3)
            nn.init.normal_(norm.bias, 0, 0.3)

    def forward(self, x, shows=False):
        a, b, c = self.layers
        y = F.relu(a(x) + x)
        out = torch.tanh(c(F.silu(b(y))) + y)
        return (out, y) if shows else (out,)


def gradients(model, dtype, backward, **arguments):
    x = last(random(2, 16, 3, 5, dtype=torch.float16).to(dtype)).requires_grad_()
    outputs = model(x, **arguments)
    loss = (outputs[0] * random(2, 16, 3, 5, dtype=torch.float16)).sum()
    return backward(loss, [x, *model.parameters()], outputs)


def assert_as_float64(backward, enter=solvent.accelerate, **arguments):
    model = Blocks().to(KERNEL_DEVICE.torch_device, torch.float16)
    expected = gradients(copy.deepcopy(model).double(), torch.float64, backward, **arguments)
    for ours, truth in zip(gradients(enter(model), torch.float16, backward, **arguments), expected, strict=True):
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
@pytest.mark.parametrize("entry", ["accelerate", "backend"])
def test_linked_norms_need_no_pass_for_their_sums(entry, gathered, request):
    if entry == "backend":
        request.getfixturevalue("graphs")
    enter = solvent.accelerate if entry == "accelerate" else lambda m: torch.compile(m, backend="solvent", dynamic=True)
    assert_as_float64(once, enter)
    sums, passes = gathered()
    assert [(str(p.activation), p.mask, bool(p.conv.residual)) for p in sums] == [
        ("silu", False, False),
        ("relu", True, True),
    ]
    assert len(passes) == 1


@runs
@pytest.mark.parametrize("backward", [in_parts, second_order])
def test_other_backward_passes(backward, gathered):
    assert_as_float64(backward)
    assert gathered()[0]


@runs
def test_a_result_that_the_user_sees_gets_its_whole_gradient(gathered):
    assert_as_float64(of_inner_result, shows=True)
    assert [p.after_residual for p in gathered()[0]] == [False]
