"""`solvent.functional` behaves as `torch.nn.functional` does."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import solvent
from solvent import functional as S
from solvent.core.dispatch import selection
from solvent.framework import dispatch
from solvent.runtime import cuda_driver

WHERE = DEVICE.torch_device
FORMATS = [torch.contiguous_format, torch.channels_last]


def integers(*shape, dtype=torch.float32):
    return random(*shape).round().to(dtype)


@pytest.fixture
def selections(monkeypatch):
    """The problem and options of each selection."""
    seen = []

    def select(problem, device, settings):
        seen.append((problem, settings))
        return selection.select(problem, device, settings)

    monkeypatch.setattr(dispatch, "select", select)
    return seen


LAYERS = [
    ("conv1d", (2, 4, 7), (6, 2, 3), 6, {"stride": 2, "padding": 1, "groups": 2}),
    ("conv1d", (2, 7), (3, 2, 4), 3, {"padding": "same", "dilation": 3}),
    ("conv2d", (2, 2, 5, 4), (3, 2, 2, 3), 3, {"stride": (2, 1), "padding": [0, 2], "dilation": (1, 2)}),
    ("conv2d", (1, 2, 1, 4), (3, 2, 2, 2), 3, {"padding": "same"}),
    ("conv3d", (1, 2, 3, 4, 3), (2, 2, 2, 2, 2), 2, {"padding": "valid", "stride": [2]}),
    ("conv_transpose1d", (2, 2, 4), (2, 3, 2), 3, {"dilation": 3, "output_padding": 2}),
    ("conv_transpose2d", (1, 4, 3, 2), (4, 1, 3, 2), 2, {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    ("conv_transpose3d", (2, 2, 2, 2), (2, 2, 1, 2, 2), 2, {"stride": (3, 2, 1)}),
]
each_layer = pytest.mark.parametrize(("name", "x", "w", "bias", "arguments"), LAYERS)


def results_and_gradients(function, tensors, **arguments):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves, **arguments)
    return y, *torch.autograd.grad(y, leaves, integers(*y.shape).to(y))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vendor", [False, True])
@each_layer
def test_results_and_gradients_match_pytorch(name, x, w, bias, arguments, dtype, vendor):
    tensors = [integers(*shape, dtype=dtype) for shape in (x, w, (bias,))]
    expected = results_and_gradients(getattr(F, name), [t.double().cpu() for t in tensors], **arguments)
    with solvent.options(vendor=vendor):
        actual = results_and_gradients(getattr(S, name), tensors, **arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.cpu(), theirs.to(dtype))


@each_layer
def test_first_second_and_forward_derivatives(name, x, w, bias, arguments):
    tensors = [random(*shape, grad=True) for shape in (x, w, (bias,))]

    def function(*tensors):
        return getattr(S, name)(*tensors, **arguments)

    assert gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("x", "w"),
    [((2, 4, 6), (4, 4, 3)), ((2, 1, 6), (1, 1, 3)),
     ((2, 4, 6, 6), (4, 4, 3, 3)), ((2, 4, 6, 6), (4, 4, 1, 1)), ((2, 1, 6, 6), (1, 1, 3, 3)),
     ((2, 4, 3, 3), (4, 4, 3, 3)), ((2, 4, 4, 4, 4), (4, 4, 2, 2, 2))],
)  # fmt: skip
def test_memory_format_is_pytorchs(x, w, transposed):
    def laid_out(shape, last):
        tensor = random(*shape, dtype=torch.float32)
        return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1) if last else tensor

    def layout(tensor):
        return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

    rank = len(x) - 2
    arguments = ([1] * rank, [0] * rank, [1] * rank, transposed, [0] * rank, 1)
    for x_last, w_last in itertools.product((False, True), repeat=2):
        tensors = laid_out(x, x_last), laid_out(w, w_last)
        y = torch.ops.aten.convolution(*tensors, None, *arguments)
        assert layout(S.convolution(*tensors, None, *arguments)) == layout(y)
        backward = (y, *tensors, [y.shape[1]], *arguments, [True] * 3)
        pairs = zip(S.convolution_backward(*backward), torch.ops.aten.convolution_backward(*backward), strict=True)
        for ours, theirs in pairs:
            assert layout(ours) == layout(theirs)
            assert_close(ours, theirs, rtol=0, atol=5e-3 * float(theirs.abs().max()))  # both may use TF32


def test_convolution_backward_computes_only_what_is_asked(selections):
    x, w, g = random(2, 3, 5), random(4, 3, 2), random(2, 4, 4)
    dx, dw, db = S.convolution_backward(g, x, w, None, [1], [0], [1], False, [0], 1, [False, True, False])
    assert (dx, db) == (None, None)
    assert_close(dw, torch.nn.grad.conv1d_weight(x, w.shape, g))
    assert [problem.direction for problem, _ in selections] == ["wrw"]
    with pytest.raises(ValueError, match=r"grad_output must have shape \[2, 4, 4\]"):
        S.convolution_backward(g[:1], x, w, None, [1], [0], [1], False, [0], 1, [True] * 3)


@pytest.mark.usefixtures("kernels")
def test_views_of_one_shape_do_not_share_a_call():
    memory, w = integers(4000, dtype=torch.float16), integers(8, 8, 3, 3, dtype=torch.float16)
    shape = (2, 8, 4, 4)
    views = [
        memory.as_strided(shape, strides, offset)
        for strides in ((128, 1, 32, 8), (128, 16, 4, 1), (0, 1, 0, 8), (600, 2, 100, 16))
        for offset in (0, 1, 4)
    ]
    for x in [*views, views[0]._neg_view(), torch._efficientzerotensor(shape, dtype=w.dtype, device=WHERE)]:
        expected = F.conv2d(x + torch.zeros(shape, device=WHERE, dtype=torch.float64), w.double(), padding=1)
        assert torch.equal(S.conv2d(x, w, padding=1).double(), expected)


@pytest.mark.usefixtures("kernels")
def test_expanded_and_lazy_gradients():
    x, w = integers(2, 3, 5, 5), integers(4, 3, 3, 3).requires_grad_()
    (summed,) = torch.autograd.grad(S.conv2d(x, w).sum(), w)
    assert torch.equal(summed.double(), torch.autograd.grad(F.conv2d(x.double(), w.double()).sum(), w)[0].double())
    assert not torch.autograd.grad(S.conv2d(x, w).sgn().sum(), w)[0].any()


@pytest.mark.parametrize(
    ("name", "x", "w"),
    [
        ("conv2d", (0, 3, 5, 5), (4, 3, 3, 3)),
        ("conv_transpose1d", (0, 3, 5), (3, 4, 2)),
        ("conv2d", (2, 0, 5, 5), (4, 0, 3, 3)),
    ],
)
def test_empty_tensors(name, x, w):
    tensors = [random(*shape) for shape in (x, w, (4,))]
    y, *gradients = results_and_gradients(getattr(S, name), tensors)
    assert y.shape == getattr(F, name)(*tensors).shape
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_meta_tensors():
    y = S.conv2d(torch.empty(2, 3, 8, 8, device="meta"), torch.empty(4, 3, 3, 3, device="meta"))
    assert (y.shape, y.is_meta) == ((2, 4, 6, 6), True)


@pytest.mark.usefixtures("kernels")
def test_nan_and_infinity_stay_in_their_windows():
    x, w = integers(1, 8, 6, 6), integers(8, 8, 3, 3).abs() + 1
    x[0, 0, 0, 0], x[0, 3, 5, 5] = torch.nan, torch.inf
    expected = F.conv2d(x.double().cpu(), w.double().cpu(), padding=1).float()
    assert_close(S.conv2d(x, w, padding=1).cpu(), expected, equal_nan=True, rtol=0, atol=0)


def test_autocast():
    x, w, bias = (integers(*shape).requires_grad_() for shape in ((2, 3, 5, 5), (4, 3, 3, 3), (4,)))
    with torch.autocast(WHERE.type, torch.bfloat16):
        ours, theirs = S.conv2d(x, w, bias), F.conv2d(x, w, bias)
        assert S.conv2d(x.double(), w.double()).dtype == torch.float64
    assert ours.dtype == torch.bfloat16
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), (x, w, bias)), torch.autograd.grad(theirs.sum(), (x, w, bias)))
    assert S.conv2d(x, w, bias).dtype == torch.float32


def test_deterministic_mode_reaches_the_problem(selections):
    tensors = random(2, 3, 5, 5), random(4, 3, 3, 3), random(4)
    S.conv2d(*tensors)
    torch.use_deterministic_algorithms(True)
    try:
        results_and_gradients(S.conv2d, tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [problem.deterministic for problem, _ in selections] == [False, True, True, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["igemm", "gemm", "vendor"])
def test_tf32_follows_the_convolution_switch_alone(family):
    x, w = random(8, 64, 16, 16, dtype=torch.float32), random(64, 64, 3, 3, dtype=torch.float32)
    truth = F.conv2d(x.double(), w.double())

    def error(allow_tf32):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            return float((S.conv2d(x, w) - truth).norm() / truth.norm())

    torch.set_float32_matmul_precision("high")
    try:
        with solvent.options(solvers={"conv": False, f"conv.{family}": True}):
            assert error(allow_tf32=False) < 2e-6
            assert 2e-5 < error(allow_tf32=True) < 4e-4  # truncating to TF32 would give 7e-4
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_warm_call_selects_nothing_and_backward_keeps_the_options(selections):
    x, w = random(2, 3, 5, 5, grad=True), random(4, 3, 3, 3, grad=True)
    for _ in range(3):
        with solvent.options(workspace_limit=10**6):
            y = S.conv2d(x, w, stride=[1, 1])
        thread = threading.Thread(target=y.sum().backward)
        thread.start()
        thread.join()
    assert [(p.direction, s.workspace_limit) for p, s in selections] == [(d, 10**6) for d in ("fwd", "bwd", "wrw")]


@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each_layer
def test_the_result_can_be_changed_in_place(name, x, w, bias, arguments, vendor):
    tensors = random(*x, grad=True), random(*w), random(bias)
    with solvent.options(vendor=vendor):
        results = [getattr(module, name)(*tensors, **arguments).relu_().sum() for module in (S, F)]
    assert_close(*(torch.autograd.grad(result, tensors[0]) for result in results))


def test_a_stride_given_as_a_tensor_may_change():
    x, w, stride = random(1, 1, 9), random(1, 1, 1), torch.tensor(1)
    assert [S.conv1d(x, w, stride=stride.add_(1)).shape[2] for _ in range(2)] == [5, 3]


def test_precision_switches_are_left_following_their_parent():
    with torch.backends.flags(fp32_precision="tf32"):
        S.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.parametrize("vendor", [False, True])
def test_a_subclass_is_kept(vendor):
    class Image(torch.Tensor):
        pass

    x, w = random(2, 3, 5, 5, grad=True), random(4, 3, 3, 3)
    with solvent.options(vendor=vendor):
        y = S.conv2d(x.as_subclass(Image), w)
        dx, _, _ = S.convolution_backward(y, x, w, None, [1], [0], [1], False, [0], 1, [True, False, False])
    assert (type(y), type(dx)) == (Image, Image)
    assert_close(y.as_subclass(torch.Tensor), F.conv2d(x, w))
    assert_close(dx, torch.autograd.grad(y, x, y)[0])


@pytest.mark.parametrize("find_mode", ["fast", "normal"])
def test_the_default_device_is_irrelevant(find_mode):
    tensors = random(2, 3, 5, 5), random(3, 3, 3, 3)
    gradient = random(2, 3, 7, 7)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    expected = F.conv_transpose2d(*leaves)
    with solvent.options(find_mode=find_mode), torch.device("meta"):
        y = S.conv_transpose2d(*leaves)
        gradients = torch.autograd.grad(y, leaves, gradient)
    assert_close((y, *gradients), (expected, *torch.autograd.grad(expected, leaves, gradient)))


@pytest.mark.parametrize("saved", ["convolution", "bmm"])
def test_selective_checkpointing_does_not_see_find(saved):
    x, w = random(2, 3, 5, 5), random(4, 3, 3, 3, grad=True)

    def block(convolution):
        with solvent.options(find_mode="normal", vendor=True):
            y = convolution(x, w).sin().flatten(2)
        return (y @ y.mT).sin().sum()

    def contexts():
        return create_selective_checkpoint_contexts([getattr(torch.ops.aten, saved).default])

    loss = checkpoint(block, S.conv2d, use_reentrant=False, context_fn=contexts)
    assert_close(torch.autograd.grad(loss, w), torch.autograd.grad(block(F.conv2d), w))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_tracing_and_vmap_are_refused_rather_than_wrong():
    x, w = random(2, 3, 5, 5), random(4, 3, 3, 3)
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none
        with pytest.raises(solvent.SolventError, match="trace"):
            torch.jit.trace(S.conv2d, (x, w))
    with pytest.raises(solvent.SolventError, match=r"torch\.func"):
        torch.func.vmap(lambda image: S.conv2d(image, w))(x)
    with pytest.raises(solvent.SolventError, match="a gradient has no memory"):
        torch.autograd.functional.jacobian(lambda x: S.conv2d(x, w), x, vectorize=True)


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"input": torch.ones(5, 5)}, ValueError, "input"),
        ({"input": torch.ones(2, 5, 5, 5)}, ValueError, "to have 3 channels"),
        ({"input": torch.ones(2, 3, 2, 5)}, ValueError, "weight has a filter"),
        ({"input": torch.ones(2, 3, 0, 5), "padding": 2}, ValueError, "input of shape"),
        ({"input": torch.ones(2, 3, 5, 5).to_sparse()}, ValueError, "input must be a dense"),
        (
            {"input": torch.ones(2, 3, 5, 5).long(), "weight": torch.ones(4, 3, 3, 3).long()},
            ValueError,
            "input has type",
        ),
        ({"weight": torch.ones(4, 3, 3, 3).half()}, ValueError, "weight type"),
        ({"weight": torch.ones(4, 3, 3, 3, device="meta")}, ValueError, "weight device"),
        ({"weight": torch.ones(4, 3, 0, 3)}, ValueError, "weight must have a filter"),
        ({"bias": torch.ones(3)}, ValueError, "bias"),
        ({"stride": (1, 1, 1)}, ValueError, "stride"),
        ({"stride": 1.5}, TypeError, "stride"),
        ({"stride": 10**12}, ValueError, "stride"),
        ({"padding": "full"}, ValueError, "padding"),
        ({"padding": 2**30}, ValueError, "2\\^48"),
        ({"dilation": 0}, ValueError, "dilation"),
        ({"groups": 3}, ValueError, "groups"),
        ({"groups": None}, TypeError, "groups"),
    ],
)
def test_an_illegal_call_names_the_argument(changes, error, named):
    with pytest.raises(error, match=named):
        S.conv2d(**{"input": torch.ones(2, 3, 5, 5), "weight": torch.ones(4, 3, 3, 3)} | changes)


@pytest.mark.parametrize(
    "changes", [{"output_padding": 1}, {"output_padding": -1}, {"padding": "same"}, {"padding": 9}]
)
def test_an_illegal_transposed_call_names_the_argument(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        S.conv_transpose2d(torch.ones(2, 3, 5, 5), torch.ones(3, 4, 3, 3), **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.usefixtures("shipped")
def test_cuda_graph_capture(memory_format, warm):
    """A cold call compiles during capture, but must not search."""
    x, w, bias = (integers(*shape, dtype=torch.float16) for shape in ((4, 32, 9, 9), (16, 32, 3, 3), (16,)))
    tensors = [x.to(memory_format=memory_format), w.to(memory_format=memory_format), bias]

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        y = S.conv2d(*leaves, padding=1)
        return y, *torch.autograd.grad(y, leaves, torch.ones_like(y))

    with solvent.options(find_mode="fast" if warm else "normal"):
        if warm:
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step()
    tensors[0].neg_()
    graph.replay()
    assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_call_uses_the_current_stream_and_never_synchronises():
    x, w = integers(4, 32, 9, 9, dtype=torch.float16), integers(16, 32, 3, 3, dtype=torch.float16)
    expected, late = S.conv2d(x, w), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        S.conv2d(late, w)  # gives the stream its memory, whose allocation would wait
        torch.cuda._sleep(10**9)
        y = S.conv2d(late.copy_(x), w)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", ["driver", "triton"])
def test_threads_share_a_call(launcher, monkeypatch):
    """Triton's launcher is the one that AMD GPUs use."""
    if launcher == "triton":
        monkeypatch.setattr(cuda_driver, "is_plain", lambda binary: False)
    x, w = integers(4, 32, 9, 9, dtype=torch.float16), integers(16, 32, 3, 3, dtype=torch.float16)
    expected = S.conv2d(x, w)
    assert torch.equal(expected, F.conv2d(x.double(), w.double()).half())

    def repeat(scaled):
        return torch.stack([S.conv2d(scaled, w) for _ in range(300)])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(repeat, [x * 2**power for power in range(4)]))
    for power, result in enumerate(results):
        assert (result == expected * 2**power).all()
