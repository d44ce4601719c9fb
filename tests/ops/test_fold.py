"""`fold` and `unfold` behave as PyTorch's do, in one to three dimensions."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import solvent
from solvent import functional as S

WINDOWS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (2, 3), "stride": [2, 1], "dilation": (1, 2), "padding": (0, 2)},
    {"kernel_size": 4, "stride": 4},
]


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", WINDOWS)
def test_both_directions_and_their_gradients(window, dtype):
    def results(module, x, weights):
        x = x.detach().requires_grad_()
        columns = module.unfold(x, **window)
        weights = weights[: columns.numel()].view(columns.shape).requires_grad_()
        image = module.fold(weights, (8, 9), **window)
        return columns, image, *torch.autograd.grad((columns, image), (x, weights), (weights, x))

    x, weights = (random(*shape).mul(8).round() for shape in ((2, 3, 8, 9), (4000,)))
    assert_close(
        results(S, x.to(dtype), weights.to(dtype)), [t.to(dtype) for t in results(F, x, weights)], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("shape", "kernel"), [((2, 2, 7), (3,)), ((2, 7), (3,)), ((1, 2, 4, 5, 5), 2), ((2, 4, 5, 5), (2, 3, 1))]
)
def test_one_and_three_dimensions(shape, kernel):
    x, taps = random(*shape, grad=True), kernel if isinstance(kernel, tuple) else (kernel,) * 3
    rank, windows = len(taps), F.pad(x, [1] * 2 * len(taps))
    for size in taps:
        windows = windows.unfold(-rank, size, 2)
    expected = windows.flatten(-rank).flatten(-rank - 1, -2).mT.flatten(-3, -2)
    columns = S.unfold(x, kernel, padding=1, stride=2)
    assert_close(columns, expected)
    assert_close(
        S.fold(columns, shape[-rank:], kernel, padding=1, stride=2), torch.autograd.grad(expected, x, columns)[0]
    )


def test_first_second_and_forward_derivatives():
    for function, x in ((lambda x: S.unfold(x, 2, padding=1), (1, 2, 3, 2)), (lambda x: S.fold(x, 3, 2), (1, 8, 4))):
        assert gradcheck(function, random(*x, grad=True), check_forward_ad=True)
        assert gradgradcheck(function, random(*x, grad=True))


@pytest.mark.usefixtures("each_path")
def test_sums_are_kept_in_fp32():
    columns = torch.ones_like(random(1, 5, 5, dtype=torch.bfloat16))
    columns[0, 0] = 256  # in bf16, 256 + 1 is 256
    assert S.fold(columns, (9,), (5,))[0, 0, 4] == 260


class Watch(TorchDispatchMode):
    """Notes the largest tensor that any operator makes anew."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.clone, torch.ops.aten._to_copy):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.mT.contiguous().mT,
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda t: t.repeat_interleave(2, -1)[..., 1::2],
        lambda t: t[:1, :, :1].expand(t.shape),
    ],
    ids=["transposed", "channels last", "sliced", "expanded"],
)
def test_views_are_read_in_place(view):
    x, columns = view(random(2, 8, 5, 6)), view(random(2, 8, 20))
    for name, given, sizes in (("unfold", x, ()), ("fold", columns, ((5, 6),))):
        getattr(S, name)(given, *sizes, 2)  # the first call checks a new kernel, on copies of its own data
        with Watch() as watch:
            result = getattr(S, name)(given, *sizes, 2)
        assert (watch.largest, result.is_contiguous()) == (0, True)
        assert_close(result, getattr(F, name)(given, *sizes, 2))


@pytest.mark.parametrize("vendor", [False, True])
def test_the_result_can_be_changed_in_place(vendor):
    with solvent.options(solvers={"fold": not vendor, "fold.vendor": vendor}):
        x = random(1, 2, 5, grad=True)
        S.fold(S.unfold(x, (2,)).mul_(2), (5,), (2,)).mul_(3).sum().backward()
    assert x.grad[0, 0].tolist() == [6, 12, 12, 12, 6]


def test_a_result_large_enough_for_huge_pages():
    x = random(4, 8, 128, 128).cpu()
    assert torch.equal(S.unfold(x, 3, padding=1), F.unfold(x, 3, padding=1))


def test_empty_batches_meta_tensors_and_other_types():
    assert S.fold(S.unfold(random(0, 2, 4, 4), 2), 4, 2).shape == (0, 2, 4, 4)
    assert S.unfold(torch.ones(1, 2, 4, 4, device="meta"), 2).shape == (1, 8, 9)
    assert S.unfold(random(1, 2, 4, 4), torch.tensor([2, 3]).numpy(), stride=torch.tensor([1, 1])).shape == (1, 12, 6)
    for x in (random(1, 2, 4, 4) > 0, torch.complex(random(1, 2, 4, 4), random(1, 2, 4, 4, seed=1)).conj()):
        assert_close(S.fold(S.unfold(x, 2), 4, 2), F.fold(F.unfold(x, 2), 4, 2))


@pytest.mark.usefixtures("each_path")
def test_infinity_and_nan_stay_in_their_places():
    x = random(1, 1, 4, 4, dtype=torch.float32)
    x[0, 0, 0, 0], x[0, 0, 3, 2] = torch.inf, torch.nan
    assert_close(
        S.fold(S.unfold(x, 3, padding=1), 4, 3, padding=1),
        F.fold(F.unfold(x, 3, padding=1), 4, 3, padding=1),
        equal_nan=True,
    )


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "error", "message"),
    [
        ("unfold", (32, 64, 3, 3), ([2**63 - 2] * 2, *[[10**12] * 2] * 3), ValueError, "kernel_size.*beyond the limit"),
        ("unfold", (1, 1, 3, 3), (1, 1, 2**30), ValueError, "beyond the limit of 2\\^48"),
        ("unfold", (1, 1, 3, 3), (2**20, 1, 2**20), ValueError, "kernel_size.*beyond the limit"),
        ("unfold", (1, 1, 3, 3), (3, 2**30, 2**30), ValueError, "dilation"),
        ("unfold", (1, 1, 3, 3), (4,), RuntimeError, "sliding blocks"),
        ("unfold", (1, 1, 3, 3), (0,), RuntimeError, "kernel size should be greater than zero"),
        ("unfold", (1, 1, 3, 3), (2, 1, -1), RuntimeError, "padding should be non-negative"),
        ("unfold", (1, 1, 3, 3), (2.0,), TypeError, "kernel_size"),
        ("unfold", (1, 1, 3, 3), ((2, 2), (1, 1, 1)), ValueError, "kernel_size"),
        ("unfold", (1, 1, 3, 3), ((),), ValueError, "1 to 3"),
        ("unfold", (3, 3), (2,), RuntimeError, "Expected 3D or 4D"),
        ("unfold", (1, 0, 3, 3), (2,), RuntimeError, "non-zero dimensions"),
        ("fold", (1, 5, 4), (3, 2), RuntimeError, "divisible by the product of kernel_size"),
        ("fold", (1, 4, 5), (3, 2), RuntimeError, "number of sliding blocks"),
        ("fold", (1, 1, 1), (2**30, 1, 1, 0, 2**30), ValueError, "beyond the limit of 2\\^48"),
        ("fold", (1, 4, 4), (None, 2), TypeError, "output_size"),
    ],
)
def test_an_illegal_call_names_the_argument(name, shape, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(S, name)(torch.ones(shape), *arguments)
