"""Routes the calls of a forward pass that runs as it was written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from solvent.core.calls import saved_tensor_hooks
from solvent.core.options import CURRENT
from solvent.pytorch.routes import MAY_GAIN_ON_CPU, NO_GAIN, ROUTES, UNDER_COMPILE, is_sparing
from solvent.pytorch.tracer import PLAIN_TENSORS


class Routing(TorchFunctionMode):
    def __init__(self) -> None:
        self._hooks = None if is_dynamo_compiling() else saved_tensor_hooks()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            is_exporting = torch.compiler._is_exporting_flag  # in PyTorch 2.11, Dynamo takes the function for true
            is_routed = func in UNDER_COMPILE and args and args[0].is_floating_point() and not is_exporting
            return (UNDER_COMPILE[func] if is_routed else func)(*args, **kwargs)
        if (routed := ROUTES.get(func)) is None:
            return func(*args, **kwargs)
        reason = self._refusal(func, [*args, *kwargs.values()])
        function = func if reason else routed
        if rehearsal := CURRENT.get().rehearsal:
            function = rehearsal.watched(function, "", reason)
        return function(*args, **kwargs)

    def _refusal(self, func: Any, arguments: list[Any]) -> str | None:
        # A checkpointed function runs again outside this mode, and must then save the same tensors.
        if saved_tensor_hooks() != self._hooks:
            return "it is a functional call inside a checkpoint"
        tensors = [item for item in arguments if isinstance(item, torch.Tensor)]
        for tensor in tensors:
            if type(tensor) not in PLAIN_TENSORS:
                return f"it is given a {type(tensor).__name__}"
        return NO_GAIN if func not in MAY_GAIN_ON_CPU and tensors and is_sparing(tensors[0]) else None


def is_routing() -> bool:
    stack = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    return any(isinstance(mode, Routing) for mode in stack)
