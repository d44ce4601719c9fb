"""In the libraries that people train and sample with, an accelerated model does what the original does."""

import copy
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, random
from support.real_models import library
from support.small_models import image, net, outcome, pair
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import swa_utils
from torch.testing import assert_close

import solvent
from solvent.pytorch.cuda_graphs import policy

pytestmark = pytest.mark.usefixtures("always")
WHERE = DEVICE.torch_device
STEPS = policy.WARM_CALLS + 3


@pytest.fixture(autouse=True)
def _torchvision():
    """Imports torchvision through `library`, before the other libraries import it themselves."""
    library("torchvision")


def batch(step, dtype=torch.float64):
    return random(3, 4, 6, 6, dtype=dtype, seed=step)


def pytorchs_convolutions(function, *inputs):
    function(*inputs)  # a capture calls them on fake tensors
    with torch.autograd.profiler.profile() as profile:
        function(*inputs)
    return sum(event.name == "aten::convolution" for event in profile.function_events)


def assert_on_solvent(function, *inputs):
    """A report accelerates what it is given, so a real call is watched too."""
    assert not pytorchs_convolutions(function, *inputs)
    summary = solvent.report(function, inputs).summary
    assert summary.on_solvent == summary.convolutions > 0
    return summary


def attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


def trained(model, optimizer=None, dtype=torch.float64, backward=torch.Tensor.backward):
    """The results of some steps, and the parameters and buffers after them."""
    optimizer, results = optimizer or torch.optim.SGD(model.parameters(), 0.001), []
    for step in range(STEPS):
        optimizer.zero_grad()
        results.append(model(batch(step, dtype)))
        backward(results[-1].square().mean())
        optimizer.step()
    return results, list(model.parameters()), list(model.buffers())


@pytest.fixture
def accelerator():
    """Makes an `Accelerator`. All instances share their state, which must not outlast a test."""
    accelerate = library("accelerate")
    yield lambda **settings: accelerate.Accelerator(cpu=not DEVICE.is_gpu, **settings)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def smooth():
    """A model without a kink or a maximum, at which rounding would send a gradient another way."""
    return net(lambda m, x: F.avg_pool2d(F.silu(m.bn(m.conv(x)) + m.bn2(m.other(x))), 2) * 2)


def prepared(accelerator, accelerates_first):
    model = smooth().float()
    if accelerates_first:
        return accelerator.prepare(solvent.accelerate(model))
    return solvent.accelerate(accelerator.prepare(model))


def distance(found, truth):
    return torch.cat([(a - b).flatten() for a, b in zip(found, truth, strict=True)]).norm()


@pytest.mark.parametrize("accelerates_first", [True, False])
def test_accelerate_trains_in_mixed_precision(accelerates_first, accelerator, replays):
    def train(model):
        optimizer = mixed.prepare(torch.optim.SGD(model.parameters(), 0.001))
        return trained(model, optimizer, torch.float32, mixed.backward)

    mixed = accelerator(mixed_precision="bf16")
    ours = prepared(mixed, accelerates_first)
    found, expected, truth = train(ours), train(mixed.prepare(smooth().float())), trained(smooth())
    assert replays
    assert all(y.dtype == torch.float32 and torch.equal(y, y.bfloat16().float()) for y in found[0])
    for kind in range(3):
        assert distance(found[kind], truth[kind]) <= 2 * distance(expected[kind], truth[kind])
    summary = assert_on_solvent(ours, image(torch.float32))
    assert summary.fused == summary.channels_last == 2


@pytest.mark.parametrize("accelerates_first", [True, False])
def test_a_copy_of_a_prepared_model_runs_its_own_weights(accelerates_first, accelerator, replays):
    model, x = prepared(accelerator(mixed_precision="bf16"), accelerates_first).eval(), image(torch.float32)
    with torch.no_grad():
        before = [model(x) for _ in range(STEPS)][-1]
        other = copy.deepcopy(model)
        for parameter in other.parameters():
            parameter.zero_()
        assert before.any()
        assert not any(other(x).any() for _ in range(STEPS))
        assert torch.equal(model(x), before)
        assert_on_solvent(other, x)
    assert len(set(replays)) == 2


