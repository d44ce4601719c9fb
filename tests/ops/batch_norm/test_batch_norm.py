"""Batch norm's functions behave as PyTorch's do."""

import pytest
import torch
import torch.nn.functional as F
from support.batch_norm import assert_near, parameters, step, widened
from support.helpers import DEVICE, random
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import solvent
from solvent import functional as S
from solvent.activations.spec import NAMES
from solvent.core.db import shipped

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "identity": lambda z: z,
    "power:2:0.1:2": lambda z: (2 + 0.1 * z) ** 2,
    "elu:0.5": lambda z: F.elu(z, 0.5),
    "leaky_relu:0.2": lambda z: F.leaky_relu(z, 0.2),
    "clamp:-1:0.3": lambda z: F.hardtanh(z, -1, 0.3),
}


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype", "parameter_type"),
    [
        ((9, 5), torch.float32, torch.float32),
        ((4, 3, 10), torch.float64, torch.float64),
        ((3, 8, 4, 6), torch.float16, torch.float32),
        ((3, 4, 2, 3, 4), torch.bfloat16, torch.bfloat16),
    ],
)
def test_results_gradients_and_running_statistics(shape, dtype, parameter_type, training):
    given = [random(*shape, dtype=dtype, grad=True), *parameters(shape[1], parameter_type)]
    expected = step(F.batch_norm, *widened(given), training=training, momentum=0.3)
    actual = step(S.batch_norm, *given, training=training, momentum=0.3)
    assert [t.dtype for t in actual] == [dtype, dtype, *[parameter_type] * 4]
    assert_near(actual, expected)


@pytest.mark.parametrize("absent", [(0, 1), (2,), (3,), (0, 1, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vendor", [False, True])
def test_each_parameter_is_optional(absent, dtype, vendor):
    given = [
        random(4, 3, 5, dtype=dtype, grad=True),
        *(None if i in absent else t for i, t in enumerate(parameters(3))),
    ]
    expected = step(F.batch_norm, *widened(given), training=True)
    with solvent.options(vendor=vendor):
        actual = step(S.batch_norm, *given, training=True)
    if vendor and DEVICE.is_gpu and not shipped.covers(DEVICE) and dtype == torch.bfloat16:
        # PyTorch's GPU kernel rounds each term of its sums to bf16, so its gradients are compared with its own.
        x, _, _, weight, bias = given
        _, *saved = S.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
        scale = torch.ones_like(saved[0]) if weight is None else weight
        dy, mask = random(*x.shape, dtype=dtype, seed=9), [True, weight is not None, bias is not None]
        own = torch.ops.aten.native_batch_norm_backward(dy, x, scale, None, None, *saved, True, 1e-5, mask)
        expected[1 : 1 + sum(mask)] = [t.double() for t, needed in zip(own, mask, strict=True) if needed]
    assert_near(actual, expected)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("training", "adds"), [(True, True), (False, False)])
def test_fused_forms(activation, training, adds):
    given = [random(3, 2, 4, 4, dtype=torch.float32, grad=True), *parameters(2)]
    residual = (3 * random(3, 2, 4, 4, dtype=torch.float32, seed=1)).requires_grad_() if adds else None

    def unfused(*tensors, residual):
        return ACTIVATIONS[activation](F.batch_norm(*tensors, training) + (0 if residual is None else residual))

    expected = step(unfused, *widened(given), residual=widened([residual])[0])
    assert_near(
        step(S.batch_norm_activation, *given, training=training, activation=activation, residual=residual), expected
    )


def test_every_activation_is_tested():
    assert {str(name).partition(":")[0] for name in ACTIVATIONS} >= set(NAMES)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("activation", "adds"), [(None, False), (None, True), ("relu", True), ("silu", True), ("gelu", False)]
)
def test_first_second_and_forward_derivatives(activation, adds, training):
    mean, var, weight, bias = parameters(2, torch.float64)

    def function(x, weight, bias, residual=None):
        statistics = mean.clone(), var.clone()
        return S.batch_norm_activation(x, *statistics, weight, bias, training, activation=activation, residual=residual)

    inputs = [random(3, 2, 2, grad=True), weight, bias, *[random(3, 2, 2, grad=True, seed=1)] * adds]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("wanted", range(4))
def test_only_one_gradient_is_needed(wanted):
    given = [random(4, 3, 5), *(t.detach() for t in parameters(3, torch.float64)), random(4, 3, 5, seed=1)]
    given[(0, 3, 4, 5)[wanted]].requires_grad_()
    *wide, residual = widened(given)
    expected = step(lambda *t, residual: (F.batch_norm(*t, True) + residual).relu(), *wide, residual=residual)
    assert_near(step(S.batch_norm_activation, *given[:5], training=True, residual=given[5]), expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, 1:, ::2],
        lambda x: x.transpose(2, 3),
        lambda x: x[0].permute(2, 0, 1).unsqueeze(0),
        lambda x: x[:1].expand(x.shape),
        lambda x: x.unsqueeze(2).repeat(1, 1, 2, 1, 1).contiguous(memory_format=torch.channels_last_3d),
        lambda x: x[..., 0].mT.contiguous().mT,
        lambda x: torch._neg_view(x),
    ],
)
def test_views_and_memory_format(view):
    x = view(random(3, 4, 6, 5))
    ours, theirs = (f(x, None, None, training=True) for f in (S.batch_norm, F.batch_norm))
    assert_close(ours, theirs)
    assert ours.stride() == F.batch_norm(x.cpu(), None, None, training=True).stride() or x.is_cuda


