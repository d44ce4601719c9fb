"""Only what is safe is captured and fused, and every later change is seen."""

import contextlib
import copy
import functools
import gc
import io
import random as python_random
import sys

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.small_models import FUSION_CASES, SETTINGS, assert_alike, image, net, operations, pair
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from solvent.pytorch import progress
from solvent.pytorch.capture.captured import CapturedGraph
from solvent.pytorch.capture.frames import MAX_COMPILES

SEEN = []


def _input_changed_meanwhile(self, x):
    y = self.conv(x)
    x.mul_(2)
    return F.relu(y)


def _view_changed_meanwhile(self, x):
    fresh = self.other(x)
    y = self.conv(fresh.view(fresh.shape))
    fresh.relu_()
    return F.relu(y)


@pytest.mark.parametrize("name", FUSION_CASES)
def test_only_safe_patterns_are_fused_and_results_are_unchanged(name):
    forward, expected = FUSION_CASES[name]
    ours, theirs = pair(net(forward))
    assert operations(ours) == expected
    assert not solvent.report(ours, image()).untraced
    for is_training in (True, False, True):
        assert_alike(ours.train(is_training), theirs.train(is_training))
        with torch.inference_mode():
            torch.manual_seed(0)
            y = ours(image())
            torch.manual_seed(0)
            assert_close(y, theirs(image()))


@pytest.mark.parametrize("forward", [_input_changed_meanwhile, _view_changed_meanwhile])
def test_a_convolution_does_not_wait_while_its_input_changes(forward):
    ours, theirs = pair(net(forward))
    with torch.no_grad():
        assert set(operations(ours)) == {"conv2d"}
        assert_close(ours(image()), theirs(image()))


def _counts(self, x):
    self.scale += 1
    return self.conv(x) * self.scale


def _remembers(self, x):
    SEEN.append(self.conv(x))
    return SEEN.pop().relu()


def _without_gradient(self, x):
    with torch.no_grad():
        y = self.bn(x)
    return F.relu(y) + F.conv2d(x, self.other.weight)


def _catches(self, x):
    try:
        return self.conv(x).view(7, -1)
    except RuntimeError:
        return self.conv(x)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -SETTINGS["factor"] * gradient


def _breaks_in_a_loop(self, x):
    for layer in (self.conv, self.other):
        x = layer(x) * float(x.detach().max())
    return x


def _changes_its_shape(self, x):
    y = self.conv(x)
    y.unsqueeze_(0).squeeze_(0).transpose_(2, 3)
    return self.other(y.relu())


PYTHON = {
    "loop": _breaks_in_a_loop,
    "own_function": lambda m, x: m.other(_Reversed.apply(m.conv(x))),
    "numpy": lambda m, x: m.conv(x) * float(x.detach().cpu().numpy().max()),
    "shape_in_place": _changes_its_shape,
    "tensor_type": lambda m, x: m.conv(x / 2 if isinstance(x, torch.DoubleTensor) else x),
    "tensor_types": lambda m, x: m.conv(x / 2 if isinstance(x, (int, torch.cuda.DoubleTensor)) else x),
    "variable": lambda m, x: m.conv(x / 2 if isinstance(x, torch.autograd.Variable) else x),
    "values": lambda m, x: F.conv2d(x, m.other.weight) if x.sum() > -1e9 else x,
    "counts": _counts,
    "remembers": _remembers,
    "without_gradient": _without_gradient,
    "catches": _catches,
    "generator": lambda m, x: m.conv(x) + torch.rand(6, generator=torch.default_generator).to(x),
    "python_random": lambda m, x: m.conv(x) * (python_random.random() + python_random.random()),
    "identity": lambda m, x: m.conv(x) * (2 if x.dtype is torch.float64 else 3),
    "text": lambda m, x: m.conv(x) * (2 if f"{x.ndim}" == "4" else 3),
    "type": lambda m, x: m.conv(x) * (2 if isinstance(x + 1, torch.Tensor) else 3),
    "mode": lambda m, x: m.conv(x) * (2 if torch.is_grad_enabled() else 3),
    "no_gradient_yet": lambda m, x: m.conv(x) * (2 if m.other.weight.grad is None else 3),
}


@pytest.mark.parametrize("name", PYTHON)
def test_any_python_gives_the_same_results_and_its_layers_are_routed(name):
    ours, theirs = pair(net(PYTHON[name]))
    for _ in range(3):
        assert_alike(ours, theirs)
    assert solvent.report(ours, image()).layers[-1].runs_on.startswith("conv.")


def _prints(self, x):
    y = self.bn(self.conv(x)).relu()
    print(end="")
    return self.bn2(self.other(y)).relu()


