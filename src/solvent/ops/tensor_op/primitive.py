"""The tensor operations' reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.framework.named_primitive import Reference, unit_of
from solvent.framework.named_problem import Given
from solvent.framework.primitive import OpPrimitive, References
from solvent.framework.problem import FORWARD
from solvent.ops.tensor_op.problem import TensorOpProblem

_BINARY: dict[str, Any] = {"add": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}


class TensorOp(OpPrimitive[TensorOpProblem]):
    name = "tensor_op"
    problem_type = TensorOpProblem
    linear = True
    self_test = ("tensor_op fwd fp16 x=2x8x14x14 op=add other=1x8x1x1",)

    def adjust(
        self, problem: TensorOpProblem, name: str, flat: Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        if problem.direction != FORWARD and name != "dy":  # products that round could tie or not
            flat.mul_(16).round_()

    def reference(self, problem: TensorOpProblem, given: Given) -> References:
        op, factors = problem.op, [given.get(name, 1) for name in ("alpha1", "alpha2", "beta")]
        a, b = factors[0] * given["x"], factors[1] * given.get("other", torch.ones_like(given["x"]))
        if problem.direction != FORWARD:
            share = (1 + (a - b).sign() * (1 if op == "max" else -1)) / 2
            parts = {"dx": factors[0] * share * given["dy"], "dother": factors[1] * (1 - share) * given["dy"]}
            return {name: Reference(part, 2 * part.abs()) for name, part in parts.items()}
        y = {"add": a + b, "mul": a * b, "min": a.where(a < b, b), "max": a.where(a > b, b), "copy": a, "set": b}[op]
        old = factors[2] * given.get("old", torch.zeros_like(y))
        size = (a.abs() + b.abs() if op == "add" else y.abs()) + old.abs()
        # From fp64, 16 bits are reached through fp32.
        narrowing = torch.finfo(torch.float32).eps / unit_of(problem) * (problem.y.dtype.itemsize == 2)
        return {"y": Reference(y + old, size * (3 + narrowing))}

    def in_pytorch(self, problem: TensorOpProblem, given: Given) -> Sequence[Tensor]:
        x, other, old, spec = given["x"], given.get("other"), given.get("old"), problem.y
        if problem.op != "copy" and other is None:
            other = x.new_ones(())
        if problem.scaled:
            x, other, old = (
                None if t is None else given[n] * t for t, n in zip((x, other, old), problem.scalars, strict=True)
            )
        y: Any = _BINARY[problem.op](x, other) if problem.op in _BINARY else x if problem.op == "copy" else other
        y = y if old is None else y + old
        if problem.op in _BINARY and not problem.order and not problem.to:
            return (y,)
        return (y.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype).copy_(y),)


PRIMITIVE = TensorOp()
