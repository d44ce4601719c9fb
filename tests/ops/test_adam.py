"""`solvent.optim` beside `torch.optim`."""

import copy
import functools
import io
import math
import pickle

import pytest
import torch
from support.helpers import DEVICE
from support.real_models import library
from torch.testing import assert_close

import solvent
from solvent import optim
from solvent.errors import UsageError
from solvent.framework.dispatch import runner
from solvent.ops.adam import batch

SHAPES = [(), (5,), (8, 4, 3, 3), (3, 1100), (0, 2)]
HERE = DEVICE.torch_device
each_kind = pytest.mark.parametrize("kind", ["Adam", "AdamW"])


@pytest.fixture(params=["direct", "composed", "vendor"])
def each_solver(request, monkeypatch):
    if request.param == "direct":
        request.getfixturevalue("kernels")
    monkeypatch.setenv("SOLVENT_ADAM", "0")
    monkeypatch.setenv(f"SOLVENT_ADAM_{request.param.upper()}", "1")
    if request.param == "vendor":
        monkeypatch.delenv("SOLVENT_VENDOR")
        monkeypatch.setenv("SOLVENT_ADAM_COMPOSED", "1")


def parameters(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(HERE)) for shape in shapes]


def pair(kind="Adam", dtype=torch.float32, **settings):
    settings = {"lr": 0.05, "weight_decay": 0.1} | settings
    return [getattr(module, kind)(parameters(dtype), **copy.deepcopy(settings)) for module in (optim, torch.optim)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, seed, scale=1):
    torch.manual_seed(seed)
    for param in params_of(optimizer):
        param.grad = torch.empty_like(param).copy_(scale * torch.randn(param.shape, dtype=param.dtype))


def train(optimizers, steps=3, first=0, change=lambda optimizer: None):
    for optimizer in optimizers:
        for seed in range(first, first + steps):
            give_gradients(optimizer, seed)
            change(optimizer)
            optimizer.step()


def assert_agree(ours, theirs):
    assert_close(params_of(ours), params_of(theirs))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@each_kind
@pytest.mark.usefixtures("each_solver")
@pytest.mark.parametrize(
    "settings",
    [{}, {"amsgrad": True, "betas": (0.0, 0.5)}, {"maximize": True, "weight_decay": 0}, {"dtype": torch.float64}],
    ids=str,
)
def test_steps_and_state_are_pytorchs(kind, settings):
    train(both := pair(kind, **settings))
    assert_agree(*both)
    assert both[0].state_dict()["param_groups"] == both[1].state_dict()["param_groups"]
    assert isinstance(both[0], type(both[1]))


@pytest.mark.usefixtures("each_solver")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_step_is_rounded_once(dtype):
    ours, wide = optim.AdamW(parameters(dtype), 0.05), torch.optim.AdamW(parameters(), 0.05)
    give_gradients(ours, 0, 1e-3)  # in fp16 the squares would vanish, and eps too
    for param, narrow in zip(params_of(wide), params_of(ours), strict=True):
        param.data, param.grad = narrow.detach().float(), narrow.grad.float()
    ours.step(), wide.step()
    assert_close(params_of(ours), [param.to(dtype) for param in params_of(wide)])
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {dtype}


@pytest.mark.usefixtures("each_solver")
def test_groups_schedules_and_hooks():
    both, calls = pair("AdamW"), []
    for optimizer in both:
        extra = parameters(torch.float64, [(9,)]) + parameters(torch.float32, [(4,)])
        train([optimizer], 1)
        optimizer.add_param_group({"params": extra, "lr": 0.2, "amsgrad": True, "weight_decay": 0})
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=6)  # it moves beta1 too
        for seed in range(4):
            give_gradients(optimizer, seed)
            assert optimizer.step(lambda: torch.is_grad_enabled()) is True
            schedule.step()
    assert_agree(*both)
    assert len(calls) == 8


