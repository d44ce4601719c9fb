"""A layer's wgrad kernel sums its bias gradient too, where that is faster."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.helpers import H100, random
from torch.testing import assert_close

import solvent
from solvent.core.dispatch import selection
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options, resolved
from solvent.core.registry import parse_problem
from solvent.framework import dispatch
from solvent.ops.conv import bias_gradient
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm


@pytest.fixture
def selected(kernels, monkeypatch):
    """Lists each problem that is selected for, as its direction and the number of its outputs."""
    found = []

    def select(problem, *rest):
        found.append((problem.direction, len(problem.outputs)))
        return selection.select(problem, *rest)

    monkeypatch.setattr(dispatch, "select", select)
    monkeypatch.setattr(bias_gradient, "kernels_lead", lambda _: True)
    with solvent.options(solvers={"conv": False, "conv.depthwise": True, "conv.direct": True}):
        yield found


def operands():
    shapes = (2, 8, 5, 5), (8, 1, 3, 3), (8,)
    return [random(*shape, dtype=torch.float32, seed=i).requires_grad_() for i, shape in enumerate(shapes)]


def test_one_problem_gives_both_gradients(selected):
    def gradients(module):
        given = operands()
        return torch.autograd.grad(module.conv2d(*given, groups=8).square().sum(), given)

    assert_close(gradients(solvent.functional), gradients(F), rtol=1e-4, atol=1e-4)
    assert sorted(selected) == [("bwd", 1), ("fwd", 1), ("wrw", 2)]


def test_a_layer_before_a_batch_norm(selected):
    def gradients(function):
        x, w, bias = given = operands()
        return torch.autograd.grad(function(x, w, bias).relu().sum(), given)

    fused = functools.partial(convolution_batch_norm, groups=8, running_mean=None, running_var=None, training=True)
    expected = gradients(lambda *given: F.batch_norm(F.conv2d(*given, groups=8), None, None, training=True))
    assert_close(gradients(fused), expected, rtol=1e-4, atol=1e-4)
    assert selected.count(("wrw", 2)) == 1


def test_both_gradients_can_be_differentiated(selected):
    def second_gradients(module):
        x, *parameters = given = operands()
        first = torch.autograd.grad(module.conv2d(*given, groups=8).square().mean(), parameters, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [x, *parameters])

    assert_close(second_gradients(solvent.functional), second_gradients(F), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("line", "family"),
    [
        ("conv wrw bf16 x=4x256x100x136:cl w=256x256x3x3 padding=1", "hopper"),
        ("conv wrw bf16 x=128x96x56x56:cl w=96x1x7x7 padding=3 groups=96", "depthwise"),
        ("conv wrw fp32 x=32x256x28x28:cl w=256x256x3x3 padding=1", None),
    ],
)
def test_what_an_h100_does(line, family, monkeypatch):
    for module in dispatch, bias_gradient:
        monkeypatch.setattr(module, "describe", lambda _: H100)
    settings = resolved(Options(switches=(("vendor", True),)))
    fused = bias_gradient.with_bias_gradient(parse_problem(line), torch.device("cuda"), settings)
    assert (fused and Ranker(fused, H100, settings).ranking()[0].solution.solver.family) == family


def test_a_bias_gradient_is_not_left_to_pytorch():
    settings = resolved(Options(switches=(("vendor", True),)))
    first, *_ = Ranker(parse_problem("conv bias bf16 y=4x256x100x136:cl"), H100, settings).ranking()
    assert first.solution.solver.id == "conv.direct.bias"
