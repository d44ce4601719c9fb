"""Attention as a node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import bind
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.ops.attention import formula
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.runtime.torch_internals import no_autocast


class Attention(Differentiable, node="SolventAttention"):
    """Takes the forward problem's inputs and scalars. Only a problem with `statistics` can be differentiated."""

    constants = ("seed", "peak", "z_inv")

    def __init__(
        self, problem: AttentionProblem, tensors: Sequence[Any], settings: Options, results: Sequence[str] = ("y",)
    ) -> None:
        self.problem, self.settings = problem, settings
        names, scalars, outputs = tuple(problem.named_inputs), tuple(problem.scalars), tuple(problem.named_outputs)
        bound = bind(problem, tensors, settings)
        super().__init__(*bound, names=names, scalars=scalars, inputs=names + scalars, outputs=outputs, results=results)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {name: name for name in (*self.names, "y", "peak", "z_inv")}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        tensors = [given[name] for name in (*self.names, "y", "peak", "z_inv", "dy")]
        if not is_differentiating(*tensors):
            return dispatch(self._resolve_backward, tensors, ("mask" in wanted,), self.settings, *scalars)  # type: ignore[no-any-return]
        with torch.enable_grad():  # aliases keep apart inputs that are the same, or depend on each other
            aliases = {name: given[name].view_as(given[name]) for name in wanted}
            y = self._by_formula({**given, **aliases, **dict(zip(self.scalars, scalars, strict=True))})["y"]
            found = torch.autograd.grad(y, list(aliases.values()), given["dy"], create_graph=True)
        return {f"d{name}": gradient for name, gradient in zip(wanted, found, strict=True)}

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        return self._results(list(self._by_formula(self.problem.by_name(arguments)).values()))

    def _by_formula(self, given: Given) -> dict[str, Tensor]:
        """The outputs by PyTorch's operators, which autograd records. They keep all scores."""
        with no_autocast():
            found = formula.forward(self.problem, given)
        return {
            name: found[name].reshape(spec.shape).to(spec.dtype) for name, spec in self.problem.named_outputs.items()
        }

    def _resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        dy = TensorSpec.of(tensors[-1])
        is_packed = dy.strides[3] == 1 and dy.span >= dy.numel and dy.alignment == 16
        problem = self.problem.backward(dy if is_packed else self.problem.y, *arguments)  # `bind` copies any other
        run, cacheable = bind(problem, tensors, settings)
        return lambda *inputs: dict(zip(problem.named_outputs, run(inputs), strict=True)), cacheable


def _replay(problem: AttentionProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    if problem.direction != FORWARD:
        raise UsageError("a recorded backward pass of attention has no derivative")
    found = Attention(replace(problem, statistics=True), inputs, settings, ("y", "peak", "z_inv"))(*inputs)
    return found[: len(problem.outputs)]  # type: ignore[no-any-return]


custom_ops.define("attention", _replay, AttentionProblem)
