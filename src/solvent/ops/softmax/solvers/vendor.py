"""PyTorch's own softmax."""

from __future__ import annotations

import torch

from solvent.core.invoker import Tensors
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.vendor_solver import OpVendor, rounds_twice
from solvent.ops.softmax.problem import SoftmaxProblem
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import log_softmax_backward, softmax_backward


class VendorSoftmax(OpVendor[SoftmaxProblem]):
    def refusal(self, problem: SoftmaxProblem, device: Device) -> str | None:
        return "takes one dimension, and does not blend" if problem.blended or len(problem.dims) > 1 else None

    def wider_type(self, problem: SoftmaxProblem, device: Device) -> torch.dtype | None:
        """On the CPU, PyTorch rounds a sum to 16 bits before the logarithm, which then overflows or flattens to 0."""
        is_rounded = problem.log and problem.direction == FORWARD and problem.x.dtype.itemsize == 2
        return torch.float32 if is_rounded and not device.is_gpu else None

    def error_allowance(self, problem: SoftmaxProblem) -> float:
        """On the CPU, PyTorch rounds its sums to the data's type."""
        return rounds_twice(problem)

    def compute(self, problem: SoftmaxProblem, given: Given) -> Tensors:
        if problem.direction == FORWARD:
            return ((torch.log_softmax if problem.log else torch.softmax)(given["x"], problem.dims[0]),)
        backward = log_softmax_backward if problem.log else softmax_backward
        return (backward(given["dy"], given["y"], problem.dims[0], problem.x.dtype),)


SOLVERS = (VendorSoftmax("softmax.vendor.fwd", FORWARD), VendorSoftmax("softmax.vendor.bwd", BACKWARD))
