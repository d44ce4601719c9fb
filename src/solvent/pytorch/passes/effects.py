"""What the passes know of a node: its fake result, and the storages that it reads and writes. See `annotation`."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.tensor_spec import TensorSpec
from solvent.runtime.torch_internals import STATIC_INPUT_KEY, OpOverload, tree_leaves, tree_map

Storages = frozenset[Hashable]
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass(frozen=True)
class Effects:
    storages: Storages = frozenset()
    """The storages of the node's result."""
    writes: Storages = frozenset()
    operators: frozenset[OpOverload] = frozenset()
    is_opaque: bool = False
    """Whether the call may do more than its operators say, such as switch a mode. Nothing moves across it."""
    needs_host: bool = False
    """Whether the call reads a value on the host or joins a collective, which it does not do on fake tensors."""

    def has(self, tag: torch.Tag) -> bool:
        return any(tag in each.tags for each in self.operators)


def effects(node: Node) -> Effects:
    return node.meta["solvent_effects"]  # type: ignore[no-any-return]


def set_effects(node: Node, found: Effects) -> None:
    node.meta["solvent_effects"] = found


def example(node: Any) -> Any:
    """Dynamo's fake result of a node. A constant stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensor_of(node: Any) -> Tensor | None:
    return value if isinstance(value := example(node), Tensor) else None


def concrete(value: Any) -> Any:
    """The value with each symbolic size replaced by its size in the call being captured, without adding a guard."""
    return tree_map(lambda item: item.node.hint if isinstance(item, SYMBOLS) else item, value)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size.node.hint or 0 for size in tensor.shape])  # type: ignore[attr-defined]


def bytes_of(value: Any) -> int:
    """The size of a tensor, or of a call's several results."""
    return sum(math.prod(shape_of(tensor)) * tensor.dtype.itemsize for tensor in tree_leaves(value))


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """The strides that the real tensor will have, which `annotation` corrects where the fake tensor's differ."""
    if corrected := vars(tensor).get("solvent_strides"):
        return corrected  # type: ignore[no-any-return]
    return tuple([step if type(step) is int else step.node.hint or 0 for step in tensor.stride()])  # type: ignore[attr-defined]


def name_of(node: Node) -> str:
    """The name of the node's function or method."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def function_of(node: Node) -> Callable[..., Any]:
    if isinstance(name := node.target, str):
        return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)
    return name


def arguments_of(node: Node, function: Callable[..., Any] | None = None) -> dict[str, Any]:
    """The call's arguments and defaults by name, for `function` or else its own target. Empty if they do not fit."""
    try:
        found = inspect.signature(function or node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}
    found.apply_defaults()
    return dict(found.arguments)


def is_call(node: Node) -> bool:
    return node.op.startswith("call_")


def is_module_state(placeholder: Node) -> bool:
    """Whether the input is a parameter or a buffer, and so is likely to keep its address."""
    attributes = placeholder.meta.get("tensor_dict", {})
    return isinstance(example(placeholder), torch.nn.Parameter) or bool(attributes.get(STATIC_INPUT_KEY))


def insert_on(function: Callable[..., Any], value: Node, before: Node) -> Node:
    """Inserts a call on `value` that changes no element, such as a copy or a conversion."""
    with value.graph.inserting_before(before):
        new = value.graph.call_function(function, (value,))
    new.meta["example_value"] = example(value)
    set_effects(new, Effects(effects(value).storages))
    return new


def insert_call(function: Callable[..., Any], args: tuple[Any, ...], result: Any, before: Node) -> Node:
    """Inserts a call that has no effect besides its new result, for which `result` is the fake one."""
    with before.graph.inserting_before(before):
        new = before.graph.call_function(function, args)
    new.meta["example_value"] = result
    set_effects(new, Effects(frozenset([new])))
    return new


