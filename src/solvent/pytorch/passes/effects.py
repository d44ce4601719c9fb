"""What each node of a graph reads and writes, from the schemas of the operators that it dispatches to.

Dynamo's graph holds Python-level calls, such as `F.relu(x, inplace=True)`. One call of each kind runs here on fake
tensors, under a dispatch mode that sees its operators. Which values share memory is read off Dynamo's own fake tensors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

Storages = frozenset[Hashable]
_ANY_ARGUMENT = "any argument"
"""A storage that all of the caller's tensors share: on a later call, any two of them may be views of each other."""
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass(frozen=True)
class Effects:
    storages: Storages = frozenset()
    """Those of the node's result."""
    writes: Storages = frozenset()
    operators: frozenset[OpOverload] = frozenset()
    is_opaque: bool = False
    """It may do more than its operators say, such as change the gradient mode. Nothing moves across it."""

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
    """With each symbolic size as it is in the call being captured. That adds no guard."""
    return tree_map(lambda item: item.node.hint if isinstance(item, _SYMBOLS) else item, value)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple([size if type(size) is int else size.node.hint or 0 for size in tensor.shape])  # type: ignore[attr-defined]


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple([step if type(step) is int else step.node.hint or 0 for step in tensor.stride()])  # type: ignore[attr-defined]


