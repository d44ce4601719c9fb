"""What the functions of pooling, activations, softmax, the norms and the rest promise beyond right numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import CPU, DEVICE, random
from torch.testing import assert_close

import solvent
from solvent import functional as S
from solvent.core.measure.verification import Checker
from solvent.core.registry import parse_problem
from solvent.errors import UsageError


def _fused_group_norm(M, x, w, b):
    return S.group_norm_activation(x, 2, w, b) if M is S else F.silu(F.group_norm(x, 2, w, b))


def _add_layer_norm(M, x, r, w):
    y, total = S.add_layer_norm(x, r, 6, w) if M is S else (F.layer_norm(x + r, (6,), w), x + r)
    return y + total * total


def _blend(M, x, other, old):
    if M is S:
        return S.tensor_op(x, other, "max", alpha1=0.5, alpha2=-2, addend=old, beta=3)
    return torch.maximum(0.5 * x, -2 * other) + 3 * old


def _top(M):
    return torch if M is F else S


X, CHANNELS = (2, 4, 5, 6), (4,)
CALLS = {
    "max_pool": (lambda M, x: M.max_pool2d(x, 3, 2, 1, ceil_mode=True), X),
    "avg_pool": (lambda M, x: M.avg_pool2d(x, 3, 2, 1, count_include_pad=False), X),
    "adaptive_pool": (lambda M, x: M.adaptive_max_pool2d(x, (2, 4)), X),
    "global_pool": (lambda M, x: M.adaptive_avg_pool2d(x, 1), X),
    "dilated_pool": (lambda M, x: M.max_pool2d(x, (5, 6), (5, 6), 0, 2, True), X),
    "relu6_in_place": (lambda M, x: M.relu6(x * 9, inplace=True), X),
    "leaky_relu": (lambda M, x: M.leaky_relu(x), X),
    "hardtanh": (lambda M, x: M.hardtanh(x, 0.1, math.inf), X),
    "gelu": (lambda M, x: M.gelu(x), X),
    "sigmoid": (lambda M, x: M.sigmoid(x), X),
    "softplus": (lambda M, x: M.softplus(x, 2, 1), X),
    "silu_in_place": (lambda M, x: M.silu(x * 2, inplace=True), X),
    "relu_in_place": (lambda M, x: M.relu(x * 2, inplace=True), X),
    "prelu": (lambda M, x, w: M.prelu(x, w), X, CHANNELS),
    "softmax": (lambda M, x: M.softmax(x, 1), X),
    "log_softmax": (lambda M, x: M.log_softmax(x, -1), X),
    "layer_norm": (lambda M, x, w, b: M.layer_norm(x, (6,), w, b), X, (6,), (6,)),
    "add_layer_norm": (_add_layer_norm, X, X, (6,)),
    "rms_norm": (lambda M, x, w: M.rms_norm(x, (5, 6), w, 1e-5), X, (5, 6)),
    "group_norm_silu": (_fused_group_norm, X, CHANNELS, CHANNELS),
    "instance_norm": (lambda M, x, w: M.instance_norm(x, weight=w), X, CHANNELS),
    "instance_norm_with_bias": (lambda M, x, b: M.instance_norm(x, bias=b), X, CHANNELS),
    "lrn": (lambda M, x: M.local_response_norm(x, 2, 0.5), X),
    "prod": (lambda M, x: _top(M).prod(x, 2), X),
    "amax": (lambda M, x: _top(M).amax(x, (1, 3)), X),
    "max": (lambda M, x: _top(M).max(x, 1)[0], X),
    "vector_norm": (lambda M, x: (S if M is S else torch.linalg).vector_norm(x, 2, (1, 3)), X),
    "mul": (lambda M, x, other: _top(M).mul(x, other), X, (4, 1, 1)),
    "tensor_op": (_blend, X, (6,), (2, 1, 5, 1)),
}
"""A call of `solvent.functional` or `torch.nn.functional`, and its tensors' shapes."""
each_call = pytest.mark.parametrize("name", CALLS)


def inputs(name, dtype=torch.float64, grad=True):
    return [random(*shape, dtype=dtype, grad=grad, seed=i) for i, shape in enumerate(CALLS[name][1:])]


def step(name, module, tensors):
    y = CALLS[name][0](module, *tensors)
    return y, *torch.autograd.grad(y, tensors, random(*y.shape, dtype=y.dtype).to(y.device))


