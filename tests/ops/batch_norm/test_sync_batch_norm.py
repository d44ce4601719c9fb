"""Batch norm over two gloo ranks on loopback. One pair of processes runs this file's `CASES`, and each is a test."""

import contextlib
import copy
import datetime
import functools
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.batch_norm import assert_near, parameters, widened
from support.helpers import DEVICE, INTERPRETED, KERNEL_DEVICE, THOROUGH, random, run_python
from support.two_ranks import reports_of
from torch import nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import solvent
from solvent.core.dispatch import selection
from solvent.errors import UsageError
from solvent.pytorch.dry_run import DryRun
from solvent.pytorch.sync_batch_norm import sync_batch_norm

needs_gloo = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
PATHS = {"compositions": "passes", "kernels": "direct"}
ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "silu": F.silu}
CASES = {}
"""By path and name."""


def case(function, name=None, paths=PATHS):
    CASES.update({(path, name or function.__name__): function for path in paths})


def further_case(function, name=None):
    """The interpreter is slow, so the kernels get this one only in a thorough run."""
    case(function, name, PATHS if THOROUGH else ["compositions"])


def laid_out(tensor, last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor


def compare(
    batches=(3, 2),
    shape=(3, 5, 4),
    dtype=torch.float32,
    *,
    last=False,
    activation=None,
    adds=False,
    absent=(),
    data=lambda x: x,
    group=None,
    function=sync_batch_norm,
    wants_dx=True,
):
    """This rank's results against float64 batch norm on the whole batch. Returns the running statistics."""
    rank = dist.get_rank(group)
    mine = slice(sum(batches[:rank]), sum(batches[: rank + 1]))
    x, residual, dy = (random(sum(batches), *shape, dtype=dtype, seed=seed) for seed in range(3))
    x[: batches[0]] += 2  # so that a rank's own statistics are far from the batch's
    x, dy = data(x), dy + 0.5
    vectors = parameters(shape[0], torch.promote_types(dtype, torch.float32))
    vectors = [None if i in absent else vector for i, vector in enumerate(vectors)]
    whole = widened([x.requires_grad_(), residual.requires_grad_(), *vectors])
    truth = ACTIVATIONS[activation](F.batch_norm(whole[0], *whole[2:], True, 0.3, 1e-3) + whole[1] * adds)

    x, residual = (laid_out(t.detach()[mine], last) for t in (x, residual))
    large = [x.requires_grad_()] * wants_dx + [residual.requires_grad_()] * adds
    y = function(x, *vectors, 0.3, 1e-3, group=group, activation=activation, residual=residual if adds else None)
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert not y.numel() or y.stride() == x.stride()
    trained = [i for i in (2, 3) if i not in absent]
    found = torch.autograd.grad(y, large + [vectors[i] for i in trained], dy[mine])

    dy, own_dy = dy.to(truth), torch.zeros_like(truth)
    own_dy[mine] = dy[mine]
    dx, dresidual = torch.autograd.grad(truth, whole[:2], dy, retain_graph=True)
    expected = [truth[mine], *[dx[mine]] * wants_dx, *[dresidual[mine]] * adds]
    expected += torch.autograd.grad(truth, [whole[2 + i] for i in trained], own_dy) if trained else ()
    running = [(ours, whole[2 + i]) for i, ours in enumerate(vectors[:2]) if ours is not None]
    for ours, wanted in (*zip((y, *found), expected, strict=True), *running):
        assert ours.shape == wanted.shape
        if ours.numel():
            assert_near([ours], [wanted])
    return vectors[:2]


FUSED = {"activation": "relu", "adds": True}
for name, arguments in {
    "uneven_batches": {},
    "channels_last": {"last": True, **FUSED},
    "bf16": {"dtype": torch.bfloat16, "last": True, "activation": "relu"},
    "an_empty_first_rank": {"batches": (0, 3), "dtype": torch.float16, **FUSED},
    "only_a_bias": {"absent": (0, 1, 2), "activation": "silu"},
    "a_large_offset": {"shape": (3, 30, 30), "data": lambda x: x + 10_000},
    "a_large_offset_beside_an_empty_rank": {"batches": (0, 5), "last": True, "data": lambda x: x - 10_000},
}.items():
    case(functools.partial(compare, **arguments), name)
for name, arguments in {
    "fp16": {"dtype": torch.float16, **FUSED},
    "fp64_in_3d": {"dtype": torch.float64, "shape": (2, 2, 3, 4), "activation": "silu", "adds": True},
    "no_affine": {"absent": (2, 3)},
    "one_sample_a_rank": {"batches": (1, 1), "shape": (3,)},
    "a_residual_without_an_activation": {"adds": True},
    "an_input_without_a_gradient": {"batches": (4, 0), "wants_dx": False},
    "an_empty_last_rank": {"batches": (2, 0), "last": True},
}.items():
    further_case(functools.partial(compare, **arguments), name)


@case
def a_constant_channel_gives_its_bias():
    x = torch.tensor([0.1, -12345.678, 1.2345e30], device=DEVICE.torch_device).view(3, 1)
    x, (mean, var, weight, bias) = x.expand(3 + 4 * dist.get_rank(), 3, 7), parameters(3)
    assert torch.equal(sync_batch_norm(x, mean, var, weight, bias), bias.view(3, 1).expand_as(x))


@case
def all_ranks_get_the_same_running_statistics():
    mine = torch.stack(compare()).cpu()
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    assert torch.equal(*both)


@case
def an_empty_batch_leaves_the_running_statistics_alone():
    x, vectors = random(0, 3, 4, dtype=torch.float32, grad=True), parameters(3)
    sync_batch_norm(x, *vectors).sum().backward()
    assert all(map(torch.equal, vectors, parameters(3)))
    assert x.grad.shape == x.shape
    assert vectors[2].grad.tolist() == vectors[3].grad.tolist() == [0, 0, 0]


@further_case
def subgroups_keep_to_themselves():
    rank, groups = dist.get_rank(), [dist.new_group([member]) for member in range(2)]
    compare(batches=(2 + rank,), shape=(2 + rank, 6), group=groups[rank])
    with pytest.raises(UsageError, match="not a member"):
        sync_batch_norm(random(2, 3), None, None, group=groups[1 - rank])


@further_case
def strided_vectors():
    def strided(x, *others, **arguments):
        views = [vector.repeat_interleave(2)[::2] for vector in others[:4]]
        y = sync_batch_norm(x, *views, *others[4:], **arguments)
        for running, view in zip(others[:2], views, strict=False):
            running.copy_(view)
        return y

    compare(function=strided)


@further_case
def a_residual_of_another_type():
    def promoted(*given, residual, **arguments):
        y = sync_batch_norm(*given, residual=residual.double(), **arguments)
        assert y.dtype == torch.float64
        return y.float()

    compare(function=promoted, **FUSED)


@further_case
def one_collective_each_way_and_no_value_reaches_the_host():
    names = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.append(function.name())
            return function(*arguments, **keywords or {})

    x, vectors = random(2 * dist.get_rank(), 3, 5, 4, dtype=torch.float32, grad=True), parameters(3)
    for watcher in (contextlib.nullcontext(), Watching()):  # a kernel is checked on its first use
        with watcher:
            sync_batch_norm(x, *vectors).sum().backward()
    assert [name for name in names if name.startswith("c10d")] == ["c10d::_allgather_base_", "c10d::allreduce_"]
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"} & set(names)


@further_case
def mistakes_are_named():
    x = random(2, 3, 5, 4, dtype=torch.float32, grad=True)
    with pytest.raises(UsageError, match="weight should contain 3 elements"):
        sync_batch_norm(x, None, None, x.new_ones(4))
    with pytest.raises(UsageError, match="no second derivative"):
        torch.autograd.grad(sync_batch_norm(x, None, None).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(UsageError, match="no forward-mode"):
        sync_batch_norm(forward_ad.make_dual(x, x), None, None)


@further_case
def under_torch_compile():
    compare(function=torch.compile(lambda *given, **named: sync_batch_norm(*given, **named) * 1, backend="eager"))


@further_case
def a_dry_run_does_without_the_other_rank():
    if dist.get_rank() == 0:
        dry_run = DryRun()
        dry_run.visit_call(sync_batch_norm, (random(2, 3, 5, grad=True), None, None))
        stages = [f"{problem.direction} {problem.stage}" for problem, _ in dry_run.chosen]
        assert stages == ["fwd gather", "fwd apply", "bwd gather", "bwd apply"]
    compare()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU())
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.stem(x)
        return F.relu(self.norm(self.conv(x)) + x)


def train(is_synchronized, wraps_first, batches=(3, 1)):
    """Two steps against one plain process. That takes the whole batch at once only if the norms are synchronised."""
    torch.manual_seed(0)
    reference, rank = Block().double(), dist.get_rank()
    model = copy.deepcopy(reference).to(DEVICE.torch_device)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if is_synchronized else model
    has_ddp = DEVICE.is_gpu or not is_synchronized  # on the CPU it refuses SyncBatchNorm
    wrap = DistributedDataParallel if has_ddp else nn.Sequential
    wrapped = solvent.accelerate(wrap(model)) if wraps_first else wrap(solvent.accelerate(model))
    selection.forget()
    with mock.patch("solvent.framework.dispatch.select", wraps=selection.select) as select:
        for seed in range(2):
            x, dy = random(sum(batches), 2, 6, 6, seed=seed), random(sum(batches), 3, 4, 4, seed=seed)
            y = wrapped(x.split(batches)[rank])
            y.backward(dy.split(batches)[rank])
            truth = torch.cat([reference(part) for part in x.cpu().split(len(x) if is_synchronized else batches)])
            truth.backward(dy.cpu() / 2)
            assert_close(y.cpu(), truth.split(batches)[rank])
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                if not has_ddp:
                    dist.all_reduce(ours.grad.div_(2))
                assert_close(ours.grad.cpu(), theirs.grad)
                for parameter in (ours, theirs):
                    parameter.detach().sub_(parameter.grad, alpha=0.1)
                    parameter.grad = None
    problems = [call.args[0] for call in select.call_args_list if call.args[0].primitive == "batch_norm"]
    fused = {problem.stage for problem in problems if problem.activation and problem.residual}
    assert fused == ({"apply" if is_synchronized else None} if batches[rank] else set())
    if is_synchronized:
        assert_close(model.state_dict(), reference.state_dict(), check_device=False)
        assert_close(wrapped.eval()(x).cpu(), reference.eval()(x.cpu()))


case(functools.partial(train, True, False), "a_synchronized_model_accelerated_and_then_wrapped")
further_case(functools.partial(train, True, True), "a_synchronized_model_wrapped_and_then_accelerated")
further_case(functools.partial(train, True, False, (0, 2)), "a_synchronized_model_with_an_empty_rank")
further_case(functools.partial(train, False, False), "a_plain_model_accelerated_and_then_wrapped")
further_case(functools.partial(train, False, True), "a_plain_model_wrapped_and_then_accelerated")


@contextlib.contextmanager
def only(path):
    """No other solver may stand in for one that fails."""
    switches = {"SOLVENT_BATCH_NORM": "0", f"SOLVENT_BATCH_NORM_{PATHS[path].upper()}": "1"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, switches))
        if path == "kernels":
            stack.enter_context(mock.patch("solvent.framework.dispatch.describe", return_value=KERNEL_DEVICE))
        selection.forget()
        yield


