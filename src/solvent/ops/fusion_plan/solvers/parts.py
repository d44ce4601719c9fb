"""Cuts a chain into problems of other primitives: one for each operator, or as few as their fused forms allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec, acc_dtype
from solvent.framework.memory_format import memory_order
from solvent.ops.activation.problem import ActivationProblem
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, BatchNormProblem
from solvent.ops.conv.problem import ConvProblem, Norm
from solvent.ops.fusion_plan.operators import (
    Activate,
    ActivateBackward,
    BatchNorm,
    BatchNormBackward,
    Bias,
    Convolution,
    Operator,
    Residual,
)
from solvent.ops.fusion_plan.problem import RESULT, ChainProblem, Key, Link, is_backward
from solvent.ops.tensor_op.problem import TensorOpProblem

ONE: Key = (-1, "one")
"""The number 1, for a factor that a part has and the chain lacks."""


class Part(NamedTuple):
    """A problem, with the keys of its inputs and scalars and of its outputs. `RESULT` holds what is computed so far."""

    links: Sequence[Link]
    problem: Problem
    takes: Sequence[Key]
    gives: Sequence[Key] = (RESULT,)


def cut(problem: ChainProblem, fuses: bool) -> list[Part]:
    """In the order in which they run."""
    parts: list[Part] = []
    for links in problem.stretches:
        if is_backward(links[0]):
            parts += _backward(links, parts[-1].problem.outputs[0] if parts else problem.x, fuses)
        else:
            parts += map(_forward, _groups(links, fuses))
    return [part._replace(problem=_with(part.problem, deterministic=problem.deterministic)) for part in parts]


def _with(problem: Any, **changes: Any) -> Any:
    return replace(problem, **changes)


def _groups(links: Sequence[Link], fuses: bool) -> Iterator[list[Link]]:
    group = [links[0]]
    for link in links[1:]:
        if not (fuses and _joins([each.operator for each in group], link.operator)):
            yield group
            group = []
        group.append(link)
    yield group


def _joins(group: Sequence[Operator], operator: Operator) -> bool:
    """Whether the problem of the group's first operator has a place for one more."""
    first, kinds = group[0], [type(each) for each in group]
    if type(operator) in kinds or Activate in kinds or ActivateBackward in kinds:
        return False
    if isinstance(operator, Activate):
        return isinstance(first, Convolution | BatchNorm) and operator.function.can_fuse
    if isinstance(operator, ActivateBackward):
        return operator.function.can_fuse
    if isinstance(first, Convolution) and isinstance(operator, BatchNorm):
        return not (operator.training or operator.per_activation or Residual in kinds)
    if isinstance(first, Convolution):
        return isinstance(operator, Residual) or (isinstance(operator, Bias) and BatchNorm not in kinds)
    return isinstance(first, BatchNorm) and isinstance(operator, Residual) and not operator.scaled


def _keys(links: Sequence[Link]) -> dict[str, Key]:
    """No name occurs twice in a group."""
    return {name: (at, name) for at, op, x, _ in links for name in (*op.inputs(x), *op.scalars, *op.outputs(x))}


def _epilogue(links: Sequence[Link]) -> dict[str, Any]:
    """The fields that convolution and batch norm have in common."""
    operators = [link.operator for link in links]
    return {
        "residual": next((op.residual for op in operators if isinstance(op, Residual)), None),
        "activation": next((op.function for op in operators if isinstance(op, Activate | ActivateBackward)), None),
    }


def _forward(links: Sequence[Link]) -> Part:
    (_, first, x, y), keys = links[0], _keys(links)
    if isinstance(first, Convolution):
        return _convolution_part(links, first.alone(x))
    if isinstance(first, BatchNorm):
        fields = {"scale": first.scale, "bias": first.scale, "running": first.running, "saved": first.training}
        norm = _with(first.alone(x), direction=FORWARD if first.training else INFERENCE, **fields, **_epilogue(links))
        return _norm_part(links, norm, {"x": RESULT, "y": RESULT})
    if isinstance(first, Activate):
        return Part(links, ActivationProblem(FORWARD, x, first.function), [RESULT])
    scaled = "beta" in keys
    if isinstance(first, Residual):
        other, key = first.residual, keys["residual"]
    else:
        other, key = TensorSpec.dense((1, x.shape[1], *(1,) * (len(x.shape) - 2)), x.dtype), keys["bias"]
    addition = TensorOpProblem(FORWARD, x, "add", other, scaled=scaled, order=memory_order(y.shape, y))
    return Part(links, addition, [RESULT, key, *([ONE, keys["beta"], ONE] if scaled else [])])


def _convolution_part(links: Sequence[Link], plain: ConvProblem) -> Part:
    keys, y, fields = _keys(links), links[-1].y, _epilogue(links)
    if "bias" in keys:
        fields["bias"] = TensorSpec.dense(y.shape[1:2], y.dtype)
    for at, operator, _, _ in links:
        if isinstance(operator, BatchNorm) and operator.running:
            fields["norm"] = Norm(operator.scale, operator.scale, operator.running)
            keys |= {"mean": (at, "running_mean"), "var": (at, "running_var")}
    problem = replace(plain, y=y, scaled="alpha" in keys or "beta" in keys, **fields)
    tensors = [keys[name] for name in ("weight", *problem.terms)]
    return Part(links, problem, [RESULT, *tensors, *(keys.get(name, ONE) for name in problem.scalars)])


def _norm_part(links: Sequence[Link], problem: BatchNormProblem, places: dict[str, Key]) -> Part:
    """`places` has the keys of the tensors that are not its operators' own."""
    keys = _keys(links)
    # With saved statistics, eps is not read.
    keys = {"eps": ONE, "bias": keys["shift"], "dbias": keys.get("dshift", ONE)} | keys | places
    takes = [keys[name] for name in (*problem.named_inputs, *problem.scalars)]
    return Part(links, problem, takes, [keys[name] for name in problem.named_outputs])


def _backward(links: Sequence[Link], dy: TensorSpec, fuses: bool) -> list[Part]:
    """Goes forward to the last group's input, and then back through the groups."""
    groups = list(_groups(links, fuses))
    parts = [_again(link) for group in groups[:-1] for link in group]
    for group in reversed(groups):
        at, first, x, _ = group[0]
        if isinstance(first, ActivateBackward):
            parts.append(Part(group, ActivationProblem(BACKWARD, x, first.function, dy=dy), [_input(at), RESULT]))
        else:
            assert isinstance(first, BatchNormBackward)
            wide = acc_dtype(x.dtype)
            fields = {"dy": dy, "scale": wide, "bias": wide if len(group) > 1 else None, "saved": True}
            norm = _with(first.alone(x), direction=BACKWARD, **fields, **_epilogue(group))
            parts.append(_norm_part(group, norm, {"x": _input(at), "dy": RESULT, "dx": RESULT}))
        dy = first.result(x)
    return parts


def _input(at: int) -> Key:
    return at, "forward_input"


def _again(link: Link) -> Part:
    """A backward operator's forward operator, which gives the next one's input."""
    at, operator, x, _ = link
    if isinstance(operator, ActivateBackward):
        return Part([link], ActivationProblem(FORWARD, x, operator.function), [_input(at)], [_input(at + 1)])
    assert isinstance(operator, BatchNormBackward)
    wide = acc_dtype(x.dtype)
    norm = replace(operator.alone(x), direction=INFERENCE, scale=wide, bias=wide, saved=True)
    return _norm_part([link], norm, {"x": _input(at), "y": _input(at + 1)})
