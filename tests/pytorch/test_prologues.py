"""A convolution applies the norm, activation, gate or edge padding before it as it loads its input."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import H100, random
from support.small_models import assert_alike, image, net, operations, outcome, pair
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.prologue import SourceChanges, pays
from solvent.pytorch.passes import fused_ops
from solvent.pytorch.passes.patterns import prologue
from solvent.runtime import device, language


@pytest.fixture(autouse=True)
def everywhere(monkeypatch, kernels):
    monkeypatch.setattr(prologue, "pays", lambda *_: True)


@pytest.fixture
def strict(monkeypatch):
    """No call may fall back to its separate operators."""
    monkeypatch.setattr(fused_ops, "note_refusal", lambda error: pytest.fail(str(error)))


def _preactivated(m, x):
    return x + m.other(F.relu(m.bn2(m.conv(m.relu(m.bn(x))))))


def _vocoder(m, x):
    x, weight = x.flatten(2), m.conv.weight[:, :, 0]
    return x + F.conv1d(F.leaky_relu(x, 0.1), weight, m.conv.bias, padding=3, dilation=3)


def _changed_in_between(m, x):
    y = F.silu(z := x * 2)
    z += 1
    return m.conv(y) * z


def _reflected(m, x):
    return F.conv2d(F.pad(F.instance_norm(x).relu(), (1, 1, 2, 0), "reflect"), m.conv.weight, stride=2)


CASES = {
    "vocoder": (_vocoder, ["leaky_relu:0.1 + conv1d + add"]),
    "transposed": (
        lambda m, x: F.conv_transpose2d(x.sigmoid(), m.conv.weight, stride=2),
        ["sigmoid + conv_transpose2d"],
    ),
    "group norm": (
        lambda m, x: m.conv(F.silu(m.gn(x))) + x[:, :, :1, :1],
        ["group_norm + silu + conv2d + add"],
    ),
    "swish": (lambda m, x: m.conv((y := m.gn(x)).sigmoid() * y), ["group_norm + silu + conv2d"]),
    "no swish": (lambda m, x: m.conv((y := x.sigmoid()) * x) * y, ["conv2d"]),
    "norm alone": (lambda m, x: m.conv(m.gn(x)).relu(), ["group_norm + conv2d + relu"]),
    "batch norm": (_preactivated, ["batch_norm + relu + conv2d + batch_norm + relu", "conv2d + add"]),
    "gate": (lambda m, x: m.bn(m.other(x[:, :, 2:3, :1] * x)), ["mul + conv2d + batch_norm"]),
    "gated activation": (lambda m, x: m.other(x.relu() * x[:, :, :1, :1]), ["mul + conv2d"]),
    "zero padding": (lambda m, x: m.conv(F.pad(m.gn(x), (2, 0))), ["group_norm + pad + conv2d"]),
    "reflected": (_reflected, ["instance_norm + relu + pad + conv2d"]),
    "replicated": (
        lambda m, x: F.conv3d(F.pad(x[:, :, None], (1, 1, 1, 1, 2, 0), "replicate"), m.conv.weight[..., None]),
        ["pad + conv3d"],
    ),
    "padded by nothing": (lambda m, x: m.other(F.pad(x.relu(), (0, 0, 0, 0), "replicate")), ["relu + pad + conv2d"]),
    "padded twice": (lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), "reflect")), ["conv2d"]),
    "zeros, then edges": (
        lambda m, x: m.other(F.pad(F.pad(x, (1, 1, 1, 1)), (1, 1, 1, 1), "replicate")),
        ["pad + conv2d"],
    ),
    "channel norm": (lambda m, x: m.conv(F.silu(F.normalize(x, dim=1))), ["channel_norm + silu", "conv2d"]),
    "modulated norm": (
        lambda m, x: m.conv(F.silu(m.gn(x) * x[:, :, :1, :1] + x[:, :, 1:2, :1])),
        ["group_norm + modulate + silu", "conv2d"],
    ),
    "changed in between": (_changed_in_between, ["conv2d"]),
}


def frozen(name):
    model = net(CASES[name][0])
    model.bn.running_mean += 0.5
    model.bn.running_var *= 3
    return model.eval()


@pytest.mark.usefixtures("own_kernels", "strict")
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_what_joins_the_convolution(name):
    ours, theirs = pair(frozen(name))
    assert operations(ours) == CASES[name][1]
    assert_close(ours(image()), theirs(image()), check_stride=True)


@pytest.mark.usefixtures("always", "strict")
@pytest.mark.parametrize("name", ["vocoder", "group norm", "batch norm", "reflected"])
@torch.no_grad()
def test_in_channels_last(name):
    ours, theirs = pair(frozen(name))
    assert_close(ours(image()), theirs(image()), check_stride=True)


def test_training_stores_a_norms_result():
    ours, theirs = pair(frozen("group norm"))
    assert operations(ours) == ["group_norm + silu", "conv2d + add"]
    assert_alike(ours, theirs)


def _rectified_in_place(m, x):
    return m.conv(F.pad(F.leaky_relu(x.flip(0), 0.2, inplace=True), (2, 0))).relu()


def _changed_afterwards(m, x):
    y = m.conv((z := x * 2).relu())
    return y * z.add_(1)


TRAINED = {
    "vocoder": (lambda m, x: _vocoder(m, x.flip(0)), CASES["vocoder"][1]),
    "in place": (_rectified_in_place, ["leaky_relu:0.2 + pad + conv2d + relu"]),
    "scaled": (lambda m, x: (m.conv(x.flip(0).relu()) + x) / 2, ["relu + conv2d + add + div"]),
    "frozen": (
        lambda m, x: F.conv_transpose2d(x.flip(0).relu(), m.conv.weight.detach()),
        ["relu + conv_transpose2d"],
    ),
    "transposed": (lambda m, x: F.conv_transpose2d(x.flip(0).relu(), m.conv.weight), ["conv_transpose2d"]),
    "smooth": (lambda m, x: m.conv(F.silu(x.flip(0))), ["conv2d"]),
    "after a norm's sum": (lambda m, x: m.conv((m.gn(x) + x).relu()), ["group_norm + add + relu", "conv2d"]),
    "changed afterwards": (_changed_afterwards, ["conv2d"]),
}


@pytest.mark.usefixtures("own_kernels", "strict")
@pytest.mark.parametrize("name", TRAINED)
def test_what_joins_in_training(name):
    ours, theirs = pair(net(TRAINED[name][0]))
    assert operations(ours) == TRAINED[name][1]
    assert_alike(ours, theirs)


@pytest.mark.usefixtures("always", "strict")
def test_training_saves_only_the_activations_input():
    ours, theirs = pair(net(TRAINED["vocoder"][0]))
    assert_alike(ours, theirs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours(image().requires_grad_())
    assert [each.numel() for each in saved].count(image().numel()) == 1


@pytest.mark.usefixtures("own_kernels", "strict")
def test_double_backward():
    def penalty_gradients(model):
        leaves = image().requires_grad_(), model.conv.weight, model.conv.bias
        first = torch.autograd.grad(model(leaves[0]).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_close(*map(penalty_gradients, pair(net(_rectified_in_place))))


def test_the_backend_trains_with_dynamic_sizes(graphs):
    torch.compiler.reset()
    theirs = net(TRAINED["vocoder"][0])
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    for sizes in (3, 4, 7, 9), (2, 4, 8, 11):
        x = random(*sizes, dtype=torch.float64)
        (y, _, dx, _, ours_by_name), (*expected, _, by_name) = outcome(ours, x), outcome(theirs, x)
        assert_close((y, dx, *ours_by_name.values()), (*expected[::2], *by_name.values()))
    assert ['"prologue"' in code for code in graphs] == [True, True]


@torch.no_grad()
def test_forward_mode_sees_the_prologue():
    ours, theirs = pair(frozen("vocoder"))
    ours(image())
    with forward_ad.dual_level():
        x = forward_ad.make_dual(image(), image().flip(0))
        assert_close(*(forward_ad.unpack_dual(model(x)) for model in (ours, theirs)))


@pytest.mark.parametrize("name", ["group norm", "batch norm", "reflected"])
@torch.no_grad()
def test_the_backend_with_dynamic_sizes(name, graphs):
    torch.compiler.reset()
    theirs = frozen(name)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True, dynamic=True)
    for sizes in (3, 4, 7, 9), (2, 4, 8, 11):
        x = random(*sizes, dtype=torch.float64)
        assert_close(ours(x), theirs(x))
    (code,) = graphs
    assert '"prologue"' in code


@torch.no_grad()
def test_inductor_keeps_what_it_applies_for_free(graphs):
    def forward(m, x):
        padded = (F.pad(each.relu(), (1, 1, 1, 1), "replicate") for each in (x + x.flip(0), x))
        return [F.conv2d(each, m.conv.weight) for each in padded]

    torch.compiler.reset()
    torch.compile(net(forward), backend="solvent")(image())
    assert [graphs[0].count(word) for word in ("aten.relu", '"prologue"', '"padding_mode"')] == [1, 1, 1]


@pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("x=16x128x32768:cl w=128x128x7:cl padding=3 source_activation=leaky_relu:0.1", True),
        ("x=1x128x512x512:cl w=128x128x3x3:cl padding=1 source_scale=1x128 source_activation=silu", True),
        ("x=1x128x512x512:cl w=128x128x3x3:cl padding=1 stride=2 source_scale=1x128", False),
        ("x=8x256x32x32:cl w=2048x256x1x1 source_activation=gelu", False),
    ],
    ids=["row", "patch", "strided", "once for each of many tiles"],
)
def test_where_a_prologue_pays(layer, expected):
    problem = parse_problem(f"conv fwd fp16 {layer}")
    assert pays(problem, H100, Options()) == expected
    assert not pays(problem, device.target("sm_80"), Options())


@pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
@pytest.mark.parametrize(("channels", "expected"), [(128, True), (1024, False)])
def test_the_weight_gradient_counts_in_training(channels, expected):
    layer = f"x=16x{channels}x8192:cl w={channels}x{channels}x3:cl padding=1 source_activation=relu"
    problem = parse_problem(f"conv fwd fp16 {layer}")
    assert pays(problem, H100, Options())
    assert pays(problem, H100, Options(), with_wgrad=True) == expected


@pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("x=128x256x28x28:cl w=128x256x1x1", True),
        ("x=8x256x28x28:cl w=128x256x1x1", False),
        ("x=128x256x28x28:cl w=2048x256x1x1", False),
        ("x=128x256x28x28:cl w=256x256x3x3:cl padding=1", False),
    ],
    ids=["1x1", "small", "once for each of many tiles", "3x3"],
)
def test_where_a_norm_pays_in_training(layer, expected, shipped):
    problem = parse_problem(f"conv fwd bf16 {layer} source_scale=1x256 source_activation=relu")
    assert pays(problem, H100, Options(), with_wgrad=True) == expected


@pytest.mark.usefixtures("strict")
@torch.no_grad()
def test_autocast_rounds_after_the_prologue():
    """The first norm's input is in fp32, which autocast would round before its mean is taken off."""
    ours, theirs = pair(net(lambda m, x: m.other(F.silu(m.gn(m.conv(m.gn(x + 1000)))))).float())
    with torch.autocast(image().device.type, torch.bfloat16):
        assert operations(ours, image(torch.float32)) == ["group_norm", "conv2d", "group_norm + silu + conv2d"]
        y = ours(image(torch.float32))
    assert_close(y.float(), theirs(image(torch.float32)), rtol=0.03, atol=0.03)


def test_a_recorded_prologue_can_be_differentiated():
    def fused(x, weight, scale):
        source = SourceChanges(scale=scale, activation="silu", padding_mode="reflect")
        return fuse((x, weight, None, None), (1, 1, 1, False, 0, 1), "relu", source=source)

    def plain(x, weight, scale):
        return F.conv2d(F.pad(F.silu(x * scale[..., None, None]), (1, 1, 1, 1), "reflect"), weight).relu()

    tensors = image(), random(5, 4, 3, 3, dtype=torch.float64), random(3, 4, dtype=torch.float64)
    recorded = make_fx(fused, tracing_mode="fake")(*tensors)
    leaves = [each.requires_grad_() for each in tensors]
    assert_close(*(torch.autograd.grad(run(*leaves).square().sum(), leaves) for run in (recorded, plain)))