@pytest.mark.parametrize(("forward", "line"), [(_prints, 2), (_breaks_in_a_loop, 2)])
def test_the_report_names_the_line_of_a_graph_break(forward, line):
    report = solvent.report(net(forward), image())
    assert [each[:2] for each in report.graph_breaks] == [(__file__, forward.__code__.co_firstlineno + line)]
    assert list(report.untraced) == [""]
    assert f"{__file__}:" in str(report)
    assert report.summary[:3] == (2, 2, 2 if forward is _prints else 0)


def _recurrent(self, x):
    features = self.bn(self.conv(x)).relu().flatten(2)
    features, _ = self.lstm(features)
    return self.bn2(features.view(x.shape))


def test_a_recurrent_layer_runs_after_a_graph():
    model = net(_recurrent)
    model.lstm = nn.LSTM(36, 36).to(image())
    assert operations(model) == ["conv2d + batch_norm + relu", "lstm", "batch_norm"]
    assert_alike(*pair(model))


def _hook(module):
    return lambda model: getattr(model, module).register_forward_hook(lambda _, __, y: y - 1)


CHANGES = {
    "attribute": lambda m: setattr(m, "scale", 3),
    "list": lambda m: m.sizes.__setitem__(0, 3),
    "momentum": lambda m: setattr(m.bn, "momentum", 0.7),
    "cumulative": lambda m: setattr(m.bn, "momentum", None),
    "frozen_norm": lambda m: m.bn.eval(),
    "untracked": lambda m: setattr(m.bn, "track_running_stats", False),
    "frozen_weight": lambda m: m.conv.requires_grad_(False),
    "weight_data": lambda m: m.conv.weight.data.mul_(2),
    "new_parameter": lambda m: setattr(m.conv, "weight", nn.Parameter(m.conv.weight.detach() * 2)),
    "no_bias": lambda m: setattr(m.conv, "bias", None),
    "new_layer": lambda m: setattr(m, "relu", nn.Tanh()),
    "shared_layer": lambda m: setattr(m, "bn2", m.bn),
    "padding_mode": lambda m: setattr(m.conv, "padding_mode", "circular"),
    "instance_forward": lambda m: setattr(m.relu, "forward", torch.sin),
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "forward_hook": _hook("bn"),
    "pre_hook": lambda m: m.relu.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward_hook": lambda m: m.conv.register_full_backward_hook(lambda _, dx, __: (dx[0] * 2,)),
    "gradient_hook": lambda m: m.bn.weight.register_hook(lambda gradient: gradient * 2),
    "spectral_norm": lambda m: (torch.manual_seed(0), nn.utils.spectral_norm(m.conv)),
    "hook_on_the_model": lambda m: m.register_forward_hook(lambda _, __, y: y - 1),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_are_seen(name):
    ours, theirs = pair(net())
    assert_alike(ours, theirs)
    CHANGES[name](ours), CHANGES[name](theirs)
    assert_alike(ours, theirs)
    with torch.no_grad():
        assert_close(ours.eval()(image()), theirs.eval()(image()))


def test_changes_to_globals_and_classes_are_seen(monkeypatch):
    ours, theirs = pair(net())
    assert_alike(ours, theirs)
    monkeypatch.setitem(SETTINGS, "factor", 5.0)
    assert_alike(ours, theirs)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_alike(ours, theirs)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2):
        assert_alike(ours, theirs)
    for ours.scale in range(20):
        theirs.scale = ours.scale
        assert_close(ours(image()), theirs(image()))
    for ours.scale in map(float, range(20)):
        theirs.scale = ours.scale
        assert_close(ours(image()), theirs(image()))
    assert "keep changing" in solvent.report(ours, image()).untraced[""]
    assert not solvent.report(ours.eval(), image()).untraced


class Config:
    """As those of Transformers."""

    def __getattribute__(self, name):
        return super().__getattribute__(name) if name[0] == "_" else self.__dict__[name.lower()]


def test_an_object_with_its_own_lookup_is_traced_and_watched():
    model = net(lambda m, x: m.bn(m.conv(x)) * m.config.SCALE)
    model.config = Config()
    model.config.scale = 2
    before = solvent.accelerate(model)(image())
    model.config.scale = 4
    assert_close(model(image()), 2 * before)


def test_a_slice_of_a_sequence_is_fused():
    model = net(lambda m, x: m.layers[1:](m.layers[0](x)))
    model.layers = nn.Sequential(model.conv, model.bn, model.relu)
    assert operations(model) == ["conv2d + batch_norm + relu"]
    assert_alike(*pair(model))


def test_a_cumulative_average_is_fused_too():
    (model := net()).bn.momentum = None
    assert operations(model) == FUSION_CASES["block"][1]
    ours, theirs = pair(model)
    for _ in range(3):
        assert_alike(ours, theirs)


