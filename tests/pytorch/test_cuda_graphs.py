"""A model that is replayed behaves as one that is not. Without a GPU, the graphs are emulated."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.small_models import FUSION_CASES, image, net, outcome, pair
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import solvent
from solvent.pytorch.cuda_graphs import policy, recording

STEPS = policy.WARM_CALLS + 3


def deep(forward=None):
    """Any forward pass, with enough calls after it to be worth a replay."""
    inner = forward or type(net()).forward
    return net(lambda m, x: inner(m, x).sin().add(1).mul(0.5).cos())


def warm(ours, theirs):
    for step in range(STEPS):
        assert_close(outcome(ours, random(3, 4, 6, 6, seed=step)), outcome(theirs, random(3, 4, 6, 6, seed=step)))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", sorted(FUSION_CASES.keys() - {"added_into_the_input", "random", "indices", "others"}))
def test_training_and_inference(name, replays):
    ours, theirs = pair(deep(FUSION_CASES[name][0]))
    warm(ours, theirs)
    assert replays
    replays.clear()
    with torch.inference_mode():
        results = [(ours.eval()(x), theirs.eval()(x)) for x in (random(3, 4, 6, 6, seed=i) for i in range(STEPS))]
    assert replays
    for found, expected in results:  # each is the caller's to keep
        assert_close(found, expected, check_stride=True)


def test_an_optimizer_gradient_accumulation_and_kept_gradients(replays):
    def train(model):
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
        for step in range(2 * STEPS):
            model(random(3, 4, 6, 6, seed=step)).square().sum().backward()
            if step % 2:
                kept.append(model.conv.weight.grad)
                optimizer.step()
                optimizer.zero_grad()
        return kept, model.state_dict()

    assert_close(*map(train, pair(deep())))
    assert len(replays) >= STEPS


def _twice(model):
    first, second = model(image()), model(image() + 1)
    (first * second).sum().backward()


def _backward_in_the_order_of_forward(model):
    for y in [model(image()), model(image() + 1)]:
        y.sum().backward()


def _penalty(model):
    y = model(x := image().requires_grad_())
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (dx.square().sum() + y.sum()).backward()


def _retained(model):
    y = model(image().requires_grad_())
    y.sum().backward(retain_graph=True)
    model(image().requires_grad_() + 1)
    y.square().sum().backward()


def _dropped(model):
    model(image().requires_grad_())
    model(image().requires_grad_() * 2).sum().backward()


def _evaluated_in_between(model):
    y = model(image().requires_grad_())
    with torch.no_grad():
        for _ in range(STEPS):
            model(image() + 1)
    y.sum().backward()


def _only_one_gradient(model):
    (model.conv.weight.grad,) = torch.autograd.grad(model(image().requires_grad_()).sum(), model.conv.weight)


def _result_changed_in_place(model):
    model(image().requires_grad_()).mul_(3).sum().backward()


def _moved(model):
    model.conv.weight.data = model.conv.weight.data * 2
    model(image().requires_grad_()).sum().backward()


def _hooked(model):
    with model.bn.weight.register_hook(lambda gradient: gradient * 2):
        _penalty(model)
    with model.relu.register_forward_hook(lambda _, __, y: y * 2):
        model(image().requires_grad_()).sum().backward()


def _checkpointed(model):
    for is_reentrant in (False, True):
        checkpoint(model, image().requires_grad_(), use_reentrant=is_reentrant).sum().backward()


def _with_dropout_and_state(self, x):
    self.bn2.running_mean.add_(x.detach().mean())
    return F.dropout(self.bn(self.conv(x)).relu() + self.bn2.running_mean.sum(), 0.5)


@pytest.mark.parametrize("forward", [None, _with_dropout_and_state])
@pytest.mark.parametrize(
    "surprise",
    [
        *(_twice, _backward_in_the_order_of_forward, _penalty, _retained, _dropped, _evaluated_in_between),
        *(_only_one_gradient, _result_changed_in_place, _moved, _hooked, _checkpointed),
    ],
)
def test_a_step_unlike_the_recorded_one(surprise, forward, replays):
    ours, theirs = pair(deep(forward))
    warm(ours, theirs)
    assert replays
    for model in (ours, theirs):
        torch.manual_seed(2)
        model.zero_grad()
        surprise(model)
    assert_close((gradients(ours), ours.state_dict()), (gradients(theirs), theirs.state_dict()))
    warm(ours, theirs)


def test_mistakes_raise_as_in_pytorch(replays):
    ours, theirs = pair(deep())
    warm(ours, theirs)
    y = ours(image().requires_grad_()).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()
    y = ours(image().requires_grad_()).sum()
    with torch.no_grad():
        ours.conv.bias.mul_(2)  # which no backward pass reads
    y.backward()
    y = ours(image().requires_grad_()).sum()
    with torch.no_grad():
        ours.conv.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def _two_heads(self, x):
    return self.bn(self.conv(x)).relu().sin(), self.bn2(self.other(x)).relu().cos(), x.argmax(1)


def test_a_head_without_a_loss_gets_no_gradient(replays):
    ours, theirs = pair(net(_two_heads))
    for heads in [[0]] * STEPS + [[0, 1], [1], [1, 0], [0]]:
        for model in (ours, theirs):
            model.zero_grad()
            results = model(image())
            assert not results[2].requires_grad
            for head in heads:
                results[head].sum().backward()
        assert_close(gradients(ours), gradients(theirs))
    assert replays


def _feature_and_head(self, x):
    feature = self.bn(self.conv(x)).relu().sin()
    return feature, self.other(feature).cos().sin()


def _views(self, x):
    return self.bn(self.conv(x)).relu().sin().cos().chunk(2, 1)


def test_results_that_depend_on_each_other_still_do(replays):
    ours, theirs = pair(net(_feature_and_head))
    for step in range(STEPS + 1):
        found = []
        for model in (ours, theirs):
            feature, y = model(image())
            found.append(torch.autograd.grad(y.sum() + feature.sum(), feature if step == STEPS else model.conv.weight))
        assert_close(*found)
    ours = solvent.accelerate(net(_views))
    with torch.no_grad():
        for _ in range(STEPS):
            a, b = ours(image())
            assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def test_late_gradients_go_out_before_the_early_layers_run(replays, monkeypatch):
    monkeypatch.setattr(recording, "_MIN_SEGMENT_BYTES", 1)
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Softsign())))
    ours, theirs = pair(model.to(image()))
    warm(ours, theirs)
    events, replay = [], recording.Segment.replay
    monkeypatch.setattr(recording.Segment, "replay", lambda self: events.append("segment") or replay(self))
    ours[6].weight.register_post_accumulate_grad_hook(lambda _: events.append("gradient"))
    assert_close(outcome(ours), outcome(theirs))
    assert events[0] == events[-1] == "segment"
    assert "gradient" in events


def test_autocast_sees_new_weights(replays):
    ours = solvent.accelerate(deep().float())
    plain = copy.deepcopy(ours)
    for step in range(STEPS):
        with torch.autocast(DEVICE.torch_device.type, torch.bfloat16):
            found = outcome(ours, image(torch.float32))
            with solvent.options(cuda_graphs=False):
                assert_close(found, outcome(plain, image(torch.float32)))
        for model in (ours, plain):
            model.conv.weight.data.add_(0.1 * step)
    assert replays


def test_each_size_has_its_own_recording(replays):
    ours, theirs = (model.eval() for model in pair(deep()))
    with torch.no_grad():
        for size in (6, 8, 10) * (STEPS + 1):
            assert_close(ours(random(3, 4, size, 6)), theirs(random(3, 4, size, 6)))
    assert len(set(replays)) == 3


def _waits(self, x):
    return self.conv(x) * torch.tensor([2.0], device=x.device) + torch.linalg.inv(x[0, 0] @ x[0, 0].T)


@pytest.mark.gpu
def test_a_graph_that_waits_for_the_gpu_is_not_replayed(replays):
    warm(*pair(deep(_waits)))
    assert not replays


@pytest.mark.parametrize("settings", [{"cuda_graphs": False}, {"check_numerics": "raise"}, {}])
def test_it_can_be_turned_off(settings, replays, monkeypatch):
    monkeypatch.setenv("SOLVENT_CUDA_GRAPHS", str(int(bool(settings))))
    with solvent.options(**settings):
        warm(*pair(deep()))
    assert not replays


def test_nothing_is_recorded_while_another_thread_uses_a_model(replays):
    ours, theirs = (model.eval() for model in pair(deep()))
    has_run, may_end = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (ours(image()), has_run.set(), may_end.wait()))
    other.start()
    has_run.wait()
    try:
        warm(ours, theirs)
    finally:
        may_end.set()
        other.join()
    assert not replays
    warm(ours, theirs)
    assert replays


def test_recordings_go_with_their_model(replays):
    warm(*(models := pair(deep())))
    kept = weakref.ref(replays[0])
    replays.clear()
    solvent.restore(models[0])
    gc.collect()
    assert kept() is None


def _scaled(self, x):
    return self.bn(self.conv(x * 2 - self.center)).relu()


def _input_reused(model):
    y = model(x := image())
    x.zero_()
    return y


def _buffer_updated(model):
    y = model(image())
    model.center.add_(1)
    return y


def _frozen_meanwhile(model):
    y = model(image())
    model.conv.requires_grad_(False)
    return y


@pytest.mark.parametrize("step", [_input_reused, _buffer_updated, _frozen_meanwhile])
def test_what_pytorch_allows_between_the_passes_survives_a_retained_graph(step, replays):
    ours, theirs = pair(deep(_scaled))
    for model in (ours, theirs):
        model.register_buffer("center", random(6))
        for _ in range(STEPS):
            model(image()).sum().backward()
        step(model).sum().backward(retain_graph=True)
    assert replays
    assert_close(gradients(ours), gradients(theirs))


def test_a_head_may_be_updated_before_the_other_heads_backward_pass(replays):
    ours, theirs = pair(net(_two_heads))
    for model in (ours, theirs):
        for _ in range(STEPS):
            sum(y.sum() for y in model(image())[:2]).backward()
        first, second, _ = model(image())
        first.sum().backward()
        with torch.no_grad():
            model.conv.weight.mul_(2)
        second.sum().backward()
    assert replays
    assert_close(gradients(ours), gradients(theirs))


def test_an_input_from_inference_mode(replays):
    ours, theirs = pair(deep(lambda m, x: m.conv(x * 2)))
    with torch.inference_mode():
        x = image()
    for model in (ours, theirs):
        for _ in range(STEPS):
            model(x).sum().backward()
    assert replays
    assert_close(gradients(ours), gradients(theirs))


def _adds_to_its_buffer(self, x):
    self.center.add_(1)
    return self.conv(x)


def test_an_argument_that_becomes_a_view_of_a_buffer(replays):
    ours, theirs = pair(deep(_adds_to_its_buffer))
    results = []
    with torch.no_grad():
        for model in (ours, theirs):
            model.register_buffer("center", image())
            results.append([*(model(image()) for _ in range(STEPS)), model(model.center[:])])
    assert replays
    assert_close(*results)


@pytest.mark.gpu
def test_a_failed_capture_leaves_cuda_usable(replays, monkeypatch):
    monkeypatch.setattr(recording, "_saved_storages", lambda *_: torch.ones(1, device="cuda").item())
    warm(*pair(deep(_with_dropout_and_state)))
    assert not replays


@pytest.mark.gpu
def test_a_recording_outlives_the_workspaces_of_cublas(replays):
    ours, theirs = pair(deep(lambda m, x: m.conv(x).reshape(2, -1).repeat(8, 64) @ x.reshape(-1, 2).repeat(64, 8)))
    warm(ours, theirs)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    replays.clear()
    warm(ours, theirs)
    assert replays
