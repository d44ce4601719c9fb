"""Runs a checked call of a norm, differentiably."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework import custom_ops
from solvent.framework.arguments import has_no_work
from solvent.framework.autograd import ByGradMode, Gradients, Operation
from solvent.framework.binding import Picker
from solvent.framework.named_problem import Given
from solvent.framework.norm_vendors import runs_in_pytorch
from solvent.framework.problem import FORWARD
from solvent.ops.norm.problem import SUMS, NormProblem
from solvent.ops.norm.solvers.vendor import with_autograd
from solvent.runtime.device import describe
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import saved_tensor_hooks

_NAMES = ("x", "residual", "weight", "bias", "shortcut", "mean", "invstd")


def normalizing(
    tensors: Sequence[Any], settings: Options, linked: bool = False, defers: bool = False, **fields: Any
) -> tuple[Callable[..., Any], bool]:
    """Returns what runs a norm on eps after four or more of the tensors of `_NAMES`, and whether it may be cached.

    If it is `linked`, a `NormLink` comes before eps. If it also `defers`, it returns its input in place of its result.
    """
    padded: list[Any] = [*tensors, None, None]
    x, residual, weight, bias, shortcut, mean = padded[:6]
    if has_no_work(x):
        return _without_work, True
    wide = acc_dtype(x.dtype)
    if any(t is not None and t.dtype not in (x.dtype, wide) for t in (weight, bias)):

        def widened(x: Tensor, residual: Any, weight: Any, bias: Any, *others: Any) -> list[Any]:
            return [x, residual, *(t if t is None else t.to(wide) for t in (weight, bias)), *others]

        run, cacheable = normalizing(widened(*tensors), settings, linked, defers, **fields)
        return lambda *given: run(*widened(*given)), cacheable
    fields |= {name: t.dtype for name, t in {"weight": weight, "bias": bias}.items() if t is not None}
    fields |= {
        name: TensorSpec.of(t) for name, t in {"residual": residual, "shortcut": shortcut}.items() if t is not None
    }
    problem, names = NormProblem(FORWARD, TensorSpec.of(x), given=mean is not None, **fields), _NAMES[: len(tensors)]
    results = ("y",) if residual is None else ("y", "sum")

    def make(given: Given, is_training: bool) -> Any:
        each = replace(problem, saved=is_training)
        if linked:
            return _LinkedOperation(each, given, settings, defers)
        if not runs_in_pytorch(each, device, settings):
            return _NormOperation(each, given, settings, results=results)
        own = ByGradMode(names, lambda given, _: _NormOperation(each, given, settings, results=results))
        return _InPytorch(with_autograd(each, describe(device), own))

    device = x.device
    return ByGradMode(names, make), True


@dataclass(frozen=True)
class _InPytorch:
    """A call that PyTorch runs and differentiates, with the interface of an `Operation`."""

    run: Callable[..., Any]
    cacheable: bool = True

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)


def _without_work(x: Tensor, *others: Any) -> Tensor:
    """The result for an empty input, through which the parameters get gradients of 0."""
    y = x + sum((0 * t.sum() for t in others if isinstance(t, Tensor)), x.new_zeros(())).to(x.dtype)
    return y * y  # not linear, so that the gradients can be differentiated again


class _NormOperation(Operation):
    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[float]) -> Mapping[str, Tensor]:
        assert isinstance(self.problem, NormProblem)
        if self.problem.shortcut:
            given, activation = dict(given), self.problem.activation
            dz = activation.gradient(given.pop("y"), given["dy"]) if activation else given["dy"]
            return {**super().gradients({**given, "dy": dz}, wanted, scalars), "dshortcut": dz}
        if len(self.results) == 1:
            return super().gradients(given, wanted, scalars)
        if given["dy"] is None:
            return {"dx": given["dsum"], "dresidual": given["dsum"]}
        found = super().gradients({**given, "residual": given.get("dsum")}, wanted, scalars)
        return {**found, "dresidual": found["dx"]}


class _LinkedOperation(Operation):
    """A group norm whose backward sums the next convolution may gather. Its weight and bias go by channel."""

    def __init__(self, problem: NormProblem, tensors: Given, settings: Options, defers: bool) -> None:
        super().__init__(problem, tensors, settings, ("link", "eps"))
        if defers:
            self._run = lambda inputs: (inputs[0].detach(), *inputs[-3:-1])  # the mean and invstd come before eps
        self._kind = problem.activation and str(problem.activation), False
        # The convolution's kernel reads these as they are.
        self._offers = all(TensorSpec.of(tensors[name]) == spec for name, spec in problem.named_inputs.items())

    def saver(self, sources: Sequence[str]) -> Picker:
        save, offered = super().saver(sources), super().saver(("link", "x", "weight", "bias", "mean", "invstd"))

        def offering(values: Sequence[Any]) -> Sequence[Any]:
            if saved_tensor_hooks() is None:  # a hook would get the tensors twice
                link, x, *vectors = offered(values)
                link.offer(self._kind, (x, None, *vectors, None, None, None, None))
            return save(values)

        return offering if self._offers else save

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        sums = scalars[0].sums_of(given["dy"]) or ()
        return super().gradients({**given, **dict(zip(SUMS, sums, strict=False))}, wanted, scalars)

    def backward_problem(self, given: Given, wanted: tuple[str, ...]) -> Any:
        assert isinstance(self.problem, NormProblem)
        return replace(self.problem.backward(wanted), given=SUMS[0] in given)


custom_ops.define("norm", _NormOperation.replay, NormProblem)
