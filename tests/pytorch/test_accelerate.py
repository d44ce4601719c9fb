"""An accelerated model works with the rest of PyTorch as the original does."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, KERNEL_DEVICE, ROOT, random, run_python, store
from support.small_models import FUSION_CASES, assert_alike, image, net, operations, outcome, pair
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import solvent
from solvent.core.dispatch import selection
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.invoker import Invoker
from solvent.core.options import resolved
from solvent.core.tuning import processes, shortlist
from solvent.pytorch.accelerate import forward_of
from solvent.pytorch.dry_run import DryRun
from solvent.runtime import compiler


class Standardized(nn.Conv2d):
    def forward(self, x, gain=1.0):
        return super().forward(x - x.mean()) * gain * 2


def test_subclasses_padding_modes_and_arguments():
    layers = Standardized(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2)
    ours, theirs = pair(nn.Sequential(*layers, nn.LazyConv1d(2, 3), nn.SyncBatchNorm(2), nn.ReLU()).to(image()))
    theirs(image()), ours(image()), ours.load_state_dict(theirs.state_dict())
    assert operations(ours) == ["conv2d + mul", "batch_norm + relu", "conv1d", "synchronized_batch_norm + relu"]
    assert_alike(ours, theirs)
    assert_close(ours[0](image(), gain=3), theirs[0](image(), gain=3))
    assert_close(ours[0](image()[0]), theirs[0](image()[0]))
    assert inspect.signature(ours[0].forward) == inspect.signature(theirs[0].forward)
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("shape", [None, (3, 4, 6, 6), (1, 4, 6, 6), (4, 6, 1), (3, 4, 1, 1), (6, 6)])
def test_results_have_pytorchs_layout(shape):
    model = net((lambda m, x: (m.shift + m.bn(m.conv(x))).relu()) if shape else lambda m, x: F.rms_norm(x, (6,)))
    model.shift, x = shape and random(*shape), image().contiguous(memory_format=torch.channels_last)
    ours, theirs = pair(model)
    assert_close(ours(x), theirs(x), check_stride=True)
    assert_alike(ours, theirs, x)


def _saved(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_on_its_own(duplicate, caplog):
    model, theirs = solvent.accelerate(net()), net()
    assert_alike(model, theirs)
    ours = duplicate(model)
    model.conv.weight.data.zero_()
    selection.forget()
    with caplog.at_level("INFO", "solvent"):
        assert_alike(ours, theirs)
    assert any("residual=" in line and "activation=relu" in line for line in caplog.messages)


def _with_the_same_attributes(model):
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.parametrize("duplicate", [copy.copy, _with_the_same_attributes, lambda m: copy.deepcopy(copy.copy(m))])
def test_a_shallow_copy_runs_as_itself(duplicate, vendor):
    original = solvent.accelerate(net().conv)
    with solvent.options(vendor=vendor):
        original(image())
        twin = duplicate(original)
        twin.padding = 0, 0
        assert (twin(image()).shape[-1], original(image()).shape[-1]) == (4, 6)
        del original
        assert twin(image()).shape[-1] == 4


def test_a_model_pickled_by_the_first_release_is_migrated():
    ours = torch.load(ROOT / "tests" / "data" / "accelerated-0.1.pt", weights_only=False).to(image())
    assert ours[3].forward is torch.sin
    assert all("forward" not in vars(module) for module in (ours, *ours[:3]))
    assert forward_of(ours)
    theirs = solvent.restore(_saved(ours))
    assert vars(theirs).keys() == vars(nn.Sequential()).keys()
    assert_alike(ours, theirs)


def test_a_wrapper_around_forward_stays_in_place():
    ours, theirs = pair(net())
    for model in (ours, theirs):
        model.forward = functools.partial(lambda own, x: own(x) * 2, model.forward)
    assert operations(ours) == FUSION_CASES["block"][1]
    assert_alike(ours, theirs)
    assert vars(solvent.restore(ours)).keys() == vars(theirs).keys()
    assert_alike(ours, theirs)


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

    truth = outcome(net(FUSION_CASES[name][0]))
    for ours, theirs, exact in zip(
        *map(_tensors, (*map(run, pair(net(FUSION_CASES[name][0]).float())), truth)), strict=True
    ):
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

    model, x = net(FUSION_CASES[name][0]).half(), image(torch.float16).requires_grad_()
    with caplog.at_level("INFO", "solvent"):
        ours = gradients(solvent.accelerate(copy.deepcopy(model)), x)
    if KERNEL_DEVICE.arch == "sm_90":
        assert any(line.startswith("conv bwd") and "residual=" in line for line in caplog.messages)
    for found, truth in zip(ours, gradients(model.double(), x.double()), strict=True):
        assert (found - truth).norm() < 0.01 * truth.norm()


def _two_heads(self, x):
    return self.bn(self.conv(x)), self.bn2(self.other(x))


def _input_changed_between_branches(self, x):
    y = self.bn(self.conv(x)).detach()
    x.add_(1)
    return (self.bn2(self.other(x)) + y,)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("forward", [_two_heads, _input_changed_between_branches])
def test_independent_branches_keep_their_own_backward_passes(forward):
    def gradients(model):
        x, seen = image(model.conv.weight.dtype).requires_grad_(), []
        model.conv.weight.register_hook(lambda gradient: seen.append(gradient.shape))
        for y in reversed(model(x.clone())):
            y.backward(random(*y.shape).to(y.dtype))
        return x.grad, seen

    ours, theirs = pair(net(forward).half())
    (found, calls), (truth, expected_calls) = gradients(ours), gradients(theirs.double())
    assert calls == expected_calls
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
    assert backend or "solvent" not in graphs[0].code


def test_hooks_add_no_graph_break_to_torch_compile():
    torch.compiler.reset()
    ours, theirs = pair(net())
    for model in (ours, theirs):
        model.bn.register_forward_hook(lambda _, __, y: y * 2)
    assert_alike(ours, theirs)
    assert_close(outcome(torch.compile(ours, fullgraph=True, backend="eager"))[:3], outcome(theirs)[:3])


def test_a_compiled_child_and_many_compiled_classes():
    torch.compiler.reset()
    ours, theirs = pair(net(lambda m, x: F.avg_pool2d(m.conv(x), 2)))
    # Whether Dynamo compiles the `forward` of one of PyTorch's own layers depends on what has run before.
    ours.conv.__class__ = type("Own", (nn.Conv2d,), {"forward": lambda m, x: m._conv_forward(x, m.weight, m.bias)})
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
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none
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


def test_the_cpu_does_not_wait_for_dynamo():
    code = "import sys, torch, solvent; solvent.accelerate(torch.nn.Conv2d(1, 1, 1))(torch.ones(1, 1, 2, 2))"
    finished = run_python("-c", f"{code}; print('torch._dynamo' in sys.modules)", SOLVENT_VENDOR="1")
    assert finished.stdout == "False\n", finished.stderr


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.Conv2d(4, 2, 2, padding="same"), nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")),
        *(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.LocalResponseNorm(3), nn.InstanceNorm2d(4, affine=True)),
        nn.Sequential(nn.Unfold(2, 2, 1, 2), nn.Fold(6, 2, 2, 1, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_on_the_cpu_with_default_settings(layer):
    with solvent.options(vendor=True):
        assert_alike(*pair(layer.double()), image().cpu())


def _added_to_its_input(layer):
    def forward(self, x):
        x = x.mT * 1
        x += layer(self, x)
        return x

    return forward


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: F.conv2d(x, m.conv.weight[..., :2], padding="same"),
        lambda m, x: m.bn(F.conv2d(x, m.conv.weight[..., :2], padding="same")).tanh(),
        lambda m, x: F.instance_norm(x, weight=m.gn.weight),
        lambda m, x: m.conv(m.gn(x)),
    ],
)
@pytest.mark.usefixtures("each_path")
def test_what_pytorch_does_not_save_may_change_before_the_backward_pass(layer):
    def run(model):
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
            return outcome(model, image(torch.bfloat16))[2]

    ours, theirs = pair(net(_added_to_its_input(layer)).float())
    try:
        expected = run(theirs)
    except RuntimeError:
        pytest.skip("PyTorch saves it too on this device")
    assert (run(ours) - expected).norm() < 0.05 * expected.norm()


def test_a_report_follows_padding_that_is_given_by_a_tensor():
    model = net(lambda m, x: m.conv(torch.nn.functional.pad(x, (m.amount, m.amount, 0, 0), "reflect")))
    model.register_buffer("amount", torch.tensor(2))
    assert solvent.report(model, image()).summary.convolutions == 1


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
    assert vars(model).keys() == vars(nn.Sequential()).keys()


@pytest.mark.usefixtures("kernels")
def test_a_dry_run_keeps_to_the_workspace_limit(monkeypatch):
    needs, run = [], Invoker.unchecked
    monkeypatch.setattr(Invoker, "unchecked", lambda self, x: needs.append(self.workspace_bytes) or run(self, x))
    model = net(lambda m, x: solvent.functional.conv2d(x, m.conv.weight)).float()
    with solvent.options(workspace_limit=0), torch.no_grad():
        solvent.report(model, image(torch.float32))
    assert needs == [0]


def _changes_its_state(self, x):
    self.scale += 1
    self.seen.add_(1)
    self.sizes.append(3)
    self.conv.bias.data.zero_()
    return checkpoint(self.bn, self.twin(self.conv(x.mul_(2))), use_reentrant=True)


def test_a_dry_run_changes_no_state():
    model, x = net(_changes_its_state), image()
    model.seen, model.twin = torch.zeros(()), model.conv
    before, parameters = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
    assert operations(model, x)[:3] == ["conv2d", "conv2d", "batch_norm"]
    assert_close((model.state_dict(), model.seen, model.scale, x), (before, torch.zeros(()), 1.5, image()))
    assert model.sizes == [2, 2]
    assert list(map(id, model.parameters())) == parameters
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(solvent.SolventError, match="lazy layers"):
        solvent.report(nn.LazyConv2d(2, 1), x)


def test_a_missing_kernel_compiles_the_whole_step_and_changes_nothing(monkeypatch):
    ours, theirs = pair(net())
    asked, select = [], solvent.framework.dispatch.select

    def missing_a_kernel(problem, *rest):
        asked.append(problem.direction)
        if prepare := compiler.BEFORE_COMPILING.get():
            compiler.BEFORE_COMPILING.set(None)
            prepare()
            assert {"fwd", "bwd", "wrw"} <= set(asked)
        return select(problem, *rest)

    monkeypatch.setattr("solvent.framework.dispatch.select", missing_a_kernel)
    assert_close(outcome(_Checkpointed(ours))[:3], outcome(_Checkpointed(theirs))[:3])
    assert_close(ours.state_dict(), theirs.state_dict())


def test_timing_and_compiling_ahead_share_one_dry_run(monkeypatch):
    """The timing here records a solver that the heuristic did not choose, and that one is compiled."""
    runs, recorded, compiled, run, select = [], [], [], DryRun.run, selection.select

    def measure(problems, device, settings):
        (problem,) = problems
        first = Ranker(problem, device, settings := resolved(settings)).ranking()[0].solution
        recorded.append(next(each for each in candidates(problem, device, settings) if each.solver is not first.solver))
        for microseconds, solution in enumerate((*recorded, first), 1):
            store(solution.solver, {str(solution.config): microseconds}, problem)

    def missing_a_kernel(*given):
        if not selection.DRY_RUN.get() and (prepare := compiler.BEFORE_COMPILING.get()):
            compiler.BEFORE_COMPILING.set(None)
            prepare()
        return select(*given)

    monkeypatch.setattr(DryRun, "run", lambda *given: runs.append(given) or run(*given))
    monkeypatch.setattr(shortlist, "is_due", lambda *_: True)
    monkeypatch.setattr(shortlist, "measure", measure)
    monkeypatch.setattr(processes, "compile_ahead", lambda solutions, _: compiled.extend(solutions))
    monkeypatch.setattr("solvent.framework.dispatch.select", missing_a_kernel, raising=False)
    with torch.no_grad():
        assert_close(*(model(random(2, 16, 12, 12)) for model in pair(nn.Conv2d(16, 16, 3).to(image()))))
    assert len(runs) == 1
    assert compiled == recorded != []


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
