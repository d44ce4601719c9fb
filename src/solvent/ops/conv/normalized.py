"""A convolution and the batch norm that follows it, as one call."""

from __future__ import annotations

from torch import Tensor

from solvent.ops.batch_norm.functional import batch_norm_activation
from solvent.ops.conv.functional import Sizes, convolution


def convolution_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
    *,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(convolution(...)) + residual)`. `scale` and `shift` are the norm's weight and bias."""
    z = convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)  # type: ignore[arg-type]
    norm = running_mean, running_var, scale, shift, training, momentum, eps
    return batch_norm_activation(z, *norm, activation=activation, residual=residual)
