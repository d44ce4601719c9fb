"""Shows on a terminal what a first call is waiting for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2.0


@contextmanager
def waiting(task: str) -> Iterator[None]:
    """A spinner appears if the block takes a while, and leaves no trace."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console  # here, to keep `import solvent` quick
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("Solvent is {task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.add_task(task, total=None)
    timer = threading.Timer(_QUIET_SECONDS, display.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        display.stop()