def insert_item(call: Node, result: Tensor) -> Node:
    """Adds one more tensor to the results of a call, and returns the node that takes it from them."""
    item = insert_call(operator.getitem, (call, len(example(call))), result, before=call.next)
    call.meta["example_value"] += (result,)
    return item


def empty_example(like: Tensor, spec: TensorSpec, requires_grad: bool = False) -> Tensor:
    """A fake result on the device of another."""
    return like.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype).requires_grad_(requires_grad)


def requires_grad(node: Any) -> bool:
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(example(node)))


def reads(node: Node) -> Storages:
    return frozenset().union(*(effects(each).storages for each in node.all_input_nodes))


def can_move_to(nodes: Sequence[Node], user: Node, ignored: Collection[Node] = ()) -> bool:
    """Whether the nodes may run as late as `user`: nothing in between writes their inputs or reads their writes."""
    read = frozenset().union(*map(reads, nodes))
    written = frozenset().union(*(effects(node).writes for node in nodes))
    between = nodes[-1]
    while (between := between.next) is not user:
        found = effects(between)
        if between not in ignored and (found.is_opaque or found.writes & read or reads(between) & written):
            return False
    return True


def merge(
    nodes: Sequence[Node], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> None:
    """Turns the last of the nodes into one call that does the work of all, and erases the others once unused."""
    *earlier, last = nodes
    found = [effects(node) for node in nodes]
    own = frozenset().union(*(each.storages for each in found))
    writes = frozenset().union(*(each.writes for each in found)) - own
    operators = frozenset().union(*(each.operators for each in found))
    needs_host = any(each.needs_host for each in found)
    set_effects(last, replace(effects(last), writes=writes, operators=operators, needs_host=needs_host))
    last.op, last.target, last.args, last.kwargs = "call_function", function, args, kwargs or {}
    for node in reversed(earlier):
        if not node.users:
            node.graph.erase_node(node)


def changes_metadata(node: Node) -> bool:
    """Whether the call changes a tensor's sizes, strides or flags in place, which makes earlier fake results stale."""
    found, name = effects(node), name_of(node)
    is_flag = is_call(node) and name.endswith("_") and not name.startswith("_") and not found.operators
    return (found.has(torch.Tag.inplace_view) and bool(found.writes)) or (is_flag and bool(reads(node)))


class Usage:
    """The order of a graph's nodes, and what happens to each storage."""

    def __init__(self, graph: Graph) -> None:
        self.positions: dict[Node, float] = {node: position for position, node in enumerate(graph.nodes)}
        self.inputs = frozenset().union(*(effects(node).storages for node in graph.nodes if not is_call(node)))
        self.outputs = reads(graph.output_node())
        self._writers: dict[Hashable, list[Node]] = {}
        for node in graph.nodes:
            for storage in effects(node).writes:
                self._writers.setdefault(storage, []).append(node)

    def writers(self, value: Node, after: Node | None = None) -> Iterator[Node]:
        """The calls that write the value's memory."""
        start = -math.inf if after is None else self.positions[after]
        for storage in effects(value).storages:
            yield from (node for node in self._writers.get(storage, ()) if self.positions[node] > start)

    def may_copy(self, node: Node) -> bool:
        """Whether a call that works in place may give a new tensor instead: only its own users see what it writes."""
        overwritten = effects(node).writes & effects(node).storages
        if not overwritten:
            return True
        later = (each for each, position in self.positions.items() if position > self.positions[node])
        values = {value for each in later for value in each.all_input_nodes if effects(value).storages & overwritten}
        return not overwritten & self.inputs and all(self.positions[each] >= self.positions[node] for each in values)

    def is_written(self, value: Node, after: Node | None = None) -> bool:
        return next(self.writers(value, after), None) is not None

    def may_change(self, value: Node, after: Node) -> bool:
        """Whether the graph, or the caller once it has returned, could write the value's memory."""
        return bool(effects(value).storages & (self.inputs | self.outputs)) or self.is_written(value, after)
