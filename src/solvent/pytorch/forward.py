"""Migrates models pickled by release 0.1, which had replaced each module's `forward`. Those pickles name these."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from solvent.pytorch.accelerate import install


class Forward:
    """Stands for the old `forward` until its module has been loaded."""

    own: Any = None
    """The `forward` that the module had before it was accelerated, if it had one of its own."""

    def __init__(self, module: nn.Module, _: None = None) -> None:
        vars(module)["__setstate__"] = functools.partial(_load, module)

    def replica(self) -> None:
        """The old `_replicate_for_data_parallel` held this."""


_forward_of = _AroundOwn = Forward


def _load(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    old = state.pop("forward")
    state.pop("_replicate_for_data_parallel", None)
    module.__setstate__(state if old.own is None else state | {"forward": old.own})
    install(module)
