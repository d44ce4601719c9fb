"""Joins graphs to the table in `framework/fusion_patterns.py`, with one module for each kind of operator.

A module defines those of these names that it needs:

- `SPELLINGS`: passes that turn another spelling of an operator, such as a norm written as arithmetic, into one call.
  Each takes the graph, and whether Inductor will compile it.
- `READERS`: a `Reader` for each function or method name. Of one target's readers, at most one may know a given call.
- `CALLS`: the `FusedOp` for each `Pattern.required_kinds`.
- `PROLOGUES`: a `Prologue` for each kind that an anchor can run on its input.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph

from solvent.framework.fusion_patterns import Kind
from solvent.pytorch.passes.fused_ops import FusedOp
from solvent.pytorch.passes.operators import Prologue, Reader

_MODULES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


def _items(name: str) -> Iterator[tuple[Any, Any]]:
    for module in _MODULES:
        yield from getattr(module, name, {}).items()


SPELLINGS: list[Callable[[Graph, bool], None]] = [each for m in _MODULES for each in getattr(m, "SPELLINGS", ())]
CALLS: dict[tuple[Kind, ...], type[FusedOp]] = dict(_items("CALLS"))
PROLOGUES: dict[Kind, Prologue] = dict(_items("PROLOGUES"))
READERS: dict[Any, list[Reader]] = {}
for _target, _reader in _items("READERS"):
    READERS.setdefault(_target, []).append(_reader)
