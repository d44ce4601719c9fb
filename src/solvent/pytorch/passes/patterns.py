"""The table of what is fused. A pattern is a first call, and the optional steps that may follow it, in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import DTYPE_NAMES
from solvent.errors import UsageError
from solvent.pytorch.batch_norms import cumulative_batch_norm, synchronized_batch_norm
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import Usage, effects, example, name_of, shape_of, strides_of, tensor_of
from solvent.pytorch.passes.fused_ops import BatchNorm, Convolution, FusedOp, SampleNorm
from solvent.pytorch.passes.routing import arguments_of
from solvent.pytorch.routes import CONVOLUTIONS, convolution_layer

_ADDITIONS = operator.add, operator.iadd, torch.add, "add", "add_"
ACTIVATION_PATTERNS: dict[Any, Callable[..., str]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu"),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, "sigmoid", "sigmoid_"), lambda: "sigmoid"),
    **dict.fromkeys((F.tanh, torch.tanh, "tanh", "tanh_"), lambda: "tanh"),
    F.relu6: lambda inplace=False: "relu6",
    F.silu: lambda inplace=False: "silu",
    F.hardswish: lambda inplace=False: "hardswish",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp:{min_val}:{max_val}",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu:{negative_slope}",
    F.elu: lambda alpha=1.0, inplace=False: f"elu:{alpha}",
    F.gelu: lambda approximate="none": {"none": "gelu", "tanh": "gelu_tanh"}[approximate],
}
"""Each takes what follows the input in a call of that function, and gives Solvent's name for it."""


@dataclass
class Match:
    """A pattern as far as it has been found."""

    nodes: list[Node]
    op: type[FusedOp]
    x: Node
    layers: list[tuple[Any, ...]]
    fields: dict[str, Any]
    """Those of `op`."""
    names: list[str] = field(default_factory=list)
    residual: Node | None = None

    @property
    def result(self) -> Tensor:
        return example(self.nodes[-1])  # type: ignore[no-any-return]


class Pattern(NamedTuple):
    first: Callable[[Node, Usage], Match | None]
    steps: tuple[Callable[[Match, Node, Usage], str | None], ...]
    """Each adds to the match what it finds in the only user of its result, and returns the step's name."""
    before_inductor: Callable[[Match], bool]
    """Whether it is worth more than what Inductor would fuse across it."""


def _is_supported(node: Any) -> bool:
    x = tensor_of(node)
    return x is not None and (x.is_cuda or x.is_cpu) and x.dtype in DTYPE_NAMES and 0 not in shape_of(x)


def convolution(node: Node, usage: Usage) -> Match | None:
    if node.target not in CONVOLUTIONS or not _is_supported(node):
        return None
    rank, transposed = CONVOLUTIONS[node.target]
    x, *layer = convolution_layer(transposed)(*node.args, **node.kwargs)
    if not _is_supported(x) or example(x).dim() != rank + 2:
        return None
    return Match([node], Convolution, x, [tuple(layer), ()], {"function": node.target, "dtype": example(node).dtype})


def batch_norm(node: Node, usage: Usage) -> Match | None:
    if node.target not in (F.batch_norm, cumulative_batch_norm, synchronized_batch_norm) or not _is_supported(node):
        return None
    x, *norm = arguments_of(node).values()
    return Match([node], BatchNorm, x, [tuple(norm)], {"function": node.target})


def group_norm(node: Node, usage: Usage) -> Match | None:
    if node.target not in (F.group_norm, F.instance_norm) or not _is_supported(node):
        return None
    given = arguments_of(node)
    x = given["input"]
    if node.target is F.instance_norm:
        if given["running_mean"] is not None or not given["use_input_stats"] or type(example(x).shape[1]) is not int:
            return None
        given["num_groups"] = example(x).shape[1]
    norm = tuple(given[name] for name in ("num_groups", "weight", "bias", "eps"))
    return _sample_norm(node, F.group_norm, x, norm)


def layer_norm(node: Node, usage: Usage) -> Match | None:
    if node.target is not F.layer_norm or not _is_supported(node):
        return None
    x, *norm = arguments_of(node).values()
    return _sample_norm(node, F.layer_norm, x, tuple(norm))


