"""Routes the calls of a forward pass that runs as it was written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from solvent.core.options import CURRENT
from solvent.pytorch.routes import ROUTES, UNDER_COMPILE
from solvent.pytorch.tracer import PLAIN_TENSORS

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Routing(TorchFunctionMode):
    def __init__(self) -> None:
        self._hooks = _saved_tensor_hooks(True)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (routed := ROUTES.get(func)) is None:
            return func(*args, **kwargs)
        reason = self._refusal([*args, *kwargs.values()])
        function = func if reason else routed
        if rehearsal := CURRENT.get().rehearsal:
            function = rehearsal.watched(function, "", reason)
        return function(*args, **kwargs)

    def _refusal(self, arguments: list[Any]) -> str | None:
        # A checkpointed function runs again outside this mode, and must then save the same tensors.
        if _saved_tensor_hooks(True) != self._hooks:
            return "it is a functional call inside a checkpoint"
        for item in arguments:
            if isinstance(item, torch.Tensor) and type(item) not in PLAIN_TENSORS:
                return f"it is given a {type(item).__name__}"
        return None


class CompiledRouting(TorchFunctionMode):
    """Simple enough for torch.compile to trace."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in UNDER_COMPILE and args and args[0].is_floating_point():
            return UNDER_COMPILE[func](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
