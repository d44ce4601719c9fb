"""Runs batch norm's directions, and ties them together for autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from solvent.activations.spec import Activation
from solvent.core.calls import fast_apply, is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.errors import UsageError
from solvent.framework.dispatch import dispatch, runner
from solvent.ops.batch_norm.arguments import check, is_plain, plain, problem_of
from solvent.ops.batch_norm.formulas import Linearized
from solvent.ops.batch_norm.problem import BACKWARD, RELU

Gradients = dict[str, Tensor]
"""By the names of a problem's outputs."""


@dataclass(frozen=True)
class Forward:
    """The forward pass on one kind of tensors. It gives y, and in training the saved mean and invstd."""

    run: Callable[[Any], Tensors]
    training: bool
    activation: Activation | None
    settings: Options

    def __call__(self, *arguments: Any) -> Tensors:
        """They are x, residual, weight, bias, running mean and variance, eps and momentum."""
        if not is_differentiating(*arguments[:6]):
            return self.compute(arguments)
        results: list[Tensor] = []  # autograd is quicker with one output, and the statistics have no gradient
        y = _apply(*arguments, self, results)
        return y, *results

    def compute(self, arguments: Sequence[Any]) -> Tensors:
        has_momentum = self.training and arguments[4] is not None
        return self.run([item for item in arguments[: 7 + has_momentum] if item is not None])

    def backward(self, dy: Tensor, saved: tuple[Any, ...], wanted: tuple[bool, bool], eps: float) -> Gradients:
        return gradients(dy, saved, self.training, self.activation, wanted, self.settings, eps)

    def tangent(self, saved: tuple[Any, ...], tangents: Sequence[Any], eps: float) -> Tensor:
        return Linearized(saved[:5], None if self.training else saved[5:], self.activation, eps).tangent(*tangents)


def saved_for_backward(
    activation: Activation | None, y: Tensor, residual: Any, weight: Any, bias: Any
) -> tuple[Any, ...]:
    """Those of the four that the backward pass needs, and None for the others."""
    if activation is None:
        return None, None, weight, None
    if residual is not None and activation == RELU:  # the next layer keeps y anyway
        return y, None, weight, None
    return None, residual, weight, bias


def skipped(wanted: tuple[bool, bool]) -> str | None:
    return "dx" if not wanted[0] else None if wanted[1] else "parameters"


def _copies(mean: Any, var: Any) -> tuple[Any, Any]:
    """Frozen statistics, which a call in training may update before the backward pass, unseen by autograd."""
    return (None, None) if mean is None else (mean.clone(), var.clone())


class SolventBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, residual, weight, bias, mean, var, ctx.eps, _, step, results = arguments
        if any(tensor is not None and tensor.requires_grad for tensor in (mean, var)):
            raise UsageError("batch norm is not differentiable with respect to running_mean or running_var")
        y, *results[:] = step.compute(arguments)
        ctx.step = step
        saved = (x, *saved_for_backward(step.activation, y, residual, weight, bias), *(results or _copies(mean, var)))
        ctx.save_for_backward(*saved)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*saved)
        return y  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        found = ctx.step.backward(dy, ctx.saved_tensors, (needs[0], needs[2] or needs[3]), ctx.eps)
        found.setdefault("dresidual", dy)
        names = ("dx", "dresidual", "dscale", "dbias")
        return *[found[name] if needed else None for name, needed in zip(names, needs, strict=False)], *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return ctx.step.tangent(ctx.saved_tensors, tangents[:4], ctx.eps)  # type: ignore[no-any-return]


_apply = fast_apply(SolventBatchNorm)


def gradients(
    dy: Tensor,
    tensors: tuple[Any, ...],
    training: bool,
    activation: Activation | None,
    wanted: tuple[bool, bool],
    settings: Options,
    eps: float,
) -> Gradients:
    """`tensors` are x, y, residual, weight, bias and the two statistics. `wanted` is for dx and the parameters."""
    if is_differentiating(dy, *tensors) and dy.numel():
        return Linearized(tensors[:5], None if training else tensors[5:], activation, eps).gradients(dy)
    skip = skipped(wanted)
    return dispatch(resolve_gradients, (dy, *tensors), (training, activation, skip), settings, eps)  # type: ignore[no-any-return]


def resolve_gradients(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Gradients], bool]:
    (dy, x, y, residual, weight, bias, mean, _), (training, activation, skip) = tensors, arguments
    check({"input": x, "grad_out": dy})
    if x.is_meta or not x.numel():
        return of_nothing, True
    if not all(map(is_plain, tensors[4:])):  # a saved-tensor hook may hand back any strides
        return lambda *given: dispatch(
            resolve_gradients, (*given[:4], *map(plain, given[4:8])), arguments, settings, given[8]
        ), True
    statistics = {"saved": mean is not None} if training else {"running": mean}
    given = {"dy": dy, "y": y, "residual": residual, "scale": weight, "bias": bias}
    problem = problem_of(BACKWARD, x, activation=activation, skip=skip, **given, **statistics)
    run, cacheable = runner(problem, x.device, settings)
    names = list(problem.named_outputs)
    return lambda *inputs: dict(zip(names, run([i for i in inputs if i is not None]), strict=True)), cacheable


def of_nothing(dy: Tensor, x: Tensor, y: Any, residual: Any, weight: Any, *_: Any) -> Gradients:
    dscale, dbias = ((x if weight is None else weight).new_zeros(x.shape[1]) for _ in range(2))
    return {"dx": torch.empty_like(x), "dscale": dscale, "dbias": dbias}
