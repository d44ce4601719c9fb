"""A checkpoint's second run has the options of its first."""

from contextlib import nullcontext

import pytest
import torch
from support.helpers import random
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

import solvent
from solvent import functional as S
from solvent.core.options import CURRENT

pytestmark = pytest.mark.parametrize("reentrant", [True, False])


def layers(x, w):
    y = S.max_pool2d(S.gelu(S.group_norm(S.conv2d(x, w), 2)), 2)
    return S.softmax(S.mul(S.layer_norm(y, y.shape[-1:]), S.mean(y, 1, keepdim=True)), 1)


@pytest.mark.parametrize("covered", ["forward", "backward"])
@pytest.mark.parametrize("settings", [{"vendor": False}, {"check_numerics": "warn"}], ids=str)
def test_gradients_are_those_without_a_checkpoint(reentrant, covered, settings, monkeypatch):
    monkeypatch.delenv("SOLVENT_VENDOR")
    leaves = [random(*shape, dtype=torch.float32, grad=True) for shape in ((2, 3, 10, 10), (4, 3, 3, 3))]

    def gradients(function):
        x, w = (leaf.detach().requires_grad_() for leaf in leaves)
        with solvent.options(**settings) if covered == "forward" else nullcontext():
            loss = function(x, w).square().sum()
        with solvent.options(**settings) if covered == "backward" else nullcontext():
            loss.backward()
        return x.grad, w.grad

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        ours, plain = gradients(lambda x, w: checkpoint(layers, x, w, use_reentrant=reentrant)), gradients(layers)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_nested_checkpoints_and_blocks_keep_their_own_options(reentrant):
    seen = {"outer": [], "inner": []}

    def inner(x):
        seen["inner"].append(CURRENT.get())
        return x.sin()

    def outer(x):
        seen["outer"].append(CURRENT.get())
        with solvent.options(workspace_limit=2):
            return checkpoint(inner, x.sin(), use_reentrant=reentrant).sin()

    with solvent.options(workspace_limit=1, find_mode="fast"):
        y = checkpoint(outer, random(3, grad=True), use_reentrant=reentrant)
    y.sum().backward()
    for name, limit in (("outer", 1), ("inner", 2)):
        assert len(seen[name]) > 1
        assert {(each.workspace_limit, each.find_mode) for each in seen[name]} == {(limit, "fast")}
    assert not hasattr(checkpoints._CheckpointFrame, "recompute_fn")
