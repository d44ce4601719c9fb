"""PyTorch's operator for a given mask. Its generator cannot make Solvent's masks."""

from __future__ import annotations

import torch

from solvent.core.invoker import Tensors
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.vendor_solver import OpVendor
from solvent.ops.dropout.problem import DropoutProblem
from solvent.runtime.device import Device


class VendorDropout(OpVendor[DropoutProblem]):
    def refusal(self, problem: DropoutProblem, device: Device) -> str | None:
        return None if problem.mask else "needs a mask"

    def compute(self, problem: DropoutProblem, given: Given) -> Tensors:
        x = given["x" if problem.direction == FORWARD else "dy"]
        return (torch.ops.aten.native_dropout_backward.default(x, given["mask"].view(torch.bool), given["scale"]),)


SOLVERS = (VendorDropout("dropout.vendor.fwd", FORWARD), VendorDropout("dropout.vendor.bwd", BACKWARD))