@pytest.mark.usefixtures("each_solver")
@pytest.mark.parametrize("device", sorted({"cpu", HERE.type}))
def test_a_tensor_learning_rate_and_betas_are_read_at_each_step(device):
    lr, *betas = (torch.tensor(value, device=device, dtype=torch.float64) for value in ([0.1], 0.5, 0.75))
    ours, theirs = optim.Adam(parameters(), lr, tuple(betas)), torch.optim.Adam(parameters(), 0.1, (0.5, 0.75))
    train([ours, theirs], 2)
    ours.param_groups[0]["lr"].fill_(0.25)
    theirs.param_groups[0]["lr"] = 0.25
    train([ours, theirs], 2, 2)
    assert_agree(ours, theirs)


@each_kind
@pytest.mark.parametrize("settings", [{}, {"fused": True}, {"amsgrad": True, "foreach": True}], ids=str)
def test_checkpoints_pass_both_ways(kind, settings):
    train(both := pair(kind, **settings))
    for name in ("step", "exp_avg"):
        assert len({optimizer.state_dict()["state"][1][name].device for optimizer in both}) == 1
    swapped = pair(kind)[::-1]
    for old, new in zip(both, swapped, strict=True):
        train([new], 1)
        torch.save(old.state_dict(), file := io.BytesIO())
        new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for source, target in zip(params_of(old), params_of(new), strict=True):
            target.data.copy_(source)
    copies = [copy.deepcopy(both[0]), pickle.loads(pickle.dumps(both[0]))]
    train([*both, *swapped, *copies], 2, 3)
    for other in (*swapped, *copies, both[0]):
        assert_agree(other, both[1])


@pytest.mark.usefixtures("each_solver")
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_overflows_and_leaves_true_gradients(unscales):
    both, scales = pair("AdamW"), []
    for optimizer in both:
        scaler = torch.amp.GradScaler(HERE.type, init_scale=64.0, growth_interval=2)
        for seed in range(5):
            give_gradients(optimizer, seed, float(scaler.scale(torch.ones((), device=HERE))))
            if seed in (0, 2):
                params_of(optimizer)[3].grad[1, 7] = math.inf
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert_agree(*both)
    assert_close(*([param.grad for param in params_of(optimizer)] for optimizer in both))
    assert scales == [32, 32]


def _drop_a_gradient(optimizer):
    params_of(optimizer)[2].grad = None


def _move_the_state(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"].clone()
        state["exp_avg_sq"], state["step"] = state["exp_avg_sq"].clone(), state["step"].cpu()


def _change_the_layout(optimizer):
    param = params_of(optimizer)[2]
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    param.grad.data = param.grad.contiguous(memory_format=torch.channels_last)


def _transpose_a_gradient(optimizer):
    param = params_of(optimizer)[3]
    param.grad = param.grad.t().contiguous().t()


def _misalign_the_gradients(optimizer):
    for param in params_of(optimizer):
        param.grad = param.new_empty(param.numel() + 1)[1:].view(param.shape).copy_(param.grad)


def _negate_lazily(optimizer):
    param = params_of(optimizer)[1]
    param.grad = torch._neg_view(-param.grad)


def _leave_gaps(optimizer):
    param = params_of(optimizer)[3]
    param.data = param.new_empty(3, 2200)[:, ::2].copy_(param.data)


def _replace_a_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    old, params[1] = params[1], torch.nn.Parameter(params[1].detach() + 1)
    params[1].grad, optimizer.state[params[1]] = old.grad, optimizer.state.pop(old)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "change",
    [
        _drop_a_gradient,
        _move_the_state,
        _change_the_layout,
        _transpose_a_gradient,
        _misalign_the_gradients,
        _negate_lazily,
        _leave_gaps,
        _replace_a_parameter,
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: optimizer.param_groups[0].update(maximize=True, decoupled_weight_decay=True),
    ],
)
def test_whatever_changes_between_steps_is_followed(change, monkeypatch):
    monkeypatch.setattr(batch, "MAX_PARAMETERS", 2)
    both = pair(foreach=False)
    train(both, 2)
    train(both, 2, 2, change)
    train(both, 2, 4)
    assert_agree(*both)


