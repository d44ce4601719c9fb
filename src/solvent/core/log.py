"""Sets up the `solvent` logger, and its child that logs each call."""

from __future__ import annotations

import logging

from solvent.core.text_files import printable_message
from solvent.runtime import environment

_LEVELS = ("debug", "info", "warning", "error")


def configure() -> None:
    """Applies SOLVENT_LOG_LEVEL. Without it, logging is left to the application."""
    setting, log = environment.get("SOLVENT_LOG_LEVEL"), logging.getLogger("solvent")
    log.addFilter(_made_printable)
    level = setting.value.lower() if setting else ""
    if level in _LEVELS:
        _to_stderr(log)
        log.setLevel(level.upper())
    elif level:
        nearest = environment.nearest(level, _LEVELS)
        log.warning("SOLVENT_LOG_LEVEL=%s is ignored: use %s; the nearest is %s", level, ", ".join(_LEVELS), nearest)


def _made_printable(record: logging.LogRecord) -> bool:
    """Escapes control characters, as a message may quote a record that was imported from anywhere."""
    record.msg, record.args = printable_message(record.getMessage()), ()
    return True


def call_logger() -> logging.Logger:
    """The logger of `log_calls`, which prints whatever the level of its parent."""
    log = logging.getLogger("solvent.calls")
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        _to_stderr(log)
    return log


def _to_stderr(log: logging.Logger) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("solvent: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
