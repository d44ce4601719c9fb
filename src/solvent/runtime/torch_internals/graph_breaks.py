"""Ends a graph where Dynamo would trace something that then behaved otherwise than in eager mode."""

from __future__ import annotations

import abc
import itertools
import typing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from unittest import mock

from torch import nn
from torch._dynamo.exc import unimplemented
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builtin import BuiltinVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.tensor import TensorVariable

_create_proxy, _call_wrapped = OutputGraph.create_proxy, WrapperUserFunctionVariable.call_function
_call_builtin = BuiltinVariable.call_function
_SET_ATTRIBUTE = nn.Module.__setattr__.__code__
_CHECKS_BY_CLASS = [kind.__instancecheck__ for kind in (type, abc.ABCMeta, type(nn.Parameter))]
_UNGUARDED = "is_leaf", "grad_fn", "retains_grad", "output_nr", "_base"
"""The attributes that Dynamo does not guard: it would keep the first tensor's answer for all later tensors."""


@contextmanager
def breaking_where_eager_differs() -> Iterator[None]:
    attributes: dict[str, Any] = {f"method_attr_{name}": _unguarded for name in _UNGUARDED}
    with (
        mock.patch.object(OutputGraph, "create_proxy", _create_proxy_outside_try),
        mock.patch.object(WrapperUserFunctionVariable, "call_function", _call_unless_wrapper_matters),
        mock.patch.object(BuiltinVariable, "call_function", _call_unless_instance_matters),
        # Dynamo would draw from such a generator once, and keep the numbers.
        mock.patch.object(RandomVariable, "is_supported_random_obj", return_value=False),
        mock.patch.multiple(TensorVariable, create=True, **attributes),
    ):
        yield


def _break(reason: str) -> NoReturn:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _unguarded(*_: Any) -> NoReturn:
    _break("a tensor is asked how it was made")


def _create_proxy_outside_try(graph: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
    """An operator's error comes when the graph runs, where no `except` of the model's could catch it."""
    frame = graph.current_tx if kind.startswith("call_") else None
    while frame is not None:
        if _has_except(frame):
            _break("an operator is called inside try and except")
        if any(isinstance(each.cm_obj, suppress) for each in frame.active_generic_context_managers):
            _break("an operator is called inside contextlib.suppress")
        frame = frame.parent
    return _create_proxy(graph, kind, *args, **kwargs)


def _has_except(frame: Any) -> bool:
    """The handlers of `with` and `finally` raise again before they look at the exception or drop it."""
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        if entry.target.opname == "PUSH_EXC_INFO":
            names = (each.opname for each in itertools.islice(frame.instructions, frame.indexof[entry.target], None))
            if next(name for name in names if name in ("CHECK_EXC_MATCH", "POP_EXCEPT", "RERAISE")) != "RERAISE":
                return True
        entry = entry.target.exn_tab_entry
    return False


def _call_unless_wrapper_matters(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo looks through the user's own `torch.compile`, and through `functools.cache`."""
    wrapper, graph = variable.wrapper_obj, tracer.output.current_tracer.graph
    if hasattr(wrapper, "get_compiler_config"):
        _break("a function is compiled by torch.compile")
    before = len(graph.nodes)
    result = _call_wrapped(variable, tracer, args, kwargs)
    if hasattr(wrapper, "cache_info") and len(graph.nodes) > before:
        _break("a cached function makes a tensor")
    return result


def _call_unless_instance_matters(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo does not ask a class such as `torch.cuda.FloatTensor` or `Variable` whether a tensor belongs to it."""
    is_check = variable.fn is isinstance and len(args) == 2 and args[0].is_tensor() and args[1].is_python_constant()
    # A module that is given a buffer asks too, but also knows it by its name.
    if is_check and tracer.f_code is not _SET_ATTRIBUTE and _has_own_check(args[1].as_python_constant()):
        _break("isinstance is called with a class that has its own check")
    return _call_builtin(variable, tracer, args, kwargs)


def _has_own_check(kinds: Any) -> bool:
    if isinstance(kinds, type):
        return type(kinds).__instancecheck__ not in _CHECKS_BY_CLASS
    return any(map(_has_own_check, kinds if isinstance(kinds, tuple) else typing.get_args(kinds)))
