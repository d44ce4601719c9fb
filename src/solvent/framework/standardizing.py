"""Statistics in PyTorch's operators that keep their digits far from 0, and their range where squares would overflow."""

from __future__ import annotations

import torch
from torch import Tensor

from solvent.core.tensor_spec import Shape

SMALL = {torch.float32: 2.0**-90, torch.float64: 2.0**-600}
"""By the type of the sums, the factor that `scaling.small` gives kernels."""


def shrinking(peak: Tensor) -> Tensor:
    """Powers of two that bring magnitudes of up to `peak` below 2^32. Multiplying by them loses no digits."""
    return (32 - peak.nan_to_num(0, 0).log2().ceil()).clamp(max=0).exp2()


def peak_of(x: Tensor, dims: Shape) -> Tensor:
    return torch.maximum(x.amax(dims, keepdim=True), -x.amin(dims, keepdim=True))


def inverse_deviation(variance: Tensor, factor: Tensor, eps: Tensor | float) -> tuple[Tensor, Tensor]:
    """Invstd of x times `factor`, from its variance, and invstd of x. A constant x takes eps unscaled for both."""
    factor = torch.where(variance == 0, 1, factor)
    scaled = (variance + eps * factor * factor).rsqrt()
    return scaled, scaled * factor


def standardized(x: Tensor, dims: Shape, eps: float, about_zero: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) * invstd, the mean and invstd. The mean comes off in two parts, so that x keeps its digits."""
    factor = shrinking(peak_of(x.detach(), dims))
    x, mean = x * factor, torch.zeros_like(factor)
    if not about_zero:
        high = x.detach().mean(dims, keepdim=True)
        high = high + (x.detach() - high).mean(dims, keepdim=True)  # now a constant row's is exact
        x = x - high
        low = x.mean(dims, keepdim=True)
        x, mean = x - low, (high + low) / factor
    scaled, invstd = inverse_deviation((x * x).mean(dims, keepdim=True), factor, eps)
    return x * scaled, mean, invstd


def is_known(condition: Tensor) -> bool:
    """Whether the condition holds everywhere, and the host can see that without waiting for a GPU."""
    return condition.is_cpu and bool(condition.all())
