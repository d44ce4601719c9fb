"""An accelerated model behaves as the original does, whatever it is made of and whatever is done to it."""

import copy
import gc
import inspect
import io
import pickle
import random as python_random
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, KERNEL_DEVICE, random
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import solvent
from solvent.runtime import compiler

SETTINGS = {"factor": 2.0}
SEEN = []


class Net(nn.Module):
    """Layers for a forward pass that each test writes."""

    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.bn, self.bn2, self.gn = nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=0.3), nn.GroupNorm(2, 4)
        self.relu, self.scale, self.sizes = nn.ReLU(inplace=True), 1.5, [2, 2]
        self.table = OrderedDict(a=2)
        for parameter in self.parameters():
            nn.init.normal_(parameter, 0.2, 0.4)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += self.bn2(self.other(x))
        return F.max_pool2d(self.relu(y), self.sizes) * self.scale * SETTINGS["factor"]


def net(forward=None):
    torch.manual_seed(0)
    kind = type("Net", (Net,), {"forward": forward}) if forward else Net
    return kind().to(DEVICE.torch_device, torch.float64)


def image(dtype=torch.float64):
    return random(3, 4, 6, 6, dtype=dtype)


def outcome(model, x=None):
    """All that a step computes or changes."""
    torch.manual_seed(1)
    python_random.seed(1)
    leaf = (image() if x is None else x.detach()).requires_grad_()
    y = model(given := leaf * 1)
    model.zero_grad()
    y.backward(random(*y.shape, dtype=y.dtype, seed=1))
    return y, given, leaf.grad, model.state_dict(), {name: p.grad for name, p in model.named_parameters()}


def pair(model):
    return solvent.accelerate(copy.deepcopy(model)), model


def assert_alike(ours, theirs, x=None):
    assert_close(outcome(ours, x), outcome(theirs, x))


def operations(model, x=None):
    return [layer.operation for layer in solvent.report(model, image() if x is None else x).layers]


def _kept_for_later(self, x):
    y = self.bn(self.conv(x))
    return F.relu(y) + y


def _input_changed_meanwhile(self, x):
    y = self.conv(x)
    x.mul_(2)
    return F.relu(y)


def _view_changed_meanwhile(self, x):
    fresh = self.other(x)
    y = self.conv(fresh.view(fresh.shape))
    fresh.relu_()
    return F.relu(y)


def _residual_changed_meanwhile(self, x):
    y, residual = self.bn(x), self.other(x)
    y = y + residual
    residual.relu_()
    return F.relu(y)


def _statistics_read_meanwhile(self, x):
    y = self.bn(x)
    return F.relu(y + self.bn.running_mean.view(1, 4, 1, 1) * 1) * self.bn.num_batches_tracked


def _added_into_the_input(self, x):
    x += self.bn(self.conv(x * 1))
    return x


def _changed_after_leaky_relu(self, x):
    y = F.leaky_relu(self.conv(x))
    y += x
    return y


def _residual_changed_afterwards(self, x):
    total = self.other(x)
    total += F.silu(self.bn(self.conv(x)) + total)
    return total


def _by_type_of_dictionary(self, x):
    return self.bn(x) * (2 if isinstance(self.table, OrderedDict) else 3) * self.table["a"]


def _unpacked(self, x):
    n, c, h, w = x.shape
    return self.bn(x).relu().reshape(n, c, h * w)