def test_parameters_may_be_slices_of_one_buffer():
    buffer, x = random(17, dtype=torch.float32).abs(), random(4, 4, 3, dtype=torch.float32)
    wide, wide_x = widened([buffer, x])  # cuDNN would update a copy of the strided variance
    ours, theirs = (
        f(t, b[1:5], b[5:13:2], b[13:], b[:1].expand(4), True)
        for f, t, b in ((S.batch_norm, x, buffer), (F.batch_norm, wide_x, wide))
    )
    assert_near([ours, buffer], [theirs, wide])


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_leaves_running_statistics_alone(training):
    y, dx, dweight, dbias, *running = step(
        S.batch_norm, random(0, 5, 9, grad=True), *parameters(5, torch.float64), training=training
    )
    assert (y.shape, dx.shape, dweight.tolist(), dbias.tolist()) == ((0, 5, 9), (0, 5, 9), [0] * 5, [0] * 5)
    assert_close(running, parameters(5, torch.float64)[:2], rtol=0, atol=0)


@pytest.mark.usefixtures("each_path")
def test_nan_stays_in_its_channel_and_passes_through_relu():
    x = random(4, 3, 5, dtype=torch.float32)
    x[1, 1, 1] = torch.nan
    assert S.batch_norm_activation(x, None, None, training=True).isnan().sum((0, 2)).tolist() == [0, 20, 0]


@pytest.mark.parametrize("setting", [{"find_mode": "normal"}, {"find_enforce": "search"}])
def test_a_search_leaves_the_running_statistics_to_the_call(setting):
    given = [random(4, 3, 5, dtype=torch.float32, grad=True), *parameters(3)]
    expected = step(F.batch_norm, *widened(given), training=True)
    with solvent.options(solvers={"batch_norm.direct": False}, **setting):
        y = S.batch_norm(*given, training=True)
    assert_near([y, *given[1:3]], [expected[0], *expected[-2:]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["passes", "vendor"])
def test_an_update_of_running_statistics_is_not_autograds_concern(dtype, family):
    x, running = random(4, 3, 5, dtype=dtype, grad=True), parameters(3, dtype)[:2]
    with torch.inference_mode():
        served = parameters(3, dtype)[:2]
    with solvent.options(solvers={"batch_norm": False, f"batch_norm.{family}": True}):
        (S.batch_norm(x, *running) + S.batch_norm(x, *running, training=True)).sum().backward()
        S.batch_norm(x.detach(), *served, training=True)
    assert x.grad.isfinite().all()
    assert_close(served, running)


@pytest.mark.usefixtures("kernels")
def test_saved_tensors_may_come_back_with_other_strides():
    given = [random(4, 3, 5, dtype=torch.float32, grad=True), *parameters(3)]
    expected = step(F.batch_norm, *widened(given), training=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1), lambda t: t[..., 0]):
        assert_near(step(S.batch_norm, *given, training=True), expected)


def test_a_residual_may_broadcast_and_promote():
    x, residual = random(4, 3, 5, dtype=torch.bfloat16), random(3, 1, dtype=torch.float32)
    expected = (S.batch_norm(x, None, None, training=True) + residual).relu()
    assert_close(S.batch_norm_activation(x, None, None, training=True, residual=residual), expected)


def test_a_new_momentum_or_eps_needs_no_new_choice(monkeypatch):
    x, ours, theirs = random(4, 3, 5), parameters(3, torch.float64), parameters(3, torch.float64)
    for calls in range(1, 4):
        arguments = True, 1 / calls, 0.1 * calls
        assert_close(S.batch_norm(x * calls, *ours, *arguments), F.batch_norm(x * calls, *theirs, *arguments))
        monkeypatch.setattr("solvent.framework.dispatch.select", None)
    assert_close(ours, theirs)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mask", [[True, True, True], [True, False, False], [False, False, True]])
def test_the_native_operators(training, mask):
    x, dy, (mean, var, weight, bias) = random(4, 3, 5), random(4, 3, 5, seed=1), parameters(3, torch.float64)

    def both_passes(operators):
        running = mean.clone(), var.clone()
        y, *saved = operators.native_batch_norm(x, weight, bias, *running, training, 0.2, 1e-3)
        return y, saved, operators.native_batch_norm_backward(dy, x, weight, *running, *saved, training, 1e-3, mask)

    with torch.no_grad():
        expected = both_passes(torch.ops.aten)
        assert_close(both_passes(S), expected)
        if training:
            assert_close(
                S.native_batch_norm_backward(dy, x, weight, None, None, None, None, True, 1e-3, mask), expected[2]
            )
    assert_close(both_passes(S), expected)


