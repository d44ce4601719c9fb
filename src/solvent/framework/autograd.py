"""The autograd frame: runs a bound call as one node of autograd's graph, with its tensors known by name.

`Differentiable` is the frame itself. `Operation` fills it in for an `OpProblem`.
"""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.registry import solvers_for
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.binding import Picker, bind, picker
from solvent.framework.composite_solver import Composition
from solvent.framework.dispatch import Run, dispatch
from solvent.framework.named_problem import Given
from solvent.framework.problem import FORWARD, OpProblem
from solvent.runtime.precision import wants_determinism
from solvent.runtime.torch_internals import fast_apply, forward_ad_level

Gradients = Mapping[str, Tensor]
"""The gradient of `x` has the name `dx`, and so on."""


@dataclass(frozen=True, slots=True)
class _BackwardPlan:
    """What follows from which arguments need gradients."""

    wanted: tuple[str, ...]
    """The names of those arguments."""
    save: Picker | None
    """Picks the tensors to save from the arguments and the outputs, if there are any."""
    saves_outputs: bool
    given: tuple[str, ...]
    """The names of the saved tensors, and then of the results' gradients."""
    returned: tuple[str | None, ...]
    """For each argument of the autograd function, the name of its gradient if that is wanted."""


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiable, *arguments: Any) -> Any:
        plan = call._plans.get(ctx.needs_input_grad) or call._plan(ctx.needs_input_grad)
        outputs = call._run(call._inputs(arguments))
        if plan.save:
            ctx.save_for_backward(*plan.save((*arguments, *outputs) if plan.saves_outputs else arguments))
        ctx.state = call, plan, arguments[call._count :] if call.scalars else ()
        ctx.set_materialize_grads(False)  # DDP sends None into an unused head, whose gradients must stay None
        if call._needs_marks:
            call._mark(ctx, arguments, outputs)
        return call._results(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        call, plan, scalars = ctx.state
        if upstream[0] is None and all(gradient is None for gradient in upstream):
            return (None,) * len(plan.returned)
        given = dict(zip(plan.given, ctx.saved_tensors + upstream))  # noqa: B905 (a keyword would slow every warm call)
        return tuple(map(call.gradients(given, plan.wanted, scalars).get, plan.returned))


class _ForwardModeNode(_Node):
    """A node for forward-mode differentiation. It saves for the tangent what the gradients of all tensors need."""

    @staticmethod
    def forward(ctx: Any, call: Differentiable, *arguments: Any) -> Any:
        found = _Node.forward(ctx, call, *arguments)
        ctx.set_materialize_grads(len(call.results) == 1)  # `tangent` then gets zeros for a missing tangent
        values = dict(zip(call.names, arguments, strict=False))
        values |= zip(call.results, found if len(call.results) > 1 else (found,), strict=True)
        saved = call.saved_for_backward([name for name in call.names if name not in call.constants])
        ctx.saved_names = [name for name, source in saved.items() if source in values]
        ctx.save_for_forward(*[values[saved[name]] for name in ctx.saved_names])
        return found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        call, _, scalars = ctx.state
        given = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        given |= {
            f"d{name}": tangent for name, tangent in zip(call.names, tangents[1:], strict=False) if tangent is not None
        }
        return call.tangent(given, scalars), *[None] * (len(call.results) - 1)


class Differentiable(ABC):
    """A forward pass that is bound to one kind of tensors, and that autograd can follow.

    Call it with the tensors of `names`, of which absent ones are None, and then the `scalars`. It returns the outputs
    that `results` names, or the only one. A subclass says what to save, and computes the gradients from that.
    """

    constants: ClassVar[Collection[str]] = ()
    """The tensors and results that have no gradient."""
    _apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, node: str | None = None) -> None:
        """`node` is the name that a `grad_fn` and the profiler show."""
        if node:
            cls._apply = fast_apply(type(node, (_Node,), {}))

    def __init__(
        self,
        run: Run,
        cacheable: bool,
        *,
        names: Sequence[str],
        scalars: Sequence[str] = (),
        inputs: Sequence[str],
        outputs: Sequence[str] = ("y",),
        results: Sequence[str] = ("y",),
        in_place: bool = False,
    ) -> None:
        """`run` takes the arguments that `inputs` names, and returns the `outputs`.

        With `in_place`, the result is the first argument, which `run` has changed.
        """
        self.names, self.scalars, self.results, self.cacheable = tuple(names), tuple(scalars), results, cacheable
        self._everything, self._count = (*names, *scalars, *outputs), len(names)
        self._run, self._inputs = run, picker(self._everything, inputs)
        self._results = operator.itemgetter(*map(outputs.index, results))
        self._in_place, self._needs_marks = in_place, in_place or len(results) > 1
        self._plans: dict[tuple[bool, ...], _BackwardPlan] = {}

    def __call__(self, *arguments: Any) -> Any:
        # This is `is_differentiating`, written out because a warm call would notice one more frame.
        if forward_ad_level() >= 0:
            return self.in_forward_mode(arguments)
        if torch.is_grad_enabled():
            for tensor in arguments[: self._count] if self.scalars else arguments:
                if tensor is not None and tensor.requires_grad:
                    return self._apply(self, *arguments)
        return self._results(self._run(self._inputs(arguments)))

    def resolved(self) -> tuple[Callable[..., Any], bool]:
        """What a function's `Resolve` returns. A bound method is quicker to call than its object."""
        return self.__call__, self.cacheable

    @abstractmethod
    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        """What the gradients of the `wanted` tensors need: each name in `given`, with the argument or output it is."""

    @abstractmethod
    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        """The gradients of at least the `wanted` tensors. `given` has the saved tensors and the results' gradients."""

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        """The first result's forward-mode derivative. `given` has the saved arguments and results, and the tangents."""
        raise NotImplementedError

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        return _ForwardModeNode.apply(self, *arguments)  # type: ignore[no-untyped-call]

    def saver(self, sources: Sequence[str]) -> Picker:
        """Returns the function that picks the tensors to save from the arguments and the outputs."""
        return picker(self._everything, sources)

    def _plan(self, needs: tuple[bool, ...]) -> _BackwardPlan:
        wanted = tuple(itertools.compress(self.names, needs[1:]))
        saved = self.saved_for_backward(wanted)
        plan = self._plans[needs] = _BackwardPlan(
            wanted,
            self.saver(list(saved.values())) if saved else None,
            any(source not in self.names for source in saved.values()),
            (*saved, *[f"d{name}" for name in self.results]),
            (None, *[f"d{name}" if name in wanted else None for name in (*self.names, *self.scalars)]),
        )
        return plan

    def _mark(self, ctx: Any, arguments: Sequence[Any], outputs: Tensors) -> None:
        if self._in_place:
            ctx.mark_dirty(arguments[0])
        if len(self.results) > 1:
            results = zip(self.results, self._results(outputs), strict=True)
            ctx.mark_non_differentiable(*[result for name, result in results if name in self.constants])


