"""The recurrent functions against PyTorch's."""

import copy

import hypothesis
import pytest
import torch
from support.helpers import DEVICE, H100
from support.rnn import layers_on_solvent
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

import solvent
from solvent import functional
from solvent.core import registry
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options, resolved
from solvent.core.solver import Solution
from solvent.errors import UsageError

WHERE = DEVICE.torch_device
FUNCTIONS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn_tanh", "RNN_RELU": "rnn_relu"}
MODULES = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
    "projected without bias": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 3, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}
SOLVER_FAMILIES = ("persistent", "direct", "composed")


def run(module, x, hx=None, dropout=0.0):
    """What the module's `forward` returns, as a flat tuple, by Solvent's function."""
    function = getattr(functional, FUNCTIONS[module.mode])
    shared = (
        hx,
        list(module.parameters()),
        module.bias,
        module.num_layers,
        dropout,
        module.training,
        module.bidirectional,
    )
    if isinstance(x, PackedSequence):
        return function(x.data, x.batch_sizes, *shared)
    return function(x, *shared, module.batch_first)


def in_pytorch(module, x, hx=None):
    y, states = module(x, hx)
    return y.data if isinstance(y, PackedSequence) else y, *tree_leaves(states)


def inputs_for(module, form="padded", steps=4, batch=3):
    """An input and initial states, large enough to drive the gates out of their linear range."""
    like, layers = module.weight_ih_l0, module.num_layers * (1 + module.bidirectional)
    samples = () if form == "unbatched" else (batch,)
    x = 3 * torch.randn(steps, *samples, module.input_size).to(like)
    if form == "packed":
        x = pack_padded_sequence(x, torch.linspace(steps, 1, batch).long())
    elif module.batch_first and samples:
        x = x.transpose(0, 1).contiguous()
    h, c = (
        torch.randn(layers, *samples, n).to(like) for n in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return x, (h, c) if module.mode == "LSTM" else h


def with_gradients(forward, module, x, hx):
    """The results, and the gradients of a weighted sum of them, for copies of the inputs in the module's type."""
    like = module.weight_ih_l0

    def converted(tensor):
        return tensor.detach().to(like).requires_grad_() if tensor.is_floating_point() else tensor

    x, hx = tree_map_only(torch.Tensor, converted, (x, hx))
    results = forward(module, x, hx)
    weights = [(torch.arange(each.numel()).view(each.shape) % 5 - 2).to(each) for each in results]
    leaves = [t for t in tree_leaves((x, hx)) if t is not None and t.requires_grad]
    return *results, *torch.autograd.grad(results, [*leaves, *module.parameters()], weights)


def assert_like_pytorch(module, x, hx, tolerance):
    expected = with_gradients(in_pytorch, copy.deepcopy(module).to("cpu", torch.float64), x, hx)
    for ours, theirs in zip(with_gradients(run, module, x, hx), expected, strict=True):
        assert ours.dtype == module.weight_ih_l0.dtype
        scale = max(1.0, float(theirs.detach().abs().max()))
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=tolerance * scale)


@pytest.fixture
def only(monkeypatch, request):
    """Returns a function that leaves one family of solvers on, so that no other can stand in for it."""

    def choose(family):
        if family != "composed":
            request.getfixturevalue("kernels")
        for other in set(SOLVER_FAMILIES) - {family}:
            monkeypatch.setenv(f"SOLVENT_RNN_{other.upper()}", "0")
        if family == "persistent":
            monkeypatch.setenv("SOLVENT_RNN_DIRECT_WRW", "1")

    return choose


@pytest.fixture(autouse=True)
def _strict_fp32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("form", ["padded", "packed", "unbatched"])
@pytest.mark.parametrize("name", MODULES)
def test_results_and_gradients(name, form):
    module = MODULES[name]().to(WHERE, torch.float64)
    x, hx = inputs_for(module, form)
    assert_like_pytorch(module, x, hx, 1e-12)
    assert_like_pytorch(module, x, None, 1e-12)


