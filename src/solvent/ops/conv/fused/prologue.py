"""A fused call's changes to its input, and the rule for where a kernel should make them as it loads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core import registry
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import NotApplicableError
from solvent.framework.arguments import check_floats
from solvent.ops.conv.problem import ZEROS, ConvProblem
from solvent.ops.conv.prologue import VECTORS, Prologue
from solvent.ops.conv.selection import loses_at_most
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.runtime.device import Device


class SourceChanges(NamedTuple):
    """A `Prologue` with its tensors, and a padding mode. A call that has these must not be differentiated."""

    mean: Tensor | None = None
    invstd: Tensor | None = None
    var: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float | None = None
    activation: str | None = None
    padding_mode: str = ZEROS


def split(changes: SourceChanges | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The vectors that a call adds to its tensors, and the form that it adds to its plain arguments."""
    return (changes[: len(VECTORS)], changes[len(VECTORS) :]) if changes else ((), ())


def source_fields(x: Tensor, vectors: Sequence[Any], form: Sequence[Any]) -> dict[str, Any]:
    """The problem's fields for the two parts that `split` gives."""
    if not form:
        return {}
    check_floats({"input": x} | dict(zip(VECTORS, vectors, strict=True)))
    eps, name, padding_mode = form
    parts: list[Any] = [None if each is None else TensorSpec.of(each) for each in vectors]
    parts += eps, name and Activation.parse(name)
    return {"prologue": Prologue(*parts) if any(parts) else None, "padding_mode": padding_mode}


@functools.lru_cache(256)
def pays(problem: ConvProblem, device: Device, settings: Options) -> bool:
    """Whether a kernel applies the prologue in less time than a pass takes, and that kernel suits the plain layer."""
    able = (s for s in registry.solvers_for(problem) if isinstance(s, HopperSolver) and not s.why_not(problem, device))
    if not (solver := next(able, None)) or (saved := solver.saved_by_prologue(problem, device)) <= 0:
        return False
    try:
        return loses_at_most(saved, problem.unfused, lambda solution: solution.solver is solver, device, settings)
    except NotApplicableError:  # the separate layers say why
        return False
