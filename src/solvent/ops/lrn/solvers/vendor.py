"""PyTorch's own local response norm, which is several operators, for a GPU that gets no kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.ops.common.field_problem import FORWARD, Given
from solvent.ops.common.vendor import FieldVendor, as_specified
from solvent.ops.lrn.problem import LrnProblem
from solvent.runtime.device import Device


def as_in_pytorch(problem: LrnProblem, x: Tensor, alpha: float, beta: float, k: float) -> Tensor:
    """Autograd can follow it. fp16 cannot hold its own squares, and 16 bits lose a small term beside k."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    return as_specified(F.local_response_norm(wide, problem.size, alpha, beta, k), problem.y)


class VendorLrn(FieldVendor[LrnProblem]):
    def refusal(self, problem: LrnProblem, device: Device) -> str | None:
        if problem.within:
            return "has no window within channels"
        if not (device.is_gpu and device.why_no_kernels()):
            return "is only for a GPU without kernels"
        return None

    def compute(self, problem: LrnProblem, given: Given) -> Tensors:
        return (as_in_pytorch(problem, *(given[name] for name in ("x", *problem.scalars))),)


SOLVERS = (VendorLrn("lrn.vendor.fwd", FORWARD),)