@pytest.mark.parametrize(
    ("family", "name", "dtype"),
    [
        ("persistent", "lstm", torch.bfloat16),
        ("persistent", "gru", torch.float16),
        ("direct", "projected", torch.float32),
        ("direct", "gru", torch.float16),
        ("composed", "lstm", torch.bfloat16),
    ],
    ids=str,
)
def test_each_family_of_solvers(only, family, name, dtype):
    only(family)
    module = MODULES[name]().to(WHERE, dtype)
    assert_like_pytorch(
        module, *inputs_for(module, "packed"), 2e-6 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_pytorchs_samples(name):
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_modules import module_db
    hypothesis.settings.load_profile("seeded")  # the import has loaded a profile of its own
    info = next(each for each in module_db if each.module_cls is getattr(nn, name))
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=False, training=True)
    assert samples
    for sample in samples:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        x, hx = (*sample.forward_input.args, sample.forward_input.kwargs.get("hx"))[:2]
        assert_like_pytorch(module.to(WHERE, torch.float64), x, hx, 1e-12)


@pytest.mark.parametrize(("name", "form"), [("projected", "packed"), ("gru", "padded")])
def test_higher_derivatives_and_forward_mode(name, form):
    module = MODULES[name]().to(WHERE, torch.float64)
    (x, hx), params = inputs_for(module, form, steps=3, batch=2), list(module.parameters())
    data, function = x.data if form == "packed" else x, getattr(functional, FUNCTIONS[module.mode])

    def layers(data, w_hh):
        shared = hx, [params[0], w_hh, *params[2:]], True, 2, 0.0, True, True
        return function(data, x.batch_sizes, *shared) if form == "packed" else function(data, *shared, False)

    leaves = data.detach().requires_grad_(), params[1]
    assert torch.autograd.gradcheck(layers, leaves, check_forward_ad=True, check_batched_grad=False, fast_mode=True)
    assert torch.autograd.gradgradcheck(layers, leaves, fast_mode=True)


def test_a_recorded_gradient_counts_a_shared_tensor_once():
    module = nn.LSTM(4, 4).to(WHERE, torch.float64)
    h = torch.randn(1, 2, 4).to(module.weight_ih_l0).requires_grad_()
    gradients = [torch.autograd.grad(run(module, h * 2, (h, h))[0].sum(), h, create_graph=c) for c in (False, True)]
    torch.testing.assert_close(*gradients)


def test_a_recorded_gradient_of_the_projection_alone():
    module = nn.LSTM(3, 4, proj_size=2).to(WHERE, torch.float64).requires_grad_(False)
    x, w_hr = inputs_for(module, steps=1)[0], module.weight_hr_l0.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(module, x)[0].sum(), w_hr, create_graph=True) for f in (run, in_pytorch))
    )


def test_batched_gradients_are_refused():
    module = nn.GRU(3, 4).to(WHERE)
    with pytest.raises(UsageError, match="a gradient has no memory of its own"):
        torch.autograd.functional.jacobian(lambda x: run(module, x)[0], inputs_for(module)[0], vectorize=True)


def test_dropout_follows_the_generator_and_spares_the_last_layer():
    module = nn.GRU(3, 8, 2).to(WHERE)
    x, results = inputs_for(module)[0], []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(run(module, x, dropout=0.5))
    plain = run(module, x)
    assert torch.equal(results[0][0], results[1][0])
    assert not torch.equal(results[0][0], results[2][0])
    assert torch.equal(results[0][1][0], plain[1][0])
    assert results[0][0].all()
    assert torch.equal(run(module.eval(), x, dropout=0.5)[0], plain[0])


@pytest.mark.parametrize("family", SOLVER_FAMILIES)
def test_nan_reaches_only_its_own_sample_from_its_step_on(only, family):
    """This NaN has the bits that the persistent kernel takes for an unwritten row."""
    only(family)
    module = nn.GRU(3, 4).to(WHERE, torch.bfloat16)
    x, h = inputs_for(module, steps=3)
    x.view(torch.int16)[1, 0, 0] = h.view(torch.int16)[0, 2, 0] = -1
    y, _, dx, *_ = with_gradients(run, module, x, h)
    assert y.isnan().any(2).tolist() == [[False, False, True], [True, False, True], [True, False, True]]
    assert dx.isnan().any(2).tolist() == [[True, False, True]] * 3


def test_any_layout_and_a_second_backward_pass():
    module = nn.LSTM(4, 4).to(WHERE, torch.float64)
    for parameter in module.parameters():
        parameter.data = torch.stack([parameter.data] * 2, -1)[..., 1]
    x = torch.randn(4, 3, 5).to(module.weight_ih_l0).permute(2, 1, 0).requires_grad_()
    y = run(module, x)[0] * 2
    first, second = (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(2 * module(x)[0].sum(), x)[0])


