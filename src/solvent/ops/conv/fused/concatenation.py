"""Differentiates a layer whose input is a concatenation that is never stored.

The sources' gradients are views of one dgrad result, and wgrad runs once for each source.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.autograd import Gradients
from solvent.framework.named_problem import Given
from solvent.ops.conv.autograd import SOURCE_NAMES, ConvLayer
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.ops.conv.problem import FORWARD


class SourceLayers:
    """A layer, and its part for each source. Only sources that divide the channels have a weight gradient."""

    def __init__(self, layer: ConvLayer, sources: Sequence[TensorSpec], dim: int) -> None:
        self.sizes, g = [spec.shape[dim] for spec in sources], layer.geometry
        self._parts = [
            replace(layer, geometry=replace(g, x=spec.shape, w=(g.w[0], spec.shape[1], *g.w[2:]))) for spec in sources
        ]

    def gradients(self, wanted: tuple[str, ...], dy: Tensor, sources: Tensors) -> Gradients:
        """The weight's gradient, differentiably. The first source's wgrad may also sum a `wanted` bias's."""
        each = zip(self._parts, [wanted, *[("b",)] * (len(sources) - 1)], sources, strict=True)
        found = [part.gradients(FORWARD, names, dy, source, None) for part, names, source in each]
        return {**found[0], "db": torch.cat([gradients["db"] for gradients in found], 1)}


class ConcatenatedStep(FusedStep, node="SolventConcatenatedConvolution"):
    """A `FusedStep` whose `a` is the first source."""

    def __init__(self, layer: ConvLayer, *arguments: Any, **fields: Any) -> None:
        super().__init__(layer, *arguments, **fields)
        self._sources, self._dim = SOURCE_NAMES[: len(fields["sources"])], fields["cat_dim"]
        self._parts = SourceLayers(layer, fields["sources"], self._dim)

    def saved_for_backward(self, wanted: Collection[str]) -> Mapping[str, str]:
        saved = super().saved_for_backward(self._as_one(wanted))
        return {**saved, **{name: name for name in self._sources}} if "a" in saved else saved

    def gradients(self, given: Given, wanted: tuple[str, ...], scalars: Sequence[Any]) -> Gradients:
        found = super().gradients(given, self._as_one(wanted), scalars)
        if "da" not in found:
            return found
        views = found["da"].split(self._parts.sizes, self._dim)
        return {**found, **{f"d{name}": view for name, view in zip(self._sources, views, strict=True)}}

    def _layer_gradients(self, wanted: tuple[str, ...], dz: Tensor, given: Given) -> Gradients:
        if "b" not in wanted:
            return super()._layer_gradients(wanted, dz, given)
        others = tuple(name for name in wanted if name != "a")
        found = self._parts.gradients(others, dz, [given[name] for name in self._sources])
        return {**found, **super()._layer_gradients(("a",), dz, given)} if "a" in wanted else found

    def _as_one(self, wanted: Collection[str]) -> tuple[str, ...]:
        """The names with `a` for all sources."""
        return tuple(dict.fromkeys("a" if name in self._sources else name for name in wanted))
