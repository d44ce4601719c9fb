"""A fused call's changes to its input, and the rule for where a kernel should make them as it loads."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core import registry
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import NotApplicableError
from solvent.framework.arguments import check_floats
from solvent.framework.autocast import autocast
from solvent.framework.named_problem import Given
from solvent.ops.conv.arguments import geometry
from solvent.ops.conv.autograd import SOURCE_NAMES, ConvLayer
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, ZEROS, ConvProblem, concatenated_shape
from solvent.ops.conv.prologue import VECTORS, Prologue
from solvent.ops.conv.selection import loses_at_most
from solvent.ops.conv.solvers.sm90.costs import copy_seconds
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.source import with_prologue
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import is_any_autocast_enabled

_MARGIN_SECONDS = 3e-6
"""A small tensor's pass runs in L2, and a small group norm finds its statistics in that same launch."""
_MIN_TRAINED_BYTES = 2**24
"""On an H100, a norm in training gained nothing from being fused at 10 MB, and about 12 us at 26 MB."""


class SourceChanges(NamedTuple):
    """A `Prologue` with its tensors, a padding mode and a concatenation.

    Only an activation alone, a concatenation alone, or a deferred norm can be differentiated.
    """

    mean: Tensor | None = None
    invstd: Tensor | None = None
    var: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float | None = None
    activation: str | None = None
    padding_mode: str = ZEROS
    cat_dim: int = 1
    is_deferred: bool = False
    """Whether the input's gradient is to be that of the prologue's result. See `DeferredInput`."""
    others: tuple[Tensor, ...] = ()
    """The sources that follow the call's input along `cat_dim`."""

    @property
    def is_activation(self) -> bool:
        has_tensors = self.others or any(each is not None for each in self[: len(VECTORS)])
        return self.activation is not None and self.padding_mode == ZEROS and not has_tensors


def split(changes: SourceChanges | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The vectors and sources that a call adds to its tensors, and the form that it adds to its plain arguments."""
    if not changes:
        return (), ()
    others = map(autocast, changes.others) if is_any_autocast_enabled() else changes.others
    return (*changes[: len(VECTORS)], *others), changes[len(VECTORS) : -1]


def joined(added: Sequence[Any], form: Sequence[Any]) -> SourceChanges | None:
    """The inverse of `split`."""
    return SourceChanges._make((*added[: len(VECTORS)], *form, tuple(added[len(VECTORS) :]))) if form else None


def layer_of(
    operands: Sequence[Any], sizes: Sequence[Any], source: SourceChanges | None, settings: Options, channels_last: bool
) -> ConvLayer:
    """The layer of a call's input, weight and bias. One that reads several sources is in channels last."""
    (x, w, bias), shape = operands, tuple(operands[0].shape)
    if source and source.others:
        shape, channels_last = concatenated_shape([shape, *(t.shape for t in source.others)], source.cat_dim), True
    shapes = geometry(shape, tuple(w.shape), None if bias is None else tuple(bias.shape), *sizes)
    return ConvLayer.of(x, w, shapes, settings, channels_last)


def source_fields(x: Tensor, source: SourceChanges | None) -> dict[str, Any]:
    """The problem's fields for the changes to x."""
    if not source:
        return {}
    vectors: Any = source[: len(VECTORS)]
    check_floats({"input": x} | dict(zip(VECTORS, vectors, strict=True)))
    parts: list[Any] = [None if each is None else TensorSpec.of(each) for each in vectors]
    parts += source.eps, source.activation and Activation.parse(source.activation)
    fields = {"prologue": Prologue(*parts) if any(parts) else None, "padding_mode": source.padding_mode}
    if not source.others:
        return fields
    check_floats(dict(zip(SOURCE_NAMES, (x, *source.others), strict=False)), same_type=True)
    return fields | {"sources": tuple(map(TensorSpec.of, (x, *source.others))), "cat_dim": source.cat_dim}


def stored_result(prologue: Prologue, x: Tensor, vectors: Given) -> Tensor:
    """A deferred norm's result after all, by PyTorch's operators. Its gradient goes to x as it is."""
    y = with_prologue(prologue, vectors, x.detach(), x.shape[1], (slice(None),) * x.dim()).to(x.dtype)
    return y + (x - x.detach())


@functools.lru_cache(256)
def pays(problem: ConvProblem, device: Device, settings: Options, with_wgrad: bool = False) -> bool:
    """Whether kernels apply the prologue in less time than one pass takes, and those kernels suit the plain layer."""
    trains_norm = with_wgrad and problem.prologue and problem.prologue.vectors
    if trains_norm and problem.x.numel * problem.dtype.itemsize < _MIN_TRAINED_BYTES:
        return False
    problems = [problem, replace(problem, direction=BACKWARD_WEIGHTS, bias=None)] if with_wgrad else [problem]
    solvers = [_hopper_solver(each, device) for each in problems]
    saved = copy_seconds(problem.inputs[0]) - _MARGIN_SECONDS
    for each, solver in zip(problems, solvers, strict=True):
        saved -= solver.prologue_seconds(each, device) if solver else math.inf
    try:
        return saved > 0 and all(
            loses_at_most(saved / len(problems), each.unfused, lambda found: found.solver in solvers, device, settings)
            for each in problems
        )
    except NotApplicableError:  # the separate layers say why
        return False


def _hopper_solver(problem: ConvProblem, device: Device) -> HopperSolver | None:
    hopper = (solver for solver in registry.solvers_for(problem) if isinstance(solver, HopperSolver))
    return next((solver for solver in hopper if not solver.why_not(problem, device)), None)
