"""Which attention `accelerate` and the backend send to Solvent."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, KERNEL_DEVICE
from torch import nn

import solvent
from solvent.kernels import sm90
from solvent.ops.attention.autograd import Attention

pytestmark = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs the Hopper kernels")


def by_function(q, k, v):
    return F.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=None, dropout_p=0.0, is_causal=True)


def as_in_timm(q, k, v):
    return F.dropout(((q * 0.125) @ k.transpose(-2, -1)).softmax(dim=-1), 0.1, False) @ v


def as_in_transformers(q, k, v):
    scores = torch.matmul(q, k.transpose(2, 3)) / 8
    return torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v)


def as_in_latent_diffusion(q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k.mT.contiguous(), v.mT.contiguous()))
    return torch.bmm(v, F.softmax(torch.bmm(q, k) * 64**-0.5, dim=2).permute(0, 2, 1))


def with_a_mask(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, k[:, :, None, :, 0] > -1)


def over_the_queries(q, k, v):
    return (q @ k.mT / 8).softmax(2) @ v


def with_probabilities_in_use(q, k, v):
    p = (q @ k.mT / 8).softmax(3)
    return p @ v + p[..., :1]


def transposed_on_the_left(q, k, v):
    return (q @ k.mT / 8).softmax(3).transpose(2, 3) @ v


def with_a_write_in_between(q, k, v):
    k = k.clone()
    scores = q @ k.transpose(2, 3)
    k.mul_(2)
    return (scores / 8).softmax(3) @ v


def with_one_probability(q, k, v):
    return v * (k[0, 0] @ q[0, 0, 0] / 8).softmax(-1)[3]


def with_a_keyword(q, k, v):
    return torch.softmax(F.dropout(input=q @ k.mT / 8, p=0.0), -1) @ v


def with_separate_heads(q, k, v):
    return as_in_timm(q.contiguous(), k, v)


def with_a_sum_in_place(q, k, v):
    return with_separate_heads(q, k, v).add_(q)


def with_a_later_write(q, k, v):
    v = v.clone()  # the product saves a copy of it, as its heads lie inside its positions
    return as_in_timm(q, k, v) + v.mul_(2)


class Block(nn.Module):
    def __init__(self, attend, depth):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(16, 3 * 2 * depth)

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4))


@pytest.fixture
def problems(monkeypatch, shipped):
    """The problems that Solvent is given. The passes see a Hopper GPU, on which small problems count too."""
    seen, start = [], Attention.__init__
    monkeypatch.setattr("solvent.pytorch.passes.patterns.attention.describe", lambda _: KERNEL_DEVICE)
    monkeypatch.setattr("solvent.ops.attention.solvers.selection._LEAST_SCORES", 0)
    monkeypatch.setattr(Attention, "__init__", lambda self, *given: (seen.append(given[0]), start(self, *given))[1])
    torch.manual_seed(0)
    torch.compiler.reset()
    return seen


def assert_same(model, other, is_training, is_written=False):
    x, found = torch.randn(2, 130, 16).to(DEVICE.torch_device, torch.bfloat16), []
    for each in (model, other):
        with torch.set_grad_enabled(is_training):
            y = each(x.requires_grad_(is_training))
            y = y.mul_(2) if is_written else y
            found.append((y, *(torch.autograd.grad(y, x, y.detach()) if is_training else ())))
    assert found[0][0].stride() == found[1][0].stride()
    for theirs, ours in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-5 * float(theirs.detach().abs().max()))


def block(attend, depth=64):
    return Block(attend, depth).to(DEVICE.torch_device, torch.bfloat16)


@pytest.mark.parametrize("attend", [by_function, as_in_timm, as_in_transformers, as_in_latent_diffusion])
def test_attention_is_routed_with_pytorchs_layout(problems, attend):
    model = block(attend)
    assert_same(model, solvent.accelerate(copy.deepcopy(model)), True)
    assert problems


@pytest.mark.parametrize(
    "attend",
    [
        with_a_mask,
        over_the_queries,
        with_probabilities_in_use,
        transposed_on_the_left,
        with_a_write_in_between,
        with_one_probability,
        with_a_keyword,
    ],
)
def test_anything_else_is_left_alone(problems, attend):
    model = block(attend)
    assert_same(model, solvent.accelerate(copy.deepcopy(model)), False)
    assert not problems


@pytest.mark.parametrize("attend", [with_separate_heads, with_a_sum_in_place, with_a_later_write])
def test_what_the_products_do_not_save_may_change(problems, attend):
    model = block(attend)
    assert_same(model, solvent.accelerate(copy.deepcopy(model)), True, is_written=True)
    assert problems


def test_attention_that_is_written_out_keeps_its_second_derivative(problems):
    model, x, found = block(as_in_timm, 72), torch.randn(1, 130, 16).to(DEVICE.torch_device, torch.bfloat16), []
    with solvent.options(solvers={"attention.vendor": True}):
        for each in (model, solvent.accelerate(copy.deepcopy(model))):
            (slope,) = torch.autograd.grad(each(x.requires_grad_()).square().sum(), x, create_graph=True)
            found += torch.autograd.grad(slope.square().sum(), x)
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=2**-5 * float(found[0].abs().max()))
    assert problems


@pytest.mark.sampled(3)
@pytest.mark.parametrize("attend", [by_function, as_in_latent_diffusion, with_separate_heads])
def test_the_backend(problems, attend):
    """In training, a result that the caller may write is left to the products."""
    is_returned = attend is with_separate_heads
    model = block(attend if is_returned else lambda *operands: attend(*operands) + 1)
    assert_same(model, torch.compile(model, backend="solvent", fullgraph=True), attend is not by_function, True)
    assert bool(problems) != is_returned
