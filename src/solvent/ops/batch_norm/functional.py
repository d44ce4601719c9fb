"""The batch norm functions, with PyTorch's signatures, and the fused one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from solvent.activations.spec import Activation
from solvent.core.dlpack import all_imported, imported, is_array
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options
from solvent.errors import UsageError
from solvent.framework import custom_ops
from solvent.framework.arguments import check_broadcasts, check_tensors, has_no_work
from solvent.framework.autocast import activated
from solvent.framework.dispatch import Run, call, dispatch, in_graph, runner, writes
from solvent.framework.norm_vendors import runs_in_pytorch
from solvent.ops.batch_norm.arguments import (
    TENSORS,
    check,
    check_running,
    is_plain,
    number,
    on_plain_copies,
    plain,
    problem_of,
)
from solvent.ops.batch_norm.autograd import BatchNormStep, gradients, skipped
from solvent.ops.batch_norm.problem import BACKWARD, FORWARD, INFERENCE, RUNNING, SAVED, BatchNormProblem
from solvent.ops.batch_norm.solvers.vendor import with_autograd
from solvent.runtime.device import describe
from solvent.runtime.dtypes import acc_dtype

STATISTICS = {TENSORS.index(name): name for name in RUNNING}
"""The running statistics, by their places among the tensors of a norm that updates them."""


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`."""
    tensors = input, None, weight, bias, running_mean, running_var
    return _normalize(tensors, (training, None, False), eps, momentum)  # type: ignore[no-any-return]