def work(rank, folder):
    if INTERPRETED and not KERNEL_DEVICE.why_no_kernels():
        from support import interpreted_launches, interpreter, interpreter_shortcuts

        interpreter.mend()
        interpreted_launches.install()
        interpreter_shortcuts.install()
    timeout = datetime.timedelta(seconds=300 if DEVICE.is_gpu else 120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    failures = {}
    for (path, name), function in CASES.items():
        try:
            with only(path):
                function()
            failures[f"{path} {name}"] = None
        except (Exception, pytest.fail.Exception):
            failures[f"{path} {name}"] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return reports_of(__file__, tmp_path_factory.mktemp("ranks"))


@needs_gloo
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("path", "name"), CASES)
def test_two_ranks(path, name, reports):
    for rank, (failures, printed) in enumerate(reports):
        failure = failures.get(f"{path} {name}", f"it ended before this case:\n{printed}")
        assert not failure, f"on rank {rank}: {failure}"


@pytest.mark.parametrize("missing", ["is_available", "is_initialized"])
def test_a_missing_process_group_is_named(missing, monkeypatch):
    monkeypatch.setattr(dist, missing, lambda: False)
    with pytest.raises(UsageError, match="init_process_group"):
        sync_batch_norm(random(2, 3), None, None)


@pytest.mark.gpu
@pytest.mark.skipif(not (dist.is_available() and dist.is_nccl_available()), reason="needs NCCL")
def test_a_graph_captures_both_passes(tmp_path):
    """NCCL refuses two ranks on one GPU, so this has one."""
    result = run_python(__file__, "graph", tmp_path, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", timeout=300)
    assert result.returncode == 0, result.stderr


def replay_a_graph(folder):
    dist.init_process_group("nccl", (folder / "store").as_uri(), world_size=1, rank=0, device_id=DEVICE.torch_device)
    x, residual, dy = (random(4, 8, 6, 6, dtype=torch.float32, seed=seed) for seed in range(3))

    def step(vectors):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, residual, *vectors[2:])]
        y = sync_batch_norm(leaves[0], *vectors[:2], *leaves[2:], activation="relu", residual=leaves[1])
        return [y.detach(), *torch.autograd.grad(y, leaves, dy), *vectors[:2]]

    step(parameters(8))
    torch.cuda.synchronize()
    graph, vectors = torch.cuda.CUDAGraph(), parameters(8)
    with torch.cuda.graph(graph):
        captured = step(vectors)
    x.mul_(3).add_(1)
    graph.replay()
    assert all(map(torch.equal, captured, step(parameters(8))))
    del graph  # NCCL's teardown waits for the graphs that use it
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "graph":
        replay_a_graph(Path(sys.argv[2]))
    else:
        work(int(sys.argv[1]), Path(sys.argv[2]))
