"""Applies SOLVENT_LOG_LEVEL to the `solvent` logger."""

from __future__ import annotations

import logging
import os

_LEVELS = ("debug", "info", "warning", "error")


def configure() -> None:
    """Without the variable, logging is left to the application."""
    level = os.environ.get("SOLVENT_LOG_LEVEL", "").strip().lower()
    log = logging.getLogger("solvent")
    if level in _LEVELS:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("solvent: %(message)s"))
        log.addHandler(handler)
        log.setLevel(level.upper())
        log.propagate = False
    elif level:
        log.warning("SOLVENT_LOG_LEVEL=%s is ignored: use one of %s", level, ", ".join(_LEVELS))
