"""Models that others wrote are as close to float64 when accelerated as they are on PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, ROOT, THOROUGH, random, run_python
from support.real_models import MODELS, SHALLOW_MODELS, library
from torch.utils._pytree import tree_leaves

import solvent

WHERE = DEVICE.torch_device
ALL_MODELS = MODELS | SHALLOW_MODELS


def made(name):
    torch.manual_seed(0)
    model = ALL_MODELS[name][0]().to(WHERE)
    for module in model.modules():  # random numbers differ between types
        for field in ("p", "drop_prob", "dropout"):
            if isinstance(getattr(module, field, None), float):
                setattr(module, field, 0.0)
    return model


def step(model, x, narrow=None):
    """Outputs in training and then in inference, gradients, and running statistics, each kind as one vector."""
    with torch.autocast(WHERE.type, narrow, enabled=bool(narrow)):
        y = tree_leaves(model.train()(x))[0]
    y.backward(random(*y.shape).to(y.dtype))
    with torch.autocast(WHERE.type, narrow, enabled=bool(narrow)), torch.inference_mode():
        inferred = tree_leaves(model.eval()(x))[0]
    kinds = {
        "output": [y],
        "inference": [inferred],
        "gradients": [parameter.grad for parameter in model.parameters() if parameter.requires_grad],
        "statistics": [buffer for buffer in model.buffers() if buffer.is_floating_point()],
    }
    return {kind: torch.cat([t.detach().double().flatten() for t in found]) for kind, found in kinds.items() if found}


def error_ratios(model, x, narrow, channels_last):
    """Solvent's distance from float64 over PyTorch's."""
    if channels_last and x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact, theirs = step(copy.deepcopy(model).double(), x.double()), step(copy.deepcopy(model), x, narrow)
        ours = step(solvent.accelerate(model), x, narrow)
    errors = {kind: [(each[kind] - truth).norm() for each in (ours, theirs)] for kind, truth in exact.items()}
    return {kind: float(found / plain) if found else 0.0 for kind, (found, plain) in errors.items()}


def assert_as_near_to_float64(name, narrow, channels_last=False):
    """On either side, an element that rounds across a ReLU's kink moves the gradients by up to 3%, so they retry."""
    for seed in range(3):
        x = random(*ALL_MODELS[name][1], dtype=torch.float32, seed=seed)
        ratios = error_ratios(made(name), x, narrow, channels_last)
        print(name, ratios)
        assert all(ratio <= 2 for kind, ratio in ratios.items() if kind != "gradients"), ratios
        if ratios["gradients"] <= 2:
            return
    pytest.fail(f"the gradients are further from float64 than PyTorch's: {ratios}")


@pytest.mark.parametrize(
    ("narrow", "channels_last"),
    [(None, False), *(pytest.param(torch.bfloat16, last, marks=pytest.mark.gpu) for last in (False, True))],
    ids=["fp32", "bf16_first", "bf16_last"],
)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_statistics(name, narrow, channels_last):
    assert_as_near_to_float64(name, narrow, channels_last)


@pytest.mark.usefixtures("every_fusion")
@pytest.mark.parametrize("narrow", [None, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", SHALLOW_MODELS)
def test_with_every_fusion(name, narrow):
    assert_as_near_to_float64(name, narrow)


@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [
        ("resnet50", "conv2d + batch_norm + add + relu", 16),
        ("mobilenet_v2", "conv2d + batch_norm + add", 10),
        ("efficientnet", "conv2d + batch_norm + silu", 33),
        ("unet3d", "conv3d + batch_norm + leaky_relu:0.1", 18),
    ],
)
def test_their_patterns_are_fused(name, pattern, count):
    with torch.no_grad():
        layers = solvent.report(made(name).eval(), random(1, *MODELS[name][1][1:], dtype=torch.float32)).layers
    assert [layer.operation.removeprefix("cat + ") for layer in layers].count(pattern) == count
    assert not [layer for layer in layers if "PyTorch" in layer.runs_on]


def test_a_pretrained_model_gives_the_same_top_five():
    try:
        model = library("timm").create_model("resnet18.a1_in1k", pretrained=True).to(WHERE).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    path = library("matplotlib.cbook").get_sample_data("grace_hopper.jpg", asfileobj=False)
    photo = torch.tensor(library("matplotlib.image").imread(path)).permute(2, 0, 1)[None].to(WHERE)
    x = F.interpolate((photo / 255 - 0.45) / 0.225, (224, 224), mode="bilinear", antialias=True)
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        theirs, ours = model(x).topk(5), solvent.accelerate(model)(x).topk(5)
    assert ours.indices.tolist() == theirs.indices.tolist()
    torch.testing.assert_close(ours.values, theirs.values, rtol=1e-4, atol=1e-4)


def test_the_example_follows_pytorchs_loss_curve():
    finished = run_python(ROOT / "examples" / "train.py", *([] if THOROUGH else ["--size", "8"]))
    assert finished.returncode == 0, finished.stderr
    rows = [line.split() for line in finished.stdout.partition("\n\n")[0].splitlines()[1:]]
    steps, theirs, ours = torch.tensor([list(map(float, row)) for row in rows]).T
    assert steps[-1] == 200
    assert theirs[-1] < theirs[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.005)