@pytest.mark.usefixtures("kernels")
def test_a_warm_step_skips_the_setup_launches_and_reads_new_gradients(monkeypatch):
    from support import interpreted_launches as launches  # it needs Triton

    train(both := pair(), 1)
    held, kernels, run = [param.grad for param in params_of(both[0])], [], launches.interpret
    monkeypatch.setattr(launches, "interpret", lambda self, given: (kernels.append(self), run(self, given)))
    train(both, 1, 1)
    assert_agree(*both)
    assert held[1].data_ptr() != params_of(both[0])[1].grad.data_ptr()
    names = [launch.specialization.kernel.fn.__name__ for launch in kernels]
    assert DEVICE.is_gpu or names == ["adam_coefficients", "adam_update"]


@pytest.mark.usefixtures("kernels")
def test_state_that_was_fetched_once_may_be_moved_at_any_later_time():
    train(both := pair(), 2)
    moments = [optimizer.state[params_of(optimizer)[3]]["exp_avg"] for optimizer in both]
    for first in (2, 4):
        train(both, 2, first)
        both[0].state_dict()
        old = [moment.data for moment in moments]
        for moment, memory in zip(moments, old, strict=True):
            moment.data = 2 * memory
    train(both, 1, 6)
    assert_agree(*both)


@pytest.mark.parametrize(
    "fetch",
    [
        lambda optimizer: optimizer.state,
        lambda optimizer: [*optimizer.state.values()][3],
        lambda optimizer: optimizer.state_dict()["state"][3]["exp_avg"],
        lambda optimizer: optimizer.state_dict()["state"][3]["exp_avg"][1:],
        lambda optimizer: optimizer.state_dict()["state"][3]["exp_avg"].untyped_storage(),
    ],
    ids=["state", "dictionary", "tensor", "view", "storage"],
)
def test_steps_watch_the_state_for_as_long_as_anything_refers_to_it(fetch):
    ours, theirs = both = pair()
    train(both, 1)
    assert not ours._stepper.is_shared
    held = fetch(ours)
    train(both, 4, 1)
    assert ours._stepper.is_shared
    del held
    train(both, 5, 5)
    assert not ours._stepper.is_shared
    assert_agree(ours, theirs)


@pytest.mark.usefixtures("kernels")
def test_memory_that_is_offloaded_through_a_checkpoint():
    train(both := pair(), 2)
    storage = both[0].state_dict()["state"][3]["exp_avg"].untyped_storage()
    train(both, 3, 2)
    saved = storage.clone()
    storage.resize_(0)
    squatter = saved.clone().fill_(0)  # it may take the memory that was freed
    storage.resize_(saved.nbytes()).copy_(saved)
    train(both, 1, 5)
    assert_agree(*both)
    assert not any(squatter.tolist())


@pytest.mark.usefixtures("each_solver")
def test_parameters_that_sit_out_steps_soon_make_no_new_problem(monkeypatch):
    both, shapes, made = [], [(3,), (40,), (1030,), (2, 2), (7,), (8,)], []
    monkeypatch.setattr(batch, "runner", lambda problem, *rest: made.append(problem) or runner(problem, *rest))
    for module in (optim, torch.optim):
        both.append(optimizer := module.AdamW(parameters(shapes=shapes), 0.05))
        for seed in range(16):
            give_gradients(optimizer, seed)
            for i, param in enumerate(params_of(optimizer)):
                if i > seed or (seed > 5 and torch.rand(()) < 0.4):
                    param.grad = None
            optimizer.step()
    assert_agree(*both)
    assert [len(problem.param) for problem in made] == [1] * 6 + [6]


@pytest.mark.usefixtures("kernels")
def test_a_parameter_that_is_transposed_in_place():
    for optimizer in (both := pair(foreach=False)):
        train([optimizer], 2)
        param = params_of(optimizer)[2]
        param.data = param.data.transpose(2, 3)
        optimizer.step()
    assert_agree(*both)


