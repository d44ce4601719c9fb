"""Finds what each node of a graph reads and writes, from the schemas of the operators that it dispatches to.

Dynamo's graph holds Python-level calls, such as `F.relu(x, inplace=True)`. One call of each kind runs here on fake
tensors, under a dispatch mode that sees its operators. Which values share memory is read off Dynamo's own fake tensors.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from solvent.core.tensor_spec import layout_strides
from solvent.pytorch.batch_norms import cumulative_batch_norm, synchronized_batch_norm
from solvent.pytorch.passes.effects import (
    SYMBOLS,
    Effects,
    Storages,
    concrete,
    effects,
    example,
    function_of,
    is_call,
    is_module_state,
    name_of,
    reads,
    set_effects,
    shape_of,
    strides_of,
    tensor_of,
)
from solvent.runtime.torch_internals import (
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    enter_autocast,
    exit_autocast,
    no_fake_mode,
    schema_of,
    storage_identity,
    tree_leaves,
    tree_map,
    weight_norm,
)

_ANY_ARGUMENT = "any argument"
"""A storage that all of the caller's tensors share: on a later call, any two of them may be views of each other."""


def _storage(tensor: Tensor) -> int:
    return storage_identity(tensor.untyped_storage())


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
        schema = schema_of(function).arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
        # The schemas of batch norm do not say that it updates its statistics.
        updated = ("running_mean", "running_var") if given.get("training") else ()
        for argument in schema:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in updated:
                self.written |= _storages(given.get(argument.name))
        return function(*args, **kwargs or {})


def _placeholder_like(value: Any, device: str | None = None) -> Any:
    if not isinstance(value, Tensor):
        return concrete(value)
    return torch.empty_strided(shape_of(value), strides_of(value), dtype=value.dtype, device=device or value.device)


def _observed(node: Node) -> tuple[frozenset[OpOverload], list[int]] | None:
    """The call's operators, and the positions of the inputs that they write. None if it fails on fake tensors."""
    try:
        inputs = {each: tree_map(_placeholder_like, example(each)) for each in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
        with _Observer() as observer:
            function_of(node)(*args, **kwargs)
    except Exception:
        return None
    written = [position for position, value in enumerate(inputs.values()) if _storages(value) & observer.written]
    return frozenset(observer.operators), written


def _kind(node: Node) -> Hashable:
    """A key that is equal for two calls only if they have the same effects."""
    positions = {each: position for position, each in enumerate(node.all_input_nodes)}

    def describe(each: Node) -> Any:
        tensor = tensor_of(each)
        return positions[each], type(example(each)) if tensor is None else (tensor.dim(), tensor.dtype, tensor.device)

    return node.target, repr(map_arg((node.args, node.kwargs), describe))


def _is_arithmetic(node: Node) -> bool:
    """Whether the call computes with sizes or other plain values, or takes one result of a call that has several."""
    if node.target is operator.getitem:
        return tensor_of(node.args[0]) is None
    values = tree_leaves(example(node))
    if node.target in (operator.eq, operator.ne) and any(isinstance(each, str) for each in node.args):
        return True
    is_number = bool(values) and all(isinstance(value, (int, float, *SYMBOLS)) for value in values)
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
            if is_call(node) and not effects(node).is_opaque:
                _correct_strides(node)
            if node.target is enter_autocast:  # without it, later calls would fail on mixed types
                autocasts.append(stack.enter_context(ExitStack()))
                autocasts[-1].enter_context(torch.autocast(*node.args))
            elif node.target is exit_autocast and autocasts:
                autocasts.pop().close()


def _correct_strides(node: Node) -> None:
    """A fake tensor can have another stride than the real one for a size of 1, by which PyTorch then picks layouts.

    Meta tensors get it right for views, and only real ones for element-wise operators, weight norm and the CPU's batch
    norm. Whatever is downstream of a difference runs again, on the corrected strides.
    """
    results, operators = tree_leaves(example(node)), effects(node).operators
    if not results or not all(isinstance(each, Tensor) for each in results) or _is_arithmetic(node):
        return
    given = tree_leaves([example(each) for each in node.all_input_nodes])
    corrected = [each for each in given if isinstance(each, Tensor) and "solvent_strides" in vars(each)]
    device, is_view = None, bool(operators) and all(each.is_view for each in operators)
    # The decomposition of `interpolate` drops channels last for few channels, and in PyTorch 2.11 in 3D.
    if node.target is F.interpolate or (is_view and (corrected or 1 in shape_of(results[0]))):
        device = "meta"
    elif _may_be_made_contiguous(node, results[0]):
        device = "cpu"
    elif not corrected:
        return
    elif all(torch.Tag.pointwise in each.tags for each in operators) and not all(map(_has_usual_strides, corrected)):
        device = "cpu"
    with no_fake_mode() if device else nullcontext(), suppress(Exception):
        placeholder_like = functools.partial(_placeholder_like, device=device)
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: tree_map(placeholder_like, example(each)))
        for old, new in zip(results, tree_leaves(function_of(node)(*args, **kwargs)), strict=True):
            if new.stride() != strides_of(old):
                old.solvent_strides = new.stride()


def _may_be_made_contiguous(node: Node, result: Tensor) -> bool:
    """The CPU's batch norm prefers channels first where both layouts are the same in memory, as for a single pixel."""
    if node.target is not weight_norm and not (node.target is F.batch_norm and result.is_cpu):
        return False
    shape = shape_of(result)
    is_in_doubt = node.target is weight_norm or 1 in (shape[1], math.prod(shape[2:]))
    return is_in_doubt and strides_of(result) != layout_strides(shape, False)


def _has_usual_strides(tensor: Tensor) -> bool:
    return strides_of(tensor) in (layout_strides(shape_of(tensor), is_last) for is_last in (False, True))


def _is_wrapped_float(node: Node) -> bool:
    """Whether the node may be a Python float, which Dynamo passes as a tensor if it is dynamic."""
    x = tensor_of(node)
    return node.op == "placeholder" and x is not None and x.is_cpu and x.dim() == 0 and x.dtype == torch.float64


def _of_call(node: Node, storages: Storages, kinds: dict[Hashable, Any]) -> Effects:
    inputs, is_nested = node.all_input_nodes, node.op == "call_module" or isinstance(node.target, HigherOrderOperator)
    if node.target == "item" and _is_wrapped_float(inputs[0]):
        return Effects(needs_host=True)
    # A call that gives no tensor is there for a side effect, which must not happen now.
    is_observable = not is_nested and bool(storages or node.target is operator.setitem)
    if is_observable and (kind := _kind(node)) not in kinds:
        kinds[kind] = _observed(node)
    if not is_observable or kinds[kind] is None:
        return Effects(storages, reads(node), is_opaque=True)
    operators, written = kinds[kind]
    writes = frozenset().union(*(effects(inputs[position]).storages for position in written))
    return Effects(
        storages, writes, operators, needs_host=node.target in (cumulative_batch_norm, synchronized_batch_norm)
    )
