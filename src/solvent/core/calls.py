"""The call cache's store, and what a function must know of PyTorch's state: tracing, autograd and lazy tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from solvent.errors import UsageError
from solvent.runtime.cache import BoundedCache
from solvent.runtime.torch_internals import (
    TRACING_MODE_KEYS,
    disable_dynamo,
    dispatch_below_version_counters,
    dispatch_mode,
    dispatch_mode_count,
    forward_ad_level,
    is_jit_tracing,
    is_zero_tensor,
    no_autocast,
)

CALLS: BoundedCache[Any, Any] = BoundedCache(8192)
"""What runs each warm call, under the key that `framework.dispatch` makes of its arguments."""
REPLAYING = ContextVar("solvent_replaying", default=False)
"""Set while autograd takes an operator's call apart. Any dispatch mode must then be shown the operator again."""


def frozen(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with tuples in place of lists, so that they can be hashed."""
    return tuple([tuple(item) if type(item) is list else item for item in arguments])


@disable_dynamo
def eager(function: Callable[..., Any], *arguments: Any) -> Any:
    """Makes torch.compile break its graph here, for a call that has no operator."""
    return function(*arguments)


def is_traced() -> bool:
    """Whether the call is being recorded, or runs on fake tensors. Its sizes may then be symbolic."""
    if is_jit_tracing():  # it sees neither launches nor their allocations, so its graph would be silently wrong
        raise UsageError("torch.jit.trace cannot record Solvent's kernels; use torch.export")
    return dispatch_mode_count() > 0 and (REPLAYING.get() or any(map(dispatch_mode, TRACING_MODE_KEYS)))


def address_of(tensor: torch.Tensor) -> int:
    """The tensor's address. A traced tensor counts as aligned, and its operator deals with the real one."""
    return 0 if is_traced() else tensor.data_ptr()


def is_lazy(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor's memory does not hold its values. PyTorch defers negations and zeros."""
    return tensor is not None and (tensor.is_neg() or is_zero_tensor(tensor))


def materialized(tensor: Any) -> Any:
    """The tensor, or a copy that holds its values if it is lazy."""
    if not is_lazy(tensor):
        return tensor
    return (
        tensor.resolve_neg() if tensor.is_neg() else torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    )


def check_has_memory(name: str, tensor: torch.Tensor) -> None:
    if torch.compiler.is_dynamo_compiling() or is_traced():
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
    return forward_ad_level() >= 0


@contextmanager
def below_autograd() -> Iterator[None]:
    """Makes operators run as a kernel would: with no autocast, and unseen by their tensors' version counters."""
    with no_autocast(), dispatch_below_version_counters():
        yield
