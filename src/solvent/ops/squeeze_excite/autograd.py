"""Squeeze and excite as two nodes of autograd's graph, which share the gradient of x between them.

If each gave its own part of that gradient, autograd would store both and add them. So `Squeeze` returns two more
tensors, which only `Excite` may take: an alias of x, and a placeholder for the problem's `sums`. In place of their
gradients, `Excite` sends back what `Squeeze` needs to write the whole gradient in one pass.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework import custom_ops
from solvent.framework.autograd import Differentiable, Gradients, Operation, by_formula
from solvent.framework.binding import bind
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.squeeze_excite.problem import EXCITE, SQUEEZE, VECTORS, SqueezeExciteProblem
from solvent.runtime.precision import wants_determinism


class Norm(NamedTuple):
    """A batch norm in training, with the statistics of the batch, and the activation after it."""

    mean: Tensor | None = None
    invstd: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None
    eps: float = 0.0


class Squeezed(NamedTuple):
    pooled: Tensor
    alias: Tensor
    """It stands for the norm's result, but has the values of x."""
    sums: Tensor
    x: Tensor
    norm: Norm

    def excite(self, alias: Tensor, gate: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        """`activation(norm(x) * gate + residual)`. `alias` may have been copied to another layout."""
        tensors = alias, self.sums, gate, residual, self.x, *self.norm[:4]
        return dispatch(_resolve, tensors, (EXCITE, self.norm.activation, activation), CURRENT.get(), self.norm.eps)  # type: ignore[no-any-return]


def squeeze(x: Tensor, norm: Norm) -> Squeezed:
    """The mean of `norm(x)` over each image, and what `excite` needs. Without statistics, the norm does nothing."""
    pooled, alias, sums = dispatch(_resolve, (x, *norm[:4]), (SQUEEZE, norm.activation, None), CURRENT.get(), norm.eps)
    return Squeezed(pooled, alias, sums, x, norm)


class _Stage(Operation):
    """A forward stage. Its scalar, eps, serves only the higher derivatives."""

    constants = ("mean", "invstd")

    def __init__(
        self, problem: SqueezeExciteProblem, given: Given, settings: Options, source: str, results: Sequence[str]
    ) -> None:
        """The problem's x is the argument named `source`."""
        self.problem, self.settings = problem, settings
        inputs = [source if name == "x" else name for name in problem.named_inputs]
        run, cacheable = bind(problem, [given[name] for name in inputs], settings)
        sums = problem.sums

        def with_links(inputs: Tensors) -> Tensors:
            return *run(inputs), inputs[0], inputs[0].new_empty((), dtype=sums.dtype).expand(sums.shape)

        Differentiable.__init__(
            self,
            with_links if problem.stage == SQUEEZE else run,
            cacheable,
            names=tuple(given),
            scalars=("eps",),
            inputs=inputs,
            outputs=results,
            results=results,
        )

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        needed = "x", *self.problem.backward(wanted).named_inputs
        return {name: name for name in needed if name in (*self.names, "y") and name != "sums"}

    def in_forward_mode(self, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError("squeeze-and-excite has no forward-mode derivative")


class Squeeze(_Stage, node="SolventSqueeze"):
    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        saved = dict(given)
        x, dpooled, dy, sums = saved["x"], saved.pop("dpooled"), saved.pop("dalias"), saved.pop("dsums")
        if dpooled is None:
            dpooled = x.new_zeros(*x.shape[:2], *[1] * (x.dim() - 2))
        if dy is None:  # only `pooled` has a gradient
            dy, problem = x.new_zeros(()).expand_as(x), replace(self.problem, direction=BACKWARD, stage=EXCITE)  # type: ignore[call-arg]
            sums = by_formula(problem, saved | {"dy": dy, "gate": torch.ones_like(dpooled), "eps": scalars[0]})["sums"]
        return super().gradients(saved | {"dy": dy, "sums": sums, "dpooled": dpooled}, wanted, scalars)


class Excite(_Stage, node="SolventExcite"):
    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        found = super().gradients(given, wanted, scalars)
        dy = found.get("dresidual", given["dy"])
        return {"dalias": dy, "dsums": found["sums"], "dgate": found["dgate"], "dresidual": dy}


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    stage, *names = arguments
    first, last = (None if name is None else Activation.parse(name) for name in names)
    given = dict(zip((*("alias", "sums", "gate", "residual") * (stage == EXCITE), "x", *VECTORS), tensors, strict=True))
    scale, bias, residual = map(given.get, ("scale", "bias", "residual"))
    problem = SqueezeExciteProblem(
        FORWARD,
        TensorSpec.of(tensors[0]),
        stage,
        normalizes=given["mean"] is not None,
        scale=None if scale is None else scale.dtype,
        bias=None if bias is None else bias.dtype,
        activation=first,
        residual=None if residual is None else TensorSpec.of(residual),
        output_activation=last,
        deterministic=wants_determinism(),
    )
    if stage == SQUEEZE:
        return Squeeze(problem, given, settings, "x", ("pooled", "alias", "sums")).resolved()
    return Excite(problem, given, settings, "alias", ("y",)).resolved()


custom_ops.define("squeeze_excite", None, SqueezeExciteProblem)
