"""A batch norm in training that follows no convolution, and that the next one applies. See `DeferredInput`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.calls import is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.ops.batch_norm.arguments import SCALARS, check, is_plain, number
from solvent.ops.batch_norm.autograd import BatchNormStep
from solvent.ops.batch_norm.problem import SAVED
from solvent.ops.batch_norm.statistics import batch_statistics
from solvent.ops.conv.fused.batch_norm_links import SHORTCUT, DeferredInput
from solvent.ops.conv.fused.batch_norm_sums import bind_applying
from solvent.runtime.torch_internals import saved_tensor_hooks


def deferred_batch_norm(x: Tensor, vectors: Sequence[Any], momentum: Any, eps: Any, link: DeferredInput) -> Any:
    """Gathers the statistics, and returns x in place of the result. None, with nothing done, if the norm must run.

    `vectors` are the running mean and variance, the scale and the shift.
    """
    mean, var, scale, shift = vectors
    if is_differentiating(mean, var):  # which includes forward mode
        return None
    scalars = number(eps, "eps"), number(momentum, "momentum"), link
    return dispatch(_resolve, (x, None, scale, shift, mean, var), (link.activation,), CURRENT.get(), *scalars)


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x, _, scale, shift, mean, var), (name,) = tensors, arguments
    check({"input": x, "weight": scale, "bias": shift, "running_mean": mean, "running_var": var})
    types = {vector.dtype for vector in (scale, shift) if vector is not None}
    is_usual = x.numel() > x.shape[1] and len(types) < 2 and all(map(is_plain, (scale, shift, mean, var)))
    if not (is_usual and TensorSpec.of(x) == TensorSpec.dense(tuple(x.shape), x.dtype, True)):
        return lambda *_: None, True
    return _DeferredStep(tensors, name, settings).resolved()


class _DeferredStep(BatchNormStep, node="SolventDeferredBatchNorm"):
    def __init__(self, tensors: Sequence[Any], name: str | None, settings: Options) -> None:
        activation, scalars = Activation.parse(name) if name else None, (*SCALARS, "link")
        super().__init__(self._measure, True, tensors, activation, settings, statistics=SAVED, scalars=scalars)
        self._inputs, self._kind = tuple, (str(activation) if activation else None, False)

    def _measure(self, arguments: Sequence[Any]) -> Tensors:
        x, _, scale, shift, running_mean, running_var, eps, momentum, link = arguments
        mean, invstd = batch_statistics(x, running_mean, running_var, momentum, eps)
        link.vectors = scale, shift, mean, invstd
        if saved_tensor_hooks() is None:  # a hook would get the tensors twice
            linked = x, None, scale, shift if self.activation else None, mean, invstd, *[None] * len(SHORTCUT)
            link.offer(self._kind, linked)
        return x.detach(), mean, invstd

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        *numbers, link = scalars
        if not (sums := link.sums_of(given["dy"])) or is_differentiating(*given.values()):
            return super().gradients(given, wanted, numbers)
        return dispatch(self._resolve_applying, (given["dy"], given["x"]), (), self.settings, numbers[0], sums)  # type: ignore[no-any-return]

    def _resolve_applying(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Gradients], bool]:
        return bind_applying(self._kind, dict(zip(("dy", "x"), tensors, strict=True)), settings)
