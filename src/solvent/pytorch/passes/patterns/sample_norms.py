"""The norms that have statistics for each sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent import functional
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.conv.fused.batch_norm_links import DeferredInput, NormLink
from solvent.ops.norm.functional import fused_group_norm, group_statistics
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    example,
    name_of,
)
from solvent.pytorch.passes.fused_ops import Arguments, FusedOp, with_height
from solvent.pytorch.passes.operators import Before, GraphOperator, unpacking
from solvent.pytorch.passes.patterns import padding
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import forward_ad_level, no_autocast


def _group_norm(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    given = arguments_of(node)
    x = given["input"]
    if node.target is F.instance_norm:
        if given["running_mean"] is not None or not given["use_input_stats"] or type(example(x).shape[1]) is not int:
            return None
        given["num_groups"] = example(x).shape[1]
    norm = tuple(given[name] for name in ("num_groups", "weight", "bias", "eps"))
    # On a GPU, PyTorch's group norm drops channels last.
    return GraphOperator(Kind.GROUP_NORM, node, x, norm, unpacking(F.group_norm), layout=pytorchs_layout(node))


def _layer_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, *norm = arguments_of(node).values()
    return GraphOperator(Kind.LAYER_NORM, node, x, tuple(norm), unpacking(F.layer_norm))


@dataclass(frozen=True, eq=False, kw_only=True)
class _SampleNorm(FusedOp):
    """A norm with statistics for each sample, which it accumulates in fp32 whatever the input's type."""

    keeps_type: bool
    """Whether autocast must not widen the norm: it would not widen PyTorch's, or the only user narrows the result."""

    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        return {"keeps_type": keeps_type(match, usage)}

    def _autocast(self) -> AbstractContextManager[Any]:
        return no_autocast() if self.keeps_type else nullcontext()


class FusedGroupNorm(_SampleNorm):
    def _fused(
        self,
        x: Tensor,
        group_norm: Arguments,
        modulation: tuple[Tensor, Tensor] | None = None,
        residual: Tensor | None = None,
        activation: str | None = None,
        statistics: Sequence[Tensor] = (),
        output_norm: NormLink | None = None,
    ) -> Tensor:
        """`statistics` has the mean and invstd, if the convolution that made x has gathered them."""
        if self._is_1d_in_channels_last(x):
            return self._fused(
                with_height(x), group_norm, modulation, with_height(residual), activation, statistics
            ).squeeze(2)
        groups, weight, bias, eps = group_norm
        if modulation:
            scale, shift = (each.flatten(1).to(acc_dtype(x.dtype)).expand(x.shape[:2]) for each in modulation)
            if bias is not None:
                shift = shift + scale * bias
            elif torch.is_grad_enabled():  # PyTorch does not save the shift, so it may change before the backward pass
                shift = shift.clone()
            weight, bias = scale if weight is None else scale * weight, shift
        defers = isinstance(output_norm, DeferredInput) and 0 not in x.shape and forward_ad_level() < 0
        if defers and not statistics:
            statistics = group_statistics(x, groups, eps)
        more: dict[str, Any] = {"statistics": statistics, "shortcut": residual, "per_sample": bool(modulation)}
        with self._autocast():
            y = fused_group_norm(
                x, groups, weight, bias, eps, activation=activation, link=output_norm, defers=defers, **more
            )
        if isinstance(output_norm, DeferredInput) and defers:
            output_norm.vectors = weight, bias, *statistics
        return y


class FusedLayerNorm(_SampleNorm):
    def _fused(self, x: Tensor, layer_norm: Arguments) -> Tensor:
        with self._autocast():
            return functional.layer_norm(x, *layer_norm)


def keeps_type(match: Match[GraphOperator], usage: Usage) -> bool:
    """Under autocast a norm runs in fp32. It need not, if one convolution or linear layer narrows its result."""
    norm, result = match.anchor, match.last.node
    users, dtype = list(_users_behind_copies(result, usage)), example(norm.x).dtype
    if example(norm.node).dtype == dtype:
        return True
    if (
        Kind.RESIDUAL in match.operators
        or len(users) != 1
        or not (users[0].target in CONVOLUTIONS or users[0].target is F.linear)
    ):
        return False
    # PyTorch saves the widened copy, so the input may change before the backward pass.
    may_change = example(result).requires_grad and usage.may_change(norm.x, norm.node)
    return example(users[0]).dtype == dtype and not may_change


def _users_behind_copies(node: Node, usage: Usage) -> Iterator[Node]:
    """Looks through permutations and zero padding, whose results and gradients are the same if rounded first."""
    for user in node.users:
        if name_of(user) == "permute" or (
            user.target in padding.READERS and padding.READERS[user.target](user, [], usage)
        ):
            yield from _users_behind_copies(user, usage)
        else:
            yield user


READERS = {F.group_norm: _group_norm, F.instance_norm: _group_norm, F.layer_norm: _layer_norm}
CALLS = {
    (Kind.GROUP_NORM,): FusedGroupNorm,
    (Kind.GROUP_NORM, Kind.RESIDUAL): FusedGroupNorm,
    (Kind.LAYER_NORM,): FusedLayerNorm,
}
