"""The calls that replace the matched patterns in a graph. `patterns/` has a subclass for each pattern.

A call takes the input, and a keyword argument for each matched operator, named by its key in the match. What Solvent
refuses runs one operator at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvent.framework.fusion_patterns import Match, Trait
from solvent.ops.conv.fused.batch_norm_links import DeferredInput
from solvent.pytorch.passes.conversions import Layout
from solvent.pytorch.passes.effects import Usage, example
from solvent.pytorch.passes.operators import Fold, GraphOperator
from solvent.pytorch.passes.routing import REFUSALS, note_refusal

Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedOp(ABC):
    name: str
    """The operators' names, as the report shows them."""
    unfused: Mapping[str, Callable[[Tensor, Any], Tensor]]
    """For each operator in order, by its key, the function that runs it alone."""
    folds: Mapping[str, Fold]
    """For each operator of the prologue in order, by its key, what hands its work to the anchor."""
    channels_last: bool = False
    """Whether the layout pass has moved the call's images to channels last."""
    layout: Layout | None = None
    """The layout of PyTorch's result, where Solvent's may differ. Ignored once the layout pass has moved the call."""

    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        """The values of a subclass's own fields. The graph still has the calls of every match."""
        return {}

    @property
    def __name__(self) -> str:
        return self.name.replace(" + ", "_").partition(":")[0]

    def __call__(self, x: Tensor, **arguments: Any) -> Any:
        try:
            y = self._with_prologue(x, arguments) if self.folds else self._fused(x, **arguments)
        except REFUSALS as error:
            note_refusal(error)
            y = self._one_by_one(x, self.unfused, arguments)
        return self.layout(y) if self.layout and not self.channels_last else y

    def _with_prologue(self, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Folds the prologue from the anchor outwards. An operator that declines runs alone, with those before it."""
        left = list(self.folds)
        rest = {key: argument for key, argument in arguments.items() if key not in self.folds}
        while left and (folded := self.folds[left[-1]](x, arguments[left[-1]], rest)) is not None:
            rest = folded
            left.pop()
        return self._fused(self._one_by_one(x, left, arguments), **rest)

    def _one_by_one(self, x: Tensor, keys: Iterable[str], arguments: dict[str, Any]) -> Tensor:
        for key in keys:
            x = self.unfused[key](x, arguments[key])
        return x

    @abstractmethod
    def _fused(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Runs the pattern on Solvent. Its parameters are the keys that the table's patterns have for this anchor."""

    def _is_1d_in_channels_last(self, x: Tensor) -> bool:
        """The norms know channels last only from two spatial dimensions on, so such an image gets a height of 1."""
        return self.channels_last and x.dim() == 3


def with_height(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.unsqueeze(2)


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedConvolution(FusedOp):
    """A call whose anchor is a convolution."""

    dtype: torch.dtype
    """The operands' type, after autocast."""
    trains_norm: bool

    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        trains_norm = any(Trait.TRAINING in each.traits for each in match.operators.values())
        return {"dtype": example(match.anchor.node).dtype, "trains_norm": trains_norm}

    def _one_by_one(self, x: Tensor, keys: Iterable[str], arguments: dict[str, Any]) -> Tensor:
        link = arguments.get("input_norm")
        return super()._one_by_one(link.applied(x) if isinstance(link, DeferredInput) else x, keys, arguments)


def layer_with_height(layer: Arguments) -> Arguments:
    def extended(sizes: Any, first: int) -> Any:
        return sizes if isinstance(sizes, str) else (first, sizes[0] if isinstance(sizes, list | tuple) else sizes)

    weight, bias, stride, padding, dilation, transposed, output_padding, groups = layer
    windows = extended(stride, 1), extended(padding, 0), extended(dilation, 1)
    return weight.unsqueeze(2), bias, *windows, transposed, extended(output_padding, 0), groups
