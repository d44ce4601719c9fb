"""Gives the second run of an activation checkpoint the value that a context variable had in the first.

PyTorch restores only its own state there, and has no hook for anyone else's.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

from solvent.runtime.override import Override
from solvent.runtime.torch_internals import RECOMPUTE_ATTRIBUTES


class Carrier(Override):
    """A context to enter whenever `variable` is set. Once every thread has left, PyTorch's classes are as they were."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        super().__init__(self._watch)
        self.variable = variable

    def _watch(self) -> Callable[[], None]:
        for owner, name in RECOMPUTE_ATTRIBUTES.items():
            setattr(owner, name, _Attribute(self, name))

        def undo() -> None:
            for owner, name in RECOMPUTE_ATTRIBUTES.items():
                delattr(owner, name)

        return undo


@dataclass(frozen=True)
class _SecondRun:
    carrier: Carrier
    function: Callable[..., Any]
    value: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = self.carrier.variable.set(self.value)
        try:
            with self.carrier:  # for the checkpoints inside this one
                return self.function(*arguments, **keywords)
        finally:
            self.carrier.variable.reset(token)


@dataclass(frozen=True)
class _Attribute:
    """A descriptor that stores a function together with the variable's value."""

    carrier: Carrier
    name: str

    def __set__(self, instance: Any, function: Callable[..., Any]) -> None:
        vars(instance)[self.name] = _SecondRun(self.carrier, function, self.carrier.variable.get())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        function = vars(instance)[self.name]
        if isinstance(function, _SecondRun):
            return function
        # It was stored while nobody watched, so the variable had its default.
        return _SecondRun(self.carrier, function, Context().run(self.carrier.variable.get))
