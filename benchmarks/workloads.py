"""The fourteen workloads of the model benchmark: models as their libraries build them, with random weights."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import solvent

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SIDES = ("eager", "eager_last", "accelerate", "compile", "backend", "compile_graphs", "backend_graphs")
"""`_last` has the model and its input in channels last, and `_graphs` is torch.compile's mode reduce-overhead."""
Step = Callable[[], Tensor]


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    """Forward under autocast, backward and fused SGD. Otherwise the model itself has the type."""


class _Calling(nn.Module):
    """Gives a model one tensor in and one out."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


def _torchvision(name: str, **settings: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _deeplab() -> nn.Module:
    return _Calling(_torchvision("deeplabv3_resnet50", weights_backbone=None), lambda model, x: model(x)["out"])


def _retinanet() -> nn.Module:
    detector = _torchvision("retinanet_resnet50_fpn", weights_backbone=None)
    return _Calling(detector, lambda model, x: model.head(list(model.backbone(x).values()))["cls_logits"])


def _unet3d() -> nn.Module:
    from monai.networks.nets import DynUNet

    strides = [1] + [2] * 5
    return DynUNet(3, in_channels=4, out_channels=3, kernel_size=[3] * 6, strides=strides, upsample_kernel_size=[2] * 5)


def _decoding(vae: nn.Module) -> nn.Module:
    return _Calling(vae, lambda model, latent: model.decode(latent).sample)


def _sd_vae() -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return _decoding(AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2))


def _sd_unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    def denoise(model: nn.Module, latent: Tensor) -> Tensor:
        time, text = latent.new_full((len(latent),), 500), latent.new_ones(len(latent), 77, 768)
        return model(latent, time, text).sample

    return _Calling(UNet2DConditionModel(cross_attention_dim=768), denoise)


def _wan_vae() -> nn.Module:
    from diffusers import AutoencoderKLWan

    return _decoding(AutoencoderKLWan())


def _hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    upsampling = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
    return SpeechT5HifiGan(SpeechT5HifiGanConfig(**upsampling, initializer_range=0.03))


class _DenseBlock(nn.Module):
    """As in ESRGAN: each layer reads the block's input and all earlier layers' results."""

    def __init__(self) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(channels, 32, 3, padding=1) for channels in range(64, 192, 32))
        self.last = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.growing:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(features, 1))


def _upscaler() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 3, padding=1), *(_DenseBlock() for _ in range(18))]
    for _ in range(2):
        layers += nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


WORKLOADS = {
    "resnet50_train": Workload(lambda: _torchvision("resnet50"), (128, 3, 224, 224), BF16, True),
    "resnet50_train_tf32": Workload(lambda: _torchvision("resnet50"), (64, 3, 224, 224), FP32, True),
    "resnet50_infer_1": Workload(lambda: _torchvision("resnet50"), (1, 3, 224, 224), FP16, False),
    "efficientnetv2_train": Workload(lambda: _timm("tf_efficientnetv2_s"), (64, 3, 256, 256), BF16, True),
    "convnext_train": Workload(lambda: _timm("convnext_tiny"), (128, 3, 224, 224), BF16, True),
    "darknet_train": Workload(lambda: _timm("cs3darknet_l"), (64, 3, 320, 320), FP16, True),
    "deeplab_train": Workload(_deeplab, (8, 3, 512, 512), BF16, True),
    "retinanet_train": Workload(_retinanet, (4, 3, 800, 1088), BF16, True),
    "unet3d_train": Workload(_unet3d, (2, 4, 128, 128, 128), FP16, True),
    "sd_vae_decode": Workload(_sd_vae, (1, 4, 128, 128), BF16, False),
    "sd_unet_infer": Workload(_sd_unet, (8, 4, 64, 64), FP16, False),
    "wan_vae_decode": Workload(_wan_vae, (1, 16, 3, 60, 104), BF16, False),
    "hifigan_infer": Workload(_hifigan, (16, 512, 80), FP16, False),
    "upscaler_infer": Workload(_upscaler, (1, 3, 512, 512), FP16, False),
}


def instance_of(workload: Workload) -> tuple[nn.Module, Tensor]:
    """The model and its input, on the GPU."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = workload.build().train(workload.trains).cuda(), torch.randn(workload.shape)
    return (model, x) if workload.trains else (model.to(workload.dtype), x.to(workload.dtype))


def _in_channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


def step_of(workload: Workload, original: nn.Module, x: Tensor, side: str) -> Step:
    """One step of a copy of the model."""
    model: Any = copy.deepcopy(original)
    if side == "eager_last":
        x = _in_channels_last(x)
        for parameter in model.parameters():
            parameter.data = _in_channels_last(parameter.data)
    elif side == "accelerate":
        model = solvent.accelerate(model)
    elif side != "eager":
        backend, mode = "solvent" if "backend" in side else "inductor", "reduce-overhead" if "graphs" in side else None
        model = torch.compile(model, backend=backend, mode=mode, dynamic=False)
    if not workload.trains:
        return torch.no_grad()(lambda: model(x))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9, fused=True)

    def step() -> Tensor:
        with torch.autocast("cuda", workload.dtype, enabled=workload.dtype != FP32):
            y = model(x)
        y.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    return step
