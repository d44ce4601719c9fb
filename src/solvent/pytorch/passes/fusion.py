"""Replaces each match of a fusable pattern by one call, where nothing else in the graph can tell the difference.

Convolutions take their epilogues first, since an epilogue works on values that are in registers already. Their
prologues then take what is left before them, and the other anchors come last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from solvent.framework.fusion_patterns import PATTERNS, Kind, Match, Pattern, Trait, longest_match
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import (
    Usage,
    can_move_to,
    effects,
    example,
    is_call,
    merge,
    name_of,
)
from solvent.pytorch.passes.fused_ops import FusedOp
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported
from solvent.pytorch.passes.patterns import CALLS, PROLOGUES, READERS, SPELLINGS

_Match = Match[GraphOperator]


def fuse(graph: Graph, for_inductor: bool) -> None:
    for respell in SPELLINGS:
        respell(graph, for_inductor)
    patterns = [each for each in PATTERNS if each.before_inductor or not for_inductor]
    matcher = _Matcher(graph)
    matcher.match_epilogues([each for each in patterns if each.anchor.kind is Kind.CONVOLUTION])
    matcher.match_prologues(for_inductor)
    matcher.match_epilogues([each for each in patterns if each.anchor.kind is not Kind.CONVOLUTION])
    calls = [_fused_op(match, matcher.usage) for match in matcher.matches]  # while the graph has all their operators
    for match, call in zip(matcher.matches, calls, strict=True):
        arguments = {key: each.argument for key, each in match.operators.items()}
        match.last.node.meta["nn_module_stack"] = match.anchor.node.meta.get("nn_module_stack", {})
        merge([each.node for each in match.operators.values()], call, (match.first.x,), arguments)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.usage = graph, Usage(graph)
        self.matches: list[_Match] = []
        self._taken: set[Node] = set()

    def match_epilogues(self, patterns: Sequence[Pattern]) -> None:
        for node in self._graph.nodes:
            if match := longest_match(self._operators_from(node), patterns):
                self._taken.update(each.node for each in match.operators.values())
                self.matches.append(match)

    def match_prologues(self, for_inductor: bool) -> None:
        """An operator joins the matches of all its users or of none: otherwise its result would still be stored."""
        starting_at = {match.first.node: [index] for index, match in enumerate(self.matches)}
        for node in reversed(self._graph.nodes):
            if not node.users or not all(user in starting_at for user in node.users):
                continue
            if not (found := self._read(node, [])) or found.kind not in PROLOGUES:
                continue
            if for_inductor and PROLOGUES[found.kind].is_pointwise and self._is_left_to_inductor(found.x):
                continue
            indices = [index for user in node.users for index in starting_at[user]]
            if len(indices) > 1:
                found = replace(found, traits=found.traits | Trait.SHARED)
            longer = {index: match for index in indices if (match := self._with_prologue(found, self.matches[index]))}
            if len(longer) == len(indices):
                for index, match in longer.items():
                    self.matches[index] = match
                starting_at[node] = indices
                self._taken.add(node)

    def _is_left_to_inductor(self, node: Node) -> bool:
        """Whether one of Inductor's element-wise kernels makes the value, for one user."""
        if (found := self._read(node, [])) and found.kind in PROLOGUES and PROLOGUES[found.kind].is_pointwise:
            return len(node.users) == 1 and self._is_left_to_inductor(found.x)  # otherwise it may join as well
        operators = effects(node).operators
        is_pointwise = bool(operators) and all(torch.Tag.pointwise in each.tags for each in operators)
        return is_pointwise and node not in self._taken and len(node.users) == 1

    def _with_prologue(self, first: GraphOperator, match: _Match) -> _Match | None:
        node, usage, operators = first.node, self.usage, list(match.operators.values())
        if not (longer := match.behind(first)) or not PROLOGUES[first.kind].suits(first, match):
            return None
        if match.first.x is not node or any(_is_argument(node, each) for each in operators):
            return None
        if not can_move_to([node], match.last.node, [each.node for each in operators]):
            return None
        if not usage.may_copy(node) or (Trait.SHARED in first.traits and effects(node).writes - effects(node).storages):
            return None
        # PyTorch saves the operator's result for the backward pass, and the fused call its inputs or their casts.
        result = example(match.anchor.node)
        images = (each for each in node.all_input_nodes if getattr(example(each), "ndim", None) == result.ndim)
        saved = (each for each in images if example(each).dtype == result.dtype)
        if result.requires_grad and any(usage.may_change(each, node) for each in saved):
            return None
        return longer

    def _read(self, node: Node, before: Before) -> GraphOperator | None:
        if node in self._taken or not is_call(node) or effects(node).is_opaque or not is_supported(node):
            return None
        return next(filter(None, (read(node, before, self.usage) for read in READERS.get(node.target, ()))), None)

    def _operators_from(self, node: Node) -> Iterator[GraphOperator]:
        """The operators from `node` on that could run as one call, at the last one's place: each has one user."""
        before: list[GraphOperator] = []
        while found := self._read(node, before):
            if before and (found.x is not before[-1].node or _is_argument(found.x, found)):
                return
            if before and not can_move_to([each.node for each in before], node):
                return
            yield found
            if len(node.users) != 1:
                return
            before.append(found)
            (node,) = node.users


def _is_argument(value: Node, user: GraphOperator) -> bool:
    """Whether the value is the operator's weight, or any other argument besides x."""
    found: list[Node] = []
    torch.fx.map_arg(user.argument, found.append)
    return value in found


def _fused_op(match: _Match, usage: Usage) -> FusedOp:
    call, operators = CALLS[match.pattern.required_kinds], list(match.operators.values())
    folds = {key: PROLOGUES[each.kind].fold for key, each in match.prologue.items()}
    layout = next((each.layout for each in reversed(operators) if each.layout), None)
    return call(
        name=" + ".join(each.name or name_of(each.node) for each in operators),
        unfused={key: each.unfused for key, each in match.operators.items()},
        folds=folds,
        # PyTorch's anchor takes its layout from the prologue's result, which the fused call never makes.
        layout=pytorchs_layout(match.last.node) if folds else layout,
        **call.fields_for(match, usage),
    )
