"""The driver's `tensorop` commands."""

from __future__ import annotations

import torch

from solvent.errors import UsageError
from solvent.framework.problem import FORWARD
from solvent.miopen.driver import tensors
from solvent.miopen.driver.command import Job, in_each_type
from solvent.miopen.driver.flags import NO_EFFECT, Flag, Values, with_shared
from solvent.miopen.driver.passes import Wording
from solvent.ops.tensor_op.problem import BINARY, TensorOpProblem

_FLAGS = with_shared(
    *tensors.size_flags(64, 3, 0, 32, 32),
    Flag("o", "tensor_op", "0", "0 set, 1 scale, 2 add, 3 multiply, 4 minimum, 5 maximum"),
    Flag("v", "tensor_val", "1", "the number that -o 0 sets, or -o 1 scales by"),
    Flag("A", "alpha1", "1", "from -o 2 on, C = op(alpha1 * A, alpha2 * B) + beta * C"),
    Flag("B", "alpha2", "1", "see -A"),
    Flag("G", "beta", "0", "see -A"),
    Flag("", "other", "", f"B, which is broadcast, if it is not as A: {tensors.TENSOR}"),
    tensors.LAYOUT,
    Flag("F", "forw", "1", NO_EFFECT),
)
_OPERATIONS = ("set", "copy", *BINARY)
_WORDING = Wording("Tensor Op", "verifies on CPU and GPU", stats="tensor op")


def _jobs(dtype: torch.dtype, values: Values) -> list[Job]:
    x, op = tensors.from_sizes(values, dtype), _OPERATIONS[values.integer("tensor_op", 0, 5)]
    value, alpha1, alpha2, beta = map(values.bounded, ("tensor_val", "alpha1", "alpha2", "beta"))
    if op not in BINARY:
        if values.text("other"):
            raise UsageError("--other needs an operation on two tensors: -o 2 to 5")
        return [_WORDING.job(TensorOpProblem(FORWARD, x, op, scaled=True), {"alpha1": value, "alpha2": value})]
    other = tensors.from_text(values, "other", dtype) if values.text("other") else x
    if values.logged and not values.text("other"):
        values.notes.append("MIOpen logs one shape for a tensor operation, so it is taken without broadcasting")
    scaled = (alpha1, alpha2) != (1, 1) or beta not in (0, 1)
    problem = TensorOpProblem(FORWARD, x, op, other, x if beta else None, scaled)
    if problem.logical_shape != x.shape:
        raise UsageError(f"each length of --other {values.text('other')} must be 1 or that of x={x}")
    return [_WORDING.job(problem, {"alpha1": alpha1, "alpha2": alpha2, "beta": beta})]


BASES = in_each_type("tensorop", _FLAGS, _jobs)
