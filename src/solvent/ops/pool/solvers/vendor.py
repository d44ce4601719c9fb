"""PyTorch's own pooling, and its backward operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from solvent.core.invoker import Tensors
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.vendor_solver import Vendor, rounds_twice, vendor_preference
from solvent.ops.pool.problem import PoolProblem
from solvent.runtime.device import Device
from solvent.runtime.launch import INT32_LIMIT

aten = torch.ops.aten
_MAX_NARROW_TERMS = 4
"""A sum of so few terms loses at most a few roundings in 16 bits."""


class VendorPool(Vendor[PoolProblem]):
    def refusal(self, problem: PoolProblem, device: Device) -> str | None:
        is_3d = len(problem.x.shape) == 5
        if problem.indices == "window":
            return "counts its indices through the image"
        if max(problem.x.span, problem.x.numel, problem.y.numel) >= INT32_LIMIT and device.is_gpu:
            return "needs tensors below 2^31 elements"
        if is_3d and problem.mode == "avg" and problem.kernel and any(a.size < a.taps for a in problem.axes):
            return "needs an image as large as its window"
        if any(axis.padding > axis.taps // 2 for axis in problem.axes):
            return "needs padding of at most half the kernel, whatever the dilation"
        is_padded_mean = problem.mode == "avg" and problem.padding and problem.direction == BACKWARD
        if is_padded_mean and device.is_gpu and len(problem.x.shape) < 5 and problem.x.is_channels_last:
            return "may ignore the padding in channels last"
        return None

    def preference(self, problem: PoolProblem, device: Device) -> float:
        return vendor_preference(device)

    def wider_type(self, problem: PoolProblem, device: Device) -> torch.dtype | None:
        """On the CPU, PyTorch's 3D averages lack a 16-bit form or add in 16 bits, as most backward operators do."""
        is_3d = len(problem.x.shape) == 5
        gathers_in_fp32 = problem.direction == FORWARD or (device.is_gpu and problem.kernel and not is_3d)
        adds_narrowly = not gathers_in_fp32 and problem.terms > _MAX_NARROW_TERMS
        adds_narrowly |= is_3d and problem.mode == "avg" and not device.is_gpu
        is_needed = adds_narrowly or problem.acc_dtype == torch.float64
        return problem.acc_dtype if is_needed and problem.acc_dtype != problem.x.dtype else None

    def error_allowance(self, problem: PoolProblem) -> float:
        """PyTorch's backward operators add in the data's type."""
        is_summed = problem.direction == BACKWARD or problem.mode == "avg"
        return rounds_twice(problem) * is_summed * math.sqrt(min(problem.taps, _MAX_NARROW_TERMS))

    def function(self, problem: PoolProblem, device: Device) -> Callable[..., Tensors]:
        """PyTorch's own 1D pooling is 2D pooling of one row too."""
        is_1d, is_forward = len(problem.x.shape) == 3, problem.direction == FORWARD
        lead = [(1, 1, 1, 0, 1)] * is_1d
        windows, *geometry = map(list, zip(*lead, *(axis[1:] for axis in problem.axes), strict=True))
        name = f"{problem.mode}_pool{len(windows)}d"
        arguments: list[Any] = [windows] * is_forward
        if problem.output:
            name = "_" * (problem.mode == "avg") + f"adaptive_{name}"
        elif problem.mode == "max":
            name, arguments = f"{name}_with_indices", [*geometry, problem.ceil]
        else:
            arguments = [*geometry[:3], problem.ceil, problem.count_padding, problem.divisor]
        operator, count = getattr(aten, name + "_backward" * (not is_forward)).default, len(problem.outputs)

        def run(*inputs: torch.Tensor) -> Tensors:
            if not is_forward:  # PyTorch reads only x's shape and layout
                inputs = inputs[0], inputs[0].new_empty_strided(problem.x.shape, problem.x.strides), *inputs[1:]
                if problem.output and len(windows) == 3:  # PyTorch ignores the strides of the indices
                    inputs = *inputs[:2], *(indices.contiguous() for indices in inputs[2:])
            given = [tensor.unsqueeze(2) for tensor in inputs] if is_1d else inputs
            found = operator(*given[:2], *arguments, *given[2:])
            found = found[:count] if isinstance(found, tuple) else (found,)
            return [tensor.squeeze(2) for tensor in found] if is_1d else found

        return run


class VendorBackward(VendorPool):
    deterministic = False


SOLVERS = (VendorPool("pool.vendor.fwd", FORWARD), VendorBackward("pool.vendor.bwd", BACKWARD))