@pytest.mark.parametrize("accelerates_first", [True, False])
def test_restore_and_unwrap_model_each_undo_their_own(accelerates_first, accelerator):
    mixed, x = accelerator(mixed_precision="bf16"), image(torch.float32)
    ours, theirs = prepared(mixed, accelerates_first), mixed.prepare(smooth().float())
    ours(x), theirs(x)
    restored = solvent.restore(copy.deepcopy(ours))
    assert attributes(restored) == attributes(theirs)
    assert pytorchs_convolutions(restored, x) == pytorchs_convolutions(copy.deepcopy(theirs), x) > 0
    assert torch.equal(restored(x), theirs(x))

    ours, theirs = (mixed.unwrap_model(model, keep_fp32_wrapper=False).double() for model in (ours, theirs))
    ours.load_state_dict(theirs.state_dict())
    assert_close(outcome(ours), outcome(theirs))
    assert_on_solvent(ours, image())
    assert attributes(solvent.restore(ours)) == attributes(theirs)


@pytest.mark.parametrize("accelerates_first", [True, False])
def test_accelerate_offloads_weights(accelerates_first, replays):
    accelerate, ours, theirs = library("accelerate"), net().eval(), net().eval()
    accelerate.cpu_offload(solvent.accelerate(ours) if accelerates_first else ours, WHERE)
    solvent.accelerate(ours)
    with torch.no_grad():
        for step in range(STEPS):
            assert_close(ours(batch(step)), theirs(batch(step)))
            assert all(parameter.is_meta for parameter in ours.parameters())
        assert_on_solvent(ours, image())
        assert all(parameter.is_meta for parameter in ours.parameters())
        assert_close(solvent.restore(ours)(image()), theirs(image()))
        accelerate.hooks.remove_hook_from_module(ours, recurse=True)
        assert_close(ours(image()), theirs(image()))


def test_accelerates_hooks_come_and_go(replays):
    hooks = library("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        calls = 0

        def post_forward(self, module, output):
            self.calls += 1
            return output * 2

    ours, theirs = pair(net())
    assert_close(trained(ours), trained(theirs))
    assert replays
    for model in (ours, theirs):
        hooks.add_hook_to_module(model.conv, Doubling())
    assert_close(trained(ours), trained(theirs))
    assert ours.conv._hf_hook.calls == STEPS
    assert_on_solvent(ours, image())
    for model in (ours, theirs):
        hooks.remove_hook_from_module(model.conv)
        model.load_state_dict(net().state_dict())
    assert_close(trained(ours), trained(theirs))
    assert assert_on_solvent(ours, image()).fused == 2


def resnet():
    transformers = library("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def focalnet():
    """Transformers' ResNet and ConvNeXt have no gradient checkpointing."""
    transformers = library("transformers")
    sizes = {"embed_dim": 4, "depths": [1, 1], "hidden_sizes": [4, 8], "focal_levels": [1, 1], "focal_windows": [3, 3]}
    config = transformers.FocalNetConfig(image_size=16, drop_path_rate=0, use_layerscale=True, **sizes)
    return transformers.FocalNetForImageClassification(config)


def _loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels)


@pytest.mark.parametrize(("make", "loss"), [(resnet, None), (resnet, _loss), (focalnet, None)])
def test_the_trainer_accumulates_gradients(make, loss, accelerator, replays, tmp_path):
    """A graph that returns both logits and their loss is not replayed, so one case has its loss outside."""

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=make is focalnet,
            optim="sgd",
            learning_rate=0.1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = transformers.Trainer(model, arguments, train_dataset=samples, compute_loss_func=loss)
        trainer.train()
        return [entry["grad_norm"] for entry in trainer.state.log_history[:-1]], model.state_dict()

    transformers = library("transformers")
    torch.manual_seed(0)
    samples = [{"pixel_values": random(3, 16, 16, seed=i).cpu(), "labels": i % 2, "unused": 0} for i in range(12)]
    ours, theirs = pair(make().to(WHERE, torch.float64))
    assert_close(train(ours), train(theirs))
    assert replays or not loss
    assert_on_solvent(ours, random(2, 3, 16, 16))


def autoencoder():
    torch.manual_seed(0)
    model = library("diffusers").AutoencoderKL(block_out_channels=[4], latent_channels=2, norm_num_groups=2)
    return nn.Module.to(model, WHERE, torch.float64).eval()


def pipeline():
    diffusers, vae = library("diffusers"), autoencoder()
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    sizes = {"layers_per_block": 1, "norm_num_groups": 2, "cross_attention_dim": 4, "attention_head_dim": 2}
    unet = nn.Module.to(diffusers.UNet2DConditionModel(8, 2, 2, **blocks, **sizes), WHERE, torch.float64).eval()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sampled(pipe):
    prompts = {"prompt_embeds": random(1, 3, 4), "negative_prompt_embeds": random(1, 3, 4, seed=1)}
    return pipe(**prompts, latents=random(1, 2, 8, 8), num_inference_steps=STEPS, output_type="pt").images


def test_a_diffusers_pipeline_is_accelerated_and_restored(replays):
    pipe = pipeline()
    expected, before = sampled(pipe), [attributes(pipe.unet), attributes(pipe.vae)]
    assert solvent.accelerate(pipe) is pipe
    assert_close(sampled(pipe), expected)
    assert replays
    assert not pytorchs_convolutions(sampled, pipe)
    assert solvent.restore(pipe) is pipe
    assert [attributes(pipe.unet), attributes(pipe.vae)] == before
    assert torch.equal(sampled(pipe), expected)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_method_of_an_autoencoder_is_accelerated(samples, replays):
    ours, theirs = pair(autoencoder())
    with torch.no_grad():
        for step in range(STEPS):
            z = random(samples, 2, 4, 4, seed=step)
            assert_close(ours.decode(z).sample, theirs.decode(z).sample, check_stride=True)
        assert replays
        summary, report = assert_on_solvent(ours.decode, z), solvent.report(ours.decode, z)
    convolutions = [name for name, module in ours.named_modules() if isinstance(module, nn.Conv2d)]
    assert {layer.name for layer in report.layers if layer.operation.startswith("conv")} == {
        name for name in convolutions if name.startswith(("decoder", "post_quant_conv"))
    }
    assert summary.fused
    assert summary.channels_last
    assert not report.graph_breaks


def test_an_accelerated_diffusers_module_compiles_whole():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    (ours, theirs), z, graphs = pair(autoencoder().decoder), random(1, 2, 4, 4), []
    with torch.no_grad():
        assert_close(ours(z), theirs(z))
        assert_close(torch.compile(ours, backend=backend, fullgraph=True)(z), theirs(z))
        assert len(graphs) == 1
        assert_on_solvent(ours, z)


class Regression:
    """The methods of a `LightningModule`."""

    def __init__(self):
        super().__init__()
        self.net, self.losses = net(), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, x):
        loss = self(x).square().mean()
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, x):
        self.losses.append(self(x).square().mean().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)


