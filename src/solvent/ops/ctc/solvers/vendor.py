"""PyTorch's own CTC loss."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.framework.vendor_solver import Vendor, vendor_preference
from solvent.ops.ctc.arguments import check_labels, check_lengths
from solvent.ops.ctc.problem import FORWARD, CtcProblem
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import ctc_loss_backward, ctc_loss_with_alphas


class VendorCtc(Vendor[CtcProblem]):
    def refusal(self, problem: CtcProblem, device: Device) -> str | None:
        return "would wait for the GPU, as PyTorch reads the lengths on the host" if device.is_gpu else None

    def preference(self, problem: CtcProblem, device: Device) -> float:
        return vendor_preference(device)

    def wider_type(self, problem: CtcProblem, device: Device) -> torch.dtype | None:
        return torch.float32 if problem.dtype.itemsize == 2 else None

    def error_allowance(self, problem: CtcProblem) -> float:
        """PyTorch rounds logarithms that grow with the frames, and a posterior is the exponential of their sum."""
        if problem.direction == FORWARD:
            return torch.finfo(acc_dtype(problem.dtype)).eps * math.sqrt(problem.frames)
        return 64 * torch.finfo(acc_dtype(problem.dtype)).eps * math.sqrt(problem.frames**3 * problem.classes)

    def function(self, problem: CtcProblem, device: Device) -> Callable[..., Tensors]:
        def compute(
            x: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *dloss: Tensor
        ) -> Tensors:
            frames, lengths = input_lengths.tolist(), target_lengths.tolist()
            targets = targets if problem.is_padded else targets[: sum(lengths)]
            check_lengths(problem.frames, targets.shape, frames, lengths)
            check_labels(targets, lengths, problem.classes)  # PyTorch would read out of bounds
            arguments = x.log_softmax(2) if problem.logits else x, targets, frames, lengths
            losses, alphas = ctc_loss_with_alphas(*arguments, problem.blank, problem.zero_infinity)
            weights = torch.ones_like(losses)
            if problem.reduction == "mean":
                weights /= target_lengths.clamp(min=1).long() * problem.batch
            terms = losses.masked_fill(losses.isposinf() & problem.zero_infinity, 0) * weights
            results = {"loss": terms if problem.reduction == "none" else terms.sum()}
            if problem.direction != FORWARD:
                rest = losses, alphas, problem.blank, problem.zero_infinity
                results["dx"] = ctc_loss_backward(math.prod(dloss, start=weights), *arguments, *rest)
            return [results[name] for name in problem.named_outputs]

        return compute


SOLVERS = tuple(VendorCtc(f"ctc.vendor.{each}", each) for each in CtcProblem.directions)
