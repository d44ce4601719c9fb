"""Finds the stretches of a forward pass in which nothing can see the layout, so that they may run in channels last.

A stretch takes one tensor and gives one. Were any other of its values to leave as a copy, a gradient with respect to
that copy would miss the layers after it.
"""

from __future__ import annotations

import operator
from collections import Counter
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
_MAX_POOLS = F.max_pool2d, F.max_pool3d
_POOLS = {*_MAX_POOLS, F.avg_pool2d, F.avg_pool3d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d}
_TAKE_ONE_IMAGE = {*CONVOLUTIONS, *BATCH_NORMS, *NAMERS, *_POOLS, F.hardsigmoid, F.mish, torch.mean, "mean"}
_TAKE_ONLY_IMAGES = {*ADDITIONS, operator.mul, operator.imul, torch.mul, "mul", "mul_", torch.cat, torch.concat}

_Value = Node | Variable


def _is_convolution(node: Node) -> bool:
    return (node.target.convolution if isinstance(node.target, Chain) else node.target) in CONVOLUTIONS


def _weight(node: Node) -> Any:
    return next(iter(node.args[1] if isinstance(node.target, Chain) else node.args[1:]), None)


def _reads(node: Node) -> list[_Value]:
    """Its inputs, unless it only asks what is the same in any layout."""
    asks = node.target is getattr and node.args[1] in ("shape", "dtype", "device")
    return [] if asks or node.target in ("size", "new_empty") or needs_only_rank(node) else node.inputs


def _masks(nodes: list[Node], result: Any) -> set[Node]:
    """The calls that draw stochastic depth's factors: new contiguous tensors, which only products see."""
    origins: dict[Any, Node] = {}
    others = set(leaves(result))
    for node in nodes:
        if node.target in (torch.empty, "new_empty") and not node.kwargs.keys() & {"memory_format", "out"}:
            origins[node] = node
        elif node.target in ("bernoulli_", "div_") and len(node.inputs) == 1 and node.inputs[0] in origins:
            origins[node] = origins[node.inputs[0]]
        else:
            others.update(leaves(node.args[0]) if node.target is operator.mul else node.inputs)
    shared = {origins[item] for item in others if item in origins}
    return {node for node, origin in origins.items() if origin not in shared}


def _images(node: Node, masks: set[Node]) -> list[_Value]:
    """The tensors whose layout the call takes on, and otherwise ignores. Empty for any other call."""
    if _is_convolution(node) and not isinstance(_weight(node), Variable):
        return []
    if isinstance(node.target, Chain):
        x, _, _, residual, *_ = node.args
        return list(leaves((x, residual)))
    if node.target is bypassed:
        return [node.args[1]]
    may_give_indices = node.target in _MAX_POOLS and (len(node.args) > 6 or node.kwargs.get("return_indices"))
    if may_give_indices or "out" in node.kwargs:
        return []
    if node.target in _TAKE_ONLY_IMAGES:
        return [item for item in node.inputs if item not in masks]
    return list(leaves(node.args[:1])) if node.target in _TAKE_ONE_IMAGE else []


class _Finder:
    def __init__(self, nodes: list[Node], result: Any, counters: set[Variable]) -> None:
        masks = _masks(nodes, result)
        self._nodes = nodes
        self.images = {node: _images(node, masks) for node in nodes}
        self._reads = {node: _reads(node) for node in nodes}
        self._writes = {node: set(written(node)) - counters - masks for node in nodes}
        self._uses = Counter(item for node in nodes for item in self._reads[node])
        self._visible = {*leaves(result), *(item for n in nodes if not self.images[n] for item in self._reads[n])}

    def stretch(self, start: int) -> list[Node]:
        """The members of the longest one that begins there."""
        first = self._nodes[start]
        if not (_is_convolution(first) and self.images[first]):
            return []
        entry, reads_to_come, length = self.images[first][0], 0, 0
        members: dict[_Value, Node] = {}
        for place in range(start, len(self._nodes)):
            node = self._nodes[place]
            inside = [item for item in self._reads[node] if item in members]
            if not self._joins(node, entry, inside):
                # A write might reach the entry through a view. Another convolution may start a stretch of its own.
                if inside or self._writes[node] or _is_convolution(node):
                    break
                continue
            members[node] = node
            reads_to_come -= len(inside)
            gives_bypass = isinstance(node.target, Chain) and len(node.args) > 4
            if not reads_to_come and not gives_bypass:
                length = len(members)
            if node in self._visible:
                break
            reads_to_come += self._uses[node]
        return list(members.values())[:length]

    def _joins(self, node: Node, entry: _Value, inside: list[_Value]) -> bool:
        """Whether its images, and nothing else that it reads, are the entry and the stretch's own values."""
        if not self.images[node] or entry in self._writes[node] or (_is_convolution(node) and _weight(node) == entry):
            return False
        return Counter(item for item in self.images[node] if item != entry) == Counter(inside)


def _converted(members: list[Node], images: dict[Node, list[_Value]]) -> dict[Node, list[Node]]:
    """The calls that take each member's place."""
    entry, last = images[members[0]][0], members[-1]
    settings = Node(relayout.settings_for, (entry, *map(_weight, filter(_is_convolution, members))))
    x = Node(relayout.enter, (settings, entry, sum(node.inputs.count(entry) for node in members) == 1))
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
    if sum(map(_is_convolution, nodes)) < _LEAST_CONVOLUTIONS:
        return nodes
    finder, places, start = _Finder(nodes, result, counters), {}, 0
    while start < len(nodes):
        if sum(map(_is_convolution, members := finder.stretch(start))) >= _LEAST_CONVOLUTIONS:
            places.update(_converted(members, finder.images))
            start = nodes.index(members[-1], start)
        start += 1
    return [call for node in nodes for call in places.get(node, [node])]