def fit(model, epochs, folder, resumed=None):
    lightning = library("lightning")
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    batches = torch.utils.data.DataLoader([batch(step).cpu() for step in range(STEPS)], None)
    with warnings.catch_warnings(action="ignore"):  # advice on loading data
        trainer = lightning.Trainer(accelerator=WHERE.type, devices=1, precision="64-true", max_epochs=epochs, **quiet)
        trainer.fit(model, batches, batches, ckpt_path=resumed)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return model.losses, model.to(WHERE).state_dict()


def test_lightning_fits_resumes_and_copies(replays, tmp_path, monkeypatch):
    kind = type("Regressor", (Regression, library("lightning").LightningModule), {})
    monkeypatch.setitem(globals(), "Regressor", kind)  # where pickle looks for it
    ours, theirs = pair(kind())
    expected = fit(theirs, 1, tmp_path)
    assert_close(fit(ours, 1, tmp_path), expected)
    assert {bool(recording.used) for recording in replays} == {True, False}
    saved = tmp_path / "1.ckpt"
    assert_close(kind.load_from_checkpoint(saved).to(WHERE).state_dict(), theirs.state_dict())
    assert_close(fit(ours, 2, tmp_path, saved), fit(theirs, 2, tmp_path, saved))
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    nn.init.zeros_(ours.net.conv.weight)
    for other in copies:
        assert_close(outcome(other), outcome(copy.deepcopy(theirs)))
        assert assert_on_solvent(other, image()).fused == 2


