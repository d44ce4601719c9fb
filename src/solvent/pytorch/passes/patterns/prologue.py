"""What a convolution applies as it loads its input: a norm, an activation, a gate, and padding that is not zeros.

Each fold adds to the call's keyword `source`. In training only a rectifier alone joins so. A norm stays a call of its
own there, which `residual_grad.py` may link to the convolution.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent.activations.spec import Activation
from solvent.core.options import CURRENT, resolved
from solvent.core.tensor_spec import Shape, TensorSpec
from solvent.errors import UsageError
from solvent.framework.dispatch import has_kernels
from solvent.framework.fusion_patterns import Kind, Match, Trait
from solvent.ops.conv import prologue
from solvent.ops.conv.arguments import geometry
from solvent.ops.conv.fused.prologue import pays
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, REFLECT, REPLICATE, ConvProblem
from solvent.pytorch.passes.effects import Usage, arguments_of, concrete, example, shape_of
from solvent.pytorch.passes.operators import Before, GraphOperator, Prologue, Reader, is_supported, unpacking
from solvent.pytorch.passes.patterns import batch_norm, channel_norm, concatenation, modulation, padding, sample_norms
from solvent.pytorch.passes.patterns.residual import ADDITIONS, MULTIPLICATIONS
from solvent.pytorch.passes.pending_source import PendingSource
from solvent.runtime.device import describe
from solvent.runtime.torch_internals import PAD_FUNCTIONS, forward_ad_level, no_dispatch_modes

_Match = Match[GraphOperator]
_NORM_READERS: dict[Any, Reader] = batch_norm.READERS | sample_norms.READERS | channel_norm.READERS | modulation.READERS
_NORMS = Kind.BATCH_NORM, Kind.GROUP_NORM
_ORDERS = {(Kind.ACTIVATION,), (Kind.GATE,), *((norm, *rest) for norm in _NORMS for rest in ((), (Kind.ACTIVATION,)))}
"""What one prologue can compute. A gate follows its activation, and a prologue's scale comes before."""
_CALLS = (Kind.CONVOLUTION,), (Kind.CONVOLUTION, Kind.BATCH_NORM)
"""The patterns whose calls take a `source`."""


def _with(rest: dict[str, Any], **changes: Any) -> dict[str, Any] | None:
    if forward_ad_level() >= 0:  # a graph's guards do not tell forward mode, which has no rule
        return None
    return rest | {"source": rest.get("source", PendingSource()).changing(**changes)}


def _row(vector: Tensor | None) -> Tensor | None:
    return vector if vector is None else vector.unsqueeze(0)


def _fold_activation(x: Tensor, name: str, rest: dict[str, Any]) -> dict[str, Any] | None:
    return _with(rest, activation=name)


def _fold_batch_norm(x: Tensor, norm: Sequence[Any], rest: dict[str, Any]) -> dict[str, Any] | None:
    mean, var, scale, shift = map(_row, norm[:4])
    return _with(rest, mean=mean, var=var, scale=scale, shift=shift, eps=float(norm[-1]))


def _fold_group_norm(x: Tensor, norm: Sequence[Any], rest: dict[str, Any]) -> dict[str, Any] | None:
    groups, scale, shift, eps = norm
    folded = _with(rest, scale=_row(scale), shift=_row(shift))
    return folded and folded | {"source": folded["source"]._replace(groups=groups, eps=eps)}


def _fold_gate(x: Tensor, gate: Tensor, rest: dict[str, Any]) -> dict[str, Any] | None:
    return _with(rest, scale=gate.flatten(1))


def _fold_edges(x: Tensor, pad: Sequence[Any], rest: dict[str, Any]) -> dict[str, Any] | None:
    amounts, mode = pad
    if all(type(amount) is int and not amount for amount in amounts):  # as before a causal 1x1 layer
        return rest
    folded = padding.fold(x, amounts, rest)
    return folded and _with(folded, padding_mode=mode)