def test_a_change_of_type_in_place_is_seen():
    ours, theirs = pair(net(lambda m, x: m.conv(x.to(m.conv.weight.dtype)).relu()))
    assert_close(ours(image()), theirs(image()))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(ours.float()(image()), theirs.float()(image()))


def _blocks():
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    return nn.Sequential(nn.Sequential(*layers)).to(image())


@pytest.mark.parametrize(
    ("place", "middle"),
    [(3, ["conv2d", "batch_norm + relu"]), (4, ["conv2d", "batch_norm"]), (5, ["conv2d + batch_norm"])],
)
def test_a_hook_costs_only_the_fusion_that_crosses_it_and_only_while_it_is_there(place, middle):
    (ours, theirs), seen, whole = pair(_blocks()), [], ["conv2d + batch_norm + relu"]
    assert_alike(ours, theirs)

    def hook(module, inputs, y):
        y.retain_grad()
        seen.append((inputs[0], y))

    with ours[0][place].register_forward_hook(hook), theirs[0][place].register_forward_hook(hook):
        for _ in range(MAX_COMPILES + 1):
            assert_alike(ours, theirs)
        assert_close((seen[-2], seen[-2][1].grad), (seen[-1], seen[-1][1].grad), check_stride=True)
        assert operations(ours) == whole + middle + whole
        assert "hooks" in str(solvent.report(ours, image()))
    assert operations(ours) == whole * 3


def test_later_hooks_are_seen_by_a_graph_without_gradients():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = _blocks()

        def forward(self, x, differentiates):
            with torch.set_grad_enabled(differentiates):
                return self.layers(x)

    model, seen = solvent.accelerate(Inner()), []
    with torch.no_grad():
        model(image(), False), model(image(), True)
        with model.layers[0][3].register_full_backward_hook(lambda *_: seen.append("backward")):
            y = model(image(), True)
        with model.layers[0][3].register_forward_hook(lambda *_: seen.append("forward"), with_kwargs=True):
            model(image(), False)
    y.backward(torch.ones_like(y))
    assert seen == ["forward", "backward"]


def _helper(model, x):
    y = model.conv(x)
    torch._dynamo.graph_break()
    return model.bn(y).relu()


def test_the_users_own_compiling_is_left_as_it_was():
    graphs = []

    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    before, model = torch._dynamo.config.get_config_copy(), net(lambda m, x: _helper(m, x) + 1)
    for size in range(MAX_COMPILES + 2):  # more models of one class than Dynamo's limit
        assert operations(copy.deepcopy(model), random(3, 4, 6, size + 2)) == ["conv2d", "batch_norm + relu"]
    assert torch._dynamo.config.get_config_copy() == before
    assert gc.isenabled()
    torch.compile(model, backend=backend)(image())
    assert len(graphs) == 3
    assert all(isinstance(each, torch.Tensor) for inputs in graphs for each in inputs)  # so no size is symbolic
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(*pair(net()))


def test_new_sizes_share_one_graph(monkeypatch):
    (ours, theirs), graphs, make = pair(net()), [], CapturedGraph.__init__
    monkeypatch.setattr(CapturedGraph, "__init__", lambda self, graph: graphs.append(graph) or make(self, graph))
    for batch, height, width in ((3, 6, 8), (5, 10, 12), (2, 14, 10), (7, 8, 16)):
        assert_alike(ours, theirs, random(batch, 4, height, width))
    assert len(graphs) == 2
    assert operations(ours, random(6, 4, 12, 14)) == FUSION_CASES["block"][1]


def test_a_long_wait_shows_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda answer=is_terminal: answer
        solvent.accelerate(net())(image())
        assert ("Solvent is capturing Net" in stream.getvalue()) == is_terminal


def _without_autocast(self, x):
    y = self.other(self.conv(x))
    with torch.autocast(x.device.type, enabled=False):
        return y.float().softmax(-1)


def _indexes_without_gradient(self, x):
    with torch.no_grad(), torch.autocast(x.device.type):
        return self.conv(x).index_select(1, self.index)


def test_an_exception_leaves_the_with_blocks_of_a_graph():
    ours = solvent.accelerate(net(_without_autocast).float())
    with torch.autocast(DEVICE.torch_device.type):
        y = checkpoint(ours, image(torch.float32), use_reentrant=False)  # whose second run ends by an exception
    with torch.autograd.set_multithreading_enabled(False):
        y.square().sum().backward()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)

    ours = solvent.accelerate(net(_indexes_without_gradient).cpu())
    ours.index = torch.tensor([9])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        ours(image().cpu())
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def _counts_and_fails(self, x):
    y = self.conv(x)
    self.scale += 1
    torch._dynamo.graph_break()
    return self.other(y) + torch.linalg.cholesky(-torch.eye(6).to(x))


