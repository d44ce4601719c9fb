"""The call cache's store, and what a function must know of PyTorch's state: tracing, autograd and lazy tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from solvent.errors import UsageError
from solvent.runtime.cache import BoundedCache

CALLS: BoundedCache[Any, Any] = BoundedCache(8192)
"""What runs each warm call, under the key that `framework.dispatch` makes of its arguments."""
REPLAYING = ContextVar("solvent_replaying", default=False)
"""Set while autograd takes an operator's call apart. Any dispatch mode must then be shown the operator again."""

_is_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
"""Returns the innermost pair of saved-tensor hooks, such as a checkpoint's, or None."""
_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


def frozen(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with tuples in place of lists, so that they can be hashed."""
    return tuple([tuple(item) if type(item) is list else item for item in arguments])


@_disable_dynamo
def eager(function: Callable[..., Any], *arguments: Any) -> Any:
    """Makes torch.compile break its graph here, for a call that has no operator."""
    return function(*arguments)


def is_traced() -> bool:
    """Whether the call is being recorded, or runs on fake tensors. Its sizes may then be symbolic."""
    if _is_tracing():  # it sees neither launches nor their allocations, so its graph would be silently wrong
        raise UsageError("torch.jit.trace cannot record Solvent's kernels; use torch.export")
    return _dispatch_modes() > 0 and (REPLAYING.get() or any(map(torch._C._get_dispatch_mode, _TRACERS)))


def address_of(tensor: torch.Tensor) -> int:
    """The tensor's address. A traced tensor counts as aligned, and its operator deals with the real one."""
    return 0 if is_traced() else tensor.data_ptr()


def is_lazy(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor's memory does not hold its values. PyTorch defers negations and zeros."""
    return tensor is not None and (tensor.is_neg() or tensor._is_zerotensor())


def materialized(tensor: Any) -> Any:
    """The tensor, or a copy that holds its values if it is lazy."""
    if not is_lazy(tensor):
        return tensor
    return (
        tensor.resolve_neg() if tensor.is_neg() else torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    )


def check_has_memory(name: str, tensor: torch.Tensor) -> None:
    if is_traced():
        return
    try:
        usable = tensor.is_meta or tensor.data_ptr() or not tensor.numel() or is_lazy(tensor)
    except RuntimeError:
        usable = False
    if not usable:
        raise UsageError(
            f"{name} has no memory of its own; torch.func transforms and wrapper subclasses are not supported"
        )


def is_differentiating(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd records a call on these tensors, in either mode."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0


@contextmanager
def below_autograd() -> Iterator[None]:
    """Makes operators run as a kernel would: with no autocast, and unseen by their tensors' version counters."""
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves torch.func and costs microseconds."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