@each_call
@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("view", ["channels_last", "sliced"])
def test_results_gradients_and_layouts_are_pytorchs(name, view):
    x, *others = inputs(name)
    x = x.contiguous(memory_format=torch.channels_last) if view == "channels_last" else x.repeat(1, 1, 1, 2)[..., 1::2]
    # On the CPU, as PyTorch's padded average pooling has wrong gradients in channels last on a GPU.
    ours, theirs = step(name, S, [x, *others]), step(name, F, [tensor.cpu() for tensor in (x, *others)])
    assert_close(ours, theirs, check_device=False)
    if view == "channels_last" and name not in ("group_norm_silu", "lrn", "dilated_pool", "rms_norm"):  # theirs vary
        assert ours[0].stride() == theirs[0].stride()


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if len(call) > 2])
@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.parametrize("others_train", [False, True])
def test_each_gradient_can_be_had_alone(name, vendor, others_train):
    tensors = inputs(name)
    tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    y, *expected = step(name, F, [tensor.cpu() for tensor in tensors])
    for i, gradient in enumerate(expected):
        given = [tensor.detach().requires_grad_(others_train or i == j) for j, tensor in enumerate(tensors)]
        with solvent.options(vendor=vendor):
            found = torch.autograd.grad(CALLS[name][0](S, *given), given[i], random(*y.shape, dtype=y.dtype))
        assert_close(found[0], gradient, check_device=False)


@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (2, 1, 3, 3)])
def test_group_norm_trains_its_weight_on_an_input_of_either_layout(shape):
    x, weight = random(*shape, dtype=torch.float64), random(shape[1], dtype=torch.float64, grad=True)
    with solvent.options(vendor=True):
        y = S.group_norm(torch.empty_like(x, memory_format=torch.channels_last).copy_(x), 1, weight)
    assert_close(*(torch.autograd.grad(each, weight, x) for each in (y, F.group_norm(x, 1, weight))))


@pytest.mark.usefixtures("each_path")
def test_a_subnormal_sigmoid_has_a_finite_logarithm():
    x = torch.linspace(-88.5, -87, 8, device=DEVICE.torch_device)
    assert_close(S.sigmoid(x).double().log(), x.double(), rtol=0, atol=1e-4)


@each_call
def test_second_and_forward_derivatives(name):
    tensors = inputs(name)

    def call(*tensors):
        return CALLS[name][0](S, *tensors)

    assert torch.autograd.gradcheck(call, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)


@each_call
@pytest.mark.parametrize("vendor", [False, True])
def test_the_result_can_be_changed_in_place_if_pytorchs_can(name, vendor):
    def gradient(module, tensors):
        try:
            return torch.autograd.grad(CALLS[name][0](module, *tensors).mul_(2).square().sum(), tensors)
        except RuntimeError as error:
            return "modified by an inplace" in str(error)

    with solvent.options(vendor=vendor):  # on a GPU, PyTorch cannot differentiate an instance norm with only a bias
        ours, theirs = gradient(S, inputs(name)), gradient(F, [tensor.cpu() for tensor in inputs(name)])
    if theirs is not True:
        assert_close(ours, theirs, check_device=False)


@each_call
def test_autocast_gives_pytorchs_types(name):
    tensors = inputs(name, torch.bfloat16, grad=False)
    with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
        assert CALLS[name][0](S, *tensors).dtype == CALLS[name][0](F, *tensors).dtype


def test_a_gradient_penalty_passes_through_an_empty_group_norm():
    x, weight = random(0, 4, 3, 3, grad=True), random(4, grad=True)
    (dx,) = torch.autograd.grad(S.group_norm(x, 2, weight).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(dx.square().sum(), (x, weight)), (x, torch.zeros_like(weight)))


@each_call
def test_empty_meta_and_inference_tensors(name):
    call, tensors = CALLS[name][0], inputs(name, grad=False)
    expected = call(F, *tensors)
    assert call(S, *(t[:0] if t.dim() == 4 else t for t in tensors)).shape == expected[:0].shape
    assert call(S, *(t.to("meta") for t in tensors)).shape == expected.shape
    with torch.inference_mode():
        assert_close(call(S, *(t.clone() for t in tensors)), expected)


@each_call
@pytest.mark.usefixtures("each_path")
def test_nan_spreads_as_in_pytorch(name):
    tensors = inputs(name, torch.float32, grad=False)
    tensors[0][1, 2, 3, 4] = math.nan
    assert torch.equal(*(CALLS[name][0](module, *tensors).isnan() for module in (S, F)))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("function", ["softmax", "log_softmax"])
@pytest.mark.parametrize("length", [40, 70_000])
def test_rows_that_hold_infinities(function, length):
    x = random(4, length, dtype=torch.float32)
    x[0, : length - 3] = x[1] = -math.inf
    x[2, 5] = math.inf
    assert_close(getattr(S, function)(x, 1), getattr(F, function)(x, 1), equal_nan=True)


