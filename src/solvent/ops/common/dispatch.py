"""The warm path of a function: one key and one dictionary hit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from solvent.core.calls import CALLS, frozen, is_lazy, keep, materialized, refuse_tracing, tensor_key
from solvent.core.invoker import Tensors
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.selection import select
from solvent.runtime.device import describe
from solvent.runtime.precision import wants_determinism

Resolve = Callable[[Sequence[Any], tuple[Any, ...], Options], tuple[Callable[..., Any], bool]]
"""Given tensors, plain arguments and settings, checks them. Returns what runs the call, and if it may be cached."""


def dispatch(
    resolve: Resolve, tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options, *scalars: float
) -> Any:
    """Calls what `resolve` makes of these arguments with the tensors and scalars. A tensor may be None."""
    refuse_tracing()
    try:
        key: Any = (
            resolve,
            arguments,
            settings,
            wants_determinism(),
            *[t if t is None else tensor_key(t) for t in tensors],
        )
        call = CALLS.get(key)
    except (AttributeError, TypeError, RuntimeError):  # what makes no key is left to the checks
        if list in map(type, arguments):
            return dispatch(resolve, tensors, frozen(arguments), settings, *scalars)
        key = call = None
    if call is None:
        if any(isinstance(tensor, torch.Tensor) and is_lazy(tensor) for tensor in tensors):
            plain = [materialized(t) if isinstance(t, torch.Tensor) else t for t in tensors]
            return dispatch(resolve, plain, arguments, settings, *scalars)
        call, is_final = resolve(tensors, arguments, settings)
        if is_final:
            keep(key, call)
    return call(*tensors, *scalars)


def runner(problem: Problem, device: torch.device, settings: Options) -> tuple[Callable[[Any], Tensors], bool]:
    """What runs the problem's inputs, and whether it may be cached."""
    choice = select(problem, describe(device), settings)
    return choice.run, choice.is_final
