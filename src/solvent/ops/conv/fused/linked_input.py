"""A convolution without a norm of its own, whose dgrad kernel may gather the backward sums of the norm before it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from solvent.core.calls import check_has_memory, is_differentiating
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.framework.autograd import Gradients
from solvent.framework.binding import Picker
from solvent.framework.dispatch import dispatch
from solvent.framework.named_problem import Given
from solvent.ops.conv.fused.batch_norm_links import LINKED, NormKind, NormLink
from solvent.ops.conv.fused.batch_norm_sums import bind_gathering
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.ops.conv.problem import BACKWARD_DATA, ConvProblem
from solvent.runtime.torch_internals import saved_tensor_hooks

_SAVED = tuple(f"linked {name}" for name in ("norm_output", *LINKED))


@dataclass(slots=True)
class InputNorm:
    """A norm's offer, on its way to the convolution's node."""

    link: NormLink
    kind: NormKind
    tensors: Sequence[Any]
    """The `LINKED` tensors, until the node has saved them."""

    @classmethod
    def accept(cls, link: NormLink) -> InputNorm | None:
        offer = link.accept()
        return cls(link, *offer) if offer and saved_tensor_hooks() is None else None  # a hook would get them twice


class LinkedStep(FusedStep, node="SolventLinkedConvolution"):
    """A `FusedStep` that takes an `InputNorm` before alpha."""

    scalar_names = ("input_norm", *FusedStep.scalar_names)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        return {**super().saved_for_backward(wanted), **dict.fromkeys(_SAVED, "input_norm")}

    def saver(self, sources: Sequence[str]) -> Picker:
        pick = super().saver([*sources[: -len(_SAVED)], "a", "input_norm"])

        def save(values: Sequence[Any]) -> Sequence[Any]:
            *own, x, norm = pick(values)
            (_, needs_output), linked, norm.tensors = norm.kind, norm.tensors, ()
            return *own, x if needs_output else linked[0], *linked

        return save

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        return super().gradients({**given, "input_norm": scalars[0]}, wanted, scalars[1:])

    def tangent(self, given: Given, scalars: Sequence[Any]) -> Tensor:
        return super().tangent(given, scalars[1:])

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        if "a" not in wanted or is_differentiating(dz, given["b"]):
            return super()._layer_gradients(wanted, dz, given)
        # Dgrad comes last, so that L2 holds some of its result for the norm.
        found = super()._layer_gradients(wanted[1:], dz, given) if wanted[1:] else {}
        norm, tensors = given["input_norm"], (dz, given["b"], *map(given.get, _SAVED))
        return {**found, "da": dispatch(self._resolve_dgrad, tensors, (norm.kind,), self.layer.settings, norm.link)}

    def _resolve_dgrad(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Tensor], bool]:
        (dz, w, y, *linked), (kind,) = tensors, arguments
        check_has_memory("a gradient", dz)
        conv = self.layer.problem(BACKWARD_DATA, (dz, w))
        assert isinstance(conv, ConvProblem)
        if not (gathering := bind_gathering(conv, kind, y, linked, settings)):
            plain, cacheable = self.layer.bind(BACKWARD_DATA, (dz, w))
            return lambda *given: plain(given[:2])[0], cacheable
        run: Callable[..., Tensors] = gathering[0]
        return lambda dz, w, *rest: rest[-1].leave(run(dz, w, None, *rest[:-1])), gathering[1]
