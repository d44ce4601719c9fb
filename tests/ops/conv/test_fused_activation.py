"""`convolution_activation` gives what PyTorch's separate operators do, rounded once."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, H100, random, solver
from support.strategies import ACTIVATIONS
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import solvent
from solvent.activations.spec import Activation
from solvent.core.dispatch import selection
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.framework import dispatch
from solvent.functional import convolution_activation
from solvent.runtime import language

needs_triton = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))

PYTORCH = {
    None: lambda z: z,
    "abs": torch.abs,
    "clamp": F.relu6,
    "clamp:-0.3:0.8": lambda z: F.hardtanh(z, -0.3, 0.8),
    "elu": F.elu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "identity": lambda z: z,
    "power:2:0.01:2": lambda z: (2 + 0.01 * z) ** 2,
    "clamp:-inf:1": lambda z: z.clamp(max=1).where(z != 1, 1),
    "elu:0.5": lambda z: F.elu(z, 0.5),
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "leaky_relu:0.2": lambda z: F.leaky_relu(z, 0.2),
    "leaky_relu:-0.5": lambda z: torch.where(z > 0, z, -0.5 * z),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": lambda z: F.softplus(z, threshold=50),
    "tanh": torch.tanh,
    "tanh:0.7:1.7": lambda z: 1.7 * torch.tanh(0.7 * z),
}
LAYERS = [
    ((2, 4, 7), (6, 2, 3), {"stride": 2, "padding": 1, "groups": 2}),
    ((2, 2, 5, 4), (3, 2, 2, 3), {"padding": "same"}),
    ((1, 2, 3, 4, 3), (2, 2, 2, 2, 2), {"stride": [2, 1, 1]}),
    ((2, 2, 4), (2, 3, 2), {"transposed": True, "stride": 3, "output_padding": 2}),
    ((1, 4, 3, 2), (4, 1, 3, 2), {"transposed": True, "stride": 2, "padding": 1, "groups": 2}),
]
each_layer = pytest.mark.parametrize("layer", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def unfused(x, w, bias=None, residual=None, *, activation="relu", alpha=1, beta=1, transposed=False, **arguments):
    z = alpha * getattr(F, f"conv{'_transpose' * transposed}{x.dim() - 2}d")(x, w, **arguments)
    if bias is not None:
        z = z + bias.view(-1, *(1,) * (x.dim() - 2))
    return PYTORCH[activation](z if residual is None else z + beta * residual)


def fused(x, w, bias=None, residual=None, **arguments):
    return convolution_activation(x, w, bias, residual=residual, **arguments)


def tensors_of(layer=LAYERS[0], dtype=torch.float64):
    """Input, weight, bias and residual."""
    x, w = random(*layer[0]), random(*layer[1])
    shape = unfused(x, w, **layer[2]).shape
    return [t.to(dtype).requires_grad_() for t in (x, w, random(shape[1]), random(*shape, seed=1))]


def with_gradients(function, tensors, **arguments):
    y = function(*tensors, **arguments)
    return y, *torch.autograd.grad(y, tensors, random(*y.shape).round().to(y))


def in_float64(tensors):
    return [t.detach().double().cpu().requires_grad_() for t in tensors]


@pytest.fixture(autouse=True)
def strict_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def selections(monkeypatch):
    seen = []
    monkeypatch.setattr(dispatch, "select", lambda *given: seen.append(given[0]) or selection.select(*given))
    return seen


def test_every_activation_is_compared():
    assert set(ACTIVATIONS) <= set(PYTORCH)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("activation", PYTORCH)
def test_activations_and_their_gradients_match_pytorch(activation):
    tensors, arguments = tensors_of(dtype=torch.float32), {"activation": activation, "alpha": 0.3, "beta": -1.1}
    expected = with_gradients(unfused, in_float64(tensors), **arguments, **LAYERS[0][2])
    for ours, theirs in zip(with_gradients(fused, tensors, **arguments, **LAYERS[0][2]), expected, strict=True):
        assert_close(ours.cpu(), theirs.float())


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(("dtype", "vendor"), [(torch.bfloat16, False), (torch.float32, True)])
@pytest.mark.parametrize("count", [2, 3, 4])
@each_layer
def test_layers_and_their_gradients_match_pytorch(layer, count, dtype, vendor):
    tensors = [t.detach().round().requires_grad_() for t in tensors_of(layer, dtype)[:count]]
    arguments = layer[2] | ({"alpha": 0.5, "beta": 2} if count > 2 else {})
    with solvent.options(vendor=vendor):
        actual = with_gradients(fused, tensors, **arguments)
    for ours, theirs in zip(actual, with_gradients(unfused, in_float64(tensors), **arguments), strict=True):
        assert_close(ours.cpu(), theirs.to(dtype))


@pytest.mark.parametrize(
    ("layer", "activation"),
    [*((LAYERS[0], name) for name in PYTORCH), *((layer, name) for layer in LAYERS[1:] for name in ("relu", "silu"))],
)
def test_first_second_and_forward_derivatives(layer, activation):
    def function(*tensors):
        return fused(*tensors, activation=activation, alpha=0.7, beta=-0.4, **layer[2])

    assert gradcheck(function, tensors_of(layer), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, tensors_of(layer), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(wanted, activation):
    tensors = [t.requires_grad_(i == wanted) for i, t in enumerate(tensors_of())]
    ours, theirs = (f(*tensors, activation=activation, alpha=2, **LAYERS[0][2]).sum() for f in (fused, unfused))
    assert_close(*(torch.autograd.grad(total, tensors[wanted]) for total in (ours, theirs)))


def test_a_clamped_value_has_no_gradient_where_its_bound_rounds_inwards():
    x = torch.full((1, 1, 2), 2.0).to(DEVICE.torch_device, torch.bfloat16).requires_grad_()
    y = fused(x, x.new_ones(1, 1, 1), activation="clamp:0:0.7")
    assert y.max().item() < 0.7
    assert not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.usefixtures("each_path")
def test_the_result_is_rounded_once():
    """The sum, 2^17 + 1, is beyond fp16, and so is its product with alpha, whose last digit is all that remains."""
    x, w, residual = (
        torch.tensor(values).view(1, -1, 1).to(DEVICE.torch_device, torch.float16)
        for values in ([512.0, 1.0], [256.0, 1.0], [32768.0])
    )
    assert fused(x, w, None, residual, alpha=0.5, beta=-2).item() == 0.5


@pytest.mark.usefixtures("each_path")
def test_other_factors_need_no_new_choice(selections):
    tensors = tensors_of(dtype=torch.float32)
    for alpha, beta in ((0.5, 2.0), (1.0, 1.0), (-3, 0), (0.0, 1e-3)):
        arguments = {"alpha": alpha, "beta": beta, **LAYERS[0][2]}
        assert_close(fused(*tensors, **arguments), unfused(*tensors, **arguments))
    assert [problem.scaled for problem in selections] == [True]


@pytest.mark.parametrize("shape", [(), (4,), (6, 1), (2, 1, 4)])
def test_a_residual_that_broadcasts_is_fused(shape, selections):
    tensors = [*tensors_of()[:3], random(*shape, grad=True)]
    assert_close(*(with_gradients(f, tensors, beta=3, **LAYERS[0][2]) for f in (fused, unfused)))
    assert selections[0].residual


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_residual_promotes_as_in_an_addition(shape):
    tensors = [*tensors_of(dtype=torch.float32)[:3], random(*shape).double()]
    assert_close(*(function(*tensors, **LAYERS[0][2]) for function in (fused, unfused)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_casts_the_layer_and_a_wider_residual_promotes(dtype, selections):
    tensors = [t.detach().round().requires_grad_() for t in tensors_of(dtype=torch.float32)]
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        y = fused(*tensors[:3], tensors[3].to(dtype), beta=2, **LAYERS[0][2])
    assert (y.dtype, selections[0].dtype) == (dtype, torch.bfloat16)
    assert bool(selections[0].residual) == (dtype == torch.bfloat16)
    expected = unfused(*tensors, beta=2, **LAYERS[0][2])
    assert_close(y.float(), expected)
    assert_close(*(torch.autograd.grad(result.sum(), tensors) for result in (y, expected)))


def test_the_layout_is_the_convolutions():
    x, w, residual = random(2, 4, 5, 5), random(4, 4, 1, 1), random(2, 4, 5, 5)
    last = x.contiguous(memory_format=torch.channels_last)
    assert fused(last, w, None, residual).stride() == F.conv2d(last, w).stride()
    assert fused(x, w, None, last).is_contiguous()


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_empty_meta_lazy_and_subclassed_tensors(activation):
    class Marked(torch.Tensor):
        pass

    x, w, bias, residual = tensors_of()
    arguments = {"activation": activation, **LAYERS[0][2]}
    empty = [x[:0], w, bias, residual[:0]]
    assert_close(*(with_gradients(f, empty, **arguments) for f in (fused, unfused)))
    assert fused(*(t.to("meta") for t in (x, w, bias, residual)), **arguments).shape == residual.shape
    assert_close(fused(x, w, bias, residual._neg_view(), **arguments), unfused(x, w, bias, -residual, **arguments))
    assert type(fused(x, w, bias, residual.as_subclass(Marked), **arguments)) is Marked


def test_torch_compile_keeps_the_call_in_its_graph():
    tensors = tensors_of()
    compiled = torch.compile(lambda *given: fused(*given, **LAYERS[0][2]) + 1, fullgraph=True, backend="eager")
    assert_close(compiled(*tensors), unfused(*tensors, **LAYERS[0][2]) + 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "rleu"}, ValueError, "the nearest is 'relu'"),
        ({"activation": F.relu}, TypeError, "activation must be a name"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number"),
        ({"beta": torch.ones(())}, TypeError, "beta must be a real number"),
        ({"residual": 1.0}, TypeError, "residual must be a tensor"),
        ({"residual": random(2, 3, 5)}, ValueError, r"broadcasts to \[2, 3, 4\], not \[2, 3, 5\]"),
        ({"residual": random(1, 2, 3, 4)}, ValueError, "broadcasts to"),
        ({"residual": random(2, 3, 4).long()}, ValueError, "residual has type torch.int64"),
        ({"residual": random(2, 3, 4).to("meta")}, ValueError, "residual device"),
        ({"bias": random(4)}, ValueError, "expected bias to be 1-dimensional with 3"),
        ({"weight": random(3, 2, 2).float()}, ValueError, "weight type"),
        ({"input": random(2, 2, 5).cfloat(), "weight": random(3, 2, 2).cfloat()}, ValueError, "real floating-point"),
        ({"input": random(2, 5)}, ValueError, "Expected 3-dimensional input"),
        ({"stride": 0}, ValueError, "non-positive stride"),
    ],
)
def test_bad_calls_name_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        convolution_activation(**{"input": random(2, 2, 5), "weight": random(3, 2, 2)} | change)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("wrw fp32 x=1x1x4 w=1x1x1 scaled", "a wrw problem takes no"),
        ("bwd fp32 x=1x1x4 w=1x1x2 residual=1x1x3", "shape of the output 1x1x4"),
        ("fwd fp32 x=1x1x4 w=1x1x2 scaled=2", "scaled takes no value"),
    ],
)
def test_bad_lines(words, message):
    with pytest.raises(ValueError, match=message):
        parse_problem(f"conv {words}")


def test_halving_takes_the_residual_along():
    line = "conv bwd fp16 x={0}x2x4 w=3x2x1 residual={0}x2x4:cl activation=elu:2 scaled"
    assert parse_problem(line.format(8)).halved() == parse_problem(line.format(4))


def test_each_call_logs_a_line_that_replays_it(caplog, command):
    with solvent.options(log_calls=True):
        y = fused(*tensors_of(), activation="elu:0.5", alpha=2, **LAYERS[0][2])
    y.sum().backward()
    lines = [record.getMessage() for record in caplog.records if record.name == "solvent.calls"]
    assert [line.split()[2] for line in lines] == ["fwd", "fwd", "bwd", "wrw", "bias"]
    assert "residual=2x6x4 activation=elu:0.5 scaled" in lines[0]
    for line in lines:
        (result,) = command(line.removeprefix("solvent ") + " --json")
        assert result["verified"]
        assert f"{result['problem']} -S " in line


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize("fault", ["no activation", "no residual", "factors swapped", "alpha a little off"])
def test_the_check_catches_a_wrong_epilogue(activation, fault):
    problem = parse_problem(f"conv fwd fp16 x=2x64x6x6 w=8x64x3x3 residual=2x8x4x4 activation={activation} scaled")
    gemm, (alpha, beta) = solver("conv.gemm.fwd"), problem.scalars.values()
    invoker = gemm.build(replace(problem, activation=None) if fault == "no activation" else problem, DEVICE)
    wrong = {"no residual": (alpha, 0), "factors swapped": (beta, alpha), "alpha a little off": (alpha * 1.003, beta)}
    run = invoker.run
    invoker.run = lambda inputs, *rest: run([*inputs[:3], *wrong.get(fault, (alpha, beta))], *rest)
    fault = Checker(problem, DEVICE).check(invoker, gemm).fault
    assert ("on integers" if activation == "relu" else "on random data") in fault


@needs_triton
def test_on_a_gpu_the_vendor_keeps_only_fused_problems_that_suit_no_kernel():
    def first(line, activation="relu"):
        problem = replace(parse_problem(line), activation=activation and Activation.parse(activation))
        return candidates(problem, H100, Options(switches=(("vendor", True),)))[0].solver.family

    line = "conv fwd fp16 x=8x64x28x28:cl w=64x64x3x3:cl"
    assert (first(line, None), first(line), first(line.replace("fp16", "fp64"))) == ("vendor", "hopper", "vendor")


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_plain_records_guide_a_fused_problem():
    problem = parse_problem("conv fwd fp16 x=64x64x56x56:cl w=256x64x1x1 residual=64x256x56x56:cl activation=relu")
    best = Ranker(problem, H100, Options(switches=(("vendor", True),))).ranking()[0]
    assert best.solution.solver.family != "vendor"
    assert best.expected_seconds
