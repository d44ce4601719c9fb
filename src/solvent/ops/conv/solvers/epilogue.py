"""The epilogue, activation(alpha * acc + bias + beta * residual), in kernels and in PyTorch's operators.

A frozen batch norm gives each channel a gain and another bias. Both are worked out on every call.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from solvent.activations.kernels import ActivationKind, activate, kind
from solvent.activations.spec import Activation
from solvent.framework.kernel_solver import View
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.common.chunks import boxes, largest_box, round_into
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Pointer

Factor = Tensor | float
_MAX_ACTIVATED = 2**19
"""Elements activated at a time. An activation allocates up to three temporaries, outside the workspace."""


class Epilogue(NamedTuple):
    """The epilogue's tensors and scalars: names in a launch list, pointers and numbers in a kernel, or a call's values.

    In a kernel, those that the problem lacks are None.
    """

    bias: Any = None
    residual: Any = None
    scale: Any = None  # this and the next three are the vectors of a frozen batch norm
    shift: Any = None
    mean: Any = None
    var: Any = None
    alpha: Any = None
    beta: Any = None
    eps: Any = None


class FoldedEpilogue(NamedTuple):
    """The epilogue for PyTorch's operators, with any batch norm folded into the bias and into alpha, a vector then."""

    bias: Tensor | None = None
    residual: Tensor | None = None
    alpha: Factor = 1
    beta: float = 1


def epilogue_names(problem: ConvProblem) -> Epilogue:
    """A kernel's `Epilogue` parameter, for `Launches.launch`."""
    names: dict[str, Any] = {name: name for name in (*problem.terms, *problem.scalars)}
    if problem.bias:  # promising no alignment spares compiling a kernel for each
        names["bias"] = View("bias", Pointer(problem.dtype, problem.dtype.itemsize))
    return Epilogue(**names)


def epilogue_arguments(problem: ConvProblem) -> dict[str, Any]:
    """The kernel arguments that go with an `Epilogue`, and are the same in every call."""
    return {"bias_stride": problem.bias.strides[0] if problem.bias else 0, "activation": kind(problem.activation)}


def picker(problem: ConvProblem) -> Callable[[Sequence[Any]], Epilogue]:
    """Picks the epilogue from the inputs of a plan's `run`. An absent tensor is None, and an absent scalar 1."""
    positions = {"alpha": -1, "beta": -1, "eps": -1, **problem.input_positions}
    pick = operator.itemgetter(*(positions.get(name, -2) for name in Epilogue._fields))
    return lambda inputs: Epilogue._make(pick((*inputs, None, 1.0)))


def unpacker(problem: ConvProblem) -> Callable[[Sequence[Any]], FoldedEpilogue]:
    """Gives the terms for PyTorch's operators, from the inputs of a plan's `run`."""
    pick, wide = picker(problem), acc_dtype(problem.dtype)

    def unpack(inputs: Sequence[Any]) -> FoldedEpilogue:
        given = pick(inputs)
        if given.var is None:
            return FoldedEpilogue(given.bias, given.residual, given.alpha, given.beta)
        gain, mean = (given.var.to(wide) + given.eps).rsqrt_(), given.mean.to(wide)
        if given.scale is not None:
            gain.mul_(given.scale)
        bias = (-mean if given.bias is None else given.bias - mean).mul_(gain)
        if given.shift is not None:
            bias.add_(given.shift)
        return FoldedEpilogue(bias, given.residual, gain if given.alpha == 1 else gain * given.alpha, given.beta)

    return unpack


def by_channel(bias: Tensor | None, alpha: Factor, view: Callable[[Tensor], Tensor]) -> tuple[Tensor | None, Factor]:
    """Applies `view` to the bias, and to alpha if that is a vector."""
    return None if bias is None else view(bias), view(alpha) if isinstance(alpha, Tensor) else alpha


@jit
def fold_norm(
    bias: tl.tensor, scale: tl.tensor, shift: tl.tensor, mean: tl.tensor, var: tl.tensor, eps: tl.tensor
) -> tl.tuple:
    """Folds a bias and a frozen batch norm into one gain and one bias, from loaded values.

    `bias`, `scale` and `shift` may be None.
    """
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
def load_norm(bias: tl.tensor, epilogue: Epilogue, channel: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Loads the batch norm's vectors, and returns what `fold_norm` makes of them and of the loaded `bias`."""
    scale, shift = None, None
    if epilogue.scale is not None:
        scale = tl.load(epilogue.scale + channel, exists, 0.0)
    if epilogue.shift is not None:
        shift = tl.load(epilogue.shift + channel, exists, 0.0)
    mean, var = tl.load(epilogue.mean + channel, exists, 0.0), tl.load(epilogue.var + channel, exists, 1.0)
    return fold_norm(bias, scale, shift, mean, var, epilogue.eps)


@jit
def apply_epilogue(
    acc: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    ACTIVATION: ActivationKind,
) -> tl.tensor:
    """Applies the whole epilogue in fp32. `gain`, `bias` and `residual` are loaded values or None."""
    if epilogue.alpha is not None:
        acc = acc * tl.cast(epilogue.alpha, tl.float32)
    if gain is not None:
        acc = acc * gain
    if bias is not None:
        acc = acc + bias.to(tl.float32)
    return add_and_activate(acc, residual, epilogue, ACTIVATION)


@jit
def add_and_activate(acc: tl.tensor, residual: tl.tensor, epilogue: Epilogue, ACTIVATION: ActivationKind) -> tl.tensor:
    """The second half of the epilogue: activation(acc + beta * residual)."""
    if residual is not None:
        if epilogue.beta is not None:
            acc = acc + residual.to(tl.float32) * tl.cast(epilogue.beta, tl.float32)
        else:
            acc = acc + residual.to(tl.float32)
    return activate(acc, ACTIVATION)


def epilogue_in_place(acc: Tensor, terms: FoldedEpilogue, activation: Activation | None = None) -> Tensor:
    """Applies the epilogue in the type of `acc`, which is overwritten. The other tensors broadcast to it."""
    if isinstance(terms.alpha, Tensor) or terms.alpha != 1:
        acc.mul_(terms.alpha)
    if terms.bias is not None:
        acc.add_(terms.bias)
    if terms.residual is not None:
        acc.add_(terms.residual, alpha=terms.beta)
    return acc if activation is None else activation.value(acc)


def epilogue_into(out: Tensor, acc: Tensor, terms: FoldedEpilogue, activation: Activation | None) -> None:
    """Applies the epilogue to a chunk, and rounds it into `out`. `acc` is overwritten, and may be `out` itself."""
    if activation is None:  # the bias rides on the pass that rounds
        round_into(out, epilogue_in_place(acc, terms._replace(bias=None)), terms.bias)
        return
    epilogue_in_place(acc, terms)
    for box in boxes(out.shape, largest_box(out.shape, math.prod, _MAX_ACTIVATED)):
        part = tuple(slice(start, start + length) for start, length in box)
        out[part].copy_(activation.value(acc[part]))
