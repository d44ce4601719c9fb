"""Splits a fusion plan into problems of other primitives: one for each operator, or one for each fused pattern."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from solvent.core.problem import Problem
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.fusion_patterns import PATTERNS, Kind, Match, Pattern, Slot, longest_match
from solvent.framework.memory_format import memory_order
from solvent.ops.activation.problem import ActivationProblem
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, BatchNormProblem
from solvent.ops.conv.problem import ConvProblem, Norm
from solvent.ops.fusion_plan.operators import (
    Activate,
    ActivateBackward,
    BatchNorm,
    BatchNormBackward,
    Convolution,
    Residual,
)
from solvent.ops.fusion_plan.problem import RESULT, FusionProblem, Key, PlanNode, is_backward
from solvent.ops.tensor_op.problem import TensorOpProblem
from solvent.runtime.dtypes import acc_dtype

Group = Match[PlanNode]
ONE: Key = (-1, "one")
"""The number 1, for a factor that a part has and the plan lacks."""


class Part(NamedTuple):
    """A problem, with the keys of its inputs and scalars and of its outputs. `RESULT` is the result so far."""

    nodes: Collection[PlanNode]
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


def _groups(nodes: Sequence[PlanNode], fuses: bool) -> Iterator[Group]:
    """Splits the nodes into the longest matches, from the front. An operator that starts none is a group alone."""
    patterns = [pattern for pattern in PATTERNS if fuses and pattern.in_plans]
    while nodes:
        first = nodes[0]
        alone = Pattern(name=first.kind, anchor=Slot(first.kind, first.traits))
        group = longest_match(nodes, [*patterns, alone])
        assert group
        yield group
        nodes = nodes[len(group.operators) :]


def _keys(nodes: Collection[PlanNode]) -> dict[str, Key]:
    """The keys of a group's tensors and scalars, by their names, none of which occurs twice in a group."""
    return {name: (at, name) for at, op, x, _ in nodes for name in (*op.inputs(x), *op.scalars, *op.outputs(x))}


def _operator(group: Group, kind: Kind) -> Any:
    return group.operators[kind].operator if kind in group.operators else None


def _epilogue(group: Group) -> dict[str, Any]:
    """The fields that the problems of convolution and batch norm have in common."""
    residual, activation = _operator(group, Kind.RESIDUAL), _operator(group, Kind.ACTIVATION)
    return {"residual": residual and residual.residual, "activation": activation and activation.function}


def _forward(group: Group) -> Part:
    """The part of a group of forward operators, which is a problem of its anchor's primitive."""
    (_, anchor, x, y), nodes = group.anchor, group.operators.values()
    if isinstance(anchor, Convolution):
        return _convolution_part(group, anchor.unfused(x))
    if isinstance(anchor, BatchNorm):
        fields = {"scale": anchor.scale, "bias": anchor.scale, "running": anchor.running, "saved": anchor.training}
        direction = FORWARD if anchor.training else INFERENCE
        norm = _with(anchor.unfused(x), direction=direction, **fields, **_epilogue(group))
        return _norm_part(nodes, norm, {"x": RESULT, "y": RESULT})
    if isinstance(anchor, Activate):
        return Part(nodes, ActivationProblem(FORWARD, x, anchor.function), [RESULT])
    keys = _keys(nodes)
    scaled = "beta" in keys
    if isinstance(anchor, Residual):
        other, key = anchor.residual, keys["residual"]
    else:
        other, key = TensorSpec.dense((1, x.shape[1], *(1,) * (len(x.shape) - 2)), x.dtype), keys["bias"]
    addition = TensorOpProblem(FORWARD, x, "add", other, scaled=scaled, order=memory_order(y.shape, y))
    return Part(nodes, addition, [RESULT, key, *([ONE, keys["beta"], ONE] if scaled else [])])


def _convolution_part(group: Group, plain: ConvProblem) -> Part:
    nodes = list(group.operators.values())
    keys, y, fields = _keys(nodes), nodes[-1].y, _epilogue(group)
    if Kind.BIAS in group.operators:
        fields["bias"] = TensorSpec.dense(y.shape[1:2], y.dtype)
    if norm := _operator(group, Kind.BATCH_NORM):
        fields["norm"] = Norm(norm.scale, norm.scale, norm.running)
        keys |= {"mean": keys["running_mean"], "var": keys["running_var"]}
    problem = replace(plain, y=y, scaled="alpha" in keys or "beta" in keys, **fields)
    tensors = [keys[name] for name in ("weight", *problem.terms)]
    return Part(nodes, problem, [RESULT, *tensors, *(keys.get(name, ONE) for name in problem.scalars)])


def _norm_part(nodes: Collection[PlanNode], problem: BatchNormProblem, others: dict[str, Key]) -> Part:
    """A batch norm's part. `others` has the keys of the tensors that are not its operators' own."""
    keys = _keys(nodes)
    # With saved statistics, eps is not read.
    keys = {"eps": ONE, "bias": keys["shift"], "dbias": keys.get("dshift", ONE)} | keys | others
    inputs = [keys[name] for name in (*problem.named_inputs, *problem.scalars)]
    return Part(nodes, problem, inputs, [keys[name] for name in problem.named_outputs])


def _backward(nodes: Sequence[PlanNode], dy: TensorSpec, fuses: bool) -> list[Part]:
    """The parts of neighbouring backward operators: forward up to the last group's input, then back through all."""
    groups = list(_groups(nodes, fuses))
    parts = [_recomputation(node) for group in groups[:-1] for node in group.operators.values()]
    for group in reversed(groups):
        (at, anchor, x, _), members = group.anchor, group.operators.values()
        if isinstance(anchor, ActivateBackward):
            parts.append(Part(members, ActivationProblem(BACKWARD, x, anchor.function, dy=dy), [_input(at), RESULT]))
        else:
            assert isinstance(anchor, BatchNormBackward)
            wide = acc_dtype(x.dtype)
            fields = {"dy": dy, "scale": wide, "bias": wide if len(members) > 1 else None, "saved": True}
            norm = _with(anchor.unfused(x), direction=BACKWARD, **fields, **_epilogue(group))
            parts.append(_norm_part(members, norm, {"x": _input(at), "dy": RESULT, "dx": RESULT}))
        dy = anchor.result(x)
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
