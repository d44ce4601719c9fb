"""A convolution and its batch norm in training, as one node of autograd's graph.

Without a CUDA graph a training step waits for the host, which pays for each node. This node replaces three: the
weight's cast and the two layers. It has an autograd function of its own, because it frees saved tensors early and
passes its input through.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.binding import picker
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.framework.vendor_solver import copy_as
from solvent.ops.batch_norm.autograd import backward_inputs, bind_gradients, gradients, skipped
from solvent.ops.batch_norm.problem import SAVED, BatchNormProblem
from solvent.ops.conv.autograd import OPERANDS, ConvLayer
from solvent.ops.conv.fused.batch_norm_links import LINKED, SHORTCUT, NormKind
from solvent.ops.conv.fused.batch_norm_sums import bind_applying, bind_gathering
from solvent.ops.conv.fused.normalized_input import NormalizedLayer
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD, ConvProblem
from solvent.ops.conv.prologue import VECTORS, Prologue
from solvent.runtime.torch_internals import fast_apply, saved_tensor_hooks

Passes = Callable[..., Sequence[Any]]
"""Given input, weight, bias, residual, scale, shift, running mean and variance, any prologue's `VECTORS`, eps, momentum
and the `Links`, it returns the convolution's output, the norm's, the mean and invstd, a ReLU's mask or None, and
`Training.more`."""
_NORM_TENSORS = ("x", "y", "residual", "scale", "bias", *SAVED)
"""What the node can save for the norm, by the names in the norm's problem. Its `x` is the convolution's output."""
_UNLINKED = None, (None,) * len(LINKED)


class Training:
    """The forward pass. Call it with the arguments of `passes`, whose weight may be wider than the input."""

    more: tuple[str, ...] = ()
    """The names of further results of `passes`, which are saved."""
    summed = "x"
    """The tensor over which the norm's backward sums are taken."""

    def __init__(
        self, layer: ConvLayer, passes: Passes, norm: BatchNormProblem, prologue: Prologue | None = None
    ) -> None:
        """`prologue` is that of a `DeferredInput`."""
        self.layer, self.passes, self.activation = layer, passes, norm.activation
        self._normalized = NormalizedLayer(layer, prologue) if prologue else None
        self._vectors = tuple(prologue.vectors) if prologue else ()
        names = *_NORM_TENSORS, "mask", *self.more, *(VECTORS if prologue else ())
        needed = *backward_inputs(norm.activation, norm.named_inputs), *SAVED, *self.more, *self._vectors
        self.saved_for_norm = picker(names, needed)
        offered = self.summed, "mask", "scale", "bias" if "bias" in needed else "none", *SAVED, *SHORTCUT
        self.offered = picker((*names, "none"), [name if name in names else "none" for name in offered])
        self.kind: NormKind | None = None
        """None if the activation's slope needs the residual, which no dgrad kernel reads."""
        if "residual" not in needed:
            self.kind = str(norm.activation) if norm.activation else None, "y" in needed
        self.given = ("dy", "residual_grad", *(f"linked {name}" for name in LINKED), "input", "weight", *needed)
        """The names of the results' gradients and of the saved tensors."""
        # The forward call's key vouches for the others. A parameter stands for all, which may have been moved since.
        self.keyed = self.given.index("scale" if norm.scale else "weight") + 1

    def __call__(self, x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Any:
        if not is_differentiating(x, w, bias, residual, scale, shift):
            return self.passes(x, w.to(x.dtype), bias, residual, scale, shift, *rest)[1]
        residual_grad = rest[-1].residual_grad
        if residual_grad is None or not x.requires_grad:
            return _apply(x, w, bias, residual, scale, shift, (self, rest, False))
        y, *residual_grad[:] = _apply(x, w, bias, residual, scale, shift, (self, rest, True))
        return y

    def bind_norm(
        self, given: Given, needs: Sequence[bool], has_sums: bool, settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        """What gives the norm's gradients from the values of `given`, eps and any gathered sums."""
        if has_sums:
            assert self.kind
            return bind_applying(self.kind, given, settings)
        run, cacheable = bind_gradients(given, self.activation, _skipped(needs), settings)
        return lambda *items: run(*items[:-1]), cacheable

    def at_activation(self, given: Given) -> Tensor:
        """The gradient of the activation's output, differentiably."""
        return given["dy"]  # type: ignore[no-any-return]

    def resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Any], bool]:
        """Binds all passes of the backward call at once, outside autograd.

        The call that it returns runs only the norm's pass. That gives the norm's gradients, and a function for the
        convolution's that holds none of the norm's tensors. The `arguments` are which gradients are needed, whether the
        norm's sums are gathered already, and the kind of the norm before the convolution, if that is linked.
        """
        (needs, has_sums, input_kind), given = arguments, dict(zip(self.given, tensors, strict=True))
        x, w, z, added = given["input"], given["weight"], given["x"], given["residual_grad"]
        linked, (norm, cacheable) = slice(2, 2 + len(LINKED)), self.bind_norm(given, needs, has_sums, settings)
        # The gradient of z is laid out as z is. The fast dgrad kernels add only a gradient in their own layout.
        residual = None if added is None else TensorSpec.dense(tuple(x.shape), x.dtype, self.layer.channels_last)
        is_copied, gathering = added is not None and TensorSpec.of(added) != residual, None
        if input_kind and isinstance(conv := self.layer.problem(BACKWARD_DATA, (z, w), residual=residual), ConvProblem):
            gathering = bind_gathering(conv, input_kind, x, tensors[linked], settings)
        loading = self._normalized.loading if self._normalized else self.layer
        both = loading.bind_with_bias(x, z) if needs[1] and needs[2] else None
        bound: list[tuple[Any, bool]] = [
            (gathering or self.layer.bind(BACKWARD_DATA, (z, w), residual=residual)) if needs[0] else (None, True),
            (both or loading.bind(BACKWARD_WEIGHTS, (x, z))) if needs[1] else (None, True),
            self.layer.bind(BIAS, (z,)) if needs[2] and not both else (None, True),
        ]
        dgrad, wgrad, bias_grad = (run for run, _ in bound)
        vectors = slice(len(self.given) - len(self._vectors), len(self.given))

        def convolution(
            dz: Any, added: Any, x: Tensor, w: Tensor, of_norm: Tensors, of_x: Tensors, link: Any
        ) -> tuple[Any, ...]:
            # Dgrad comes last, so that L2 holds some of its result for the next node.
            dw, *dbias = wgrad((x, dz, *of_x)) if wgrad else (None,)
            others = dw, *(dbias or (bias_grad((dz,)) if bias_grad else (None,)))
            if not dgrad:
                return None, *others
            if is_copied:
                added = copy_as(added, residual)  # type: ignore[arg-type]
            if gathering:
                return link.leave(dgrad(dz, w, added, x, *of_norm)), *others
            return dgrad((dz, w) if added is None else (dz, w, added))[0], *others

        def run(*items: Any) -> tuple[Gradients, Callable[..., Any]]:
            found, added, (x, w, *_) = norm(*items), items[1], items[linked.stop :]
            return found, functools.partial(convolution, found.get("dx"), added, x, w, items[linked], items[vectors])

        return run, cacheable and all(may_cache for _, may_cache in bound)

    def separately(
        self, given: Given, needs: Sequence[bool], weight: Any, bias: Any, eps: float
    ) -> tuple[Gradients, tuple[Any, ...]]:
        """The norm's gradients and the convolution's, by calls that look at their own tensors and are differentiable.

        `weight` is the one from before the cast, if there was a cast.
        """
        layer, x, w, z, added = self.layer, given["input"], given["weight"], given["x"], given["residual_grad"]
        if torch.is_grad_enabled():  # what was saved must depend on the arguments again
            if weight is not None:  # it may have been updated since, so it gives only the gradient's path
                cast = weight.to(x.dtype)
                w = w + (cast - cast.detach())
            again = layer.run(FORWARD, self._normalized.stored(x, given) if self._normalized else x, w, bias)
            z = z + (again - again.detach())
        norm = {name: given[name] for name in _NORM_TENSORS if name in given} | {
            "x": z,
            "dy": self.at_activation(given),
        }
        found = gradients(norm, self.activation, _skipped(needs), layer.settings, eps)
        if given.keys().isdisjoint(("y", "residual")):  # any residual's gradient is dy itself
            found = {name: gradient for name, gradient in found.items() if name != "dresidual"}
        wanted = tuple(itertools.compress(OPERANDS, needs))
        conv: Gradients = {}
        if wanted and self._normalized:
            conv = self._normalized.gradients(wanted, found["dx"].to(x.dtype), x, w, given)
        elif wanted:
            conv = layer.gradients(FORWARD, wanted, found["dx"].to(x.dtype), x, w)
        return found, (conv.get("da") if added is None else conv["da"] + added, conv.get("db"), conv.get("dbias"))


