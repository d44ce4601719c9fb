"""Batch norm on the autograd frame: what its forward pass saves, and how its gradients are computed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.calls import is_differentiating
from solvent.core.options import Options
from solvent.errors import UsageError
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import Picker, bind, picker
from solvent.framework.dispatch import Run, dispatch
from solvent.framework.named_problem import Given
from solvent.ops.batch_norm.arguments import SCALARS, TENSORS, check, problem_of
from solvent.ops.batch_norm.formulas import Linearized
from solvent.ops.batch_norm.problem import BACKWARD, RELU, RUNNING, SAVED

_BACKWARD_TENSORS = ("dy", "x", "y", "residual", "scale", "bias", *RUNNING, *SAVED)


class BatchNormStep(Differentiable, node="SolventBatchNorm"):
    """The forward pass, bound to one kind of tensors. Call it with the `TENSORS` and the `SCALARS`."""

    constants = (*RUNNING, *SAVED)

    def __init__(
        self,
        run: Run,
        cacheable: bool,
        tensors: Sequence[Any],
        activation: Activation | None,
        settings: Options,
        *,
        statistics: Sequence[str],
        results: Sequence[str] = ("y",),
        scalars: Sequence[str] = SCALARS,
    ) -> None:
        """`run` takes the inputs of a problem. It returns y and, in training, the batch's `statistics`."""
        self.activation, self.settings = activation, settings
        present = [name for name, tensor in zip(TENSORS, tensors, strict=True) if tensor is not None]
        frozen = [name for name in RUNNING if name in present]
        self._saved = (*backward_inputs(activation, present), *(statistics or frozen))
        inputs = [*present, *(name for name in scalars if name != "momentum" or (statistics and frozen))]
        outputs = ("y", *statistics)
        super().__init__(
            run, cacheable, names=TENSORS, scalars=scalars, inputs=inputs, outputs=outputs, results=results
        )

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        if any(name in wanted for name in RUNNING):
            raise UsageError("batch norm is not differentiable with respect to running_mean or running_var")
        return {name: name for name in self._saved}

    def saver(self, sources: Sequence[str]) -> Picker:
        """Copies frozen statistics, which a call in training may update before the backward pass."""
        pick = super().saver(sources)

        def with_copies(values: Sequence[Any]) -> Sequence[Any]:
            *others, mean, var = pick(values)
            return *others, mean.clone(), var.clone()

        return with_copies if tuple(sources[-2:]) == RUNNING else pick

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        eps, _ = scalars
        found = gradients(given, self.activation, skipped(wanted), self.settings, eps)
        return {"dresidual": given["dy"], **found} if "residual" in wanted else found

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        eps, _ = scalars
        return Linearized(given, self.activation, eps).tangent(given)


def backward_inputs(activation: Activation | None, present: Collection[str]) -> list[str]:
    """The tensors that the backward pass needs besides dy and the statistics, given those that the call has."""
    if activation is None:
        needed = ["scale", "x"]
    elif "residual" in present and activation == RELU:  # the next layer keeps y anyway
        needed = ["scale", "x", "y"]
    else:
        needed = ["scale", "x", "residual", "bias"]
    return [name for name in needed if name == "y" or name in present]


def skipped(wanted: Collection[str]) -> str | None:
    """The backward problem's `skip`, given the tensors whose gradients are wanted."""
    return "dx" if "x" not in wanted else None if "scale" in wanted or "bias" in wanted else "parameters"


def gradients(
    given: Given, activation: Activation | None, skip: str | None, settings: Options, eps: float
) -> Gradients:
    """The outputs of a backward problem from its inputs, differentiably. Running statistics mean a frozen norm."""
    if is_differentiating(*given.values()) and given["dy"].numel():
        return Linearized(given, activation, eps).gradients(given["dy"])
    return dispatch(_resolve, tuple(map(given.get, _BACKWARD_TENSORS)), (activation, skip), settings, eps)  # type: ignore[no-any-return]


def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Gradients], bool]:
    activation, skip = arguments
    return bind_gradients(dict(zip(_BACKWARD_TENSORS, tensors, strict=True)), activation, skip, settings)


def bind_gradients(
    given: Given, activation: Activation | None, skip: str | None, settings: Options
) -> tuple[Callable[..., Gradients], bool]:
    """Returns what runs the backward problem on the values of `given` and then eps, and whether that may be cached."""
    x, names = given["x"], (*given, "eps")
    check({"input": x, "grad_out": given["dy"]})
    if x.is_meta or not x.numel():
        return lambda *items: zero_gradients(dict(zip(names, items, strict=True))), True
    fields = {name: given.get(name) for name in ("dy", "y", "residual", "scale", "bias")}
    fields |= {"saved": given.get("saved_mean") is not None, "running": given.get("running_mean")}
    problem = problem_of(BACKWARD, x, activation=activation, skip=skip, **fields)
    run, cacheable = bind(problem, [given[name] for name in problem.named_inputs], settings)
    inputs, outputs = picker(names, (*problem.named_inputs, "eps")), tuple(problem.named_outputs)
    return lambda *items: dict(zip(outputs, run(inputs(items)))), cacheable  # noqa: B905 (a keyword is slow)


def zero_gradients(given: Given) -> Gradients:
    """The gradients of a batch without samples."""
    x, scale = given["x"], given.get("scale")
    dscale, dbias = ((x if scale is None else scale).new_zeros(x.shape[1]) for _ in range(2))
    return {"dx": torch.empty_like(x), "dscale": dscale, "dbias": dbias}
