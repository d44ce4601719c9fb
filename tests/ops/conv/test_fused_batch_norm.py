"""`convolution_batch_norm` does what a convolution and a batch norm do, in fewer passes."""

import gc
import re
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support.helpers import DEVICE, H100, KERNEL_DEVICE, random, solver
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import solvent
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.functional import batch_norm_activation, convolution
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.ops.conv.fused.batch_norm_links import Links
from solvent.runtime import language

pytestmark = [
    pytest.mark.skipif(bool(KERNEL_DEVICE.why_no_kernels()), reason="needs kernels"),
    pytest.mark.usefixtures("kernels"),
]
LAYER = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "transposed": False, "output_padding": 0, "groups": 1}
VECTORS = ("running_mean", "running_var", "scale", "shift")


def composed(input, weight, running_mean, running_var, scale=None, shift=None, activation=None, **more):
    z = convolution(input, weight, *(more.pop(name, default) for name, default in LAYER.items()))
    return batch_norm_activation(z, running_mean, running_var, scale, shift, activation=activation, **more)


def arguments_of(x=(2, 4, 3, 5), w=(4, 4, 1, 1), dtype=torch.float32, channels=4, **changes):
    """Small integers, so that the convolution rounds nothing."""
    given = {"input": random(*x, dtype=dtype).round(), "weight": random(*w, dtype=dtype).round()}
    wide = torch.promote_types(dtype, torch.float32)
    given |= {name: random(channels, dtype=wide, seed=i) for i, name in enumerate(VECTORS)}
    given["running_var"].abs_()
    return given | {"activation": "relu", "eps": 0.1} | changes


def last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_as_composed(given):
    ours, theirs = (
        given | {name: given[name].clone() for name in VECTORS[:2] if given[name] is not None} for _ in range(2)
    )
    y, expected = convolution_batch_norm(**ours), composed(**theirs)
    assert_close(y, expected, check_stride=True)
    assert_close(*([side[name] for name in VECTORS[:2]] for side in (ours, theirs)))
    return y, expected


@pytest.fixture(autouse=True)
def strict_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def problems_of(given, caplog):
    """The problems that one call runs."""
    caplog.clear()
    with solvent.options(log_calls=True):
        convolution_batch_norm(**given)
    lines = (record.getMessage() for record in caplog.records if record.name == "solvent.calls")
    return [parse_problem(line.removeprefix("solvent ").partition(" -S ")[0]) for line in lines]


def single(*shape):
    return random(*shape, dtype=torch.float32).round()


FUSED = {
    "residual": arguments_of(residual=last(single(2, 4, 3, 5)), bias=single(4)),
    "no parameters": arguments_of(scale=None, shift=None, activation=None),
    "same": arguments_of(w=(4, 1, 2, 2), padding="same", groups=4, activation="silu", scale=None),
    "transposed": arguments_of(transposed=True, stride=[1, 2], output_padding=[0, 1]),
    "channels last": arguments_of(dtype=torch.bfloat16, input=last(single(2, 4, 3, 5)).bfloat16()),
    "one pixel": arguments_of(input=last(single(2, 4, 3, 5)), w=(4, 4, 3, 5)),
    "one axis": arguments_of(input=last(single(2, 4, 5)), weight=last(single(4, 4, 2))),
    "fp64": arguments_of(dtype=torch.float64),
}
UNFUSED = {
    "broadcast residual": arguments_of(residual=single(4, 1, 1)),
    "wider residual": arguments_of(residual=random(2, 4, 3, 5)),
    "strided vector": arguments_of(scale=single(8)[::2]),
    "power": arguments_of(activation="power:2:0.01:2"),
    "empty": arguments_of(x=(0, 4, 3, 5)),
    "whole eps": arguments_of(eps=1),
}


@pytest.mark.parametrize("case", FUSED)
def test_inference_is_one_problem(case, caplog):
    assert_as_composed(FUSED[case])
    (problem,) = problems_of(FUSED[case], caplog)
    assert problem.norm


