"""DDP and FSDP2 over two gloo ranks on loopback. One pair of processes runs this file's `CASES`, and each is a test."""

import contextlib
import datetime
import functools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import cuda_graph_emulator
from support.helpers import DEVICE, random
from support.two_ranks import reports_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import solvent
from solvent.pytorch.cuda_graphs import policy, recording

STEPS = policy.WARM_CALLS + 3
CASES = {}
REPLAYS = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.other = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return F.relu(self.other(F.silu(self.norm(self.conv(x)))) + x)


def network():
    """The last layer's three filters make uneven shards."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), Block(), Block(), nn.Conv2d(4, 3, 3))
    return model.to(DEVICE.torch_device, torch.float64)


def batch(step):
    return random(2, 2, 6, 6, seed=2 * step + dist.get_rank())


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.001)


def fsdp(model, blocks=(1, 2)):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.torch_device.type)
    for place in blocks:
        fully_shard(model[place], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {"ddp": ddp, "fsdp": fsdp, "fsdp_at_the_root": functools.partial(fsdp, blocks=())}


def state(model):
    """Copies of this rank's parameters, gradients and buffers."""
    tensors = [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *model.buffers()]
    return [t if t is None else getattr(t, "_local_tensor", t).detach().clone() for t in tensors]


@contextlib.contextmanager
def without_reducing(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def trained(model, pause=lambda model, step: None):
    """The losses and states of steps that accumulate two batches, of which every other reduces only the second."""
    optimizer, found = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    for step in range(2 * STEPS):
        pause(model, step)
        with without_reducing(model) if step % 4 == 2 else contextlib.nullcontext():
            loss = model(batch(step)).square().mean()
            loss.backward()
        found.append((loss, state(model)))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return found, model.eval()(batch(0))


def step_into(events, model):
    """Adds the name of each node of the backward pass as it starts."""
    loss = model.train()(batch(0)).sum()
    seen, waiting = {None}, [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.next_functions:
                node.register_prehook(functools.partial(lambda name, _: events.append(name), node.name()))
    loss.backward()


def convolves_with_pytorch(model):
    step_into(events := [], model)
    return "ConvolutionBackward0" in events


def trains_like_the_original(wrap, wraps_first):
    ours = solvent.accelerate(wrap(network())) if wraps_first else wrap(solvent.accelerate(network()))
    assert_close(trained(ours), trained(theirs := wrap(network())))
    assert bool(REPLAYS) == (wrap is ddp)
    assert convolves_with_pytorch(theirs)
    assert not convolves_with_pytorch(ours)
    summary = solvent.report(ours, batch(0)).summary
    assert (summary.convolutions, summary.on_solvent, summary.channels_last) == (6, 6, 6)
    assert summary.fused == 4


def the_all_reduce_overlaps_the_backward_pass(is_replayed):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    ours, theirs, events = ddp(solvent.accelerate(network())), ddp(network()), []
    ours.register_comm_hook(None, lambda group, bucket: events.append("all-reduce") or allreduce_hook(group, bucket))
    with solvent.options(cuda_graphs=is_replayed):
        for _ in range(STEPS):
            events.clear()
            step_into(events, ours)
            step_into([], theirs)
    assert_close(state(ours), state(theirs))
    assert ("SolventReplayBackward" in events) == is_replayed
    passes = [place for place, name in enumerate(events) if name.startswith("Solvent")]
    assert events.index("all-reduce") < passes[len(passes) // 2]


def looking_changes_nothing(look, wrap, is_accelerated):
    def pause(model, step):
        if step in (0, 1, 3, 6):  # at first, with gradients, with gradients that are not reduced, and after an update
            before, parameters, seed = state(model), list(model.parameters()), torch.get_rng_state()
            look(model, batch(-1))
            assert_close(state(model), before, rtol=0, atol=0)
            assert list(map(id, model.parameters())) == list(map(id, parameters))
            assert torch.equal(torch.get_rng_state(), seed)

    model = wrap(solvent.accelerate(network()) if is_accelerated else network())
    assert_close(trained(model, pause), trained(wrap(network())))
    assert convolves_with_pytorch(model) != is_accelerated


def report(model, x):
    """FSDP gathers parameters, so there all ranks must ask."""
    if dist.get_rank() == 0 or not isinstance(model, DistributedDataParallel):
        assert solvent.report(model, x).summary.on_solvent == 6


def report_of_a_block(model, x):
    assert solvent.report(model[1], x.repeat(1, 2, 1, 1)).summary.on_solvent == 2


def tune(model, x):
    assert solvent.tune(model, x, budget=0.01)


for name, wrap in WRAPPERS.items():
    CASES[f"{name}_and_then_accelerate"] = functools.partial(trains_like_the_original, wrap, True)
    CASES[f"accelerate_and_then_{name}"] = functools.partial(trains_like_the_original, wrap, False)
for name in ("ddp", "fsdp"):
    for look, is_accelerated in ((report, True), (report, False), (tune, True)):
        CASES[f"{look.__name__}_of_{'accelerated' if is_accelerated else 'plain'}_{name}"] = functools.partial(
            looking_changes_nothing, look, WRAPPERS[name], is_accelerated
        )
CASES["report_of_a_block_of_fsdp"] = functools.partial(looking_changes_nothing, report_of_a_block, fsdp, True)
CASES["overlap"] = functools.partial(the_all_reduce_overlaps_the_backward_pass, False)
CASES["overlap_with_replay"] = functools.partial(the_all_reduce_overlaps_the_backward_pass, True)


def as_on_a_gpu(monkeypatch):
    """Channels last and replay wherever they can be, and a segment of the backward pass for each few gradients."""
    if not DEVICE.is_gpu:
        cuda_graph_emulator.install(monkeypatch)
    replay = recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda self, inputs: REPLAYS.append(1) or replay(self, inputs))
    monkeypatch.setattr(recording, "_MIN_SEGMENT_BYTES", 1)
    monkeypatch.setattr(policy, "_MIN_HOST_SHARE", 0)
    monkeypatch.setattr("solvent.pytorch.passes.layout_costs.gains_from_channels_last", lambda *_: True)
    monkeypatch.setattr("solvent.pytorch.passes.layout_costs._copy_cost", lambda *_: 1)


def work(rank, folder):
    as_on_a_gpu(pytest.MonkeyPatch())
    timeout = datetime.timedelta(seconds=300 if DEVICE.is_gpu else 60)
    failures = {}
    for name, function in CASES.items():
        # A group for each, or a rank that fails would leave the other out of step in all later cases.
        dist.init_process_group("gloo", (folder / name).as_uri(), timeout, world_size=2, rank=rank)
        REPLAYS.clear()
        try:
            function()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return reports_of(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
@pytest.mark.xdist_group("stacks")
@pytest.mark.parametrize("name", CASES)
def test_two_ranks(name, reports):
    for rank, (failures, printed) in enumerate(reports):
        failure = failures.get(name, f"it ended before this case:\n{printed}")
        assert not failure, f"on rank {rank}: {failure}"


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