@pytest.mark.usefixtures("each_solver")
def test_an_overflow_on_two_gpus_skips_the_step():
    train([ours := pair()[0]], 1)
    before = copy.deepcopy((params_of(ours), ours.state_dict()["state"]))
    ours.found_inf = torch.tensor(2.0, device=HERE)  # `GradScaler` adds up what each one found
    ours.step()
    assert_close((params_of(ours), ours.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("watcher", ["none", "scheduler", "hook", "wrapper", "override", "unfused", "fused"])
def test_by_default_no_other_code_sees_scaled_gradients(watcher, monkeypatch):
    class Overriding(optim.Adam):
        def step(self):
            super().step()

    fused = {"fused": True, "unfused": False}.get(watcher)
    optimizer, seen = (Overriding if watcher == "override" else optim.Adam)(parameters(), fused=fused), []
    if watcher in ("scheduler", "wrapper"):
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if watcher in ("hook", "fused"):
        optimizer.register_step_pre_hook(lambda *_: None)
    if watcher == "wrapper":
        optimizer.step = functools.partial(optimizer.step)
    monkeypatch.setattr(optimizer, "_step_groups", lambda: seen.append(hasattr(optimizer, "found_inf")))
    scaler = torch.amp.GradScaler(HERE.type)
    give_gradients(optimizer, 0, float(scaler.scale(torch.ones((), device=HERE))))
    scaler.step(optimizer)
    assert seen == [watcher in ("none", "scheduler", "fused")]
    assert optimizer._step_supports_amp_scaling == (watcher == "fused")


def test_lightning_clips_gradients_and_reaches_the_state():
    fabric = library("lightning.fabric").Fabric(accelerator=HERE.type, devices=1, precision="bf16-mixed")
    found = []
    for module in (optim, torch.optim):
        torch.manual_seed(0)
        model, optimizer = fabric.setup(layer := torch.nn.Linear(4, 2), module.AdamW(layer.parameters(), 0.1))
        for _ in range(2):
            fabric.backward(model(torch.ones(4, device=HERE)).square().sum())
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        found.append((layer.weight, optimizer.state[layer.weight]["exp_avg"], optimizer.state_dict()["state"]))
    assert_close(*found)


def test_a_warm_step_plans_nothing_and_holds_no_memory(monkeypatch):
    train([ours := pair()[0]], 1)
    monkeypatch.setattr(batch, "runner", None)
    monkeypatch.setattr(batch, "Batch", None)
    train([ours], 2)
    param = params_of(ours)[3]
    held = [
        torch.multiprocessing.reductions.StorageWeakRef(t.untyped_storage())
        for t in (param.grad, ours.state[param]["exp_avg"])
    ]
    ours.zero_grad()
    ours.state.clear()
    assert all(storage.expired() for storage in held)


@pytest.mark.usefixtures("kernels")
def test_more_parameters_than_a_launch_takes():
    shapes = [(1 + i % 7,) for i in range(260)] + [(2, 1030)]
    train(both := [module.Adam(parameters(shapes=shapes), 0.05) for module in (optim, torch.optim)], 1)
    assert_agree(*both)


@pytest.mark.usefixtures("each_solver")
def test_complex_parameters():
    train(both := pair(dtype=torch.complex64, amsgrad=True))
    assert_agree(*both)


@pytest.mark.usefixtures("kernels")
def test_parameters_that_share_memory_are_each_stepped():
    both = pair(weight_decay=0, foreach=False)
    for optimizer in both:
        params = optimizer.param_groups[0]["params"]
        params += [params[3], torch.nn.Parameter(params[3].data[1])]
    train(both)
    assert_close(*map(params_of, both))


@each_kind
@pytest.mark.parametrize("path", ["kernels", "default"])
def test_an_infinite_parameter_stays_one(kind, path, request, monkeypatch):
    """As in a learned bias with masked places."""
    request.getfixturevalue(path) if path == "kernels" else monkeypatch.delenv("SOLVENT_VENDOR")
    both = pair(kind, weight_decay=0.1 * (kind == "AdamW"))
    for optimizer in both:
        params_of(optimizer)[3].data[0, :40] = -math.inf
    train(both)
    assert_agree(*both)


def test_autograd_sees_that_a_parameter_has_changed():
    train([ours := pair()[0]], 1)
    loss = params_of(ours)[3].square().sum()
    ours.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_differentiable_step():
    gradients = []
    for module in (optim, torch.optim):
        (leaf,), (grad,) = (parameters(torch.float64, [(5,)]) for _ in range(2))
        param = leaf.clone()
        param.grad = grad * 3
        optimizer = module.AdamW([torch.zeros(1)], 0.125, (0.5, 0.75), 0.5, differentiable=True)  # exact in fp32
        optimizer.param_groups[0]["params"] = [param]
        optimizer.step()
        gradients.append(torch.autograd.grad(param.square().sum(), (leaf, grad)))
    assert_close(*gradients)


def test_a_compiled_training_step():
    both = pair()
    both[0].step = torch.compile(both[0].step, backend="eager")
    train(both)
    assert_agree(*both)


@pytest.mark.usefixtures("each_solver")
@pytest.mark.parametrize("correct_bias", [True, False])
def test_transformers_rule(correct_bias):
    param = torch.nn.Parameter(torch.tensor([2.0], device=HERE))
    optimizer = optim.TransformersAdamW([param], 0.5, (0.5, 0.75), 1.0, 0.5, correct_bias)
    expected, mean, square = 2.0, 0.0, 0.0
    for count, grad in enumerate([4.0, -1.0, 3.0], 1):
        param.grad = torch.full_like(param, grad)
        optimizer.step()
        optimizer.load_state_dict(saved := optimizer.state_dict())
        mean, square = (mean + grad) / 2, (3 * square + grad**2) / 4
        size = 0.5 * math.sqrt(1 - 0.75**count) / (1 - 0.5**count) if correct_bias else 0.5
        expected = (expected - size * mean / (math.sqrt(square) + 1)) * 0.75
        assert param.item() == pytest.approx(expected, rel=1e-6)
        assert (type(saved["state"][0]["step"]), saved["state"][0]["step"]) == (int, count)


def test_mistakes_name_their_cause_and_change_nothing():
    train([ours := pair()[0]], 1)
    before, param = copy.deepcopy(params_of(ours)), params_of(ours)[1]
    ours.state[param]["exp_avg"] = torch.zeros(6, device=HERE)
    with pytest.raises(UsageError, match=r"exp_avg has the shape \[6\], but its parameter has \[5\]"):
        ours.step()
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        ours.step()
    assert_close(params_of(ours), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="betas"):
        solvent.optim.TransformersAdamW(before, betas=(0.9, 1.0))


@pytest.mark.usefixtures("kernels")
def test_sharded_parameters(tmp_path):
    from torch import distributed
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    distributed.init_process_group(init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh, both = init_device_mesh(HERE.type, (1,)), []
        for module in (optim, torch.optim):
            params = [distribute_tensor(param, mesh, [Shard(0)]) for param in parameters(shapes=SHAPES[1:4])]
            both.append(module.AdamW(params, 0.05))
            for _ in range(3):
                for param in params:
                    param.grad = param.detach().sin()
                both[-1].step()
        assert_close(*([param.full_tensor() for param in params_of(optimizer)] for optimizer in both))
    finally:
        distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.every_kernel
def test_a_scaled_step_does_not_synchronise_and_can_be_captured():
    ours, theirs = optim.AdamW(parameters(), torch.tensor(0.1, device=HERE)), torch.optim.AdamW(parameters(), 0.1)
    scaler = torch.amp.GradScaler(init_scale=1.0)
    scaler.scale(torch.ones((), device=HERE))

    def step():
        scaler.step(ours)
        scaler.update()

    give_gradients(ours, 0)
    with pytest.raises(UsageError, match="take one step first"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours.step()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    give_gradients(theirs, 0)
    for lr in (0.1, 0.1, 0.3, 0.2):
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
        if lr != 0.1:
            ours.param_groups[0]["lr"].fill_(lr)
            graph.replay()
    assert_agree(ours, theirs)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_a_parameter_past_2_to_the_31_elements(monkeypatch):
    monkeypatch.setenv("SOLVENT_ADAM_COMPOSED", "0")
    param = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=HERE, requires_grad=True)
    param.grad = torch.ones_like(param)
    param.grad[-7:] = -1
    optim.Adam([param], 0.5).step()
    assert (param[:-7] == -0.5).all()
    assert (param[-7:] == 0.5).all()
