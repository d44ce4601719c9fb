"""PyTorch's own upsampling operators, and the problems on which they disagree with each other."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from solvent.core.invoker import Tensors
from solvent.core.solver import UNTRUSTED
from solvent.framework.problem import BACKWARD, FORWARD, LONG_SUM
from solvent.framework.vendor_solver import Vendor, vendor_preference
from solvent.ops.resample.problem import ResampleProblem
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT

OPERATORS = {
    **{("nearest", dims): f"upsample_nearest{dims - 2}d" for dims in (3, 4, 5)},
    **{("nearest-exact", dims): f"_upsample_nearest_exact{dims - 2}d" for dims in (3, 4, 5)},
    ("linear", 3): "upsample_linear1d",
    ("linear", 4): "upsample_bilinear2d",
    ("linear", 5): "upsample_trilinear3d",
    ("cubic", 4): "upsample_bicubic2d",
}
"""By the mode and x's number of dimensions."""


def ignores_scales(problem: ResampleProblem) -> bool:
    """Whether a factor is rounded down to 1, or for nearest to 2, as only some of PyTorch's kernels then take it."""
    return any(
        whole < scale < whole + 1 and output == whole * size
        for scale, size, output in zip(problem.scales, problem.x.shape[2:], problem.sizes, strict=False)
        for whole in ((1, 2) if problem.mode == "nearest" else (1,))
    )


def rounds_differently(problem: ResampleProblem, device: Device) -> bool:
    """Whether one of PyTorch's nearest kernels may pick another element than its forward pass on a GPU does.

    On a GPU its gradient inverts the step. One forward kernel on the CPU goes by way of a linear coordinate.
    """
    if problem.taps > 1 or device.is_gpu == (problem.direction == FORWARD):
        return False
    shift, single = problem.shift, np.float32
    for axis in problem.axes:
        scale = problem.scales[axis.dim - 2] if problem.scales else None
        centres = np.arange(axis.output) + shift
        picked = np.minimum((centres.astype(single) * single(axis.step)).astype(np.int64), axis.size - 1)
        number = np.float64 if problem.x.dtype == torch.float64 and not device.is_gpu else single
        if device.is_gpu:
            exact = np.arange(axis.size + 1) * float(single(scale or axis.output / axis.size))
        else:
            exact = centres * float(number(1 / scale if scale else axis.size / axis.output))
        for product in (exact, exact.astype(number).astype(float)):  # with and without a fused multiply-add
            at = (product - shift).astype(number)
            if device.is_gpu:
                found, expected = np.minimum(np.ceil(at), axis.output), np.searchsorted(picked, range(axis.size + 1))
            else:
                found, expected = np.minimum(np.floor((at.astype(float) + shift).astype(single)), axis.size - 1), picked
            if (found != expected).any():
                return True
    return False


class VendorResample(Vendor[ResampleProblem]):
    def refusal(self, problem: ResampleProblem, device: Device) -> str | None:
        if device.is_gpu and max(problem.x.span, problem.x.numel, problem.y.numel) >= INT32_LIMIT:
            return "needs tensors below 2^31 elements"
        if ignores_scales(problem):
            return "may ignore a factor that is rounded down to a whole one"
        if problem.terms > LONG_SUM and problem.x.dtype != torch.float64:
            return "lets long sums drift"
        return "may round to another element" if rounds_differently(problem, device) else None

    def preference(self, problem: ResampleProblem, device: Device) -> float:
        return vendor_preference(device)

    def wider_type(self, problem: ResampleProblem, device: Device) -> torch.dtype | None:
        """PyTorch adds gradients in 16 bits, except a GPU's nearest ones, and on the CPU rounds its weights to them."""
        is_backward, has_weights = problem.direction == BACKWARD, problem.taps > 1
        is_narrow = (is_backward and has_weights) if device.is_gpu else (is_backward or has_weights)
        return torch.float32 if is_narrow and problem.x.dtype.itemsize == 2 else None

    def function(self, problem: ResampleProblem, device: Device) -> Callable[..., Tensors]:
        is_backward = problem.direction == BACKWARD
        name = OPERATORS[problem.mode, len(problem.x.shape)] + "_backward" * is_backward
        operator = getattr(torch.ops.aten, name).default
        sizes = [problem.sizes, *[problem.x.shape] * is_backward]
        arguments = *sizes, *[problem.corners] * (problem.taps > 1), *problem.scales
        return lambda tensor: (operator(tensor, *arguments),)


class VendorBackward(VendorResample):
    """On a GPU, PyTorch's linear and cubic gradients add with atomics, in no fixed order."""

    deterministic = False

    def preference(self, problem: ResampleProblem, device: Device) -> float:
        """Atomics that meet at one element are many times slower than a gather, on any GPU."""
        return UNTRUSTED if device.is_gpu and problem.taps > 1 else super().preference(problem, device)


SOLVERS = (VendorResample("resample.vendor.fwd", FORWARD), VendorBackward("resample.vendor.bwd", BACKWARD))
