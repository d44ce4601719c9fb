"""Routes `nn.LSTM`, `nn.GRU` and `nn.RNN`, at which Dynamo ends its graph.

Their own `forward` runs, with its checks, its sorting of packed sequences and whatever a subclass adds. Only its call
of PyTorch's recurrent function goes to Solvent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from solvent.core.dispatch.selection import DRY_RUN
from solvent.pytorch.passes.routing import RECURRENT, ROUTES
from solvent.runtime.torch_internals import tree_leaves, tree_map_only


class _RecurrentCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT and not kwargs and all(map(_is_plain, tree_leaves(args))):
            if not (dry_run := DRY_RUN.get()):
                return ROUTES[func](*args)
            _visit(dry_run, ROUTES[func], args)
        return func(*args, **kwargs or {})


def routed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a recurrent module's method."""
    with _RecurrentCalls():
        return function(*args, **kwargs)


def _visit(dry_run: Any, route: Callable[..., Any], args: Any) -> None:
    """Shows the call to a dry run. `batch_sizes` stays a real tensor, as a packed problem is made of its values."""

    @functools.wraps(route)
    def on_fakes(*fakes: Tensor) -> Any:
        remaining = iter(fakes)
        return route(*tree_map_only(Tensor, lambda each: next(remaining) if each.is_floating_point() else each, args))

    dry_run.visit_call(on_fakes, [t for t in tree_leaves(args) if isinstance(t, Tensor) and t.is_floating_point()])


def _is_plain(value: Any) -> bool:
    return not isinstance(value, Tensor) or type(value) in (Tensor, nn.Parameter)