@pytest.mark.parametrize("case", UNFUSED)
def test_what_cannot_be_fused_is_composed(case, caplog):
    assert_as_composed(UNFUSED[case])
    assert not any(getattr(problem, "norm", None) for problem in problems_of(UNFUSED[case], caplog))


@pytest.mark.parametrize("case", ["residual", "one pixel", "one axis"])
def test_training_gives_the_composition(case):
    assert_as_composed(FUSED[case] | {"training": True, "momentum": 0.3})


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize(
    "names", [("input", "weight", "bias", "residual", "scale", "shift"), ("input",), ("bias",), ("residual", "shift")]
)
def test_one_node_gives_the_gradients_that_are_asked_for_twice(names, is_offloaded):
    def gradients(function):
        given = arguments_of(bias=single(4).round(), residual=random(2, 4, 3, 5).bfloat16(), training=True)
        given["input"] = given["input"].bfloat16()
        leaves, residual_grad = [given[name].requires_grad_() for name in names], []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: last(t) if t.dim() == 4 else t, lambda t: t)
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16), hooks if is_offloaded else nullcontext():
            y = function(**given) if function is composed else function(**given, links=Links(residual_grad))
        total = y + (residual_grad or [given["input"]])[0]
        upstream = random(*y.shape).to(y)
        return [torch.autograd.grad(total, leaves, dy, retain_graph=True) for dy in (upstream, last(upstream))]

    # The shortcut's gradient is added before the one rounding to bf16, and in the composition after it.
    assert_close(gradients(convolution_batch_norm), gradients(composed), rtol=2**-7, atol=2**-6)


def narrowed_training(function, given):
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        return function(**given, training=True)


