"""One recurrent layer as a node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import check_has_memory, is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import bind
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given, list_name
from solvent.ops.rnn import formula
from solvent.ops.rnn.problem import BACKWARD, FORWARD, PARAMETERS, WEIGHTS, RnnProblem
from solvent.runtime.torch_internals import no_autocast


def _has_parameter(names: Collection[str]) -> bool:
    return any(list_name(name) in PARAMETERS for name in names)


class Layer(Differentiable, node="SolventRecurrentLayer"):
    """Takes the forward problem's inputs, and returns all its outputs."""

    constants = ("offsets", "saved")

    def __init__(self, problem: RnnProblem, tensors: Tensors, settings: Options) -> None:
        self.problem, self.settings = problem, settings
        names, outputs = tuple(problem.named_inputs), tuple(problem.named_outputs)
        super().__init__(*bind(problem, tensors, settings), names=names, inputs=names, outputs=outputs, results=outputs)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        """The biases and the initial cell state serve only higher derivatives."""
        return {name: name for name in (*self.names, "saved", *["y"] * _has_parameter(wanted))}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        given = dict(given)
        del given["dsaved"]
        if given["dh_n"] is None and given.get("dc_n", False) is None and not self.problem.projection:
            given["dh_n"] = given["dc_n"] = given["x"].new_zeros(given["c_0"].shape)  # the usual case, in one launch
        for name, spec in self.problem.named_outputs.items():
            if name not in self.constants and given[f"d{name}"] is None:
                given[f"d{name}"] = given["x"].new_zeros(spec.shape)
        if is_differentiating(*given.values()):
            return self._by_formula(given, wanted)
        return dispatch(self._resolve_backward, tuple(given.values()), (tuple(given), wanted), self.settings)  # type: ignore[no-any-return]

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        with no_autocast():
            return tuple(formula.layer(self.problem, dict(zip(self.names, arguments, strict=True))).values())

    def _by_formula(self, given: Given, wanted: tuple[str, ...]) -> Gradients:
        """Runs the layer again, recorded. Aliases keep apart inputs that are the same, or depend on each other."""
        with torch.enable_grad(), no_autocast():
            aliases = {name: given[name].view_as(given[name]) for name in wanted}
            results = formula.layer(self.problem, {**given, **aliases})
            # After one step, c_n does not depend on `w_hr`.
            results = {name: result for name, result in results.items() if result.requires_grad}
            upstream = [given[f"d{name}"] for name in results]
            found = torch.autograd.grad(list(results.values()), list(aliases.values()), upstream, create_graph=True)
        return {f"d{name}": gradient for name, gradient in zip(wanted, found, strict=True)}

    def _resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        names, wanted = arguments
        for tensor in tensors:
            check_has_memory("a gradient", tensor)
        given = dict(zip(names, tensors, strict=True))
        data = replace(self.problem, direction=BACKWARD, constant_input="x" not in wanted)
        passes = [(data, *bind(data, [given[name] for name in data.named_inputs], settings))]
        if _has_parameter(wanted):
            weights = replace(self.problem, direction=WEIGHTS)
            passes.append((weights, *bind(weights, list(map(given.get, weights.named_inputs)), settings)))

        def run(*tensors: Tensor) -> Gradients:
            known = dict(zip(names, tensors, strict=True))
            for problem, solve, _ in passes:
                known.update(
                    zip(problem.named_outputs, solve([known[name] for name in problem.named_inputs]), strict=True)
                )
            return known

        return run, all(cacheable for *_, cacheable in passes)


def _replay(problem: RnnProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    if problem.direction != FORWARD:
        raise UsageError("a recorded backward pass of a recurrent layer has no derivative")
    return Layer(problem, inputs, settings)(*inputs)  # type: ignore[no-any-return]


custom_ops.define("rnn", _replay, RnnProblem)
