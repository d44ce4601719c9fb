"""`torch.compile(model, backend="solvent")` runs the passes of `accelerate`, and then Inductor."""

import copy
import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from support.helpers import KERNEL_DEVICE, random, run_python
from support.small_models import FUSION_CASES, image, net, outcome
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(model, **settings):
    return torch.compile(copy.deepcopy(model), backend="solvent", fullgraph=True, **settings)


def assert_alike(ours, theirs, x=None, **tolerances):
    found, expected = outcome(ours, x), outcome(theirs, x)
    assert_close(found[:3], expected[:3], **tolerances)
    assert_close(
        [list(each.values()) for each in found[3:]], [list(each.values()) for each in expected[3:]], **tolerances
    )
    assert found[0].stride() == expected[0].stride()


@pytest.mark.usefixtures("always", "graphs")
@pytest.mark.parametrize("name", FUSION_CASES)
def test_every_fusion_case(name):
    theirs = net(FUSION_CASES[name][0])
    ours = compiled(theirs)
    assert_alike(ours, theirs)
    with torch.no_grad():
        found, expected = ((torch.manual_seed(0), model.eval()(image()))[1] for model in (ours, theirs))
    assert_close(found, expected)


@pytest.mark.usefixtures("always", "kernels")
def test_the_fused_operators_are_in_the_graph(graphs, monkeypatch):
    monkeypatch.setattr("solvent.ops.conv.fused.batch_norm_stats.pays", lambda *_: True)
    theirs, x = net().half(), image(torch.float16)
    ours = compiled(theirs)
    found, expected = outcome(ours, x), outcome(theirs.double(), x.double())
    assert all((found[i] - expected[i]).norm() < 0.01 * expected[i].norm() for i in (0, 2))
    assert_close(ours.bn.running_var.double(), theirs.bn.running_var, rtol=0.01, atol=0)
    assert graphs[0].count('"direction":"stats"') == 2
    if KERNEL_DEVICE.arch == "sm_90":
        assert any(
            '"direction":"bwd"' in line and "solvent.conv" in line and '"residual"' in line
            for line in graphs[1].splitlines()
        )
    with torch.no_grad():
        y, truth = ours.eval()(x), theirs.eval()(x.double())
    assert (y - truth).norm() < 0.01 * truth.norm()
    assert graphs[2].count('"norm":') == 2
    assert "batch_norm" not in graphs[2]


@pytest.mark.usefixtures("always")
def test_one_graph_serves_all_sizes(graphs):
    theirs = net()
    ours = compiled(theirs, dynamic=True)
    for shape in ((3, 4, 6, 8), (5, 4, 10, 12), (2, 4, 14, 10)):
        assert_alike(ours, theirs, random(*shape))
    assert len(graphs) == 2


def test_other_options_get_another_graph(graphs):
    ours = compiled(net()).eval()
    for settings in ({}, {"workspace_limit": 123456}, {}):
        with solvent.options(**settings), torch.no_grad():
            ours(image())
    assert ["123456" in code for code in graphs] == [False, True]


@pytest.mark.usefixtures("always")
def test_a_checkpoint_has_solvents_operators(graphs):
    theirs = net(lambda m, x: checkpoint(lambda x: m.other(F.silu(m.gn(m.conv(x)))), x, use_reentrant=False))
    assert_alike(compiled(theirs), theirs)
    assert "aten.convolution" not in graphs[0]


@pytest.mark.usefixtures("always")
def test_an_accelerated_model_can_be_compiled(graphs):
    theirs = net()
    assert_alike(torch.compile(solvent.accelerate(copy.deepcopy(theirs)), backend="solvent", fullgraph=True), theirs)
    assert "solvent.conv" in graphs[0]


def _mixed(self, x):
    y = F.silu(self.bn(self.conv(x)) + x)
    y = self.other(F.gelu(self.gn(torch.cat(y.chunk(2, 1)[::-1], 1))))
    return F.interpolate(y, scale_factor=2)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    "settings",
    [{}, *(pytest.param(each, marks=pytest.mark.gpu) for each in ({"mode": "reduce-overhead"}, {"dynamic": True}))],
    ids=str,
)
def test_with_inductor(settings):
    theirs = net(_mixed)
    ours = compiled(theirs, **settings)
    for seed in range(4):
        ours.zero_grad()
        assert_alike(ours, theirs, random(3, 4, 6, 6, seed=seed))


def test_it_is_registered_with_and_without_the_entry_point():
    entries = importlib.metadata.entry_points(group="torch_dynamo_backends", name="solvent")
    assert all(entry.load() is solvent.pytorch.backend.compile_graph for entry in entries)
    code = "import solvent, torch._dynamo; print('solvent' in torch._dynamo.backends.registry._COMPILER_FNS)"
    assert run_python("-c", code).stdout == "True\n"


def test_with_default_settings_the_cpu_is_inductors(graphs):
    with solvent.options(vendor=True), torch.no_grad():
        compiled(nn.Conv2d(4, 4, 1))(image(torch.float32).cpu())
    assert "solvent" not in graphs[0]


def test_a_tensor_compared_with_a_string_does_not_break_the_graph():
    """A video VAE's frame cache holds either. Other backends keep PyTorch's behaviour."""

    def decode(x, cache):
        return x + 1 if cache[0] == "Rep" or cache[1] != "Rep" else x - 1

    x = random(2, 3)
    assert_close(torch.compile(decode, backend="solvent", fullgraph=True)(x, [x, "Rep"]), x - 1)
    if torch.__version__ < "2.12":
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(decode, backend="eager", fullgraph=True)(x, [x, "Rep"])
