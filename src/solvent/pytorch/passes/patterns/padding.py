"""Zero padding before a convolution, which becomes that layer's own padding: asymmetric, causal or "same"."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.framework.arguments import per_axis
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.conv.arguments import Ends
from solvent.pytorch.passes import operators
from solvent.pytorch.passes.effects import Effects, Usage, arguments_of, concrete, effects, example, set_effects
from solvent.pytorch.passes.operators import Before, GraphOperator, Prologue
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import PAD_FUNCTIONS


def _zero_padding(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """The argument is that of `F.pad`: the amounts before and after each axis, from the last axis on."""
    if not pads_with_zeros(node) or not (amounts := spatial_amounts(node, (given := _arguments(node))["pad"])):
        return None
    return GraphOperator(Kind.PADDING, node, given["input"], amounts, F.pad, name="pad")


def _arguments(node: Node) -> dict[str, Any]:
    if node.target is torch.constant_pad_nd:
        return arguments_of(node, lambda input, pad, value=0: None)
    return arguments_of(node, lambda input, pad, mode="constant", value=None: None)


def pads_with_zeros(node: Node) -> bool:
    given = _arguments(node)
    return bool(given) and given.get("mode", "constant") == "constant" and given["value"] in (None, 0)


def spatial_amounts(node: Node, amounts: Any) -> tuple[Any, ...] | None:
    """A padding's amounts for each spatial axis, if it pads no other."""
    length = 2 * (example(node).dim() - 2)
    if not isinstance(amounts, list | tuple) or any(type(each) is not int or each for each in amounts[length:]):
        return None
    if not all(type(concrete(example(each))) is int for each in amounts):
        return None
    return (*amounts, *[0] * length)[:length]


def _suits(padding: GraphOperator, match: Match[GraphOperator]) -> bool:
    """The vendor pads a copy, so where it leads, nothing is gained, and its weight gradient would pad again."""
    _, _, _, own, _, transposed, *_ = match.anchor.argument
    y = example(match.anchor.node)
    if transposed or own == "same" or min(concrete([example(each) for each in padding.argument])) < 0:
        return False
    return 0 not in concrete(example(padding.x).shape) and operators.own_kernels_lead(y)


def fold(x: Tensor, amounts: Sequence[int], rest: dict[str, Any]) -> dict[str, Any] | None:
    weight, bias, stride, padding, *others = rest["convolution"]
    if any(amount < 0 for amount in amounts):  # they may depend on the size
        return None
    own = per_axis(0 if padding == "valid" else padding, "padding", x.dim() - 2, 0, "negative padding is not supported")
    padding = tuple(map(_ends, own, amounts[-2::-2], amounts[::-2]))
    return rest | {"convolution": (weight, bias, stride, padding, *others)}


def _ends(own: int, before: int, after: int) -> int | Ends:
    """Comparing symbolic amounts would tie a compiled graph to the parity of its sizes."""
    is_even = type(before) is type(after) is int and before == after
    return own + before if is_even else Ends(own + before, own + after)


def _crop_first(graph: Graph, for_inductor: bool) -> None:
    """Turns negative padding into a view. With gradients that gains nothing, as a slice's gradient is a padded copy."""
    usage = Usage(graph)
    for node in graph.nodes:
        if node.target not in READERS or effects(node).is_opaque or example(node).requires_grad:
            continue
        found = _zero_padding(node, [], usage)
        if not found or not all(user.target in CONVOLUTIONS for user in node.users):
            continue
        amounts, sizes = found.argument, concrete(example(found.x).shape)[::-1]
        if not all(type(amount) is int for amount in amounts) or min(amounts, default=0) >= 0:
            continue
        pairs = [(max(0, -before), max(0, -after)) for before, after in zip(amounts[::2], amounts[1::2], strict=True)]
        if any(sum(pair) >= size for pair, size in zip(pairs, sizes, strict=False)):
            continue
        index: Any = (..., *(slice(before, -after or None) for before, after in reversed(pairs)))
        with graph.inserting_before(node):
            view = graph.call_function(operator.getitem, (found.x, index))
        view.meta["example_value"] = example(found.x)[index]
        set_effects(view, Effects(effects(found.x).storages, operators=frozenset({torch.ops.aten.slice.Tensor})))
        node.target, node.args, node.kwargs = F.pad, (view, tuple(max(0, amount) for amount in amounts)), {}


SPELLINGS = (_crop_first,)
READERS = dict.fromkeys((*PAD_FUNCTIONS, torch.constant_pad_nd), _zero_padding)
PROLOGUES = {Kind.PADDING: Prologue(_suits, fold)}
