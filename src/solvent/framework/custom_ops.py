"""The operators in `torch.ops.solvent`, which tracers record where an eager call would launch kernels.

A traced call takes the path of an eager one, through the same checks and autograd functions, to the same problems. Only
their sizes may be symbolic. So one kind of operator serves all: it is given a problem, as `payload` writes it, and
runs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from solvent.core.calls import REPLAYING
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import payload
from solvent.framework.arguments import check_tensors
from solvent.framework.binding import bind
from solvent.framework.dispatch import RECORDERS, Run, dispatch
from solvent.framework.vendor_solver import as_specified
from solvent.runtime.launch import picker
from solvent.runtime.torch_internals import any_requires_grad, disable_dynamo, dispatch_below_autograd

Replay = Callable[[Any, Sequence[Any], Options], Tensors]
"""Given a problem, its inputs and the settings, computes the outputs by the primitive's differentiable functions."""

_LIBRARY = torch.library.Library("solvent", "DEF")
_ARGUMENTS = "float[] scalars, str problem, SymInt[] sizes, str options"


def define(name: str, replay: Replay | None, *classes: type[Problem], max_updating_outputs: int | None = None) -> None:
    """Gives a primitive its operators.

    Args:
        replay: What autograd runs when a recorded graph, such as an exported one, is differentiated. None for a
            primitive without derivatives.
        classes: The primitive's problem classes.
        max_updating_outputs: If some problems change inputs in place, the most outputs that one of them has. Those
            problems get a second operator, because PyTorch lets none that writes to an input return a list.
    """
    by_direction = {direction: each for each in classes for direction in each.directions}
    plain = _CustomOp(name, by_direction, replay, None)
    updating = None if max_updating_outputs is None else _CustomOp(name, by_direction, replay, max_updating_outputs)

    def recorder(problem: Problem, settings: Options) -> Run:
        chosen = updating if problem.updated else plain
        assert chosen, f"{name} must declare max_updating_outputs"
        return chosen.recorder(problem, settings)

    RECORDERS[name] = recorder


class _CustomOp:
    """One operator and its kernels. With a number of `returns`, it takes the inputs that change as a second list."""

    def __init__(
        self, name: str, classes: Mapping[str, type[Problem]], replay: Replay | None, returns: int | None
    ) -> None:
        self._classes, self._replay, self._returns = classes, replay, returns
        schema = f"{name}(Tensor[] tensors, {_ARGUMENTS}) -> Tensor[]"
        if returns is not None:
            results = ", ".join(["Tensor"] * returns)
            schema = f"{name}_update(Tensor[] tensors, Tensor(a!)[] updated, {_ARGUMENTS}) -> ({results})"
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self._operator: Callable[..., Any] = getattr(torch.ops.solvent, name).default
        _LIBRARY.impl(name, self._compute, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._differentiate, "Autograd")
        _LIBRARY.impl(name, self._empty_outputs, "Meta")

    def recorder(self, problem: Problem, settings: Options) -> Run:
        """Returns what runs the problem's inputs through the operator."""
        stored = *payload.encode_problem(problem), payload.encode_options(settings)
        count, outputs = len(problem.inputs), len(problem.outputs)
        groups = [_unchanged(problem)] if self._returns is None else [_unchanged(problem), problem.updated]

        def record(inputs: Sequence[Any]) -> Any:
            found = self._operator(*[[inputs[i] for i in group] for group in groups], list(inputs[count:]), *stored)
            return [found][:outputs] if self._returns in (0, 1) else found[:outputs]

        return record

    @disable_dynamo
    def _compute(self, *arguments: Any) -> Any:
        *lists, scalars, text, sizes, options = arguments
        tensors = [tensor for each in lists for tensor in each]
        outputs = dispatch(self._resolve, tensors, (text, *sizes), payload.decode_options(options), *scalars)
        return self._returned(outputs, tensors[0])

    def _differentiate(self, *arguments: Any) -> Any:
        *lists, scalars, text, sizes, options = arguments
        is_recorded = torch.is_grad_enabled() and any_requires_grad(*lists)
        token = REPLAYING.set(is_recorded)
        try:
            if not is_recorded:
                with dispatch_below_autograd():
                    return self._operator(*arguments)
            problem = payload.decode_problem(text, sizes, self._classes)
            if not self._replay:
                raise UsageError(f"{problem.primitive} has no derivative; run it under torch.no_grad()")
            inputs = _in_problem_order(problem)([item for each in (*lists, scalars) for item in each])
            return self._returned(self._replay(problem, inputs, payload.decode_options(options)), inputs[0])
        finally:
            REPLAYING.reset(token)

    def _empty_outputs(self, *arguments: Any) -> Any:
        *lists, _, text, sizes, _ = arguments
        like, layouts = next(tensor for each in lists for tensor in each), payload.decode_outputs(text, sizes)
        outputs = [like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
        return self._returned(outputs, like)

    def _returned(self, outputs: Tensors, like: torch.Tensor) -> Any:
        """The outputs as the schema returns them. Empty tensors make up a fixed number."""
        if self._returns in (0, 1):
            return None if not self._returns else outputs[0] if outputs else like.new_empty(0)
        return *outputs, *[like.new_empty(0) for _ in range(len(outputs), self._returns or 0)]

    def _resolve(
        self, tensors: Tensors, arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Tensors], bool]:
        """Real tensors may differ from traced ones in alignment and strides, but the outputs must be as promised."""
        text, *sizes = arguments
        traced = payload.decode_problem(text, sizes, self._classes)
        check_tensors({f"tensor {i}": tensor for i, tensor in enumerate(tensors)})
        given = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        specs = [traced.inputs[i] for i in (*_unchanged(traced), *traced.updated)]
        if given != (expected := [(spec.shape, spec.dtype) for spec in specs]):
            raise UsageError(f"the graph recorded '{traced}', which takes the tensors {expected}, not {given}")
        problem = _with_specs(traced, {id(spec): TensorSpec.of(t) for spec, t in zip(specs, tensors, strict=True)})
        ordered, promised = _in_problem_order(traced), traced.outputs
        run, cacheable = bind(problem, ordered((*tensors, *problem.scalars.values())), settings)
        if problem.outputs == promised:
            return lambda *inputs: run(ordered(inputs)), cacheable
        return lambda *inputs: list(map(as_specified, run(ordered(inputs)), promised)), cacheable


def _unchanged(problem: Problem) -> list[int]:
    """The positions of the inputs that a call only reads."""
    return sorted(set(range(len(problem.inputs))) - set(problem.updated))


def _in_problem_order(problem: Problem) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Returns what reorders an operator's tensors, of which the updated ones come last, and scalars for an invoker."""
    count = len(problem.inputs)
    positions = *_unchanged(problem), *problem.updated, *range(count, count + len(problem.scalars))
    return picker(sorted(range(len(positions)), key=positions.__getitem__))


def _with_specs(value: Any, actual: Mapping[int, TensorSpec]) -> Any:
    """A problem, or a field of one, with the specs replaced whose `id` is in `actual`. Equal specs may now differ."""
    if dataclasses.is_dataclass(value) and not isinstance(value, TensorSpec):
        names = [each.name for each in dataclasses.fields(value) if each.init]
        return dataclasses.replace(value, **{name: _with_specs(getattr(value, name), actual) for name in names})  # type: ignore[type-var]
    return tuple(_with_specs(item, actual) for item in value) if type(value) is tuple else actual.get(id(value), value)