CHAINS = {
    "block": (None, ["conv2d + batch_norm", "conv2d + batch_norm + add + relu", "max_pool2d"]),
    "identity_block": (
        lambda m, x: x + m.bn2(m.other(m.bn(m.conv(x)).tanh())),
        ["conv2d + batch_norm + tanh", "conv2d + batch_norm + add"],
    ),
    "bias_relu": (lambda m, x: torch.relu(m.conv(x)), ["conv2d + relu"]),
    "functional": (lambda m, x: F.gelu(F.conv2d(x, m.conv.weight, padding="same") + x), ["conv2d + add + gelu"]),
    "transposed": (
        lambda m, x: F.relu6(m.bn(F.conv_transpose2d(x, m.conv.weight, None, 2, 1, 1))),
        ["conv_transpose2d + batch_norm + clamp"],
    ),
    "before_convolution": (lambda m, x: m.conv(F.silu(m.bn(x))), ["batch_norm + silu", "conv2d"]),
    "residual_first": (lambda m, x: x + m.bn(m.conv(x)), ["conv2d + batch_norm + add"]),
    "broadcast": (lambda m, x: F.elu(m.bn(x) + x.mean((2, 3), True), 0.5), ["batch_norm + add + elu:0.5"]),
    "number": (lambda m, x: (m.bn(x) + 2).relu(), ["batch_norm + add + relu"]),
    "group_norm": (lambda m, x: m.conv(F.silu(m.gn(x))), ["group_norm + silu", "conv2d"]),
    "shared_norm": (lambda m, x: F.relu(m.bn(x) + m.bn(x * x)), ["batch_norm", "batch_norm + add + relu"]),
    "kept_for_later": (_kept_for_later, ["conv2d + batch_norm"]),
    "residual_changed_meanwhile": (_residual_changed_meanwhile, ["conv2d", "batch_norm + add"]),
    "statistics_read_meanwhile": (_statistics_read_meanwhile, ["batch_norm"]),
    "added_into_the_input": (_added_into_the_input, ["conv2d + batch_norm"]),
    "changed_after_leaky_relu": (_changed_after_leaky_relu, ["conv2d + leaky_relu"]),
    "residual_changed_afterwards": (_residual_changed_afterwards, ["conv2d", "conv2d + batch_norm + add + silu"]),
    "by_type_of_dictionary": (_by_type_of_dictionary, ["batch_norm"]),
    "children": (lambda m, x: [*m.children()][2](m.conv(x)), ["conv2d + batch_norm"]),
    "tokens": (lambda m, x: F.avg_pool1d(x.flatten(2).mT.contiguous().mT, 2).mT.view(3, -1), ["avg_pool1d"]),
    "unpacked": (_unpacked, ["batch_norm + relu"]),
    "random": (lambda m, x: F.dropout(m.bn(x), 0.5, m.training) + torch.rand(6).to(x), ["batch_norm"]),
    "others": (
        lambda m, x: F.fold(F.unfold(F.avg_pool2d(F.instance_norm(x), 2), 2), 3, 2),
        ["instance_norm", "avg_pool2d", "unfold", "fold"],
    ),
    "indices": (
        lambda m, x: F.max_unpool2d(*(F.max_pool2d_with_indices(x, 2)[i] for i in (0, 1)), 2),
        ["max_pool2d_with_indices"] * 2,
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_only_safe_chains_are_fused_and_nothing_tells(name):
    forward, expected = CHAINS[name]
    ours, theirs = pair(net(forward))
    assert operations(ours) == expected
    assert not solvent.report(ours, image()).untraced
    for is_training in (True, False, True):
        assert_alike(ours.train(is_training), theirs.train(is_training))
        with torch.inference_mode():
            torch.manual_seed(0)
            y = ours(image())
            torch.manual_seed(0)
            assert_close(y, theirs(image()))


@pytest.mark.parametrize("forward", [_input_changed_meanwhile, _view_changed_meanwhile])
def test_a_convolution_does_not_wait_while_its_input_changes(forward):
    ours, theirs = pair(net(forward))
    with torch.no_grad():
        assert set(operations(ours)) == {"conv2d"}
        assert_close(ours(image()), theirs(image()))


def _counts(self, x):
    self.scale += 1
    return self.conv(x) * self.scale


def _remembers(self, x):
    SEEN.append(self.conv(x))
    return SEEN.pop().relu()


def _without_gradient(self, x):
    with torch.no_grad():
        y = self.bn(x)
    return F.relu(y) + F.conv2d(x, self.other.weight)


def _catches(self, x):
    try:
        return self.conv(x).view(7, -1)
    except RuntimeError:
        return self.conv(x)


UNTRACEABLE = {
    "values": lambda m, x: F.conv2d(x, m.other.weight) if x.sum() > -1e9 else x,
    "counts": _counts,
    "remembers": _remembers,
    "without_gradient": _without_gradient,
    "catches": _catches,
    "generator": lambda m, x: m.conv(x) + torch.rand(6, generator=torch.default_generator).to(x),
    "python_random": lambda m, x: m.conv(x) * (python_random.random() + python_random.random()),
    "identity": lambda m, x: m.conv(x) * (2 if x.dtype is torch.float64 else 3),
    "text": lambda m, x: m.conv(x) * (2 if f"{x.ndim}" == "4" else 3),
    "type": lambda m, x: m.conv(x) * (2 if isinstance(x + 1, torch.Tensor) else 3),
    "mode": lambda m, x: m.conv(x) * (2 if torch.is_grad_enabled() else 3),
    "no_gradient_yet": lambda m, x: m.conv(x) * (2 if m.other.weight.grad is None else 3),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_runs_as_written_with_its_layers_routed(name):
    ours, theirs = pair(net(UNTRACEABLE[name]))
    for _ in range(3):
        assert_alike(ours, theirs)
    report = solvent.report(ours, image())
    assert list(report.untraced) == [""]
    assert report.layers[-1].runs_on.startswith("conv.")


def _hook(module):
    return lambda model: getattr(model, module).register_forward_hook(lambda _, __, y: y - 1)


CHANGES = {
    "attribute": lambda m: setattr(m, "scale", 3),
    "list": lambda m: m.sizes.__setitem__(0, 3),
    "momentum": lambda m: setattr(m.bn, "momentum", 0.7),
    "cumulative": lambda m: setattr(m.bn, "momentum", None),
    "frozen_norm": lambda m: m.bn.eval(),
    "untracked": lambda m: setattr(m.bn, "track_running_stats", False),
    "frozen_weight": lambda m: m.conv.requires_grad_(False),
    "weight_data": lambda m: m.conv.weight.data.mul_(2),
    "new_parameter": lambda m: setattr(m.conv, "weight", nn.Parameter(m.conv.weight.detach() * 2)),
    "no_bias": lambda m: setattr(m.conv, "bias", None),
    "new_layer": lambda m: setattr(m, "relu", nn.Tanh()),
    "shared_layer": lambda m: setattr(m, "bn2", m.bn),
    "padding_mode": lambda m: setattr(m.conv, "padding_mode", "circular"),
    "instance_forward": lambda m: setattr(m.relu, "forward", torch.sin),
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "forward_hook": _hook("bn"),
    "pre_hook": lambda m: m.relu.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward_hook": lambda m: m.conv.register_full_backward_hook(lambda _, dx, __: (dx[0] * 2,)),
    "gradient_hook": lambda m: m.bn.weight.register_hook(lambda gradient: gradient * 2),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_are_seen(name):
    ours, theirs = pair(net())
    assert_alike(ours, theirs)
    CHANGES[name](ours), CHANGES[name](theirs)
    assert_alike(ours, theirs)
    with torch.no_grad():
        assert_close(ours.eval()(image()), theirs.eval()(image()))


def test_changes_to_globals_and_classes_are_seen(monkeypatch):
    ours, theirs = pair(net())
    assert_alike(ours, theirs)
    monkeypatch.setitem(SETTINGS, "factor", 5.0)
    assert_alike(ours, theirs)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_alike(ours, theirs)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 2):
        assert_alike(ours, theirs)
    for ours.scale in range(20):
        theirs.scale = ours.scale
        assert_close(ours(image()), theirs(image()))
    assert "keep changing" in solvent.report(ours, image()).untraced[""]
    assert not solvent.report(ours.eval(), image()).untraced


def test_a_slice_of_a_sequence_is_fused():
    model = net(lambda m, x: m.layers[1:](m.layers[0](x)))
    model.layers = nn.Sequential(model.conv, model.bn, model.relu)
    assert operations(model) == ["conv2d + batch_norm + relu"]
    assert_alike(*pair(model))


def test_a_cumulative_average_is_fused_too():
    (model := net()).bn.momentum = None
    assert operations(solvent.accelerate(model)) == CHAINS["block"][1]


def test_a_hook_costs_fusion_only_while_it_is_there():
    ours, seen = solvent.accelerate(net()), []
    with ours.bn.register_forward_hook(lambda _, __, y: seen.append(y.clone())):
        ours(image())
        assert "bn, which has hooks" in str(solvent.report(ours, image()))
    assert seen[0].min() < 0
    assert operations(ours) == CHAINS["block"][1]


class Standardized(nn.Conv2d):
    def forward(self, x, gain=1.0):
        return super().forward(x - x.mean()) * gain


def test_subclasses_padding_modes_and_arguments():
    layers = Standardized(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2)
    ours, theirs = pair(nn.Sequential(*layers, nn.LazyConv1d(2, 3), nn.SyncBatchNorm(2), nn.ReLU()).to(image()))
    theirs(image()), ours(image()), ours.load_state_dict(theirs.state_dict())
    assert operations(ours) == ["conv2d", "batch_norm + relu", "conv1d", "synchronized_batch_norm + relu"]
    assert_alike(ours, theirs)
    assert_close(ours[0](image(), gain=3), theirs[0](image(), gain=3))
    assert_close(ours[0](image()[0]), theirs[0](image()[0]))
    assert inspect.signature(ours[0].forward) == inspect.signature(theirs[0].forward)
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    assert repr(ours) == repr(theirs)


def _saved(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_on_its_own(duplicate, monkeypatch):
    model, theirs = solvent.accelerate(net()), net()
    assert_alike(model, theirs)
    ours = duplicate(model)
    model.conv.weight.data.zero_()
    expected = outcome(theirs)
    monkeypatch.setattr(torch, "batch_norm", None)
    assert_close(outcome(ours), expected)


def test_restoring_leaves_no_trace_and_a_deleted_model_is_freed_at_once():
    model = net()
    model.conv.forward = own = torch.sin
    before = [set(vars(module)) for module in model.modules()]
    assert solvent.accelerate(solvent.accelerate(model)) is model
    expected = model(image())
    assert solvent.restore(model) is model
    assert [set(vars(module)) for module in model.modules()] == before
    assert model.conv.forward is own
    assert_close(model(image()), expected)

    gc.disable()
    try:
        solvent.accelerate(model := net())(image())
        weight = weakref.ref(model.conv.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_replica_uses_its_own_parameters():
    replica = (model := solvent.accelerate(net().other))._replicate_for_data_parallel()
    replica.weight, replica.bias = model.weight.detach() * 2, None
    assert_close(replica(image()), model(image()) * 2)


def _checkpointing(is_reentrant):
    def forward(self, x):
        def part(x):
            return self.relu(self.bn(F.conv2d(x, self.other.weight)))

        return checkpoint(self.block, checkpoint(part, x, use_reentrant=is_reentrant), use_reentrant=is_reentrant)

    return forward


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    model = net(_checkpointing(is_reentrant))
    model.block = nn.Sequential(model.conv, model.bn2, nn.SiLU())
    assert_alike(*pair(model))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("name", ["block", "group_norm", "residual_first", "bias_relu"])
def test_autocast_gives_pytorchs_types_and_accuracy(name):
    def run(model):
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
            return outcome(model, image(torch.float32))

    truth = outcome(net(CHAINS[name][0]))
    for ours, theirs, exact in zip(*map(_tensors, (*map(run, pair(net(CHAINS[name][0]).float())), truth)), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() + 0.02 * (1 + exact.abs().max())


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", ["block", "identity_block"])
def test_the_backward_kernel_adds_a_shortcuts_gradient(name, caplog):
    def gradients(model, x):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x)
        y = model(x).square().sum()
        (again,) = torch.autograd.grad(y, x, create_graph=True)
        return dx, *torch.autograd.grad(again.sum() + y, (x, model.conv.weight))

    model, x = net(CHAINS[name][0]).half(), image(torch.float16).requires_grad_()
    with caplog.at_level("INFO", "solvent"):
        ours = gradients(solvent.accelerate(copy.deepcopy(model)), x)
    if KERNEL_DEVICE.arch == "sm_90":
        assert any(line.startswith("conv bwd") and "residual=" in line for line in caplog.messages)
    for found, truth in zip(ours, gradients(model.double(), x.double()), strict=True):
        assert (found - truth).norm() < 0.01 * truth.norm()


def _tensors(tree):
    return [t for t in torch.utils._pytree.tree_leaves(tree) if t is not None]


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_torch_compile_takes_the_whole_model_once_for_all_sizes(backend, is_compiled_first):
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    model, theirs = net(), net()
    ours = torch.compile(model, fullgraph=True, dynamic=True, backend=backend or aot_autograd(fw_compiler=recording))
    solvent.accelerate(ours if is_compiled_first else model)
    for shape, stance in (((3, 4, 6, 8), "default"), ((5, 4, 10, 12), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(outcome(ours, random(*shape))[:3], outcome(theirs, random(*shape))[:3])
    assert_close(model.state_dict(), theirs.state_dict())
    assert backend or graphs[0].code.count("= torch.ops.solvent.") == 3


def test_a_compiled_child_and_many_compiled_classes():
    torch.compiler.reset()
    ours, theirs = pair(net(lambda m, x: F.avg_pool2d(m.conv(x), 2)))
    ours.conv.compile(fullgraph=True, backend="eager")
    assert_alike(ours, theirs)
    with torch._dynamo.config.patch(recompile_limit=1):
        for forward in (lambda m, x: x + 1, lambda m, x: x * 2):
            compiled = torch.compile(solvent.accelerate(net(forward)), fullgraph=True, backend="eager")
            assert_close(compiled(image()), forward(None, image()))


def test_fx_and_export_see_the_original_model():
    ours, theirs = (model.eval() for model in pair(net()))
    assert torch.fx.symbolic_trace(ours).code == torch.fx.symbolic_trace(theirs).code
    for is_strict in (False, True):
        assert "solvent" not in torch.export.export(ours, (image(),), strict=is_strict).graph_module.code
    assert_close(_saved(solvent.accelerate(torch.fx.symbolic_trace(theirs)))(image()), theirs(image()))


class Tagged(torch.Tensor):
    pass


def test_what_solvent_does_not_support_goes_to_pytorch():
    pool, integers = solvent.accelerate(nn.MaxPool2d(2)), torch.arange(16).view(1, 1, 4, 4)
    assert pool(integers).tolist() == [[[[5, 7], [13, 15]]]]
    (layer,) = solvent.report(pool, integers).layers
    assert layer.runs_on == "PyTorch"
    assert "torch.int64" in layer.why

    ours, theirs = (model.eval() for model in pair(net()))
    assert type(ours(image().as_subclass(Tagged))) is Tagged
    assert_close(torch.vmap(ours)(image()[None]), theirs(image())[None])
    assert_close(torch.jit.trace(ours, image(), check_trace=False)(image() + 1), theirs(image() + 1))
    with FlopCounterMode(display=False) as counter:
        ours(image())
    assert counter.get_total_flops() == 2 * 3 * 36 * 16 * 10
    assert ours(image()[:0]).shape == (0, 4, 3, 3)
    assert ours.to("meta")(image().to("meta")).shape == (3, 4, 3, 3)
    with pytest.raises(RuntimeError, match=r"expected input.* to have 4 channels"):
        solvent.accelerate(net())(image()[:, :3])


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        solvent.accelerate(torch.relu)
    with pytest.raises(TypeError, match="needs example_inputs"):
        solvent.tune(net())
    monkeypatch.setenv("SOLVENT_FIND_MODE", "quick")
    with pytest.raises(solvent.SolventError, match="SOLVENT_FIND_MODE"):
        solvent.accelerate(net())(image())


def test_on_the_cpu_pytorch_keeps_what_it_does_best():
    ours, theirs = pair(net().cpu())
    with solvent.options(vendor=True):
        assert {layer.runs_on for layer in solvent.report(ours, image().cpu()).layers} == {"PyTorch"}
        assert torch.equal(ours(image().cpu()), theirs(image().cpu()))


def test_a_report_and_tuning_leave_the_model_as_it_was():
    model = nn.Sequential(nn.Conv2d(4, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Dropout()).to(image(torch.float32))
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with solvent.options(solvers={"conv": False, "conv.gemm": True}):
        assert "heuristic" in solvent.report(model, {"input": image(torch.float32)}).layers[0].why
        tuned = solvent.tune(model, image(torch.float32))
        assert solvent.report(model, (image(torch.float32),)).layers[0].why == "chosen by your record"
    kinds = {" ".join(str(solution.problem).split()[:2]) for solution in tuned}
    assert kinds == {"conv fwd", "conv wrw", "batch_norm fwd", "batch_norm bwd"}
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "forward" not in vars(model)


def _changes_its_state(self, x):
    self.scale += 1
    self.seen.add_(1)
    self.conv.bias.data.zero_()
    return checkpoint(self.bn, self.twin(self.conv(x.mul_(2))), use_reentrant=True)


def test_a_dry_run_changes_no_state():
    model, x = net(_changes_its_state), image()
    model.seen, model.twin = torch.zeros(()), model.conv
    before, parameters = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
    assert operations(model, x)[:3] == ["conv2d", "conv2d", "batch_norm"]
    assert_close((model.state_dict(), model.seen, model.scale, x), (before, torch.zeros(()), 1.5, image()))
    assert list(map(id, model.parameters())) == parameters
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(solvent.SolventError, match="lazy layers"):
        solvent.report(nn.LazyConv2d(2, 1), x)


def test_a_missing_kernel_compiles_the_whole_step_and_changes_nothing(monkeypatch):
    ours, theirs = pair(net())
    asked, select = [], solvent.ops.conv.autograd.select

    def missing_a_kernel(problem, *rest):
        asked.append(problem.direction)
        if prepare := compiler.BEFORE_COMPILING.get():
            compiler.BEFORE_COMPILING.set(None)
            prepare()
            assert {"fwd", "bwd", "wrw"} <= set(asked)
        return select(problem, *rest)

    monkeypatch.setattr("solvent.ops.conv.autograd.select", missing_a_kernel)
    assert_close(outcome(_Checkpointed(ours))[:3], outcome(_Checkpointed(theirs))[:3])
    assert_close(ours.state_dict(), theirs.state_dict())


class _Checkpointed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return checkpoint(self.model, x, use_reentrant=False)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_step_and_sees_new_weights():
    ours, theirs = pair(net().float())
    x = image(torch.float32)
    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.backends.cudnn.flags(allow_tf32=False):
        ours(x).sum().backward(), theirs(x)
        ours.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            (y := ours(x)).square().sum().backward()
        for model in (ours, theirs):
            model.conv.weight.data.mul_(-2)
        graph.replay()
        (expected := theirs(x)).square().sum().backward()
        assert_close((y, ours.state_dict()), (expected, theirs.state_dict()), rtol=1e-4, atol=1e-4)
        assert_close(ours.bn.weight.grad, theirs.bn.weight.grad, rtol=1e-4, atol=1e-3)
