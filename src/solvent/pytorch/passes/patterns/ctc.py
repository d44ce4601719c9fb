"""CTC loss after a `log_softmax`, with any permutations, copies and casts to fp32 around that."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent import functional
from solvent.ops.ctc.functional import keeps_gradient, loss_of
from solvent.pytorch.passes.effects import Usage, arguments_of, can_move_to, example, merge
from solvent.pytorch.passes.operators import is_supported, spellings
from solvent.pytorch.passes.routing import ctc_loss
from solvent.runtime.dtypes import acc_dtype

_LOG_SOFTMAX = F.log_softmax, *spellings("log_softmax")
_COPIES = "contiguous", "float", "to"


def _log_softmax_ctc_loss(x: Tensor, order: list[int], may_change: bool, *arguments: Any) -> Tensor:
    if may_change and not keeps_gradient(x.shape[order[-1]]):  # PyTorch saves the log-probabilities, not the logits
        x = x.clone()
    return loss_of(x if order == sorted(order) else x.permute(order), *arguments)


_log_softmax_ctc_loss.__name__ = "log_softmax + ctc_loss"


def _arguments(node: Node) -> list[Any]:
    """All seven arguments of a call of PyTorch's `ctc_loss` or of Solvent's. Empty for any other call."""
    from solvent.framework import dynamo  # which imports Dynamo, while this module is imported with Solvent

    if node.target is ctc_loss:
        return list(arguments_of(node, functional.ctc_loss).values())
    is_ours = node.target is dynamo.enter and node.args[0] == ((loss_of.__module__, loss_of.__name__),)
    return list(node.args[2:9]) if is_ours and not node.args[9] else []


def _dims_in_input(node: Node, rank: int) -> list[int] | None:
    """Where each dimension of the result lies in the input, for a call that moves or copies its input."""
    dims, given = list(range(rank)), list[Any]([*node.args[1:], *node.kwargs.values()])
    if node.target in _COPIES:
        return dims
    if node.target in spellings("permute") and len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
    if not all(type(each) is int for each in given):
        return None
    if node.target in spellings("permute"):
        return [dims[each] for each in given]
    if node.target in spellings("transpose", "swapaxes"):
        first, second = given
        dims[first], dims[second] = dims[second], dims[first]
        return dims
    return None


def _is_log_softmax_over(node: Node, dim: int) -> bool:
    given = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    return node.target in _LOG_SOFTMAX and type(given) is int and given % example(node).dim() == dim


def _keeps_values(node: Node) -> bool:
    """Whether the result has the device of the first argument, and its type or fp32 in place of 16 bits."""
    if not (node.args and is_supported(node.args[0])):
        return False
    x, y = example(node.args[0]), example(node)
    return bool(x.device == y.device) and y.dtype in (x.dtype, acc_dtype(x.dtype))


def _calls_before(loss: Node, value: Any) -> tuple[list[Node], Any, list[int]]:
    """The calls that the loss can take over, their input, and the order of its frames, batch and classes."""
    calls, order, has_logits = list[Node](), list(range(example(value).dim())), False
    while len(value.users) == 1 and _keeps_values(value) and can_move_to([value], loss):
        if not has_logits and _is_log_softmax_over(value, order[-1]):
            has_logits = True
        elif dims := _dims_in_input(value, len(order)):
            order = [dims[each] for each in order]
        else:
            break
        calls.insert(0, value)
        value = value.args[0]
    return calls if has_logits else [], value, order


def _respell(graph: Graph, for_inductor: bool) -> None:
    for node in graph.nodes:
        if not (arguments := _arguments(node)) or not is_supported(arguments[0]):
            continue
        calls, x, order = _calls_before(node, arguments[0])
        if calls:
            may_change = not for_inductor and example(node).requires_grad and Usage(graph).may_change(x, node)
            fp32_loss = example(node).dtype == torch.float32
            merge([*calls, node], _log_softmax_ctc_loss, (x, order, may_change, *arguments[1:], True, fp32_loss))


SPELLINGS = (_respell,)
