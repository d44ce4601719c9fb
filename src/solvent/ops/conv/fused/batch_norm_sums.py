"""Lets the dgrad kernel of a convolution gather the backward sums of the batch norm that gave it its input.

The two stay separate nodes of autograd's graph, joined by a `NormLink`. What the later one returns is a gradient of the
norm's output that the norm can always use, with or without the sums. So other users of that output, partial backward
passes and double backward need no special care.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.binding import picker
from solvent.framework.dispatch import runner
from solvent.ops.batch_norm.arguments import problem_of
from solvent.ops.batch_norm.problem import APPLY, BACKWARD, SAVED
from solvent.ops.conv.fused.selection import is_available, loses_at_most, runner_if
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.sm90.sums import PLAIN, SOLVER, can_gather
from solvent.ops.conv.sums_problem import SumsProblem
from solvent.runtime.device import Device

LINKED = ("norm_input", "mask", "scale", "shift", *SAVED)
"""The norm's tensors that the convolution saves too, by their names in a `SumsProblem`."""
NormKind = tuple[str | None, bool]
"""A norm's activation, and whether that is a ReLU after a residual."""

_MIN_BYTES, _MIN_CHANNELS = 2**20, 32
"""The gradient's size, and a group's channels, below which gathering takes longer than the pass that it saves."""
_MAX_LOST = 0.75
"""How much slower than the plain problem's choice the gathering kernel may be, as a share of the traffic it saves."""


class NormLink:
    """Joins one call of a batch norm to the convolution that reads its output.

    The output's gradient may come with a ReLU's slope applied, so the output must be hidden from the user.
    """

    __slots__ = ("_gathered", "_offer")

    def __init__(self) -> None:
        self._offer: tuple[NormKind, Sequence[Any]] | None = None
        self._gathered: Tensors | None = None

    def offer(self, kind: NormKind, tensors: Sequence[Any]) -> None:
        """The norm's forward pass leaves the `LINKED` tensors."""
        self._offer = kind, tensors

    def accept(self) -> tuple[NormKind, Sequence[Any]] | None:
        offer, self._offer = self._offer, None
        return offer

    def leave(self, outputs: Tensors) -> Tensor:
        """Keeps the outputs of a `SumsProblem`, and returns the gradient. Autograd adds to none that is held here."""
        self._gathered = outputs
        return outputs[0]

    def sums_of(self, dy: Tensor) -> Tensors | None:
        """The terms, dscale and dbias, if the convolution has gathered them and its gradient is the whole of `dy`."""
        gathered, self._gathered, self._offer = self._gathered, None, None
        return gathered[1:] if gathered and gathered[0] is dy else None


def pays(problem: SumsProblem, device: Device, settings: Options) -> bool:
    """Whether the gradient is large enough, and a kernel that can gather is about the plain problem's best."""
    conv = problem.conv
    if (size := conv.x.numel * conv.dtype.itemsize) < _MIN_BYTES or conv.w.shape[1] < _MIN_CHANNELS:
        return False
    passes = 1 + problem.after_residual + problem.mask
    allowed = _MAX_LOST * passes * size / BYTES_PER_SECOND
    return is_available(SOLVER, problem, device, settings) and loses_at_most(
        allowed, conv, can_gather, device, settings
    )


def _plain(solution: Solution) -> Solution | None:
    problem: Any = solution.problem
    return Solution(problem.conv, PLAIN, solution.config) if solution.solver is SOLVER else None


def bind_gathering(
    conv: ConvProblem, kind: NormKind, y: Tensor, linked: Sequence[Any], settings: Options
) -> tuple[Callable[..., Tensors], bool] | None:
    """What runs dgrad with the sums, and whether it may be cached. None if that does not pay.

    It takes the convolution's gradient, weight and residual, the norm's output `y`, and the `LINKED` tensors.
    """
    (x, mask, scale, shift, *_), (name, after_residual) = linked, kind
    if not conv.x == TensorSpec.of(x) == TensorSpec.of(y):
        return None
    types = (None if vector is None else vector.dtype for vector in (scale, shift))
    activation = Activation.parse(name) if name else None
    problem = SumsProblem(conv, activation, *types, after_residual=after_residual, mask=mask is not None)
    if not (found := runner_if(pays, _plain, problem, x.device, settings)):
        return None
    (run, cacheable), inputs = found, picker(("y", "w", "residual", "norm_output", *LINKED), problem.named_inputs)
    return lambda *given: run(inputs(given)), cacheable


def bind_applying(kind: NormKind, dy: Tensor, x: Tensor, settings: Options) -> tuple[Callable[..., Gradients], bool]:
    """What gives the norm's gradients from dy, its input x, eps and the gathered sums, and whether it may be cached."""
    name, after_residual = kind
    activation = Activation.parse(name) if name and not after_residual else None
    run, cacheable = runner(problem_of(BACKWARD, x, dy=dy, activation=activation, stage=APPLY), x.device, settings)

    def gradients(dy: Tensor, x: Tensor, eps: float, terms: Tensor, dscale: Tensor, dbias: Tensor) -> Gradients:
        return {"dx": run((dy, x, terms, eps))[0], "dscale": dscale, "dbias": dbias}

    return gradients, cacheable
