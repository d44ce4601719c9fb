"""In training, a convolution applies the norm before it as it loads, and its weight gradient does so again."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ops.conv.test_fused_batch_norm import last
from support.helpers import KERNEL_DEVICE, random
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from pytorch.test_linked_norms import (
    Layers,
    assert_as_float64,
    gradients,
    in_parts,
    once,
    runs,
    second_order,
)
from solvent.errors import UsageError
from solvent.ops.conv.fused import batch_norm_stats
from solvent.pytorch.cuda_graphs import policy
from solvent.pytorch.passes import layout_costs
from solvent.pytorch.passes.patterns import convolution, prologue


@pytest.fixture(autouse=True)
def pays(always, monkeypatch):
    monkeypatch.setattr(prologue, "pays", lambda problem, *_: bool(problem.prologue.vectors))


def bottleneck(a, b, c, x):
    """The last layer also shares its passes with the shortcut's norm."""
    return (F.relu(b(a(x).relu()) + c(x)).tanh(),)


def preactivated(a, b, c, x):
    x = x.tanh()
    return (c[0](F.silu(c[1](b[0](b[1](a[0](a[1](x).relu_())))))) + x,)


def grouped(a, b, c, x):
    """The second layer has a bias, and a filter whose tiles keep the samples apart, as a group norm's sums need."""
    y = F.relu(F.group_norm(a[0](x), 4, a[1].weight, a[1].bias))
    y = F.conv2d(y, F.pad(b[0].weight, (1, 1, 1, 1), value=1 / 64), b[1].bias, padding=1)
    return (c(F.instance_norm(y.tanh() + b[1].weight[:, None, None] * x)).tanh(),)


def read_twice(a, b, c, x):
    y = a(x).relu()
    return (b(y).tanh() + c(y),)


def shifts_overwritten(a, b, c, x):
    first, second = a[1].bias.clone(), b[1].bias.clone()
    y = F.silu(F.batch_norm(a[0](x), None, None, a[1].weight, first, True))
    first.add_(1)
    y = F.group_norm(b[0](y), 4, b[1].weight, second)
    second.add_(1)
    return (c(y).tanh() * (first + second)[:, None, None],)


def also_the_weight(a, b, c, x):
    y = a(c(x).tanh() + b(x).tanh()).relu()
    return (F.conv2d(y, y, padding=1),)


def with_prologue(found):
    return [bool(getattr(problem, "conv", problem).prologue) for problem in found]


@runs
@pytest.mark.parametrize(
    ("run", "deferred", "summed", "applied"), [(bottleneck, 1, 1, 1), (preactivated, 3, 3, 0), (grouped, 2, 1, 1)]
)
def test_the_norms_result_is_never_stored(run, deferred, summed, applied, enter, problems):
    assert_as_float64(run, once, enter)
    assert sum(with_prologue(problems(("conv fwd", "conv stats")))) == deferred
    assert sum(with_prologue(problems("conv wrw"))) == deferred
    assert len(problems("conv sums")) >= summed
    assert len(problems("batch_norm infer")) == applied
    assert all(p.skip == "y" for p in problems("batch_norm fwd"))
    assert all(p.statistics_only for p in problems("norm fwd"))


@runs
def test_in_a_model_that_is_in_channels_last_already(problems, monkeypatch):
    """No conversion costs anything there, so the layout pass has no other reason to move a norm."""
    monkeypatch.setattr(layout_costs, "_copy_cost", lambda *_: 0)
    assert_as_float64(preactivated, once)
    assert with_prologue(problems("conv wrw")) == [True] * 3


@runs
def test_a_shift_may_be_overwritten_before_the_norm_is_applied(enter, problems):
    assert_as_float64(shifts_overwritten, once, enter)
    assert with_prologue(problems("conv wrw")) == [True, True, False]


@runs
@pytest.mark.parametrize("run", [read_twice, also_the_weight])
def test_a_result_that_is_read_twice_is_stored(run, problems):
    assert_as_float64(run, once)
    assert not any(with_prologue(problems("conv wrw")))


@runs
@pytest.mark.parametrize(
    ("run", "backward"),
    [(bottleneck, second_order), (preactivated, in_parts), (preactivated, second_order), (grouped, second_order)],
)
def test_other_backward_passes(run, backward, problems):
    assert_as_float64(run, backward)


@runs
@pytest.mark.parametrize("run", [bottleneck, preactivated])
def test_in_a_checkpoint(run, problems):
    def enter(model):
        model = solvent.accelerate(model)
        return Checkpointed(model)

    assert_as_float64(run, once, enter)
    assert any(with_prologue(problems("conv wrw")))


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@runs
def test_layers_that_cannot_gather_statistics_still_defer_and_apply_the_norm(problems, monkeypatch):
    monkeypatch.setattr(batch_norm_stats, "pays", lambda *_: False)
    assert_as_float64(bottleneck, once)
    assert with_prologue(problems("conv fwd")).count(True) == 1
    assert [p.skip for p in problems("batch_norm fwd")].count("y") == 1


@runs
def test_a_refused_layer_gets_the_norms_result(problems, monkeypatch):
    def refuse(*_):
        raise UsageError("the fused call does not take this layer")

    monkeypatch.setattr(convolution, "fuse", refuse)
    assert_as_float64(preactivated, once)


@runs
def test_under_autocast_with_frozen_parts(problems):
    """The running statistics are PyTorch's, and only what needs a gradient gets one."""
    theirs = Layers(lambda a, b, c, x: preactivated(a, b, c, c[0](x))).to(KERNEL_DEVICE.torch_device)
    theirs.layers[0][0].requires_grad_(False)
    theirs.layers[1][1].requires_grad_(False)
    ours, x = solvent.accelerate(copy.deepcopy(theirs)), last(random(2, 32, 5, 6, dtype=torch.float32))
    with torch.autocast(x.device.type, torch.float16):
        ours(x)[0].float().square().sum().backward()
    theirs(x)[0].square().sum().backward()
    assert with_prologue(problems("conv wrw")) == [True, True, False]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=5e-3, atol=5e-3)
    found, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (ours, theirs)
    )
    assert (found - expected).norm() <= 3e-2 * expected.norm()


@pytest.mark.gpu
@runs
@pytest.mark.parametrize("run", [bottleneck, preactivated, grouped])
def test_a_recorded_step_is_right(run, problems, replays):
    def enter(model):
        model = solvent.accelerate(model)
        for _ in range(2 * (policy.WARM_CALLS + 1)):  # the first try may wait for a new kernel's check
            gradients(model, torch.float16, once)
        replays.clear()
        return model

    with solvent.options(log_calls=False, cuda_graphs=True):
        assert_as_float64(run, once, enter)
    assert replays