def test_autocast_an_empty_batch_and_keywords():
    module = nn.GRU(3, 4).to(WHERE)
    with torch.autocast(WHERE.type, torch.bfloat16):
        assert run(module, *inputs_for(module))[0].dtype == (torch.float16 if DEVICE.is_gpu else torch.float32)
    assert run(module, torch.empty(2, 0, 3, device=WHERE))[0].shape == (2, 0, 4)
    x, hx = inputs_for(module)
    rest = {"has_biases": True, "num_layers": 1, "dropout": 0, "train": False, "bidirectional": False}
    found = functional.gru(x, hx=hx, params=list(module.parameters()), batch_first=False, **rest)
    assert torch.equal(found[0], run(module, x, hx)[0])


def test_the_vendor_serves_a_device_without_kernels():
    module = nn.LSTM(3, 4)
    x = pack_padded_sequence(torch.randn(3, 2, 3), [3, 2])
    with solvent.options(vendor=True):
        y = run(module, x)[0]
    assert "Solvent" not in y.grad_fn.name()
    assert "Solvent" in run(module, x)[0].grad_fn.name()
    assert torch.equal(y, module(x)[0].data)
    module, x = nn.GRU(3, 4), torch.randn(3, 2, 3)
    with solvent.options(vendor=True), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(run(module, x.bfloat16()), module(x.bfloat16()), rtol=0, atol=0)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("name", "dtype", "mode", "is_ours"),
    [
        ("gru", torch.float16, None, True),
        ("gru", torch.float32, "tf32", True),
        ("gru", torch.float32, "autocast", True),
        ("gru", torch.float32, None, False),
        ("gru", torch.float64, "tf32", False),
        ("projected", torch.float16, None, False),
        ("projected", torch.float32, "autocast", False),
    ],
    ids=str,
)
def test_the_vendor_keeps_what_is_not_known_to_win(name, dtype, mode, is_ours):
    module = MODULES[name]().to(WHERE, dtype)
    x, hx = inputs_for(module, steps=1, batch=1)
    with (
        solvent.options(vendor=True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=mode == "tf32"),
        torch.autocast(WHERE.type, torch.float16, enabled=mode == "autocast"),
    ):
        found = run(module, x, hx)
        assert bool(layers_on_solvent(found[0])) == is_ours
        if not is_ours:
            torch.testing.assert_close(found, in_pytorch(module, x, hx), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["padded", "packed"])
@pytest.mark.parametrize("name", ["lstm", "projected", "gru", "tanh"])
def test_autocast_on_the_cpu_gives_pytorchs_types(name, form):
    module = MODULES[name]()
    x, hx = inputs_for(module, form)
    for inputs in [(x, hx), (x, None), (x.to(torch.bfloat16), None)]:
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(run(module, *inputs), in_pytorch(module, *inputs), rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_sizes": torch.tensor([2, 2, 2])}, "batch_sizes add up to 6 rows, but data has 5"),
        ({"batch_sizes": torch.tensor([2, 1, 2])}, "batch_sizes must be positive, and must not grow"),
        ({"batch_sizes": torch.tensor([3, 2, 0])}, "batch_sizes must be positive"),
        ({"batch_sizes": torch.tensor([2, 2, 1]).int()}, "batch_sizes must be a 1D int64 tensor"),
        ({"batch_sizes": torch.tensor([3, 2])}, r"Expected hx size \(1, 3, 4\), got \[1, 2, 4\]"),
        ({"data": torch.ones(5, 2)}, "input_size. Expected 3, got 2"),
        ({"data": torch.ones(5, 3).double()}, "should be the same"),
        ({"num_layers": 2}, "incorrect number of RNN parameters"),
        ({"num_layers": 0}, "num_layers must be greater than zero"),
        ({"params": [torch.ones(12, 3), torch.ones(12, 5)]}, r"Expected params\[1\] size \(12, 4\)"),
        ({"dropout": 1.5}, "dropout probability"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"data": torch.ones(5, 3), "batch_sizes": torch.tensor([2, 2, 1]), "hx": torch.ones(1, 2, 4)}
    arguments |= {"params": [torch.ones(12, 3), torch.ones(12, 4)], "has_biases": False, "num_layers": 1}
    with pytest.raises(UsageError, match=message):
        functional.gru(**arguments | {"dropout": 0.0, "train": False, "bidirectional": False} | changes)


def test_compiled_for_any_length_and_exported():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.params = nn.ParameterList(nn.LSTM(3, 5, 2, bidirectional=True).parameters())

        def forward(self, x):
            return functional.lstm(x, None, list(self.params), True, 2, 0.0, True, True, False)[0]

    model = Model().to(WHERE)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(model, (torch.randn(4, 2, 3, device=WHERE),)).module()
    for other, steps, batch in [(compiled, 4, 2), (compiled, 6, 7), (exported, 4, 2)]:
        x = torch.randn(steps, batch, 3, device=WHERE, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if steps == 6 else "default"):
            found = [(y := f(x), *torch.autograd.grad(y.sum(), [x, *f.parameters()])) for f in (model, other)]
        torch.testing.assert_close(*found)


def test_a_packed_call_is_not_exported():
    class Model(nn.GRU):
        def forward(self, data, batch_sizes):
            return run(self, PackedSequence(data, batch_sizes))

    with pytest.raises(UsageError, match="batch_sizes has no values in this trace"):
        torch.export.export(Model(3, 4), (torch.ones(5, 3), torch.tensor([2, 2, 1])))


@pytest.mark.parametrize("solver", [s for s in registry.solvers("rnn") if s.family != "composed"], ids=str)
def test_a_new_length_or_batch_needs_no_new_kernel(solver):
    kernels = set()
    for x in ("1x1x8", "70000x3x8", "16x256x8", "2x70000x8"):
        problem = registry.parse_problem(f"rnn {solver.direction} bf16 x={x} cell=lstm hidden=256 bias")
        kernels.update(Solution(problem, solver, solver.configs(problem, H100)[0]).specializations(H100))
    assert len(kernels) == (1 if solver.direction != "wrw" else 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "batch"), [(70000, 2), (2, 70000)])