def _gate(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """A product of an image and one factor for each of its samples and channels."""
    if before or len(node.args) != 2 or node.kwargs or not all(map(is_supported, node.args)):
        return None
    result = example(node)
    wanted = torch.Size((*result.shape[:2], *(1,) * (result.dim() - 2)))
    for x, gate in (node.args, node.args[::-1]):
        image, factors = example(x), example(gate)
        is_alike = (image.dtype, image.device) == (factors.dtype, factors.device)
        if is_alike and str(image.shape) == str(result.shape) != str(factors.shape) == str(wanted):
            assert isinstance(x, Node)
            return GraphOperator(Kind.GATE, node, x, gate, operator.mul, name="mul")
    return None


def _edges(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    given = arguments_of(node, lambda input, pad, mode="constant", value=None: None)
    if given.get("mode") not in (REFLECT, REPLICATE) or not (amounts := padding.spatial_amounts(node, given["pad"])):
        return None
    argument = amounts, given["mode"]
    return GraphOperator(Kind.EDGE_PADDING, node, given["input"], argument, unpacking(F.pad), name="pad")


def _values(argument: Any) -> Any:
    """An operator's argument in the call that is being captured."""
    return concrete(torch.fx.map_arg(argument, example))


def _is_inference(operators: Sequence[GraphOperator], match: _Match) -> bool:
    if any(Trait.TRAINING in each.traits for each in (*operators, *match.operators.values())):
        return False
    return match.pattern.required_kinds in _CALLS and not example(match.last.node).requires_grad


def _can_train(joined: Sequence[GraphOperator], match: _Match) -> bool:
    """A transposed layer's wgrad has no prologue. Behind `cat`, the sources would each need their slope."""
    first, (weight, *_, transposed, _, _) = joined[0], match.anchor.argument
    if first.kind is not Kind.ACTIVATION or Activation.parse(first.argument).name not in ("relu", "leaky_relu"):
        return False
    if first.x.target in concatenation.READERS or (transposed and example(weight).requires_grad):
        return False
    return match.pattern.required_kinds == (Kind.CONVOLUTION,)


def _edges_suit(pad: GraphOperator, match: _Match) -> bool:
    """PyTorch pads in channels first. One pass of ours pads in either layout, and can apply a prologue as well."""
    _, _, _, own, _, transposed, *_ = _values(match.anchor.argument)
    is_unpadded = own == "valid" or set(own if isinstance(own, list | tuple) else [own]) == {0}
    is_extended = min(_values(pad.argument[0])) >= 0
    is_first = match.first is match.anchor and not transposed
    return is_first and is_unpadded and is_extended and _is_inference([], match) and has_kernels(example(pad.x).device)


def _norm_that_makes(node: Node) -> GraphOperator | None:
    """The norm at this node, if its own call could take the only user as an epilogue."""
    read = _NORM_READERS.get(node.target)
    norm = read(node, [], Usage(node.graph)) if read and len(node.users) == 1 else None
    return norm if norm and norm.kind is not Kind.LAYER_NORM else None


def _is_sum_with_norm(node: Node) -> bool:
    is_sum = node.target in ADDITIONS and len(node.users) == 1
    return is_sum and any(map(_norm_that_makes, node.all_input_nodes))


def _suits(first: GraphOperator, match: _Match) -> bool:
    """An activation behind a norm joins only if the norm will too, as the norm's own pass would apply it for free."""
    joined = [first, *match.prologue.values()]
    if first.kind is Kind.ACTIVATION and _is_sum_with_norm(first.x):
        return False
    if first.kind is Kind.ACTIVATION and (norm := _norm_that_makes(first.x)):
        joined.insert(0, norm)
    pad = joined.pop() if joined[-1].kind in (Kind.PADDING, Kind.EDGE_PADDING) else None
    if tuple(each.kind for each in joined) not in _ORDERS:
        return False
    if (trains := not _is_inference(joined, match)) and not _can_train(joined, match):
        return False
    x = example(joined[0].x)
    if x.dtype != example(match.anchor.node).dtype:  # autocast would round before the prologue, not after it
        return False
    if pad and pad.kind is Kind.EDGE_PADDING:  # the source is written out anyway
        return True
    try:
        problem = _problem(joined, pad, match)
    except UsageError:
        return False
    with_wgrad = trains and example(match.anchor.argument[0]).requires_grad
    with no_dispatch_modes():
        return pays(problem, describe(x.device), resolved(CURRENT.get()), with_wgrad)


def _problem(joined: Sequence[GraphOperator], pad: GraphOperator | None, match: _Match) -> ConvProblem:
    """The call's problem, as far as its time depends on it, once the layout pass has moved it to channels last."""
    x, layer = example(joined[0].x), {"convolution": _values(match.anchor.argument)}
    layer = (pad and padding.fold(x, _values(pad.argument), layer)) or layer
    samples = {Kind.ACTIVATION: 0, Kind.BATCH_NORM: 1}.get(joined[0].kind, shape_of(x)[0])
    activation = joined[-1].argument if joined[-1].kind is Kind.ACTIVATION else None
    return _layer_problem(shape_of(x), x.dtype, layer["convolution"], samples, activation)


def _layer_problem(
    shape: Shape, dtype: torch.dtype, layer: Sequence[Any], samples: int, activation: str | None
) -> ConvProblem:
    """The layer in channels last, behind an activation and a factor for so many `samples`, if any."""
    weight, bias, *sizes = layer
    found = geometry(shape, shape_of(weight), None, *sizes)
    shapes = {"x": found.x, "w": found.w, "y": found.y}
    fields: dict[str, Any] = {name: TensorSpec.dense(each, dtype, True) for name, each in shapes.items()}
    fields |= {name: getattr(found, name) for name in ("stride", "padding", "dilation", "groups")}
    fields["bias"] = None if bias is None else TensorSpec.dense(shape_of(bias), dtype)
    scale = TensorSpec.dense((samples, shape[1]), dtype) if samples else None
    fields["prologue"] = prologue.Prologue(scale=scale, activation=Activation.parse(activation) if activation else None)
    return ConvProblem(BACKWARD_DATA if found.transposed else FORWARD, **fields)


def pays_in_training(norm: Node, call: Node, dtype: torch.dtype, is_per_sample: bool) -> bool:
    """Whether a convolution's fused call should apply the norm before it, with its activation, in both passes."""
    x, layer = example(norm), _values(call.kwargs["convolution"])
    samples, activation = shape_of(x)[0] if is_per_sample else 1, cast("str | None", norm.kwargs.get("activation"))
    try:
        problem = _layer_problem(shape_of(x), dtype, layer, samples, activation)
    except UsageError:
        return False
    with no_dispatch_modes():
        return problem.direction == FORWARD and pays(
            problem, describe(x.device), resolved(CURRENT.get()), layer[0].requires_grad
        )


READERS = dict.fromkeys(MULTIPLICATIONS, _gate) | dict.fromkeys(PAD_FUNCTIONS, _edges)
PROLOGUES = {
    Kind.ACTIVATION: Prologue(_suits, _fold_activation, is_pointwise=True),
    Kind.BATCH_NORM: Prologue(_suits, _fold_batch_norm, is_pointwise=True),
    Kind.GATE: Prologue(_suits, _fold_gate, is_pointwise=True),
    Kind.GROUP_NORM: Prologue(_suits, _fold_group_norm),
    Kind.EDGE_PADDING: Prologue(_edges_suit, _fold_edges, is_pointwise=True),
}