def test_a_differentiable_gradient_uses_the_weight_of_the_forward_pass():
    def gradients(function):
        given = arguments_of()
        x, weight = given["input"].requires_grad_(), given["weight"].requires_grad_()
        y = narrowed_training(function, given)
        weight.detach().neg_()
        (dx,) = torch.autograd.grad(y, x, random(*y.shape).to(y), create_graph=True)
        return dx, *torch.autograd.grad(dx.square().sum(), weight)

    for ours, theirs in zip(gradients(convolution_batch_norm), gradients(composed), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_computed_weight_is_freed_by_the_backward_pass(dtype):
    given = arguments_of(dtype=dtype)
    given["weight"] = given["weight"].requires_grad_() * 2
    memory, loss = (
        weakref.ref(given["weight"].untyped_storage()),
        narrowed_training(convolution_batch_norm, given).sum(),
    )
    del given
    loss.backward()
    gc.collect()  # the interpreter leaves cycles
    assert memory() is None


def test_each_call_reads_the_vectors_and_eps_again():
    given = arguments_of()
    for name in ("weight", *VECTORS, "eps"):
        before = convolution_batch_norm(**given)
        given[name] += 1
        assert not torch.equal(assert_as_composed(given)[0], before)


@pytest.mark.gpu
def test_a_graph_sees_later_updates():
    given, graph = arguments_of(), torch.cuda.CUDAGraph()
    convolution_batch_norm(**given)
    with torch.cuda.graph(graph):
        y = convolution_batch_norm(**given)
    for name in ("weight", *VECTORS):
        given[name] += 1
    graph.replay()
    assert_close(y, composed(**given))


def test_autocast_narrows_only_the_convolution(caplog):
    given = arguments_of(bias=single(4))
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert_as_composed(given)
        (problem,) = problems_of(given, caplog)
    assert (problem.dtype, set(problem.norm)) == (torch.bfloat16, {torch.float32})


@pytest.mark.parametrize("training", [False, True])
def test_derivatives_after_a_call_without_them(training):
    given = arguments_of(x=(2, 2, 3), w=(2, 2, 2), dtype=torch.float64, channels=2, activation="silu")
    wanted = {name: given.pop(name).requires_grad_() for name in ("input", "weight", "scale", "shift")}

    def function(*tensors):
        return convolution_batch_norm(**dict(zip(wanted, tensors, strict=True)), **given, training=training)

    with solvent.options(solvers={"batch_norm.direct": False, "batch_norm.wave": False}):
        with torch.no_grad():
            function(*wanted.values())
        assert gradcheck(function, [*wanted.values()], check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(function, [*wanted.values()], fast_mode=True)


def test_subclasses_meta_tensors_and_tracers():
    class Marked(torch.Tensor):
        pass

    given = arguments_of()
    assert type(convolution_batch_norm(**given | {"scale": given["scale"].as_subclass(Marked)})) is Marked
    on_meta = {name: value.to("meta") for name, value in given.items() if isinstance(value, torch.Tensor)}
    assert convolution_batch_norm(**on_meta).shape == (2, 4, 3, 5)
    assert_close(torch.compile(convolution_batch_norm, backend="eager", fullgraph=True)(**given), composed(**given))
    traced = make_fx(lambda x: convolution_batch_norm(**given | {"input": x}))(given["input"] * 0)
    assert_close(traced(given["input"]), composed(**given))


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 0},
        {"input": single(4, 3, 5)},
        {"weight": random(4, 4, 1, 1)},
        {"bias": 1.0},
        {"running_var": None},
        {"running_mean": None, "running_var": None},
        {"scale": single(3)},
        {"shift": random(4)},
        {"running_mean": single(4).requires_grad_()},
        {"residual": single(2, 4, 3, 6)},
        {"activation": "rleu"},
        {"activation": torch.relu},
        {"eps": -1.0},
        {"input": single(1, 4, 1, 1), "training": True},
    ],
    ids=lambda change: ",".join(change),
)
def test_mistakes_get_the_compositions_errors(change):
    with pytest.raises((UsageError, TypeError)) as expected:
        composed(**arguments_of(**change))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        convolution_batch_norm(**arguments_of(**change))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("wrw fp32 x=1x1x4 w=1x1x1 running=fp32", "a wrw problem takes no"),
        ("fwd fp32 x=1x1x4 w=1x1x1 scale=fp32", "needs running="),
        ("fwd fp16 x=1x1x4 w=1x1x1 running=bf16", "running has type torch.bfloat16"),
    ],
)
def test_bad_lines(words, message):
    with pytest.raises(UsageError, match=message):
        parse_problem(f"conv {words}")


@pytest.mark.parametrize("fault", ["scale", "shift", "mean", "eps"])
def test_the_check_catches_a_missing_term(fault):
    problem = parse_problem("conv fwd bf16 x=2x64x6x6 w=8x64x3x3 scale=fp32 shift=fp32 running=fp32")
    gemm, at = solver("conv.gemm.fwd"), ["x", "w", *problem.terms, "eps"].index(fault)
    invoker = gemm.build(problem, DEVICE)
    run, neutral = invoker.run, float(fault == "scale")
    invoker.run = lambda inputs, *rest: run([*inputs[:at], inputs[at] * 0 + neutral, *inputs[at + 1 :]], *rest)
    assert "elements are wrong" in Checker(problem, DEVICE).check(invoker, gemm).fault


@pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
@pytest.mark.usefixtures("shipped")
def test_plain_records_guide_a_frozen_norm_to_one_kernel():
    """Without an epilogue, BLAS is the fastest here."""
    problem = parse_problem("conv fwd fp16 x=128x512x28x28 w=256x512x1x1 running=fp32")
    plain, fused = (Ranker(p, H100, Options()).ranking()[0] for p in (replace(problem, norm=None), problem))
    assert (plain.solution.solver.family, len(fused.solution.specializations(H100))) == ("gemm", 1)
    assert fused.expected_seconds < 1.5 * plain.expected_seconds