def test_more_than_65535_steps_or_samples(steps, batch):
    module = nn.GRU(3, 8).to(WHERE, torch.float16)
    x, h = inputs_for(module, steps=steps, batch=batch)
    expected = copy.deepcopy(module).cpu().double()(x[-40:].cpu().double(), h.cpu().double())[1]
    torch.testing.assert_close(run(module, x, h)[1].cpu().double(), expected, rtol=0, atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", SOLVER_FAMILIES[:2])
def test_graphs_and_streams_repeat_bit_for_bit(only, family):
    only(family)
    module = nn.LSTM(32, 512, bidirectional=True).to(WHERE, torch.bfloat16)
    x, hx = inputs_for(module, "packed", steps=50, batch=40)
    found, graph = [], torch.cuda.CUDAGraph()

    def both_passes():
        y = run(module, x, hx)[0]
        return y.detach(), *torch.autograd.grad(y.sum(), list(module.parameters()))

    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
        with torch.cuda.stream(stream):
            found.append(both_passes())
    with torch.cuda.graph(graph):
        found.append(both_passes())
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) for results in found[1:] for a, b in zip(found[0], results, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "hidden", "batch"), [(nn.LSTM, 333, 85), (nn.GRU, 75, 1101)])
def test_odd_sizes_with_several_tiles_in_a_program(only, kind, hidden, batch):
    only("persistent")
    module = kind(5, hidden, bidirectional=True).to(WHERE, torch.float16)
    assert_like_pytorch(module, *inputs_for(module, "packed", 7, batch), 4 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize(
    ("line", "solver"),
    [
        ("fwd bf16 x=128x64x8 hidden=128", "persistent.cluster"),
        ("fwd bf16 x=128x64x8 hidden=1024", "persistent.fwd"),
        ("bwd tf32 x=128x64x8 hidden=1024", "direct.bwd"),
        ("fwd bf16 x=128x64x8 hidden=4096", "direct.fwd"),
        ("fwd fp32 x=128x4x8 hidden=64", "direct.fwd"),
    ],
)
def test_the_choice_on_an_h100(line, solver):
    ranker = Ranker(registry.parse_problem(f"rnn {line} cell=lstm"), H100, resolved(Options()))
    assert ranker.ranking()[0].solution.solver.id == f"rnn.{solver}"


@pytest.mark.gpu
def test_past_2_to_the_31_saved_elements():
    """The last samples of a large batch get what they get alone."""
    module = nn.LSTM(8, 128).to(WHERE, torch.bfloat16).requires_grad_(False)
    x = torch.randn(8, 430_000, 8, device=WHERE, dtype=torch.bfloat16, requires_grad=True)
    tail = x.detach()[:, -16:].requires_grad_()
    found = []
    for each in (x, tail):
        y = run(module, each)[0][:, -16:]
        found.append((y, torch.autograd.grad(y.sum(), each)[0][:, -16:]))
    torch.testing.assert_close(*found, rtol=0, atol=0.02)