def _pytorchs_average(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    return average, average.update_parameters


def _timms_average(model):
    average = library("timm.utils").ModelEmaV3(model, 0.5)
    return average, average.update


@pytest.mark.parametrize("averaged", [_pytorchs_average, _timms_average])
def test_a_moving_average_runs_its_own_weights(averaged, replays):
    def train(model):
        trained(model)
        (average, update), optimizer, results = averaged(model), torch.optim.SGD(model.parameters(), 0.01), []
        for step in range(STEPS):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.step()
            update(model)
            with torch.no_grad():
                results.append(average.eval()(batch(step)))
        swa_utils.update_bn(map(batch, range(STEPS)), average)
        with torch.no_grad():
            results.append(average(image()))
        return average, (results, average.state_dict(), model.state_dict())

    (average, found), (_, expected) = map(train, pair(net()))
    assert_close(found, expected)
    assert {bool(recording.used) for recording in replays} == {True, False}
    with torch.no_grad():
        assert assert_on_solvent(average, image()).fused == 2


def _plain(layer):
    return layer


def gan(normalized):
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.ConvTranspose2d(4, 3, 4, 2, 1), nn.Tanh(), nn.Conv2d(3, 3, 1), nn.Softsign()),
    )
    critic = nn.Sequential(
        *(normalized(nn.Conv2d(3, 4, 4, 2, 1)), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True)),
        *(normalized(nn.Conv2d(4, 1, 3)), nn.Flatten(0)),
    )
    return nn.ModuleList([generator, critic]).to(WHERE, torch.float64)


def played(players, penalized):
    """The losses of some steps, of which those in `penalized` have a gradient penalty, and the state after them."""

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss)

    generator, critic = players
    optimizers, losses = [torch.optim.SGD(player.parameters(), 0.05) for player in players], []
    for step in range(STEPS + 2):
        real, fake = random(4, 3, 6, 6, seed=step), generator(random(4, 2, 1, 1, seed=step))
        loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        if step in penalized:
            between = torch.lerp(real, fake.detach(), 0.3).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            loss = loss + (slope.flatten(1).norm(dim=1) - 1).square().mean()
        descend(optimizers[1], loss)
        descend(optimizers[0], -critic(fake).mean())
    return losses, players.state_dict()


@pytest.mark.parametrize(
    ("normalized", "penalized", "replayed"),
    [(nn.utils.spectral_norm, range(STEPS + 2), 1), (parametrizations.spectral_norm, [STEPS], 1), (_plain, [STEPS], 2)],
    ids=["hooks_and_constant_penalty", "parametrizations_and_late_penalty", "replayed_critic_and_late_penalty"],
)
def test_a_gan_with_two_passes_and_a_gradient_penalty(normalized, penalized, replayed, replays):
    ours = solvent.accelerate(gan(normalized))
    assert_close(played(ours, penalized), played(gan(normalized), penalized))
    assert len(set(replays)) >= replayed
    assert assert_on_solvent(ours[0], random(4, 2, 1, 1)).fused
    assert assert_on_solvent(ours[1], random(4, 3, 6, 6)).fused


def detector():
    torch.manual_seed(0)
    detection = library("torchvision.models.detection")
    stages = OrderedDict(
        (name, nn.Sequential(nn.Conv2d(inputs, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)))
        for name, inputs in {"fine": 3, "coarse": 4}.items()
    )
    backbone = detection.backbone_utils.BackboneWithFPN(nn.Sequential(stages), {"fine": "0", "coarse": "1"}, [4, 4], 4)
    anchors = detection.anchor_utils.AnchorGenerator(((4,), (8,), (16,)), ((0.5, 1.0),) * 3)
    model = detection.RetinaNet(backbone, 2, 16, 16, anchor_generator=anchors, size_divisible=8, score_thresh=0)
    for layer in model.head.modules():  # or all scores are nearly equal
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.2)
    return model.to(WHERE, torch.float64)


def scene(step):
    """Images of two sizes, with a number of objects that changes and may be 0."""
    images = [random(3, 16, 16, seed=step), random(3, 12, 16, seed=step)]
    boxes = images[0].new_tensor([[1, 1, 6, 5], [4, 2, 12, 11], [8, 6, 13, 10]])
    labels = torch.tensor([0, 1, 1], device=WHERE)
    return images, [{"boxes": boxes[:count], "labels": labels[:count]} for count in (1 + step % 3, step % 2)]


def test_a_detector_trains_with_its_loss_and_detects(replays, monkeypatch):
    def run(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
        for step in range(STEPS):
            optimizer.zero_grad()
            losses.append(model(*scene(step)))
            sum(losses[-1].values()).backward()
            optimizer.step()
        with torch.inference_mode():
            return losses, [model.eval()(scene(step)[0]) for step in range(STEPS)], model.state_dict()

    if not library("torchvision.extension")._has_ops():  # then every box is kept
        monkeypatch.setattr("torchvision.ops.boxes.nms", lambda _, scores, __: scores.argsort(descending=True))
    ours, theirs = pair(detector())
    found = run(ours)
    assert_close(found, run(theirs))
    assert len(found[1][-1][0]["boxes"])
    assert replays
    assert assert_on_solvent(ours.train(), *scene(0)).fused
