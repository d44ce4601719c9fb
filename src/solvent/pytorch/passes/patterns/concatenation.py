"""A concatenation before a convolution, which reads the sources where they lie."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.framework.cat import cat_channels_last
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.conv.problem import MAX_SOURCES
from solvent.pytorch.passes import operators
from solvent.pytorch.passes.conversions import memory_order
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    bytes_of,
    can_move_to,
    effects,
    example,
    requires_grad,
    set_effects,
    shape_of,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import Before, GraphOperator, Prologue, is_supported
from solvent.pytorch.passes.pending_source import PendingSource
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import forward_ad_level, saved_tensor_hooks

_CATS = torch.cat, torch.concat, torch.concatenate
_BETWEEN = {Kind.BATCH_NORM, Kind.ACTIVATION, Kind.GATE, Kind.PADDING}
"""What may come before the convolution, which applies it to each load without looking at the whole."""
_SHORTEST_LOAD = 32
"""The fewest bytes of a pixel's channels that the sm_90 kernel loads at once."""
_WGRAD_SECONDS = 6e-6
"""The fixed cost of one more weight gradient on an H100: its launches, its split-K sum and joining it to the others."""


def _parts(node: Any) -> tuple[list[Node], int] | None:
    """The sources and the dimension of a concatenation of images."""
    if node.target not in _CATS or effects(node).is_opaque:
        return None
    given = arguments_of(node, lambda tensors, dim=0, axis=None: None)
    if not given or not isinstance(sources := given["tensors"], list | tuple) or not all(map(is_supported, sources)):
        return None
    dim = given["dim"] if given["axis"] is None else given["axis"]
    return (list(sources), dim % example(node).dim()) if type(dim) is int else None


def _concatenation(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """The first source is the operator's input. Its argument is the others, and the dimension."""
    if before or not (found := _parts(node)):
        return None
    (first, *others), dim = found
    return GraphOperator(Kind.CONCATENATION, node, first, (tuple(others), dim), _cat, name="cat")


def _cat(x: Tensor, argument: tuple[Sequence[Tensor], int]) -> Tensor:
    others, dim = argument
    return (cat_channels_last if x.stride(1) == 1 else torch.cat)([x, *others], dim)


def _suits(cat: GraphOperator, match: Match[GraphOperator]) -> bool:
    (others, dim), (weight, *_, transposed, _, groups) = cat.argument, match.anchor.argument
    if not others:
        return True
    sources, y = [example(each) for each in (cat.x, *others)], example(match.anchor.node)
    between = {each.kind for each in match.prologue.values()} - _BETWEEN
    if transposed or groups != 1 or between or tensor_of(weight) is None or len(sources) > MAX_SOURCES:
        return False
    # Autocast narrows each source as it would their concatenation.
    if not {each.dtype for each in sources} <= {y.dtype, example(cat.node).dtype} or not operators.own_kernels_lead(y):
        return False
    is_learning = example(weight).requires_grad and y.requires_grad
    if dim != 1:  # a video's frames, of which a patch or a row takes one
        return (dim, y.dim()) == (2, 5) and max(shape_of(example(weight))[3:]) > 1 and not is_learning
    starts = itertools.accumulate(shape_of(each)[1] for each in sources[:-1])
    if any(start * y.dtype.itemsize % _SHORTEST_LOAD for start in starts):
        return False
    return not is_learning or saves_time(bytes_of(example(cat.node)), bytes_of(y), len(sources))


def saves_time(cat_bytes: int, y_bytes: int, sources: int) -> bool:
    """Whether the copy takes longer than a weight gradient for each source, each of which reads y's gradient."""
    return 2 * cat_bytes / BYTES_PER_SECOND > (sources - 1) * (y_bytes / BYTES_PER_SECOND + _WGRAD_SECONDS)


def _fold(x: Tensor, argument: tuple[Sequence[Tensor], int], rest: dict[str, Any]) -> dict[str, Any] | None:
    others, dim = argument
    if not others:
        return rest
    # In channels first the kernel needs a copy anyway. Forward mode, which a graph's guards do not tell, has no rule.
    if x.stride(1) != 1 or forward_ad_level() >= 0:
        return None
    if not all(source.numel() for source in (x, *others)):  # a slice of a dynamic size can turn out empty
        return None
    if "batch_norm" in rest and saved_tensor_hooks():  # they would copy its node's placeholder, at full size
        return None
    return rest | {"source": rest.get("source", PendingSource()).changing(cat_dim=dim, others=tuple(others))}


def _flatten(graph: Graph, for_inductor: bool) -> None:
    """Gives a concatenation the sources of one within it, as where a dense block's features grow by `cat([x, new])`.

    Only convolutions then read the inner one, so it need not be stored.
    """
    for outer in graph.nodes:
        if not (found := _parts(outer)) or not operators.own_kernels_lead(example(outer)):
            continue
        given, dim = found
        sources = [each for source in given for each in _inner_sources(source, outer, dim)]
        if sources != given and len(sources) <= MAX_SOURCES:
            outer.target, outer.args, outer.kwargs = torch.cat, (sources, dim), {}
            for inner in dict.fromkeys(given):
                if not inner.users:
                    graph.erase_node(inner)


def _inner_sources(inner: Node, outer: Node, dim: int) -> list[Node]:
    """What stands for `inner` among the sources of `outer`."""
    if not (found := _parts(inner)) or found[1] != dim or not can_move_to([inner], outer):
        return [inner]
    is_alike = len({(example(each).dtype, memory_order(example(each))) for each in (inner, *found[0])}) == 1
    is_read_in_place = all(user.target in (*CONVOLUTIONS, *_CATS) for user in inner.users)
    return found[0] if is_alike and is_read_in_place else [inner]


def _copy_from_last_source(graph: Graph, for_inductor: bool) -> None:
    """Turns `cat([cache, x], 2)[:, :, -n:].clone()`, a video's next cache, into a copy of x's last frames."""
    for view in graph.find_nodes(op="call_function", target=operator.getitem):
        cat, index = view.args
        if not isinstance(cat, Node) or not (found := _parts(cat)) or len(view.users) != 1:
            continue
        ((*_, last), dim), (copy,) = found, view.users
        if copy.target not in ("clone", torch.clone) or copy.kwargs or not can_move_to([cat], copy):
            continue
        if any(map(requires_grad, (cat, last))) or not 0 < _trailing_count(index, dim) <= example(last).shape[dim]:
            continue
        frames = example(last)[index]
        if frames.dtype == example(cat).dtype and strides_of(frames.clone()) == strides_of(example(copy)):
            view.args, view.meta["example_value"] = (last, index), frames
            set_effects(view, replace(effects(view), storages=effects(last).storages))


def _trailing_count(index: Any, dim: int) -> int:
    """The n of an index that takes the last n positions along `dim`, and all of the other dimensions. Otherwise 0."""
    start = getattr(index[-1], "start", None) if isinstance(index, tuple) and index else None
    return -start if type(start) is int and index == (*[slice(None)] * dim, slice(start, None)) else 0


SPELLINGS = _flatten, _copy_from_last_source
READERS = dict.fromkeys(_CATS, _concatenation)
PROLOGUES = {Kind.CONCATENATION: Prologue(_suits, _fold)}
