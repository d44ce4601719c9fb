"""Runs the directions of one convolution layer, differentiably.

Forward, backward data and backward weights are bilinear in their two operands, `a` and `b`, and the derivatives of each
are the other two. So one kind of autograd node serves all of them, to any order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import check_has_memory, is_differentiating, is_traced
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import Shape, TensorSpec, layout_strides
from solvent.framework.arguments import has_no_work
from solvent.framework.autograd import Differentiable, Gradients
from solvent.framework.binding import picker
from solvent.framework.dispatch import Run, dispatch, runner
from solvent.framework.named_problem import Given
from solvent.ops.conv.arguments import Geometry, wants_channels_last
from solvent.ops.conv.bias_gradient import with_bias_gradient
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD, MAX_SOURCES, ConvProblem
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import detect_fake_mode

OPERANDS = ("a", "b", "bias")
"""A direction's tensors, in the order of its problem's inputs."""
SOURCE_NAMES = ("a", *(f"a{i}" for i in range(1, MAX_SOURCES)))
"""The tensors whose concatenation is the first operand."""
_ADJOINTS: dict[str, dict[str, tuple[str, ...]]] = {
    FORWARD: {"a": (BACKWARD_DATA, "dy", "b"), "b": (BACKWARD_WEIGHTS, "a", "dy"), "bias": (BIAS, "dy")},
    BACKWARD_DATA: {"a": (FORWARD, "dy", "b"), "b": (BACKWARD_WEIGHTS, "dy", "a"), "bias": (BIAS, "dy")},
    BACKWARD_WEIGHTS: {"a": (BACKWARD_DATA, "b", "dy"), "b": (FORWARD, "a", "dy")},
}
"""For each operand of a direction, the direction and the operands that give its gradient from the result's, `dy`."""


@dataclass(frozen=True, eq=False)
class ConvLayer:
    """What a forward call fixes for all its derivatives. It is hashed by identity, which is quick."""

    geometry: Geometry
    channels_last: bool
    settings: Options
    keep_weight_layout: bool = False
    """The caller has moved a channels-first layer to channels last, and its weight's gradient must not follow."""

    @classmethod
    def of(
        cls, input: Tensor, weight: Tensor, geometry: Geometry, settings: Options, channels_last: bool = False
    ) -> ConvLayer:
        """A layer whose results have the layout that PyTorch would give them, unless `channels_last` asks for that."""
        if channels_last:
            return cls(geometry, True, settings, weight.is_contiguous())
        # PyTorch's choice of back end turns on sizes. A trace's first sizes fix the layout; others must not recompile.
        shapes = getattr(detect_fake_mode(), "shape_env", None) if is_traced() else None
        with shapes.suppress_guards() if shapes else nullcontext():
            return cls(geometry, wants_channels_last(input, weight, geometry), settings)

    @property
    def direction(self) -> str:
        """The direction that computes the layer's output."""
        return BACKWARD_DATA if self.geometry.transposed else FORWARD

    def result_shape(self, direction: str) -> Shape:
        g = self.geometry
        if direction == BIAS:
            return (g.w[1] * g.groups if g.transposed else g.w[0],)
        return {FORWARD: g.y, BACKWARD_DATA: g.x, BACKWARD_WEIGHTS: g.w}[direction]

    def gives_channels_last(self, direction: str) -> bool:
        return self.channels_last and not (direction == BACKWARD_WEIGHTS and self.keep_weight_layout)

    def problem(self, direction: str, operands: Tensors, **epilogue: Any) -> ConvProblem | BiasProblem:
        """`epilogue` has the further fields of a fused problem."""
        tf32, deterministic = convolution_modes()
        a, *others = map(TensorSpec.of, operands)
        if direction == BIAS:
            return BiasProblem(a, deterministic)
        if "sources" in epilogue:
            a = TensorSpec.dense(self.geometry.x, a.dtype, self.channels_last)
        b, bias = others[0], others[1] if len(others) > 1 else None
        out = TensorSpec.dense(self.result_shape(direction), a.dtype, self.gives_channels_last(direction))
        tensors = {FORWARD: (a, b, out), BACKWARD_DATA: (out, b, a), BACKWARD_WEIGHTS: (a, out, b)}[direction]
        tf32 = tf32 and a.dtype == torch.float32 and operands[0].is_cuda
        g = self.geometry
        return ConvProblem(
            direction, *tensors, g.stride, g.padding, g.dilation, g.groups, bias, tf32, deterministic, **epilogue
        )

    def bind(self, direction: str, operands: Sequence[Any], **epilogue: Any) -> tuple[Run, bool]:
        """Returns what runs the direction's problem outside autograd, and whether that may be cached."""
        shape, operands = self.result_shape(direction), [tensor for tensor in operands if tensor is not None]
        if 0 in shape or any(map(has_no_work, operands)):
            return lambda inputs: (inputs[0].new_zeros(shape),), True
        return self._runner(self.problem(direction, operands, **epilogue), operands[0].device)

    def bind_with_bias(self, x: Tensor, dy: Tensor) -> tuple[Run, bool] | None:
        """Like `bind` for wgrad, with the bias gradient as a second output. None where that does not pay."""
        if has_no_work(x) or has_no_work(dy):
            return None
        plain = self.problem(BACKWARD_WEIGHTS, (x, dy))
        assert isinstance(plain, ConvProblem)
        fused = with_bias_gradient(plain, dy.device, self.settings)
        return self._runner(fused, dy.device) if fused else None

    def _runner(self, problem: ConvProblem | BiasProblem, device: torch.device) -> tuple[Run, bool]:
        return self.with_pytorchs_strides(problem, *runner(problem, device, self.settings))

    def with_pytorchs_strides(self, problem: ConvProblem | BiasProblem, run: Run, cacheable: bool) -> tuple[Run, bool]:
        direction, shape = problem.direction, problem.outputs[0].shape
        # PyTorch tells the memory format by the strides of dimensions of size 1 too, which a problem normalises.
        strides = layout_strides(shape, self.gives_channels_last(direction))
        if is_traced() or problem.outputs[0].strides == strides:
            return run, cacheable

        def with_strides(inputs: Tensors) -> Tensors:
            outputs = run(inputs)
            outputs[0].as_strided_(shape, strides)
            return outputs

        return with_strides, cacheable

    def run(self, direction: str, *operands: Any) -> Tensor:
        """Computes one direction, differentiably."""
        return dispatch(self._resolve, operands, (direction,), self.settings)  # type: ignore[no-any-return]

    def gradients(self, direction: str, wanted: tuple[str, ...], dy: Tensor, a: Any, b: Any) -> Gradients:
        """The gradients of a direction's `wanted` operands, differentiably. An operand that none needs may be None."""
        return dispatch(self.resolve_gradients, (dy, a, b), (direction, wanted), self.settings)  # type: ignore[no-any-return]

    def resolve_gradients(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        """The `Resolve` of `gradients`, with which one look-up serves up to three problems."""
        (direction, wanted), steps, cacheable = arguments, [], True
        if direction == FORWARD and {"b", "bias"} <= {*wanted} and (found := self._with_bias(tensors, wanted)):
            return found
        for name, (adjoint, *operands) in _ADJOINTS[direction].items():
            if name in wanted:
                pick = picker(("dy", "a", "b"), operands)
                step, may_cache = self._resolve(pick(tensors), (adjoint,), settings)
                steps.append((f"d{name}", step, pick))
                cacheable &= may_cache
        return lambda *given: {name: step(*pick(given)) for name, step, pick in steps}, cacheable

    def _with_bias(
        self, tensors: Sequence[Any], wanted: tuple[str, ...]
    ) -> tuple[Callable[..., Gradients], bool] | None:
        """Resolves `gradients` so that the wgrad kernel sums the bias gradient too. None where that does not pay."""
        dy, x, _ = tensors
        check_has_memory("a gradient", dy)
        if not (bound := self.bind_with_bias(x, dy)):
            return None
        (wgrad, may_cache), others = bound, tuple(name for name in wanted if name not in ("b", "bias"))
        dgrad, cacheable = self.resolve_gradients(tensors, (FORWARD, others), self.settings)

        def run(dy: Tensor, x: Tensor, w: Any) -> Gradients:
            found = dgrad(dy, x, w)
            if is_differentiating(dy, x):
                return {**found, "db": self.run(BACKWARD_WEIGHTS, x, dy), "dbias": self.run(BIAS, dy)}
            dw, dbias = wgrad((x, dy))
            return {**found, "db": dw, "dbias": dbias}

        return run, cacheable and may_cache

    def _resolve(
        self, operands: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Tensor], bool]:
        for tensor in operands:
            if tensor is not None:
                check_has_memory("a gradient", tensor)
        (direction,) = arguments
        return ConvStep(self, direction, dict(zip(OPERANDS, operands, strict=False))).resolved()


