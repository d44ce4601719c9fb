"""Layer and RMS norm over each pixel's channels, as video and image autoencoders have them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.framework.dispatch import has_kernels
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.norm import functional
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import Usage, example, insert_on, merge
from solvent.pytorch.passes.fused_ops import Arguments, FusedOp
from solvent.pytorch.passes.operators import Before, GraphOperator, unpacking
from solvent.pytorch.passes.patterns.activation import ACTIVATION_PATTERNS
from solvent.pytorch.passes.patterns.sample_norms import keeps_type
from solvent.pytorch.passes.written_norms import WrittenNorm, written_norm
from solvent.runtime.dtypes import acc_dtype


def channel_norm(
    x: Tensor, weight: Any, bias: Any, factor: float, eps: float, rms: bool, clamped: bool, dtype: torch.dtype
) -> Tensor:
    """A `WrittenNorm` in PyTorch's operators, with a result of type `dtype`."""
    x, shape = x.to(acc_dtype(dtype)), (-1, *(1,) * (x.dim() - 2))
    x = x if rms else x - x.mean(1, keepdim=True)
    variance = x.square().mean(1, keepdim=True)
    y = x * ((variance.clamp_min(eps * eps) if clamped else variance + eps).rsqrt() * factor)
    y = y if weight is None else y * weight.reshape(shape)
    return (y if bias is None else y + bias.reshape(shape)).to(dtype)


def _respell(graph: Graph, for_inductor: bool) -> None:
    usage = Usage(graph)
    for node in list(graph.nodes):
        if node.users and (norm := written_norm(node)) and _gains(norm, for_inductor):
            x, last = norm.x, norm.nodes[-1]
            if norm.clamped:  # its eps and its factor hold the number of channels, so that needs a guard
                int(example(x).shape[1])
            if example(last).requires_grad and not for_inductor and _saves_a_copy(norm) and usage.may_change(x, last):
                x = insert_on(torch.clone, x, before=last)
            numbers = norm.factor, norm.eps, norm.rms, norm.clamped, example(last).dtype
            merge(norm.nodes, channel_norm, (x, norm.weight, norm.bias, *numbers))


def _saves_a_copy(norm: WrittenNorm) -> bool:
    """Whether PyTorch saves only a widened or centred copy, so that the input may change before the backward pass."""
    is_widened = any(example(each).dtype != example(norm.x).dtype for each in norm.nodes)
    return is_widened or not (norm.rms or _calls_layer_norm(norm))


def _calls_layer_norm(norm: WrittenNorm) -> bool:
    return any(each.target is F.layer_norm for each in norm.nodes)


def _gains(norm: WrittenNorm, for_inductor: bool) -> bool:
    """Without an activation, Inductor fuses the norm with other neighbours, and `F.layer_norm` is one kernel anyway."""
    last = norm.nodes[-1]
    if for_inductor and not has_kernels(example(last).device):
        return False
    is_activated = len(last.users) == 1 and next(iter(last.users)).target in ACTIVATION_PATTERNS
    return is_activated or not (for_inductor or _calls_layer_norm(norm))


def _channel_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, *norm = node.args
    assert isinstance(x, Node)
    unfused, layout = unpacking(channel_norm), pytorchs_layout(node)
    return GraphOperator(Kind.CHANNEL_NORM, node, x, tuple(norm), unfused, layout=layout)


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedChannelNorm(FusedOp):
    keeps_type: bool
    """Whether the result may have the input's type: PyTorch's has, or its only user narrows it."""

    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        return {"keeps_type": keeps_type(match, usage)}

    def _fused(
        self, x: Tensor, channel_norm: Arguments, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        weight, bias, factor, eps, rms, clamped, dtype = channel_norm
        weight, bias = (each if each is None else each.reshape(-1) for each in (weight, bias))
        if abs(factor - 1) > 1e-15:  # Wan's factor cancels that of `F.normalize`, but for a rounding
            wide = acc_dtype(dtype)
            weight = x.new_full(x.shape[1:2], factor, dtype=wide) if weight is None else weight.to(wide) * factor
        is_last = self.channels_last or (self.layout is not None and self.layout.order[-1] == 1)
        x = x if self.keeps_type else x.to(dtype)
        return functional.channel_norm(
            x,
            weight,
            bias,
            eps,
            rms=rms,
            clamped=clamped,
            activation=activation,
            channels_last=is_last,
            shortcut=residual,
        )


SPELLINGS = (_respell,)
READERS = {channel_norm: _channel_norm}
CALLS = {(Kind.CHANNEL_NORM,): FusedChannelNorm, (Kind.CHANNEL_NORM, Kind.RESIDUAL): FusedChannelNorm}
