"""PyTorch's own local response norm, which is several operators."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.solver import UNTRUSTED
from solvent.framework.norm_vendors import is_checked, lazy_fallback
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import Vendor, as_specified
from solvent.ops.lrn.problem import LrnProblem
from solvent.ops.lrn.solvers import composed
from solvent.runtime.device import Device

_MAX_MAGNITUDE = 2.0**32


def as_in_pytorch(problem: LrnProblem, x: Tensor, alpha: float, beta: float, k: float) -> Tensor:
    """PyTorch's operators, differentiably, in at least fp32. In 16 bits squares overflow, or vanish beside k."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    return as_specified(F.local_response_norm(wide, problem.size, alpha, beta, k), problem.y)


class VendorLrn(Vendor[LrnProblem]):
    def refusal(self, problem: LrnProblem, device: Device) -> str | None:
        return "has no window within channels" if problem.within else None

    def preference(self, problem: LrnProblem, device: Device) -> float:
        """Low where Solvent has a choice: PyTorch's squares may overflow, and it makes far more passes."""
        return 0.8 if device.is_gpu and device.why_no_kernels() else UNTRUSTED

    def function(self, problem: LrnProblem, device: Device) -> Callable[..., Tensors]:
        redo = lazy_fallback(composed.SOLVERS[0], problem, device)

        def function(x: Tensor, *scalars: float) -> Tensors:
            if is_checked(device) and not x.abs().max().item() < _MAX_MAGNITUDE:
                return redo((x, *scalars))
            return (as_in_pytorch(problem, x, *scalars),)

        return function


SOLVERS = (VendorLrn("lrn.vendor.fwd", FORWARD),)
