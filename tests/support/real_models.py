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


def _detector():
    """A ResNet with frozen batch norms under a feature pyramid."""
    norm = library("torchvision.ops").FrozenBatchNorm2d
    models = library("torchvision.models")
    body = models.ResNet(models.resnet.BasicBlock, [1] * 4, norm_layer=norm)
    layers = {"layer1": "0", "layer2": "1"}
    pyramid = models.detection.backbone_utils.BackboneWithFPN(body, layers, [64, 128], 64)
    pyramid.fpn.layer_blocks[1].requires_grad_(False)  # only the first level is compared
    return pyramid


def _image_vae(part):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [64, 64], "layers_per_block": 1, "mid_block_add_attention": False}
    return lambda: getattr(library("diffusers").AutoencoderKL(**blocks, **sizes), part)


def _video_vae():
    sizes = {"base_dim": 32, "dim_mult": [2, 2], "num_res_blocks": 1, "temperal_downsample": [False]}
    return library("diffusers").AutoencoderKLQwenImage(**sizes).decoder


def _nnunet():
    return library("monai.networks.nets").DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [32] * 3, res_block=True)


def _vocoder():
    transformers = library("transformers")
    upsampling = {"upsample_initial_channel": 128, "upsample_rates": [4], "upsample_kernel_sizes": [8]}
    blocks = {"resblock_kernel_sizes": [3, 3], "resblock_dilation_sizes": [[1], [3]], "initializer_range": 0.1}
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(**upsampling, **blocks))
    model.apply_weight_norm()
    return model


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
SHALLOW_MODELS = {
    "detector": (_detector, IMAGES),
    "densenet": (_torchvision("DenseNet", block_config=[2], num_classes=10), IMAGES),
    "vae_encoder": (_image_vae("encoder"), (2, 3, 16, 16)),
    "vae_decoder": (_image_vae("decoder"), (2, 4, 8, 8)),
    "video_vae": (_video_vae, (1, 16, 2, 8, 8)),
    "nnunet": (_nnunet, (2, 1, 8, 8, 16)),
    "vocoder": (_vocoder, (2, 32, 80)),
}
"""A few layers of the models that spend their time between convolutions."""
