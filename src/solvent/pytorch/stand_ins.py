"""What traced code gets in place of the user's objects. Each passes its reads to the tracer, and refuses writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from solvent.pytorch.graph import Variable
from solvent.pytorch.recording import Read, Untraceable, Value


def _changes(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("changes an attribute, a list or a dictionary that outlives it")


class List(Read, list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _changes
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _changes


class Dict(Read, dict[Any, Any]):
    _real_type: type
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _changes


class Object(Read):
    """Stands for anything but a tensor, a constant or a container."""

    def __init__(self, tracer: Any, real: Any, variable: str) -> None:
        object.__setattr__(self, "_state", (tracer, real, variable))

    def __getattribute__(self, name: str) -> Any:
        tracer, _, variable = state(self)
        return Variable(variable, is_data=False) if name == "_variable" else tracer.attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return state(self)[0].call(self, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(state(self)[1])
        if hasattr(kind, "__bool__"):
            return _special("__bool__")(self)  # type: ignore[no-any-return]
        return not hasattr(kind, "__len__") or bool(_special("__len__")(self))

    __setattr__ = __delattr__ = _changes


def state(stand_in: Any) -> tuple[Any, Any, str]:
    return object.__getattribute__(stand_in, "_state")  # type: ignore[no-any-return]


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args: state(self)[0].method(self, name, type(state(self)[1]).__mro__)(*args)


for _name in ("__iter__", "__len__", "__getitem__", "__contains__", "__eq__", "__ne__", "__hash__", "__repr__"):
    setattr(Object, _name, _special(_name))


class Super:
    def __init__(self, tracer: Any, stand_in: Any, classes: tuple[type, ...]) -> None:
        self._state = tracer, stand_in, classes

    def __getattribute__(self, name: str) -> Any:
        tracer, stand_in, classes = object.__getattribute__(self, "_state")
        return tracer.method(stand_in, name, classes)


class Globals(dict[str, Any]):
    """Python asks a subclass of dict for each global name."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def _real(item: Any) -> Any:
    """Or something of its type."""
    if type(item) is Dict:
        return item._real_type()
    return tuple(map(_real, item)) if type(item) is tuple else state(item)[1] if type(item) is Object else item


def is_instance(item: Any, classes: Any) -> bool:
    if type(item) is not Value:
        return isinstance(_real(item), _real(classes))
    wanted = tuple(_flat(_real(classes)))
    if not isinstance(item._node, Variable) or any(issubclass(kind, nn.Parameter) for kind in wanted):
        raise Untraceable("asks for the type of a result")
    return issubclass(torch.Tensor, wanted)


def _flat(classes: Any) -> Iterator[type]:
    for each in classes if type(classes) is tuple else [classes]:
        yield from _flat(each) if type(each) is tuple else [each]


def has_attribute(item: Any, name: str) -> bool:
    if type(item) is Value:
        raise Untraceable("asks for the type of a result")
    return hasattr(item, name)
