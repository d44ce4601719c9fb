"""The layers that may gain on the CPU, where nothing is captured. Each takes the place of a class's `forward`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solvent.core.dispatch.selection import DRY_RUN
from solvent.pytorch import batch_norms
from solvent.pytorch.passes.routing import ROUTES, goes_to_vendor
from solvent.runtime.torch_internals import ConvNd, conv_forward_of, parameters_of, unbatched_rank


def _routed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    if any(isinstance(each, Tensor) and type(each) not in (Tensor, nn.Parameter) for each in arguments):
        return function(*arguments)
    if dry_run := DRY_RUN.get():
        dry_run.visit_call(ROUTES[function], arguments)
        return function(*arguments)
    return ROUTES[function](*arguments)  # type: ignore[no-any-return]


def _convolution(kind: type[nn.Module], function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    plain = conv_forward_of(kind)

    def forward(m: Any, input: Tensor) -> Tensor:
        if m.padding_mode != "zeros" or conv_forward_of(type(m)) is not plain:
            return kind.forward(m, input)  # type: ignore[no-any-return]
        return _routed(function, input, m.weight, m.bias, m.stride, m.padding, m.dilation, m.groups)

    return forward


def _transposed(kind: type[nn.Module], function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(m: Any, input: Tensor, output_size: Any = None) -> Tensor:
        if m.padding_mode != "zeros" or output_size is not None:
            return kind.forward(m, input, output_size)  # type: ignore[no-any-return]
        return _routed(function, input, m.weight, m.bias, m.stride, m.padding, m.output_padding, m.groups, m.dilation)

    return forward


def _fold(m: nn.Fold, input: Tensor) -> Tensor:
    return _routed(F.fold, input, m.output_size, m.kernel_size, m.dilation, m.padding, m.stride)


def _unfold(m: nn.Unfold, input: Tensor) -> Tensor:
    return _routed(F.unfold, input, m.kernel_size, m.dilation, m.padding, m.stride)


def _response_norm(m: nn.LocalResponseNorm, input: Tensor) -> Tensor:
    return _routed(F.local_response_norm, input, m.size, m.alpha, m.beta, m.k)


def _instance_norm(m: Any, input: Tensor) -> Tensor:
    if m.track_running_stats or input.dim() != unbatched_rank(m) + 1 or input.shape[1] != m.num_features:
        return nn.InstanceNorm2d.forward(m, input)
    return _routed(F.instance_norm, input, None, None, m.weight, m.bias, True, 0.0, m.eps)


def _group_norm(m: nn.GroupNorm, input: Tensor) -> Tensor:
    return _routed(F.group_norm, input, m.num_groups, m.weight, m.bias, m.eps)


def _batch_norm(m: Any, input: Tensor) -> Tensor:
    return batch_norms.forward(m, input, functools.partial(_routed, F.batch_norm))


_IN_CHANNELS_LAST = {nn.GroupNorm.forward: _group_norm, nn.BatchNorm2d.forward: _batch_norm}
"""The norms that are routed only in channels last, where PyTorch's statistics lose digits on data far from zero."""
_FORWARDS: dict[Any, Callable[..., Tensor]] = {
    **{
        getattr(nn, name).forward: make(getattr(nn, name), getattr(F, function))
        for rank in (1, 2, 3)
        for name, function, make in (
            (f"Conv{rank}d", f"conv{rank}d", _convolution),
            (f"ConvTranspose{rank}d", f"conv_transpose{rank}d", _transposed),
        )
    },
    nn.Fold.forward: _fold,
    nn.Unfold.forward: _unfold,
    nn.LocalResponseNorm.forward: _response_norm,
    nn.InstanceNorm2d.forward: _instance_norm,  # all ranks share it
    nn.SyncBatchNorm.forward: batch_norms.forward,
}


def depends_on_input(own: Any) -> bool:
    """Whether `cpu_forward` may take the place of a module's bound `forward` for some input."""
    if (function := getattr(own, "__func__", None)) in _IN_CHANNELS_LAST:
        return own.__self__.training or getattr(own.__self__, "running_mean", None) is None
    return function in _FORWARDS


def cpu_forward(own: Any, args: tuple[Any, ...]) -> Callable[..., Tensor] | None:
    """The replacement of a module's bound `forward` for these arguments. None if PyTorch's kernel would run anyway."""
    function = getattr(own, "__func__", None)
    if function in _IN_CHANNELS_LAST:
        x = args[0] if args else None
        is_last = type(x) is Tensor and x.layout is torch.strided and x.dim() > 2 and x.stride(1) == 1 < x.size(1)
        return _IN_CHANNELS_LAST[function] if is_last and depends_on_input(own) else None
    routed = _FORWARDS.get(function)
    if routed and isinstance(m := own.__self__, ConvNd) and not DRY_RUN.get():
        layer = m.stride, m.padding, m.dilation, m.transposed, m.output_padding, m.groups
        # A parametrization may have side effects, so its weight is computed only once.
        if args and (weight := parameters_of(m).get("weight")) is not None and goes_to_vendor(args[0], weight, layer):
            return None
    return routed
