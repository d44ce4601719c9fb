"""Makes Dynamo's fake results of `interpolate` follow autocast.

Dynamo runs Python decompositions of the upsampling operators, which skip the overloads that autocast widens. It would
take an fp32 result for a 16-bit one, and so would every check or cast of a type after it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from solvent.runtime.torch_internals import has_autocast_rule

_OPERATORS = (
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
)


@contextmanager
def upsampling_under_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _OPERATORS:
            overload = getattr(torch.ops.aten, name).vec
            kernels = {key: functools.partial(_widening, name, each) for key, each in overload.py_kernels.items()}
            stack.callback(overload._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(overload.py_kernels, kernels))
            overload._dispatch_cache.clear()
        yield


def _widening(name: str, kernel: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_narrow = x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)
    is_widened = is_narrow and torch.is_autocast_enabled("cuda") and has_autocast_rule(name, "cuda")
    return kernel(x.float() if is_widened else x, *args, **kwargs)
