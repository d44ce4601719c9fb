"""Follows channels last through views that move the channels and bring them back.

A video model turns its frames into a batch of images by a `permute` and a `reshape`. Neither gives channels last by
itself, but the two together keep it without a copy. A detector's head likewise splits the channels and moves them to
the end, which is a copy only in channels first.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from solvent.core.tensor_spec import layout_strides
from solvent.pytorch.passes.conversions import stack_like_sources
from solvent.pytorch.passes.effects import concrete, effects, example, function_of, name_of, shape_of, tensor_of
from solvent.pytorch.passes.layout_roles import RESHAPES, Role, has_one_layout, is_image
from solvent.runtime.torch_internals import no_fake_mode, tree_leaves


class Views:
    """Runs the graph's views on meta tensors in channels last."""

    def __init__(self, roles: Mapping[Node, Role]) -> None:
        self.origins: dict[Node, Node] = {}
        """For each image that is in channels last whenever an earlier call's result is, that call."""
        self.on_the_way: dict[Node, Node] = {}
        """The same for the calls that lead to such an image, or to a tensor that is then contiguous."""
        self._roles, self._results = roles, dict[Node, Tensor]()
        with no_fake_mode():
            for node, role in roles.items():
                if role is Role.ANY_STRIDES and (result := self._run(node)) is not None:
                    self._results[node] = result
                    self._note(node, result)

    def _note(self, node: Node, result: Tensor) -> None:
        is_last = is_image(node) and not has_one_layout(result) and result.stride(1) == 1
        if is_last or result.is_contiguous():
            *way, origin = self._way_to(node)
            self.on_the_way |= dict.fromkeys(way, origin)
            if is_last:
                self.origins[node] = origin

    def _run(self, node: Node) -> Tensor | None:
        """The call's result, unless it is a copy in another layout or does not come from images that can move."""
        is_view = name_of(node) in RESHAPES or all(each.is_view for each in effects(node).operators)
        if tensor_of(node) is None or not (is_view or node.target is torch.stack):
            return None
        given: Any = {each: self._value(each) for each in node.all_input_nodes}
        if any(value is None for value in given.values()):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        with suppress(Exception):  # `view` raises where `reshape` copies, and sizes that depend on data are unknown
            function: Any = function_of(node) if is_view else stack_like_sources
            result: Tensor = function(*args, **kwargs)
            if not is_view or result.untyped_storage() is given[node.all_input_nodes[0]].untyped_storage():
                return result
        return None

    def _value(self, node: Node) -> Any:
        if (tensor := tensor_of(node)) is None:
            has_tensors = any(isinstance(each, Tensor) for each in tree_leaves(example(node)))
            return None if has_tensors else concrete(example(node))
        if self._roles[node] is not Role.PROPAGATES:
            return self._results.get(node)
        return torch.empty_strided(shape := shape_of(tensor), layout_strides(shape, True), device="meta")

    def _way_to(self, node: Node) -> list[Node]:
        """The calls that lead to the node, from the last to the origin."""
        way = [node]
        while way[-1] in self._results:
            way.append(next(each for each in way[-1].all_input_nodes if tensor_of(each) is not None))
        return way
