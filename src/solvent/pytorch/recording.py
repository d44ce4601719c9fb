"""What a trace writes down: the calls on tensors, and the checks that say when they may be replayed."""

from __future__ import annotations

import dis
import enum
import numbers
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from solvent.pytorch.graph import Node, Source, Variable

MISS = object()
"""What a program returns if one of its checks fails."""
_MOST_NODES = 50_000
_CONSTANTS = (
    *(type(None), type(...), numbers.Number, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size),
)
_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "T", "mT", "real", "imag", "values", "indices")
"""None of them can be None or a truth value, which `is` would tell from a `Value` without a trace."""
RANK = "<rank>"


class Untraceable(BaseException):
    """Its text continues "the forward pass ...". It is no `Exception`, so that no library code swallows it."""


def is_constant(item: Any) -> bool:
    return isinstance(item, _CONSTANTS) or (type(item) is tuple and all(map(is_constant, item)))


def same(a: Any, b: Any) -> bool:
    """Whether `a` is a constant that no code could tell from `b`."""
    if type(a) is not type(b):
        return False
    return len(a) == len(b) and all(map(same, a, b)) if type(a) is tuple else bool(a == b)


class Recording:
    def __init__(self) -> None:
        self.source = Source()
        self.nodes: list[Node] = []
        self.layer = ""
        self.unused_texts = 0
        """Ranks that went into a text which has not yet become an assertion's message."""
        self._variables: dict[str, str] = {}
        self._checks: set[str] = set()

    def read(self, expression: str) -> str:
        """A variable that holds the expression's value."""
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self.source.lines.append(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if condition not in self._checks:
            self._checks.add(condition)
            self.source.lines.append(f"if not ({condition}): return {self.source.constant(MISS)}")

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Value:
        value = self.trusted_call(target, *args, **kwargs)
        if any(isinstance(item, Variable) and not item.is_data for item in self.nodes[-1].inputs):
            raise Untraceable("gives PyTorch a function, a generator or another object")
        return value

    def trusted_call(self, target: Any, /, *args: Any, **kwargs: Any) -> Value:
        if len(self.nodes) == _MOST_NODES:
            raise Untraceable(f"makes more than {_MOST_NODES} calls")
        self.nodes.append(Node(target, encoded(args), encoded(kwargs), self.layer))
        return Value(self, self.nodes[-1])


class Read:
    """Stands for an object of the user's. The program has the object itself in `_variable`."""

    _variable: Variable


def encoded(item: Any) -> Any:
    """The item as a node holds it."""
    if isinstance(item, Value):
        return item._node
    if Read in type(item).__mro__:  # not `isinstance`, which asks the object
        return item._variable
    if type(item) in (tuple, list):
        return type(item)(map(encoded, item))
    if type(item) in (dict, OrderedDict) and is_constant(tuple(item)):
        return type(item)((key, encoded(value)) for key, value in item.items())
    if type(item) is slice:
        return slice(*encoded((item.start, item.stop, item.step)))
    if not is_constant(item):
        raise Untraceable(f"passes on a {type(item).__name__}")
    return item


def _unpacked(sequence: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(sequence)) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(items)}")
    return items


def _unknown(*_: Any) -> NoReturn:
    raise Untraceable("depends on a tensor's values or sizes")


class Value:
    """A tensor, or anything computed from one. Whatever would need to know it ends the trace."""

    __slots__ = ("_node", "_recording")
    _node: Node | Variable
    _recording: Recording

    def __init__(self, recording: Recording, node: Node | Variable) -> None:
        object.__setattr__(self, "_recording", recording)
        object.__setattr__(self, "_node", node)

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTES:
            return self._recording.call(getattr, self, name)
        if name.startswith(("_", "is_")) or not callable(getattr(torch.Tensor, name, None)):
            raise Untraceable(f"reads a tensor's {name}")
        return lambda *args, **kwargs: self._recording.call(name, self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable(f"sets a tensor's {name}")

    def __iter__(self) -> Iterator[Value]:
        """Only `a, b = value` says how many items there are."""
        frame = sys._getframe(1)
        instruction = next(i for i in dis.get_instructions(frame.f_code) if i.offset >= frame.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            _unknown()
        items = self._recording.call(_unpacked, self, instruction.argval)
        return iter([self._recording.call(operator.getitem, items, i) for i in range(instruction.argval)])

    def __format__(self, _: str) -> str:
        """For timm's layers, which put the rank into the message of an assertion."""
        if not asks_rank(self._node):
            _unknown()
        self._recording.unused_texts += 1
        return RANK

    __bool__ = __len__ = __index__ = __int__ = __float__ = __complex__ = __round__ = _unknown
    __contains__ = __hash__ = __repr__ = __array__ = _unknown


def asks_rank(node: Node | Variable) -> bool:
    return isinstance(node, Node) and (node.target == "dim" or (node.target is getattr and node.args[1] == "ndim"))


def _recorded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        return self._recording.call(function, *((*others, self) if is_reflected else (self, *others)))

    return method


_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem")
for _name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(Value, f"__{_name}__", _recorded(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Value, f"__r{_name}__", _recorded(getattr(operator, f"__{_name}__"), is_reflected=True))
