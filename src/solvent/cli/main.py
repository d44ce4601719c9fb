"""Picks the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import io
import logging
import os
import sys
import textwrap
from collections.abc import Sequence

import solvent
from solvent.cli.bench import command as bench
from solvent.cli.bench import plot
from solvent.cli.commands import compare, db, doctor, driver, find, tune, verify
from solvent.cli.replay import command as replay
from solvent.core.options import CURRENT, resolved
from solvent.core.text_files import printable_message
from solvent.errors import NotApplicableError, UsageError
from solvent.miopen.driver import bases
from solvent.runtime.precision import own_process

_USAGE = f"""\
usage: solvent <command> [flags]

{textwrap.fill(bases.summary(), 100, initial_indent="  ", subsequent_indent="  ")}
            run a layer, given MIOpenDriver's flags or a problem's line
  solvers   say which solvers apply to such a command, or why not
  solutions list its solutions, best first, without running any
  replay    run the problems of a log or a find-db, and rank them by total time
  compare   list the regressions between two saved runs
  tune      search every solver's configs, and record the results
  verify    check every layer in a file, in several types and layouts
  db        list, export, import, merge or clear the records
  doctor    describe this machine and its settings, and run a self-test
  find      rank all solvers on a problem, beside PyTorch
  bench     time Solvent beside PyTorch on layers of real models
  plot      draw the speed-ups that `bench --json` printed

Each takes --help, all but plot take --json, and those that use a device take --device.
Exit status: 0 all verified, 1 a wrong result or a failed run, 2 bad usage or input."""


@own_process()
def main(words: Sequence[str] | None = None) -> int:
    _mend_streams()
    try:
        status = _dispatch(sys.argv[1:] if words is None else words)
        sys.stdout.flush()
    except (UsageError, NotApplicableError) as error:
        print(f"solvent: {printable_message(error)}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # a reader such as `head` has gone; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RuntimeError, MemoryError, OSError) as error:
        logging.getLogger("solvent").debug("the run failed", exc_info=True)
        print(f"solvent: the run FAILED: {printable_message(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except SystemExit as finished:  # after --help
        return int(finished.code or 0)
    return status


def _mend_streams() -> None:
    """Replaces closed streams, or `print` would send stderr's text to stdout. Lets stdout print any file name."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def _dispatch(words: Sequence[str]) -> int:
    if not words:
        raise UsageError(f"a command is needed\n{_USAGE}")
    command, *rest = words
    if command in ("-h", "--help", "-?", "--version"):
        print(f"Solvent (version: {solvent.__version__})" if command == "--version" else _USAGE)
        return 0
    commands = {
        "solvers": driver.list_solvers,
        "solutions": driver.list_solutions,
        "find": find.run,
        "replay": replay.run,
        "compare": compare.run,
        "tune": tune.run,
        "verify": verify.run,
        "db": db.run,
        "doctor": doctor.run,
        "bench": bench.run,
        "plot": plot.run,
    }
    if command != "doctor":  # it reports mistakes itself
        resolved(CURRENT.get())
    return commands[command](rest) if command in commands else driver.run(command, rest)
