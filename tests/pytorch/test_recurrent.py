"""`accelerate` and the backend route PyTorch's recurrent modules."""

import copy

import pytest
import torch
from support.helpers import DEVICE
from support.rnn import layers_on_solvent
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import solvent

WHERE = DEVICE.torch_device


class Scaled(nn.GRU):
    def forward(self, x):
        return super().forward(x, torch.ones_like(self.bias_ih_l0[:4]).expand(1, 3, 4))


class Tagger(nn.Module):
    def __init__(self, recurrent, lengths=None):
        super().__init__()
        self.recurrent, self.lengths, self.head = recurrent, lengths, nn.LazyLinear(2)
        self.to(WHERE, torch.float64)(sequences())

    def forward(self, x):
        if self.lengths:
            x = pack_padded_sequence(x, self.lengths, enforce_sorted=False)
        y, _ = self.recurrent(x)
        return self.head(pad_packed_sequence(y)[0] if self.lengths else y)


MODELS = {
    "lstm": lambda: Tagger(nn.LSTM(6, 4, 2, batch_first=True, proj_size=3)),
    "unsorted": lambda: Tagger(nn.RNN(6, 4, nonlinearity="relu", bidirectional=True), [2, 5, 3]),
    "subclass": lambda: Tagger(Scaled(6, 4)),
}


def sequences():
    return torch.randn(5, 3, 6, device=WHERE, dtype=torch.float64)


def assert_routed(ours, theirs):
    x = sequences()
    found = [(y := model(x), *torch.autograd.grad(y.square().sum(), [*model.parameters()])) for model in (ours, theirs)]
    torch.testing.assert_close(*found)
    assert [layers_on_solvent(y) for y, *_ in found] == [theirs.recurrent.num_layers, 0]


@pytest.mark.parametrize("name", MODELS)
def test_accelerate(name):
    original = MODELS[name]()
    model = solvent.accelerate(copy.deepcopy(original))
    assert_routed(model, original)
    assert_routed(copy.deepcopy(model), original)
    assert not layers_on_solvent(solvent.restore(model)(sequences()))


def test_normalized_and_pruned_weights():
    def build():
        torch.manual_seed(0)
        model = MODELS["lstm"]()
        parametrizations.weight_norm(model.recurrent, "weight_hh_l0")
        prune.l1_unstructured(model.recurrent, "weight_ih_l1", 0.5)
        return model

    ours, theirs = solvent.accelerate(build()), build()
    for _ in range(2):  # each call computes the weights again
        assert_routed(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_gives_cudnns_types_and_layout(dtype):
    original, x = nn.GRU(6, 72, batch_first=True, device=WHERE), sequences().float()
    with torch.autocast("cuda", dtype):
        ours, theirs = solvent.accelerate(copy.deepcopy(original))(x), original(x)
    assert layers_on_solvent(ours[0]) == 1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-3, check_stride=True)


@pytest.mark.parametrize("name", ["lstm", "unsorted"])
def test_the_report_lists_the_layer(name):
    model = MODELS[name]()
    layer, *_ = solvent.report(model, sequences()).layers
    assert layer.runs_on.startswith("rnn.")
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", MODELS)
def test_the_backend_routes_only_inside_its_own_calls(name):
    torch.compiler.reset()
    model = MODELS[name]()
    for each in (model, copy.deepcopy(model)):
        assert_routed(torch.compile(each, backend="solvent"), each)
    assert not layers_on_solvent(torch.compile(model, backend="eager")(sequences()))


@pytest.mark.usefixtures("graphs")
def test_the_backend_routes_an_accelerated_model():
    torch.compiler.reset()
    original = MODELS["lstm"]()
    assert_routed(torch.compile(solvent.accelerate(copy.deepcopy(original)), backend="solvent"), original)


@pytest.mark.usefixtures("kernels", "graphs")
@pytest.mark.parametrize("name", ["lstm", "unsorted"])
def test_the_vendor_keeps_fp64_on_every_route(name):
    torch.compiler.reset()
    model, x = MODELS[name]().recurrent, sequences()
    with solvent.options(vendor=True):
        assert solvent.report(model, x).layers[0].runs_on == "PyTorch"
        for routed in (torch.compile(model, backend="solvent"), solvent.accelerate(copy.deepcopy(model))):
            y = routed(x)[0]
            assert not layers_on_solvent(y)
            assert torch.equal(y, model(x)[0])


def test_a_bare_modules_compile_method_stays_with_pytorch():
    """Dynamo compiles no frame of such a call, so no backend learns of it."""
    torch.compiler.reset()
    module, x = nn.LSTM(6, 4).to(WHERE, torch.float64), sequences()
    expected = module(x)[0]
    module.compile(backend="solvent")
    assert not layers_on_solvent(y := module(x)[0])
    assert torch.equal(y, expected)


def test_a_bare_module_and_its_hooks():
    torch.compiler.reset()
    module, calls = nn.LSTM(6, 4).to(WHERE, torch.float64), []
    module.register_forward_hook(lambda *_: calls.append(1))
    assert layers_on_solvent(torch.compile(module, backend="solvent")(sequences())[0]) == 1
    assert layers_on_solvent(solvent.accelerate(module)(sequences())[0]) == 1
    assert len(calls) == 2
    with pytest.raises(RuntimeError, match=r"input\.size\(-1\) must be equal to input_size"):
        module(sequences()[..., :5])
