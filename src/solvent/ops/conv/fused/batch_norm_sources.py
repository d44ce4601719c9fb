"""A convolution of several sources and its batch norm, in training.

The node is the usual one. Its input is a placeholder with the concatenation's shape, which takes dgrad's result and
hands each source its part. The sources themselves come with the `Links`, and are saved for the weight's gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.framework.autograd import Gradients
from solvent.framework.binding import picker
from solvent.framework.cat import placeholder_for
from solvent.framework.named_problem import Given
from solvent.ops.batch_norm.problem import BatchNormProblem
from solvent.ops.conv.autograd import SOURCE_NAMES, ConvLayer
from solvent.ops.conv.fused.batch_norm_autograd import Passes, Training
from solvent.ops.conv.fused.batch_norm_stats import applying, measuring
from solvent.ops.conv.fused.concatenation import SourceLayers
from solvent.ops.conv.prologue import VECTORS


class _Training(Training):
    def __init__(self, layer: ConvLayer, passes: Passes, norm: BatchNormProblem, parts: SourceLayers) -> None:
        self.more, self._parts = SOURCE_NAMES[: len(parts.sizes)], parts
        super().__init__(layer, passes, norm)

    def resolve_backward(
        self, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
    ) -> tuple[Callable[..., Any], bool]:
        (wants_input, wants_weight, *needs), *others = arguments
        without_wgrad = (wants_input or wants_weight, False, *needs), *others
        start, cacheable = super().resolve_backward(tensors, without_wgrad, settings)
        sources = picker(self.given, self.more)

        def run(*items: Any) -> tuple[Gradients, Callable[..., Any]]:
            (found, finish), saved = start(*items), sources(items)

            def convolution(link: Any) -> tuple[Any, ...]:
                dw = self._parts.gradients(("b",), found["dx"], saved)["db"]
                dx, _, dbias = finish(link)
                return dx, dw, dbias

            return found, convolution

        return run if wants_weight else start, cacheable

    def separately(self, given: Given, *arguments: Any) -> tuple[Gradients, tuple[Any, ...]]:
        return super().separately({**given, "input": torch.cat([given[name] for name in self.more], 1)}, *arguments)


def resolve_sources(
    layer: ConvLayer, operands: Tensors, fields: Given, norm: BatchNormProblem, masks: bool
) -> tuple[Callable[..., Any], bool] | None:
    """Like `resolve_training`, for a problem with these `fields`. None if gathering the statistics does not pay."""
    if fields.get("cat_dim") != 1 or not (found := measuring(layer, operands, norm.running, **fields)):
        return None
    (measure, cacheable), (normalize, may_cache) = found, applying(norm, operands[0].device, layer.settings, masks)

    def passes(_: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Sequence[Any]:
        sources = rest[-1].sources
        z, mean, invstd = measure(*sources, w, bias, *rest[:-1])
        y, *mask = normalize(z, residual, scale, shift, mean, invstd)
        return z, y, mean, invstd, mask[0] if mask else None, *sources

    training = _Training(layer, passes, norm, SourceLayers(layer, fields["sources"], 1))

    def run(
        x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, mean: Any, var: Any, *rest: Any
    ) -> Any:
        *others, eps, momentum, links = rest[len(VECTORS) :]
        links = links._replace(sources=(x, *others))
        return training(
            placeholder_for(links.sources, 1), w, bias, residual, scale, shift, mean, var, eps, momentum, links
        )

    return run, cacheable and may_cache