def input_names(tensors: Iterable[tuple[str, Any]]) -> list[str]:
    """The names of a call's present tensors, in the order of its problem's inputs. Further sources follow the first."""
    first, *rest = (name for name, tensor in tensors if tensor is not None)
    return [first, *sorted(rest, key=lambda name: name not in SOURCE_NAMES)]


class ConvStep(Differentiable, node="SolventConvolution"):
    """One direction of a layer, bound to the shapes, strides and alignment of its tensors."""

    constants = ("mean", "invstd")

    def __init__(
        self,
        layer: ConvLayer,
        direction: str,
        tensors: Given,
        scalars: Sequence[str] = (),
        measuring: tuple[Run, bool] | None = None,
        **epilogue: Any,
    ) -> None:
        """`tensors` has the `OPERANDS`, and then those of a fused problem's `epilogue`.

        `measuring` runs in place of the problem's own solution, and gives a norm's statistics as further results.
        """
        results = ("y", *self.constants) if measuring else ("y",)
        self.layer, self.direction = layer, direction
        inputs = input_names(tensors.items())
        super().__init__(
            *(measuring or layer.bind(direction, [tensors.get(name) for name in OPERANDS], **epilogue)),
            names=tuple(tensors),
            scalars=scalars,
            inputs=(*inputs, "alpha", "beta") if epilogue.get("scaled") else inputs,
            outputs=results,
            results=results,
        )

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        """Each operand's gradient needs only the other operand."""
        return {name: name for name, other in (("a", "b"), ("b", "a")) if other in wanted and name in self.names}

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        if self.direction != BIAS:
            return self.layer.gradients(self.direction, wanted, given["dy"], given.get("a"), given.get("b"))
        shape = self.layer.geometry.output
        return {"da": given["dy"][: shape[1]].view(-1, *(1,) * (len(shape) - 2)).expand(shape)}

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        run, direction = self.layer.run, self.direction
        if direction == BIAS:
            return run(BIAS, given["da"])
        return run(direction, given["da"], given["b"], given.get("dbias")) + run(direction, given["a"], given["db"])


def with_own_input(call: Callable[..., Tensor], layer: ConvLayer) -> Callable[..., Tensor]:
    """Makes `call` save a copy of its input where "same" pads unevenly.

    PyTorch saves a padded copy there, so programs may change the input before the backward pass.
    """
    if not layer.geometry.is_uneven:
        return call
    return lambda x, w, *rest: call(x.clone() if is_differentiating(w) else x, w, *rest)
