"""PyTorch's attention. Its backward pass needs tensors that it does not give out, so training calls go to it whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.framework.vendor_solver import Vendor
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.ops.attention.solvers.operands import why_not_vectors
from solvent.ops.attention.solvers.selection import VENDOR_DEPTH, is_faster
from solvent.runtime.device import Device
from solvent.runtime.dtypes import epsilon
from solvent.runtime.torch_internals import no_autocast


def in_pytorch(problem: AttentionProblem, *inputs: Any) -> Tensor:
    given = problem.by_name(inputs)
    mask, options = given.get("mask"), {"scale": given["scale"], "enable_gqa": bool(problem.group > 1)}
    if mask is not None and mask.dtype == torch.uint8:
        mask = mask.view(torch.bool)
    with no_autocast():
        return F.scaled_dot_product_attention(given["q"], given["k"], given["v"], mask, 0.0, problem.causal, **options)


def why_not_pytorch(problem: AttentionProblem, device: Device) -> str | None:
    if problem.dropout:
        return "drops other probabilities"
    if problem.mask and (problem.causal or problem.mask.dtype not in (torch.uint8, problem.dtype)):
        return "takes no mask beside the causal one, or of another type"
    if not device.is_gpu:
        return None
    if problem.mask:
        return "faults a GPU with some masks"  # with a misaligned address, for one of shape 2x1x140x1 in PyTorch 2.11
    has_groups = problem.dtype.itemsize == 2 and max(problem.depth, problem.value_depth) <= VENDOR_DEPTH
    if problem.dtype == torch.float64 or (problem.group > 1 and not has_groups):
        return "would keep all scores"
    return why_not_vectors(problem)


class VendorForward(Vendor[AttentionProblem]):
    def refusal(self, problem: AttentionProblem, device: Device) -> str | None:
        return "gives no statistics" if problem.statistics else why_not_pytorch(problem, device)

    def preference(self, problem: AttentionProblem, device: Device) -> float:
        return 0.4 if is_faster(problem, device, False) else 0.95

    def error_allowance(self, problem: AttentionProblem) -> float:
        return 8 * epsilon(problem.dtype)

    def function(self, problem: AttentionProblem, device: Device) -> Callable[..., Tensors]:
        return lambda *inputs: (in_pytorch(problem, *inputs),)


SOLVERS = (VendorForward("attention.vendor.fwd", FORWARD),)
