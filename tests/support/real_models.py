"""Models that others wrote."""

import functools
import importlib
import importlib.metadata

import torch


@functools.cache
def library(name):
    """PyPI's torchvision is built for CUDA. Beside a CPU build of PyTorch it lacks two operators that no model uses."""
    is_mismatched = "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision")
    for operator in ("nms", "qnms") if is_mismatched and not hasattr(torch.ops.torchvision, "nms") else ():
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    return importlib.import_module(name)


def _torchvision(name, **arguments):
    return lambda: getattr(library("torchvision.models"), name)(**arguments)


def _timm(name, **arguments):
    return lambda: library("timm").create_model(name, num_classes=10, **arguments)


def _unet():
    nets = library("monai.networks.nets")
    return nets.BasicUNet(3, 2, 3, features=(8, 8, 16, 16, 32, 8), norm="batch")


def _whisper():
    transformers = library("transformers")
    sizes = {"d_model": 96, "encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 128}
    config = transformers.WhisperConfig(max_source_positions=50, **sizes)
    return library("transformers.models.whisper.modeling_whisper").WhisperEncoder(config)


IMAGES = 4, 3, 64, 64
MODELS = {
    "resnet50": (_torchvision("resnet50", num_classes=10), IMAGES),
    "mobilenet_v2": (_torchvision("mobilenet_v2", num_classes=10), IMAGES),
    "efficientnet": (_timm("efficientnet_b0"), IMAGES),
    "convnext": (_torchvision("convnext_tiny", num_classes=10, layer_scale=0.5), (2, 3, 32, 32)),
    "vit": (_timm("vit_tiny_patch16_224", img_size=64, depth=4), IMAGES),
    "unet3d": (_unet, (2, 2, 16, 16, 32)),
    "whisper": (_whisper, (2, 80, 100)),
}
"""What makes each model, and the shape of its input."""
