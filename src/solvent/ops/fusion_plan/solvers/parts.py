"""Splits a fusion plan into problems of other primitives: one for each operator, or one for each fused pattern."""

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
from solvent.ops.fusion_plan.problem import RESULT, FusionProblem, Key, PlanNode, is_backward
from solvent.ops.tensor_op.problem import TensorOpProblem

ONE: Key = (-1, "one")
"""The number 1, for a factor that a part has and the plan lacks."""


class Part(NamedTuple):
    """A problem, with the keys of its inputs and scalars and of its outputs. `RESULT` is the result so far."""

    nodes: Sequence[PlanNode]
    problem: Problem
    inputs: Sequence[Key]
    outputs: Sequence[Key] = (RESULT,)


def partition(problem: FusionProblem, fuses: bool) -> list[Part]:
    """The problem's parts, in the order in which they run."""
    parts: list[Part] = []
    for nodes in problem.segments:
        if is_backward(nodes[0]):
            parts += _backward(nodes, parts[-1].problem.outputs[0] if parts else problem.x, fuses)
        else:
            parts += map(_forward, _groups(nodes, fuses))
    return [part._replace(problem=_with(part.problem, deterministic=problem.deterministic)) for part in parts]


def _with(problem: Any, **changes: Any) -> Any:
    return replace(problem, **changes)


def _groups(nodes: Sequence[PlanNode], fuses: bool) -> Iterator[list[PlanNode]]:
    group = [nodes[0]]
    for node in nodes[1:]:
        if not (fuses and _joins([each.operator for each in group], node.operator)):
            yield group
            group = []
        group.append(node)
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


def _keys(nodes: Sequence[PlanNode]) -> dict[str, Key]:
    """No name occurs twice in a group."""
    return {name: (at, name) for at, op, x, _ in nodes for name in (*op.inputs(x), *op.scalars, *op.outputs(x))}


def _epilogue(nodes: Sequence[PlanNode]) -> dict[str, Any]:
    """The fields that convolution and batch norm have in common."""
    operators = [node.operator for node in nodes]
    return {
        "residual": next((op.residual for op in operators if isinstance(op, Residual)), None),
        "activation": next((op.function for op in operators if isinstance(op, Activate | ActivateBackward)), None),
    }


def _forward(nodes: Sequence[PlanNode]) -> Part:
    (_, first, x, y), keys = nodes[0], _keys(nodes)
    if isinstance(first, Convolution):
        return _convolution_part(nodes, first.unfused(x))
    if isinstance(first, BatchNorm):
        fields = {"scale": first.scale, "bias": first.scale, "running": first.running, "saved": first.training}
        norm = _with(first.unfused(x), direction=FORWARD if first.training else INFERENCE, **fields, **_epilogue(nodes))
        return _norm_part(nodes, norm, {"x": RESULT, "y": RESULT})
    if isinstance(first, Activate):
        return Part(nodes, ActivationProblem(FORWARD, x, first.function), [RESULT])
    scaled = "beta" in keys
    if isinstance(first, Residual):
        other, key = first.residual, keys["residual"]
    else:
        other, key = TensorSpec.dense((1, x.shape[1], *(1,) * (len(x.shape) - 2)), x.dtype), keys["bias"]
    addition = TensorOpProblem(FORWARD, x, "add", other, scaled=scaled, order=memory_order(y.shape, y))
    return Part(nodes, addition, [RESULT, key, *([ONE, keys["beta"], ONE] if scaled else [])])


def _convolution_part(nodes: Sequence[PlanNode], plain: ConvProblem) -> Part:
    keys, y, fields = _keys(nodes), nodes[-1].y, _epilogue(nodes)
    if "bias" in keys:
        fields["bias"] = TensorSpec.dense(y.shape[1:2], y.dtype)
    for at, operator, _, _ in nodes:
        if isinstance(operator, BatchNorm) and operator.running:
            fields["norm"] = Norm(operator.scale, operator.scale, operator.running)
            keys |= {"mean": (at, "running_mean"), "var": (at, "running_var")}
    problem = replace(plain, y=y, scaled="alpha" in keys or "beta" in keys, **fields)
    tensors = [keys[name] for name in ("weight", *problem.terms)]
    return Part(nodes, problem, [RESULT, *tensors, *(keys.get(name, ONE) for name in problem.scalars)])


def _norm_part(nodes: Sequence[PlanNode], problem: BatchNormProblem, others: dict[str, Key]) -> Part:
    """A batch norm's part. `others` has the keys of the tensors that are not its operators' own."""
    keys = _keys(nodes)
    # With saved statistics, eps is not read.
    keys = {"eps": ONE, "bias": keys["shift"], "dbias": keys.get("dshift", ONE)} | keys | others
    inputs = [keys[name] for name in (*problem.named_inputs, *problem.scalars)]
    return Part(nodes, problem, inputs, [keys[name] for name in problem.named_outputs])


def _backward(nodes: Sequence[PlanNode], dy: TensorSpec, fuses: bool) -> list[Part]:
    """The parts of neighbouring backward operators: forward up to the last group's input, then back through all."""
    groups = list(_groups(nodes, fuses))
    parts = [_recomputation(node) for group in groups[:-1] for node in group]
    for group in reversed(groups):
        at, first, x, _ = group[0]
        if isinstance(first, ActivateBackward):
            parts.append(Part(group, ActivationProblem(BACKWARD, x, first.function, dy=dy), [_input(at), RESULT]))
        else:
            assert isinstance(first, BatchNormBackward)
            wide = acc_dtype(x.dtype)
            fields = {"dy": dy, "scale": wide, "bias": wide if len(group) > 1 else None, "saved": True}
            norm = _with(first.unfused(x), direction=BACKWARD, **fields, **_epilogue(group))
            parts.append(_norm_part(group, norm, {"x": _input(at), "dy": RESULT, "dx": RESULT}))
        dy = first.result(x)
    return parts


def _input(at: int) -> Key:
    return at, "forward_input"


def _recomputation(node: PlanNode) -> Part:
    """The part that recomputes a backward operator's forward result, which is the next one's `forward_input`."""
    at, operator, x, _ = node
    if isinstance(operator, ActivateBackward):
        return Part([node], ActivationProblem(FORWARD, x, operator.function), [_input(at)], [_input(at + 1)])
    assert isinstance(operator, BatchNormBackward)
    wide = acc_dtype(x.dtype)
    norm = replace(operator.unfused(x), direction=INFERENCE, scale=wide, bias=wide, saved=True)
    return _norm_part([node], norm, {"x": _input(at), "y": _input(at + 1)})
