"""Pauses Python's garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Callable

from solvent.runtime.override import Override


def _pause() -> Callable[[], None] | None:
    if not gc.isenabled():
        return None
    gc.disable()
    return gc.enable


COLLECTOR_PAUSED = Override(_pause)
