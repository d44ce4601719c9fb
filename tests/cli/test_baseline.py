"""The benchmark's baselines."""

import functools

import pytest
import torch
from support.helpers import DEVICE

from solvent.cli.bench import baseline
from solvent.core.registry import parse_problem

LINES = [
    "reduce bwd fp32 x=4x8 op=mean dims=1",
    "tensor_op fwd fp32 x=4x8 op=add other=4x8 scaled",
    "norm bwd fp32 x=2x8x3x3 groups=2 weight=fp32 bias=fp32",
    "softmax fwd fp32 x=4x8 dims=1",
    "activation fwd fp32 x=4x8 function=silu",
    "lrn fwd fp32 x=2x8x3x3 size=3",
    "dropout fwd fp32 x=4x8",
    "pool fwd fp32 x=2x3x8x8 mode=max kernel=2x2",
    "fold unfold fp32 x=2x3x8x8 kernel=3x3",
    "batch_norm fwd fp32 x=4x8x3x3 scale=fp32 bias=fp32 running=fp32",
]


@pytest.mark.parametrize("line", LINES)
def test_torch_compile_can_trace_the_baseline(line, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    assert baseline.compiled_seconds(parse_problem(line), DEVICE) > 0
