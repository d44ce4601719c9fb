"""The conformance suite on hard data: offsets, long sums of one sign, and the ends of each type's range.

Solvers are forced one by one. Functions are checked too, as they may leave a call to PyTorch's autograd.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from support.helpers import CPU, DEVICE, KERNEL_FAMILIES, ROOT, listed_problems

import solvent
from solvent import functional as S
from solvent.core import registry
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.verification import Checker
from solvent.core.options import Options
from solvent.runtime.dtypes import type_name
from solvent.runtime.precision import own_process

TYPES = (torch.float32, torch.float16, torch.bfloat16)
KINDS = {
    "one sign": lambda x: x.abs_(),
    "one value": lambda x: x.fill_(0.7),
    "offset": lambda x: x.mul_(0.01).add_(100) if x.dtype == torch.float32 else x.add_(30),
    "large": lambda x: x.mul_(2**9 if x.dtype == torch.float16 else 2.0**70),
    "small": lambda x: x.mul_(2**-11 if x.dtype == torch.float16 else 2.0**-80),
}
"""Each changes random data in place. The last two have squares that their type cannot hold."""
DRIFT = 2**-13
"""Equal terms all round the same way, even in fp32. Beyond this, a solver may claim two roundings at most."""


def dtype_of(problem):
    return problem.inputs[0].dtype


def variants(problem):
    """In each type, and for images in channels last too."""
    for dtype in TYPES:
        line = str(problem).replace("fp32", type_name(dtype), 1)
        last = re.sub(r"\b([xwy]=\d+(x\d+){3,})(?= |$)", r"\1:cl", line)
        yield from dict.fromkeys(map(registry.parse_problem, (line, last)[: 1 if problem.primitive == "fold" else 2]))


def data_places(problem, kind):
    """The inputs that hold data or a gradient, unlike parameters and saved results. One alone is scaled."""
    if names := getattr(problem, "named_inputs", None):
        places = [place for place, name in enumerate(names) if name in ("x", "dy")]
    else:
        places = [place for place, spec in enumerate(problem.inputs[:2]) if len(spec.shape) > 1]
    return places[:1] if kind in ("offset", "large", "small") else places


def hard_checker(problem, device, kind, monkeypatch):
    """None if the true result is beyond its type's range."""
    primitive = registry.primitive(problem.primitive)
    fill, expect, truths = primitive.fill, primitive.expect, []

    def fill_hard(problem, inputs, exact, generator):
        fill(problem, inputs, exact, generator)
        for place in data_places(problem, kind):
            KINDS[kind](inputs[place])

    with monkeypatch.context() as patch:
        patch.setattr(primitive, "fill", fill_hard)
        patch.setattr(primitive, "is_exact", lambda _: False)
        patch.setattr(primitive, "expect", lambda *arguments: truths.extend(expect(*arguments)) or truths)
        checker = Checker(problem, device)
    limit = torch.finfo(dtype_of(problem)).max / 2
    return checker if all(truth.value.abs().max() < limit for truth in truths) else None


def audited(problem, device):
    """The vendor, unless it is kept from the problem on a GPU, and Solvent's own solvers that are cheap to run."""
    first = candidates(problem, device, Options(switches=(("vendor", True),)))[0].solver
    for solver in registry.solvers_for(problem):
        if solver.family == "vendor" and device.is_gpu and solver is not first:
            continue
        is_kernel = solver.family in KERNEL_FAMILIES
        is_cheap = solver.keeps_zeros and not (is_kernel and problem.primitive == "conv")
        if (solver.family == "vendor" or is_cheap) and not solver.why_not(problem, device):
            yield solver


@pytest.mark.parametrize("device", dict.fromkeys([CPU, DEVICE]), ids=lambda device: device.torch_device.type)
@pytest.mark.parametrize("listed", listed_problems(ROOT / "tests" / "data" / "hard.txt"), ids=str)
def test_solvers_on_hard_data(listed, device, monkeypatch):
    faults = []
    for problem in variants(listed):
        with own_process():  # so that cuDNN runs in fp32 itself
            invokers = {solver: solver.build(problem, device) for solver in audited(problem, device)}
        for kind in KINDS:
            checker = hard_checker(problem, device, kind, monkeypatch)
            for solver, invoker in invokers.items() if checker else ():
                with monkeypatch.context() as patch:
                    allowance = DRIFT + min(solver.error_allowance(problem), 2 * torch.finfo(dtype_of(problem)).eps)
                    patch.setattr(solver, "error_allowance", lambda _, allowance=allowance: allowance)
                    if fault := checker.check(invoker, solver).fault:
                        faults.append(f"{solver} on '{problem}', {kind}: {fault}")
    assert not faults, "\n".join(faults)


