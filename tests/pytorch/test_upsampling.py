"""Resampling in graphs: nearest upsampling folded into convolutions, the casts around it, and routing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.small_models import assert_alike, operations, outcome, pair
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import solvent
from solvent.framework import autograd
from solvent.ops.conv.arguments import geometry
from solvent.pytorch.passes.patterns import upsampling
from solvent.runtime.torch_internals.upsampling_autocast import upsampling_under_autocast

FOLDED = ["interpolate + conv2d"]
APART = ["interpolate", "conv2d"]
ENTRIES = {"accelerate": solvent.accelerate, "backend": lambda m: torch.compile(m, backend="solvent", dynamic=True)}


@pytest.fixture
def folds(monkeypatch):
    """Whatever can be folded is, however small, and in any type."""
    monkeypatch.setattr(upsampling, "_pays", lambda *_: True)


class Net(nn.Module):
    def __init__(self, rank=2, kernel_size=3, padding=1, **layer):
        super().__init__()
        self.conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1](4, 6, kernel_size, padding=padding, **layer)
        self.lateral, self.bn, self.up = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(6), nn.Upsample(scale_factor=2)


def net(forward, dtype=torch.float64, **layer):
    torch.manual_seed(0)
    return type("Net", (Net,), {"forward": lambda m, x: forward(m, x * 2)})(**layer).to(DEVICE.torch_device, dtype)


def image(rank=2, dtype=torch.float64, width=5):
    return random(2, 4, *(2, 3, width)[3 - rank :], dtype=dtype)


def resized(**arguments):
    return lambda m, x: m.conv(F.interpolate(x, **arguments))


def _input_changed_afterwards(m, x):
    y = m.conv(m.up(x))
    return y * x.add_(1).mean()


CASES = {
    "module": (lambda m, x: m.conv(m.up(x)), {}, FOLDED),
    "exact": (resized(scale_factor=(3.0, 1.0), mode="nearest-exact"), {"padding": "same"}, FOLDED),
    "size": (resized(size=(12, 10)), {"kernel_size": (5, 1), "padding": (4, 0), "bias": False}, FOLDED),
    "even_filter": (resized(scale_factor=2), {"kernel_size": 2, "padding": 0}, FOLDED),
    "1d": (resized(scale_factor=5), {"rank": 1, "kernel_size": 7, "padding": 3}, ["interpolate + conv1d"]),
    "3d": (resized(scale_factor=(1, 2, 2)), {"rank": 3}, ["interpolate + conv3d"]),
    "epilogue": (lambda m, x: F.relu(m.conv(m.up(x)) + m.bn.bias[:, None, None].expand(2, 6, 6, 10)), {}, None),
    "batch_norm": (lambda m, x: m.bn(m.conv(m.up(x))).relu(), {}, ["interpolate + conv2d + batch_norm + relu"]),
    "two_users": (lambda m, x: m.conv(y := m.up(x))[:, :4] * m.lateral(y), {}, FOLDED * 2),
    "repeats": (
        lambda m, x: m.conv(torch.repeat_interleave(x, 2, -1).repeat_interleave(3, dim=2)),
        {},
        ["repeat_interleave + conv2d"],
    ),
    "no_multiple": (resized(size=(6, 11)), {}, APART),
    "fraction": (resized(scale_factor=2.5), {}, APART),
    "bilinear": (resized(scale_factor=2, mode="bilinear"), {}, APART),
    "stride": (resized(scale_factor=2), {"stride": 2}, APART),
    "dilation": (resized(scale_factor=2), {"dilation": 2}, APART),
    "groups": (resized(scale_factor=2), {"groups": 2}, APART),
    "wide_padding": (resized(scale_factor=2), {"padding": 3}, APART),
    "uneven_padding": (resized(scale_factor=2), {"kernel_size": 2, "padding": "same"}, FOLDED),
    "pad": (lambda m, x: m.conv(F.pad(m.up(x), (0, 1, 1, 1))), {}, ["interpolate + pad + conv2d"]),
    "pad_before_only": (lambda m, x: m.conv(F.pad(m.up(x), (1, 0))), {}, ["interpolate + pad + conv2d"]),
    "input_changed_afterwards": (_input_changed_afterwards, {}, APART),
}


@pytest.mark.usefixtures("folds", "own_kernels")
@pytest.mark.parametrize(("forward", "layer", "expected"), CASES.values(), ids=list(CASES))
def test_what_is_folded(forward, layer, expected):
    ours, theirs = pair(net(forward, **layer))
    x = image(layer.get("rank", 2))
    assert operations(ours, x) == (expected or ["interpolate + conv2d + add + relu"])
    assert_alike(ours, theirs, x)
    assert ours(x).stride() == theirs(x).stride()


@pytest.mark.usefixtures("folds", "always", "each_path")
def test_the_fold_follows_the_weights_in_channels_last():
    ours, theirs = pair(net(CASES["module"][0], torch.float32))
    for _ in range(2):
        assert_close(outcome(ours, image(dtype=torch.float32)), outcome(theirs, image(dtype=torch.float32)), **CLOSE)
        for model in (ours, theirs):
            model.conv.weight.data.mul_(-1.5)
    (layer,) = solvent.report(ours, image(dtype=torch.float32)).layers
    assert "tap_sum" in layer.runs_on


@pytest.mark.usefixtures("folds")
def test_a_video_in_channels_last_keeps_that_layout():
    ours, theirs = pair(net(resized(scale_factor=2), torch.float32, rank=3))
    x = image(3, torch.float32).contiguous(memory_format=torch.channels_last_3d)
    assert_close(ours(x), theirs(x), check_stride=True, **CLOSE)


CLOSE = {"atol": 2e-2, "rtol": 2e-2} if DEVICE.is_gpu else {"atol": 1e-4, "rtol": 1e-4}
"""A GPU computes fp32 convolutions in TF32."""


@pytest.mark.usefixtures("folds")
def test_double_backward():
    def penalty(model):
        x = image().requires_grad_()
        gradients = torch.autograd.grad(model(x).square().sum(), (x, model.conv.weight), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), (x, *model.conv.parameters()))

    assert_close(*map(penalty, pair(net(CASES["module"][0]))))


@pytest.mark.usefixtures("folds", "graphs")
@pytest.mark.parametrize("entry", ENTRIES.values(), ids=list(ENTRIES))
@pytest.mark.parametrize("forward", [CASES["module"][0], resized(size=(6, 10))], ids=["factor", "size"])
def test_other_sizes_which_may_be_no_multiple(entry, forward):
    torch.compiler.reset()
    theirs = net(forward)
    ours = entry(copy.deepcopy(theirs))
    for width in (5, 2, 4):
        assert_close(outcome(ours, image(width=width))[:3], outcome(theirs, image(width=width))[:3])


@pytest.mark.usefixtures("folds")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_pixel_that_is_not_finite_reaches_the_same_results(value):
    x = image()
    x[0, 1, 2, 0] = value
    ours, theirs = (model(x) for model in pair(net(CASES["module"][0])))
    assert_close(ours.nan_to_num(9, 9, 9), theirs.nan_to_num(9, 9, 9))


@pytest.mark.usefixtures("folds", "graphs")
@pytest.mark.parametrize("entry", ENTRIES.values(), ids=list(ENTRIES))
@pytest.mark.parametrize("grad", [False, True])
def test_fp16_taps_that_grow_after_the_capture_do_not_overflow(entry, grad):
    torch.compiler.reset()
    theirs, x = net(CASES["module"][0], torch.float16), image(dtype=torch.float16).abs() / 1000
    ours = entry(copy.deepcopy(theirs))
    with torch.set_grad_enabled(grad):
        assert_close(ours(x), theirs(x), atol=1e-4, rtol=2e-3)
        for model in (ours, theirs):
            model.conv.weight.data.fill_(65000)
        assert_close(ours(x), theirs(x), atol=0, rtol=2e-3)


@torch.no_grad()
@pytest.mark.usefixtures("folds")
@pytest.mark.parametrize(("factor", "expected"), [(1, FOLDED), (1e-4, APART)])
def test_fp16_taps_are_folded_unless_they_would_lose_digits(factor, expected):
    model = net(CASES["module"][0], torch.float16)
    model.conv.weight.mul_(factor)
    assert operations(solvent.accelerate(model), image(dtype=torch.float16)) == expected


def _pyramid(m, x):
    top = m.lateral(x[..., :2])
    return m.conv(m.lateral(x) + F.interpolate(top.float(), x.shape[2:]))


def _skip_connection(m, x):
    small, skip = m.lateral(x).split(2, 1)
    y = F.interpolate(small[..., :2].float(), (3, 4), mode="bilinear")
    return m.conv(torch.cat([skip, F.pad(y, (0, 1))], 1))


NARROWED = {
    "casts": (lambda m, x: m.conv(m.up((y := m.lateral(x)).float()).type_as(y)), 0),
    "autocast": (lambda m, x: m.conv(F.interpolate(m.lateral(x), (4, 7), mode="bicubic")), 0),
    "pyramid": (_pyramid, 0),
    "skip_connection": (_skip_connection, 0),
    "padded_with_a_value": (lambda m, x: m.conv(F.pad(m.up(m.lateral(x).float()), (1, 0), value=0.5)), 1),
    "seen": (lambda m, x: m.conv(y := m.up(m.lateral(x).float()))[:, :4] * y, 1),
}


@pytest.mark.usefixtures("folds")
@pytest.mark.parametrize(("forward", "wide"), NARROWED.values(), ids=list(NARROWED))
def test_resampling_stays_in_16_bits_unless_fp32_can_be_seen(forward, wide, monkeypatch):
    exact, problems = net(forward), []
    ours, theirs = pair(copy.deepcopy(exact).float())
    exact.conv.register_forward_pre_hook(lambda _, given: given[0].double())
    bind = autograd.bind
    monkeypatch.setattr(autograd, "bind", lambda *given: problems.append(str(given[0])) or bind(*given))
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        found, plain = (outcome(model, image(dtype=torch.float32)) for model in (ours, theirs))
    assert problems
    assert len({line for line in problems if line.startswith("resample fwd fp32")}) == wide
    assert found[0].dtype == plain[0].dtype
    with torch.no_grad():
        reference = exact(image())
    assert (found[0] - reference).norm() < 1.5 * (plain[0] - reference).norm()
    assert_close(found[2:], plain[2:], atol=0.15, rtol=0.03)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_a_capture_sees_the_type_that_autocast_gives(mode):
    def result_type():
        x = torch.empty(1, 2, 4, 4, dtype=torch.bfloat16, device="cuda")
        return F.interpolate(x, scale_factor=2, mode=mode).dtype

    torch.set_autocast_enabled("cuda", True)  # the context manager would need a GPU
    try:
        with FakeTensorMode():
            expected = result_type()
            with enable_python_dispatcher():
                before = result_type()
                with upsampling_under_autocast():
                    assert result_type() == expected
                assert result_type() == before
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_result_that_is_returned_has_the_type_that_autocast_gives():
    ours, theirs = pair(net(lambda m, x: (y := m.up(m.lateral(x)), y.to(torch.bfloat16)), torch.float32))
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert_close(ours(image(dtype=torch.float32)), theirs(image(dtype=torch.float32)), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("grad", [False, True])
def test_the_backend_leaves_only_a_forward_pass_that_inductor_can_fuse(grad, graphs):
    torch.compiler.reset()
    x = image().requires_grad_(grad)

    def step(x):
        return F.interpolate(x, (4, 7), mode="bilinear").sin()

    assert_close(torch.compile(step, backend="solvent")(x), step(x))
    assert ("solvent.resample" in graphs[0]) == grad


@pytest.mark.parametrize(
    ("x", "outputs", "expected"),
    [((1, 512, 256, 256), 512, True), ((8, 1280, 16, 16), 1280, True), ((1, 1280, 8, 8), 1280, False)],
)
def test_the_fold_pays_unless_the_weight_outweighs_the_image(x, outputs, expected):
    layer = geometry(x, (outputs, x[1], 3, 3), None, 1, 1, 1, False, 0, 1)
    assert upsampling.saves_time((2, 2), layer, torch.bfloat16) == expected
