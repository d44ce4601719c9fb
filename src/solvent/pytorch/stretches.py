"""Finds the stretches of a forward pass in which nothing can see the layout, so that they may run in channels last.

A stretch takes one tensor and gives one. Were any other of its values to leave as a copy, a gradient with respect to
that copy would miss the layers after it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from solvent.pytorch import relayout
from solvent.pytorch.chains import Chain, bypassed
from solvent.pytorch.fusion import ADDITIONS, BATCH_NORMS, NAMERS, needs_only_rank, written
from solvent.pytorch.graph import Node, Variable, leaves, replaced
from solvent.pytorch.routes import CONVOLUTIONS, ROUTES

_LEAST_CONVOLUTIONS = 12
"""With fewer, the copies at both ends can cost more than the layout gains."""
_POOLS = {getattr(F, f"{kind}_pool{rank}d") for kind in ("max", "avg", "adaptive_avg") for rank in (2, 3)}
_OF_FIRST = {*CONVOLUTIONS, *BATCH_NORMS, *NAMERS, *_POOLS, F.hardsigmoid, F.mish, torch.mean, "mean"}
_OF_ALL = {*ADDITIONS, operator.mul, operator.imul, torch.mul, "mul", "mul_", torch.cat, torch.concat}


def _images(node: Node) -> list[Node | Variable]:
    """The tensors whose layout the call takes on, and otherwise ignores. Empty for any other call."""
    if _is_convolution(node) and not isinstance(_weight(node), Variable):
        return []
    if isinstance(node.target, Chain):
        return list(leaves((node.args[0], node.args[3])))
    if node.target is bypassed:
        return [node.args[1]]
    gives_indices = node.target in (F.max_pool2d, F.max_pool3d) and (node.args[6:] or node.kwargs.get("return_indices"))
    if gives_indices or "out" in node.kwargs:
        return []
    if node.target is operator.mul and _is_mask(node.args[1]):
        return list(leaves(node.args[0]))
    return node.inputs if node.target in _OF_ALL else list(leaves(node.args[:1])) * (node.target in _OF_FIRST)


def _is_mask(item: Any) -> bool:
    """Whether it is drawn as those of stochastic depth are, into a new contiguous tensor."""
    while isinstance(item, Node) and item.target in ("bernoulli_", "div_"):
        item = item.args[0]
    return isinstance(item, Node) and item.target in (torch.empty, "new_empty") and "memory_format" not in item.kwargs


def _is_convolution(node: Node) -> bool:
    return (node.target.convolution if isinstance(node.target, Chain) else node.target) in CONVOLUTIONS


def _weight(node: Node) -> Any:
    return next(iter(node.args[1] if isinstance(node.target, Chain) else node.args[1:]), None)


def _reads(node: Node) -> list[Node | Variable]:
    """Its inputs, unless it only asks what is the same in any layout."""
    asks = node.target is getattr and node.args[1] in ("shape", "dtype", "device")
    return [] if asks or node.target in ("size", "new_empty") or needs_only_rank(node) else node.inputs


class _Finder:
    def __init__(self, nodes: list[Node], result: Any, counters: set[Variable]) -> None:
        self._nodes, self._counters = nodes, counters
        self._uses = Counter(item for node in nodes for item in _reads(node))
        self._seen = {*leaves(result), *(item for node in nodes if not _images(node) for item in _reads(node))}

    def stretch(self, start: int) -> list[Node]:
        """The members of the longest one that begins there."""
        first = self._nodes[start]
        if not (_is_convolution(first) and _images(first)) or _is_mask(_images(first)[0]):
            return []
        entry, unused, length = _images(first)[0], 0, 0
        members: dict[Any, None] = {}
        for node in map(self._nodes.__getitem__, range(start, len(self._nodes))):
            images, inside = _images(node), [item for item in _reads(node) if item in members]
            if not self._joins(node, entry, images, inside):
                may_change_entry = not (_is_mask(node) or self._counters.issuperset(written(node)))
                if inside or may_change_entry:
                    break
                continue
            members[node] = None
            unused -= len(inside)
            if not unused and not (isinstance(node.target, Chain) and node.args[4:]):  # a bypass is a second result
                length = len(members)
            if node in self._seen:
                break
            unused += self._uses[node]
        return list(members)[:length]

    def _joins(self, node: Node, entry: Any, images: Sequence[Any], inside: Sequence[Any]) -> bool:
        if not images or entry in written(node) or (_is_convolution(node) and _weight(node) == entry):
            return False
        return [item for item in images if item != entry] == inside


def _converted(members: list[Node]) -> dict[Node, list[Node]]:
    """The calls that take each member's place."""
    entry, last = _images(members[0])[0], members[-1]
    settings = Node(relayout.settings_for, (entry, *map(_weight, filter(_is_convolution, members))))
    x = Node(relayout.enter, (settings, entry, sum(_images(node).count(entry) for node in members) == 1))
    places = {node: [node] for node in members}
    places[members[0]][:0] = settings, x
    for node in members:
        node.args, node.kwargs = replaced((node.args, node.kwargs), entry, x)
        if _is_convolution(node):
            node.target, node.args = relayout.inside(ROUTES.get(node.target, node.target)), (settings, *node.args)
    # The last node becomes the conversion, so that its users need no change.
    places[last].insert(-1, inner := Node(last.target, last.args, last.kwargs, last.layer))
    last.target, last.args, last.kwargs = relayout.leave, (settings, inner), {}
    return places


def in_channels_last(nodes: list[Node], result: Any, counters: set[Variable]) -> list[Node]:
    """Adds the conversions to a fused pass. Each run decides whether they do anything."""
    finder, stretches, start = _Finder(nodes, result, counters), [], 0
    while start < len(nodes):
        if sum(map(_is_convolution, members := finder.stretch(start))) >= _LEAST_CONVOLUTIONS:
            stretches.append(members)
            start = nodes.index(members[-1], start)
        start += 1
    places = {node: calls for members in stretches for node, calls in _converted(members).items()}
    return [call for node in nodes for call in places.get(node, [node])]