@pytest.mark.usefixtures("each_path")
def test_softmax_takes_several_dimensions_together():
    x = random(*X)
    assert_close(S.softmax(x, (1, 2, 3)), x.flatten(1).softmax(1).view(X))


@pytest.mark.usefixtures("each_path")
def test_indices_name_the_first_of_equal_extremes_and_follow_nan():
    x = random(2, 3, 9, 9, dtype=torch.float32).round()
    x[0, 0], x[1, 1, 4, 4] = -math.inf, math.nan
    for call in (lambda M, x: M.max_pool2d(x, 3, 2, 1, return_indices=True), lambda M, x: _top(M).max(x, 2)):
        assert_close([t.cpu() for t in call(S, x)], list(call(F, x.cpu())), equal_nan=True)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("shape", [(3, 4, 8, 8), (1, 4, 100, 200)], ids=["held", "long"])
def test_norms_keep_their_digits_at_a_large_offset(shape):
    x = random(*shape, dtype=torch.float32) + 1e4
    for call in (lambda M, x: M.group_norm(x, 2), lambda M, x: M.layer_norm(x, shape[2:])):
        assert_close(call(S, x), call(F, x.double()).float(), rtol=0, atol=4e-6)


@pytest.mark.skipif(DEVICE.is_gpu, reason="the CPU's default")
@pytest.mark.parametrize("name", sorted({*CALLS} - {"lrn", "tensor_op", "instance_norm_with_bias"}))
def test_on_the_cpu_a_call_goes_to_pytorch_unless_it_is_watched(name):
    def is_solvents(**settings):
        with solvent.options(vendor=True, **settings):
            assert_close(ours := step(name, S, inputs(name)), step(name, F, inputs(name)))
        nodes = [ours[0].grad_fn]
        for node in nodes:
            nodes += [following for following, _ in node.next_functions if following]
        return any("Solvent" in node.name() for node in nodes)

    assert (is_solvents(), is_solvents(check_numerics="raise")) == (False, True)


def test_instance_norm_updates_running_statistics():
    x = random(*X)
    ours, theirs = ([random(4), random(4).abs()] for _ in range(2))
    assert_close(S.instance_norm(x, *ours, momentum=0.3), F.instance_norm(x, *theirs, momentum=0.3))
    assert_close(ours, theirs)


@pytest.mark.usefixtures("each_path")
def test_gelu_is_as_exact_as_fp32_allows():
    x = torch.linspace(-12, 12, 4001, device=DEVICE.torch_device)
    x[0], x[-1] = -3e38, 3e38 / 2
    assert ((S.gelu(x) - F.gelu(x.double())).abs() <= 4e-7 * x.abs()).all()


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("is_learned", [False, True])
def test_a_factor_without_dimensions_keeps_its_range(is_learned):
    x = torch.tensor([2**-10, 0, 0.5], dtype=torch.float16, device=DEVICE.torch_device)
    factor = torch.tensor(65536.0, requires_grad=is_learned)
    for y in (S.mul(x, factor), S.mul(factor, x)):
        assert (y.dtype, y.tolist()) == (torch.float16, [64, 0, 32768])


def test_a_product_keeps_only_the_factor_that_it_needs():
    x, mask = random(8, grad=True), random(8, seed=1)
    y = S.mul(changed := x * 1, mask)
    changed.add_(1)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], mask)


@pytest.mark.usefixtures("each_path")
def test_an_extreme_that_is_nan_shows_in_the_gradient():
    x = torch.tensor([[1, math.nan, 2], [1, 3, 3]], device=DEVICE.torch_device, requires_grad=True)
    assert_close(*(torch.autograd.grad(top.amax(x, 1).sum(), x) for top in (S, torch)), equal_nan=True)


def test_a_norm_takes_parameters_of_any_type():
    x, weight = random(3, 8, dtype=torch.float32), random(8, dtype=torch.bfloat16, grad=True)
    y = S.rms_norm(x, 8, weight)
    assert_close(y, F.rms_norm(x, (8,), weight.float()))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.bfloat16


def test_transform_changes_layout_and_type():
    x = random(*X, dtype=torch.float32)
    y = S.transform(x, torch.float16, torch.channels_last, alpha=2)
    assert_close(y, (2 * x).to(torch.float16, memory_format=torch.channels_last), check_stride=True)


