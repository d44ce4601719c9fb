import logging

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import solvent
from solvent.core.registry import parse_problem
from solvent.ops.conv.fused import batch_norm_stats, batch_norm_sums
from solvent.pytorch.passes import fused_ops
from solvent.pytorch.passes.patterns import concatenation, prologue, upsampling


@pytest.fixture
def graphs(monkeypatch):
    """Lists the code of each graph that Inductor would get. Its code generation, which takes seconds, is left out."""
    seen = []

    def note(graph, inputs):
        seen.append(graph.code)
        return make_boxed_func(graph)

    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda *given, **_: aot_autograd(fw_compiler=note)(*given)
    )
    return seen


@pytest.fixture
def own_kernels(monkeypatch):
    """The graph passes expect Solvent's kernels to lead on any device, in any type."""
    monkeypatch.setattr("solvent.pytorch.passes.operators.own_kernels_lead", lambda _: True)


@pytest.fixture
def every_fusion(always, own_kernels, monkeypatch):
    """Each fusion pays at any size, and no fused call may fall back to its separate operators."""
    for module, rule in ((concatenation, "saves_time"), (upsampling, "_pays"), (prologue, "pays")):
        monkeypatch.setattr(module, rule, lambda *_: True)
    monkeypatch.setattr(fused_ops, "note_refusal", lambda error: pytest.fail(str(error)))


@pytest.fixture
def problems(kernels, monkeypatch, caplog):
    """Small layers share passes too. Gives a function that lists the problems that have run, by their first words."""
    for module in (batch_norm_stats, batch_norm_sums):
        monkeypatch.setattr(module, "pays", lambda *_: True)

    def listed(start):
        lines = [record.getMessage() for record in caplog.records if record.name == "solvent.calls"]
        lines = [line.removeprefix("solvent ").partition(" -S ")[0] for line in lines]
        return [parse_problem(line) for line in lines if line.startswith(start)]

    with caplog.at_level(logging.INFO), solvent.options(log_calls=True, cuda_graphs=False):
        yield listed


@pytest.fixture(params=["accelerate", "backend"])
def enter(request, always):
    """Each way in, with the layout pass at work, whose conversions must not keep the calls apart."""
    if request.param == "accelerate":
        return solvent.accelerate
    request.getfixturevalue("graphs")
    torch.compiler.reset()
    return lambda model: torch.compile(model, backend="solvent", dynamic=True)