def batch_norm_activation(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(...) + residual)`, in the passes over memory that batch norm alone takes.

    Args:
        activation: None, or a name that `activation` takes, such as "silu" or "leaky_relu:0.2".
        residual: A tensor, which is fused if it has the input's shape and type; else it broadcasts and promotes.
    """
    tensors = input, residual, weight, bias, running_mean, running_var
    return _normalize(tensors, (training, activation, False), eps, momentum)  # type: ignore[no-any-return]


def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `torch.ops.aten.native_batch_norm`: the output, the mean and the inverse deviation."""
    found = _normalize((input, None, weight, bias, running_mean, running_var), (training, None, True), eps, momentum)
    y, *saved = found if training else (found,)
    dtype = acc_dtype(y.dtype)
    if not y.is_cuda:  # there PyTorch gives them in its parameters' type, and only in training
        dtype = imported(next(t for t in (weight, bias, running_mean, input) if t is not None)).dtype
        saved = saved or [y.new_empty(0), y.new_empty(0)]
    elif not saved:
        saved = [imported(running_mean).flatten().clone(), (imported(running_var).flatten().to(dtype) + eps).rsqrt()]
    mean, invstd = saved
    return y, mean.to(dtype), invstd.to(dtype)


def native_batch_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """As `torch.ops.aten.native_batch_norm_backward`. Statistics that were not saved are computed again."""
    tensors = grad_out, input, weight, running_mean, running_var, save_mean, save_invstd
    if is_dynamo_compiling():
        return in_graph((native_batch_norm_backward,), *tensors, train, eps, output_mask)  # type: ignore[no-any-return]
    if has_torch_function(tensors):
        return handle_torch_function(native_batch_norm_backward, tensors, *tensors, train, eps, output_mask)
    if any(map(is_array, tensors)):
        grad_out, input, weight, running_mean, running_var, save_mean, save_invstd = tensors = (*all_imported(tensors),)
    if len(output_mask) != 3:
        raise UsageError(f"output_mask must have three elements, not {output_mask}")
    pair = {"running_mean": running_mean, "running_var": running_var}
    if train:
        pair = {"save_mean": save_mean, "save_invstd": save_invstd}
    if train and any(t is None or (isinstance(t, Tensor) and not t.numel()) for t in pair.values()):
        pair = dict.fromkeys(pair)
    check({"input": input, "grad_out": grad_out, "weight": weight, **pair})
    if not train:
        check_running(running_mean, running_var, are_needed=True)
    dtype = acc_dtype(input.dtype)
    statistics = [plain(t.to(dtype) if train and t is not None else t) for t in pair.values()]
    given = {"dy": grad_out, "x": input, "scale": plain(weight)}
    given |= zip(SAVED if train else RUNNING, statistics, strict=True)
    wanted = list(itertools.compress(("x", "scale", "bias"), output_mask))
    found = gradients(given, None, skipped(wanted), CURRENT.get(), number(eps, "eps")) if wanted else {}
    types = input.dtype, *[(input if weight is None else weight).dtype] * 2
    dx, dscale, dbias = (
        found[name].to(type) if needed else None
        for name, type, needed in zip(("dx", "dscale", "dbias"), types, output_mask, strict=True)
    )
    return dx, dscale, dbias


def _normalize(tensors: tuple[Any, ...], arguments: tuple[Any, ...], eps: Any, momentum: Any) -> Any:
    """`arguments` are whether it trains, the activation, and whether it is the native operator.

    That operator accepts one sample a channel, and in training returns the batch's mean and invstd after y.
    """
    if not (type(eps) is type(momentum) is float and eps >= 0):
        eps, momentum = number(eps, "eps"), number(momentum, "momentum")
    return call(_resolve, tensors, arguments, eps, momentum)


@writes(lambda training, *_: STATISTICS if training else {})
def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x, residual, weight, bias, mean, var), (training, name, is_native) = tensors, arguments
    if isinstance(x, Tensor) and x.shape == (0,) and not is_native:  # PyTorch lets this one through
        return lambda x, *_: x.clone(), True
    check({"input": x, "weight": weight, "bias": bias, "running_mean": mean, "running_var": var})
    if residual is not None:
        check_tensors({"input": x, "residual": residual})
    if weight is not None and bias is not None:
        check_tensors({"weight": weight, "bias": bias}, same_type=True)
    check_running(mean, var, are_needed=not training and x.numel() > 0)
    training, activation = bool(training), None if name is None else Activation.parse(name)
    if training and x.numel() == x.shape[1] > 0 and not is_native:
        raise UsageError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    statistics = SAVED if training else ()

    def without_activation(*given: Any) -> Tensor:
        *tensors, eps, momentum = given
        return dispatch(_resolve, tensors, (training, None, False), settings, eps, momentum)  # type: ignore[no-any-return]

    def then_activation(*given: Any) -> Tensor:
        return activated(activation, without_activation(*given))

    def unfused(x: Tensor, residual: Tensor, *rest: Any) -> Tensor:
        return activated(activation, without_activation(x, None, *rest) + residual)

    def without_work(inputs: Sequence[Any]) -> Tensors:
        x, *_ = inputs
        return torch.empty_like(x), *(x.new_zeros(x.shape[1], dtype=acc_dtype(x.dtype)) for _ in statistics)

    if activation and not activation.can_fuse:
        return then_activation, True
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        check_broadcasts("residual", residual, x.shape)
        return unfused, True
    if not all(map(is_plain, (weight, bias, mean, var))):
        return on_plain_copies(_resolve, arguments, settings, training), True
    results = ("y", *statistics) if is_native else ("y",)

    def step(run: Run, cacheable: bool) -> tuple[Callable[..., Any], bool]:
        return BatchNormStep(
            run, cacheable, tensors, activation, settings, statistics=statistics, results=results
        ).resolved()

    if has_no_work(x):
        return step(without_work, True)
    fields = {"residual": residual, "scale": weight, "bias": bias, "running": mean, "activation": activation}
    problem = problem_of(FORWARD if training else INFERENCE, x, saved=training, **fields)
    in_pytorch = (activation or x.is_cpu) and not is_native and runs_in_pytorch(problem, x.device, settings)
    # PyTorch's autograd keeps the activation's input, which a fused backward pass would have to compute again.
    if activation and in_pytorch:
        return then_activation, True
    own, cacheable = step(*runner(problem, x.device, settings))
    return with_autograd(problem, describe(x.device), own) if in_pytorch else own, cacheable


def _replay(problem: BatchNormProblem, inputs: Sequence[Any], settings: Options) -> Tensors:
    given = dict(zip(problem.named_inputs, inputs, strict=False))
    scalars = dict(zip(problem.scalars, inputs[len(given) :], strict=True))
    if problem.direction == BACKWARD:
        found = gradients(given, problem.activation, None, settings, scalars["eps"])
        return [found[name].to(spec.dtype) for name, spec in problem.named_outputs.items()]
    tensors, training = tuple(map(given.get, TENSORS)), not problem.is_frozen
    arguments = training, problem.activation and str(problem.activation), True
    results = dispatch(_resolve, tensors, arguments, settings, scalars["eps"], scalars.get("momentum", 0.0))
    return results if training else (results,)


custom_ops.define("batch_norm", _replay, BatchNormProblem, max_updating_outputs=3)