def test_a_change_before_a_graph_break_survives_a_later_error():
    for model in pair(net(_counts_and_fails)):
        with pytest.raises(RuntimeError, match="positive-definite"):
            model(image())
        assert model.scale == 2.5


def _falls_back(self, x):
    y = self.bn(self.conv(x)).relu()
    try:
        return y + torch.linalg.cholesky(-torch.eye(6).to(x))
    except RuntimeError:
        return y * 2


def _suppresses(self, x):
    y = self.conv(x)
    with contextlib.suppress(RuntimeError):
        y = y + torch.linalg.cholesky(-torch.eye(6).to(x))
    return y


@functools.cache
def _noise():
    return torch.randn(6).to(image())


def _with_generator(self, x):
    return self.conv(x) * self.generator.random()


def _encodes(self, x):
    return self.encoder(self.conv(x).flatten(2), src_key_padding_mask=torch.arange(4).expand(3, 4).to(x.device) > 2)


@pytest.mark.parametrize(
    "question",
    [lambda x: x.is_leaf, lambda x: x.grad_fn is None, lambda x: x.retains_grad, lambda x: x._base is None],
)
def test_each_tensor_is_asked_how_it_was_made(question):
    ours, theirs = pair(net(lambda m, x: m.conv(x) * (2 if question(x) else 3)))
    leaf = image().requires_grad_()
    kept = leaf * 1
    kept.retain_grad()
    for x in (leaf, leaf * 1, kept, leaf.view(leaf.shape), leaf):
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "forward", [_falls_back, _suppresses, lambda m, x: m.conv(x) + _noise(), _with_generator, _encodes]
)
def test_what_dynamo_would_change_runs_as_written(forward):
    model = net(forward)
    model.generator = python_random.Random(3)
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(36, 2, 8, batch_first=True), 1).to(image())
    ours, theirs = (each.eval() for each in pair(model))
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(image()), theirs(image()))


@pytest.mark.parametrize("way", ["function", "wrapped", "in_place"])
def test_a_part_that_the_user_has_compiled_keeps_its_backend(way):
    if way != "wrapped" and torch.__version__ < "2.12":
        pytest.skip("this Dynamo unwraps a compiled attribute before anything can object")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    ours, theirs = (net(lambda m, x: m.part(m.bn(m.conv(x)).relu())) for _ in range(2))
    ours.part, theirs.part = nn.Sequential(nn.Softsign()), nn.Sequential(nn.Softsign())
    if way == "in_place":
        ours.part = type("Part", (nn.Module,), {"forward": lambda _, x: F.softsign(x)})()
        ours.part.compile(backend=backend)
    else:
        del ours.part
        ours.part = torch.compile(theirs.part if way == "wrapped" else lambda x: F.softsign(x), backend=backend)
    assert_close(solvent.accelerate(ours)(image()), theirs(image()))
    assert len(graphs) == 1


def test_a_replaced_method_is_seen():
    ours, theirs = pair(net(lambda m, x: m.helper(m.conv(x))))
    for helper in (lambda _, y: y + 1, lambda _, y: y * 2):
        type(ours).helper = helper
        assert_alike(ours, theirs)


@pytest.mark.usefixtures("everywhere")
def test_a_checkpoints_second_run_gets_the_graph_of_its_first():
    def gradient(model):
        xs = [random(2, 4, length, grad=True) for length in (16, 200000)]
        sum(checkpoint(model, x, use_reentrant=False).square().sum() for x in xs).backward()
        return xs[0].grad

    layers = (layer for _ in range(2) for layer in (nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()))
    assert_close(*map(gradient, pair(nn.Sequential(*layers).to(image()))))


def test_graphs_go_with_their_model_and_leave_no_weak_references():
    def count():
        gc.collect()
        return sum(isinstance(each, CapturedGraph) for each in gc.get_objects())

    before, ours = count(), solvent.accelerate(net(_prints))
    ours(image())
    torch.utils.swap_tensors(ours.conv.weight, nn.Parameter(torch.zeros_like(ours.conv.weight)))
    assert count() == before + 2
    del ours
    assert count() == before


def test_the_report_counts_a_convolution_that_runs_as_written():
    class Careful(nn.Conv2d):
        def forward(self, x):
            try:
                return super().forward(x)
            except RuntimeError:
                return x

    found = solvent.report(nn.Sequential(Careful(4, 4, 1), nn.Conv2d(4, 4, 1)).to(image()), image())
    assert found.summary[:2] == (2, 1)
    assert found.layers[0] == ("0", "conv2d", "PyTorch", "it runs as written")
