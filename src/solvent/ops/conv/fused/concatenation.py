"""Differentiates a layer whose input is a concatenation that is never stored.

The sources' gradients are views of one dgrad result, and wgrad runs once for each source.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.framework.autograd import Gradients
from solvent.framework.named_problem import Given
from solvent.ops.conv.autograd import SOURCE_NAMES, ConvLayer
from solvent.ops.conv.fused_autograd import FusedStep


class ConcatenatedStep(FusedStep, node="SolventConcatenatedConvolution"):
    """A `FusedStep` whose `a` is the first source. If the weight needs a gradient, the sources divide the channels."""

    def __init__(self, layer: ConvLayer, *arguments: Any, **fields: Any) -> None:
        super().__init__(layer, *arguments, **fields)
        specs, self._dim, g = fields["sources"], fields["cat_dim"], layer.geometry
        self._sources, self._sizes = SOURCE_NAMES[: len(specs)], [spec.shape[self._dim] for spec in specs]
        self._parts = [
            replace(layer, geometry=replace(g, x=spec.shape, w=(g.w[0], spec.shape[1], *g.w[2:]))) for spec in specs
        ]

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        saved = super().saved_for_backward(self._as_one(wanted))
        return {**saved, **{name: name for name in self._sources}} if "a" in saved else saved

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        found = super().gradients(given, self._as_one(wanted), scalars)
        if "da" not in found:
            return found
        views = found["da"].split(self._sizes, self._dim)
        return {**found, **{f"d{name}": view for name, view in zip(self._sources, views, strict=True)}}

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        if "b" not in wanted:
            return super()._layer_gradients(wanted, dz, given)
        asked = [tuple(name for name in wanted if name != "a"), *[("b",)] * (len(self._parts) - 1)]
        each = zip(self._parts, asked, self._sources, strict=True)
        parts = [part.gradients(self.direction, names, dz, given[source], None) for part, names, source in each]
        dgrad = super()._layer_gradients(("a",), dz, given) if "a" in wanted else {}
        return {**parts[0], **dgrad, "db": torch.cat([found["db"] for found in parts], 1)}

    def _as_one(self, wanted: Collection[str]) -> tuple[str, ...]:
        """The names with `a` for all sources."""
        return tuple(dict.fromkeys("a" if name in self._sources else name for name in wanted))
