"""Only what is safe is traced and fused, and every later change is seen."""

import random as python_random

import pytest
import torch
import torch.nn.functional as F
from small_models import CHAINS, SETTINGS, assert_alike, image, net, operations, pair
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import solvent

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


@pytest.mark.parametrize("name", CHAINS)
def test_only_safe_chains_are_fused_and_nothing_tells(name):
    forward, expected = CHAINS[name]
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


UNTRACEABLE = {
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


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_runs_as_written_with_its_layers_routed(name):
    ours, theirs = pair(net(UNTRACEABLE[name]))
    for _ in range(3):
        assert_alike(ours, theirs)
    report = solvent.report(ours, image())
    assert list(report.untraced) == [""]
    assert report.layers[-1].runs_on.startswith("conv.")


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
    assert not any(program.refusal for programs in model.forward._programs.values() for program in programs)


def test_a_slice_of_a_sequence_is_fused():
    model = net(lambda m, x: m.layers[1:](m.layers[0](x)))
    model.layers = nn.Sequential(model.conv, model.bn, model.relu)
    assert operations(model) == ["conv2d + batch_norm + relu"]
    assert_alike(*pair(model))


def test_a_cumulative_average_is_fused_too():
    (model := net()).bn.momentum = None
    assert operations(solvent.accelerate(model)) == CHAINS["block"][1]


def test_a_hook_costs_fusion_only_while_it_is_there():
    ours, seen = solvent.accelerate(net()), []
    with ours.bn.register_forward_hook(lambda _, __, y: seen.append(y.clone())):
        ours(image())
        assert "bn, which has hooks" in str(solvent.report(ours, image()))
    assert seen[0].min() < 0
    assert operations(ours) == CHAINS["block"][1]