class WithShortcut(Training):
    """A block's last norm, which shares both passes of a `DeferredNorm` in its residual."""

    more = SHORTCUT


class Shortcut(Training):
    """A `DeferredNorm`, whose gradients the block's last norm may have computed."""

    def bind_norm(
        self, given: Given, needs: Sequence[bool], has_sums: bool, settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        if not has_sums:
            return super().bind_norm(given, needs, has_sums, settings)
        return lambda *items: dict(zip(("dx", "dscale", "dbias"), items[-1], strict=True)), True


def _skipped(needs: Sequence[bool]) -> str | None:
    """The norm's `skip`, given which of the node's arguments need gradients."""
    input, weight, bias, _, scale, shift, _ = needs
    return skipped(list(itertools.compress(("x", "scale", "bias"), (input or weight or bias, scale, shift))))


class SolventConvolutionBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, call: Any
    ) -> Any:
        training, rest, passes_input = call
        (_, _, *vectors, eps, _, links), w, has_hooks = rest, weight.to(x.dtype), saved_tensor_hooks() is not None
        z, y, *others = training.passes(x, w, bias, residual, scale, shift, *rest)
        results = z, y, residual, scale, shift, *others, *vectors, None
        offer = links.input_norm and links.input_norm.accept()
        # A hook would get the norm's tensors twice.
        input_kind, linked = offer if offer and ctx.needs_input_grad[0] and not has_hooks else _UNLINKED
        if links.output_norm and training.kind and not has_hooks:
            links.output_norm.offer(training.kind, training.offered(results))
        ctx.save_for_backward(*linked, x, w, *training.saved_for_norm(results))
        ctx.state = training, None if w is weight else weight, bias, eps, has_hooks
        ctx.links = links.input_norm, input_kind, links.output_norm or links.deferred, links.residual_norm
        ctx.set_materialize_grads(False)
        if not passes_input:
            return y
        return y, x.detach()  # autograd's own view of x would lose the stride by which a batch of 1 shows its layout

    @staticmethod
    def backward(ctx: Any, dy: Any, residual_grad: Any = None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return residual_grad, *[None] * 6
        (training, weight, bias, eps, has_hooks), needs = ctx.state, ctx.needs_input_grad
        tensors = dy, residual_grad, *ctx.saved_tensors
        input_norm, input_kind, output_norm, residual_norm = ctx.links
        sums = output_norm and output_norm.sums_of(dy)
        if has_hooks or is_differentiating(*tensors):
            given = dict(zip(training.given, tensors, strict=True))
            found, of_convolution = training.separately(given, needs, weight, bias, eps)
        else:
            settings, arguments = training.layer.settings, (needs, bool(sums), input_kind)
            found, finish = dispatch(
                training.resolve_backward, tensors, arguments, settings, eps, sums, keyed=training.keyed
            )
            if of_shortcut := found.get("shortcut"):
                residual_norm.leave((dy, *of_shortcut))
            del tensors
            ctx.maybe_clear_saved_tensors()  # frees the convolution's output before its input's gradient is allocated
            of_convolution = finish(input_norm)
        _, _, _, wants_residual, wants_scale, wants_shift, _ = needs
        return (
            *of_convolution,
            found.get("dresidual", dy) if wants_residual else None,
            found["dscale"] if wants_scale else None,
            found["dbias"] if wants_shift else None,
            None,
        )


_apply = fast_apply(SolventConvolutionBatchNorm)