def test_immediate_mode_takes_eps_and_momentum_after_the_tensors():
    solution = solvent.solutions("batch_norm fwd fp32 x=4x3x5 running=fp32")[0]
    given = [random(4, 3, 5, dtype=torch.float32), *parameters(3)[:2]]
    wide = widened(given)
    assert_near([solution(*given, 0.1, 0.5), *given[1:]], [F.batch_norm(*wide, None, None, True, 0.5, 0.1), *wide[1:]])
    with pytest.raises(TypeError, match="eps, momentum"):
        solution(*given)


def test_subclasses_meta_tensors_and_torch_compile():
    class Tagged(torch.Tensor):
        pass

    def function(x):
        return S.batch_norm(x, None, None, training=True)

    x = random(4, 3, 5)
    assert type(function(x.as_subclass(Tagged))) is Tagged
    assert function(x.to("meta")).shape == x.shape
    assert_close(torch.compile(function, fullgraph=True, backend="eager")(x), function(x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.ones(3)}, ValueError, "at least 2 dimensions"),
        ({"input": torch.ones(1, 3)}, ValueError, "more than 1 value per channel"),
        ({"input": torch.ones(2, 3, dtype=torch.int32)}, RuntimeError, "input has type"),
        ({"input": None}, TypeError, "input must be a tensor"),
        ({"weight": torch.ones(4)}, RuntimeError, "weight should contain 3 elements not 4"),
        ({"bias": torch.ones(3).double()}, RuntimeError, "bias has type"),
        ({"bias": torch.ones(3, device="meta")}, RuntimeError, "bias device"),
        ({"running_var": None}, ValueError, "both be None"),
        ({"running_mean": None, "running_var": None, "training": False}, RuntimeError, "evaluation mode"),
        ({"running_mean": torch.ones(3, requires_grad=True)}, RuntimeError, "not differentiable"),
        ({"residual": torch.ones(3, 3)}, ValueError, "residual must have"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"momentum": None}, TypeError, "momentum"),
        ({"activation": "rulu"}, ValueError, "'relu'"),
        ({"activation": "elu:1:2"}, ValueError, "takes 1"),
        ({"activation": F.relu}, TypeError, "activation"),
    ],
)
def test_an_illegal_call_names_the_argument(changes, error, message):
    legal = {"input": torch.ones(2, 3), "running_mean": torch.ones(3), "running_var": torch.ones(3), "training": True}
    with pytest.raises(error, match=message):
        S.batch_norm_activation(**legal | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_training_step_replays_in_a_graph_and_needs_no_more_memory_than_eager(memory_format):
    x, residual = (
        random(32, 64, 28, 28, dtype=torch.float16, seed=seed).to(memory_format=memory_format).requires_grad_()
        for seed in range(2)
    )
    given, gradient = parameters(64), torch.ones_like(x)

    def run(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = torch.autograd.grad(function(), (x, residual, *given[2:]), gradient)
        return found, torch.cuda.max_memory_allocated() - before

    def fused():
        return S.batch_norm_activation(x, *given, True, residual=residual)

    run(fused)  # the first call checks its kernels, on tensors of its own
    expected, peak = run(fused)
    assert peak <= run(lambda: F.batch_norm(x, *given, True).add_(residual).relu_())[1] + 2**20
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = torch.autograd.grad(fused(), (x, residual, *given[2:]), gradient)
    graph.replay()
    assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_launches_that_overlap_wait_for_what_they_read(memory_format):
    x = random(64, 64, 28, 28, dtype=torch.float16).to(memory_format=memory_format)

    def chain(overlaps):
        y, given = x, [t.detach() for t in parameters(64)]
        torch.cuda._sleep(50_000_000)  # the calls queue up behind it, and then follow each other closely
        for i in range(60):  # each takes over the memory that an earlier one freed
            y = S.batch_norm_activation(y, *given, i % 3 > 0, activation="tanh", residual=x)
            if not overlaps:
                torch.cuda.synchronize()
        return y, *given[:2]

    expected = chain(overlaps=False)
    assert_close(chain(overlaps=True), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("each_path")
def test_a_frozen_calls_gradient_ignores_a_later_update_of_the_statistics():
    x, mean, var = random(4, 3, 5, grad=True), random(3), random(3).exp()
    expected = torch.autograd.grad(F.batch_norm(x, mean, var).relu().square().sum(), x)
    y = solvent.functional.batch_norm_activation(x, mean, var)
    solvent.functional.batch_norm(x.detach() + 5, mean, var, training=True, momentum=1.0)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x), expected)
