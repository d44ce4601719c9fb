"""Runs a `OpProblem` for a function, and differentiates it.

First derivatives are problems of their own. Higher ones, and forward mode, follow the primitive's formula.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from solvent.core.calls import below_autograd, fast_apply, is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.registry import solvers_for
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.composite_solver import Composition
from solvent.framework.dispatch import dispatch, runner
from solvent.framework.problem import FORWARD, Given, OpProblem
from solvent.framework.vendor_solver import copy_as
from solvent.runtime.precision import wants_determinism


def _bind(
    problem: OpProblem, tensors: Given, scalars: Sequence[str], settings: Options
) -> tuple[Callable[[Sequence[Any]], Tensors], bool]:
    """What runs the problem on such tensors and then the scalars, of which it may need only some."""
    problem, names = replace(problem, deterministic=wants_determinism()), [*tensors, *scalars]
    run, cacheable = runner(problem, next(t for t in tensors.values() if t is not None).device, settings)
    places = [names.index(name) for name in (*problem.named_inputs, *problem.scalars)]
    # Parameters and statistics have one layout only.
    misfits = [(i, s) for i, (name, s) in enumerate(problem.named_inputs.items()) if TensorSpec.of(tensors[name]) != s]

    def picking(arguments: Sequence[Any]) -> Tensors:
        inputs = [arguments[place] for place in places]
        for i, spec in misfits:
            with below_autograd():
                inputs[i] = copy_as(inputs[i], spec)
        return run(inputs)

    return run if places == list(range(len(names))) and not misfits else picking, cacheable


def by_formula(problem: OpProblem, given: Given) -> Mapping[str, Tensor]:
    solver = next(solver for solver in solvers_for(problem) if isinstance(solver, Composition))
    return solver.differentiably(problem, {name: item for name, item in given.items() if item is not None})


class Operation:
    """Call it with tensors like `tensors`, where absent ones are None, and then with the `scalars`.

    It returns the outputs named in `results`, or the only one.
    """

    def __init__(
        self,
        problem: OpProblem,
        tensors: Given,
        settings: Options,
        scalars: Sequence[str] | None = None,
        results: Sequence[str] = ("y",),
    ) -> None:
        self.problem, self.settings, self.results = problem, settings, results
        self.names, self.scalars = tuple(tensors), tuple(problem.scalars if scalars is None else scalars)
        self.run, self.cacheable = _bind(problem, tensors, self.scalars, settings)
        # In place, the result is the first argument.
        self._everything = [*self.names, *self.scalars, *problem.named_outputs]
        self._shown = [list(problem.named_outputs).index(name) for name in results if not problem.updated]
        self._needs: dict[tuple[bool, ...], tuple[tuple[str, ...], dict[str, int]]] = {}
        """By which arguments need gradients: their names, and the places of what is kept."""

    def __call__(self, *arguments: Any) -> Any:
        if not is_differentiating(*arguments[: len(self.names)]):
            return self._pick(arguments, self.run(arguments))
        if forward_ad._current_level < 0:
            return _apply(self, *arguments)
        found = by_formula(self.problem, dict(zip(self._everything, arguments, strict=False)))
        return found[self.results[0]] if len(self.results) == 1 else tuple(found[name] for name in self.results)

    @classmethod
    def replay(cls, problem: OpProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
        """The outputs of a problem of either direction, for `operators.define`."""
        names, results = tuple(problem.named_inputs), tuple(problem.named_outputs)
        if problem.direction == FORWARD:
            found = cls(problem, dict(zip(names, inputs, strict=False)), settings, results=results)(*inputs)
            return found if len(results) > 1 else (found,)
        gradients = by_formula(problem, dict(zip((*names, *problem.scalars), inputs, strict=True)))
        return [gradients[name] for name in results]

    def resolved(self) -> tuple[Operation, bool]:
        """What a function's `resolve` returns."""
        return self, self.cacheable

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return self.problem.saved_for_backward

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[float]) -> Mapping[str, Tensor]:
        """`given` has what was kept, and `d` before each result's name. The gradients are named likewise."""
        tensors = tuple(given.values())
        arguments = self, tuple(given), wanted, is_differentiating(*tensors)
        return dispatch(_resolve_backward, tensors, arguments, self.settings, *scalars)  # type: ignore[no-any-return]

    def forward(self, ctx: Any, arguments: tuple[Any, ...]) -> Any:
        needs = self._needs.get(ctx.needs_input_grad)
        if needs is None:
            wanted = tuple(itertools.compress(self.names, ctx.needs_input_grad[1:]))
            needs = (
                wanted,
                {name: self._everything.index(source) for name, source in self.saved_for_backward(wanted).items()},
            )
            self._needs[ctx.needs_input_grad] = needs
        outputs = self.run(arguments)
        everything = (*arguments, *outputs)
        if self.problem.updated:
            ctx.mark_dirty(arguments[0])
        if len(self.results) > 1:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[everything[place] for place in needs[1].values()])
        ctx.operation, ctx.scalars = self, arguments[len(self.names) :]
        return self._pick(arguments, outputs)

    def backward(self, ctx: Any, upstream: Sequence[Any]) -> list[Tensor | None]:
        if upstream[0] is None and not any(gradient is not None for gradient in upstream):
            return [None] * len(ctx.needs_input_grad[1:])
        wanted, kept = self._needs[ctx.needs_input_grad]
        given = dict(zip(kept, ctx.saved_tensors, strict=True))
        for name, gradient in zip(self.results, upstream, strict=True):
            given["d" + name] = gradient
        needs = ctx.needs_input_grad[1:]
        found = self.gradients(given, wanted, ctx.scalars)
        return [found.get("d" + name) if need else None for name, need in zip(self._everything, needs, strict=False)]

    def _pick(self, arguments: Sequence[Any], outputs: Tensors) -> Any:
        shown = self._shown
        return outputs[shown[0]] if len(shown) == 1 else tuple([outputs[i] for i in shown]) if shown else arguments[0]


class ByGradMode:
    """For a problem that saves more if it will be differentiated. Each operation is made when a call first needs it."""

    def __init__(self, names: Sequence[str], make: Callable[[Given, bool], Operation]) -> None:
        self._names, self._make = names, make
        self._made: dict[bool, Operation] = {}

    def __call__(self, *arguments: Any) -> Any:
        is_training = is_differentiating(*arguments[: len(self._names)])
        operation = self._made.get(is_training)
        if operation is None:
            operation = self._make(dict(zip(self._names, arguments, strict=False)), is_training)
            if operation.cacheable:
                self._made[is_training] = operation
        return operation(*arguments)


def _resolve_backward(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Mapping[str, Tensor]], bool]:
    operation, names, wanted, is_recorded = arguments
    given, problem = dict(zip(names, tensors, strict=True)), operation.problem.backward(wanted)
    # Hooks on saved tensors may have changed their layouts.
    free = [name for name in given if name in (*problem.given_specs, "dy")]
    specs: dict[str, Any] = {name: None if given[name] is None else TensorSpec.of(given[name]) for name in free}
    problem = replace(problem, **specs)
    if is_recorded:
        names = (*names, *operation.scalars)
        return lambda *items: by_formula(problem, dict(zip(names, items, strict=True))), True
    run, cacheable = _bind(problem, given, operation.scalars, settings)
    outputs = tuple(problem.named_outputs)
    return lambda *items: dict(zip(outputs, run(items), strict=True)), cacheable


class SolventOperation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *arguments: Any) -> Any:
        return operation.forward(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, *ctx.operation.backward(ctx, upstream)


_apply = fast_apply(SolventOperation)
