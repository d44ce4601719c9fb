"""The record format: what was measured of one problem on one device, as a line of JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from solvent.core.db.revision import revision
from solvent.core.measure.find import Outcome, Trial
from solvent.core.solver import Solution
from solvent.core.text_files import MAX_LINE_LENGTH
from solvent.errors import UsageError
from solvent.runtime.device import Device

FORMAT = 1
_IDS = ("solver", "config", "compiler", "revision")


class NewerFormatError(UsageError):
    """A record or saved solution that a later release wrote."""


@dataclass(frozen=True)
class Entry:
    """What became of one solution. It holds ids, because it must outlive the objects they name."""

    solver: str
    config: str
    compiler: str
    revision: str
    outcome: Outcome
    seconds: float | None = None
    workspace_bytes: int = 0
    error: float | None = None
    reason: str | None = None

    @classmethod
    def of(cls, trial: Trial, device: Device) -> Entry:
        solution = trial.solution
        error = trial.error if trial.error is not None and math.isfinite(trial.error) else None
        facts = trial.outcome, trial.seconds, trial.workspace_bytes, error, trial.reason
        return cls(solution.solver.id, str(solution.config), device.compiler, revision(solution, device), *facts)

    def is_current(self, solution: Solution, device: Device) -> bool:
        """Whether the entry was measured with the compiler and the plan that would run now. It costs a plan."""
        return self.compiler == device.compiler and self.revision == revision(solution, device)

    def to_json(self) -> dict[str, Any]:
        return {
            "solver": self.solver,
            "config": self.config,
            "compiler": self.compiler,
            "revision": self.revision,
            "outcome": self.outcome.name.lower(),
            "time_us": self.seconds and float(f"{self.seconds * 1e6:.6g}"),
            "workspace_bytes": self.workspace_bytes,
            "error": self.error and float(f"{self.error:.3g}"),
            "reason": self.reason,
        }

    @classmethod
    def from_json(cls, data: Any) -> Entry:
        solver, config, compiler, stored_revision = (field(data, name, str) for name in _IDS)
        outcome = Outcome.__members__.get(field(data, "outcome", str).upper())
        time, error = (field(data, name, int | float | None) for name in ("time_us", "error"))
        if outcome is None or not all(number is None or 0 <= number < 1e30 for number in (time, error)):
            raise UsageError("an entry has an impossible outcome, time or error")
        workspace, reason = field(data, "workspace_bytes", int), field(data, "reason", str | None)
        return cls(solver, config, compiler, stored_revision, outcome, time and time / 1e6, workspace, error, reason)


@dataclass(frozen=True)
class Record:
    device: str
    problem: str
    entries: tuple[Entry, ...] = ()
    """The newest last."""

    def merged(self, entries: Iterable[Entry]) -> Record:
        """A new entry replaces one of the same solution and code, unless that is a fault or more conclusive."""
        kept = {(entry.solver, entry.config, entry.compiler, entry.revision): entry for entry in self.entries}
        for entry in entries:
            key = entry.solver, entry.config, entry.compiler, entry.revision
            old = kept.pop(key, None)
            is_better_known = old and (
                old.outcome.is_fault or (old.outcome is Outcome.VERIFIED and entry.outcome.is_inconclusive)
            )
            kept[key] = old if old and is_better_known else entry
        return replace(self, entries=tuple(kept.values()))

    @property
    def best(self) -> Entry | None:
        timed = [entry for entry in self.entries if entry.outcome is Outcome.VERIFIED and entry.seconds]
        return min(timed, key=lambda entry: entry.seconds or 0, default=None)

    def line(self) -> str:
        entries = [entry.to_json() for entry in self.entries]
        line = json.dumps({"format": FORMAT, "device": self.device, "problem": self.problem, "entries": entries}) + "\n"
        if len(line) >= MAX_LINE_LENGTH:  # which no reader would take
            raise UsageError(f"the record of {self.problem[:200]!r} would have more than {MAX_LINE_LENGTH >> 20} MiB")
        return line

    @classmethod
    def parse(cls, line: str | bytes) -> Record:
        data = parse_versioned(line)
        entries = tuple(map(Entry.from_json, field(data, "entries", list)))
        return cls(field(data, "device", str), field(data, "problem", str), entries)


def parse_versioned(line: str | bytes) -> Any:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise UsageError("it is not a whole line of JSON") from None
    if (version := field(data, "format", int)) > FORMAT:
        raise NewerFormatError(f"it has format {version}, and this release reads up to {FORMAT}")
    return data


def field(data: Any, name: str, kind: Any) -> Any:
    if not isinstance(data, dict) or not isinstance(data.get(name), kind) or isinstance(data.get(name), bool):
        raise UsageError(f"its {name!r} is missing or of the wrong type")
    return data.get(name)
