"""torch.compile, torch.export and make_fx, through the operators in `torch.ops.solvent`."""

import pytest
import torch
from support.helpers import DEVICE, THOROUGH, Planted, random, run_python
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import solvent
from solvent import functional as S
from solvent.errors import NotApplicableError

LAST = torch.channels_last
# Inductor takes seconds for each graph.
BACKENDS = ["aot_eager", "inductor"] if THOROUGH else ["aot_eager"]


def line(x):
    return x[:, :, 0]


def volume(x):
    return torch.stack((x, x.flip(0), x.flip(1)), 2)


def conv_backward(x, w, v, m, s):
    layer = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    return S.convolution_backward(x.sin(), x, w.to(x.dtype), None, *layer, [True, False, True])


# Each takes an image of 4 channels, a 4x4x3x3 weight, a vector, and a running mean and variance.
CASES = {
    "conv1d": lambda x, w, v, m, s: S.conv1d(line(x), line(w), v, 2),
    "conv2d": lambda x, w, v, m, s: S.conv2d(x, w, v, 2, 1),
    "conv2d same": lambda x, w, v, m, s: S.conv2d(x, w[:, :1, :2], None, padding="same", groups=4),
    "conv2d unbatched": lambda x, w, v, m, s: S.conv2d(x[0], w),
    "conv3d": lambda x, w, v, m, s: S.conv3d(volume(x), volume(w), v, dilation=(1, 2, 1)),
    "conv_transpose1d": lambda x, w, v, m, s: S.conv_transpose1d(line(x), line(w)),
    "conv_transpose2d": lambda x, w, v, m, s: S.conv_transpose2d(x, w, v, 2, 1, 1),
    "conv_transpose3d": lambda x, w, v, m, s: S.conv_transpose3d(volume(x), volume(w), v),
    "convolution": lambda x, w, v, m, s: S.convolution(x, w, v, [1, 2], [1, 0], [1, 1], False, [0, 0], 1),
    "convolution_backward": conv_backward,
    "convolution_activation": lambda x, w, v, m, s: S.convolution_activation(x, w, v, 1, 1, residual=x, alpha=0.5),
    "convolution_activation relu6": lambda x, w, v, m, s: S.convolution_activation(x, w, activation="relu6"),
    "convolution_activation silu": lambda x, w, v, m, s: S.convolution_activation(
        x, w, transposed=True, activation="silu", residual=v[:, None, None], beta=2
    ),
    "batch_norm": lambda x, w, v, m, s: S.batch_norm(x, m, s, v, v.cos(), True, 0.3),
    "batch_norm frozen": lambda x, w, v, m, s: S.batch_norm(x, m, s, v),
    "batch_norm_activation": lambda x, w, v, m, s: S.batch_norm_activation(x, m, s, v, v, True, residual=x.sin()),
    "batch_norm_activation silu": lambda x, w, v, m, s: S.batch_norm_activation(
        x, None, None, w[:, 0, 0, 0], training=True, activation="silu"
    ),
    "native_batch_norm": lambda x, w, v, m, s: S.native_batch_norm(x, v, None, m, s, True, 0.1, 1e-3),
    "native_batch_norm_backward": lambda x, w, v, m, s: S.native_batch_norm_backward(
        x.sin().detach(), x.detach(), v.detach(), None, None, m, s, True, 1e-3, [True, True, False]
    ),
    "unfold": lambda x, w, v, m, s: S.unfold(x, (3, 2), padding=1, stride=2),
    "fold": lambda x, w, v, m, s: S.fold(x.flatten(2), (x.shape[2] + 1, x.shape[3] + 1), 2),
    "max_pool1d": lambda x, w, v, m, s: S.max_pool1d(line(x), 2, return_indices=True),
    "max_pool2d": lambda x, w, v, m, s: S.max_pool2d(x, 3, 2, 1),
    "max_pool3d": lambda x, w, v, m, s: S.max_pool3d(volume(x), 2, 3, ceil_mode=True),
    "avg_pool1d": lambda x, w, v, m, s: S.avg_pool1d(line(x)[0], 3, 1, 1),
    "avg_pool2d": lambda x, w, v, m, s: S.avg_pool2d(x, 3, 2, 1, True, False),
    "avg_pool2d whole": lambda x, w, v, m, s: S.avg_pool2d(x, x.shape[2:]),
    "avg_pool3d": lambda x, w, v, m, s: S.avg_pool3d(volume(x), 2, divisor_override=3),
    "adaptive_max_pool1d": lambda x, w, v, m, s: S.adaptive_max_pool1d(line(x), 3),
    "adaptive_max_pool2d": lambda x, w, v, m, s: S.adaptive_max_pool2d(x, 1, True),
    "adaptive_max_pool3d": lambda x, w, v, m, s: S.adaptive_max_pool3d(volume(x), (2, None, 3)),
    "adaptive_avg_pool1d": lambda x, w, v, m, s: S.adaptive_avg_pool1d(line(x), x.shape[3] // 2),
    "adaptive_avg_pool2d": lambda x, w, v, m, s: S.adaptive_avg_pool2d(x, 1),
    "adaptive_avg_pool3d": lambda x, w, v, m, s: S.adaptive_avg_pool3d(volume(x), 2),
    "layer_norm": lambda x, w, v, m, s: S.layer_norm(x.movedim(1, -1), [4], v, v.cos()),
    "add_layer_norm": lambda x, w, v, m, s: S.add_layer_norm(x, x.sin(), x.shape[2:]),
    "rms_norm": lambda x, w, v, m, s: S.rms_norm(x.movedim(1, -1), 4, v),
    "group_norm": lambda x, w, v, m, s: S.group_norm(x, 2, v, v.cos()),
    "group_norm_activation": lambda x, w, v, m, s: S.group_norm_activation(x, 2, v),
    "instance_norm": lambda x, w, v, m, s: S.instance_norm(x, m, s, v),
    "local_response_norm": lambda x, w, v, m, s: S.local_response_norm(x, 3, 0.5),
    "interpolate": lambda x, w, v, m, s: (
        S.interpolate(x, scale_factor=2),
        S.interpolate(x, (x.shape[2] + 3, 5), mode="bicubic", align_corners=True),
        S.interpolate(x, scale_factor=0.7, mode="bilinear"),
    ),
    "softmax log_softmax": lambda x, w, v, m, s: (S.softmax(x, 1), S.log_softmax(x, (2, 3), dtype=torch.float64)),
    "sum mean prod": lambda x, w, v, m, s: (S.sum(x), S.mean(x, (2, 3), True), S.prod(x, 1)),
    "min max amin amax": lambda x, w, v, m, s: (S.min(x, 1).values, S.max(x, 2), S.amin(x), S.amax(x, (0, 3))),
    "argmin argmax": lambda x, w, v, m, s: (S.argmin(x), S.argmax(x, 1)),
    "reduce vector_norm": lambda x, w, v, m, s: (S.reduce(x, "absmax", 2, True, True), S.vector_norm(x, 2, 1)),
    "relu relu6 silu hardswish": lambda x, w, v, m, s: S.relu(S.relu6(x) - S.silu(x * 2, True), True) + S.hardswish(x),
    "hardtanh leaky_relu elu": lambda x, w, v, m, s: S.hardtanh(x, -0.5, 2) + S.leaky_relu(x, 0.2) + S.elu(x, 0.5),
    "gelu sigmoid tanh softplus": lambda x, w, v, m, s: S.gelu(x, "tanh") + S.sigmoid(x) + S.tanh(S.softplus(x, 2)),
    "activation prelu": lambda x, w, v, m, s: S.activation(x, "power:1:0.5:2") + S.prelu(x, v),
    "dropout": lambda x, w, v, m, s: (S.dropout(x, 1.0), S.dropout(x, 0.5, False) + 1),
    "add mul": lambda x, w, v, m, s: S.mul(S.add(x, v[:, None, None], alpha=2), v[0].detach().cpu()),
    "minimum maximum": lambda x, w, v, m, s: S.maximum(S.minimum(x, x.cos()), x.sin()),
    "tensor_op": lambda x, w, v, m, s: S.tensor_op(x, 3, "max", alpha1=2.0, addend=x, beta=0.5),
    "transform": lambda x, w, v, m, s: S.transform(x, torch.float64, LAST, alpha=0.5),
}
ELEMENT_WISE = list(CASES)[list(CASES).index("relu relu6 silu hardswish") :]


@pytest.fixture(autouse=True)
def _fresh_graphs():
    torch.compiler.reset()


def operands(n=2, height=7, width=10, layout=torch.contiguous_format, dtype=torch.float64):
    x = random(n, 4, height, width, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    w, v = random(4, 4, 3, 3, dtype=dtype, grad=True), random(4, dtype=dtype, grad=True)
    return x, w, v, random(4, dtype=dtype, seed=1), random(4, dtype=dtype, seed=2).abs() + 0.5


def step(function, *arguments, **settings):
    """The results, the gradients and the running statistics."""
    given = operands(*arguments, **settings)
    results = [result for result in tree_leaves(function(*given)) if result is not None]
    if losses := [result.sin().sum() for result in results if result.requires_grad]:
        sum(losses).backward()
    return results, [torch.zeros_like(t) if t.grad is None else t.grad for t in given[:3]], given[3:]


def assert_same_step(compiled, function, *arguments):
    found, expected = step(compiled, *arguments), step(function, *arguments)
    assert_close(found, expected)
    for a, b in zip(found[0], expected[0], strict=True):
        assert a.squeeze().stride() == b.squeeze().stride()


def network(x, w, v, m, s):
    y = S.batch_norm_activation(S.conv2d(x, w, None, 1, 1), m, s, v, v, True, residual=x)
    return S.group_norm(S.max_pool2d(y, 3, 2, 1), 2, v)


class Calls(TorchDispatchMode):
    """Collects the calls of Solvent's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "solvent":
            self.seen.append((operator, tree_map_only(torch.Tensor, torch.clone, arguments)))
        return operator(*arguments, **(keywords or {}))


def traced_step(function):
    """A graph of the forward and the backward pass."""

    def both(*given):
        results = [result for result in tree_leaves(function(*given)) if result is not None]
        losses = [result.sin().sum() for result in results if result.requires_grad]
        return results, losses and torch.autograd.grad(losses, given[:3], allow_unused=True)

    return make_fx(both, tracing_mode="fake")(*operands(layout=LAST))


def operators_in(graph):
    return [node.target.name() for node in graph.nodes if getattr(node.target, "namespace", None) == "solvent"]


def recurrent(function, gates, states=1):
    def run(x):
        h, weights = x[:1].cos(), [x[0, :1].sin().T.expand(4, 4).repeat(gates, 1) / k for k in (2, 3)]
        return function(x, [h, -h] if states == 2 else h, weights, False, 1, 0.0, False, False, False)

    return run


def aligned(function):
    return lambda x: function(x, torch.tensor([[1, 2], [3, 3]]), torch.tensor([5, 4]), torch.tensor([2, 2]))


SEQUENCE_CASES = {
    "lstm": recurrent(S.lstm, 4, 2),
    "gru": recurrent(S.gru, 3),
    "rnn_tanh": recurrent(S.rnn_tanh, 1),
    "rnn_relu": recurrent(S.rnn_relu, 1),
    "ctc_loss": aligned(lambda x, *rest: S.ctc_loss(x.log_softmax(2), *rest)),
    "ctc_loss_with_logits": aligned(S.ctc_loss_with_logits),
    "scaled_dot_product_attention": lambda x: S.scaled_dot_product_attention(x, x.sin(), x.cos()),
    "fp8_attention": lambda x: [each.float() for each in S.fp8_attention(*[x[None].to(torch.float8_e4m3fn)] * 3)],
}


def test_the_cases_cover_every_function():
    assert {word for name in CASES | SEQUENCE_CASES for word in name.split()} >= set(S.__all__)


@pytest.mark.parametrize("name", SEQUENCE_CASES)
def test_a_function_of_sequences_is_one_graph(name):
    x, function = random(5, 2, 4, dtype=torch.float32), SEQUENCE_CASES[name]
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.sampled(19)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("backend", "layout"), list(zip(BACKENDS, (torch.contiguous_format, LAST), strict=False)), ids=BACKENDS
)
def test_one_graph_serves_all_sizes(backend, layout, name):
    compiled = torch.compile(CASES[name], fullgraph=True, dynamic=True, backend=backend)
    assert_same_step(compiled, CASES[name], 2, 7, 10, layout)
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ((5, 12, 6), (3, 9, 9)):
            assert_same_step(compiled, CASES[name], *sizes, layout)


@pytest.mark.parametrize("name", CASES)
def test_fake_tensors_get_the_real_results_layouts(name):
    def layouts(results):
        return [(t.shape, t.squeeze().stride(), t.dtype) for t in tree_leaves(results) if t is not None]

    real = operands(layout=LAST)
    with FakeTensorMode() as mode:
        found = CASES[name](*map(mode.from_tensor, real))
    assert layouts(found) == layouts(CASES[name](*real))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_network_stops_recompiling_once_its_sizes_have_varied(backend):
    compiled = torch.compile(network, fullgraph=True, backend=backend)
    for i, sizes in enumerate(((2, 7, 10), (3, 9, 6), (5, 6, 11), (4, 8, 8))):
        with torch.compiler.set_stance("default" if i < 2 else "fail_on_recompile"):
            assert_same_step(compiled, network, *sizes, LAST)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("path", ["kernels", "vendor"])
def test_other_solvers_keep_the_promised_layouts(path, request):
    expected = step(network, layout=LAST)
    if path == "kernels":
        request.getfixturevalue("kernels")
    with solvent.options(vendor=path == "vendor"):
        assert_close(step(torch.compile(network, fullgraph=True, backend=BACKENDS[-1]), layout=LAST), expected)


def test_nothing_is_computed_twice():
    graphs = []

    def keep(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module)

    def function(x, w, v, m, s):
        return S.batch_norm(S.convolution_activation(x, w, v, activation="silu"), None, None, v, training=True)

    step(torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=keep, bw_compiler=keep)))
    conv, norm = "solvent::conv", "solvent::batch_norm"
    assert list(map(operators_in, graphs)) == [[conv, norm], [norm, conv, conv, conv]]


@pytest.mark.sampled(28)
@pytest.mark.parametrize("name", [name for name in CASES if name not in ELEMENT_WISE][::-1])
def test_the_operators_pass_opcheck(name):
    graph = traced_step(CASES[name])
    with torch.no_grad(), Calls() as calls:
        graph(*operands(layout=LAST))
    assert calls.seen
    for operator, (tensors, *rest) in calls.seen:
        statistics = 2 * ('"running"' in rest[-3] and "update" not in operator.name())
        for tensor in tensors[: len(tensors) - statistics]:
            tensor.requires_grad_(tensor.is_floating_point())
        torch.library.opcheck(operator, (tensors, *rest))


def test_element_wise_functions_are_left_to_the_compiler():
    for name in ELEMENT_WISE[::3]:
        assert not operators_in(traced_step(CASES[name]).graph)


@pytest.mark.sampled(56)
@pytest.mark.parametrize("name", [name for name in CASES if name != "dropout"][1:])
def test_autocast_gives_the_types_that_it_does_eagerly(name):
    def function(*given):
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
            return CASES[name](given[0].bfloat16(), *given[1:])

    found, expected = (
        step(each, dtype=torch.float32)
        for each in (torch.compile(function, fullgraph=True, backend="aot_eager"), function)
    )
    assert [t.dtype for t in tree_leaves(found)] == [t.dtype for t in tree_leaves(expected)]
    if name not in (*ELEMENT_WISE, "convolution_activation silu", "group_norm_activation"):  # those round elsewhere
        assert_close(found, expected)


def test_a_graph_and_its_backward_pass_keep_the_options_of_the_call(plant):
    planted = plant(Planted(lambda run, *arguments: run(*arguments[:3]), "wrw"))
    compiled = torch.compile(CASES["conv2d"], fullgraph=True, backend=BACKENDS[-1])
    step(compiled)
    calls = planted.calls
    with solvent.options(solvers={"conv.planted": False}):
        y = compiled(*operands())
    y.sum().backward()
    assert planted.calls == calls > 0
    step(compiled)
    assert planted.calls == calls + 1
    with solvent.options(solvers={"conv": False}), torch.no_grad(), pytest.raises(NotApplicableError):
        compiled(*operands())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("numbers", [(0.25, 0.5, 0.75), (2, 3)])
def test_numbers_that_vary_between_calls_take_effect(numbers):
    def with_float(x, number):
        y = S.batch_norm(S.leaky_relu(x, number), None, None, training=True, eps=number)
        return S.tensor_op(S.dropout(y, number, False), number, "add", alpha1=number)

    def with_integer(x, n):
        y = S.conv2d(x, x[:, : 6 // n, :2, :2].repeat(3, 1, 1, 1), None, n, n, n, n)
        y = S.group_norm(S.max_pool2d(y, n, n + 1, 1, n - 1, True), n)
        y = S.softmax(S.local_response_norm(S.add(y, n, alpha=n), n), n)
        return S.sum(S.hardtanh(y, -n, n), n), S.unfold(x, n, n, n, n), S.avg_pool2d(x, n, divisor_override=n)

    function, x = with_float if isinstance(numbers[0], float) else with_integer, random(2, 6, 13, 11)
    compiled = torch.compile(function, fullgraph=True, backend=BACKENDS[-1])
    for number in numbers:
        assert_close(compiled(x, number), function(x, number))


def test_dropout_has_one_mask_for_both_passes_and_another_for_the_next_call():
    compiled = torch.compile(S.dropout, fullgraph=True, backend=BACKENDS[-1])
    x = torch.ones(256, device=DEVICE.torch_device, requires_grad=True)
    y = compiled(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert y.unique().tolist() == [0, 2]
    assert not torch.equal(y, compiled(x))


def test_checkpointing_updates_the_statistics_once():
    compiled = torch.compile(
        lambda *given: checkpoint(network, *given, use_reentrant=False), fullgraph=True, backend=BACKENDS[-1]
    )
    assert_same_step(compiled, network)


def test_an_illegal_call_names_its_argument():
    with pytest.raises(RuntimeError, match="expected bias to be 1-dimensional with 4 elements"):
        torch.compile(lambda x, w, v, m, s: S.conv2d(x, w, v[:3]), fullgraph=True, backend="aot_eager")(*operands())


def test_a_recorded_graph_takes_other_strides_and_alignments_but_no_other_shapes():
    graph = make_fx(network)(*operands())

    def displaced(*given):
        return [t.new_zeros(t.numel() + 1)[1:].view(t.shape).copy_(t) for t in given]

    with torch.no_grad():
        given, expected = displaced(*operands()), operands()
        given[0] = given[0].contiguous(memory_format=LAST)
        assert_close((graph(*given), given[3:]), (network(*expected), expected[3:]), check_stride=True)
        with pytest.raises(solvent.SolventError, match="the graph recorded 'conv fwd"):
            graph(*operands(3))


def test_an_exported_program_is_saved_and_trained_at_other_sizes(tmp_path):
    class Network(torch.nn.Module):
        def forward(self, x, w, v, m, s):
            return network(x, w, v, m, s)

    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Network(), operands(), dynamic_shapes=(free, None, None, None, None))
    torch.export.save(program, tmp_path / "network.pt2")
    assert_same_step(torch.export.load(tmp_path / "network.pt2").module(), network, 3, 9, 6)


@pytest.mark.parametrize("kind", ["solution", "plan"])
def test_solutions_and_plans_break_the_graph_and_refuse_other_tracers(kind):
    solution = solvent.Solution("activation fwd fp64 x=2x3x4x5 function=relu", "activation.composed.fwd")
    relu, x = solution if kind == "solution" else solvent.FusionPlan().activation("relu"), random(2, 3, 4, 5)
    assert_close(torch.compile(lambda x: relu(x + 1) * 2, backend="eager")(x), (x + 1).relu() * 2)
    with pytest.raises(solvent.SolventError, match="cannot be traced"):
        make_fx(lambda x: relu(x))(x)


def test_eager_calls_load_no_compiler_and_call_no_operator():
    script = """
import sys, torch, solvent
x = torch.ones(2, 2, 4, 4, requires_grad=True)
with torch.autocast("cpu"):
    solvent.functional.max_pool2d(solvent.functional.conv2d(x, x), 1).sum().backward()
print("torch._dynamo" in sys.modules)
"""
    assert run_python("-c", script).stdout == "False\n"
    with Calls() as calls:
        step(network)
    assert not calls.seen


@pytest.mark.gpu
def test_inductor_replays_the_operators_as_a_cuda_graph():
    def untracked(x, w, v, m, s):
        """Inductor captures no graph that changes its inputs."""
        return network(x, w, v, None, None)

    compiled = torch.compile(untracked, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(compiled, untracked, 2, 7, 10, LAST)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
