"""Prepares a group of weights as one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework import custom_ops
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import bind
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.ops.weights.formula import results
from solvent.ops.weights.problem import NORM, WeightsProblem
from solvent.runtime.torch_internals import no_autocast


def prepare_weights(factor: str | None, dtype: torch.dtype, channels_last: Sequence[bool], *tensors: Tensor) -> Tensors:
    """The weights in `dtype`. Each is in channels last if asked, and else in the layout that it has.

    `tensors` are the packed weights, and then with a `factor` their g. See `WeightsProblem`.
    """
    found = dispatch(_resolve, tensors, (factor, dtype, *channels_last), CURRENT.get())
    return found if len(channels_last) > 1 else (found,)


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    factor, dtype, *channels_last = arguments
    w = tuple(map(TensorSpec.of, tensors[: len(channels_last)]))
    y = tuple(
        TensorSpec.dense(spec.shape, dtype, is_last or not spec.is_channels_first)
        for spec, is_last in zip(w, channels_last, strict=True)
    )
    return _Preparation(WeightsProblem(FORWARD, w, y, factor), tensors, settings).resolved()


class _Preparation(Differentiable, node="SolventWeights"):
    def __init__(self, problem: WeightsProblem, tensors: Tensors, settings: Options) -> None:
        self._problem, self._settings = problem, settings
        self._strides = [tensor.stride() for tensor in tensors]
        names, outputs = tuple(problem.named_inputs), tuple(problem.named_outputs)
        super().__init__(*bind(problem, tensors, settings), names=names, inputs=names, outputs=outputs, results=outputs)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {name: name for name in self.names if self._problem.factor == NORM or name.startswith("g")}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        """A weight whose result got no gradient gets none either."""
        members = [i for i in range(len(self._problem.w)) if given[f"dy[{i}]"] is not None]
        tensors = [given[key] for name in ("dy", "g", "w") for i in members if (key := f"{name}[{i}]") in given]
        found = dispatch(self._resolve_backward, tensors, (is_differentiating(*tensors), *members), self._settings)
        return dict(zip((f"{name}[{i}]" for name in ("dw", "dg") for i in members), found, strict=False))

    def _resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Tensors], bool]:
        (is_recorded, *members), forward = arguments, self._problem
        w, y = (tuple(specs[i] for i in members) for specs in (forward.w, forward.y))
        problem = replace(forward, direction=BACKWARD, w=w, y=y)
        if is_recorded:
            return lambda *inputs: _differentiably(problem, inputs), True
        run, cacheable = bind(problem, tensors, settings)
        # A problem normalises the strides of sizes of 1, but DDP compares those of a gradient with its parameter's.
        strides = {at: self._strides[i] for at, i in enumerate(members) if self._strides[i] != w[at].strides}

        def with_strides(*inputs: Tensor) -> Tensors:
            found = list(run(inputs))
            for at, wanted in strides.items():
                found[at] = found[at].as_strided(found[at].shape, wanted)
            return found

        return with_strides, cacheable


def _differentiably(problem: WeightsProblem, inputs: Tensors) -> Tensors:
    given = problem.by_name(inputs)
    with no_autocast():
        found = [results(problem.factor, **{name: given[name][i] for name in given}) for i in range(len(problem.w))]
    return [tensor.to(problem.dtype) for tensors in zip(*found, strict=True) for tensor in tensors]


custom_ops.define("weights", None, WeightsProblem)
