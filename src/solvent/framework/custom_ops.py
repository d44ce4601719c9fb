"""The operators in `torch.ops.solvent`, which tracers record where an eager call would launch kernels.

A traced call takes the path of an eager one, through the same checks and autograd functions, to the same problems. Only
their sizes may be symbolic. So one kind of operator serves all: it is given a problem, and runs it.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt
from torch._compile import _disable_dynamo

from solvent.activations.spec import Activation
from solvent.core.calls import REPLAYING
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors
from solvent.framework.dispatch import RECORDERS, dispatch, runner
from solvent.framework.vendor_solver import as_specified, copy_as

Replay = Callable[[Any, Sequence[Any], Options], Tensors]
"""Given a problem, its inputs and the settings, computes the outputs by the primitive's differentiable functions."""

_LIBRARY = torch.library.Library("solvent", "DEF")
_CLASSES: dict[str, type] = {"TensorSpec": TensorSpec, "Activation": Activation}
_ARGUMENTS = "float[] scalars, str problem, SymInt[] sizes, str options"


def define(name: str, replay: Replay, *classes: type, updating: int = 0) -> None:
    """Gives a primitive its operator.

    Args:
        replay: It serves autograd when a recorded graph, such as an exported one, is differentiated.
        classes: The problem's class, and any other that its fields hold.
        updating: How many outputs those problems have that update their last tensors. They get a second operator,
            as PyTorch lets none that writes to an input return a list.
    """
    _CLASSES.update({each.__name__: each for each in classes})
    plain = _register(f"{name}(Tensor[] tensors, {_ARGUMENTS}) -> Tensor[]", replay)
    returns = ", ".join(["Tensor"] * updating)
    schema = f"{name}_update(Tensor[] tensors, Tensor(a!)[] updated, {_ARGUMENTS}) -> ({returns})"
    update = _register(schema, replay) if updating else None

    def recorder(problem: Problem, settings: Options) -> Callable[[Any], Tensors]:
        arguments, count = (*_encode(problem), json.dumps(settings._asdict())), len(problem.inputs)

        def record(inputs: Sequence[Any]) -> Any:
            tensors, scalars = list(inputs[:count]), list(inputs[count:])
            if update and problem.updated:
                return update(tensors[: problem.updated[0]], tensors[problem.updated[0] :], scalars, *arguments)
            return plain(tensors, scalars, *arguments)

        return record

    RECORDERS[name] = recorder


def _register(schema: str, replay: Replay) -> Callable[..., Any]:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator: Callable[..., Any] = getattr(torch.ops.solvent, name).default

    @_disable_dynamo
    def compute(*arguments: Any) -> Any:
        *lists, scalars, text, sizes, options = arguments
        tensors = [tensor for each in lists for tensor in each]
        return tuple(dispatch(_resolve, tensors, (text, *sizes), _settings(options), *scalars))

    def differentiate(*arguments: Any) -> Any:
        *lists, scalars, text, sizes, options = arguments
        is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*lists)
        token = REPLAYING.set(is_recorded)
        try:
            if is_recorded:
                inputs = [item for each in (*lists, scalars) for item in each]
                return tuple(replay(_decode(json.loads(text)["problem"], sizes), inputs, _settings(options)))
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)
        finally:
            REPLAYING.reset(token)

    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiate, "Autograd")
    _LIBRARY.impl(name, _empty_outputs, "Meta")
    return operator


def _empty_outputs(tensors: Tensors, *arguments: Any) -> Any:
    *_, text, sizes, _ = arguments
    layouts = _decode(json.loads(text)["outputs"], sizes)
    return tuple(tensors[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts)


def _resolve(tensors: Tensors, arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Tensors], bool]:
    """Real tensors may differ from the traced ones in alignment and strides, but the outputs must be as promised."""
    text, *sizes = arguments
    traced: Any = _decode(json.loads(text)["problem"], sizes)
    specs, promised = traced.inputs, traced.outputs
    check_tensors({f"tensor {i}": tensor for i, tensor in enumerate(tensors)})
    given = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    if given != (expected := [(spec.shape, spec.dtype) for spec in specs]):
        raise UsageError(f"the graph recorded '{traced}', which takes the tensors {expected}, not {given}")
    actual = {id(spec): TensorSpec.of(tensor) for spec, tensor in zip(specs, tensors, strict=True)}
    fields = {each.name: id(getattr(traced, each.name)) for each in dataclasses.fields(traced)}
    problem = dataclasses.replace(traced, **{name: actual[key] for name, key in fields.items() if key in actual})
    run, cacheable = runner(problem, tensors[0].device, settings)
    # Parameters and statistics have one layout only.
    misfits = {i: spec for i, spec in enumerate(problem.inputs) if TensorSpec.of(tensors[i]) != spec}
    if not misfits and problem.outputs == promised:
        return lambda *inputs: run(inputs), cacheable

    def conformed(*inputs: Any) -> Tensors:
        copies = [copy_as(item, misfits[i]) if i in misfits else item for i, item in enumerate(inputs)]
        outputs = run(copies)
        for i in misfits.keys() & problem.updated:
            inputs[i].copy_(copies[i])
        return list(map(as_specified, outputs, promised))

    return conformed, cacheable


def _encode(problem: Problem) -> tuple[str, list[SymInt]]:
    """The problem and its outputs' layouts as JSON, and the symbolic sizes that it refers to."""
    places: dict[Any, int] = {}
    sizes: list[SymInt] = []

    def plain(value: Any) -> Any:
        if isinstance(value, SymInt):
            if (place := places.setdefault(value.node.expr, len(sizes))) == len(sizes):
                sizes.append(value)
            return {"size": place}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        defaults = {each.name: each.default for each in dataclasses.fields(value)}
        given = {name: named(item) for name, item in fields.items() if item is not defaults[name]}
        return {type(value).__name__: given}

    def named(value: Any) -> Any:
        """JSON would write a named tuple as a plain list."""
        return {type(value).__name__: value._asdict()} if hasattr(value, "_asdict") else value

    outputs = [(spec.shape, spec.strides, spec.dtype) for spec in problem.outputs]
    return json.dumps({"problem": problem, "outputs": outputs}, default=plain, separators=(",", ":")), sizes


def _decode(value: Any, sizes: Sequence[Any]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, sizes) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("size", "dtype"):
        return sizes[content] if kind == "size" else getattr(torch, content)
    return _CLASSES[kind](**{name: _decode(item, sizes) for name, item in content.items()})


@functools.lru_cache(64)
def _settings(text: str) -> Options:
    stored = json.loads(text)
    if isinstance(stored, list):  # release 0.1 stored them by position, with two items that were no settings
        names = "find_mode", "workspace_limit", "switches", "find_enforce", "check_numerics", "log_calls"
        stored = dict(zip(names, stored, strict=False))
    return Options.from_json(stored)
