"""CTC loss as a node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import bind
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.ops.ctc.problem import BACKWARD, BOTH, FORWARD, CtcProblem


class CtcLoss(Differentiable, node="SolventCtcLoss"):
    """A problem of any direction. As in PyTorch, the gradient is the result of a node, and has no derivative."""

    def __init__(self, problem: CtcProblem, tensors: Tensors, settings: Options) -> None:
        self.problem, self.settings = problem, settings
        names, outputs = tuple(problem.named_inputs), tuple(problem.named_outputs)
        super().__init__(*bind(problem, tensors, settings), names=names, inputs=names, outputs=outputs, results=outputs)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {name: name for name in (["dx"] if self.problem.direction == BOTH else self.names)}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        problem = self.problem
        if given.get("ddx") is not None:
            raise UsageError("the derivative for the gradient of ctc_loss is not implemented")
        if problem.direction == FORWARD:
            return {"dx": dispatch(self._resolve_backward, tuple(given.values()), (), self.settings)}
        dx, dloss = given["dx"], given["dloss"]
        if problem.reduction != "none":
            return {"dx": dx * dloss}
        scaled = dx * dloss[:, None]  # the root of a zeroed loss, for one, has an infinite derivative
        return {"dx": scaled.masked_fill(dx == 0, 0) if problem.zero_infinity else scaled}

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        return self._apply(self, *arguments)  # which refuses only a tensor that has a tangent

    def _resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Any], bool]:
        problem = replace(self.problem, direction=BACKWARD, x=TensorSpec.of(tensors[0]))
        return CtcLoss(problem, tensors, settings).resolved()


def _replay(problem: CtcProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    found = CtcLoss(problem, inputs, settings)(*inputs)
    return found if problem.direction == BOTH else (found,)


custom_ops.define("ctc", _replay, CtcProblem)
