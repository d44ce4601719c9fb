"""Checks the tensors of a plan's call, and forms its problem."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, check_tensors
from solvent.framework.memory_format import suggests_channels_last
from solvent.ops.batch_norm.arguments import check_running
from solvent.ops.batch_norm.problem import RUNNING
from solvent.ops.conv.arguments import geometry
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
from solvent.ops.fusion_plan.problem import FusionProblem, PlanNode, bind, check_input, naming_operator, result_of
from solvent.runtime.precision import convolution_modes


class PlanStep(NamedTuple):
    """An operator as a user adds it, before its tensors are known. A tuple, because every warm call hashes it."""

    method: str
    tensors: tuple[str, ...] = ()
    options: tuple[Any, ...] = ()


def problem_of(steps: Sequence[PlanStep], tensors: Sequence[Any], scaled: Sequence[int]) -> FusionProblem:
    """The problem of a call with the input and then the steps' `tensors`. The `scaled` steps' factors are not 1."""
    input, remaining = tensors[0], iter(tensors[1:])
    check_floats({"input": input})
    if input.is_meta:
        raise UsageError("input is a meta tensor, which a plan cannot run")
    x, nodes = TensorSpec.of(input), list[PlanNode]()
    check_input("input", x)
    for at, step in enumerate(steps):
        given = dict(zip(step.tensors, itertools.islice(remaining, len(step.tensors)), strict=True))
        present = {name: tensor for name, tensor in given.items() if tensor is not None or name not in RUNNING}
        with naming_operator(at, step.method):
            check_tensors({"input": input} | present)
            check_floats({"input": input} | present)
            nodes.append(bind(x, nodes, _operator(step, given, result_of(x, nodes), at in scaled)))
            for name, spec in nodes[-1].operator.inputs(nodes[-1].x).items():
                _check_parameter(name, given[name], spec)
    return FusionProblem(x, tuple(each.operator for each in nodes), convolution_modes()[1])


def _operator(step: PlanStep, given: Mapping[str, Any], x: TensorSpec, scaled: bool) -> Operator:
    if step.method == "convolution":
        return _convolution(x, given["weight"], step.options, scaled)
    if step.method == "bias":
        return Bias()
    if step.method == "residual":
        return Residual(TensorSpec.of(given["residual"]), scaled)
    if step.method == "activation":
        return Activate(Activation.parse(*step.options))
    if step.method == "batch_norm":
        (per_activation, training), (mean, var) = step.options, (given[name] for name in RUNNING)
        check_running(mean, var, are_needed=not training)
        running = None if mean is None else mean.dtype
        return BatchNorm(per_activation, scale=given["scale"].dtype, running=running, training=training)
    first = TensorSpec.of(given["forward_input"]) if "forward_input" in given else None
    if step.method == "activation_backward":
        return ActivateBackward(Activation.parse(*step.options), forward_input=first)
    return BatchNormBackward(*step.options, forward_input=first)


def _convolution(x: TensorSpec, weight: Tensor, options: tuple[Any, ...], scaled: bool) -> Convolution:
    w, (stride, padding, dilation, groups) = TensorSpec.of(weight), options
    if w.dtype != x.dtype:
        raise UsageError(f"weight has type {w.dtype}, but must be {x.dtype}")
    layer = geometry(x.shape, w.shape, None, stride, padding, dilation, False, 0, groups)
    y = TensorSpec.dense(layer.y, x.dtype, suggests_channels_last(x) or suggests_channels_last(w))
    tf32 = convolution_modes()[0] and weight.is_cuda and x.dtype.itemsize == 4
    return Convolution(w, y, layer.stride, layer.padding, layer.dilation, layer.groups, tf32, scaled)


def _check_parameter(name: str, tensor: Tensor, spec: TensorSpec) -> None:
    """A parameter may have more or fewer dimensions of size 1, as in MIOpen, and a type that converts without loss."""
    if [size for size in tensor.shape if size != 1] != [size for size in spec.shape if size != 1]:
        raise UsageError(f"{name} must have the shape {list(spec.shape)}, not {list(tensor.shape)}")
    if tensor.dtype != spec.dtype and tensor.dtype.itemsize >= spec.dtype.itemsize:
        raise UsageError(f"{name} has type {tensor.dtype}, but must be {spec.dtype}")
