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
from solvent.ops.batch_norm.autograd import backward_inputs, bind_gradients, gradients, skipped
from solvent.ops.batch_norm.problem import SAVED, BatchNormProblem
from solvent.ops.conv.autograd import OPERANDS, ConvLayer
from solvent.ops.conv.fused.batch_norm_sums import LINKED, NormKind, bind_applying, bind_gathering
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD, ConvProblem
from solvent.runtime.torch_internals import fast_apply, saved_tensor_hooks

Passes = Callable[..., Tensors]
"""Given input, weight, bias, residual, scale, shift, running mean and variance, eps and momentum, it returns the
convolution's output, the norm's, the saved mean and invstd, and perhaps the mask of a ReLU."""
_NORM_TENSORS = ("x", "y", "residual", "scale", "bias", *SAVED)
"""What the node can save for the norm, by the names in the norm's problem. Its `x` is the convolution's output."""
_UNLINKED = None, (None,) * len(LINKED)


class Training:
    """The forward pass. Call it with the arguments of `passes`, whose weight may be wider than the input, and one more.

    That last one holds `residual_grad`, and the `NormLink`s of the input and of the output. Each may be None. If the
    first is a list and the input needs a gradient, it gets a view of the input for the input's other users. The dgrad
    kernel then adds their gradient in its epilogue, which saves autograd a pass.
    """

    def __init__(self, layer: ConvLayer, passes: Passes, norm: BatchNormProblem) -> None:
        self.layer, self.passes, self.activation = layer, passes, norm.activation
        needed = (*backward_inputs(norm.activation, norm.named_inputs), *SAVED)
        self.saved_for_norm = picker(_NORM_TENSORS, needed)
        self.kind: NormKind | None = (
            None if "residual" in needed else (norm.activation and str(norm.activation), "y" in needed)
        )
        """None if the activation's slope needs the residual, which no dgrad kernel reads."""
        self.needs_shift = "bias" in needed
        self.given = ("dy", "residual_grad", *(f"linked {name}" for name in LINKED), "input", "weight", *needed)
        """The names of the results' gradients and of the saved tensors."""
        # The forward call's key vouches for the others. A parameter stands for all, which may have been moved since.
        self.keyed = self.given.index("scale" if norm.scale else "weight") + 1

    def __call__(self, x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Any:
        running_mean, running_var, eps, momentum, (residual_grad, *links) = rest
        constants = running_mean, running_var, eps, momentum
        if not is_differentiating(x, w, bias, residual, scale, shift):
            _, y, *_ = self.passes(x, w.to(x.dtype), bias, residual, scale, shift, *constants)
            return y
        if residual_grad is None or not x.requires_grad:
            return _apply(x, w, bias, residual, scale, shift, (self, constants, False, links))
        y, *residual_grad[:] = _apply(x, w, bias, residual, scale, shift, (self, constants, True, links))
        return y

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
        linked, norm_input = slice(2, 2 + len(LINKED)), self.given.index("x")
        if has_sums:
            assert self.kind
            norm, cacheable = bind_applying(self.kind, given["dy"], z, settings)
        else:
            norm, cacheable = bind_gradients(given, self.activation, _skipped(needs), settings)
        # The gradient of z is laid out as z is.
        residual, gathering = None if added is None else TensorSpec.of(added), None
        if input_kind and isinstance(conv := self.layer.problem(BACKWARD_DATA, (z, w), residual=residual), ConvProblem):
            gathering = bind_gathering(conv, input_kind, x, tensors[linked], settings)
        bound = [
            (gathering or self.layer.bind(BACKWARD_DATA, (z, w), residual=residual)) if needs[0] else (None, True),
            self.layer.bind(BACKWARD_WEIGHTS, (x, z)) if needs[1] else (None, True),
            self.layer.bind(BIAS, (z,)) if needs[2] else (None, True),
        ]
        dgrad, wgrad, bias_grad = (run for run, _ in bound)

        def convolution(dz: Any, added: Any, x: Tensor, w: Tensor, of_norm: Tensors, link: Any) -> tuple[Any, ...]:
            # Dgrad comes last, so that L2 holds some of its result for the next node.
            others = wgrad((x, dz))[0] if wgrad else None, bias_grad((dz,))[0] if bias_grad else None
            if not dgrad:
                return None, *others
            if gathering:
                return link.leave(dgrad(dz, w, added, x, *of_norm)), *others
            return dgrad((dz, w) if added is None else (dz, w, added))[0], *others

        def run(*items: Any) -> tuple[Gradients, Callable[..., Any]]:
            (dy, added, *_), (x, w, *_), (eps, sums) = items, items[linked.stop :], items[-2:]
            found = norm(dy, items[norm_input], eps, *sums) if has_sums else norm(*items[:-1])
            return found, functools.partial(convolution, found.get("dx"), added, x, w, items[linked])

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
            again = layer.run(FORWARD, x, w, bias)
            z = z + (again - again.detach())
        norm = {name: given[name] for name in ("dy", *_NORM_TENSORS) if name in given} | {"x": z}
        found = gradients(norm, self.activation, _skipped(needs), layer.settings, eps)
        wanted = tuple(itertools.compress(OPERANDS, needs))
        conv = layer.gradients(FORWARD, wanted, found["dx"].to(x.dtype), x, w) if wanted else {}
        return found, (conv.get("da") if added is None else conv["da"] + added, conv.get("db"), conv.get("dbias"))


def _skipped(needs: Sequence[bool]) -> str | None:
    """The norm's `skip`, given which of the node's arguments need gradients."""
    input, weight, bias, _, scale, shift, _ = needs
    return skipped(list(itertools.compress(("x", "scale", "bias"), (input or weight or bias, scale, shift))))


class SolventConvolutionBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, call: Any
    ) -> Any:
        training, (running_mean, running_var, eps, momentum), passes_input, (input_norm, output_norm) = call
        w = weight.to(x.dtype)
        z, y, mean, invstd, *mask = training.passes(
            x, w, bias, residual, scale, shift, running_mean, running_var, eps, momentum
        )
        has_hooks, offer = saved_tensor_hooks() is not None, input_norm and input_norm.accept()
        # A hook would get the norm's tensors twice.
        input_kind, linked = offer if offer and ctx.needs_input_grad[0] and not has_hooks else _UNLINKED
        if output_norm and training.kind and not has_hooks:
            vectors = scale, shift if training.needs_shift else None, mean, invstd
            output_norm.offer(training.kind, (z, mask[0] if mask else None, *vectors))
        ctx.save_for_backward(*linked, x, w, *training.saved_for_norm((z, y, residual, scale, shift, mean, invstd)))
        ctx.state = training, None if w is weight else weight, bias, eps, has_hooks
        ctx.links = input_norm, input_kind, output_norm
        if not passes_input:
            return y
        ctx.set_materialize_grads(False)
        return y, x

    @staticmethod
    def backward(ctx: Any, dy: Any, residual_grad: Any = None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return residual_grad, *[None] * 6
        (training, weight, bias, eps, has_hooks), needs = ctx.state, ctx.needs_input_grad
        tensors = dy, residual_grad, *ctx.saved_tensors
        input_norm, input_kind, output_norm = ctx.links
        sums = output_norm and output_norm.sums_of(dy)
        if has_hooks or is_differentiating(*tensors):
            given = dict(zip(training.given, tensors, strict=True))
            found, of_convolution = training.separately(given, needs, weight, bias, eps)
        else:
            settings, arguments = training.layer.settings, (needs, bool(sums), input_kind)
            found, finish = dispatch(
                training.resolve_backward, tensors, arguments, settings, eps, sums, keyed=training.keyed
            )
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