def _sample_norm(node: Node, function: Callable[..., Tensor], x: Node, norm: tuple[Any, ...]) -> Match:
    layout = pytorchs_layout(node) if function is F.group_norm else None  # on a GPU, PyTorch drops channels last
    fields = {"keeps_type": example(node).dtype == example(x).dtype, "layout": layout}
    return Match([node], SampleNorm, x, [norm], {"function": function, **fields})


def then_batch_norm(match: Match, user: Node, usage: Usage) -> str | None:
    """Not a synchronised one, which has a collective between its passes."""
    if user.target not in (F.batch_norm, cumulative_batch_norm):
        return None
    x, *norm = arguments_of(user).values()
    if x is not match.nodes[-1] or x in norm:
        return None
    match.layers[1] = tuple(norm)
    return "batch_norm"


def then_addition(match: Match, user: Node, usage: Usage) -> str | None:
    if user.target not in _ADDITIONS or len(user.args) != 2 or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    (residual,) = (each for each in user.all_input_nodes if each is not match.nodes[-1])
    y, other, total = match.result, tensor_of(residual), example(user)
    if other is None or effects(user).writes & effects(residual).storages:
        return None
    if (other.dtype, other.device) != (y.dtype, y.device) or str(total.shape) != str(y.shape):
        return None
    if (match.op is BatchNorm or match.layers[1]) and str(other.shape) != str(y.shape):
        return None
    if strides_of(total) != strides_of(y):  # a sum takes the layout of its first operand
        match.fields["layout"] = pytorchs_layout(user)
    match.residual = residual
    return "add"


def then_activation(match: Match, user: Node, usage: Usage) -> str | None:
    if user.target not in ACTIVATION_PATTERNS or user.all_input_nodes != [*user.args[:1]]:
        return None
    try:
        activation = Activation.parse(ACTIVATION_PATTERNS[user.target](*user.args[1:], **user.kwargs))
    except (TypeError, KeyError, UsageError):
        return None
    if example(user).requires_grad and not _has_cheap_slope(match, activation, user, usage):
        return None
    match.fields["activation"] = str(activation)
    return str(activation)


def _has_cheap_slope(match: Match, activation: Activation, user: Node, usage: Usage) -> bool:
    """Whether the backward pass can get the activation's slope from tensors that are sure not to change."""
    if activation.name == "relu":  # PyTorch saves its result too
        return True
    if match.op is Convolution and not match.layers[1]:  # without a norm, only the result is kept
        is_saved = activation.name == "leaky_relu" and bool(effects(user).writes)
        return activation.shows_its_slope(match.result.dtype) and (is_saved or not usage.may_change(user, user))
    if (residual := match.residual) is None or not usage.may_change(residual, match.nodes[-1]):
        return True
    # PyTorch saves a layer's input, and would complain of a change.
    layers = (each for each in residual.users if each.target in CONVOLUTIONS or isinstance(each.target, FusedOp))
    return any(each.args[:1] == (residual,) for each in layers) and not usage.is_written(residual, match.nodes[-1])


def narrow(match: Match, usage: Usage) -> None:
    """Under autocast a norm runs in fp32. It need not, if one convolution or linear layer narrows its result."""
    users, x = list(_users_behind_permutations(match.nodes[-1])), example(match.x)
    if len(users) != 1 or not (users[0].target in CONVOLUTIONS or users[0].target is F.linear):
        return
    # PyTorch saves the widened copy, so the input may change before the backward pass.
    if example(users[0]).dtype == x.dtype and not (
        match.result.requires_grad and usage.may_change(match.x, match.nodes[0])
    ):
        match.fields["keeps_type"] = True


def _users_behind_permutations(node: Node) -> Iterator[Node]:
    for user in node.users:
        if name_of(user) == "permute":
            yield from _users_behind_permutations(user)
        else:
            yield user


PATTERNS = (
    Pattern(convolution, (then_batch_norm, then_addition, then_activation), lambda match: True),
    Pattern(batch_norm, (then_addition, then_activation), lambda match: bool(match.layers[0][4])),
    Pattern(group_norm, (then_activation,), lambda match: True),
    Pattern(layer_norm, (), lambda match: False),
)
