"""Solvent's primitives, with the names, signatures and results of `torch.nn.functional`."""

from solvent.ops.batch_norm.functional import (
    batch_norm,
    batch_norm_activation,
    native_batch_norm,
    native_batch_norm_backward,
)
from solvent.ops.conv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    convolution,
    convolution_backward,
)
from solvent.ops.conv.fused import convolution_activation
from solvent.ops.fold.functional import fold, unfold

__all__ = [
    "batch_norm",
    "batch_norm_activation",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convolution",
    "convolution_activation",
    "convolution_backward",
    "fold",
    "native_batch_norm",
    "native_batch_norm_backward",
    "unfold",
]
