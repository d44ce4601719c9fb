"""PyTorch's own reductions. It has no operators for their gradients."""

from __future__ import annotations

import math

import torch

from solvent.core.invoker import Tensors
from solvent.ops.common.field_problem import FORWARD, Given
from solvent.ops.common.vendor import FieldVendor, rounds_twice
from solvent.ops.reduce.problem import ReduceProblem
from solvent.ops.reduce.solvers.composed import reduced
from solvent.runtime.device import Device

_ORDERS = {"norm1": 1, "norm2": 2, "absmax": math.inf}


class VendorReduce(FieldVendor[ReduceProblem]):
    def refusal(self, problem: ReduceProblem, device: Device) -> str | None:
        if problem.op == "prod" and problem.x.dtype.itemsize == 2 and not device.is_gpu:
            return "keeps its products in 16 bits on the CPU"
        return "does not blend" if problem.blended else None

    def error_allowance(self, problem: ReduceProblem) -> float:
        """On the CPU, sums over several dimensions are rounded in between, and norms add their terms one by one."""
        if problem.op in ("norm1", "norm2"):
            return max(rounds_twice(problem), min(0.01, problem.length * torch.finfo(torch.float32).eps / 64))
        return rounds_twice(problem) * (problem.op in ("sum", "mean"))

    def compute(self, problem: ReduceProblem, given: Given) -> Tensors:
        if problem.op in _ORDERS and not problem.indices:
            return (torch.linalg.vector_norm(given["x"], _ORDERS[problem.op], problem.dims, keepdim=True),)
        return list(reduced(problem, given["x"]).values())


SOLVERS = (VendorReduce("reduce.vendor.fwd", FORWARD),)