def _alike(name, *arguments, **keywords):
    functions = getattr(S, name), getattr(F, name)
    return [lambda *tensors, f=f: f(*tensors, *arguments, **keywords) for f in functions]


CALLS = {
    "average": (*_alike("avg_pool2d", 24, 1), (1, 4, 48, 48)),
    "adaptive 3D average": (*_alike("adaptive_avg_pool3d", (None, 1, 1)), (1, 4, 2, 56, 56)),
    "average of large windows": (*_alike("adaptive_avg_pool2d", 2), (1, 2, 600, 600)),
    "global average": (*_alike("adaptive_avg_pool2d", 1), (1, 2, 400, 400)),
    "average that enlarges": (*_alike("adaptive_avg_pool2d", 48), (1, 4, 2, 2)),
    "maximum that enlarges": (*_alike("adaptive_max_pool2d", 48), (1, 4, 1, 1)),
    "unfold": (*_alike("unfold", 18), (1, 2, 36, 36)),
    "log_softmax": (lambda x: S.log_softmax(x, 1)[:, :1], lambda x: x.log_softmax(1)[:, :1], (2, 70000)),
    "prelu": (*_alike("prelu"), (600, 3, 6, 6), (3,)),
    "gelu_tanh": (*_alike("gelu", approximate="tanh"), (4, 64)),
    "convolution": (*_alike("conv2d"), (600, 2, 6, 6), (3, 2, 3, 3), (3,)),
    "transposed convolution": (*_alike("conv_transpose2d"), (600, 2, 3, 3), (2, 3, 3, 3), (3,)),
    "add": (S.add, torch.add, (600, 3, 6, 6), (3, 1, 1)),
    "add in the middle": (S.add, torch.add, (600, 3, 2, 6), (3, 1, 6)),
    "mul": (S.mul, torch.mul, (600, 3, 6, 6), (1, 3, 1, 1)),
    "maximum": (S.maximum, torch.maximum, (600, 3, 6, 6), (1, 3, 1, 1)),
    "mean": (lambda x: S.mean(x, (0, 2)), lambda x: x.mean((0, 2)), (600, 3, 6, 6)),
    "norm": (lambda x: S.vector_norm(x, 2, 1), lambda x: x.norm(2, 1), (4, 100)),
    "long norm": (S.vector_norm, torch.linalg.vector_norm, (300000,)),
}
"""Solvent's function, PyTorch's, and the shapes of their tensors."""


def with_gradients(function, tensors):
    """The gradient that comes in has one sign, so its sums grow."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, torch.full_like(y, 0.6875))


@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
@pytest.mark.parametrize("name", CALLS)
def test_functions_on_hard_data(name, dtype, vendor):
    ours, theirs, *shapes = CALLS[name]
    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    for kind, harden in KINDS.items():
        tensors = [torch.empty(shape, dtype=dtype).uniform_(-1, 1, generator=generator) for shape in shapes]
        harden(tensors[0])
        truths = with_gradients(theirs, [tensor.double() for tensor in tensors])
        if truths[0].abs().max() > limits.max / 2:
            continue
        for device in dict.fromkeys([CPU, DEVICE]):
            with solvent.options(vendor=vendor), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = with_gradients(ours, [tensor.to(device.torch_device) for tensor in tensors])
            for place, (result, truth) in enumerate(zip(results, truths, strict=True)):
                if (largest := float(truth.abs().max())) < limits.max / 2:
                    allowed = (DRIFT + 2 * limits.eps) * largest + limits.smallest_normal * limits.eps
                    error = float((result.cpu() - truth).abs().max())
                    assert error <= allowed, f"result {place} on {device.name}, {kind}: off by {error} of {largest}"


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=type_name)
@pytest.mark.parametrize("length", [16, 2**14])
def test_norm_of_squares_beyond_the_range(dtype, length):
    scales = torch.tensor([2.0**70, 2.0**-80, 1, 0], dtype=dtype, device=DEVICE.torch_device)
    assert torch.equal(S.vector_norm(scales[:, None].repeat(1, length), 2, 1), scales * length**0.5)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=type_name)
def test_a_long_window_does_not_drift(dtype):
    x = torch.full((1, 1, 66, 132), 0.7, dtype=dtype, device=DEVICE.torch_device)
    assert torch.equal(S.adaptive_avg_pool2d(x, (1, 2)), x[:, :, :1, :2])


@pytest.mark.parametrize(("channels", "taps"), [(2, 32), (2, 48), (8, 16), (4, 16), (16, 4)])
def test_bf16_filters_whose_rows_fill_amx_tiles(channels, taps):
    x, w = (torch.full(shape, 0.5, dtype=torch.bfloat16) for shape in ((1, channels, 300), (4, channels, taps)))
    with solvent.options(vendor=True):
        assert S.conv1d(x, w).unique().tolist() == [channels * taps / 4]
