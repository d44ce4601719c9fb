"""What follows the sum: activation(alpha * sum + bias + beta * residual), in kernels and in PyTorch's operators.

A frozen batch norm gives each channel a gain and another bias. Both are worked out on every call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.activations.kernels import activate
from solvent.activations.spec import Activation
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.common.chunks import boxes, largest_box, round_into
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Pointer

Factor = Tensor | float
Terms = tuple[Tensor | None, Tensor | None, Factor, float]
"""Bias, residual, alpha and beta. With a norm, alpha is a vector like the bias."""
_TENSORS, _SCALARS = ("bias", "residual", "scale", "shift", "mean", "var"), ("alpha", "beta", "eps")
"""A kernel's parameters for the epilogue."""
NO_SCALARS = dict.fromkeys(_SCALARS, Fixed(None))
"""A launch's arguments for those that calls do not give."""
NO_TENSORS = (None,) * len(_TENSORS)
_MAX_ACTIVATED = 2**19
"""Elements at a time. An activation allocates up to three temporaries, outside the workspace."""


def picker(problem: ConvProblem, *names: str) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Picks two or more terms from the inputs of a plan's `run`. An absent tensor is None, and an absent number 1."""
    given = ["source", "weights", *problem.terms, *problem.scalars]
    pick = operator.itemgetter(*(given.index(name) if name in given else -1 - (name in _TENSORS) for name in names))
    return lambda inputs: pick((*inputs, None, 1.0))


def scalar_count(problem: ConvProblem) -> int:
    """How many of alpha, beta and eps a kernel is given."""
    return 3 if problem.norm else 2 * problem.scaled


def term_pointers(problem: ConvProblem, residual_offset: int = 0) -> tuple[Pointer | None, ...]:
    bias, residual, terms = problem.bias, problem.residual, problem.terms
    return (
        Pointer(bias.dtype, bias.dtype.itemsize) if bias else None,
        Pointer(residual.dtype, residual.alignment, residual_offset) if residual else None,
        *(terms[name].pointer if name in terms else None for name in _TENSORS[2:]),
    )


def kernel_terms(problem: ConvProblem) -> Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[float]]]:
    """Picks a launch's tensors for `term_pointers`, and its scalars."""
    if not (problem.bias or problem.is_fused):
        return lambda inputs: (NO_TENSORS, ())
    pick, count = picker(problem, *_TENSORS, *_SCALARS[: scalar_count(problem)]), len(_TENSORS)
    return lambda inputs: ((terms := pick(inputs))[:count], terms[count:])


def unpacker(problem: ConvProblem) -> Callable[[Sequence[Any]], Terms]:
    """Gives the terms for PyTorch's operators, from the inputs of a plan's `run`."""
    if not problem.norm:
        return picker(problem, "bias", "residual", "alpha", "beta")
    pick, wide = picker(problem, *_TENSORS, *_SCALARS), acc_dtype(problem.dtype)

    def unpack(inputs: Sequence[Any]) -> Terms:
        bias, residual, scale, shift, mean, var, alpha, beta, eps = pick(inputs)
        gain = (var.to(wide) + eps).rsqrt_()
        if scale is not None:
            gain.mul_(scale)
        bias = (-mean.to(wide) if bias is None else bias - mean.to(wide)).mul_(gain)
        return bias if shift is None else bias.add_(shift), residual, gain if alpha == 1 else gain * alpha, beta

    return unpack


def by_channel(bias: Tensor | None, alpha: Factor, view: Callable[[Tensor], Tensor]) -> tuple[Tensor | None, Factor]:
    """The same view of those of the two that are vectors."""
    return None if bias is None else view(bias), view(alpha) if isinstance(alpha, Tensor) else alpha


@jit
def normalizing(
    bias: tl.tensor, scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, var: tl.tensor, eps: tl.tensor
) -> tl.tuple:
    """The gain and the bias that stand for a bias and a norm, from loaded values. The first three may be None."""
    gain, offset = tl.rsqrt(var.to(tl.float32) + tl.cast(eps, tl.float32)), mean.to(tl.float32)
    if scale is not None:
        gain *= scale.to(tl.float32)
    if bias is not None:
        offset -= bias.to(tl.float32)
    offset *= gain
    if shift is not None:
        offset -= shift.to(tl.float32)
    return gain, -offset


@jit
def load_norm(
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    eps: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """As `normalizing`, from the norm's pointers. Only the bias is loaded already."""
    if scale is not None:
        scale = tl.load(scale + channel, exists, 0.0)
    if shift is not None:
        shift = tl.load(shift + channel, exists, 0.0)
    mean, var = tl.load(mean + channel, exists, 0.0), tl.load(var + channel, exists, 1.0)
    return normalizing(bias, scale, shift, mean, var, eps)


@jit
def finished(
    total: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    SCALED: tl.constexpr,
    KIND: tl.tuple,
) -> tl.tensor:
    """The fp32 result. `gain`, `bias` and `residual` are loaded values or None. Only SCALED reads alpha and beta."""
    if SCALED:
        total = total * tl.cast(alpha, tl.float32)
    if gain is not None:
        total = total * gain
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
    sums: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: Factor,
    beta: float,
    activation: Activation | None,
) -> Tensor:
    """The result in the type of `sums`, which is overwritten. The other tensors broadcast to it."""
    if isinstance(alpha, Tensor) or alpha != 1:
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
    alpha: Factor,
    beta: float,
    activation: Activation | None,
) -> None:
    """Writes the result of a chunk. `sums` has the sum type, is overwritten, and may be `out` itself."""
    if activation is None:  # the bias rides on the pass that rounds
        round_into(out, applied(sums, None, residual, alpha, beta, None), bias)
        return
    applied(sums, bias, residual, alpha, beta, None)
    for box in boxes(out.shape, largest_box(out.shape, math.prod, _MAX_ACTIVATED)):
        part = tuple(slice(start, start + length) for start, length in box)
        out[part].copy_(activation.value(sums[part]))
