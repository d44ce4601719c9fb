"""A forward pass as a list of calls, and the Python function that makes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variable:
    """Something that the program reads from the module or its arguments before it starts."""

    name: str
    is_data: bool = True
    """False for an object such as a function or a generator, which a call could run or change."""


@dataclass(eq=False)
class Node:
    """One call. A `target` that is text names a method of the first argument."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    layer: str = ""
    """The path to the module that made the call."""

    @property
    def inputs(self) -> list[Node | Variable]:
        return list(leaves((self.args, self.kwargs)))


def leaves(item: Any) -> Iterator[Node | Variable]:
    if isinstance(item, Node | Variable):
        yield item
    elif isinstance(item, slice):
        yield from leaves((item.start, item.stop, item.step))
    elif isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from leaves(part)


def replaced(item: Any, old: Node | Variable, new: Node) -> Any:
    """The item with one leaf in place of another."""
    if type(item) in (tuple, list):
        return type(item)(replaced(part, old, new) for part in item)
    if isinstance(item, dict):
        return type(item)(replaced(list(item.items()), old, new))
    return new if isinstance(item, Node | Variable) and item == old else item


class Source:
    """Lines of Python, and the objects that they name. No text of the user's becomes code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def expression(self, item: Any, names: dict[Node, str]) -> str:
        def each(parts: Any) -> str:
            return "".join(f"{self.expression(part, names)}, " for part in parts)

        if isinstance(item, Node | Variable):
            return names[item] if isinstance(item, Node) else item.name
        if type(item) is list:  # the callee may change it
            return f"[{each(item)}]"
        if isinstance(item, dict):
            return f"{self.constant(type(item))}([{each(item.items())}])"
        if type(item) is slice:
            return f"slice({each((item.start, item.stop, item.step))})"
        if type(item) is tuple and (any(leaves(item)) or any(isinstance(part, list | dict | tuple) for part in item)):
            return f"({each(item)})"
        return self.constant(item)


def body(nodes: list[Node], result: Any, source: Source) -> list[str]:
    """The calls go through `calls`, a list of the nodes' targets. Each value is dropped after its last use."""
    names = {node: f"n{number}" for number, node in enumerate(nodes)}
    last_uses = {item: node for node in nodes for item in (*node.inputs, node) if isinstance(item, Node)}
    dropped: dict[Node, list[str]] = {}
    for item in last_uses.keys() - set(leaves(result)):
        dropped.setdefault(last_uses[item], []).append(names[item])
    lines = []
    for number, node in enumerate(nodes):
        arguments = [source.expression(item, names) for item in node.args]
        if node.kwargs:
            arguments.append(f"**{source.expression(node.kwargs, names)}")
        lines.append(f"{names[node]} = calls[{number}]({', '.join(arguments)})")
        lines += [f"del {name}" for name in dropped.get(node, ())]
    return [*lines, f"return {source.expression(result, names)}"]


def function_of(node: Node) -> Callable[..., Any]:
    name = node.target
    if not isinstance(name, str):
        return name  # type: ignore[no-any-return]
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