def name_of(node: Node) -> str:
    """That of its function or method."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def function_of(node: Node) -> Callable[..., Any]:
    if isinstance(name := node.target, str):
        return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)
    return name


def is_call(node: Node) -> bool:
    return node.op.startswith("call_")


def is_module_state(placeholder: Node) -> bool:
    """Whether the input is a parameter or a buffer, and so is likely to keep its address."""
    marks = placeholder.meta.get("tensor_dict", {})
    return isinstance(example(placeholder), torch.nn.Parameter) or bool(marks.get("_dynamo_static_input_type"))


def insert_on(function: Callable[..., Any], value: Node, before: Node) -> Node:
    """Adds a call that gives the same values as it gets."""
    with value.graph.inserting_before(before):
        new = value.graph.call_function(function, (value,))
    new.meta["example_value"] = example(value)
    set_effects(new, Effects(effects(value).storages))
    return new


def reads(node: Node) -> Storages:
    return frozenset().union(*(effects(each).storages for each in node.all_input_nodes))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def _storages(value: Any) -> Storages:
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return frozenset(_storage(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout is torch.strided)


class _Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: set[OpOverload] = set()
        self.written: set[Hashable] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace != "prim":  # which only asks a fake tensor for its device
            self.operators.add(function)
        schema = function._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
        # The schemas of batch norm do not say that it updates its statistics.
        updated = ("running_mean", "running_var") if given.get("training") else ()
        for argument in schema:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in updated:
                self.written |= _storages(given.get(argument.name))
        return function(*args, **kwargs or {})


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return concrete(value)
    return torch.empty_strided(shape_of(value), strides_of(value), dtype=value.dtype, device=value.device)


def _observed(node: Node) -> tuple[frozenset[OpOverload], list[int]] | None:
    """The call's operators, and the places of the inputs that they write. None if it fails on fake tensors."""
    try:
        inputs = {each: tree_map(_stand_in, example(each)) for each in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
        with _Observer() as observer:
            function_of(node)(*args, **kwargs)
    except Exception:
        return None
    written = [place for place, value in enumerate(inputs.values()) if _storages(value) & observer.written]
    return frozenset(observer.operators), written


def _kind(node: Node) -> Hashable:
    """What two calls share if they have the same effects."""
    places = {each: place for place, each in enumerate(node.all_input_nodes)}

    def describe(each: Node) -> Any:
        tensor = tensor_of(each)
        return places[each], type(example(each)) if tensor is None else (tensor.dim(), tensor.dtype, tensor.device)

    return node.target, repr(map_arg((node.args, node.kwargs), describe))


def _is_arithmetic(node: Node) -> bool:
    """Whether it computes with sizes or other plain values, or takes one result of a call that has several."""
    if node.target is operator.getitem:
        return tensor_of(node.args[0]) is None
    values = tree_leaves(example(node))
    if node.target in (operator.eq, operator.ne) and any(isinstance(each, str) for each in node.args):
        return True
    is_number = bool(values) and all(isinstance(value, (int, float, *_SYMBOLS)) for value in values)
    has_tensors = any(tensor_of(each) is not None for each in node.all_input_nodes)
    return is_number and (not has_tensors or name_of(node) in ("size", "numel", "dim", "stride", "getattr"))


def annotate(graph: Graph) -> None:
    """Gives each node its `effects`."""
    kinds: dict[Hashable, Any] = {}
    arguments: set[Hashable] = set()
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        autocasts: list[ExitStack] = []
        for node in graph.nodes:
            storages = _storages(example(node))
            if node.op == "placeholder" and not is_module_state(node):
                arguments |= storages
            if storages & arguments:
                storages |= {_ANY_ARGUMENT}
            is_pure = not is_call(node) or _is_arithmetic(node)
            set_effects(node, Effects(storages) if is_pure else _of_call(node, storages, kinds))
            if node.target is _enter_autocast:  # without it, later calls would fail on mixed types
                autocasts.append(stack.enter_context(ExitStack()))
                autocasts[-1].enter_context(torch.autocast(*node.args))
            elif node.target is _exit_autocast and autocasts:
                autocasts.pop().close()


def _of_call(node: Node, storages: Storages, kinds: dict[Hashable, Any]) -> Effects:
    inputs, is_nested = node.all_input_nodes, node.op == "call_module" or isinstance(node.target, HigherOrderOperator)
    # A call that gives no tensor is there for a side effect, which must not happen now.
    is_observable = not is_nested and bool(storages or node.target is operator.setitem)
    if is_observable and (kind := _kind(node)) not in kinds:
        kinds[kind] = _observed(node)
    if not is_observable or kinds[kind] is None:
        return Effects(storages, reads(node), is_opaque=True)
    operators, written = kinds[kind]
    return Effects(storages, frozenset().union(*(effects(inputs[place]).storages for place in written)), operators)


def changes_metadata(node: Node) -> bool:
    """Whether it changes a tensor's sizes, strides or flags in place. Dynamo's earlier fake results are then stale."""
    found, name = effects(node), name_of(node)
    is_flag = is_call(node) and name.endswith("_") and not name.startswith("_") and not found.operators
    return (found.has(torch.Tag.inplace_view) and bool(found.writes)) or (is_flag and bool(reads(node)))


class Usage:
    """The order of a graph's nodes, and what happens to each storage."""

    def __init__(self, graph: Graph) -> None:
        self.places: dict[Node, float] = {node: place for place, node in enumerate(graph.nodes)}
        self.inputs = frozenset().union(*(effects(node).storages for node in graph.nodes if not is_call(node)))
        self.outputs = reads(graph.output_node())
        self._writers: dict[Hashable, list[Node]] = {}
        for node in graph.nodes:
            for storage in effects(node).writes:
                self._writers.setdefault(storage, []).append(node)

    def writers(self, value: Node, after: Node | None = None) -> Iterator[Node]:
        """The calls that write the value's memory."""
        start = -math.inf if after is None else self.places[after]
        for storage in effects(value).storages:
            yield from (node for node in self._writers.get(storage, ()) if self.places[node] > start)

    def is_written(self, value: Node, after: Node | None = None) -> bool:
        return next(self.writers(value, after), None) is not None

    def may_change(self, value: Node, after: Node) -> bool:
        """Whether the graph, or the caller once it has returned, could write the value's memory."""
        return bool(effects(value).storages & (self.inputs | self.outputs)) or self.is_written(value, after)
