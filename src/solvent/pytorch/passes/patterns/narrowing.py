"""Keeps 16 bits behind a frozen norm whose arithmetic, unlike `batch_norm`, promotes to fp32 under autocast.

The promoted type spreads through activations, sums and pools up to the next convolution, which narrows it again. Those
calls run in 16 bits, as they would behind PyTorch's own batch norm. Any other user gets the type that it would have.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Usage, example, requires_grad
from solvent.pytorch.passes.narrow_types import is_rounded_by, operands, retype, spread
from solvent.pytorch.passes.patterns.residual import ADDITIONS
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import PAD_FUNCTIONS

_SELECTIONS = {F.relu, torch.relu, torch.relu_, "relu", "relu_", F.relu6, F.max_pool2d, *PAD_FUNCTIONS, torch.cat}
"""Calls whose rounded result is the same if their input is rounded first."""
_KEEPING_TYPES = {*_SELECTIONS, *ADDITIONS, F.leaky_relu, F.silu, F.gelu, F.hardswish, F.elu, F.avg_pool2d}
"""Sigmoid and tanh are left out: in 16 bits they reach 1 early, which a loss that takes a logarithm cannot bear."""


def may_narrow(x: Node, result: Node) -> bool:
    """Whether a norm's promoted result may have the type of its input x.

    bf16 has fp32's range, and behind a convolution one more rounding is as small as that of x.
    """
    dtype = example(x).dtype
    return (dtype == torch.bfloat16 and x.target in CONVOLUTIONS) or _is_rounded_anyway(result, dtype)


def _is_rounded_anyway(value: Node, dtype: torch.dtype) -> bool:
    """Whether the value only goes to convolutions in that type, and so its gradient has that type's range too."""
    if len(value.users) > 1 and requires_grad(value):  # their gradients are summed in fp32
        return False
    others = (user for user in value.users if not is_rounded_by(user, value, dtype))
    return all(user.target in _SELECTIONS and _is_rounded_anyway(user, dtype) for user in others)


def narrow(graph: Graph, norms: Mapping[Node, torch.dtype]) -> None:
    """`norms` has the calls that now give a narrower type than their fake results have, with that type."""
    if not norms:
        return
    usage, types, output = Usage(graph), dict(norms), graph.output_node()

    def offered(value: Node, _: Node) -> torch.dtype | None:
        """A user takes the narrow type only if the wide copy can then be left out of its path."""
        if value not in types:
            return example(value).dtype  # type: ignore[no-any-return]
        is_needed = usage.is_written(value, after=value) or (output in value.users and requires_grad(value))
        return None if is_needed and len(value.users) > 1 else types[value]

    def takes_narrow(value: Node, user: Node) -> bool:
        return (user in types and user not in norms) or is_rounded_by(user, value, offered(value, user))

    spread(
        graph,
        types,
        lambda node: node.target in _KEEPING_TYPES and not types.keys().isdisjoint(operands(node)),
        offered,
    )
    retype(types, takes_narrow)
