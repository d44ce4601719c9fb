"""Ends a long run early, so that the command can still report what it has."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_SECONDS = 1e8
_CAUSES = {
    signal.SIGALRM: ("the budget ran out", 1),
    signal.SIGINT: ("the run was interrupted", 130),
    signal.SIGTERM: ("the run was terminated", 143),
    signal.SIGHUP: ("the terminal was closed", 129),
}


class Stopped(BaseException):
    """Ends the run. It is no Exception, which the code that survives a failing solver would swallow."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


@contextmanager
def stoppable(budget: float) -> Iterator[None]:
    """Raises Stopped after `budget` seconds, at Ctrl-C, or when a scheduler ends the job, even out of a wait."""

    def stop(number: int, frame: object) -> None:
        raise Stopped(*_CAUSES[signal.Signals(number)])

    # Under `nohup`, or in a script's background, some are meant to be ignored.
    heard = [n for n in _CAUSES if n == signal.SIGALRM or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in heard}
    try:
        # It rings again, because Python drops an exception that lands in a finaliser.
        signal.setitimer(signal.ITIMER_REAL, min(budget, _MAX_SECONDS), 5)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
