"""What follows the sum: activation(alpha * sum + bias + beta * residual), in kernels and in PyTorch's operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.ops.common.activation_kernels import activate
from solvent.ops.common.activations import Activation
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.chunks import boxes, largest_box, round_into
from solvent.runtime.language import jit, tl

Terms = tuple[Tensor | None, Tensor | None, float, float]
"""Bias, residual, alpha and beta."""
_MOST_ACTIVATED = 2**19
"""Elements at a time. An activation allocates up to three temporaries, outside the workspace."""


def unpacker(problem: ConvProblem) -> Callable[[Sequence[Any]], Terms]:
    """Picks the terms from the inputs of a plan's `run`."""
    has_bias, has_residual = problem.bias is not None, problem.residual is not None
    if not problem.is_fused:
        return (lambda inputs: (inputs[2], None, 1.0, 1.0)) if has_bias else (lambda inputs: (None, None, 1.0, 1.0))
    absent, one = -2, -1
    scalars = (-4, -3) if problem.scaled else (one, one)
    pick = operator.itemgetter(2 if has_bias else absent, 2 + has_bias if has_residual else absent, *scalars)
    return lambda inputs: pick((*inputs, None, 1.0))


@jit
def finished(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    SCALED: tl.constexpr,
    KIND: tl.tuple,
) -> tl.tensor:
    """The fp32 result. `bias` and `residual` are loaded values or None. Only SCALED reads alpha and beta."""
    if SCALED:
        total = total * tl.cast(alpha, tl.float32)
    if bias is not None:
        total = total + bias.to(tl.float32)
    if residual is not None:
        if SCALED:
            total = total + residual.to(tl.float32) * tl.cast(beta, tl.float32)
        else:
            total = total + residual.to(tl.float32)
    if KIND[0] == "clamp":  # for the sake of fp64, `activate` makes tensors of the bounds, which Gluon cannot
        total = tl.where(total < KIND[1], KIND[1], tl.where(total > KIND[2], KIND[2], total))
    else:
        total = activate(total, KIND)
    return total


def applied(
    sums: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: float, beta: float, activation: Activation | None
) -> Tensor:
    """The result in the type of `sums`, which is overwritten. `bias` and `residual` broadcast to it."""
    if alpha != 1:
        sums.mul_(alpha)
    if bias is not None:
        sums.add_(bias)
    if residual is not None:
        sums.add_(residual, alpha=beta)
    return sums if activation is None else activation.value(sums)


def finish_into(
    out: Tensor,
    sums: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: Activation | None,
) -> None:
    """Writes the result of a chunk. `sums` has the sum type, is overwritten, and may be `out` itself."""
    if activation is None:  # the bias rides on the pass that rounds
        round_into(out, applied(sums, None, residual, alpha, beta, None), bias)
        return
    applied(sums, bias, residual, alpha, beta, None)
    for box in boxes(out.shape, largest_box(out.shape, math.prod, _MOST_ACTIVATED)):
        part = tuple(slice(start, start + length) for start, length in box)
        out[part].copy_(activation.value(sums[part]))
