"""Traces a module's forward pass without running any of it on real objects.

The code gets stand-ins for its arguments, for `self` and for its global variables. So a trace has no side effects, and
everything that it read is known: each read becomes a check, which the program makes before it starts. Code that
wants more than that, such as a write, a random number or a tensor's value, ends the trace.
"""

from __future__ import annotations

import builtins
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from solvent.pytorch import purity
from solvent.pytorch.graph import Variable, leaves
from solvent.pytorch.recording import RANK, Recording, Untraceable, Value, encoded, is_constant, same
from solvent.pytorch.stand_ins import Dict, Globals, List, Object, Super, has_attribute, is_instance, state

PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_STORES = ("_parameters", "_buffers", "_modules")
_INPUT_CHECKS = ("_check_input_dim", "_check_non_zero_input_channels")
_FALSE_IN_A_PROGRAM = ("is_scripting", "is_tracing", "is_compiling", "_log_api_usage_once")
_ABSENT = object()


class Tracer:
    """`is_own_forward` tells an instance's `forward` that stands for its class's.

    `substitutes` replace functions of PyTorch's, and calls of `operators` are recorded like PyTorch's own.
    """

    def __init__(
        self, is_own_forward: Callable[[Any], bool], substitutes: Mapping[Any, Any], operators: tuple[Any, ...]
    ) -> None:
        self.recording = Recording()
        self.tensors: dict[Variable, torch.Tensor] = {}
        self.counters: set[Variable] = set()
        self._is_own_forward, self._substitutes, self._operators = is_own_forward, substitutes, operators
        self._constant, self._require = self.recording.source.constant, self.recording.require
        self._seen: dict[int, tuple[Any, str, Any]] = {}
        self._paths: dict[int, str] = {}

    def trace(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, as nodes hold it. The program's parameters are `module`, `args` and `kwargs`."""
        self._paths = {id(each): path for path, each in module.named_modules()}
        try:
            forward = self.method(self._stand_in(module, "module"), "forward", type(module).__mro__)
            result = encoded(forward(*self._stand_in(args, "args"), **self._stand_in(kwargs, "kwargs")))
        finally:  # stand-ins are in cycles, which must not keep the model's memory
            while self._seen:
                if type(stand_in := self._seen.popitem()[1][2]) is Object:
                    object.__delattr__(stand_in, "_state")
        if self.recording.unused_texts:
            raise Untraceable("depends on a tensor's values or sizes")
        return result

    def _stand_in(self, real: Any, expression: str) -> Any:
        variable, constant = self.recording.read(expression), self._constant
        if is_constant(real):
            self._require(f"{variable} is {constant(real)} or {constant(same)}({variable}, {constant(real)})")
            return real
        if id(real) in self._seen:
            _, first, stand_in = self._seen[id(real)]
            if first != variable:
                self._require(f"{variable} is {first}")
            return stand_in
        stand_in = self._new_stand_in(real, variable)
        self._seen[id(real)] = real, variable, stand_in
        return stand_in

    def _new_stand_in(self, real: Any, variable: str) -> Any:
        constant, kind = self._constant, type(real)
        if kind in PLAIN_TENSORS:
            self._require(f"type({variable}) in {constant(PLAIN_TENSORS)}")
            self.tensors[Variable(variable)] = real
            return Value(self.recording, Variable(variable))
        if isinstance(real, type | ModuleType | type(len)):  # not a function, which may be made anew for each call
            self._require(f"{variable} is {constant(real)}")
            return Object(self, real, variable)
        self._require(f"type({variable}) is {constant(kind)}")
        if isinstance(real, torch.Tensor):
            raise Untraceable(f"uses a {kind.__name__}")
        container: Any
        if kind in (tuple, list):
            self._require(f"len({variable}) == {len(real)}")
            items = [self._stand_in(item, f"{variable}[{i}]") for i, item in enumerate(real)]
            if kind is tuple:
                return tuple(items)
            container = List(items)
        elif kind in (dict, OrderedDict) and is_constant(tuple(real)):
            self._require(f"tuple({variable}) == {constant(tuple(real))}")
            container = Dict({key: self._stand_in(item, f"{variable}[{constant(key)}]") for key, item in real.items()})
            container._real_type = kind
        else:
            return Object(self, real, variable)
        container._variable = Variable(variable)
        return container

    def attribute(self, stand_in: Any, name: str) -> Any:
        _, real, variable = state(stand_in)
        kind, key = type(real), self._constant(name)
        if isinstance(real, type | ModuleType | FunctionType) or name == "__class__":
            if (found := getattr(real, name, _ABSENT)) is not _ABSENT:
                return self._stand_in(found, f"getattr({variable}, {key})")
            self._require(f"not hasattr({variable}, {key})")
            raise AttributeError(name)
        try:
            return self.method(stand_in, "__getattribute__", kind.__mro__)(name)
        except AttributeError:
            if not hasattr(kind, "__getattr__"):
                raise
        return self.method(stand_in, "__getattr__", kind.__mro__)(name)

    def _plain_attribute(self, stand_in: Any, name: str) -> Any:
        """As `object.__getattribute__`."""
        _, real, variable = state(stand_in)
        if not hasattr(real, "__dict__"):
            raise Untraceable(f"reads {name} of a {type(real).__name__}")
        own, attributes, key = vars(real), self.recording.read(f"{variable}.__dict__"), self._constant(name)
        if name == "__dict__":
            return self._stand_in(own, attributes)
        in_class = _in_classes(name, type(real).__mro__)[1]
        if name in own and not hasattr(in_class, "__set__"):
            if not self._is_own_forward(own[name]):
                return self._stand_in(own[name], f"{attributes}[{key}]")
            self._require(f"type({attributes}[{key}]) is {self._constant(type(own[name]))}")
        elif not any(name in own.get(store, ()) for store in _MODULE_STORES):
            self._require(f"{key} not in {attributes}")
        if in_class is _ABSENT:
            raise AttributeError(name)
        return self.method(stand_in, name, type(real).__mro__)

    def _module_attribute(self, stand_in: Any, name: str) -> Any:
        """As `nn.Module.__getattr__`, with fewer checks than a trace of it would make."""
        _, real, variable = state(stand_in)
        attributes, key = self.recording.read(f"{variable}.__dict__"), self._constant(name)
        for store in (store for store in _MODULE_STORES if name in vars(real)[store]):
            found = self._stand_in(vars(real)[store][name], f"{attributes}[{store!r}][{key}]")
            if name == "num_batches_tracked" and type(found) is Value:
                self.counters.add(encoded(found))
            return found
        self._require(f"not hasattr({variable}, {key})")
        raise AttributeError(name)

    def method(self, stand_in: Any, name: str, classes: tuple[type, ...]) -> Any:
        """What the first of these classes that has the name gives the object."""
        (owner, found), constant = _in_classes(name, classes), self._constant
        if found is _ABSENT:
            raise Untraceable(f"needs {name} of a {type(state(stand_in)[1]).__name__}")
        self._require(f"getattr({constant(classes[0])}, {constant(name)}, None) is {constant(_on(classes[0], name))}")
        expression = f"{constant(owner)}.__dict__[{constant(name)}]"
        if found is object.__getattribute__ or found is nn.Module.__getattr__:
            return MethodType(self._plain_attribute if owner is object else self._module_attribute, stand_in)
        if found is object.__hash__ or found is object.__eq__:  # each object has one stand-in
            return found.__get__(stand_in)
        if isinstance(found, property):
            return self._stand_in(found.fget, f"{expression}.fget")(stand_in)
        if isinstance(found, staticmethod):
            return self._stand_in(found.__func__, f"{expression}.__func__")
        if isinstance(found, FunctionType):
            return MethodType(self._stand_in(found, expression), stand_in)
        if hasattr(found, "__get__"):
            raise Untraceable(f"needs {name} of a {type(state(stand_in)[1]).__name__}")
        return self._stand_in(found, expression)

    def call(self, stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, real, variable = state(stand_in)
        if isinstance(real, MethodType):
            function = self._stand_in(real.__func__, f"{variable}.__func__")
            return function(self._stand_in(real.__self__, f"{variable}.__self__"), *args, **kwargs)
        if not isinstance(real, type | FunctionType | type(len)):
            return self.method(stand_in, "__call__", type(real).__mro__)(*args, **kwargs)
        if known := self._known(real, args, kwargs):
            self._require(f"{variable} is {self._constant(real)}")
            return known(*args, **kwargs)
        if not isinstance(real, FunctionType):
            raise Untraceable(f"calls {real.__name__}")
        return self._enclosed(real, variable)(*args, **kwargs)

    def _known(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        """What to call for a function whose own code is not traced."""
        name, is_pytorchs = function.__name__, str(function.__module__).startswith("torch")
        if function is nn.Module.__call__:
            return self._call_module
        if is_pytorchs and name in _FALSE_IN_A_PROGRAM:
            return lambda *_: False
        if purity.is_idle(function, args):
            return lambda x, *_, **__: x
        if function in self._substitutes:
            return self._enclosed(self._substitutes[function], self._constant(self._substitutes[function]))
        if function in self._operators or (is_pytorchs and name in _INPUT_CHECKS):
            return functools.partial(self.recording.trusted_call, function)
        if function is torch._assert:
            self.recording.unused_texts -= sum(text.count(RANK) for text in args if type(text) is str)
        is_conversion = function in (float, int, len) and args and type(args[0]) is Value
        if is_conversion or self._is_operator(function, args, kwargs):
            return functools.partial(self.recording.call, function)
        return function if purity.is_pure(function) else None

    def _is_operator(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return purity.is_operator(real, True) and purity.is_operator(real, any(leaves(encoded((args, kwargs)))))

    def _call_module(self, stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, module, variable = state(stand_in)
        outer, layer = self.recording.layer, self._paths.get(id(module), self.recording.layer)
        everywhere = [f"_global{name}" for name in _HOOKS]
        for real, expression, names in (
            (module_globals, self._constant(module_globals), everywhere),
            (module, variable, (*_HOOKS, "_compiled_call_impl")),
        ):
            condition = " or ".join(f"{expression}.{name}" for name in names)
            if any(getattr(real, name) for name in names):
                self._require(condition)
                raise Untraceable(f"calls {layer or type(module).__name__}, which has hooks or is compiled")
            self._require(f"not ({condition})")
        self.recording.layer = layer
        result = self.attribute(stand_in, "forward")(*args, **kwargs)
        self.recording.layer = outer
        return result

    def _enclosed(self, function: FunctionType, variable: str) -> FunctionType:
        """The same code, with stand-ins for all that it can reach."""
        if reason := purity.why_impure(function.__code__):
            raise Untraceable(reason)
        self._require(f"{variable}.__code__ is {self._constant(function.__code__)}")
        cells = tuple(
            CellType(self._stand_in(cell.cell_contents, f"{variable}.__closure__[{i}].cell_contents"))
            for i, cell in enumerate(function.__closure__ or ())
        )
        names = Globals(lambda name: self._global(function, variable, name))
        defaults = self._stand_in(function.__defaults__, f"{variable}.__defaults__")
        copy = FunctionType(function.__code__, names, function.__name__, defaults, cells)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = dict(self._stand_in(function.__kwdefaults__, f"{variable}.__kwdefaults__"))
        return copy

    def _global(self, function: FunctionType, variable: str, name: str) -> Any:
        key = self._constant(name)
        if name in function.__globals__:
            return self._stand_in(function.__globals__[name], f"{variable}.__globals__[{key}]")
        self._require(f"{key} not in {variable}.__globals__")
        own = {"isinstance": is_instance, "super": self._super, "getattr": getattr, "hasattr": has_attribute}
        return own.get(name) or self._stand_in(getattr(builtins, name), f"getattr({self._constant(builtins)}, {key})")

    def _super(self, *given: Any) -> Super:
        frame = sys._getframe(1)
        start, stand_in = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        classes = type(state(stand_in)[1]).__mro__
        return Super(self, stand_in, classes[classes.index(state(start)[1]) + 1 :])


def _in_classes(name: str, classes: tuple[type, ...]) -> tuple[type | None, Any]:
    return next(((each, vars(each)[name]) for each in classes if name in vars(each)), (None, _ABSENT))


def _on(kind: type, name: str) -> Any:
    """What a class gives for the name. If that is a new object each time, no check could hold."""
    if (found := getattr(kind, name, None)) is not getattr(kind, name, None):
        raise Untraceable(f"calls {kind.__name__}.{name}")
    return found
