"""The norms take PyTorch's speed where it is right, and behave alike whichever solver runs."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.helpers import CPU, H100, random, solver
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import solvent
from solvent import functional as S
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Config, Solution
from solvent.runtime.device import Device

LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    monkeypatch.delenv("SOLVENT_VENDOR")


def frozen(M, x, w, b):
    var, mean = torch.var_mean(x.detach().double(), (0, 2, 3))
    return M.batch_norm(x, mean.float().to(w.dtype), var.float().to(w.dtype), w, b)


def batch_silu(M, x, w, b):
    if M is S:
        return S.batch_norm_activation(x, None, None, w, b, True, activation="silu")
    return F.silu(F.batch_norm(x, None, None, w, b, True))


NORMS = {
    "layer": lambda M, x, w, b: M.layer_norm(x, x.shape[1:], w, b),
    "rms": lambda M, x, w, b: M.rms_norm(x, x.shape[1:], w, 1e-5) + b,
    "group": lambda M, x, w, b: M.group_norm(x, 2, w, b),
    "instance": lambda M, x, w, b: M.instance_norm(x, weight=w, bias=b),
    "batch": lambda M, x, w, b: M.batch_norm(x, None, None, w, b, True),
    "batch + silu": batch_silu,
    "frozen": frozen,
    "lrn": lambda M, x, w, b: M.local_response_norm(x, 3) * w[0] + b[0],
}


def step(name, M, x, dy, parameter_type):
    leaves = [x.detach(), *(x.new_full(x.shape[1:2], value, dtype=parameter_type) for value in (1.5, 0.25))]
    y = NORMS[name](M, *(leaf.requires_grad_() for leaf in leaves))
    return y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))


def assert_as_in_fp64(name, x, dy, tolerance):
    truths = step(name, F, x.double(), dy, torch.float64)
    for place, (result, truth) in enumerate(zip(step(name, S, x, dy, torch.float32), truths, strict=True)):
        assert (result - truth).abs().max() <= tolerance * truth.abs().max(), f"result {place}"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("name", ["layer", "group", "instance", "batch", "batch + silu", "frozen"])
def test_the_cpu_keeps_its_digits_far_from_zero(name, memory_format):
    x = (random(4, 8, 12, 12).cpu() * 0.01 + 100).float().contiguous(memory_format=memory_format)
    x = x.flatten(1) if name == "layer" else x
    assert_as_in_fp64(name, x, random(*x.shape, seed=1).cpu().float() + 1, 1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("layer", (3000, 8), torch.bfloat16),
        ("layer", (3000, 8), torch.float16),
        ("layer", (300000, 8), torch.float32),
        ("group", (1, 4, 500, 500), torch.float32),
        ("batch", (8, 2, 300, 300), torch.float32),
        ("batch", (8, 32, 96, 96), torch.float32),  # its folds take two calls
        ("batch", (1, 2, 1, 700001), torch.float32),
        ("frozen", (8, 2, 300, 300), torch.float32),
    ],
)
def test_the_cpu_s_long_sums_do_not_drift(name, shape, dtype):
    """Equal terms all round the same way."""
    x, dy = (((random(*shape, seed=seed).cpu() > 0) * 0.7 + 0.1).to(dtype) for seed in range(2))
    x, dy = (t if t.dim() == 2 else t.contiguous(memory_format=LAST) for t in (x, (dy + x) / 2))
    assert_as_in_fp64(name, x, dy, 1e-4 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (8, 3, 200, 200)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_running_statistics_are_updated_once_even_if_a_call_is_redone(offset, shape):
    x = (random(*shape).cpu() + offset).float().contiguous(memory_format=LAST)
    actual, expected = ([t.new_zeros(3), t.new_ones(3)] for t in (x, x.double()))
    S.batch_norm(x, *actual, training=True)
    F.batch_norm(x.double(), *expected, training=True)
    assert_close(actual, [t.float() for t in expected])


@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_running_statistics_and_their_versions_are_pytorch_s(size, name, vendor):
    x = random(3, 4, 50, dtype=torch.float32) * size
    actual, expected = ([x.new_zeros(4), x.new_zeros(4)] for _ in range(2))
    with solvent.options(vendor=vendor):
        y = getattr(S, name)(x, *actual, None, None, True, 0.5)
    assert_close(y, getattr(F, name)(x, *expected, None, None, True, 0.5))
    assert_close(actual[0], expected[0], rtol=0, atol=1e-6 * size)
    assert_close(actual[1], expected[1], rtol=1e-5, atol=0)
    assert [t._version for t in actual] == [t._version for t in expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [True, False])
def test_pytorch_differentiates_a_batch_norm_that_it_gets_right(training, dtype):
    def outcome(vendor):
        x, weight, mean = (random(*shape, dtype=dtype).cpu() for shape in ((4, 3, 5, 5), (3,), (3,)))
        leaves, var = (x.requires_grad_(), weight.requires_grad_()), torch.ones_like(mean)
        with solvent.options(vendor=vendor):
            y = S.batch_norm(x, mean, var, weight, None, training)
            S.batch_norm(x.detach() * 3, mean, var, weight, None, True)  # must not disturb the first call
        assert y.grad_fn.name().startswith("NativeBatchNorm" if vendor else "Solvent")
        return y, mean, var, torch.autograd.grad(y, leaves, x.detach().cos())

    assert_close(outcome(True), outcome(False))


def test_a_batch_norm_that_pytorch_runs_has_solvent_s_checks_and_forward_mode():
    x, weight, mean, var = (random(*shape).cpu().abs() for shape in ((4, 3, 5, 5), (3,), (3,), (3,)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        assert_close(*(forward_ad.unpack_dual(M.batch_norm(dual, None, None, weight, None, True)) for M in (S, F)))
    with pytest.raises(solvent.SolventError, match="not differentiable with respect to running_mean"):
        S.batch_norm(x, mean.requires_grad_(), var, weight)


FORMS = {
    "layer": lambda x, w: S.layer_norm(x, x.shape[-1:], None, w),
    "layer with a residual": lambda x, w: S.add_layer_norm(x, x, x.shape[-1:], w),
    "rms": lambda x, w: S.rms_norm(x, x.shape[-1:], w),
    "group": lambda x, w: S.group_norm(x, 2, w),
    "group + silu": lambda x, w: S.group_norm_activation(x, 2, w, w),
    "instance": lambda x, w: S.instance_norm(x, None, None, w),
    "tracking instance": lambda x, w: S.instance_norm(x, w.clone(), w.clone(), None, w),
    "batch": lambda x, w: S.batch_norm(x, None, None, None, w, True),
    "batch + relu": lambda x, w: S.batch_norm_activation(x, w.clone(), w.clone(), w, residual=x.contiguous()),
}


@pytest.mark.parametrize("name", FORMS)
def test_types_and_layouts_do_not_depend_on_the_solver(name):
    def outcome(x, w, vendor):
        x = x.detach().requires_grad_()
        with solvent.options(vendor=vendor):
            results = FORMS[name](x, w)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(results[0].sum(), x)
        return [
            (t.dtype, [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]) for t in results
        ]

    types = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]
    for (dtype, weight_type), rows, order in itertools.product(types, (1, 3), itertools.permutations(range(1, 4))):
        x = random(2, 4, rows, 4, dtype=dtype).movedim(order, (1, 2, 3)).contiguous().movedim((1, 2, 3), order)
        w = random(8, dtype=weight_type).abs()[::2]
        assert outcome(x, w, True) == outcome(x, w, False), (dtype, weight_type, x.stride())


class OldGpu(Device):
    """A GPU that gets no kernels, acted by the CPU."""

    is_gpu = True

    def is_capturing(self):
        return False


OLD_GPU = OldGpu(CPU.torch_device, "Old", "sm_70", 80)


class Operators(TorchDispatchMode):
    """Lists those that touch as many elements as `x` has, and those that make the host wait."""

    def __init__(self, x):
        super().__init__()
        self.size, self.names = x.numel(), []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        is_large = any(isinstance(each, torch.Tensor) and each.numel() >= self.size for each in arguments)
        if (is_large and not operator.is_view) or "local_scalar" in str(operator):
            self.names.append(str(operator))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", sorted({*NORMS} - {"frozen"}))
def test_a_gpu_without_kernels_runs_no_more_operators_than_pytorch(name, dtype, monkeypatch):
    for module in ("framework.dispatch", "ops.batch_norm.functional", "ops.norm.autograd", "ops.lrn.functional"):
        monkeypatch.setattr(f"solvent.{module}.describe", lambda _: OLD_GPU)
    x = random(4, 6, 5, 5, dtype=dtype).cpu()
    x, counts = x.flatten(1) if name in ("layer", "rms") else x, []
    for M, data in ((S, x), (F, x.float() if name == "lrn" else x)):  # the CPU has no 16-bit one
        step(name, M, data, x, dtype)
        with Operators(x) as seen:
            step(name, M, data, x, dtype)
        counts.append(seen.names)
    casts = 4 * (name == "lrn" and dtype == torch.bfloat16)
    assert len(counts[0]) <= len(counts[1]) + casts, counts


LINES = [
    "batch_norm fwd bf16 x=4x8x6x6:cl scale=fp32 bias=fp32 running=fp32 saved",
    "batch_norm fwd fp16 x=4x8x6x6 residual=4x8x6x6 activation=relu saved",
    "batch_norm bwd fp32 x=4x8x6x6 scale=fp32 saved",
    "batch_norm bwd bf16 x=4x8x6x6:cl scale=fp32 bias=fp32 activation=relu saved",
    "batch_norm bwd bf16 x=4x8x6x6 residual=4x8x6x6 scale=fp32 bias=fp32 running=fp32 activation=relu6",
    "norm fwd bf16 x=16x96 last=1 weight=fp32 bias=fp32 saved",
    "norm fwd fp16 x=16x96 last=1 rms weight=fp32 saved",
    "norm fwd bf16 x=2x8x6x6:cl groups=4 weight=bf16 bias=bf16 activation=silu saved",
    "norm bwd bf16 x=2x8x6x6:cl groups=4 weight=bf16 bias=bf16 activation=silu",
    "norm bwd fp16 x=2x8x6x6 groups=8",
]


@pytest.mark.parametrize("line", [*LINES, "lrn fwd fp16 x=2x8x6x6:cl size=3"])
def test_the_vendor_is_right_and_the_default_on_a_gpu_without_kernels(line):
    problem = parse_problem(line)
    vendor = Solution(problem, solver(f"{problem.primitive}.vendor.{problem.direction}"), Config())
    assert Ranker(problem, OLD_GPU, Options()).ranking()[0].solution == vendor
    invoker = vendor.build(OLD_GPU)
    fault = Checker(problem, CPU).check(invoker, vendor.solver).fault
    assert not fault


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("line", LINES)
def test_unchecked_statistics_are_the_default_only_where_no_kernel_has_been_timed(line):
    if H100.why_no_kernels():
        pytest.skip("needs Triton")
    untimed = replace(H100, name="Untimed", arch="sm_80")
    chosen = [Ranker(parse_problem(line), gpu, Options()).ranking()[0].solution.solver for gpu in (H100, untimed)]
    assert [each.family for each in chosen] == ["direct", "vendor"]


@pytest.mark.parametrize(
    "layer", [torch.nn.GroupNorm(8, 32), torch.nn.BatchNorm2d(32), torch.nn.BatchNorm2d(32, momentum=None)], ids=str
)
def test_an_accelerated_norm_keeps_its_digits_on_the_cpu(layer):
    x = torch.randn(2, 32, 64, 64, generator=torch.Generator().manual_seed(0)) * 0.01 + 100
    exact, ours = copy.deepcopy(layer).double(), solvent.accelerate(copy.deepcopy(layer))
    last = x.contiguous(memory_format=torch.channels_last)
    with solvent.options(vendor=True):
        for training, given in ((False, last), (True, last), (True, x), (True, last)):
            y = ours.train(training)(given)
            assert y.stride() == given.stride()
            torch.testing.assert_close(y.double(), exact.train(training)(given.double()), rtol=0, atol=5e-3)
    torch.testing.assert_close(ours.state_dict(), exact.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-5)