def by_formula(problem: OpProblem, given: Given) -> Mapping[str, Tensor]:
    """The problem's outputs, computed by PyTorch operators that autograd records."""
    solver = next(solver for solver in solvers_for(problem) if isinstance(solver, Composition))
    return solver.differentiably(problem, {name: item for name, item in given.items() if item is not None})


def _bind(problem: OpProblem, given: Given, settings: Options) -> tuple[Run, bool]:
    problem = replace(problem, deterministic=wants_determinism())
    return bind(problem, [given[name] for name in problem.named_inputs], settings)


class Operation(Differentiable, node="SolventOperation"):
    """The forward pass of an `OpProblem`, on tensors like `tensors`.

    Its first derivatives are a backward problem. Higher ones, and forward mode, follow the primitive's formula.
    """

    def __init__(
        self,
        problem: OpProblem,
        tensors: Given,
        settings: Options,
        scalars: Sequence[str] | None = None,
        results: Sequence[str] = ("y",),
    ) -> None:
        self.problem, self.settings = problem, settings
        run, cacheable = _bind(problem, tensors, settings)

        def in_place(inputs: Sequence[Any]) -> Tensors:
            run(inputs)
            return inputs[:1]

        super().__init__(
            in_place if problem.updated else run,
            cacheable,
            names=tuple(tensors),
            scalars=tuple(problem.scalars if scalars is None else scalars),
            inputs=(*problem.named_inputs, *problem.scalars),
            outputs=results if problem.updated else tuple(problem.named_outputs),
            results=results,
            in_place=bool(problem.updated),
        )

    @classmethod
    def replay(cls, problem: OpProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
        """The differentiable outputs of a problem of either direction, for `custom_ops.define`."""
        names, results = tuple(problem.named_inputs), tuple(problem.named_outputs)
        if problem.direction == FORWARD:
            found = cls(problem, dict(zip(names, inputs, strict=False)), settings, results=results)(*inputs)
            return found if len(results) > 1 else (found,)
        gradients = by_formula(problem, dict(zip((*names, *problem.scalars), inputs, strict=True)))
        return [gradients[name] for name in results]

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return self.problem.saved_for_backward

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        tensors = tuple(given.values())
        arguments = tuple(given), wanted, is_differentiating(*tensors)
        return dispatch(self._resolve_backward, tensors, arguments, self.settings, *scalars)  # type: ignore[no-any-return]

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        found = by_formula(self.problem, dict(zip((*self.names, *self.scalars), arguments, strict=True)))
        return operator.itemgetter(*self.results)(found)

    def backward_problem(self, given: Given, wanted: tuple[str, ...]) -> OpProblem:
        return self.problem.backward(wanted)

    def _resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        names, wanted, is_recorded = arguments
        given = dict(zip(names, tensors, strict=True))
        problem = self.backward_problem(given, wanted)
        # Hooks on saved tensors may have changed their layouts.
        free = [name for name in given if name in (*problem.given_specs, "dy")]
        specs: dict[str, Any] = {name: None if given[name] is None else TensorSpec.of(given[name]) for name in free}
        problem, names = replace(problem, **specs), (*names, *self.scalars)
        if is_recorded:
            return lambda *items: by_formula(problem, dict(zip(names, items, strict=True))), True
        run, cacheable = _bind(problem, given, settings)
        inputs, outputs = picker(names, (*problem.named_inputs, *problem.scalars)), tuple(problem.named_outputs)
        return lambda *items: dict(zip(outputs, run(inputs(items)), strict=True)), cacheable


class ByGradMode:
    """Chooses between two operations, for a problem that saves more if it will be differentiated.

    Each is made when a call first needs it.
    """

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
