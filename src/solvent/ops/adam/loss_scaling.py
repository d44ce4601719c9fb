"""Decides whether `GradScaler` may leave unscaling and skipping to the step, which spares it a synchronisation."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from solvent.runtime.torch_internals import has_step_hooks, is_scheduler_wrapper


class StepSupportsAmpScaling:
    """The attribute by which an optimizer tells `GradScaler` so. With `fused` given, it is that, as in PyTorch.

    By default it must change nothing that a program can see. A hook, a wrapper or an override of `step` would see
    scaled gradients and skipped steps, and Lightning would refuse to clip. So it is true only for `GradScaler` itself,
    and only if `own_step` is all that will run.
    """

    def __init__(self, own_step: Callable[..., Any]) -> None:
        self._own_step = own_step

    def __get__(self, optimizer: Any, kind: type | None = None) -> bool:
        if optimizer is None:
            return False
        if (fused := optimizer.defaults.get("fused")) is not None:
            return bool(fused)
        step = optimizer.step
        while is_scheduler_wrapper(step) and hasattr(step, "__wrapped__"):
            step = step.__wrapped__
        # PyTorch wraps each class's `step` once, to call the hooks.
        is_own = getattr(step, "__func__", step) is type(optimizer).step and inspect.unwrap(step) is self._own_step
        is_scaler = sys._getframe(1).f_code is torch.amp.GradScaler.step.__code__
        return is_scaler and is_own and not has_step_hooks(optimizer)
