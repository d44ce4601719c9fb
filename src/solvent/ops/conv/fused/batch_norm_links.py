"""What the calls of convolutions with batch norms in training hand to each other, so that they can share passes.

Each call stays a node of its own in autograd's graph. A graph pass makes these objects anew for every forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.options import CURRENT, Options
from solvent.framework.dispatch import dispatch
from solvent.ops.batch_norm.arguments import problem_of
from solvent.ops.batch_norm.problem import FORWARD, SAVED
from solvent.ops.conv.fused.batch_norm_stats import applying
from solvent.ops.conv.fused.prologue import SourceChanges, source_fields, stored_result
from solvent.ops.conv.prologue import VECTORS

SHORTCUT = tuple(f"shortcut_{name}" for name in ("input", "scale", *SAVED))
LINKED = ("norm_input", "mask", "scale", "shift", *SAVED, *SHORTCUT)
"""The tensors of a norm that the next convolution saves too, by their names in a `SumsProblem`."""
NormKind = tuple[str | None, bool]
"""A norm's activation, and whether that is a ReLU after a residual."""


class NormLink:
    """Joins a batch or group norm to the convolution that reads its output, whose dgrad kernel may gather its sums.

    The convolution returns a gradient that the norm can use with or without those sums. So other users of the output,
    partial backward passes and double backward need no special care. But that gradient may have a ReLU's slope
    applied, so the output must be hidden from the user.
    """

    __slots__ = ("_gathered", "_offer")

    def __init__(self) -> None:
        self._offer: tuple[NormKind, Sequence[Any]] | None = None
        self._gathered: Tensors | None = None

    @property
    def source(self) -> SourceChanges | None:
        """What the convolution must apply to its input."""
        return None

    def offer(self, kind: NormKind, tensors: Sequence[Any]) -> None:
        """The norm's forward pass leaves the `LINKED` tensors."""
        self._offer = kind, tensors

    def accept(self) -> tuple[NormKind, Sequence[Any]] | None:
        offer, self._offer = self._offer, None
        return offer

    def leave(self, outputs: Tensors) -> Tensor:
        """Keeps a gradient and what follows from it, and returns the gradient. Autograd adds to none that is held."""
        self._gathered = outputs
        return outputs[0]

    def sums_of(self, dy: Tensor) -> Tensors | None:
        """What was left with a gradient, if that is the whole of `dy`.

        A convolution leaves the other outputs of its `SumsProblem`. For a `DeferredNorm`, it is dx, dscale and dbias.
        """
        gathered, self._gathered, self._offer = self._gathered, None, None
        return gathered[1:] if gathered and gathered[0] is dy else None


class DeferredNorm(NormLink):
    """Joins a shortcut's batch norm to the block's last one, whose passes then serve both.

    If `vectors` is set, the shortcut's call has returned the norm's input in place of its output. The gradient that it
    gets is still the output's.
    """

    __slots__ = ("vectors",)

    def __init__(self) -> None:
        super().__init__()
        self.vectors: Sequence[Any] = ()
        """The scale, shift, mean and invstd."""

    def applied(self, returned: Tensor) -> Tensor:
        """The norm's output, given what its call returned."""
        return _Normalize.apply(returned, self.vectors) if self.vectors else returned  # type: ignore[no-untyped-call]


class DeferredInput(NormLink):
    """Joins a norm in training, with its activation, to the one convolution that reads it. That applies it as it loads.

    If `vectors` is set, the norm's call has returned its input in place of its result, as for a `DeferredNorm`.
    """

    __slots__ = ("activation", "vectors")

    def __init__(self, activation: str | None) -> None:
        super().__init__()
        self.activation = activation
        self.vectors: Sequence[Any] = ()
        """The scale, shift, mean and invstd."""

    @property
    def source(self) -> SourceChanges | None:
        if not self.vectors:
            return None
        scale, shift, mean, invstd = (v if v is None else v.detach().view(-1, v.shape[-1]) for v in self.vectors)
        return SourceChanges(mean, invstd, None, scale, shift, activation=self.activation, is_deferred=True)

    def applied(self, returned: Tensor) -> Tensor:
        """The norm's result, given what its call returned."""
        if not (source := self.source):
            return returned
        vectors = dict(zip(VECTORS, source, strict=False))
        return stored_result(source_fields(returned, source)["prologue"], returned, vectors)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, vectors: Sequence[Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        return dispatch(_resolve, (x, *vectors), (), CURRENT.get())  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def _resolve(tensors: Sequence[Any], _: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Tensor], bool]:
    x, scale, shift, *_statistics = tensors
    run, cacheable = applying(problem_of(FORWARD, x, scale=scale, bias=shift, saved=True), x.device, settings)
    return lambda x, *vectors: run(x, None, *vectors)[0], cacheable


class Links(NamedTuple):
    """How one call is joined to others."""

    residual_grad: list[Tensor] | None = None
    """May get a view of the input for the input's other users, whose gradient the dgrad kernel then adds."""
    input_norm: NormLink | None = None
    output_norm: NormLink | None = None
    deferred: DeferredNorm | DeferredInput | None = None
    """For a call whose result is only another's residual, or only another's input."""
    residual_norm: DeferredNorm | None = None
    sources: Sequence[Tensor] = ()
    """The tensors of an input that is a concatenation: see `batch_norm_sources`."""


NO_LINKS = Links()