def test_in_place_on_a_leaf_is_refused_before_anything_changes():
    x = random(8, grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        S.relu(x, inplace=True)
    assert torch.equal(x, random(8))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: S.activation(x, "rleu"), UsageError, "nearest is 'relu'"),
        (lambda x: S.relu(x.long()), UsageError, "torch.int64"),
        (lambda x: S.softmax(x, 4), IndexError, "out of range"),
        (lambda x: S.max_pool2d(x, 9), UsageError, "does not fit"),
        (lambda x: S.avg_pool2d(x, 2.5), TypeError, "kernel_size"),
        (lambda x: S.layer_norm(x, (5,)), UsageError, "normalized_shape"),
        (lambda x: S.group_norm(x, 3), UsageError, "divisible"),
        (lambda x: S.local_response_norm(x, 0), UsageError, "size=0"),
        (lambda x: S.dropout(x, 1.5), UsageError, "between 0 and 1"),
        (lambda x: S.reduce(x, "median"), UsageError, "op must be"),
        (lambda x: S.sum(x, (1, -3)), UsageError, "multiple times"),
        (lambda x: S.add(x, x[..., :2]), UsageError, "do not broadcast"),
        (lambda x: S.transform(x, torch.int8), UsageError, "dtype must be"),
    ],
)
def test_an_illegal_call_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(random(*X))


@pytest.mark.gpu
@each_call
def test_a_cuda_graph_replays_a_step_without_synchronising(name):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        tensors = inputs(name)
        gradient = step(name, S, tensors)[0].detach()

        def run(module, tensors):
            y = CALLS[name][0](module, *tensors)
            return y, *torch.autograd.grad(y, tensors, gradient.to(y.device))

        run(S, tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = run(S, tensors)
        tensors[0].detach().mul_(-0.5)
        graph.replay()
        assert_close(captured, run(F, [tensor.cpu() for tensor in tensors]), check_device=False)


@pytest.mark.parametrize("vendor", [True, False])
def test_padding_may_reach_half_of_a_dilated_window(vendor):
    x = random(2, 3, 8, 8)
    with solvent.options(vendor=vendor):
        assert_close(S.max_pool2d(x, 3, 1, 2, 2), F.max_pool2d(F.pad(x, (2,) * 4, value=-torch.inf), 3, 1, 0, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("sizes", [(4096,), (64, 64), (2, 64, 32)], ids=len)
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_long_average_is_not_summed_in_16_bits(dtype, channels_last, sizes, adaptive):
    def average(module, x):
        pool = getattr(module, f"{'adaptive_' * adaptive}avg_pool{len(sizes)}d")
        return pool(x, (*[1] * (len(sizes) - 1), 2) if adaptive else (*sizes[:-1], sizes[-1] // 2))

    x = random(2, 20, *sizes, dtype=dtype).abs()
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    with solvent.options(vendor=True):
        assert_close(average(S, x), average(F, x.double()).to(dtype))


@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize("is_view", [(True, False), (False, True)], ids=["input", "gradient"])
def test_group_norm_of_a_view_with_a_size_of_1(vendor, place, is_view):
    def outcome(module):
        y = module.group_norm(x, 2, weight, bias)
        return y, *torch.autograd.grad(y, (x, weight, bias), gradient)

    views = [random(3, 7, 4, seed=seed).mT.unsqueeze(place) for seed in range(2)]
    x, gradient = (
        each if keeps else torch.empty_like(each, memory_format=torch.channels_last).copy_(each)
        for each, keeps in zip(views, is_view, strict=True)
    )
    x, weight, bias = x.requires_grad_(), random(4, grad=True), random(4, seed=1, grad=True)
    with solvent.options(vendor=vendor):
        ours = outcome(S)
    x, gradient = x.contiguous(), gradient.contiguous()
    assert_close(ours, outcome(F))


@pytest.mark.parametrize("shape", [(2, 32, 64, 64), (2, 1024, 1, 1), (2, 16, 8, 8, 8)], ids=str)
def test_group_norm_in_channels_last_far_from_zero(shape):
    x = (random(*shape, dtype=torch.float32) / 100 + 100).movedim(1, -1).contiguous().movedim(-1, 1)
    with solvent.options(vendor=True):
        assert_close(S.group_norm(x, 8).double(), F.group_norm(x.double(), 8), atol=5e-3, rtol=0)


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_checking_a_huge_window_takes_few_operators(direction):
    """A first call waits for the reference, and on a GPU each operator is a launch."""
    problem = parse_problem(f"pool {direction} fp32 x=1x2x600x600 mode=avg output=2")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Checker(problem, CPU)
    assert 0 < len(profile.events()) < 2000
