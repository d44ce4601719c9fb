"""Traces a module's forward pass without running any of it on real objects.

The code gets stand-ins for its arguments, for `self` and for its global variables. So a trace has no side effects, and
everything that it read is known: each read becomes a check, which the program makes before it starts. Code that
wants more than that, such as a write, a random number or a tensor's value, ends the trace.
"""

from __future__ import annotations

import builtins
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from solvent.pytorch import purity
from solvent.pytorch.graph import Variable, leaves
from solvent.pytorch.recording import RANK, Read, Recording, Untraceable, Value, encoded, is_constant, same

PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_STORES = ("_parameters", "_buffers", "_modules")
_INPUT_CHECKS = ("_check_input_dim", "_check_non_zero_input_channels")
_FALSE_IN_A_PROGRAM = ("is_scripting", "is_tracing", "is_compiling", "_log_api_usage_once")
_ABSENT = object()


def _changes(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("changes an attribute, a list or a dictionary that outlives it")


class _List(Read, list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _changes
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _changes


class _Dict(Read, dict[Any, Any]):
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _changes


class _Object(Read):
    """Stands for anything but a tensor, a constant or a container."""

    def __init__(self, tracer: Tracer, real: Any, variable: str) -> None:
        object.__setattr__(self, "_state", (tracer, real, variable))

    def __getattribute__(self, name: str) -> Any:
        tracer, _, variable = _state(self)
        return Variable(variable) if name == "_variable" else tracer.attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _state(self)[0].call(self, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(_state(self)[1])
        if hasattr(kind, "__bool__"):
            return _special("__bool__")(self)  # type: ignore[no-any-return]
        return not hasattr(kind, "__len__") or bool(_special("__len__")(self))

    __setattr__ = __delattr__ = _changes


def _state(stand_in: Any) -> tuple[Tracer, Any, str]:
    return object.__getattribute__(stand_in, "_state")  # type: ignore[no-any-return]


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args: _state(self)[0].method(self, name, type(_state(self)[1]).__mro__)(*args)


for _name in ("__iter__", "__len__", "__getitem__", "__contains__", "__eq__", "__ne__", "__hash__", "__repr__"):
    setattr(_Object, _name, _special(_name))


class _Super:
    def __init__(self, tracer: Tracer, stand_in: Any, classes: tuple[type, ...]) -> None:
        self._state = tracer, stand_in, classes

    def __getattribute__(self, name: str) -> Any:
        tracer, stand_in, classes = object.__getattribute__(self, "_state")
        return tracer.method(stand_in, name, classes)


class _Globals(dict[str, Any]):
    """Python asks a subclass of dict for each global name."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class Tracer:
    """`own_forward` is the type of an instance's `forward` that stands for its class's.

    `substitutes` replace functions of PyTorch's, and calls of `operators` are recorded like PyTorch's own.
    """

    def __init__(self, own_forward: type, substitutes: Mapping[Any, Any], operators: tuple[Any, ...]) -> None:
        self.recording = Recording()
        self.tensors: dict[Variable, torch.Tensor] = {}
        self.counters: set[Variable] = set()
        self._own_forward, self._substitutes, self._operators = own_forward, substitutes, operators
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
                if type(stand_in := self._seen.popitem()[1][2]) is _Object:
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
        if isinstance(real, type | ModuleType | FunctionType | type(len)):
            self._require(f"{variable} is {constant(real)}")
            return _Object(self, real, variable)
        self._require(f"type({variable}) is {constant(kind)}")
        if isinstance(real, torch.Tensor):
            raise Untraceable(f"uses a {kind.__name__}")
        container: Any
        if kind in (tuple, list):
            self._require(f"len({variable}) == {len(real)}")
            items = [self._stand_in(item, f"{variable}[{i}]") for i, item in enumerate(real)]
            if kind is tuple:
                return tuple(items)
            container = _List(items)
        elif kind in (dict, OrderedDict) and is_constant(tuple(real)):
            self._require(f"tuple({variable}) == {constant(tuple(real))}")
            container = _Dict({key: self._stand_in(item, f"{variable}[{constant(key)}]") for key, item in real.items()})
        else:
            return _Object(self, real, variable)
        container._variable = Variable(variable)
        return container

    def attribute(self, stand_in: Any, name: str) -> Any:
        _, real, variable = _state(stand_in)
        kind, key = type(real), self._constant(name)
        if isinstance(real, type | ModuleType | FunctionType) or name == "__class__":
            if (found := getattr(real, name, _ABSENT)) is not _ABSENT:
                return self._stand_in(found, f"getattr({variable}, {key})")
        else:
            lookups: Any = kind.__getattribute__, getattr(kind, "__getattr__", nn.Module.__getattr__)
            if lookups != (object.__getattribute__, nn.Module.__getattr__) or not hasattr(real, "__dict__"):
                raise Untraceable(f"reads {name} of a {kind.__name__}")
            own, attributes = vars(real), self.recording.read(f"{variable}.__dict__")
            in_class = _in_classes(name, kind.__mro__)[1]
            if name in own and not hasattr(in_class, "__set__"):
                if type(own[name]) is not self._own_forward:
                    return self._stand_in(own[name], f"{attributes}[{key}]")
                self._require(f"type({attributes}[{key}]) is {self._constant(self._own_forward)}")
            elif in_class is not _ABSENT:
                self._require(f"{key} not in {attributes}")
            if in_class is not _ABSENT:
                return self.method(stand_in, name, kind.__mro__)
            for store in _MODULE_STORES if isinstance(real, nn.Module) else ():
                if name in own[store]:
                    found = self._stand_in(own[store][name], f"{attributes}[{store!r}][{key}]")
                    if name == "num_batches_tracked" and type(found) is Value:
                        self.counters.add(encoded(found))
                    return found
        self._require(f"not hasattr({variable}, {key})")
        raise AttributeError(name)

    def method(self, stand_in: Any, name: str, classes: tuple[type, ...]) -> Any:
        """What the first of these classes that has the name gives the object."""
        (owner, found), constant = _in_classes(name, classes), self._constant
        if found is _ABSENT:
            raise Untraceable(f"needs {name} of a {type(_state(stand_in)[1]).__name__}")
        self._require(f"getattr({constant(classes[0])}, {constant(name)}, None) is {constant(_on(classes[0], name))}")
        expression = f"{constant(owner)}.__dict__[{constant(name)}]"
        if isinstance(found, property):
            return self._stand_in(found.fget, f"{expression}.fget")(stand_in)
        if isinstance(found, staticmethod):
            return self._stand_in(found.__func__, f"{expression}.__func__")
        if isinstance(found, FunctionType):
            return MethodType(self._stand_in(found, expression), stand_in)
        if hasattr(found, "__get__"):
            raise Untraceable(f"needs {name} of a {type(_state(stand_in)[1]).__name__}")
        return self._stand_in(found, expression)

    def call(self, stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, real, variable = _state(stand_in)
        name = getattr(real, "__name__", None) if not isinstance(real, nn.Module) else None
        if real is nn.Module.__call__:
            return self._call_module(args[0], args[1:], kwargs)
        if name in _FALSE_IN_A_PROGRAM and real.__module__.startswith("torch"):
            return False
        if any(real is each for each in (float, int, len)) and args and type(args[0]) is Value:
            return self.recording.call(real, *args, **kwargs)
        if purity.is_pure(real):
            return real(*args, **kwargs)
        if purity.is_idle(real, args):
            return args[0]
        is_input_check = name in _INPUT_CHECKS and real.__module__.startswith("torch.nn.")
        if is_input_check or any(real is each for each in self._operators) or self._is_operator(real, args, kwargs):
            if real is torch._assert:
                self.recording.unused_texts -= sum(text.count(RANK) for text in args if isinstance(text, str))
            return self.recording.call(real, *args, **kwargs)
        if isinstance(real, FunctionType):
            if real in self._substitutes:
                real = self._substitutes[real]
                variable = self._constant(real)
            return self._enclosed(real, variable)(*args, **kwargs)
        if isinstance(real, MethodType):
            function = self._stand_in(real.__func__, f"{variable}.__func__")
            return function(self._stand_in(real.__self__, f"{variable}.__self__"), *args, **kwargs)
        if name is not None or not isinstance(type(real).__call__, FunctionType):
            raise Untraceable(f"calls {name or type(real).__name__}")
        return self.method(stand_in, "__call__", type(real).__mro__)(*args, **kwargs)

    def _is_operator(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return purity.is_operator(real, True) and purity.is_operator(real, any(leaves(encoded((args, kwargs)))))

    def _call_module(self, stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, module, variable = _state(stand_in)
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
        names = _Globals(lambda name: self._global(function, variable, name))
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
        own = {"isinstance": _isinstance, "super": self._super, "getattr": getattr, "hasattr": _hasattr}
        return own.get(name) or self._stand_in(getattr(builtins, name), f"getattr({self._constant(builtins)}, {key})")

    def _super(self, *given: Any) -> _Super:
        frame = sys._getframe(1)
        start, stand_in = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        classes = type(_state(stand_in)[1]).__mro__
        return _Super(self, stand_in, classes[classes.index(_state(start)[1]) + 1 :])


def _in_classes(name: str, classes: tuple[type, ...]) -> tuple[type | None, Any]:
    return next(((each, vars(each)[name]) for each in classes if name in vars(each)), (None, _ABSENT))


def _on(kind: type, name: str) -> Any:
    """What a class gives for the name. If that is a new object each time, no check could hold."""
    if (found := getattr(kind, name, None)) is not getattr(kind, name, None):
        raise Untraceable(f"calls {kind.__name__}.{name}")
    return found


def _real(item: Any) -> Any:
    return tuple(map(_real, item)) if type(item) is tuple else _state(item)[1] if type(item) is _Object else item


def _isinstance(item: Any, classes: Any) -> bool:
    if type(item) is not Value:
        return isinstance(_real(item), _real(classes))
    wanted = tuple(_flat(_real(classes)))
    if not isinstance(item._node, Variable) or any(issubclass(kind, nn.Parameter) for kind in wanted):
        raise Untraceable("asks for the type of a result")
    return issubclass(torch.Tensor, wanted)


def _flat(classes: Any) -> Iterator[type]:
    for each in classes if type(classes) is tuple else [classes]:
        yield from _flat(each) if type(each) is tuple else [each]


def _hasattr(item: Any, name: str) -> bool:
    if type(item) is Value:
        raise Untraceable("asks for the type of a result")
    return hasattr(item, name)
