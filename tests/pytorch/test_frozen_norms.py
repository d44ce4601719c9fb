"""A frozen batch norm fuses however it is written, and training passes through it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.small_models import assert_alike, image, net, operations, outcome, pair
from torch.testing import assert_close

import solvent


def _torchvision(m, x):
    w, b, var, mean = (each.reshape(1, -1, 1, 1) for each in (m.gain, m.shift, m.var, m.mean))
    scale = w * (var + 1e-5).rsqrt()
    return x * scale + (b - mean * scale)


def _detectron(m, x):
    scale = m.gain * (m.var + 1e-5).rsqrt()
    bias = m.shift - m.mean * scale
    return x * scale.reshape(1, -1, 1, 1).to(x.dtype) + bias.reshape(1, -1, 1, 1).to(x.dtype)


def _textbook(m, x):
    mean, var, gain, shift = (each[:, None, None] for each in (m.mean, m.var, m.gain, m.shift))
    return gain * ((x - mean) / torch.sqrt(var + 1e-3)) + shift


def _another_formula(m, x):
    scale = m.gain * (m.var + 1e-5).rsqrt()
    return x * scale.view(-1, 1, 1) + (m.shift - m.mean * (m.var * (m.gain.abs() + 1e-5).rsqrt())).view(-1, 1, 1)


def _changed_meanwhile(m, x):
    scale = m.gain * (m.var + 1e-5).rsqrt()
    m.var.add_(1)
    return x * scale.view(-1, 1, 1) + (m.shift - m.mean * scale).view(-1, 1, 1)


SPELLINGS = {
    "torchvision": _torchvision,
    "detectron": _detectron,
    "textbook": _textbook,
    "another formula": _another_formula,
    "changed meanwhile": _changed_meanwhile,
    "function": lambda m, x: F.batch_norm(x, m.mean, m.var, m.gain, m.shift),
    "layer scale": lambda m, x: x.mul_(m.bn.weight.view(1, -1, 1, 1)),
}


def model_of(forward):
    model = net(forward)
    for seed, name in enumerate(("gain", "shift", "mean", "var")):
        vector = random(4, dtype=torch.float64, seed=seed)
        model.register_buffer(name, vector.abs() + 0.5 if name == "var" else vector)
    return model


def block(norm):
    def forward(m, x):
        y = norm(m, m.conv(x)).relu_()
        z = norm(m, m.other(y))
        z += y
        return F.max_pool2d(z.relu_(), 2)

    return model_of(forward)


@pytest.mark.parametrize("norm", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_fuses_and_trains(norm):
    ours, theirs = pair(block(norm))
    assert_alike(ours, theirs)
    with torch.no_grad():
        assert_close(ours(image()), theirs(image()))
        fused = [each for each in operations(ours) if "conv2d" in each]
    assert fused == ["conv2d + batch_norm + relu", "conv2d + batch_norm + add + relu"]


def test_the_formula_leaves_no_arithmetic_and_no_norm_to_the_backward_pass():
    model = solvent.accelerate(block(_torchvision))
    report = solvent.report(model, image())
    assert [layer.operation for layer in report.layers] == ["conv2d + relu", "conv2d + add + relu", "max_pool2d"]
    assert not report.summary.with_pytorch


@pytest.mark.parametrize("dimension", [0, 2, 3])
def test_a_factor_along_another_dimension_is_no_norm(dimension):
    shape = [4 if each == dimension else 1 for each in range(4)]
    ours, theirs = pair(model_of(lambda m, x: m.conv(x) * m.gain.view(shape) + m.shift.view(shape)))
    assert_alike(ours, theirs, random(4, 4, 4, 4, dtype=torch.float64))


def test_buffers_may_change_before_the_backward_pass():
    """DDP broadcasts them at each forward pass, and the arithmetic saves none of them."""

    def step(model):
        loss = model(image()).square().sum()
        model.var.add_(1)
        return torch.autograd.grad(loss, [model.conv.weight, model.conv.bias, model.other.weight])

    assert_close(*map(step, pair(block(_torchvision))))


def _backbone(m, x):
    first = _torchvision(m, m.conv(x)).relu_()
    second = _torchvision(m, m.other(first))
    second += _torchvision(m, m.conv(first))
    pooled = F.max_pool2d(second.relu_(), 2)
    return first, m.other(pooled), pooled.cumsum(1)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("how", ["accelerate", "backend"])
@pytest.mark.parametrize("trains", [False, True])
def test_under_autocast_results_keep_their_types_and_accuracy(how, trains, graphs):
    def step(model, x):
        with torch.set_grad_enabled(trains), torch.autocast(DEVICE.torch_device.type, torch.float16):
            results = model(x)
        loss = sum(each.double().square().mean() for each in results)
        return *results, *(
            torch.autograd.grad(loss, [results[0], model.conv.weight][how == "backend" :]) if trains else ()
        )

    torch.compiler.reset()
    exact, theirs = model_of(_backbone), model_of(_backbone).float()
    ours = copy.deepcopy(theirs)
    ours = solvent.accelerate(ours) if how == "accelerate" else torch.compile(ours, backend="solvent")
    x = image().float()
    for found, expected, reference in zip(step(ours, x), step(theirs, x), step(exact, x.double()), strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert (found - reference).norm() <= 2 * (expected - reference).norm()


@torch.no_grad()
def test_under_autocast_the_sum_and_the_activation_still_fuse():
    model = solvent.accelerate(block(_torchvision).float())
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert operations(model, image().float())[1] == "conv2d + batch_norm + add + relu"


def test_a_promoted_value_that_is_changed_through_a_view_stays_one_tensor():
    def forward(m, x):
        y = _torchvision(m, m.conv(x))
        y.view(-1).zero_()
        return m.other(y).float() + y.relu()

    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert not outcome(solvent.accelerate(model_of(forward).float()), image().float())[0].any()


def test_a_formula_under_no_grad_gives_its_parameters_no_gradient():
    def forward(m, x):
        with torch.no_grad():
            scale = m.bn.weight * (m.var + 1e-5).rsqrt()
            shift = m.bn.bias - m.mean * scale
        return m.conv(x) * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)

    assert_alike(*pair(model_of(forward)))


def test_an_eps_of_zero_is_the_formula_too():
    def norm(m, x):
        scale = m.gain * (m.var + 0.0).rsqrt()
        return x * scale.view(-1, 1, 1) + (m.shift - m.mean * scale).view(-1, 1, 1)

    ours, theirs = pair(block(norm))
    assert_alike(ours, theirs)
    with torch.no_grad():
        assert_close(ours(image()), theirs(image()))
        assert not solvent.report(ours, image()).summary.with_pytorch


def test_buffers_may_change_behind_a_transposed_convolution():
    def step(model):
        loss = model(image()).square().sum()
        model.var.add_(1)
        return torch.autograd.grad(loss, model.conv.weight)

    assert_close(*map(step, pair(model_of(lambda m, x: _torchvision(m, F.conv_transpose2d(x, m.conv.weight))))))


# A forward pass, the size of its input, and that of the norm's gain.
EXTREMES = {
    "tiny scaled weights": (lambda m, x: SPELLINGS["function"](m, m.other(x)), 1e3, 1e-6),
    "huge scaled weights": (lambda m, x: SPELLINGS["function"](m, m.other(x)), 1e-3, 1e6),
    "huge result": (lambda m, x: _torchvision(m, m.other(x)).relu(), 1, 1e6),
    "tiny result": (lambda m, x: _torchvision(m, m.other(x)), 1, 1e-9),
    "huge terms": (lambda m, x: m.conv(_torchvision(m, m.other(x)) + _torchvision(m, m.other(x * -0.99))), 1, 1e5),
    "between layers": (lambda m, x: m.conv(_torchvision(m, m.other(x)).relu()), 1e3, 1e-6),
}


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(("forward", "size", "gain"), EXTREMES.values(), ids=EXTREMES)
def test_fp16_has_pytorchs_range(forward, size, gain):
    def step(model, x):
        with torch.autocast(DEVICE.torch_device.type, torch.float16):
            y = model(x)
        return y, *torch.autograd.grad(y, model.other.weight, torch.full_like(y, min(1, 1 / gain)))

    exact, x = model_of(forward), image() * size
    exact.gain *= gain
    exact.shift.zero_(), exact.mean.zero_()
    ours, theirs = pair(copy.deepcopy(exact).float())
    for found, expected, truth in zip(step(ours, x.float()), step(theirs, x.float()), step(exact, x), strict=True):
        assert (found - truth).norm() <= 2 * (expected - truth).norm() < torch.inf


@torch.no_grad()
def test_fp16_still_fuses_between_layers():
    model = solvent.accelerate(model_of(EXTREMES["between layers"][0]).float())
    with torch.autocast(DEVICE.torch_device.type, torch.float16):
        assert operations(model, image().float()) == ["conv2d + batch_norm + relu", "conv2d"]


@torch.no_grad()
def test_a_promoted_norm_of_an_exact_input_is_not_rounded():
    ours, theirs = pair(model_of(_torchvision).float())
    assert_close(ours(image(torch.bfloat16)), theirs(image(torch.bfloat16)))


@torch.no_grad()
def test_a_promoted_sigmoid_does_not_reach_one():
    model = model_of(lambda m, x: _torchvision(m, m.conv(x * 0)).sigmoid()).float()
    model.shift.fill_(10)
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert solvent.accelerate(model)(image().float()).max() < 1
