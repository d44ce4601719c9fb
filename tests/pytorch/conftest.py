import pytest
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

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
