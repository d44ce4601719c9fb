"""The tensor operations that are one of PyTorch's operators."""

from __future__ import annotations

import torch

from solvent.core.invoker import Tensors
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import OpVendor, copy_as, rounds_twice
from solvent.ops.tensor_op.problem import TensorOpProblem
from solvent.ops.tensor_op.solvers.composed import OPERATORS
from solvent.runtime.device import Device


class VendorTensorOp(OpVendor[TensorOpProblem]):
    def refusal(self, problem: TensorOpProblem, device: Device) -> str | None:
        is_simple = problem.op in ("add", "mul", "copy") or (problem.other and not problem.scaled)
        is_one_step = not problem.old and not (problem.to and (problem.scaled or problem.op != "copy"))
        return None if is_simple and is_one_step else "has no operator for it"

    def error_allowance(self, problem: TensorOpProblem) -> float:
        return rounds_twice(problem) * problem.scaled

    def compute(self, problem: TensorOpProblem, given: Given) -> Tensors:
        x, other, alpha1, alpha2 = given["x"], given.get("other"), given.get("alpha1", 1), given.get("alpha2", 1)
        if problem.op == "copy":
            return (x * alpha1 if problem.scaled else copy_as(x, problem.outputs[0]),)
        if problem.op == "add":
            x = x if alpha1 == 1 else x * alpha1
            return (x + alpha2 if other is None else torch.add(x, other, alpha=alpha2),)
        if other is None:
            return (x * (alpha1 * alpha2),)
        y = OPERATORS[problem.op](x, other)
        return (y if alpha1 * alpha2 == 1 else y.mul_(alpha1 * alpha2),)


SOLVERS = (VendorTensorOp("tensor_op.vendor.fwd", FORWARD),)
