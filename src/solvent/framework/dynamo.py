"""Lets Dynamo, torch.compile's tracer, call Solvent. Importing this imports Dynamo, so only traced code does."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from solvent.core.options import CURRENT
from solvent.runtime.precision import convolution_modes, recurrent_tf32
from solvent.runtime.torch_internals import tree_map_only

settings: str
"""All that a trace depends on besides its arguments. Dynamo reads it before each run, and retraces if it differs."""


def __getattr__(name: str) -> str:
    """Computes `settings`. Dynamo cannot guard on a context variable, but can on a module's attribute."""
    if name != "settings":
        raise AttributeError(name)
    return _text(CURRENT.get(), convolution_modes(), recurrent_tf32())


@functools.lru_cache(64)
def _text(*settings: object) -> str:
    return repr(settings)


@torch.compiler.allow_in_graph
def enter(names: tuple[tuple[str, str], ...], settings: str, *arguments: Any) -> Any:
    """Calls a function that Dynamo must not trace. Dynamo runs it on fake tensors, and its backend records operators.

    Args:
        names: The module and name of the function to call, and of any functions that lead its arguments.
        settings: Passed only so that Dynamo guards on it.
    """
    function, *leading = (getattr(sys.modules[module], name) for module, name in names)
    return function(*leading, *tree_map_only(torch.SymFloat, float, arguments))
